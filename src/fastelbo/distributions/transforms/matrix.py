"""Transforms onto Cholesky factors. A vector holds a strict lower triangle row by row."""

import math
from typing import Any

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.numerics import (
    LOG_2,
    broadcast_result,
    cholesky,
    get_diagonal,
    softplus,
    solve_lower,
    to_real_array,
)
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.distributions.transforms.base import Transform
from fastelbo.distributions.transforms.scalar import ExpTransform, SoftplusTransform
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape, get_broadcast_shape
from fastelbo.graph.tracing.linalg import from_cholesky


def _compute_triangle_size(length: int) -> int:
    """Return n such that 1 + 2 + ... + n is `length`."""
    side = (math.isqrt(8 * length + 1) - 1) // 2
    if side * (side + 1) != 2 * length:
        raise ModelError(f"a vector of length {length} does not fill a triangle")
    return side


def _get_square_size(shape: Shape, owner: Transform) -> int:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ModelError(f"the support {owner.codomain} needs square matrices, but got shape {shape}")
    return shape[-1]


def _from_strict_triangle(x: Array, side: int, on_diagonal: Array) -> Array:
    rest = np.eye(side) * on_diagonal
    if side == 1:
        return broadcast_result(rest, (*x.shape[:-1], 1, 1))
    positions = np.zeros((side, side), np.int64)
    positions[np.tril_indices(side, -1)] = np.arange(x.shape[-1])
    return np.where(np.tri(side, k=-1, dtype=bool), x[..., positions], rest)


def _extract_strict_triangle(matrix: Array) -> Array:
    rows, columns = np.tril_indices(matrix.shape[-1], -1)
    return matrix[..., rows, columns]


def _log_sech(x: Array) -> Array:
    return x - softplus(2 * x) + LOG_2


class CorrCholeskyTransform(Transform):
    """Onto Cholesky factors of correlation matrices, from the arctanh of the partial correlations."""

    domain, codomain = constraints.real_vector, constraints.corr_cholesky

    def _forward(self, x: Array) -> Array:
        side = _compute_triangle_size(x.shape[-1]) + 1
        # Each element leaves a fraction sech(x) of its row's remaining length to those after it.
        log_fractions = _from_strict_triangle(_log_sech(x), side, 0.0)
        remaining = np.exp(np.cumsum(log_fractions, axis=-1) - log_fractions)
        return self.codomain.certify(_from_strict_triangle(np.tanh(x), side, 1.0) * remaining)

    def _inverse(self, y: Array) -> Array:
        after = np.square(y) @ np.tri(y.shape[-1], k=-1)
        return np.arcsinh(_extract_strict_triangle(y) / np.sqrt(_extract_strict_triangle(after)))

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        rows, columns = np.tril_indices(y.shape[-1], -1)
        return np.sum((rows - columns + 1) * _log_sech(x), axis=-1)

    def forward_shape(self, shape: Shape) -> Shape:
        side = _compute_triangle_size(shape[-1]) + 1
        return (*shape[:-1], side, side)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], math.comb(_get_square_size(shape, self), 2))


class LowerCholeskyTransform(Transform):
    """Onto lower triangular matrices with a positive diagonal, whose logs come last in the vector."""

    domain, codomain = constraints.real_vector, constraints.lower_cholesky
    _to_diagonal: Transform = ExpTransform()

    def _forward(self, x: Array) -> Array:
        side = _compute_triangle_size(x.shape[-1])
        on_diagonal = self._to_diagonal(x[..., None, -side:])
        return self.codomain.certify(_from_strict_triangle(x[..., :-side], side, on_diagonal))

    def _inverse(self, y: Array) -> Array:
        return np.concatenate([_extract_strict_triangle(y), self._to_diagonal.inv(get_diagonal(y))], axis=-1)

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return np.sum(
            self._to_diagonal.log_abs_det_jacobian(x[..., -y.shape[-1] :], get_diagonal(y)), axis=-1
        )

    def forward_shape(self, shape: Shape) -> Shape:
        side = _compute_triangle_size(shape[-1])
        return (*shape[:-1], side, side)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], math.comb(_get_square_size(shape, self) + 1, 2))


class SoftplusLowerCholeskyTransform(LowerCholeskyTransform):
    """As `LowerCholeskyTransform`, but the diagonal is a softplus."""

    codomain = constraints.softplus_lower_cholesky
    _to_diagonal = SoftplusTransform()


class ScaledUnitLowerCholeskyTransform(SoftplusLowerCholeskyTransform):
    """As `SoftplusLowerCholeskyTransform`, but each row is relative to its diagonal element."""

    codomain = constraints.scaled_unit_lower_cholesky

    def _forward(self, x: Array) -> Array:
        side = _compute_triangle_size(x.shape[-1])
        unit = _from_strict_triangle(x[..., :-side], side, 1.0)
        return self.codomain.certify(unit * self._to_diagonal(x[..., -side:, None]))

    def _inverse(self, y: Array) -> Array:
        unit = y / get_diagonal(y)[..., None]
        return np.concatenate(
            [_extract_strict_triangle(unit), self._to_diagonal.inv(get_diagonal(y))], axis=-1
        )

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return super()._compute_log_jacobian(x, y) + np.sum(
            np.arange(y.shape[-1]) * np.log(get_diagonal(y)), axis=-1
        )


class CholeskyTransform(Transform):
    """From a positive definite matrix to its Cholesky factor."""

    domain, codomain = constraints.positive_definite, constraints.lower_cholesky

    def _forward(self, x: Array) -> Array:
        return self.codomain.certify(cholesky(x))

    def _inverse(self, y: Array) -> Array:
        is_factor = is_traced(y) and constraints.lower_cholesky.provably_contains(y)
        return from_cholesky(y) if is_factor else y @ y.mT

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        side = y.shape[-1]
        return -np.sum(np.arange(side, 0, -1) * np.log(get_diagonal(y)), axis=-1) - side * LOG_2


class CorrMatrixCholeskyTransform(CholeskyTransform):
    """From a correlation matrix to its Cholesky factor."""

    domain, codomain = constraints.corr_matrix, constraints.corr_cholesky

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return -np.sum(np.arange(y.shape[-1])[::-1] * np.log(get_diagonal(y)), axis=-1)


class LowerCholeskyAffine(Transform):
    """y = loc + scale_tril @ x."""

    domain = codomain = constraints.real_vector

    def __init__(self, loc: Any, scale_tril: Any) -> None:
        self.loc, self.scale_tril = to_real_array(loc), to_real_array(scale_tril)
        _get_square_size(self.scale_tril.shape, self)

    def _forward(self, x: Array) -> Array:
        return self.loc + (self.scale_tril @ x[..., None])[..., 0]

    def _inverse(self, y: Array) -> Array:
        return solve_lower(self.scale_tril, (y - self.loc)[..., None])[..., 0]

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return broadcast_result(
            np.sum(np.log(get_diagonal(self.scale_tril)), axis=-1), self.forward_shape(x.shape)[:-1]
        )

    def forward_shape(self, shape: Shape) -> Shape:
        return get_broadcast_shape(tuple(shape), self.loc.shape, self.scale_tril.shape[:-1])

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.forward_shape(shape)
