"""Data, dtypes, keywords and masks mean in a model what they mean in NumPy."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo.graph.node import Constant
from fastelbo.graph.traversal import sort_topologically

POINT = np.array([1.5, -0.5, 0.7, -1.9])
MASKED = np.ma.array([[1.0, 2.0, 3.0, 4.0], [5.0, 6.0, 7.0, 8.0]], mask=[[0, 1, 0, 0], [0, 0, 0, 1]])


def declare_result(f, *data):
    fe.deterministic("result", f(fe.sample("z", dist.Normal(np.zeros(4), 1)), *data))


def evaluate_in_model(f, *data):
    return fe.Model(declare_result, f, *data).constrain(POINT)["result"]


def save_and_map(array, directory):
    np.save(path := directory / f"{len(list(directory.iterdir()))}.npy", array)
    return np.load(path, mmap_mode="r")


def take_into_output(z):
    out = 0 * z
    np.take(z, [1, 0, 2, 3], out=out)
    return out


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda z: np.diff(z > 0).sum(), 3),
        (lambda z: special.beta(z[1], 1.3), special.gamma(-0.5) * special.gamma(1.3) / special.gamma(0.8)),
        (take_into_output, [-0.5, 1.5, 0.7, -1.9]),
        (lambda z: z.reshape(2, 2).T.ravel("K"), POINT),
        (lambda z: z.reshape(2, 2).T.reshape(4, order="A"), POINT),
        (lambda z: np.sum(abs(z), dtype=int), 2),
        (lambda z: np.var(z, 0, None, None, 1), np.var(POINT, ddof=1)),
        (lambda z: np.piecewise(z, [POINT < 0], [lambda x: x - x.mean(), 0.0]), [0, 0.7, 0, -0.7]),
        (lambda z: np.piecewise(z, [z < 0], [lambda x: z[0] * x, 1.0]), [1, -0.75, 1, -2.85]),
        (lambda z: z.astype(int) // np.array([1, 0, 0, 2]), [1, 0, 0, -1]),
        (lambda z: (z > 0) * np.int8(100) * 2, [-56, 0, -56, 0]),
        (lambda z: np.copysign(1, -0.3 // z), [-1, 1, -1, 1]),
        (lambda z: (z > 0) @ (z > 0), 1),
        (lambda z: np.arctan2(-z.astype(int), -1), [-0.75 * np.pi, np.pi, np.pi, 0.75 * np.pi]),
        (lambda z: np.where(z > 0, np.float32(0.1), 0.2) <= 0.1, [1, 0, 1, 0]),
        (lambda z: np.round((100 * z).astype(int), -2), [200, 0, 100, -200]),
    ],
)
def test_keywords_booleans_and_integers(f, expected):
    assert_allclose(evaluate_in_model(f), expected)


def regress_on_centred_columns(X, y):
    for column in X.T:
        column -= column.mean()
    fe.sample("y", dist.Normal(X @ fe.sample("b", dist.Normal(np.zeros(1), 1)), 1), obs=y)


def test_centring_data_in_place_changes_the_model_but_not_the_callers_array():
    X = np.array([[9.0], [10.0], [11.0]])
    model = fe.Model(regress_on_centred_columns, X, [-2.0, 0.0, 2.0])
    assert_array_equal(X, [[9], [10], [11]])
    # The column is (-1, 0, 1), so the gradient 4 - 3 b is zero at the posterior mean of 4 / 3.
    assert_allclose(reference.log_density_and_grad(model, [[0.0], [4 / 3]])[1], [[4], [0]], atol=1e-12)


def shift_and_subtract(x):
    x += 1
    x -= fe.sample("mean", dist.Normal(fe.param("centre", 0.0), 1))
    fe.factor("residuals", -(x @ x))


def test_every_trace_starts_from_the_original_data():
    x = np.array([1.0, 2.0])
    model = fe.Model(shift_and_subtract, x)
    for copy in model, model.with_params({"centre": 0.0}), pickle.loads(pickle.dumps(model)):
        assert_allclose(reference.log_density_and_grad(copy, [0.0])[1], [10])
    assert_array_equal(x, [1, 2])


def test_a_use_of_data_sees_their_values_at_that_time():
    def f(z, x):
        before = x * z
        x[0] = 10
        return before + x * z

    assert_allclose(evaluate_in_model(f, np.ones(4)), POINT * [11, 2, 2, 2])


def test_the_graph_holds_one_copy_of_unchanged_data():
    model = fe.Model(declare_result, lambda z, X: X @ z + X @ z**2, np.arange(400.0).reshape(100, 4))
    nodes = sort_topologically([model.sites["result"].value])
    assert sum(node.size for node in nodes if isinstance(node.op, Constant) and node.size > 1) == 400


DTYPE_CASES = {
    "float32 literal": (np.array([0.1, 0.1, 0.2, 0.3], np.float32), lambda x: x <= 0.1, [1, 1, 0, 0]),
    "float32 rounding": (np.array([1, 2, 0.5, 4], np.float32), lambda x: x + 1e-7 == x, [0, 1, 0, 1]),
    "uint8 overflow": (np.array([1, 100, 200, 255], np.uint8), lambda x: x + 100, [101, 200, 44, 99]),
    "int8 product": (np.array([1, -100, 64, 127], np.int8), lambda x: x * 2, [2, 56, -128, -2]),
    "int64 parity": (1_700_000_000_123_456_789 + np.arange(4), lambda x: x % 2, [1, 0, 1, 0]),
    "int64 offset": (1_700_000_000_123_456_789 + np.arange(4), lambda x: x - x.min(), [0, 1, 2, 3]),
    "boolean sum": (np.array([True, False, True, True]), lambda x: x + x, [1, 0, 1, 1]),
}


@pytest.mark.parametrize("name", DTYPE_CASES)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_data_keep_their_dtype(name, is_mapped, tmp_path):
    data, f, expected = DTYPE_CASES[name]
    assert_array_equal(f(data), expected)
    data = save_and_map(data, tmp_path) if is_mapped else data
    assert_allclose(evaluate_in_model(lambda z, x: z * f(x), data), POINT * expected)


def test_a_product_of_streamed_integers_past_the_exact_range_is_refused(tmp_path):
    with pytest.raises(fe.TracingError, match=r"2\*\*53"):
        evaluate_in_model(lambda z, x: z * (x * x % 7), save_and_map(10**9 + np.arange(4), tmp_path))


def test_a_kernel_rounds_float32_and_wraps_integers_in_a_scan():
    rng = np.random.default_rng(0)
    pairs = rng.uniform(0.5, 2, (400, 2)).astype(np.float32)  # half of their sums are ties
    pairs[:3] = [[1e-40, 1e-45], [1e-20, 1e-21], [3e38, 3e38]]
    counts = rng.integers(-128, 128, 400).astype(np.int8)
    with np.errstate(over="ignore", under="ignore"):
        sums, products = pairs[:, 0] + pairs[:, 1], pairs[:, 0] * pairs[:, 1]
    expected = np.column_stack([sums, products, counts * 3]).astype(float)

    def count_matches(z):
        def step(total, inputs):
            (a, b), count, row = inputs
            return total + z[0] * (np.stack([a + b, a * b, count * 3]) == row).sum(), None

        return fe.scan(step, 0.0, (pairs, counts, expected))[0]

    assert fe.from_log_density(count_matches, 1).log_density([1.0]) == expected.size


def test_a_float32_array_that_receives_a_latent_is_not_rounded():
    def f(z, x):
        mean = np.zeros_like(x)
        mean += z * x
        return mean

    assert_array_equal(evaluate_in_model(f, np.ones(4, np.float32)), POINT)


@pytest.mark.parametrize(
    "f",
    [
        lambda z, x: (x * z).sum(),
        lambda z, x: np.mean(z - x, axis=0),
        lambda z, x: np.exp(z / x).T.std(0, ddof=1),
        lambda z, x: (x > z).mean(),
        lambda z, x: (x + z)[0].max() + (x + z).reshape(-1).prod(),
        lambda z, x: np.clip(x * z, -1, 1).copy().sum(1),
        lambda z, x: x.filled(0) @ z,
    ],
)
def test_masked_entries_are_skipped_as_in_numpy(f):
    assert_allclose(evaluate_in_model(f, MASKED), f(POINT, MASKED))


@pytest.mark.parametrize(
    ("f", "data", "message"),
    [
        (lambda z, x: np.cumsum(x * z), MASKED, "masked array"),
        (lambda z, x: np.average(x[0], weights=z), MASKED, "masked array"),
        (lambda z, x: np.select([x > 2], [z]), MASKED, "masked array"),
        (lambda z, x: np.asarray(x, int) * z, MASKED, "masked entries"),
        (lambda z, x: np.copyto(np.zeros((2, 4), bool), x > z), MASKED, "masked"),
        (lambda z, x: x.__iadd__(z), MASKED, "masked array"),
        (lambda z, x: x * z[:, None], np.eye(4).view(np.matrix), "np.matrix"),
        (lambda z, x: x @ z, np.eye(4).view(np.matrix), "np.matrix"),
    ],
)
def test_subclass_semantics_that_are_not_traced_are_refused(f, data, message):
    with pytest.raises(fe.TracingError, match=message):
        evaluate_in_model(f, data)


def test_a_matrix_of_data_multiplies_as_a_matrix():
    matrix = np.array([[1.0, 2.0], [3.0, 4.0]]).view(np.matrix)
    assert_allclose(evaluate_in_model(lambda z, x: z * (x * x).A1, matrix), POINT * [7, 10, 15, 22])


def test_scan_takes_a_frozendict():
    def step(carry, x):
        return frozendict(total=carry["total"] + x["z"]), None

    result = evaluate_in_model(lambda z: fe.scan(step, frozendict(total=0.0), frozendict(z=z))[0]["total"])
    assert_allclose(result, POINT.sum())
