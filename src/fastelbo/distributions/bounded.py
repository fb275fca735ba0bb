"""Distributions on an interval, and the flat prior on any support."""

import math
from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.gamma_family import log_beta_density
from fastelbo.distributions.numerics import (
    bessel_gap,
    is_not_one,
    log1mexp,
    log_beta,
    log_betainc,
    log_betaincc,
    log_cdf_from_log_hazard,
    log_complement,
    log_probability,
    multiply_log,
)
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape


class Uniform(Distribution):
    """The uniform distribution from `low` to `high`, either of which may depend on latents.

    Examples
    --------
    >>> Uniform(0.0, 1.0).log_prob([0.5, 7.0])
    array([  0., -inf])
    """

    _is_defined_outside = True
    low: Array
    high: Array

    def __init__(self, low: Any = 0.0, high: Any = 1.0) -> None:
        self._set_parameters(low=low, high=high)

    @derived_property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"low": constraints.real, "high": constraints.greater_than(self.low)}

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    def _compute_log_density(self, value: Array) -> Array:
        return 0.0 - np.log(self.high - self.low)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        width = self.high - self.low
        below, above = (value - self.low) / width, (self.high - value) / width
        return log_probability(above, below) if upper else log_probability(below, above)

    def _compute_quantile(self, q: Array) -> Array:
        return self.low + q * (self.high - self.low)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self._compute_quantile(rng.random(shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        return 0.5 * (self.low + self.high), np.square(self.high - self.low) / 12


class LogUniform(Uniform):
    """The distribution from `low` to `high` whose log is uniform.

    Examples
    --------
    >>> float(LogUniform(1.0, 100.0).icdf(0.5).round(4))
    10.0
    """

    _is_defined_outside = False

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__(low, high)

    @derived_property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"low": constraints.positive, "high": constraints.greater_than(self.low)}

    @derived_property
    def _log_width(self) -> Array:
        return np.log(self.high) - np.log(self.low)

    def _compute_log_density(self, value: Array) -> Array:
        return -np.log(value) - np.log(self._log_width)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return Uniform(np.log(self.low), np.log(self.high))._compute_log_tail(np.log(value), upper)

    def _compute_quantile(self, q: Array) -> Array:
        return np.minimum(self.low * np.exp(q * self._log_width), self.high)

    def _compute_moments(self) -> tuple[Array, Array]:
        mean = (self.high - self.low) / self._log_width
        return mean, mean * (0.5 * (self.high + self.low) - mean)


class ImproperUniform(Distribution):
    """A log density of zero on `support`: a flat prior, or a latent whose density `factor` gives.

    Examples
    --------
    >>> float(ImproperUniform(constraints.positive, (), (2,)).log_prob([1.0, 2.0]))
    0.0
    """

    is_proper = False
    _is_defined_outside = True

    def __init__(self, support: constraints.Constraint, batch_shape: Any = (), event_shape: Any = ()) -> None:
        super().__init__(batch_shape, event_shape)
        if not isinstance(support, constraints.Constraint):
            raise TypeError(f"support must be one of fastelbo.distributions.constraints, but got {support!r}")
        extra = self.event_dim - support.event_dim
        if extra < 0:
            raise ModelError(
                f"the support {support} has {support.event_dim} axes, but event_shape is {self.event_shape}"
            )
        self.support = constraints.independent(support, extra) if extra else support

    def _compute_log_density(self, value: Array) -> Array:
        return 0.0

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        raise ModelError("ImproperUniform has infinite mass, so it cannot be drawn from")


class _UnitIntervalFamily(Distribution):
    """A distribution on [0, 1] with one shape for the power of its density at each end."""

    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}
    support = constraints.unit_interval
    concentration1: Array
    concentration0: Array

    def __init__(self, concentration1: Any, concentration0: Any) -> None:
        self._set_parameters(concentration1=concentration1, concentration0=concentration0)

    def _is_singular(self, value: np.ndarray) -> Array:
        return (value == 0) & is_not_one(self.concentration1) | (value == 1) & is_not_one(self.concentration0)


def _clip_to_open_unit_interval(draws: np.ndarray) -> np.ndarray:
    """Clip `draws` away from 0 and 1, where the log density may not be finite."""
    return np.clip(draws, np.finfo(float).tiny, np.nextafter(1, 0))


