"""Reading and writing the elements of traced arrays. A write to a view is applied to its parent."""

import math
from typing import Any

import numpy as np

from fastelbo.errors import TracingError
from fastelbo.graph.node import Node, broadcast
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops import views
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.aliasing import make_copy, make_possible_view, make_view
from fastelbo.graph.tracing.conversion import as_operand, to_node
from fastelbo.graph.tracing.dtypes import cast_for_storage, cast_node, needs_float64
from fastelbo.graph.tracing.indexing import Updater, getitem, is_basic_index, split_key
from fastelbo.graph.tracing.promotion import promote_array
from fastelbo.graph.tracing.tracer import (
    Tracer,
    contains_tracer,
    get_scan_depth,
    register_function,
    wrap_node,
)


def _split_leading_integers(x: Tracer, parts: tuple[Any, ...]) -> tuple[list[int], tuple[Any, ...]]:
    """Split a key into its leading integers, made non-negative, and the rest."""
    indices = []
    if all(is_basic_index(part) and not isinstance(part, Tracer) for part in parts):
        for part, length in zip(parts, x.shape, strict=False):
            if not isinstance(part, int | np.integer):
                break
            indices.append(int(views.validate_indices(np.asarray(part), length)))
    return indices, parts[len(indices) :]


def read_item(x: Tracer, key: Any) -> Any:
    """Return `x[key]`: a view for a basic index, and otherwise a copy."""
    parts = split_key(key)
    if x.view_link is not None or not x.contents.rows:
        result = getitem(x, parts)
    elif isinstance(key, slice) and (rows := range(len(x))[key]) and rows.step == 1:
        result = wrap_node(x.contents.concatenate_rows(rows), x.dtype)
    else:
        indices, rest = _split_leading_integers(x, parts)
        subarray = x.contents.get_subarray(indices, for_writing=False)
        result = getitem(Tracer(subarray.to_node(), x.dtype), rest)
    if x.memory.mask is not None and not contains_tracer(parts):
        return make_possible_view(x, result, lambda mask: mask[parts])
    if not all(map(is_basic_index, parts)):
        return make_copy(result, is_c_contiguous=False)
    if not (result.ndim or any(part is Ellipsis for part in parts)):
        return make_copy(result)

    def derive_view(array: Any) -> Any:
        if isinstance(array, Tracer):
            return array[parts]
        return array[tuple(0 if isinstance(part, Tracer) else part for part in parts)]  # for its strides

    return make_view(x, result, derive_view, key=parts)


def _require_writable(target: Any) -> Tracer:
    """Return the Tracer to write to for `target`, which may be an array of data."""
    x = target.get_tracer() if isinstance(target, Tracer) else promote_array(target)
    if x.is_scalar:
        raise TracingError("a scalar cannot be changed in place. Assign the result to a name instead")
    if x.view_link is not None and not x.view_link.is_writeable:
        raise TracingError(
            "this array is a read-only view, as from np.broadcast_to or np.diagonal. Call .copy() first"
        )
    if x.memory.scan_depth != get_scan_depth():
        raise TracingError(
            "a step of fe.scan can change in place only its arguments and the arrays that it creates. "
            "Pass the array in the carry"
        )
    if any(reference() is not None for reference in x.memory.exports):
        raise TracingError("np.asarray or a library still references this array. Write x = x.copy() first")
    return x


def _replace_elements(x: Node, dtype: np.dtype, parts: tuple[Any, ...], value: Node) -> Node:
    """Return the node of a copy of `x` after `x[parts] = value`."""
    is_whole = all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in parts)
    if is_whole and sum(part is not Ellipsis for part in parts) <= x.ndim:
        return broadcast(value, x.shape)
    return to_node(Updater(Tracer(x, dtype), parts).set(Tracer(value, dtype, is_operation=False)))


def _write_node(x: Tracer, parts: tuple[Any, ...], value: Node) -> None:
    """Do `x[parts] = value`, without checks or casts."""
    while (link := x.view_link) is not None:
        value = _replace_elements(x.node, x.dtype, parts, value)
        x, parts = link.parent, link.key or ()
        if link.key is None:
            indices = link.function(np.arange(x.size).reshape(x.shape))
            value = _scatter_view(x, indices, value)
    indices, rest = _split_leading_integers(x, parts)
    subarray = x.contents.get_subarray(indices, for_writing=True)
    old = subarray.to_node() if rest else subarray.base
    subarray.replace(_replace_elements(old, x.dtype, rest, value))
    x.memory.record_write()


