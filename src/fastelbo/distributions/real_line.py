"""Distributions on the whole real line, each with a location and a scale."""

import math
from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.numerics import (
    LOG_2,
    LOG_PI,
    LOG_SQRT_2PI,
    log1mexp,
    log1p_square,
    log_cdf_from_log_hazard,
    log_ndtr_difference,
    log_stdtr,
    log_student_constant,
    softplus,
)
from fastelbo.distributions.range_analysis import Array
from fastelbo.graph.node import Shape


class LocationScale(Distribution):
    """loc + scale * Z. A subclass describes the standard variable Z."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    is_symmetric = True
    loc: Array
    scale: Array
    _standard_moments: Any

    def __init__(self, loc: Any = 0.0, scale: Any = 1.0) -> None:
        self._set_parameters(loc=loc, scale=scale)

    def _standardise_value(self, value: Array) -> Array:
        return (value - self.loc) / self.scale

    def _compute_standard_log_cdf(self, z: Array) -> Array:
        raise NotImplementedError

    def _compute_standard_quantile(self, q: Array) -> Array:
        raise NotImplementedError

    def _draw_standard_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        raise NotImplementedError

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return self._compute_standard_log_cdf(
            (self.loc - value) / self.scale if upper else self._standardise_value(value)
        )

    def _compute_quantile(self, q: Array) -> Array:
        return self.loc + self.scale * self._compute_standard_quantile(q)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self.loc + self.scale * self._draw_standard_samples(rng, shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        mean, variance = self._standard_moments
        return self.loc + self.scale * mean, np.square(self.scale) * variance


def log_normal_density(deviation: Array, scale: Array) -> Array:
    """The normal log density, in the form that the compiler reduces to sufficient statistics."""
    return -0.5 * np.square(deviation / scale) - np.log(scale) - LOG_SQRT_2PI


class Normal(LocationScale):
    """The normal distribution with mean `loc` and standard deviation `scale`.

    Examples
    --------
    >>> float(Normal(0.0, 2.0).log_prob(1.0).round(4))
    -1.7371
    """

    _standard_moments = (0.0, 1.0)

    def _compute_log_density(self, value: Array) -> Array:
        return log_normal_density(value - self.loc, self.scale)

    def _compute_standard_log_cdf(self, z: Array) -> Array:
        return special.log_ndtr(z)

    def _compute_log_mass(self, low: Array, high: Array) -> Array:
        return log_ndtr_difference(self._standardise_value(low), self._standardise_value(high))

    def _compute_standard_quantile(self, q: Array) -> Array:
        return special.ndtri(q)

    def _draw_standard_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.standard_normal(shape)


class StudentT(LocationScale):
    """Student's t distribution with `df` degrees of freedom.

    Examples
    --------
    >>> float(StudentT(4.0, 0.0, 3.0).variance)
    18.0
    """

    arg_constraints = {"df": constraints.positive, **LocationScale.arg_constraints}
    df: Array

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0) -> None:
        self._set_parameters(df=df, loc=loc, scale=scale)

    def _compute_log_density(self, value: Array) -> Array:
        decay = log1p_square((value - self.loc) / (self.scale * np.sqrt(self.df)), value)
        return (-0.5 * (self.df + 1)) * decay - np.log(self.scale) + log_student_constant(self.df, 1)

    def _compute_standard_log_cdf(self, z: Array) -> Array:
        return log_stdtr(self.df, z)

    def _compute_standard_quantile(self, q: Array) -> Array:
        return np.where(q == 0, -np.inf, special.stdtrit(self.df, q))

    def _draw_standard_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.standard_t(self.df, shape)

    @property
    def _standard_moments(self) -> tuple[Array, Array]:
        return compute_student_moments(self.df)


def compute_student_moments(df: Array) -> tuple[Array, Array]:
    return np.where(df > 1, 0.0, np.nan), np.where(df > 2, df / (df - 2), np.where(df > 1, np.inf, np.nan))


class Cauchy(LocationScale):
    """The Cauchy distribution with median `loc` and half width `scale`.

    Examples
    --------
    >>> float(Cauchy(0.0, 2.0).cdf(2.0).round(4))
    0.75
    """

    _standard_moments = (math.nan, math.nan)

    def _compute_log_density(self, value: Array) -> Array:
        return -log1p_square(self._standardise_value(value), value) - np.log(self.scale) - LOG_PI

    def _compute_standard_log_cdf(self, z: Array) -> Array:
        tail = np.arctan2(1.0, np.where(z < 0, -z, z)) / math.pi  # abs is not differentiable at zero
        return np.where(z < 0, np.log(tail), np.log1p(-tail))

    def _compute_standard_quantile(self, q: Array) -> Array:
        return np.sin(math.pi * (q - 0.5)) / np.sin(math.pi * np.minimum(q, 1 - q))

    def _draw_standard_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.standard_cauchy(shape)


class Laplace(LocationScale):
    """The double exponential distribution, with density exp(-|x - loc| / scale) / (2 scale).

    Examples
    --------
    >>> float(Laplace(0.0, 0.5).log_prob(1.0))
    -2.0
    """

    _standard_moments = (0.0, 2.0)

    def _compute_log_density(self, value: Array) -> Array:
        return -np.abs(value - self.loc) / self.scale - np.log(self.scale) - LOG_2

    def _compute_standard_log_cdf(self, z: Array) -> Array:
        return np.where(z < 0, z - LOG_2, np.log1p(-0.5 * np.exp(-z)))

    def _compute_standard_quantile(self, q: Array) -> Array:
        return np.where(q < 0.5, np.log(2 * q), -np.log(2 - 2 * q))

    def _draw_standard_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.laplace(size=shape)


class AsymmetricLaplace(LocationScale):
    """Exponential tails about `loc`, of scale * asymmetry on the left and scale / asymmetry on the right.

    Examples
    --------
    >>> float(AsymmetricLaplace(0.0, 1.0, 2.0).cdf(0.0).round(4))
    0.8
    """

    arg_constraints = {**LocationScale.arg_constraints, "asymmetry": constraints.positive}
    is_symmetric = False
    asymmetry: Array

    def __init__(self, loc: Any = 0.0, scale: Any = 1.0, asymmetry: Any = 1.0) -> None:
        self._set_parameters(loc=loc, scale=scale, asymmetry=asymmetry)

    def _get_tail_rates(self) -> tuple[Array, Array]:
        """Return the decay rates of the standardised density's left and right tails."""
        return 1 / self.asymmetry, self.asymmetry

    def _compute_log_tail_masses(self) -> tuple[Array, Array]:
        """Return the logs of the mass to the left and to the right."""
        left, right = self._get_tail_rates()
        return -np.log1p(left / right), -np.log1p(right / left)

    def _compute_log_density(self, value: Array) -> Array:
        (left, right), deviation = self._get_tail_rates(), value - self.loc
        loss = np.where(deviation < 0, -left, right) * deviation
        return -loss / self.scale - np.log(self.scale) - np.log(1 / left + 1 / right)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        (left, right), (log_left, log_right), z = (
            self._get_tail_rates(),
            self._compute_log_tail_masses(),
            self._standardise_value(value),
        )
        outer = np.where(z < 0, log_left + left * z, log_right - right * z)
        return np.where((z < 0) == upper, log1mexp(outer), outer)

    def _compute_standard_quantile(self, q: Array) -> Array:
        (left, right), (log_left, log_right) = self._get_tail_rates(), self._compute_log_tail_masses()
        return np.where(
            np.log(q) < log_left, (np.log(q) - log_left) / left, (log_right - np.log1p(-q)) / right
        )

    def _draw_standard_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        left, right = self._get_tail_rates()
        return rng.standard_exponential(shape) / right - rng.standard_exponential(shape) / left

    @property
    def _standard_moments(self) -> tuple[Array, Array]:
        left, right = self._get_tail_rates()
        return 1 / right - 1 / left, 1 / np.square(left) + 1 / np.square(right)


