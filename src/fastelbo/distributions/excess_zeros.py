"""Zero-inflated and hurdle distributions, with a separate probability of zero, the gate."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution, Wrapper, strip_expansion
from fastelbo.distributions.counts import NegativeBinomial2, Poisson
from fastelbo.distributions.gamma import Gamma
from fastelbo.distributions.methods import draw_broadcast_samples
from fastelbo.distributions.point_masses import Decomposition, PointMass
from fastelbo.distributions.positive import LogNormal
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.distributions.trials import Bernoulli
from fastelbo.distributions.truncated import TruncatedDistribution
from fastelbo.distributions.validation import require_exactly_one
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape


class _Gated(Wrapper):
    """Zero with probability `gate`, and otherwise a draw from `_ungated_dist`."""

    _is_defined_outside = True  # `base_dist.log_prob` handles values outside its support
    gate_logits: Array

    def __init__(self, base_dist: Distribution, *, gate: Any = None, gate_logits: Any = None) -> None:
        super().__init__(base_dist)
        support = base_dist.support
        if base_dist.event_shape or not isinstance(support, constraints.Range):
            raise ModelError(f"{type(self).__name__} needs a scalar distribution, but got {base_dist}")
        name, value = require_exactly_one(self, gate=gate, gate_logits=gate_logits)
        self.base_dist = strip_expansion(base_dist)
        self.arg_constraints = {
            name: constraints.unit_interval if name == "gate" else constraints.extended_real
        }
        self._set_parameters(**{name: value})

    @derived_property
    def gate(self) -> Array:
        return special.expit(self.gate_logits)

    @derived_property
    def _gate(self) -> Bernoulli:
        return Bernoulli(self.gate) if "gate" in self.arg_constraints else Bernoulli(logits=self.gate_logits)

    @derived_property
    def _ungated_dist(self) -> Distribution:
        return self.base_dist

    @derived_property
    def support(self) -> constraints.Constraint:
        support = self.base_dist.support
        if np.all(support.drop_traced_bounds().check(0.0)):
            return support
        low, high = np.minimum(support.lower_bound, 0.0), np.maximum(support.upper_bound, 0.0)
        return replace(support, lower_bound=low, upper_bound=high, open_below=False, name="")

    @derived_property
    def _has_point_mass(self) -> bool:
        return not self.is_discrete

    def _compute_decomposition(self) -> Decomposition | None:
        if (base := self.base_dist._get_decomposition()) is None:
            return None
        log_gate, log_ungated = self._gate._compute_log_probabilities()
        base = base.scale_weights(log_ungated + self._gate._compute_barrier())
        return replace(base, point_masses=[PointMass(0.0, log_gate), *base.point_masses])

    def _check_support(self, value: np.ndarray, mask: Array | None) -> None:
        self.base_dist._check_support(value, value != 0 if mask is None else np.logical_and(value != 0, mask))

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        log_gate, log_ungated = self._gate._compute_log_probabilities()
        rest = log_ungated + (
            self._ungated_dist.log_survival(value) if upper else self._ungated_dist.log_cdf(value)
        )
        return np.where(value < 0 if upper else value >= 0, np.logaddexp(log_gate, rest), rest)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return np.where(
            rng.random(shape) < self.gate, 0, draw_broadcast_samples(self._ungated_dist, rng, shape)
        )

    def _compute_base_weight(self) -> Array:
        """The factor by which the base's mass away from zero is scaled."""
        return np.exp(self._gate._compute_log_probabilities()[1])

    def _compute_moments(self) -> tuple[Array, Array]:
        weight, mean = self._compute_base_weight(), self.base_dist.mean
        return weight * mean, weight * (self.base_dist.variance + (1 - weight) * np.square(mean))


