"""Private copies of a model's data, and the containers that hold them."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from fastelbo.errors import TracingError
from fastelbo.graph.streams import Source, is_streamed
from fastelbo.graph.tracing import Tracer
from fastelbo.graph.tracing.buffers import get_owner
from fastelbo.graph.tracing.conversion import is_sparse
from fastelbo.graph.tracing.data import DataArray, copy_for_run, snapshot_array
from fastelbo.graph.tracing.frames.libraries import copy_labelled, is_labelled

# Past this many candidate solutions, NumPy's test for overlap gives up and reports an overlap.
_MAX_OVERLAP_WORK = 1000
# Copying and comparing this many bytes takes about a tenth of a small model's trace.
_MIN_SHARED_BYTES = 2**20


def is_data(value: Any) -> bool:
    """Whether a value is an array of any kind, a Series or a frame."""
    is_array = hasattr(type(value), "__array__") and not isinstance(value, np.generic | Tracer)
    return is_array or is_sparse(value)


def is_plain_data(value: Any, is_array: Callable[[Any], bool] = is_data) -> bool:
    """Whether a value is data, a number, text or None, or a container of nothing else."""
    if (parts := get_parts(value)) is not None:
        return all(is_plain_data(part, is_array) for part in parts.values())
    return value is None or isinstance(value, int | float | str | np.generic) or is_array(value)


def _convert_number_list(items: list) -> np.ndarray | None:
    """Give a list of numbers, or of equally long such lists, as an array."""
    first: Any = items
    while isinstance(first, list) and first:
        first = first[0]
    if not (isinstance(first, int | float | np.number | np.bool_ | list) or first is None):
        return None
    try:
        array = snapshot_array(items)
    except ValueError:  # ragged
        return None
    return array if array.dtype.kind in "fiub" and any(item is not None for item in items or [0]) else None


def _copy_data(value: Any) -> Any:
    if is_streamed(value):
        return Source(value)
    if is_sparse(value):
        return value.copy()
    return copy_labelled(value, deep=True) if is_labelled(value) else snapshot_array(value)


def is_shareable(snapshot: Any) -> bool:
    """Whether a snapshot is a read-only array whose copy would slow a run noticeably."""
    is_read_only = type(snapshot) is DataArray and not snapshot.flags.writeable
    return is_read_only and snapshot.nbytes >= _MIN_SHARED_BYTES


def copy_snapshot(snapshot: Any, writeable: bool) -> Any:
    """Give the copy of a snapshot that one run of the model function may change."""
    if is_sparse(snapshot):
        return snapshot.copy()
    return copy_labelled(snapshot, deep=False) if is_labelled(snapshot) else copy_for_run(snapshot, writeable)


def freeze_run_copy(snapshot: np.ndarray, run_copy: np.ndarray) -> None:
    """Make a run's array read-only, on finding that the caller's array overlaps another."""
    if isinstance(run_copy, Tracer) or (
        run_copy.flags.writeable and run_copy.tobytes() != snapshot.tobytes()
    ):
        raise TracingError(
            "this array shares memory with another that the model function has changed in place. Copy one "
            "of them before building the model, or write x = x + value for x += value"
        )
    run_copy.flags.writeable = False


class Snapshots:
    """Copies each of the caller's data objects once, so that two references to it stay one object.

    Attributes
    ----------
    overlapping : set of int
        The ids of the snapshots whose originals share memory with another's. The copies do not.
    """

    def __init__(self) -> None:
        self.overlapping: set[int] = set()
        self._by_id: dict[int, tuple[Any, Any]] = {}  # holding the original keeps its id from being reused
        self._arrays_by_owner: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def copy_data(self, value: Any) -> Any:
        """Give the snapshot of one array, Series or frame. That of a stream is its `Source`."""
        if id(value) not in self._by_id:
            self._by_id[id(value)] = value, _copy_data(value)
            if isinstance(value, np.ndarray) and not is_streamed(value):
                self._record_overlaps(value)
        return self._by_id[id(value)][1]

    def _record_overlaps(self, array: np.ndarray) -> None:
        others = self._arrays_by_owner[id(get_owner(array))]
        for other in others:
            if np.may_share_memory(array, other, _MAX_OVERLAP_WORK):
                self.overlapping.update(id(self._by_id[id(x)][1]) for x in (array, other))
        others.append(array)

    def copy_variable(self, value: Any) -> Any:
        """Copy the data in a value, and the containers around them."""
        if is_data(value):
            return self.copy_data(value)
        return map_parts(self.copy_variable, value, always_copy=True)

    def copy_argument(self, value: Any) -> Any:
        """Do as `copy_variable`, but convert lists of numbers to arrays."""
        if isinstance(value, list) and (array := _convert_number_list(value)) is not None:
            return array
        if is_data(value):
            return self.copy_data(value)
        return map_parts(self.copy_argument, value, always_copy=True)


def get_parts(value: Any) -> Mapping[Any, Any] | None:
    """Give a container's parts by key, position or name; None for anything else."""
    if isinstance(value, dict | frozendict | MappingProxyType):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else None


def map_parts(transform: Callable[[Any], Any], value: Any, always_copy: bool = False) -> Any:
    """Copy a container with its parts transformed. If none changes, or it is no container, give it back."""
    if (parts := get_parts(value)) is None:
        return value
    changed = {key: new for key, part in parts.items() if (new := transform(part)) is not part}
    if not changed and (not always_copy or isinstance(value, tuple | frozendict)):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)({**parts, **changed}.values())
    if isinstance(value, frozendict | MappingProxyType):
        return type(value)({**parts, **changed})
    result = copy.copy(value)
    assign: Any = type(result).__setitem__ if isinstance(result, dict | list) else object.__setattr__
    for key, part in changed.items():
        assign(result, key, part)
    return result
