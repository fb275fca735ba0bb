"""Row-separable expressions on streams, detached from their data."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastelbo.graph.node import Constant, Node, constant, make_node, placeholder
from fastelbo.graph.ops.views import move_axis
from fastelbo.graph.row_analysis import RowAxis, find_row_inputs, replace_rows
from fastelbo.graph.streams.nodes import Stream, find_streams, get_backing_array
from fastelbo.graph.streams.staging import read_as_float64
from fastelbo.graph.traversal import sort_topologically


def find_row_mixing_node(roots: Sequence[RowAxis]) -> Node | None:
    """Return a node that makes a row of `roots` depend on more than that row of the data, or None."""
    sources, shared = find_row_inputs(roots)
    for node, axis in sources:
        if not (isinstance(node.op, Constant) or (isinstance(node.op, Stream) and axis == 0)):
            return node
    return next(iter(find_streams(shared)), None)


def detach_arrays(roots: Sequence[RowAxis], others: Sequence[Node] = ()) -> tuple[RowwiseGraph, list[Any]]:
    """Separate `roots`, which mix no rows, from their arrays, whose rows move to axis 0."""
    inputs: list[Node] = []
    arrays: list[Any] = []

    def replace_source(node: Node, axis: int) -> Node:
        arrays.append(
            node.op.array if isinstance(node.op, Stream) else np.moveaxis(get_backing_array(node), axis, 0)
        )
        inputs.append(placeholder("rows", tuple(arrays[-1].shape), varies=False))
        return move_axis(inputs[-1], 0, axis)

    first, axis = roots[0]
    nodes = replace_rows(roots, first.shape[axis], replace_source)
    return RowwiseGraph(
        [(node, axis) for node, (_, axis) in zip(nodes, roots, strict=True)], inputs, others
    ), arrays


class RowwiseGraph:
    """Expressions by row, which hold no rows, so they are cheap to send to another process.

    `others` are nodes that must stay part of the same graph after unpickling, such as its latents.
    """

    def __init__(self, roots: Sequence[RowAxis], inputs: Sequence[Node], others: Sequence[Node]) -> None:
        self._roots, self._inputs, self.others = roots, inputs, others

    def bind_blocks(self, blocks: Sequence[Any]) -> list[Node]:
        """Return the expressions on some rows of each array."""
        data = {
            x: constant(read_as_float64(block), owned=True)
            for x, block in zip(self._inputs, blocks, strict=True)
        }
        return replace_rows(self._roots, len(blocks[0]), lambda node, axis: data[node])

    def __reduce__(self) -> tuple[Any, ...]:
        # Inputs go first, so that pickle never recurses deeply.
        order = sort_topologically([*self.others, *(node for node, _ in self._roots)])
        buffer = io.BytesIO()
        _GraphPickler(buffer).dump((order, self._roots, self._inputs, self.others))
        return _load_graph, (buffer.getvalue(),)


class _GraphPickler(pickle.Pickler):
    """Unpickling calls the node constructors, which intern the nodes."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Node):
            return NotImplemented
        if isinstance(value.op, Constant):
            return constant, (np.asarray(value.op.value), value.op.value.dtype.type)
        if value.inputs:
            return make_node, (value.op, value.inputs, value.shape)
        return Node, (value.op, (), value.shape, value.varies)


def _load_graph(pickled: bytes) -> RowwiseGraph:
    return RowwiseGraph(*pickle.loads(pickled)[1:])
