"""The methods and indexers of a `TracedTable`. Any other method of its library is refused."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastelbo.errors import TracingError
from fastelbo.graph.tracing.conversion import as_array
from fastelbo.graph.tracing.data import as_data_array
from fastelbo.graph.tracing.frames import libraries
from fastelbo.graph.tracing.frames.libraries import get_library, has_index, is_labelled
from fastelbo.graph.tracing.frames.missing import may_be_nan
from fastelbo.graph.tracing.frames.operations import apply_elementwise, have_same_labels, multiply_matrices
from fastelbo.graph.tracing.frames.table import (
    BINARY_OPERATORS,
    COMPARISONS,
    TRACED_INDEX,
    TracedTable,
    UnsupportedAttributeError,
    as_table,
    make_unsupported_error,
)
from fastelbo.graph.tracing.tracer import Tracer, contains_tracer

# Methods whose result depends on the labels and the arguments, and on no value.
_SELECTING_METHODS = """
    alias drop filter gather get_column head reindex reindex_like rename repeat reset_index reverse set_axis
    shift slice sort_index squeeze tail take transpose
""".split()  # noqa: SIM905
_REDUCTIONS = "all any argmax argmin cumprod cumsum max mean median min prod std sum var".split()  # noqa: SIM905
UFUNC_METHODS: dict[str, np.ufunc] = {
    **{name: ufunc for name, ufunc in BINARY_OPERATORS.items() if name not in ("matmul", "and", "or", "xor")},
    **COMPARISONS,
    "div": np.divide,
    "divide": np.divide,
    "multiply": np.multiply,
    "subtract": np.subtract,
    "abs": np.absolute,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
}


def get_attribute(table: TracedTable, name: str) -> Any:
    """Give a table's attribute. One that the library lacks, such as `reshape`, is that of the array."""
    labels = table.labels
    if not hasattr(type(labels), name):
        is_column = has_index(labels) and table.ndim == 2 and name in labels.columns
        return table[name] if is_column else getattr(as_data_array(table.value_array), name)
    if name in ("index", "columns"):
        return getattr(table.get_positions(), name)
    if name in ("loc", "iloc", "at", "iat"):
        return Indexer(table, name)
    if name == "values":
        return _convert_to_numpy(table)
    if name == "dtype" and get_library(table) == "pandas":
        return table.value_array.dtype
    if name == "T":
        return _select(table, "transpose")
    if name in _METHODS:
        return functools.partial(_METHODS[name], table)
    is_polars_frame = get_library(table) == "polars" and table.ndim == 2
    if name in _SELECTING_METHODS and (not is_polars_frame or name in ("get_column", "head", "tail")):
        return functools.partial(_select, table, name)
    if name in _REDUCTIONS and not is_polars_frame:
        return functools.partial(_reduce, table, name)
    if name.removeprefix("r") in UFUNC_METHODS:
        return functools.partial(_apply_ufunc_method, table, name)
    raise make_unsupported_error(f".{name}", table, UnsupportedAttributeError)


def _convert_to_numpy(table: TracedTable, dtype: Any = None, copy: bool = False) -> Any:
    return as_data_array(table.value_array.astype(dtype or table.value_array.dtype))


def _convert_dtype(table: TracedTable, dtype: Any) -> TracedTable:
    return TracedTable(table.value_array.astype(dtype), table.labels)


def _round(table: TracedTable, decimals: int = 0, out: None = None) -> TracedTable:
    return table.replace_array(np.round(table.value_array, decimals))


def _clip(table: TracedTable, lower: Any = None, upper: Any = None, out: None = None) -> Any:
    is_polars = get_library(table) == "polars"
    if table.value_array.dtype == bool:
        raise make_unsupported_error(".clip of booleans", table)
    if is_polars and (table.value_array.dtype.kind != "f" or is_labelled(lower) or is_labelled(upper)):
        raise make_unsupported_error(".clip of integers, or with a Series as a bound,", table)

    def clip(x: Any, low: Any, high: Any) -> Any:
        if is_polars:
            return np.where(x < low, low, np.where(x > high, high, x))
        if not (low.ndim or high.ndim):  # pandas sorts scalar bounds
            low, high = np.where(low > high, high, low), np.where(low > high, low, high)
        x = np.where(x < low, low, x)
        return np.where(x > high, high, x)

    bounds = [-np.inf if lower is None else lower, np.inf if upper is None else upper]
    return apply_elementwise(clip, [table, *bounds], {})


