"""Distributions of successes in trials."""

from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.concentration_sums import sum_concentration_pair
from fastelbo.distributions.gamma_family import is_moderate, log_beta_density
from fastelbo.distributions.numerics import (
    log1mexp,
    log_beta,
    log_betainc,
    log_betaincc,
    log_complement,
    log_rising,
    multiply_log,
    softplus,
    to_counts,
)
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import (
    Array,
    find_op_argument,
    has_exact_log,
    is_provably_finite,
    is_traced,
)
from fastelbo.distributions.validation import compute_range_barrier, require_exactly_one
from fastelbo.graph.node import Shape
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.special import ndtr


class TrialDistribution(Distribution):
    """A distribution with a probability that is given as either `probs` or `logits`."""

    _probs_constraint = constraints.unit_interval
    _logits_constraint: constraints.Constraint = constraints.extended_real

    def _set_trial_parameters(
        self, probs: Any, logits: Any, **others: tuple[Any, constraints.Constraint]
    ) -> None:
        name, value = require_exactly_one(self, probs=probs, logits=logits)
        others[name] = value, self._probs_constraint if name == "probs" else self._logits_constraint
        self.arg_constraints = {name: constraint for name, (_, constraint) in others.items()}
        self._set_parameters(**{name: value for name, (value, _) in others.items()})

    @derived_property
    def probs(self) -> Array:
        return special.expit(self.logits)

    @derived_property
    def logits(self) -> Array:
        exact = self._exact_logits
        return np.log(self.probs) - log_complement(self.probs) if exact is None else exact

    @derived_property
    def _exact_logits(self) -> Array | None:
        """The logits, if they were given, whether as such or inside an expit."""
        return self.logits if "logits" in self.arg_constraints else find_op_argument(ew.expit, self.probs)

    def _compute_log_probabilities(self) -> tuple[Array, Array]:
        """Return the logs of the probability and of its complement."""
        if (logits := self._exact_logits) is not None:
            return -softplus(-logits), -softplus(logits)
        return np.log(self.probs), log_complement(self.probs)

    def _compute_log_prob(self, value: Array) -> Array:
        return super()._compute_log_prob(value) + self._compute_barrier()

    def _compute_barrier(self) -> Array:
        return compute_range_barrier(self.probs, 1.0) if "probs" in self.arg_constraints else 0.0


class Bernoulli(TrialDistribution):
    """1 with probability `probs`, or expit(`logits`), and otherwise 0.

    Examples
    --------
    >>> float(Bernoulli(logits=800.0).log_prob(0))
    -800.0
    """

    support = constraints.boolean

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        self._set_trial_parameters(probs, logits)

    def _compute_log_density(self, value: Array) -> Array:
        if (logits := self._exact_logits) is not None:
            return -softplus((1 - 2 * value) * logits)
        if (probits := find_op_argument(ndtr, self.probs)) is not None:
            return special.log_ndtr((2 * value - 1) * probits)
        if is_traced(self.probs) and not (has_exact_log(self.probs) or has_exact_log(1 - self.probs)):
            return np.log((1 - value) + (2 * value - 1) * self.probs)
        return np.where(value != 0, *self._compute_log_probabilities())

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return self._compute_log_probabilities()[not upper]

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return (rng.random(shape) < self.probs).astype(np.int64)

    def _compute_moments(self) -> tuple[Array, Array]:
        return self.probs, np.exp(sum(self._compute_log_probabilities()))


def _log_choose(n: Array, k: Array) -> Array:
    return -log_beta(k + 1, n - k + 1) - np.log1p(n)


def _log_binomial_mass(n: Array, k: Array, log_p: Array, log_q: Array) -> Array:
    return log_beta_density(k + 1, n - k + 1, log_p, log_q) - np.log1p(n)


