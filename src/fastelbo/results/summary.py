"""Posterior statistics by site, as a mapping and as a text or HTML table."""

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastelbo.formatting import format_html_paragraph, format_table, wrap_text
from fastelbo.optional_imports import import_optional
from fastelbo.results.statistics import Statistics

_HEADINGS = ["", "mean", "sd", "5%", "median", "95%"]
_MAX_ROWS = 60  # unless there are more sites than this
_MAX_SITES = 100


class Summary(Mapping[str, Statistics]):
    """Each site's `Statistics` by name. Printed, it is a table that cuts long sites short.

    Parameters
    ----------
    statistics : mapping
        As `summarise_draws` gives.
    heading, notes : sequence of str
        Lines for above and below the table.

    Examples
    --------
    >>> from fastelbo.results import summarise_draws
    >>> summary = Summary(summarise_draws({"x": [1.0, 2.0, 6.0]}))
    >>> summary
       mean    sd    5%  median   95%
    x  3.00  2.65  1.10    2.00  5.60
    >>> float(summary["x"].mean)
    3.0
    """

    def __init__(
        self, statistics: Mapping[str, Statistics], heading: Sequence[str] = (), notes: Sequence[str] = ()
    ) -> None:
        self._statistics = dict(statistics)
        self.heading, self.notes = tuple(heading), tuple(notes)

    def __getitem__(self, name: str) -> Statistics:
        return self._statistics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._statistics)

    def __len__(self) -> int:
        return len(self._statistics)

    def to_frame(self) -> Any:
        """Give a pandas data frame, with a row for every element and a column for each of `Statistics`.

        Examples
        --------
        >>> from fastelbo.results import summarise_draws
        >>> Summary(summarise_draws({"x": [[1.0, 0.0], [2.0, 5.0], [3.0, 10.0]]})).to_frame()
              mean   sd   q5  median  q95
        x[0]   2.0  1.0  1.1     2.0  2.9
        x[1]   5.0  5.0  0.5     5.0  9.5
        """
        pandas, fields = import_optional("pandas"), Statistics._fields
        labels = [
            format_element_name(name, at) for name, site in self.items() for at in np.ndindex(site.mean.shape)
        ]
        tables = [np.reshape(site, (len(fields), site.mean.size)).T for site in self.values()]
        return pandas.DataFrame(np.concatenate([np.empty((0, len(fields))), *tables]), labels, fields)

    def _iterate_rows(self) -> Iterator[list[str]]:
        """Yield rows of cells. A placeholder for omitted rows has a single cell."""
        sites = list(self.items())[:_MAX_SITES]
        sizes = np.array([site.mean.size for _, site in sites])
        max_site_rows = max(
            (n for n in range(1, _MAX_ROWS + 1) if np.minimum(sizes, n).sum() <= _MAX_ROWS), default=1
        )
        if (sizes > max_site_rows).any():
            max_site_rows = min(max_site_rows, 10)
        for name, site in sites:
            name = name if name.isprintable() else repr(name)
            size = site.mean.size
            count = size if size <= max_site_rows + 1 else max_site_rows
            for k in range(count):
                label = format_element_name(name, np.unravel_index(k, site.mean.shape))
                yield [label, *_format_cells([float(x.flat[k]) for x in site])]
            if count < size:
                yield [f"... and {size - count:,} more of {name}"]
        if len(self) > len(sites):
            yield [f"... and {len(self) - len(sites):,} more sites"]

    def __repr__(self) -> str:
        parts = [
            "\n".join(self.heading),
            format_table([_HEADINGS, *self._iterate_rows()]),
            *map(wrap_text, self.notes),
        ]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{cell}</th>" for cell in _HEADINGS)
        body = "".join(map(_format_html_row, self._iterate_rows()))
        table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        notes = "".join(format_html_paragraph([note]) for note in self.notes)
        return f"<div>{format_html_paragraph(self.heading)}{table}{notes}</div>"


def format_element_name(site: str, index: Sequence[Any]) -> str:
    """Such as "beta[0, 2]". A scalar has its site's name."""
    return f"{site}[{', '.join(map(str, index))}]" if len(index) else site


def _format_html_row(row: list[str]) -> str:
    label = (
        f'<th style="text-align: left" colspan="{len(_HEADINGS) - len(row) + 1}">{html.escape(row[0])}</th>'
    )
    return f"<tr>{label}{''.join(f'<td>{cell}</td>' for cell in row[1:])}</tr>"


def _format_cells(values: list[float]) -> list[str]:
    """Format one row's statistics, with enough decimals for three significant digits of its spread."""
    _, sd, low, _, high = values
    spread, size = min(sd, high - low) or sd, max(abs(low), abs(high))
    if not (0 < spread < math.inf and 0 < size < math.inf):
        return [f"{value:.4g}" for value in values]
    decimals = 2 - math.floor(math.log10(spread))
    if decimals <= 7 and max(map(abs, values)) < 1e8:
        return [f"{value:z.{max(decimals, 0)}f}" for value in values]
    digits = min(max(decimals + math.floor(math.log10(size)), 2), 15)
    return [f"{value:.{2 if k == 1 else digits}e}" for k, value in enumerate(values)]
