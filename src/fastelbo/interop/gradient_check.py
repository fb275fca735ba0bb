"""Comparing a density's gradient with finite differences."""

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_points
from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import ModelError
from fastelbo.model import Density
from fastelbo.seeds import Seed, make_generator

_STEP_SIZES = 8.0 ** -np.arange(1, 10)  # from a unit scale down to where rounding error dominates
_MAX_GROUP_COUNT = 32  # directions at a time, so that the work grows as dim log dim
_POINT_COUNT, _MAX_ATTEMPTS = 3, 50


def check_gradient(
    model: Density, z: ArrayLike | None = None, *, seed: Seed = 0, tolerance: float = 1e-5
) -> bool:
    """Check a hand-written gradient against finite differences of its own log density.

    Parameters
    ----------
    model : Density
        Usually from `from_gradient`.
    z : array_like, shape (dim,) or (n, dim), optional
        By default, three random points in [-2, 2] at which the density is finite.
    seed : int, None or numpy.random.Generator, default 0
    tolerance : float, default 1e-5
        The relative error to allow, beyond that of the differences themselves.

    Returns
    -------
    bool
        True.

    Raises
    ------
    ModelError
        If the gradient is wrong. It names a coordinate, and both values.

    Examples
    --------
    >>> import fastelbo as fe
    >>> check_gradient(fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2))
    True
    >>> check_gradient(fe.from_gradient(lambda z: (-z @ z, -z), dim=1), [1.0])
    Traceback (most recent call last):
    fastelbo.errors.ModelError: the gradient in z[0] is -1, but finite differences give -2, at z = [1.]
    """
    if not isinstance(model, Density):
        raise TypeError(f"model must be a density, such as from_gradient(f, dim), not {type(model).__name__}")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, not {tolerance}")
    rng = make_generator(seed)
    for point in (
        _sample_finite_points(model, rng) if z is None else np.atleast_2d(check_points(z, model.dim))
    ):
        _check_gradient_at_point(model, point, rng, tolerance)
    return True


def _compute_log_densities(model: Density, z: Array) -> Array:
    return model._target(True, False)(z, gradient=False)[0]


def _sample_finite_points(model: Density, rng: np.random.Generator) -> list[Array]:
    points = []
    for _ in range(_MAX_ATTEMPTS):
        if np.isfinite(_compute_log_densities(model, point := rng.uniform(-2, 2, (1, model.dim))))[0]:
            points.append(point[0])
        if len(points) == _POINT_COUNT:
            break
    if not points:
        raise ModelError(f"the log density is not finite at any of {_MAX_ATTEMPTS} random points; pass z")
    return points


def _estimate_directional_derivative(model: Density, point: Array, direction: Array) -> tuple[float, float]:
    """Return the most accurate Richardson-extrapolated central difference, and a bound on its error."""
    offsets = np.multiply.outer(_STEP_SIZES, direction)
    above, below = (
        _compute_log_densities(model, point + offsets),
        _compute_log_densities(model, point - offsets),
    )
    with np.errstate(invalid="ignore", over="ignore"):
        central = (above - below) / (2 * _STEP_SIZES)
        derivatives = central[1:] + np.diff(central) / 63
        rounding = np.finfo(float).eps * (np.abs(above) + np.abs(below)) / _STEP_SIZES
        errors = np.nan_to_num(np.abs(np.diff(derivatives)) + rounding[2:], nan=np.inf, posinf=np.inf)
    best = errors.argmin()
    return float(derivatives[best]), float(errors[best])


def _check_gradient_at_point(
    model: Density, point: Array, rng: np.random.Generator, tolerance: float
) -> None:
    point_text = np.array2string(point, threshold=12, precision=6, separator=", ", max_line_width=200)
    (value,), (gradient,) = model._target(True, False)(point[None])
    if not (np.isfinite(value) and np.isfinite(gradient).all()):
        raise model._make_non_finite_error(
            f"the {'gradient' if np.isfinite(value) else 'density'} is not finite", point
        )
    # A random direction over a group of coordinates detects an error in any of them.
    weights = rng.uniform(0.5, 1, model.dim) * np.maximum(np.abs(point), 1)

    def check_coordinates(coordinates: np.ndarray) -> None:
        for group in np.array_split(coordinates, min(len(coordinates), _MAX_GROUP_COUNT)):
            direction = np.zeros(model.dim)
            direction[group] = weights[group]
            derivative, error = _estimate_directional_derivative(model, point, direction)
            if np.isinf(error):
                raise ModelError(f"the log density is not finite next to z = {point_text}; pass another z")
            terms = gradient[group] * weights[group]
            if abs(terms.sum() - derivative) <= tolerance * np.abs(terms).max() + 4 * error:
                continue
            if len(group) == 1:
                raise ModelError(
                    f"the gradient in z[{group[0]}] is {gradient[group[0]]:.7g}, "
                    f"but finite differences give {derivative / weights[group[0]]:.7g}, at z = {point_text}"
                )
            check_coordinates(group)

    if model.dim:
        check_coordinates(np.arange(model.dim))
