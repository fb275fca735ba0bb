"""What tracing refuses, updated copies, and isolation from code outside the model."""

import math
import threading
import traceback

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy import array
from scipy import interpolate, sparse, special, stats
from scipy.spatial import distance

import fastelbo as fe
from fastelbo import reference
from fastelbo.graph.node import placeholder
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.linalg import LinalgOp
from fastelbo.graph.ops.reductions import Contract
from fastelbo.graph.tracing import Tracer, lift_node_function, record_operations, to_node
from fastelbo.graph.traversal import Interpreter, sort_topologically

DATA = np.arange(3.0)


def evaluate_traced(f, value):
    x = Tracer(placeholder("x", value.shape))
    with record_operations():
        return Interpreter([x.node], [to_node(f(x))])(value[None])[0][0]


def assign_to_plain(z):
    np.random.default_rng(0).random(3)[0] = z[0]


@pytest.mark.parametrize(
    ("f", "advice"),
    [
        (lambda z: 1.0 if z[0] > 0 else 0.0, "np.where"),
        (lambda z: max(z[0], 0), "np.maximum"),
        (lambda z: float(z[0]), r"Drop float\(\)"),
        (lambda z: math.exp(z[0]), "math module"),
        (lambda z: range(z[0]), "Python integer"),
        (lambda z: DATA[z[0].astype(int)], "index cannot depend on a latent"),
        (lambda z: z[z > 0], r"np.where\(mask"),
        (lambda z: np.where(z > 0), "both branches"),
        (lambda z: z & z, "brackets"),
        (lambda z: np.linalg.eigh(np.outer(z, z)), "numpy.linalg.eigh.*cholesky"),
        (lambda z: np.fft.fft(z), "fft is not supported"),
        (lambda z: special.jv(1, z), "jv is not supported"),
        (lambda z: stats.norm.logpdf(z), r"stats\.norm\.logpdf .* log_prob from fastelbo.distributions"),
        (lambda z: stats.norm(0, 2).cdf(z), r"stats\.norm\.cdf .* scipy.special.ndtr"),
        (lambda z: distance.cdist(z[None], z[None]), r"distance\.cdist .* np.linalg.norm"),
        (lambda z: interpolate.CubicSpline(DATA, z), "CubicSpline .* basis"),
        (lambda z: z.flat, "fill_diagonal"),
        (lambda z: np.exp(z, out=np.random.default_rng(0).random(3)), "plain NumPy array"),
        (lambda z: np.exp(z, where=z > 0), "needs out="),
        (lambda z: np.exp(z, signature="d->d"), "signature="),
        (lambda z: np.quantile(z, 0.5, method="lower"), r"numpy\.quantile does not take.*'method'"),
        (lambda z: (z > 0) - (z < 0), "boolean subtract"),
        (lambda z: np.exp(z > 0), "float16"),
        (lambda z: z.astype(np.float32), "rounded to float32"),
        (lambda z: (z > 0) + np.full(3, 2**53 + 1), r"2\*\*53"),
        (lambda z: np.piecewise(z, [z > 0], [lambda x: x - x.max()]), "elementwise functions"),
        (lambda z: np.piecewise(z, [z > 0], [lambda x: x / len(x)]), "elementwise functions"),
        (lambda z: (2 * np.outer(z, z).T).ravel("K"), "memory layout"),
        (lambda z: sparse.eye_array(3, format="csr").toarray().view(np.matrix) * z, "np.matrix"),
        (lambda z: z[0] * sparse.eye_array(3), r"a \* \(W @ x\)"),
        (lambda z: z.at[[0, 0]].max(1.0), "distinct indices"),
        (assign_to_plain, r"np\.zeros_like\(latent"),
    ],
)
def test_errors_suggest_an_alternative_at_the_users_line(f, advice):
    with pytest.raises(fe.TracingError, match=advice) as caught:
        fe.from_log_density(f, 3)
    assert f.__name__ in [
        frame.name for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__
    ]


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda z: z[3], "index 3 is out of range"),
        (lambda z: z[np.array([0, 1, 5])], "index 5 at position 2"),
        (lambda z: z[DATA], "must be integers"),
        (lambda z: z[0, 0], "too many indices"),
        (lambda z: z[np.array([True, False])], r"mask of shape \(2,\)"),
        (lambda z: z + np.ones(2), r"\(3,\) and \(2,\)"),
        (lambda z: np.ones((2, 4)) @ z, r"\(2, 4\) and \(3,\)"),
        (lambda z: z * np.array(["a", "b", "c"]), "expected real numbers"),
        (lambda z: z * 1j, "expected real numbers"),
        (lambda z: z, r"one number.*\(3,\)"),
    ],
)
def test_bad_shapes_and_indices_are_named(f, message):
    with pytest.raises(fe.ModelError, match=message):
        fe.from_log_density(f, 3)


