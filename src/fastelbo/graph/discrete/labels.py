"""The values of discrete latents, which are the only latents that may serve as indices."""

import numpy as np

from fastelbo.graph.node import Elementwise, Input, Node, Shape, make_node
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.ops.reductions import sum_over
from fastelbo.graph.ops.views import Gather, Scatter, move_axis, reshape
from fastelbo.graph.traversal import sort_topologically, transform_graph


class Label(Input):
    """A discrete latent whose value is given from outside."""


# Marks whole numbers as the draw of a discrete latent. No gradient passes through them.
drawn_label = Elementwise("label", np.positive, None, expand=lambda x: x)


def make_label(name: str, shape: Shape) -> Node:
    return Node(Label(name), (), tuple(shape), True)


def is_discrete_valued(node: Node) -> bool:
    """Whether a node depends on no latents but discrete ones."""
    ancestors = sort_topologically([node], stop=lambda x: x.op is drawn_label or not x.varies)
    return not any(x.varies and type(x.op) is Input for x in ancestors)


def expand_dynamic_indexing(node: Node) -> Node | None:
    """Rewrite a gather or scatter whose indices vary by draw as comparisons, which vectorise."""
    if isinstance(node.op, Loop):
        op = node.op.transform_body(lambda body: transform_graph(body, expand_dynamic_indexing))
        return None if op.body == node.op.body else make_node(op, node.inputs, ())
    if not isinstance(node.op, Gather | Scatter) or not node.inputs[1].varies:
        return None
    source, indices = node.inputs
    gathers = isinstance(node.op, Gather)
    axis = node.op.axis if isinstance(node.op, Gather) else node.op.source.axis
    length = (source if gathers else node).shape[axis]
    matches = ew.equal(reshape(indices, (*indices.shape, 1)), np.arange(length))
    source = reshape(source, (*source.shape, 1))
    if gathers:
        options = move_axis(move_axis(source, axis, -1), -2, axis)
        chosen = reshape(sum_over(ew.where(matches, options, 0), [-1]), node.shape)
        return ew.where(ew.less(indices, length), chosen, np.nan)
    sums = sum_over(ew.where(matches, source, 0), [axis])
    return reshape(move_axis(sums, -1, axis), node.shape)
