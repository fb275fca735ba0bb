"""Distributions over categories, their counts and their probabilities. Categories count from 0."""

from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.concentration_sums import sum_concentrations
from fastelbo.distributions.gamma_family import is_moderate, log_dirichlet_density
from fastelbo.distributions.numerics import (
    is_not_one,
    log1mexp,
    log_rising,
    logsumexp,
    pad_last_axis,
    softplus,
)
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.distributions.validation import require_exactly_one
from fastelbo.graph.discrete.labels import is_discrete_valued
from fastelbo.graph.node import Shape


def _gather_last_axis(table: Array, index: Array) -> Array:
    """Return table[..., index], broadcasting the index against the table's other axes."""
    index = index[..., None]
    # A gather index cannot depend on a continuous latent.
    if is_traced(index) and not is_discrete_valued(index.node):
        return np.sum(np.where(index == np.arange(table.shape[-1]), table, 0.0), axis=-1)
    ndim = max(table.ndim, index.ndim)
    table, index = (np.reshape(x, (1,) * (ndim - x.ndim) + x.shape) for x in (table, index))
    return np.take_along_axis(table, index.astype(np.int64), axis=-1)[..., 0]


class _CategoricalFamily(Distribution):
    """A distribution with category probabilities that are given as either `probs` or `logits`."""

    def _set_category_parameters(self, probs: Any, logits: Any, **counts: Any) -> None:
        name, value = require_exactly_one(self, probs=probs, logits=logits)
        self.arg_constraints = {name: constraints.simplex if name == "probs" else constraints.log_weights}
        self.arg_constraints.update(dict.fromkeys(counts, constraints.nonnegative_integer))
        self._set_parameters(**{name: value}, **counts)
        self._category_count = getattr(self, name).shape[-1]

    @derived_property
    def probs(self) -> Array:
        return np.exp(self.log_probs)

    @derived_property
    def logits(self) -> Array:
        return self.log_probs

    @derived_property
    def log_probs(self) -> Array:
        """The log probability of each category."""
        if "probs" in self.arg_constraints:
            return np.log(self.probs)
        return self.logits - logsumexp(self.logits)[..., None]


class Categorical(_CategoricalFamily):
    """A category, by `probs` that sum to 1 along the last axis, or by unnormalised `logits`.

    Examples
    --------
    >>> np.exp(Categorical(logits=[0.0, 0.0, np.log(2)]).log_prob([0, 2])).round(4)
    array([0.25, 0.5 ])
    """

    def __init__(self, probs: Any = None, logits: Any = None) -> None:
        self._set_category_parameters(probs, logits)

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._category_count - 1)

    def _compute_log_density(self, value: Array) -> Array:
        if "probs" in self.arg_constraints:
            return np.log(_gather_last_axis(self.probs, value))
        return _gather_last_axis(self.logits, value) - logsumexp(self.logits)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        totals = np.cumsum(self.probs, axis=-1)
        target = rng.random(shape) * totals[..., -1]
        # A binary search for all draws at once, so that memory does not grow with the categories.
        low, high = np.zeros(shape, np.int64), np.full(shape, self._category_count - 1)
        for _ in range(self._category_count.bit_length()):
            middle = (low + high) // 2
            is_past = _gather_last_axis(totals, middle) <= target
            low, high = np.where(is_past, middle + 1, low), np.where(is_past, high, middle)
        return high

    def _compute_moments(self) -> tuple[Array, Array]:
        values, probs = np.arange(self._category_count), self.probs
        mean = np.sum(probs * values, axis=-1)
        return mean, np.sum(probs * np.square(values - mean[..., None]), axis=-1)


class OrderedLogistic(Categorical):
    """An ordered category y, with P(y <= k) = expit(cutpoints[k] - predictor).

    Examples
    --------
    >>> OrderedLogistic(0.0, [-1.0, 0.0]).probs.round(4)
    array([0.2689, 0.2311, 0.5   ])
    """

    arg_constraints = {"predictor": constraints.real, "cutpoints": constraints.ordered_vector}
    predictor: Array
    cutpoints: Array

    def __init__(self, predictor: Any, cutpoints: Any) -> None:
        self._set_parameters(predictor=predictor, cutpoints=cutpoints)
        self._category_count = self.cutpoints.shape[-1] + 1

    def _get_interval_bounds(self) -> tuple[Array, Array]:
        """Return the cutpoints below and above each category."""
        return pad_last_axis(self.cutpoints, before=-np.inf), pad_last_axis(self.cutpoints, after=np.inf)

    @staticmethod
    def _compute_log_interval_mass(predictor: Array, below: Array, above: Array, log_gap: Array) -> Array:
        """`log_gap` is log(1 - exp(below - above)), which depends only on the cutpoints."""
        return log_gap - softplus(below - predictor) - softplus(predictor - above)

    @derived_property
    def log_probs(self) -> Array:
        below, above = self._get_interval_bounds()
        return self._compute_log_interval_mass(
            self.predictor[..., None], below, above, log1mexp(below - above)
        )

    def _compute_log_density(self, value: Array) -> Array:
        lows, highs = self._get_interval_bounds()
        below, above = _gather_last_axis(lows, value), _gather_last_axis(highs, value)
        log_gap = (
            _gather_last_axis(log1mexp(lows - highs), value)
            if lows.size < below.size
            else log1mexp(below - above)
        )
        return self._compute_log_interval_mass(self.predictor, below, above, log_gap)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        logits = _gather_last_axis(self.cutpoints, value) - self.predictor
        return -softplus(logits if upper else -logits)