class Binomial(TrialDistribution):
    """The number of successes in `total_count` trials, each with `probs` or `logits`.

    Examples
    --------
    >>> float(Binomial(10, probs=0.5).mean)
    5.0
    """

    total_count: Array

    def __init__(self, total_count: Any = 1, probs: Any = None, logits: Any = None) -> None:
        self._set_trial_parameters(probs, logits, total_count=(total_count, constraints.nonnegative_integer))

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    def _compute_log_density(self, value: Array) -> Array:
        n, logits = self.total_count, self._exact_logits
        if is_moderate(n) and is_traced(logits) and is_provably_finite(logits):
            return value * logits - n * softplus(logits) + _log_choose(n, value)
        return _log_binomial_mass(n, value, *self._compute_log_probabilities())

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return log_beta_tail(
            value + 1, self.total_count - value, *self._compute_log_probabilities(), upper=not upper
        )

    def _compute_log_nonzero_mass(self) -> Array:
        return log1mexp(self.total_count * self._compute_log_probabilities()[1])

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.binomial(self.total_count.astype(np.int64), self.probs, shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        return self.total_count * self.probs, self.total_count * np.exp(
            sum(self._compute_log_probabilities())
        )


def log_beta_tail(a: Array, b: Array, log_x: Array, log_one_minus_x: Array, upper: bool) -> Array:
    """A log tail of Beta(a, b), computed from the smaller of x and 1 - x for full precision."""
    swap = log_x > log_one_minus_x
    near = np.where(swap, b, a), np.where(swap, a, b), np.exp(np.where(swap, log_one_minus_x, log_x))
    return np.where(swap != upper, log_betaincc(*near), log_betainc(*near))


class BetaBinomial(Distribution):
    """Binomial(`total_count`, p) with p drawn from Beta(`concentration1`, `concentration0`).

    Examples
    --------
    >>> np.exp(BetaBinomial(1.0, 1.0, 3).log_prob([0, 1, 2, 3])).round(4)
    array([0.25, 0.25, 0.25, 0.25])
    """

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
        "total_count": constraints.nonnegative_integer,
    }
    concentration1: Array
    concentration0: Array
    total_count: Array

    def __init__(self, concentration1: Any, concentration0: Any, total_count: Any = 1) -> None:
        self._set_parameters(
            concentration1=concentration1, concentration0=concentration0, total_count=total_count
        )

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    def _compute_log_density(self, value: Array) -> Array:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        if is_moderate(n):
            by_outcome = log_rising(a, value) + log_rising(b, n - value)
            return by_outcome - log_rising(sum_concentration_pair(a, b), n) + _log_choose(n, value)
        # Likelihood times prior over posterior, at any p. At the posterior's mean none of them is large.
        after = a + value, b + (n - value)
        logs = -np.log1p(after[1] / after[0]), -np.log1p(after[0] / after[1])
        return (
            _log_binomial_mass(n, value, *logs)
            + log_beta_density(a, b, *logs)
            - log_beta_density(*after, *logs)
        )

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        probs = rng.beta(self.concentration1, self.concentration0, shape)
        return rng.binomial(self.total_count.astype(np.int64), probs, shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        mean = n * a / (a + b)
        return mean, mean * b / (a + b) * (a + b + n) / (a + b + 1)


class Geometric(TrialDistribution):
    """The number of failures before the first success, in trials with `probs` or `logits`.

    Examples
    --------
    >>> float(Geometric(0.25).mean.round(4))
    3.0
    """

    support = constraints.nonnegative_integer
    _probs_constraint = constraints.Range(0.0, 1.0, open_below=True)
    _logits_constraint = constraints.real

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        self._set_trial_parameters(probs, logits)

    def _compute_log_density(self, value: Array) -> Array:
        log_p, log_q = self._compute_log_probabilities()
        return multiply_log(value, log_q) + log_p

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        log_survival = (value + 1) * self._compute_log_probabilities()[1]
        return log_survival if upper else log1mexp(log_survival)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return to_counts(np.floor(rng.standard_exponential(shape) / -self._compute_log_probabilities()[1]))

    def _compute_moments(self) -> tuple[Array, Array]:
        mean = np.exp(-self.logits)
        return mean, mean * (1 + mean)
