"""Plots of a fit: its ELBO trace, and its marginals against refined ones."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from scipy.ndimage import gaussian_filter1d

from fastelbo.plots.style import APPROXIMATION, NEUTRAL, TRUTH, prepare_axes
from fastelbo.refinement import Refinement
from fastelbo.results import Fit
from fastelbo.results.selection import select_sites
from fastelbo.results.summary import format_element_name
from fastelbo.seeds import Seed, make_generator

_MAX_PANELS = 12
_COLUMNS = 4
_PANEL_INCHES = 2.6, 1.9
_DRAWS = 16_000
_CHUNK = 100  # draws at a time, since a site may be as long as the data

Element = tuple[str, tuple[int, ...]]


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the objective against the gradients spent. The scale is logarithmic away from the last value.

    Examples
    --------
    >>> import fastelbo as fe
    >>> fit = fe.fit(fe.from_log_density(lambda z: -z @ z, dim=2), seed=0)
    >>> trace(fit).get_xlabel()
    'gradients of single draws'
    """
    _check_arguments(fit, None)
    gradients, values = fit.trace.gradients, fit.trace.elbo
    last = float(values[-1]) if len(values) else 0.0
    title = "Converged" if fit.converged else f"Not converged ({fit.reason})"
    ax = prepare_axes(ax, title, "gradients of single draws", "nats from the last value")
    label = f"objective on the optimiser's draws, ending index {last:,.2f}"
    ax.plot(gradients, values - last, ".-", color=APPROXIMATION, label=label)
    if len(values) and math.isfinite(fit.elbo.value):
        label = f"ELBO on fresh draws, {fit.elbo.value:,.2f} ± {fit.elbo.stderr:.2f}"
        ax.axhline(fit.elbo.value - last, color=NEUTRAL, linestyle="--", linewidth=1, label=label)
        ax.set_xscale("log")
        ax.set_yscale("symlog", linthresh=1)
        ax.set_ylim(min(-1, 2 * ax.dataLim.ymin, 2 * (fit.elbo.value - last)), max(1.2, 2 * ax.dataLim.ymax))
        ax.yaxis.set_major_formatter("{x:g}")
    ax.legend(frameon=False, loc="lower right")
    return ax


def marginals(
    fit: Fit,
    refined: Refinement | None = None,
    *,
    sites: str | Iterable[str] | None = None,
    seed: Seed = None,
) -> Figure:
    """Draw marginals of q on the constrained scale, over those of the corrected or refined draws.

    Parameters
    ----------
    fit : Fit
    refined : Refinement, optional
        From `fastelbo.refine`.
    sites : str or iterable of str, optional
        Latent or deterministic sites; by default the latent ones. They take turns to fill 12 panels.
    seed : int, numpy.random.Generator or None

    Examples
    --------
    >>> import fastelbo as fe
    >>> fit = fe.fit(fe.from_log_density(lambda z: -z @ z, dim=2), seed=0)
    >>> [ax.get_title("left") for ax in marginals(fit, seed=0).axes]
    ['z[0]', 'z[1]']
    """
    _check_arguments(fit, refined)
    elements, total = _select_elements(fit, sites)
    rows, columns = _compute_grid_shape(elements)
    size = _PANEL_INCHES[0] * max(columns, 2), _PANEL_INCHES[1] * rows + 0.6
    figure = pyplot.figure(figsize=size, layout="constrained")
    _draw_marginals(figure, fit, refined, elements, total, seed)
    return figure


def overview(
    fit: Fit,
    refined: Refinement | None = None,
    *,
    sites: str | Iterable[str] | None = None,
    seed: Seed = None,
) -> Figure:
    """Draw `trace` above `marginals`, whose arguments it takes. `Fit.plot` calls this.

    Examples
    --------
    >>> import fastelbo as fe
    >>> len(overview(fe.fit(fe.from_log_density(lambda z: -z @ z, dim=2), seed=0)).axes)
    3
    """
    _check_arguments(fit, refined)
    elements, total = _select_elements(fit, sites)
    rows, columns = _compute_grid_shape(elements)
    heights = 3, _PANEL_INCHES[1] * rows + 0.6
    figure = pyplot.figure(figsize=(_PANEL_INCHES[0] * max(columns, 3), sum(heights)), layout="constrained")
    above, below = figure.subfigures(2, 1, height_ratios=heights, squeeze=False)[:, 0]
    trace(fit, ax=above.subplots())
    _draw_marginals(below, fit, refined, elements, total, seed)
    return figure


