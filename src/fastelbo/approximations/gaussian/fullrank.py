"""The Gaussian with any covariance."""

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.linalg import solve_triangular

from fastelbo._native.fullrank import FullRankKernels
from fastelbo.approximations.gaussian.base import (
    Array,
    Family,
    check_parameter,
    compute_gaussian_entropy,
    compute_gaussian_log_q,
    require_elementwise,
    require_positive,
)
from fastelbo.errors import LimitError

MAX_DIM = 20_000  # 3.2 GB a matrix


def check_full_rank_size(dim: int) -> None:
    """Raise `LimitError` if `dim` exceeds MAX_DIM, before anything is allocated."""
    if dim > MAX_DIM:
        raise LimitError(
            f"a full-rank q on {dim:,} latents needs {8 * dim**2 / 1e9:,.0f} GB for each matrix, and the "
            f"limit is {MAX_DIM:,} latents. Use a sparse, low-rank or mean-field q."
        )


class FullRank(Family):
    """A Gaussian with any covariance: z = loc + scale_tril @ noise.

    Parameters
    ----------
    loc : array_like, shape (dim,)
        The mean, on the unconstrained scale. dim is at most 20,000.
    scale_tril : array_like, shape (dim, dim)
        The Cholesky factor of the covariance: lower triangular, with a positive diagonal.

    Examples
    --------
    >>> import fastelbo as fe
    >>> fe.FullRank([0.0, 0.0], [[1.0, 0.0], [3.0, 4.0]]).sd
    array([1., 5.])
    """

    scale_tril: Array

    def __init__(self, loc: ArrayLike, scale_tril: ArrayLike) -> None:
        loc = check_parameter(loc, "loc")
        check_full_rank_size(len(loc))
        lower = check_parameter(scale_tril, "scale_tril", (len(loc), len(loc)))
        require_elementwise(
            np.tri(len(loc), dtype=bool) | (lower == 0), lower, "scale_tril", "lower triangular"
        )
        require_positive(lower.diagonal(), "the diagonal of scale_tril")
        super().__init__(FullRankKernels(loc, lower), loc=loc, scale_tril=lower)

    @property
    def sd(self) -> Array:
        return np.hypot.reduce(self.scale_tril, axis=1, initial=0.0)

    def entropy(self) -> float:
        return compute_gaussian_entropy(self.dim, np.log(self.scale_tril.diagonal()).sum())

    def _log_prob(self, z: Array) -> Array:
        return compute_gaussian_log_q(self._solve_triangular(z - self.loc, transpose=False), self.entropy())

    def _transform_noise(self, noise: Array) -> tuple[Array, Array]:
        return self.loc + noise @ self.scale_tril.T, compute_gaussian_log_q(noise, self.entropy())

    def _multiply_covariance(self, vectors: Array) -> Array:
        return vectors @ self.scale_tril @ self.scale_tril.T

    def _compute_score(self, noise: Array) -> Array:
        return -self._solve_triangular(noise, transpose=True)

    def _pull_back_to_parameters(self, noise: Array, gradients: Array) -> dict[str, Array]:
        return {"loc": gradients.mean(axis=0), "scale_tril": np.tril(gradients.T @ noise) / len(noise)}

    def _pull_back_to_noise(self, noise: Array, gradient: Array) -> Array:
        return gradient @ self.scale_tril

    def _compute_entropy_gradient(self, noise: Array) -> dict[str, Array]:
        return {"scale_tril": np.diag(1 / self.scale_tril.diagonal())}

    def _solve_triangular(self, rows: Array, transpose: bool) -> Array:
        return solve_triangular(
            self.scale_tril, rows.T, trans=int(transpose), lower=True, check_finite=False
        ).T
