"""Sets of scalars."""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

import numpy as np

from fastelbo.distributions.constraints.base import Constraint
from fastelbo.distributions.numerics import broadcast_result, to_real_array
from fastelbo.distributions.range_analysis import Array, is_ordered, is_same, is_traced
from fastelbo.graph.node import get_broadcast_shape


def format_bound(bound: Array) -> str:
    return "latent" if is_traced(bound) else "array" if np.ndim(bound) else f"{bound:.12g}"


@dataclass(frozen=True, eq=False, repr=False)
class Range(Constraint):
    """Finite numbers between two bounds, which may be arrays, traced or infinite."""

    lower_bound: Array = -math.inf
    upper_bound: Array = math.inf
    open_below: bool = False
    open_above: bool = False
    is_discrete: bool = False
    name: str = ""

    @property
    def has_lower_bound(self) -> bool:
        return is_traced(self.lower_bound) or not np.all(self.lower_bound == -math.inf)

    @property
    def has_upper_bound(self) -> bool:
        return is_traced(self.upper_bound) or not np.all(self.upper_bound == math.inf)

    def __call__(self, value: Array) -> Array:
        value = to_real_array(value)
        tests = [] if is_traced(value) else [np.isfinite(value)]
        if self.has_lower_bound:
            tests.append(value > self.lower_bound if self.open_below else value >= self.lower_bound)
        if self.has_upper_bound:
            tests.append(value < self.upper_bound if self.open_above else value <= self.upper_bound)
        if self.is_discrete:
            tests.append(value == np.floor(value))
        return functools.reduce(operator.and_, tests) if tests else np.ones(value.shape, bool)

    def feasible_like(self, prototype: Any) -> Array:
        low, high = self.lower_bound, self.upper_bound
        above, below = (True if is_traced(bound) else np.isfinite(bound) for bound in (low, high))
        with np.errstate(invalid="ignore"):
            inside = np.where(
                above, np.where(below, 0.5 * low + 0.5 * high, low + 1), np.where(below, high - 1, 0.0)
            )
        inside = np.floor(inside) if self.is_discrete else inside
        return broadcast_result(inside, get_broadcast_shape(np.shape(prototype), inside.shape))

    def provably_contains(self, value: Array) -> bool:
        between = is_ordered(self.lower_bound, value) and is_ordered(value, self.upper_bound)
        return (between and not self.is_discrete) or super().provably_contains(value)

    def _is_superset_of(self, other: Constraint) -> bool:
        if not isinstance(other, Range) or self.is_discrete > other.is_discrete:
            return False
        pairs = (self.lower_bound, other.lower_bound), (other.upper_bound, self.upper_bound)
        return all(is_same(*pair) or is_ordered(*pair) for pair in pairs)

    def drop_traced_bounds(self) -> Range:
        if not is_traced(self.lower_bound, self.upper_bound):
            return self
        return replace(
            self,
            lower_bound=-math.inf if is_traced(self.lower_bound) else self.lower_bound,
            upper_bound=math.inf if is_traced(self.upper_bound) else self.upper_bound,
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # `biject_to` distinguishes `softplus_positive` from `positive` by identity, so pickle by name.
        return self.name if globals().get(self.name) is self else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        if self.name:
            return self.name
        left = "(" if self.open_below or not self.has_lower_bound else "["
        right = ")" if self.open_above or not self.has_upper_bound else "]"
        kind = "integers in " if self.is_discrete else ""
        return f"{kind}{left}{format_bound(self.lower_bound)}, {format_bound(self.upper_bound)}{right}"


def interval(lower_bound: Any, upper_bound: Any) -> Range:
    """Numbers from `lower_bound` to `upper_bound`, both included. Bounds may depend on latents."""
    return Range(to_real_array(lower_bound), to_real_array(upper_bound))


def open_interval(lower_bound: Any, upper_bound: Any) -> Range:
    """Numbers strictly between the bounds."""
    return Range(to_real_array(lower_bound), to_real_array(upper_bound), open_below=True, open_above=True)


def greater_than(lower_bound: Any) -> Range:
    """Numbers above `lower_bound`."""
    return Range(to_real_array(lower_bound), open_below=True)


def greater_than_eq(lower_bound: Any) -> Range:
    """Numbers at or above `lower_bound`."""
    return Range(to_real_array(lower_bound))


def less_than(upper_bound: Any) -> Range:
    """Numbers below `upper_bound`."""
    return Range(upper_bound=to_real_array(upper_bound), open_above=True)


def less_than_eq(upper_bound: Any) -> Range:
    """Numbers at or below `upper_bound`."""
    return Range(upper_bound=to_real_array(upper_bound))


def integer_interval(lower_bound: Any, upper_bound: Any) -> Range:
    """Whole numbers from `lower_bound` to `upper_bound`, both included."""
    return Range(to_real_array(lower_bound), to_real_array(upper_bound), is_discrete=True)


def integer_greater_than(lower_bound: Any) -> Range:
    """Whole numbers from `lower_bound` on. As in NumPyro, the bound is included."""
    return Range(to_real_array(lower_bound), is_discrete=True)


real = Range(name="real")
positive = Range(0.0, open_below=True, name="positive")
softplus_positive = replace(positive, name="softplus_positive")
nonnegative = Range(0.0, name="nonnegative")
unit_interval = Range(0.0, 1.0)
circular = Range(-math.pi, math.pi, name="[-pi, pi]")
boolean = Range(0.0, 1.0, is_discrete=True, name="{0, 1}")
integer = Range(is_discrete=True, name="integers")
nonnegative_integer = Range(0.0, is_discrete=True, name="nonnegative integers")
positive_integer = Range(1.0, is_discrete=True, name="positive integers")
