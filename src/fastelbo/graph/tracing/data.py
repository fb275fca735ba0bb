"""The arrays of data that a model function sees.

They intercept traced values where NumPy has no dispatch protocol: in indices, assignments and methods.
"""

from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import numpy as np

from fastelbo.graph.tracing.aliasing import make_view
from fastelbo.graph.tracing.assignment import assign_item
from fastelbo.graph.tracing.buffers import SnapshotCopy
from fastelbo.graph.tracing.conversion import as_operand
from fastelbo.graph.tracing.dispatch import call_function
from fastelbo.graph.tracing.indexing import Updater, getitem, is_basic_index, split_key
from fastelbo.graph.tracing.masked import MASK_IGNORING_FUNCTIONS
from fastelbo.graph.tracing.promotion import PromotedArray
from fastelbo.graph.tracing.tracer import RECORDING, Tracer, contains_tracer


def _index_data(array: Any, key: Any) -> Any:
    """Return `array[key]` for a traced key. Where NumPy would return a view, it is read-only."""
    result = getitem(as_operand(array), key)
    if not isinstance(result, Tracer):
        return result
    result.memory.is_c_contiguous = False
    if result.ndim and all(map(is_basic_index, split_key(key))):
        return make_view(result, result, lambda parent: parent[...], is_writeable=False)
    return result


def _make_dispatching_method(name: str) -> Callable[..., Any]:
    def call_method(self: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        if contains_tracer([args, *kwargs.values()]):
            return getattr(Tracer, name)(self, *args, **kwargs)
        return getattr(np.ndarray, name)(self, *args, **kwargs)

    return call_method


class DataArray(np.ndarray):
    """An ndarray that takes traced indices and traced in-place updates, and has JAX's `.at`."""

    scan_depth = 0  # the number of running calls of fe.scan at its creation

    def __array_finalize__(self, source: Any) -> None:
        if (recording := RECORDING.get()) is not None:
            recording.data_arrays[id(self)] = self
            if recording.scans:
                self.scan_depth = len(recording.scans)

    @property
    def at(self) -> Updater:
        return Updater(self)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))  # the array may be promoted meanwhile

    def __getitem__(self, key: Any) -> Any:
        return _index_data(self, key) if contains_tracer(key) else super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if contains_tracer(key) or contains_tracer(value):
            assign_item(self, key, value)
        else:
            super().__setitem__(key, value)

    def take(self, *args: Any, **kwargs: Any) -> Any:
        if contains_tracer([args, *kwargs.values()]):
            return call_function(np.take, (self, *args), kwargs)
        return super().take(*args, **kwargs)

    clip, dot, fill = map(_make_dispatching_method, ("clip", "dot", "fill"))

    def __matmul__(self, other: Any) -> Any:
        is_traced_sequence = isinstance(other, list | tuple) and contains_tracer(other)
        return super().__matmul__(as_operand(other) if is_traced_sequence else other)

    def __imatmul__(self, other: Any) -> Any:
        return np.matmul(self, other, out=self) if contains_tracer(other) else super().__imatmul__(other)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else super().__array_wrap__(array, context, False)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if PromotedArray in types:
            return NotImplemented
        return as_data_array(super().__array_function__(function, types, args, kwargs))


def fill_masked_with_nan(value: Any) -> Any:
    """Replace the masked entries of an array, or of the arrays in a list or tuple, by NaN."""
    if type(value) in (list, tuple):
        return type(value)(map(fill_masked_with_nan, value))
    return as_operand(value) if np.ma.isMaskedArray(value) else value


class MaskedData(np.ma.MaskedArray):
    """A masked array whose masked entries become NaN wherever NumPy would drop the mask."""

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.where and len(args) == 3 and not contains_tracer(args):
            selected = np.where(np.ma.filled(args[0], False), *fill_masked_with_nan(args[1:]))
            if np.ma.is_masked(args[0]):  # a missing condition selects neither branch
                selected = np.where(np.ma.getmaskarray(args[0]), np.nan, selected)
            return as_data_array(selected)
        if function in MASK_IGNORING_FUNCTIONS and not kwargs.get("subok"):
            return as_data_array(function(*fill_masked_with_nan(args), **kwargs))
        if contains_tracer([args, *kwargs.values()]):
            return call_function(function, args, kwargs)
        return super().__array_function__(function, types, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _index_data(self, key) if contains_tracer(key) else super().__getitem__(key)


def as_data_array(value: Any) -> Any:
    """View a plain ndarray, or those in a list or tuple, as a DataArray."""
    if type(value) in (list, tuple):
        return type(value)(map(as_data_array, value))
    return value.view(DataArray) if type(value) is np.ndarray else value


def _convert_objects(array: np.ndarray) -> np.ndarray:
    """Convert an array of Python numbers, None and pandas' NA to a numeric dtype, if it is one."""
    types = set(map(type, array.flat))
    missing = {kind for kind in types if kind.__name__ in ("NoneType", "NAType")}
    if not all(issubclass(kind, Number | np.bool_) for kind in types - missing):
        return array
    array = np.reshape([np.nan if type(x) in missing else x for x in array.flat], array.shape)
    return array.astype(np.float64) if array.dtype == object else array


def snapshot_array(value: Any) -> Any:
    """Return a read-only copy of an array with its dtype and memory order. None and pandas' NA become NaN."""
    array = np.asarray(value)
    copy = np.array(_convert_objects(array) if array.dtype == object else array)
    if np.ma.isMaskedArray(value):
        mask = np.ma.getmaskarray(value).copy()
        copy.flags.writeable = False
        return MaskedData(copy, mask, fill_value=value.fill_value, hard_mask=value.hardmask)
    copy.flags.writeable = False
    return copy.view(np.matrix if isinstance(value, np.matrix) else DataArray)


def copy_for_run(snapshot: Any, writeable: bool = True) -> Any:
    """Return the array that one run of a model function sees for a result of `snapshot_array`."""
    if not isinstance(snapshot, DataArray):  # a masked array or a matrix
        copy = snapshot.copy("K")
    elif snapshot.flags.c_contiguous and not snapshot.flags.writeable:
        if not writeable:
            return snapshot.view()
        owner = SnapshotCopy(snapshot.shape, snapshot.dtype)
        owner[...], owner.snapshot = snapshot, np.asarray(snapshot)
        copy = np.asarray(owner).view(DataArray)  # plain views then count as references to its base
    else:
        copy = np.array(snapshot).view(DataArray)
    copy.flags.writeable = writeable
    return copy
