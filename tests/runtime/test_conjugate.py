"""ELBO + KL = log p(x), on models whose posterior and evidence have closed forms."""

import numpy as np
import pytest
from gaussian_density import FAMILIES, flatten_gradient, get_scale_matrix
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference

RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 3)) + 0.5
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=12)
PRIOR_SD, NOISE_SD = 2.0, 0.7
PRECISION = X.T @ X / NOISE_SD**2 + np.eye(3) / PRIOR_SD**2
MEAN = np.linalg.solve(PRECISION, X.T @ Y / NOISE_SD**2)
LOG_EVIDENCE = stats.multivariate_normal(cov=PRIOR_SD**2 * X @ X.T + NOISE_SD**2 * np.eye(12)).logpdf(Y)


def regression_model(x, y):
    with fe.plate("feature", x.shape[1]):
        beta = fe.sample("beta", dist.Normal(0, PRIOR_SD))
    fe.sample("y", dist.Normal(x @ beta, NOISE_SD), obs=y)


def poisson_model(y):
    rate = fe.sample("rate", dist.Gamma(2.0, 0.5))
    fe.sample("y", dist.Poisson(rate), obs=y)


def normal_model(y):
    fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 1), obs=y)


@pytest.fixture(scope="module")
def model():
    return fe.Model(regression_model, X, Y)


def compute_kl_to_posterior(q):
    lower, offset = get_scale_matrix(q), q.loc - MEAN
    ratio = PRECISION @ lower @ lower.T
    return 0.5 * (np.trace(ratio) + offset @ PRECISION @ offset - 3 - np.linalg.slogdet(ratio)[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_elbo_plus_kl_is_the_log_evidence(model, family):
    q = family(3)
    estimate = fe.elbo(model, q, draws=1_000_000, seed=0)
    assert abs(estimate.value + compute_kl_to_posterior(q) - LOG_EVIDENCE) < 4 * estimate.stderr < 0.5


def test_even_the_best_mean_field_stays_below_the_log_evidence(model):
    q = fe.MeanField(MEAN, PRECISION.diagonal() ** -0.5)
    estimate = fe.elbo(model, q, draws=100_000, seed=0)
    assert estimate.value + 4 * estimate.stderr < LOG_EVIDENCE
    assert estimate.value == pytest.approx(LOG_EVIDENCE - compute_kl_to_posterior(q), abs=4 * estimate.stderr)


def test_the_exact_posterior_has_no_gap_and_no_variance(model):
    q = fe.FullRank(MEAN, np.linalg.cholesky(np.linalg.inv(PRECISION)))
    estimate, gradient = fe.elbo_and_grad(model, q, draws=5, seed=0)
    assert estimate.value == pytest.approx(LOG_EVIDENCE, abs=1e-11)
    assert estimate.stderr < 1e-12
    np.testing.assert_allclose(flatten_gradient(gradient), 0, atol=1e-11)


def test_a_model_with_no_latents_gives_its_likelihood():
    model = fe.Model(lambda: fe.sample("y", dist.Normal(0, 1), obs=1.0))
    for q in fe.MeanField([], []), fe.FullRank([], np.zeros((0, 0))):
        estimate, gradient = fe.elbo_and_grad(model, q, seed=0)
        assert (estimate.value, estimate.stderr) == pytest.approx((stats.norm.logpdf(1), 0))
        assert flatten_gradient(gradient).size == 0


def test_unit_model_at_its_posterior():
    q = fe.MeanField([0.5], [np.sqrt(0.5)])
    estimate, gradient = fe.elbo_and_grad(fe.Model(normal_model, 1.0), q, draws=7, seed=0, estimator="stl")
    assert (estimate.value, estimate.stderr) == pytest.approx((-1.515512, 0), abs=1e-6)
    np.testing.assert_allclose(flatten_gradient(gradient), 0, atol=1e-14)


@pytest.mark.parametrize("estimator", ["entropy", "stl"])
def test_a_constrained_latent_has_an_unbiased_value_and_gradient(estimator):
    y, loc, scale = np.array([3, 0, 5, 2]), 0.7, 0.4
    shape, rate, mean = 2 + y.sum(), 0.5 + len(y), np.exp(loc + scale**2 / 2)
    constant = 2 * np.log(0.5) - special.gammaln(y + 1).sum()
    elbo = constant + shape * loc - rate * mean + stats.norm(scale=scale).entropy()
    exact = [elbo, shape - rate * mean, 1 / scale - rate * mean * scale]

    model, q = fe.Model(poisson_model, y), fe.MeanField([loc], [scale])
    runs = [fe.elbo_and_grad(model, q, draws=11, seed=seed, estimator=estimator) for seed in range(5000)]
    samples = np.array([[estimate.value, *flatten_gradient(gradient)] for estimate, gradient in runs])
    assert np.all(np.abs(samples.mean(axis=0) - exact) < 4 * stats.sem(samples))
    assert samples[:, 0].mean() < constant + special.gammaln(shape) - shape * np.log(rate)


@pytest.mark.parametrize("estimator", ["entropy", "stl"])
@pytest.mark.parametrize("family", FAMILIES)
def test_compiled_kernels_match_the_reference_for_any_number_of_draws(model, family, estimator):
    q = family(3)
    for draws in [*range(1, 35), 1001]:
        noise = np.random.default_rng(draws).normal(size=(draws, 3))
        estimate, gradient = fe.elbo_and_grad(model, q, noise=noise, estimator=estimator)
        expected, expected_gradient = reference.elbo_and_grad(model, q, noise=noise, estimator=estimator)
        assert (estimate.value, estimate.stderr) == pytest.approx(
            (expected.value, expected.stderr), rel=1e-10
        )
        assert fe.elbo(model, q, noise=noise).value == pytest.approx(expected.value, rel=1e-10)
        np.testing.assert_allclose(flatten_gradient(gradient), flatten_gradient(expected_gradient), atol=1e-9)
