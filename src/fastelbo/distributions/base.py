"""The base class of distributions, and the wrappers that change a distribution's shape or mask.

They share a module because each refers to the other. `input_validation.py` and `methods.py` hold
the rest of the class.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.methods import DistributionMethods, draw_broadcast_samples
from fastelbo.distributions.numerics import (
    append_unit_axes,
    broadcast_result,
    sum_last_axes,
    to_real_array,
)
from fastelbo.distributions.point_masses import Decomposition
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.distributions.validation import describe_first_violation, parse_shape
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape, get_broadcast_shape


def _ignore_validate_args(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def call_constructor(*args: Any, validate_args: bool | None = None, **kwargs: Any) -> None:
        try:
            constructor(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # not from the call itself
                raise
            names = ", ".join(list(inspect.signature(constructor).parameters)[1:])
            cause = str(error).partition("() ")[2]
            raise TypeError(f"{type(args[0]).__name__}({names}) {cause}") from None

    return call_constructor


class Distribution(DistributionMethods):
    """A batch of probability distributions. To define one, declare `support` and write `log_prob`.

    Every constructor accepts NumPyro's `validate_args`, to no effect: input is always checked.

    Parameters
    ----------
    batch_shape : tuple of int
        The shape of the array of independent distributions.
    event_shape : tuple of int
        The shape of one draw from one of them.

    Examples
    --------
    >>> import numpy as np
    >>> from fastelbo import distributions as dist
    >>> class Rayleigh(dist.Distribution):
    ...     support = dist.constraints.positive
    ...     def log_prob(self, value):
    ...         return np.log(value) - 0.5 * value**2
    >>> Rayleigh().expand([2]).log_prob(1.0)
    array([-0.5, -0.5])
    """

    is_proper: Any = True

    def __init__(
        self, batch_shape: Any = (), event_shape: Any = (), *, validate_args: bool | None = None
    ) -> None:
        self.batch_shape = parse_shape(batch_shape, "batch_shape")
        self.event_shape = parse_shape(event_shape, "event_shape")

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = _ignore_validate_args(cls.__init__)  # type: ignore[method-assign]

    def expand(self, batch_shape: Any) -> Distribution:
        """Repeat the distribution, independently, to fill `batch_shape`."""
        batch_shape = parse_shape(batch_shape, "batch_shape")
        return self if batch_shape == self.batch_shape else ExpandedDistribution(self, batch_shape)

    def expand_by(self, sample_shape: Any) -> Distribution:
        """Repeat the distribution along new leading axes."""
        return self.expand(parse_shape(sample_shape, "sample_shape") + self.batch_shape)

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Distribution:
        """Count the last batch axes, by default all, as part of one event."""
        axis_count = len(self.batch_shape) if reinterpreted_batch_ndims is None else reinterpreted_batch_ndims
        return Independent(self, axis_count) if axis_count else self

    def mask(self, mask: Any) -> Distribution:
        """Return the batch entries where `mask` is false a log density of zero, whatever their values."""
        return self if mask is True else MaskedDistribution(self, mask)

    @derived_property
    def has_enumerate_support(self) -> bool:
        """Whether all batch entries share one finite set of values, which `enumerate_support` lists."""
        support = self.support
        if not (self.is_discrete and isinstance(support, constraints.Range)):
            return False
        bounds = support.lower_bound, support.upper_bound
        return not is_traced(*bounds) and all(np.isfinite(x).all() and np.unique(x).size == 1 for x in bounds)

    def enumerate_support(self, expand: bool = True) -> np.ndarray:
        """List every value along a new first axis, before the batch axes, which `expand` fills."""
        if not self.has_enumerate_support:
            raise ModelError(f"the values of {self} cannot be listed, since its support is {self.support}")
        values = np.arange(int(np.max(self.support.lower_bound)), int(np.max(self.support.upper_bound)) + 1)
        values = append_unit_axes(values, len(self.batch_shape))
        return broadcast_result(values, (len(values), *self.batch_shape)) if expand else values


def require_distribution(candidate: Any, name: str) -> Distribution:
    if not isinstance(candidate, Distribution):
        raise TypeError(f"{name} must be one of fastelbo.distributions, but got {candidate!r}")
    return candidate


class Wrapper(Distribution):
    """A distribution made from one other, `base_dist`, whose shapes and support it has by default."""

    # How many of the base's batch axes are event axes here.
    _absorbed_axes = 0

    def __init__(self, base_dist: Distribution) -> None:
        self.base_dist = require_distribution(base_dist, "base_dist")
        super().__init__(base_dist.batch_shape, base_dist.event_shape)

    @derived_property
    def support(self) -> constraints.Constraint:
        return self.base_dist.support

    @derived_property
    def is_proper(self) -> bool:
        return self.base_dist.is_proper

    def _list_components(self) -> Iterable[tuple[Distribution, int]]:
        return [(self.base_dist, self._absorbed_axes)]

    def _sanitise_masked_parameters(self, mask: Array) -> Self:
        copied = copy.copy(self)
        copied.base_dist = self.base_dist._sanitise_masked_parameters(
            append_unit_axes(mask, self._absorbed_axes)
        )
        return copied


class _ElementwiseWrapper(Wrapper):
    """A wrapper that leaves each element's distribution as it is."""

    def _get_base_mask(self, mask: Array | None) -> Array | None:
        return None if mask is None else append_unit_axes(mask, self._absorbed_axes)

    def check_parameters(self, mask: Array | None = None) -> None:
        self.base_dist.check_parameters(self._get_base_mask(mask))

    def _check_not_nan(self, value: np.ndarray, mask: Array | None) -> None:
        self.base_dist._check_not_nan(value, self._get_base_mask(mask))

    def _check_support(self, value: np.ndarray, mask: Array | None) -> None:
        self.base_dist._check_support(value, self._get_base_mask(mask))

    @derived_property
    def _domain(self) -> constraints.Constraint:
        return self.base_dist._domain

    def _compute_log_prob(self, value: Array) -> Array:
        return self.base_dist.log_prob(value)

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        return self.base_dist.log_survival(value) if upper else self.base_dist.log_cdf(value)

    def _compute_quantile(self, q: Array) -> Array:
        return self.base_dist.icdf(q)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return draw_broadcast_samples(self.base_dist, rng, shape + self.event_shape[: self._absorbed_axes])

    def _compute_moments(self) -> tuple[Array, Array]:
        return self.base_dist.mean, self.base_dist.variance

    def _compute_decomposition(self) -> Decomposition | None:
        return self.base_dist._get_decomposition()


