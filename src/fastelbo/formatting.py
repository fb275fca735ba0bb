"""Text and HTML formatting for the library's printed results."""

import html
import textwrap
from collections.abc import Sequence

_TEXT_WIDTH = 100


def format_table(rows: Sequence[Sequence[str]], *, align_right: bool = True) -> str:
    """Format rows of cells as text. The first column is left-aligned, and `align_right` sets the others.

    A row with a single cell spans the table, and does not affect the column widths.
    """
    widths = [max(map(len, column)) for column in zip(*(row for row in rows if len(row) > 1), strict=True)]
    justify = str.rjust if align_right else str.ljust
    lines = ([row[0].ljust(widths[0]), *map(justify, row[1:], widths[1:], strict=False)] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def wrap_text(text: str) -> str:
    """Break a note into lines."""
    return textwrap.fill(text, _TEXT_WIDTH, break_on_hyphens=False)


def format_html_paragraph(lines: Sequence[str]) -> str:
    """Escape lines of plain text, and join them into an HTML paragraph."""
    return f"<p>{'<br>'.join(map(html.escape, lines))}</p>" if lines else ""
