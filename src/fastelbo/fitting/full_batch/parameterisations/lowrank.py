"""A diagonal plus low-rank covariance. `scale` is (dim, 1 + rank): the SDs, then the factor W."""

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.lowrank import Covariance, LowRank
from fastelbo.fitting.curvature import MAX_DENSE_DIM, compute_whitening, solve_newton_steps
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch import fixed_draws
from fastelbo.fitting.full_batch.parameterisations.base import (
    ROOT_TWO,
    FamilyParameterisation,
    Iterate,
    compute_cholesky_from_root,
    compute_scale_factors,
)


class LowRankParameterisation(FamilyParameterisation):
    """The columns of W have the same curvature as the location, so their steps are whitened alike."""

    name = "lowrank"
    may_overfit = True

    def __init__(self, evaluator: DensityEvaluator, rng: np.random.Generator, rank: int) -> None:
        super().__init__(evaluator, rng)
        self.rank = rank
        self.size = self.dim * (2 + rank)
        self.min_draw_count = max(32, fixed_draws.round_up_to_power_of_two(3 * (rank + 1)))
        self._cached: tuple[np.ndarray, Covariance] | None = None

    def resample_noise(self, scale: np.ndarray, count: int) -> np.ndarray:
        # Any chance correlation with the shared noise would be fitted, by every row of W.
        shared, own = np.split(
            fixed_draws.draw_stratified(count, self.dim + self.rank, self.rng), [self.rank], axis=1
        )
        shared = np.linalg.qr(shared)[0]
        own = own - shared @ (shared.T @ own)
        self.noise = np.hstack([own / np.linalg.norm(own, axis=0), shared]) * np.sqrt(len(own))
        return scale

    def compute_offsets(self, scale: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return noise[:, : self.dim] * scale[:, 0] + noise[:, self.dim :] @ scale[:, 1:].T

    def compute_moment(
        self, scale: np.ndarray, noise: np.ndarray, offsets: np.ndarray, differences: np.ndarray
    ) -> np.ndarray:
        own = np.einsum("ij,ij->j", noise[:, : self.dim], differences)
        return np.column_stack([own, differences.T @ noise[:, self.dim :]])

    def compute_log_determinant(self, scale: np.ndarray) -> float:
        return self._get_covariance(scale).compute_log_determinant()

    def _get_covariance(self, scale: np.ndarray) -> Covariance:
        if self._cached is None or self._cached[0] is not scale:
            self._cached = scale, Covariance(scale[:, 0], scale[:, 1:])
        return self._cached[1]

    def set_preconditioner(self, point: Iterate) -> None:
        self.reference = self._get_covariance(point.scale)
        # An SD that W has made redundant has little effect, and needs longer steps.
        self._log_sd_step_scales = (
            np.minimum(self.reference.compute_scaled_precision_diagonal() ** -0.5, 30) / ROOT_TWO
        )

    def _whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        return self.reference.low_rank_update.multiply_sqrt(gradients * self.reference.scale[:, None])

    def _unwhiten_steps(self, steps: np.ndarray) -> np.ndarray:
        return self.reference.low_rank_update.multiply_sqrt(steps) * self.reference.scale[:, None]

    def _compute_scale_gradient(self, point: Iterate) -> np.ndarray:
        return point.moment + np.column_stack(self._get_covariance(point.scale).compute_entropy_gradient())

    def compute_gradient(self, point: Iterate) -> np.ndarray:
        raw = self._compute_scale_gradient(point)
        by_log_sd = raw[:, 0] * point.scale[:, 0]
        raw[:, 0] = point.loc_gradient
        return np.concatenate([self._whiten_gradients(raw).T.ravel(), by_log_sd * self._log_sd_step_scales])

    def apply_step(self, point: Iterate, step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raw = self._unwhiten_steps(step[: -self.dim].reshape(-1, self.dim).T)
        scale = point.scale + raw
        scale[:, 0] = point.scale[:, 0] * np.exp(step[-self.dim :] * self._log_sd_step_scales)
        return point.loc + raw[:, 0], scale

    def compute_newton_step(self, point: Iterate) -> np.ndarray | None:
        if self.dim <= MAX_DENSE_DIM:
            return None
        curvature = self.evaluator.make_curvature(point.loc, point.scale[:, 0])
        gradient = point.loc_gradient[:, None]
        return solve_newton_steps(curvature, gradient, self._unwhiten_steps, self._whiten_gradients)[:, 0]

    def match_curvature(self, point: Iterate, fraction: float) -> np.ndarray | None:
        """Rescale W's long principal axes to match the curvature along them."""
        update, factor = self._get_covariance(point.scale).low_rank_update, point.scale[:, 1:]
        rotation = (update.mixing * update.widths[:, None]).T
        axes = factor @ rotation
        derivatives = np.sum(axes * (self._compute_scale_gradient(point)[:, 1:] @ rotation), axis=0)
        factors = compute_scale_factors(np.where(update.widths > 2, 1 - derivatives, 1), fraction)
        if factors is None:
            return None
        return np.column_stack([point.scale[:, 0], (axes * factors) @ rotation.T])

    def compute_step_sds(self, scale: np.ndarray) -> np.ndarray:
        return np.concatenate(self.compute_sds(scale))

    def compute_sds(self, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.norm(scale, axis=1), scale[:, 0] / np.sqrt(
            self._get_covariance(scale).compute_scaled_precision_diagonal()
        )

    def multiply_scale(self, scale: np.ndarray, factor: float) -> np.ndarray:
        return scale * factor

    def make_diagonal_scale(self, sd: np.ndarray) -> np.ndarray:
        # W = 0 is a stationary point, so start slightly away from it.
        factor = self.rng.standard_normal((self.dim, self.rank)) * (0.5 / np.sqrt(self.dim))
        return sd[:, None] * np.column_stack([np.ones(self.dim), factor])

    def extract_scale(self, q: Family) -> np.ndarray | None:
        if isinstance(q, LowRank) and q.factor.shape[1] == self.rank and q.factor.any(axis=0).all():
            return np.column_stack([q.scale, q.factor])
        return None

    def to_family(self, loc: np.ndarray, scale: np.ndarray) -> LowRank:
        return LowRank(loc, scale[:, 0], scale[:, 1:])

    def convert_to_moment(self, q: LowRank, gradient: dict[str, np.ndarray]) -> np.ndarray:
        return np.column_stack([gradient["scale"], gradient["factor"]])


class SmallLowRankParameterisation(LowRankParameterisation):
    """Draws through the covariance's Cholesky factor, and whitens by the target's curvature.

    Many (scale, W) give one covariance. With separate noise for W they would differ on fixed draws, and
    the optimiser would fit those differences, which exceed a small model's tolerance.
    """

    def __init__(self, evaluator: DensityEvaluator, rng: np.random.Generator, rank: int) -> None:
        super().__init__(evaluator, rng, rank)
        self.min_draw_count = fixed_draws.get_min_uncorrelated_count(self.dim)
        self.preconditioner_cost = 2 * self.dim

    def with_family_noise(self) -> FamilyParameterisation:
        return LowRankParameterisation(self.evaluator, self.rng, self.rank)

    def resample_noise(self, scale: np.ndarray, count: int) -> np.ndarray:
        self.noise = fixed_draws.draw_uncorrelated(count, self.dim, self.rng)
        return scale

    def compute_offsets(self, scale: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return noise @ _compute_cholesky(scale).T

    def compute_moment(
        self, scale: np.ndarray, noise: np.ndarray, offsets: np.ndarray, differences: np.ndarray
    ) -> np.ndarray:
        return differences.T @ noise

    def set_preconditioner(self, point: Iterate) -> None:
        super().set_preconditioner(point)
        self.basis = compute_whitening(self.evaluator, point.loc, _compute_cholesky(point.scale))

    def _whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        return self.basis.T @ gradients

    def _unwhiten_steps(self, steps: np.ndarray) -> np.ndarray:
        return self.basis @ steps

    def _compute_scale_gradient(self, point: Iterate) -> np.ndarray:
        root = _compute_cholesky(point.scale)
        if not root.diagonal().min() > 0:
            return np.full(point.scale.shape, np.nan)
        lower = np.tril(root.T @ point.moment) + np.eye(self.dim)
        inverse = np.linalg.inv(root.T)
        half = inverse @ (lower + np.tril(lower, -1).T)
        by_sd = np.sum(half * inverse, axis=1) * point.scale[:, 0]
        return np.column_stack([by_sd, half @ (inverse.T @ point.scale[:, 1:])])


def _compute_cholesky(scale: np.ndarray) -> np.ndarray:
    return compute_cholesky_from_root(np.hstack([scale[:, 1:], np.diag(scale[:, 0])]))
