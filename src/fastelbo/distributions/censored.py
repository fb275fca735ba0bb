"""Likelihoods of values of which some are known only to lie beyond a point, or between two.

Draws are of the base distribution, before any censoring.
"""

from typing import Any

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution, Wrapper, strip_expansion
from fastelbo.distributions.methods import draw_broadcast_samples
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.distributions.validation import describe_first_violation
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape


class _Censored(Wrapper):
    def __init__(self, base_dist: Distribution, **flags: Any) -> None:
        super().__init__(base_dist)
        if base_dist.event_shape:
            raise ModelError(f"only a scalar distribution can be censored, but got {base_dist}")
        self.base_dist, self.arg_constraints = (
            strip_expansion(base_dist),
            dict.fromkeys(flags, constraints.boolean),
        )
        self._set_parameters(**flags)

    def _check_exact(self, value: np.ndarray, is_exact: Array, mask: Array | None) -> None:
        self.base_dist._check_support(value, is_exact if mask is None else np.logical_and(is_exact, mask))

    def _check_tail_mass(self, is_possible: Array, value: np.ndarray, mask: Array | None) -> None:
        if violation := describe_first_violation(is_possible, value, self.event_dim, mask):
            raise ModelError(
                f"the censored value {violation} leaves nothing of the support, {self.base_dist.support}"
            )

    def _check_uncensored(self, is_censored: Array, mask: Array | None) -> None:
        if mask is not None:
            is_censored = np.logical_and(is_censored, mask)
        if is_traced(is_censored) or np.any(is_censored):
            raise ModelError(
                f"{type(self).__name__} is the likelihood of an observed bound, so a censored value cannot "
                "be a latent or be imputed by obs_mask. Drop missing rows with .mask(), or sample the "
                "event from TruncatedDistribution(base_dist, low, high)"
            )
        super()._check_unobserved(mask)


class _OneSidedCensored(_Censored):
    censored: Array

    def __init__(self, base_dist: Distribution, censored: Any = False) -> None:
        super().__init__(base_dist, censored=censored)

    def _has_tail_mass(self, value: np.ndarray) -> Array:
        raise NotImplementedError

    def _check_unobserved(self, mask: Array | None) -> None:
        self._check_uncensored(self.censored != 0, mask)

    def _check_support(self, value: np.ndarray, mask: Array | None) -> None:
        self._check_exact(value, self.censored == 0, mask)
        self._check_tail_mass((self.censored == 0) | self._has_tail_mass(value), value, mask)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return draw_broadcast_samples(self.base_dist, rng, shape)


class LeftCensoredDistribution(_OneSidedCensored):
    """`base_dist`, but where `censored` is true the event is only known to be at or below the value.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> np.exp(LeftCensoredDistribution(dist.Normal(), [True, False]).log_prob(0.0)).round(4)
    array([0.5   , 0.3989])
    """

    def _has_tail_mass(self, value: np.ndarray) -> Array:
        low = self.support.drop_traced_bounds().lower_bound
        return value >= low if self.is_discrete else value > low

    def _compute_log_prob(self, value: Array) -> Array:
        return np.where(self.censored != 0, self.base_dist.log_cdf(value), self.base_dist.log_prob(value))


class RightCensoredDistribution(_OneSidedCensored):
    """`base_dist`, but where `censored` is true the event is only known to be above the value.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> RightCensoredDistribution(dist.Exponential(2.0), [True, False]).log_prob(3.0).round(4)
    array([-6.    , -5.3069])
    """

    def _has_tail_mass(self, value: np.ndarray) -> Array:
        return value < self.support.drop_traced_bounds().upper_bound

    def _compute_log_prob(self, value: Array) -> Array:
        base = self.base_dist
        if base._has_simple_hazard and not is_traced(value) and base._domain.check(value).all():
            return base._compute_log_right_censored(value, self.censored)
        return np.where(self.censored != 0, base.log_survival(value), base.log_prob(value))


class IntervalCensoredDistribution(_Censored):
    """The likelihood of pairs (lower, upper) along a last axis: the event lies in (lower, upper].

    Equal ends are an exact observation. `left_censored` ignores the lower end, `right_censored` ignores
    the upper, and both together put the event outside the interval. A draw is an exact pair.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> both = IntervalCensoredDistribution(dist.Uniform(), False, [False, True])
    >>> np.exp(both.log_prob([0.25, 0.5])).round(4)
    array([0.25, 0.75])
    """

    left_censored: Array
    right_censored: Array

    def __init__(self, base_dist: Distribution, left_censored: Any, right_censored: Any) -> None:
        super().__init__(base_dist, left_censored=left_censored, right_censored=right_censored)
        self.event_shape = (2,)

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.base_dist.support, 1)

    def _get_interval_bounds(self, value: Array) -> tuple[Array, Array, Array]:
        """Return the interval's ends, and whether the event lies outside them."""
        left, right = self.left_censored != 0, self.right_censored != 0
        low, high = (
            np.where(left & ~right, -np.inf, value[..., 0]),
            np.where(right & ~left, np.inf, value[..., 1]),
        )
        return low, high, left & right

    def _check_unobserved(self, mask: Array | None) -> None:
        self._check_uncensored(np.True_, mask)

    def _check_not_nan(self, value: np.ndarray, mask: Array | None) -> None:
        low, high, _ = self._get_interval_bounds(value)
        if violation := describe_first_violation(low <= high, value, 1, mask):
            raise ModelError(f"the interval {violation} must be two numbers, the lower first")

    def _check_support(self, value: np.ndarray, mask: Array | None) -> None:
        (low, high, is_outside), support = (
            self._get_interval_bounds(value),
            self.base_dist.support.drop_traced_bounds(),
        )
        self._check_exact(low, (low == high) & ~is_outside, mask)
        reaches = high >= support.lower_bound if self.is_discrete else high > support.lower_bound
        self._check_tail_mass(is_outside | (low == high) | reaches & (low < support.upper_bound), value, mask)

    def _compute_log_prob(self, value: Array) -> Array:
        base, (low, high, is_outside) = self.base_dist, self._get_interval_bounds(value)
        inside = np.where(low == high, base.log_prob(low), base._compute_log_mass(low, high))
        if not is_traced(is_outside) and not is_outside.any():
            return inside
        return np.where(is_outside, np.logaddexp(base.log_cdf(low), base.log_survival(high)), inside)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return draw_broadcast_samples(self.base_dist, rng, shape)[..., None]
