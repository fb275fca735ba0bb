"""Independent coordinates. `scale` is the vector of SDs."""

import numpy as np

from fastelbo.approximations.gaussian import Family, MeanField
from fastelbo.fitting.curvature import MAX_DENSE_DIM, compute_whitening, solve_newton_steps
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch import fixed_draws
from fastelbo.fitting.full_batch.parameterisations.base import (
    ROOT_TWO,
    FamilyParameterisation,
    Iterate,
    compute_scale_factors,
)


class MeanFieldParameterisation(FamilyParameterisation):
    """Steps of the location are whitened by the target's curvature, which q itself cannot represent."""

    name = "meanfield"
    min_draw_count = 16

    def __init__(self, evaluator: DensityEvaluator, rng: np.random.Generator) -> None:
        super().__init__(evaluator, rng)
        self.size = 2 * self.dim
        self.preconditioner_cost = 2 * self.dim if 1 < self.dim <= MAX_DENSE_DIM else 0

    def resample_noise(self, scale: np.ndarray, count: int) -> np.ndarray:
        exact = count > 2 * self.dim and self.dim <= MAX_DENSE_DIM
        self.noise = (fixed_draws.draw_uncorrelated if exact else fixed_draws.draw_stratified)(
            count, self.dim, self.rng
        )
        return scale

    def compute_offsets(self, scale: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return noise * scale

    def compute_moment(
        self, scale: np.ndarray, noise: np.ndarray, offsets: np.ndarray, differences: np.ndarray
    ) -> np.ndarray:
        return np.einsum("ij,ij->j", offsets, differences)

    def compute_log_determinant(self, scale: np.ndarray) -> float:
        return float(np.log(scale).sum())

    def set_preconditioner(self, point: Iterate) -> None:
        self.basis = point.scale
        if self.preconditioner_cost:
            self.basis = compute_whitening(self.evaluator, point.loc, np.diag(point.scale))

    def compute_gradient(self, point: Iterate) -> np.ndarray:
        loc = point.loc_gradient * self.basis if self.basis.ndim == 1 else point.loc_gradient.dot(self.basis)
        return np.concatenate([loc, (point.moment + 1.0) / ROOT_TWO])

    def apply_step(self, point: Iterate, step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shift = self.basis * step[: self.dim] if self.basis.ndim == 1 else self.basis.dot(step[: self.dim])
        return point.loc + shift, point.scale * np.exp(step[self.dim :] / ROOT_TWO)

    def compute_newton_step(self, point: Iterate) -> np.ndarray | None:
        if self.dim <= MAX_DENSE_DIM:
            return None
        root = point.scale[:, None].__mul__
        curvature = self.evaluator.make_curvature(point.loc, point.scale)
        return solve_newton_steps(curvature, point.loc_gradient[:, None], root, root)[:, 0]

    def match_curvature(self, point: Iterate, fraction: float) -> np.ndarray | None:
        factors = compute_scale_factors(point.moment, fraction)
        return None if factors is None else point.scale * factors

    def compute_step_sds(self, scale: np.ndarray) -> np.ndarray:
        return scale

    def compute_sds(self, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scale, scale

    def multiply_scale(self, scale: np.ndarray, factor: float) -> np.ndarray:
        return scale * factor

    def make_diagonal_scale(self, sd: np.ndarray) -> np.ndarray:
        return sd

    def extract_scale(self, q: Family) -> np.ndarray | None:
        return q.scale if isinstance(q, MeanField) else None

    def to_family(self, loc: np.ndarray, scale: np.ndarray) -> MeanField:
        return MeanField(loc, scale)

    def convert_to_moment(self, q: MeanField, gradient: dict[str, np.ndarray]) -> np.ndarray:
        return gradient["scale"] * q.scale
