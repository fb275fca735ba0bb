"""Stable building blocks of densities. Each works on arrays and on Tracers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastelbo.distributions.range_analysis import (
    Array,
    has_exact_log,
    infer_bounds,
    is_provably_finite,
    is_traced,
)
from fastelbo.graph.node import Shape, get_broadcast_shape
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops import linalg, reductions, special, special_bessel
from fastelbo.graph.tracing import as_array, lift_node_function
from fastelbo.graph.tracing.linalg import get_cholesky_factor

LOG_2 = math.log(2)
LOG_PI = math.log(math.pi)
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)

softplus = lift_node_function(ew.softplus)
log1mexp = lift_node_function(ew.log1mexp)
cholesky = lift_node_function(get_cholesky_factor)
solve_lower = lift_node_function(linalg.solve_lower)
solve_lower_transposed = lift_node_function(linalg.solve_lower_transposed)
log_rising = lift_node_function(special.log_rising)
log_ndtr_difference = lift_node_function(special.log_ndtr_difference)
log_gammainc = lift_node_function(special.log_gammainc)
log_gammaincc = lift_node_function(special.log_gammaincc)
log_betainc = lift_node_function(special.log_betainc)
log_betaincc = lift_node_function(special.log_betaincc)
log_stdtr = lift_node_function(special.log_stdtr)
log_beta = lift_node_function(special.log_beta)
bessel_gap = lift_node_function(special_bessel.bessel_gap)
_multiply_weighted = lift_node_function(ew.weighted)
_logsumexp = lift_node_function(lambda x: reductions.logsumexp_over(x, [-1]))

# Squares overflow slightly above this, where log(1 + z^2) equals 2 log|z| in float64.
_SQUARE_OVERFLOW_THRESHOLD = 1e150


def to_real_array(x: Any) -> Array:
    """Return a Tracer, or a float64 array: narrow and unsigned integers would wrap around in formulas."""
    x = as_array(x)
    return x.astype(float) if is_traced(x) else x.astype(np.float64, copy=False)


def broadcast_result(x: Array, shape: Shape) -> Array:
    """Broadcast `x` to `shape`. The result is writable, or a scalar if 0-dimensional."""
    if is_traced(x):
        return (x if x.shape == shape else np.broadcast_to(x, shape)).astype(x.dtype)
    return (np.asarray(x) if np.shape(x) == shape else np.broadcast_to(x, shape).copy())[()]


def get_last_axes(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def sum_last_axes(x: Array, count: int) -> Array:
    return np.sum(x, axis=get_last_axes(count)) if count else x


def append_unit_axes(x: Array, count: int) -> Array:
    """Append axes of length 1."""
    return np.reshape(x, np.shape(x) + (1,) * count)


def stack_last_axis(arrays: Sequence[Array]) -> Array:
    """Broadcast `arrays` against each other, and stack them along a new last axis."""
    shape = get_broadcast_shape(*map(np.shape, arrays))
    return np.stack([broadcast_result(x, shape) for x in arrays], axis=-1)


def get_diagonal(matrix: Array) -> Array:
    return np.diagonal(matrix, axis1=-2, axis2=-1)


def pad_last_axis(x: Array, before: float | None = None, after: float | None = None) -> Array:
    """Pad the last axis of `x` with the constants `before` and `after`."""
    ends = [[] if end is None else [np.full((*x.shape[:-1], 1), end)] for end in (before, after)]
    return np.concatenate([*ends[0], x, *ends[1]], axis=-1)


def logsumexp(x: Array) -> Array:
    """Reduce the last axis."""
    return _logsumexp(x)[..., 0]


def multiply_log(weight: Array, log: Array) -> Array:
    """The product, but zero where the weight is zero, even if the log is infinite."""
    is_one_number = not is_traced(weight) and np.ndim(weight) == 0  # which `weighted` folds, zero included
    return weight * log if is_provably_finite(log) and not is_one_number else _multiply_weighted(weight, log)


def log_complement(p: Array) -> Array:
    """log(1 - p). In a graph it is written so, since the identities then find the best form."""
    return np.log(1 - p) if is_traced(p) else np.log1p(-p)


def log_difference(larger: Array, smaller: Array) -> Array:
    """log(exp(larger) - exp(smaller))."""
    return larger + log1mexp(np.where(smaller > -np.inf, np.minimum(smaller - larger, 0.0), -np.inf))


def log_probability(probability: Array, complement: Array) -> Array:
    """Return log(`probability`), using its `complement` for accuracy near 1."""
    return np.where(probability < 0.5, np.log(probability), np.log1p(-complement))


def log_cdf_from_log_hazard(log_hazard: Array) -> Array:
    """log(1 - exp(-h)) from the log of a cumulative hazard h, which may underflow."""
    return np.where(log_hazard < -40.0, log_hazard, log1mexp(-np.exp(log_hazard)))


def log1p_square(z: Array, observed: Array) -> Array:
    """log(1 + z^2), where `z` is the standardised form of `observed`.

    The overflow guard is omitted if `observed` is data of bounded magnitude, to save work per row.
    """
    if (
        is_traced(z)
        and not is_traced(observed)
        and max(map(abs, infer_bounds(observed))) < math.sqrt(_SQUARE_OVERFLOW_THRESHOLD)
    ):
        return np.log1p(np.square(z))
    size = z if infer_bounds(z)[0] >= 0 else np.abs(z)
    is_large = size > _SQUARE_OVERFLOW_THRESHOLD
    if has_exact_log(size):
        excess = np.where(is_large, np.log(size) - math.log(_SQUARE_OVERFLOW_THRESHOLD), 0.0)
    else:
        excess = np.log(np.where(is_large, size * (1 / _SQUARE_OVERFLOW_THRESHOLD), 1.0))
    return np.log1p(np.square(np.where(is_large, _SQUARE_OVERFLOW_THRESHOLD, z))) + 2 * excess


def log_student_constant(df: Array, size: int) -> Array:
    """The log density at zero of a standard Student's t vector with `size` elements."""
    return log_rising(0.5 * df, 0.5 * size) - (0.5 * size) * (np.log(df) + LOG_PI)


def to_counts(draws: np.ndarray) -> np.ndarray:
    """Cast integer-valued `draws` to int64, unless any would overflow."""
    return np.asarray(draws).astype(np.int64) if np.all(draws < 2.0**63) else draws


def clip_to_positive(draws: np.ndarray) -> np.ndarray:
    """Clip `draws` that underflow or overflow to the positive finite range."""
    return np.clip(draws, np.finfo(float).tiny, np.finfo(float).max)


def is_not_one(exponent: Array) -> Array:
    """Return where x ** (exponent - 1) is zero or infinite at x = 0; a latent is almost never 1."""
    return np.True_ if is_traced(exponent) else exponent != 1
