import numpy as np
import pytest
from bound_cases import FAMILIES, LOG_EVIDENCE, compute_covariance, compute_exact_renyi, make_gaussian_model

import fastelbo as fe
from fastelbo import reference

parametrize_families = pytest.mark.parametrize("q", FAMILIES.values(), ids=FAMILIES)


@parametrize_families
def test_agrees_with_the_closed_form(q):
    bound = fe.chi_square_bound(make_gaussian_model(), q, draws=400_000, seed=0)
    assert bound.finite and not bound.message and bound.value > LOG_EVIDENCE
    assert abs(bound.value - compute_exact_renyi(q, -1)) < 4 * bound.stderr < 0.01


def test_matches_the_reference():
    model, q = make_gaussian_model(), FAMILIES["fullrank"]
    noise = np.random.default_rng(0).normal(size=(400_000, 3))
    actual = fe.chi_square_bound(model, q, noise=noise).sample_estimate
    expected = reference.chi_square_estimate(model, q, noise=noise)
    assert (actual.value, actual.stderr) == pytest.approx((expected.value, expected.stderr), rel=1e-8)


@parametrize_families
@pytest.mark.parametrize(("ratio", "finite"), [(1.2, True), (2.02, False)])
def test_is_infinite_once_some_variance_is_twice_that_of_q(q, ratio, finite):
    root, direction = np.linalg.cholesky(compute_covariance(q)), np.array([1, -2, 2]) / 3
    model = make_gaussian_model(
        q.mean, root @ (0.9 * np.eye(3) + (ratio - 0.9) * np.outer(direction, direction)) @ root.T
    )
    for seed in range(5):
        bound = fe.chi_square_bound(model, q, seed=seed)
        assert bound.finite == finite and np.isfinite(bound.sample_estimate.value)
        assert finite or "q's tail" in bound.message


def test_finds_an_exponential_tail_that_the_weights_do_not_show():
    model = fe.from_gradient(lambda z: (1000 * np.sum(z - np.exp(z)), 1000 * (1 - np.exp(z))), 1)
    bound = fe.chi_square_bound(model, fe.MeanField([0.0], [0.04]), draws=2000, seed=0)
    assert bound.khat < 0.25 and bound.value == np.inf


def test_an_exact_q_gives_the_evidence():
    bound = fe.chi_square_bound(
        make_gaussian_model(np.ones(3), np.eye(3)), fe.MeanField(np.ones(3), np.ones(3)), seed=0
    )
    assert (bound.value, bound.stderr) == pytest.approx((LOG_EVIDENCE, 0), abs=1e-8)


def test_invalid_input():
    q = fe.MeanField([0.0], [1.0])
    with pytest.raises(ValueError, match="100 draws"):
        fe.chi_square_bound(make_gaussian_model(), FAMILIES["meanfield"], draws=10)
    with pytest.raises(fe.ModelError, match="NaN"):
        fe.chi_square_bound(fe.from_gradient(lambda z: (np.nan, z), 1), q, draws=100)
    assert not fe.chi_square_bound(fe.from_gradient(lambda z: (-np.inf, z), 1), q, draws=100).finite
