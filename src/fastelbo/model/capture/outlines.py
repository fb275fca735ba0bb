"""Checks whether two runs of a model function recorded the same computation on the same data.

A function can reach data that no snapshot covers, such as a file or a random generator. The signature of its
graph is small enough to pickle. Data are compared up to rounding, since whatever the function
computes from them may round differently with another processor or another number of BLAS threads.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.graph.node import Constant, Node
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.streams import Stream
from fastelbo.graph.streams.source import is_dask_array, sample_rows
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model.sites import Site

# Data are summarised in blocks of this many elements, and may differ by this fraction of a block's norm.
# That allows for the rounding in an ill-conditioned solve.
_BLOCK_ELEMENTS = 2**14
_TOLERANCE = 1e-7


class _NodeSignature(NamedTuple):
    """A node's operation, the indices of its inputs' signatures, and a summary of any data."""

    operation: tuple[Any, ...]
    inputs: list[int]
    data: np.ndarray | None


@functools.cache
def _get_projection_weights() -> np.ndarray:
    return np.random.default_rng(0).uniform(0.5, 1.5, _BLOCK_ELEMENTS)


def _summarise_data(data: np.ndarray) -> np.ndarray:
    """Give each block's sum under fixed random weights, and its norm, as an array of shape (2, blocks)."""
    flat, columns = data.reshape(-1), []
    for start in range(0, flat.size, _BLOCK_ELEMENTS):
        block = np.asarray(flat[start : start + _BLOCK_ELEMENTS], np.float64)
        with np.errstate(all="ignore"):
            if not block @ block < 1e100:  # NaN, infinity or a huge value would dominate the summary
                block = np.nan_to_num(np.arcsinh(block), nan=999.0, posinf=888.0, neginf=-888.0)
            columns.append((block @ _get_projection_weights()[: len(block)], np.sqrt(block @ block)))
    return np.array(columns).reshape(-1, 2).T


def _make_node_signature(node: Node, inputs: list[int]) -> _NodeSignature:
    op, data = node.op, None
    if isinstance(op, Constant):
        name, data = "data", _summarise_data(op.value)
    elif isinstance(op, Stream) and is_dask_array(op.array):
        name = op.array.name
    elif isinstance(op, Stream):
        name, data = "stream", _summarise_data(np.concatenate(sample_rows(op.array)))
    elif isinstance(op, Loop):
        name = f"loop of {op.length} steps, reverse={op.reverse}"
    else:
        name = getattr(op, "name", None) or repr(op)
    return _NodeSignature((name, node.shape, len(inputs)), inputs, data)


def _are_equivalent(one: _NodeSignature, other: _NodeSignature) -> bool:
    if one.operation != other.operation:
        return False
    if one.data is None or other.data is None:
        return True
    return bool((np.abs(one.data - other.data) <= _TOLERANCE * one.data[1]).all())


class GraphSignature:
    """The graph of a run's sites, with summaries in place of its data."""

    def __init__(self, sites: Mapping[str, Site]) -> None:
        self._nodes: list[_NodeSignature] = []
        self._sites: dict[str, int] = {}
        indices: dict[Node, int] = {}
        for name, site in sites.items():
            roots = self._add_nodes([site.value, *site.terms], indices)
            self._sites[name] = len(self._nodes)
            self._nodes.append(_NodeSignature((site.kind, len(roots)), roots, None))

    def _add_nodes(self, nodes: Sequence[Node], indices: dict[Node, int]) -> list[int]:
        """Add the signatures of `nodes` and their ancestors, and give the indices of the former."""
        for node in sort_topologically(nodes, stop=indices.__contains__):
            if node not in indices:
                body = self._add_nodes(node.op.body, indices) if isinstance(node.op, Loop) else []
                indices[node] = len(self._nodes)
                self._nodes.append(_make_node_signature(node, [indices[x] for x in node.inputs] + body))
        return [indices[node] for node in nodes]

    def check_same(self, later: GraphSignature) -> None:
        """Raise an error that names the first site at which a later run differs."""
        if list(self._sites) != list(later._sites):
            raise _make_changed_error("its sites are not the same")
        # One run may share a node where the other repeats it, so the two graphs are traversed in parallel.
        compared: set[tuple[int, int]] = set()
        for name in self._sites:
            pending = [(self._sites[name], later._sites[name])]
            while pending:
                if (pair := pending.pop()) not in compared:
                    compared.add(pair)
                    first, second = self._nodes[pair[0]], later._nodes[pair[1]]
                    if not _are_equivalent(first, second):
                        raise _make_changed_error(f"site {name!r} has other data")
                    pending += zip(first.inputs, second.inputs, strict=True)


def _make_changed_error(difference: str) -> ModelError:
    return ModelError(
        f"the model function ran again, as it must for a guide, for params and for pickling, and "
        f"{difference} this time. It reads something that has changed since the model was built, such as a "
        "file, a random generator, or an attribute of a module or class. Pass those data as arguments"
    )