def _check_arguments(fit: Fit, refined: Refinement | None) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must come from fastelbo.fit, not be a {type(fit).__name__}")
    if refined is not None and not isinstance(refined, Refinement):
        raise TypeError(f"refined must come from fastelbo.refine, not be a {type(refined).__name__}")
    if refined is not None and refined.model.site_shapes != fit.model.site_shapes:
        raise ValueError("refined and fit come from models with different sites")


def _select_elements(fit: Fit, sites: str | Iterable[str] | None) -> tuple[list[Element], int]:
    """The elements to show, and how many the sites have in all."""
    drawn, latents = fit.q._sample_sites(fit.model, 2, 0, fit._threads), fit.model.site_shapes
    every = {name: values.shape[1:] for name, values in drawn.items()}
    shapes, _ = select_sites(every, latents, latents if sites is None else sites)
    turns = []
    for site, (name, shape) in enumerate(shapes.items()):
        # A latent's fixed elements, such as the zeros of a Cholesky factor, have nothing to show.
        shown = np.flatnonzero((drawn[name][0] != drawn[name][1]) | (name not in latents))[:_MAX_PANELS]
        for turn, index in enumerate(shown):
            turns.append((turn, site, (name, tuple(map(int, np.unravel_index(index, shape))))))
    if not turns:
        raise ValueError("sites must name at least one site that has elements which vary")
    chosen = sorted(sorted(turns)[:_MAX_PANELS], key=lambda turn: turn[1])
    return [element for *_, element in chosen], sum(map(math.prod, shapes.values()))


def _compute_grid_shape(elements: list[Element]) -> tuple[int, int]:
    rows = math.ceil(len(elements) / _COLUMNS)
    return rows, math.ceil(len(elements) / rows)


def _extract_columns(chunks: Iterable[Mapping[str, np.ndarray]], elements: list[Element]) -> np.ndarray:
    """The elements' constrained values, as (elements, draws)."""
    parts = ([np.moveaxis(values[name], 0, -1)[index] for name, index in elements] for values in chunks)
    return np.concatenate([np.array(part, float) for part in parts], axis=1)


def _draw_marginals(
    figure: FigureBase, fit: Fit, refined: Refinement | None, elements: list[Element], total: int, seed: Seed
) -> None:
    rng, layers = make_generator(seed), []
    corrected = fit._points if refined is None else refined.points
    if corrected is not None:
        points = corrected.reshape(-1, fit.model.dim)
        starts = range(0, len(points), _CHUNK)
        chunks = (fit.model._compute_site_values(points[index : index + _CHUNK], rng) for index in starts)
        source, label = (fit.correction, "corrected") if refined is None else (refined, "refined")
        label += "" if source and source.converged else " (not converged)"
        layers.append((_extract_columns(chunks, elements), TRUTH, label, True))
    chunks = (fit.q._sample_sites(fit.model, _CHUNK, rng, fit._threads) for _ in range(_DRAWS // _CHUNK))
    layers.append((_extract_columns(chunks, elements), APPROXIMATION, f"q ({fit.family})", corrected is None))

    for panel, (name, index) in enumerate(elements):
        ax = prepare_axes(
            figure.add_subplot(*_compute_grid_shape(elements), panel + 1), format_element_name(name, index)
        )
        ax.spines["left"].set_visible(False)
        ax.set_yticks([])
        ax.ticklabel_format(axis="x", useOffset=True)
        ax.locator_params("x", nbins=4)
        columns = [values[panel][np.isfinite(values[panel])] for values, *_ in layers]
        ends = [np.quantile(column, [0.004, 0.996]) for column in columns if len(column)]
        for column, (_, colour, label, filled) in zip(columns, layers, strict=True):
            if len(column):
                x, density = _estimate_density(column, float(np.min(ends)), float(np.max(ends)))
                ax.plot(x, density, color=colour, linewidth=1.5, label=label)
                ax.fill_between(x, density, color=colour, alpha=0.2 * filled, linewidth=0)
        ax.set_ylim(bottom=0)
    note = f"{len(elements)} of {total:,} elements; choose with sites=" if total > len(elements) else None
    handles, labels = ax.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False, title=note)


def _estimate_density(values: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """A binned kernel estimate of Silverman's width, reflected so that it keeps to the support."""
    margin = 1e-9 * max(abs(low), abs(high), 1e-290)
    counts, edges = np.histogram(values, 256, (low - margin, high + margin))
    step, spread = edges[1] - edges[0], np.ptp(np.quantile(values, [0.25, 0.75])) / 1.34
    width = float(np.clip(1.06 * spread * len(values) ** -0.2 / step, 0.5, 16))
    return edges[:-1] + step / 2, gaussian_filter1d(counts / (len(values) * step), width)
