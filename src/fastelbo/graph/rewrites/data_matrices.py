"""Uses what is known of a matrix of data: its zeros, its factors and its inverse.

A dense product runs near the processor's peak already, so only doing less can make it quicker.
"""

from collections.abc import Sequence

import numpy as np
lazy from scipy.linalg import lu

from fastelbo.graph.node import (
    Elementwise,
    Node,
    View,
    broadcast,
    constant,
    divide,
    get_constant_value,
    multiply,
    negative,
    unbroadcast,
)
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops import linalg
from fastelbo.graph.ops.reductions import Contract, contract, matmul
from fastelbo.graph.ops.views import (
    Reshape,
    gather,
    get_non_unit_axes,
    reshape,
    resize_axis,
    squeeze_shape,
    transpose,
)
from fastelbo.graph.rewrites.terms import Term

# An element that is looked up costs about three of a dense product.
_MAX_NONZERO_FRACTION = 0.25
# Using the zeros changes a kernel's source, so narrow matrices, which would gain little, are not rewritten.
_MIN_COLUMNS = 16

# `b @ inverse @ b` has a relative error of eps times the condition number, even where a solve is exact.
_MAX_CONDITION_NUMBER = 1e6

_SOLVES = linalg.solve, linalg.solve_lower, linalg.solve_lower_transposed

# x * y for y = S x with S symmetric. Its sum has the gradient 2 y, which needs no second product.
_quadratic = Elementwise("quadratic", np.multiply, lambda g, out, x, y: (2 * g * y, None), "{0} * {1}")


def _match_data_product(node: Node) -> tuple[np.ndarray, Node, int] | None:
    """Return the matrix of data in a product, the other factor, and the axis that is summed."""
    if not isinstance(node.op, Contract):
        return None
    matrix, other = sorted(node.inputs, key=lambda x: get_constant_value(x) is None)
    data = get_constant_value(matrix)
    summed = [axis for axis in get_non_unit_axes(other.shape) if node.shape[axis] == 1]
    shared = [axis for axis in get_non_unit_axes(other.shape) if matrix.shape[axis] > 1]
    kept = [axis for axis in get_non_unit_axes(matrix.shape) if node.shape[axis] > 1]
    if (
        data is None
        or len(summed) != 1
        or shared != summed
        or len(kept) != len(squeeze_shape(data.shape)) - 1
    ):
        return None
    return data, other, summed[0]


def sparsify_product(node: Node) -> Node | None:
    """Multiply by the nonzero elements alone, as of dummy variables, splines or neighbours."""
    if (found := _match_data_product(node)) is None:
        return None
    data, other, axis = found
    by_row = np.moveaxis(data, axis, -1)
    max_nonzeros = _MAX_NONZERO_FRACTION * data.shape[axis]
    if data.shape[axis] < _MIN_COLUMNS or np.count_nonzero(by_row[(0,) * (data.ndim - 1)]) > max_nonzeros:
        return None
    counts = np.count_nonzero(by_row, axis=-1)
    if (width := max(counts.max(), 1)) > max_nonzeros:
        return None
    # ELLPACK format: each row is padded with zeros to the maximum number of nonzeros.
    used, present = np.nonzero(by_row), np.arange(width) < counts[..., None]
    values, columns = np.zeros(present.shape), np.zeros(present.shape, np.int64)
    values[present], columns[present] = by_row[used], used[-1]
    factors = gather(other, np.moveaxis(columns, -1, axis), axis)
    return contract(constant(np.moveaxis(values, -1, axis)), factors, [axis])


def reassociate_product(node: Node) -> Node | None:
    """Take `A @ (B @ x)` as `(A @ B) @ x`, if B is tall: a spatial lag, or a smoother of a regression."""
    if (outer := _match_data_product(node)) is None:
        return None
    first, middle, axis = outer
    scale, product = _split_scalar_factor(middle)
    if (inner := _match_data_product(product)) is None:
        return None
    second, x, summed = inner
    shared = get_non_unit_axes(product.shape)[get_non_unit_axes(middle.shape).index(axis)]
    rows, columns = second.shape[shared], second.shape[summed]
    if second.size != rows * columns or rows < 2 * columns:
        return None
    tall = np.moveaxis(second, (shared, summed), (0, 1)).reshape(rows, columns)
    with np.errstate(all="ignore"):
        merged = np.moveaxis(np.moveaxis(first, axis, -1) @ tall, -1, axis)
    order = list(range(x.ndim))
    order[shared], order[summed] = summed, shared
    factor = reshape(transpose(scale * x, order), resize_axis(middle.shape, axis, columns))
    return contract(constant(merged, owned=True), factor, [axis])


