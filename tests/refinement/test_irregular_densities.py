"""Densities with jumps, angles, supports that depend on the latents, and very heavy tails."""

import functools
import warnings

import numpy as np
import pytest
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist


def list_results(model, seed=0):
    """Return the fit and its refinement, and the log evidence."""
    fit = fe.fit(model, seed=seed)
    assert fit.converged and not fit.verdict
    return (fit, fe.refine(model, fit, seed=seed)), fe.evidence(model, fit, seed=seed).log_evidence.value


def test_a_step_in_the_mean():
    def step(y):
        fe.sample("y", dist.Normal(np.where(fe.sample("k", dist.Normal(0, 1)) > 0, 1.0, 0.0), 1), obs=y)

    results, log_evidence = list_results(fe.Model(step, np.ones(10)))
    for result in results:
        assert result.summary()["k"].mean == pytest.approx(np.tanh(2.5) * np.sqrt(2 / np.pi), abs=0.06)
    assert log_evidence == pytest.approx(10 * stats.norm.logpdf(0) + np.log((1 + np.exp(-5)) / 2), abs=0.08)


@pytest.mark.parametrize("shift", [1.0, 6.0])
def test_a_change_point_with_unknown_levels(shift):
    times = np.arange(60)
    y = np.random.default_rng(1).normal(np.where(times < 41, 0, shift))

    def change_point():
        tau, levels = fe.sample("tau", dist.Uniform(0, 59)), fe.sample("levels", dist.Normal(np.zeros(2), 5))
        fe.sample("y", dist.Normal(np.where(times < tau, levels[0], levels[1]), 1), obs=y)

    def compute_log_marginal(part):
        return stats.multivariate_normal(cov=np.eye(len(part)) + 25).logpdf(part)

    log_masses = np.array([compute_log_marginal(y[:k]) + compute_log_marginal(y[k:]) for k in range(1, 60)])
    results, log_evidence = list_results(fe.Model(change_point))
    for result in results:
        counts = np.bincount(result.sample(4000, seed=0)["tau"].astype(int), minlength=59)
        assert np.abs(np.cumsum(counts / 4000 - special.softmax(log_masses))).max() < 0.05
    assert log_evidence == pytest.approx(special.logsumexp(log_masses) - np.log(59), abs=0.12)


def scan_with_step(x):
    return fe.scan(lambda total, t: (total + np.where(t < x, 0.3, 0.0), total), 0.0, np.arange(-2.0, 3.0))[0]


def make_regression(transform):
    return fe.Model(
        lambda: fe.sample("y", dist.Normal(transform(fe.sample("x", dist.Normal(0, 2))), 1), obs=0.7)
    )


@pytest.mark.parametrize(
    "transform",
    [np.floor, np.sign, lambda x: x % 1.5, lambda x: np.exp(x) + 0.01 * (x > 0.3), scan_with_step],
)
def test_a_gradient_across_a_jump_warns_by_name(transform):
    for estimate in fe.elbo_and_grad, functools.partial(fe.iw_elbo_and_grad, k=4):
        with pytest.warns(RuntimeWarning, match="jumps in 'x'") as caught:
            estimate(make_regression(transform), fe.MeanField([0.0], [1.0]), seed=0)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: np.where(x > 0.5, 40 * (x - 0.5), 0.0),
        lambda x: np.where(np.abs(x) < 1, x**2 / 2, np.abs(x) - 0.5),
        lambda x: np.sign(x) * np.sqrt(np.abs(x)),
        lambda x: np.where(x > 0, x + np.log1p(np.exp(-np.abs(x))), np.log1p(np.exp(-np.abs(x)))),
        lambda x: np.cos(x % (2 * np.pi)),
    ],
)
def test_a_continuous_selection_does_not_warn(transform):
    model, q = make_regression(transform), fe.MeanField([0.0], [1.0])
    with warnings.catch_warnings(action="error"):
        assert np.isfinite(fe.elbo_and_grad(model, q, seed=0)[1].loc).all()


def test_an_uncorrected_fit_names_the_jump():
    assert "jumps in 'x'" in fe.fit(make_regression(np.sign), seed=0, correct=False).verdict


def test_a_jump_in_a_function_without_a_graph():
    model = fe.from_gradient(lambda z: (-0.5 * z @ z - 5.0 * (z[0] < 0), -z), 1)
    refined = fe.refine(model, fe.MeanField([0.0], [1.0]), seed=0, starts=1)
    assert refined.converged and refined.points.mean() == pytest.approx(0.787, abs=0.07)


@pytest.mark.parametrize(("loc", "concentration"), [(np.pi, 10.0), (3.1, 400.0), (-2.0, 0.5)])
def test_an_angle_across_the_cut(loc, concentration):
    results, log_evidence = list_results(
        fe.Model(lambda: fe.sample("angle", dist.VonMises(loc, concentration)))
    )
    for result in results:
        offsets = np.angle(np.exp(1j * (result.sample(4000, seed=0)["angle"] - loc)))
        assert stats.kstest(offsets, stats.vonmises(concentration).cdf).statistic < 0.05
    assert log_evidence == pytest.approx(0, abs=0.15)  # three standard errors


def test_a_support_that_depends_on_the_latents():
    y = stats.genextreme(0.25, 10, 3).rvs(60, random_state=2)

    def maxima():
        mu, sigma = fe.sample("mu", dist.Normal(0, 100)), fe.sample("sigma", dist.HalfNormal(30))
        xi = fe.sample("xi", dist.Normal(0, 0.5))
        t = 1 + xi * (y - mu) / sigma
        fe.factor("y", np.where(t > 0, -np.log(sigma) - (1 + 1 / xi) * np.log(t) - t ** (-1 / xi), -np.inf))

    axes = np.linspace(7, 12, 30), np.linspace(1.4, 4.6, 30), np.linspace(-0.5, 0.35, 30)
    mu, sigma, xi = np.meshgrid(*axes)
    log_density = stats.genextreme.logpdf(y[:, None, None, None], -xi, mu, sigma).sum(axis=0)
    log_density += (
        stats.norm.logpdf(mu, 0, 100) + stats.halfnorm.logpdf(sigma, 0, 30) + stats.norm.logpdf(xi, 0, 0.5)
    )
    weights = special.softmax(log_density)
    mean = np.sum(weights * xi)
    results, log_evidence = list_results(fe.Model(maxima))
    for result in results:
        actual = result.summary()["xi"]
        assert (actual.mean, actual.sd) == pytest.approx(
            (mean, np.sum(weights * (xi - mean) ** 2) ** 0.5), abs=0.01
        )
    log_volume = sum(np.log(axis[1] - axis[0]) for axis in axes)
    assert log_evidence == pytest.approx(special.logsumexp(log_density) + log_volume, abs=0.06)


def test_the_evidence_of_a_density_without_a_mean_has_an_accurate_error():
    model = fe.Model(lambda: fe.sample("x", dist.StudentT(0.5, 0, 1)))
    q = fe.fit(model, seed=0, correct=False).q
    results = [fe.evidence(model, q, seed=seed, starts=1) for seed in range(4)]
    scores = np.array([result.log_evidence.value / result.log_evidence.stderr for result in results])
    assert all(result.reliable for result in results) and np.sqrt(np.mean(scores**2)) < 1.8
