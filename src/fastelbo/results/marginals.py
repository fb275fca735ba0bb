"""The statistics of each site under q.

An element that is a monotone function of one Gaussian coordinate is integrated exactly, which covers
most latents at a cost linear in their number. Other sites are summarised from draws, in bounded memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from fastelbo.approximations.base import Approximation
from fastelbo.approximations.gaussian import Family
from fastelbo.graph.flat_layout import compute_slices, join_points, split_points
from fastelbo.graph.node import Broadcast, Elementwise
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import Density, Model
from fastelbo.model.evaluation import Evaluator
from fastelbo.model.opaque import OpaqueDensity
from fastelbo.model.sites import Site
from fastelbo.results.marginal_check import GAUSSIANS, NORMAL_QUANTILES
from fastelbo.results.statistics import (
    Statistics,
    compute_column_statistics,
    reshape_statistics,
    summarise_draws,
)

# An even grid, unlike Gauss-Hermite nodes, stays accurate for the sigmoid of a wide Gaussian.
_GRID = np.linspace(-8, 12, 101)
_GRID_WEIGHTS = np.exp(-0.5 * _GRID**2) / np.exp(-0.5 * _GRID**2).sum()

_MAX_DRAWS, _MIN_DRAWS = 1 << 16, 400  # the maximum estimates SDs to 0.3%
_MAX_DRAWN_ELEMENTS = 1 << 24
_MAX_BUFFER_ELEMENTS = 1 << 24
_MAX_SINGLE_PASS_ELEMENTS, _MIN_SINGLE_PASS_DRAWS = 1 << 23, 100
_BATCH_ELEMENTS = 1 << 21
_MAX_PASSES = 8  # so that time stays linear in the size


def summarise_marginals(
    model: Density, q: Approximation, shapes: dict[str, tuple[int, ...]], seed: int, threads: int | None
) -> dict[str, Statistics]:
    """Summarise the sites named in `shapes`."""
    if not isinstance(q, Family):  # no unconstrained points, and a draw is too costly for several passes
        element_count = 1 + q._get_noise_dim(model) + sum(map(math.prod, shapes.values()))
        draw_count = min(max(_MAX_SINGLE_PASS_ELEMENTS // element_count, _MIN_SINGLE_PASS_DRAWS), _MAX_DRAWS)
        return summarise_draws(q._sample_sites(model, draw_count, seed, threads, list(shapes)))
    tables = _compute_exact_tables(model, q, shapes) if isinstance(q, GAUSSIANS) else {}
    sampled_shapes = {name: shape for name, shape in shapes.items() if name not in tables}
    element_count = q.dim + sum(map(math.prod, sampled_shapes.values()))
    draws = min(max(_MAX_DRAWN_ELEMENTS // max(element_count, 1), _MIN_DRAWS), _MAX_DRAWS)

    def iterate_batches(size: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(seed)
        return (q.sample(min(size, draws - row), seed=rng, threads=threads) for row in range(0, draws, size))

    drawn = summarise_points(model, sampled_shapes, draws, iterate_batches)
    return {
        name: drawn[name] if name in sampled_shapes else reshape_statistics(tables[name], shapes[name])
        for name in shapes
    }


def summarise_rows(
    model: Density, shapes: Mapping[str, tuple[int, ...]], z: np.ndarray
) -> dict[str, Statistics]:
    """Summarise sites at (n, dim) unconstrained points."""
    return summarise_points(model, shapes, len(z), lambda size: np.split(z, range(size, len(z), size)))


def summarise_points(
    model: Density,
    shapes: Mapping[str, tuple[int, ...]],
    draws: int,
    batches: Callable[[int], Iterable[np.ndarray]],
) -> dict[str, Statistics]:
    """Summarise sites at `draws` unconstrained points, which `batches(size)` yields in batches.

    Elements that do not fit in memory at once take further passes over the same points.
    """
    if not shapes:
        return {}
    columns = sum(map(math.prod, shapes.values()))
    size = max(_BATCH_ELEMENTS // max(model.dim + columns, 1), 1)
    width = max(_MAX_BUFFER_ELEMENTS // draws, math.ceil(columns / _MAX_PASSES), 1)
    table, buffer = np.empty((len(Statistics._fields), columns)), np.empty((draws, min(width, columns)))
    rng = np.random.default_rng(0)  # for discrete sites; a summary is the same every time
    for start in range(0, columns, width):
        part, block = slice(start, start + width), buffer[:, : columns - start]
        for row, z in zip(range(0, draws, size), batches(size), strict=True):
            values = model._compute_site_values(z, rng, list(shapes))
            block[row : row + size] = join_points(list(values.values()), len(z))[:, part]
        table[:, part] = compute_column_statistics(block)
    slices = compute_slices(shapes)
    return {name: reshape_statistics(table[:, slices[name]], shape) for name, shape in shapes.items()}


def _compute_exact_tables(model: Density, q: Family, names: Iterable[str]) -> dict[str, np.ndarray]:
    if isinstance(model, OpaqueDensity):
        return {name: _compute_gaussian_table(q.mean, q.sd) for name in names}
    if not isinstance(model, Model):
        return {}
    moments = split_points(np.stack([q.mean, q.sd]), model.latents)
    sites = (model.sites[name] for name in names)
    return {
        site.name: _compute_quadrature_table(site, *moments[site.unconstrained])
        for site in sites
        if site.unconstrained in moments and _is_elementwise(site)
    }


def _is_elementwise(site: Site) -> bool:
    """Whether a latent's bijection maps each coordinate alone, with bounds that are data."""
    steps = (x for x in sort_topologically([site.value]) if x.varies and x is not site.unconstrained)
    return all(isinstance(x.op, Elementwise | Broadcast) for x in steps)


def _compute_gaussian_table(mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    return np.vstack([mean, sd, mean + np.outer(NORMAL_QUANTILES, sd)])


def _compute_quadrature_table(site: Site, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    assert site.unconstrained is not None
    if site.value is site.unconstrained:
        return _compute_gaussian_table(mean.ravel(), sd.ravel())
    evaluator = Evaluator([site.unconstrained], [site.value])

    def evaluate_at(nodes: np.ndarray) -> np.ndarray:
        return evaluator(len(nodes), [mean + np.multiply.outer(nodes, sd)])[0].reshape(len(nodes), -1)

    quantiles = np.sort(evaluate_at(NORMAL_QUANTILES), axis=0)  # an upper bound makes the map decrease
    first, second = np.zeros((2, mean.size))
    step = max(_BATCH_ELEMENTS // mean.size, 1)
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, len(_GRID), step):
            offsets = evaluate_at(_GRID[start : start + step]) - quantiles[1]
            first += _GRID_WEIGHTS[start : start + step] @ offsets
            second += _GRID_WEIGHTS[start : start + step] @ offsets**2
        variance = np.where(np.isfinite(second), np.maximum(second - first**2, 0), np.inf)
    return np.vstack([quantiles[1] + first, np.sqrt(variance), quantiles])
