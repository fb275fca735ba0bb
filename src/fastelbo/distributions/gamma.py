"""The gamma, chi-squared and inverse gamma distributions."""

from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.gamma_family import log_gamma_density
from fastelbo.distributions.numerics import (
    clip_to_positive,
    is_not_one,
    log_gammainc,
    log_gammaincc,
)
from fastelbo.distributions.positive import ConcentrationAndRate
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, has_exact_log
from fastelbo.graph.node import Shape


class Gamma(ConcentrationAndRate):
    """The gamma distribution with shape `concentration` and mean concentration / rate.

    Examples
    --------
    >>> float(Gamma(6.0, 2.0).mean)
    3.0
    """

    _domain = constraints.nonnegative

    def _is_singular(self, value: np.ndarray) -> Array:
        return (value == 0) & is_not_one(self.concentration)

    def _compute_log_density(self, value: Array) -> Array:
        log_rate, by_logs = np.log(self.rate), has_exact_log(self.rate) or has_exact_log(value)
        scaled, log_scaled = self.rate * value, log_rate + np.log(value)
        return log_gamma_density(self.concentration, scaled, log_scaled, by_logs) + log_rate

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return (log_gammaincc if upper else log_gammainc)(self.concentration, self.rate * value)

    def _compute_quantile(self, q: Array) -> Array:
        return special.gammaincinv(self.concentration, q) / self.rate

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return clip_to_positive(rng.standard_gamma(self.concentration, shape) / self.rate)

    def _compute_moments(self) -> tuple[Array, Array]:
        return self.concentration / self.rate, self.concentration / np.square(self.rate)


class Chi2(Gamma):
    """The chi-squared distribution with `df` degrees of freedom.

    Examples
    --------
    >>> float(Chi2(3.0).variance)
    6.0
    """

    arg_constraints = {"df": constraints.positive}
    rate = 0.5
    df: Array

    def __init__(self, df: Any) -> None:
        self._set_parameters(df=df)

    @derived_property
    def concentration(self) -> Array:
        return 0.5 * self.df


class InverseGamma(ConcentrationAndRate):
    """The reciprocal of Gamma(concentration, rate). SciPy calls this `rate` the scale.

    Examples
    --------
    >>> float(InverseGamma(3.0, 4.0).mean)
    2.0
    """

    def _compute_log_density(self, value: Array) -> Array:
        log, by_logs = np.log(value), has_exact_log(self.rate) or has_exact_log(value)
        log_ratio = np.log(self.rate) - log
        return log_gamma_density(self.concentration, self.rate / value, log_ratio, by_logs) + (
            log_ratio - log
        )

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return (log_gammainc if upper else log_gammaincc)(self.concentration, self.rate / value)

    def _compute_quantile(self, q: Array) -> Array:
        return self.rate / special.gammainccinv(self.concentration, q)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return clip_to_positive(self.rate / rng.standard_gamma(self.concentration, shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        a = self.concentration
        mean = np.where(a > 1, self.rate / (a - 1), np.inf)
        return mean, np.where(a > 2, np.square(mean) / (a - 2), np.inf)
