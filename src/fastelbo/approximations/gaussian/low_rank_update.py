"""The matrix I + VV' for a thin V, which the low-rank and sparse-precision Gaussians share."""

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import to_real_array
from fastelbo.approximations.gaussian.base import Array, check_parameter


class LowRankUpdate:
    """Stores K (`axes`) and G (`mixing`), with (I + VV')^-1 = I - KK', (I + V'V)^-1 = G'G and K = VG'.

    No entry of either exceeds one, whatever the norms of V's columns. They are NaN if V is not finite.
    `widths` are the square roots of the eigenvalues of I + V'V.
    Vectors are the columns of (dim, count) arrays.
    """

    def __init__(self, factor: Array) -> None:
        self.dim, self.rank = factor.shape
        gram = factor.T @ factor
        if self.rank and gram.trace() < 1e6:  # then V'V keeps ten digits, and is faster than an SVD
            squares, vectors = np.linalg.eigh(gram)
            self.widths, rotation = np.sqrt(1 + np.maximum(squares, 0)), vectors.T
            self.axes = factor @ (vectors / self.widths)
        elif self.rank and np.isfinite(factor).all():
            directions, lengths, rotation = np.linalg.svd(factor, full_matrices=False)
            self.widths = np.hypot(1, lengths)
            self.axes = directions * (lengths / self.widths)
        else:  # empty, or not finite
            self.widths, self.axes, rotation = np.full(self.rank, np.nan), factor * np.nan, np.eye(self.rank)
        self.mixing = rotation / self.widths[:, None]
        self.half_log_determinant = float(np.log(self.widths).sum())

    def compute_residual(self, noise: Array) -> Array:
        """Return G f - K'e, the standardised residual of f given e + V f.

        `noise` stacks e and f, and has shape (dim + rank, draw_count).
        """
        return self.mixing @ noise[self.dim :] - self.axes.T @ noise[: self.dim]

    def compute_conditioned_noise(self, noise: Array) -> Array:
        """(I + VV')^-1 (e + Vf), whose covariance is (I + VV')^-1."""
        return noise[: self.dim] + self.axes @ self.compute_residual(noise) if self.rank else noise

    def compute_log_q(self, noise: Array, entropy: float) -> Array:
        """Return the log density of a Gaussian with this `entropy`, at the draws for `noise`."""
        return (
            0.5 * (self.dim - np.sum(noise**2, axis=0) + np.sum(self.compute_residual(noise) ** 2, axis=0))
            - entropy
        )

    def multiply_sqrt(self, vectors: Array) -> Array:
        """(I + VV')^1/2 vectors."""
        return self._add_along_axes(vectors, self.widths / (1 + 1 / self.widths))

    def multiply_inverse_sqrt(self, vectors: Array) -> Array:
        """(I + VV')^-1/2 vectors."""
        return self._add_along_axes(vectors, -1 / (1 + 1 / self.widths))

    def _add_along_axes(self, vectors: Array, weights: Array) -> Array:
        return vectors + self.axes @ (weights[:, None] * (self.axes.T @ vectors)) if self.rank else vectors


def check_factor(value: ArrayLike, dim: int) -> Array:
    """Check a (dim, rank) factor, and return a read-only copy."""
    factor = to_real_array(value, "factor")
    if factor.ndim != 2 or not factor.shape[1] <= factor.shape[0] == dim:
        raise ValueError(f"factor must have shape ({dim}, rank) with rank <= {dim}, not {factor.shape}")
    return check_parameter(factor, "factor", factor.shape)
