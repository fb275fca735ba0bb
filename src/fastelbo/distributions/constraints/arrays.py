"""Constraints on vectors and matrices, and other constraints defined by a predicate."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastelbo.distributions.constraints.base import Constraint
from fastelbo.distributions.constraints.ranges import format_bound, nonnegative_integer, real
from fastelbo.distributions.numerics import (
    broadcast_result,
    cholesky,
    get_diagonal,
    get_last_axes,
    to_real_array,
)
from fastelbo.distributions.range_analysis import Array, is_same, is_traced

# Tolerance for sums and symmetry; values converted from float32 satisfy it.
_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class independent(Constraint):
    """`base_constraint` on every element along the last `reinterpreted_batch_ndims` further axes."""

    base_constraint: Constraint
    reinterpreted_batch_ndims: int

    def __post_init__(self) -> None:
        vars(self)["event_dim"] = self.base_constraint.event_dim + self.reinterpreted_batch_ndims
        vars(self)["is_discrete"] = self.base_constraint.is_discrete

    def __call__(self, value: Array) -> Array:
        return np.all(self.base_constraint(value), axis=get_last_axes(self.reinterpreted_batch_ndims))

    def feasible_like(self, prototype: Any) -> Array:
        return self.base_constraint.feasible_like(prototype)

    def certify(self, value: Array) -> Array:
        return self.base_constraint.certify(value)

    def provably_contains(self, value: Array) -> bool:
        return self.base_constraint.provably_contains(value)

    def drop_traced_bounds(self) -> Constraint:
        return replace(self, base_constraint=self.base_constraint.drop_traced_bounds())

    def __repr__(self) -> str:
        return repr(self.base_constraint)


real_vector = independent(real, 1)
real_matrix = independent(real, 2)


@dataclass(frozen=True, eq=False, repr=False)
class multinomial(Constraint):
    """Vectors of counts that sum to `upper_bound`."""

    upper_bound: Array
    event_dim = 1
    is_discrete = True

    def __call__(self, value: Array) -> Array:
        return np.all(nonnegative_integer(value), axis=-1) & (np.sum(value, axis=-1) == self.upper_bound)

    def feasible_like(self, prototype: Any) -> Array:
        shape = np.shape(prototype)
        return to_real_array(self.upper_bound)[..., None] * np.broadcast_to(np.arange(shape[-1]) == 0, shape)

    def _is_superset_of(self, other: Constraint) -> bool:
        return isinstance(other, multinomial) and is_same(self.upper_bound, other.upper_bound)

    def drop_traced_bounds(self) -> Constraint:
        return independent(nonnegative_integer, 1) if is_traced(self.upper_bound) else self

    def __repr__(self) -> str:
        total = "total_count" if np.ndim(self.upper_bound) else format_bound(self.upper_bound)
        return f"counts that sum to {total}"


@dataclass(frozen=True, repr=False)
class zero_sum(Constraint):
    """Arrays that sum to zero along each of the last `event_dim` axes."""

    event_dim: int = 1

    def __call__(self, value: Array) -> Array:
        value = to_real_array(value)
        axes = get_last_axes(self.event_dim)
        tolerance = _TOLERANCE * (1 + np.sum(np.abs(value), axis=axes, keepdims=True))
        tests = (np.all(np.abs(np.sum(value, axis, keepdims=True)) < tolerance, axis=axes) for axis in axes)
        return functools.reduce(operator.and_, tests)

    def feasible_like(self, prototype: Any) -> Array:
        return np.zeros(np.shape(prototype))

    def _is_superset_of(self, other: Constraint) -> bool:
        return other == self

    def __repr__(self) -> str:
        return "zero_sum"


@dataclass(frozen=True, eq=False, repr=False)
class _PredicateConstraint(Constraint):
    """A set with no parameters. `example` gives a member from the length of the last axis."""

    name: str
    event_dim: int = field()  # without the base class's default
    test: Callable[[Array], Array]
    example: Callable[[int], Any]
    subsets: tuple[Constraint, ...] = ()

    def __call__(self, value: Array) -> Array:
        return self.test(to_real_array(value))

    def feasible_like(self, prototype: Any) -> Array:
        shape = np.shape(prototype)
        return broadcast_result(self.example(shape[-1] if shape else 1), shape)

    def _is_superset_of(self, other: Constraint) -> bool:
        return other is self or other in self.subsets

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name


def _is_one(x: Array) -> Array:
    return np.abs(x - 1) <= _TOLERANCE


def _is_increasing(x: Array) -> Array:
    return real_vector(x) & np.all(x[..., 1:] > x[..., :-1], axis=-1)


def _is_lower_cholesky(x: Array) -> Array:
    is_lower = np.all((x == 0) | np.tri(x.shape[-1], dtype=bool), axis=(-2, -1))
    return real_matrix(x) & is_lower & np.all(get_diagonal(x) > 0, axis=-1)


def _is_positive_definite(x: Array) -> Array:
    sd = np.sqrt(np.abs(get_diagonal(x)))
    is_symmetric = np.abs(x - x.mT) <= _TOLERANCE * sd[..., None] * sd[..., None, :]
    return np.all(is_symmetric, axis=(-2, -1)) & np.all(get_diagonal(cholesky(x)) > 0, axis=-1)


def _make_increasing_vector(length: int) -> np.ndarray:
    return np.arange(1.0, length + 1)


# Numbers and both infinities, as logits and the bounds of a truncation may be.
extended_real = _PredicateConstraint("extended_real", 0, lambda x: x == x, lambda n: 0.0)
simplex = _PredicateConstraint(
    "simplex", 1, lambda x: np.all(x >= 0, axis=-1) & _is_one(np.sum(x, axis=-1)), lambda n: 1 / n
)
# Unnormalised log probabilities. Some, but not all, may be -inf.
log_weights = _PredicateConstraint(
    "log_weights",
    1,
    lambda x: np.all(x < math.inf, axis=-1) & np.any(x > -math.inf, axis=-1),
    lambda n: 0.0,
)
positive_ordered_vector = _PredicateConstraint(
    "positive_ordered_vector", 1, lambda x: _is_increasing(x) & (x[..., 0] > 0), _make_increasing_vector
)
ordered_vector = _PredicateConstraint(
    "ordered_vector", 1, _is_increasing, _make_increasing_vector, (positive_ordered_vector,)
)
corr_cholesky = _PredicateConstraint(
    "corr_cholesky",
    2,
    lambda x: _is_lower_cholesky(x) & np.all(_is_one(np.sum(np.square(x), axis=-1)), axis=-1),
    np.eye,
)
# These three are one set, with different bijections.
softplus_lower_cholesky = _PredicateConstraint("softplus_lower_cholesky", 2, _is_lower_cholesky, np.eye)
scaled_unit_lower_cholesky = _PredicateConstraint("scaled_unit_lower_cholesky", 2, _is_lower_cholesky, np.eye)
lower_cholesky = _PredicateConstraint(
    "lower_cholesky",
    2,
    _is_lower_cholesky,
    np.eye,
    (corr_cholesky, softplus_lower_cholesky, scaled_unit_lower_cholesky),
)
corr_matrix = _PredicateConstraint(
    "corr_matrix", 2, lambda x: _is_positive_definite(x) & np.all(_is_one(get_diagonal(x)), axis=-1), np.eye
)
positive_definite = _PredicateConstraint(
    "positive_definite", 2, _is_positive_definite, np.eye, (corr_matrix,)
)
