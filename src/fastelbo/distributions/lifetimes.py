"""Distributions of waiting times whose hazards have closed forms."""

from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.numerics import (
    clip_to_positive,
    is_not_one,
    log1mexp,
    log_cdf_from_log_hazard,
    multiply_log,
    to_real_array,
)
from fastelbo.distributions.positive import ConcentrationAndRate, PositiveDistribution
from fastelbo.distributions.range_analysis import Array
from fastelbo.graph.node import Shape


class Exponential(PositiveDistribution):
    """The exponential distribution with mean 1 / rate.

    Examples
    --------
    >>> float(Exponential(2.0).log_survival(3.0))
    -6.0
    """

    arg_constraints = {"rate": constraints.positive}
    _is_defined_outside = _has_simple_hazard = True
    rate: Array

    def __init__(self, rate: Any = 1.0) -> None:
        self._set_parameters(rate=rate)

    def _compute_log_density(self, value: Array) -> Array:
        return np.log(self.rate) - self.rate * value

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return -(self.rate * value) if upper else log_cdf_from_log_hazard(np.log(self.rate) + np.log(value))

    def _compute_log_right_censored(self, value: Array, censored: Array) -> Array:
        return multiply_log(1 - censored, np.log(self.rate)) - self.rate * value

    def _compute_quantile(self, q: Array) -> Array:
        return -np.log1p(-q) / self.rate

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.standard_exponential(shape) / self.rate

    def _compute_moments(self) -> tuple[Array, Array]:
        return 1 / self.rate, 1 / np.square(self.rate)


class Weibull(PositiveDistribution):
    """The Weibull distribution, whose survival function is exp(-(x / scale) ** concentration).

    Examples
    --------
    >>> float(Weibull(2.0, 3.0).log_survival(4.0).round(4))
    -8.0
    """

    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}
    _has_simple_hazard = True
    scale: Array
    concentration: Array

    def __init__(self, scale: Any, concentration: Any) -> None:
        self._set_parameters(scale=scale, concentration=concentration)

    def _is_singular(self, value: np.ndarray) -> Array:
        return (value == 0) & is_not_one(self.concentration)

    def _compute_log_density(self, value: Array) -> Array:
        return self._compute_log_right_censored(value, to_real_array(0.0))

    def _compute_log_right_censored(self, value: Array, censored: Array) -> Array:
        k, log_scale = self.concentration, np.log(self.scale)
        log_ratio = np.log(value) - log_scale
        log_hazard = multiply_log(k - 1, log_ratio) + (np.log(k) - log_scale)
        return multiply_log(1 - censored, log_hazard) - np.exp(k * log_ratio)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        log_hazard = self.concentration * (np.log(value) - np.log(self.scale))
        return -np.exp(log_hazard) if upper else log_cdf_from_log_hazard(log_hazard)

    def _compute_quantile(self, q: Array) -> Array:
        return self.scale * (-np.log1p(-q)) ** (1 / self.concentration)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return clip_to_positive(self.scale * rng.weibull(self.concentration, shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        x, n = 1 / self.concentration, np.arange(2, 14)
        first, second = special.gammaln(1 + x), special.gammaln(1 + 2 * x)
        # second - 2 first cancels for a large concentration. Its Taylor series (DLMF 5.7.3) does not.
        series = np.sum((2.0**n - 2) * special.zeta(n) / n * (-x[..., None]) ** n, axis=-1)
        mean = self.scale * np.exp(first)
        return mean, np.square(mean) * np.expm1(np.where(x < 0.02, series, second - 2 * first))


class Gompertz(ConcentrationAndRate):
    """The Gompertz distribution, whose survival function is exp(-concentration * expm1(rate * x)).

    Examples
    --------
    >>> float(Gompertz(1.0, 1.0).log_prob(0.0))
    0.0
    """

    _domain = constraints.nonnegative

    def _compute_log_density(self, value: Array) -> Array:
        age = self.rate * value
        return age - self.concentration * np.expm1(age) + (np.log(self.concentration) + np.log(self.rate))

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        log_survival = -self.concentration * np.expm1(self.rate * value)
        return log_survival if upper else log1mexp(log_survival)

    def _compute_quantile(self, q: Array) -> Array:
        return np.log1p(-np.log1p(-q) / self.concentration) / self.rate

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self._compute_quantile(rng.random(shape))
