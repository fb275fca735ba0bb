"""The value that represents an array while NumPy code is recorded as a graph.

A tracer only dispatches. What each NumPy function does to it is in the tables `UFUNCS` and
`FUNCTIONS`, which the other modules of this package fill.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from fastelbo.errors import LimitError, TracingError
from fastelbo.graph.node import Node, Shape, get_constant_value
from fastelbo.graph.streams import evaluate_stream_reductions
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.frames.libraries import TracedTableBase, check_caller, get_traced_data
from fastelbo.graph.tracing.memory import Contents, Memory, View

# These modules import this one.
lazy from fastelbo.graph.tracing import aliasing, assignment, data, dispatch, indexing, promotion

type Array = Tracer | np.ndarray

UFUNCS: dict[np.ufunc, Callable[..., Node]] = {}
FUNCTIONS: dict[Any, Callable[..., Any]] = {}

# Hand-written models have hundreds of ops. This many are traced in a fraction of a second.
MAX_OPS = 20_000

FLOAT64 = np.dtype(np.float64)
_UNTRACED_TYPES = frozenset({bool, int, float, str, slice, type(None), np.ndarray})
_KINDS = {"f": float, "i": int, "u": int, "b": bool}


@dataclass
class Recording:
    """The state of one thread's running trace."""

    ops: int = 0
    # For each fe.scan being traced, its traced indices and the lengths of the axes that they index.
    scans: list[list[tuple[Node, int]]] = field(default_factory=list)
    # Every live DataArray by id, so that a write of traced values can find all views of its target.
    data_arrays: weakref.WeakValueDictionary[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    # Read-only copies of the columns of frames, by the address and layout of the original.
    column_copies: dict[tuple[Any, ...], np.ndarray] = field(default_factory=dict)
    exit_stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed when it ends


RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


def get_scan_depth() -> int:
    return 0 if (recording := RECORDING.get()) is None else len(recording.scans)


def register_function[F: Callable[..., Any]](*functions: Any) -> Callable[[F], F]:
    """Register the implementation of NumPy or SciPy functions for traced values."""

    def register(implementation: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _make_operators(ufunc: np.ufunc) -> tuple[Callable[[Tracer, Any], Any], ...]:
    """Return the forward, reflected and in-place methods of a binary operator."""

    def apply_forward(self: Tracer, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return dispatch.call_ufunc(ufunc, "__call__", (self, other), {})

    def apply_reflected(self: Tracer, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return dispatch.call_ufunc(ufunc, "__call__", (other, self), {})

    def apply_in_place(self: Tracer, other: Any) -> Any:
        return dispatch.call_ufunc(
            ufunc, "__call__", (self, other), {} if self.is_scalar else {"out": (self,)}
        )

    return apply_forward, apply_reflected, apply_in_place


def _make_method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


class Tracer:
    """An array whose value is a graph node.

    Every node is float64. `dtype` is the type that NumPy would have given the array.
    """

    __slots__ = ("is_scalar", "memory", "view_link")
    __pandas_priority__ = 10_000  # pandas leaves a mixed operation to the operand of higher priority

    def __init__(self, node: Node, dtype: Any = float, *, is_operation: bool = True) -> None:
        recording = RECORDING.get()
        self.memory = Memory(node, np.dtype(dtype), len(recording.scans) if recording else 0)
        self.view_link: View | None = None
        self.is_scalar = not node.shape  # NumPy's scalars are immutable, unlike its 0-d arrays
        if recording is not None and is_operation:
            recording.ops += 1
            if recording.ops > MAX_OPS:
                raise LimitError(
                    f"the model makes more than {MAX_OPS:,} array operations. Replace Python loops "
                    "over rows by operations on whole arrays, and recurrences by fe.scan"
                )

    def get_tracer(self) -> Tracer:
        """Return self. On a `PromotedArray`, which passes for a Tracer, this returns the real one."""
        return self

    @property
    def contents(self) -> Contents:
        """The current contents of the whole buffer."""
        if self.memory.is_indeterminate:
            raise TracingError(
                "this array may share memory with one that was changed in place, depending on a memory "
                "layout that is not traced. Call .copy() on the result of reshape or ravel"
            )
        return self.memory.contents

    @property
    def node(self) -> Node:
        contents, link = self.contents, self.view_link
        if link is None:
            return contents.to_node() if contents.rows else contents.base
        if link.version != self.memory.version:
            link.node, link.version = link.function(link.parent).node, self.memory.version
        return link.node

    @property
    def shape(self) -> Shape:
        return (self.memory.contents.base if self.view_link is None else self.view_link.node).shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return (self.memory.contents.base if self.view_link is None else self.view_link.node).size

    @property
    def dtype(self) -> np.dtype:
        return self.memory.dtype

    @property
    def kind(self) -> type:
        """The Python type of the elements: float, int or bool."""
        return _KINDS[self.memory.dtype.kind]

    @property
    def at(self) -> Any:
        """Updated copies, as in JAX: `x.at[i].set(value)`, `.add(value)` and `.multiply(value)`."""
        return indexing.Updater(self)

    @property
    def flat(self) -> NoReturn:
        raise make_unsupported_error("ndarray.flat")

    def __repr__(self) -> str:
        return f"Tracer(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a traced scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return assignment.read_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        assignment.assign_item(self, key, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        check_caller(sys._getframe(1))
        if "out" in kwargs and promotion.can_rebind(sys.getrefcount(inputs[0]), inputs[0], sys._getframe(1)):
            kwargs["out"] = (inputs[0].copy("K").view(data.DataArray),)
        return dispatch.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        check_caller(sys._getframe(1))
        return dispatch.call_function(function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if (value := get_constant_value(self.node)) is not None:  # as from np.ones_like(latent)
            array = value.astype(dtype or self.dtype)
            if not copy:
                array.flags.writeable = False
                self.memory.exports += (weakref.ref(array),)
            return array
        raise TracingError(
            "a value that depends on a latent cannot become a plain NumPy array. Join values with "
            "np.stack([a, b]) and drop np.asarray; for x[i] = value, make x by "
            "np.zeros_like(latent, shape=n); keep it out of pandas' columns; and take densities from "
            "fastelbo.distributions, not scipy.stats"
        )

    def __bool__(self) -> NoReturn:
        raise TracingError(
            "Python cannot branch on a traced value, since only one branch would be recorded. Write "
            "np.where(condition, a, b) for `if`, & | ~ for `and` `or` `not`, "
            "and np.maximum or np.minimum for max or min"
        )

    def __float__(self) -> NoReturn:
        raise TracingError(
            "a traced value cannot become a Python number. Drop float() or .item(), call NumPy's "
            "functions in place of the math module's; for x[i] = value, make x by "
            "np.zeros_like(latent, shape=n)"
        )

    def __index__(self) -> NoReturn:
        raise TracingError(
            "a traced value cannot become a Python integer, so it cannot set a shape, a range or a "
            "slice, nor index a list. Use x.astype(int) for int(x), and x[t + np.arange(k)] for x[t:t + k]"
        )

    def __pow__(self, other: Any) -> Any:
        if type(other) is int and other == 2 and self.kind is bool and not self.is_scalar:
            return np.square(self)  # as for an ndarray, whose result is then int8
        return dispatch.call_ufunc(np.power, "__call__", (self, other), {})

    __int__ = __index__
    item = tolist = __float__
    __hash__ = object.__hash__

    __add__, __radd__, __iadd__ = _make_operators(np.add)
    __sub__, __rsub__, __isub__ = _make_operators(np.subtract)
    __mul__, __rmul__, __imul__ = _make_operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _make_operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _make_operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _make_operators(np.remainder)
    __rpow__, __ipow__ = _make_operators(np.power)[1:]
    __matmul__, __rmatmul__, __imatmul__ = _make_operators(np.matmul)
    __and__, __rand__, __iand__ = _make_operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _make_operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _make_operators(np.bitwise_xor)
    __divmod__, __rdivmod__ = _make_operators(np.divmod)[:2]
    __lt__, __le__ = _make_operators(np.less)[0], _make_operators(np.less_equal)[0]
    __gt__, __ge__ = _make_operators(np.greater)[0], _make_operators(np.greater_equal)[0]
    __eq__, __ne__ = _make_operators(np.equal)[0], _make_operators(np.not_equal)[0]
    __neg__, __pos__ = _make_method(np.negative), _make_method(np.positive)
    __abs__, __invert__ = _make_method(np.absolute), _make_method(np.invert)

    imag = property(np.zeros_like, doc="Zeros, since traced values are real.")
    T, mT, real = map(property, map(_make_method, (np.transpose, np.matrix_transpose, np.real)))
    sum, prod, mean, var, std = map(_make_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin = map(_make_method, (np.max, np.min, np.argmax, np.argmin))
    all, any, cumsum, cumprod = map(_make_method, (np.all, np.any, np.cumsum, np.cumprod))
    ravel, squeeze, swapaxes = map(_make_method, (np.ravel, np.squeeze, np.swapaxes))
    take, repeat, diagonal, trace = map(_make_method, (np.take, np.repeat, np.diagonal, np.trace))
    dot, round = map(_make_method, (np.dot, np.round))

    def __deepcopy__(self, memo: Any = None) -> Any:
        return self.astype(self.dtype)

    __copy__ = __deepcopy__

    def __round__(self, ndigits: int | None = None) -> Any:
        return np.round(self, ndigits) if ndigits is not None else np.round(self).astype(int)

    def copy(self, order: str = "C") -> Any:
        return self.astype(self.dtype, order)

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        if self.memory.mask is None and copy and order == "K" and np.dtype(dtype) is self.memory.dtype:
            return aliasing.copy_tracer(self)  # the common case, as for a distribution's parameters
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TracingError(f"cannot cast {self.dtype} to {np.dtype(dtype)} with casting={casting!r}")
        result = aliasing.convert_array(self, np.dtype(dtype), order, copy or None, keep_mask=subok)
        return aliasing.to_scalar(result) if self.is_scalar else result

    def clip(self, min: Any = None, max: Any = None, *args: Any, **kwargs: Any) -> Any:
        return np.clip(self, min, max, *args, **kwargs)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return dispatch.call_function(np.reshape, (self, shape[0] if len(shape) == 1 else shape), kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise TracingError(f"fill needs a scalar value, but got shape {np.shape(value)}")
        self[...] = value

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, axis, *args, **kwargs)


def contains_tracer(value: Any) -> bool:
    """Whether a value is a Tracer, or a list, tuple or labelled array with one inside."""
    if isinstance(value, (list, tuple)):
        is_long_and_plain = len(value) > 16 and set(map(type, value)) <= _UNTRACED_TYPES
        return not is_long_and_plain and any(map(contains_tracer, value))
    if type(value) in _UNTRACED_TYPES:
        return False
    return isinstance(value, (Tracer, TracedTableBase)) or isinstance(get_traced_data(value), Tracer)


def get_common_kind(*arrays: Array) -> type:
    """Return the kind that the arrays promote to: float, int or bool."""
    kinds = {_KINDS[x.dtype.kind] for x in arrays}
    return float if float in kinds else int if int in kinds else bool


def wrap_node(node: Node, dtype: Any = float) -> Any:
    """Return a Tracer for a node, or a new array if the node is constant."""
    node = node if node.varies else evaluate_stream_reductions(node)
    value = get_constant_value(node)
    return Tracer(node, dtype) if value is None else value.astype(dtype).view(data.DataArray)
