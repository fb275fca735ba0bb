"""The multi-start search for a fit that moves only params: a guide's, or those of a model with no latents."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from fastelbo._native.arguments import derive_seed_key
from fastelbo.errors import ModelError
from fastelbo.fitting.initialisation.convexity import analyse_density
from fastelbo.fitting.initialisation.guide_matching import match_guide
from fastelbo.fitting.initialisation.initial_point import generate_random_starts, make_initial_point
from fastelbo.fitting.initialisation.pilot import PilotModel
from fastelbo.fitting.minibatch.adam_schedule import AdamSchedule, AdamScheduleState
from fastelbo.fitting.minibatch.latent_partition import LatentPartition
from fastelbo.fitting.minibatch.objective import StochasticObjective
from fastelbo.fitting.minibatch.runner import MinibatchRunner
from fastelbo.fitting.request import FitRequest
from fastelbo.model import Model
from fastelbo.optimisers.context import OptimisationStopped, RunContext
from fastelbo.optimisers.multistart import Candidate, Multistart, Proposal


@dataclass(frozen=True)
class AdamSearchOptions:
    max_pilot_params: int = 300
    max_brief_rounds: int = 10
    score_steps: int = 256
    moment_draw_count: int = 256
    min_gain_nats: float = 0.1  # plus three tolerances


OPTIONS = AdamSearchOptions()

type Proposals = Iterator[Proposal[np.ndarray]]


class AdamMultistart(Multistart[np.ndarray, AdamScheduleState]):
    """Chooses the state from which Adam continues. That is `leader.brief` once `run_search` returns."""

    def __init__(
        self,
        request: FitRequest,
        objective: StochasticObjective,
        first: AdamScheduleState,
        context: RunContext,
    ) -> None:
        super().__init__(first)
        self._request, self._objective, self._context = request, objective, context
        self._origin, self._rng = first.point, np.random.default_rng(first.key)
        self._score_key = derive_seed_key(self._rng)
        self._min_gain = OPTIONS.min_gain_nats + 3 * objective.tolerance

    def run_search(self) -> None:
        self.run([self.propose_pilot_optimum, self.propose_random_points])

    def fit_briefly(self, proposal: Proposal[np.ndarray]) -> AdamScheduleState | None:
        if not self.first.brief.round_count:
            self._advance_briefly(self.first.brief)
        state = AdamScheduleState(proposal.start, np.ones_like(proposal.start), derive_seed_key(self._rng))
        self._advance_briefly(state)
        return state

    def _advance_briefly(self, state: AdamScheduleState) -> None:
        schedule = AdamSchedule(self._objective, state, self._context)
        try:
            with contextlib.suppress(ModelError):  # not finite at this start, which its score will show
                while state.round_count < OPTIONS.max_brief_rounds and not schedule.has_converged:
                    schedule.advance()
        except OptimisationStopped as stop:
            if stop.reason.is_external:
                raise

    def compute_score(self, brief: AdamScheduleState) -> float:
        runner = MinibatchRunner(self._objective, self._context)
        step_count = runner.round_to_epochs(OPTIONS.score_steps if self._objective.draws_noise else 1)
        return float(runner.estimate_values(brief.point, [self._score_key], step_count)[0])

    def finish(self, candidate: Candidate[AdamScheduleState]) -> bool:
        """The caller continues the leader, so that it can save checkpoints."""
        return True

    def propose_pilot_optimum(self) -> Proposals:
        """Start at the optimum that the search finds for a Gaussian q, if the model may have several."""
        request, rng = self._request, self._rng
        if request.start_count == 1 or self._objective.optimiser.dim > OPTIONS.max_pilot_params:
            return
        assert isinstance(request.model, Model)
        model = request.model.with_own_params(request.guide.params) if request.guide else request.model
        try:
            pilot = PilotModel(LatentPartition(model, "meanfield", request.batch_size), rng)
            properties = analyse_density(pilot.density)
        except ModelError:  # a discrete site that the guide draws may have no finite sum
            return
        if properties.is_log_concave or not (
            properties.may_be_mixture or properties.is_nonlinear_regression is not False
        ):
            return
        start = make_initial_point(model, None, rng)
        if (q := pilot.fit(start, "meanfield", None, self._context, request.threads)) is None:
            return
        params = dict(pilot.extract_params(q))
        if request.guide is not None:
            draws = pilot.density.constrain(q.sample(OPTIONS.moment_draw_count, seed=rng))
            params = {**match_guide(model, request.guide.with_params(params), draws, rng), **params}
        yield Proposal(self._objective.make_point(params), self._min_gain)

    def propose_random_points(self) -> Proposals:
        """Perturb the initial params, `start_count - 1` times. Weights get noise of their usual scale."""
        objective = self._objective
        offsets = generate_random_starts(len(self._origin), False, self._rng)
        for offset in islice(offsets, (self._request.start_count or 1) - 1):
            weight_offset = objective.step_scales * self._rng.standard_normal(len(offset))
            yield Proposal(
                self._origin + np.where(objective.is_weight, weight_offset, offset), self._min_gain
            )
