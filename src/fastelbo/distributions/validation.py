"""Validation of parameters and observations, with the index of the first violation."""

import math
import operator
from typing import Any

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.constraints import Constraint
from fastelbo.distributions.range_analysis import Array, infer_bounds, is_traced
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape, get_broadcast_shape

_ROUNDING_TOLERANCE = 1e-9

_REQUIREMENTS: dict[Constraint, str] = {
    constraints.real: "finite",
    constraints.positive: "positive and finite",
    constraints.nonnegative: "nonnegative and finite",
    constraints.boolean: "0 or 1",
    constraints.integer: "a whole number",
    constraints.nonnegative_integer: "a nonnegative whole number",
    constraints.extended_real: "a number",
    constraints.simplex: "nonnegative and sum to 1",
    constraints.log_weights: "finite or -inf, and not all -inf",
    constraints.ordered_vector: "finite and strictly increasing",
    constraints.lower_cholesky: "lower triangular with a positive diagonal",
    constraints.positive_definite: "symmetric and positive definite",
}


def describe_requirement(constraint: Constraint) -> str:
    """Describe `constraint` as the end of the sentence "It must be ..."."""
    if isinstance(constraint, constraints.independent):
        return describe_requirement(constraint.base_constraint)
    return _REQUIREMENTS.get(constraint, f"in {constraint}")


def describe_first_violation(is_valid: Array, value: Array, event_dim: int, mask: Array | None) -> str | None:
    """Describe the first unmasked value where `is_valid` is false, as "-1 at row 3", or None."""
    if is_traced(is_valid, value, mask) or np.all(is_valid):
        return None
    is_invalid = ~np.asarray(is_valid)
    if mask is not None:
        get_broadcast_shape(is_invalid.shape, np.shape(mask))
        is_invalid = is_invalid & np.asarray(mask, bool)
    if not is_invalid.any():
        return None
    index = tuple(map(int, np.unravel_index(np.argmax(is_invalid), is_invalid.shape)))
    entry = np.broadcast_to(value, is_invalid.shape + value.shape[value.ndim - event_dim :])[index]
    if event_dim:
        formatted = " ".join(np.array2string(entry, separator=", ", threshold=16, edgeitems=2).split())
    else:
        formatted = repr(float(entry)).removesuffix(".0")
    formatted = formatted.replace("nan", "NaN")
    if np.ndim(is_valid) == 0:
        return formatted
    return (
        f"{formatted} at row {index[0]}"
        if len(index) == 1
        else f"{formatted} at row {index[0]}, index {index}"
    )


def compute_range_barrier(parameter: Array, upper: float = math.inf) -> Array:
    """Return -inf where a traced parameter is negative or above `upper` by more than rounding, else 0.

    Without it, a formula that does not take the log of `parameter` is finite for invalid values.
    """
    low, high = infer_bounds(parameter) if is_traced(parameter) else (0.0, upper)
    below = low < 0 and parameter < -_ROUNDING_TOLERANCE
    above = high > upper and parameter > upper + _ROUNDING_TOLERANCE
    return np.where(below | above, -np.inf, 0.0)


def parse_shape(shape: Any, name: str) -> Shape:
    """Convert an integer or a sequence of integers to a shape."""
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"{name} must be a tuple of whole numbers, but got {shape!r}") from None
    if any(length < 0 for length in lengths):
        raise ModelError(f"{name} must not be negative, but got {lengths}")
    return lengths


def require_exactly_one(owner: object, **options: Any) -> tuple[str, Any]:
    """Return the name and value of the one option that is not None."""
    given = [(name, value) for name, value in options.items() if value is not None]
    if len(given) != 1:
        raise ModelError(f"{type(owner).__name__} needs exactly one of {' and '.join(options)}")
    return given[0]
