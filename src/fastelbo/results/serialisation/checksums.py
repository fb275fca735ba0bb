"""Checksums of the data arrays in a density's graph, which detect changes that its value does not show.

The rows of each array are hashed into buckets, and each bucket holds a sum under pseudorandom weights (a
count sketch). Rounding differences between CPUs are small and affect every bucket, whereas a changed row
affects one. An order-independent hash of the rows identifies a permutation of exchangeable rows.
"""

import functools
import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastelbo.graph.node import Constant, Node
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.ops.reductions import Reduction
from fastelbo.graph.row_analysis import find_row_dependencies
from fastelbo.graph.streams import Stream, find_sources, guard_sources
from fastelbo.graph.streams.partitions import Partition, make_partitions
from fastelbo.graph.streams.rowwise import detach_arrays
from fastelbo.graph.streams.staging import read_as_float64
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model.sites import Site

_MAX_BUCKETS, _MIN_BUCKET_ROWS = 64, 8
_MAX_FINITE_MAGNITUDE = 1e100  # NaN and larger values would mask the rest of their bucket
# A bucket's deviation is relative to its norm. It is a change if it exceeds the first tolerance and is an
# outlier against the median bucket, or if it exceeds the second, which allows for ill-conditioned solves.
_SPARSE_TOLERANCE, _OUTLIER_FACTOR, _DENSE_TOLERANCE = 1e-10, 1e3, 1e-3
_MIN_NORM_FRACTION = 1e-5  # of the largest bucket's norm, since a bucket may hold only rounding residue


class ArrayChecksum(NamedTuple):
    """The checksum of one data array, and the first site that reads it.

    `row_hash` is empty unless the rows are exchangeable. It then covers all arrays that share those rows.
    """

    site: str
    is_observed: bool
    shape: tuple[int, ...]
    row_hash: str
    buckets: np.ndarray  # weighted sums and sums of squares, with shape (2, bucket_count)


class DataChecksums(NamedTuple):
    """The hash of a graph without its data, and a checksum for each of its data arrays."""

    graph_hash: str
    arrays: list[ArrayChecksum]


