"""Dense linear algebra on a different matrix in each lane. All arrays are in C order.

Each factorisation goes a panel at a time: one tiled product brings in all the earlier panels,
and plain loops finish the few columns left. A matrix of one panel runs only those loops.
"""

import math
from collections.abc import Sequence

from fastelbo.compiler.cpu.lanes.basic import sign
from fastelbo.compiler.cpu.lanes.control import emit_if, emit_loop
from fastelbo.compiler.cpu.lanes.exponential import log
from fastelbo.compiler.cpu.lanes.matrices import (
    Matrix,
    add_product,
    fill_array,
    iterate_panels,
    multiply_by_panels,
    subtract_dot,
)
from fastelbo.compiler.cpu.lanes.memory import LanePointer, Variable
from fastelbo.compiler.cpu.lanes.registry import routine
from fastelbo.compiler.cpu.lanes.values import Index, Lanes, call_intrinsic, where


@routine
def matmul(
    out: LanePointer, A: LanePointer, B: LanePointer, rows: Index, inner: Index, columns: Index
) -> None:
    """out = A @ B, for A of shape (rows, inner)."""
    multiply_by_panels(
        Matrix(out, columns), Matrix(A, inner), Matrix(B, columns), rows, inner, columns, adds=False
    )


@routine
def matmul_transposed(
    out: LanePointer, A: LanePointer, G: LanePointer, rows: Index, inner: Index, columns: Index
) -> None:
    """out += A.T @ G, for A of shape (rows, inner)."""
    left = Matrix(A, inner).T
    multiply_by_panels(Matrix(out, columns), left, Matrix(G, columns), inner, rows, columns, adds=True)


@routine
def cholesky(out: LanePointer, A: LanePointer, n: Index) -> None:
    """The lower factor of A's lower triangle, which is NaN in lanes where A is not positive definite."""
    L, source = Matrix(out, n), Matrix(A, n)
    with emit_loop(0, n) as i, emit_loop(0, i + 1) as j:
        L[i, j] = source[i, j]
        with emit_if(j < i):
            L[j, i] = 0.0
    root = Variable(Lanes.coerce(1.0))
    with iterate_panels(n) as (start, stop):
        earlier = L.slice_from(start, 0)
        add_product(L.slice_from(start, start), -1.0, earlier, earlier.T, n - start, start, stop - start)
        with emit_loop(start, stop) as j:
            pivot = subtract_dot(L[j, j], start, j, lambda k: (L[j, k], L[j, k]))
            L[j, j] = root.value = where(pivot > 0.0, call_intrinsic("sqrt", pivot), math.nan)
            inverse = 1.0 / root.value
            with emit_loop(j + 1, n) as i:
                L[i, j] = subtract_dot(L[i, j], start, j, lambda k: (L[i, k], L[j, k])) * inverse
            with emit_loop(start, j) as i:  # the product wrote above the diagonal
                L[i, j] = 0.0
    failed = root.value != root.value  # a NaN anywhere reaches the last pivot
    with emit_if(failed.any(), likely=False), emit_loop(0, n) as i, emit_loop(0, i + 1) as j:
        L[i, j] = where(failed, math.nan, L[i, j])


@routine
def cholesky_adjoint(out: LanePointer, L: LanePointer, L_adjoint: LanePointer, n: Index) -> None:
    """The symmetric adjoint S of A = L @ L.T: the solution of tril(2 S @ L) = tril(L_adjoint)."""
    # Substitution runs from the last column to the first, which is forwards in flipped views.
    S, U, adjoint = (Matrix(array, n).flip_axes(n) for array in (out, L, L_adjoint))
    with iterate_panels(n) as (start, stop):
        with emit_loop(0, stop) as i, emit_loop(start.maximum(i), stop) as j:
            S[i, j] = S[j, i] = 0.5 * adjoint[i, j]
        # The panel's diagonal block needs the rows above it finished, so it comes second.
        with emit_loop(0, 2) as part:
            top, bottom = part * start, start + part * (stop - start)
            block, above = S.slice_from(top, start), U.slice_from(0, start)
            add_product(block, -1.0, S.slice_from(top, 0), above, bottom - top, start, stop - start)
            with emit_loop(start, stop) as j:
                inverse = 1.0 / U[j, j]
                with emit_loop(top, bottom.minimum(j + 1)) as i:
                    S[i, j] = S[j, i] = (
                        subtract_dot(S[i, j], start, j, lambda k: (S[i, k], U[k, j])) * inverse
                    )