class Beta(_UnitIntervalFamily):
    """The beta distribution with mean concentration1 / (concentration1 + concentration0).

    Examples
    --------
    >>> float(Beta(1.0, 8.0).log_prob(0.0).round(6))
    2.079442
    """

    def _compute_log_density(self, value: Array) -> Array:
        a, b, concrete_value = self.concentration1, self.concentration0, None if is_traced(value) else value
        return log_beta_density(a, b, np.log(value), log_complement(value), concrete_value)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return (log_betaincc if upper else log_betainc)(self.concentration1, self.concentration0, value)

    def _compute_quantile(self, q: Array) -> Array:
        return special.betaincinv(self.concentration1, self.concentration0, q)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return _clip_to_open_unit_interval(rng.beta(self.concentration1, self.concentration0, shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        a, b = self.concentration1, self.concentration0
        return a / (a + b), a / (a + b) * b / (a + b) / (a + b + 1)


class BetaProportion(Beta):
    """The beta distribution by its `mean` and the sum of its two shapes, `concentration`.

    Examples
    --------
    >>> float(BetaProportion(0.25, 8.0).concentration1)
    2.0
    """

    arg_constraints = {"_mean": constraints.open_interval(0.0, 1.0), "concentration": constraints.positive}
    _mean: Array
    concentration: Array

    def __init__(self, mean: Any, concentration: Any) -> None:
        self._set_parameters(_mean=mean, concentration=concentration)

    @derived_property
    def concentration1(self) -> Array:
        return self._mean * self.concentration

    @derived_property
    def concentration0(self) -> Array:
        return (1 - self._mean) * self.concentration


class Kumaraswamy(_UnitIntervalFamily):
    """The distribution on [0, 1] with survival function (1 - x ** concentration1) ** concentration0.

    Examples
    --------
    >>> float(Kumaraswamy(2.0, 1.0).cdf(0.5).round(4))
    0.25
    """

    def _compute_log_density(self, value: Array) -> Array:
        a, b, log = self.concentration1, self.concentration0, np.log(value)
        return multiply_log(a - 1, log) + multiply_log(b - 1, log1mexp(a * log)) + (np.log(a) + np.log(b))

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        log_power = self.concentration1 * np.log(value)
        if upper:
            return self.concentration0 * log1mexp(log_power)
        log_hazard = np.where(log_power < -40.0, log_power, np.log(-log1mexp(log_power)))
        return log_cdf_from_log_hazard(np.log(self.concentration0) + log_hazard)

    def _compute_quantile(self, q: Array) -> Array:
        return np.exp(log1mexp(np.log1p(-q) / self.concentration0) / self.concentration1)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return _clip_to_open_unit_interval(self._compute_quantile(rng.random(shape)))

    def _compute_moments(self) -> tuple[Array, Array]:
        a, b = self.concentration1, self.concentration0
        first, second = (np.log(b) + log_beta(1 + n / a, b) for n in (1, 2))
        return np.exp(first), np.exp(2 * first) * np.expm1(second - 2 * first)


class VonMises(Distribution):
    """The von Mises distribution of angles in [-pi, pi]. Its moments are the circular ones.

    Examples
    --------
    >>> float(VonMises(0.0, 0.0).log_prob(1.0).round(4))
    -1.8379
    """

    arg_constraints = {"loc": constraints.real, "concentration": constraints.nonnegative}
    support = constraints.circular
    _is_defined_outside = True
    loc: Array
    concentration: Array

    def __init__(self, loc: Any, concentration: Any) -> None:
        self._set_parameters(loc=loc, concentration=concentration)

    def _compute_log_density(self, value: Array) -> Array:
        # cos(d) - 1 would cancel near the mode, where a large concentration puts all the mass.
        haversine = np.square(np.sin(0.5 * (value - self.loc)))
        return (-2 * self.concentration) * haversine - np.log(2 * math.pi * special.i0e(self.concentration))

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return _wrap_angle(self.loc + rng.vonmises(0.0, self.concentration, shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        return _wrap_angle(self.loc), bessel_gap(self.concentration) / special.i0e(self.concentration)


def _wrap_angle(angle: Array) -> Array:
    return angle - 2 * math.pi * np.rint(angle / (2 * math.pi))
