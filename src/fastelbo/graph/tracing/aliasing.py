"""Decides whether the result of a NumPy function is a view or a copy, as NumPy would.

A view records how it derives from its parent, and is recomputed when their memory has changed. Whether
`reshape` and `ravel` copy depends on the memory layout. Only C order is tracked; with any other layout the
result is a possible alias, and a write to either array makes reading the other an error.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.views import squeeze_shape
from fastelbo.graph.tracing.conversion import is_sparse, to_node
from fastelbo.graph.tracing.dtypes import cast_array, check_dtype
from fastelbo.graph.tracing.memory import View
from fastelbo.graph.tracing.tracer import Tracer

# Functions that return views of their first argument.
_ORDERED_VIEWS = frozenset(
    {"array_split", "expand_dims", "flip", "fliplr", "flipud", "hsplit", "real", "split", "squeeze"}
    | {"unstack", "vsplit"}
)
_PERMUTED_VIEWS = frozenset({"matrix_transpose", "moveaxis", "rollaxis", "rot90", "swapaxes", "transpose"})
_READ_ONLY_VIEWS = frozenset({"broadcast_to", "diagonal", "sliding_window_view"})
_VIEWS_OF_EACH_ARGUMENT = frozenset({"atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays"})
_CONSTRUCTORS = frozenset({"astype", "copy", "empty_like", "full", "full_like", "ones_like", "zeros_like"})
# Functions that return 0-d arrays, which are mutable, where others return scalars.
_RETURN_ZERO_DIMENSIONAL = _CONSTRUCTORS | {"piecewise", "select", "tensordot", "where"}
# Functions whose result is C-contiguous if all their operands are in C order.
_ORDER_PRESERVING = (
    _CONSTRUCTORS
    | {"append", "column_stack", "concatenate", "hstack", "repeat", "stack", "take", "tile", "vstack"}
    | {"accumulate", "cumprod", "cumsum", "diff", "max", "mean", "min", "prod", "reduce", "sum"}
    | {"clip", "diag", "dot", "matmul", "outer", "round", "tril", "triu", "where"}
)


def _has_one_axis(x: Any) -> bool:
    shape = x.shape
    return bool(len(shape) - shape.count(1) <= 1)


def is_c_ordered(x: Any) -> bool:
    """Whether no array in `x` makes NumPy choose another layout than C order for a result."""
    if isinstance(x, Tracer):
        return (
            x.memory.is_c_contiguous if x.view_link is None else x.view_link.is_c_ordered
        ) or _has_one_axis(x)
    if isinstance(x, np.ndarray):
        return x.flags.c_contiguous or _has_one_axis(x)
    if isinstance(x, (list, tuple)):
        return all(map(is_c_ordered, x))
    return isinstance(x, type) or getattr(x, "ndim", 0) < 2


def _make_layout_probe(x: Tracer) -> np.ndarray | None:
    """Return an uninitialised array with the strides that `x` has in NumPy, or None if they are unknown."""
    if x.view_link is None:
        return np.empty(x.shape, bool) if x.memory.is_c_contiguous or _has_one_axis(x) else None
    parent = _make_layout_probe(x.view_link.parent)
    return None if parent is None else x.view_link.function(parent)


def _is_contiguous(x: Tracer, order: str) -> bool | None:
    if x.view_link is None and (_has_one_axis(x) or (order == "C" and x.memory.is_c_contiguous)):
        return True
    probe = _make_layout_probe(x)
    if probe is None:
        return None
    return probe.flags.c_contiguous if order == "C" else probe.flags.f_contiguous


def resolve_order(x: Tracer, order: str | None) -> str:
    """Return "C" or "F" for the `order` keyword of a function that reads `x` element by element."""
    order = (order or "C").upper()
    if order not in ("C", "F", "A", "K"):
        raise ModelError(f'order must be "C", "F", "A" or "K", but got {order!r}')
    if order in "CF" or _has_one_axis(x):
        return "F" if order == "F" else "C"
    if (probe := _make_layout_probe(x)) is not None:
        if probe.flags.f_contiguous:
            return "F"
        if order == "A" or probe.flags.c_contiguous or is_c_ordered(x):
            return "C"
    raise TracingError(f'order={order!r} needs a memory layout that is not traced. Pass "C" or "F"')


def to_scalar(x: Any) -> Any:
    """Turn a new 0-d array into a scalar."""
    if not isinstance(x, Tracer):
        return x[()]
    x.is_scalar = True
    return x


def make_copy(result: Any, *, is_c_contiguous: bool = True, is_scalar: bool = True) -> Any:
    """Return `result` in memory of its own. `is_scalar` applies only if it has no axes."""
    if not isinstance(result, Tracer):
        return result[()] if is_scalar and isinstance(result, np.ndarray) and not result.ndim else result
    copy = Tracer(result.node, result.dtype, is_operation=False)
    copy.memory.is_c_contiguous = is_c_contiguous
    copy.is_scalar &= is_scalar
    return copy


def copy_tracer(x: Tracer) -> Tracer:
    """Do as `x.copy("K")`, for an array without a mask."""
    copy = Tracer(x.node, x.memory.dtype, is_operation=False)
    copy.memory.is_c_contiguous, copy.is_scalar = is_c_ordered(x), x.is_scalar
    return copy


def make_view(
    parent: Tracer,
    result: Any,
    function: Callable[[Any], Any],
    *,
    is_writeable: bool = True,
    preserves_order: bool = True,
    key: tuple[Any, ...] | None = None,
) -> Any:
    """Return a view of `parent` whose present value is `result`, which must equal `function(parent)`."""
    if parent.is_scalar or not result.size:
        return make_copy(result)
    if parent.memory.mask is not None:
        return make_possible_view(parent, result, function)
    view, link = Tracer.__new__(Tracer), parent.view_link
    view.memory, view.is_scalar = parent.memory, False
    view.view_link = View(
        parent,
        function,
        to_node(result),
        parent.memory.version,
        is_writeable and (link is None or link.is_writeable),
        preserves_order and is_c_ordered(parent),
        key,
    )
    return view


def make_possible_view(parent: Tracer, result: Any, function: Callable[[Any], Any]) -> Tracer:
    view = Tracer(to_node(result), result.dtype, is_operation=False)
    view.memory.is_c_contiguous = False
    view.memory.scan_depth = parent.memory.scan_depth
    if parent.memory.mask is not None:
        view.memory.mask = np.asarray(function(parent.memory.mask))
    parent.memory.add_possible_alias(view.memory)
    return view


def _link_if_shared(
    parent: Tracer, result: Any, function: Callable[[Any], Any], is_view: bool | None, order: str
) -> Any:
    """Return a view or a copy in the given order; `is_view` is None if it is unknown which."""
    if is_view is None or parent.memory.mask is not None:
        return make_possible_view(parent, result, function)
    if is_view:
        return make_view(parent, result, function, preserves_order=order == "C")
    return make_copy(result, is_c_contiguous=order == "C", is_scalar=False)


def _can_reshape_without_copy(x: Tracer, shape: Sequence[int], order: Any) -> bool | None:
    if squeeze_shape(x.shape) == squeeze_shape(tuple(shape)) or x.ndim == 1:
        return True
    if x.view_link is None and order == "C" and x.memory.is_c_contiguous:
        return True
    if (probe := _make_layout_probe(x)) is None:
        return None
    try:
        probe.reshape(shape, order=order, copy=False)
    except ValueError:
        return False
    return True


def _link_reshaped(name: str, x: Tracer, result: Any, kwargs: dict[str, Any]) -> Any:
    order: Any = resolve_order(x, kwargs.get("order"))
    shape, copy = result.shape, kwargs.get("copy")
    if copy or not result.size:
        is_view: bool | None = False
    elif name == "reshape":
        is_view = _can_reshape_without_copy(x, shape, order)
    else:
        is_view = _is_contiguous(x, order)
    if copy is not None and not (copy or is_view):
        raise TracingError("np.reshape with copy=False needs a contiguous array of known layout. Drop copy=")
    return _link_if_shared(x, result, lambda array: array.reshape(shape, order=order), is_view, order)


def convert_array(x: Tracer, dtype: Any, order: str | None, copy: bool | None, *, keep_mask: bool) -> Any:
    """Do as `np.array(x, dtype, order=order, copy=copy)`."""
    dtype, order = x.dtype if dtype is None else check_dtype(dtype), (order or "K").upper()
    if order not in ("C", "F", "A", "K"):
        raise ModelError(f'order must be "C", "F", "A" or "K", but got {order!r}')
    if not copy and dtype == x.dtype and not x.is_scalar:
        is_view = order in "AK" or _is_contiguous(x, order)
        if is_view and (keep_mask or x.memory.mask is None):
            return x
        if is_view is None and copy is None:
            return make_possible_view(x, x, lambda array: array)
    if copy is not None and not copy:
        raise TracingError(f"copy=False, but dtype={dtype} with order={order!r} needs a copy of this value")
    node = to_node(cast_array(x, dtype))
    result = Tracer(node if x.memory.mask is None else ew.where(x.memory.mask * 1.0, math.nan, node), dtype)
    result.is_scalar = False
    result.memory.is_c_contiguous = order == "C" or (order != "F" and is_c_ordered(x))
    result.memory.mask = x.memory.mask if keep_mask else None
    return result


def _link_each_argument(function: Any, argument: Any, result: Any) -> Any:
    shape = result.shape
    broadcasts = function is np.broadcast_arrays and np.shape(argument) != shape
    derive_view = functools.partial(np.broadcast_to if broadcasts else np.reshape, shape=shape)
    if isinstance(argument, Tracer):
        return make_view(
            argument, result, derive_view, is_writeable=not broadcasts, preserves_order=not broadcasts
        )
    return derive_view(argument) if isinstance(argument, np.ndarray) and not np.ma.isMA(argument) else result


def link_result(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """Return `result` of `function(*args, **kwargs)` as a view of an argument where NumPy's is one."""
    is_sequence = isinstance(result, (list, tuple))
    if name in _VIEWS_OF_EACH_ARGUMENT:
        if not is_sequence:
            return _link_each_argument(function, args[0], result)
        return tuple(_link_each_argument(function, *pair) for pair in zip(args, result, strict=True))
    index = 1 if name == "einsum" else 0
    x = args[index] if len(args) > index else None
    if isinstance(x, Tracer):
        if name in ("reshape", "ravel"):
            return _link_reshaped(name, x, result, kwargs)

        def derive_view(array: Any, part: int | None = None) -> Any:
            derived = function(*args[:index], array, *args[index + 1 :], **kwargs)
            return derived if part is None else derived[part]

        if name in _ORDERED_VIEWS and is_sequence:
            return type(result)(
                make_view(x, part, functools.partial(derive_view, part=k)) if part.ndim else make_copy(part)
                for k, part in enumerate(result)
            )
        if name in _ORDERED_VIEWS or (
            name in ("astype", "diff", "matrix_power", "nan_to_num") and result is x
        ):
            return x if result is x else make_view(x, result, derive_view)
        if name in _PERMUTED_VIEWS or (name == "einsum" and _is_einsum_view(args, result)):
            return make_view(x, result, derive_view, preserves_order=False)
        if name in _READ_ONLY_VIEWS or (name == "diag" and x.ndim == 2):
            return make_view(x, result, derive_view, is_writeable=False, preserves_order=False)
    is_c_contiguous = (
        name in _ORDER_PRESERVING
        and kwargs.get("order", "C") in ("C", "K")
        and is_c_ordered([args, *kwargs.values()])
    )
    if name in ("dot", "matmul", "outer") and result.ndim == 2:  # C order, whatever that of dense operands
        is_c_contiguous = not any(map(is_sparse, args))
    copy = functools.partial(
        make_copy, is_c_contiguous=is_c_contiguous, is_scalar=name not in _RETURN_ZERO_DIMENSIONAL
    )
    return getattr(result, "_make", type(result))(map(copy, result)) if is_sequence else copy(result)


def _is_einsum_view(args: Sequence[Any], result: Any) -> bool:
    """Whether `np.einsum(*args)` has one operand and sums over no label."""
    if len(args) != 2 or not result.ndim:
        return False
    labels = args[0].partition("->")[0].replace("...", "").replace(" ", "")
    return bool(result.ndim == args[1].ndim - len(labels) + len(set(labels)))
