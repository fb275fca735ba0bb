"""A log density as a list of terms, each a scalar factor times the sum of an array."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fastelbo.graph.node import (
    Broadcast,
    Node,
    View,
    add,
    constant,
    divide,
    get_constant_value,
    multiply,
    negative,
    subtract,
)
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import Contract, Sum, sum_all
from fastelbo.graph.ops.views import Gather, Pad, Reshape, Slice, Transpose, reshape
from fastelbo.graph.traversal import sort_topologically

# The maximum depth, in ops, of the search for non-affine ops. Linear predictors are shallower.
_MAX_SEARCH_DEPTH = 6


@dataclass(frozen=True)
class Term:
    factor: Node
    array: Node


def split_terms(x: Node, factor: Node | None = None) -> list[Term]:
    """Split the sum of `x`, times `factor`, as finely as linearity allows."""
    # Users come before what they use, so an array that is reached in several ways is split once.
    factors = {x: factor or constant(1.0)}
    terms = []
    for node in reversed(sort_topologically([x], stop=_is_nonlinear)):
        if node in factors:
            parts = _split_node(factors[node], node)
            if parts is None:
                terms.append(Term(factors[node], node))
            for part in parts or ():
                earlier = factors.get(part.array)
                factors[part.array] = earlier + part.factor if earlier else part.factor
    return [part for term in reversed(terms) for part in _centre_term(_factor_out_scale(term))]


def _split_node(factor: Node, node: Node) -> Sequence[Term] | None:
    op = node.op
    if _is_difference(node):
        return None
    if op in (add, subtract, negative) or isinstance(op, Broadcast):
        signs = (1, -1) if op is subtract else (-1,) if op is negative else (1, 1)
        pairs = zip(signs, node.inputs, strict=False)
        return [Term(factor * (sign * node.size // x.size), x) for sign, x in pairs]
    if isinstance(op, Sum | Reshape | Transpose | Pad):
        return [Term(factor, node.inputs[0])]
    if op in (multiply, divide):
        x, y = node.inputs
        # A scalar that varies stays with its own scalar, where nothing would be gained.
        if y.size == 1 and (node.size > 1 or get_constant_value(y) is not None or _is_sum(x)):
            return [Term(factor * reshape(y, ()) if op is multiply else factor / reshape(y, ()), x)]
        if (
            op is multiply
            and x.size == 1
            and (node.size > 1 or get_constant_value(x) is not None or _is_sum(y))
        ):
            return [Term(factor * reshape(x, ()), y)]
    return None


def _is_difference(node: Node) -> bool:
    """Whether a node adds values that may nearly cancel, where separate sums would lose precision."""
    if node.op is not add and node.op is not subtract:
        return False
    if node.size > 1:
        return _is_affine(node, _MAX_SEARCH_DEPTH)
    return any(not x.varies for x in node.inputs) and all(_is_atomic_scalar(x) for x in node.inputs)


def _is_affine(x: Node, depth: int) -> bool:
    """Whether an array takes no work for each element but sums and scalings."""
    if x.size == 1 or not x.varies or not x.inputs or isinstance(x.op, Contract | Gather | Slice):
        return True
    is_linear = x.op in (add, subtract, negative, multiply) or isinstance(x.op, View)
    return depth > 0 and is_linear and all(_is_affine(part, depth - 1) for part in x.inputs)


def _is_atomic_scalar(x: Node) -> bool:
    return not _is_sum(x) and x.op not in (add, subtract, negative, multiply, divide)


def _centre_term(term: Term) -> list[Term]:
    """The sum of data less a scalar is their number times the difference of their mean and the scalar."""
    array = term.array
    if array.size > 1 and (array.op is add or array.op is subtract):
        column, scalar = sorted(array.inputs, key=lambda x: -x.size)
        data = get_constant_value(column)
        if data is not None and scalar.size == 1 and np.isfinite(data).all():
            mean, zero = constant(data.mean()), constant(0.0)
            pairs = [(mean, scalar), (column - mean, zero)]
            middle, rest = (array.op(*(pair if column is array.inputs[0] else pair[::-1])) for pair in pairs)
            return [Term(term.factor * array.size, middle), Term(term.factor, rest)]
    return [term]


def _is_nonlinear(node: Node) -> bool:
    return _split_node(constant(1.0), node) is None


def _is_sum(x: Node) -> bool:
    return isinstance((x.inputs[0] if isinstance(x.op, Reshape) else x).op, Sum | Contract)


def _factor_out_scale(term: Term) -> Term:
    """Take a scalar scale out of a sum of squares."""
    array = term.array
    if array.op is ew.square and array.size > 1 and array.inputs[0].op is divide:
        residual, scale = array.inputs[0].inputs
        if scale.size == 1:
            return Term(term.factor / ew.square(reshape(scale, ())), ew.square(residual))
    return term


def join_terms(terms: Iterable[Term]) -> Node:
    """Sum `terms`, folding the constant ones into one scalar."""
    sums = [term.factor * sum_all(term.array) for term in terms]
    result = constant(0.0)
    for part in sorted(sums, key=lambda node: node.varies):
        result += part
    return result