def _replace_where(table: TracedTable, cond: Any, other: Any = np.nan, *, negate: bool = False) -> Any:
    if table.ndim > 1 or as_array(cond).dtype != bool:
        raise make_unsupported_error(".where, .mask or .fillna of a frame, or without a boolean mask,", table)
    return apply_elementwise(np.where, [cond, table, other] if negate else [cond, other, table], {})


_METHODS: dict[str, Callable[..., Any]] = {
    "astype": _convert_dtype,
    "clip": _clip,
    "clone": TracedTable.__copy__,
    "copy": lambda table, deep=True: table.__copy__(),
    "dot": multiply_matrices,
    "fillna": lambda table, value: _replace_where(table, np.isnan(table.value_array), value),
    "mask": _replace_where,
    "round": _round,
    "to_numpy": _convert_to_numpy,
    "where": functools.partial(_replace_where, negate=True),
}


def _apply_ufunc_method(table: TracedTable, name: str, /, *args: Any, **kwargs: Any) -> Any:
    ufunc, operands = UFUNC_METHODS[name.removeprefix("r")], [table, *args]
    if kwargs or len(operands) != ufunc.nin:
        raise make_unsupported_error(f".{name} with optional arguments", table)
    return apply_elementwise(ufunc, operands[::-1] if name.startswith("r") else operands, {})


