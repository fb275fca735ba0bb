"""The Lebesgue decomposition of a distribution into point masses and a continuous part.

A probability and a density have different units, so they cannot be added, rescaled by a Jacobian or
integrated together. Wrappers of a distribution with a point mass therefore compute from its decomposition,
and a model declares one site for the continuous part and one for the choice between the parts.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastelbo.distributions.range_analysis import Array


@dataclass(frozen=True)
class PointMass:
    """A value of each element that has the probability exp(`log_weight`)."""

    location: Array
    log_weight: Array


@dataclass(frozen=True)
class Decomposition:
    """A mixture of `point_masses` and the scalar distribution `continuous`, whose weights sum to 1.

    It describes each element separately, so everything broadcasts to batch_shape + event_shape.
    """

    point_masses: Sequence[PointMass]
    continuous: Any
    log_continuous_weight: Array

    def is_at_point_mass(self, value: Array) -> Array:
        matches = (value == mass.location for mass in self.point_masses)
        return functools.reduce(np.logical_or, matches, np.False_)

    def compute_log_prob(self, value: Array) -> Array:
        """Return the log probability where `value` is at a point mass, and the log density elsewhere."""
        log_mass = self._sum_point_masses(lambda location: value == location)
        log_density = self._weight_continuous(self.continuous.log_prob(value))
        return np.where(self.is_at_point_mass(value), log_mass, log_density)

    def compute_log_tail(self, value: Array, upper: bool) -> Array:
        """Return log P(X > `value`) if `upper`, else log P(X <= `value`)."""
        log_mass = self._sum_point_masses(lambda location: location > value if upper else location <= value)
        log_tail = self.continuous.log_survival(value) if upper else self.continuous.log_cdf(value)
        return np.minimum(add_log_weights([log_mass, self._weight_continuous(log_tail)]), 0.0)

    def _sum_point_masses(self, is_included: Callable[[Array], Array]) -> Array:
        return add_log_weights(
            [np.where(is_included(mass.location), mass.log_weight, -np.inf) for mass in self.point_masses]
        )

    def _weight_continuous(self, log_prob: Array) -> Array:
        """A continuous part of weight zero may be undefined, as after truncation to an empty range."""
        return np.where(self.log_continuous_weight == -np.inf, -np.inf, self.log_continuous_weight + log_prob)

    def map_parts(self, map_location: Callable[[Array], Array], continuous: Any) -> Decomposition:
        """Return the decomposition of map_location(X), whose continuous part is `continuous`."""
        masses = [PointMass(map_location(mass.location), mass.log_weight) for mass in self.point_masses]
        return Decomposition(masses, continuous, self.log_continuous_weight)

    def scale_weights(self, log_factor: Array) -> Decomposition:
        masses = [PointMass(mass.location, mass.log_weight + log_factor) for mass in self.point_masses]
        return Decomposition(masses, self.continuous, self.log_continuous_weight + log_factor)


def add_log_weights(log_weights: Sequence[Array]) -> Array:
    """Return the log of the summed weights, which is -inf for an empty sequence."""
    return functools.reduce(np.logaddexp, log_weights) if log_weights else -np.inf
