"""Any covariance. `scale` is its lower Cholesky factor L.

A step multiplies L from the right, so it is always measured in the current q's own units.
"""

import numpy as np

from fastelbo.approximations.gaussian import Family, FullRank
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch import fixed_draws
from fastelbo.fitting.full_batch.parameterisations.base import (
    ROOT_TWO,
    FamilyParameterisation,
    Iterate,
    compute_cholesky_from_root,
    compute_scale_factors,
)
from fastelbo.optimisers.curvature import compute_regularised_eigh, is_safe_to_factorise


class FullRankParameterisation(FamilyParameterisation):
    """`moment` is the mean of gradient times noise', so -L' moment is the whitened curvature."""

    name = "fullrank"
    may_overfit = True

    def __init__(self, evaluator: DensityEvaluator, rng: np.random.Generator) -> None:
        super().__init__(evaluator, rng)
        self.size = self.dim * (self.dim + 3) // 2
        self.min_draw_count = fixed_draws.get_min_uncorrelated_count(self.dim)
        self._strictly_lower = np.tri(self.dim, k=-1, dtype=bool)

    def resample_noise(self, scale: np.ndarray, count: int) -> np.ndarray:
        self.noise = fixed_draws.draw_uncorrelated(count, self.dim, self.rng)
        return scale

    def compute_offsets(self, scale: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return noise.dot(scale.T)

    def compute_moment(
        self, scale: np.ndarray, noise: np.ndarray, offsets: np.ndarray, differences: np.ndarray
    ) -> np.ndarray:
        return differences.T.dot(noise)

    def compute_log_determinant(self, scale: np.ndarray) -> float:
        return float(np.log(scale.diagonal()).sum())

    def set_preconditioner(self, point: Iterate) -> None:
        self.basis = point.scale

    def compute_gradient(self, point: Iterate) -> np.ndarray:
        whitened = point.scale.T.dot(point.moment)
        diagonal = (whitened.diagonal() + 1) / ROOT_TWO
        return np.concatenate([point.loc_gradient.dot(self.basis), diagonal, whitened[self._strictly_lower]])

    def apply_step(self, point: Iterate, step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dim = self.dim
        factor = np.diag(np.exp(step[dim : 2 * dim] / ROOT_TWO))
        factor[self._strictly_lower] = step[2 * dim :]
        return point.loc + self.basis.dot(step[:dim]), point.scale.dot(factor)

    def match_curvature(self, point: Iterate, fraction: float) -> np.ndarray | None:
        curvature = -point.scale.T @ point.moment
        if not is_safe_to_factorise(curvature):
            return None
        eigenvalues, axes = compute_regularised_eigh(curvature, error_factor=0.3)
        factors = compute_scale_factors(eigenvalues, fraction)
        return None if factors is None else point.scale @ compute_cholesky_from_root(axes * factors)

    def compute_step_sds(self, scale: np.ndarray) -> np.ndarray:
        return scale.diagonal()

    def compute_sds(self, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Transposed, the solver never pivots, so it cannot find the factor singular.
        return np.linalg.norm(scale, axis=1), 1 / np.linalg.norm(np.linalg.inv(scale.T), axis=1)

    def multiply_scale(self, scale: np.ndarray, factor: float) -> np.ndarray:
        return scale * factor

    def make_diagonal_scale(self, sd: np.ndarray) -> np.ndarray:
        return np.diag(sd)

    def extract_scale(self, q: Family) -> np.ndarray | None:
        return q.scale_tril if isinstance(q, FullRank) else None

    def to_family(self, loc: np.ndarray, scale: np.ndarray) -> FullRank:
        return FullRank(loc, scale)

    def convert_to_moment(self, q: FullRank, gradient: dict[str, np.ndarray]) -> np.ndarray:
        return gradient["scale_tril"]
