"""NumPy's elementwise functions that are not ufuncs, such as `where` and `clip`, on traced values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.node import Broadcast, Elementwise, get_constant_value, placeholder
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.tracing.conversion import as_operand, to_node
from fastelbo.graph.tracing.dtypes import cast_array, cast_for_storage, promote_operands
from fastelbo.graph.tracing.tracer import Tracer, contains_tracer, register_function, wrap_node
from fastelbo.graph.traversal import sort_topologically


@register_function(np.where)
def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if x is None or y is None:
        raise TracingError("np.where on a traced condition needs both branches: np.where(condition, a, b)")
    branches, dtype = promote_operands(x, y)
    return wrap_node(ew.where(to_node(condition), *branches), dtype)


@register_function(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    (result, *choices), dtype = promote_operands(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = ew.where(to_node(condition), choice, result)
    return wrap_node(result, dtype)


def _describe_elementwise(function: Callable[[Any], Any], length: int, dtype: np.dtype) -> list[Any] | None:
    """List the ops and constants of `function` on a vector of `length`, or None if it is not elementwise."""
    x = placeholder("piece", (length,))
    dependents, description = {x}, list[Any]()
    for node in sort_topologically([to_node(function(Tracer(x, dtype)))]):
        if dependents.intersection(node.inputs):
            if not isinstance(node.op, Elementwise | Broadcast) or node.shape != x.shape:
                return None
            dependents.add(node)
            for operand in node.inputs:
                if operand not in dependents and operand.size > 1:
                    return None
                description.append(
                    (node.op, None if (value := get_constant_value(operand)) is None else value.tobytes())
                )
        last = node
    value = get_constant_value(last)
    return [*description, None if value is None else np.unique(value).tobytes()]


@register_function(np.piecewise)
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kwargs: Any) -> Any:
    x = as_operand(x)
    is_single = not isinstance(condlist, list | tuple) or (x.ndim and not np.ndim(condlist[0]))
    conditions = [as_operand(c).astype(bool) for c in ([condlist] if is_single else condlist)]
    if len(funclist) - len(conditions) not in (0, 1):
        raise ModelError("np.piecewise needs a function for each condition, and at most one more")
    if len(funclist) > len(conditions):
        conditions.append(~np.any(np.stack(conditions), axis=0))
    result = np.zeros(x.shape, x.dtype)
    for condition, piece in zip(conditions, funclist, strict=True):
        if condition.shape != x.shape:
            raise ModelError(f"np.piecewise got a condition of shape {condition.shape} for x of {x.shape}")
        if callable(piece):
            piece = _evaluate_piece(lambda values, f=piece: f(values, *args, **kwargs), x, condition)
        elif np.ndim(piece):
            raise TracingError("each piece of np.piecewise must be a function or a scalar")
        result = np.where(condition, cast_for_storage(piece, x.dtype), result)
    return result


def _evaluate_piece(function: Callable[..., Any], x: Any, condition: Any) -> Any:
    """Return an array that equals `function(x[condition])` where `condition` is true."""
    if not contains_tracer(condition):
        if not condition.any():
            return 0
        values = np.broadcast_to(function(x.ravel()[condition.ravel()]), int(condition.sum()))
        return values[np.cumsum(condition).reshape(x.shape) - 1]
    # The selection is unknown, so the function gets all of x. Two lengths reveal a use of len(x).
    first, second = (_describe_elementwise(function, length, x.dtype) for length in (2, 3))
    if first is None or first != second:
        raise TracingError(
            "np.piecewise with a traced condition needs elementwise functions. Use np.where, and where= "
            "in reductions"
        )
    values = function(x.flatten())
    return values.reshape(x.shape) if np.ndim(values) else values


@register_function(np.choose)
def _choose(a: Any, choices: Any, mode: str = "raise") -> Any:
    nodes, dtype = promote_operands(*choices)
    index, *options = np.broadcast_arrays(as_operand(a), *(Tracer(x, dtype) for x in nodes))
    if mode not in ("raise", "wrap", "clip"):
        raise ModelError(f'mode must be "raise", "wrap" or "clip", but got {mode!r}')
    if mode != "raise":
        index = index % len(options) if mode == "wrap" else np.clip(index, 0, len(options) - 1)
    return np.take_along_axis(np.stack(options), index[None], 0)[0]


@register_function(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = [
        (bound if type(bound) in (int, float) else as_operand(bound), limit)
        for bound, limit in zip(
            (a_min, min, a_max, max), (np.maximum, np.maximum, np.minimum, np.minimum), strict=True
        )
        if bound is not None
    ]
    a = cast_array(a, np.result_type(as_operand(a), *(bound for bound, _ in bounds)))
    for bound, limit in bounds:
        a = limit(a, bound)
    return a


@register_function(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if decimals < 0:
        return cast_for_storage(np.rint(a / 10.0**-decimals) * 10.0**-decimals, a.dtype)
    if a.dtype.kind in "iu":
        return a
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


@register_function(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = a if type(a) in (int, float) else as_operand(a), b if type(b) in (int, float) else as_operand(b)
    b = b * 1.0
    is_close = (a == b) | ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b))
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


@register_function(np.sinc)
def _sinc(x: Any) -> Any:
    return np.where(x, np.sin(math.pi * x) / (math.pi * x), 1.0)


register_function(np.real)(lambda val: val)
register_function(np.fix)(lambda x: np.trunc(x))
register_function(np.isneginf)(lambda x: x == -math.inf)
register_function(np.isposinf)(lambda x: x == math.inf)
register_function(np.divmod)(lambda x, y: (np.floor_divide(x, y), np.remainder(x, y)))
