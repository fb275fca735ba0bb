"""The entry points of NumPy's functions on traced values.

Implementations compute values only. The keywords `out` and `where`, the refusal of unsupported keywords,
masks and aliasing are handled here, once for all of them.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.aliasing import is_c_ordered, link_result, make_copy
from fastelbo.graph.tracing.assignment import apply_ufunc_at, store_output
from fastelbo.graph.tracing.conversion import as_operand
from fastelbo.graph.tracing.frames.libraries import contains_labelled, is_labelled
from fastelbo.graph.tracing.masked import call_masked_function, contains_mask, has_mask, propagate_mask
from fastelbo.graph.tracing.tracer import FUNCTIONS, Tracer, contains_tracer
from fastelbo.graph.tracing.ufuncs import apply_ufunc
lazy from fastelbo.graph.tracing.frames.operations import call_labelled_function, call_labelled_ufunc


@functools.cache
def get_parameters(function: Any) -> tuple[tuple[str | None, ...], dict[str, Any]]:
    """Return the keyword of each optional positional parameter (None for the others), and all defaults."""
    parameters = inspect.signature(function).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
    keywords = tuple(
        x.name if x.name in defaults and x.kind is x.POSITIONAL_OR_KEYWORD else None
        for x in parameters
        if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
    )
    return keywords, defaults


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) is str and value == default)


def normalise_arguments(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Pass optional arguments by the library's keyword, and drop those that have their default value."""
    keywords, defaults = get_parameters(function)
    positional, named = [], dict(kwargs)
    for index, value in enumerate(args):
        keyword = keywords[index] if index < len(keywords) else None
        if keyword is None:
            positional.append(value.get_tracer() if isinstance(value, Tracer) else value)
        elif keyword in named:
            raise TypeError(f"{function.__name__}() got multiple values for argument {keyword!r}")
        else:
            named[keyword] = value
    if not named:
        return positional, named
    return positional, {
        k: x for k, x in named.items() if k not in defaults or not _is_default(x, defaults[k])
    }


def _get_label(key: Any) -> str:
    """Return the qualified name of a function, or of the method in a pair (ufunc, method)."""
    if isinstance(key, tuple):
        return f"{_get_label(key[0])}.{key[1]}"
    return f"{getattr(key, '__module__', 'numpy')}.{key.__name__}"


def _call_implementation(key: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return FUNCTIONS[key](*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(FUNCTIONS[key]).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise TracingError(
                f"{_get_label(key)} does not take these arguments for traced values: {mismatch}"
            ) from None
        raise


def _store_function_output(key: Any, out: Any, result: Any) -> Any:
    """Most casts are refused, since many functions also compute in the dtype of `out`."""
    argument = f"out= of {_get_label(key)}"
    if not isinstance(out, Tracer | np.ndarray):
        raise TracingError(f"{argument} must be one array, but got {type(out).__name__}")
    if out.shape != result.shape:
        raise ModelError(f"{argument} has shape {out.shape}, but the result has shape {result.shape}")
    if out.dtype != result.dtype and (out.dtype != np.float64 or result.dtype.kind == "f"):
        raise TracingError(f"{argument} has dtype {out.dtype}, but the result has dtype {result.dtype}")
    return store_output(out, result)


def _dispatch(key: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call the implementation that is registered under `key`. `function` is the library's own."""
    if key not in FUNCTIONS:
        raise make_unsupported_error(_get_label(key))
    name, out = function.__name__, kwargs.pop("out", None)
    if out is not None and not contains_tracer([args, *kwargs.values()]):
        return _store_function_output(key, out, function(*args, **kwargs))
    if contains_mask(args) or (kwargs and contains_mask(kwargs.values())):
        result = call_masked_function(
            functools.partial(_call_implementation, key), function, name, args, kwargs
        )
    else:
        result = link_result(function, name, args, kwargs, _call_implementation(key, args, kwargs))
    return result if out is None else _store_function_output(key, out, result)


def call_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a NumPy or SciPy function on traced values. Unsupported arguments are refused by name."""
    if contains_labelled([*args, *kwargs.values()] if kwargs else args):
        return call_labelled_function(function, args, kwargs)
    if function in FUNCTIONS:
        args, kwargs = normalise_arguments(function, args, kwargs)
    return _dispatch(function, function, args, kwargs)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a method of a ufunc on traced values, with the arguments of `__array_ufunc__`."""
    if any(map(is_labelled, [*inputs, *kwargs.get("out", ())] if kwargs else inputs)):
        return call_labelled_ufunc(ufunc, method, inputs, kwargs)
    if method == "__call__" and ufunc not in FUNCTIONS:
        return _call_elementwise(ufunc, inputs, **kwargs)
    if method == "at":
        return apply_ufunc_at(ufunc, *inputs)
    if method == "outer":
        x, y = (x if has_mask(x) else as_operand(x) for x in inputs)
        return call_ufunc(ufunc, "__call__", (x.reshape(x.shape + (1,) * y.ndim), y), kwargs)
    if "out" in kwargs and len(kwargs["out"]) == 1:
        kwargs = kwargs | {"out": kwargs["out"][0]}
    if method == "__call__":
        return _dispatch(ufunc, ufunc, inputs, kwargs)
    kwargs = {name: x for name, x in kwargs.items() if name != "dtype" or x is not None}
    return _dispatch((ufunc, method), getattr(ufunc, method), inputs, {"axis": 0, **kwargs})


def _call_elementwise(
    ufunc: np.ufunc,
    inputs: Sequence[Any],
    /,
    *,
    out: tuple[Any] | None = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: str = "K",
    subok: bool = True,
    **unsupported: Any,
) -> Any:
    if unsupported:
        raise make_unsupported_error(f"{ufunc.__name__} with {', '.join(unsupported)}=")
    result = apply_ufunc(ufunc, inputs, dtype, casting)
    if not isinstance(result, Tracer):
        result = make_copy(result)
    elif len(result.shape) > 1:
        result.memory.is_c_contiguous = order == "C" or (order == "K" and is_c_ordered(inputs))
    if any(map(has_mask, inputs)):
        result = propagate_mask(result, inputs, keep_mask=subok)
    if out is None:
        if where is not True:
            raise TracingError(f"{ufunc.__name__} with where= needs out= too; or use np.where")
        return result
    (target,) = out
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise TracingError(
            f"the result of {ufunc.__name__} has dtype {result.dtype}, which NumPy does not store in place "
            f"in an array of {target.dtype}. Write x = x + value for x += value, or create x as floats"
        )
    if result.shape != target.shape and np.broadcast_shapes(result.shape, target.shape) != target.shape:
        raise ModelError(
            f"the result of {ufunc.__name__} has shape {result.shape}, which does not fit in place in an "
            f"array of shape {target.shape}. Write x = x + value for x += value"
        )
    return store_output(
        target, result, where, can_widen=ufunc in (np.add, np.subtract, np.multiply, np.divide)
    )
