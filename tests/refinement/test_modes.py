"""Several modes: the search from the prior, their weights, and relabellings."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.fitting import optimise


def advance_populations(state, rates, step_size=0.1):
    def compute_derivative(s):
        return np.stack([s[0] * (rates[0] - rates[1] * s[1]), s[1] * (rates[3] * s[0] - rates[2])])

    return state + step_size * compute_derivative(state + step_size / 2 * compute_derivative(state))


def predator_prey(y):
    rates = fe.sample("rates", dist.LogNormal(np.zeros(4), 1.0))
    _, path = fe.scan(lambda state, _: (advance_populations(state, rates),) * 2, np.ones(2), None, length=100)
    fe.sample("y", dist.Normal(path, fe.sample("sigma", dist.HalfNormal(1.0))), obs=y)


def test_a_predator_prey_model_reaches_its_main_mode():
    rates, path = np.array([1.5, 1.0, 3.0, 1.0]), [np.ones(2)]
    for _ in range(100):
        path.append(advance_populations(path[-1], rates))
    model = fe.Model(predator_prey, np.random.default_rng(0).normal(path[1:], 0.5))
    for seed in range(4):
        assert model.constrain(optimise(model, seed=seed).q.mean)["rates"] == pytest.approx(rates, rel=0.2)


def compute_concentrations(log_parameters, times):
    absorption, elimination, volume = (np.exp(log_parameters[:, k : k + 1]) for k in range(3))
    decay = np.exp(-elimination * times) - np.exp(-absorption * times)
    return 320 / volume * absorption / (absorption - elimination) * decay


def pharmacokinetics(times, y):
    mean = fe.sample("mean", dist.Normal(np.log([1.0, 0.2, 30.0]), 0.7))
    scale = fe.sample("scale", dist.HalfNormal(np.full(3, 0.5)))
    effects = fe.sample("effects", dist.Normal(np.zeros((len(y), 3)), 1))
    sigma = fe.sample("sigma", dist.HalfNormal(1.0))
    fe.sample("y", dist.Normal(compute_concentrations(mean + scale * effects, times), sigma), obs=y)


def test_a_pharmacokinetic_model_avoids_the_flip_flop_mode():
    rng, times = np.random.default_rng(0), np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    truth = np.log([1.5, 0.09, 32])
    y = rng.normal(compute_concentrations(rng.normal(truth, [0.5, 0.25, 0.15], (12, 3)), times), 0.6)
    model = fe.Model(pharmacokinetics, times, y)
    for seed in range(4):
        assert optimise(model, seed=seed).q.mean[:3] == pytest.approx(truth, abs=0.4)


def robust_mean(y):
    fe.sample("y", dist.StudentT(4, fe.sample("m", dist.Normal(0, 1000)), 1), obs=y)


@pytest.mark.parametrize("second_spread", [1.5, 1.7])
def test_two_modes_are_weighted_by_their_masses(second_spread):
    y = np.r_[100 + np.linspace(-1.5, 1.5, 10), 130 + np.linspace(-second_spread, second_spread, 10)]
    grid = np.linspace(80, 150, 7001)
    log_density = stats.t(4).logpdf(y - grid[:, None]).sum(axis=1) + stats.norm(0, 1000).logpdf(grid)
    upper_mass = special.softmax(log_density)[grid > 115].sum()
    model = fe.Model(robust_mean, y)
    fit = fe.fit(model, seed=0)
    assert not fit.verdict and fit.correction.method == "multimodal hmc"
    for result in fit, fe.refine(model, fit, seed=0, starts=1), fe.refine(model, fit.q, seed=0):
        assert np.mean(result.sample(6000, seed=0)["m"] > 115) == pytest.approx(upper_mass, abs=0.03)
    actual = fe.evidence(model, fit, seed=0, starts=1).log_evidence
    assert actual.value == pytest.approx(special.logsumexp(log_density) + np.log(0.01), abs=0.03)


def test_the_mass_between_overlapping_modes_is_counted_once():
    def overlapping():
        weights = dist.Categorical(probs=[0.7, 0.3])
        fe.sample(
            "x", dist.MixtureSameFamily(weights, dist.Normal(np.array([-3.0, 2.0]), np.array([1, 0.4])))
        )

    model = fe.Model(overlapping)
    fit = fe.fit(model, seed=0, starts=8)
    expected = 0.7 * stats.norm.sf(3) + 0.3
    assert np.mean(fit.sample(4000, seed=0)["x"] > 0) == pytest.approx(expected, abs=0.04)
    assert fe.evidence(model, fit, seed=0).log_evidence.value == pytest.approx(0, abs=0.05)


def mixture(y, component_count, has_axis):
    if has_axis:
        means = fe.sample("means", dist.Normal(np.zeros(component_count), 10))
    else:
        means = np.stack([fe.sample(f"mean_{k}", dist.Normal(0, 10)) for k in range(component_count)])
        fe.deterministic("means", means)
    weights = dist.Categorical(logits=np.zeros(component_count))
    fe.sample("y", dist.MixtureSameFamily(weights, dist.Normal(means, 1)), obs=y)


@pytest.mark.parametrize(("component_count", "has_axis"), [(2, True), (3, True), (2, False)])
def test_relabellings_are_one_mode_in_the_draws_and_all_count_in_the_evidence(component_count, has_axis):
    clusters = np.random.default_rng(0).normal([-12, 12, 0][:component_count], 1, (20, component_count)).T
    model = fe.Model(mixture, clusters.ravel(), component_count, has_axis)
    fit = fe.fit(model, seed=0)
    for result in fit, fe.refine(model, fit, seed=0):
        assert result.converged and result.summary()["means"].sd == pytest.approx(20**-0.5, rel=0.15)
    one_labelling = stats.multivariate_normal(cov=np.eye(20) + 100).logpdf(clusters).sum()
    expected = one_labelling - clusters.size * np.log(component_count) + special.gammaln(component_count + 1)
    result = fe.evidence(model, fit, seed=0)
    assert result.reliable and result.log_evidence.value == pytest.approx(expected, abs=0.05)


def test_modes_that_differ_in_sign_are_not_a_relabelling():
    model = fe.Model(
        lambda: fe.sample("y", dist.Normal(fe.sample("x", dist.Normal(0.2, 2)) ** 2, 0.5), obs=9.0)
    )

    def compute_density(x):
        return stats.norm(0.2, 2).pdf(x) * stats.norm(x**2, 0.5).pdf(9)

    negative, positive = (integrate.quad(compute_density, low, low + 2)[0] for low in (-4, 2))
    draws = fe.fit(model, seed=0).sample(4000, seed=0)["x"]
    assert np.mean(draws > 0) == pytest.approx(positive / (positive + negative), abs=0.03)
