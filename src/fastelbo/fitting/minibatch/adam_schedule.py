"""The stochastic optimiser's schedule and stopping rule.

A round runs Adam at a fixed learning rate, and proposes the average of its second half. The proposal and the
previous point are then compared on the same fresh draws and rows. After a round with no gain, the rate is
halved and the round doubled, which halves both the bias and the noise of the average and lets it travel as
far. A round is stationary if it changes the objective by less than the tolerance, and no coordinate drifts.

Rounds are also stationary on a narrow ridge, far from the optimum, so only an L-BFGS run can confirm
convergence. With few params, L-BFGS takes over as soon as Adam has found their scales.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.fitting.minibatch.objective import StochasticObjective
from fastelbo.fitting.minibatch.runner import KEY_COUNT, MinibatchRunner
from fastelbo.fitting.minibatch.svrg_lbfgs import SMALL_GAP_TOLERANCES, SvrgLbfgs
from fastelbo.optimisers.context import OptimisationStopped, Reason, RunContext


@dataclass(frozen=True)
class _ScheduleOptions:
    initial_learning_rate: float = 0.03
    min_round_distance: float = 15.0  # learning rate times steps, so that a round with no gain is informative
    min_round_periods: int = 8
    # A cheap objective gets longer rounds, and so more digits than the tolerance demands.
    cheap_round_graph_elements: int = 1 << 21
    max_cheap_round_steps: int = 8192
    cheap_fit_round_lengths: int = 8
    cheap_fit_gap_tolerances: float = 1e-4
    # The tolerance grows with the params, and so could hide a large error in one scale.
    max_log_scale_change: float = 0.15
    scale_refinement_round_lengths: int = 256
    initial_perturbation_steps: float = 0.1
    finiteness_probe_steps: int = 16
    min_gain_tolerances: float = 0.1
    stationary_rounds: int = 2
    max_failures: int = 5
    max_rounds: int = 500
    max_halvings: int = 12

    # A coordinate gets longer steps if it covers this fraction of the farthest that it could move in a round,
    # or if it moves this many SDs of a random walk.
    steady_distance_fraction: float = 0.4
    drift_sds: float = 2.5
    clear_drift_sds: float = 5.0
    rest_sds: float = 0.02
    step_size_growth: float = 4.0
    max_step_size_boost: float = 4.0**30

    max_rounds_before_warm_start: int = 12
    max_warm_start_runs: int = 20
    large_gain_tolerances: float = 1000.0
    # When L-BFGS first runs, and when it is abandoned, in lengths of the first round.
    first_lbfgs_round_lengths: int = 32
    last_lbfgs_round_lengths: int = 8192
    lbfgs_retry_cost_factor: int = 4
    # The cost of the SVRG correction, before and after L-BFGS takes over.
    trial_correction_cost_fraction: float = 0.1
    correction_cost_fraction: float = 0.3


_OPTIONS = _ScheduleOptions()
_RIDGE_ADVICE = (
    "Centre and scale the data, so that the params are less correlated, or pass init=fit to continue."
)
_NETWORK_ADVICE = "A network may never converge, so stop it with callback, max_gradients or max_time."

# Special values of `next_lbfgs_step`.
_WARM_START_DUE, _UNSCHEDULED, _LBFGS_ONLY = -2, -1, 0
_HEADER_KEYS = frozendict(
    round_count="rounds",
    halving_count="halvings",
    failure_count="failures",
    stationary_count="quiet",
    sample_doubling_count="doublings",
    next_lbfgs_step="climb_at",
    converged="converged",
)


@dataclass
class AdamScheduleState:
    """All that a round needs from earlier ones, apart from the objective's frame and the run context."""

    point: np.ndarray
    boosts: np.ndarray  # each coordinate's multiplier of the learning rate
    key: int
    round_count: int = 0
    halving_count: int = 0
    failure_count: int = 0
    stationary_count: int = 0
    sample_doubling_count: int = 0
    next_lbfgs_step: int = _UNSCHEDULED
    converged: bool = False

    def to_header(self) -> dict[str, Any]:
        """Return the scalars under the keys of a checkpoint."""
        return {"key": str(self.key)} | {key: int(getattr(self, name)) for name, key in _HEADER_KEYS.items()}

    @classmethod
    def from_header(cls, header: Mapping[str, Any], point: np.ndarray, boosts: np.ndarray) -> Self:
        counts: dict[str, Any] = {name: operator.index(header[key]) for name, key in _HEADER_KEYS.items()}
        return cls(point, boosts, int(header["key"]), **counts)


