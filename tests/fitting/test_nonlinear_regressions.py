"""Nonlinear regressions in raw units and with vague priors, against least squares."""

import math
import warnings

import numpy as np
import pytest
from scipy import optimize, special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.fitting import optimise
from fastelbo.fitting.initialisation.convexity import analyse_density

T = np.linspace(1, 300, 60)
SIGNED, POSITIVE, BOXED = dist.Normal(0, 1000), dist.HalfNormal(1000), dist.Uniform(0, 1000)


def compute_decay(t, a, k, c):
    return a * np.exp(-k * t) + c


def compute_growth(t, top, rate, middle):
    return top * special.expit(rate * (t - middle))


def compute_wave(t, a, k, frequency):
    return a * np.exp(-k * t) * np.sin(frequency * t)


# A curve, its priors, and the values that make its data.
CURVES = {
    "decay of either sign": (compute_decay, SIGNED, [250, 0.02, 40]),
    "positive decay": (compute_decay, POSITIVE, [250, 0.02, 40]),
    "growth": (compute_growth, BOXED, [500, 0.04, 140]),
    "wave": (compute_wave, POSITIVE, [200, 0.01, 0.1]),
}


def make_regression(curve, prior, truth):
    """The model, and the least-squares estimate nearest to the truth."""

    def model(t, y):
        mean = curve(t, *(fe.sample(name, prior) for name in "abc"))
        fe.sample("y", dist.Normal(mean, fe.sample("sd", dist.HalfNormal(100))), obs=y)

    y = np.random.default_rng(0).normal(curve(T, *truth), 6)
    return fe.Model(model, T, y), optimize.curve_fit(curve, T, y, truth)


def assert_finds_estimate(density, model, estimate, covariance, seeds):
    for seed in range(seeds):
        outcome = optimise(density, seed=seed)
        values = model.constrain(outcome.q.mean)
        assert outcome.converged
        assert (np.abs([values[name] for name in "abc"] - estimate) < 0.3 * np.diag(covariance) ** 0.5).all()


@pytest.mark.parametrize("name", CURVES)
def test_a_curve_with_vague_priors_is_fitted_by_least_squares(name):
    model, truth = make_regression(*CURVES[name])
    assert_finds_estimate(model, model, *truth, seeds=4)


def test_an_opaque_curve_leaves_its_plateau():
    model, truth = make_regression(*CURVES["positive decay"])
    assert_finds_estimate(
        fe.from_gradient(model._target(True, False), 4, batched=True), model, *truth, seeds=3
    )


def test_newton_multistart_continues_after_an_overflow_error():
    largest = []

    def density(z):  # two independent log-gamma variables, which look like a plateau
        largest.append(z.max())
        rates = np.array([math.exp(x) for x in z])
        return 20 * np.sum(z - rates), 20 * (1 - rates)

    outcome = optimise(fe.from_gradient(density, 2), seed=0)
    assert outcome.converged and max(largest) > 710
    np.testing.assert_allclose(outcome.q.mean, special.digamma(20) - np.log(20), atol=0.01)


@pytest.mark.parametrize("pooling", [True, False])
def test_each_group_gets_its_own_rate(pooling):
    def model(t, y):
        prior = dist.LogNormal(np.log(fe.sample("centre", POSITIVE)), 0.3) if pooling else POSITIVE
        rates = fe.sample("rates", prior.expand([40, 1]))
        mean = compute_decay(t, fe.sample("a", POSITIVE), rates, fe.sample("c", SIGNED))
        fe.sample("y", dist.Normal(mean, fe.sample("sd", dist.HalfNormal(100))), obs=y)

    rng, t = np.random.default_rng(0), np.linspace(0, 300, 10)
    rates = rng.lognormal(np.log(0.02), 0.3, (40, 1))
    hierarchy = fe.Model(model, t, rng.normal(compute_decay(t, 250, rates, 40), 3))
    outcome = optimise(hierarchy, seed=0)
    assert outcome.converged
    np.testing.assert_allclose(hierarchy.constrain(outcome.q.mean)["rates"], rates, rtol=0.15)


