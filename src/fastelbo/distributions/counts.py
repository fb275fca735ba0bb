"""Distributions of counts with no upper limit."""

from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.gamma_family import is_moderate, log_beta_density, log_gamma_density
from fastelbo.distributions.numerics import (
    log1mexp,
    log_cdf_from_log_hazard,
    log_gammainc,
    log_gammaincc,
    log_rising,
    multiply_log,
    softplus,
    to_counts,
)
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, has_exact_log, is_same
from fastelbo.distributions.trials import TrialDistribution, log_beta_tail
from fastelbo.distributions.validation import compute_range_barrier
from fastelbo.graph.node import Shape

# NumPy rejects rates near 2^63. Above this rate, the normal approximation is exact to rounding.
_MIN_NORMAL_APPROXIMATION_RATE = 1e18


def _draw_poisson(rng: np.random.Generator, rate: np.ndarray, shape: Shape) -> np.ndarray:
    draws = rng.poisson(np.minimum(rate, _MIN_NORMAL_APPROXIMATION_RATE), shape)
    if np.all(rate <= _MIN_NORMAL_APPROXIMATION_RATE):
        return draws
    normal = rate * (1 + rng.standard_normal(shape) / np.sqrt(rate))
    return to_counts(np.where(rate <= _MIN_NORMAL_APPROXIMATION_RATE, draws, normal))


class Poisson(Distribution):
    """The Poisson distribution with mean `rate`. `is_sparse` is accepted, and changes nothing.

    Examples
    --------
    >>> float(Poisson(1e9).log_prob(1e9).round(6))
    -11.280571
    """

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    rate: Array

    def __init__(self, rate: Any, *, is_sparse: bool = False) -> None:
        self._set_parameters(rate=rate)

    def _compute_log_density(self, value: Array) -> Array:
        rate = self.rate
        return log_gamma_density(
            value + 1, rate, np.log(rate), by_logs=has_exact_log(rate)
        ) + compute_range_barrier(rate)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        if is_same(value, 0.0):  # fast path for zero-truncated counts
            return self._compute_log_nonzero_mass() if upper else -self.rate
        return (log_gammainc if upper else log_gammaincc)(value + 1, self.rate)

    def _compute_log_nonzero_mass(self) -> Array:
        return log_cdf_from_log_hazard(np.log(self.rate))

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return _draw_poisson(rng, self.rate, shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        return self.rate, self.rate


class _OverdispersedPoisson(Distribution):
    """The negative binomial distribution."""

    support = constraints.nonnegative_integer
    concentration: Array
    _logits: Array  # the log of the mean over the concentration

    def _compute_log_density(self, value: Array) -> Array:
        r, logits = self.concentration, self._logits
        if is_moderate(value):
            by_count = log_rising(r, value) - special.gammaln(value + 1)
            return multiply_log(value, logits) - (value + r) * softplus(logits) + by_count
        log_p = -softplus(logits)
        return log_beta_density(r, value + 1, log_p, -softplus(-logits)) + log_p - np.log(r + value)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        logits = self._logits
        if is_same(value, 0.0):  # fast path for zero-truncated counts
            return self._compute_log_nonzero_mass() if upper else self._compute_log_density(value)
        return log_beta_tail(self.concentration, value + 1, -softplus(logits), -softplus(-logits), upper)

    def _compute_log_nonzero_mass(self) -> Array:
        r, logits = self.concentration, self._logits
        # Where the softplus underflows, P(X > 0) equals the mean.
        return np.where(logits < -700.0, np.log(r) + logits, log1mexp(-(r * softplus(logits))))

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return _draw_poisson(rng, rng.standard_gamma(self.concentration, shape) * np.exp(self._logits), shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        excess = np.exp(self._logits)
        mean = self.concentration * excess
        return mean, mean * (1 + excess)


class NegativeBinomial2(_OverdispersedPoisson):
    """The negative binomial distribution with variance mean + mean ** 2 / concentration.

    Examples
    --------
    >>> float(NegativeBinomial2(np.exp(4.0), 6e16).log_prob(39).round(6))
    -5.22991
    """

    arg_constraints = {"_mean": constraints.nonnegative, "concentration": constraints.positive}
    _mean: Array

    def __init__(self, mean: Any, concentration: Any) -> None:
        self._set_parameters(_mean=mean, concentration=concentration)

    @derived_property
    def _logits(self) -> Array:
        return np.log(self._mean) - np.log(self.concentration)


class GammaPoisson(_OverdispersedPoisson):
    """Poisson with a rate drawn from Gamma(`concentration`, `rate`).

    Examples
    --------
    >>> float(GammaPoisson(6.0, 2.0).mean.round(4))
    3.0
    """

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    rate: Array

    def __init__(self, concentration: Any, rate: Any = 1.0) -> None:
        self._set_parameters(concentration=concentration, rate=rate)

    @derived_property
    def _logits(self) -> Array:
        return -np.log(self.rate)


class NegativeBinomial(TrialDistribution, _OverdispersedPoisson):
    """The number of successes before `total_count` failures, in trials with `probs` or `logits`.

    Examples
    --------
    >>> float(NegativeBinomial(2.0, probs=0.75).mean.round(4))
    6.0
    """

    _probs_constraint = constraints.Range(0.0, 1.0, open_above=True)
    _logits_constraint = constraints.real
    total_count: Array

    def __init__(self, total_count: Any, probs: Any = None, logits: Any = None) -> None:
        self._set_trial_parameters(probs, logits, total_count=(total_count, constraints.positive))

    @derived_property
    def concentration(self) -> Array:
        return self.total_count

    @derived_property
    def _logits(self) -> Array:
        return self.logits
