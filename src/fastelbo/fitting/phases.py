"""The phases of a fit. Each starts from the `FitState`, updates it, and raises if it cannot converge."""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np

from fastelbo._native.arguments import derive_seed_key
from fastelbo.approximations.gaussian import Family
from fastelbo.errors import ModelError
from fastelbo.fitting.checkpoint import Checkpoint
from fastelbo.fitting.diagnosis import find_improper_coordinates
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.flow.maximisation import FlowFit
from fastelbo.fitting.full_batch.gaussian_fit import GaussianFit
from fastelbo.fitting.full_batch.profile_elbo import ProfileElbo
from fastelbo.fitting.initialisation.adam_multistart import AdamMultistart
from fastelbo.fitting.initialisation.convexity import analyse_density
from fastelbo.fitting.initialisation.pilot import PilotModel
from fastelbo.fitting.minibatch.adam_schedule import AdamSchedule, AdamScheduleState
from fastelbo.fitting.minibatch.gaussian_objective import GaussianObjective
from fastelbo.fitting.minibatch.latent_partition import MAX_DENSE_DIM
from fastelbo.fitting.plan import FitPlan, Phase
from fastelbo.fitting.state import FitState, Solution
from fastelbo.model import Model
from fastelbo.optimisers.context import RunContext

_PARTIAL_CORRELATIONS = "That was before q had all its correlations, so some SDs may be too small."


