"""Quantiles of any scalar distribution that has a distribution function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.errors import TracingError
from fastelbo.graph.node import get_broadcast_shape

_MAGNITUDE_MASK = np.int64(2**63 - 1)
# After this many doublings, the exponential search falls back to bisection over all doubles.
_MAX_DOUBLINGS = 24


def _toggle_bit_order(bits: np.ndarray) -> np.ndarray:
    """Map the bits of doubles to integers in the same order, and back."""
    return np.asarray(bits ^ ((bits >> 63) & _MAGNITUDE_MASK))


def _bisect_doubles(
    reaches_quantile: Callable[[Array], Array], low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Bisect on the bit patterns of doubles, which takes 64 steps at any scale."""
    low, high = _toggle_bit_order(low.view(np.int64)) - 1, _toggle_bit_order(high.view(np.int64))
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        is_reached = reaches_quantile(_toggle_bit_order(middle).view(np.float64))
        low, high = np.where(is_reached, low, middle), np.where(is_reached, middle, high)
    return _toggle_bit_order(high).view(np.float64)


def _search_counts(
    reaches_quantile: Callable[[Array], Array], low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Exponential search from `low`, followed by bisection; fast for small counts."""
    for doubling_count in range(_MAX_DOUBLINGS):
        if reaches_quantile(low + 2.0**doubling_count - 1).all():
            for step in 2.0 ** np.arange(doubling_count)[::-1]:
                low = np.where(reaches_quantile(low + step - 1), low, low + step)
            return low
    return _bisect_doubles(reaches_quantile, low, high)


def search_quantile(distribution: Any, log_below: Array, log_above: Array) -> np.ndarray:
    """Find the least value with the given log mass at or below it, or above it. The smaller tail decides."""
    support = distribution.support
    if is_traced(log_below, distribution.log_cdf(support.feasible_like(0.0))):
        name = type(distribution).__name__
        raise TracingError(f"{name} has no closed-form quantiles, so they cannot depend on a latent")
    shape = get_broadcast_shape(distribution.batch_shape, np.shape(log_below))
    by_lower, is_last = log_below < log_above, log_above == -np.inf

    def reaches_quantile(value: Array) -> Array:
        lower = by_lower.any() and by_lower & (distribution.log_cdf(value) < log_below)
        upper = not by_lower.all() and ~by_lower & (distribution.log_survival(value) > log_above)
        return is_last | np.logical_not(lower | upper)

    low, high = (np.full(shape, bound, np.float64) for bound in (support.lower_bound, support.upper_bound))
    search = _search_counts if support.is_discrete and np.isfinite(low).all() else _bisect_doubles
    return np.where(is_last, high, search(reaches_quantile, low, high))
