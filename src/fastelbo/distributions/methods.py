"""The second layer of `Distribution`: densities, tails, quantiles, draws and moments.

Each public method validates its input, broadcasts, handles values outside the support, and delegates the
formula to a hook. A distribution of the library writes `_compute_log_density`, `_draw_samples` and
`_compute_moments`; a scalar one may add `_compute_log_tail` and `_compute_quantile`.
A wrapper adds `_compute_decomposition` to keep the point masses of its base.
"""

import copy
import math
from typing import Any

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.input_validation import DistributionValidation
from fastelbo.distributions.inversion import search_quantile
from fastelbo.distributions.numerics import (
    append_unit_axes,
    broadcast_result,
    log1mexp,
    log_difference,
    sum_last_axes,
    to_real_array,
)
from fastelbo.distributions.point_masses import Decomposition
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.distributions.validation import describe_first_violation, parse_shape
from fastelbo.errors import LimitError, ModelError, TracingError
from fastelbo.graph.node import Shape, get_broadcast_shape

# Maximum number of elements (16 GB) that one call may return.
MAX_RESULT_SIZE = 2**31


class DistributionMethods(DistributionValidation):
    """The public numerical methods, each followed by the hook that subclasses implement."""

    # True if the formula stays finite outside the support, so that only the -inf need be added.
    _is_defined_outside = False
    # True if `_compute_log_right_censored` is written, which shares work between density and survival.
    _has_simple_hazard = False

    def log_prob(self, value: Any) -> Array:
        """Return the log density or mass of each event, which is -inf outside the support."""
        value = self._parse_value(value)
        with self._validate_call(value):
            shape = get_broadcast_shape(self.batch_shape, value.shape[: value.ndim - self.event_dim])
            return broadcast_result(self._compute_log_prob(value), shape)

    def _compute_log_prob(self, value: Array) -> Array:
        if self._wraps_point_mass and (decomposition := self._get_decomposition()):
            return sum_last_axes(decomposition.compute_log_prob(value), self.event_dim)
        domain = self._domain
        if is_traced(value) and domain.provably_contains(value):
            return self._compute_log_density(value)
        inside = domain.check(value)
        if not is_traced(inside) and inside.all():
            return self._compute_log_density(value)
        if not (self._is_defined_outside and is_traced(inside)):
            value = domain.keep_or_replace(inside, value)
        # A separate term, because a `where` around the density would block the compiler's term rewrites.
        barrier = sum_last_axes(np.where(inside, 0.0, -np.inf), self.event_dim - domain.event_dim)
        return self._compute_log_density(value) + barrier

    def _compute_log_density(self, value: Array) -> Array:
        """The formula, for values in the support."""
        raise NotImplementedError(f"{type(self).__name__} does not define log_prob")

    def log_cdf(self, value: Any) -> Array:
        """Return log P(X <= value)."""
        return self._evaluate_tail(value, upper=False)

    def log_survival(self, value: Any) -> Array:
        """Return log P(X > value)."""
        return self._evaluate_tail(value, upper=True)

    def cdf(self, value: Any) -> Array:
        """Return P(X <= value)."""
        return np.exp(self.log_cdf(value))

    def _evaluate_tail(self, value: Any, upper: bool) -> Array:
        value, support = self._parse_value(value), self.support
        if self.event_shape or not isinstance(support, constraints.Range):
            raise NotImplementedError(f"{self} is not scalar, so it has no distribution function")
        with self._validate_call(value):
            shape = get_broadcast_shape(self.batch_shape, value.shape)
            if self._has_point_mass and (decomposition := self._get_decomposition()):
                return broadcast_result(decomposition.compute_log_tail(value, upper), shape)
            value = np.floor(value) if self.is_discrete else value
            below = value < support.lower_bound if self.is_discrete else value <= support.lower_bound
            outside = below | (value >= support.upper_bound)
            if not is_traced(outside) and not outside.any():
                return broadcast_result(self._compute_log_tail(value, upper), shape)
            tail = self._compute_log_tail(support.keep_or_replace(~outside, value), upper)
            return broadcast_result(np.where(outside, np.where(below == upper, 0.0, -np.inf), tail), shape)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        """The log survival function if `upper`, else the log CDF, for values inside the support."""
        raise NotImplementedError(f"{type(self).__name__} does not define log_cdf and log_survival")

    def _compute_log_mass(self, low: Array, high: Array) -> Array:
        """Return log P(low < X <= high), as a difference within the tail that is smaller."""
        below, above = self.log_cdf(high), self.log_survival(low)
        from_below = log_difference(below, self.log_cdf(low))
        return np.where(below < above, from_below, log_difference(above, self.log_survival(high)))

    def _compute_log_nonzero_mass(self) -> Array:
        """Return log P(X > 0), for counts."""
        return log1mexp(self.log_prob(0.0))

    def _compute_log_right_censored(self, value: Array, censored: Array) -> Array:
        """The log survival function, plus the log hazard where `censored` is 0."""
        raise NotImplementedError

    def icdf(self, q: Any) -> Array:
        """Return the value at which the CDF reaches `q`."""
        q = to_real_array(q)
        if violation := describe_first_violation(constraints.unit_interval.check(q), q, 0, None):
            raise ModelError(f"q must be in [0, 1], but is {violation}")
        with self._validate_call():
            return broadcast_result(self._compute_quantile(q), get_broadcast_shape(self.batch_shape, q.shape))

    def _compute_quantile(self, q: Array) -> Array:
        return search_quantile(self, np.log(q), np.log1p(-q))

    def sample(self, shape: Any = (), *, seed: Any = None) -> np.ndarray:
        """Draw an array of shape `shape + batch_shape + event_shape`.

        `seed` is an int, None or a `numpy.random.Generator`.
        """
        shape = parse_shape(shape, "shape") + self.batch_shape
        if (size := math.prod(shape + self.event_shape)) > MAX_RESULT_SIZE:
            raise LimitError(f"the draws would hold {size:,} numbers, and the limit is {MAX_RESULT_SIZE:,}")
        if any(is_traced(getattr(self, name)) for name in self.arg_constraints):
            raise TracingError("a distribution that depends on a latent cannot draw here; use fe.sample")
        with self._validate_call():
            # Masked parameters may be invalid. NumPy rejects those, so replace them and return NaN there.
            sanitised, is_valid = copy.copy(self), np.True_
            for name, value, constraint in self._list_concrete_parameters():
                if not (good := constraint.check(value)).all():
                    setattr(sanitised, name, constraint.keep_or_replace(good, value))
                    is_valid = is_valid & good
            draws = sanitised._draw_samples(np.random.default_rng(seed), shape)
            if not is_valid.all():
                draws = np.where(append_unit_axes(is_valid, self.event_dim), draws, np.nan)
            return broadcast_result(draws, shape + self.event_shape)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        """Draw independent events for `shape`, to which `batch_shape` broadcasts."""
        raise NotImplementedError(f"{type(self).__name__} does not define sample")

    @derived_property
    def mean(self) -> Array:
        """The mean: inf where it diverges, and NaN where it is undefined."""
        return self._evaluate_moment(0)

    @derived_property
    def variance(self) -> Array:
        """The variance of each element: inf where it diverges, and NaN where it is undefined."""
        return self._evaluate_moment(1)

    def _evaluate_moment(self, moment_index: int) -> Array:
        with self._validate_call():
            return broadcast_result(self._compute_moments()[moment_index], self.shape())

    def _compute_moments(self) -> tuple[Array, Array]:
        raise NotImplementedError(f"{type(self).__name__} has no closed form for its moments")

    def _get_decomposition(self) -> Decomposition | None:
        """Return the point masses and the continuous part, or None if they cannot be separated."""
        if not self._has_point_mass:
            return Decomposition((), self, 0.0)
        if type(self).log_prob is not DistributionMethods.log_prob:  # a subclass may have other weights
            return None
        with np.errstate(all="ignore"):
            return self._compute_decomposition()

    def _compute_decomposition(self) -> Decomposition | None:
        """The decomposition of a distribution that has a point mass."""
        return None

    def _is_at_point_mass(self, value: Array) -> Array:
        decomposition = self._get_decomposition()
        return np.False_ if decomposition is None else decomposition.is_at_point_mass(value)

    def decompose_unobserved(self, mask: Array | None = None) -> Decomposition | None:
        """Internal: return the decomposition that unobserved values need, or None without a point mass.

        Raise `ModelError` if the batch entries where `mask` is true cannot be unobserved.
        """
        self._check_unobserved(mask)
        if not self._has_point_mass:
            return None
        if (decomposition := self._get_decomposition()) is None:
            raise ModelError(
                f"{self} contains a point mass that cannot be separated from its density, because of a mask, "
                "censoring, a multivariate transform or mixture, or an overridden log_prob. Sample a "
                "Bernoulli indicator and a continuous latent, and combine them with np.where"
            )
        return decomposition if decomposition.point_masses else None


def draw_broadcast_samples(
    distribution: DistributionMethods, rng: np.random.Generator, shape: Shape
) -> np.ndarray:
    """Draw independent events for `shape` through `sample`, which user subclasses override."""
    batch = (1,) * (len(shape) - len(distribution.batch_shape)) + distribution.batch_shape
    new = [axis for axis, n in enumerate(shape) if batch[axis] != n]
    kept = [axis for axis in range(len(shape)) if axis not in new]
    draws = distribution.sample(tuple(shape[axis] for axis in new), seed=rng)
    draws = np.reshape(draws, tuple(shape[axis] for axis in new + kept) + distribution.event_shape)
    return np.moveaxis(draws, range(len(shape)), new + kept)