class PhaseRunner:
    """Runs the phases of one plan."""

    def __init__(
        self, plan: FitPlan, state: FitState, context: RunContext, checkpoint: Checkpoint | None
    ) -> None:
        self._plan, self._request, self._state = plan, plan.request, state
        self._context, self._checkpoint = context, checkpoint

    def run_phase(self, phase: Phase) -> None:
        methods: dict[Phase, Callable[[], None]] = {
            Phase.PILOT: self._run_pilot,
            Phase.ADAM: self._run_adam,
            Phase.ADAM_WARM_START: self._run_adam_warm_start,
            Phase.SAMPLE_AVERAGE: self._run_sample_average,
            Phase.PROFILE_ELBO: self._run_profile_elbo,
            Phase.RENYI: self._run_renyi,
            Phase.PROPRIETY: self._check_propriety,
            Phase.FLOW: self._run_flow,
        }
        methods[phase]()

    def _run_pilot(self) -> None:
        plan, state, partition = self._plan, self._state, self._plan.partition
        assert partition is not None and state.start is not None
        pilot, uses_adam = PilotModel(partition, state.rng), plan.objective is not None
        if uses_adam and isinstance(state.init, Family) and state.start_count == 1:
            return
        if not uses_adam and analyse_density(pilot.density).is_log_concave:
            return
        family = "meanfield"
        if uses_adam and sum(x.size for x in partition.shared) <= MAX_DENSE_DIM:
            family = "fullrank" if partition.shared == partition.latents else "auto"
        if (
            q := pilot.fit(state.start, family, state.start_count, self._context, self._request.threads)
        ) is None:
            return
        state.init, state.params = pilot.extract_latents(q, state.start), pilot.extract_params(q)
        state.shared_marginal = q, pilot.get_indices(partition.shared)
        # The full-batch phase repeats an automatic search only if the pilot saw a part of the rows.
        if state.start_count or not partition.batch.split:
            state.start_count = 1

    def _run_adam(self) -> None:
        schedule = self._start_adam()
        self._advance_adam(schedule, lambda: schedule.has_converged)
        tolerance = schedule.objective.tolerance
        self._state.message = (
            f"Further steps found little to gain, against a tolerance of {tolerance:.2g} nats."
        )

    def _run_adam_warm_start(self) -> None:
        self._state.stop_note = _PARTIAL_CORRELATIONS
        schedule = self._start_adam()
        self._advance_adam(schedule, lambda: schedule.has_plateaued or schedule.has_converged)
        self._state.stop_note = ""

    def _start_adam(self) -> AdamSchedule:
        state, objective, checkpoint = self._state, self._plan.objective, self._checkpoint
        assert objective is not None
        if (adam_state := checkpoint.adam_state if checkpoint else None) is None:
            if isinstance(objective, GaussianObjective):
                assert state.start is not None
                point = objective.make_initial_point(
                    state.init, state.start, state.shared_marginal, state.params, state.rng
                )
            else:
                point = objective.make_point({})
            adam_state = AdamScheduleState(point, np.ones_like(point), derive_seed_key(state.rng))
            if checkpoint:  # a path that cannot be written fails at once
                checkpoint.save_adam_state(objective, adam_state)
        if not (isinstance(objective, GaussianObjective) or adam_state.round_count):
            search = AdamMultistart(self._request, objective, adam_state, self._context)
            state.get_best = lambda: Solution(
                *objective.build_result(search.leader.brief.point), objective.family
            )
            search.run_search()
            adam_state = search.leader.brief
            if checkpoint and adam_state.round_count:
                checkpoint.save_adam_state(objective, adam_state)
        return AdamSchedule(objective, adam_state, self._context)

    def _advance_adam(self, schedule: AdamSchedule, is_done: Callable[[], bool]) -> None:
        state, objective = self._state, schedule.objective

        def get_best() -> Solution:
            try:
                return Solution(*objective.build_result(schedule.get_best_point()), objective.family)
            except ValueError:  # the interrupted round had overflowed
                return Solution(*objective.build_result(schedule.state.point), objective.family)

        state.get_best = get_best
        while not is_done():
            schedule.advance()
            if self._checkpoint:
                self._checkpoint.save_adam_state(objective, schedule.state)
        state.continue_from(get_best())
        # Later phases then give the same bits whether or not Adam was resumed from a checkpoint.
        state.rng.bit_generator.state = np.random.default_rng(schedule.state.key).bit_generator.state
        state.start_count = state.start_count and 1

    def _track_gaussian(self) -> GaussianFit:
        """Set the model to the current params, and make the full-batch fit the source of the best q."""
        state, gaussian, params = self._state, self._plan.gaussian, self._state.params
        assert gaussian is not None
        if self._plan.parametric_model:
            gaussian.evaluator.set_model(self._plan.parametric_model.set_params(params))
        state.get_best = lambda: get_gaussian_solution(gaussian, gaussian.get_best_q(state.start), params)
        return gaussian

    def _run_sample_average(self) -> None:
        state = self._state
        start = None if isinstance(state.init, Family) else state.start
        state.message = self._track_gaussian().maximise_elbo(state.init, state.start_count, start)
        state.continue_from(state.get_best())

    def _run_renyi(self) -> None:
        state, bound = self._state, self._request.bound
        assert bound is not None and isinstance(state.init, Family)
        state.message = self._track_gaussian().maximise_bound(state.init, bound)
        state.continue_from(state.get_best())

    def _run_profile_elbo(self) -> None:
        plan, state, request = self._plan, self._state, self._request
        assert plan.partition is not None and plan.parametric_model is not None
        gaussian = self._track_gaussian()
        profile = ProfileElbo(plan.partition, plan.parametric_model, gaussian, request.bound)
        get_first = state.get_best
        state.get_best = lambda: (
            get_gaussian_solution(gaussian, profile.best.q, profile.best.params)
            if profile.best
            else get_first()
        )
        starts = [(state.params, state.init, state.start_count)]
        if state.shared_marginal and not plan.objective:  # the pilot's vague priors may have misled it
            starts.append((plan.partition.model.params, request.init, 1))
        optimum = profile.maximise(starts)
        if optimum.failure:
            raise optimum.failure
        state.message = optimum.message
        state.continue_from(state.get_best())

    def _run_flow(self) -> None:
        state, request = self._state, self._request
        gaussian, model = state.get_best(), request.model
        if isinstance(model, Model) and gaussian.params:
            model = model.with_own_params(gaussian.params)
        flow = FlowFit(model, gaussian.q, request.bound, self._context, state.rng, request.threads)
        state.get_best = lambda: gaussian._replace(q=flow.best, family="flow")
        state.message = f"{state.message} {flow.maximise()}"

    def _check_propriety(self) -> None:
        state, model, gaussian = self._state, self._request.model, self._plan.gaussian
        if not len(find_improper_coordinates(model)):
            return
        q, params, *_ = state.get_best()
        if gaussian is None:
            assert isinstance(model, Model)
            model = model.with_own_params(params)
            gaussian = GaussianFit(
                DensityEvaluator(model, self._context, self._request.threads), state.rng, "meanfield"
            )
            with contextlib.suppress(
                ModelError
            ):  # a discrete site that the guide draws may have no finite sum
                gaussian.check_propriety(q._to_gaussian(model, state.rng))
            return
        if self._plan.parametric_model:
            gaussian.evaluator.set_model(self._plan.parametric_model.set_params(params))
        gaussian.check_propriety(q)


def get_gaussian_solution(gaussian: GaussianFit, q: Family, params: Mapping[str, np.ndarray]) -> Solution:
    parameterisation = gaussian.parameterisation
    return Solution(q, params, parameterisation.name, not parameterisation.has_all_correlations)