class AdamSchedule:
    """Runs a fit. Whatever ends it, `get_best_point` gives the point to report."""

    def __init__(self, objective: StochasticObjective, state: AdamScheduleState, context: RunContext) -> None:
        self.objective, self.state, self._context = objective, state, context
        self._get_pending_point: Callable[[], np.ndarray] | None = None
        self._runner = MinibatchRunner(objective, context)
        self._cheap_steps = min(
            _OPTIONS.cheap_round_graph_elements // objective.work, _OPTIONS.max_cheap_round_steps
        )
        self._first_round_steps = max(
            _OPTIONS.min_round_distance / (_OPTIONS.initial_learning_rate * objective.min_step_scale),
            _OPTIONS.min_round_periods * objective.period,
            self._cheap_steps,
        )

    def get_best_point(self) -> np.ndarray:
        """Return the last accepted point or, during a round, its current proposal."""
        point = self._get_pending_point() if self._get_pending_point else self.state.point
        return point if np.isfinite(point).all() else self.state.point

    @property
    def has_plateaued(self) -> bool:
        """Whether some round has gained nothing, so that only shorter steps remain."""
        return self.state.halving_count > self.state.failure_count

    @property
    def has_converged(self) -> bool:
        return self.state.converged

    def advance(self) -> None:
        """Run one more round of Adam or L-BFGS, or raise `OptimisationStopped` if the fit cannot converge."""
        state, step_count = self.state, self._runner.step_count
        self._check_progress()
        if state.next_lbfgs_step == _UNSCHEDULED and not self.objective.is_low_dimensional:
            is_whitened = self.objective.is_whitened
            delay = _OPTIONS.last_lbfgs_round_lengths if is_whitened else _OPTIONS.first_lbfgs_round_lengths
            state.next_lbfgs_step = step_count + int(delay * self._first_round_steps)
        if state.next_lbfgs_step == _WARM_START_DUE:
            self._run_warm_start()
        elif state.stationary_count >= _OPTIONS.stationary_rounds or 0 <= state.next_lbfgs_step <= step_count:
            self._run_lbfgs()
        elif state.halving_count >= _OPTIONS.max_halvings:
            message = f"The gradients are too noisy to determine the optimum. {_RIDGE_ADVICE}"
            raise OptimisationStopped(Reason.NOISY, message)
        else:
            self._run_adam_round()
        self._get_pending_point = None
        state.round_count += 1

    def _check_progress(self) -> None:
        state = self.state
        if state.failure_count >= _OPTIONS.max_failures:
            message = f"The steps kept reaching draws that are not finite{self._explain_non_finite()}."
            raise OptimisationStopped(Reason.NON_FINITE, message)
        max_steps = _OPTIONS.last_lbfgs_round_lengths * self._first_round_steps
        if state.round_count >= _OPTIONS.max_rounds or (
            state.next_lbfgs_step == _LBFGS_ONLY and self._runner.step_count > max_steps
        ):
            advice = f"{_RIDGE_ADVICE} {_NETWORK_ADVICE}" if self.objective.is_weight.any() else _RIDGE_ADVICE
            message = f"The ELBO was still rising after {self._context.gradient_count:,} gradients. {advice}"
            raise OptimisationStopped(Reason.STALLED, message)

    def _explain_non_finite(self) -> str:
        rng = np.random.default_rng(self.state.key)
        with contextlib.suppress(ValueError):  # q may have diverged so far that it cannot be built
            if cause := self.objective.explain_non_finite(self.state.point, rng):
                return f": {cause}"
        return ""

    def _make_seeds(self, *indices: int) -> np.random.SeedSequence:
        return np.random.SeedSequence([self.state.key, self.state.round_count, *indices])

    def _report_value(self, value: float) -> None:
        self._context.report(value, lambda: self.objective.build_result(self.get_best_point())[0])

    def _run_adam_round(self) -> None:
        objective, state, runner = self.objective, self.state, self._runner
        key, *keys = self._make_seeds().generate_state(1 + KEY_COUNT, np.uint64).tolist()
        step_count = self._first_round_steps * 2**state.halving_count
        half_steps = runner.round_to_epochs(step_count / 2)
        learning_rate = _OPTIONS.initial_learning_rate / 2 ** (state.halving_count + state.failure_count)
        step_sizes = learning_rate * objective.step_scales * state.boosts
        start = state.point
        if not state.round_count:  # initial params are often symmetric, and so exactly on a saddle point
            noise = np.random.default_rng(key).standard_normal(len(start)) * objective.is_param
            start = start + _OPTIONS.initial_perturbation_steps * step_sizes * noise

        objective.optimiser.start(start, step_sizes)
        self._get_pending_point = objective.optimiser.compute_average
        value = runner.take_adam_steps(key, 0, half_steps, self._report_value, averaging=False)
        if math.isfinite(value):
            value = runner.take_adam_steps(key, half_steps, half_steps, self._report_value, averaging=True)
        proposal, gain, error = objective.optimiser.compute_average(), math.nan, 0.0
        is_unused = objective.is_param & np.isclose(proposal, start, rtol=1e-11, atol=0)
        proposal = np.where(is_unused, state.point, proposal)
        if math.isfinite(value):
            self._get_pending_point = lambda: proposal
            gain, error = runner.compare_points(proposal, state.point, keys, step_count)
        self._get_pending_point = None

        if math.isfinite(gain):
            distances = np.abs(proposal - state.point) / step_sizes
            is_drifting = self._adapt_boosts(distances, 1.5 * half_steps, gain + error >= 0)
            self._record_round(proposal, gain, error, is_drifting)
        else:
            self._record_failure(start, key)

    def _record_round(self, proposal: np.ndarray, gain: float, error: float, is_drifting: bool) -> None:
        objective, state = self.objective, self.state
        # Small steady gains along a narrow ridge add up. In a network they never end, so they are ignored.
        min_gain = objective.tolerance * (1 if objective.is_weight.any() else _OPTIONS.min_gain_tolerances)
        is_rising = is_drifting or gain - error > min_gain
        is_unchanged = abs(gain) + error < objective.tolerance
        state.stationary_count = state.stationary_count + (not is_rising) if is_unchanged else 0
        state.halving_count += not is_rising
        if gain + error >= 0:
            state.point = objective.update_frame(proposal)
        # Far from the optimum, L-BFGS collapses a guide's scales, and Adam's growing steps are faster.
        is_far = is_rising or abs(gain) > _OPTIONS.large_gain_tolerances * objective.tolerance
        is_travelling = objective.draws_noise and is_far and (state.boosts > 1).any()
        is_late = state.round_count >= _OPTIONS.max_rounds_before_warm_start
        if state.next_lbfgs_step == _UNSCHEDULED and (is_late or not is_travelling):
            state.next_lbfgs_step = _WARM_START_DUE

    def _record_failure(self, start: np.ndarray, key: int) -> None:
        def is_finite_at(point: np.ndarray) -> bool:
            return math.isfinite(
                self._runner.estimate_values(point, [key], _OPTIONS.finiteness_probe_steps)[0]
            )

        state = self.state
        if not state.round_count and not is_finite_at(state.point):
            if not is_finite_at(start):
                raise ModelError(f"the ELBO is not finite where the fit starts{self._explain_non_finite()}")
            state.point = start  # the initial point was an isolated singularity, as for a scale of abs(0)
            return
        state.failure_count += 1
        state.halving_count += 1
        state.stationary_count, state.boosts = 0, np.ones_like(state.boosts)

    def _adapt_boosts(self, distances: np.ndarray, step_count: float, is_accepted: bool) -> bool:
        """Lengthen the steps of coordinates whose scale is far larger, and return whether any clearly is.

        `distances` are in units of a step. Noise alone moves a coordinate by at most about the square root of
        its number of updates. A network's weights always drift, so only `steady_distance_fraction` applies.
        """
        objective, state = self.objective, self.state
        update_counts = step_count * objective.update_fractions
        drift = np.where(objective.is_weight, 0, distances / np.sqrt(update_counts))
        is_steady = distances > _OPTIONS.steady_distance_fraction * update_counts
        grows = is_accepted & (is_steady | (drift > _OPTIONS.drift_sds))
        shrinks = ~grows & ((drift < _OPTIONS.rest_sds) | (not is_accepted))
        boosts = state.boosts * _OPTIONS.step_size_growth ** (1 * grows - shrinks)
        state.boosts = np.clip(boosts, 1, _OPTIONS.max_step_size_boost)
        can_grow = state.boosts < _OPTIONS.max_step_size_boost
        return bool((grows & (drift > _OPTIONS.clear_drift_sds) & can_grow).any())

    def _make_lbfgs(self, *seed_indices: int) -> SvrgLbfgs:
        state, seeds = self.state, self._make_seeds(*seed_indices)
        lbfgs = SvrgLbfgs(self.objective, self._context, state.point, state.sample_doubling_count, seeds)
        self._get_pending_point = lambda: lbfgs.best_point
        return lbfgs

    def _run_warm_start(self) -> None:
        """Maximise the uncorrected surrogate, with a new preconditioner after each large gain."""
        for _ in range(_OPTIONS.max_warm_start_runs):
            if (lbfgs := self._make_lbfgs()).is_exact:
                break
            lbfgs.run(0, self._report_value)
            self.state.point = lbfgs.best_point
            if lbfgs.best_gain < _OPTIONS.large_gain_tolerances * self.objective.tolerance:
                break
        self.state.next_lbfgs_step = _LBFGS_ONLY

    def _run_lbfgs(self) -> None:
        state, lbfgs = self.state, self._make_lbfgs()
        has_taken_over = state.next_lbfgs_step == _LBFGS_ONLY
        fraction = (
            _OPTIONS.correction_cost_fraction if has_taken_over else _OPTIONS.trial_correction_cost_fraction
        )
        lbfgs.run(fraction, self._report_value)
        self._get_pending_point = None
        # Adam's average is less noisy than the end of an L-BFGS run, so only a certain gain replaces it.
        if lbfgs.best_point is not state.point and (lbfgs.certain_gain > 0 or has_taken_over):
            state.point = self.objective.update_frame(lbfgs.best_point)
        state.converged = self._test_convergence(lbfgs)
        if state.converged and self.objective.is_low_dimensional and not lbfgs.is_blocked:
            self._refine_point(lbfgs)
        state.converged = state.converged and not self._leave_plateaus()

    def _test_convergence(self, lbfgs: SvrgLbfgs) -> bool:
        """Return whether the fit has converged, and schedule the next L-BFGS run."""
        objective, state = self.objective, self.state
        is_stationary = state.stationary_count >= _OPTIONS.stationary_rounds
        gap_tolerances = SMALL_GAP_TOLERANCES if is_stationary and state.next_lbfgs_step != _LBFGS_ONLY else 1
        if lbfgs.is_overfitted and lbfgs.certain_gain < objective.tolerance:  # which is inconclusive
            if lbfgs.can_enlarge_sample:
                state.sample_doubling_count += 2
                return False
            if is_stationary and objective.is_weight.any():
                raise OptimisationStopped(
                    Reason.NOISY,
                    f"Adam's gain is below the tolerance of {objective.tolerance:.2g} nats, but L-BFGS could "
                    f"not confirm convergence. {_NETWORK_ADVICE}",
                )
            is_confirmed = False
        elif lbfgs.has_converged and lbfgs.gap < gap_tolerances * objective.tolerance:
            # The penalty for a known curvature can hide a ridge.
            is_confirmed = not (lbfgs.is_blocked or objective.known_curvature.any())
        else:
            state.next_lbfgs_step = _LBFGS_ONLY
            state.sample_doubling_count += lbfgs.is_overfitted
            return False
        state.next_lbfgs_step = _OPTIONS.lbfgs_retry_cost_factor * self._runner.step_count
        return is_confirmed or is_stationary

    def _refine_point(self, lbfgs: SvrgLbfgs) -> None:
        """Accept a last small step, and continue if the objective is cheap or a scale is still changing."""
        state, step_count = self.state, self._runner.step_count
        gain_tolerances = lbfgs.surrogate_gain / self.objective.tolerance
        if gain_tolerances < 1:
            state.point = lbfgs.refined_point
        is_cheap = (
            gain_tolerances > _OPTIONS.cheap_fit_gap_tolerances
            and step_count < _OPTIONS.cheap_fit_round_lengths * self._cheap_steps
        )
        has_unstable_scale = (
            gain_tolerances > _OPTIONS.min_gain_tolerances
            and lbfgs.log_scale_change > _OPTIONS.max_log_scale_change
            and step_count < _OPTIONS.scale_refinement_round_lengths * self._first_round_steps
        )
        if is_cheap or has_unstable_scale:
            state.converged, state.next_lbfgs_step = False, _LBFGS_ONLY

    def _leave_plateaus(self) -> bool:
        """Restart from the edge of any plateaus, and return whether that found a higher point."""
        if not self.objective.is_param.any():
            return False
        state, lbfgs = self.state, self._make_lbfgs(1)
        if (edge := lbfgs.find_plateau_edge()) is None:
            return False
        lbfgs.run(_OPTIONS.correction_cost_fraction, self._report_value, restart=edge)
        if lbfgs.certain_gain < self.objective.tolerance:
            return False
        state.point = self.objective.update_frame(lbfgs.best_point)
        state.next_lbfgs_step, state.stationary_count = _LBFGS_ONLY, 0
        return True
