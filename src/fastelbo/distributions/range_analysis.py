"""Static range analysis (interval arithmetic) of traced values.

Densities use this to omit support checks that cannot fail, and to select the cheaper of two exact forms.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastelbo.graph.node import (
    IDENTITIES,
    Elementwise,
    Node,
    Op,
    View,
    add,
    divide,
    get_constant_value,
    multiply,
    negative,
    subtract,
    unbroadcast,
)
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import Sum
from fastelbo.graph.ops.special import ndtr
from fastelbo.graph.ops.views import Pad
from fastelbo.graph.tracing import Tracer, to_node
from fastelbo.graph.traversal import sort_topologically

# A NumPy array or a Tracer. NumPy's type stubs do not accept a Tracer, so this is Any.
type Array = Any
type Interval = tuple[float, float]

_UNBOUNDED = (-math.inf, math.inf)
# Maximum graph depth for bound inference. Link functions and bijections are much shallower.
_MAX_DEPTH = 8


def is_traced(*values: Array) -> bool:
    """Whether any of the values is known only when the kernel runs."""
    if len(values) == 1:  # the usual call, which is frequent
        return isinstance(values[0], Tracer)
    return any(isinstance(value, Tracer) for value in values)


def is_same(x: Array, y: Array) -> bool:
    """Whether `x` and `y` are provably equal after broadcasting."""
    if is_traced(x, y):
        return unbroadcast(to_node(x)) is unbroadcast(to_node(y))
    return (np.ndim(x) * np.ndim(y) == 0 or np.shape(x) == np.shape(y)) and bool(np.all(x == y))


def _find_argument(op: Op, node: Node) -> Node | None:
    if node.op is op:
        return node.inputs[0]
    if isinstance(node.op, View) and (inner := _find_argument(op, node.inputs[0])):
        return node.op.rebuild(node, [inner, *node.inputs[1:]])
    return None


def find_op_argument(op: Op, value: Array) -> Tracer | None:
    """Return x if `value` is op(x), perhaps indexed or reshaped since."""
    inner = _find_argument(op, value.node) if is_traced(value) else None
    return Tracer(inner) if inner else None


# The exp that makes a simplex from its logs. Its own log is exact, but unlike `ew.exp` it does not
# move sums of its products into log space, which would cost topic models an exp for every word.
simplex_exp = Elementwise("exp", np.exp, lambda g, out, x: (g * out,))
IDENTITIES[ew.log].append(lambda x: _find_argument(simplex_exp, x))


def has_exact_log(value: Array) -> bool:
    """Whether the log of a traced value simplifies, as that of an exp does."""
    return is_traced(value) and unbroadcast(ew.log(value.node)).op not in (ew.log, ew.log1p)


def is_provably_finite(value: Array) -> bool:
    """Whether a value holds neither infinite data nor the log of what may be zero."""
    if not is_traced(value):
        return bool(np.isfinite(value).all())
    for node in sort_topologically([value.node]):
        data = None if node.inputs else get_constant_value(node)
        if node.op in (ew.log, ew.log1p, ew.log1mexp) or (data is not None and np.isinf(data).any()):
            return False
    return True


def _multiply_intervals(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0.0 for a in x for b in y]
    return min(corners), max(corners)


def _divide_intervals(x: Interval, y: Interval) -> Interval:
    if y[0] < 0:
        return _UNBOUNDED
    return _multiply_intervals(x, (1 / y[1] if y[1] else math.inf, 1 / y[0] if y[0] else math.inf))


_OP_RANGES: dict[Op, Interval] = {
    **dict.fromkeys((ew.softplus, ew.square, ew.sqrt, ew.absolute, ew.hypot), (0.0, math.inf)),
    **dict.fromkeys(
        (ew.expit, ndtr, simplex_exp, ew.less, ew.less_equal, ew.equal, ew.not_equal), (0.0, 1.0)
    ),
    **dict.fromkeys((ew.tanh, ew.sin, ew.cos), (-1.0, 1.0)),
}
_INTERVAL_RULES: dict[Op, Callable[..., Interval]] = {
    add: lambda x, y: (x[0] + y[0], x[1] + y[1]),
    subtract: lambda x, y: (x[0] - y[1], x[1] - y[0]),
    negative: lambda x: (-x[1], -x[0]),
    ew.exp: lambda x: (0.0, 1.0 if x[1] <= 0 else math.inf),
    ew.expm1: lambda x: (-1.0, 0.0 if x[1] <= 0 else math.inf),
    multiply: _multiply_intervals,
    divide: _divide_intervals,
    ew.maximum: lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    ew.minimum: lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    ew.where: lambda _, x, y: (min(x[0], y[0]), max(x[1], y[1])),
}


def _compute_data_bounds(data: np.ndarray) -> Interval:
    """Return the minimum and maximum of `data`, ignoring NaN, which is masked or already rejected."""
    low = np.fmin.reduce(data, axis=None, dtype=np.float64, initial=math.inf)
    return float(low), float(np.fmax.reduce(data, axis=None, dtype=np.float64, initial=-math.inf))


def _infer_node_bounds(node: Node, depth: int) -> Interval:
    if (data := get_constant_value(unbroadcast(node))) is not None:
        return _compute_data_bounds(data)
    if node.op in _OP_RANGES:
        return _OP_RANGES[node.op]
    if node.op in _INTERVAL_RULES:
        return _INTERVAL_RULES[node.op](
            *(_infer_node_bounds(x, depth - 1) if depth else _UNBOUNDED for x in node.inputs)
        )
    if depth and isinstance(node.op, View):
        return _infer_node_bounds(node.inputs[0], depth - 1)
    if depth and isinstance(node.op, Sum | Pad) and _infer_node_bounds(node.inputs[0], depth - 1)[0] >= 0:
        return 0.0, math.inf
    return _UNBOUNDED


def infer_bounds(value: Array) -> Interval:
    """Return a lower and an upper bound on every element of `value`."""
    return (
        _infer_node_bounds(value.node, _MAX_DEPTH)
        if is_traced(value)
        else _compute_data_bounds(np.asarray(value))
    )


def is_ordered(low: Array, high: Array) -> bool:
    """Whether no element of `low` can exceed any of `high`."""
    return infer_bounds(low)[1] <= infer_bounds(high)[0]
