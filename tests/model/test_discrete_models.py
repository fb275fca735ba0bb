"""Models with discrete sites, from fitting to export, and those that are refused."""

import numpy as np
import pytest
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist


def switch(y):
    fe.sample(
        "y", dist.Normal(fe.sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"}), 1), obs=y
    )


def mixture(rows, y, classes=2):
    mu = fe.sample("mu", dist.Normal(np.linspace(-2, 2, classes), 1))
    with fe.plate("row", rows):
        z = fe.sample("z", dist.Categorical(np.full(classes, 1 / classes)))
        fe.sample("y", dist.Normal(fe.deterministic("mean", mu[z]), 1), obs=y)


Y = np.random.default_rng(0).normal(np.repeat([-2.0, 2.0], 100))
START = {"mu": [-1.0, 1.0]}  # the swapped classes are a second, lower mode


@pytest.fixture(scope="module")
def fit():
    return fe.fit(fe.Model(mixture, len(Y), Y), init=START, seed=0, progress=False)


@pytest.fixture(scope="module")
def grid():
    """The posterior of the two means on a grid: its log evidence, mean, and each row's class."""
    axis = np.linspace(-0.8, 0.8, 81)
    low, high = (stats.norm.logpdf(Y, centre + axis[:, None]) for centre in (-2, 2))
    rows = np.logaddexp(low[:, None], high) - np.log(2)
    joint = rows.sum(-1) + stats.norm.logpdf(axis)[:, None] + stats.norm.logpdf(axis)
    weights = special.softmax(joint)
    means = [weights.sum(1) @ axis - 2, weights.sum(0) @ axis + 2]
    return (
        special.logsumexp(joint) + 2 * np.log(0.02),
        means,
        np.tensordot(weights, special.expit(high - low[:, None])),
    )


def test_one_switch_has_its_exact_evidence_and_posterior():
    model = fe.Model(switch, 1.0)
    assert model.log_density([]) == pytest.approx(-1.138009, abs=1e-6)
    assert model.discrete_probabilities({})["z"][1] == pytest.approx(0.622459, abs=1e-6)


def test_a_fitted_mixture_matches_quadrature(fit, grid):
    log_evidence, _, classes = grid
    assert fit.elbo.value == pytest.approx(log_evidence, abs=0.05)
    draws = fit.sample(2000, seed=0)
    np.testing.assert_allclose(fit.model.discrete_probabilities(draws)["z"][:, 1], classes, atol=0.01)
    assert draws["z"].dtype == np.int64
    np.testing.assert_array_equal(draws["mean"], np.take_along_axis(draws["mu"], draws["z"], 1))
    np.testing.assert_array_equal(fit.sample(2000, seed=0)["z"], draws["z"])
    np.testing.assert_allclose(fit.summary()["z"].mean, classes, atol=0.02)
    assert list(fit.model.constrain(fit.q.mean)) == ["mu"]


def test_refined_draws_include_the_classes(fit, grid):
    draws = fe.refine(fit.model, fit, seed=0).sample(2000, seed=0)
    np.testing.assert_allclose(draws["z"].mean(0), grid[2], atol=0.05)


def test_minibatches_reach_the_same_means(fit, grid):
    batched = fe.fit(fit.model, batch_size=50, init=START, seed=0, progress=False)
    np.testing.assert_allclose(batched.q.mean, grid[1], atol=0.03)


def test_predictions_keep_given_classes_and_draw_the_rest(fit):
    draws = fit.sample(500, seed=0)
    same_rows = fit.model.posterior_predictive(draws, seed=0)["y"].mean(0)
    assert np.corrcoef(same_rows, Y)[0, 1] > 0.9
    new_rows = fit.model.with_data(3, None).posterior_predictive({"mu": draws["mu"]}, seed=0)
    assert new_rows["z"].mean() == pytest.approx(0.5, abs=0.05)
    assert np.std(new_rows["y"] - new_rows["mean"]) == pytest.approx(1, abs=0.06)
    assert fit.model.with_data(2, [-5.0, 5.0]).discrete_probabilities(draws)["z"] == pytest.approx(
        np.eye(2), abs=1e-6
    )


def test_arviz_gets_the_classes_and_the_summed_likelihood(fit):
    pytest.importorskip("arviz")
    data = fit.to_arviz(20)
    assert data.posterior["z"].dims == ("chain", "draw", "row")
    each = stats.norm.logpdf(Y, data.posterior["mu"].values[0, ..., None])
    np.testing.assert_allclose(data.log_likelihood["y"][0], special.logsumexp(each, 1) - np.log(2))


def test_a_saved_fit_knows_its_data(fit, tmp_path):
    fit.save(tmp_path / "fit")
    assert fe.load(tmp_path / "fit", fe.Model(mixture, len(Y), Y)).converged
    with pytest.raises(fe.ModelError, match="not of this model"):
        fe.load(tmp_path / "fit", fe.Model(mixture, len(Y), Y + 0.1))


def test_the_kernel_does_not_grow_with_the_support():
    assert fe.Model(mixture, len(Y), Y, 12).source() == fe.Model(mixture, len(Y), Y, 150).source()


def test_masked_observations_leave_the_prior():
    model = fe.Model(mixture, 2, np.ma.masked_invalid([np.nan, 1.0]))
    assert model.discrete_probabilities({"mu": [0.0, 1.0]})["z"][:, 1] == pytest.approx(
        [0.5, 0.622459], abs=1e-6
    )
    assert np.isfinite(model.log_density_and_grad([0.0, 1.0])[1]).all()


def test_an_empty_plate_leaves_the_prior():
    model = fe.Model(mixture, 0, np.zeros(0))
    assert model.log_density([-2.0, 2.0]) == pytest.approx(-np.log(2 * np.pi))
    assert model._compute_site_values(np.zeros((3, 2)), 0)["z"].shape == (3, 0)


def switches(count):
    return fe.sample("z", dist.Bernoulli(np.full(count, 0.5)))


def observe(loc):
    fe.sample("y", dist.Normal(loc, 1), obs=np.zeros(np.shape(loc)))


def test_a_sum_over_rows_is_split_into_terms():
    model = fe.Model(lambda: fe.sample("y", dist.Normal(switches(50), 1).to_event(1), obs=np.ones(50)))
    assert model.log_density(np.zeros(0)) == pytest.approx(50 * -1.138009, abs=1e-4)
    with pytest.raises(fe.ModelError, match="'y' has no pointwise log likelihood"):
        model.log_likelihood({})


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda: observe(fe.sample("z", dist.Poisson(1.0))), "is infinite"),
        (lambda: observe(fe.sample("z", dist.Multinomial(2, np.full(2, 0.5)))), "cannot be listed"),
        (lambda: observe(fe.sample("n", dist.Binomial(switches(2) + 1, 0.5))), "support depends on a latent"),
        (lambda: observe(np.diff(switches(30))), "site 'y' depends on several of its elements"),
        (lambda: observe(switches(30).sum()), "site 'y' depends on several of its elements"),
        (lambda: observe(fe.scan(lambda s, z: (s + z, s), 0.0, switches(30))[1]), "several of its elements"),
        (
            lambda: observe(switches(3)[:, None] * fe.sample("w", dist.Bernoulli(np.full(3, 0.5)))),
            "plates cross",
        ),
        (lambda: fe.sample("x", dist.Uniform(0, switches(2) + 1)), "the support of site 'x' depends on it"),
        (lambda: observe(np.ones(2)[switches(3) + 1]), "out of range"),
        (lambda: observe(np.ones((3, 2))[np.array([0, 1, 0]), 2 * switches(3)]), "out of range"),
    ],
)
def test_what_cannot_be_summed_is_refused(f, reason):
    with pytest.raises(fe.ModelError, match=f"cannot be summed out.*{reason}"):
        fe.Model(f).source()


def test_a_huge_support_is_refused_before_it_is_listed():
    with pytest.raises(fe.LimitError, match="'z' needs a table"):
        fe.Model(lambda: observe(fe.sample("z", dist.DiscreteUniform(0, 10**12)))).source()


def test_impossible_observations_are_named():
    model = fe.Model(lambda: fe.sample("y", dist.Binomial(switches(3), 0.5), obs=[0, 2, 1]))
    assert model.log_density(np.zeros(0)) == -np.inf
    with pytest.raises(fe.ModelError, match="no value of site 'z' has a finite density at row 1"):
        model.discrete_probabilities({})


def test_elbo_terms_refuses_a_prior_that_is_summed_with_the_likelihood():
    model = fe.Model(lambda: observe(fe.sample("x", dist.Normal(switches(1), 1))))
    with pytest.raises(fe.ModelError, match="prior of site 'x' depends on a discrete site"):
        fe.elbo_terms(model, fe.MeanField([0.0], [1.0]))
