"""Initial points at which the density is finite."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.reductions import find_best_finite
from fastelbo.approximations.gaussian import Family
from fastelbo.errors import ModelError
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.model import Density

type Init = Mapping[str, ArrayLike] | Family | None
type InitialPoint = tuple[np.ndarray, np.ndarray]  # a location and SDs


@dataclass(frozen=True)
class InitialPointOptions:
    initial_sd: float = 0.1
    near_radius: float = 0.1  # symmetric models have a saddle point at the origin itself
    far_radii: tuple[float, ...] = (2.0, 6.0, 20.0)
    extreme_log_density_factor: float = 1e6  # on the magnitude of a reference log density
    shrinkage_factors: tuple[float, ...] = tuple(0.01**power for power in range(8))

    # The search for a point at which the density is finite.
    search_radii: tuple[float, ...] = (0.1, 1.0, 2.0, 5.0, 20.0, 100.0, 1e3, 1e4)
    points_per_radius: int = 16
    max_search_axes: int = 256
    axis_offsets: tuple[float, ...] = (0.5, -0.5, 20.0, -20.0)


OPTIONS = InitialPointOptions()


def make_initial_point(model: Density, init: Init, rng: np.random.Generator) -> InitialPoint:
    """Start from `init`, and near the origin in the sites that it omits."""
    if isinstance(init, Family):
        if init.dim != model.dim:
            raise ValueError(f"init has {init.dim} dimensions, but the model has {model.dim}")
        return init.mean, init.sd
    if init is not None and not isinstance(init, Mapping):
        raise TypeError(f"init must be a dict of values by site, or a q, not {type(init).__name__}")
    return _draw_random_point(model, init, OPTIONS.near_radius, rng), np.full(model.dim, OPTIONS.initial_sd)


def generate_random_starts(dim: int, near: bool, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield locations `near` the origin, or else in mirrored pairs at several distances from it."""
    for radius in itertools.cycle([OPTIONS.near_radius] if near else OPTIONS.far_radii):
        loc = rng.uniform(-radius, radius, dim)
        yield from [loc] if near else [loc, -loc]


def find_finite_location(
    evaluator: DensityEvaluator, init: Init, loc: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """Return `loc`, or if the density is not finite there, the best point of a widening search, if any."""
    values, gradients = evaluator.evaluate(loc[None])
    usable = find_best_finite(values, gradients) is not None
    # Even a small random coefficient can be far too large for a covariate in raw units.
    too_far = init is None and (not usable or is_extreme_log_density(values[0], len(loc)))
    if too_far and (factor := find_safe_shrinkage(evaluator, loc)):
        return factor * loc
    if usable:
        return loc
    for candidates in () if isinstance(init, Family) else _generate_search_points(evaluator.model, init, rng):
        if (best := find_best_finite(*evaluator.evaluate(candidates))) is not None:
            return candidates[best]
    return None


def find_safe_shrinkage(evaluator: DensityEvaluator, loc: np.ndarray) -> float | None:
    """Return the largest factor on `loc` whose log density is not extreme; None if none is finite."""
    values, gradients = evaluator.evaluate(np.outer(OPTIONS.shrinkage_factors, loc))
    if (best := find_best_finite(values, gradients)) is None:
        return None
    return next(
        factor
        for factor, value, gradient in zip(OPTIONS.shrinkage_factors, values, gradients, strict=True)
        if np.isfinite(value + gradient).all() and not is_extreme_log_density(value, values[best])
    )


def is_extreme_log_density(value: float, reference_value: float) -> bool:
    """Whether `value` is so low that an exponential dominates, which makes the curvature misleading."""
    return not value >= reference_value - OPTIONS.extreme_log_density_factor * (1 + abs(reference_value))


def _generate_search_points(
    model: Density, values: Mapping[str, ArrayLike] | None, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    # A third of the points have each sign, since a missing positivity constraint is the usual cause.
    signs = [index % 3 - 1 for index in range(OPTIONS.points_per_radius)]
    for radius in OPTIONS.search_radii:
        yield np.array([_draw_random_point(model, values, radius, rng, sign) for sign in signs])
    # A rate or a probability that is linear in its covariates is valid with an intercept and no slopes.
    for axis in range(min(model.dim, OPTIONS.max_search_axes)):
        points = np.outer(OPTIONS.axis_offsets, np.arange(model.dim) == axis)
        yield np.array([_substitute_values(model, values, z) for z in points])


def make_nowhere_finite_error(model: Density, z: np.ndarray) -> ModelError:
    cause = model._explain_non_finite(z)
    return ModelError(
        "the log density or its gradient is not finite at any start that was tried"
        + (f": {cause}" if cause else "")
        + ". Check the model, or pass init= with values at which it is finite."
    )


def _draw_random_point(
    model: Density,
    values: Mapping[str, ArrayLike] | None,
    radius: float,
    rng: np.random.Generator,
    sign: int = 0,
) -> np.ndarray:
    z = rng.uniform(-radius, radius, model.dim)
    return _substitute_values(model, values, sign * np.abs(z) if sign else z)


def _substitute_values(model: Density, values: Mapping[str, ArrayLike] | None, z: np.ndarray) -> np.ndarray:
    if not values:
        return z
    z = model.unconstrain(values, default=z)
    if z.shape != (model.dim,) or not np.isfinite(z).all():
        raise ValueError("init must give one finite value for each of its sites, inside the site's support")
    return z
