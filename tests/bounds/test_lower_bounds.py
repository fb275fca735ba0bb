import itertools

import numpy as np
import pytest
from bound_cases import (
    COVARIANCE,
    FAMILIES,
    LOG_EVIDENCE,
    MEAN,
    compute_exact_renyi,
    flatten_gradient,
    make_gaussian_model,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import fastelbo as fe
from fastelbo import reference

MODEL = make_gaussian_model()
parametrize_families = pytest.mark.parametrize("q", FAMILIES.values(), ids=FAMILIES)


def assert_matches_reference(model, q, **arguments):
    estimate, gradient = fe.renyi_bound_and_grad(model, q, **arguments)
    expected, expected_gradient = reference.renyi_bound_and_grad(model, q, **arguments)
    for actual in estimate, fe.renyi_bound(model, q, **arguments):
        assert (actual.value, actual.stderr) == pytest.approx((expected.value, expected.stderr), abs=1e-8)
    np.testing.assert_allclose(flatten_gradient(gradient), flatten_gradient(expected_gradient), atol=1e-9)


@parametrize_families
@settings(max_examples=25)
@given(k=st.integers(1, 150), groups=st.integers(1, 40), alpha=st.sampled_from([0, 0.3, 0.99, 1]))
def test_matches_the_reference(q, k, groups, alpha):
    noise = np.random.default_rng(k).normal(size=(k * groups, q.noise_dim))
    assert_matches_reference(MODEL, q, k=k, alpha=alpha, noise=noise)


def test_a_group_too_large_to_store_matches_the_reference():
    noise = np.random.default_rng(0).normal(size=(2 * 400_003, 3))
    assert_matches_reference(MODEL, FAMILIES["fullrank"], k=400_003, alpha=0.2, noise=noise)


def test_a_large_full_rank_q_on_a_python_density_matches_the_reference():
    rng, dim = np.random.default_rng(0), 300
    q = fe.FullRank(np.zeros(dim), np.eye(dim) + np.tril(rng.normal(size=(dim, dim))) / dim)
    model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim)
    assert_matches_reference(model, q, k=7, alpha=0, noise=rng.normal(size=(98, dim)))


def test_value_and_gradient_agree_with_quadrature():
    model = fe.from_gradient(lambda z: (np.sum(2 * z - np.exp(z)), 2 - np.exp(z)), 1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    weights /= weights.sum()

    def compute_exact_bound(loc, scale, power):
        z = loc + scale * nodes
        log_w = power * (2 * z - np.exp(z) + 0.5 * nodes**2 + np.log(scale * np.sqrt(2 * np.pi)))
        return weights @ (np.logaddexp.outer(log_w, log_w) - np.log(2)) @ weights / power

    for alpha in 0, 0.5:
        q, power = fe.MeanField([0.1], [0.6]), 1 - alpha
        estimate, gradient = fe.renyi_bound_and_grad(model, q, alpha=alpha, k=2, draws=40_000, seed=0)
        assert abs(estimate.value - compute_exact_bound(0.1, 0.6, power)) < 4 * estimate.stderr
        gradients = [
            (compute_exact_bound(0.1 + a, 0.6 + b, power) - compute_exact_bound(0.1 - a, 0.6 - b, power))
            / 2e-5
            for a, b in 1e-5 * np.eye(2)
        ]
        np.testing.assert_allclose(flatten_gradient(gradient), gradients, atol=0.02)


@parametrize_families
def test_the_gradient_is_that_of_the_value(q):
    arguments = {"k": 4, "draws": 1_000_000, "seed": 0}
    gradients = vars(fe.iw_elbo_and_grad(MODEL, q, **arguments)[1])
    assert set(gradients) == set(q.parameters) - {"indptr", "indices"}
    for name, gradient in gradients.items():
        step = 1e-4 * gradient / np.linalg.norm(gradient)
        above, below = (
            fe.iw_elbo(MODEL, type(q)(**q.parameters | {name: getattr(q, name) + s}), **arguments).value
            for s in (step, -step)
        )
        assert (above - below) / 2e-4 == pytest.approx(np.linalg.norm(gradient), abs=0.006)


@parametrize_families
def test_renyi_agrees_with_the_closed_form(q):
    estimate = fe.renyi_bound(MODEL, q, alpha=0.4, draws=200_000, seed=1)
    assert abs(estimate.value - compute_exact_renyi(q, 0.4)) < 4 * estimate.stderr < 0.02


def test_the_bound_rises_from_the_elbo_to_the_evidence():
    q = FAMILIES["meanfield"]
    bounds = [fe.iw_elbo(MODEL, q, k=k, draws=2**16, seed=0) for k in (1, 2, 16, 2048)]
    assert bounds[0] == fe.elbo(MODEL, q, draws=2**16, seed=0)
    assert all(a.value < b.value for a, b in itertools.pairwise(bounds))
    assert abs(bounds[-1].value - LOG_EVIDENCE) < 4 * bounds[-1].stderr


def test_the_posterior_has_no_gap_and_no_gradient():
    q = fe.FullRank(MEAN, np.linalg.cholesky(COVARIANCE))
    estimate, gradient = fe.iw_elbo_and_grad(MODEL, q, k=5, seed=0)
    assert estimate.value == pytest.approx(LOG_EVIDENCE, abs=1e-12)
    np.testing.assert_allclose(flatten_gradient(gradient), 0, atol=1e-12)


def test_threads_do_not_change_the_bits():
    one, two = (
        fe.iw_elbo_and_grad(MODEL, FAMILIES["lowrank"], k=11, draws=50_000, seed=3, threads=n) for n in (1, 2)
    )
    assert one[0] == two[0] and np.array_equal(flatten_gradient(one[1]), flatten_gradient(two[1]))


def test_draws_of_zero_density_count_as_zero_weights():
    model = fe.from_gradient(lambda z: (0.0 if z[0] > 0 else -np.inf, np.zeros(1)), 1)
    q = fe.MeanField([0.0], [1.0])
    assert_matches_reference(model, q, k=2, alpha=0, noise=[[1.0], [-1.0]])
    assert fe.iw_elbo(model, q, k=2, noise=[[-2.0], [-1.0]]).value == -np.inf


@pytest.mark.parametrize("call", [fe.iw_elbo, fe.iw_elbo_and_grad])
@pytest.mark.parametrize("k", [2, 500])
@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
def test_a_non_finite_density_raises(call, k, non_finite_value):
    model = fe.from_gradient(lambda z: (non_finite_value if z[0] > 1 else 0.0, np.zeros(1)), 1)
    with pytest.raises(fe.ModelError, match="log density is"):
        call(model, fe.MeanField([0.0], [1.0]), k=k, draws=500, seed=0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"k": 0}, "k"),
        ({"k": 2.5}, "k"),
        ({"k": 10**30}, "draws"),
        ({"alpha": -1}, "chi_square_bound"),
        ({"alpha": np.nan}, "alpha"),
        ({"alpha": "half"}, "alpha"),
        ({"k": 2, "noise": np.zeros((3, 3))}, "multiple of k"),
    ],
)
def test_invalid_arguments_are_named(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fe.renyi_bound(MODEL, FAMILIES["meanfield"], **arguments)