def count_buckets(shape: Sequence[int]) -> int:
    """Return the number of buckets for an array of this shape."""
    return min(max(max(shape) // _MIN_BUCKET_ROWS, 1), _MAX_BUCKETS)


def compute_checksums(sites: Sequence[Site]) -> DataChecksums:
    """Read the observations and all data that the terms of `sites` depend on, one partition at a time."""
    observed = {site.value: site.name for site in sites if site.kind == "observed"}
    outputs = {node: site.name for site in sites for node in site.terms} | observed
    site_names = {node: name for node, name in observed.items() if _is_data_array(node)}
    node_indices: dict[Node, int] = {}
    graph_hash = hashlib.sha256()
    for output, name in outputs.items():
        for node in _list_new_nodes([output], node_indices):
            inputs = [node_indices[x] for x in (*node.inputs, *_get_loop_body(node))]
            label = "data" if _is_data(node) else getattr(node.op, "name", None) or _format_op(node)
            graph_hash.update(repr((label, tuple(map(int, node.shape)), inputs)).encode())
            if _is_data_array(node):
                site_names.setdefault(node, name)

    checksums = {}
    groups = _find_exchangeable_arrays(list(outputs))
    grouped = set(itertools.chain(*groups))
    ordered = [[node] for node in site_names if node not in grouped]
    with guard_sources(find_sources(outputs)):
        for group, is_exchangeable in [*((x, True) for x in groups), *((x, False) for x in ordered)]:
            partitions = make_partitions(*detach_arrays([(node, _get_row_axis(node)) for node in group]))
            bucket_counts = [count_buckets(node.shape) for node in group]
            parts = list(partitions.map(functools.partial(_sketch_partition, bucket_counts)))
            row_hash = f"{sum(own for own, _ in parts) % 2**64:x}" if is_exchangeable else ""
            for index, node in enumerate(group):
                buckets = np.sum([own[index] for _, own in parts], axis=0)
                shape = tuple(map(int, node.shape))
                checksums[node] = ArrayChecksum(site_names[node], node in observed, shape, row_hash, buckets)
    return DataChecksums(graph_hash.hexdigest(), [checksums[node] for node in site_names])


def describe_data_change(saved: DataChecksums, current: DataChecksums, rounding_error: float) -> str:
    """Name the first site whose data differ; empty if none does.

    Another graph may hold other transformations of the same data. Then only observations are compared,
    and only a change in a few rows counts. `rounding_error` bounds the absolute error of an element.
    """
    is_same_graph = saved.graph_hash == current.graph_hash
    observations = {new.site: new for new in current.arrays if new.is_observed}
    for index, old in enumerate(saved.arrays):
        candidates: Iterable[ArrayChecksum]
        if is_same_graph and not old.is_observed:
            # Any array may match, since the operands of a sum may have been swapped.
            candidates = itertools.chain(current.arrays[index : index + 1], current.arrays)
        elif old.is_observed and (new := observations.get(old.site)) and new.shape == old.shape:
            candidates = [new]
        else:
            continue
        element_error = rounding_error if is_same_graph else math.inf
        if not any(_is_same_array(old, new, element_error) for new in candidates):
            return f"the data of site {old.site!r} changed, in their values or in the order of their rows"
    return ""


def _is_same_array(old: ArrayChecksum, new: ArrayChecksum, element_error: float) -> bool:
    if old.shape != new.shape:
        return False
    if old.row_hash and old.row_hash == new.row_hash:
        return True
    norms = np.sqrt(np.maximum(old.buckets[1], new.buckets[1]))
    if not (is_occupied := norms > 0).any():
        return True
    differences = np.abs(new.buckets[0] - old.buckets[0])[is_occupied]
    norms = np.maximum(norms[is_occupied], _MIN_NORM_FRACTION * norms.max())
    deviations = differences / norms
    if deviations.max() > _SPARSE_TOLERANCE + _OUTLIER_FACTOR * np.median(deviations):
        return False
    bucket_error = element_error * math.sqrt(math.prod(old.shape) / len(is_occupied))
    return bool((differences <= _DENSE_TOLERANCE * norms + bucket_error).all())


def _is_data(node: Node) -> bool:
    return isinstance(node.op, Constant | Stream)


def _is_data_array(node: Node) -> bool:
    return _is_data(node) and node.size > 1


def _get_row_axis(node: Node) -> int:
    return 0 if isinstance(node.op, Stream) else int(np.argmax(node.shape))


def _get_loop_body(node: Node) -> Sequence[Node]:
    return node.op.body if isinstance(node.op, Loop) else ()


def _format_op(node: Node) -> str:
    return f"loop {node.op.length} {node.op.reverse}" if isinstance(node.op, Loop) else repr(node.op)


def _list_new_nodes(outputs: Sequence[Node], indices: dict[Node, int]) -> list[Node]:
    """Add the nodes of `outputs`, loop bodies included, to `indices`. Return those that were absent."""
    nodes = []
    for node in sort_topologically(outputs, stop=indices.__contains__):
        if node not in indices:
            nodes += [*_list_new_nodes(_get_loop_body(node), indices), node]
            indices[node] = len(indices)
    return nodes


def _find_exchangeable_arrays(outputs: Sequence[Node]) -> list[list[Node]]:
    """Return groups of data arrays whose rows can be permuted jointly with no effect on the density."""
    nodes = sort_topologically(outputs)
    roots = defaultdict(list)
    for node in outputs:
        for axis, length in enumerate(node.shape):
            roots[length].append((node, axis))
    for node in nodes:
        for operand in node.inputs if isinstance(node.op, Reduction) else ():
            for axis in range(operand.ndim):
                if node.shape[axis - operand.ndim] == 1:
                    roots[operand.shape[axis]].append((operand, axis))
    roots.pop(1, None)
    groups = (_find_row_arrays(nodes, find_row_dependencies(own)) for own in roots.values())
    return list(filter(None, groups))


def _find_row_arrays(nodes: Sequence[Node], dependencies: Mapping[tuple[Node, int], object]) -> list[Node]:
    """Return the arrays at which the rows start, or none if a latent, a param or an op depends on order."""
    starts = [row_axis for row_axis, input_axes in dependencies.items() if input_axes is None]
    if not all(_is_data_array(node) and axis == _get_row_axis(node) for node, axis in starts):
        return []
    rowwise = {node for node, _ in dependencies}
    consumers = (node for node in nodes if node not in rowwise and not rowwise.isdisjoint(node.inputs))
    return [node for node, _ in starts] if all(isinstance(x.op, Reduction) for x in consumers) else []


def _sketch_partition(bucket_counts: Sequence[int], partition: Partition) -> tuple[int, list[np.ndarray]]:
    """Return the sum of the hashes of the partition's rows, and its part of each array's buckets."""
    row_count = len(partition.blocks[0])
    row_keys = _hash_integers(np.arange(row_count, dtype=np.uint64) + np.uint64(partition.start + 1))
    row_hashes, buckets = np.zeros(row_count, np.uint64), []
    for block, bucket_count in zip(partition.blocks, bucket_counts, strict=True):
        rows = read_as_float64(block).reshape(row_count, -1)
        if not (rows.min() > -_MAX_FINITE_MAGNITUDE and rows.max() < _MAX_FINITE_MAGNITUDE):
            sentinels = np.nan_to_num(np.sign(rows), nan=0.5) * math.pi
            rows = np.where(np.abs(rows) < _MAX_FINITE_MAGNITUDE, rows, sentinels)
        column_keys = _hash_integers(~np.arange(rows.shape[1], dtype=np.uint64))
        indices = (row_keys % np.uint64(bucket_count)).astype(np.intp)
        sums = (rows @ _make_weights(column_keys)) * _make_weights(row_keys)
        squares = np.einsum("nd,nd->n", rows, rows)
        buckets.append(np.array([np.bincount(indices, x, bucket_count) for x in (sums, squares)]))
        # Fractions are rounded to float32, since centring permuted rows changes their last bits. Adding 0
        # removes negative zeros.
        with np.errstate(over="ignore"):
            bits = (np.where(rows == np.rint(rows), rows, rows.astype(np.float32)) + 0).view(np.uint64)
        row_hashes = _hash_integers(
            row_hashes + (bits ^ (bits >> np.uint64(32))) @ (column_keys | np.uint64(1))
        )
    return int(row_hashes.sum()), buckets


def _hash_integers(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function. NumPy does not keep its generators' streams stable across versions."""
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))


def _make_weights(keys: np.ndarray) -> np.ndarray:
    """Map 64-bit keys to weights of either sign, with magnitudes from 0.5 to 1.5."""
    uniform = keys.view(np.int64) / 2.0**63
    return uniform + np.copysign(0.5, uniform)
