"""In-place writes of traced values to arrays of data, as in `mean = np.zeros(n); mean += effect`.

An ndarray cannot hold a traced value. If every reference to its memory is through a `DataArray` of this
trace, each of those is promoted: it becomes a proxy for the matching view of one Tracer. Any other ndarray
can only be replaced, by `x += value`, and only if no other reference could observe the difference.
"""

import collections
import dis
import functools
import math
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np

from fastelbo.errors import TracingError
from fastelbo.graph.tracing.aliasing import make_view
from fastelbo.graph.tracing.buffers import get_byte_offset, get_owner
from fastelbo.graph.tracing.dtypes import cast_node, check_dtype
from fastelbo.graph.tracing.tracer import RECORDING, Tracer


class PromotedArray(np.ndarray):
    """A former `DataArray` that forwards everything to a Tracer, including `__class__` for `isinstance`."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(_get_tracer(self), name)

    def __array_finalize__(self, source: Any) -> None:
        raise TracingError("this array depends on a latent, so it cannot be viewed as a NumPy array")


def _get_tracer(array: PromotedArray) -> Tracer:
    tracer: Tracer = np.ndarray.__getattribute__(array, "__dict__")["tracer"]
    return tracer


def _make_forwarding_method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(_get_tracer(self), name)(*args, **kwargs)


# Python and NumPy look special methods up on the type.
for _name, _method in vars(Tracer).items():
    if _name.startswith("__") and callable(_method) and _name not in ("__init__", "__hash__"):
        setattr(PromotedArray, _name, _make_forwarding_method(_name))


def _has_other_references(arrays: Sequence[np.ndarray]) -> bool:
    """Whether anything but `arrays` references their bases, or their memory belongs to another object."""
    known, bases, child_counts = set(map(id, arrays)), {}, collections.Counter[int]()
    pending = list(arrays)
    while pending:
        key = id(pending[-1].base)
        if pending[-1].base is not None and key not in known:
            child_counts[key] += 1
            if not isinstance(pending[-1].base, np.ndarray):
                return True
            if key not in bases:
                bases[key] = pending[-1] = pending[-1].base
                continue
        pending.pop()
    # The dict and the argument of getrefcount are two more references.
    return any(sys.getrefcount(bases[key]) > count + 2 for key, count in child_counts.items())


def _make_strided_view(root: Tracer, array: np.ndarray, owner: np.ndarray) -> Any:
    """Return the view of `root` that `array` is of `owner`. `root` has the shape and layout of its buffer."""
    offset = get_byte_offset(array, owner) // owner.itemsize
    shape, steps = array.shape, [stride // owner.itemsize for stride in array.strides]
    if shape == root.shape and array.flags.c_contiguous and array.flags.writeable:
        return root

    def derive_view(parent: Any) -> Any:
        if not isinstance(parent, Tracer):
            strides = [step * parent.itemsize for step in steps]
            return np.ndarray(shape, parent.dtype, parent, offset * parent.itemsize, strides)
        indices = derive_view(np.arange(parent.size))
        axes = np.argsort(np.negative(steps), stable=True)
        if indices.size == parent.size and indices.transpose(axes).flags.c_contiguous:
            return parent.reshape(indices.transpose(axes).shape).transpose(np.argsort(axes).tolist())
        return make_view(parent, parent.ravel()[indices], derive_view, preserves_order=False)

    is_c_ordered = array.flags.c_contiguous
    return make_view(
        root, derive_view(root), derive_view, is_writeable=array.flags.writeable, preserves_order=is_c_ordered
    )


def promote_array(target: Any) -> Tracer:
    """Make `target` and all its views traced, and return the Tracer that replaces `target`."""
    recording = RECORDING.get()
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise TracingError("this array is read-only. Write x = x + value for x += value, or copy x first")
    if recording is None or id(target) not in recording.data_arrays:
        raise _make_untracked_error()
    owner_id = id(get_owner(target))
    arrays = [x for x in recording.data_arrays.values() if id(get_owner(x)) == owner_id]
    if _has_other_references(arrays):
        raise _make_untracked_error()
    owner = get_owner(target)
    if any(x.dtype != owner.dtype for x in arrays):
        raise _make_untracked_error()
    dtype = check_dtype(owner.dtype)
    buffer = np.asarray(owner) if owner.flags.c_contiguous else np.asarray(owner).ravel("K")
    root = Tracer(cast_node(buffer, dtype), dtype)
    root.is_scalar = False
    root.memory.scan_depth = min(x.scan_depth for x in arrays)
    tracers = [
        _make_strided_view(root, x, owner) if x.size else Tracer(cast_node(x, dtype), dtype) for x in arrays
    ]
    # np.asarray and compiled code bypass the proxy. NaN and an opaque dtype make such a read fail.
    if dtype.kind == "f":
        buffer.fill(math.nan)
    for array, tracer in zip(arrays, tracers, strict=True):
        del recording.data_arrays[id(array)]
        array._set_dtype(np.dtype([("depends_on_a_latent", f"V{dtype.itemsize}")]))
        array.tracer = tracer
        array.__class__ = PromotedArray
    return _get_tracer(target)


def _make_untracked_error() -> TracingError:
    return TracingError(
        "a traced value cannot be written in place to this array, since it is a plain NumPy array or has "
        "references that tracing cannot update. Create it by np.zeros_like(latent, shape=n), or write "
        "x = x + value for x += value, or x = x.at[i].set(value) or x = x.at[i].add(value)"
    )


@functools.cache
def _measure_reference_count() -> int:
    """Return the count that `__array_ufunc__` sees in `x[0] += value`, if only `x` references the array."""

    class Probe:
        def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> int:
            return sys.getrefcount(inputs[0])

    x: list[Any] = [np.zeros(1)]
    x[0] += Probe()
    return int(x[0])


@functools.lru_cache(maxsize=256)
def _get_unshared_reference_count(code: CodeType, offset: int) -> int:
    """Return that count for the in-place operator at `offset` in `code`, or 0 if none is there."""
    instructions = list(dis.get_instructions(code))
    index = next(k for k, x in enumerate(instructions) if x.offset == offset)
    operator, store = instructions[index], instructions[index + 1]
    if operator.opname != "BINARY_OP":
        return 0
    if not store.opname.startswith("STORE_FAST"):
        return _measure_reference_count()
    name = store.argval if isinstance(store.argval, str) else store.argval[0]
    loads = (
        x for x in instructions[:index] if "LOAD_FAST" in x.opname and x.line_number == operator.line_number
    )
    load = next(
        (x for x in loads if x.argval == name or (isinstance(x.argval, tuple) and name in x.argval)), None
    )
    # The interpreter's stack has no reference of its own to a borrowed local.
    return _measure_reference_count() - (load is None or "BORROW" in load.opname)


def can_rebind(reference_count: int, array: Any, frame: FrameType) -> bool:
    """Whether `frame` is running `x += value` or the like on a plain ndarray that only `x` references.

    Python assigns the operator's result to `x`, so returning a new array is then equivalent to a write.
    """
    if type(array) is not np.ndarray or not array.flags.writeable:
        return False
    if reference_count > _get_unshared_reference_count(frame.f_code, frame.f_lasti):
        return False
    # An argument may borrow its reference from the caller's variable, and is then not counted.
    is_borrowed = frame.f_back is not None and any(x is array for x in frame.f_back.f_locals.values())
    return not (is_borrowed or _has_other_references([array]))
