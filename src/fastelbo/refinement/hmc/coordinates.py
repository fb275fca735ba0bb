"""Coordinates u in which the posterior is nearly a standard normal, and how draws improve them.

The new covariance is the geometric mean of the draws' covariance and the inverse of their gradients'. That
is exact for a Gaussian posterior however poorly the draws cover it, so it is far less noisy than either.
"""

from abc import ABC, abstractmethod

import numpy as np

from fastelbo._native.whitening import DenseWhitening, SparseWhitening, Whitening
from fastelbo.approximations.gaussian import Family, FullRank, LowRank, SparsePrecision
from fastelbo.approximations.gaussian.base import LOG_2PI, Array

_MAX_DENSE_UPDATE_DIM = 256  # dimensions; above it, only each coordinate's scale is updated
_PRIOR_DRAWS = 10  # the weight of the present coordinates
# Lower bound on var(u) * var(gradient), which is at least 1 unless the density has a boundary.
_MIN_VARIANCE_PRODUCT = 0.25
_MAX_MEAN_CORRECTION = 0.25


class Coordinates(ABC):
    """z = whitening(u). The Gaussian that this makes of standard normal u has `log_peak` at its mean."""

    whitening: Whitening
    log_peak: float

    @abstractmethod
    def adapt(self, u: Array, gradients: Array) -> tuple[Coordinates, AffineTransform]:
        """Fit new coordinates to (n, dim) draws and the gradients of log p at them."""

    def to_whitened(self, z: Array) -> Array:
        """Invert `whitening` on (n, dim) points."""
        raise NotImplementedError


class AffineTransform:
    """old u = shift + factor @ new u, where a vector stands for a diagonal factor."""

    def __init__(self, u: Array, gradients: Array, dense: bool) -> None:
        centre, offsets = _centre_rows(u)
        mean_gradient, gradient_offsets = _centre_rows(gradients)
        if dense:
            covariance = _compute_geometric_mean(
                _estimate_covariance(offsets), _estimate_covariance(gradient_offsets)
            )
            self.factor, correction = np.linalg.cholesky(covariance), covariance @ mean_gradient
        else:
            draw_variances, gradient_variances = (
                _estimate_variances(offsets),
                _estimate_variances(gradient_offsets),
            )
            variances = draw_variances / np.sqrt(
                np.maximum(draw_variances * gradient_variances, _MIN_VARIANCE_PRODUCT)
            )
            self.factor, correction = np.sqrt(variances), variances * mean_gradient
        # The mean gradient is zero but for the same noise that moves the mean draw, so it cancels that.
        self.shift = centre + correction.clip(-_MAX_MEAN_CORRECTION, _MAX_MEAN_CORRECTION)

    def __call__(self, u: Array) -> Array:
        """Turn (n, dim) old coordinates into new ones."""
        if self.factor.ndim == 1:
            return (u - self.shift) / self.factor
        return (u - self.shift) @ np.linalg.inv(self.factor).T


class DenseCoordinates(Coordinates):
    def __init__(self, loc: Array, lower: Array) -> None:
        self.lower, self.whitening = lower, DenseWhitening(loc, lower)
        self.log_peak = -float(np.log(lower.diagonal()).sum()) - 0.5 * len(loc) * LOG_2PI

    def adapt(self, u: Array, gradients: Array) -> tuple[Coordinates, AffineTransform]:
        transform = AffineTransform(u, gradients, dense=len(self.lower) <= _MAX_DENSE_UPDATE_DIM)
        lower = self.lower * transform.factor if transform.factor.ndim == 1 else self.lower @ transform.factor
        return DenseCoordinates(self.whitening(transform.shift), lower), transform

    def to_whitened(self, z: Array) -> Array:
        return np.linalg.solve(self.lower, (z - self.whitening(np.zeros(len(self.lower)))).T).T


