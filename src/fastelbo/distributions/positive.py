"""Distributions on the positive numbers, besides those in `gamma.py` and `lifetimes.py`."""

import math
from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.numerics import (
    LOG_2,
    LOG_PI,
    clip_to_positive,
    log1mexp,
    log1p_square,
    log_probability,
)
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array
from fastelbo.distributions.real_line import log_normal_density
from fastelbo.graph.node import Shape


class PositiveDistribution(Distribution):
    """A distribution on the positive numbers whose formula also holds at zero."""

    support = constraints.positive
    _domain = constraints.nonnegative


class ConcentrationAndRate(Distribution):
    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.positive
    concentration: Array
    rate: Array

    def __init__(self, concentration: Any, rate: Any = 1.0) -> None:
        self._set_parameters(concentration=concentration, rate=rate)


class _HalfDistribution(PositiveDistribution):
    arg_constraints = {"scale": constraints.positive}
    _is_defined_outside = True
    scale: Array

    def __init__(self, scale: Any = 1.0) -> None:
        self._set_parameters(scale=scale)


class HalfNormal(_HalfDistribution):
    """The absolute value of Normal(0, scale).

    Examples
    --------
    >>> float(HalfNormal(1.0).log_prob(-1.0))
    -inf
    """

    def _compute_log_density(self, value: Array) -> Array:
        return log_normal_density(value, self.scale) + LOG_2

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        z = value / self.scale
        inner = special.erf(math.sqrt(0.5) * z)
        if upper:
            return np.where(z < 1, np.log1p(-inner), special.log_ndtr(-z) + LOG_2)
        return log_probability(inner, 2 * special.ndtr(-z))

    def _compute_quantile(self, q: Array) -> Array:
        return math.sqrt(2) * self.scale * special.erfinv(q)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self.scale * np.abs(rng.standard_normal(shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        return math.sqrt(2 / math.pi) * self.scale, (1 - 2 / math.pi) * np.square(self.scale)


class HalfCauchy(_HalfDistribution):
    """The absolute value of Cauchy(0, scale).

    Examples
    --------
    >>> float(HalfCauchy(5.0).cdf(5.0).round(4))
    0.5
    """

    def _compute_log_density(self, value: Array) -> Array:
        return -log1p_square(value / self.scale, value) - np.log(self.scale) + (LOG_2 - LOG_PI)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        below, above = (
            np.arctan2(value, self.scale) * (2 / math.pi),
            np.arctan2(self.scale, value) * (2 / math.pi),
        )
        return log_probability(above, below) if upper else log_probability(below, above)

    def _compute_quantile(self, q: Array) -> Array:
        return self.scale * np.sin(0.5 * math.pi * q) / np.sin(0.5 * math.pi * (1 - q))

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self.scale * np.abs(rng.standard_cauchy(shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        return math.inf, math.inf


class LogNormal(Distribution):
    """The exponential of Normal(loc, scale).

    Examples
    --------
    >>> float(LogNormal(0.0, 2.0).icdf(0.5))
    1.0
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.positive
    loc: Array
    scale: Array

    def __init__(self, loc: Any = 0.0, scale: Any = 1.0) -> None:
        self._set_parameters(loc=loc, scale=scale)

    def _compute_log_density(self, value: Array) -> Array:
        log = np.log(value)
        return log_normal_density(log - self.loc, self.scale) - log

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        z = (np.log(value) - self.loc) / self.scale
        return special.log_ndtr(-z if upper else z)

    def _compute_quantile(self, q: Array) -> Array:
        return np.exp(self.loc + self.scale * special.ndtri(q))

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.lognormal(self.loc, self.scale, shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        mean = np.exp(self.loc + 0.5 * np.square(self.scale))
        return mean, np.square(mean) * np.expm1(np.square(self.scale))


class Pareto(Distribution):
    """The Pareto distribution above `scale`, whose survival function is (scale / x) ** alpha.

    Examples
    --------
    >>> float(Pareto(2.0, 3.0).mean)
    3.0
    """

    arg_constraints = {"scale": constraints.positive, "alpha": constraints.positive}
    scale: Array
    alpha: Array

    def __init__(self, scale: Any, alpha: Any) -> None:
        self._set_parameters(scale=scale, alpha=alpha)

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.greater_than_eq(self.scale)

    def _compute_log_density(self, value: Array) -> Array:
        return -(self.alpha + 1) * self._compute_log_ratio(value) + (np.log(self.alpha) - np.log(self.scale))

    def _compute_log_ratio(self, value: Array) -> Array:
        excess = (value - self.scale) / self.scale
        return np.where(excess < 1, np.log1p(excess), np.log(value) - np.log(self.scale))

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        log_survival = -self.alpha * self._compute_log_ratio(value)
        return log_survival if upper else log1mexp(log_survival)

    def _compute_quantile(self, q: Array) -> Array:
        return self.scale * np.exp(-np.log1p(-q) / self.alpha)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return clip_to_positive(self._compute_quantile(rng.random(shape)))

    def _compute_moments(self) -> tuple[Array, Array]:
        a = self.alpha
        mean = np.where(a > 1, a * self.scale / (a - 1), np.inf)
        return mean, np.where(a > 2, np.square(mean) / (a * (a - 2)), np.inf)