def _reduce(table: TracedTable, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Reduce or accumulate, skipping NaN in pandas and null in polars."""
    is_polars = get_library(table) == "polars"
    options = dict(zip(["ddof" if is_polars else "axis"], args, strict=False)) | kwargs
    axis = {"index": 0, "columns": 1}.get(axis := options.pop("axis", 0), axis)
    skipna, ddof = options.pop("skipna", True), options.pop("ddof", 1)
    if len(args) > 1 or any(value is not None for value in options.values()):
        raise make_unsupported_error(f".{name} with arguments other than axis, skipna and ddof", table)
    array = table.value_array if table.null_mask is None else table.value_array[~table.null_mask]
    skips_nan = name in ("min", "max") if is_polars else skipna
    is_present = ~np.isnan(array) if skips_nan and may_be_nan(array) else None
    if name.startswith("cum"):
        return table.replace_array(_accumulate(array, name, axis or 0, is_present))
    if name in ("median", "argmin", "argmax", "any", "all") and may_be_nan(array):
        raise make_unsupported_error(f".{name} of values that may be NaN", table)
    result = _reduce_array(array, name, axis, ddof, is_present)
    if not result.ndim:
        return result
    labels = sys.modules["pandas"].Series(0.0, table.labels.axes[1 - axis])
    return TracedTable(result, labels, is_nullable=table.is_nullable)


def _accumulate(array: Any, name: str, axis: int, is_present: Any) -> Any:
    if is_present is None:
        return getattr(np, name)(array, axis)
    totals = getattr(np, name)(np.where(is_present, array, float(name == "cumprod")), axis)
    return np.where(is_present, totals, np.nan)


def _reduce_array(array: Any, name: str, axis: int | None, ddof: int, is_present: Any) -> Any:
    if name in ("min", "max") and is_present is not None:
        return getattr(np, f"nan{name}")(array, axis)
    options = {} if is_present is None else {"where": is_present}
    if name not in ("std", "var"):
        return getattr(np, name)(array, axis, **options)
    count = np.sum(np.ones(array.shape) if is_present is None else is_present, axis)
    return np.where(count > ddof, getattr(np, name)(array, axis, ddof=ddof, **options), np.nan)[()]


def _check_independent_of_values(table: TracedTable, arguments: Any) -> None:
    """Refuse arguments that would see the positions in place of the values."""
    if type(arguments) in (list, tuple):
        for argument in arguments:
            _check_independent_of_values(table, argument)
    elif contains_tracer(arguments) or callable(arguments) or type(arguments).__name__.startswith("Expr"):
        raise make_unsupported_error("selection by a traced value, a function or an expression", table)


def _select(table: TracedTable, name: str, /, *args: Any, fill_value: Any = None, **kwargs: Any) -> Any:
    _check_independent_of_values(table, [*args, *kwargs.values()])
    moves_labels_to_values = name == "reset_index" and not kwargs.get("drop")
    if moves_labels_to_values or kwargs.get("inplace") or (name == "shift" and len(args) > 1):
        raise make_unsupported_error(f".{name} with these arguments", table)
    if np.ndim(fill_value):
        raise make_unsupported_error("an array as fill_value", table)
    return table.gather_positions(getattr(table.get_positions(), name)(*args, **kwargs), fill_value)


def _adds_axes(key: Any) -> bool:
    """Whether a key is one that only NumPy takes, as in `x[:, None]`."""
    return key is None or (isinstance(key, tuple) and any(part is None for part in key))


class Indexer:
    """A table's `loc`, `iloc`, `at` or `iat`; or, if `name` is None, its own subscript operator."""

    def __init__(self, table: TracedTable, name: str | None) -> None:
        self._table, self._name = table, name

    def _subscript(self, labelled: Any, key: Any) -> Any:
        return (getattr(labelled, self._name) if self._name else labelled)[key]

    def _select_positions(self, key: Any) -> Any:
        _check_independent_of_values(self._table, key)
        return self._subscript(self._table.get_positions(), key)

    def __getitem__(self, key: Any) -> Any:
        if _adds_axes(key):
            return self._table.array[key]
        if contains_tracer(key):
            return self._read_at_traced_key(key)
        return self._table.gather_positions(self._select_positions(key))

    def _read_at_traced_key(self, key: Any) -> Any:
        table, labels = self._table, self._table.labels
        if has_index(labels) and self._name not in ("iloc", "iat"):
            is_range = table.ndim == 1 and labels.index.equals(sys.modules["pandas"].RangeIndex(len(table)))
            if not is_range or labels.index.name == TRACED_INDEX:
                raise TracingError(
                    "a traced key cannot be looked up among the labels of a pandas index. "
                    "Write .iloc[key] or .to_numpy()[key] to index by position"
                )
        parts = key if isinstance(key, tuple) else (key,)
        array = as_data_array(table.value_array)[tuple(as_array(x) if is_labelled(x) else x for x in parts)]
        if not array.ndim:
            return array
        # The library gives the result's labels for a placeholder in place of each traced part.
        placeholders = [_make_placeholder(part) if contains_tracer(part) else part for part in parts]
        selected = self._subscript(labels, tuple(placeholders) if len(parts) > 1 else placeholders[0])
        has_traced_columns = any(contains_tracer(part) and np.ndim(part) for part in parts[1:])
        if selected.shape != array.shape or table.null_mask is not None or has_traced_columns:
            raise make_unsupported_error("this traced key", table)
        if has_index(selected) and contains_tracer(parts[0]) and np.ndim(parts[0]):
            selected = selected.reset_index(drop=True).rename_axis(TRACED_INDEX)
        return TracedTable(array, selected, is_nullable=table.is_nullable)

    def __setitem__(self, key: Any, value: Any) -> None:
        table, value = self._table, as_table(value)
        if table.null_mask is not None or getattr(value, "null_mask", None) is not None:
            raise make_unsupported_error("assignment with nulls", table)
        if isinstance(key, Tracer | TracedTable) and key.shape == table.shape and not np.ndim(value):
            if as_array(key).dtype != bool:
                raise make_unsupported_error("assignment at a traced key", table)
            assigned = apply_elementwise(np.where, [key, value, table], {})
            table.value_array = assigned.value_array
            return
        try:
            positions = self._select_positions(key)
        except KeyError:
            raise TracingError(libraries.STORAGE_ADVICE) from None
        if isinstance(value, TracedTable) and has_index(value.labels):
            target = table.gather_positions(positions)
            if np.shape(target) != value.shape or not have_same_labels(target, value):
                raise make_unsupported_error("assignment of an object whose labels differ", table)
        indices, values = np.asarray(positions, np.int64), as_array(value)
        dtype = np.result_type(table.value_array.dtype, values.dtype)
        flat = as_data_array(table.value_array.ravel().astype(dtype))
        table.value_array = flat.at[indices].set(values).reshape(table.shape)


def _make_placeholder(key: Any) -> Any:
    shape = as_array(key).shape
    return np.zeros(shape, np.int64) if shape else 0