class SparseCoordinates(Coordinates):
    """`base` is what `SparseWhitening` takes between loc and scale."""

    def __init__(self, loc: Array, base: tuple, scale: Array, log_peak: float) -> None:
        self.base, self.scale, self.log_peak = base, scale, log_peak
        starts, columns, values, axes, weights = base
        self.whitening = SparseWhitening(loc, starts, columns, values, axes, weights, scale)

    def adapt(self, u: Array, gradients: Array) -> tuple[Coordinates, AffineTransform]:
        transform = AffineTransform(u, gradients, dense=False)
        log_peak = self.log_peak - float(np.log(transform.factor).sum())
        return SparseCoordinates(
            self.whitening(transform.shift), self.base, self.scale * transform.factor, log_peak
        ), transform

    def to_whitened(self, z: Array) -> Array:
        starts, columns, values, axes, weights = self.base
        order, u = columns[starts[1:] - 1], np.empty(z.shape)
        for row, offsets in zip(u, z - self.whitening(np.zeros(len(self.scale))), strict=True):
            row[order] = np.add.reduceat(values * offsets[columns], starts[:-1])
        inverse_weights = -weights / (1 + weights * np.sum(axes**2, axis=1))
        return (u + (u @ axes.T * inverse_weights) @ axes) / self.scale


def make_coordinates(q: Family) -> Coordinates:
    """The coordinates in which a Gaussian q is standard. Any other q gives its means and SDs."""
    if isinstance(q, FullRank):
        return DenseCoordinates(q.loc, q.scale_tril)
    ones, log_peak = np.ones(q.dim), 0.5 * q.dim
    if isinstance(q, SparsePrecision):
        spike = q._precision.low_rank_update
        base = q.indptr, q.indices, q.values, spike.axes.T, -1 / (1 + 1 / spike.widths)
        return SparseCoordinates(q.loc, base, ones, log_peak - q.entropy())
    diagonal = np.arange(q.dim + 1), np.arange(q.dim)
    if isinstance(q, LowRank):
        spike = q._covariance.low_rank_update
        base = *diagonal, 1 / q.scale, spike.axes.T, spike.widths / (1 + 1 / spike.widths)
        return SparseCoordinates(q.loc, base, ones, log_peak - q.entropy())
    base = *diagonal, ones, np.empty((0, q.dim)), np.empty(0)
    return SparseCoordinates(q.mean, base, q.sd, -float(np.log(q.sd).sum()) - 0.5 * q.dim * LOG_2PI)


def estimate_largest_sd(u: Array) -> float:
    """The largest SD of (draws, chains, dim) points along any direction.

    Half of the chains choose the direction and the others measure it, or noise would inflate it.
    """
    offsets = _centre_rows(u.swapaxes(0, 1).reshape(-1, u.shape[2]))[1]
    choosing, measuring = np.array_split(offsets, 2)
    variances = _estimate_variances(offsets)
    direction = choosing[:, variances.argmax()] @ choosing
    for _ in range(6):
        direction = (choosing @ (direction / (np.linalg.norm(direction) or 1))) @ choosing
    along = measuring @ direction / (np.linalg.norm(direction) or 1)
    return float(np.sqrt(max(variances.max(), np.mean(along**2))))


def _centre_rows(rows: Array) -> tuple[Array, Array]:
    """Return the winsorised mean and offsets. In a funnel, the raw rows have infinite variance."""
    offsets = rows - (median := np.median(rows[:: 1 + len(rows) // 128], axis=0))
    lengths = np.sqrt(np.einsum("nd,nd->n", offsets, offsets))
    limit = 3 * np.quantile(lengths, 0.75)
    offsets *= np.divide(limit, lengths, out=np.ones(len(rows)), where=lengths > limit)[:, None]
    mean = offsets.mean(axis=0)
    return median + mean, offsets - mean


def _estimate_variances(offsets: Array) -> Array:
    return (np.einsum("nd,nd->d", offsets, offsets) + _PRIOR_DRAWS) / (len(offsets) + _PRIOR_DRAWS)


def _estimate_covariance(offsets: Array) -> Array:
    count, dim = offsets.shape
    scatter = offsets.T @ offsets
    weight = _PRIOR_DRAWS + dim
    # The second term keeps the condition number small enough for a Cholesky factorisation.
    return (scatter + (weight + 1e-7 * scatter.trace()) * np.eye(dim)) / (count + weight)


def _compute_geometric_mean(covariance: Array, gradient_covariance: Array) -> Array:
    """Solve S @ gradient_covariance @ S = covariance for S."""
    root = np.linalg.cholesky(covariance)
    products, axes = np.linalg.eigh(root.T @ gradient_covariance @ root)
    half = root @ axes * np.maximum(products, max(_MIN_VARIANCE_PRODUCT, 1e-12 * products[-1])) ** -0.25
    return half @ half.T
