"""The posterior as a mixture of modes: one run of chains in each, weighted by an estimate of its mass."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastelbo._native.arguments import derive_seed_key
from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import ModelError
from fastelbo.estimators import Estimate
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.initialisation.prior_starts import has_barrier_between
from fastelbo.model import Density
from fastelbo.optimisers.context import OptimisationStopped, Reason
from fastelbo.refinement.annealing import estimate_by_annealing
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.hmc.cells import Cell, make_cells
from fastelbo.refinement.hmc.metropolis import find_circular_coordinates
from fastelbo.refinement.hmc.sampling import ChainHistory, SamplingRun
from fastelbo.refinement.modes import estimate_truncated_elbo, find_unvisited_modes, is_centred_on_mode
from fastelbo.refinement.relabelling import is_relabelling
from fastelbo.results import Fit

# Takes a mode's Gaussian, its cell, and the earlier run that it continues, if any.
type ModeSampler = Callable[[Family, Cell | None, SamplingRun | None], SamplingRun]


def select_modes(
    context: RefinementContext, q: Family, rough_fits: Sequence[Family], merges_relabellings: bool = True
) -> list[Family]:
    """Return q, and a refit of each of `rough_fits` that is distinct, has mass, and is not a relabelling."""
    if not rough_fits or context.model._jump_sites:  # Metropolis moves connect the two sides of a jump
        return [q]
    options, key = context.options.mode_search, derive_seed_key(context.rng)
    modes, scores = [q], list[float]()

    def is_merged(other: Family) -> bool:
        return merges_relabellings and any(is_relabelling(context, mode, other) for mode in modes)

    for start in rough_fits:
        if is_merged(start):
            continue
        try:
            outcome = context.fit_gaussian(start, *options.stages[-1])
        except ModelError:
            continue
        except OptimisationStopped as stop:
            if stop.context is not context or stop.reason is not Reason.MAX_TIME:
                raise
            break  # the chains report the timeout
        if (
            outcome.reason is not Reason.IMPROPER
            and all(_are_distinct(context, x, outcome.q) for x in modes)
            and is_centred_on_mode(context, outcome.q)
            and not is_merged(outcome.q)
        ):
            modes.append(outcome.q)
    if len(modes) > 1:
        scores = [estimate_truncated_elbo(context, mode, key) for mode in modes]
    return [q] + [
        mode
        for mode, score in zip(modes[1:], scores[1:], strict=True)
        if score > max(scores) - options.max_elbo_deficit_nats
    ]


def list_rough_fits(model: Density, given: object) -> tuple[Family, ...]:
    """Return the other optima that the search of a `Fit` of `model` found."""
    return given._outcome.other_modes if isinstance(given, Fit) and given.model is model else ()


def _are_distinct(context: RefinementContext, first: Family, second: Family) -> bool:
    """The two ends of an angle's interval are one mode."""
    start, end = first.mean, second.mean.copy()
    angles = find_circular_coordinates(context.model)
    angles = angles[np.minimum(first.sd, second.sd)[angles] > context.options.mode_search.min_cut_sd]
    end[angles] = start[angles]
    squares = 2 * (first.log_prob(start) - first.log_prob(end))
    return bool(squares > context.options.mode_search.min_distance_sds**2) and has_barrier_between(
        DensityEvaluator(context.model, context, context.threads), start, end
    )


def estimate_log_masses(
    context: RefinementContext, runs: Sequence[ChainHistory], has_converged: bool
) -> tuple[list[Estimate], list[str]]:
    """Return the log of the joint density's integral over each run's cell, and any problems."""
    results = [estimate_by_annealing(context, run, has_converged) for run in runs]
    problems = dict.fromkeys(problem for _, problems in results for problem in problems)
    return [estimate for estimate, _ in results], list(problems)


def normalise_masses(log_masses: Sequence[Estimate]) -> Array:
    values = np.array([estimate.value for estimate in log_masses])
    weights = np.exp(values - values.max())
    return weights / weights.sum()


def mix_draws(parts: Sequence[Array], weights: Array, rng: np.random.Generator) -> Array:
    """Take each of the (draws, chains) points from one of `parts`, by systematic sampling."""
    if len(parts) == 1:
        return parts[0]
    draw_count = min(map(len, parts))
    mixed = np.empty((draw_count, *parts[0].shape[1:]))
    count = math.prod(mixed.shape[:2])
    labels = np.searchsorted(weights.cumsum()[:-1], (rng.permutation(count) + rng.random()) / count)
    for index, part in enumerate(parts):
        is_selected = labels.reshape(mixed.shape[:2]) == index
        mixed[is_selected] = part[:: len(part) // draw_count][-draw_count:][is_selected]
    return mixed


@dataclass
class ModeRuns:
    """A Gaussian and a run for each mode. `runs` is empty until `sample` is called."""

    gaussians: list[Family]
    runs: Sequence[SamplingRun] = ()
    merges_relabellings: bool = True

    def sample(self, context: RefinementContext, run_mode: ModeSampler, starts: int) -> list[str]:
        """Run chains in each mode, and again if `starts` find other modes. Return the problems."""
        if problems := self._run_modes(run_mode):
            return problems
        problems = self.add_unvisited_modes(
            context, [run.z.reshape(-1, run.z.shape[2]) for run in self.runs], starts
        )
        return problems if self.runs else self._run_modes(run_mode) + problems

    def _run_modes(self, run_mode: ModeSampler) -> list[str]:
        earlier: Sequence[SamplingRun | None] = self.runs if self.runs else [None] * len(self.gaussians)
        self.runs = list(map(run_mode, self.gaussians, make_cells(self.gaussians), earlier, strict=True))
        return list(dict.fromkeys(problem for run in self.runs for problem in run.problems))

    def add_unvisited_modes(
        self, context: RefinementContext, draws: Sequence[Array], starts: int
    ) -> list[str]:
        """Search outside each mode's `draws`. A new mode changes the cells, so it discards `runs`."""
        found, problems = find_unvisited_modes(
            context, self.gaussians, draws, starts, self.merges_relabellings
        )
        if found:
            self.gaussians, self.runs = [*self.gaussians, *found], ()
        return problems
