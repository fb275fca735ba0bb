"""Maximisation of the profile ELBO: q is refitted at each value of the params, so it cannot bias them.

By the envelope theorem, the gradient in the params is that of log p alone, averaged over the best q. L-BFGS
starts from the curvature at fixed latents, so its first step is about that of variational EM. Each fit of q
leaves noise in the ELBO, so the line search uses slopes, and values only to reject a step.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from fastelbo._native.estimate import Estimate
from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo._native.reductions import compute_max_abs
from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.guides.kernels import compile_target, estimate_mean, has_matrix_products
from fastelbo.approximations.guides.objective import sum_terms
from fastelbo.distributions import constraints
from fastelbo.errors import ModelError
from fastelbo.fitting.derived_models import ParametricModel
from fastelbo.fitting.full_batch.fixed_draws import draw_stratified
from fastelbo.fitting.full_batch.gaussian_fit import GaussianFit
from fastelbo.fitting.full_batch.renyi import Bound
from fastelbo.fitting.initialisation.initial_point import Init
from fastelbo.fitting.minibatch.latent_partition import LatentPartition
from fastelbo.fitting.minibatch.objective import constrain_params, unconstrain_params
from fastelbo.graph.flat_layout import concatenate_flat, get_flat_indices, split_points
from fastelbo.graph.streams import find_sources, guard_sources
from fastelbo.optimisers.context import OptimisationStopped, Reason, suppress_divergence
from fastelbo.optimisers.curvature import CurvatureOperator, equilibrate_scales
from fastelbo.optimisers.lbfgs import iterate_lbfgs
from fastelbo.optimisers.line_search import LineSearchOptions
from fastelbo.optimisers.objective import Objective, Trial, estimate_gain


@dataclass(frozen=True)
class ProfileOptions:
    line_search: LineSearchOptions = LineSearchOptions(
        armijo_factor=0.15, refines_bracket=True, max_trials=12
    )
    group_count: int = 1024  # of k draws each, for a value and a gradient
    max_draws: int = 1 << 15  # unless that leaves fewer groups than `min_group_count`
    min_group_count: int = 16  # also the sample for the curvature
    max_chunk_elements: int = 1 << 23
    difference_step: float = 1e-5
    history_pairs: int = 30
    max_steps: int = 200
    small_gain_nats: float = 0.001
    max_small_gain_steps: int = 5
    plateau_step: float = 1.0  # on the unconstrained scale
    max_plateau_steps: int = 30
    max_plateau_params: int = 20  # entries of constrained params, from the smallest arrays
    max_restarts: int = 10


OPTIONS = ProfileOptions()


class ProfilePoint(NamedTuple):
    unconstrained: np.ndarray
    params: Mapping[str, np.ndarray]
    q: Family
    message: str
    failure: OptimisationStopped | None  # of the fit of q
    value: Estimate
    gradient: np.ndarray


class ProfileElbo(Objective[ProfilePoint]):
    """The maximum of the ELBO, or of `bound`, over q. `best` is the last accepted point, if any."""

    def __init__(
        self, partition: LatentPartition, model: ParametricModel, fit: GaussianFit, bound: Bound | None
    ) -> None:
        self._trace, self._model, self._fit, self._bound = partition.run, model, fit, bound
        self._inputs, self._context = list(partition.run.inputs.values()), fit.evaluator.context
        log_density = sum_terms([term for site in partition.sites for term in site.terms])
        with self._context.pause_clock():
            self._target = compile_target(
                self._inputs,
                partition.latents,
                log_density,
                gradient=True,
                single=has_matrix_products(log_density),
            )
        self._sources = find_sources([log_density])
        self._seed = int(fit.rng.integers(1 << 63))  # common random numbers for all points
        self._noise_nats = 0.1 + 2e-3 * partition.model.dim  # between two fits of q
        self._min_value = -math.inf
        self.best: ProfilePoint | None = None

    def maximise(self, starts: Sequence[tuple[Mapping[str, np.ndarray], Init, int | None]]) -> ProfilePoint:
        """Maximise from the best of `starts`: params, and the `init` and start count for q."""
        points: list[ProfilePoint] = []
        for index, (params, init, start_count) in enumerate(starts):
            values = unconstrain_params(self._trace.params, self._trace.inputs, params).values()
            is_last_resort = index == len(starts) - 1 and not points
            with contextlib.nullcontext() if is_last_resort else _suppress_invalid_params():
                points.append(self._evaluate(concatenate_flat(values), init, start_count))
                self.best = max(points, key=lambda point: point.value.value)
        for _ in range(OPTIONS.max_restarts):
            assert self.best is not None
            optimum = self._run_lbfgs(self.best)
            if (better := self._search_beyond_plateau(optimum)) is None:
                return optimum
            self.best = better
        raise OptimisationStopped(Reason.STALLED, "The params kept moving to the edges of their constraints.")

    def _run_lbfgs(self, point: ProfilePoint) -> ProfilePoint:
        history = LbfgsHistory(len(point.gradient), OPTIONS.history_pairs)
        # A flat direction shows only after the others have converged.
        required_count = 1 + min(len(point.gradient), OPTIONS.max_small_gain_steps)
        step_count = small_gain_count = 0
        while True:
            for state in iterate_lbfgs(self, point, point.gradient, history, OPTIONS.line_search):
                self.best = point = state.point
                min_value = point.value.value - 6 * point.value.stderr - self._noise_nats
                self._min_value = max(self._min_value, min_value)
                if state.step_count:
                    small_gain_count = small_gain_count + 1 if state.gain < OPTIONS.small_gain_nats else 0
                if small_gain_count >= required_count:
                    return point
                if (step_count := step_count + 1) > OPTIONS.max_steps:
                    message = f"The ELBO was still rising after {OPTIONS.max_steps} steps in the params."
                    raise OptimisationStopped(Reason.STALLED, message)
            if 2 * state.predicted_gain < self._noise_nats:
                return point
            if not len(history):
                message = "The line search in the params failed, though their gradient is large."
                raise OptimisationStopped(Reason.STALLED, message)
            history.clear()

    def _search_beyond_plateau(self, optimum: ProfilePoint) -> ProfilePoint | None:
        """Step inwards from the edges of the constraints, and return a clearly better point, if any.

        Near zero the ELBO is flat in the logarithm of a scale, however much a larger scale would gain.
        """
        params, step = self._trace.params, OPTIONS.plateau_step
        inputs = [
            x for name, x in self._trace.inputs.items() if params[name].constraint is not constraints.real
        ]
        indices = get_flat_indices(self._inputs, sorted(inputs, key=lambda x: x.size))
        for index in indices[: OPTIONS.max_plateau_params]:
            for offset in (step, -step) if optimum.unconstrained[index] > step else (step,):
                best = last = optimum
                for _ in range(OPTIONS.max_plateau_steps):
                    unconstrained = last.unconstrained.copy()
                    unconstrained[index] += offset
                    if (trial := self._try_evaluate(unconstrained, last)) is None:
                        break
                    best, last = max(best, trial, key=lambda point: point.value.value), trial
                if best.value.value > optimum.value.value + self._noise_nats:
                    return best
        return None

    def get_length_limits(self, point: ProfilePoint, direction: np.ndarray) -> tuple[float, float]:
        """The first trial at most doubles any param, since a fit at extreme params is slow."""
        return min(1, 1 / compute_max_abs(direction / (1 + np.abs(point.unconstrained)))), math.inf

    def get_initial_diagonal(self, point: ProfilePoint) -> np.ndarray:
        rng, params = np.random.default_rng(self._seed), point.unconstrained
        half = draw_stratified(OPTIONS.min_group_count, point.q.noise_dim, rng)
        z = point.q.sample(noise=np.vstack([half, -half]))
        gradient = self._evaluate_draws(params, z)[1].mean(axis=0)
        curvature = CurvatureOperator.from_differences(
            lambda offsets: (
                np.array([self._evaluate_draws(params + x, z)[1].mean(axis=0) for x in offsets]) - gradient
            ),
            OPTIONS.difference_step,
        )
        return equilibrate_scales(curvature, 1 + np.abs(params), rng) ** 2

    def evaluate_step(
        self, point: ProfilePoint, gradient: np.ndarray, step: np.ndarray
    ) -> Trial[ProfilePoint] | None:
        if (end := self._try_evaluate(point.unconstrained + step, point)) is None:
            return None
        gain, measured_gain = estimate_gain(step, gradient, end.gradient), end.value.value - point.value.value
        return Trial(end, end.gradient, measured_gain if measured_gain > self._noise_nats else gain)

    def _try_evaluate(self, unconstrained: np.ndarray, near: ProfilePoint) -> ProfilePoint | None:
        """Return None if no q exists at these params, or the value is clearly below an earlier one."""
        with _suppress_invalid_params():
            point = self._evaluate(unconstrained, near.q, 1)
            return point if point.value.value > self._min_value else None
        return None

    def _evaluate(self, unconstrained: np.ndarray, init: Init, start_count: int | None) -> ProfilePoint:
        fit, failure, message = self._fit, None, ""
        values = split_points(unconstrained, self._inputs)
        params = constrain_params(self._trace.params, self._trace.inputs, values)
        fit.evaluator.set_model(self._model.set_params(params))
        fit.rng.bit_generator.state = np.random.default_rng(self._seed).bit_generator.state
        try:
            if not (self._bound and self.best and isinstance(init, Family)):
                message, init = fit.maximise_elbo(init, start_count), fit.get_best_q()
            if self._bound:
                assert isinstance(init, Family)
                message = fit.maximise_bound(init, self._bound)
        except OptimisationStopped as stop:
            if stop.reason not in (Reason.STALLED, Reason.NOISY):
                raise
            failure = stop
        q = fit.get_best_q()
        value, gradient = self._estimate_objective(unconstrained, q)
        if not np.isfinite(gradient).all():
            raise OptimisationStopped(
                Reason.NON_FINITE, "The gradient in the params is not finite at some draws of q."
            )
        return ProfilePoint(unconstrained, params, q, message, failure, value, gradient)

    def _estimate_objective(self, params: np.ndarray, q: Family) -> tuple[Estimate, np.ndarray]:
        """Return the Rényi bound, which for k = 1 is the ELBO, and its gradient in the params."""
        (k, alpha), rng = self._bound or (1, 0.0), np.random.default_rng(self._seed)
        chunk_size = OPTIONS.group_count
        while (
            chunk_size > OPTIONS.min_group_count
            and chunk_size * k * (len(params) + q.dim) > OPTIONS.max_chunk_elements
        ):
            chunk_size //= 2
        group_count = max(OPTIONS.min_group_count, min(OPTIONS.group_count, OPTIONS.max_draws // k))
        chunk_size = min(chunk_size, 1 << group_count.bit_length() - 1)
        values, gradients = [], []
        for _ in range(group_count // chunk_size):
            # The gradient in a prior's scale needs exact variances, but a group needs independent draws.
            shape = chunk_size * k // 2, q.noise_dim
            half = draw_stratified(chunk_size, q.noise_dim, rng) if k == 1 else rng.standard_normal(shape)
            z = q.sample(noise=np.vstack([half, -half]))
            log_p, gradient = self._evaluate_draws(params, z)
            log_weights = (1 - alpha) * (log_p - q.log_prob(z)).reshape(-1, k)
            totals = special.logsumexp(log_weights, axis=1, keepdims=True)
            values.append((totals[:, 0] - math.log(k)) / (1 - alpha))
            gradients.append(np.exp(log_weights - totals).ravel() @ gradient / chunk_size)
        return estimate_mean(np.concatenate(values)), np.mean(gradients, axis=0)

    def _evaluate_draws(self, params: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return log p and its gradient in the params, at each row of `z`."""
        self._context.spend(len(z))
        points = np.hstack([np.broadcast_to(params, (len(z), len(params))), z])
        with guard_sources(self._sources):
            values, gradients = self._target(points, threads=self._fit.evaluator.threads)
        assert gradients is not None
        return values, gradients[:, : len(params)]


@contextlib.contextmanager
def _suppress_invalid_params() -> Iterator[None]:
    """Suppress the errors of params at which the density is invalid, nowhere finite, or has no optimum."""
    with contextlib.suppress(ModelError), suppress_divergence():
        yield
