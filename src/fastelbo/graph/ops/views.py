"""Ops that rearrange elements: reshape, transpose, slice and gather, and the adjoints of the last two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.graph.node import (
    Adjoints,
    Broadcast,
    Node,
    Op,
    Shape,
    View,
    add,
    broadcast,
    constant,
    get_broadcast_axes,
    get_broadcast_shape,
    get_constant_value,
    make_node,
    unbroadcast,
)


def get_non_unit_axes(shape: Shape) -> list[int]:
    """List the axes whose length is not 1."""
    return [axis for axis, n in enumerate(shape) if n != 1]


def squeeze_shape(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def resize_axis(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


@dataclass(frozen=True)
class Reshape(View):
    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return values[0].reshape(len(values[0]), *node.shape)

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        return [reshape(adjoint, node.inputs[0].shape)]

    def map_source_index(
        self, source: Shape, shape: Shape, index: Sequence[Any], *lookups: Any
    ) -> Sequence[Any]:
        # Only for adding and dropping axes of length 1. Any other reshape reads its source flat.
        kept = (index[axis] for axis in get_non_unit_axes(shape))
        return [next(kept) if n != 1 else 0 for n in source]

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None] | None:
        source = node.inputs[0].shape
        if squeeze_shape(source) != squeeze_shape(node.shape):
            return None
        return [get_non_unit_axes(source)[get_non_unit_axes(node.shape).index(axis)]]

    def rebuild(self, node: Node, inputs: Sequence[Node]) -> Node:
        return reshape(inputs[0], node.shape)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if math.prod(shape) != x.size:
        raise ModelError(f"cannot reshape an array of shape {x.shape} to {shape}")
    if isinstance(x.op, Reshape):
        x = x.inputs[0]
    if x.shape == shape:
        return x
    if isinstance(x.op, Broadcast):
        source = x.inputs[0]
        if source.size == 1:
            return broadcast(reshape(source, ()), shape)
        if squeeze_shape(x.shape) == squeeze_shape(shape):
            padded = (1,) * (x.ndim - source.ndim) + source.shape
            lengths = (padded[axis] for axis in get_non_unit_axes(x.shape))
            return broadcast(reshape(source, [next(lengths) if n != 1 else 1 for n in shape]), shape)
    return make_node(Reshape(), [x], shape)


def expand_to_ndim(x: Node, ndim: int) -> Node:
    """Add leading axes of length 1."""
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return values[0].transpose(0, *(axis + 1 for axis in self.axes))

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        return [transpose(adjoint, [self.axes.index(axis) for axis in range(node.ndim)])]

    def map_source_index(
        self, source: Shape, shape: Shape, index: Sequence[Any], *lookups: Any
    ) -> Sequence[Any]:
        return [index[self.axes.index(axis)] for axis in range(len(index))]

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None]:
        return [self.axes[axis]]


def transpose(x: Node, axes: Sequence[int]) -> Node:
    """Permute the axes, given as non-negative numbers."""
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if isinstance(x.op, Transpose):
        return transpose(x.inputs[0], [x.op.axes[axis] for axis in axes])
    if isinstance(x.op, Broadcast):
        return broadcast(transpose(expand_to_ndim(x.inputs[0], x.ndim), axes), shape)
    return make_node(Transpose(tuple(axes)), [x], shape)


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    axes.insert(destination % x.ndim, source % x.ndim)
    return transpose(x, axes)


class Accumulation(Op):
    """The adjoint of a view: each element of the first input goes where `view` would read it from."""

    # The result's initial value, and the statement template that accumulates one element.
    initial: ClassVar[float] = 0.0
    update: ClassVar[str] = "{0} += {1}"

    @property
    def view(self) -> View:
        raise NotImplementedError


@dataclass(frozen=True)
class Slice(View):
    """Evenly spaced elements along one axis."""

    axis: int
    start: int
    step: int
    discards = True

    def get_key(self, length: int) -> tuple[slice, ...]:
        stop = self.start + self.step * length
        return (slice(None),) * (self.axis + 1) + (slice(self.start, None if stop < 0 else stop, self.step),)

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return values[0][self.get_key(node.shape[self.axis])]

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        return [make_node(Pad(self), [adjoint], node.inputs[0].shape)]

    def map_source_index(
        self, source: Shape, shape: Shape, index: Sequence[Any], *lookups: Any
    ) -> Sequence[Any]:
        return [i * self.step + self.start if axis == self.axis else i for axis, i in enumerate(index)]

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None] | None:
        return None if axis == self.axis else [axis]


@dataclass(frozen=True)
class Pad(Accumulation):
    """Zeros, with the input written into one slice."""

    window: Slice

    @property
    def view(self) -> View:
        return self.window

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        result = np.zeros((len(values[0]), *node.shape))
        result[self.window.get_key(node.inputs[0].shape[self.window.axis])] = values[0]
        return result

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        window = self.window
        stop = window.start + window.step * node.inputs[0].shape[window.axis]
        return [
            slice_axis(adjoint, window.axis, slice(window.start, None if stop < 0 else stop, window.step))
        ]

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None] | None:
        return self.window.get_input_axes(node, axis)


def slice_axis(x: Node, axis: int, key: slice) -> Node:
    """`x[key]` along one axis."""
    axis %= x.ndim
    source_indices = range(x.shape[axis])[key]
    if source_indices == range(x.shape[axis]):
        return x
    shape = resize_axis(x.shape, axis, len(source_indices))
    if isinstance(x.op, Broadcast):
        source = expand_to_ndim(x.inputs[0], x.ndim)
        return broadcast(source if source.shape[axis] == 1 else slice_axis(source, axis, key), shape)
    window = Slice(axis, source_indices.start, source_indices.step)
    if x.op is add:  # the last part of a concatenation, after data, need not be copied in and out
        rest, last = x.inputs
        is_last = last.op == Pad(window) and last.inputs[0].shape == shape
        if is_last and rest.shape == x.shape and get_constant_value(rest) is not None:
            return slice_axis(rest, axis, key) + last.inputs[0]
    return make_node(window, [x], shape)


def take_element(x: Node, axis: int, index: int) -> Node:
    """`x[index]` along one axis, which is dropped. `index` is in range and not negative."""
    axis %= x.ndim
    return reshape(slice_axis(x, axis, slice(index, index + 1)), x.shape[:axis] + x.shape[axis + 1 :])


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    """Join arrays along an axis, as a sum of padded parts; a kernel writes each into its slice."""
    axis %= parts[0].ndim
    shape = resize_axis(parts[0].shape, axis, sum(part.shape[axis] for part in parts if part.ndim > axis))
    result, start = broadcast(constant(0.0), shape), 0
    for part in parts:
        if part.ndim != len(shape) or resize_axis(part.shape, axis, shape[axis]) != shape:
            raise ModelError(f"cannot join shapes {parts[0].shape} and {part.shape} along axis {axis}")
        result += part if part.shape == shape else make_node(Pad(Slice(axis, start, 1)), [part], shape)
        start += part.shape[axis]
    return result


@dataclass(frozen=True)
class Gather(View):
    """`numpy.take_along_axis`, with the source and the indices broadcast along the other axes."""

    axis: int
    discards = True

    def compute_flat_indices(self, source: Shape, indices: np.ndarray) -> np.ndarray:
        """Return each result element's index in the flattened source, for the first draw's indices."""
        index = list(np.indices(source, sparse=True))
        index[self.axis] = validate_indices(indices[0], source[self.axis])
        return np.asarray(np.ravel_multi_index(tuple(index), source))

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        source, indices = values
        if len(indices) > 1:  # they are values of a discrete latent
            indices = validate_indices(indices, source.shape[self.axis + 1])
            return np.take_along_axis(source, indices, self.axis + 1)
        return source.reshape(len(source), -1).take(
            self.compute_flat_indices(node.inputs[0].shape, indices), axis=1
        )

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        source, indices = node.inputs
        return [make_node(Scatter(self), [adjoint, indices], source.shape), None]

    def map_source_index(
        self, source: Shape, shape: Shape, index: Sequence[Any], *lookups: Any
    ) -> Sequence[Any]:
        mapped = list(Broadcast().map_source_index(source, shape, index))
        mapped[self.axis] = lookups[0](index, source[self.axis])
        return mapped

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None]:
        source, indices = get_broadcast_axes(node, axis)
        return [None if axis == self.axis else source, indices]

    def rebuild(self, node: Node, inputs: Sequence[Node]) -> Node:
        return broadcast(gather(inputs[0], inputs[1], self.axis), node.shape)


@dataclass(frozen=True)
class Scatter(Accumulation):
    """Zeros, with each input element added at its index."""

    source: Gather

    @property
    def view(self) -> View:
        return self.source

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        updates, indices = values
        if len(indices) > 1:
            pairs = zip(np.broadcast_to(updates, (len(indices), *updates.shape[1:])), indices, strict=True)
            return np.concatenate([self.evaluate(node, x[None], own[None]) for x, own in pairs])
        source_indices = (
            self.source.compute_flat_indices(node.shape, indices) if updates.size else np.zeros(0, np.int64)
        )
        sums = [np.bincount(source_indices.ravel(), draw.ravel(), node.size) for draw in updates]
        return np.reshape(sums, (len(updates), *node.shape))

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        return [gather(adjoint, node.inputs[1], self.source.axis), None]


def validate_indices(indices: np.ndarray, length: int) -> np.ndarray:
    """Return indices into an axis of `length` as non-negative int64, or raise for one out of range."""
    is_invalid = ~((indices >= -length) & (indices < length))
    if is_invalid.any():
        location = f" at position {np.flatnonzero(is_invalid)[0]}" if indices.size > 1 else ""
        value = indices[is_invalid][0]
        hint = "; indices count from 0" if value == length else ""
        raise ModelError(f"index {value:.0f}{location} is out of range for an axis of length {length}{hint}")
    return np.where(indices < 0, indices + length, indices).astype(np.int64)


def make_index_node(indices: Node | np.ndarray, length: int) -> Node:
    """Make a node of indices into an axis of `length`. Those that are data are checked, and become int64."""
    if isinstance(indices, Node):
        data = get_constant_value(indices)
        if data is None or (data.dtype == np.int64 and data.max(initial=-1) < length):
            return indices
        indices = data
    return constant(validate_indices(indices, length), np.int64, owned=True)


def _reshape_indices(indices: Node | np.ndarray, shape: Shape) -> Node | np.ndarray:
    return indices.reshape(shape) if isinstance(indices, np.ndarray) else reshape(indices, shape)


def gather(x: Node, indices: Node | np.ndarray, axis: int) -> Node:
    """`take_along_axis`. Indices that are a node must not be negative, nor depend on a continuous latent."""
    axis %= x.ndim
    indices = make_index_node(indices, x.shape[axis])
    shape = get_broadcast_shape(resize_axis(x.shape, axis, 1), indices.shape)
    source = expand_to_ndim(unbroadcast(x), x.ndim)
    if source.shape[axis] == 1 and get_constant_value(indices) is not None:
        return broadcast(source, shape)
    source = broadcast(source, resize_axis(source.shape, axis, x.shape[axis]))
    gathered = get_broadcast_shape(resize_axis(source.shape, axis, 1), indices.shape)
    return broadcast(make_node(Gather(axis), [source, indices], gathered), shape)


def take(x: Node, indices: Node | np.ndarray, axis: int = 0) -> Node:
    """`numpy.take`: the axis is replaced by the indices' axes."""
    axis %= x.ndim
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    own = indices.shape or (1,)
    source = reshape(x, before + (1,) * (len(own) - 1) + (x.shape[axis],) + after)
    index_shape = (1,) * len(before) + own + (1,) * len(after)
    aligned_indices = _reshape_indices(indices, index_shape)
    return reshape(gather(source, aligned_indices, axis + len(own) - 1), before + indices.shape + after)


def add_at(x: Node, indices: Node | np.ndarray, length: int) -> Node:
    """Sum the rows of `x` by their indices, a vector, into an array of `length` rows."""
    column = make_index_node(_reshape_indices(indices, x.shape[:1] + (1,) * (x.ndim - 1)), length)
    return make_node(Scatter(Gather(0)), [x, column], resize_axis(x.shape, 0, length))