def _solve_panel_rows(X: Matrix, L: Matrix, start: Index, stop: Index, columns: Index, *, unit: bool) -> None:
    """Solve L @ X = B for one panel of rows, in place, given the rows above it."""
    add_product(X.slice_from(start, 0), -1.0, L.slice_from(start, 0), X, stop - start, start, columns)
    with emit_loop(start, stop) as i:
        inverse = 1.0 if unit else 1.0 / L[i, i]
        with emit_loop(0, columns) as j:
            X[i, j] = subtract_dot(X[i, j], start, i, lambda k: (L[i, k], X[k, j])) * inverse


def _substitute_forward(X: Matrix, L: Matrix, n: Index, columns: Index, *, unit: bool = False) -> None:
    with iterate_panels(n) as (start, stop):
        _solve_panel_rows(X, L, start, stop, columns, unit=unit)


@routine
def solve_lower(out: LanePointer, L: LanePointer, B: LanePointer, n: Index, columns: Index) -> None:
    """Solve L @ out = B, reading L's lower triangle."""
    fill_array(out, n * columns, B.__getitem__)
    _substitute_forward(Matrix(out, columns), Matrix(L, n), n, columns)


@routine
def solve_lower_transposed(
    out: LanePointer, L: LanePointer, B: LanePointer, n: Index, columns: Index
) -> None:
    """Solve L.T @ out = B, reading L's lower triangle."""
    fill_array(out, n * columns, B.__getitem__)
    _substitute_forward(Matrix(out, columns).flip_rows(n), Matrix(L, n).T.flip_axes(n), n, columns)


def _swap_pivot_rows(A: Matrix, j: Index, n: Index, swapped: Sequence[tuple[Matrix, Index]]) -> Lanes:
    """Bring each lane's largest entry of column j to the diagonal, and return the swap's sign."""
    max_abs, pivot_row = Variable(abs(A[j, j])), Variable(j.to_float())
    with emit_loop(j + 1, n) as i:
        larger = abs(A[i, j]) > max_abs.value
        max_abs.value = where(larger, abs(A[i, j]), max_abs.value)
        pivot_row.value = where(larger, i.to_float(), pivot_row.value)
    with emit_loop(j + 1, n) as i:
        chosen = pivot_row.value == i.to_float()
        with emit_if(chosen.any()):
            for matrix, columns in swapped:
                with emit_loop(0, columns) as k:
                    upper, lower = matrix[j, k], matrix[i, k]
                    matrix[j, k], matrix[i, k] = where(chosen, lower, upper), where(chosen, upper, lower)
    return where(pivot_row.value == j.to_float(), 1.0, -1.0)


def _factorise_lu(A: Matrix, n: Index, *right_sides: tuple[Matrix, Index]) -> Lanes:
    """Overwrite A with its LU factors, permuting the right sides alike. Return the permutation's sign."""
    parity = Variable(Lanes.coerce(1.0))
    with iterate_panels(n) as (start, stop):
        panel, left, above = A.slice_from(start, start), A.slice_from(start, 0), A.slice_from(0, start)
        add_product(panel, -1.0, left, above, n - start, start, stop - start)
        with emit_loop(start, stop) as j:
            with emit_loop(start, n) as i:
                A[i, j] = subtract_dot(A[i, j], start, i.minimum(j), lambda k: (A[i, k], A[k, j]))
            parity.value *= _swap_pivot_rows(A, j, n, [(A, n), *right_sides])
            # Dividing keeps equal rows exactly singular. Below a zero pivot all is zero already.
            divisor = where(A[j, j] == 0.0, 1.0, A[j, j])
            with emit_loop(j + 1, n) as i:
                A[i, j] /= divisor
        _solve_panel_rows(A.slice_from(0, stop), A, start, stop, n - stop, unit=True)
    return parity.value


@routine
def solve(
    out: LanePointer, A: LanePointer, B: LanePointer, scratch: LanePointer, n: Index, columns: Index
) -> None:
    """Solve A @ out = B with partial pivoting. `scratch` holds n * n vectors."""
    fill_array(scratch, n * n, A.__getitem__)
    fill_array(out, n * columns, B.__getitem__)
    factors, X = Matrix(scratch, n), Matrix(out, columns)
    _factorise_lu(factors, n, (X, columns))
    _substitute_forward(X, factors, n, columns, unit=True)
    _substitute_forward(X.flip_rows(n), factors.flip_axes(n), n, columns)


@routine
def slogdet(out: LanePointer, A: LanePointer, scratch: LanePointer, n: Index) -> None:
    """out[0] = sign(det(A)) and out[1] = log(abs(det(A))). `scratch` holds n * n vectors."""
    fill_array(scratch, n * n, A.__getitem__)
    factors = Matrix(scratch, n)
    out[0], out[1] = _factorise_lu(factors, n), 0.0
    with emit_loop(0, n) as i:
        out[0] *= sign(factors[i, i])
        out[1] += log(abs(factors[i, i]))
