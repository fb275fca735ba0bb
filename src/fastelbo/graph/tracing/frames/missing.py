"""Proves that a traced value has no NaN, in which case the libraries' rules for missing values are moot."""

from typing import Any

import numpy as np

from fastelbo.graph.node import Constant, Elementwise, Input, Node, View, get_constant_value
from fastelbo.graph.ops.loops import CumulativeSum
from fastelbo.graph.ops.views import Accumulation
from fastelbo.graph.tracing.tracer import Tracer, get_scan_depth
from fastelbo.graph.traversal import sort_topologically

# Elementwise ops that are finite for all finite inputs, short of overflow.
_TOTAL_OPS = """
    absolute add arcsinh arctan cbrt ceil cos cosh equal erf erfc exp expit expm1 floor hypot label less
    less_equal log_ndtr logaddexp maximum minimum multiply ndtr negative not_equal rint sign sin sinh softplus
    square subtract tanh trunc where
""".split()  # noqa: SIM905


def _is_nonzero(node: Node) -> bool:
    data = get_constant_value(node)
    return getattr(node.op, "name", "") == "exp" if data is None else bool(data.all())


def _preserves_finiteness(node: Node) -> bool:
    op = node.op
    if isinstance(op, Constant):
        return bool(np.isfinite(op.value).all())
    if isinstance(op, Elementwise):
        return op.name in _TOTAL_OPS or (op.name == "divide" and _is_nonzero(node.inputs[1]))
    if isinstance(op, Input):
        return not get_scan_depth()  # a scan's inputs may be data with NaN
    return isinstance(op, View | Accumulation | CumulativeSum)


def may_be_nan(array: Any) -> bool:
    """Whether an ndarray has a NaN, or a Tracer may have one for some value of the latents."""
    if not isinstance(array, Tracer):
        return bool(np.isnan(array).any())
    return array.dtype.kind == "f" and not all(map(_preserves_finiteness, sort_topologically([array.node])))
