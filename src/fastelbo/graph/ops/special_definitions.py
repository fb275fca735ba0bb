"""Constructors that define a special function from a single formula."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fastelbo.errors import TracingError
from fastelbo.graph.gradient import backpropagate
from fastelbo.graph.node import (
    Adjoints,
    Elementwise,
    Node,
    broadcast,
    constant,
    placeholder,
)
from fastelbo.graph.traversal import transform_graph


@functools.cache
def intern_scalar(value: float) -> Node:
    """The one node for a fixed number. Plain floats are new nodes each time, so nothing would be shared."""
    return constant(value)


def build_polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluate by Horner's method. `coefficients` start at degree 0."""
    total = intern_scalar(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + intern_scalar(coefficient)
    return total


def define_expanded_op(name: str, numpy: Callable[..., Any], formula: Callable[..., Node]) -> Elementwise:
    """An op with a NumPy meaning of its own, whose kernel and gradient both come from `formula`."""

    def rule(g: Node, out: Node, *inputs: Node) -> Adjoints:
        given = {placeholder(name, out.shape): broadcast(x, out.shape) for x in (g, *inputs)}
        seed, *arguments = given
        adjoints = backpropagate([formula(*arguments)], [seed], arguments)
        return transform_graph([adjoint or constant(0.0) for adjoint in adjoints], replacements=given)

    return Elementwise(name, numpy, rule, expand=formula, discards=True)


def define_helper_op(name: str, numpy: Callable[..., Any]) -> Elementwise:
    """An op for expansions and second derivatives, which is never differentiated itself."""

    def raise_no_derivative(*nodes: Node) -> Adjoints:
        raise TracingError(f"{name} has no derivative: special functions can be differentiated only twice")

    return Elementwise(name, numpy, raise_no_derivative)
