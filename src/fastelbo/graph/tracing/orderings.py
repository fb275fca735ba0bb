"""NumPy's functions that sort and search, on traced values.

An index cannot vary from draw to draw, so these compare each value with all the others.
"""

import functools
from typing import Any

import numpy as np

from fastelbo.errors import LimitError, ModelError
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.conversion import as_array, as_operand
from fastelbo.graph.tracing.dtypes import cast_array
from fastelbo.graph.tracing.tracer import Tracer, register_function

_MAX_SORT_LENGTH = 256


def _move_axis_last(a: Any, axis: int | None) -> Any:
    return a.ravel() if axis is None or not a.ndim else np.moveaxis(a, axis, -1)


def _restore_axis(result: Any, a: Any, axis: int | None, keepdims: bool) -> Any:
    """For `keepdims`, reinsert the reduced axis of `a`, counted from the last axis."""
    if not keepdims:
        return result
    return (
        result[(..., *[None] * a.ndim)]
        if axis is None or not a.ndim
        else np.expand_dims(result, axis % a.ndim - a.ndim)
    )


def _find_extreme(extreme: Any, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    x = _move_axis_last(a, axis)
    indices = np.where(
        (x == extreme(x, -1, keepdims=True)) | (x != x), np.arange(x.shape[-1]), x.shape[-1] - 1
    )
    return _restore_axis(indices.min(-1), a, axis, keepdims)


register_function(np.argmax)(functools.partial(_find_extreme, np.max))
register_function(np.argmin)(functools.partial(_find_extreme, np.min))


def _is_before(a: Any, v: Any, side: str) -> Any:
    """Whether `a` sorts before a `v` that is inserted on that side of equal values. NaN sorts last."""
    return (a < v) | (np.isnan(v) & ~np.isnan(a)) if side == "left" else (a <= v) | np.isnan(v)


@register_function(np.sort)
def _sort(a: Any, axis: int | None = -1, kind: str | None = None, stable: bool | None = None) -> Any:
    """The algorithm makes no difference to sorted numbers."""
    x = _move_axis_last(a, axis)[..., None, :]
    if (n := x.shape[-1]) > _MAX_SORT_LENGTH:
        raise LimitError(
            f"at most {_MAX_SORT_LENGTH} traced values can be sorted; use constraints.ordered_vector"
        )
    is_earlier = np.tri(n, k=-1, dtype=bool).T
    ranks = np.where(is_earlier, _is_before(x.mT, x, "right"), _is_before(x.mT, x, "left")).sum(
        -2, keepdims=True
    )
    ordered = np.where(ranks == np.arange(n)[:, None], x, False).sum(-1, x.dtype)
    return np.moveaxis(ordered, -1, axis or 0)


@register_function(np.quantile)
def _quantile(a: Any, q: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    a, q = as_array(a), as_array(q)
    if isinstance(q, Tracer):
        raise make_unsupported_error("numpy.quantile's level")
    ordered = np.moveaxis(_sort(_move_axis_last(a, axis)), -1, 0)
    position = np.asarray(np.quantile(np.arange(len(ordered)), np.asarray(q)))
    fraction = (position % 1).reshape(position.shape + (1,) * (ordered.ndim - 1))
    below, above = ordered[np.floor(position).astype(int)], ordered[np.ceil(position).astype(int)]
    quantiles = np.where(np.isnan(ordered[-1]), np.nan, (1 - fraction) * below + fraction * above)
    return _restore_axis(quantiles, a, axis, keepdims)


@register_function(np.percentile)
def _percentile(a: Any, q: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    return _quantile(a, as_array(q) / 100, axis, keepdims=keepdims)


register_function(np.median)(
    lambda a, axis=None, *, keepdims=False: _quantile(a, 0.5, axis, keepdims=keepdims)
)


@register_function(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise ModelError(f'side must be "left" or "right", but got {side!r}')
    a, v = as_operand(a), as_operand(v)[..., None]
    return _is_before(a, v, side).sum(-1)


@register_function(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins = as_array(bins)
    below = _searchsorted(bins, x, "left" if right else "right")
    return np.where(bins[0] <= bins[-1], below, len(bins) - below)


@register_function(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (cast_array(each, float) for each in (x, xp, fp))
    if isinstance(x, Tracer) or isinstance(xp, Tracer) or len(xp) == 1:
        result = _interpolate_by_comparison(x, xp, fp)
    else:
        position = np.interp(x, xp, np.arange(len(xp)))
        below = np.minimum(np.nan_to_num(position).astype(int), len(xp) - 2)
        result = (below + 1 - position) * fp[below] + (position - below) * fp[below + 1]
    result = result if left is None else np.where(x < xp[0], left, result)
    return result if right is None else np.where(x > xp[-1], right, result)


def _interpolate_by_comparison(x: Any, xp: Any, fp: Any) -> Any:
    """Pick each point's segment first, so that the line, and its gradient, are computed once a point."""
    is_inside = (x[..., None] >= xp[:-1]) & (x[..., None] < xp[1:])
    gaps = np.diff(xp)
    slopes = np.diff(fp) / np.where(gaps, gaps, 1.0)  # no point is inside a gap of zero
    start, intercept, slope = (np.where(is_inside, each, 0.0).sum(-1) for each in (xp[:-1], fp[:-1], slopes))
    return np.where(x < xp[0], fp[0], np.where(x >= xp[-1], fp[-1], intercept + slope * (x - start)))
