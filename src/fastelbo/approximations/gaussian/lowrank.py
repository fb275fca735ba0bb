"""The Gaussian whose covariance is diagonal plus low rank."""

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.structured import LowRankKernels
from fastelbo.approximations.gaussian.base import (
    Array,
    Family,
    check_parameter,
    compute_gaussian_entropy,
    compute_gaussian_log_q,
    require_positive,
)
from fastelbo.approximations.gaussian.low_rank_update import LowRankUpdate, check_factor


class Covariance:
    """The linear algebra of diag(scale)^2 + factor factor'."""

    def __init__(self, scale: Array, factor: Array) -> None:
        self.scale, self.factor = scale, factor
        self.low_rank_update = LowRankUpdate(factor / scale[:, None])

    def compute_log_determinant(self) -> float:
        """The log determinant of a square root of the covariance."""
        return float(np.log(self.scale).sum()) + self.low_rank_update.half_log_determinant

    def compute_scaled_precision_diagonal(self) -> Array:
        """scale^2 times the precision's diagonal."""
        # The difference can cancel, but no precision is below that of the coordinate's marginal.
        lower_bound = 1 / (1 + np.sum((self.factor / self.scale[:, None]) ** 2, axis=1))
        return np.maximum(1 - np.sum(self.low_rank_update.axes**2, axis=1), lower_bound)

    def compute_entropy_gradient(self) -> tuple[Array, Array]:
        """The derivatives of the entropy with respect to `scale` and `factor`."""
        return (
            self.compute_scaled_precision_diagonal() / self.scale,
            self.low_rank_update.axes @ self.low_rank_update.mixing / self.scale[:, None],
        )


class LowRank(Family):
    """A Gaussian with covariance diag(scale)² + factor @ factor.T.

    A draw is ``loc + scale * noise[:dim] + factor @ noise[dim:]``, and costs dim times rank.

    Parameters
    ----------
    loc : array_like, shape (dim,)
        The mean, on the unconstrained scale.
    scale : array_like, shape (dim,)
        The standard deviations of the independent part, all positive.
    factor : array_like, shape (dim, rank)
        The directions along which the coordinates move together. rank is at most dim.

    Examples
    --------
    >>> import fastelbo as fe
    >>> q = fe.LowRank([0.0, 0.0], [3.0, 1.0], [[4.0], [0.0]])
    >>> q.sd, q.noise_dim
    (array([5., 1.]), 3)
    """

    scale: Array
    factor: Array
    _covariance: Covariance

    def __init__(self, loc: ArrayLike, scale: ArrayLike, factor: ArrayLike) -> None:
        loc = check_parameter(loc, "loc")
        scale, factor = check_parameter(scale, "scale", loc.shape), check_factor(factor, len(loc))
        require_positive(scale, "scale")
        with np.errstate(all="ignore"):
            covariance = vars(self)["_covariance"] = Covariance(scale, factor)
        max_log_q = 0.5 * len(loc) - compute_gaussian_entropy(len(loc), covariance.compute_log_determinant())
        if not np.isfinite(max_log_q):
            raise ValueError("factor / scale overflows")
        super().__init__(LowRankKernels(loc, covariance, max_log_q), loc=loc, scale=scale, factor=factor)

    @property
    def sd(self) -> Array:
        return np.hypot.reduce(np.column_stack([self.scale, self.factor]), axis=1)

    def entropy(self) -> float:
        return compute_gaussian_entropy(self.dim, self._covariance.compute_log_determinant())

    def _log_prob(self, z: Array) -> Array:
        return compute_gaussian_log_q(
            self._covariance.low_rank_update.multiply_inverse_sqrt(((z - self.loc) / self.scale).T).T,
            self.entropy(),
        )

    def _transform_noise(self, noise: Array) -> tuple[Array, Array]:
        z = self.loc + self.scale * noise[:, : self.dim] + noise[:, self.dim :] @ self.factor.T
        return z, self._covariance.low_rank_update.compute_log_q(noise.T, self.entropy())

    def _multiply_covariance(self, vectors: Array) -> Array:
        return vectors * self.scale**2 + vectors @ self.factor @ self.factor.T

    def _compute_score(self, noise: Array) -> Array:
        return -self._covariance.low_rank_update.compute_conditioned_noise(noise.T).T / self.scale

    def _pull_back_to_parameters(self, noise: Array, gradients: Array) -> dict[str, Array]:
        return {
            "loc": gradients.mean(axis=0),
            "scale": (gradients * noise[:, : self.dim]).mean(axis=0),
            "factor": gradients.T @ noise[:, self.dim :] / len(noise),
        }

    def _pull_back_to_noise(self, noise: Array, gradient: Array) -> Array:
        return np.concatenate([gradient * self.scale, gradient @ self.factor])

    def _compute_entropy_gradient(self, noise: Array) -> dict[str, Array]:
        return dict(zip(("scale", "factor"), self._covariance.compute_entropy_gradient(), strict=True))
