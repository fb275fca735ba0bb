"""`Density.hessian_vector_product` against closed forms and mpmath."""

import itertools
import pickle

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.compiler import program


def compute_hessian(function, z):
    with mp.workdps(40):
        units = np.eye(len(z), dtype=int)
        return np.array([[mp.diff(function, list(z), list(i + j)) for i in units] for j in units], float)


def compute_rosenbrock(z):
    return -100 * (z[1] - z[0] ** 2) ** 2 - (1 - z[0]) ** 2


def compute_rosenbrock_with_gradient(z):
    residual = z[1] - z[0] ** 2
    return compute_rosenbrock(z), np.array([400 * z[0] * residual + 2 * (1 - z[0]), -200 * residual])


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        (fe.from_log_density(compute_rosenbrock, 2), 1e-14),
        (fe.from_gradient(compute_rosenbrock_with_gradient, 2), 1e-8),
    ],
    ids=["graph", "opaque"],
)
def test_points_and_vectors_broadcast(model, tolerance):
    z, v = np.random.default_rng(0).normal(size=(2, 5, 2))
    v *= np.array([0, 1e-200, 1, 1, 1e200])[:, None]
    hessians = np.array([compute_hessian(lambda *z: compute_rosenbrock(z), point) for point in z])
    for z_rows, v_rows in itertools.product([2, slice(2, 3), slice(None)], repeat=2):
        actual = model.hessian_vector_product(z[z_rows], v[v_rows])
        assert_allclose(actual, np.matvec(hessians[z_rows], v[v_rows]), rtol=tolerance, strict=True)
    assert model.hessian_vector_product(z[:0], v[0]).shape == (0, 2)
    expected = model.hessian_vector_product(z, v, threads=1)
    assert_array_equal(pickle.loads(pickle.dumps(model)).hessian_vector_product(z, v), expected)


# At z = 0 each has a zero adjoint, a tie or a branch point, although it is smooth there.
SMOOTH_AT_ZERO = [
    (lambda z: np.tanh(z + z[::-1] / 2)[0] ** 2, lambda x, y: mp.tanh(x + y / 2) ** 2),
    (lambda z: np.logaddexp(z[0], 2 * z[1]), lambda x, y: mp.log(mp.exp(x) + mp.exp(2 * y))),
    (
        lambda z: special.logsumexp(np.append(z, z.sum())),
        lambda x, y: mp.log(mp.exp(x) + mp.exp(y) + mp.exp(x + y)),
    ),
    (lambda z: np.exp(np.sum(z[0] ** np.arange(4.0))), lambda x, y: mp.exp(1 + x + x**2 + x**3)),
    (lambda z: np.log(special.i0(z.sum())), lambda x, y: mp.log(mp.besseli(0, x + y))),
    (
        lambda z: np.log(special.ndtr(z[0]) - special.ndtr(z[1] - 1)),
        lambda x, y: mp.log(mp.ncdf(x) - mp.ncdf(y - 1)),
    ),
    (
        lambda z: np.linalg.cholesky(np.eye(2) * np.exp(z[1]) + z[0])[1, 0] ** 2,
        lambda x, y: x**2 / (mp.exp(y) + x),
    ),
    (
        lambda z: fe.scan(lambda c, x: (np.where(x > -1, np.sin(c + x), 0), None), 0.0, z)[0] ** 2,
        lambda x, y: mp.sin(mp.sin(x) + y) ** 2,
    ),
    (
        lambda z: dist.Logistic(z[0], np.exp(z[1])).log_prob(0.0),
        lambda x, y: -y - 2 * mp.log(mp.cosh(x / mp.exp(y) / 2)),
    ),
]


def test_zeros_and_ties_keep_their_second_derivatives():
    def log_density(z):
        return sum(f(pair) for (f, _), pair in zip(SMOOTH_AT_ZERO, z.reshape(-1, 2), strict=True))

    model = fe.from_log_density(log_density, 2 * len(SMOOTH_AT_ZERO))
    for point in (0.0, 0.0), (0.3, -0.2):
        actual = model.hessian_vector_product(
            np.resize(point, model.dim), np.tile(np.eye(2), len(SMOOTH_AT_ZERO))
        )
        assert_allclose(actual, np.hstack([compute_hessian(f, point) for _, f in SMOOTH_AT_ZERO]), atol=1e-13)


def test_discrete_sites_are_summed_out():
    y = [-1.0, 0.3, 2.0]

    def mixture():
        means = fe.sample("means", dist.Normal(np.zeros(2), 1))
        with fe.plate("rows", 3):
            component = fe.sample("component", dist.Categorical(np.array([0.25, 0.75])))
            fe.sample("y", dist.Normal(means[component], 1), obs=np.array(y))

    def log_density(a, b):
        return sum(mp.log(mp.npdf(x, a) + 3 * mp.npdf(x, b)) for x in y) - (a**2 + b**2) / 2

    actual = fe.Model(mixture).hessian_vector_product([0.4, -0.1], np.eye(2))
    assert_allclose(actual, compute_hessian(log_density, [0.4, -0.1]), rtol=1e-13)


def test_non_finite_points_behave_as_for_the_gradient():
    def log_density(z):
        return np.where(z[0] < 5, np.log(z[0]) + z[0] / (1 + np.exp(z[1]) ** 2), -np.inf)

    model = fe.from_log_density(log_density, 2)
    outside_support, overflowing, invalid = [6.0, 0.0], [2.0, 800.0], [-1.0, 0.0]
    actual = model.hessian_vector_product([outside_support, overflowing], [1.0, 1.0])
    assert_allclose(actual, [[0, 0], [-0.25, 0]], atol=1e-100)
    with pytest.raises(fe.ModelError, match="log density is NaN"):
        model.hessian_vector_product([invalid] * 2, [1.0, 1.0])


def test_differences_across_the_boundary_of_the_support_are_refused():
    model = fe.from_gradient(lambda z: (-z[0] if z[0] > 0 else -np.inf, -np.ones(1)), 1)
    with pytest.raises(fe.ModelError, match="Hessian-vector product is NaN"):
        model.hessian_vector_product([1e-9], [1.0])


def test_a_kernel_beyond_the_line_limit_runs_in_numpy(monkeypatch):
    model = fe.from_log_density(lambda z: fe.scan(lambda c, x: (np.sin(c + x), None), 0.0, z)[0], 2)
    monkeypatch.setattr(program, "MAX_LINES", max(len(model.source(single=x).splitlines()) for x in (0, 1)))
    actual = model.hessian_vector_product([[0.3, 0.7]] * 2, np.eye(2))
    assert model._hessian._programs == {False: None}
    assert_allclose(actual, compute_hessian(lambda x, y: mp.sin(mp.sin(x) + y), [0.3, 0.7]), rtol=1e-14)


@pytest.mark.parametrize(
    ("z", "v", "message"),
    [
        (np.zeros(2), np.zeros(3), r"v must have shape \(2,\)"),
        (np.zeros(2), 1.0, "v must have shape"),
        (np.zeros((2, 2)), np.zeros((3, 2)), "z has 2 rows and v has 3"),
        (np.zeros(2), [np.nan, 0], "v must be finite"),
    ],
)
def test_invalid_arguments_are_named(z, v, message):
    with pytest.raises(ValueError, match=message):
        fe.from_gradient(compute_rosenbrock_with_gradient, 2).hessian_vector_product(z, v)
