"""Hamiltonian chains, and the warm-up that tunes their coordinates, step size and duration."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastelbo._native.arguments import derive_seed_key
from fastelbo._native.hamiltonian import Transitions
from fastelbo.approximations.flow import Flow
from fastelbo.approximations.flow.affine_map import Gaussian
from fastelbo.approximations.gaussian import Family, FullRank, SparsePrecision
from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import LimitError, ModelError
from fastelbo.model.opaque import OpaqueDensity
from fastelbo.refinement.context import ApproximationOrFit, RefinementContext
from fastelbo.refinement.hmc.cells import Cell
from fastelbo.refinement.hmc.coordinates import Coordinates, estimate_largest_sd, make_coordinates
from fastelbo.refinement.hmc.flow_coordinates import FlowCoordinates
from fastelbo.refinement.hmc.flow_trial import FlowTrial, Tuning
from fastelbo.refinement.hmc.interleaving import InterleavedTransitions, run_interleaved
from fastelbo.refinement.hmc.metropolis import CoordinateMove, make_circular_move, make_jump_move
from fastelbo.results import Fit

MAX_CHAIN_COORDINATES = 1 << 21  # chains times dim; the minimum number of kept draws then takes 4 GB
DEFAULT_INTEGRATION_TIME = math.pi / 2  # decorrelates the position exactly for a standard normal target
_PERTURBATION_SDS = 0.05  # large enough to exceed float32 rounding error


@dataclass
class Chains:
    """`u` holds a row for each chain, and is moved in place."""

    coordinates: Coordinates
    u: Array
    step: float
    duration: float = DEFAULT_INTEGRATION_TIME
    moves: tuple[CoordinateMove, ...] = ()  # before each transition
    cell: Cell | None = None  # a transition that leaves it is rejected
    has_jumps: bool = False
    gaussian: Gaussian | None = None  # if given, warm-up may fit a flow over it

    def with_positions(self, u: Array) -> Chains:
        """Return chains at positions `u`, with the same tuning."""
        return replace(self, u=u.copy())

    def run_transitions(
        self, context: RefinementContext, betas: Array, thin: int = 0, keep_gradients: bool = False
    ) -> Transitions | InterleavedTransitions:
        """Make one transition at each inverse temperature."""
        if self.moves or self.cell:
            return run_interleaved(self, context, betas, thin, keep_gradients)
        return self.run_hamiltonian(context, betas, thin, keep_gradients)

    def run_hamiltonian(
        self, context: RefinementContext, betas: Array, thin: int, keep_gradients: bool
    ) -> Transitions:
        """Do as `run_transitions`, but ignore `moves` and `cell`."""
        tuning = self.step, self.duration, derive_seed_key(context.rng), thin, keep_gradients, self.has_jumps
        moves = Transitions(context.target, self.coordinates.whitening, self.u, betas, *tuning)
        context.check_budget(len(self.u))
        max_evaluations = context.remaining_gradients / len(self.u)
        is_complete = moves.compute(context.threads, context.check_remaining_seconds(), max_evaluations)
        context.count_gradients(int(moves.evaluations.sum()))
        if not is_complete:
            if moves.evaluations.max() + 1 > max_evaluations:
                context.check_budget(math.floor(context.remaining_gradients) + 1)
            context.raise_timeout()
        context.report_progress()
        return moves

    def count_batch_transitions(self, context: RefinementContext) -> int:
        """Return the number of transitions between two progress reports."""
        return max(context.count_batch_gradients() // (len(self.u) * math.ceil(self.duration / self.step)), 1)

    def warm_up(self, context: RefinementContext, first_window: int | None = None) -> None:
        """Tune in windows of doubling length, until the between-chain variance is small."""
        options, trial = context.options.warm_up, FlowTrial(context, self.gaussian)
        window, shortening = first_window or options.first_window_transitions, 1.0
        while True:
            u, gradients, blocked, step_count = self._run_window(context, window)
            between = float(np.max(u.mean(axis=0).var(axis=0) / u.var(axis=(0, 1)).clip(min=1e-300)))
            # The variance of a chain's mean is the autocorrelation time over the window's length.
            tuning = Tuning(
                self.coordinates, self.step, step_count * window * between / max(1 - between, 0.1)
            )
            is_long_enough = window >= options.min_last_window_transitions
            is_past_limit = (
                context.elapsed_seconds > options.time_fraction * context.max_time
                or context.gradient_count > options.gradient_fraction * context.max_gradients
                or window >= options.max_window_transitions
                or blocked > 0.9
            )
            may_switch = is_long_enough and (trial.is_undecided or not is_past_limit)
            if proposal := may_switch and trial.propose_tuning(tuning, u):
                u = self._switch_coordinates(*proposal)
            else:
                u = self._adapt_coordinates(u, gradients)
            shortening = min(1, shortening * (options.max_blocked_fraction / blocked if blocked else 2))
            self.duration = shortening * DEFAULT_INTEGRATION_TIME * estimate_largest_sd(u)
            self.step = min(self.step, self.duration)
            if trial.is_undecided:
                window = min(window, context.options.flow_trial.max_window_transitions)
            elif is_long_enough and (between < options.max_between_chain_variance or is_past_limit):
                break
            else:
                window *= 2
        for _ in range(2):
            self._tune_step(context, max(4, window // 16), 0)

    def _run_window(self, context: RefinementContext, window: int) -> tuple[Array, Array, float, float]:
        """Return draws, their gradients, the blocked fraction of trajectories, and their mean step count."""
        options, start_count = context.options.warm_up, context.gradient_count
        max_kept_draws = min(
            options.max_kept_draws,
            max(options.first_window_transitions, options.max_kept_elements // self.u.size),
        )
        thin = 1 << max(0, math.ceil(math.log2(window / max_kept_draws)))
        rounds = [
            self._tune_step(context, window // options.step_updates_per_window, thin)
            for _ in range(options.step_updates_per_window)
        ]
        return (
            np.concatenate([moves.positions for moves in rounds]),
            np.concatenate([moves.gradients for moves in rounds]),
            sum(map(_count_blocked_trajectories, rounds)) / (window * len(self.u)),
            (context.gradient_count - start_count) / (window * len(self.u)),
        )

    def _adapt_coordinates(self, u: Array, gradients: Array) -> Array:
        """Restandardise the coordinates on (draws, chains, dim) `u`, and return it in the new ones."""
        rows = u.reshape(-1, u.shape[2])
        self.coordinates, transform = self.coordinates.adapt(rows, gradients.reshape(rows.shape))
        self.u = transform(self.u)
        return transform(rows).reshape(u.shape)

    def _switch_coordinates(self, tuning: Tuning, z: Array) -> Array:
        """Move to other coordinates, and return (draws, chains, dim) `z` in those."""
        points = np.concatenate([self.coordinates.whitening(self.u)[None], z])
        u = tuning.coordinates.to_whitened(points.reshape(-1, z.shape[2])).reshape(points.shape)
        self.coordinates, self.step, self.u = tuning.coordinates, tuning.step, u[0].copy()
        return u[1:]

    def _tune_step(
        self, context: RefinementContext, transitions: int, thin: int
    ) -> Transitions | InterleavedTransitions:
        moves = self.run_transitions(context, np.ones(transitions), thin, keep_gradients=True)
        if free := transitions * len(self.u) - _count_blocked_trajectories(moves):
            # On a Gaussian, the rate of rejection grows as the square of the step.
            rejection = 1 - moves.acceptance.sum() / free
            factor = math.sqrt((1 - context.options.warm_up.target_acceptance) / max(rejection, 0.05))
            self.step = min(self.step * factor, 1.6 * self.duration)
            if self.has_jumps:  # no step size reduces the rejections that jumps cause
                min_step = context.options.warm_up.min_jump_step_factor * self.u.shape[1] ** -0.25
                self.step = max(self.step, min(min_step, self.duration / 2))
        return moves


def select_start(given: ApproximationOrFit, gaussian: Family) -> Family:
    """Return the q in whose coordinates chains move: the given flow if it is over `gaussian`, else that."""
    q = given.q if isinstance(given, Fit) else given
    return q if isinstance(q, Flow) and q.gaussian is gaussian else gaussian


def start_chains(
    context: RefinementContext, q: Family, count: int, points: Array | None = None, cell: Cell | None = None
) -> Chains:
    """Start at `points` or at draws of q. Any where the density is not finite move towards q's mean."""
    if count * q.dim > MAX_CHAIN_COORDINATES:
        raise LimitError(
            f"{count:,} chains on {q.dim:,} latents would keep too many draws: chains times latents is "
            f"limited to {MAX_CHAIN_COORDINATES:,}"
        )
    coordinates = FlowCoordinates(q) if isinstance(q, Flow) else make_coordinates(q)
    u = context.rng.standard_normal((count, q.dim))
    if points is not None:
        u = np.ascontiguousarray(coordinates.to_whitened(points))
    for _ in range(context.options.warm_up.max_start_attempts):
        z = coordinates.whitening(u)
        context.count_gradients(count)
        values, gradients = context.target(z, threads=context.threads)
        usable = np.isfinite(values) & np.isfinite(gradients).all(axis=1)
        if cell:
            usable &= cell.contains(z)
        if usable.all():
            jump_move = make_jump_move(context, q, z)
            if isinstance(context.model, OpaqueDensity):
                _check_gradient(context, coordinates, u, values, gradients)
            moves = tuple(filter(None, [jump_move, make_circular_move(context.model, q)]))
            # Further moves invert the coordinates often, which is slow for a flow.
            gaussian = q if isinstance(q, FullRank | SparsePrecision) and not (moves or cell) else None
            return Chains(
                coordinates,
                u,
                q.dim**-0.25,
                moves=moves,
                cell=cell,
                has_jumps=jump_move is not None,
                gaussian=gaussian,
            )
        u[~usable] = 0.5 * (u[~usable] + (u[usable.argmax()] if usable.any() else 0))
    raise context.model._make_non_finite_error(
        "no chain can start, as the density is not finite", z[usable.argmin()]
    )


