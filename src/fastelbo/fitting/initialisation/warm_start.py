"""The brief fit from each start: truncated MAP ascent, then a mean-field q on few draws."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo._native.reductions import compute_max_abs
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch.parameterisations.base import Iterate
from fastelbo.fitting.full_batch.parameterisations.meanfield import MeanFieldParameterisation
from fastelbo.fitting.full_batch.sample_average import compute_tolerance, start_stage
from fastelbo.fitting.full_batch.stage_optimiser import StageOptimiser
from fastelbo.fitting.initialisation.initial_point import is_extreme_log_density
from fastelbo.model import Density, Model
from fastelbo.optimisers.lbfgs import iterate_lbfgs
from fastelbo.optimisers.line_search import LineSearchOptions
from fastelbo.optimisers.objective import Objective, Trial


@dataclass(frozen=True)
class WarmStartOptions:
    line_search: LineSearchOptions = LineSearchOptions(max_trials=8)
    max_map_steps: int = 50
    history_pairs: int = 10
    min_map_gain_nats: float = 10.0  # plus one for each coordinate, which q's entropy could outweigh
    local_site_min_size: int = 8
    max_sd_shrinkages: int = 10
    sd_shrinkage_factor: float = 0.01
    min_tolerance_nats: float = 0.1


OPTIONS = WarmStartOptions()


class WarmStart(NamedTuple):
    """A mean-field q near an optimum, and the optimiser that found it."""

    optimiser: StageOptimiser
    point: Iterate


def run_warm_start(
    evaluator: DensityEvaluator,
    rng: np.random.Generator,
    loc: np.ndarray,
    sd: Any,
    max_iterations: int | None = None,
) -> WarmStart:
    """Every family starts from a mean-field fit, which needs the smallest sample."""
    parameterisation = MeanFieldParameterisation(evaluator, rng)
    loc, log_density = run_map_ascent(evaluator, loc)
    sd, draw_count = np.full(len(loc), sd), parameterisation.min_draw_count
    point = start_stage(parameterisation, loc, sd, draw_count)[0]
    for _ in range(OPTIONS.max_sd_shrinkages):
        if not is_extreme_log_density(point.value, log_density):
            break
        point = start_stage(parameterisation, loc, OPTIONS.sd_shrinkage_factor * point.scale, draw_count)[0]
    optimiser = StageOptimiser(parameterisation)
    tolerance = max(OPTIONS.min_tolerance_nats, compute_tolerance(len(loc)))
    return WarmStart(optimiser, optimiser.maximise(point, tolerance, max_iterations).point)


class _MapPoint(NamedTuple):
    loc: np.ndarray
    log_density: float
    gradient: np.ndarray


class _MapObjective(Objective[_MapPoint]):
    """The log density, as a function of the coordinates where `is_free`."""

    def __init__(self, evaluator: DensityEvaluator, history: LbfgsHistory, is_free: np.ndarray) -> None:
        self._evaluator, self._history, self._is_free = evaluator, history, is_free

    def get_length_limits(self, point: _MapPoint, direction: np.ndarray) -> tuple[float, float]:
        return 1.0 if len(self._history) else 1 / max(1, compute_max_abs(direction)), math.inf

    def evaluate_step(
        self, point: _MapPoint, gradient: np.ndarray, step: np.ndarray
    ) -> Trial[_MapPoint] | None:
        end = _evaluate_point(self._evaluator, point.loc + step)
        if not math.isfinite(end.log_density + end.gradient.sum()):
            return None
        return Trial(end, end.gradient * self._is_free, end.log_density - point.log_density)


def _evaluate_point(evaluator: DensityEvaluator, loc: np.ndarray) -> _MapPoint:
    values, gradients = evaluator.evaluate(loc[None])
    return _MapPoint(loc, float(values[0]), gradients[0])


def _find_global_locations(model: Density) -> np.ndarray:
    """Mark the coordinates of small unconstrained sites, such as intercepts, if there are larger sites."""
    sizes = {name: math.prod(shape) for name, shape in model.site_shapes.items()}
    has_local_site = max(sizes.values()) >= OPTIONS.local_site_min_size
    sites = model.sites if isinstance(model, Model) else {}
    is_global = [
        has_local_site
        and size < OPTIONS.local_site_min_size
        and (name not in sites or sites[name].value is sites[name].unconstrained)
        for name, size in sizes.items()
    ]
    return np.repeat(is_global, list(sizes.values()))


def run_map_ascent(evaluator: DensityEvaluator, loc: np.ndarray) -> tuple[np.ndarray, float]:
    """Maximise the log density while its gains dominate q's entropy. Return the point and its log density.

    Far from the mode, preconditioning by the curvature moves many local latents where one global latent
    would suffice. Stopping early avoids the neck of a funnel.
    """
    point = _evaluate_point(evaluator, loc)
    is_global = _find_global_locations(evaluator.model)
    blocks = [is_global] if is_global.any() else []
    for is_free in [*blocks, np.ones(len(loc), bool)]:
        history, small_gain_count = LbfgsHistory(len(loc), OPTIONS.history_pairs), 0
        objective = _MapObjective(evaluator, history, is_free)
        states = iterate_lbfgs(objective, point, point.gradient * is_free, history, OPTIONS.line_search)
        for state in islice(states, 1, 1 + OPTIONS.max_map_steps):
            is_small_gain = state.gain <= OPTIONS.min_map_gain_nats + is_free.sum()
            small_gain_count = small_gain_count + 1 if is_small_gain else 0
            if small_gain_count > min(1, state.step_count - 1):
                break
            point = state.point
    return point.loc, point.log_density
