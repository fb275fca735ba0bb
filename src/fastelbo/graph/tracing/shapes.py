"""NumPy's functions that reshape, join, split and fill arrays, on traced values."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.node import broadcast, get_broadcast_shape
from fastelbo.graph.ops import views
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.aliasing import resolve_order
from fastelbo.graph.tracing.conversion import as_array, as_operand, to_node
from fastelbo.graph.tracing.data import as_data_array
from fastelbo.graph.tracing.dtypes import (
    cast_array,
    cast_for_storage,
    cast_node,
    check_dtype,
    needs_float64,
    promote_operands,
)
from fastelbo.graph.tracing.indexing import rearrange_elements
from fastelbo.graph.tracing.tracer import Array, Tracer, register_function, wrap_node


def make_shape_probe(x: Array) -> np.ndarray:
    """Return an array of the shape and type of `x` that takes no memory, for NumPy's own shape rules."""
    return np.ndarray(x.shape, x.dtype, bytes(x.dtype.itemsize), strides=(0,) * x.ndim)


def index_along_axis(x: Array, axis: int, key: Any) -> Any:
    """`x[key]` along one axis."""
    return x[(slice(None),) * normalize_axis_index(axis, x.ndim) + (key,)]


def _call_on_probe(function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    return as_data_array(function(make_shape_probe(x), *args, **kwargs))


def _reshape_with(function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    x = as_operand(x)
    return wrap_node(
        views.reshape(cast_node(x, x.dtype), function(make_shape_probe(x), *args, **kwargs).shape), x.dtype
    )


def _reshape_each_with(function: Callable[..., Any], *arrays: Any) -> Any:
    results = tuple(_reshape_with(function, x) for x in arrays)
    return results[0] if len(results) == 1 else results


def _transpose_with(function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    # The stride of each axis of the probe is its index, so the result's strides are the permutation.
    probe = np.lib.stride_tricks.as_strided(np.zeros(1, np.int8), (1,) * x.ndim, range(x.ndim))
    return wrap_node(views.transpose(x.node, function(probe, *args, **kwargs).strides), x.dtype)


def _rearrange_with(function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    return rearrange_elements(x, lambda positions: function(positions, *args, **kwargs))


def _register_rule(rule: Callable[..., Any], *functions: Any) -> None:
    for function in functions:
        register_function(function)(functools.partial(rule, function))


_register_rule(_call_on_probe, np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj)
_register_rule(_call_on_probe, np.tril_indices_from, np.triu_indices_from, np.diag_indices_from)
_register_rule(_reshape_with, np.squeeze, np.expand_dims)
_register_rule(_reshape_each_with, np.atleast_1d, np.atleast_2d, np.atleast_3d)
_register_rule(_transpose_with, np.transpose, np.swapaxes, np.moveaxis, np.rollaxis)
_register_rule(_transpose_with, np.matrix_transpose, np.linalg.matrix_transpose)
_register_rule(_rearrange_with, np.tile, np.delete, np.resize, np.rot90)


@register_function(sliding_window_view)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    return _rearrange_with(sliding_window_view, x, window_shape, axis)


register_function(np.astype)(lambda x, dtype, copy=True: x.astype(dtype, copy=copy))
register_function(np.copy)(lambda a, order="K", subok=False: a.astype(a.dtype, order))
register_function(np.result_type)(lambda *values: np.result_type(*(getattr(x, "dtype", x) for x in values)))


@register_function(np.reshape)
def _reshape(a: Any, shape: Any, order: str = "C", copy: bool | None = None) -> Any:
    if resolve_order(a, order) == "F":
        return _reshape(a.T, np.atleast_1d(shape)[::-1]).T
    return _reshape_with(np.reshape, a, shape)


@register_function(np.ravel)
def _ravel(a: Any, order: str = "C") -> Any:
    return _reshape(a, a.size, order)


@register_function(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    array = as_operand(array)
    is_unchanged = type(shape) is tuple and shape == array.shape
    shape = array.shape if is_unchanged else np.broadcast_shapes(shape)
    return wrap_node(broadcast(cast_node(array, array.dtype), shape), array.dtype)


@register_function(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    arrays = [as_operand(x) for x in args]
    shape = get_broadcast_shape(*(x.shape for x in arrays))
    return tuple(np.broadcast_to(x, shape) for x in arrays)


@register_function(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    return _broadcast_to(cast_array(fill_value, dtype), shape)


@register_function(np.full_like)
def _full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Any:
    """A result of floats is traced even if constant, so that any code can assign traced values to it."""
    a = as_operand(a)
    if dtype is not None or not needs_float64(fill_value, a.dtype):
        fill_value = cast_for_storage(fill_value, check_dtype(a.dtype if dtype is None else dtype))
    filled = _broadcast_to(fill_value, a.shape if shape is None else shape)
    return Tracer(to_node(filled), filled.dtype) if filled.dtype.kind == "f" and filled.size else filled


def _fill_like(
    value: float, a: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Any:
    return _full_like(a, value, dtype, order, shape=shape)


register_function(np.zeros_like, np.empty_like)(functools.partial(_fill_like, 0))
register_function(np.ones_like)(functools.partial(_fill_like, 1))


@register_function(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: int | None = 0, dtype: Any = None) -> Any:
    parts = [as_operand(x) if axis is not None else as_operand(x).ravel() for x in arrays]
    if any(part.ndim == 0 for part in parts):
        raise ModelError("np.concatenate cannot join scalars. Use np.stack, np.hstack or np.append")
    if dtype is not None and not all(np.can_cast(x.dtype, dtype, "same_kind") for x in parts):
        raise TracingError(f"cannot cast the arrays to dtype={np.dtype(dtype)} with casting='same_kind'")
    nodes, dtype = promote_operands(*(cast_array(x, dtype) for x in parts))
    return wrap_node(views.concatenate(nodes, normalize_axis_index(axis or 0, parts[0].ndim)), dtype)


@register_function(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, dtype: Any = None) -> Any:
    parts = [as_operand(x) for x in arrays]
    if len(shapes := {part.shape for part in parts}) > 1:
        raise ModelError(f"cannot stack arrays of shapes {' and '.join(map(str, sorted(shapes)))}")
    return _concatenate([_reshape_with(np.expand_dims, part, axis) for part in parts], axis, dtype)


@register_function(np.hstack)
def _hstack(tup: Sequence[Any], dtype: Any = None) -> Any:
    parts = [np.atleast_1d(as_operand(x)) for x in tup]
    return _concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype)


@register_function(np.vstack)
def _vstack(tup: Sequence[Any], dtype: Any = None) -> Any:
    return _concatenate([np.atleast_2d(as_operand(x)) for x in tup], 0, dtype)


register_function(np.dstack)(lambda tup: _concatenate([np.atleast_3d(as_operand(x)) for x in tup], 2))
register_function(np.append)(lambda arr, values, axis=None: _concatenate([arr, values], axis))


@register_function(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Any:
    return _concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in map(as_operand, tup)], 1)


@register_function(np.block)
def _block(arrays: Any) -> Any:
    if not isinstance(arrays, list):
        return as_operand(arrays)
    if any(isinstance(x, list) for row in arrays if isinstance(row, list) for x in row):
        raise make_unsupported_error("numpy.block with lists nested more than twice")
    if not any(isinstance(row, list) for row in arrays):
        return _concatenate([np.atleast_1d(as_operand(x)) for x in arrays], -1)
    return _concatenate([_concatenate([np.atleast_2d(as_operand(x)) for x in row], -1) for row in arrays], -2)


@register_function(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Any:
    arr, values = as_operand(arr), as_operand(values)
    original = np.arange(arr.size).reshape(arr.shape)
    added = np.arange(arr.size, arr.size + values.size).reshape(values.shape)
    return _concatenate([arr, cast_for_storage(values, arr.dtype)], None)[
        np.insert(original, obj, added, axis)
    ]


def _split_with(function: Callable[..., Any], ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    pieces = function(np.arange(ary.shape[axis]), indices_or_sections)
    return [
        index_along_axis(ary, axis, slice(piece[0], piece[-1] + 1) if len(piece) else slice(0))
        for piece in pieces
    ]


_register_rule(_split_with, np.split, np.array_split)
register_function(np.hsplit)(
    lambda ary, indices_or_sections: np.split(ary, indices_or_sections, min(ary.ndim - 1, 1))
)
register_function(np.vsplit)(lambda ary, indices_or_sections: np.split(ary, indices_or_sections))
register_function(np.unstack)(lambda x, axis=0: tuple(np.moveaxis(x, axis, 0)))


@register_function(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    flipped = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in flipped else 1) for k in range(m.ndim))]


register_function(np.flipud)(lambda m: _flip(m, 0))
register_function(np.fliplr)(lambda m: _flip(m, 1))


@register_function(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    a = a if a.ndim else a.ravel()
    return rearrange_elements(a, lambda positions: np.repeat(positions, repeats), axis)


@register_function(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if isinstance(axis, int) or (axis is None and a.ndim == 1):
        return rearrange_elements(a, lambda positions: np.roll(positions, shift), axis or 0)
    return _rearrange_with(np.roll, a, shift, axis)


@register_function(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Any:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _rearrange_with(np.pad, array, pad_width, mode)
    if mode != "constant":
        raise make_unsupported_error(f"numpy.pad with mode={mode!r}")
    array = as_operand(array)
    if isinstance(pad_width, dict):
        raise make_unsupported_error("numpy.pad with a dict as pad_width")
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    fills = np.broadcast_to(cast_for_storage(constant_values, array.dtype), widths.shape)
    for axis in range(array.ndim):
        before, after = (
            _full(views.resize_axis(array.shape, axis, widths[axis, side]), fills[axis, side])
            for side in (0, 1)
        )
        array = _concatenate([before, array, after], axis)
    return array


def _make_lower_mask(m: Any, k: int) -> np.ndarray:
    return np.tri(m.shape[max(m.ndim - 2, 0)], m.shape[-1], k, bool)


register_function(np.tril)(lambda m, k=0: np.where(_make_lower_mask(m, k), m, False))
register_function(np.triu)(lambda m, k=0: np.where(_make_lower_mask(m, k - 1), False, m))


@register_function(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ModelError(f'indexing must be "xy" or "ij", but got {indexing!r}')
    grids = _broadcast_arrays(*(as_operand(x).reshape(-1, *[1] * (len(xi) - k)) for k, x in enumerate(xi, 1)))
    return tuple(x.swapaxes(0, 1) for x in grids) if indexing == "xy" and len(xi) > 1 else grids


@register_function(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    start, stop = as_array(start) * 1.0, as_array(stop)
    return start + np.multiply.outer(np.linspace(0.0, 1.0, num, endpoint), stop - start)


@register_function(np.logspace)
def _logspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: float = 10.0) -> Any:
    if np.ndim(base):
        raise make_unsupported_error("numpy.logspace with an array as base")
    return base ** _linspace(start, stop, num, endpoint)


@register_function(np.geomspace)
def _geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    return start * np.exp(_linspace(0.0, np.log(stop / start), num, endpoint))


@register_function(np.apply_along_axis)
def _apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    axis, rows = normalize_axis_index(axis, arr.ndim), np.moveaxis(arr, axis, -1)
    indices = itertools.product(*map(range, rows.shape[:-1]))
    outputs = [as_operand(func1d(rows[index], *args, **kwargs)).copy() for index in indices]
    results = _stack([cast_for_storage(x, outputs[0].dtype) for x in outputs])
    result_axes = range(results.ndim - 1)
    results = results.reshape(rows.shape[:-1] + results.shape[1:])
    return np.moveaxis(results, [arr.ndim - 1 + k for k in result_axes], [axis + k for k in result_axes])