def test_a_long_python_loop_is_refused():
    def run_long_loop(z):
        for _ in range(10**6):
            z = np.sin(z)

    with pytest.raises(fe.LimitError, match=r"fe\.scan"):
        fe.from_log_density(run_long_loop, 1)


@st.composite
def draw_shape_and_key(draw):
    shape = draw(npst.array_shapes(min_dims=1, max_dims=4, max_side=3))
    joint = draw(npst.array_shapes(min_dims=0, max_dims=2, max_side=3))
    key = []
    for n in shape:
        arrays = npst.arrays(
            int,
            npst.broadcastable_shapes(joint, max_dims=len(joint), max_side=1) | st.just(joint),
            elements=st.integers(-n, n - 1),
        )
        counting = st.just(np.arange(n)) if joint[-1:] == (n,) else st.nothing()
        key += draw(st.sampled_from([[], [], [None]]))
        key += [draw(st.slices(n) | st.integers(-n, n - 1) | arrays | counting)]
    start = draw(st.integers(0, len(key)))
    if draw(st.booleans()):
        key[start : start + draw(st.integers(0, 2))] = [...]
    return shape, tuple(key)


@settings(max_examples=300)
@given(draw_shape_and_key())
def test_any_key_reads_and_updates_as_in_numpy(shape_and_key):
    shape, key = shape_and_key
    x = np.arange(1.0, math.prod(shape) + 1).reshape(shape)
    np.testing.assert_array_equal(evaluate_traced(lambda x: x[key], x), x[key], strict=True)
    added, replaced = x.copy(), x.copy()
    np.add.at(added, key, x[key])
    replaced[key] = -x[key]
    np.testing.assert_array_equal(evaluate_traced(lambda x: x.at[key].add(x[key]), x), added)
    np.testing.assert_array_equal(evaluate_traced(lambda x: x.at[key].set(-x[key]), x), replaced)

    def assign_elements(x):
        x = x.copy()
        x[-1] = 2 * x[0]
        x[key] -= x[key] ** 2
        return x

    np.testing.assert_array_equal(evaluate_traced(assign_elements, x), assign_elements(x))


def test_constructors_return_arrays_with_at():
    def f(z):
        x = np.zeros(4).at[1:].set(z).at[0].set(5.0).at[np.array([1, 1])].add(z[2]).at[3].multiply(z[1])
        return x @ array([1, 10, 100, z[0] * 1000])

    assert reference.log_density(fe.from_log_density(f, 3), [1.0, 2.0, 3.0]) == 5 + 70 + 200 + 6000


def test_at_subtract_divide_max_and_min():
    result = evaluate_traced(
        lambda x: x.at[0].subtract(1).at[1].divide(4).at[2:].max(3.5).at[3].min(x[1]), np.arange(1.0, 5)
    )
    np.testing.assert_array_equal(result, [0, 0.5, 3.5, 2])


def test_lists_of_traced_values_are_arrays():
    def f(z):
        a, b, c = z
        first = np.sum([a, b]) + np.exp([a, 0])[1] + np.add.reduce([b, c]) + DATA @ [a, 1, c]
        return first + np.linalg.det([[a, 1], [0, b]]) + np.diag([a, b]).sum() + DATA.clip(a, b).sum()

    assert reference.log_density(fe.from_log_density(f, 3), [1.0, 2.0, 3.0]) == pytest.approx(16 + 2 + 3 + 4)


@pytest.mark.parametrize(
    "f",
    [
        lambda v, m: np.diag(v) @ m @ np.diag(v).T,
        lambda v, m: np.diag(v).dot(np.diag(v)).dot(v),
        lambda v, m: np.linalg.solve(np.linalg.cholesky(np.diag(v)), m),
        lambda v, m: np.linalg.inv(np.diag(v)) @ v + np.linalg.det(np.diag(v)),
    ],
)
def test_a_diagonal_matrix_only_scales(f):
    with record_operations():
        result = f(Tracer(placeholder("v", (50,))), Tracer(placeholder("m", (50, 50))))
    assert not any(isinstance(node.op, Contract | LinalgOp) for node in sort_topologically([result.node]))


