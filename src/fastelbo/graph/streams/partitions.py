"""Splits arrays into partitions of rows, and runs a function on each: here, or on a Dask cluster."""

import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastelbo.graph.node import Node
from fastelbo.graph.streams.rowwise import RowwiseGraph
from fastelbo.graph.streams.source import is_dask_array

# The elements in one partition of a memory map. A QR reduction needs about six copies of them.
PARTITION_SIZE = 2**21
# The limit on what this process's partitions cache between calls. Partitions beyond it recompute.
MAX_CACHED_BYTES = 192 * 2**20


class Partition:
    """The rows from `start` on. A function that runs on them may keep its work in `cached`."""

    def __init__(self, rowwise: RowwiseGraph, start: int, *blocks: Any) -> None:
        self.rowwise, self.start, self.blocks = rowwise, start, blocks
        self.cached: dict[str, Any] = {}
        self.cached_bytes = 0

    def add_to_cache(self, key: str, value: Any, arrays: Sequence[np.ndarray]) -> None:
        """Cache a `value` that keeps `arrays` alive. Views of this partition's blocks cost no memory."""
        blocks = [block for block in self.blocks if isinstance(block, np.ndarray)]
        bases = [x.base if isinstance(x.base, np.ndarray) else x for x in arrays]
        self.cached[key] = value
        self.cached_bytes += sum(
            x.nbytes for x in bases if not any(np.may_share_memory(x, block) for block in blocks)
        )

    def build_nodes(self) -> list[Node]:
        return self.rowwise.bind_blocks(self.blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (self.rowwise, self.start, *self.blocks)

    def __sizeof__(self) -> int:
        """Dask's work stealing uses this size as the cost of moving the partition."""
        return sum(block.nbytes for block in self.blocks)


class LocalPartitions:
    """Partitions that this process reads in turn."""

    is_local = True

    def __init__(self, rowwise: RowwiseGraph, arrays: Sequence[Any], edges: Sequence[int]) -> None:
        self._partitions = [
            Partition(rowwise, start, *(array[start:end] for array in arrays))
            for start, end in itertools.pairwise(edges)
        ]

    def map[Result](self, function: Callable[[Partition], Result]) -> Iterator[Result]:
        free_bytes = MAX_CACHED_BYTES
        for partition in self._partitions:
            result = function(partition)
            if partition.cached_bytes > free_bytes:
                partition.cached, partition.cached_bytes = {}, 0
            free_bytes -= partition.cached_bytes
            yield result


class ClusterPartitions:
    """Partitions that stay on Dask's workers. Dask makes those of a lost worker again, from their tasks."""

    is_local = False

    def __init__(
        self, client: Any, rowwise: RowwiseGraph, arrays: Sequence[Any], edges: Sequence[int]
    ) -> None:
        import dask.array

        def split_blocks(array: Any) -> Any:
            chunks = (tuple(np.diff(edges).tolist()), *array.shape[1:])
            if not is_dask_array(array):
                array = dask.array.from_array(np.asarray(array), chunks, name=False)
            return array.rechunk(chunks).to_delayed().ravel()

        shared, partition = dask.delayed(rowwise, traverse=False), dask.delayed(Partition)
        rows = zip(edges[:-1], *map(split_blocks, arrays), strict=True)
        self._client = client
        self._futures = client.compute([partition(shared, *row) for row in rows])

    def map[Result](self, function: Callable[[Partition], Result]) -> Iterator[Result]:
        return iter(self._client.gather(self._client.map(function, self._futures, pure=False)))


def _get_dask_client() -> Any:
    """Return Dask's current client, or None."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].get_client()
    except ValueError:
        return None


def make_partitions(rowwise: RowwiseGraph, arrays: Sequence[Any]) -> LocalPartitions | ClusterPartitions:
    """Split along the chunks of the largest Dask array, or else evenly. `map` gives results in row order."""
    if chunked := list(filter(is_dask_array, arrays)):
        chunks = max(chunked, key=lambda array: array.size).chunks[0]
        edges = sorted({0, *itertools.accumulate(chunks)})
        if client := _get_dask_client():
            return ClusterPartitions(client, rowwise, arrays, edges)
    else:
        rows = len(arrays[0])
        count = min(math.ceil(sum(array.size for array in arrays) / PARTITION_SIZE), rows)
        edges = [rows * k // count for k in range(count + 1)]
    return LocalPartitions(rowwise, arrays, edges)
