"""Converts out-of-core arrays to float64 in C order, which is the layout that kernels read."""

import itertools
import math
import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastelbo.errors import LimitError
from fastelbo.graph.streams.source import is_dask_array

BLOCK_ELEMENTS = 2**21  # converted at once


def read_as_float64(array: Any) -> np.ndarray:
    """Return an array as float64 in C order, in place if it is so already. Masked entries become NaN."""
    array = array.compute() if is_dask_array(array) else array
    if np.ma.isMaskedArray(array):
        array = np.ma.filled(array.astype(np.float64), np.nan)
    return np.require(array, np.float64, ["C", "ALIGNED", "ENSUREARRAY"])


def stage_array(array: Any, convert: Callable[[Any], np.ndarray] = read_as_float64) -> np.ndarray:
    """Apply `convert` to blocks of rows, and return the float64 result as one array.

    More than one block goes to an unnamed temporary file, which the operating system deletes when the
    result is freed.
    """
    if array.size <= BLOCK_ELEMENTS:
        return convert(array)
    with tempfile.TemporaryFile(buffering=0) as file:
        for rows in _iterate_row_blocks(array):
            remaining = np.ascontiguousarray(convert(array[rows])).data.cast("B")
            try:  # on a full disk, a write through a map would end the process with SIGBUS
                while remaining:
                    remaining = remaining[file.write(remaining) :]
            except OSError as error:
                raise LimitError(
                    f"the array of shape {array.shape} needs a float64 copy of {8 * array.size:,} bytes in "
                    f"{tempfile.gettempdir()!r}, which failed: {error.strerror}. Set TMPDIR to a directory "
                    "with more space, or pass a memory map of float64 in C order"
                ) from None
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(array.shape, np.float64, mapping)


def _iterate_row_blocks(array: Any) -> Iterator[slice]:
    """A block of a Dask array is a run of whole chunks, so that each chunk is computed once."""
    row_count = len(array)
    block_rows = math.ceil(BLOCK_ELEMENTS * row_count / array.size)
    if is_dask_array(array):
        ends = list(itertools.accumulate(array.chunks[0]))
    else:
        ends = [*range(block_rows, row_count, block_rows), row_count]
    start = 0
    for end in ends:
        if end - start >= block_rows or start < end == row_count:
            yield slice(start, end)
            start = end
