"""The mutable state behind traced arrays. Nodes are immutable, so a write replaces an array's node."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastelbo.graph.node import Node
from fastelbo.graph.ops import views


class Contents:
    """An array's node, and the rows assigned since, so that a loop that fills an array concatenates once."""

    __slots__ = ("base", "rows")

    def __init__(self, node: Node) -> None:
        self.base = node
        self.rows: dict[int, Contents] = {}

    def replace(self, node: Node) -> None:
        self.base, self.rows = node, {}

    def get_subarray(self, indices: Sequence[int], *, for_writing: bool) -> Contents:
        """Return the contents of `x[*indices]`, for indices that are in range and not negative."""
        if not indices:
            return self
        row = self.rows.get(indices[0]) or Contents(views.take_element(self.base, 0, indices[0]))
        if for_writing:
            self.rows[indices[0]] = row
        return row.get_subarray(indices[1:], for_writing=for_writing)

    def to_node(self) -> Node:
        if self.rows:
            self.replace(self.concatenate_rows(range(self.base.shape[0])))
        return self.base

    def concatenate_rows(self, indices: range) -> Node:
        """Return the node of a non-empty range of consecutive rows."""
        parts, start = [], indices.start
        for index in sorted(k for k in self.rows if k in indices):
            parts.append(views.slice_axis(self.base, 0, slice(start, index)))
            parts.append(views.expand_to_ndim(self.rows[index].to_node(), self.base.ndim))
            start = index + 1
        parts.append(views.slice_axis(self.base, 0, slice(start, indices.stop)))
        return views.concatenate([part for part in parts if part.shape[0]], 0)


class Memory:
    """The buffer that a traced array shares with its views."""

    version: int = 0  # the number of writes
    is_c_contiguous: bool = True  # False if NumPy's layout is different or unknown
    # Buffers that NumPy may have made the same as this one, depending on an unknown layout.
    possible_aliases: list[Memory] | None = None
    is_indeterminate: bool = False  # whether a possible alias was written to
    mask: np.ndarray | None = None  # as in numpy.ma; masked elements are NaN
    exports: tuple[weakref.ref[np.ndarray], ...] = ()  # results of `__array__`, which cannot follow a write

    def __init__(self, node: Node, dtype: np.dtype, scan_depth: int) -> None:
        self.contents, self.dtype = Contents(node), dtype
        self.scan_depth = scan_depth  # the number of running calls of fe.scan at its creation

    def record_write(self) -> None:
        self.version += 1
        for other in self.possible_aliases or ():
            other.is_indeterminate |= other is not self

    def add_possible_alias(self, other: Memory) -> None:
        self.possible_aliases = other.possible_aliases = self.possible_aliases or [self]
        self.possible_aliases.append(other)


@dataclass(slots=True, eq=False)
class View:
    """A traced array that is `function(parent)`. `function` takes a Tracer or an ndarray."""

    parent: Any
    function: Callable[[Any], Any]
    node: Node
    version: int  # of the memory, when `node` was computed
    is_writeable: bool
    is_c_ordered: bool  # whether the strides are known to decrease in magnitude along the axes
    key: tuple[Any, ...] | None = None  # if the view is `parent[key]`
