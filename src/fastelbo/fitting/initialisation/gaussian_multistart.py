"""The multi-start search for a Gaussian q, and its proposers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fastelbo._native.reductions import compute_max_abs
from fastelbo.approximations.gaussian import Family, MeanField
from fastelbo.fitting import diagnosis
from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation
from fastelbo.fitting.full_batch.parameterisations.meanfield import MeanFieldParameterisation
from fastelbo.fitting.full_batch.sample_average import SaaResult, compute_tolerance, run_stages, start_stage
from fastelbo.fitting.full_batch.stage_optimiser import StageOptimiser
from fastelbo.fitting.initialisation import initial_point, mixture_moves, newton_multistart
from fastelbo.fitting.initialisation.convexity import analyse_density
from fastelbo.fitting.initialisation.prior_starts import (
    ModeRisk,
    PriorSampler,
    assess_mode_risk,
    has_barrier_between,
)
from fastelbo.fitting.initialisation.warm_start import WarmStart, run_warm_start
from fastelbo.optimisers import multistart
from fastelbo.optimisers.multistart import Candidate, Multistart, Proposal


@dataclass(frozen=True)
class SearchOptions:
    validation_draw_count: int = 32
    max_small_dim: int = 32  # up to this, a brief fit is cheap enough for more and longer restarts
    small_dim_effort_factor: int = 3
    restart_radii: tuple[float, ...] = (0.1, 2.0, 0.1, 1.0)
    min_restart_iterations: int = 24
    max_linear_iterations: int = 20  # a linear model's warm start needs fewer
    max_split_rounds: int = 4
    max_repeats: int = 3
    max_cheap_gradients: int = 100_000  # a fit that took more is not repeated

    # The numbers of draws of the prior that are ranked, and of the best that are fitted.
    initial_prior_counts: tuple[int, int] = (32, 2)
    further_prior_counts: tuple[int, int] = (512, 8)  # if those reach several optima
    thorough_prior_counts: tuple[int, int] = (2048, 20)  # if the model oscillates
    max_prior_search_dim: int = 256  # for the larger counts
    max_prior_search_cost: int = 1 << 30  # in the units of `Density._gradient_cost`
    max_mode_deficit_nats: float = 7.0  # 2% of the mass is 4 nats, and a brief fit's score is noisy
    max_other_modes: int = 7


OPTIONS = SearchOptions()


class Start(NamedTuple):
    loc: np.ndarray
    sd: Any = initial_point.OPTIONS.initial_sd


class BriefFit(NamedTuple):
    """A mean-field q, with the `warm_start` that found it, or else with a `scale` in the fitted family."""

    loc: np.ndarray
    sd: np.ndarray
    warm_start: WarmStart | None = None
    scale: Any = None

    @classmethod
    def from_warm_start(cls, warm_start: WarmStart) -> BriefFit:
        return cls(warm_start.point.loc, warm_start.point.scale, warm_start)


type Proposals = Iterator[Proposal[Start]]


class GaussianMultistart(Multistart[Start, BriefFit]):
    """Fits from `origin`, with a `scale` of the family if one is known, and from the proposers' starts."""

    def __init__(self, parameterisation: FamilyParameterisation, origin: Start, scale: Any = None) -> None:
        self._parameterisation, self._origin = parameterisation, origin
        self._evaluator, self._rng = parameterisation.evaluator, parameterisation.rng
        self._dim, self._is_small = parameterisation.dim, parameterisation.dim <= OPTIONS.max_small_dim
        self._tolerance = compute_tolerance(self._dim)
        self._min_gain = 1 + 3 * self._tolerance  # a smaller difference between brief fits may be noise
        self._effort = OPTIONS.small_dim_effort_factor if self._is_small else 1
        self._has_barrier = self._has_run_newton = self._is_leader_confirmed = False
        self.results: list[SaaResult] = []
        self._scored: list[tuple[float, BriefFit]] = []
        if scale is None:
            warm_start = run_warm_start(self._evaluator, self._rng, *origin)
            self._first_iteration_count = warm_start.optimiser.iteration_count
            super().__init__(BriefFit.from_warm_start(warm_start))
        else:
            self._first_iteration_count = 0
            super().__init__(
                BriefFit(origin.loc, parameterisation.compute_step_sds(scale)[: self._dim], scale=scale)
            )

    @property
    def best(self) -> SaaResult:
        """The best result. An unconverged one has overfitted its draws, so it must lead by a margin."""
        margin = 1 + 10 * self._tolerance
        return max(
            self.results, key=lambda result: result.point.value - margin * (result.failure is not None)
        )

    @property
    def agreement_count(self) -> int:
        """The number of results whose ELBO equals the best, within their errors."""
        best = self.best.point.value
        return sum(abs(result.point.value - best) < 0.1 + 2 * self._tolerance for result in self.results)

    def run_fixed_starts(self, start_count: int) -> None:
        """Finish the first start, and `start_count - 1` random ones."""
        self.run([])
        starts = initial_point.generate_random_starts(self._dim, False, self._rng)
        self.run([lambda: (Proposal(Start(loc)) for loc in islice(starts, start_count - 1))])

    def run_search(self) -> None:
        """Search for other optima, unless the density is log-concave."""
        if analyse_density(self._evaluator.model).is_log_concave:
            return self.run([])
        self.run([self.propose_restarts, self.propose_prior_draws, self.propose_modes, self.propose_splits])
        self.run([self.propose_repeats, self.propose_relabelling])

    def fit_briefly(self, proposal: Proposal[Start]) -> BriefFit | None:
        evaluator, is_limited = self._evaluator, proposal.min_gain > -math.inf
        if (
            loc := initial_point.find_finite_location(evaluator, None, proposal.start.loc, self._rng)
        ) is None:
            return None
        max_iterations = max(2 * self._first_iteration_count, OPTIONS.min_restart_iterations * self._effort)
        with evaluator.trial_scope():
            warm_start = run_warm_start(
                evaluator, self._rng, loc, proposal.start.sd, max_iterations if is_limited else None
            )
        if diagnosis.diagnose_collapse(warm_start.optimiser.parameterisation, warm_start.point):
            return None
        return BriefFit.from_warm_start(warm_start)

    @cached_property
    def _validation_objective(self) -> MeanFieldParameterisation:
        validation = MeanFieldParameterisation(self._evaluator, self._rng)
        validation.resample_noise(self.first.brief.sd, OPTIONS.validation_draw_count)
        return validation

    def compute_score(self, brief: BriefFit) -> float:
        with self._evaluator.trial_scope():
            score = self._validation_objective.evaluate(brief.loc, brief.sd).value
        if brief.warm_start and math.isfinite(score):
            self._scored.append((score, brief))
        return score

    def list_other_modes(self) -> tuple[Family, ...]:
        """Return a Gaussian at each other optimum that may hold mass, the best first. Most are brief fits."""
        best, deficit = self.best.point, OPTIONS.max_mode_deficit_nats
        candidates: list[Family] = [
            self._parameterisation.to_family(point.loc, point.scale)
            for point, failure, *_ in sorted(self.results, key=lambda result: -result.point.value)
            if point is not best and failure is None and point.value > best.value - deficit
        ]
        scored = sorted(self._scored, key=lambda entry: -entry[0])
        candidates += [MeanField(x.loc, x.sd) for score, x in scored if score > scored[0][0] - deficit]
        modes: list[Family] = []
        for q in candidates:
            locations = [best.loc, *(mode.mean for mode in modes)]
            if len(modes) < OPTIONS.max_other_modes and all(
                self._is_separated(q.mean, q.sd, loc) for loc in locations
            ):
                modes.append(q)
        return tuple(modes)

    def _is_separated(self, loc: np.ndarray, sd: np.ndarray, other: np.ndarray) -> bool:
        is_distant = compute_max_abs((other - loc) / sd) > multistart.OPTIONS.distinct_distance_sds
        return is_distant and has_barrier_between(self._evaluator, loc, other)

    def measure_distance(self, brief: BriefFit, other: BriefFit) -> float:
        return compute_max_abs((other.loc - brief.loc) / brief.sd)

    def set_leader(self, candidate: Candidate[BriefFit]) -> None:
        super().set_leader(candidate)
        if (warm_start := candidate.brief.warm_start) and not (self.results or candidate.is_speculative):
            warm_start.optimiser.parameterisation.accept_step(warm_start.point)

    def finish(self, candidate: Candidate[BriefFit]) -> bool:
        if self.results or candidate.is_speculative:
            with self._evaluator.trial_scope():
                result = self._run_stages(candidate.brief)
        else:
            result = self._run_stages(candidate.brief)
        if candidate.is_speculative and result.failure is not None:
            return False
        self.results.append(result)
        self._parameterisation.accept_step(self.best.point)
        return True

    def _run_stages(self, brief: BriefFit) -> SaaResult:
        parameterisation, scale = self._parameterisation, brief.scale
        if brief.warm_start and isinstance(parameterisation, MeanFieldParameterisation):
            return run_stages(*brief.warm_start)
        if scale is None:
            parameterisation.select_rank(brief.loc, brief.sd)
            scale = parameterisation.make_diagonal_scale(brief.sd)
        start = start_stage(parameterisation, brief.loc, scale, parameterisation.min_draw_count)[0]
        return run_stages(StageOptimiser(parameterisation), start)

    def propose_restarts(self) -> Proposals:
        """Restart from the opposite side of the origin, and then at random if that finds another basin."""
        # The sign of a start often decides the basin, as between two labellings of a mixture.
        opposite = -self._origin.loc / max(compute_max_abs(self._origin.loc), 1e-300)
        yield Proposal(Start(opposite), self._min_gain)
        if self.latest is None or self.latest.score is None:
            return
        first, second = self.first.brief, self.latest.brief
        low, high = sorted([self.get_score(self.first), self.latest.score])
        midpoint = self.compute_score(BriefFit((first.loc + second.loc) / 2, np.sqrt(first.sd * second.sd)))
        # An extreme log density near the origin shows a scale far below one, which both starts may exceed.
        unit = min(initial_point.find_safe_shrinkage(self._evaluator, x * opposite) or 1 for x in (0.1, -0.1))
        self._has_barrier = midpoint < low - self._min_gain or (unit < 1 and high - low > self._min_gain)
        for radius in OPTIONS.restart_radii * self._effort if self._has_barrier else ():
            yield Proposal(Start(unit * self._rng.uniform(-radius, radius, self._dim)), self._min_gain)

    def propose_prior_draws(self) -> Proposals:
        """Start from a few draws of the prior, and from more if the model is likely to have many optima."""
        model, leader = self._evaluator.model, self.leader.brief
        risk, properties = assess_mode_risk(model), analyse_density(model)
        if risk is ModeRisk.LOW and not (
            self._has_barrier and self._is_small and not properties.may_be_mixture
        ):
            return
        sampler, is_multimodal = PriorSampler(self._evaluator, self._rng), self._has_barrier
        is_large = self._dim > OPTIONS.max_prior_search_dim
        if risk is ModeRisk.HIGH and not is_large:
            yield from self._propose_ranked_draws(sampler, *OPTIONS.thorough_prior_counts)
            best_score = self.get_score(self.leader)
            scores = [score for score, brief in self._scored if brief is not self.leader.brief]
            self._is_leader_confirmed |= any(
                best_score - x < multistart.OPTIONS.max_deficit_nats for x in scores
            )
            return
        for proposal in self._propose_ranked_draws(sampler, *OPTIONS.initial_prior_counts):
            yield proposal
            if self.latest and not is_multimodal:
                is_multimodal = self._is_separated(self.latest.brief.loc, self.latest.brief.sd, leader.loc)
        # The Newton multi-start follows for a small nonlinear regression.
        if is_multimodal and not (is_large or (self._is_small and properties.is_nonlinear_regression)):
            yield from self._propose_ranked_draws(sampler, *OPTIONS.further_prior_counts)

    def _propose_ranked_draws(self, sampler: PriorSampler, draw_count: int, start_count: int) -> Proposals:
        """Propose the draws with the highest posterior density, on both sides of the leader."""
        context, leader = self._evaluator.context, self.leader.brief
        max_gradients = OPTIONS.max_prior_search_cost // self._evaluator.model._gradient_cost
        gradient_limit = context.gradient_count + max_gradients
        points = sampler.draw_ranked_points(min(draw_count, max(max_gradients // 4, start_count)))
        offsets = (points - leader.loc) / leader.sd
        is_opposite = (offsets * offsets[:1]).sum(axis=1) < 0
        order = dict.fromkeys([0, *np.flatnonzero(is_opposite)[:1].tolist(), *range(start_count)])
        for index in list(order)[: min(start_count, len(points))]:
            yield Proposal(Start(points[index]), self._min_gain)
            if context.gradient_count > gradient_limit:
                return

    def _is_ill_behaved(self) -> bool:
        """Whether the brief fits suggest a strongly nonlinear model, whose best optimum may be missing."""
        if self._is_leader_confirmed:  # a thorough search has reached the best optimum twice
            return False
        is_slow = self._first_iteration_count > OPTIONS.max_linear_iterations
        return self._has_barrier or is_slow or self.leader is not self.first

    def _propose_newton_modes(self, is_speculative: bool = False) -> Proposals:
        self._has_run_newton = True
        for mode in newton_multistart.find_modes(self._evaluator, self._rng):
            yield Proposal(Start(*mode), -multistart.OPTIONS.max_deficit_nats, is_speculative)

    def propose_modes(self) -> Proposals:
        """Run the Newton multi-start on a nonlinear regression, or on a small model that may be one."""
        is_needed, leader = analyse_density(self._evaluator.model).is_nonlinear_regression, self.leader.brief
        if is_needed is None and self._is_small:
            is_needed = self._is_ill_behaved() or newton_multistart.has_decoupled_coordinate(
                self._evaluator, leader.loc, leader.sd
            )
        if is_needed:
            yield from self._propose_newton_modes()

    def propose_splits(self) -> Proposals:
        """Move a mixture's least useful component next to each other one, for as long as that gains.

        These are speculative, since a component can collapse onto tied values, with an unbounded ELBO.
        """
        if not analyse_density(self._evaluator.model).may_be_mixture:
            return
        component_count = mixture_moves.count_components(self._evaluator, self.leader.brief.loc)
        if component_count is None:  # each component may have sites of its own
            if self._is_small and self._is_ill_behaved() and not self._has_run_newton:
                yield from self._propose_newton_modes(is_speculative=True)
            return
        source, splits, proposal_count, max_count = None, list[np.ndarray](), 0, 0
        while True:
            if source is not self.leader:
                source, (loc, sd, *_) = self.leader, self.leader.brief
                splits = mixture_moves.propose_splits(self._evaluator, loc, sd, component_count, self._rng)
                max_count = max_count or OPTIONS.max_split_rounds * len(splits)
            if not splits or proposal_count >= max_count:
                return
            proposal_count += 1
            yield Proposal(Start(splits.pop()), self._min_gain, is_speculative=True)

    def propose_repeats(self) -> Proposals:
        """Repeat the fit if its optimum depended on the draws, until two results agree."""
        starts = initial_point.generate_random_starts(self._dim, True, self._rng)
        for loc in islice(starts, OPTIONS.max_repeats if self.best.is_sample_dependent else 0):
            if (
                self.agreement_count > 1
                or self._evaluator.context.gradient_count > OPTIONS.max_cheap_gradients
            ):
                return
            yield Proposal(Start(loc))

    def propose_relabelling(self) -> Proposals:
        """Permute the components to the labelling that the priors favour."""
        if self._has_barrier or analyse_density(self._evaluator.model).may_be_mixture:
            loc = mixture_moves.find_best_labelling(self._evaluator, self.best.point.loc)
            if loc is not None:
                yield Proposal(Start(loc))
