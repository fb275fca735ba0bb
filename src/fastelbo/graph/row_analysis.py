"""Row-separability analysis, and the restriction of row-separable expressions to selected rows."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fastelbo.graph.node import Node, broadcast, get_constant_value
from fastelbo.graph.ops.views import Gather, get_non_unit_axes, resize_axis, take
from fastelbo.graph.traversal import sort_topologically

# A node, and the axis along which its rows lie.
type RowAxis = tuple[Node, int]


def find_row_dependencies(roots: Iterable[RowAxis]) -> dict[RowAxis, Sequence[int | None] | None]:
    """Follow rows from `roots` towards the inputs, and return each node's input axes, inputs first.

    Where that is None, the node is a row source: data, a latent, or an op that mixes rows.
    """
    axes: dict[Node, dict[int, None]] = {}
    for node, axis in roots:
        axes.setdefault(node, {})[axis] = None
    dependencies = {}
    for node in reversed(sort_topologically(list(axes))):
        for axis in axes.get(node, ()):
            dependencies[node, axis] = inputs = node.op.get_input_axes(node, axis)
            for x, input_axis in zip(node.inputs, inputs or (), strict=False):
                if input_axis is not None:
                    axes.setdefault(x, {})[input_axis] = None
    return dict(reversed(dependencies.items()))


def find_row_inputs(roots: Iterable[RowAxis]) -> tuple[list[RowAxis], list[Node]]:
    """Return the row sources of `roots`, and the nodes that every row reads in full."""
    sources, shared = [], []
    for (node, axis), input_axes in find_row_dependencies(roots).items():
        if input_axes is None:
            sources.append((node, axis))
        else:
            shared += [x for x, input_axis in zip(node.inputs, input_axes, strict=True) if input_axis is None]
    return sources, shared


def select_rows(roots: Sequence[RowAxis], rows: np.ndarray | Node) -> list[Node]:
    """Return each root on the selected `rows` only, without computing the others."""
    return replace_rows(roots, rows.size, lambda node, axis: take(node, rows, axis))


def replace_rows(
    roots: Sequence[RowAxis], length: int, replace_source: Callable[[Node, int], Node]
) -> list[Node]:
    """Return each root on `length` other rows, which `replace_source` supplies for each row source."""
    new: dict[RowAxis, Node] = {}
    for (node, axis), input_axes in find_row_dependencies(roots).items():
        if input_axes is None:
            new[node, axis] = replace_source(node, axis)
        else:
            inputs = [
                x if input_axis is None else new[x, input_axis]
                for x, input_axis in zip(node.inputs, input_axes, strict=True)
            ]
            resized_node = Node(node.op, node.inputs, resize_axis(node.shape, axis, length), node.varies)
            new[node, axis] = node.op.rebuild(resized_node, inputs)
    return [new[root] for root in roots]


def remove_identity_gather(node: Node) -> Node | None:
    """Rewrite `x[arange(len(x))]`, as produced by a plate's index, to `x`."""
    if not isinstance(node.op, Gather):
        return None
    source, indices = node.inputs[0], get_constant_value(node.inputs[1])
    length = source.shape[node.op.axis]
    if indices is None or get_non_unit_axes(indices.shape) != [node.op.axis] or indices.size != length:
        return None
    return broadcast(source, node.shape) if np.array_equal(indices.ravel(), np.arange(length)) else None
