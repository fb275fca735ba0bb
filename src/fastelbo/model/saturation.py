"""A copy of a graph that cannot overflow. A NaN that is absent from the copy comes from overflow.

Zeros, infinities and the order of numbers are kept, so the model's own 0 / 0 or log(-1) is still NaN.
"""

import math
from collections.abc import Sequence

import numpy as np

from fastelbo.graph.node import Elementwise, Node, make_node
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.traversal import transform_graph

# Products and quotients of two numbers between this and its reciprocal stay in range.
_MAX_MAGNITUDE = 1e150
_LOG_MAX_MAGNITUDE = math.log(_MAX_MAGNITUDE)
# These ops can overflow in one step, so their argument also has (lower, upper) bounds.
_ARGUMENT_BOUNDS = {
    **dict.fromkeys(("exp", "expm1", "expit", "sinh", "cosh"), (-_LOG_MAX_MAGNITUDE, _LOG_MAX_MAGNITUDE)),
    "softplus": (-_LOG_MAX_MAGNITUDE, _MAX_MAGNITUDE),
}


def _soft_clip(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Clip `x`, but keep it strictly increasing, so that the bounds of an interval stay distinct."""
    clipped = np.clip(np.copysign(np.maximum(np.abs(x), 1 / _MAX_MAGNITUDE), x), low, high)
    return clipped * (x / clipped) ** 1e-3


# It must not count as discarding: that would turn the model's own 0 * inf, in a gradient, into zero.
_SOFT_CLIP_OP = Elementwise(
    "bounded", _soft_clip, lambda g, out, x, low, high: (ew.where(ew.equal(out, x), g, 0), None, None)
)


def _saturate_node(node: Node) -> Node | None:
    op = node.op
    if isinstance(op, Loop):
        return make_node(op.transform_body(saturate_graph), node.inputs, ())
    if not (isinstance(op, Elementwise) and node.varies):
        return None
    if op.name in _ARGUMENT_BOUNDS:
        node = op(_SOFT_CLIP_OP(node.inputs[0], *_ARGUMENT_BOUNDS[op.name]))
    return _SOFT_CLIP_OP(node, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)


def saturate_graph(outputs: Sequence[Node]) -> list[Node]:
    """Rebuild a graph with each result's magnitude clipped to [1e-150, 1e150]. It runs in NumPy only."""
    return transform_graph(outputs, _saturate_node)
