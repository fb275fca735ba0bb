"""Pareto-smoothed importance weights, after Vehtari, Simpson, Gelman, Yao and Gabry (2024).

A generalised Pareto distribution is fitted to the largest weights, which are then replaced by its
quantiles. Its shape, k-hat, says that the weights have about 1 / k moments.
"""

import math
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import to_real_array

MIN_DRAWS = 25  # these give a tail of five
_PRIOR_DRAWS = 10  # the weight of the prior that pulls k-hat towards 0.5
_CONSTANT_TOLERANCE = 1e-8  # log weights this close differ by rounding alone, which has no tail to fit
_MIN_QUARTILE = 1e-290  # relative to the largest weight; below it, the fit overflows


class PsisResult(NamedTuple):
    """Smoothed importance weights.

    Attributes
    ----------
    log_weights : ndarray
        In the order and on the scale of those given: they are not normalised.
    khat : float
        The tail's shape. It is 0 for constant weights, and infinite if a few draws have all the weight.
    ess : float
        The effective number of draws.
    """

    log_weights: np.ndarray
    khat: float
    ess: float

    @property
    def nearly_constant(self) -> bool:
        """Whether the weights hardly vary. k-hat ignores their scale, so it can be large even then."""
        return self.ess > 0.95 * len(self.log_weights)

    @property
    def reliable(self) -> bool:
        """Whether importance-sampling estimates with these weights are reliable."""
        if self.nearly_constant:
            return True
        draws = len(self.log_weights)
        return self.khat < min(0.7, 1 - 1 / math.log10(draws)) and self.ess > min(0.1 * draws, 400)


def smooth_log_weights(log_weights: ArrayLike) -> PsisResult:
    """Smooth the largest importance weights, and estimate their tail's shape.

    Parameters
    ----------
    log_weights : array_like, shape (draws,)
        log p - log q at 25 or more independent draws of q. A weight of zero is -inf.

    Examples
    --------
    >>> smoothed = smooth_log_weights(np.full(100, -1.5))
    >>> smoothed.khat, smoothed.ess, smoothed.reliable
    (0.0, 100.0, True)
    """
    values = to_real_array(log_weights, "log_weights").copy()
    if values.ndim != 1 or len(values) < MIN_DRAWS:
        raise ValueError(
            f"log_weights must hold {MIN_DRAWS} or more values in one dimension, not {values.shape}"
        )
    max_log_weight = float(values.max())
    if not max_log_weight < math.inf:
        raise ValueError("log_weights must not hold NaN or +inf")
    if max_log_weight == -math.inf:
        return PsisResult(values, math.inf, 0.0)
    khat = _smooth_tail(values, max_log_weight)
    weights = np.exp(values - values.max())
    return PsisResult(values, khat, float(weights.sum() ** 2 / np.square(weights).sum()))


def _smooth_tail(values: np.ndarray, max_log_weight: float) -> float:
    """Replace the tail in place, and return k-hat."""
    count = int(min(len(values) / 5, 3 * math.sqrt(len(values))))
    tail_indices = np.argpartition(values, -count - 1)[-count - 1 :]
    tail_indices = tail_indices[np.argsort(values[tail_indices])]
    cutoff = values[tail_indices[0]] - max_log_weight
    if -cutoff <= _CONSTANT_TOLERANCE + 64 * sys.float_info.epsilon * abs(max_log_weight):
        return 0.0
    # Ties with the cutoff have zero excess.
    tail = tail_indices[values[tail_indices] > values[tail_indices[0]]]
    excess = np.exp(values[tail] - max_log_weight) * -np.expm1(values[tail_indices[0]] - values[tail])
    if len(tail) < 5 or _get_first_quartile(excess) < _MIN_QUARTILE:
        return math.inf
    shape, scale = _fit_pareto(excess)
    khat = (len(tail) * shape + 0.5 * _PRIOR_DRAWS) / (len(tail) + _PRIOR_DRAWS)
    exponential = -np.log1p(-np.arange(0.5, len(tail)) / len(tail))
    with np.errstate(over="ignore", divide="ignore"):
        quantiles = scale * (np.expm1(khat * exponential) / khat if khat else exponential)
        values[tail] = max_log_weight + np.minimum(np.logaddexp(np.log(quantiles), cutoff), 0)
    return khat


def _get_first_quartile(ascending: np.ndarray) -> float:
    return float(ascending[int(len(ascending) / 4 + 0.5) - 1])


def _fit_pareto(excess: np.ndarray) -> tuple[float, float]:
    """The shape and scale of ascending values, by the posterior mean of Zhang and Stephens (2009)."""
    grid_size = 30 + math.isqrt(len(excess))
    rates = 1 / excess[-1] + (1 - np.sqrt(grid_size / np.arange(0.5, grid_size))) / (
        3 * _get_first_quartile(excess)
    )
    rates = rates[rates != 0]
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    profile = len(excess) * (np.log(-rates / shapes) - shapes - 1)
    rate = np.average(rates, weights=np.exp(profile - profile.max()))
    shape = float(np.log1p(-rate * excess).mean())
    return shape, float(-shape / rate)
