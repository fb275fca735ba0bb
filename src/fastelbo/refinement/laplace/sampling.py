"""Adaptive multiple importance sampling (Cornuet et al., 2012) of g, with Laplace proposals for x given g.

Each round draws quasi-random nodes g, and refits their proposal. Every node is weighted against the mixture
of all rounds' proposals, so the nodes of early rounds still count.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from fastelbo._native.arguments import derive_seed_key
from fastelbo._native.laplace import LaplaceDraws
from fastelbo.approximations.gaussian.base import Array
from fastelbo.estimators.pareto import smooth_log_weights
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.laplace.options import OPTIONS
from fastelbo.refinement.laplace.planning import DEFAULT_DRAW_COUNT, LaplacePlan
from fastelbo.refinement.laplace.scale_proposal import ScaleProposal, compute_ess, fit_proposal

_MAX_LANE_COUNT = 16


class LaplaceSample(NamedTuple):
    """`z` holds equally weighted draws in random order. Those of one node share their scales."""

    z: Array
    node_indices: np.ndarray  # for each draw
    neighbour_indices: np.ndarray  # for each node, the nearest one that the same round drew
    scale_indices: list[int]
    ess: float  # of the draws' weights
    scale_ess: float  # of the nodes' weights
    khat: float
    log_evidence: float


def sample_nested_laplace(
    context: RefinementContext,
    plan: LaplacePlan,
    draw_count: int = DEFAULT_DRAW_COUNT,
    max_gradients: float = math.inf,
    max_kept_draws: float = math.inf,
) -> LaplaceSample | None:
    """Return None if the weights are unreliable, or exceed a limit. `max_gradients` counts equivalents."""
    nodes = _NodeSet(context, plan, plan.count_pairs(draw_count))
    max_node_count = max_kept_draws / (2 * nodes.pair_count)
    retry_count = 0
    min_round_nodes = _round_up_to_blocks(
        np.clip(OPTIONS.round_cost / plan.node_cost, *OPTIONS.round_node_range)
    )
    with np.errstate(all="ignore"):
        nodes.extend(min_round_nodes)
        for _ in range(OPTIONS.max_round_count):
            log_weights = nodes.compute_log_weights()
            if not np.isfinite(log_weights).any():
                return None
            weights = np.exp(log_weights - log_weights.max())
            weights /= weights.sum()
            node_weights, total_count = weights.sum(axis=1), len(weights)
            node_ess, draw_ess = compute_ess(node_weights), compute_ess(weights)
            efficiency = draw_ess / (node_ess * weights.shape[1])
            shortfall = max(
                plan.min_node_ess / node_ess,
                OPTIONS.min_draw_ess_fraction * draw_count / draw_ess,
                node_weights.max() / OPTIONS.max_node_weight,
            )
            if shortfall <= 1:
                if nodes.estimate_failed_mass(node_weights) > OPTIONS.max_failed_mass:
                    if (retry_count := retry_count + 1) > OPTIONS.max_retries:
                        return None
                    nodes.retry_failures()
                    continue
                khat = smooth_log_weights(log_weights.ravel()).khat
                if khat > OPTIONS.max_khat and efficiency < OPTIONS.constant_weight_efficiency:
                    return None
                draws = *nodes.resample(weights, draw_count), nodes.find_round_neighbours()
                log_evidence = float(log_weights.max() - np.log(weights.max() * weights.shape[1]))
                return LaplaceSample(*draws, plan.scale_indices, draw_ess, node_ess, khat, log_evidence)
            is_adapted = total_count >= OPTIONS.min_adapted_node_count
            if is_adapted and efficiency < OPTIONS.min_conditional_efficiency:
                return None
            node_count = max(_count_next_nodes(total_count, node_ess, shortfall), min_round_nodes)
            if nodes.work * (1 + node_count / total_count) > max_gradients:
                return None
            if total_count + node_count > max_node_count:
                return None
            nodes.adapt(log_weights, node_weights)
            nodes.extend(node_count)
    return None


def _count_next_nodes(node_count: int, node_ess: float, shortfall: float) -> int:
    """Return the size of the round that should multiply the ESS by `shortfall`; less if the ESS is small."""
    required_count = node_ess * (shortfall - 1) / OPTIONS.adapted_efficiency
    count = min(required_count, OPTIONS.max_nodes_per_effective_node * node_ess)
    return _round_up_to_blocks(max(count, OPTIONS.min_growth_fraction * node_count))


def _round_up_to_blocks(count: float) -> int:
    return _MAX_LANE_COUNT * math.ceil(count / _MAX_LANE_COUNT)


def _compute_distance_ranks(points: Array, candidates: Array) -> Array:
    """Return the (points, candidates) squared distances, up to a constant in each row."""
    distances = points @ (-2 * candidates.T)
    distances += np.square(candidates).sum(axis=1)
    return distances


class _NodeSet:
    """The nodes of all rounds, with their conditional modes and draws."""

    def __init__(self, context: RefinementContext, plan: LaplacePlan, pair_count: int) -> None:
        self._context, self._plan, self.pair_count = context, plan, pair_count
        self._factorisation_gradients = plan.factorisation_gradients
        self._proposal = plan.proposal
        self._components = ScaleProposal(*(array[:0] for array in plan.proposal))  # of all rounds
        self._component_counts, self._mixture_densities = np.empty(0), np.empty(0)
        self._draws: list[Array] = []
        self._noise_mean = np.zeros(len(plan.layout.coordinates))
        self._node_cost = plan.node_cost
        self._failed_indices: list[int] = []
        self._round_starts: list[int] = []
        self.scales = np.empty((0, len(plan.scale_indices)))
        self.work = 0.0
        self._modes, self._converged = np.empty((0, len(plan.mean))), np.empty(0, bool)
        self._log_weights = np.empty((0, 2 * pair_count))
        self._noise_targets = np.empty((0, len(self._noise_mean)))

    def extend(self, count: int) -> None:
        """Add `count` nodes from the current proposal."""
        scales, counts = self._proposal.draw_nodes(count, self._context.rng)
        self._mixture_densities += counts @ self._proposal.compute_densities(self.scales)
        self._components = ScaleProposal(
            *map(np.concatenate, zip(self._components, self._proposal, strict=True))
        )
        self._component_counts = np.append(self._component_counts, counts)
        # Distant nodes need the most Newton steps, so they should share blocks.
        self._add_nodes(scales[np.square(self._proposal.whiten(scales)).sum(axis=1).argsort()])

    def retry_failures(self) -> None:
        """Add the failed nodes again. Their earlier rows keep a weight of zero."""
        failed_indices, self._failed_indices = self._failed_indices, []
        self._add_nodes(self.scales[failed_indices])

    def _add_nodes(self, scales: Array) -> None:
        self._round_starts.append(len(self.scales))
        densities = self._component_counts @ self._components.compute_densities(scales)
        self._mixture_densities = np.append(self._mixture_densities, densities)
        batch_size = _round_up_to_blocks(OPTIONS.max_batch_cost / self._node_cost)
        for start in range(0, len(scales), batch_size):
            self._add_batch(scales[start : start + batch_size])

    def _add_batch(self, scales: Array) -> None:
        context, plan = self._context, self._plan
        context.check_budget(round(len(scales) * (plan.layout.colour_count + 2 * self.pair_count)))
        has_neighbours = self._converged.any()
        starts = (
            self._modes[self._find_neighbours(scales)]
            if has_neighbours
            else np.tile(plan.mean, (len(scales), 1))
        )
        starts[:, plan.scale_indices] = scales
        key = derive_seed_key(context.rng)
        job = LaplaceDraws(
            context.target, plan.layout, starts, self._noise_mean, self.pair_count, key, OPTIONS.newton
        )
        job.compute(context.threads, 1e-9 * self._node_cost)
        gradient_count = int(job.gradient_counts.sum())
        context.count_gradients(gradient_count)
        context.report_progress()
        self.work += gradient_count + self._factorisation_gradients * job.factorisation_counts.sum()
        # A draw at which log p is NaN is as unusable as a mode that was not found.
        converged = job.converged & (job.log_weights < np.inf).all(axis=1)
        log_weights = np.where(converged[:, None], job.log_weights, -np.inf)
        noise_targets = self._noise_mean + job.mean_scores
        noise_targets[~np.isfinite(noise_targets)] = 0
        self._failed_indices += (len(self.scales) + np.flatnonzero(~converged)).tolist()
        self._draws.append(job.z.reshape(-1, len(plan.mean)))
        self.scales = np.concatenate([self.scales, scales])
        self._modes = np.concatenate([self._modes, job.modes])
        self._converged = np.concatenate([self._converged, converged])
        self._log_weights = np.concatenate([self._log_weights, log_weights])
        self._noise_targets = np.concatenate([self._noise_targets, noise_targets])

    def _find_neighbours(self, scales: Array) -> np.ndarray:
        """Return the index of the nearest node whose mode is known, for each row of `scales`."""
        candidates = np.flatnonzero(self._converged)
        known = self._proposal.whiten(self.scales[candidates])
        return candidates[_compute_distance_ranks(self._proposal.whiten(scales), known).argmin(axis=1)]

    def compute_log_weights(self) -> Array:
        """Return the (nodes, draws) log weights. The sum of the row means estimates the evidence."""
        return self._log_weights - np.log(self._mixture_densities)[:, None]

    def adapt(self, log_weights: Array, node_weights: Array) -> None:
        self._proposal = fit_proposal(self._proposal, self.scales, np.logaddexp.reduce(log_weights, axis=1))
        # The mean of a skewed conditional is not its mode. This is a Newton step of the ELBO in that mean.
        self._noise_mean = (node_weights @ self._noise_targets).clip(-1, 1)

    def estimate_failed_mass(self, node_weights: Array) -> float:
        """Return the total weight of the nodes without a mode, extrapolated from their nearest neighbours."""
        scales = self.scales[self._failed_indices]
        neighbours = self._find_neighbours(scales)
        offsets = self._proposal.whiten(scales) - self._proposal.whiten(self.scales[neighbours])
        return float(node_weights[neighbours] @ np.exp(-0.25 * np.square(offsets).sum(axis=1)))

    def resample(self, weights: Array, count: int) -> tuple[Array, np.ndarray]:
        """Return `count` draws and their nodes, by systematic resampling, which repeats the fewest."""
        rng, cumulative = self._context.rng, weights.cumsum()
        indices = np.searchsorted(cumulative, (np.arange(count) + rng.random()) * (cumulative[-1] / count))
        z, destinations, start = np.empty((count, len(self._plan.mean))), rng.permutation(count), 0
        for draws in self._draws:
            first, end = np.searchsorted(indices, [start, start + len(draws)])
            z[destinations[first:end]] = draws[indices[first:end] - start]
            start += len(draws)
        return z, indices[destinations.argsort()] // weights.shape[1]

    def find_round_neighbours(self) -> np.ndarray:
        """Return the nearest other node of the same round, for each node."""
        points, neighbours = self._proposal.whiten(self.scales), []
        for start, end in itertools.pairwise([*self._round_starts, len(points)]):
            distances = _compute_distance_ranks(points[start:end], points[start:end])
            np.fill_diagonal(distances, np.inf)
            neighbours.append(start + distances.argmin(axis=1))
        return np.concatenate(neighbours)
