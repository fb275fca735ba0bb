"""Distributions restricted to a range, and normalised again."""

import math
from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution, Wrapper, strip_expansion
from fastelbo.distributions.gamma import Gamma
from fastelbo.distributions.inversion import search_quantile
from fastelbo.distributions.numerics import to_counts
from fastelbo.distributions.point_masses import Decomposition, PointMass, add_log_weights
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, is_ordered, is_traced
from fastelbo.distributions.real_line import Cauchy, Normal
from fastelbo.distributions.validation import describe_first_violation
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape

# The CDF has an absolute error of 1e-16, so above this mass its inverse has 12 correct digits.
_MIN_LOG_MASS_FOR_ICDF = math.log(1e-4)
# Quadrature stops where the normal log density is this far below its peak.
_QUADRATURE_RANGE_NATS = 40.0


class TruncatedDistribution(Wrapper):
    """`base_dist` given that it lies from `low` to `high`, both included. Either may be None.

    The base is any scalar distribution with `log_cdf` and `log_survival`, discrete ones included.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> float(TruncatedDistribution(dist.Exponential(1.0), low=3.0).log_prob(5.0))
    -2.0
    """

    _is_defined_outside = True  # `base_dist.log_prob` handles values outside its support
    low: Array
    high: Array

    def __init__(self, base_dist: Distribution, low: Any = None, high: Any = None) -> None:
        super().__init__(base_dist)
        if base_dist.event_shape or not isinstance(base_dist.support, constraints.Range):
            raise ModelError(f"only a scalar distribution can be truncated, but got {base_dist}")
        self.base_dist = strip_expansion(base_dist)
        self._set_parameters(low=-math.inf if low is None else low, high=math.inf if high is None else high)

    @derived_property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"low": constraints.extended_real, "high": constraints.extended_real}

    def check_parameters(self, mask: Array | None = None) -> None:
        super().check_parameters(mask)
        low, high = self.support.lower_bound, self.support.upper_bound
        if violation := describe_first_violation(
            low <= high if self.is_discrete else low < high, self.low, 0, mask
        ):
            owner = type(self).__name__
            raise ModelError(f"{owner} has no mass between low and high, where low is {violation}")

    def _intersect_range(self, outer: constraints.Range) -> constraints.Range:
        low, high = self.low, self.high
        if outer.is_discrete:
            low, high = np.ceil(low), np.floor(high)
        keeps_low, keeps_high = is_ordered(low, outer.lower_bound), is_ordered(outer.upper_bound, high)
        if not is_ordered(outer.lower_bound, low):
            low = outer.lower_bound if keeps_low else np.maximum(low, outer.lower_bound)
        if not is_ordered(high, outer.upper_bound):
            high = outer.upper_bound if keeps_high else np.minimum(high, outer.upper_bound)
        return constraints.Range(
            low, high, keeps_low and outer.open_below, keeps_high and outer.open_above, outer.is_discrete
        )

    @derived_property
    def support(self) -> constraints.Range:
        return self._intersect_range(self.base_dist.support)

    @derived_property
    def _domain(self) -> constraints.Range:
        return self._intersect_range(self.base_dist._domain)

    def _is_singular(self, value: np.ndarray) -> Array:
        return self.base_dist._is_singular(value)

    @derived_property
    def _exclusive_low(self) -> Array:
        """The greatest value that is cut off below, or for a continuous base `low` itself."""
        return np.ceil(self.low) - 1 if self.is_discrete else self.low

    def _compute_log_base_mass(self, low: Array, high: Array) -> Array:
        bounds = constraints.Range(low, high)
        if not bounds.has_upper_bound:
            return self.base_dist.log_survival(low)
        return (
            self.base_dist._compute_log_mass(low, high)
            if bounds.has_lower_bound
            else self.base_dist.log_cdf(high)
        )

    @derived_property
    def _log_retained_mass(self) -> Array:
        return self._compute_log_base_mass(self._exclusive_low, self.high)

    def _compute_log_density(self, value: Array) -> Array:
        return self.base_dist.log_prob(value) - self._log_retained_mass

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        ends = (value, self.high) if upper else (self._exclusive_low, value)
        return np.minimum(self._compute_log_base_mass(*ends) - self._log_retained_mass, 0.0)

    def _compute_quantile(self, q: Array) -> Array:
        if self._has_point_mass:
            return super()._compute_quantile(q)
        base, log_kept = self.base_dist, self._log_retained_mass
        log_below = np.logaddexp(base.log_cdf(self._exclusive_low), np.log(q) + log_kept)
        log_above = np.logaddexp(base.log_survival(self.high), np.log1p(-q) + log_kept)
        if isinstance(base, Normal) and not is_traced(log_below):
            z = special.ndtri_exp(np.minimum(log_below, log_above))
            value = base.loc + base.scale * np.where(log_below < log_above, z, -z)
        elif is_traced(log_below) or np.all(log_kept > _MIN_LOG_MASS_FOR_ICDF):
            value = base.icdf(np.minimum(np.exp(log_below), 1.0))
        else:
            value = search_quantile(base, log_below, log_above)
        return np.clip(value, self.support.lower_bound, self.support.upper_bound)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        draws = self._compute_quantile(rng.random(shape))
        return to_counts(draws) if self.is_discrete else draws

    def _compute_moments(self) -> tuple[Array, Array]:
        base = self.base_dist
        if not isinstance(base, Normal):
            return super()._compute_moments()
        # The closed form cancels in far tails and narrow ranges; quadrature about the mode does not.
        low, high = (base._standardise_value(bound)[..., None] for bound in (self.low, self.high))
        mode = np.clip(0.0, low, high)
        half_width = (
            2
            * _QUADRATURE_RANGE_NATS
            / (np.abs(mode) + np.sqrt(np.square(mode) + 2 * _QUADRATURE_RANGE_NATS))
        )
        start, stop = np.maximum(low - mode, -half_width), np.minimum(high - mode, half_width)
        nodes, weights = np.polynomial.legendre.leggauss(64)
        offsets = start + (stop - start) * (0.5 + 0.5 * nodes)
        weights = weights * np.exp(-offsets * (mode + 0.5 * offsets))
        weights = weights / np.sum(weights, axis=-1, keepdims=True)
        shift = np.sum(weights * offsets, axis=-1, keepdims=True)
        variance = np.sum(weights * np.square(offsets - shift), axis=-1)
        return base.loc + base.scale * (mode + shift)[..., 0], np.square(base.scale) * variance

    def _compute_decomposition(self) -> Decomposition | None:
        if (base := self.base_dist._get_decomposition()) is None:
            return None
        masses = []
        for mass in base.point_masses:
            is_retained = (self.low <= mass.location) & (mass.location <= self.high)
            if is_traced(is_retained) or np.any(is_retained):
                masses.append(PointMass(mass.location, np.where(is_retained, mass.log_weight, -np.inf)))
        continuous = TruncatedDistribution(base.continuous, self.low, self.high)
        log_weight = base.log_continuous_weight + continuous._log_retained_mass
        log_total = add_log_weights([log_weight, *(mass.log_weight for mass in masses)])
        return Decomposition(masses, continuous, log_weight).scale_weights(-log_total)


