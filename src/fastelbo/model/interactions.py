"""Reads from a log density's graph which latents share a term, and so which can be correlated."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from fastelbo.graph.flat_layout import split_points
from fastelbo.graph.node import (
    Broadcast,
    Elementwise,
    Node,
    Shape,
    View,
    get_broadcast_shape,
    get_constant_value,
)
from fastelbo.graph.ops.loops import CumulativeSum
from fastelbo.graph.ops.reductions import Contract, Reduction
from fastelbo.graph.ops.views import Accumulation, Gather, Scatter
from fastelbo.graph.rewrites.terms import split_terms
from fastelbo.graph.traversal import sort_topologically

# A node whose elements would list more latents than this, in all, is treated as depending on all of them.
_MAX_ENTRIES = 50_000_000


class _DependencyPattern:
    """The latents that each element of a node depends on: element i has row `rows[i]` of `matrix`.

    Elements share rows, so a million rows that all use the same coefficients take the memory of one.
    """

    def __init__(self, matrix: sparse.csr_array, rows: np.ndarray) -> None:
        self.matrix, self.rows = matrix, rows

    def broadcast_to(self, shape: Shape) -> _DependencyPattern:
        return _DependencyPattern(self.matrix, np.broadcast_to(self.rows, shape))

    def merge_elements(self, targets: np.ndarray, shape: Shape) -> _DependencyPattern:
        """Give each element of `shape` the latents of all elements whose entry of `targets` is its index."""
        pairs = targets.ravel(), np.broadcast_to(self.rows, targets.shape).ravel()
        links = sparse.csr_array(
            (np.ones(targets.size, bool), pairs), (math.prod(shape), self.matrix.shape[0])
        )
        if np.diff(self.matrix.indptr)[links.indices].sum(dtype=np.int64) > _MAX_ENTRIES:
            return self.couple_all(shape)
        return _DependencyPattern(links @ self.matrix, _make_flat_indices(shape))

    def couple_all(self, shape: Shape) -> _DependencyPattern:
        """Make every element of `shape` depend on every latent of this pattern."""
        columns = np.unique(self.matrix[np.unique(self.rows)].indices)
        row = sparse.csr_array(
            (np.ones(len(columns), bool), columns, [0, len(columns)]), (1, self.matrix.shape[1])
        )
        return _DependencyPattern(row, np.broadcast_to(0, shape))

    def union(self, other: _DependencyPattern) -> _DependencyPattern:
        size = math.prod(get_broadcast_shape(self.rows.shape, other.rows.shape))
        if size > max(_MAX_ENTRIES, 1000 * self.rows.size, 1000 * other.rows.size):  # all pairs of elements
            return self.couple_all(()).union(other.couple_all(()))
        codes = self.rows * other.matrix.shape[0] + other.rows
        pairs, rows = np.unique(codes, return_inverse=True)
        own_rows, other_rows = np.divmod(pairs, other.matrix.shape[0])
        if (
            np.diff(self.matrix.indptr)[own_rows].sum() + np.diff(other.matrix.indptr)[other_rows].sum()
            > _MAX_ENTRIES
        ):
            return self.couple_all(()).union(other.couple_all(())).broadcast_to(codes.shape)
        return _DependencyPattern(self.matrix[own_rows] + other.matrix[other_rows], rows.reshape(codes.shape))


def _make_flat_indices(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _merge_patterns(patterns: Sequence[_DependencyPattern]) -> _DependencyPattern:
    result = patterns[0]
    for pattern in patterns[1:]:
        result = result.union(pattern)
    return result


def _undo_broadcast(array: np.ndarray) -> np.ndarray:
    """Undo broadcasting."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def _propagate_pattern(node: Node, inputs: Sequence[_DependencyPattern]) -> _DependencyPattern:
    op = node.op
    indices = [data[None] for x in node.inputs[1:] if (data := get_constant_value(x)) is not None]
    if isinstance(op, Elementwise | Broadcast):
        return _merge_patterns(inputs)
    if isinstance(op, Gather | Scatter) and not indices:
        return _merge_patterns(
            [pattern.couple_all(()) for pattern in inputs]
        )  # the indices are not in memory
    if isinstance(op, View):
        rows = inputs[0].broadcast_to(node.inputs[0].shape).rows
        return _DependencyPattern(
            inputs[0].matrix, _undo_broadcast(op.evaluate(node, rows[None], *indices)[0, ...])
        )
    if isinstance(op, Contract) and (weighted := _propagate_sparse_product(node, inputs[0])):
        return weighted
    if isinstance(op, Reduction):
        parts = []
        for pattern in inputs:
            own = get_broadcast_shape(pattern.rows.shape, (1,) * node.ndim)
            kept = tuple(map(min, own, node.shape, strict=True))
            parts.append(pattern.merge_elements(np.broadcast_to(_make_flat_indices(kept), own), kept))
        return _merge_patterns(parts)
    if isinstance(op, Accumulation):
        source = node.inputs[0]
        reading = Node(op.view, (node,), source.shape, True)
        return inputs[0].merge_elements(
            op.view.evaluate(reading, _make_flat_indices(node.shape)[None], *indices)[0], node.shape
        )
    if isinstance(op, CumulativeSum):
        kept = (1, *node.shape[1:])
        return inputs[0].merge_elements(np.broadcast_to(_make_flat_indices(kept), node.shape), kept)
    return _merge_patterns([pattern.couple_all(()) for pattern in inputs])


def _propagate_sparse_product(node: Node, pattern: _DependencyPattern) -> _DependencyPattern | None:
    """A product with data that are mostly zero, such as dummy variables, depends only on nonzero entries."""
    data = next((data for x in node.inputs if (data := get_constant_value(x)) is not None), None)
    if data is None or np.count_nonzero(data) > data.size / 4:
        return None
    shape = get_broadcast_shape(*(x.shape for x in node.inputs))
    present = np.broadcast_to(data != 0, shape)
    targets = np.broadcast_to(_make_flat_indices(node.shape), shape)[present]
    return _DependencyPattern(pattern.matrix, pattern.broadcast_to(shape).rows[present]).merge_elements(
        targets, node.shape
    )


def compute_interactions(latents: Sequence[Node], log_density: Node) -> sparse.csr_array:
    """Give a boolean matrix J with a column for each coordinate, and a row for each kind of term.

    A row lists coordinates that may share a second derivative, so the Hessian lies within J'J.
    """
    dim = sum(latent.size for latent in latents)
    unit = sparse.eye_array(dim, dtype=bool, format="csr")
    patterns = {
        x: _DependencyPattern(unit, rows) for x, rows in split_points(np.arange(dim), latents).items()
    }
    terms = [[x for x in (term.factor, term.array) if x.varies] for term in split_terms(log_density)]
    for node in sort_topologically(x for term in terms for x in term):
        if node.varies and node not in patterns:
            patterns[node] = _propagate_pattern(node, [patterns[x] for x in node.inputs if x.varies])
    blocks = [_merge_patterns([patterns[x] for x in term]) for term in terms if term]
    return sparse.vstack([unit[:0], *(block.matrix[np.unique(block.rows)] for block in blocks)], format="csr")
