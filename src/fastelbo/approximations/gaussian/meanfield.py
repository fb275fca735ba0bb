"""The Gaussian with independent coordinates."""

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.meanfield import MeanFieldKernels
from fastelbo.approximations.gaussian.base import (
    Array,
    Family,
    check_parameter,
    compute_gaussian_entropy,
    compute_gaussian_log_q,
    require_positive,
)


class MeanField(Family):
    """A Gaussian with independent coordinates: z = loc + scale * noise.

    Parameters
    ----------
    loc : array_like, shape (dim,)
        The means, on the unconstrained scale.
    scale : array_like, shape (dim,)
        The standard deviations, all positive.

    Examples
    --------
    >>> import fastelbo as fe
    >>> q = fe.MeanField([0.0, 1.0], [1.0, 2.0])
    >>> q.sd, round(q.entropy(), 4)
    (array([1., 2.]), 3.531)
    """

    scale: Array

    def __init__(self, loc: ArrayLike, scale: ArrayLike) -> None:
        loc = check_parameter(loc, "loc")
        scale = check_parameter(scale, "scale", loc.shape)
        require_positive(scale, "scale")
        super().__init__(MeanFieldKernels(loc, scale), loc=loc, scale=scale)

    @property
    def sd(self) -> Array:
        return self.scale

    def entropy(self) -> float:
        return compute_gaussian_entropy(self.dim, np.log(self.scale).sum())

    def _log_prob(self, z: Array) -> Array:
        return compute_gaussian_log_q((z - self.loc) / self.scale, self.entropy())

    def _transform_noise(self, noise: Array) -> tuple[Array, Array]:
        return self.loc + self.scale * noise, compute_gaussian_log_q(noise, self.entropy())

    def _multiply_covariance(self, vectors: Array) -> Array:
        return vectors * self.scale**2

    def _compute_score(self, noise: Array) -> Array:
        return -noise / self.scale

    def _pull_back_to_parameters(self, noise: Array, gradients: Array) -> dict[str, Array]:
        return {"loc": gradients.mean(axis=0), "scale": (gradients * noise).mean(axis=0)}

    def _pull_back_to_noise(self, noise: Array, gradient: Array) -> Array:
        return gradient * self.scale

    def _compute_entropy_gradient(self, noise: Array) -> dict[str, Array]:
        return {"scale": 1 / self.scale}
