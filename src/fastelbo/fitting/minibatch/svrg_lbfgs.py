"""L-BFGS on a variance-reduced gradient, which follows ridges and so measures the gain that remains.

The gradient is that of a few fixed draws and rows, corrected to agree at the start with that of many, as in
SVRG (Johnson and Zhang, 2013). So the few supply only the curvature. Gains are validated on fresh draws.
Each run starts from a small random perturbation, which leaves a saddle point (Jin et al., 2017).
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo.fitting.minibatch.objective import StochasticObjective
from fastelbo.fitting.minibatch.plateaus import find_plateau_edge
from fastelbo.fitting.minibatch.runner import KEY_COUNT, MinibatchRunner
from fastelbo.fitting.minibatch.surrogate import Surrogate, WhitenedSurrogate
from fastelbo.optimisers.context import RunContext
from fastelbo.optimisers.lbfgs import iterate_lbfgs
from fastelbo.optimisers.line_search import LineSearchOptions

SMALL_GAP_TOLERANCES = 3


@dataclass(frozen=True)
class _SvrgOptions:
    """A `cost_fraction` is relative to the steps that the fit took before this run."""

    min_sample_steps: int = 16
    max_flip_count: int = 256
    sample_cost_fraction: float = 0.0025
    validation_cost_fraction: float = 0.05
    # A dense basis costs a few evaluations for each param. Between these sizes, it must be cheap for the fit.
    always_dense_params: int = 128
    max_dense_params: int = 512
    history_elements: int = 1 << 22
    min_history_pairs: int = 8
    max_history_pairs: int = 100
    # L-BFGS resolves the directions of high curvature first, so a ridge appears only after those are all but
    # exact. A run has converged if the later steps gain less than this, after at least `min_steps`.
    converged_gain_tolerances: float = 1e-4
    min_steps: int = 8
    # A long run of many params has also converged if that gain is small for its cost.
    long_run_steps: int = 32
    min_cost_fraction: float = 0.2
    max_cost_fraction: float = 1.0
    gain_tolerances_per_cost_fraction: float = 0.5
    # Few params afford a full history, and a stricter test for the ridges that a diagonal basis leaves.
    dense_gain_tolerances: float = 1e-5
    diagonal_gain_tolerances: float = 1e-11
    warm_start_steps_per_param: int = 4  # after which the curvature is estimated again
    max_low_dimensional_steps: int = 1000
    rounding_tolerances: float = 1e-14
    negligible_tolerances: float = 0.01


_OPTIONS = _SvrgOptions()
_LINE_SEARCH = LineSearchOptions(curvature_factor=0.9, refines_bracket=True)


class SvrgLbfgs:
    """One run that tries to improve on `baseline`. Each doubling gives it twice the draws, and rows.

    Attributes
    ----------
    best_point : ndarray
        The point that fresh draws rank highest, which may be `baseline`.
    best_gain, certain_gain : float
        The gain in nats that they showed for it, and the highest such gain less two standard errors.
    surrogate_gain, log_scale_change : float
        The gain in nats that the surrogate showed at the end, and the largest change in the log of a param.
    refined_point : ndarray
        The best estimate of the optimum if that gain is below the tolerance, and else `baseline`.
    gap : float
        The nats by which `baseline` may be below the points that the run reached.
    is_overfitted : bool
        Whether `gap` is not small, and fresh draws showed under half of the surrogate's gain.
    has_converged : bool
        Whether the run ended because its steps had stopped gaining.
    is_blocked : bool
        Whether that may be due to a discontinuity or to rounding, rather than to an optimum.
    """

    def __init__(
        self,
        objective: StochasticObjective,
        context: RunContext,
        baseline: np.ndarray,
        doubling_count: int,
        seeds: np.random.SeedSequence,
    ) -> None:
        self._objective, self._context, self._baseline = objective, context, baseline
        self._runner = runner = MinibatchRunner(objective, context)
        self._prior_steps = runner.step_count
        self._key, self._correction_key, *self._validation_keys = seeds.generate_state(
            2 + KEY_COUNT, np.uint64
        ).tolist()
        self._rng = np.random.default_rng(self._key)

        self._max_flip_count = _OPTIONS.max_flip_count if objective.draws_noise else 1
        flip_count = max(
            _OPTIONS.min_sample_steps >> int(math.log2(objective.period)), objective.min_flip_count
        )
        self._flip_count = min(flip_count << doubling_count, self._max_flip_count)
        self._batch_count = runner.round_to_epochs(1)
        # The params of an omitted row would have no curvature.
        if objective.batch.local.keys().isdisjoint(objective.inputs):
            sample_steps = int(_OPTIONS.sample_cost_fraction * self._prior_steps)
            batch_count = max(_OPTIONS.min_sample_steps, sample_steps) << doubling_count
            self._batch_count = min(self._batch_count, batch_count)

        self.best_point, self.best_gain, self.certain_gain, self.gap = baseline, 0.0, 0.0, 0.0
        self.refined_point, self.surrogate_gain, self.log_scale_change = baseline, 0.0, 0.0
        self.is_overfitted, self.has_converged, self.is_blocked = False, True, True

    @property
    def is_exact(self) -> bool:
        """Whether the surrogate is the objective itself: it has no noise, and every row once."""
        batch = self._objective.batch
        return not self._objective.draws_noise and self._batch_count * batch.size == batch.length

    @property
    def _has_dense_basis(self) -> bool:
        dim = len(self._baseline)
        is_cheap = (
            dim <= _OPTIONS.max_dense_params
            and dim * self._flip_count * self._batch_count < self._prior_steps
        )
        return self._objective.is_low_dimensional and (dim <= _OPTIONS.always_dense_params or is_cheap)

    @property
    def can_enlarge_sample(self) -> bool:
        """Whether four times the draws and rows are available, at a cost in proportion to the fit's."""
        has_all_rows = self._batch_count >= self._objective.period
        if has_all_rows and self._flip_count == self._max_flip_count:
            return False
        growth = (4 if self._objective.draws_noise else 1) * (1 if has_all_rows else 4)
        return (
            growth * self._flip_count * self._batch_count * _OPTIONS.long_run_steps < self._runner.step_count
        )

    def find_plateau_edge(self) -> np.ndarray | None:
        """Return `baseline` with its params moved off any plateaus, or None if there are none."""
        surrogate = self._make_surrogate(self._baseline)
        return find_plateau_edge(self._objective, lambda x: surrogate.evaluate_sample(x)[1], self._baseline)

    def run(
        self,
        correction_cost_fraction: float,
        report: Callable[[float], None],
        restart: np.ndarray | None = None,
    ) -> None:
        """Maximise from `baseline` or from `restart`, and report the objective after each step.

        With a `correction_cost_fraction` of 0 the surrogate is not corrected. That is better far from the
        optimum, where the correction's noise is large.
        """
        tolerance, point = self._objective.tolerance, self._baseline
        gain = validated_gain = 0.0
        origin = self._baseline if restart is None else restart
        for point, value, gain in self._iterate_steps(origin, correction_cost_fraction):
            report(value)
            if restart is None and gain > max(2 * validated_gain, tolerance):
                self._validate_point(point, validated_gain := gain)
            if self.is_overfitted:
                break
        self.surrogate_gain = gain
        self.log_scale_change = np.max(
            np.abs(point - self._baseline), where=self._objective.is_logarithm, initial=0
        )
        is_unvalidated = gain > validated_gain + _OPTIONS.negligible_tolerances * tolerance
        if is_unvalidated:
            self._validate_point(point, gain)
        if not 0 < gain < tolerance:
            return
        if is_unvalidated and self.certain_gain <= 0:
            # The errors of the two points are independent and of similar size, but a ridge may curve.
            point = (self._baseline + point) / 2
            if not sum(self._compare_with_baseline(point)) > -gain:
                return
        self.refined_point = point

    def _iterate_steps(
        self, origin: np.ndarray, correction_cost_fraction: float
    ) -> Iterator[tuple[np.ndarray, float, float]]:
        """Yield the point after each step, the objective's estimated value there, and the total gain."""
        objective, surrogate = self._objective, self._make_surrogate(origin)
        centre = surrogate.evaluate(surrogate.to_position(origin))
        basis = scales = surrogate.estimate_scales(centre, self._rng)
        if self._has_dense_basis:
            basis = surrogate.estimate_basis(centre, scales)
        is_smooth = objective.is_low_dimensional or surrogate.is_smooth(centre, scales, self._rng)
        is_lost_in_rounding = bool((centre.position + scales == centre.position).any())
        start = surrogate.perturb_point(centre, basis, self._rng)
        value, gradient = start.value, start.gradient
        if correction_cost_fraction and not self.is_exact:
            point = surrogate.to_point(start.position)
            value, gradient = self._estimate_full_gradient(point, correction_cost_fraction)
            gradient = surrogate.convert_gradient(gradient, start.position)
        whitened = WhitenedSurrogate(surrogate, basis, gradient - start.gradient)

        # The trapezoidal rule for the perturbation takes the gradient at `centre` to be zero.
        offset = start.position - centre.position
        total_gain = start.value - centre.value if self.is_exact else offset @ gradient / 2
        gains, first_step, non_finite_count = list[float](), self._runner.step_count, 0
        history = self._make_history()
        for state in iterate_lbfgs(whitened, start, whitened.whiten_gradient(start), history, _LINE_SEARCH):
            is_stationary = is_smooth and state.gradient @ state.gradient < objective.tolerance
            # At a kink the gradient is never small, but BFGS converges to it (Lewis and Overton, 2013).
            is_at_kink = objective.is_low_dimensional and state.step_count > _OPTIONS.min_steps
            is_at_boundary, non_finite_count = (
                whitened.non_finite_count > non_finite_count,
                whitened.non_finite_count,
            )
            self.is_blocked = is_lost_in_rounding or not (
                is_stationary or (is_at_kink and not is_at_boundary)
            )
            if state.step_count:
                gains.append(state.gain)
                value, total_gain = value + state.gain, total_gain + state.gain
                yield surrogate.to_point(state.point.position), value, total_gain
            cost_fraction = (self._runner.step_count - first_step) / self._prior_steps
            min_gain, is_exhausted = self._get_stopping_rule(
                len(gains), cost_fraction, not correction_cost_fraction
            )
            late_count = (
                max(_OPTIONS.min_steps, len(gains) // 4) if objective.is_low_dimensional else len(gains) // 2
            )
            is_level = (
                len(gains) >= _OPTIONS.min_steps and sum(gains[-late_count:]) < min_gain * objective.tolerance
            )
            self.has_converged = (
                is_level or state.predicted_gain < _OPTIONS.rounding_tolerances * objective.tolerance
            )
            if self.has_converged or is_exhausted:
                return
        self.has_converged = True  # the line search failed
        self.is_blocked |= not objective.is_low_dimensional

    def _get_stopping_rule(
        self, step_count: int, cost_fraction: float, is_warm_start: bool
    ) -> tuple[float, bool]:
        """Return the tolerances that the later steps must gain, and whether the run's budget is used up."""
        if not self._objective.is_low_dimensional:
            if step_count < _OPTIONS.long_run_steps or cost_fraction < _OPTIONS.min_cost_fraction:
                return _OPTIONS.converged_gain_tolerances, False
            min_gain = _OPTIONS.gain_tolerances_per_cost_fraction * cost_fraction
            return min_gain, cost_fraction > _OPTIONS.max_cost_fraction
        if is_warm_start:
            max_steps = _OPTIONS.long_run_steps + _OPTIONS.warm_start_steps_per_param * len(self._baseline)
            return _OPTIONS.negligible_tolerances, step_count >= min(
                max_steps, _OPTIONS.max_low_dimensional_steps
            )
        if step_count >= _OPTIONS.max_low_dimensional_steps:
            return _OPTIONS.negligible_tolerances, True
        return (
            _OPTIONS.dense_gain_tolerances if self._has_dense_basis else _OPTIONS.diagonal_gain_tolerances,
            False,
        )

    def _make_surrogate(self, origin: np.ndarray) -> Surrogate:
        return Surrogate(
            self._objective, self._context, origin, self._key, self._batch_count, self._flip_count
        )

    def _make_history(self) -> LbfgsHistory:
        dim, is_low_dimensional = len(self._baseline), self._objective.is_low_dimensional
        max_pairs = _OPTIONS.max_low_dimensional_steps if is_low_dimensional else _OPTIONS.max_history_pairs
        return LbfgsHistory(
            dim, min(max(_OPTIONS.history_elements // dim, _OPTIONS.min_history_pairs), max_pairs)
        )

    def _count_steps(self, cost_fraction: float) -> float:
        is_random = self._objective.draws_noise or self._objective.batch.split
        return cost_fraction * self._prior_steps if is_random else 1

    def _estimate_full_gradient(self, point: np.ndarray, cost_fraction: float) -> tuple[float, np.ndarray]:
        flip_count = min(self._flip_count, self._objective.min_flip_count)
        batch_count = self._runner.round_to_epochs(self._count_steps(cost_fraction) / flip_count)
        return self._runner.estimate_gradient(
            point, self._correction_key, batch_count, flip_count, two_point=False
        )

    def _compare_with_baseline(self, point: np.ndarray) -> tuple[float, float]:
        step_count = self._count_steps(_OPTIONS.validation_cost_fraction)
        return self._runner.compare_points(point, self._baseline, self._validation_keys, step_count)

    def _validate_point(self, point: np.ndarray, surrogate_gain: float) -> None:
        gain, error = self._compare_with_baseline(point)
        if not math.isfinite(gain + error):
            gain, error = -math.inf, 0.0
        if gain > self.best_gain:
            self.best_point, self.best_gain = point, gain
        self.certain_gain = max(self.certain_gain, gain - error)
        # Noise in the correction adds as much to the surrogate's gain as it subtracts from the true one.
        self.gap = max(self.gap, min(surrogate_gain, (abs(surrogate_gain + gain) + error) / 2))
        is_large = self.gap > SMALL_GAP_TOLERANCES * self._objective.tolerance
        self.is_overfitted = is_large and gain + error < surrogate_gain / 2
