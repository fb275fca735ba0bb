"""Predictive draws and pointwise log likelihoods against closed forms."""

import copy

import numpy as np
import pytest
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist

N = 4000


def hierarchy(x, y=None):
    scale = fe.sample("scale", dist.LogNormal(0, 0.25))
    with fe.plate("row", len(x)):
        mean = fe.deterministic("mean", x + fe.sample("effect", dist.Normal(0, scale)))
        fe.sample("y", dist.Normal(mean, 0.5), obs=y)


def logistic(x, y=None):
    fe.sample("y", dist.Bernoulli(logits=fe.sample("slope", dist.Normal(0, 1)) * x), obs=y)


def test_prior_draws_follow_the_hierarchy():
    draws = fe.Model(hierarchy, [0.0, 5.0], [9.0, 9.0]).prior_predictive(N, seed=0)
    assert list(draws) == ["scale", "effect", "mean", "y"]
    np.testing.assert_allclose(draws["mean"], draws["effect"] + [0, 5])
    standard = (
        np.log(draws["scale"]) / 0.25,
        draws["effect"] / draws["scale"][:, None],
        (draws["y"] - draws["mean"]) / 0.5,
    )
    assert all(stats.kstest(x.ravel(), "norm").pvalue > 1e-3 for x in standard)


def test_the_same_seed_gives_the_same_draws():
    model = fe.Model(hierarchy, [0.0, 5.0])
    first, again, other = (model.prior_predictive(3, seed=seed)["y"] for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()


def test_discrete_outcomes_are_predicted_for_new_rows():
    x = np.array([-1.0, 0.0, 2.0])
    model = fe.Model(logistic, [1.0], [1]).with_data(x)
    y = model.posterior_predictive({"slope": np.repeat([1.0, -1.0], N)}, seed=0)["y"]
    assert (y.shape, y.dtype.kind) == ((2 * N, 3), "i")
    np.testing.assert_allclose(y.reshape(2, N, 3).mean(axis=1), special.expit([x, -x]), atol=0.03)


def test_latents_that_the_draws_lack_come_from_their_priors():
    draws = fe.Model(hierarchy, np.zeros(3)).posterior_predictive(
        {"scale": np.full((2, N // 2), 7.0)}, seed=0
    )
    assert draws["y"].shape == (2, N // 2, 3)
    assert draws["effect"].std() == pytest.approx(7, rel=0.03)


FAMILIES = {
    "multivariate": lambda z: dist.MultivariateNormal(
        z * np.ones(2), scale_tril=np.array([[1, 0], [z, 1]]) / 1e3
    ),
    "expanded": lambda z: dist.Normal(z, 1e-3).expand([3, 2]).to_event(1),
    "masked": lambda z: dist.Normal(z, 1e-3).mask(np.array([True, False])),
    "bounded": lambda z: dist.Uniform(z - 1e-3, z + np.full(3, 1e-3)),
    "folded": lambda z: dist.FoldedDistribution(dist.Normal(-z, np.full(2, 1e-3))),
    "categorical": lambda z: dist.Categorical(logits=-1e3 * (np.arange(4) - z) ** 2).expand([2]),
    "mixture": lambda z: dist.MixtureSameFamily(
        dist.Categorical(np.ones(2) / 2), dist.Normal(z * np.ones((3, 2)), 1e-3)
    ),
    "transformed": lambda z: dist.TransformedDistribution(
        dist.Normal(np.zeros(2), 1e-3), dist.transforms.AffineTransform(z, 1.0)
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_draw_uses_its_own_parameters(family):
    model = fe.Model(lambda make: fe.sample("y", make(fe.sample("z", dist.Normal(0, 1)))), FAMILIES[family])
    y = model.posterior_predictive({"z": [1.0, 3.0, 2.0]}, seed=0)["y"]
    assert y.shape == (3, *model.sites["y"].shape)
    np.testing.assert_allclose(y.T - [1, 3, 2], 0, atol=0.03)


def test_draws_on_the_boundary_of_the_support():
    model = fe.Model(lambda: fe.sample("y", dist.Binomial(5, fe.sample("p", dist.Beta(1, 1))), obs=5))
    assert model.posterior_predictive({"p": [0.0, 1.0]}, seed=0)["y"].tolist() == [0, 5]
    assert model.log_likelihood({"p": [0.0, 1.0]})["y"].tolist() == pytest.approx([-5 * 746, 0])


def test_log_likelihood_has_one_term_a_row():
    model = fe.Model(hierarchy, [0.0, 5.0, 1.0], np.ma.array([1.0, 4.0, 0.0], mask=[0, 0, 1]))
    draws = model.constrain(np.random.default_rng(0).normal(size=(7, model.dim)))
    expected = stats.norm.logpdf([1, 4, 0], draws["mean"], 0.5) * [1, 1, 0]
    np.testing.assert_allclose(model.log_likelihood(draws)["y"], expected)
    assert np.isfinite(model.posterior_predictive(draws, seed=0)["y"]).all()


def test_rows_without_covariates_are_predicted_as_nan():
    model = fe.Model(logistic, [50.0, np.nan], np.ma.array([1, 0], mask=[0, 1]))
    np.testing.assert_array_equal(
        model.posterior_predictive({"slope": [1, -1]}, seed=0)["y"], [[1, np.nan], [0, np.nan]]
    )


def test_impossible_requests_are_refused():
    with pytest.raises(fe.ModelError, match="'z'"):
        fe.from_log_density(lambda z: -z @ z, 2).prior_predictive(5)
    with pytest.raises(fe.ModelError, match="no value is given for the latent site 'effect'"):
        fe.Model(hierarchy, [0.0], [0.0]).log_likelihood({"scale": [1.0]})
    with pytest.raises(fe.LimitError, match="fewer draws"):
        fe.Model(hierarchy, np.zeros(1000)).prior_predictive(10**8)


def test_draws_are_not_used_with_params_that_were_never_fitted():
    def shifted(y):
        fe.sample("y", dist.Normal(fe.param("shift", 0.0) + fe.sample("z", dist.Normal(0, 1)), 1), obs=y)

    model, draws = fe.Model(shifted, [5.0]), {"z": [0.0]}
    for unfitted in model, model.with_data([6.0]), copy.copy(model):
        for use in unfitted.posterior_predictive, unfitted.log_likelihood, unfitted.discrete_probabilities:
            with pytest.raises(fe.ModelError, match=r"'shift' still has its initial value.*fit\.model"):
                use(draws)
    fitted = copy.copy(model.with_params({"shift": 5.0}).with_data([6.0]))
    assert fitted.log_likelihood(draws)["y"].item() == pytest.approx(stats.norm.logpdf(1))


def test_draws_for_other_groups_say_how_to_predict_new_ones():
    model = fe.Model(lambda: fe.sample("z", dist.Normal(np.zeros(3), 1)))
    with pytest.raises(fe.ModelError, match="leave it out to draw it from its prior"):
        model.posterior_predictive({"z": np.zeros((10, 2))})
