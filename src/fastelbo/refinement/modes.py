"""A multi-start search for modes that the draws never visited."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastelbo._native.arguments import derive_seed_key
from fastelbo.approximations.gaussian import Family, MeanField
from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import ModelError
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.model import Model
from fastelbo.model.prior_draws import draw_prior_points
from fastelbo.optimisers.context import OptimisationStopped
from fastelbo.optimisers.multistart import Candidate, Multistart, Proposal
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.relabelling import is_relabelling

DEFAULT_STARTS = 13  # q itself is the first


class SampledRegion:
    """The region that (n, dim) draws cover, with a margin of one SD."""

    def __init__(self, draws: Array, max_draws: int) -> None:
        draws = draws[:: 1 + len(draws) // max_draws]
        self.centre, self.sd = draws.mean(axis=0), np.maximum(draws.std(axis=0), np.finfo(float).tiny)
        self._draws = self.standardise(draws)
        self._low, self._high = self._draws.min(axis=0) - 1, self._draws.max(axis=0) + 1

    def standardise(self, z: Array) -> Array:
        return (z - self.centre) / self.sd

    def __contains__(self, point: Array) -> bool:
        """Test the range of the draws along each axis, and along the direction to `point`."""
        with np.errstate(all="ignore"):
            offset = self.standardise(point)
            in_line = offset @ offset <= (self._draws @ offset).max() + np.linalg.norm(offset)
        return bool(in_line and np.all((self._low <= offset) & (offset <= self._high)))


class _BriefFit(NamedTuple):
    q: Family
    converged: bool


class _ModeSearch(Multistart[Family, _BriefFit]):
    """Compares each start with the first Gaussian, and collects the `modes` outside all `regions`."""

    def __init__(
        self,
        context: RefinementContext,
        gaussians: Sequence[Family],
        regions: list[SampledRegion],
        merges_relabellings: bool,
    ) -> None:
        super().__init__(_BriefFit(gaussians[0], True))
        self._context, self._regions, self._options = context, regions, context.options.mode_search
        self._score_key = derive_seed_key(context.rng)
        self._gaussians, self._merges_relabellings = gaussians, merges_relabellings
        self.modes: list[Family] = []

    def propose_starts(self, count: int) -> Iterator[Proposal[Family]]:
        """Yield pairs of starts: around the origin, far outside the first region, and from the prior."""
        options, region, model = self._options, self._regions[0], self._context.model
        dim = model.dim
        for index in range(count):
            self._context.report_progress()
            if index % 2 == 0:
                direction = self._context.rng.uniform(-1, 1, dim)
            offset = (-1) ** index * direction
            if index // 2 % 3 == 1:
                displacement = options.far_distance_sds * region.sd * (offset + 0.5 * np.sign(offset))
                start = MeanField(region.centre + displacement, region.sd)
            elif index // 2 % 3 == 2 and isinstance(model, Model):
                (loc,) = draw_prior_points(list(model.sites.values()), 1, self._context.rng)
                start = MeanField(loc, np.full(dim, options.origin_sd))
            else:
                start = MeanField(options.origin_radius * offset, np.full(dim, options.origin_sd))
            yield Proposal(start, is_speculative=True)

    def fit_briefly(self, proposal: Proposal[Family]) -> _BriefFit | None:
        return self._fit_stage(proposal.start, 0)

    def compute_score(self, brief: _BriefFit) -> float:
        return estimate_truncated_elbo(self._context, brief.q, self._score_key)

    def finish(self, candidate: Candidate[_BriefFit]) -> bool:
        """Run the later stages, until the fit enters the region or converges. q itself needs none."""
        brief = None if candidate is self.first else candidate.brief
        stage, last_stage = 0, len(self._options.stages) - 1
        while brief is not None:
            gain = self.compute_score(brief) - self.get_score(self.first)
            if gain > -self._options.max_elbo_deficit_nats and (brief.converged or stage == last_stage):
                if not is_centred_on_mode(self._context, brief.q):
                    break
                draws = brief.q.sample(self._options.gaussian_region_draws, seed=self._context.rng)
                self._regions.append(SampledRegion(draws, len(draws)))
                known = [*self._gaussians, *self.modes] if self._merges_relabellings else []
                if not any(is_relabelling(self._context, q, brief.q) for q in known):
                    self.modes.append(brief.q)
                return True
            if stage == last_stage or (brief.converged and stage > 0):
                break
            stage += 1
            brief = self._fit_stage(brief.q, stage)
        return False

    def _fit_stage(self, start: Family, stage: int) -> _BriefFit | None:
        """Return None if the fit ends inside the region, or the density is not finite at `start`."""
        try:
            outcome = self._context.fit_gaussian(start, *self._options.stages[stage])
        except ModelError:
            return None
        return (
            None
            if any(outcome.q.mean in region for region in self._regions)
            else _BriefFit(outcome.q, outcome.converged)
        )


def is_centred_on_mode(context: RefinementContext, q: Family) -> bool:
    """A Gaussian that spans two modes is an optimum too, but its mean has less density than its draws."""
    z = np.vstack([q.mean, q.sample(context.options.mode_search.centre_test_draws, seed=context.rng)])
    values = DensityEvaluator(context.model, context, context.threads).evaluate_remote(z)[0]
    return bool(values[0] >= np.median(np.nan_to_num(values[1:], nan=-np.inf)))


def estimate_truncated_elbo(context: RefinementContext, q: Family, seed: int) -> float:
    """Estimate the ELBO of q truncated to where the density is finite, for modes at a boundary."""
    draw_count = context.options.mode_search.elbo_draws
    context.count_gradients(draw_count)
    weights = q._compute_log_weights(context.model, draw_count, seed, context.threads)
    finite = weights[np.isfinite(weights)]
    with np.errstate(over="ignore"):
        return float(finite.mean() + np.log(len(finite) / draw_count)) if len(finite) else -np.inf


def find_unvisited_modes(
    context: RefinementContext,
    gaussians: Sequence[Family],
    draws: Sequence[Array],
    starts: int,
    merges_relabellings: bool,
) -> tuple[list[Family], list[str]]:
    """Return a Gaussian at each competitive mode outside each mode's (n, dim) `draws`, and problems."""
    if context.model._jump_sites:  # a fit's gradient omits the jumps, which Metropolis moves cross instead
        return [], []
    options = context.options.mode_search
    regions = [SampledRegion(rows, options.max_region_draws) for rows in draws]
    search, problems = _ModeSearch(context, gaussians, regions, merges_relabellings), []
    try:
        search.run([lambda: search.propose_starts(starts - 1)])
    except OptimisationStopped:
        return [], [f"The search for other modes did not finish. {context.timeout_message}"]
    if len(search.modes) > options.max_found_fraction * starts + 1:
        problems.append(
            f"{len(search.modes)} of {starts - 1} starts found a new mode, so others may be missing. "
            "Raise starts, or break the model's symmetry."
        )
    return search.modes, problems
