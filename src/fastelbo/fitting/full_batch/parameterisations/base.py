"""A family's ELBO on fixed draws, in natural coordinates.

A step is a flat vector, `dim` entries for the location and then those for the scale. Its units make
the KL divergence between nearby members about half the step's squared length, so that the gradient
is a Newton step when the posterior is nearly Gaussian, and half its square is the remaining gain.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from fastelbo._native.reductions import compute_max_abs
from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import LOG_2PI
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch.fixed_draws import round_up_to_power_of_two

ROOT_TWO = math.sqrt(2)
_CHUNK_PAIRS = 512
_CHUNK_ELEMENTS = 1 << 22


class Iterate(NamedTuple):
    """A member of a family, with its ELBO (-inf if anything is not finite) and raw gradients."""

    loc: np.ndarray
    scale: Any
    value: float
    loc_gradient: np.ndarray
    moment: np.ndarray


class FamilyParameterisation(ABC):
    """The family-specific part of the optimiser. A subclass defines the layout of `scale` and `moment`."""

    name: str
    size: int  # the length of a step
    min_draw_count: int  # enough to determine every parameter
    is_fully_parameterised = True  # if not, some parameters change only by fixed-point updates
    predicted_scale_gain = 0.0  # of the last such update, in nats
    may_overfit = False  # whether steps move far more parameters than there are latents
    has_all_correlations = True  # False if correlations were dropped that the user did not choose to drop
    preconditioner_cost = 0  # in gradients
    noise: np.ndarray  # one of each antithetic pair, a row each

    def __init__(self, evaluator: DensityEvaluator, rng: np.random.Generator) -> None:
        self.evaluator = evaluator
        self.rng = rng
        self.dim = evaluator.model.dim
        self._chunk_size = max(
            8, min(_CHUNK_PAIRS, round_up_to_power_of_two(_CHUNK_ELEMENTS / self.dim) // 2)
        )

    @property
    def draw_count(self) -> int:
        return 2 * len(self.noise)

    def evaluate(self, loc: np.ndarray, scale: Any) -> Iterate:
        """Average over the fixed draws, in chunks that bound the memory."""
        noise, chunk = self.get_noise(scale), self._chunk_size
        value, loc_gradient, moment = self._sum_over_draws(loc, scale, noise[:chunk])
        for start in range(chunk, len(noise), chunk):
            more = self._sum_over_draws(loc, scale, noise[start : start + chunk])
            value, loc_gradient, moment = value + more[0], loc_gradient + more[1], moment + more[2]
        draw_count = 2.0 * len(noise)
        value = value / draw_count + self.compute_log_determinant(scale) + 0.5 * self.dim * (1 + LOG_2PI)
        return Iterate(
            loc,
            scale,
            value if math.isfinite(value) else -math.inf,
            loc_gradient / draw_count,
            moment / draw_count,
        )

    def _sum_over_draws(
        self, loc: np.ndarray, scale: Any, noise: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        offsets = self.compute_offsets(scale, noise)
        value, loc_gradient, differences = self.evaluator.evaluate_pairs(loc, offsets)
        return value, loc_gradient, self.compute_moment(scale, noise, offsets, differences)

    def accept_step(self, point: Iterate) -> Iterate:
        """Report `point` as the best so far, and return it."""
        self.evaluator.accept_step(self, point)
        return point

    def with_family_noise(self) -> FamilyParameterisation:
        """Return a parameterisation of the same scales that maps noise to draws as the family does."""
        return self

    def select_rank(self, loc: np.ndarray, sd: np.ndarray) -> None:  # noqa: B027
        """Choose the rank of any low-rank part from the curvature at `loc`, before a scale is made."""

    def get_noise(self, scale: Any) -> np.ndarray:
        """Return the fixed draws' noise for this scale."""
        return self.noise

    def compute_newton_step(self, point: Iterate) -> np.ndarray | None:
        """Return a Newton step in the location, or None if the preconditioner makes it redundant."""
        return None

    def extrapolate_scale(self, before: Any, after: Any, factor: float) -> Any:
        """Return the scale `factor` times as far beyond `after`. Needed unless `is_fully_parameterised`."""
        raise NotImplementedError

    def propose_scale(self, point: Iterate) -> Any | None:
        """Return a candidate scale that gradient steps cannot reach, if any."""
        return None

    @abstractmethod
    def resample_noise(self, scale: Any, count: int) -> Any:
        """Replace the fixed draws, and return the scale to use with them."""

    @abstractmethod
    def compute_offsets(self, scale: Any, noise: np.ndarray) -> np.ndarray:
        """Return the draws minus the location, as rows."""

    @abstractmethod
    def compute_moment(
        self, scale: Any, noise: np.ndarray, offsets: np.ndarray, differences: np.ndarray
    ) -> np.ndarray:
        """Return the sum over draws for the scale's gradient, from each pair's gradient difference."""

    @abstractmethod
    def compute_log_determinant(self, scale: Any) -> float:
        """Return half the log determinant of the covariance."""

    @abstractmethod
    def set_preconditioner(self, point: Iterate) -> None:
        """Fix the coordinates of the following steps."""

    @abstractmethod
    def compute_gradient(self, point: Iterate) -> np.ndarray:
        """Return the ELBO's gradient with respect to a step from `point`."""

    @abstractmethod
    def apply_step(self, point: Iterate, step: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the location and scale after a step."""

    @abstractmethod
    def match_curvature(self, point: Iterate, fraction: float) -> Any | None:
        """Move the scale a `fraction` of the way to matching the curvature; None if it nearly does."""

    @abstractmethod
    def compute_step_sds(self, scale: Any) -> np.ndarray:
        """Return each coordinate's SD given some of the others, as a cheap measure of the scale."""

    @abstractmethod
    def compute_sds(self, scale: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return each coordinate's marginal SD, and its SD given all the others."""

    @abstractmethod
    def multiply_scale(self, scale: Any, factor: float) -> Any:
        """Return the scale whose offsets are `factor` times as long."""

    @abstractmethod
    def make_diagonal_scale(self, sd: np.ndarray) -> Any:
        """Return the scale with these SDs and no correlation."""

    @abstractmethod
    def extract_scale(self, q: Family) -> Any | None:
        """Return the scale of `q`, or None if `q` is not a member of this family."""

    @abstractmethod
    def to_family(self, loc: np.ndarray, scale: Any) -> Family:
        """Return the public form of a member."""

    @abstractmethod
    def convert_to_moment(self, q: Any, gradient: dict[str, np.ndarray]) -> np.ndarray:
        """Convert a gradient in the parameters of `q`, without the entropy's part, to a `moment`."""


def compute_scale_factors(curvature: np.ndarray, fraction: float) -> np.ndarray | None:
    """Return the factors on SDs that bring whitened curvatures to one, or None if all are close already."""
    # Rounding hides a curvature below 1e-12 of the others.
    log_factors = -0.5 * np.log(np.maximum(np.abs(curvature), 1e-12))
    if compute_max_abs(log_factors) < 0.7 and log_factors.dot(log_factors) < 0.02 * len(log_factors):
        return None
    return np.exp(fraction * log_factors)


def compute_cholesky_from_root(root: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of root root'. Forming that product would halve the precision."""
    factor = np.asarray(np.linalg.qr(root.T, mode="r")).T
    return factor * np.sign(factor.diagonal())
