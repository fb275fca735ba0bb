"""The Gaussian whose precision has a sparse triangular factor."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.structured import SparseKernels
from fastelbo._native.symbolic_cholesky import compute_symbolic_cholesky
from fastelbo.approximations.gaussian.base import (
    Array,
    Family,
    check_parameter,
    compute_gaussian_entropy,
    require_positive,
)
from fastelbo.approximations.gaussian.low_rank_update import check_factor
from fastelbo.approximations.gaussian.precision import Precision, Structure
from fastelbo.errors import LimitError

MAX_FILL = 50_000_000  # entries that `sd` may add to the pattern


class SparsePrecision(Family):
    """A Gaussian with precision root.T @ root + factor @ factor.T, where root is sparse and triangular.

    Each row of root says how one coordinate depends on those drawn before it. `values`, `indptr` and
    `indices` hold the rows in the order of drawing, in CSR form, with each row's entries in that order
    too, so that its positive diagonal comes last. A lower-triangular SciPy CSR array with sorted
    indices is of this form. Drawing costs as much as there are entries.

    Parameters
    ----------
    loc : array_like, shape (dim,)
        The mean, on the unconstrained scale.
    values : array_like, shape (entries,)
    indptr : array_like of int, shape (dim + 1,)
    indices : array_like of int, shape (entries,)
        The pattern. It is fixed, so gradients are for `loc`, `values` and `factor` alone.
    factor : array_like, shape (dim, rank), optional
        Directions of extra precision, such as that of a soft constraint on a sum.

    Examples
    --------
    A random walk, z[i] = z[i - 1] + noise[i]:

    >>> import fastelbo as fe
    >>> q = fe.SparsePrecision([0, 0, 0], [1, -1, 1, -1, 1], [0, 1, 3, 5], [0, 0, 1, 1, 2])
    >>> q.sd**2
    array([1., 2., 3.])
    """

    values: Array
    indptr: np.ndarray
    indices: np.ndarray
    factor: Array
    _precision: Precision

    def __init__(
        self,
        loc: ArrayLike,
        values: ArrayLike,
        indptr: ArrayLike,
        indices: ArrayLike,
        factor: ArrayLike | None = None,
    ) -> None:
        loc, values = check_parameter(loc, "loc"), check_parameter(values, "values")
        indptr, indices = (
            _check_integers(indptr, "indptr", len(loc) + 1),
            _check_integers(indices, "indices", len(values)),
        )
        factor = check_factor(np.zeros((len(loc), 0)) if factor is None else factor, len(loc))
        structure = Structure(indptr, indices)
        require_positive(values[structure.diagonal], "the last value of each row")
        with np.errstate(all="ignore"):
            precision = vars(self)["_precision"] = Precision(structure, values, factor)
        max_log_q = 0.5 * len(loc) - compute_gaussian_entropy(len(loc), precision.compute_log_determinant())
        if not np.isfinite(max_log_q):
            raise ValueError("factor overflows when divided by root")
        kernels = SparseKernels(loc, precision, max_log_q)
        super().__init__(kernels, loc=loc, values=values, indptr=indptr, indices=indices, factor=factor)

    @property
    def root(self) -> Any:
        """The sparse factor, as a SciPy CSR array with its rows in the order of the coordinates."""
        return self._precision.to_csr()

    @cached_property
    def sd(self) -> Array:
        sd = np.sqrt(_add_fill_in(self._precision).compute_variances())
        sd.setflags(write=False)
        return sd

    def entropy(self) -> float:
        return compute_gaussian_entropy(self.dim, self._precision.compute_log_determinant())

    def _log_prob(self, z: Array) -> Array:
        offsets = (z - self.loc).T
        squares = np.sum((self.root @ offsets) ** 2, axis=0) + np.sum((self.factor.T @ offsets) ** 2, axis=0)
        return 0.5 * (self.dim - squares) - self.entropy()

    def _transform_noise(self, noise: Array) -> tuple[Array, Array]:
        z = self.loc + self._precision.compute_offsets(noise.T).T
        return z, self._precision.low_rank_update.compute_log_q(noise.T, self.entropy())

    def _multiply_covariance(self, vectors: Array) -> Array:
        axes, whitened = self._precision.low_rank_update.axes, self._precision.solve_transposed(vectors.T)
        return self._precision.solve(whitened - axes @ (axes.T @ whitened)).T

    def _compute_score(self, noise: Array) -> Array:
        return -(noise[:, : self.dim] @ self.root + noise[:, self.dim :] @ self.factor.T)

    def _pull_back_to_parameters(self, noise: Array, gradients: Array) -> dict[str, Array]:
        values, factor = self._precision.pull_back(
            noise.T, self._precision.compute_offsets(noise.T), gradients.T
        )
        return {"loc": gradients.mean(axis=0), "values": values / len(noise), "factor": factor / len(noise)}

    def _pull_back_to_noise(self, noise: Array, gradient: Array) -> Array:
        update, whitened = (
            self._precision.low_rank_update,
            self._precision.solve_transposed(gradient[:, None])[:, 0],
        )
        projection = whitened @ update.axes
        return np.concatenate([whitened - update.axes @ projection, projection @ update.mixing])

    def _compute_entropy_gradient(self, noise: Array) -> dict[str, Array]:
        return dict(zip(("values", "factor"), self._precision.compute_entropy_gradient(), strict=True))


def _check_integers(value: ArrayLike, name: str, length: int) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "iu" or array.shape != (length,):
        raise ValueError(f"{name} must hold {length} integers, not {array.dtype} of shape {array.shape}")
    array = array.astype(np.intp)
    array.setflags(write=False)
    return array


def _add_fill_in(precision: Precision) -> Precision:
    """Return the same matrix, with explicit zeros at the fill-in of symbolic elimination."""
    old, dim = precision.structure, precision.dim
    positions = np.argsort(old.order)[old.columns]
    filled = compute_symbolic_cholesky(old.starts, positions, dim, dim, len(positions) + MAX_FILL)
    if filled is None:
        raise LimitError(f"exact SDs would add over {MAX_FILL:,} entries to this pattern; use those of draws")
    new = Structure(filled[0], old.order[filled[1]])
    rows = np.arange(dim) * dim
    entry_indices = np.searchsorted(
        np.repeat(rows, new.widths) + filled[1], np.repeat(rows, old.widths) + positions
    )
    values = np.zeros(new.pattern.size)
    values[entry_indices] = precision.values
    return Precision(new, values, precision.factor)