def _split_scalar_factor(x: Node) -> tuple[Node, Node]:
    """Split off the scalar factors of an array, whose axes of length 1 may change."""
    scale = constant(1.0)
    while True:
        if isinstance(x.op, Reshape) and squeeze_shape(x.shape) == squeeze_shape(x.inputs[0].shape):
            x = x.inputs[0]
        elif x.op is negative:
            scale, x = -scale, x.inputs[0]
        elif x.op in (multiply, divide) and x.inputs[1].size == 1:
            scale, x = x.op(scale, reshape(x.inputs[1], ())), x.inputs[0]
        elif x.op is multiply and x.inputs[0].size == 1:
            scale, x = scale * reshape(x.inputs[0], ()), x.inputs[1]
        else:
            return scale, x


def rewrite_quadratic_forms(terms: Sequence[Term]) -> list[Term]:
    """Get the value and the gradient of `x @ Q @ x` from one product."""
    return [_rewrite_quadratic_form(term) or term for term in terms]


def _rewrite_quadratic_form(term: Term) -> Term | None:
    array = term.array
    if (
        not (array.op is multiply or isinstance(array.op, Contract))
        or len({x.shape for x in array.inputs}) > 1
    ):
        return None
    for pair in array.inputs, array.inputs[::-1]:
        (first, x), (second, product) = map(_split_scalar_factor, pair)
        if len(get_non_unit_axes(x.shape)) == 1 and (found := _match_data_product(product)):
            third, other = _split_scalar_factor(found[1])
            if other is x:
                square = found[0].reshape(x.size, x.size)
                column = reshape(x, (x.size, 1))
                image = matmul(constant(0.5 * (square + square.T), owned=True), column)
                return Term(term.factor * first * second * third, _quadratic(column, image))
    return None


def _match_scaled_data(x: Node) -> tuple[Node, Node] | None:
    """Return s and D if `x` is s * D, for a scalar s that varies and an array D of data."""
    if x.op is not multiply and x.op is not divide:
        return None
    scale, rest = _split_scalar_factor(x)
    return (scale, reshape(rest, x.shape)) if rest.size > 1 and get_constant_value(rest) is not None else None


def factor_out_scalar(node: Node) -> Node | None:
    """Keep the s of `s * K` apart, so that K is factored once, when the model is built."""
    op = node.op
    shrinks = isinstance(op, View) and node.size <= node.inputs[0].size
    if not (shrinks or op is linalg.cholesky or op in _SOLVES) or not (
        found := _match_scaled_data(node.inputs[0])
    ):
        return None
    scale, data = found
    plain = op.rebuild(node, [data, *node.inputs[1:]])
    if op is linalg.cholesky:
        # Where K has no factor, -K may have one.
        factor = get_constant_value(plain)
        return ew.sqrt(scale) * plain if factor is not None and np.isfinite(factor).all() else None
    return plain * scale if shrinks else (solve_by_inverse(plain) or plain) / scale


def solve_by_inverse(node: Node) -> Node | None:
    """Solving with data, or many times with one triangle, is a product that fuses with its neighbours."""
    if node.op not in _SOLVES:
        return None
    assert isinstance(node.op, linalg.LinalgOp)
    square, b, n = unbroadcast(node.inputs[0]), node.inputs[1], node.shape[-2]
    is_shared = node.op is linalg.solve_lower and node.size > 2 * square.size
    if square.shape[-2:] != (n, n) or not (is_shared or get_constant_value(square) is not None):
        return None
    inverse = _build_inverse(node.op, square)
    matrix, inverted = get_constant_value(square), get_constant_value(inverse)
    if node.op is linalg.solve and matrix is not None and inverted is not None:
        with np.errstate(all="ignore"):
            condition = np.abs(inverted) @ np.abs(matrix).sum(axis=-1, keepdims=True)  # Skeel's
        if (condition > _MAX_CONDITION_NUMBER).any():
            return broadcast(_solve_by_factors(matrix, b), node.shape)
    return broadcast(matmul(inverse, b), node.shape)


def _build_inverse(solver: linalg.LinalgOp, square: Node) -> Node:
    """Solve for the inverse by rows. By columns, its product with a vector would be far less accurate."""
    identity = linalg.make_identity_matrix(square.shape[-1])
    if solver is linalg.solve:
        return linalg.transpose_matrices(solver(linalg.transpose_matrices(square), identity))
    other = linalg.solve_lower_transposed if solver is linalg.solve_lower else linalg.solve_lower
    return linalg.transpose_matrices(other(square, identity))


def _solve_by_factors(matrix: np.ndarray, b: Node) -> Node:
    """Solve as accurately as LAPACK, with the factors computed once. It is slower than a product."""
    permutation, lower, upper = lu(matrix, check_finite=False)
    intermediate = linalg.solve_lower(constant(lower), matmul(constant(permutation.mT), b))
    return linalg.solve_lower_transposed(constant(upper.mT), intermediate)
