"""NumPy as a model's own code sees it.

NumPy dispatches on a traced argument, but not on one inside a list, as in `np.sum([a, b])`, nor on one
that is passed to a constructor such as `np.array`. The proxy's functions handle both, and its constructors
return arrays that take traced indices. NumPy itself is never patched: Numba and other threads would see that.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from fastelbo.errors import TracingError
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.aliasing import convert_array
from fastelbo.graph.tracing.conversion import as_operand
from fastelbo.graph.tracing.data import as_data_array, fill_masked_with_nan
from fastelbo.graph.tracing.dispatch import call_function, normalise_arguments
from fastelbo.graph.tracing.frames.libraries import is_labelled
from fastelbo.graph.tracing.masked import contains_mask
from fastelbo.graph.tracing.tracer import FUNCTIONS, UFUNCS, Tracer, contains_tracer

_CONSTRUCTORS = """
    arange array asanyarray asarray ascontiguousarray atleast_1d atleast_2d column_stack concatenate diag
    empty empty_like eye full full_like hstack identity linspace ones ones_like repeat stack tile tri
    vstack zeros zeros_like
"""
_CONVERTERS = {np.array, np.asarray, np.asanyarray, np.ascontiguousarray}
# A list that is given to these holds separate arrays, perhaps of different shapes.
_SEQUENCE_FUNCTIONS = {np.block, np.choose, np.column_stack, np.concatenate, np.dstack, np.hstack}
_SEQUENCE_FUNCTIONS |= {np.piecewise, np.select, np.stack, np.vstack, np.linalg.multi_dot}


def _convert_to_array(function: Any, args: Any, kwargs: Any) -> Any:
    """Call one of `_CONVERTERS` on a value that contains a Tracer."""
    args, options = normalise_arguments(function, args, kwargs)
    if unsupported := options.keys() - {"dtype", "order", "copy", "subok", "ndmin"}:
        raise make_unsupported_error(f"numpy.{function.__name__} with {', '.join(unsupported)}=")
    if function is np.ascontiguousarray:
        options |= {"order": "C", "ndmin": 1}
    if not isinstance(array := as_operand(*args), Tracer):  # a list of constants
        return as_data_array(function(array, **options))
    array = convert_array(
        array,
        options.get("dtype"),
        options.get("order"),
        options.get("copy", function is np.array or None),
        keep_mask=options.get("subok", function is np.asanyarray),
    )
    new_axes = (None,) * (options.get("ndmin", 0) - array.ndim)
    return array[new_axes] if new_axes else array


def _convert_masked_data(function: Any, args: Any, kwargs: Any) -> Any:
    """Call one of `_CONVERTERS` on data with masked entries, which become NaN if it drops the mask."""
    if kwargs.get("subok", function is np.asanyarray) and np.ma.isMaskedArray(args[0]):
        return function(*args, **kwargs)
    if (dtype := np.dtype(normalise_arguments(function, args, kwargs)[1].get("dtype"))).kind != "f":
        raise TracingError(f"masked entries cannot be stored in an array of {dtype}. Call .filled() first")
    result = function(*fill_masked_with_nan(args), **kwargs)
    result.flags.writeable = function is np.array  # a write would miss the masked array
    return as_data_array(result)


class _FunctionProxy:
    """One of NumPy's functions. It equals the original, by which pandas, for one, looks functions up."""

    def __init__(self, function: Any) -> None:
        functools.update_wrapper(self, function)
        self._function, self._constructs = function, function.__name__ in _CONSTRUCTORS.split()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function = self._function
        if not contains_tracer([args, *kwargs.values()]):
            if function in _CONVERTERS and contains_mask(args[:1]):
                return _convert_masked_data(function, args, kwargs)
            result = function(*args, **kwargs)
            return as_data_array(result) if self._constructs or any(map(is_labelled, args)) else result
        if function in _CONVERTERS:
            return _convert_to_array(function, args, kwargs)
        if function not in _SEQUENCE_FUNCTIONS:
            args = tuple(as_operand(x) if contains_tracer(x) and not is_labelled(x) else x for x in args)
        if isinstance(function, np.ufunc) or function not in FUNCTIONS:
            return function(*args, **kwargs)
        return call_function(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """A ufunc has methods, such as `reduce`."""
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._function, name)
        return _FunctionProxy(attribute) if name in ("reduce", "accumulate", "outer") else attribute

    def __eq__(self, other: object) -> bool:
        return bool(self._function == other)

    def __hash__(self) -> int:
        return hash(self._function)


class _ConcatenatorProxy:
    """`np.r_` or `np.c_`."""

    def __init__(self, name: str, join: Callable[[list[Any]], Any]) -> None:
        self._name, self._join = name, join

    def __getitem__(self, key: Any) -> Any:
        if not contains_tracer(key):
            return as_data_array(getattr(np, self._name)[key])
        parts = key if isinstance(key, tuple) else (key,)
        if isinstance(parts[0], str):
            raise make_unsupported_error(f"numpy.{self._name} with the directive {parts[0]!r}")
        return self._join([np.r_[x] if isinstance(x, slice) else np.atleast_1d(as_operand(x)) for x in parts])


def _join_columns(parts: list[Any]) -> Any:
    return np.concatenate([x[:, None] if x.ndim == 1 else x for x in parts], -1)


class _ModuleProxy(ModuleType):
    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return get_numpy_proxy(getattr(self._module, name))


@functools.cache
def _build_proxies() -> dict[int, Any]:
    """Return each stand-in by the id of its original."""
    traced = {id(function) for function in (*FUNCTIONS, *UFUNCS)}
    functions = [x for module in (np, np.linalg) for x in vars(module).values() if id(x) in traced]
    functions += [getattr(np, name) for name in _CONSTRUCTORS.split()]
    return {
        **{id(function): _FunctionProxy(function) for function in functions},
        **{id(module): _ModuleProxy(module) for module in (np, np.linalg)},
        id(np.r_): _ConcatenatorProxy("r_", np.concatenate),
        id(np.c_): _ConcatenatorProxy("c_", _join_columns),
    }


def get_numpy_proxy(value: Any) -> Any:
    """Return the proxy for NumPy or one of its functions, and anything else as it is."""
    return _build_proxies().get(id(value), value)
