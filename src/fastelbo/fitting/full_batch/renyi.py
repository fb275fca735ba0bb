"""Maximisation of an importance-weighted or Rényi bound, starting from the ELBO's optimum.

On fixed draws these bounds overfit, as q moves to give one draw of each group a large weight. So each L-BFGS
step takes new draws and the doubly reparameterised gradient. That is not the derivative of the value on the
same draws, so the line search uses slopes. Two halves of the draws estimate the gradient's noise, and the
sample doubles whenever the noise is a large part of a step's predicted gain.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastelbo._native.arguments import check_positive_integer
from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo._native.reductions import compute_max_abs
from fastelbo.errors import LimitError
from fastelbo.estimators.bounds import check_alpha
from fastelbo.fitting import diagnosis
from fastelbo.fitting.full_batch import sample_average
from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation, Iterate
from fastelbo.optimisers.context import OptimisationStopped, Reason
from fastelbo.optimisers.lbfgs import iterate_lbfgs
from fastelbo.optimisers.line_search import LineSearchOptions
from fastelbo.optimisers.objective import Objective, Trial, estimate_gain

_MAX_K = 1 << 16


@dataclass(frozen=True)
class RenyiOptions:
    line_search: LineSearchOptions = LineSearchOptions(
        armijo_factor=0.25, curvature_factor=math.inf, max_trials=10
    )
    initial_group_count: int = 32  # in each half of the draws
    max_draws: int = 1 << 21
    max_noise_elements: int = 1 << 28
    max_steps: int = 500
    history_pairs: int = 8
    max_noise_fraction: float = 0.3  # of the predicted gain; at 0.5, a step gains nothing on average
    max_log_scale_step: float = 0.7
    max_value_decrease_nats: float = 1.0
    required_small_gain_steps: int = 3


OPTIONS = RenyiOptions()


class Bound(NamedTuple):
    """The objective, as `renyi_bound` takes it."""

    k: int
    alpha: float

    def __str__(self) -> str:
        kind = (
            f"Rényi bound with alpha = {self.alpha:g} and" if self.alpha else "importance-weighted bound with"
        )
        return f"{kind} k = {self.k:,}"


def read_bound(k: int, alpha: float) -> Bound | None:
    """Validate the public arguments. None stands for the ELBO."""
    k, alpha = check_positive_integer(k, "k"), check_alpha(alpha)
    if k == 1 and 0 < alpha < 1:
        raise ValueError("with k = 1 every alpha gives the ELBO, so pass a larger k too")
    if k > _MAX_K:
        raise LimitError(f"a fit is limited to k = {_MAX_K:,}, as each step takes 64 groups or more")
    return Bound(k, alpha) if k > 1 and alpha < 1 else None


def maximise_renyi_bound(parameterisation: FamilyParameterisation, point: Iterate, bound: Bound) -> float:
    """Maximise the bound, leaving the result with the evaluator. Return the tolerance that was met."""
    parameterisation = parameterisation.with_family_noise()
    parameterisation.set_preconditioner(point)
    objective = RenyiObjective(parameterisation, bound)
    history = LbfgsHistory(parameterisation.size, OPTIONS.history_pairs)
    tolerance, small_gain_count = sample_average.compute_tolerance(parameterisation.dim), 0
    max_draws = min(OPTIONS.max_draws, OPTIONS.max_noise_elements // parameterisation.dim)
    max_draws = max(4 * objective.draw_count, max_draws)
    for _ in range(OPTIONS.max_steps):
        objective.resample_noise()
        point, gradient, error = objective.evaluate(point.loc, point.scale)
        if point.value == -math.inf:
            raise diagnosis.make_non_finite_stop(parameterisation)
        parameterisation.accept_step(point)
        states = iterate_lbfgs(objective, point, gradient, history, OPTIONS.line_search)
        predicted_gain = next(states).predicted_gain
        # Pairs from a direction of high curvature underestimate the gain, so test the gradient too.
        is_small_gain = max(predicted_gain, 0.5 * float(gradient @ gradient)) < tolerance
        small_gain_count = small_gain_count + 1 if is_small_gain else 0
        if small_gain_count == OPTIONS.required_small_gain_steps:
            return tolerance
        if (
            0.5 * float(error @ history.compute_direction(error))
            < OPTIONS.max_noise_fraction * predicted_gain
        ):
            if (state := next(states, None)) is None:
                history.clear()
            else:
                point = state.point
        elif 4 * objective.draw_count <= max_draws:
            objective.draw_count *= 2
        elif not is_small_gain:
            raise OptimisationStopped(
                Reason.NOISY,
                f"With {2 * objective.draw_count:,} draws a step, noise hides the gradient of the {bound}. "
                "Use a smaller k, a larger alpha, or a family with fewer parameters.",
            )
    raise OptimisationStopped(
        Reason.STALLED, f"The {bound} was still rising after {OPTIONS.max_steps} steps."
    )


class RenyiObjective(Objective[Iterate]):
    """The bound in a parameterisation's coordinates, on two halves of `draw_count` draws each."""

    def __init__(self, parameterisation: FamilyParameterisation, bound: Bound) -> None:
        self._parameterisation, self._bound = parameterisation, bound
        self.draw_count = bound.k * OPTIONS.initial_group_count
        self._seeds: list[int] = []

    def resample_noise(self) -> None:
        self._seeds = self._parameterisation.rng.integers(1 << 63, size=2).tolist()

    def evaluate(self, loc: np.ndarray, scale: Any) -> tuple[Iterate, np.ndarray, np.ndarray]:
        """Return the iterate, its gradient, and a sample of that gradient's error."""
        parameterisation = self._parameterisation
        q, value, halves = parameterisation.to_family(loc, scale), 0.0, []
        entropy_gradient = q._compute_entropy_gradient(np.empty((0, q.noise_dim)))  # exact for a Gaussian
        for seed in self._seeds:
            estimate, raw = parameterisation.evaluator.evaluate_bound(q, *self._bound, self.draw_count, seed)
            without_entropy = {name: raw[name] - x for name, x in entropy_gradient.items()}
            moment = parameterisation.convert_to_moment(q, without_entropy)
            point = Iterate(loc, scale, estimate, raw["loc"], moment)
            value += estimate / 2
            halves.append(parameterisation.compute_gradient(point) / 2)
        gradient = halves[0] + halves[1]
        value = value if math.isfinite(value + gradient.sum()) else -math.inf
        return point._replace(value=value), gradient, halves[0] - halves[1]

    def get_length_limits(self, point: Iterate, direction: np.ndarray) -> tuple[float, float]:
        max_step = max(OPTIONS.max_log_scale_step, compute_max_abs(direction, self._parameterisation.dim))
        return 1.0, OPTIONS.max_log_scale_step / max_step

    def evaluate_step(self, point: Iterate, gradient: np.ndarray, step: np.ndarray) -> Trial[Iterate] | None:
        end, end_gradient, _ = self.evaluate(*self._parameterisation.apply_step(point, step))
        if end.value < point.value - OPTIONS.max_value_decrease_nats:
            return None
        return Trial(end, end_gradient, estimate_gain(step, gradient, end_gradient))
