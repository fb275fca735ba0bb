"""LowRank and SparsePrecision, against dense linear algebra, SciPy and finite differences."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import fastelbo as fe
from fastelbo import reference


def make_low_rank(dim, rank, rng):
    q = fe.LowRank(rng.normal(size=dim), rng.uniform(0.5, 2, dim), rng.normal(size=(dim, rank)))
    return q, np.diag(q.scale**2) + q.factor @ q.factor.T


def make_sparse_precision(dim, rank, rng):
    """A shuffled triangle whose pattern is not closed under elimination."""
    lower = np.tril(rng.normal(size=(dim, dim)) * (rng.random((dim, dim)) < 0.3), -1)
    lower += np.diag(rng.uniform(1, 2, dim))
    rows, order, factor = sparse.csr_array(lower), rng.permutation(dim), rng.normal(size=(dim, rank))
    q = fe.SparsePrecision(rng.normal(size=dim), rows.data, rows.indptr, order[rows.indices], factor)
    root = lower[:, np.argsort(order)]
    return q, np.linalg.inv(root.T @ root + factor @ factor.T)


def make_quartic_model(dim):
    def compute_log_density(z):
        return -0.01 * np.sum(z**4, axis=-1) + np.sin(z.sum(-1)), -0.04 * z**3 + np.cos(z.sum(-1))[..., None]

    return fe.from_gradient(compute_log_density, dim, batched=True)


@st.composite
def generate_cases(draw):
    dim = draw(st.integers(1, 9))
    make = draw(st.sampled_from([make_low_rank, make_sparse_precision]))
    return make(dim, draw(st.integers(0, min(dim, 3))), np.random.default_rng(draw(st.integers(0, 1000))))


@given(generate_cases())
@settings(max_examples=60)
def test_matches_the_dense_gaussian(case):
    q, covariance = case
    scipy_normal = stats.multivariate_normal(q.loc, covariance)
    root = q.sample(noise=np.eye(q.noise_dim)) - q.loc
    z = q.sample(5, seed=0)
    assert_allclose(root.T @ root, covariance, atol=1e-9)
    assert_allclose(q.sd, np.sqrt(covariance.diagonal()))
    assert_allclose(q.entropy(), scipy_normal.entropy())
    assert_allclose(q.log_prob(z), scipy_normal.logpdf(z))


@given(generate_cases(), st.sampled_from(["entropy", "stl"]), st.sampled_from([1, 3, 8, 21]))
@settings(max_examples=60)
def test_compiled_kernels_match_the_reference(case, estimator, draws):
    q, _ = case
    model, noise = make_quartic_model(q.dim), np.random.default_rng(0).normal(size=(draws, q.noise_dim))
    estimate, gradient = fe.elbo_and_grad(model, q, noise=noise, estimator=estimator)
    expected, expected_gradient = reference.elbo_and_grad(model, q, noise=noise, estimator=estimator)
    z = q.sample(noise=noise)
    assert_allclose([estimate.value, expected.value], np.mean(model.log_density(z) - q.log_prob(z)))
    assert vars(gradient).keys() == vars(expected_gradient).keys()
    for name, part in vars(gradient).items():
        assert_allclose(part, getattr(expected_gradient, name), rtol=1e-8, atol=1e-9)


@given(generate_cases())
@settings(max_examples=30)
def test_gradient_matches_finite_differences(case):
    q, _ = case
    rng = np.random.default_rng(1)
    model, noise = make_quartic_model(q.dim), rng.normal(size=(4, q.noise_dim))
    gradient = vars(fe.elbo_and_grad(model, q, noise=noise, estimator="entropy")[1])
    for name, part in gradient.items():
        direction = rng.normal(size=part.shape)
        ends = [type(q)(**q.parameters | {name: getattr(q, name) + h * direction}) for h in (1e-6, -1e-6)]
        up, down = (model.log_density(end.sample(noise=noise)).mean() + end.entropy() for end in ends)
        assert_allclose(np.sum(part * direction), (up - down) / 2e-6, rtol=1e-5, atol=1e-6)


@given(generate_cases())
@settings(max_examples=30)
def test_has_no_variance_at_the_exact_posterior(case):
    q, covariance = case
    scipy_normal, precision = stats.multivariate_normal(q.loc, covariance), np.linalg.inv(covariance)
    model = fe.from_gradient(lambda z: (scipy_normal.logpdf(z), precision @ (q.loc - z)), q.dim)
    estimate, gradient = fe.elbo_and_grad(model, q, draws=8, seed=0, estimator="stl")
    assert_allclose([estimate.value, estimate.stderr], 0, atol=1e-8)
    for part in vars(gradient).values():
        assert_allclose(part, 0, atol=1e-7)


@pytest.mark.parametrize("make", [make_low_rank, make_sparse_precision])
def test_survives_pickling_and_is_immutable(make):
    q, _ = make(6, 2, np.random.default_rng(0))
    assert_array_equal(pickle.loads(pickle.dumps(q)).sample(3, seed=1), q.sample(3, seed=1))
    assert not any(value.flags.writeable for value in q.parameters.values())


def test_low_rank_is_accurate_for_a_factor_of_large_norm():
    q = fe.LowRank([0, 0], [1, 1], [[1e9, 0], [0, 1]])
    model = fe.from_gradient(lambda z: (0.0, np.zeros(2)), 2)
    noise = np.array([[0.3, -0.2, 1.5, 0.7]])
    expected = stats.norm(0, [1e9, np.sqrt(2)]).logpdf(q.sample(noise=noise)).sum()
    assert_allclose(-fe.elbo(model, q, noise=noise).value, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        (fe.LowRank, ([0, 0], [1, 0], [[1], [1]]), "scale must be positive"),
        (fe.LowRank, ([0, 0], [1, 1], [1, 1]), "factor must have shape"),
        (fe.LowRank, ([0, 0], [1, 1], [[1], [np.nan]]), "factor must be finite"),
        (fe.LowRank, ([0], [1e-300], [[1e300]]), "overflows"),
        (fe.SparsePrecision, ([0, 0], [1, -1], [0, 1, 2], [0, 1]), "must be positive"),
        (fe.SparsePrecision, ([0, 0], [1, 1], [0, 1, 2], [0, 2]), "out of range"),
        (fe.SparsePrecision, ([0, 0], [1, 1], [0, 1, 2], [0, 0]), "not triangular"),
        (fe.SparsePrecision, ([0, 0], [1, 1, 1], [0, 2, 3], [1, 0, 1]), "not triangular"),
        (fe.SparsePrecision, ([0, 0], [1, 1], [0, 0, 2], [0, 1]), "diagonal"),
        (fe.SparsePrecision, ([0, 0], [1, 1], [0, 1, 2], [0.0, 1.0]), "indices must hold 2 integers"),
    ],
)
def test_invalid_parameters_are_rejected(family, arguments, message):
    with pytest.raises(ValueError, match=message):
        family(*arguments)


FOUR_FAMILIES = [
    fe.MeanField([0, 0, 0], [1e-200, 1, 2]),
    fe.FullRank([0, 0, 0], [[1e-200, 0, 0], [1, 1e-200, 0], [0, 1, 1]]),
    make_low_rank(3, 2, np.random.default_rng(0))[0],
    make_sparse_precision(3, 2, np.random.default_rng(0))[0],
]


@pytest.mark.parametrize("q", FOUR_FAMILIES)
def test_a_point_whose_distance_overflows_has_no_density(q):
    assert q.log_prob([1e308, -1e308, 0]) == -np.inf


@pytest.mark.parametrize("q", FOUR_FAMILIES)
def test_the_pullback_to_noise_is_the_transpose_of_sampling(q):
    root, gradient = q.sample(noise=np.eye(q.noise_dim)) - q.loc, np.array([1.0, -2.0, 0.5])
    assert_allclose(q._pull_back_to_noise(np.zeros(q.noise_dim), gradient), root @ gradient, atol=1e-12)
