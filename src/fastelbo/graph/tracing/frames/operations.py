"""Operators, ufuncs and NumPy functions whose arguments include a labelled object and a traced value."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.graph.tracing.assignment import apply_ufunc_at
from fastelbo.graph.tracing.conversion import as_array
from fastelbo.graph.tracing.frames.libraries import get_library, has_index, is_labelled, make_like
from fastelbo.graph.tracing.frames.missing import may_be_nan
from fastelbo.graph.tracing.frames.table import (
    COMPARISONS,
    TRACED_INDEX,
    TracedTable,
    as_table,
    make_unsupported_error,
)
from fastelbo.graph.tracing.indexing import as_index
from fastelbo.graph.tracing.tracer import Tracer, contains_tracer

# Ufuncs that align their operands, and give NaN wherever either lacks a label.
_ALIGNING_UFUNCS = {np.add, np.subtract, np.multiply, np.divide}
# Binary ufuncs that treat NaN as pandas treats `pd.NA`.
_NAN_PROPAGATING_UFUNCS = _ALIGNING_UFUNCS | {np.floor_divide, np.remainder, np.power, np.maximum, np.minimum}
# NumPy implements these by the methods, operators or indexing of their first argument.
_DELEGATING_FUNCTIONS = """
    all amax amin any argmax argmin around array_split clip cumprod cumsum flip hsplit max mean min prod ptp
    repeat rollaxis round split squeeze std sum take transpose var
""".split()  # noqa: SIM905
# These are elementwise in their first argument, and keep its labels.
_ELEMENTWISE_FUNCTIONS = ("chebval", "fix", "isneginf", "isposinf", "legval", "polyval")


def call_labelled_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a method of a ufunc, with the arguments of `__array_ufunc__`, as the inputs' library would."""
    written = [*kwargs.get("out", ()), *(inputs[:1] if method == "at" else ())]
    if labelled_outputs := list(filter(is_labelled, written)):
        raise make_unsupported_error(f"a write in place by {ufunc.__name__}", labelled_outputs[0])
    first = next(filter(is_labelled, inputs), None)
    kwargs = {key: _strip(value) for key, value in kwargs.items() if key != "dtype" or value is not None}
    if method == "at":
        return apply_ufunc_at(ufunc, *inputs)
    if first is None or (method == "reduce" and np.ndim(first) == 1 and get_library(first) != "xarray"):
        return getattr(ufunc, method)(*_strip(inputs), **kwargs)
    if get_library(first) == "xarray":
        return first.__array_ufunc__(ufunc, method, *inputs, **kwargs)
    if method in ("outer", "reduceat"):
        return getattr(ufunc, method)(*_strip(inputs), **kwargs)
    if method != "__call__" or ufunc.nout > 1 or (ufunc.signature and (ufunc is not np.matmul or kwargs)):
        raise make_unsupported_error(f"{ufunc.__name__}.{method}".removesuffix(".__call__"), first)
    return multiply_matrices(*inputs) if ufunc is np.matmul else apply_elementwise(ufunc, inputs, kwargs)


