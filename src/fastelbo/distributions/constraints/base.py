"""The base class of constraints."""

import weakref
from typing import Any

import numpy as np

from fastelbo.distributions.numerics import append_unit_axes, to_real_array
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.graph.node import Node, unbroadcast

_certified: weakref.WeakKeyDictionary[Node, list[Constraint]] = weakref.WeakKeyDictionary()


class Constraint:
    """A set of values, each with `event_dim` axes. A subclass writes `__call__` and `feasible_like`."""

    event_dim: int = 0
    is_discrete: bool = False

    def __call__(self, value: Array) -> Array:
        raise NotImplementedError

    def check(self, value: Any) -> Array:
        """Return which values lie in the set. NaN never does."""
        with np.errstate(all="ignore"):
            return self(to_real_array(value))

    def feasible_like(self, prototype: Any) -> Array:
        """Return values inside the set, in the shape of `prototype`."""
        raise NotImplementedError

    def keep_or_replace(self, keep: Array, value: Array) -> Array:
        """Return `value` where `keep` is true, and a feasible value elsewhere."""
        return np.where(append_unit_axes(keep, self.event_dim), value, self.feasible_like(value))

    def certify(self, value: Array) -> Array:
        """Record that a traced value lies in the set, so that densities need not test it, and return it."""
        if is_traced(value):
            _certified.setdefault(unbroadcast(value.node), []).append(self)
        return value

    def provably_contains(self, value: Array) -> bool:
        """Whether a traced value is known to lie in the set, or on its edge through rounding."""
        return any(self._is_superset_of(other) for other in _certified.get(unbroadcast(value.node), ()))

    def _is_superset_of(self, other: Constraint) -> bool:
        return other is self

    def drop_traced_bounds(self) -> Constraint:
        """Return the constraint without its traced bounds, for validating data at trace time."""
        return self
