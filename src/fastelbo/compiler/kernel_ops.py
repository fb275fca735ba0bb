"""Ops that only kernels have, and the last rewrite of a graph, which introduces them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastelbo.compiler.matrix_products import to_matrix_product
from fastelbo.graph.feeds import Feed
from fastelbo.graph.node import Elementwise, Node, Op, get_constant_value, make_node
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.loops import CumulativeSum, Loop
from fastelbo.graph.ops.reductions import Contract, Sum
from fastelbo.graph.ops.views import Reshape, get_non_unit_axes, reshape, transpose
from fastelbo.graph.rewrites.terms import Term, join_terms, split_terms
from fastelbo.graph.traversal import sort_topologically, transform_graph

# Inner axes up to this length are written into the source, so that LLVM keeps them in registers.
SHORT_AXIS = 8
# Below this, a product of two latent matrices is faster when fused with the adjacent loops.
_MIN_TILED_RANK = 5


@dataclass(frozen=True)
class TiledProduct(Op):
    """`X @ B`, or `X.T @ B`, taken a tile of X's rows at a time."""

    transposed: bool


@dataclass(frozen=True)
class SumOfLogs(Op):
    """The sum of `log` or `log1p` over an array, taken as the log of running products."""

    function: str


def expand_ops(outputs: Sequence[Node], blas: bool = False) -> list[Node]:
    """Replace each op that kernels compute in another way. The result can no longer be differentiated."""
    expanded: dict[Node, Node] = {}
    return transform_graph(outputs, lambda node: _expand_node(node, expanded, blas))


def _expand_node(node: Node, expanded: dict[Node, Node], blas: bool) -> Node:
    """Expand a node and its inputs recursively, since an expansion may contain expandable ops."""
    if node not in expanded:
        op, inputs = node.op, tuple(_expand_node(x, expanded, blas) for x in node.inputs)
        if inputs != node.inputs:
            result = _expand_node(op.rebuild(node, inputs), expanded, blas)
        elif isinstance(op, Elementwise | CumulativeSum) and op.expand:
            result = _expand_node(op.expand(*inputs), expanded, blas)
        elif isinstance(op, Loop):
            result = make_node(op.transform_body(expand_ops), inputs, ())
        elif blas and (product := to_matrix_product(node)):
            result = product
        else:
            result = (isinstance(op, Contract) and _to_tiled_product(node)) or node
        expanded[node] = expanded[result] = result
    return expanded[node]


def is_data(x: Node) -> bool:
    """Whether a product can read a matrix in place, with one number for all lanes."""
    source = x.inputs[0] if isinstance(x.op, Reshape) else x
    if isinstance(source.op, Feed):  # its layout is fixed, so its longest axis must be first
        return [n for n in x.shape if n > 1][:1] == [max(x.shape, default=1)]
    return get_constant_value(x) is not None


def _to_tiled_product(node: Node) -> Node | None:
    matrix_operand, other = sorted(node.inputs, key=lambda x: (not is_data(x), -max(x.shape)))
    if len(get_non_unit_axes(matrix_operand.shape)) != 2:
        return None
    rows, inner = sorted(
        get_non_unit_axes(matrix_operand.shape), key=lambda axis: -matrix_operand.shape[axis]
    )
    summed = [
        axis for axis, n in enumerate(node.shape) if n < max(matrix_operand.shape[axis], other.shape[axis])
    ]
    shared = [axis for axis in (rows, inner) if other.shape[axis] > 1]
    if len(shared) != 1 or summed != shared:
        return None
    # Tiles of a latent matrix are faster only if each element is reused for many columns.
    shortest, middle = sorted([matrix_operand.shape[inner], other.size // other.shape[summed[0]]])
    should_tile_latent = shortest >= _MIN_TILED_RANK and middle > SHORT_AXIS
    if not (matrix_operand.shape[inner] > SHORT_AXIS if is_data(matrix_operand) else should_tile_latent):
        return None

    def to_matrix(x: Node, first: int) -> Node:
        order = [first, *(axis for axis in range(x.ndim) if axis != first)]
        return reshape(transpose(x, order), (x.shape[first], x.size // x.shape[first]))

    output_axis = rows + inner - summed[0]
    operands = [to_matrix(matrix_operand, rows), to_matrix(other, summed[0])]
    product = make_node(
        TiledProduct(output_axis == inner),
        operands,
        (matrix_operand.shape[output_axis], operands[1].shape[1]),
    )
    order = [output_axis, *(axis for axis in range(node.ndim) if axis != output_axis)]
    return transpose(reshape(product, [node.shape[axis] for axis in order]), np.argsort(order).tolist())


def rewrite_log_sums(outputs: Sequence[Node]) -> list[Node]:
    """Take each summed log that nothing else needs as a `SumOfLogs`. The first output is the log density."""
    use_counts = Counter(x for node in sort_topologically(outputs) for x in node.inputs)
    # Forming 1 + x is faster, and adds an error of 1e-16 per row, which matters only with a large factor.
    small_factor_arrays = {
        t.array
        for t in split_terms(outputs[0])
        if (f := get_constant_value(t.factor)) is not None and abs(f) < 1e3
    }

    def rewrite_term(term: Term) -> Term:
        array = term.array
        if array.size == 1 or use_counts[array] != 1 or array.op not in (ew.log, ew.log1p, ew.log1p_fraction):
            return term
        function, x = "log" if array.op is ew.log else "log1p", array.inputs[0]
        if function == "log1p" and array in small_factor_arrays:
            function, x = "log", 1 + x
        return Term(term.factor, make_node(SumOfLogs(function), [x], ()))

    def rewrite_sum(node: Node) -> Node | None:
        terms = split_terms(node) if isinstance(node.op, Sum) and node.size == 1 else []
        new = [rewrite_term(term) for term in terms]
        return reshape(join_terms(new), node.shape) if new != terms else None

    return transform_graph(outputs, rewrite_sum)
