"""The matrix routines against NumPy and SciPy, with a different matrix in each lane."""

import ctypes
import mmap
import os

import numpy as np
import pytest
from lane_harness import run_kernel
from numpy.testing import assert_allclose, assert_array_equal

SIZES = [1, 2, 3, 4, 5, 8, 11, 37]
GUARD = 17


@pytest.fixture(params=[1, 4, 8, 16])
def width(request):
    return request.param


def call_routine(name, shape, inputs, sizes, data=None, scratch=0, initial=np.nan):
    """Call a routine on arrays whose first axis is the lanes, and check that it writes only `shape`."""
    width, size = len(inputs[0]), int(np.prod(shape))
    flat = [x.reshape(width, -1).T for x in inputs]
    starts = np.cumsum([0] + [len(x) for x in flat])[:-1]
    leading = [] if data is None else [data]
    table = [*leading, *starts, *sizes]
    arguments = [f"to_float_pointer(table[{k}])" for k in range(len(leading))]
    arguments += [f"z + table[{len(leading) + k}]" for k in range(len(starts))]
    arguments += ["work"] if name in ("solve", "slogdet") else []
    arguments += [f"table[{k}]" for k in range(len(table) - len(sizes), len(table))]
    body = f"{name}(gradient + {GUARD}, {', '.join(arguments)})"
    out = run_kernel(body, np.concatenate(flat), size + 2 * GUARD, table, scratch, initial)
    assert_array_equal(np.concatenate([out[:GUARD], out[-GUARD:]]), initial)
    return out[GUARD:-GUARD].T.reshape(width, *shape)


def make_covariance(rng, width, n):
    root = rng.normal(size=(width, n, n + 3))
    return root @ root.mT + np.eye(n)


def poison_upper(matrices):
    return np.where(np.tri(matrices.shape[-1], dtype=bool), matrices, np.nan)


def iterate_shapes(rng):
    yield from [(0, 3, 1), (3, 0, 1), (3, 3, 0), (64, 50, 1), (16, 16, 16), (130, 70, 11)]
    for _ in range(60):
        yield int(rng.integers(1, 40)), int(rng.integers(1, 40)), int(rng.choice([1, 1, 2, 5, 9, 19]))


def test_products(width):
    rng = np.random.default_rng(0)
    for sizes in iterate_shapes(rng):
        rows, inner, columns = sizes
        X, A = rng.normal(size=(rows, inner)), rng.normal(size=(width, rows, inner))
        B, G = rng.normal(size=(width, inner, columns)), rng.normal(size=(width, rows, columns))
        assert_allclose(call_routine("data_matmul", (rows, columns), [B], sizes, X), X @ B, atol=1e-12)
        added = call_routine("data_matmul_transposed", (inner, columns), [G], sizes, X, initial=2.0)
        assert_allclose(added, 2.0 + X.T @ G, atol=1e-12)
        assert_allclose(call_routine("matmul", (rows, columns), [A, B], sizes), A @ B, atol=1e-12)
        added = call_routine("matmul_transposed", (inner, columns), [A, G], sizes, initial=2.0)
        assert_allclose(added, 2.0 + A.mT @ G, atol=1e-12)


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_data_products_read_nothing_past_the_data(width):
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE))
    readable, forbidden = np.split(memory, 2)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(forbidden.ctypes.data), mmap.PAGESIZE, 0) == 0
    readable[:] = 1.0
    for rows, inner, columns in (8, 9, 1), (11, 3, 1), (9, 5, 3):
        X, sizes = readable[-rows * inner :], (rows, inner, columns)
        B, G = np.ones((width, inner, columns)), np.ones((width, rows, columns))
        assert_array_equal(call_routine("data_matmul", (rows, columns), [B], sizes, X), inner)
        assert_array_equal(
            call_routine("data_matmul_transposed", (inner, columns), [G], sizes, X, initial=0), rows
        )


def test_cholesky(width):
    rng = np.random.default_rng(1)
    for n in [0, *SIZES]:
        A = make_covariance(rng, width, n)
        assert_allclose(
            call_routine("cholesky", (n, n), [poison_upper(A)], [n]), np.linalg.cholesky(A), atol=1e-12
        )


@pytest.mark.parametrize("entry", [-1.0, 0.0, np.nan])
def test_cholesky_is_nan_only_in_the_lane_that_fails(entry):
    A = np.tile(np.eye(6), (4, 1, 1))
    A[2, 3, 3] = entry
    expected = np.tile(np.eye(6), (4, 1, 1))
    expected[2][np.tril_indices(6)] = np.nan
    assert_array_equal(call_routine("cholesky", (6, 6), [A], [6]), expected)


def test_cholesky_adjoint_matches_finite_differences(width):
    rng = np.random.default_rng(2)
    for n in SIZES:
        A, weights = make_covariance(rng, width, n), rng.normal(size=(width, n, n))
        inputs = [poison_upper(np.linalg.cholesky(A)), poison_upper(weights)]
        adjoint = call_routine("cholesky_adjoint", (n, n), inputs, [n])
        assert_array_equal(adjoint, adjoint.mT)
        step = 1e-6 * rng.normal(size=(width, n, n))
        step += step.mT
        change = (np.linalg.cholesky(A + step) - np.linalg.cholesky(A - step)) / 2
        assert_allclose((adjoint * step).sum((1, 2)), (weights * change).sum((1, 2)), atol=1e-12, rtol=1e-7)


@pytest.mark.parametrize("columns", [1, 6])
def test_solves(width, columns):
    rng = np.random.default_rng(3)
    for n in SIZES:
        L, B = np.linalg.cholesky(make_covariance(rng, width, n)), rng.normal(size=(width, n, columns))
        for name, matrix in ("solve_lower", L), ("solve_lower_transposed", L.mT):
            solution = call_routine(name, (n, columns), [poison_upper(L), B], [n, columns])
            assert_allclose(matrix @ solution, B, atol=1e-12)
        A = rng.normal(size=(width, n, n)) * (1 - np.eye(n) if n > 1 else 1)  # zeros that force pivoting
        assert_allclose(
            A @ call_routine("solve", (n, columns), [A, B], [n, columns], scratch=n * n), B, atol=1e-10
        )


def test_slogdet(width):
    rng = np.random.default_rng(4)
    for n in [0, *SIZES]:
        A = rng.normal(size=(width, n, n))
        assert_allclose(
            call_routine("slogdet", (2,), [A], [n], scratch=n * n).T, np.linalg.slogdet(A), atol=1e-11
        )


def test_slogdet_of_singular_and_nan_matrices():
    A = np.array([[[0, 0], [0, 1]], [[3, 7], [3, 7]], [[1, np.nan], [0, 1]], [[0, 2], [1, 0]]])
    expected = [[0, -np.inf], [0, -np.inf], [np.nan, np.nan], [-1, np.log(2)]]
    assert_allclose(call_routine("slogdet", (2,), [A], [2], scratch=4), expected)
