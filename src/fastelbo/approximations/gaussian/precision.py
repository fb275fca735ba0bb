"""The linear algebra of a precision matrix B'B + UU', where B is sparse and triangular and U is thin.

With V = B^-T U the precision is B'(I + VV')B, so a draw is B^-1 times noise whose covariance is
(I + VV')^-1. Vectors are the columns of (dim, count) arrays.
"""

from typing import Any

import numpy as np
lazy from scipy import sparse

from fastelbo._native.sparse_triangular import Pattern
from fastelbo.approximations.gaussian.base import Array
from fastelbo.approximations.gaussian.low_rank_update import LowRankUpdate


class Structure:
    """The sparsity pattern of B. Each row lists a coordinate's parents, then the coordinate itself."""

    def __init__(self, starts: np.ndarray, columns: np.ndarray) -> None:
        self.pattern = Pattern(starts, columns)
        self.starts, self.columns = starts, columns
        self.dim = self.pattern.dim
        self.widths = np.diff(starts)
        self.diagonal = starts[1:] - 1
        self.order = columns[self.diagonal]


class Precision:
    """`values` are the entries of B, and `factor` is U, of shape (dim, rank). The rank may be zero."""

    def __init__(self, structure: Structure, values: Array, factor: Array) -> None:
        self.structure, self.values, self.factor = structure, values, factor
        self.dim, self.rank = factor.shape
        self.low_rank_update = LowRankUpdate(self.solve_transposed(factor) if self.rank else factor)

    def to_csr(self) -> Any:
        """B, as a SciPy CSR array whose row i is the one that defines coordinate i."""
        structure = self.structure
        rows = sparse.csr_array(
            (self.values, structure.columns, structure.starts), shape=(self.dim, self.dim)
        )
        return rows[np.argsort(structure.order)]

    def solve(self, vectors: Array) -> Array:
        return self.structure.pattern.solve(self.values, vectors)

    def solve_transposed(self, vectors: Array) -> Array:
        return self.structure.pattern.solve_transposed(self.values, vectors)

    def compute_log_determinant(self) -> float:
        """The log determinant of a square root of the covariance."""
        return (
            -float(np.log(self.values[self.structure.diagonal]).sum())
            - self.low_rank_update.half_log_determinant
        )

    def compute_offsets(self, noise: Array) -> Array:
        """Centred draws, from dim + rank rows of standard normals."""
        return self.solve(self.low_rank_update.compute_conditioned_noise(noise))

    def pull_back(self, noise: Array, offsets: Array, gradients: Array) -> tuple[Array, Array]:
        """The derivatives of sum(gradients * offsets) with respect to `values` and `factor`."""
        outer, update = self.structure.pattern.compute_outer_product, self.low_rank_update
        offsets, whitened = np.ascontiguousarray(offsets), self.solve_transposed(gradients)
        if not self.rank:
            return -outer(whitened, offsets), np.zeros_like(self.factor)
        projection = update.axes.T @ whitened
        whitened -= update.axes @ projection
        solved, residual = self.solve(whitened), update.compute_residual(noise)
        values_gradient = -outer(whitened, offsets) - outer(update.axes @ residual, solved)
        return values_gradient, solved @ (residual.T @ update.mixing) - offsets @ (
            projection.T @ update.mixing
        )

    def compute_entropy_gradient(self) -> tuple[Array, Array]:
        """The derivatives of the entropy with respect to `values` and `factor`."""
        values_gradient, factor_gradient = np.zeros(len(self.values)), np.zeros_like(self.factor)
        if self.rank:
            solved = self.solve(self.low_rank_update.axes)
            values_gradient = self.structure.pattern.compute_outer_product(
                np.ascontiguousarray(self.low_rank_update.axes), solved
            )
            factor_gradient = -solved @ self.low_rank_update.mixing
        values_gradient[self.structure.diagonal] -= 1 / self.values[self.structure.diagonal]
        return values_gradient, factor_gradient

    def diagonal(self) -> Array:
        """The precision's diagonal."""
        return np.bincount(self.structure.columns, self.values**2, self.dim) + np.sum(self.factor**2, axis=1)

    def compute_variances(self) -> Array:
        """The covariance's diagonal. Each row's parents must form a clique."""
        variances = self.structure.pattern.compute_variances(self.values)
        if not self.rank:
            return variances
        # The difference can cancel, but no variance is below the one given all other coordinates.
        return np.maximum(
            variances - np.sum(self.solve(self.low_rank_update.axes) ** 2, axis=1), 1 / self.diagonal()
        )
