"""Recognises an array that is linear in a few latent values, with data as the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fastelbo.graph.node import (
    Node,
    Shape,
    View,
    add,
    align_ndim,
    divide,
    get_constant_value,
    multiply,
    negative,
    subtract,
)
from fastelbo.graph.ops.reductions import Contract, Sum
from fastelbo.graph.ops.views import reshape
from fastelbo.graph.rewrites.groups import is_within_size_limit
from fastelbo.graph.traversal import sort_topologically

# An expression with more parts than this was unrolled by a Python loop, and is not worth expanding.
_MAX_PARTS = 256


@dataclass(frozen=True)
class LinearPart:
    """`(weights * coefficients[indices]).sum(axis=0)`, where no coefficients means 1.

    Each slice along the first axis is one column of a design matrix, in the shape of the array.
    """

    coefficients: Node | None
    weights: np.ndarray
    indices: np.ndarray

    def map_arrays(self, function: Callable[[np.ndarray], np.ndarray]) -> LinearPart:
        return LinearPart(self.coefficients, function(self.weights), function(self.indices))

    def broadcast_to(self, shape: Shape) -> LinearPart:
        return self.map_arrays(lambda x: np.broadcast_to(align_ndim(x, len(shape)), (len(x), *shape)))


class _NotLinearError(Exception):
    pass


def find_linear_parts(array: Node) -> list[LinearPart] | None:
    """Return parts that add up to `array`. Any node smaller than the array can be a coefficient."""

    def is_leaf(node: Node) -> bool:
        return node.size < array.size or not node.varies

    order = sort_topologically([array], stop=is_leaf)
    if not is_within_size_limit(array.size, max((x.size for x in order if is_leaf(x)), default=array.size)):
        return None
    forms: dict[Node, list[LinearPart]] = {}
    try:
        with np.errstate(all="ignore"):
            for node in order:
                forms[node] = [_make_leaf_part(node)] if is_leaf(node) else _derive_linear_form(node, forms)
                if len(forms[node]) > _MAX_PARTS:
                    return None
    except _NotLinearError:
        return None
    return forms[array]


def _make_leaf_part(node: Node) -> LinearPart:
    shape = (1, *node.shape)
    if (data := get_constant_value(node)) is not None:
        return LinearPart(None, data[None], np.broadcast_to(0, shape))
    if not node.varies and node.size > 1:  # fed rows, which may be too many to list
        raise _NotLinearError
    return LinearPart(
        reshape(node, [node.size]), np.broadcast_to(1.0, shape), np.arange(node.size).reshape(shape)
    )


def _derive_linear_form(node: Node, forms: dict[Node, list[LinearPart]]) -> list[LinearPart]:
    op, inputs = node.op, node.inputs
    if op is add or op is subtract or op is negative:
        kept = [] if op is negative else forms[inputs[0]]
        last = [part if op is add else replace(part, weights=-part.weights) for part in forms[inputs[-1]]]
        return [part.broadcast_to(node.shape) for part in kept + last]
    if op is multiply or op is divide:
        return _multiply_linear_forms(inputs[0], inputs[1], forms, op is divide)
    if isinstance(op, View):
        indices = [data[None] for x in inputs[1:] if (data := get_constant_value(x)) is not None]
        return [part.map_arrays(lambda x: op.evaluate(node, x, *indices)) for part in forms[inputs[0]]]
    if isinstance(op, Sum | Contract):
        parts = (
            forms[inputs[0]]
            if isinstance(op, Sum)
            else _multiply_linear_forms(inputs[0], inputs[1], forms, False)
        )
        summed = [axis + 1 for axis, n in enumerate(node.shape) if n == 1]

        def to_columns(x: np.ndarray) -> np.ndarray:
            return np.moveaxis(x, summed, range(1, len(summed) + 1)).reshape(-1, *node.shape)

        return [part.map_arrays(to_columns) for part in parts]
    raise _NotLinearError


def _multiply_linear_forms(
    x: Node, y: Node, forms: dict[Node, list[LinearPart]], is_division: bool
) -> list[LinearPart]:
    if not is_division and y.varies and (not x.varies or x.size == 1):
        x, y = y, x
    shape = np.broadcast_shapes(x.shape, y.shape)
    columns = sum(len(part.weights) for part in forms[x])
    if not is_within_size_limit(columns * math.prod(shape), max(columns * x.size, y.size)):
        raise _NotLinearError
    parts = [part.broadcast_to(shape) for part in forms[x]]
    if (data := get_constant_value(y)) is not None:
        return [
            replace(part, weights=part.weights / data if is_division else part.weights * data)
            for part in parts
        ]
    if y.size > 1:
        raise _NotLinearError
    scale = reshape(1 / y if is_division else y, [1])
    return [
        replace(part, coefficients=part.coefficients * scale if part.coefficients else scale)
        for part in parts
    ]
