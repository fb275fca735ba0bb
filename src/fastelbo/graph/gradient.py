"""Reverse-mode differentiation of a graph, giving more graph."""

from collections.abc import Sequence
from typing import Any

from fastelbo.graph.node import (
    Elementwise,
    Node,
    add,
    broadcast,
    constant,
    get_broadcast_shape,
    get_constant_value,
    multiply,
    negative,
    subtract,
    unbroadcast,
)
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import sum_to
from fastelbo.graph.special_values import find_absorbing_nodes
from fastelbo.graph.traversal import sort_topologically


def _preserves_zero_adjoint(node: Node, position: int) -> bool:
    """Whether a zero adjoint of `node` always gives a zero adjoint of one input."""
    if node.op is multiply:
        other = get_constant_value(unbroadcast(node.inputs[1 - position]))
        return other is not None and bool((abs(other) < float("inf")).all())
    return node.op in (add, subtract, negative, ew.where, ew.maximum, ew.minimum)


def backpropagate(
    outputs: Sequence[Node], seeds: Sequence[Node], inputs: Sequence[Node], has_zeros: bool = False
) -> list[Node | None]:
    """Return the adjoints of `inputs`, None where there is no path, from the adjoints of `outputs`.

    An element that `where`, a mask or an index discards has a zero adjoint, and often a NaN
    derivative. Behind such ops, and throughout if the seeds `has_zeros`, zero times anything is zero.
    The same holds behind an op that maps an infinity to a finite value: see `special_values`.
    """
    adjoints: dict[Node, Any] = {}
    order = sort_topologically(outputs)
    with_zeros = find_absorbing_nodes(order).union(outputs if has_zeros else ())

    def receive(node: Node, adjoint: Node | dict[int, Node]) -> None:
        if isinstance(adjoint, dict):  # an op with several results gets their adjoints by position
            adjoints.setdefault(node, {}).update(adjoint)
        else:
            adjoint = sum_to(broadcast(adjoint, get_broadcast_shape(adjoint.shape, node.shape)), node.shape)
            adjoints[node] = adjoints[node] + adjoint if node in adjoints else adjoint

    for output, seed in zip(outputs, seeds, strict=True):
        receive(output, seed)
    for node in reversed(order):
        if node not in adjoints or not node.inputs:
            continue
        adjoint, guarded = adjoints.pop(node), node in with_zeros
        rule = node.op.build_guarded_adjoints if guarded else node.op.build_adjoints
        for position, (x, part) in enumerate(zip(node.inputs, rule(node, adjoint), strict=True)):
            if part is not None and x.varies:
                if (
                    guarded
                    and isinstance(node.op, Elementwise)
                    and not _preserves_zero_adjoint(node, position)
                ):
                    part = ew.guard_zero_adjoint(adjoint, part)
                receive(x, part)
                if guarded or node.op.discards:
                    with_zeros.add(x)
    return [adjoints.get(x) for x in inputs]


def build_gradient(output: Node, inputs: Sequence[Node]) -> list[Node]:
    """Return the gradient of a scalar with respect to each input."""
    return _build_vector_jacobian_product([output], [constant(1.0)], inputs)


def build_hessian_vector_product(
    output: Node, inputs: Sequence[Node], directions: Sequence[Node]
) -> list[Node]:
    """Return the Hessian of a scalar times `directions`, one for each input, by reverse-over-reverse mode."""
    return _build_vector_jacobian_product(build_gradient(output, inputs), directions, inputs)


def _build_vector_jacobian_product(
    outputs: Sequence[Node], seeds: Sequence[Node], inputs: Sequence[Node]
) -> list[Node]:
    adjoints = backpropagate(outputs, seeds, inputs)
    return [adjoint or broadcast(constant(0.0), x.shape) for x, adjoint in zip(inputs, adjoints, strict=True)]