def _check_gradient(
    context: RefinementContext, coordinates: Coordinates, u: Array, values: Array, gradients: Array
) -> None:
    """Raise if finite differences contradict the gradient, which would make warm-up use all the time."""
    moved = coordinates.whitening(
        u + context.rng.standard_normal(u.shape) * _PERTURBATION_SDS / math.sqrt(u.shape[1])
    )
    new_values, new_gradients = context.target(moved, threads=context.threads)
    context.count_gradients(len(u))
    with np.errstate(all="ignore"):
        predicted = 0.5 * np.sum((gradients + new_gradients) * (moved - coordinates.whitening(u)), axis=1)
        actual = new_values - values
        wrong = np.abs(actual - predicted) > 0.1 * (np.abs(actual) + np.abs(predicted) + _PERTURBATION_SDS)
    if np.mean(wrong & np.isfinite(actual)) > 0.5:
        first = wrong.argmax()
        raise ModelError(
            "the gradient that f returns does not match its value: over one short step, the value changes "
            f"by {actual[first]:.3g}, but the gradient says {predicted[first]:.3g}"
        )


def _count_blocked_trajectories(moves: Transitions | InterleavedTransitions) -> int:
    """Count the trajectories that hit a boundary or diverged at every step size."""
    return int(moves.boundary_hits.sum() + moves.divergences.sum())