class ExpandedDistribution(_ElementwiseWrapper):
    """Independent copies of `base_dist` that fill `batch_shape`. `expand` makes one.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> dist.Normal().expand([3]).batch_shape
    (3,)
    """

    def __init__(self, base_dist: Distribution, batch_shape: Any = ()) -> None:
        super().__init__(strip_expansion(base_dist))
        batch_shape = parse_shape(batch_shape, "batch_shape")
        try:
            self.batch_shape = get_broadcast_shape(base_dist.batch_shape, batch_shape)
        except ModelError:
            raise ModelError(f"{base_dist} cannot expand to batch shape {batch_shape}") from None


class Independent(_ElementwiseWrapper):
    """`base_dist` with its last batch axes counted as one event. `to_event` makes one.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> dist.Uniform([0.0, 1.0], 2.0).to_event(1).log_prob([1.5, 1.5]).round(4)
    np.float64(-0.6931)
    """

    def __init__(self, base_dist: Distribution, reinterpreted_batch_ndims: int) -> None:
        super().__init__(base_dist)
        batch_ndim = len(self.batch_shape) - reinterpreted_batch_ndims
        if not 0 <= batch_ndim <= len(self.batch_shape):
            raise ModelError(f"{base_dist} cannot move {reinterpreted_batch_ndims} batch axes into its event")
        self.reinterpreted_batch_ndims = self._absorbed_axes = reinterpreted_batch_ndims
        self.batch_shape, self.event_shape = self.batch_shape[:batch_ndim], base_dist.shape()[batch_ndim:]

    @derived_property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.base_dist.support, self._absorbed_axes)

    @derived_property
    def _domain(self) -> constraints.Constraint:
        return constraints.independent(self.base_dist._domain, self._absorbed_axes)

    def _parse_value(self, value: Any) -> Array:
        # As in NumPyro, a value may still broadcast along the axes that were batch axes.
        value = self.base_dist._parse_value(value)
        return super()._parse_value(
            np.broadcast_to(value, get_broadcast_shape(value.shape, self.event_shape))
        )

    def _compute_log_prob(self, value: Array) -> Array:
        terms = self.base_dist.log_prob(value)
        batch = value.shape[: value.ndim - self.base_dist.event_dim]
        return sum_last_axes(
            broadcast_result(terms, get_broadcast_shape(np.shape(terms), batch)), self._absorbed_axes
        )


class MaskedDistribution(_ElementwiseWrapper):
    """`base_dist` with a log density of zero where `mask` is false. `mask` makes one.

    Masked values and parameters may be anything, NaN included, and reach neither value nor gradient.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> dist.Exponential(1.0).mask([True, False]).log_prob([2.0, float("nan")])
    array([-2.,  0.])
    """

    def __init__(self, base_dist: Distribution, mask: Any) -> None:
        super().__init__(base_dist)
        mask = to_real_array(mask)
        if violation := describe_first_violation(constraints.boolean.check(mask), mask, 0, None):
            raise ModelError(f"a mask must be true or false, but is {violation}")
        self.mask_array = mask != 0
        try:
            self.batch_shape = get_broadcast_shape(self.batch_shape, mask.shape)
        except ModelError:
            raise ModelError(f"a mask of shape {mask.shape} does not fit {base_dist}") from None

    def _get_base_mask(self, mask: Array | None) -> Array:
        return self.mask_array if mask is None else np.logical_and(self.mask_array, mask)

    def _compute_log_prob(self, value: Array) -> Array:
        mask, domain = self.mask_array, self._domain
        if not is_traced(value, mask):  # replace masked values, so that the base needs no support barrier
            value = domain.drop_traced_bounds().keep_or_replace(
                append_unit_axes(mask, self.event_dim - domain.event_dim), value
            )
        elif self.event_shape:  # see `_sanitise_masked_parameters`
            is_certain = is_traced(value) and domain.provably_contains(value)
            value = domain.keep_or_replace(append_unit_axes(mask, self.event_dim - domain.event_dim), value)
            value = domain.certify(value) if is_certain else value
        return np.where(mask, self.base_dist._sanitise_masked_parameters(mask).log_prob(value), 0.0)

    def _compute_decomposition(self) -> Decomposition | None:
        # A masked entry has a flat density, relative to which a point mass has no defined weight.
        return (
            None
            if is_traced(self.mask_array) or not np.all(self.mask_array)
            else super()._compute_decomposition()
        )


def strip_expansion(distribution: Distribution) -> Distribution:
    """Return the base of an `ExpandedDistribution`, or any other `distribution` unchanged."""
    return distribution.base_dist if isinstance(distribution, ExpandedDistribution) else distribution