X = np.random.default_rng(0).normal(size=(60, 3))
LIKELIHOODS = {
    "saturation": (lambda b: dist.Normal(b[0] * T / (b[1] + T), 1), True),
    "power law of counts": (lambda b: dist.Poisson(np.exp(b[0]) * T ** b[1] + 1), True),
    "linear": (lambda b: dist.StudentT(4, X @ b, np.exp(b[0])), False),
    "poisson": (lambda b: dist.Poisson(np.exp(b[0] * T)), False),
    "gamma": (lambda b: dist.Gamma(2, 2 / np.exp(X @ b)), None),
    "beta": (lambda b: dist.Beta(np.exp(b[2]) * special.expit(b[0] + b[1] * T), 1), None),
    "log link": (lambda b: dist.Normal(np.exp(b[0] + b[1] * T), 1), None),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_nonlinear_regression_is_distinguished_from_a_link(name):
    likelihood, expected = LIKELIHOODS[name]
    model = fe.Model(lambda: fe.sample("y", likelihood(fe.sample("b", SIGNED.expand([3]))), obs=np.ones(60)))
    assert analyse_density(model).is_nonlinear_regression is expected


@pytest.mark.parametrize("error", [ValueError, RuntimeError, AssertionError, IndexError, None])
def test_a_function_may_raise_or_warn_far_from_the_posterior(error):
    def density(z):
        if np.abs(z).max() > 30:
            if error:
                raise error("out of range")
            warnings.warn("out of range", stacklevel=1)
        return -z @ z / 2, -z

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        outcome = optimise(fe.from_gradient(density, 2), seed=0)
        assert warnings.filters == filters
    assert outcome.converged and not caught
    np.testing.assert_allclose([outcome.q.mean, outcome.q.sd - 1], 0, atol=1e-3)


def test_the_callback_runs_during_newton_multistart():
    counts = []
    optimise(make_regression(*CURVES["wave"])[0], seed=0, callback=lambda step: counts.append(step.gradients))
    assert np.diff(counts).max() < 1000


def test_pooled_amplitudes_avoid_their_funnel():
    def model(t, y):
        prior = dist.Normal(fe.sample("centre", SIGNED), fe.sample("spread", dist.HalfNormal(100)))
        mean = compute_decay(
            t, fe.sample("a", prior.expand([100, 1])), fe.sample("k", POSITIVE), fe.sample("c", SIGNED)
        )
        fe.sample("y", dist.Normal(mean, fe.sample("sd", dist.HalfNormal(100))), obs=y)

    rng, t = np.random.default_rng(0), np.linspace(0, 300, 10)
    hierarchy = fe.Model(model, t, rng.normal(compute_decay(t, rng.normal(250, 40, (100, 1)), 0.02, 40), 5))
    for seed in range(4):
        assert hierarchy.constrain(optimise(hierarchy, seed=seed).q.mean)["k"] == pytest.approx(
            0.02, rel=0.05
        )


def test_a_gaussian_process_finds_a_length_far_below_its_prior():
    def kernel(length, height, noise):
        return height**2 * np.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + noise**2 * np.eye(30)

    def model(y):
        covariance = kernel(*(fe.sample(name, POSITIVE) for name in ("length", "height", "noise")))
        fe.sample("y", dist.MultivariateNormal(np.zeros(30), covariance), obs=y)

    x = np.linspace(0, 0.1, 30)
    process = fe.Model(
        model, np.linalg.cholesky(kernel(0.01, 50, 3)) @ np.random.default_rng(0).normal(size=30)
    )
    for seed in range(2):
        assert process.constrain(optimise(process, seed=seed).q.mean)["length"] == pytest.approx(
            0.01, rel=0.4
        )


def test_orthogonal_latents_of_many_rows_are_not_on_a_plateau():
    def density(z):  # a normal sample's mean and log SD, from its moments
        rows, precision = 1e8, np.exp(-2 * z[1])
        squares = (1 + z[0] ** 2) * precision
        return -rows * (z[1] + squares / 2), rows * np.array([-z[0] * precision, squares - 1])

    assert optimise(fe.from_gradient(density, 2), seed=0).gradient_evaluations < 1000
