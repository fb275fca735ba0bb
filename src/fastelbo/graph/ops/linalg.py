"""Factorisations and solves. Kernels call a routine of the same name on each matrix of a stack."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
lazy from scipy.linalg import solve_triangular

from fastelbo.errors import ModelError
from fastelbo.graph.node import (
    Adjoints,
    Node,
    SingletonOp,
    align_ndim,
    constant,
    get_broadcast_axes,
    get_broadcast_shape,
    make_node,
)
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import matmul, sum_over
from fastelbo.graph.ops.views import move_axis, reshape, slice_axis, take_element

# From this many rows, one LAPACK call for each matrix is faster than batched substitution.
_MIN_LAPACK_SIZE = 128


@dataclass(frozen=True, eq=False)
class LinalgOp(SingletonOp):
    """An op on a square matrix and perhaps a second operand, broadcast over leading axes.

    A kernel calls `code` with the result, the operands, `scratch` for one more square matrix, the
    square's size `n`, and the result's number of `columns`.
    """

    name: str
    numpy: Callable[..., np.ndarray]
    rule: Callable[..., Adjoints]
    code: str

    def __call__(self, square: Node, *others: Node, result: tuple[int, int] | None = None) -> Node:
        if square.ndim < 2 or square.shape[-1] != square.shape[-2]:
            raise ModelError(f"{self.name} needs square matrices, but got shape {square.shape}")
        if any(x.ndim < 2 or x.shape[-2] != square.shape[-1] for x in others):
            raise ModelError(f"shapes {square.shape} and {others[0].shape} do not match in {self.name}")
        inputs = [square, *others]
        stack = get_broadcast_shape(*(x.shape[:-2] for x in inputs))
        return make_node(self, inputs, stack + (result or inputs[-1].shape[-2:]))

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        operands = [align_ndim(value, node.ndim) for value in values]
        try:
            return self.numpy(*operands)
        except np.linalg.LinAlgError:  # as in kernels, only the matrices that fail give NaN
            stack = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
            operands = [np.broadcast_to(x, stack + x.shape[-2:]) for x in operands]
            result = np.full(stack + node.shape[-2:], np.nan)
            for index in np.ndindex(stack):
                with contextlib.suppress(np.linalg.LinAlgError):
                    result[index] = self.numpy(*(x[index] for x in operands))
            return result

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        return self.rule(adjoint, node, *node.inputs)

    def build_guarded_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        is_used = sum_over(ew.absolute(adjoint), [-2, -1])
        return [part and ew.guard_zero_adjoint(is_used, part) for part in self.build_adjoints(node, adjoint)]

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None] | None:
        return get_broadcast_axes(node, axis) if axis < node.ndim - 2 else None


def transpose_matrices(x: Node) -> Node:
    return move_axis(x, -1, -2)


def mask_lower_triangle(x: Node) -> Node:
    return ew.where(np.tri(x.shape[-1]), x, 0)


def make_identity_matrix(n: int) -> Node:
    return constant(np.eye(n), owned=True)


def _substitute_forward(lower: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Solve by rows for a whole stack of small matrices at once, and by LAPACK for each large one."""
    if lower.shape[-1] >= _MIN_LAPACK_SIZE:
        solve_one = partial(solve_triangular, lower=True, check_finite=False)
        return np.vectorize(solve_one, [float], signature="(n,n),(n,k)->(n,k)")(lower, b)
    x = np.empty(np.broadcast_shapes(lower.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    for i in range(b.shape[-2]):
        row = slice(i, i + 1)
        x[..., row, :] = (b[..., row, :] - lower[..., row, :i] @ x[..., :i, :]) / lower[..., row, row]
    return x


def _substitute_back(lower: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _substitute_forward(lower.mT[..., ::-1, ::-1].copy(), b[..., ::-1, :])[..., ::-1, :]


def _compute_cholesky_adjoint(factor: np.ndarray, adjoint: np.ndarray) -> np.ndarray:
    """L^-T Phi(L' G) L^-1, symmetrised, where Phi halves the diagonal (Murray, 2016)."""
    n = factor.shape[-1]
    inner = (factor.mT @ np.tril(adjoint)) * (np.tri(n) - 0.5 * np.eye(n))
    result = _substitute_back(factor, _substitute_back(factor, inner).mT)
    return 0.5 * (result + result.mT)


def _differentiate_cholesky(g: Node, out: Node, matrix: Node) -> Adjoints:
    # Only the lower triangle is read, so it takes the adjoint of both halves.
    n = matrix.shape[-1]
    return [cholesky_adjoint(out, g) * (2 * np.tri(n) - np.eye(n))]


def _differentiate_cholesky_adjoint(g: Node, out: Node, factor: Node, adjoint: Node) -> Adjoints:
    n = factor.shape[-1]
    # With W the symmetric part of g, these are W L^-T and Phi(L^-1 W L^-T).
    solved = transpose_matrices(solve_lower(factor, 0.5 * (g + transpose_matrices(g))))
    inner = solve_lower(factor, solved) * (np.tri(n) - 0.5 * np.eye(n))
    by_factor = matmul(mask_lower_triangle(adjoint), transpose_matrices(inner)) - 2 * matmul(out, solved)
    return [mask_lower_triangle(by_factor), mask_lower_triangle(matmul(factor, inner))]


def _differentiate_solve_lower(g: Node, out: Node, lower: Node, b: Node) -> Adjoints:
    back = solve_lower_transposed(lower, g)
    return [-mask_lower_triangle(matmul(back, transpose_matrices(out))), back]


def _differentiate_solve_lower_transposed(g: Node, out: Node, lower: Node, b: Node) -> Adjoints:
    back = solve_lower(lower, g)
    return [-mask_lower_triangle(matmul(out, transpose_matrices(back))), back]


def _differentiate_solve(g: Node, out: Node, matrix: Node, b: Node) -> Adjoints:
    back = solve(transpose_matrices(matrix), g)
    return [-matmul(back, transpose_matrices(out)), back]


def _differentiate_slogdet(g: Node, out: Node, matrix: Node) -> Adjoints:
    return [
        slice_axis(g, -1, slice(1, 2))
        * solve(transpose_matrices(matrix), make_identity_matrix(matrix.shape[-1]))
    ]


cholesky = LinalgOp("cholesky", np.linalg.cholesky, _differentiate_cholesky, "cholesky({0}, {1}, {n})")
cholesky_adjoint = LinalgOp(
    "cholesky_adjoint",
    _compute_cholesky_adjoint,
    _differentiate_cholesky_adjoint,
    "cholesky_adjoint({0}, {1}, {2}, {n})",
)
# The triangular solves read only the lower triangle.
solve_lower = LinalgOp(
    "solve_lower",
    _substitute_forward,
    _differentiate_solve_lower,
    "solve_lower({0}, {1}, {2}, {n}, {columns})",
)
solve_lower_transposed = LinalgOp(
    "solve_lower_transposed",
    _substitute_back,
    _differentiate_solve_lower_transposed,
    "solve_lower_transposed({0}, {1}, {2}, {n}, {columns})",
)
solve = LinalgOp(
    "solve", np.linalg.solve, _differentiate_solve, "solve({0}, {1}, {2}, {scratch}, {n}, {columns})"
)
_slogdet = LinalgOp(
    "slogdet",
    lambda matrix: np.stack(np.linalg.slogdet(matrix), axis=-1)[..., None, :],
    _differentiate_slogdet,
    "slogdet({0}, {1}, {scratch}, {n})",
)


def slogdet(matrix: Node) -> tuple[Node, Node]:
    """Return the sign of the determinant and the log of its absolute value."""
    pair = reshape(_slogdet(matrix, result=(1, 2)), (*matrix.shape[:-2], 2))
    return ew.stop_gradient(take_element(pair, -1, 0)), take_element(pair, -1, 1)
