"""Dispatch for library functions that have no override protocol, such as `scipy.special.logsumexp`.

Users import these functions under any name, so replacing a module's attribute would miss them. Instead, while
any trace runs, each function object has its code swapped for a stub. The stub passes traced arguments to the
registered implementation, and all others, from any thread, to the original code.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NoReturn

import numpy as np

from fastelbo.errors import TracingError
from fastelbo.graph.tracing.dispatch import call_function, call_ufunc, get_parameters
from fastelbo.graph.tracing.frames.redirects import collect_frame_replacements
from fastelbo.graph.tracing.tracer import FUNCTIONS, contains_tracer

# Python accepts new code for a function only if it has as many closure variables as the old, so the stub
# names them. It runs with the library's globals, so the dispatcher is stored in its constants:
# the string "dispatch" is the placeholder.
_STUB = """
def enclosing({variables}):
    def stub(*args, **kwargs):
        [{variables}]
        dispatch = "dispatch"
        return dispatch(*args, **kwargs)
    return stub
"""

_OPTIONAL_LIBRARIES = ("pandas", "polars", "scipy.sparse")

_lock = threading.Lock()  # guards the next two
_running_traces = 0
_original_code: dict[FunctionType, CodeType] = {}

if hasattr(os, "register_at_fork"):  # a child must not inherit a lock that another thread holds
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


_MASKED_ARITHMETIC = frozendict(
    add=np.add, sub=np.subtract, mul=np.multiply, truediv=np.divide, floordiv=np.floor_divide, pow=np.power
)
_MASKED_COMPARISONS = frozendict(
    eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal
)


@functools.cache
def _make_entry_point(function: Any) -> Callable[..., Any]:
    if isinstance(function, np.ufunc):
        return lambda *inputs: call_ufunc(function, "__call__", inputs, {})
    get_parameters(function)  # caches the signature before the stub replaces it
    return lambda *args, **kwargs: call_function(function, args, kwargs)


def _refuse_masked_update(*inputs: Any) -> NoReturn:
    raise TracingError(
        "a traced value cannot be written in place to a masked array. Write x = x + value for x += value"
    )


def _collect_implementations(imported_libraries: tuple[str, ...]) -> dict[FunctionType, Callable[..., Any]]:
    """Return the functions to redirect. Optional libraries are included only if they are imported."""
    table = {
        function: _make_entry_point(function)
        for function in FUNCTIONS
        if isinstance(function, FunctionType)
        and function.__module__.startswith(("scipy.", "numpy.polynomial"))
    }
    for name, ufunc in (_MASKED_ARITHMETIC | _MASKED_COMPARISONS).items():
        table[getattr(np.ma.MaskedArray, f"__{name}__")] = _make_entry_point(ufunc)
    for name in _MASKED_ARITHMETIC:
        table[getattr(np.ma.MaskedArray, f"__i{name}__")] = _refuse_masked_update
    products = []
    if "scipy.sparse" in imported_libraries:
        sparse = sys.modules["scipy.sparse"]
        coo = sparse.coo_array
        products += [sparse.csr_array.__matmul__, sparse.csr_matrix.__mul__, coo.__matmul__, coo.dot]
    return table | dict.fromkeys(products, _make_entry_point(np.dot))


def _clone_function(function: FunctionType) -> FunctionType:
    """Copy `function`, so that the copy keeps the current code object."""
    clone = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


@functools.cache
def _call_if_traced(implementation: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_traced = contains_tracer([args, *kwargs.values()])
        return (implementation if is_traced else original)(*args, **kwargs)

    return dispatch


@functools.cache
def _compile_stub(variables: tuple[str, ...]) -> CodeType:
    namespace = dict[str, Any]()
    exec(_STUB.format(variables=", ".join(variables)), namespace)
    code: CodeType = namespace["enclosing"](*variables).__code__
    return code


@functools.cache
def _build_stub_code(function: FunctionType, replacement: Callable[..., Any]) -> CodeType:
    """The stub calls `replacement` with the original function, followed by its own arguments."""
    dispatch = functools.partial(replacement, _clone_function(function))
    code = _compile_stub(function.__code__.co_freevars)
    return code.replace(co_consts=tuple(dispatch if item == "dispatch" else item for item in code.co_consts))


@functools.cache
def _build_stubs(imported_libraries: tuple[str, ...]) -> dict[FunctionType, CodeType]:
    implementations = _collect_implementations(imported_libraries)
    replacements = {function: _call_if_traced(x) for function, x in implementations.items()}
    replacements |= collect_frame_replacements(imported_libraries)
    return {function: _build_stub_code(function, x) for function, x in replacements.items()}


def _is_imported(name: str) -> bool:
    """Whether a module's import is complete. Another thread may be in the middle of it."""
    return name in sys.modules and not getattr(sys.modules[name].__spec__, "_initializing", False)


@contextlib.contextmanager
def redirect_functions() -> Iterator[None]:
    """Redirect the functions until the last such block, in any thread, ends."""
    global _running_traces
    try:
        with _lock:
            _running_traces += 1
            for function, stub in _build_stubs(tuple(filter(_is_imported, _OPTIONAL_LIBRARIES))).items():
                if function not in _original_code:
                    _original_code[function] = function.__code__
                    function.__code__ = stub
        yield
    finally:
        with _lock:
            _running_traces -= 1
            if not _running_traces:
                for function, code in _original_code.items():
                    function.__code__ = code
                _original_code.clear()
