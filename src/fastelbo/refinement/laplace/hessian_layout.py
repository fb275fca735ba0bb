"""The sparsity pattern of the Hessian in x, its colouring, and the pattern of its Cholesky factor.

The pattern is read from differences of the gradient, so it needs no graph. An entry that this misses makes
the proposal less efficient, and never biased.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from fastelbo._native.hessian_colouring import colour_rows
from fastelbo._native.symbolic_cholesky import compute_symbolic_cholesky
from fastelbo.approximations.gaussian.base import Array
from fastelbo.fitting.full_batch.parameterisations.sparsity_pattern import compute_sampling_order
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.laplace.options import OPTIONS
from fastelbo.refinement.laplace.probes import iterate_axis_probes

_OPTIONS = OPTIONS.hessian


class HessianLayout(NamedTuple):
    """Rows are in the order of elimination."""

    coordinates: np.ndarray  # the model's coordinate for each row
    steps: Array  # the forward difference for each row
    starts: np.ndarray  # with `columns`, the lower triangle of the factor in CSR form
    columns: np.ndarray
    sources: np.ndarray  # for each entry, the coordinate of its column; -1 for fill-in
    colour_starts: np.ndarray  # with `colour_rows`, the rows of each colour in CSR form
    colour_rows: np.ndarray

    @property
    def colour_count(self) -> int:
        return len(self.colour_starts) - 1

    def count_multiplications(self) -> int:
        """Return the number of multiplications in one factorisation."""
        return int(np.diff(self.starts)[self.columns].sum())


def build_hessian_layout(
    context: RefinementContext, point: Array, latents: np.ndarray, conditional_sds: Array
) -> HessianLayout | None:
    """Probe the Hessian in the sorted `latents` at `point`. Return None if its factor is too large."""
    if (pairs := _find_nonzero_pairs(context, point, latents, conditional_sds)) is None:
        return None
    count = len(latents)
    order = np.argsort(-np.bincount(pairs.ravel(), minlength=count), kind="stable")
    keys, factor_keys = _compute_patterns(pairs, order)
    if factor_keys is None or len(factor_keys) > _OPTIONS.max_fill_ratio * len(keys):
        terms = np.ones(pairs.size, bool), pairs.ravel(), np.arange(0, pairs.size + 1, 2)
        order = compute_sampling_order(sparse.csr_array(terms, (len(pairs), count)))
        keys, factor_keys = _compute_patterns(pairs, order)
    if factor_keys is None:
        return None
    coordinates, row_keys = latents[order[::-1]], np.arange(count + 1) * count
    colours = colour_rows(np.searchsorted(keys, row_keys), keys % count)
    sources = np.full(len(factor_keys), -1)
    sources[np.searchsorted(factor_keys, keys)] = coordinates[keys % count]
    return HessianLayout(
        coordinates,
        _OPTIONS.step_sds * conditional_sds[coordinates],
        np.searchsorted(factor_keys, row_keys),
        factor_keys % count,
        sources,
        np.append(0, np.bincount(colours).cumsum()),
        np.argsort(colours, kind="stable"),
    )


def _find_nonzero_pairs(
    context: RefinementContext, point: Array, latents: np.ndarray, conditional_sds: Array
) -> np.ndarray | None:
    """Return the (pairs, 2) indices into `latents` of the entries below the diagonal."""
    batches, pair_count = [], 0
    for coordinates, _, gradients in iterate_axis_probes(context, point, latents, conditional_sds):
        changes = np.abs(gradients[1:] - gradients[0]) * conditional_sds
        is_zero = changes[:, latents] < _OPTIONS.min_partial_correlation
        rows, columns = np.nonzero(~is_zero & (latents < coordinates[:, None]))
        batches.append(np.column_stack([np.searchsorted(latents, coordinates)[rows], columns]))
        if (pair_count := pair_count + len(batches[-1])) > _OPTIONS.max_entries:
            return None
    return np.concatenate(batches)


def _compute_patterns(pairs: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the sorted keys row * count + column of the Hessian's lower triangle, and of its factor's.

    `order` is eliminated last first. The factor is None if it has too many entries.
    """
    count = len(order)
    first, second = np.argsort(order)[pairs].T
    members = np.column_stack([np.minimum(first, second), np.maximum(first, second)])
    last_key = count * count - 1  # reverses both the rows and the columns
    keys = np.sort(np.append(last_key - members @ [count, 1], np.arange(count) * (count + 1)))
    clique_starts = np.arange(0, members.size + 1, 2)
    filled = compute_symbolic_cholesky(clique_starts, members.ravel(), count, count, _OPTIONS.max_entries)
    if filled is None:
        return keys, None
    return keys, np.sort(last_key - filled[1] * count - np.repeat(np.arange(count), np.diff(filled[0])))
