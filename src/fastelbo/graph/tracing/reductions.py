"""NumPy's and SciPy's reductions, cumulative sums and differences, on traced values."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from scipy import special

from fastelbo.errors import ModelError
from fastelbo.graph.node import Node, broadcast, constant, multiply, placeholder
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops import views
from fastelbo.graph.ops.loops import cumulative_sum, make_loop
from fastelbo.graph.ops.reductions import logsumexp_over, max_over, sum_over
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.conversion import as_array, as_operand, lift_node_function, to_node
from fastelbo.graph.tracing.dtypes import (
    cast_array,
    cast_for_storage,
    cast_node,
    check_dtype,
    get_accumulator_dtype,
    needs_float64,
    wrap_total,
)
from fastelbo.graph.tracing.shapes import index_along_axis
from fastelbo.graph.tracing.tracer import UFUNCS, register_function, wrap_node

# A product of at most this many factors compiles faster unrolled than as a loop.
_MAX_UNROLLED_FACTORS = 4


def _normalise_axes(x: Any, axis: Any) -> tuple[int, ...]:
    is_whole = axis is None or (not x.ndim and axis in (0, -1))
    return tuple(range(x.ndim)) if is_whole else normalize_axis_tuple(axis, x.ndim)


def _reduce_axes(
    over: Callable[[Node, Sequence[int]], Node], x: Any, axis: Any, keepdims: bool, dtype: Any = float
) -> Any:
    axes, dtype = _normalise_axes(x, axis), np.dtype(dtype)
    result = over(cast_node(x, dtype), axes)
    if not keepdims:
        result = views.reshape(result, [n for k, n in enumerate(x.shape) if k not in axes])
    return wrap_total(result, dtype)


def _select_terms(a: Any, dtype: Any, where: Any, identity: bool) -> tuple[Any, np.dtype]:
    """Return `a` with `identity` where `where` is false, and the dtype to accumulate in."""
    a = as_operand(a)
    if where is not True:
        a = np.where(np.broadcast_to(as_operand(where), a.shape), a, identity)
    return a, get_accumulator_dtype(a.dtype) if dtype is None else check_dtype(dtype)


@register_function(np.sum, (np.add, "reduce"))
def _sum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a, dtype = _select_terms(a, dtype, where, False)
    total = _reduce_axes(sum_over, a, axis, keepdims, dtype)
    return total if initial is None else total + cast_array(initial, dtype)


@register_function(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False, where: Any = True) -> Any:
    a = as_operand(a)
    dtype = (a.dtype if a.dtype.kind == "f" else float) if dtype is None else dtype
    total = _sum(a, axis, dtype, keepdims, where=where)
    return _cast_quotient(total / _count_elements(a, axis, keepdims, where), np.dtype(dtype))


def _cast_quotient(quotient: Any, dtype: np.dtype) -> Any:
    """Cast a sum of `dtype` that division by a count has promoted to float64."""
    return (
        wrap_total(to_node(quotient), dtype)
        if needs_float64(quotient, dtype)
        else cast_array(quotient, dtype)
    )


def _count_elements(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        return math.prod(a.shape[k] for k in _normalise_axes(a, axis))
    return _sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)


@register_function(np.var)
def _var(
    a: Any, axis: Any = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False, where: Any = True
) -> Any:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise make_unsupported_error(f"a variance with dtype={np.dtype(dtype)}")
    a = cast_array(a, dtype)
    squares = np.square(a - _mean(a, axis, keepdims=True, where=where))
    count = _count_elements(a, axis, keepdims, where) - ddof
    variance = _sum(squares, axis, keepdims=keepdims, where=where) / np.maximum(count, 0)
    return _cast_quotient(variance, squares.dtype)


@register_function(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, keepdims: bool = False) -> Any:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    a, weights = cast_array(a, float), cast_array(weights, float)
    if weights.shape != a.shape:
        if not isinstance(axis, int | np.integer) or weights.shape != (a.shape[axis],):
            raise ModelError(f"weights of shape {weights.shape} do not match shape {a.shape} on axis={axis}")
        weights = np.moveaxis(weights.reshape((1,) * (a.ndim - 1) + (a.shape[axis],)), -1, axis)
    return _sum(a * weights, axis, keepdims=keepdims) / _sum(weights, axis, keepdims=keepdims)


def _reduce_extreme(
    ufunc: np.ufunc, a: Any, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    """Return the maximum or minimum, for `ufunc` np.maximum or np.minimum."""
    a = as_operand(a)
    if initial is None and (where is not True or not _count_elements(a, axis, keepdims, True)):
        raise ModelError("a maximum or minimum with where=, or of no elements, needs initial= too")
    initial = None if initial is None else cast_for_storage(initial, a.dtype)
    a = a if where is True else np.where(np.broadcast_to(as_operand(where), a.shape), a, initial)
    axes, node = _normalise_axes(a, axis), to_node(a)
    if a.size:
        result = wrap_node(max_over(node, axes) if ufunc is np.maximum else -max_over(-node, axes), a.dtype)
    else:
        result = np.broadcast_to(
            0 if initial is None else initial, [1 if k in axes else n for k, n in enumerate(a.shape)]
        )
    result = result if keepdims else result.squeeze(axes)
    return result if initial is None else ufunc(result, initial)


_max, _min = (functools.partial(_reduce_extreme, ufunc) for ufunc in (np.maximum, np.minimum))
register_function(np.max, np.amax, (np.maximum, "reduce"))(_max)
register_function(np.min, np.amin, (np.minimum, "reduce"))(_min)


def _reduce_ignoring_nan(
    extreme: Callable[..., Any], start: float, a: Any, axis: Any = None, keepdims: bool = False
) -> Any:
    if a.dtype.kind != "f":
        return extreme(a, axis, keepdims)
    result = extreme(a, axis, keepdims, initial=start, where=~np.isnan(a))
    return np.where(np.isnan(a).all(axis, keepdims=keepdims), math.nan, result)


register_function(np.nanmax)(functools.partial(_reduce_ignoring_nan, _max, -math.inf))
register_function(np.nanmin)(functools.partial(_reduce_ignoring_nan, _min, math.inf))


@register_function(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _sum(a.astype(bool), axis, keepdims=keepdims)


@register_function(np.any, (np.logical_or, "reduce"))
def _any(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _count_nonzero(a, axis, keepdims=keepdims) != 0


@register_function(np.all, (np.logical_and, "reduce"))
def _all(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _sum(a == 0, axis, keepdims=keepdims) == 0


@register_function(np.ptp)
def _ptp(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _max(a, axis, keepdims) - _min(a, axis, keepdims)


def _derive_reduction(reduce: Callable[..., Any], *, ignores_nan: bool, is_root: bool) -> Callable[..., Any]:
    @functools.wraps(reduce)  # for its signature
    def call_reduction(a: Any, where: Any = True, **options: Any) -> Any:
        result = reduce(a, where=~np.isnan(a) & where if ignores_nan else where, **options)
        return np.sqrt(result) if is_root else result

    return call_reduction


register_function(np.std)(_derive_reduction(_var, ignores_nan=False, is_root=True))
register_function(np.nanstd)(_derive_reduction(_var, ignores_nan=True, is_root=True))
register_function(np.nanvar)(_derive_reduction(_var, ignores_nan=True, is_root=False))
register_function(np.nanmean)(_derive_reduction(_mean, ignores_nan=True, is_root=False))
register_function(np.nansum)(_derive_reduction(_sum, ignores_nan=True, is_root=False))


def _fold_axis(combine: Callable[[Node, Node], Node], start: float, x: Node, axis: int) -> tuple[Node, Node]:
    """Fold `combine` along an axis, and return the last value and all values."""
    steps = views.move_axis(x, axis, 0)
    before, step = (placeholder(name, steps.shape[1:], x.varies) for name in ("running", "step"))
    after = [combine(before, step)]
    first = broadcast(constant(start), before.shape)
    last, stacked, _ = make_loop(steps.shape[0], {before: first}, {step: steps}, after, after)
    return last[0], views.move_axis(stacked[0], 0, axis)


def _multiply_over_axes(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        if 0 < x.shape[axis] <= _MAX_UNROLLED_FACTORS:
            product = functools.reduce(
                operator.mul, (views.take_element(x, axis, k) for k in range(x.shape[axis]))
            )
        else:
            product = _fold_axis(multiply, 1.0, x, axis)[0]
        x = views.reshape(product, views.resize_axis(x.shape, axis, 1))
    return x


@register_function(np.prod, (np.multiply, "reduce"))
def _prod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    a, dtype = _select_terms(a, dtype, where, True)
    product = _reduce_axes(_multiply_over_axes, a, axis, keepdims, dtype)
    return product if initial is None else product * cast_array(initial, dtype)


def _accumulate_axis(
    accumulate: Callable[[Node, int], Node], ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None
) -> Any:
    a = a.ravel() if axis is None or not a.ndim else a
    axis = normalize_axis_index(axis or 0, a.ndim)
    dtype = ufunc.accumulate(np.zeros(1, a.dtype)).dtype if dtype is None else check_dtype(dtype)
    return wrap_total(accumulate(cast_node(a, dtype), axis), dtype)


def _make_accumulator(ufunc: np.ufunc, start: float) -> Callable[..., Any]:
    return functools.partial(
        _accumulate_axis, lambda x, axis: _fold_axis(UFUNCS[ufunc], start, x, axis)[1], ufunc
    )


register_function(np.cumsum, (np.add, "accumulate"))(
    functools.partial(_accumulate_axis, cumulative_sum, np.add)
)
register_function(np.cumprod, (np.multiply, "accumulate"))(_make_accumulator(np.multiply, 1.0))
register_function((np.maximum, "accumulate"))(_make_accumulator(np.maximum, -math.inf))
register_function((np.minimum, "accumulate"))(_make_accumulator(np.minimum, math.inf))
register_function((np.logaddexp, "accumulate"))(_make_accumulator(np.logaddexp, -math.inf))


def _accumulate_with_initial(
    accumulate: Any, start: int, x: Any, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    result = accumulate(x, axis, dtype)
    if not include_initial:
        return result
    first = np.full(views.resize_axis(result.shape, (axis or 0) % result.ndim, 1), start, result.dtype)
    return np.concatenate([first, result], axis or 0)


register_function(np.cumulative_sum)(functools.partial(_accumulate_with_initial, np.cumsum, 0))
register_function(np.cumulative_prod)(functools.partial(_accumulate_with_initial, np.cumprod, 1))


@register_function((np.add, "reduceat"))
def _sum_segments(array: Any, indices: Any, axis: int = 0) -> Any:
    rows, starts = np.moveaxis(array, axis, 0), np.asarray(indices)
    if not len(starts) or (np.diff([-1, *starts, len(rows)]) <= 0).any():
        raise ModelError("np.add.reduceat on traced values needs indices that are in range and increasing")
    segments = np.repeat(np.arange(len(starts)), np.diff([*starts, len(rows)]))
    sums = views.add_at(to_node(rows[starts[0] :]), segments, len(starts))
    return np.moveaxis(wrap_total(sums, get_accumulator_dtype(array.dtype)), 0, axis)


@register_function(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n == 0:
        return a
    if n < 0:
        raise ModelError(f"the order n of np.diff must not be negative, but got {n}")
    a = as_operand(a)
    edge = views.resize_axis(a.shape, normalize_axis_index(axis, a.ndim), 1)
    parts = [as_operand(x) for x in (prepend, a, append) if x is not None]
    a = np.concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], axis)
    subtract = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = subtract(index_along_axis(a, axis, slice(1, None)), index_along_axis(a, axis, slice(-1)))
    return a


@register_function(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    ary = as_operand(ary).ravel()
    parts = [cast_for_storage(x, ary.dtype) for x in (to_begin, ary[1:] - ary[:-1], to_end) if x is not None]
    return np.concatenate(parts, None)


@register_function(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = np.moveaxis(as_operand(y), axis, -1)
    if x is not None:
        x = as_operand(x)
        dx = np.diff(np.moveaxis(x, axis, -1) if x.ndim > 1 else x)
    elif np.ndim(dx):  # it broadcasts against y in the original order of axes
        dx = np.moveaxis(as_operand(dx)[(None,) * (y.ndim - np.ndim(dx))], axis, -1)
    return 0.5 * np.sum(dx * (y[..., 1:] + y[..., :-1]), -1)


@register_function(special.logsumexp, (np.logaddexp, "reduce"))
def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    a = cast_array(a, float)
    if b is None:
        result = _reduce_axes(logsumexp_over, a, axis, keepdims)
        return (result, 1.0 * (result > -math.inf)) if return_sign else result
    a, b = np.broadcast_arrays(a, as_array(b))
    largest = lift_node_function(ew.stop_gradient)(np.max(np.where(b, a, -math.inf), axis, keepdims=True))
    shift = np.where(np.isfinite(largest), largest, 0.0)
    weighted = _sum(lift_node_function(ew.weighted)(b, np.exp(a - shift)), axis, keepdims=keepdims)
    result = np.log(np.abs(weighted) if return_sign else weighted) + shift.reshape(weighted.shape)
    return (result, np.sign(weighted)) if return_sign else result


@register_function(special.log_softmax)
def _log_softmax(x: Any, axis: Any = None) -> Any:
    return as_array(x) - _logsumexp(x, axis, keepdims=True)


register_function(special.softmax)(lambda x, axis=None: np.exp(_log_softmax(x, axis)))


@register_function(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, *, ddof: float = 1) -> Any:
    arrays = [cast_array(x, float) for x in (m, y) if x is not None]
    rows = np.vstack([x if rowvar or x.ndim < 2 else x.T for x in arrays])
    centred = rows - rows.mean(1, keepdims=True)
    return np.squeeze(centred @ centred.T / max(rows.shape[1] - ddof, 0))


@register_function(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = np.atleast_2d(_cov(x, y, rowvar))
    sd = np.sqrt(np.diagonal(covariance))
    return np.squeeze(covariance / sd / sd[:, None])
