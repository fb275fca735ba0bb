"""NumPy's indexing, and JAX's updated copies, on traced values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.discrete.labels import is_discrete_valued
from fastelbo.graph.node import Node, Shape, broadcast, constant, get_broadcast_shape
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops import views
from fastelbo.graph.streams import find_streams
from fastelbo.graph.tracing.conversion import as_array, as_operand, to_node
from fastelbo.graph.tracing.dtypes import cast_node
from fastelbo.graph.tracing.frames.libraries import is_labelled
from fastelbo.graph.tracing.tracer import (
    RECORDING,
    Array,
    Tracer,
    contains_tracer,
    get_common_kind,
    register_function,
    wrap_node,
)


def split_key(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def is_basic_index(part: Any) -> bool:
    """Whether NumPy returns a view for this part of a key."""
    if isinstance(part, Tracer):
        return part.is_scalar
    is_integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return is_integer or part is None or part is Ellipsis or isinstance(part, slice)


def as_index(index: Any) -> Any:
    """Return an integer or boolean ndarray, or an integer Tracer of data and discrete latents."""
    if np.ma.is_masked(index) or (isinstance(index, Tracer) and index.memory.mask is not None):
        raise ModelError("an index array has masked entries. Fill them, and mask the observations instead")
    is_column, index = is_labelled(index) and not contains_tracer(index), as_array(index)
    if is_column and get_common_kind(index) is int and index.min(initial=0) < 0:
        raise ModelError(
            f"a column used as an index is {index.min()} at row {index.argmin()}, which would count from "
            "the end. pandas gives the code -1 to a missing or unknown category: drop those rows, or give "
            "them a category of their own"
        )
    if isinstance(index, Tracer) and index.kind is bool:
        raise TracingError(
            "a traced mask would give a shape that depends on values. Write np.where(mask, x, 0)"
        )
    if isinstance(index, Tracer) and not is_discrete_valued(index.node):
        raise TracingError(
            "an index cannot depend on a latent, unless that is a discrete site and no step of fe.scan. "
            "Choose with np.where, interpolate with np.interp, or sample the index as a discrete site"
        )
    if get_common_kind(index) is float and index.size:
        raise ModelError("indices must be integers with none missing, not floats. Use .astype(int)")
    return index if index.size else index.astype(bool if get_common_kind(index) is bool else int)


def normalise_indices(index: Array, length: int) -> Node | np.ndarray:
    """Count negative indices from the end. The range of traced ones is checked when their scan ends."""
    if not isinstance(index, Tracer):
        return views.validate_indices(index, length)
    position = ew.where(ew.less(index.node, 0), index.node + length, index.node)
    if index.node.varies:  # infinity stays out of range when several indices are joined into one
        return ew.where(ew.less_equal(0, position) * ew.less(position, length), position, math.inf)
    if find_streams([index.node]) and not isinstance(lowest := index.min(), Tracer):
        for extreme in lowest, index.max():
            views.validate_indices(np.asarray(extreme), length)
        return position
    if (recording := RECORDING.get()) is not None and recording.scans:
        recording.scans[-1].append((index.node, length))
    return position


def _normalise_key(key: Any, shape: Shape) -> list[Any]:
    """Return one entry for each axis, None for each new axis, and the Ellipsis, which covers none."""
    parts: list[Any] = [
        part if part is None or part is Ellipsis or isinstance(part, slice) else as_index(part)
        for part in split_key(key)
    ]
    is_mask = [isinstance(part, np.ndarray) and part.dtype == bool for part in parts]
    widths = [
        part.ndim if mask else int(part is not None and part is not Ellipsis)
        for part, mask in zip(parts, is_mask, strict=True)
    ]
    if sum(widths) > len(shape) or sum(part is Ellipsis for part in parts) > 1:
        raise ModelError(f"too many indices for an array of shape {shape}")
    entries: list[Any] = []
    axis, rest = 0, [slice(None)] * (len(shape) - sum(widths))
    for part, mask, width in zip(parts, is_mask, widths, strict=True):
        if part is Ellipsis:
            entries, axis, rest = [*entries, Ellipsis, *rest], axis + len(rest), []
        elif mask and (not width or part.shape != shape[axis : axis + width]):
            raise ModelError(f"a mask of shape {part.shape} does not fit an array of shape {shape}")
        else:
            entries += part.nonzero() if mask else [part]
        axis += width
    return entries + rest


def _find_arange_axis(index: Array, length: int, ndim: int) -> int | None:
    """If `index` is 0, 1, ..., length - 1 along one of the last `ndim` axes, return that axis."""
    if isinstance(index, Tracer) or views.squeeze_shape(index.shape) != (length,):
        return None
    counts = np.array_equal(index.ravel(), np.arange(length))
    return views.get_non_unit_axes(index.shape)[0] + ndim - index.ndim if counts else None


def _take_advanced_indices(x: Node, indices: list[Array]) -> Node:
    """Index the leading axes of `x` by arrays that broadcast together."""
    count, joint = len(indices), get_broadcast_shape(*(index.shape for index in indices))
    lengths, rest = x.shape[:count], x.shape[count:]
    arange_axes = {_find_arange_axis(indices[k], lengths[k], len(joint)): k for k in range(count)}
    kept = {axis: k for axis, k in arange_axes.items() if axis is not None}
    if len(kept) == count - 1:  # as in x[arange(n), y], which reads row i for row i
        (free,) = set(range(count)) - set(kept.values())
        x = views.transpose(x, [*(kept[axis] for axis in sorted(kept)), free, *range(count, x.ndim)])
        x = views.reshape(x, [*(n if a in kept else 1 for a, n in enumerate(joint)), lengths[free], *rest])
        index_shape = indices[free].shape
        index = indices[free].reshape(
            (1,) * (len(joint) - len(index_shape)) + index_shape + (1,) * (len(rest) + 1)
        )
        return views.reshape(
            views.gather(x, normalise_indices(index, lengths[free]), len(joint)), joint + rest
        )
    size, flat = math.prod(lengths), as_array(0)
    for index, length in zip(indices, lengths, strict=True):
        position = normalise_indices(index, length)
        flat = flat * length + (Tracer(position, int) if isinstance(position, Node) else position)
    flat = flat.node if isinstance(flat, Tracer) else np.asarray(flat)
    return views.take(views.reshape(x, (size, *rest)), flat)


def getitem(x: Array, key: Any) -> Any:
    node, entries = cast_node(x, x.dtype), _normalise_key(key, x.shape)
    axis, arrays = 0, {}
    for entry in entries:
        if entry is None:
            node = views.reshape(node, (*node.shape[:axis], 1, *node.shape[axis:]))
        elif isinstance(entry, slice):
            node = views.slice_axis(node, axis, entry)
        elif entry is Ellipsis:
            continue
        elif isinstance(entry, np.ndarray) and not entry.ndim:
            node = views.take_element(node, axis, int(views.validate_indices(entry, node.shape[axis])))
            continue
        else:
            arrays[axis] = entry
        axis += 1
    if not arrays:
        return wrap_node(node, x.dtype)

    first = start = min(arrays)
    if len(arrays) == 1:
        node = views.take(node, normalise_indices(arrays[first], node.shape[first]), first)
    else:
        others = [axis for axis in range(node.ndim) if axis not in arrays]
        node = _take_advanced_indices(views.transpose(node, [*arrays, *others]), list(arrays.values()))
        start = 0
    # NumPy keeps the axes of adjacent advanced indices in position, and moves separated ones first.
    array_positions = [k for k, entry in enumerate(entries) if isinstance(entry, np.ndarray | Tracer)]
    destination = first if array_positions[-1] - array_positions[0] == len(array_positions) - 1 else 0
    block = range(start, start + max(index.ndim for index in arrays.values()))
    order = [axis for axis in range(node.ndim) if axis not in block]
    return wrap_node(views.transpose(node, [*order[:destination], *block, *order[destination:]]), x.dtype)


def rearrange_elements(
    x: Array, rearrange: Callable[[np.ndarray], np.ndarray], axis: int | None = None
) -> Any:
    """Trace a NumPy function that only moves elements, by applying it to their flat indices."""
    if axis is not None:
        return _take(x, rearrange(np.arange(x.shape[axis])), axis)
    return _take(x, rearrange(np.arange(x.size).reshape(x.shape)))


@register_function(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, mode: str = "raise") -> Any:
    a, indices = as_operand(a), as_index(indices).astype(int)
    a = a.ravel() if axis is None or not a.ndim else a
    axis = normalize_axis_index(axis or 0, a.ndim)
    if mode not in ("raise", "wrap", "clip"):
        raise ModelError(f'mode must be "raise", "wrap" or "clip", but got {mode!r}')
    if mode != "raise":
        indices = indices % a.shape[axis] if mode == "wrap" else np.clip(indices, 0, a.shape[axis] - 1)
    return getitem(a, (slice(None),) * axis + (indices,))


@register_function(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr, indices = as_operand(arr), as_index(indices).astype(int)
    arr, axis = (arr.ravel(), 0) if axis is None else (arr, normalize_axis_index(axis, arr.ndim))
    if indices.ndim != arr.ndim:
        raise ModelError(f"take_along_axis needs equally many axes, not {arr.shape} and {indices.shape}")
    return wrap_node(
        views.gather(cast_node(arr, arr.dtype), normalise_indices(indices, arr.shape[axis]), axis), arr.dtype
    )


@register_function(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    x, weights = as_index(x), as_array(weights)
    if isinstance(x, Tracer):
        raise TracingError("np.bincount needs data as its bins. Write np.zeros(n).at[bins].add(weights)")
    if weights.shape != x.shape:
        raise ModelError(f"bins of shape {x.shape} do not match weights of shape {weights.shape}")
    return wrap_node(views.add_at(to_node(weights), x.astype(int), len(np.bincount(x, minlength=minlength))))


@dataclass(frozen=True)
class Updater:
    """`x.at[key]`, whose methods return an updated copy of `x`."""

    array: Any
    key: Any = ()

    def __getitem__(self, key: Any) -> Updater:
        return Updater(self.array, key)

    def get(self) -> Any:
        return self.array[self.key].copy()

    def add(self, values: Any) -> Any:
        values = as_array(values)
        sums = self._scatter_add(to_node(values), self._get_positions())
        return wrap_node(
            to_node(self.array) + sums, float if get_common_kind(self.array, values) is float else int
        )

    def subtract(self, values: Any) -> Any:
        return self.add(-1 * as_array(values))

    def set(self, values: Any) -> Any:
        values, positions = as_array(values), self._get_positions()
        write_counts = self._scatter_add(constant(1.0), positions)
        if values.ndim == 0:
            new = to_node(values)
        elif isinstance(positions, Tracer):  # JAX leaves the result of duplicate indices unspecified
            new = self._scatter_add(to_node(values), positions) / ew.maximum(write_counts, 1)
        else:
            source_indices = np.zeros(self.array.shape, int)
            np.put(source_indices, positions, np.arange(positions.size))
            flat = _broadcast_and_flatten(to_node(values), positions.shape)
            new = views.take(flat, source_indices) if flat.size else write_counts
        return wrap_node(
            ew.where(write_counts, new, to_node(self.array)), get_common_kind(self.array, values)
        )

    def multiply(self, values: Any) -> Any:
        return self._apply_ufunc(np.multiply, values)

    def divide(self, values: Any) -> Any:
        return self._apply_ufunc(np.divide, values)

    def max(self, values: Any) -> Any:
        return self._apply_ufunc(np.maximum, values)

    def min(self, values: Any) -> Any:
        return self._apply_ufunc(np.minimum, values)

    def _apply_ufunc(self, ufunc: np.ufunc, values: Any) -> Any:
        positions = self._get_positions()
        if positions.size > 1 and (isinstance(positions, Tracer) or np.bincount(positions.ravel()).max() > 1):
            raise TracingError(
                f"an update by {ufunc.__name__} needs distinct indices that are data. "
                "Only .set, .add and .subtract take any others; for a product, add logs"
            )
        return self.set(ufunc(self.get(), as_array(values)))

    def _get_positions(self) -> Any:
        return as_array(getitem(np.arange(self.array.size).reshape(self.array.shape), self.key))

    def _scatter_add(self, values: Node, positions: Any) -> Node:
        flat = positions.ravel().node if isinstance(positions, Tracer) else positions.ravel()
        sums = views.add_at(_broadcast_and_flatten(values, positions.shape), flat, self.array.size)
        return views.reshape(sums, self.array.shape)


def _broadcast_and_flatten(values: Node, shape: Shape) -> Node:
    return views.reshape(broadcast(values, shape), [math.prod(shape)])
