"""Preconditioned L-BFGS on one set of fixed draws, with its stopping rule."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo._native.reductions import compute_max_abs
from fastelbo.fitting.diagnosis import check_rays
from fastelbo.fitting.full_batch.early_stopping import EarlyStopping
from fastelbo.fitting.full_batch.fixed_draw_objective import FixedDrawObjective
from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation, Iterate
from fastelbo.fitting.full_batch.scale_updates import extrapolate_iterates, update_scale
from fastelbo.optimisers.lbfgs import iterate_lbfgs
from fastelbo.optimisers.line_search import LineSearchOptions


@dataclass(frozen=True)
class StageOptions:
    line_search: LineSearchOptions = LineSearchOptions()
    max_iterations: int = 5000
    max_gradients: int = 1 << 19  # for one call of `maximise`, unless that allows under `min_iterations`
    min_iterations: int = 30
    min_history_pairs: int = 8
    max_history_pairs: int = 50
    max_history_elements: int = 1 << 24

    # A lower bound on the inverse-Hessian scale in the predicted gain, which pairs from regions of high
    # curvature underestimate.
    min_inverse_hessian_scale: float = 0.03
    window_divisor: int = 6  # the last sixth of the steps must gain less than the tolerance
    early_tolerance_fraction: float = 0.02  # applies before there are enough steps for a window
    stall_tolerance_factor: float = 10.0  # a failed line search counts as convergence below this
    step_tolerance_sds: float = 0.1  # among many coordinates, the total gain hides a few that still move
    scale_gradient_tolerance: float = 0.4  # a far too small SD costs many nats, with a gradient below one
    stall_steps: int = 20  # steps without gain, after which a large gradient is attributed to a kink
    max_boundary_steps: int = 3  # steps towards a non-finite region take many trials and gain nothing

    min_preconditioner_age_steps: int = 6
    max_preconditioner_gain_nats: float = 10.0  # plus one for each coordinate
    max_log_sd_drift: float = 0.7
    resets_per_ray_check: int = 4

    scale_update_tolerance_nats: float = 0.02
    scale_update_slack_factor: float = 40.0  # noise inflates the gain that a failed scale update predicts
    max_newton_steps: int = 20
    newton_step_fractions: tuple[float, ...] = (1, 0.3, 0.1)


OPTIONS = StageOptions()


class StageResult(NamedTuple):
    """The best point, its gain in nats, and whether the remaining gain on these draws is negligible."""

    point: Iterate
    gain: float
    has_converged: bool


class StageOptimiser:
    """Maximises a parameterisation's ELBO. Its curvature pairs carry over to the next set of draws."""

    def __init__(self, parameterisation: FamilyParameterisation) -> None:
        self.parameterisation = parameterisation
        self.objective = FixedDrawObjective(parameterisation)
        self.iteration_count = 0
        self.was_truncated = False  # whether the last call overfitted or reached its iteration limit
        pair_count = min(
            OPTIONS.max_history_pairs, OPTIONS.max_history_elements // (2 * parameterisation.size)
        )
        self._history = LbfgsHistory(parameterisation.size, max(OPTIONS.min_history_pairs, pair_count))
        self._max_iterations = OPTIONS.max_iterations
        self._reset_count = self._preconditioner_age = 0
        # The SDs and the ELBO at the last reset. The ELBO is shifted whenever the draws change.
        self._reset_sds: np.ndarray | None = None
        self._reset_value = self._last_value = 0.0

    def maximise(self, start: Iterate, tolerance: float, max_iterations: int | None = None) -> StageResult:
        """Iterate until less than `tolerance` nats remain, or steps stop gaining."""
        parameterisation, point = self.parameterisation, start
        affordable = min(OPTIONS.max_iterations, OPTIONS.max_gradients // parameterisation.draw_count)
        self._max_iterations = max_iterations or max(OPTIONS.min_iterations, affordable)
        self.iteration_count, self.was_truncated = 0, False
        self._reset_value += start.value - self._last_value
        if self._reset_sds is None:
            point = self._reset_preconditioner(point)
        elif not parameterisation.is_fully_parameterised:
            point = update_scale(parameterisation, point)
        point, has_converged = self._run_lbfgs(point, tolerance)
        if not parameterisation.is_fully_parameterised:
            point, has_converged = self._alternate_with_scale_updates(point, has_converged, tolerance)
        self._last_value = point.value
        return StageResult(point, point.value - start.value, has_converged)

    def maximise_with_newton_steps(self, start: Iterate, tolerance: float) -> StageResult:
        """Maximise, and resume for as long as a Newton step in the location gains."""
        parameterisation, result = self.parameterisation, self.maximise(start, tolerance)
        for _ in range(OPTIONS.max_newton_steps):
            point, step = result.point, parameterisation.compute_newton_step(result.point)
            if step is None or not step @ point.loc_gradient > 2 * tolerance:
                break
            for fraction in OPTIONS.newton_step_fractions:
                trial = parameterisation.evaluate(point.loc + fraction * step, point.scale)
                if trial.value > point.value + tolerance:
                    break
            else:
                break
            self._last_value = trial.value
            result = self.maximise(parameterisation.accept_step(trial), tolerance)
        return result._replace(gain=result.point.value - start.value)

    def _alternate_with_scale_updates(
        self, point: Iterate, has_converged: bool, tolerance: float
    ) -> tuple[Iterate, bool]:
        """Run block coordinate ascent, with extrapolation against its slow convergence along ridges."""
        parameterisation = self.parameterisation
        min_gain = min(tolerance, max(OPTIONS.scale_update_tolerance_nats, tolerance / 20))
        previous: Iterate | None = None
        while self.iteration_count < self._max_iterations:
            updated = update_scale(parameterisation, point)
            if updated.value - point.value < min_gain:
                max_predicted_gain = OPTIONS.scale_update_slack_factor * tolerance
                return updated, has_converged and parameterisation.predicted_scale_gain < max_predicted_gain
            point = updated if previous is None else extrapolate_iterates(parameterisation, previous, updated)
            previous = updated
            point, has_converged = self._run_lbfgs(point, tolerance)
        return point, False

    def _run_lbfgs(self, point: Iterate, tolerance: float) -> tuple[Iterate, bool]:
        """Return the best point, and whether it converged. Resets the preconditioner when it is outdated."""
        parameterisation, objective = self.parameterisation, self.objective
        early_stopping = EarlyStopping(parameterisation, point) if parameterisation.may_overfit else None
        min_age = max(
            OPTIONS.min_preconditioner_age_steps,
            parameterisation.preconditioner_cost // parameterisation.draw_count,
        )
        gains: list[float] = []
        boundary_step_count = 0
        while True:
            gradient = parameterisation.compute_gradient(point)
            for state in iterate_lbfgs(objective, point, gradient, self._history, OPTIONS.line_search):
                if state.step_count:
                    gains.append(state.point.value - point.value)
                    is_small_gain = gains[-1] < tolerance
                    boundary_step_count = (
                        boundary_step_count + objective.met_non_finite if is_small_gain else 0
                    )
                    point = parameterisation.accept_step(state.point)
                    if early_stopping and early_stopping.is_overfitted(point):
                        self._reset_sds, self.was_truncated = None, True
                        return parameterisation.accept_step(early_stopping.best), False
                    self._preconditioner_age += 1
                    if self._preconditioner_age >= min_age and self._is_preconditioner_outdated(point):
                        break
                if self.iteration_count >= self._max_iterations:
                    self.was_truncated = True
                    return point, False
                self.iteration_count += 1
                window = min(self._preconditioner_age, len(gains)) // OPTIONS.window_divisor
                gain_bound = _bound_remaining_gain(state.gradient, state.predicted_gain, parameterisation.dim)
                is_stalled = boundary_step_count >= OPTIONS.max_boundary_steps or _has_negligible_gain(
                    gains, max(OPTIONS.stall_steps, window), tolerance
                )
                if is_stalled or _meets_tolerance(gain_bound, state.direction, gains, window, tolerance):
                    break
            if not self._is_preconditioner_outdated(point):
                has_converged = gain_bound < OPTIONS.stall_tolerance_factor * tolerance
                if has_converged or is_stalled or self._preconditioner_age == 0:
                    return point, has_converged
            point = self._reset_preconditioner(point)

    def _is_preconditioner_outdated(self, point: Iterate) -> bool:
        parameterisation = self.parameterisation
        if point.value - self._reset_value > OPTIONS.max_preconditioner_gain_nats + parameterisation.dim:
            return True
        drift = np.log(parameterisation.compute_step_sds(point.scale) / self._reset_sds)
        return compute_max_abs(drift) > OPTIONS.max_log_sd_drift

    def _reset_preconditioner(self, point: Iterate) -> Iterate:
        parameterisation = self.parameterisation
        point = update_scale(parameterisation, point)
        self._reset_count += 1
        if self._reset_count % OPTIONS.resets_per_ray_check == 0:
            check_rays(parameterisation, point)
        self._history.clear()
        self._reset_sds = parameterisation.compute_step_sds(point.scale)
        self._reset_value, self._preconditioner_age = point.value, 0
        return point


def _bound_remaining_gain(gradient: np.ndarray, predicted_gain: float, dim: int) -> float:
    """Return the predicted gain, or infinity if the scale's gradient is too large for it to be reliable."""
    if not compute_max_abs(gradient, dim) < OPTIONS.scale_gradient_tolerance:
        return np.inf
    return max(predicted_gain, 0.5 * OPTIONS.min_inverse_hessian_scale * float(gradient.dot(gradient)))


def _meets_tolerance(
    gain_bound: float, direction: np.ndarray, gains: list[float], window: int, tolerance: float
) -> bool:
    if not _has_negligible_gain(gains, max(1, window), tolerance):
        tolerance *= 0 if window else OPTIONS.early_tolerance_fraction
    return gain_bound < tolerance and compute_max_abs(direction) < OPTIONS.step_tolerance_sds


def _has_negligible_gain(gains: list[float], step_count: int, tolerance: float) -> bool:
    """Whether the last `step_count` steps together gained less than `tolerance`."""
    return len(gains) >= step_count and sum(gains[-step_count:]) < tolerance
