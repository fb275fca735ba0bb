"""The methods of pandas and polars that are redirected while a trace runs, and their replacements.

A replacement takes the original function as its first argument, and calls it unless a value is traced.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from fastelbo.errors import TracingError
from fastelbo.graph.tracing.data import as_data_array
from fastelbo.graph.tracing.frames import libraries
from fastelbo.graph.tracing.frames.methods import UFUNC_METHODS, Indexer
from fastelbo.graph.tracing.frames.table import BINARY_OPERATORS, COMPARISONS, TracedTable, as_table
from fastelbo.graph.tracing.tracer import RECORDING, contains_tracer

type Replacements = dict[FunctionType, Callable[..., Any]]

_BINARY_METHODS = [prefix + name for name, x in UFUNC_METHODS.items() if x.nin == 2 for prefix in ("", "r")]
_METHODS = ("__getitem__", "clip", "dot", "fillna", "mask", "shift", "where", *_BINARY_METHODS)
# pandas defers these to an operand with a higher `__pandas_priority__`. polars has no such protocol.
_POLARS_OPERATORS = ("__array_ufunc__", *(f"__{name}__" for name in BINARY_OPERATORS | COMPARISONS))
_LIBRARY_PACKAGES = ("fastelbo", "numpy", "pandas", "polars", "xarray")


def _call_table_method(name: str, original: Any, labelled: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not contains_tracer([args, *kwargs.values()]):
        return original(labelled, *args, **kwargs)
    return getattr(as_table(labelled), name)(*args, **kwargs)


def _read_indexer(original: Any, indexer: Any, key: Any) -> Any:
    if not contains_tracer(key):
        return original(indexer, key)
    return Indexer(as_table(indexer.obj), indexer.name)[key]


def _update_in_place(name: str, original: Any, labelled: Any, other: Any) -> Any:
    """Turn `labelled` into a `TracedTable` until the trace ends, so that every reference sees the update."""
    if not contains_tracer(other) or (recording := RECORDING.get()) is None:
        return original(labelled, other)
    table = getattr(as_table(labelled), name)(other)
    recording.exit_stack.callback(_replace_state, labelled, type(labelled), vars(labelled))
    _replace_state(labelled, TracedTable, vars(table))
    return labelled


def _replace_state(instance: Any, cls: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(instance, "__class__", cls)
    object.__setattr__(instance, "__dict__", attributes)


def _refuse_traced_values(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if contains_tracer([args, *kwargs.values()]):
        raise TracingError(libraries.STORAGE_ADVICE)
    result = original(*args, **kwargs)
    if RECORDING.get() is not None:
        libraries.check_no_tracers(result)
    return result


def _export_array(original: Any, labelled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give the model function an array that takes traced indices, and cannot write to the snapshot."""
    array = original(labelled, *args, **kwargs)
    caller_package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    if RECORDING.get() is None or caller_package in _LIBRARY_PACKAGES:
        return array
    # pandas' copy-on-write does not cover the buffers of extension arrays.
    if libraries.get_library(array) == "pandas":
        array = array.view()
        array._readonly = True
    elif array.ndim == 1 and array.flags.writeable and libraries.get_library(labelled) == "pandas":
        is_view = np.may_share_memory(array, original(labelled, *args, **kwargs))
        array = array.view()
        array.flags.writeable = not is_view
    return as_data_array(array)


def _select_functions(owner: Any, replacements: dict[str, Callable[..., Any]]) -> Replacements:
    """Look up each name's function in a class or module. Names that it lacks are skipped."""
    attributes = {name: inspect.getattr_static(owner, name, None) for name in replacements}
    functions = {name: getattr(attribute, "fget", attribute) for name, attribute in attributes.items()}
    return {x: replacements[name] for name, x in functions.items() if isinstance(x, FunctionType)}


def _bind_names(replacement: Callable[..., Any], *names: str) -> dict[str, Callable[..., Any]]:
    return {name: functools.partial(replacement, name) for name in names}


@functools.cache
def _collect_pandas_replacements(pandas: Any) -> Replacements:
    methods = _bind_names(_call_table_method, *_METHODS, "__rmatmul__")
    methods |= _bind_names(_update_in_place, *(f"__i{name}__" for name in BINARY_OPERATORS))
    exports: dict[str, Any] = dict.fromkeys(("array", "to_numpy", "values"), _export_array)
    return {
        **_select_functions(pandas.Series, methods | exports),
        **_select_functions(pandas.DataFrame, methods | exports),
        **_select_functions(pandas.Index, exports),
        **_select_functions(type(pandas.Series().iloc), {"__getitem__": _read_indexer}),
        # Every new column passes through this function.
        **_select_functions(pandas.core.construction, {"sanitize_array": _refuse_traced_values}),
    }


@functools.cache
def _collect_polars_replacements(polars: Any) -> Replacements:
    methods = _bind_names(_call_table_method, *_METHODS, *_POLARS_OPERATORS)
    methods |= {"to_numpy": _export_array, "__init__": _refuse_traced_values}
    return {
        **_select_functions(polars.Series, methods),
        **_select_functions(polars.DataFrame, methods),
        **_select_functions(polars, {"lit": _refuse_traced_values}),
    }


def collect_frame_replacements(imported_libraries: tuple[str, ...]) -> Replacements:
    replacements: Replacements = {}
    for name, collect in ("pandas", _collect_pandas_replacements), ("polars", _collect_polars_replacements):
        if name in imported_libraries:
            replacements |= collect(sys.modules[name])
    return replacements
