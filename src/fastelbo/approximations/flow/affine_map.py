"""The affine map of any Gaussian family, in one form: z = loc + B^-1 R w.

B is sparse and triangular, and R = I + K' diag(weights) K is symmetric. Points are (n, dim) arrays.
"""

from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.linalg import lapack

from fastelbo._native.whitening import SparseWhitening
from fastelbo.approximations.gaussian import FullRank, LowRank, MeanField, SparsePrecision
from fastelbo.approximations.gaussian.base import Array
from fastelbo.approximations.gaussian.precision import Precision, Structure

type Gaussian = MeanField | FullRank | LowRank | SparsePrecision


class AffineMap:
    """Maps standard normal w to draws of `gaussian`, whose largest log density is `log_peak`."""

    def __init__(self, gaussian: Gaussian) -> None:
        if isinstance(gaussian, FullRank):
            gaussian = make_ordered_gaussian(gaussian.loc, gaussian.scale_tril, np.arange(gaussian.dim))
        dim = gaussian.dim
        self.loc, self.log_peak = gaussian.loc, 0.5 * dim - gaussian.entropy()
        self._axes, self._weights = np.empty((0, dim)), np.empty(0)
        if isinstance(gaussian, SparsePrecision):
            update = gaussian._precision.low_rank_update
            self.structure, self.values = gaussian._precision.structure, gaussian.values
            self._axes, self._weights = update.axes.T, -1 / (1 + 1 / update.widths)
        else:
            self.structure, self.values = _make_diagonal_structure(dim), 1 / gaussian.scale
        if isinstance(gaussian, LowRank):
            update = gaussian._covariance.low_rank_update
            self._axes, self._weights = update.axes.T, update.widths / (1 + 1 / update.widths)
        self._inverse_weights = -self._weights / (1 + self._weights * np.sum(self._axes**2, axis=1))
        self._triangle = Precision(self.structure, self.values, np.empty((dim, 0)))
        starts, columns = self.structure.starts, self.structure.columns
        self.whitening = SparseWhitening(
            self.loc, starts, columns, self.values, self._axes, self._weights, np.ones(dim)
        )

    @cached_property
    def inverse_rotation(self) -> SparseWhitening:
        """The compiled R^-1."""
        dim = len(self.loc)
        ones, indices = np.ones(dim), np.arange(dim + 1)
        return SparseWhitening(0 * ones, indices, indices[:-1], ones, self._axes, self._inverse_weights, ones)

    @cached_property
    def _matrix(self) -> Any:
        return self._triangle.to_csr()

    def apply(self, whitened: Array) -> Array:
        return self.loc + self._triangle.solve(self._rotate(whitened, self._weights).T).T

    def invert(self, z: Array) -> Array:
        return self._rotate((self._matrix @ (z - self.loc).T).T, self._inverse_weights)

    def pull_back(self, gradients: Array) -> Array:
        """Turn gradients with respect to z into ones with respect to w."""
        return self._rotate(self._triangle.solve_transposed(gradients.T).T, self._weights)

    def push_forward(self, gradients: Array) -> Array:
        """Turn gradients with respect to w into ones with respect to z."""
        return self._rotate(gradients, self._inverse_weights) @ self._matrix

    def _rotate(self, rows: Array, weights: Array) -> Array:
        return rows + (rows @ self._axes.T * weights) @ self._axes if len(weights) else rows


def make_ordered_gaussian(loc: Array, root: Array, order: np.ndarray) -> SparsePrecision:
    """Return the Gaussian with covariance root @ root.T, in a form that draws its coordinates in `order`."""
    # A QR factorisation avoids squaring the condition number.
    lower = np.linalg.qr(root[order].T, mode="r").T
    inverse = lapack.dtrtri(lower * np.sign(lower.diagonal()), lower=True)[0]
    rows, columns = np.tril_indices(len(loc))
    return SparsePrecision(loc, inverse[rows, columns], np.cumsum(np.arange(len(loc) + 1)), order[columns])


def _make_diagonal_structure(dim: int) -> Structure:
    return Structure(np.arange(dim + 1), np.arange(dim))