class ZeroInflatedDistribution(_Gated):
    """Zero with probability `gate`, or expit(`gate_logits`), and otherwise a draw from `base_dist`.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> float(np.exp(ZeroInflatedDistribution(dist.Bernoulli(0.5), gate=0.5).log_prob(0)).round(4))
    0.75
    """

    def _compute_log_density(self, value: Array) -> Array:
        base, (log_gate, log_ungated) = self.base_dist, self._gate._compute_log_probabilities()
        # A continuous base puts no mass on zero itself.
        at_zero = np.logaddexp(log_gate, log_ungated + base.log_prob(0.0)) if self.is_discrete else log_gate
        return (
            np.where(value == 0, at_zero, log_ungated + base.log_prob(value)) + self._gate._compute_barrier()
        )


class HurdleDistribution(_Gated):
    """Zero with probability `gate`, or expit(`gate_logits`), and otherwise a nonzero draw from `base_dist`.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> float(np.exp(HurdleDistribution(dist.Poisson(3.0), gate=0.25).log_prob(0)).round(4))
    0.25
    """

    def __init__(self, base_dist: Distribution, *, gate: Any = None, gate_logits: Any = None) -> None:
        super().__init__(base_dist, gate=gate, gate_logits=gate_logits)
        if self.is_discrete and np.any(base_dist.support.drop_traced_bounds().lower_bound < 0):
            raise ModelError(f"a hurdle needs counts from zero up, but the support is {base_dist.support}")
        if not is_traced(has_mass_at_zero := base_dist._is_at_point_mass(0.0)) and np.any(has_mass_at_zero):
            raise ModelError("a hurdle's base_dist has a point mass at zero. Use ZeroInflatedDistribution")

    @derived_property
    def _ungated_dist(self) -> Distribution:
        return TruncatedDistribution(self.base_dist, low=1) if self.is_discrete else self.base_dist

    @derived_property
    def _log_retained_mass(self) -> Array:
        return self.base_dist._compute_log_nonzero_mass() if self.is_discrete else 0.0

    def _compute_log_density(self, value: Array) -> Array:
        is_zero = value == 0
        nonzero_log_prob = self.base_dist.log_prob(np.where(is_zero, 1.0, value)) - self._log_retained_mass
        return self._gate.log_prob(is_zero) + np.where(is_zero, 0.0, nonzero_log_prob)

    def _compute_base_weight(self) -> Array:
        return super()._compute_base_weight() / np.exp(self._log_retained_mass)


class ZeroInflatedPoisson(ZeroInflatedDistribution):
    """Zero with probability `gate`, and otherwise Poisson(`rate`).

    Examples
    --------
    >>> float(ZeroInflatedPoisson(0.25, 4.0).mean)
    3.0
    """

    def __init__(self, gate: Any, rate: Any = 1.0) -> None:
        super().__init__(poisson := Poisson(rate), gate=gate)
        self.rate = poisson.rate


def ZeroInflatedNegativeBinomial2(mean: Any, concentration: Any, **gate: Any) -> Distribution:
    """`NegativeBinomial2` with extra zeros, by `gate` or `gate_logits`."""
    return ZeroInflatedDistribution(NegativeBinomial2(mean, concentration), **gate)


def HurdlePoisson(gate: Any, rate: Any = 1.0, **options: Any) -> Distribution:
    """Zero with probability `gate`, and otherwise a nonzero draw from `Poisson`."""
    return HurdleDistribution(Poisson(rate), gate=gate, **options)


def HurdleNegativeBinomial2(gate: Any, mean: Any, concentration: Any, **options: Any) -> Distribution:
    """Zero with probability `gate`, and otherwise a nonzero draw from `NegativeBinomial2`."""
    return HurdleDistribution(NegativeBinomial2(mean, concentration), gate=gate, **options)


def HurdleGamma(gate: Any, concentration: Any, rate: Any = 1.0, **options: Any) -> Distribution:
    """Zero with probability `gate`, and otherwise a draw from `Gamma`."""
    return HurdleDistribution(Gamma(concentration, rate), gate=gate, **options)


def HurdleLogNormal(gate: Any, loc: Any = 0.0, scale: Any = 1.0, **options: Any) -> Distribution:
    """Zero with probability `gate`, and otherwise a draw from `LogNormal`."""
    return HurdleDistribution(LogNormal(loc, scale), gate=gate, **options)
