"""Conversion of operands to arrays and nodes."""

import datetime
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.node import Node, constant
from fastelbo.graph.tracing.buffers import find_snapshot_view, freeze_array
from fastelbo.graph.tracing.frames.libraries import TracedTableBase, is_labelled, strip_labels
from fastelbo.graph.tracing.tracer import FLOAT64, RECORDING, Tracer, wrap_node

_NESTED = (Tracer, TracedTableBase, list, tuple, np.ma.MaskedArray)
_WIDE_DTYPES = frozendict(f=FLOAT64, i=np.dtype(np.int64), u=np.dtype(np.int64), b=np.dtype(bool))


def is_sparse(value: Any) -> bool:
    # A sparse matrix exists only if its module, which is slow to import, is already imported.
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value)


def _share_column(array: Any) -> Any:
    """Return one read-only copy for all uses of an unchanged column, so that they are one graph node."""
    if type(array) is not np.ndarray or array.dtype != np.float64 or (recording := RECORDING.get()) is None:
        return array
    key = (array.ctypes.data, array.shape, array.strides)
    copy = recording.column_copies.get(key)
    if copy is None or not np.array_equal(copy.view(np.uint64), array.view(np.uint64)):
        copy = recording.column_copies[key] = freeze_array(array)
    return copy


def as_operand(x: Any) -> Any:
    """Return `x` as a Tracer or a numeric ndarray of its own dtype. Masked entries become NaN.

    Lists and tuples may contain tracers.
    """
    if type(x) is Tracer or (type(x) is np.ndarray and x.dtype.kind in "fiub"):
        return x
    if isinstance(x, Tracer):
        return x.get_tracer()
    if is_labelled(x):
        return as_operand(_share_column(strip_labels(x)))
    if isinstance(x, np.matrix):
        raise TracingError(
            "np.matrix is not supported together with a traced value, since its operators and shapes "
            "differ from an array's. Convert it with np.asarray, or use .toarray() in place of .todense()"
        )
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        return np.asarray(np.ma.filled(x if x.dtype.kind == "f" else x.astype(np.float64), np.nan))
    if isinstance(x, list | tuple) and any(isinstance(item, _NESTED) for item in x):
        return np.stack([as_operand(item) for item in x])
    array = np.asarray(x)
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind == "O" and x is not None:
        if any(isinstance(item, Tracer) for item in array.flat):
            return as_operand(array.tolist())
        if not any(isinstance(item, str | bytes) for item in array.flat):
            try:
                return array.astype(np.float64)
            except TypeError, ValueError:
                pass
    if is_sparse(x):
        raise TracingError("a sparse matrix can only multiply a traced value by @. Write a * (W @ x)")
    others = (item for item in array.flat if not isinstance(item, int | float | np.bool_))
    example = next(others, array.dtype)
    if isinstance(example, np.datetime64 | np.timedelta64 | datetime.date | datetime.timedelta):
        advice = "Turn dates and durations into numbers, as with (date - start) / np.timedelta64(1, 'D')"
    else:
        advice = "Encode labels as integers from 0, as with pandas' .astype('category').cat.codes"
    raise ModelError(f"expected real numbers, but got {example!r}. {advice}")


def as_array(x: Any) -> Any:
    """Return `x` as a Tracer or an ndarray of float64, int64 or bool, for a site or a distribution.

    The result does not follow later writes to the model function's data.
    """
    if type(x) is Tracer and x.memory.dtype is FLOAT64 and x.memory.mask is None:
        return x
    if type(x) is float:
        return np.asarray(x)
    array = as_operand(np.asarray(x) if isinstance(x, np.matrix) else x)
    dtype = _WIDE_DTYPES[array.dtype.kind]
    if isinstance(array, Tracer):
        is_unchanged = array.dtype == dtype and array.memory.mask is None
        return array if is_unchanged else Tracer(array.node, dtype, is_operation=False)
    if array.dtype == np.uint64 and array.max(initial=0) > np.iinfo(np.int64).max:
        return array.astype(np.float64)
    if array.dtype != dtype:
        return array.astype(dtype)
    recording = RECORDING.get()
    return freeze_array(array) if recording is not None and id(x) in recording.data_arrays else array


def to_node(x: Any) -> Node:
    """Return the node of a Tracer, or a constant for data."""
    x = x if type(x) is Tracer else as_operand(np.asarray(x) if isinstance(x, np.matrix) else x)
    if isinstance(x, Tracer):
        return x.node
    snapshot = find_snapshot_view(x) if x.base is not None and x.dtype == FLOAT64 else None
    return constant(x if snapshot is None else snapshot)


def freeze_value(x: Any) -> Any:
    """Return the present value of a Tracer or an ndarray, unaffected by later writes to it."""
    if isinstance(x, Tracer):
        return Tracer(x.node, x.dtype, is_operation=False)
    return x.copy() if np.ma.isMaskedArray(x) else freeze_array(x)


def lift_node_function(node_function: Callable[..., Node]) -> Callable[..., Any]:
    """Turn a function of nodes into one of arrays and Tracers. On data alone it returns an ndarray."""

    def call_lifted(*arguments: Any) -> Any:
        result = wrap_node(node_function(*map(to_node, arguments)))
        return result if isinstance(result, Tracer) else np.asarray(result)

    return call_lifted
