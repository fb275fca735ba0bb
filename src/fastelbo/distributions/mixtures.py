"""Mixtures, with the choice of component summed out."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution, require_distribution, strip_expansion
from fastelbo.distributions.categorical import Categorical
from fastelbo.distributions.methods import draw_broadcast_samples
from fastelbo.distributions.numerics import append_unit_axes, broadcast_result, logsumexp, stack_last_axis
from fastelbo.distributions.point_masses import Decomposition, PointMass
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape, get_broadcast_shape


def _merge_component_supports(support: constraints.Constraint, axes: int = 0) -> constraints.Constraint:
    """Return the smallest range that contains all components' supports along axis `-1 - axes`."""
    if isinstance(support, constraints.independent):
        extra = support.reinterpreted_batch_ndims
        return constraints.independent(
            _merge_component_supports(support.base_constraint, axes + extra), extra
        )
    if isinstance(support, constraints.multinomial) and np.ndim(support.upper_bound):
        return constraints.multinomial(np.max(support.upper_bound, axis=-1))
    if not isinstance(support, constraints.Range):
        return support
    low, high = support.lower_bound, support.upper_bound
    if max(np.ndim(low), np.ndim(high)) <= axes:
        return support
    low = np.min(low, axis=-1 - axes) if np.ndim(low) > axes else low
    high = np.max(high, axis=-1 - axes) if np.ndim(high) > axes else high
    return constraints.Range(low, high, is_discrete=support.is_discrete)


class _Mixture(Distribution):
    def __init__(
        self, mixing_distribution: Distribution, component_count: int, batch: Shape, event: Shape
    ) -> None:
        inner = strip_expansion(mixing_distribution)
        if not isinstance(inner, Categorical):
            raise TypeError(f"mixing_distribution must be a Categorical, but got {mixing_distribution!r}")
        if inner._category_count != component_count:
            raise ModelError(
                f"the mixture has {inner._category_count} weights but {component_count} components"
            )
        self.mixing_distribution, self._weights, self.mixture_size = (
            mixing_distribution,
            inner,
            component_count,
        )
        super().__init__(get_broadcast_shape(mixing_distribution.batch_shape, batch), event)

    def _evaluate_components(self, method: str, value: Array) -> Array:
        """Call a method of every component, and give the results along a last axis."""
        raise NotImplementedError

    def _stack_components(self, compute: Callable[[Distribution, Shape], Array], shape: Shape) -> Array:
        """Return arrays of events, one for each component, along the axis before the event's."""
        raise NotImplementedError

    def component_log_probs(self, value: Any) -> Array:
        """Return the joint log density of the value and each component, along a last axis."""
        value = self._parse_value(value)
        with self._validate_call(value):
            log_probs = self._evaluate_components("log_prob", value)
            if self._has_point_mass and self._get_decomposition():
                # At a point mass of one component, the others' densities have probability zero.
                at_mass = np.atleast_1d(self._evaluate_components("_is_at_point_mass", value))
                log_probs = np.where(np.any(at_mass, axis=-1, keepdims=True) & ~at_mass, -np.inf, log_probs)
            return self._weights.log_probs + log_probs

    def _compute_log_prob(self, value: Array) -> Array:
        return logsumexp(self.component_log_probs(value))

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        tails = self._evaluate_components("log_survival" if upper else "log_cdf", value)
        return np.minimum(logsumexp(self._weights.log_probs + tails), 0.0)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        choice = append_unit_axes(draw_broadcast_samples(self._weights, rng, shape), 1 + self.event_dim)
        draws = self._stack_components(
            lambda component, full: draw_broadcast_samples(component, rng, full), shape
        )
        chosen = np.take_along_axis(draws, np.nan_to_num(choice).astype(np.int64), len(shape))
        return np.squeeze(
            np.where(np.isnan(choice), np.nan, chosen) if choice.dtype == float else chosen, len(shape)
        )

    def _compute_moments(self) -> tuple[Array, Array]:
        weights, axis = append_unit_axes(self._weights.probs, self.event_dim), -1 - self.event_dim
        means = self._stack_components(lambda component, _: component.mean, self.batch_shape)
        variances = self._stack_components(lambda component, _: component.variance, self.batch_shape)
        mean = np.sum(weights * means, axis)
        return mean, np.sum(weights * (variances + np.square(means - np.expand_dims(mean, axis))), axis)