class TruncatedNormal(TruncatedDistribution):
    """Normal(loc, scale) given that it lies from `low` to `high`.

    Examples
    --------
    >>> float(TruncatedNormal(0.0, 1.0, low=40.0).log_prob(40.5).round(6))
    -16.435497
    """

    def __init__(self, loc: Any = 0.0, scale: Any = 1.0, *, low: Any = None, high: Any = None) -> None:
        super().__init__(Normal(loc, scale), low, high)


class TruncatedCauchy(TruncatedDistribution):
    """Cauchy(loc, scale) given that it lies from `low` to `high`.

    Examples
    --------
    >>> float(TruncatedCauchy(0.0, 1.0, low=0.0).icdf(0.5).round(4))
    1.0
    """

    def __init__(self, loc: Any = 0.0, scale: Any = 1.0, *, low: Any = None, high: Any = None) -> None:
        super().__init__(Cauchy(loc, scale), low, high)


class TruncatedGamma(TruncatedDistribution):
    """Gamma(concentration, rate) given that it lies from `low` to `high`.

    Examples
    --------
    >>> TruncatedGamma(2.0, 1.0, high=3.0).support
    (0, 3]
    """

    def __init__(
        self, concentration: Any = 1.0, rate: Any = 1.0, *, low: Any = None, high: Any = None
    ) -> None:
        super().__init__(Gamma(concentration, rate), low, high)