def _scatter_view(parent: Tracer, indices: np.ndarray, value: Node) -> Node:
    """Return the node of `parent` with `value` at the flat `indices`."""
    axes = np.argsort(np.negative(indices.strides), stable=True).tolist()
    if indices.size == parent.size and np.array_equal(
        indices.transpose(axes).ravel(), np.arange(parent.size)
    ):
        return views.reshape(views.transpose(value, axes), parent.shape)  # avoids a gather
    flat = views.reshape(parent.node, [parent.size])
    return views.reshape(_replace_elements(flat, parent.dtype, (indices,), value), parent.shape)


def _write_values(x: Tracer, parts: tuple[Any, ...], value: Any) -> None:
    """Do `x[parts] = value`, where `value` has the dtype that `x` has afterwards."""
    _write_node(x, parts, cast_node(value, value.dtype))
    x.memory.dtype = value.dtype


def _select_values(x: Tracer, where: Any, value: Any) -> Tracer:
    selected = ew.where(to_node(where), cast_node(value, value.dtype), x.node)
    return Tracer(broadcast(selected, x.shape), value.dtype)


def store_output(target: Any, result: Any, where: Any = True, *, can_widen: bool = False) -> Any:
    """Write the result of an in-place operator or a function to `target`, its `out` argument.

    With `can_widen`, a float32 array whose elements all become functions of the latents becomes float64.
    """
    if not contains_tracer([target, result, where]):
        np.copyto(target, result, casting="unsafe", where=where)
        return target
    x = _require_writable(target)
    is_whole = where is True and x.size == x.memory.contents.base.size
    is_widened = can_widen and is_whole and needs_float64(result, x.dtype)
    value = result if is_widened else cast_for_storage(result, x.dtype)
    if where is not True:
        if (where := as_operand(where)).dtype != bool:
            raise TracingError(f"where= must be boolean, but has dtype {where.dtype}")
        value = _select_values(x, where, value)
    if x.memory.mask is not None:
        if where is not True or not isinstance(result, Tracer) or result.memory.mask is None:
            raise make_unsupported_error("out= or where= with a masked array")
        x.memory.mask = np.broadcast_to(result.memory.mask, x.shape)
    _write_values(x, (), value)
    return x


def assign_item(target: Any, key: Any, value: Any) -> None:
    """Do `target[key] = value`."""
    x, parts = _require_writable(target), split_key(key)
    if x.memory.mask is not None:
        raise make_unsupported_error("assignment to a masked array")
    link = value.view_link if isinstance(value, Tracer) else None
    if link is not None and link.parent is x and link.key is not None and _is_same_key(link.key, parts):
        return  # `x[key] += v` has already written through the view
    value = cast_for_storage(value, x.dtype)
    while value.shape[:1] == (1,):  # NumPy drops these axes
        value = value.reshape(value.shape[1:])
    if isinstance(key, Tracer) and key.kind is bool and not value.ndim and key.shape == x.shape[: key.ndim]:
        _write_values(x, (), _select_values(x, key.reshape(key.shape + (1,) * (x.ndim - key.ndim)), value))
    elif value.ndim and any(contains_tracer(part) and np.ndim(as_operand(part)) for part in parts):
        raise TracingError("indices that are traced may repeat, so write x = x.at[i].set(values) or .add")
    else:
        _write_values(x, parts, value)


def _is_same_key(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))


def apply_ufunc_at(ufunc: np.ufunc, target: Any, key: Any, values: Any = None) -> None:
    """Do `ufunc.at(target, key, values)`."""
    if ufunc not in (np.add, np.subtract):
        raise make_unsupported_error(f"{ufunc.__name__}.at")
    x, values = _require_writable(target), as_operand(values)
    if x.kind is not float and (values.dtype.kind == "f" or (x.kind is bool and ufunc is np.subtract)):
        raise make_unsupported_error(f"{ufunc.__name__}.at of {values.dtype} into {x.dtype}")
    assign_item(x, ..., getattr(Updater(x, key), ufunc.__name__)(values))


@register_function(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src_dtype = np.result_type(src, dst.dtype) if type(src) in (int, float) else as_operand(src).dtype
    if not np.can_cast(src_dtype, dst.dtype, casting):
        raise TracingError(f"np.copyto cannot cast {src_dtype} to {dst.dtype} with casting={casting!r}")
    store_output(dst, src, where)


@register_function(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    val = as_operand(val).ravel()
    indices = np.full(a.shape, -1)
    np.fill_diagonal(indices, np.arange(val.size), wrap)
    assign_item(a, indices >= 0, val[indices[indices >= 0]])


@register_function(np.nan_to_num)
def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = x = as_operand(x)
    if x.dtype.kind == "f":
        largest = float(np.finfo(x.dtype).max)
        fills = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
        for is_replaced, fill in zip((np.isnan(x), x == math.inf, x == -math.inf), fills, strict=True):
            result = np.where(is_replaced, cast_for_storage(fill, x.dtype), result)
    return make_copy(result) if copy or not x.ndim else store_output(x, result)