class AsymmetricLaplaceQuantile(AsymmetricLaplace):
    """The likelihood of quantile regression: a fraction `quantile` of the mass lies below `loc`.

    Examples
    --------
    >>> float(AsymmetricLaplaceQuantile(3.0, 1.0, 0.9).cdf(3.0).round(4))
    0.9
    """

    arg_constraints = {**LocationScale.arg_constraints, "quantile": constraints.open_interval(0.0, 1.0)}
    quantile: Array

    def __init__(self, loc: Any = 0.0, scale: Any = 1.0, quantile: Any = 0.5) -> None:
        self._set_parameters(loc=loc, scale=scale, quantile=quantile)

    def _get_tail_rates(self) -> tuple[Array, Array]:
        return 1 - self.quantile, self.quantile


class SoftLaplace(LocationScale):
    """The hyperbolic secant distribution, which has Laplace's tails and a smooth peak.

    Examples
    --------
    >>> float(np.exp(SoftLaplace(0.0, 1.0).log_prob(0.0)).round(4))
    0.3183
    """

    _standard_moments = (0.0, math.pi**2 / 4)

    def _compute_log_density(self, value: Array) -> Array:
        z = self._standardise_value(value)
        return z - softplus(2 * z) - np.log(self.scale) + (LOG_2 - LOG_PI)

    def _compute_standard_log_cdf(self, z: Array) -> Array:
        tail = np.arctan(np.exp(np.where(z < 0, z, -z))) * (2 / math.pi)
        return np.where(z < -40, z + (LOG_2 - LOG_PI), np.where(z < 0, np.log(tail), np.log1p(-tail)))

    def _compute_standard_quantile(self, q: Array) -> Array:
        return np.log(np.sin(0.5 * math.pi * q)) - np.log(np.sin(0.5 * math.pi * (1 - q)))

    def _draw_standard_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return np.log(np.abs(rng.standard_cauchy(shape)))


class Logistic(LocationScale):
    """The logistic distribution, whose CDF is expit((x - loc) / scale).

    Examples
    --------
    >>> float(Logistic().log_survival(800.0))
    -800.0
    """

    _standard_moments = (0.0, math.pi**2 / 3)

    def _compute_log_density(self, value: Array) -> Array:
        z = self._standardise_value(value)
        return z - 2 * softplus(z) - np.log(self.scale)

    def _compute_standard_log_cdf(self, z: Array) -> Array:
        return -softplus(-z)

    def _compute_standard_quantile(self, q: Array) -> Array:
        return special.logit(q)

    def _draw_standard_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.logistic(size=shape)


class Gumbel(LocationScale):
    """The Gumbel distribution of maxima, whose CDF is exp(-exp(-(x - loc) / scale)).

    Examples
    --------
    >>> float(Gumbel().log_cdf(0.0))
    -1.0
    """

    is_symmetric = False
    _standard_moments = (np.euler_gamma, math.pi**2 / 6)

    def _compute_log_density(self, value: Array) -> Array:
        z = self._standardise_value(value)
        return -z - np.exp(-z) - np.log(self.scale)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        z = self._standardise_value(value)
        return log_cdf_from_log_hazard(-z) if upper else -np.exp(-z)

    def _compute_standard_quantile(self, q: Array) -> Array:
        return -np.log(-np.log(q))

    def _draw_standard_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.gumbel(size=shape)
