"""A graph for many values of one input at once, along a new first axis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.graph.node import (
    Broadcast,
    Elementwise,
    Node,
    broadcast,
    get_constant_value,
    make_node,
    placeholder,
    unbroadcast,
)
from fastelbo.graph.ops import views
from fastelbo.graph.ops.linalg import LinalgOp
from fastelbo.graph.ops.loops import CumulativeSum, Loop, LoopResult, cumulative_sum, make_loop
from fastelbo.graph.ops.reductions import Contract, Max, Sum, contract_to, max_over, sum_to
from fastelbo.graph.ops.views import Gather, Pad, Reshape, Scatter, Slice, Transpose, move_axis, reshape
from fastelbo.graph.traversal import sort_topologically, transform_graph


def vectorise_graph(outputs: Sequence[Node], given: Mapping[Node, Node], count: int) -> list[Node]:
    """Return each output `count` times over. `given` maps inputs to as many values of them, stacked."""
    new = _vectorise_nodes(outputs, given, count)
    return [new.get(x) or broadcast(x, (count, *x.shape)) for x in outputs]


def _vectorise_nodes(outputs: Sequence[Node], given: Mapping[Node, Node], count: int) -> dict[Node, Node]:
    """Map every node that depends on `given` to its stack."""
    new = dict(given)
    loops: dict[Node, Sequence[Node]] = {}
    for node in sort_topologically(outputs):
        if isinstance(node.op, LoopResult) and node.inputs[0] in loops:
            new[node] = loops[node.inputs[0]][node.op.position]
        elif any(x in new for x in node.inputs):
            if isinstance(node.op, Loop):
                loops[node] = _vectorise_loop(node.op, node.inputs, new, count)
            else:
                inputs = [new.get(x) or reshape(x, (1, *x.shape)) for x in node.inputs]
                new[node] = broadcast(_vectorise_op(node, inputs, new, count), (count, *node.shape))
    return new


def _align_stack(x: Node, ndim: int) -> Node:
    """Give a stack `ndim` axes after its first."""
    return reshape(x, x.shape[:1] + (1,) * (ndim + 1 - x.ndim) + x.shape[1:])


def _vectorise_op(node: Node, inputs: Sequence[Node], new: Mapping[Node, Node], count: int) -> Node:
    """Apply a node's op to stacks. Those of inputs that are not `new` have length 1."""
    shape, first = (count, *node.shape), inputs[0]
    reduced = [axis + 1 for axis, n in enumerate(node.shape) if n == 1]
    match node.op:
        case Elementwise() as op:
            pairs = zip(node.inputs, inputs, strict=True)
            return op(*(_align_stack(stack, node.ndim) if x in new else x for x, stack in pairs))
        case Broadcast():
            return _align_stack(first, node.ndim)
        case Reshape():
            return reshape(first, shape)
        case Transpose(axes):
            return views.transpose(first, [0, *(axis + 1 for axis in axes)])
        case Slice() as window:
            return views.slice_axis(first, window.axis + 1, window.get_key(node.shape[window.axis])[-1])
        case Pad(window):
            return make_node(Pad(replace(window, axis=window.axis + 1)), [first], shape)
        case Gather(axis):
            return _vectorise_gather(
                first, _check_index_range(views.expand_to_ndim(unbroadcast(inputs[1]), len(shape))), axis + 1
            )
        case Scatter(Gather(axis)):
            updates = broadcast(first, (count, *first.shape[1:]))
            indices = views.make_index_node(_check_index_range(inputs[1]), node.shape[axis])
            return make_node(Scatter(Gather(axis + 1)), [updates, indices], shape)
        case Sum():
            return sum_to(first, shape)
        case Max():
            return max_over(first, reduced)
        case Contract():
            return contract_to(first, inputs[1], shape)
        case CumulativeSum(reverse):
            return cumulative_sum(first, 1, reverse)
        case LinalgOp() as op:
            return make_node(op, [_align_stack(x, node.ndim) for x in inputs], shape)
    raise ModelError(f"{node} cannot be computed for several values of a discrete site")


def _vectorise_gather(source: Node, indices: Node, axis: int) -> Node:
    """Where the k-th value picks the k-th element, as in `mu[z]`, the gather is only a swap of axes."""
    data, length = get_constant_value(indices), source.shape[axis]
    is_in_order = data is not None and np.array_equal(data.ravel(), np.arange(length))
    if is_in_order and (source.shape[0], indices.shape[0]) == (1, length):
        return move_axis(move_axis(source, axis, 0), 1, axis)
    return views.gather(source, indices, axis)


def _check_index_range(indices: Node) -> Node:
    """Tracing turns an index that is out of range into infinity."""
    data = get_constant_value(unbroadcast(indices))
    if data is not None and np.isinf(data).any():
        raise ModelError(
            "one of its values is out of range for an array that it indexes; indices count from 0"
        )
    return indices


def _vectorise_loop(op: Loop, inputs: Sequence[Node], new: Mapping[Node, Node], count: int) -> list[Node]:
    """Return the stack of each of a loop's results."""
    initial_values, sequences, shared = op.split_inputs(inputs)
    body = transform_graph(op.body, replacements=dict(zip(op.shared, shared, strict=True)))
    given = {x: new[x] for x in shared if x in new}
    carries, steps = {}, {}
    for carry, first in zip(op.carries, initial_values, strict=True):
        if carry.varies:
            given[carry] = placeholder("carry", (count, *carry.shape))
            first = new.get(first) or broadcast(first, given[carry].shape)
        carries[given.get(carry, carry)] = first
    for step, sequence in zip(op.steps, sequences, strict=True):
        if sequence in new:
            given[step] = placeholder("step", (count, *step.shape))
            sequence = move_axis(new[sequence], 0, 1)
        steps[given.get(step, step)] = sequence
    stacks = vectorise_graph(body, given, count)
    updates, stacked, summed = op.split_results(stacks)
    updates = [stack if x.varies else own for x, own, stack in zip(op.carries, body, updates, strict=False)]
    last, stacked, summed = make_loop(op.length, carries, steps, updates, stacked, summed, op.reverse)
    last = [broadcast(x, (count, *carry.shape)) for x, carry in zip(last, op.carries, strict=True)]
    return [*last, *(move_axis(x, 1, 0) for x in stacked), *summed]
