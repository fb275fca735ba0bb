"""Maximises a flow's ELBO, or a Rényi bound, by L-BFGS on fixed draws.

A flow has many parameters for each draw. The value on fixed draws would overfit by half their ratio, in nats,
so the line search follows the sticking-the-landing gradient, whose noise vanishes as q nears the posterior.
Each round takes new draws, and its result is kept only if it is better on held-out draws.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from fastelbo._native.arguments import derive_seed_key
from fastelbo._native.bounds import estimate_renyi_bound
from fastelbo._native.elbo import estimate_elbo_on_target
from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo.approximations.flow import Flow
from fastelbo.approximations.flow.affine_map import Gaussian, make_ordered_gaussian
from fastelbo.approximations.flow.triangular_map import MAX_ABS_LOG, PARAMETER_NAMES, WEIGHT_WHITENING
from fastelbo.approximations.gaussian import FullRank
from fastelbo.approximations.gaussian.base import Array
from fastelbo.fitting.flow.graph import order_coordinates, select_parents
from fastelbo.fitting.flow.options import MAXIMISATION_OPTIONS
from fastelbo.fitting.full_batch.renyi import Bound
from fastelbo.model import Density
from fastelbo.optimisers.context import RunContext
from fastelbo.optimisers.lbfgs import iterate_lbfgs
from fastelbo.optimisers.objective import Objective, Trial, estimate_gain

OPTIONS = MAXIMISATION_OPTIONS


class _Point(NamedTuple):
    vector: Array
    flow: Flow
    value: float


class FlowFit(Objective[_Point]):
    """`best` is the best flow so far, whenever the fit is stopped. It starts as the Gaussian itself."""

    def __init__(
        self,
        model: Density,
        gaussian: Gaussian,
        bound: Bound | None,
        context: RunContext,
        rng: np.random.Generator,
        threads: int | None,
    ) -> None:
        self.best = Flow(gaussian)
        with context.pause_clock():
            self._target = model._target(True, False)
        self._bound, self._context, self._rng, self._threads = bound, context, rng, threads
        held_out_count = int(np.clip(OPTIONS.held_out_elements // gaussian.dim, *OPTIONS.held_out_draw_range))
        self._draws = self._held_out_draws = self._make_draws(held_out_count)
        self._gradient_limit = context.gradient_count + max(
            OPTIONS.max_elements // gaussian.dim,
            OPTIONS.min_budget_steps * self._make_draws(OPTIONS.draws_by_round[0])[0],
        )

    def maximise(self) -> str:
        """Fit the flow, and return a message that states its gain."""
        best, history = self._start_from(self._extend_graph(is_first=True))
        initial_value = best.value
        for round_index, draw_count in enumerate(OPTIONS.draws_by_round):
            if round_index == OPTIONS.second_graph_round:
                best, history = self._start_from(self._extend_graph(is_first=False))
            previous_value = best.value
            for vector in self._run_round(best.vector, draw_count, history):
                candidate = self._evaluate_point(vector, self._held_out_draws, False)[0]
                if not candidate.value > best.value:
                    history.clear()
                    break
                best, self.best = candidate, candidate.flow
                self._context.report(best.value, self._get_best)
            has_converged = (
                round_index >= OPTIONS.second_graph_round
                and 0 < best.value - previous_value < OPTIONS.tolerance
            )
            if has_converged or self._is_over_budget:
                break
        if not math.isfinite(gain := best.value - initial_value):
            return "The flow's gain is unknown, as the density is not finite at some of the Gaussian's draws."
        ending = ", before its budget of work ended" if self._is_over_budget else ""
        return f"The flow gained {gain:.2f} nats over the Gaussian{ending}."

    @property
    def _is_over_budget(self) -> bool:
        return self._context.gradient_count > self._gradient_limit

    def _start_from(self, flow: Flow) -> tuple[_Point, LbfgsHistory]:
        """Make `flow` the best. Return it as a point on the held-out draws, with an empty history."""
        self.best = flow
        arrays = flow.parameters | {"weights": flow.weights @ np.linalg.inv(WEIGHT_WHITENING).T}
        vector = np.concatenate([arrays[name].ravel() for name in PARAMETER_NAMES])
        pair_count = int(np.clip(OPTIONS.history_elements // vector.size, *OPTIONS.history_pair_range))
        return self._evaluate_point(vector, self._held_out_draws, False)[0], LbfgsHistory(
            vector.size, pair_count
        )

    def evaluate_step(self, point: _Point, gradient: Array, step: Array) -> Trial[_Point] | None:
        end, end_gradient = self._evaluate_point(point.vector + step, self._draws, True)
        if not max(np.abs(end.flow.log_scale).max(), np.abs(end.flow.log_slopes).max()) <= MAX_ABS_LOG:
            return None
        if not (end.value > point.value - OPTIONS.max_value_decrease and np.isfinite(end_gradient).all()):
            return None
        return Trial(end, end_gradient, estimate_gain(step, gradient, end_gradient))

    def get_length_limits(self, point: _Point, direction: Array) -> tuple[float, float]:
        return 1.0, OPTIONS.max_parameter_step / float(np.abs(direction).max())

    def _get_best(self) -> Flow:
        return self.best

    def _make_draws(self, draw_count: int) -> tuple[int, int]:
        """Return a number of draws that suits the bound, and their seed."""
        k = self._bound.k if self._bound else 1
        return k * max(draw_count // k, OPTIONS.min_group_count), derive_seed_key(self._rng)

    def _extend_graph(self, is_first: bool) -> Flow:
        """Add parents for the remaining mismatch, with zero weights. The first call sets the order."""
        flow = self.best
        count = int(np.clip(OPTIONS.graph_elements // flow.dim, *OPTIONS.graph_draw_range))
        self._context.spend(count)
        noise = self._rng.standard_normal((count, flow.dim))
        z = flow.sample(noise=noise, threads=self._threads)
        values, gradients = self._target(z, threads=self._threads)
        if not (np.isfinite(values).all() and np.isfinite(gradients).all()):
            return flow
        if is_first:
            gaussian, order = flow.gaussian, order_coordinates(flow._affine, z, gradients, OPTIONS.graph)
            if isinstance(gaussian, FullRank):
                gaussian = make_ordered_gaussian(gaussian.loc, gaussian.scale_tril, order)
            flow = Flow(gaussian, order)
            noise = np.ascontiguousarray(flow._affine.invert(z))
        scores = flow._whitening.transform(noise, gradients)[2]
        added = select_parents(flow._affine, flow.order, noise, scores, OPTIONS.graph, flow.parents)
        parents = np.hstack([flow.parents, added])
        slots = np.argsort(parents < 0, axis=1, kind="stable")[:, : np.sum(parents >= 0, axis=1).max()]
        weights = np.pad(flow.weights, [(0, 0), (0, added.shape[1]), (0, 0)])[:, : slots.shape[1]]
        parameters = flow.parameters
        parameters.update(parents=np.take_along_axis(parents, slots, axis=1), weights=weights)
        return Flow(**parameters)

    def _run_round(self, vector: Array, draw_count: int, history: LbfgsHistory) -> Iterator[Array]:
        """Optimise on new draws. Yield the parameters every few steps, and at the end."""
        self._draws = self._make_draws(draw_count)
        point, gradient = self._evaluate_point(vector, self._draws, True)
        if not (math.isfinite(point.value) and np.isfinite(gradient).all()):
            return
        # High dimensions have fewer held-out draws and overfit sooner, so they validate more often.
        interval = math.ceil(
            OPTIONS.steps_per_validation * self._held_out_draws[0] / OPTIONS.held_out_draw_range[1]
        )
        for state in islice(
            iterate_lbfgs(self, point, gradient, history, OPTIONS.line_search), OPTIONS.max_steps + 1
        ):
            if state.step_count and state.step_count % interval == 0:
                yield (vector := state.point.vector)
            has_converged = (
                state.step_count > 2 and max(state.gain, state.predicted_gain) < OPTIONS.min_step_gain
            )
            if has_converged or self._is_over_budget:
                break
        if state.point.vector is not vector:
            yield state.point.vector

    def _evaluate_point(
        self, vector: Array, draws: tuple[int, int], has_gradient: bool
    ) -> tuple[_Point, Array]:
        """The weights in `vector` are those of orthonormal features, which preconditions L-BFGS."""
        templates = [getattr(self.best, name) for name in PARAMETER_NAMES]
        parts = np.split(vector, np.cumsum([x.size for x in templates])[:-1])
        arrays = {
            name: part.reshape(x.shape)
            for name, part, x in zip(PARAMETER_NAMES, parts, templates, strict=True)
        }
        flow = self.best._with_parameters(arrays | {"weights": arrays["weights"] @ WEIGHT_WHITENING.T})
        (count, seed), target, threads = draws, self._target, self._threads
        self._context.spend(count)
        if self._bound:
            estimate, gradient = estimate_renyi_bound(
                target, flow, *self._bound, has_gradient, count, seed, None, threads
            )
        else:
            estimate, gradient = estimate_elbo_on_target(
                target, flow, gradient=has_gradient, draws=count, seed=seed, threads=threads
            )
        point = _Point(vector, flow, estimate.value)
        if gradient is None:
            return point, np.full(1, np.nan)
        gradients = vars(gradient) | {"weights": gradient.weights @ WEIGHT_WHITENING}
        return point, np.concatenate([gradients[name].ravel() for name in PARAMETER_NAMES])