def test_trace_of_a_product_computes_only_the_diagonal():
    with record_operations():
        a = Tracer(placeholder("a", (50, 3)))
        assert max(node.size for node in sort_topologically([np.trace(a @ a.T).node])) == a.size


@pytest.mark.parametrize("scale", [0, 1e-9, 1, 300, 1e6])
def test_expm_of_small_and_large_norms(scale):
    rates = np.array([[-scale, scale, 0], [0, -0.5, 0.5], [0, 0, 0]])
    np.testing.assert_allclose(
        evaluate_traced(scipy.linalg.expm, rates), scipy.linalg.expm(rates), rtol=1e-9, atol=1e-300
    )


@pytest.mark.parametrize(
    "f",
    [
        special.exprel,
        special.loggamma,
        special.factorial,
        lambda x: special.boxcox(3.0, x),
        lambda x: special.boxcox(0.0, x),
        lambda x: special.inv_boxcox(0.3, x),
        lambda x: special.binom(4.0, x),
        lambda x: special.binom(x + 0.25, 2.0),
        lambda x: special.comb(4.0, x),
        lambda x: special.rel_entr(x, 2.0),
        lambda x: special.rel_entr(0.0, x),
        lambda x: special.huber(x, 1.0),
        lambda x: np.interp(x, [-1.0, 0.5, 0.5, 5.0], [1.0, 2.0, 4.0, 3.0]),
        lambda x: np.digitize(x, [5.0, 0.5, 0.0]),
        lambda x: np.median(np.log(x)),
        lambda x: np.sort(np.log(x)),
        lambda x: np.searchsorted([0.0, 1.0], np.log(x)),
    ],
)
def test_edges_of_the_domain(f):
    x = np.array([-2.5, -1, -1e-12, 0, 1e-12, 9e-4, 2e-3, 0.5, 4, 5, 6.5])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_traced(f, x), f(x), rtol=1e-11)


def test_plain_arrays_can_still_be_filled_in_place():
    def f(z):
        weights = np.zeros(3)
        view = weights[1:]
        view += 2
        weights[0] = 1
        return weights @ z

    assert reference.log_density(fe.from_log_density(f, 3), np.ones(3)) == 5


def test_lifted_function_returns_an_array_for_data():
    result = lift_node_function(ew.softplus)([0.0, 800.0])
    assert type(result) is np.ndarray
    np.testing.assert_allclose(result, [math.log(2), 800])


def test_other_threads_see_numpy_and_scipy_unchanged():
    codes = special.logsumexp.__code__, scipy.linalg.solve_triangular.__code__
    inside, finished, seen = threading.Event(), threading.Event(), []

    def run_other_thread():
        inside.wait(10)
        seen.extend([type(np.zeros(1)), type(DATA), special.logsumexp([0.0, 0.0], keepdims=True).tolist()])
        seen.append(fe.from_log_density(special.logsumexp, 2).dim)
        finished.set()

    def f(z):
        inside.set()
        finished.wait(10)
        return special.logsumexp(z)  # still redirected, although the other thread's trace has ended

    thread = threading.Thread(target=run_other_thread)
    thread.start()
    fe.from_log_density(f, 2)
    thread.join()
    assert seen == [np.ndarray, np.ndarray, [math.log(2)], 2]
    with pytest.raises(ZeroDivisionError):
        fe.from_log_density(lambda z: 1 / 0, 1)
    assert (special.logsumexp.__code__, scipy.linalg.solve_triangular.__code__) == codes


@pytest.mark.parametrize("name", ["logm", "hankel", "eigh", "sqrtm", "svd", "lu"])
def test_an_unsupported_scipy_function_is_named(name):
    with pytest.raises(fe.TracingError, match=rf"^scipy\.linalg\.{name} is not supported"):
        fe.from_log_density(lambda z: np.sum(getattr(scipy.linalg, name)(z.reshape(2, 2))), dim=4)


def test_a_supported_scipy_function_keeps_its_own_refusal():
    with pytest.raises(fe.TracingError, match="assume_a='banded'"):
        fe.from_log_density(lambda z: scipy.linalg.solve(np.diag(z), z, assume_a="banded").sum(), dim=2)
