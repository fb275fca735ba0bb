"""Distributions with a point mass: as likelihoods, as latents, in guides and under obs_mask."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo.distributions import transforms

WEIGHTS = dist.Categorical([0.25, 0.75])
SPIKE_AND_SLAB = dist.ZeroInflatedDistribution(dist.Normal(0.0, 3.0), gate=0.9)
HURDLE = dist.HurdleGamma(0.4, 3.0, 2.0)
GAMMA = stats.gamma(3.0, scale=0.5)


class Case(NamedTuple):
    """A distribution, its true point masses by location, and its weighted continuous SciPy components."""

    distribution: dist.Distribution
    masses: dict
    components: list

    def compute_density(self, x):
        return sum(weight * component.pdf(x) for weight, component in self.components)

    def compute_cdf(self, x):
        masses = sum(weight * (location <= x) for location, weight in self.masses.items())
        return masses + sum(weight * component.cdf(x) for weight, component in self.components)


def make_truncated_case(low, high):
    mass, slab = 0.9 * (low <= 0 <= high), 0.1 * np.diff(stats.norm.cdf([low, high], 0, 3))[0]
    return Case(
        dist.TruncatedDistribution(SPIKE_AND_SLAB, low, high),
        {0.0: mass / (mass + slab)} if mass else {},
        [(slab / (mass + slab), stats.truncnorm(low / 3, high / 3, 0, 3))],
    )


def transform_affine(base, loc, scale):
    return dist.TransformedDistribution(base, transforms.AffineTransform(loc, scale))


CASES = {
    "zero-inflated": Case(SPIKE_AND_SLAB, {0.0: 0.9}, [(0.1, stats.norm(0, 3))]),
    "hurdle": Case(HURDLE, {0.0: 0.4}, [(0.6, GAMMA)]),
    "gate logits": Case(
        dist.HurdleDistribution(dist.Uniform(1.0, 2.0), gate_logits=np.log(3)),
        {0.0: 0.75},
        [(0.25, stats.uniform(1, 1))],
    ),
    "nested": Case(
        dist.ZeroInflatedDistribution(SPIKE_AND_SLAB, gate=0.5), {0.0: 0.95}, [(0.05, stats.norm(0, 3))]
    ),
    "transformed": Case(transform_affine(HURDLE, 1.0, 2.0), {1.0: 0.4}, [(0.6, stats.gamma(3.0, 1.0))]),
    "zero-one-inflated": Case(
        dist.HurdleDistribution(
            transform_affine(dist.HurdleDistribution(dist.Beta(2.0, 3.0), gate=0.5), 1.0, -1.0), gate=0.2
        ),
        {0.0: 0.2, 1.0: 0.4},
        [(0.4, stats.beta(3, 2))],
    ),
    "folded": Case(dist.FoldedDistribution(SPIKE_AND_SLAB), {0.0: 0.9}, [(0.1, stats.halfnorm(0, 3))]),
    "truncated around the mass": make_truncated_case(-1.0, 2.0),
    "truncated at the mass": make_truncated_case(0.0, 2.0),
    "truncated above the mass": make_truncated_case(0.5, 2.0),
    "general mixture": Case(
        dist.Mixture(WEIGHTS, [HURDLE, dist.Normal(0.5, 1.0)]),
        {0.0: 0.1},
        [(0.15, GAMMA), (0.75, stats.norm(0.5, 1))],
    ),
    "mixture with one location": Case(
        dist.Mixture(WEIGHTS, dist.HurdleGamma([0.4, 0.2], 3.0, [2.0, 1.0])),
        {0.0: 0.25},
        [(0.15, GAMMA), (0.6, stats.gamma(3.0))],
    ),
    "mixture with two locations": Case(
        dist.Mixture(WEIGHTS, transform_affine(SPIKE_AND_SLAB, np.array([0.0, 1.0]), 1.0)),
        {0.0: 0.225, 1.0: 0.675},
        [(0.025, stats.norm(0, 3)), (0.075, stats.norm(1, 3))],
    ),
}
parametrise_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def observe_with_noise(prior, y):
    fe.sample("y", dist.Normal(fe.sample("x", prior), 1.0), obs=y)


@parametrise_cases
def test_log_prob_and_cdf_match_scipy(case):
    values = np.array([-0.7, 0.0, 0.3, 0.8, 1.0, 1.6, 2.5])
    expected = [case.masses.get(x, case.compute_density(x)) for x in values]
    assert_allclose(np.exp(case.distribution.log_prob(values)), expected, rtol=1e-10)
    assert_allclose(case.distribution.cdf(values), case.compute_cdf(values), atol=1e-12)
    assert_allclose(np.exp(case.distribution.log_survival(values)), 1 - case.compute_cdf(values), atol=1e-12)


@parametrise_cases
def test_draws_have_the_point_masses(case):
    model = fe.Model(observe_with_noise, case.distribution, None)
    for draws in case.distribution.sample(4000, seed=0), model.prior_predictive(4000, seed=0)["x"]:
        for location, weight in case.masses.items():
            assert np.mean(draws == location) == pytest.approx(weight, abs=0.03)
        assert np.mean(draws <= 1.3) == pytest.approx(case.compute_cdf(1.3), abs=0.03)


@parametrise_cases
def test_latent_has_the_exact_evidence(case):
    z = np.linspace(-30, 30, 6001)
    log_densities, gradients = reference.log_density_and_grad(
        fe.Model(observe_with_noise, case.distribution, 1.5), z[:, None]
    )
    expected = sum(weight * stats.norm.pdf(1.5, location) for location, weight in case.masses.items())
    expected += sum(weight * x.expect(stats.norm(1.5).pdf) for weight, x in case.components)
    assert np.trapezoid(np.exp(log_densities), z) == pytest.approx(expected, rel=1e-6)
    assert np.isfinite(gradients).all()


def test_spike_and_slab_posterior_matches_the_closed_form():
    spike, slab = 0.9 * stats.norm.pdf(1.5), 0.1 * stats.norm.pdf(1.5, 0, np.sqrt(10))
    model = fe.Model(observe_with_noise, SPIKE_AND_SLAB, 1.5)
    fit = fe.fit(model, seed=0, progress=False)
    assert fit.summary()["x"].mean == pytest.approx(1.35 * slab / (spike + slab), abs=0.05)
    assert np.mean(fit.sample(4000, seed=0)["x"] == 0) == pytest.approx(spike / (spike + slab), abs=0.04)
    assert fe.evidence(model, fit, seed=0).log_evidence.value == pytest.approx(np.log(spike + slab), abs=0.02)


@pytest.mark.parametrize(
    "prior",
    [
        SPIKE_AND_SLAB.expand([2]),
        SPIKE_AND_SLAB.expand([2]).mask([True, True]).to_event(1),
        transform_affine(SPIKE_AND_SLAB.expand([2]).to_event(1), 0.0, -1.0),
    ],
    ids=["expanded", "independent", "transformed event"],
)
def test_each_element_has_its_own_point_mass(prior):
    y, z = np.array([1.5, -0.5]), np.array([0.7, -2.0])
    likelihoods = 0.9 * stats.norm.pdf(y) + 0.1 * stats.norm.pdf(y, z)
    actual, _ = reference.log_density_and_grad(fe.Model(observe_with_noise, prior, y), z)
    assert actual == pytest.approx(np.sum(np.log(likelihoods) + stats.norm.logpdf(z, 0, 3)))


def test_gates_of_zero_and_one_select_one_part():
    model = fe.Model(observe_with_noise, dist.HurdleLogNormal([0.0, 1.0]), np.ones(2))
    value, gradient = reference.log_density_and_grad(model, [0.0, 0.5])
    assert_allclose([value, *gradient], [stats.norm.logpdf([0.0, 0.5, 0.0, 1.0]).sum(), 0.0, -0.5])


def test_latent_that_underflows_is_not_mistaken_for_the_point_mass():
    model = fe.Model(lambda: fe.sample("x", dist.HurdleLogNormal(0.3)))
    value, gradient = model.log_density_and_grad([-800.0])
    assert_allclose([value, *gradient], [stats.norm.logpdf(-800.0), 800.0], rtol=1e-12)


def test_given_value_is_used_in_predictions():
    model = fe.Model(observe_with_noise, SPIKE_AND_SLAB, 1.5)
    assert model.posterior_predictive({"x": np.full(50, 100.0)}, seed=0)["y"].min() > 90


def test_observed_point_mass_has_no_jacobian():
    def model(y):
        scale = fe.sample("scale", dist.ImproperUniform(dist.constraints.real))
        fe.sample("y", transform_affine(HURDLE, 0.0, np.exp(scale)), obs=y)

    value, gradient = reference.log_density_and_grad(fe.Model(model, np.zeros(5)), [0.7])
    assert_allclose([value, *gradient], [5 * np.log(0.4), 0.0], atol=1e-12)


def test_imputation_does_not_bias_the_gate():
    def model(y):
        gate = fe.sample("gate", dist.Beta(1, 1))
        fe.sample("y", dist.HurdleLogNormal(gate, 0.0, 1.0), obs=y, obs_mask=~np.isnan(y))

    y = np.r_[np.zeros(60), np.linspace(0.5, 2, 40), np.full(50, np.nan)]
    draws = fe.fit(fe.Model(model, y), seed=0, progress=False).sample(4000, seed=0)
    assert_allclose(
        [draws["gate"].mean(), draws["gate"].std()], [61 / 102, stats.beta.std(61, 41)], atol=0.005
    )
    assert np.mean(draws["y_unobserved"] == 0) == pytest.approx(61 / 102, abs=0.01)
    assert_allclose(draws["y"][0], np.r_[y[:100], draws["y_unobserved"][0]])


def test_imputed_covariate_is_summed_over_its_point_mass_in_each_row():
    def model(x, y):
        logits = fe.sample("logit", dist.Normal()) + np.linspace(-1, 1, len(x))
        with fe.plate("row", len(x)):
            prior = dist.HurdleDistribution(dist.LogNormal(), gate_logits=logits)
            fe.sample("y", dist.Normal(fe.sample("x", prior, obs=x, obs_mask=~np.isnan(x)), 1.0), obs=y)

    rng = np.random.default_rng(0)
    x, y, z = np.tile([0.0, np.nan, 1.2], 20), rng.normal(size=60), rng.normal(size=21)
    gates = special.expit(z[0] + np.linspace(-1, 1, 60))
    at_zero = gates * stats.norm.pdf(y)
    imputed = at_zero[1::3] + (1 - gates[1::3]) * stats.norm.pdf(y[1::3], np.exp(z[1:]))
    nonzero = (1 - gates[2::3]) * stats.lognorm.pdf(1.2, 1) * stats.norm.pdf(y[2::3], 1.2)
    expected = np.log([at_zero[::3], imputed, nonzero]).sum() + stats.norm.logpdf(z).sum()
    assert fe.Model(model, x, y).log_density(z) == pytest.approx(expected)


class TemperedHurdle(dist.HurdleDistribution):
    def log_prob(self, value):
        return 0.5 * super().log_prob(value)


UNSUPPORTED_PRIORS = {
    "RightCensoredDistribution": dist.RightCensoredDistribution(dist.Exponential(), [False, True]),
    "LeftCensoredDistribution": dist.Mixture(
        WEIGHTS, dist.LeftCensoredDistribution(dist.Normal(), [False, True])
    ).expand([2]),
    "IntervalCensoredDistribution": dist.IntervalCensoredDistribution(dist.Normal(), [0, 0], 0),
    "MaskedDistribution": HURDLE.mask([True, False]),
    "TransformedDistribution": dist.TransformedDistribution(
        SPIKE_AND_SLAB.expand([2, 2]), transforms.OrderedTransform()
    ),
    "MixtureSameFamily": dist.Mixture(WEIGHTS, SPIKE_AND_SLAB.expand([2, 2, 3]).to_event(1)),
    "TemperedHurdle": TemperedHurdle(dist.Exponential([1.0, 2.0]), gate=0.5),
}


@pytest.mark.parametrize("name", UNSUPPORTED_PRIORS)
def test_unsupported_prior_is_refused_by_name_but_can_be_simulated(name):
    prior = UNSUPPORTED_PRIORS[name]
    model = fe.Model(lambda: fe.sample("x", prior))
    assert model.prior_predictive(3, seed=0)["x"].shape == (3, *prior.shape())
    with pytest.raises(fe.ModelError, match=f"site 'x': {name}"):
        fe.fit(model, seed=0, progress=False)
    with pytest.raises(fe.ModelError, match=f"site 'x': {name}"):
        fe.Model(lambda: fe.sample("x", prior, obs=np.ones(prior.shape()), obs_mask=[False, False]))


def test_discrete_censored_latent_is_refused():
    model = fe.Model(observe_with_noise, dist.RightCensoredDistribution(dist.Binomial(3, 0.5), True), 1.0)
    with pytest.raises(fe.ModelError, match="site 'x': RightCensoredDistribution"):
        model.log_density([])


def test_uncensored_row_can_be_imputed():
    prior = dist.RightCensoredDistribution(dist.Exponential(2.0), [True, False])
    model = fe.Model(lambda: fe.sample("x", prior, obs=[3.0, np.nan], obs_mask=[True, False]))
    assert reference.log_density_and_grad(model, [0.0])[0] == pytest.approx(-6 + np.log(2) - 2)


def test_hurdle_over_a_point_mass_at_zero_is_refused():
    with pytest.raises(fe.ModelError, match="point mass at zero"):
        dist.HurdleDistribution(HURDLE, gate=0.5)


@pytest.mark.parametrize(
    "name, posterior, message",
    [
        ("x", dist.Normal(), "site 'x'.* point mass.* 'x_continuous'"),
        ("x", SPIKE_AND_SLAB, "site 'x'.* cannot draw from ZeroInflatedDistribution"),
        ("x_continuous", transform_affine(SPIKE_AND_SLAB, 0.0, 2.0), "cannot draw from ZeroInflated"),
    ],
)
def test_guide_that_would_lose_a_point_mass_is_refused(name, posterior, message):
    model = fe.Model(observe_with_noise, SPIKE_AND_SLAB, 1.5)
    with pytest.raises(fe.ModelError, match=message):
        fe.elbo(model, fe.Guide(lambda *_: fe.sample(name, posterior)), seed=0)


def test_guide_draws_the_continuous_part():
    model = fe.Model(observe_with_noise, SPIKE_AND_SLAB, 1.5)
    estimate = fe.elbo(
        model, fe.Guide(lambda *_: fe.sample("x_continuous", dist.Normal(0.0, 3.0))), draws=4000, seed=0
    )
    expected = stats.norm(0, 3).expect(
        lambda x: np.log(0.9 * stats.norm.pdf(1.5) + 0.1 * stats.norm.pdf(1.5, x))
    )
    assert estimate.value == pytest.approx(expected, abs=0.01)
