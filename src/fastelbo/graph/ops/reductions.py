"""Sums, maxima and products of arrays. Each keeps the reduced axes, with length 1."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.graph.node import (
    Adjoints,
    Broadcast,
    Node,
    Shape,
    View,
    broadcast,
    constant,
    get_broadcast_axes,
    get_broadcast_shape,
    get_constant_value,
    make_node,
    unbroadcast,
)
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.views import (
    Accumulation,
    expand_to_ndim,
    get_non_unit_axes,
    reshape,
    resize_axis,
    take_element,
)


def _get_reduced_shape(shape: Shape, axes: Iterable[int]) -> Shape:
    dropped = {axis % len(shape) for axis in axes}
    return tuple(1 if axis in dropped else n for axis, n in enumerate(shape))


class Reduction(Accumulation):
    """Reduces every axis along which the result has length 1."""

    @property
    def view(self) -> View:
        return Broadcast()

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None]:
        return get_broadcast_axes(node, axis)


def _get_reduced_axes(node: Node) -> tuple[int, ...]:
    return tuple(axis + 1 for axis, n in enumerate(node.shape) if n == 1)


@dataclass(frozen=True)
class Sum(Reduction):
    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return values[0].sum(axis=_get_reduced_axes(node), keepdims=True)

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        return [broadcast(adjoint, node.inputs[0].shape)]

    def rebuild(self, node: Node, inputs: Sequence[Node]) -> Node:
        return sum_to(inputs[0], node.shape)


def sum_to(x: Node, shape: Shape) -> Node:
    """Sum `x` down to `shape`, which broadcasts to its own."""
    if x.shape == shape:
        return x
    kept = (1,) * (x.ndim - len(shape)) + shape
    source = expand_to_ndim(unbroadcast(x), x.ndim)
    repeat_count = math.prod(
        n for n, own, k in zip(x.shape, source.shape, kept, strict=True) if own == k == 1
    )
    summed = tuple(1 if k == 1 else n for n, k in zip(source.shape, kept, strict=True))
    if summed != source.shape:
        source = make_node(Sum(), [source], summed)
    return reshape(broadcast(source * repeat_count, kept), shape)


def sum_over(x: Node, axes: Iterable[int]) -> Node:
    return sum_to(x, _get_reduced_shape(x.shape, axes))


def sum_all(x: Node) -> Node:
    """Sum all elements to a scalar."""
    return sum_to(x, ())


@dataclass(frozen=True)
class Max(Reduction):
    initial = -math.inf
    update = "{0} = maximum({0}, {1})"
    discards = True

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return values[0].max(axis=_get_reduced_axes(node), keepdims=True)

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        is_largest = ew.equal(node.inputs[0], node)
        return [ew.where(is_largest, adjoint / sum_to(is_largest, node.shape), 0)]


def max_over(x: Node, axes: Iterable[int]) -> Node:
    shape = _get_reduced_shape(x.shape, axes)
    if x.size == 0 and 0 not in shape:
        raise ModelError(f"an empty array, of shape {x.shape}, has no largest or smallest element")
    return x if shape == x.shape else make_node(Max(), [x], shape)


def logsumexp_over(x: Node, axes: Iterable[int]) -> Node:
    shape = _get_reduced_shape(x.shape, axes)
    summed = [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]]
    if not summed:
        return x
    if x.size == 0:
        return broadcast(constant(-math.inf), shape)
    if [x.shape[axis] for axis in summed] == [2]:  # a pair needs one exponential, not two
        return reshape(ew.logaddexp(take_element(x, summed[0], 0), take_element(x, summed[0], 1)), shape)
    largest = ew.stop_gradient(max_over(x, summed))
    return largest + ew.log(sum_to(ew.exp_relative(x, largest), shape))


@dataclass(frozen=True)
class Contract(Reduction):
    """The sum of a broadcast product, which is never stored: every kind of matrix product."""

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        operands: list[Any] = []
        for value in values:
            operands += [value.squeeze(), get_non_unit_axes(value.shape)]
        shape = (max(map(len, values)), *node.shape)
        large = max(value.size for value in values) > 256  # planning a BLAS call takes some 30 us
        return np.einsum(*operands, get_non_unit_axes(shape), optimize=large).reshape(shape)

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        x, y = node.inputs
        return [contract_to(adjoint, y, x.shape), contract_to(adjoint, x, y.shape)]

    def build_guarded_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        # A non-finite element makes every result that uses it non-finite, so their adjoints are all zero.
        return self.build_adjoints(
            Node(self, tuple(map(_zero_non_finite, node.inputs)), node.shape, True), adjoint
        )


def _zero_non_finite(x: Node) -> Node:
    origin = x
    while isinstance(origin.op, View):
        origin = origin.inputs[0]
    data = get_constant_value(x)
    is_finite = not origin.inputs if data is None else np.isfinite(data).all()
    return x if is_finite else ew.where(ew.less(ew.absolute(x), math.inf), x, 0)


def contract_to(x: Node, y: Node, shape: Shape) -> Node:
    """Sum `x * y` down to `shape`. All three have the same number of axes."""
    full = get_broadcast_shape(x.shape, y.shape, shape)
    x, y = (expand_to_ndim(unbroadcast(operand), len(shape)) for operand in (x, y))
    product = get_broadcast_shape(x.shape, y.shape)
    summed = tuple(1 if k == 1 else n for n, k in zip(product, shape, strict=True))
    if summed == product or 1 in (x.size, y.size):
        return sum_to(broadcast(x * y, full), shape)
    remaining = tuple(1 if n != s else f for n, s, f in zip(product, summed, full, strict=True))
    return sum_to(broadcast(make_node(Contract(), [x, y], summed), remaining), shape)


def contract(x: Node, y: Node, axes: Iterable[int]) -> Node:
    """Sum `x * y` over `axes` of the broadcast product."""
    shape = get_broadcast_shape(x.shape, y.shape)
    return contract_to(
        expand_to_ndim(x, len(shape)), expand_to_ndim(y, len(shape)), _get_reduced_shape(shape, axes)
    )


def matmul(x: Node, y: Node) -> Node:
    """Multiply matrices, or broadcast stacks of them."""
    if x.shape[-1] != y.shape[-2]:
        raise ModelError(f"shapes {x.shape} and {y.shape} do not match in a matrix product")
    product = contract(reshape(x, (*x.shape, 1)), reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])), [-2])
    return reshape(product, resize_axis(product.shape[:-1], product.ndim - 2, y.shape[-1]))
