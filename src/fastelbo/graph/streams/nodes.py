"""The node that stands for a memory map or a Dask array."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.graph.feeds import make_feed
from fastelbo.graph.node import Node, Op, get_constant_value
from fastelbo.graph.streams.source import Source, is_dask_array
from fastelbo.graph.streams.staging import read_as_float64, stage_array
from fastelbo.graph.traversal import sort_topologically, transform_graph

LOADING_ADVICE = "Compute such things beforehand, or load the array into memory by passing np.array(x)"


@dataclass(frozen=True, eq=False)
class Stream(Op):
    """Data whose rows, along the first axis, are read on demand. They are never constant-folded."""

    source: Source

    @property
    def array(self) -> Any:
        self.source.check()
        return self.source.array

    def get_float64_array(self) -> np.ndarray:
        """Return all rows as float64 in C order. Any other array is converted once, and out of core."""
        array = self.array
        if isinstance(array, np.ndarray) and array.dtype == np.float64 and array.flags.c_contiguous:
            return read_as_float64(array)
        if self.source not in _staged_arrays:
            _staged_arrays[self.source] = stage_array(array)
        return _staged_arrays[self.source]

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return self.get_float64_array()[None]


_staged_arrays: weakref.WeakKeyDictionary[Source, np.ndarray] = weakref.WeakKeyDictionary()
_nodes: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()


def get_stream_node(source: Source) -> Node:
    """Return the one node for a source."""
    if (dtype := source.array.dtype).kind not in "fiub":
        raise ModelError(
            f"a memory-mapped or Dask array must hold real numbers, not {dtype}. "
            "Pass the fields of records one by one, and encode labels as integers from 0"
        )
    return _nodes.setdefault(id(source), Node(Stream(source), (), tuple(source.array.shape), False))


def find_streams(outputs: Iterable[Node]) -> list[Node]:
    """List the streams that `outputs` read."""
    return [node for node in sort_topologically(outputs) if isinstance(node.op, Stream)] if _nodes else []


def find_sources(outputs: Iterable[Node]) -> list[Source]:
    """List the sources that `outputs` read. Kernels on them must run inside `guard_sources`."""
    return [node.op.source for node in find_streams(outputs) if isinstance(node.op, Stream)]


def is_mapped_column(node: Node) -> bool:
    """Whether a node is a memory map with one number in each row."""
    return (
        isinstance(node.op, Stream) and not is_dask_array(node.op.source.array) and node.size == node.shape[0]
    )


def replace_streams_with_feeds(outputs: Sequence[Node]) -> list[Node]:
    """Replace each stream by a feed of its backing array, so that one kernel reads all rows."""
    streams = find_streams(outputs)
    return (
        transform_graph(outputs, replacements={x: make_feed(get_backing_array(x)) for x in streams})
        if streams
        else [*outputs]
    )


def get_backing_array(node: Node) -> np.ndarray:
    """Return the array behind data or a stream, for compiled code to pick any rows from."""
    if (data := get_constant_value(node)) is not None:
        return data
    if not isinstance(node.op, Stream):
        raise ModelError(
            f"it shifts, joins or accumulates the rows of a memory map or a Dask array. {LOADING_ADVICE}"
        )
    return node.op.get_float64_array()
