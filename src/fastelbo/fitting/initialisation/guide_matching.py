"""Initial params for a guide whose draws resemble those of a Gaussian q."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np

from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo._native.reductions import compute_max_abs
from fastelbo.approximations.guides import Guide
from fastelbo.approximations.guides.objective import sum_terms
from fastelbo.fitting.full_batch.fixed_draws import draw_stratified
from fastelbo.fitting.minibatch.objective import constrain_params
from fastelbo.graph.flat_layout import concatenate_flat, split_points
from fastelbo.graph.ops.elementwise import square
from fastelbo.model import Model
from fastelbo.model.evaluation import InterpretedDensity
from fastelbo.optimisers.lbfgs import iterate_lbfgs
from fastelbo.optimisers.line_search import LineSearchOptions
from fastelbo.optimisers.objective import Objective, Trial


@dataclass(frozen=True)
class MatchingOptions:
    line_search: LineSearchOptions = LineSearchOptions(refines_bracket=True)
    draw_count: int = 32
    history_pairs: int = 50
    max_steps: int = 100  # for each width
    tolerance_nats: float = 1e-4
    # Lower bounds on the target's SDs, relative to its means. A narrow first target collapses the scales.
    min_relative_sds: tuple[float, ...] = (1, 0.03, 1e-3, 0)


OPTIONS = MatchingOptions()


class _ReverseKl(Objective[tuple[np.ndarray, float]]):
    """The mean of a graph over fixed noise. A point holds the params and the value there."""

    def __init__(self, density: InterpretedDensity, noise: np.ndarray) -> None:
        self._density, self._noise = density, noise

    def evaluate(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradients = self._density(
            np.hstack([np.tile(params, (len(self._noise), 1)), self._noise]), True
        )
        assert gradients is not None
        return float(values.mean()), gradients[:, : len(params)].mean(axis=0)

    def get_length_limits(
        self, point: tuple[np.ndarray, float], direction: np.ndarray
    ) -> tuple[float, float]:
        return min(1, 1 / compute_max_abs(direction / (1 + np.abs(point[0])))), math.inf

    def evaluate_step(
        self, point: tuple[np.ndarray, float], gradient: np.ndarray, step: np.ndarray
    ) -> Trial[tuple[np.ndarray, float]] | None:
        value, gradient = self.evaluate(point[0] + step)
        is_finite = math.isfinite(value + gradient.sum())
        return Trial((point[0] + step, value), gradient, value - point[1]) if is_finite else None


def match_guide(
    model: Model, guide: Guide, draws: Mapping[str, np.ndarray], rng: np.random.Generator
) -> Mapping[str, np.ndarray]:
    """Return params that minimise the KL divergence to independent normals with the moments of `draws`."""
    graph = guide._trace(model, free=True, sticking=False)
    inputs = list(graph.inputs.values())
    sites = [site for name, site in graph.guide_sites.items() if site.kind == "latent" and name in draws]
    params = concatenate_flat([graph.params[name].unconstrained for name in graph.inputs])
    half = draw_stratified(OPTIONS.draw_count, graph.noise_dim, rng)
    for min_relative_sd in OPTIONS.min_relative_sds if sites else ():
        terms = [-term for site in sites for term in site.terms]
        for site in sites:
            mean, sd = draws[site.name].mean(axis=0), draws[site.name].std(axis=0)
            sd = np.maximum(sd, min_relative_sd * np.abs(mean))
            terms.append(-0.5 * square((site.value - mean) / np.where(sd > 0, sd, 1)))
        objective = _ReverseKl(
            InterpretedDensity([*inputs, *graph.noise], sum_terms(terms)), np.vstack([half, -half])
        )
        value, gradient = objective.evaluate(params)
        history = LbfgsHistory(len(params), OPTIONS.history_pairs)
        states = iterate_lbfgs(objective, (params, value), gradient, history, OPTIONS.line_search)
        for state in islice(states, OPTIONS.max_steps):
            params = state.point[0]
            if state.step_count and max(state.gain, state.predicted_gain) < OPTIONS.tolerance_nats:
                break
    values = split_points(params, inputs)
    return constrain_params(graph.params, graph.inputs, values)
