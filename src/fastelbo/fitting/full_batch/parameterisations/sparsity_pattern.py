"""The sparse family's pattern, from the sets of latents that occur together in the model's terms.

The best Gaussian's precision is the mean Hessian, so it has the Hessian's pattern: the family loses
nothing to a full-rank one as long as the factor's fill-in is kept.
"""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.linalg import spilu

from fastelbo._native.symbolic_cholesky import compute_symbolic_cholesky
from fastelbo.approximations.gaussian.precision import Structure

# A term that joins more latents than this adds to the low-rank part instead of the pattern.
_MAX_TERM_WIDTH = 128
# These bound memory: the draws needed grow with the widest row, and a step has one number an entry.
_MAX_NOISE_ELEMENTS = 1 << 24
_MAX_ENTRIES = 1 << 22
# Past this, exact minimum degree can take minutes on a well-connected graph.
_MAX_MINIMUM_DEGREE_DIM = 30_000


class SparsityPattern(NamedTuple):
    """`exact` says that no fill was dropped. `wide` lists the latents of the `wide_terms` left out."""

    structure: Structure
    exact: bool
    wide: np.ndarray
    wide_terms: int


def compute_sparsity_pattern(interactions: Any) -> SparsityPattern:
    """Order the latents to keep the fill-in small, and find it. `interactions` is CSR, (terms, dim)."""
    dim = interactions.shape[1]
    widths = np.diff(interactions.indptr)
    terms = interactions[(widths > 1) & (widths <= _MAX_TERM_WIDTH)]
    wide = interactions[widths > _MAX_TERM_WIDTH]
    order = compute_sampling_order(terms)
    terms = terms[:, order]
    max_parents = max(4, min(800, _MAX_NOISE_ELEMENTS // (2 * dim)))
    found = _compute_fill(terms, max_parents)
    exact = found is not None and found[2]
    if found is None or not exact:
        # Once fill must be dropped, wide rows would only keep an arbitrary part of it, at a high cost.
        max_parents = min(max_parents, max(20, max_parents // 8))
        terms = _add_direct_links(terms, max_parents)
        while (found := _compute_fill(terms, max_parents)) is None:
            max_parents //= 2
    return SparsityPattern(
        Structure(found[0], order[found[1]]), exact, np.flatnonzero(np.bincount(wide.indices)), wide.shape[0]
    )


def _compute_fill(terms: Any, max_parents: int) -> tuple[np.ndarray, np.ndarray, bool] | None:
    dim, terms = terms.shape[1], terms.sorted_indices()
    starts, members = terms.indptr.astype(np.intp), terms.indices.astype(np.intp)
    return compute_symbolic_cholesky(starts, members, dim, max_parents, _MAX_ENTRIES + 5 * dim)


def _add_direct_links(terms: Any, leading_count: int) -> Any:
    """Add a term for each latent and its leading neighbours, so that no cap drops those entries."""

    dim = terms.shape[1]
    neighbours = sparse.csr_array(terms.T @ terms[:, :leading_count])
    neighbours.resize((dim, dim))
    return sparse.vstack([terms, sparse.tril(neighbours) + sparse.eye_array(dim, dtype=bool)], format="csr")


def compute_sampling_order(terms: Any) -> np.ndarray:
    """Order latents of high degree first; within each level, the order keeps the fill-in small."""
    counts = np.bincount(terms.indices, minlength=terms.shape[1])
    # Minimum degree takes quadratic time on such columns, and would eliminate them last anyway.
    is_upper = counts > 10 * max(1, np.median(counts))
    upper, lower = np.flatnonzero(is_upper), np.flatnonzero(~is_upper)
    lower = lower[_order_by_minimum_degree(terms[:, lower])[::-1]]
    return np.concatenate([upper[compute_sampling_order(terms[:, upper])], lower]) if len(upper) else lower


def _order_by_minimum_degree(terms: Any) -> np.ndarray:
    """Return an elimination order."""

    dim = terms.shape[1]
    graph = sparse.csc_array(terms.T @ terms, dtype=float) + 2.0 * dim * sparse.eye_array(dim, format="csc")
    # SciPy offers its orderings only with a factorisation; this one drops all but the diagonal.
    options = {"drop_tol": 1, "fill_factor": 1, "diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    method = "MMD_AT_PLUS_A" if dim <= _MAX_MINIMUM_DEGREE_DIM else "COLAMD"
    return np.argsort(spilu(graph, permc_spec=method, **options).perm_c)
