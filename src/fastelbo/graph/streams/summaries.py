"""Sums, maxima and products over the rows of streams, as in `X.mean(0)`, computed while tracing."""

import functools

import numpy as np

from fastelbo.graph.node import Input, Node, Op, Shape, broadcast, constant, get_constant_value, make_node
from fastelbo.graph.ops.reductions import Max, Reduction
from fastelbo.graph.ops.views import resize_axis
from fastelbo.graph.streams.nodes import find_sources, find_streams
from fastelbo.graph.streams.partitions import Partition, make_partitions
from fastelbo.graph.streams.rowwise import detach_arrays, find_row_mixing_node
from fastelbo.graph.streams.source import guard_sources
from fastelbo.graph.traversal import sort_topologically, transform_graph


def evaluate_stream_reductions(node: Node) -> Node:
    """Replace each reduction over the rows of streamed data by its value, in one pass over them."""
    return transform_graph([node], _evaluate_reduction)[0] if find_streams([node]) else node


def _evaluate_reduction(node: Node) -> Node | None:
    if not isinstance(node.op, Reduction) or any(isinstance(x.op, Input) for x in sort_topologically([node])):
        return None
    for axis, kept in enumerate(node.shape):
        length = max(x.shape[axis] for x in node.inputs)
        if kept == 1 < length:
            roots = [(broadcast(x, resize_axis(x.shape, axis, length)), axis) for x in node.inputs]
            if find_row_mixing_node(roots) is None:
                parts = make_partitions(*detach_arrays(roots)).map(
                    functools.partial(_reduce_partition, node.op, node.shape)
                )
                with guard_sources(find_sources([node])), np.errstate(all="ignore"):
                    return constant(
                        functools.reduce(np.maximum if isinstance(node.op, Max) else np.add, parts)
                    )
    return None


def _reduce_partition(op: Op, shape: Shape, partition: Partition) -> np.ndarray:
    result = get_constant_value(make_node(op, partition.build_nodes(), shape))
    assert result is not None
    return result
