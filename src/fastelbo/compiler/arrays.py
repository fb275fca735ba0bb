"""A node's array in a kernel: a function that reads any element, and the loops over all elements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastelbo.compiler.kernel_ops import SHORT_AXIS
from fastelbo.compiler.loop_ir import Access, Buffer, Counter, Expression, Index, Lookup, MemorySpace
from fastelbo.graph.node import Broadcast, Shape, View
from fastelbo.graph.ops.views import get_non_unit_axes, squeeze_shape

type Indices = Sequence[Index]
# Sorts a statement's loops by their lengths.
type LoopOrder = Callable[[int], int]


@dataclass(frozen=True)
class Value:
    """How to get a node's elements. If they lie in C order in a `buffer`, it is given too."""

    shape: Shape
    read: Callable[[Indices], Expression]
    buffer: Buffer | None = None
    depth: int = 0

    def read_broadcast(self, index: Indices) -> Expression:
        """Read the element that broadcasts to `index`."""
        return self.read(map_view_index(Broadcast(), self.shape, (), index))


def make_stored_value(buffer: Buffer, shape: Shape) -> Value:
    def read(index: Indices) -> Access:
        return Access(buffer, squeeze_shape(shape), tuple(index[axis] for axis in get_non_unit_axes(shape)))

    return Value(shape, read, buffer)


def make_temporary(shape: Shape, label: str, initial: float | None = None) -> Value:
    return make_stored_value(Buffer(MemorySpace.TEMPORARY, squeeze_shape(shape), label, initial), shape)


def slice_step(sequence: Value, counter: Counter) -> Value:
    return Value(sequence.shape[1:], lambda index: sequence.read([Index(counter), *index]))


def map_view_index(view: View, source: Shape, shape: Shape, index: Indices, *indices: Value) -> Indices:
    lookups = [lambda at, length, x=x: Index(Lookup(x.read_broadcast(at), length)) for x in indices]
    mapped = view.map_source_index(source, shape, index, *lookups)
    return [i if isinstance(i, Index) else Index(offset=i) for i in mapped]


def order_longest_first(length: int) -> int:
    """An `LoopOrder` that puts the longest axis outermost, where fusion removes it first."""
    return -length


def order_as_stored(length: int) -> int:
    """An `LoopOrder` that follows memory order, as arrays between BLAS calls need. Short axes go inside."""
    return -min(length, SHORT_AXIS + 1)


def make_counters(shape: Shape, order: LoopOrder) -> tuple[list[Counter], Indices]:
    """Return counters for `shape`, outermost first, and its index."""
    counters = {axis: Counter(shape[axis]) for axis in get_non_unit_axes(shape)}
    index = [Index(counters.get(axis)) for axis in range(len(shape))]
    return sorted(counters.values(), key=lambda counter: order(counter.length)), index


def make_data_value(data: np.ndarray, loop_order: LoopOrder) -> Value:
    order = sorted(get_non_unit_axes(data.shape), key=lambda axis: loop_order(data.shape[axis]))
    if order == get_non_unit_axes(data.shape):
        return make_stored_value(Buffer(MemorySpace.DATA, squeeze_shape(data.shape), data=data), data.shape)
    moved = make_data_value(np.moveaxis(data, order, range(len(order))).squeeze(), loop_order)
    return Value(data.shape, lambda index: moved.read([index[axis] for axis in order]))


def make_matrix_pointer(value: Value, leading: Indices) -> Access:
    """Point at the matrix that `leading` picks from a stored stack of them."""
    assert value.buffer is not None
    stack = value.shape[:-2]
    index = map_view_index(Broadcast(), stack, (), leading)
    return Access(
        value.buffer,
        squeeze_shape(value.shape),
        tuple(index[axis] for axis in get_non_unit_axes(stack)),
        True,
    )