class MixtureSameFamily(_Mixture):
    """A mixture whose components lie along the last batch axis of `component_distribution`.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> float(MixtureSameFamily(dist.Categorical([0.25, 0.75]), dist.Normal([0.0, 4.0], 1.0)).mean)
    3.0
    """

    def __init__(self, mixing_distribution: Distribution, component_distribution: Distribution) -> None:
        components = self.component_distribution = require_distribution(
            component_distribution, "component_distribution"
        )
        if not components.batch_shape:
            raise ModelError(f"a mixture's components need a batch axis, but are {components}")
        *batch, component_count = components.batch_shape
        super().__init__(mixing_distribution, component_count, tuple(batch), components.event_shape)

    @derived_property
    def support(self) -> constraints.Constraint:
        return _merge_component_supports(self.component_distribution.support)

    @derived_property
    def _domain(self) -> constraints.Constraint:
        return _merge_component_supports(self.component_distribution._domain)

    def _list_components(self) -> Iterable[tuple[Distribution, int]]:
        return [(self._weights, 0), (self.component_distribution, 1)]

    def _sanitise_masked_parameters(self, mask: Array) -> Self:
        copied = copy.copy(self)
        copied.component_distribution = self.component_distribution._sanitise_masked_parameters(
            append_unit_axes(mask, 1)
        )
        return copied

    def _evaluate_components(self, method: str, value: Array) -> Array:
        components = self.component_distribution
        expanded_value = np.expand_dims(value, -1 - self.event_dim)
        if is_traced(value) and self._domain is components._domain and self._domain.provably_contains(value):
            self._domain.certify(expanded_value)
        return getattr(components, method)(expanded_value)

    def _stack_components(self, compute: Callable[[Distribution, Shape], Array], shape: Shape) -> Array:
        return compute(self.component_distribution, (*shape, self.mixture_size))

    def _compute_decomposition(self) -> Decomposition | None:
        components = self.component_distribution
        if self.event_shape or (parts := components._get_decomposition()) is None:
            return None
        parts, masses = parts.scale_weights(self._weights.log_probs), []
        for mass in parts.point_masses:
            location = np.atleast_1d(mass.location)
            if location.shape[-1] == 1:  # shared by all components
                masses.append(PointMass(location[..., 0], logsumexp(mass.log_weight)))
            else:
                masses += [
                    PointMass(location[..., k], mass.log_weight[..., k]) for k in range(self.mixture_size)
                ]
        logits = parts.log_continuous_weight
        continuous = MixtureSameFamily(
            Categorical(logits=logits), parts.continuous.expand(components.batch_shape)
        )
        return Decomposition(masses, continuous, logsumexp(logits))


class MixtureGeneral(_Mixture):
    """A mixture of a list of distributions. Its `support` defaults to the least range that holds theirs.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> parts = [dist.Normal(0.0, 1.0), dist.Exponential(0.5)]
    >>> float(MixtureGeneral(dist.Categorical([0.5, 0.5]), parts).mean)
    1.0
    """

    def __init__(
        self,
        mixing_distribution: Distribution,
        component_distributions: Sequence[Distribution],
        *,
        support: constraints.Constraint | None = None,
    ) -> None:
        components = self.component_distributions = [
            require_distribution(x, "a component") for x in component_distributions
        ]
        if len({(component.event_shape, component.is_discrete) for component in components}) != 1:
            raise ModelError(
                f"components must share an event shape and be all discrete or all not, but are {components}"
            )
        batch = get_broadcast_shape(*(component.batch_shape for component in components))
        super().__init__(mixing_distribution, len(components), batch, components[0].event_shape)
        self.support = support or _merge_supports([component.support for component in components])
        self._domain = support or _merge_supports([component._domain for component in components])

    def _list_components(self) -> Iterable[tuple[Distribution, int]]:
        return [(component, 0) for component in (self._weights, *self.component_distributions)]

    def _sanitise_masked_parameters(self, mask: Array) -> Self:
        copied = copy.copy(self)
        copied.component_distributions = [
            component._sanitise_masked_parameters(mask) for component in self.component_distributions
        ]
        return copied

    def _evaluate_components(self, method: str, value: Array) -> Array:
        return stack_last_axis([getattr(x, method)(value) for x in self.component_distributions])

    def _stack_components(self, compute: Callable[[Distribution, Shape], Array], shape: Shape) -> Array:
        terms = [
            broadcast_result(compute(component, shape), shape + self.event_shape)
            for component in self.component_distributions
        ]
        return np.stack(terms, axis=len(shape))

    def _compute_decomposition(self) -> Decomposition | None:
        parts = []
        for index, component in enumerate(self.component_distributions):
            if self.event_shape or (decomposition := component._get_decomposition()) is None:
                return None
            parts.append(decomposition.scale_weights(self._weights.log_probs[..., index]))
        logits = stack_last_axis([part.log_continuous_weight for part in parts])
        continuous = MixtureGeneral(Categorical(logits=logits), [part.continuous for part in parts])
        return Decomposition(
            [mass for part in parts for mass in part.point_masses], continuous, logsumexp(logits)
        )


def _merge_supports(supports: Sequence[Any]) -> constraints.Constraint:
    first = supports[0]
    if all(support is first for support in supports):
        return first
    if all(isinstance(support, constraints.Range) for support in supports):
        low, high = -np.inf, np.inf
        if all(support.has_lower_bound for support in supports):
            low = functools.reduce(np.minimum, [support.lower_bound for support in supports])
        if all(support.has_upper_bound for support in supports):
            high = functools.reduce(np.maximum, [support.upper_bound for support in supports])
        return constraints.Range(low, high, is_discrete=first.is_discrete)
    if all(isinstance(support, constraints.independent) for support in supports):
        return constraints.independent(
            _merge_supports([x.base_constraint for x in supports]), first.reinterpreted_batch_ndims
        )
    if all(first._is_superset_of(support) for support in supports):
        return first
    raise ModelError(f"the components have different supports, {supports}; give the mixture's as support=")


def Mixture(mixing_distribution: Distribution, component_distributions: Any, **options: Any) -> Distribution:
    """Return a `MixtureSameFamily` for one batch of components, or a `MixtureGeneral` for a list."""
    kind = MixtureSameFamily if isinstance(component_distributions, Distribution) else MixtureGeneral
    return kind(mixing_distribution, component_distributions, **options)
