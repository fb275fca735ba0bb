"""Which element of an input each element of a result depends on.

Each element carries two bounds: the highest group index that it depends on, and the lowest, counted from
the end. Zero means none, so bounds merge by their maximum, and a view moves them as it moves two
draws. The analysis is conservative: an undecided dependence is assumed.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastelbo.graph.node import Broadcast, Elementwise, Node, View, align_ndim, get_constant_value
from fastelbo.graph.ops.linalg import LinalgOp
from fastelbo.graph.ops.loops import CumulativeSum, Loop, LoopResult
from fastelbo.graph.ops.reductions import Reduction
from fastelbo.graph.ops.views import Gather, Pad, Scatter
from fastelbo.graph.traversal import sort_topologically

NO_DEPENDENCE, MULTIPLE_DEPENDENCE = -1, -2


def find_element_dependence(
    outputs: Sequence[Node], source: Node, group_indices: np.ndarray
) -> list[np.ndarray]:
    """For each element of each output, give its one group index, NO_DEPENDENCE or MULTIPLE_DEPENDENCE.

    `group_indices` broadcasts to the shape of `source`, and counts from 0.
    """
    count = int(group_indices.max()) + 1
    start = _broadcast_bounds(np.stack([group_indices + 1, count - group_indices]).astype(np.int32), source)
    pairs = _propagate_bounds(outputs, {source: start})
    return [
        np.where(high + low > count + 1, MULTIPLE_DEPENDENCE, high - 1).astype(np.int64)
        for high, low in pairs
    ]


def _broadcast_bounds(bounds: np.ndarray, node: Node) -> np.ndarray:
    return np.broadcast_to(align_ndim(bounds, node.ndim), (2, *node.shape))


def _merge_bounds(bounds: Iterable[np.ndarray], ndim: int) -> np.ndarray:
    return functools.reduce(
        np.maximum, (align_ndim(x, ndim) for x in bounds), np.zeros((2,) + (1,) * ndim, np.int32)
    )


def _reduce_bounds(bounds: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    return bounds.max(axis=tuple(axis + 1 if axis >= 0 else axis for axis in axes), keepdims=True)


def _propagate_bounds(outputs: Sequence[Node], given: Mapping[Node, np.ndarray]) -> list[np.ndarray]:
    known: dict[Node, Any] = dict(given)
    for node in sort_topologically(outputs):
        if any(x in known for x in node.inputs):
            if isinstance(node.op, LoopResult):
                known[node] = _broadcast_bounds(known[node.inputs[0]][node.op.position], node)
            elif isinstance(node.op, Loop):
                known[node] = _propagate_through_loop(node.op, [_get_bounds(known, x) for x in node.inputs])
            else:
                known[node] = _broadcast_bounds(
                    _propagate_through_op(node, [_get_bounds(known, x) for x in node.inputs]), node
                )
    return [_get_bounds(known, x) for x in outputs]


def _get_bounds(known: Mapping[Node, np.ndarray], node: Node) -> np.ndarray:
    return known[node] if node in known else _broadcast_bounds(np.zeros(2, np.int32), node)


def _propagate_through_op(node: Node, inputs: Sequence[np.ndarray]) -> np.ndarray:
    indices = get_constant_value(node.inputs[-1])
    match node.op:
        case Elementwise() | Broadcast():
            parts = list(inputs)
        case Gather() as op if indices is not None:
            return op.evaluate(node, inputs[0], indices[None])
        case Gather(axis):
            parts = [_reduce_bounds(inputs[0], [axis]), inputs[1]]
        case Scatter(op) if indices is not None:
            result = np.zeros((2, node.size), np.int32)
            flat_indices = np.broadcast_to(
                op.compute_flat_indices(node.shape, indices[None]), node.inputs[0].shape
            )
            for row, bounds in zip(result, inputs[0], strict=True):
                np.maximum.at(row, flat_indices, bounds)
            return result.reshape(2, *node.shape)
        case View() | Pad():
            return node.op.evaluate(node, inputs[0])
        case Reduction():
            parts = [_reduce_bounds(x, [axis for axis, n in enumerate(node.shape) if n == 1]) for x in inputs]
        case CumulativeSum():
            parts = [_reduce_bounds(inputs[0], [0])]
        case LinalgOp():
            parts = [_reduce_bounds(x, [-2, -1]) for x in inputs]
        case _:
            parts = [x.reshape(2, -1).max(axis=1) for x in inputs]
    return _merge_bounds(parts, node.ndim)


def _propagate_through_loop(op: Loop, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Treat all steps as one, and iterate the carries' bounds to a fixed point."""
    carries, sequences, shared = op.split_inputs(inputs)
    others = [*(x.max(axis=1) for x in sequences), *shared]
    while True:
        given = dict(zip(op.carries + op.steps + op.shared, [*carries, *others], strict=True))
        updates, stacked, summed = op.split_results(_propagate_bounds(op.body, given))
        widened = list(map(np.maximum, carries, updates, strict=True))
        if all(map(np.array_equal, widened, carries, strict=True)):
            return [*carries, *stacked, *summed]
        carries = widened
