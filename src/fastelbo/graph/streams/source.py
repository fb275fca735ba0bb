"""A memory map or a Dask array that a model reads in place, and the check that it has not changed."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastelbo.errors import ModelError

# The sample of a map that each check compares: this many runs of rows, each of about this many bytes.
_SAMPLE_RUNS, _RUN_BYTES = 64, 4096
# An upper bound on the resolution of file timestamps, in seconds.
_TIMESTAMP_RESOLUTION = 0.02


def is_dask_array(value: Any) -> bool:
    # A Dask array implies that the module is imported. It is optional and slow to import.
    return "dask.array" in sys.modules and isinstance(value, sys.modules["dask.array"].Array)


def _is_memory_map(value: Any) -> bool:
    """Whether a value shows a file's contents.

    Arithmetic on a map gives an instance of the same class that is in memory, and has no offset. The
    changes to a copy-on-write map are in memory too.
    """
    return isinstance(value, np.memmap) and value.offset is not None and value.mode != "c"


def is_streamed(value: Any) -> bool:
    """Whether a value is a memory map or a Dask array, with rows to stream."""
    if not (is_dask_array(value) or _is_memory_map(value)):
        return False
    if math.isnan(value.size):
        raise ModelError("the size of a Dask array is unknown. Call its compute_chunk_sizes() first")
    return bool(value.size and value.ndim and len(value) > 1)


def sample_rows(array: np.ndarray) -> list[np.ndarray]:
    """Return runs of rows from all along an array. They cover a small one."""
    array, step = np.asarray(array), math.ceil(len(array) / _SAMPLE_RUNS)
    rows = min(math.ceil(_RUN_BYTES * len(array) / array.nbytes), step)
    return [array[start : start + rows] for start in range(0, len(array), step)]


def _get_stable_file_status(path: Any) -> os.stat_result | None:
    """Return a file's status, once any further write is sure to change it. None if the file has no name."""
    if path is None or not os.path.isfile(path):
        return None
    # A write through a map moves the file's time only if its page has been saved since the last write.
    with contextlib.suppress(OSError), open(path, "rb") as file:
        os.fsync(file.fileno())
    status = os.stat(path)
    if abs(time.time() - status.st_mtime) < _TIMESTAMP_RESOLUTION:
        time.sleep(_TIMESTAMP_RESOLUTION)
    return status


class Source:
    """What a model keeps of a streamed array, in place of a copy.

    For a memory map, it notes the file's size and time and a sample of the rows. The sample reveals
    changes where the time does not, as on a RAM disk.
    """

    def __init__(self, array: Any) -> None:
        # A private object, since a Dask array, and the shape of any array, can be changed in place.
        self.array = array.copy() if is_dask_array(array) else array.view()
        self._mapping = array._mmap if _is_memory_map(array) else None
        if self._mapping is not None:
            self._size, self._status = self._mapping.size(), _get_stable_file_status(array.filename)
            self._runs = sample_rows(array)
            self._sample = [run.tobytes() for run in self._runs]

    def check(self) -> None:
        """Raise if the mapped file has changed. This reads no row unless all are still there."""
        if self._mapping is None:
            return
        if self._mapping.closed:
            change = "closed"
        elif (size := self._mapping.size()) != self._size:
            change = "truncated" if size < self._size else "extended"
        elif self._is_newer() or [run.tobytes() for run in self._runs] != self._sample:
            change = "changed"
        else:
            return
        name = "" if self.array.filename is None else f" of {str(self.array.filename)!r}"
        raise ModelError(
            f"the memory map{name} was {change} after the model was built. Open it and build the model "
            "again, or pass np.array(x) to give the model a copy"
        )

    def _is_newer(self) -> bool:
        """A file that is deleted, renamed or replaced by another stays mapped as it was."""
        if self._status is None:
            return False
        try:
            now = os.stat(self.array.filename)
        except OSError:
            return False
        return os.path.samestat(now, self._status) and now.st_mtime_ns != self._status.st_mtime_ns

    def __reduce__(self) -> tuple[Any, ...]:
        """A map's rows go into the pickle, and are then streamed from memory."""
        self.check()
        return Source, (self.array if self._mapping is None else np.asarray(self.array),)


@contextlib.contextmanager
def guard_sources(sources: Sequence[Source]) -> Iterator[None]:
    """Check the sources before a block reads them, and again before its results are used."""
    for source in sources:
        source.check()
    yield
    for source in sources:
        source.check()