def call_labelled_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a NumPy or SciPy function. Most convert their arguments to arrays, and so drop the labels."""
    name, library = function.__name__, get_library(args[0]) if args else ""
    if library in ("pandas", "xarray") and function.__module__ == "numpy" and name in _DELEGATING_FUNCTIONS:
        operand = args[0] if library == "xarray" else as_table(args[0])
        return function.__wrapped__(operand, *args[1:], **kwargs)
    if library and name in _ELEMENTWISE_FUNCTIONS and function is not np.polyval:
        if library == "xarray":
            raise make_unsupported_error(name, args[0])
        return apply_elementwise(lambda x: function(x, *_strip(args[1:]), **kwargs), args[:1], {})
    if function is np.clip and not library and any(map(is_labelled, args)):
        bounds = [limit if x is None else x for x, limit in zip(args[1:], (-np.inf, np.inf), strict=True)]
        return apply_elementwise(np.clip, [args[0], *bounds], kwargs)
    if function is np.take and len(args) > 1:
        as_index(args[1])  # refuses the code of a missing category
    return function(*_strip(args), **_strip(kwargs))


def _strip(value: Any) -> Any:
    """Replace each labelled object in some arguments by its array."""
    if type(value) is dict:
        return {key: _strip(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_strip, value))
    if not is_labelled(value):
        return value
    array = as_array(value)
    dtype_name = "" if contains_tracer(value) else str(getattr(value, "dtype", "")).lower()
    if dtype_name.startswith(("bool", "object")) and may_be_nan(array):  # NumPy would see None, and not NaN
        raise make_unsupported_error("a boolean or object Series with missing values", value)
    return array


def have_same_labels(left: TracedTable, right: TracedTable) -> bool:
    """Whether two pandas tables combine by position. A Series matches the columns of a DataFrame."""
    pairs = zip(left.labels.axes[::-1], right.labels.axes[::-1], strict=False)
    return all(x.is_(y) or (x.equals(y) and TRACED_INDEX not in (x.name, y.name)) for x, y in pairs)


def _align_tables(left: TracedTable, right: TracedTable) -> list[TracedTable]:
    if left.ndim < right.ndim:
        return _align_tables(right, left)[::-1]
    axis = 1 if left.ndim > right.ndim else None
    aligned = left.get_positions().align(right.get_positions(), axis=axis)
    return [left.gather_positions(aligned[0]), right.gather_positions(aligned[1])]


def _convert_operands(operands: Sequence[Any]) -> list[Any]:
    labelled = [x for x in operands if is_labelled(x)]
    if {get_library(x) for x in labelled} not in ({"pandas"}, {"polars"}):
        raise make_unsupported_error("this combination of operands", labelled[0])
    return [as_table(x) if is_labelled(x) else x for x in operands]


def apply_elementwise(
    function: Callable[..., Any], operands: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Align the operands, apply `function` to their arrays, and label the result."""
    operands, name = _convert_operands(operands), function.__name__
    indexed = [x for x in operands if isinstance(x, TracedTable) and has_index(x.labels)]
    if not all(have_same_labels(indexed[0], x) for x in indexed[1:]):
        if function not in _ALIGNING_UFUNCS:
            raise make_unsupported_error(f"{name} of objects whose labels differ", indexed[0])
        operands = indexed = _align_tables(*indexed)
    tables = [x for x in operands if isinstance(x, TracedTable)]
    arrays = [as_array(x) for x in operands]
    main = max(indexed or tables, key=lambda table: table.ndim)
    if function in (np.floor_divide, np.remainder) and _may_divide_integers_by_zero(*arrays):
        raise make_unsupported_error(f"{name} of integers by a divisor that may be zero", main)
    if get_library(main) == "polars":
        return _apply_as_polars(function, tables, arrays, kwargs)
    result = function(*arrays, **kwargs)
    is_nullable = any(table.is_nullable for table in tables)
    propagates_nan = function in _NAN_PROPAGATING_UFUNCS or (len(arrays) == 1 and result.dtype != bool)
    if is_nullable and not propagates_nan and any(map(may_be_nan, arrays)):
        raise make_unsupported_error(f"{name} of a nullable dtype that may hold pd.NA", main)
    if result.shape != main.shape:  # pandas has no such broadcasting, so only NumPy's can be meant
        return result
    return TracedTable(result.copy() if "out" in kwargs else result, main.labels, is_nullable=is_nullable)


def _may_divide_integers_by_zero(dividend: Any, divisor: Any) -> bool:
    """NumPy gives 0 there, pandas infinity or NaN, and polars null."""
    are_integers = dividend.dtype.kind != "f" and divisor.dtype.kind != "f"
    return are_integers and (isinstance(divisor, Tracer) or not divisor.all())