def _log_multinomial_mass(total: Array, counts: Array, log_probs: Array) -> Array:
    return log_dirichlet_density(counts + 1, log_probs) - log_rising(total + 1, counts.shape[-1] - 1)


def _draw_multinomial(rng: np.random.Generator, total: np.ndarray, probs: np.ndarray, shape: Shape) -> Array:
    return rng.multinomial(total.astype(np.int64), probs / probs.sum(axis=-1, keepdims=True), shape)


class Multinomial(_CategoricalFamily):
    """The counts of each category in `total_count` draws. `total_count_max` changes nothing.

    Examples
    --------
    >>> float(np.exp(Multinomial(2, probs=[0.5, 0.5]).log_prob([1, 1])).round(4))
    0.5
    """

    total_count: Array

    def __init__(
        self,
        total_count: Any = 1,
        probs: Any = None,
        logits: Any = None,
        *,
        total_count_max: int | None = None,
    ) -> None:
        self._set_category_parameters(probs, logits, total_count=total_count)
        self.event_shape = (self._category_count,)

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    def _compute_log_density(self, value: Array) -> Array:
        return _log_multinomial_mass(self.total_count, value, self.log_probs)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return _draw_multinomial(rng, self.total_count, self.probs, shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        mean = self.total_count[..., None] * self.probs
        return mean, mean * (1 - self.probs)


def _draw_dirichlet(rng: np.random.Generator, concentration: np.ndarray, shape: Shape) -> np.ndarray:
    """Normalise gamma draws in log space, because they all underflow for a tiny `concentration`."""
    shape = (*shape, concentration.shape[-1])
    logs = (
        np.log(rng.standard_gamma(concentration + 1, shape)) - rng.standard_exponential(shape) / concentration
    )
    weights = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return np.maximum(weights / weights.sum(axis=-1, keepdims=True), np.finfo(float).tiny)


def _compute_dirichlet_moments(concentration: Array) -> tuple[Array, Array]:
    total = np.sum(concentration, axis=-1, keepdims=True)
    mean = concentration / total
    return mean, mean * (1 - mean) / (total + 1)


class Dirichlet(Distribution):
    """The Dirichlet distribution of probabilities that sum to 1.

    Examples
    --------
    >>> Dirichlet([1.0, 3.0]).mean
    array([0.25, 0.75])
    """

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    concentration: Array

    def __init__(self, concentration: Any) -> None:
        self._set_parameters(concentration=concentration)
        self.event_shape = self.concentration.shape[-1:]

    def _is_singular(self, value: np.ndarray) -> Array:
        return np.any((value == 0) & is_not_one(self.concentration), axis=-1)

    def _compute_log_density(self, value: Array) -> Array:
        return log_dirichlet_density(self.concentration, np.log(value), None if is_traced(value) else value)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return _draw_dirichlet(rng, self.concentration, shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        return _compute_dirichlet_moments(self.concentration)


class DirichletMultinomial(Distribution):
    """Multinomial(`total_count`, p) with p drawn from Dirichlet(`concentration`).

    Examples
    --------
    >>> DirichletMultinomial([1.0, 3.0], 8).mean
    array([2., 6.])
    """

    arg_constraints = {**Dirichlet.arg_constraints, "total_count": constraints.nonnegative_integer}
    concentration: Array
    total_count: Array

    def __init__(
        self, concentration: Any, total_count: Any = 1, *, total_count_max: int | None = None
    ) -> None:
        self._set_parameters(concentration=concentration, total_count=total_count)
        self.event_shape = self.concentration.shape[-1:]

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    def _compute_log_density(self, value: Array) -> Array:
        a, n = self.concentration, self.total_count
        if is_moderate(n):
            orders = special.gammaln(n + 1) - np.sum(special.gammaln(value + 1), axis=-1)
            return (
                np.sum(log_rising(a, value), axis=-1) - log_rising(sum_concentrations(a)[..., 0], n) + orders
            )
        # As for BetaBinomial: likelihood times prior over posterior, at the posterior's mean.
        after = a + value
        logs = np.log(after / np.sum(after, axis=-1, keepdims=True))
        prior, posterior = log_dirichlet_density(a, logs), log_dirichlet_density(after, logs)
        return _log_multinomial_mass(n, value, logs) + prior - posterior

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return _draw_multinomial(
            rng, self.total_count, _draw_dirichlet(rng, self.concentration, shape), shape
        )

    def _compute_moments(self) -> tuple[Array, Array]:
        mean, variance = _compute_dirichlet_moments(self.concentration)
        n = self.total_count[..., None]
        return n * mean, n * (n + np.sum(self.concentration, axis=-1, keepdims=True)) * variance


class DiscreteUniform(Distribution):
    """Each whole number from `low` to `high`, both included, with equal probability.

    Examples
    --------
    >>> float(DiscreteUniform(1, 6).mean)
    3.5
    """

    _is_defined_outside = True
    low: Array
    high: Array

    def __init__(self, low: Any = 0, high: Any = 1) -> None:
        self._set_parameters(low=low, high=high)

    @derived_property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"low": constraints.integer, "high": constraints.integer_greater_than(self.low)}

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(self.low, self.high)

    def _compute_log_density(self, value: Array) -> Array:
        return -np.log1p(self.high - self.low)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return np.log((self.high - value if upper else value - self.low + 1) / (self.high - self.low + 1))

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return rng.integers(self.low.astype(np.int64), self.high.astype(np.int64), shape, endpoint=True)

    def _compute_moments(self) -> tuple[Array, Array]:
        return 0.5 * (self.low + self.high), (np.square(self.high - self.low + 1) - 1) / 12
