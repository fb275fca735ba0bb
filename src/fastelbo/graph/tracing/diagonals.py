"""Diagonals of traced matrices, and diagonal matrices of traced vectors.

A diagonal matrix is its vector, padded with zeros. Products and solves ask `match_diagonal_vector` for that
vector, and scale by it.
"""

from typing import Any

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.graph.node import Node, make_node
from fastelbo.graph.ops import views
from fastelbo.graph.ops.reductions import Contract, contract_to
from fastelbo.graph.tracing.conversion import as_operand
from fastelbo.graph.tracing.tracer import Tracer, register_function, wrap_node


@register_function(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    v = as_operand(v)
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1:
        raise ModelError(f"np.diag needs a vector or a matrix, but got shape {v.shape}")
    n = len(v) + abs(k)
    flat = make_node(views.Pad(views.Slice(0, k if k >= 0 else -k * n, n + 1)), [v.node], (n * n,))
    return wrap_node(views.reshape(flat, (n, n)), v.dtype)


def match_diagonal_vector(matrix: Any) -> Any:
    """Return `v` if a matrix is `np.diag(v)` or its transpose, and otherwise None."""
    if not isinstance(matrix, Tracer) or matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        return None
    node, n = matrix.node, len(matrix)
    if isinstance(node.op, views.Transpose):
        node = node.inputs[0]
    if isinstance(node.op, views.Reshape) and node.inputs[0].op == views.Pad(views.Slice(0, 0, n + 1)):
        vector = node.inputs[0].inputs[0]
        return wrap_node(vector, matrix.dtype) if vector.shape == (n,) else None
    return None


def _compute_product_diagonal(matrix: Node) -> Node | None:
    """The diagonal of a square `A @ B` takes only each row of A times the matching column of B."""
    product = matrix.inputs[0] if isinstance(matrix.op, views.Reshape) else matrix
    if not isinstance(product.op, Contract) or views.squeeze_shape(product.shape) != matrix.shape:
        return None
    row, column = views.get_non_unit_axes(product.shape)
    if any(x.shape[row] > 1 and x.shape[column] > 1 for x in product.inputs):
        return None
    swap = [{row: column, column: row}.get(axis, axis) for axis in range(product.ndim)]
    x, y = (views.transpose(x, swap) if x.shape[column] > 1 else x for x in product.inputs)
    return views.reshape(contract_to(x, y, views.resize_axis(product.shape, column, 1)), matrix.shape[:1])


@register_function(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    moved = np.moveaxis(a, (axis1, axis2), (-2, -1))
    if offset == 0 and a.shape == (len(a), len(a)):
        if (vector := match_diagonal_vector(a)) is not None:
            return vector
        if (node := _compute_product_diagonal(a.node)) is not None:
            return wrap_node(node, a.dtype)
    first = max(-offset, 0)
    rows = np.arange(first, min(moved.shape[-2], moved.shape[-1] - offset))
    columns = (rows + offset).reshape((1,) * (a.ndim - 2) + (-1, 1))
    return np.take_along_axis(moved[..., first : first + len(rows), :], columns, -1)[..., 0]


register_function(np.linalg.diagonal)(lambda x, offset=0: _diagonal(x, offset, -2, -1))
register_function(np.diagflat)(lambda v, k=0: diag(v.ravel(), k))
register_function(np.trace)(lambda a, offset=0, axis1=0, axis2=1: _diagonal(a, offset, axis1, axis2).sum(-1))
register_function(np.linalg.trace)(lambda x, offset=0: _diagonal(x, offset, -2, -1).sum(-1))