def _apply_as_polars(
    function: Callable[..., Any], tables: Sequence[TracedTable], arrays: list[Any], kwargs: Mapping[str, Any]
) -> Any:
    main = max(tables, key=lambda table: (table.ndim, table.size))
    if main.ndim == 2 and len({table.ndim for table in tables}) > 1:
        raise make_unsupported_error(f"{function.__name__} of a DataFrame and a Series", main)
    if main.ndim == 2 and len(tables) == 1 and sum(array.ndim > 0 for array in arrays) > 1:
        return function(*arrays, **kwargs)  # an array sees a DataFrame as a matrix
    if function is np.add and all(array.dtype == bool for array in arrays):
        arrays = [array.astype(int) for array in arrays]
    if function in COMPARISONS.values() and any(map(may_be_nan, arrays)):
        result = _compare_in_total_order(function, *arrays)
    elif (
        function is np.floor_divide and not kwargs and np.result_type(*(x.dtype for x in arrays)).kind == "f"
    ):
        result = np.floor(arrays[0] / arrays[1])  # polars rounds the quotient first
    else:
        result = function(*arrays, **kwargs)
    if result.ndim != main.ndim or "out" in kwargs:
        return result
    labels = main.labels if result.shape == main.shape else make_like(main.labels, np.zeros(result.shape))
    if not (masks := [table.null_mask for table in tables if table.null_mask is not None]):
        return TracedTable(result, labels)
    if result.dtype == bool:
        raise make_unsupported_error(f"{function.__name__} of a Series with nulls", main)
    null_mask = np.any([np.broadcast_to(mask, result.shape) for mask in masks], axis=0)
    return TracedTable(np.where(null_mask, np.nan, result), labels, null_mask)


def _compare_in_total_order(comparison: Callable[..., Any], left: Any, right: Any) -> Any:
    """In polars, NaN equals NaN and is greater than every number."""
    left_is_nan, right_is_nan = np.isnan(left), np.isnan(right)
    return np.where(
        left_is_nan | right_is_nan, comparison(left_is_nan, right_is_nan), comparison(left, right)
    )


def multiply_matrices(left: Any, right: Any) -> Any:
    """Compute `left @ right`. pandas aligns the summed axis, and polars skips null elements."""
    left, right = _convert_operands([left, right])
    tables = [x for x in (left, right) if isinstance(x, TracedTable)]
    left_axes, right_axes = (_get_axes(x) for x in (left, right))
    if left_axes and right_axes and not left_axes[-1].equals(right_axes[0]):
        if len(left_axes[-1]) != len(right) or len(left_axes[-1].union(right_axes[0])) != len(right):
            raise ModelError(f"the labels {left_axes[-1]} and {right_axes[0]} of a matrix product differ")
        right = right.gather_positions(right.get_positions().reindex(left_axes[-1]))
    x, y = as_array(left), as_array(right)
    if masks := [table.null_mask for table in tables if table.ndim == 1 and table.null_mask is not None]:
        if x.shape != y.shape:
            raise make_unsupported_error("a matrix product with nulls", tables[0])
        is_valid = ~np.any(masks, axis=0)
        x, y = x[is_valid], y[is_valid]
    result = x @ y
    if get_library(tables[0]) == "polars":
        is_series = result.ndim == 1 and all(table.ndim == 1 for table in tables)
        return (
            TracedTable(result, make_like(tables[0].labels, np.zeros(len(result)))) if is_series else result
        )
    index = left_axes[0] if len(left_axes) == 2 else None
    columns = right_axes[1] if len(right_axes) == 2 else None
    if (index is None and columns is None) or result.ndim > 2:
        return result
    pandas, zeros = sys.modules["pandas"], np.broadcast_to(0.0, result.shape)
    if result.ndim == 1:
        labels = pandas.Series(zeros, columns if index is None else index, copy=False)
    else:
        labels = pandas.DataFrame(zeros, index, columns, copy=False)
    return TracedTable(result, labels, is_nullable=any(table.is_nullable for table in tables))


def _get_axes(operand: Any) -> list[Any]:
    return operand.labels.axes if isinstance(operand, TracedTable) and has_index(operand.labels) else []
