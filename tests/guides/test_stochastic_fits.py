"""Fits with guides, params and minibatches, against closed forms."""

import linear_autoencoder
import numpy as np
import pytest
from scipy import stats

import fastelbo as fe
from benchmarks import workloads
from fastelbo import distributions as dist

positive = dist.constraints.positive
X = np.array([-6.0, -2.0, 2.0, 6.0])


def unit_model(y):
    z = fe.sample("z", dist.Normal(0, 1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(z, 1), obs=y)


def normal_guide(y):
    fe.sample("z", dist.Normal(fe.param("loc", 0.0), fe.param("scale", 1.0, constraint=positive)))


def local_model(x):
    with fe.plate("row", len(x)):
        fe.sample("x", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 1), obs=x)


def linear_guide(x):
    with fe.plate("row", len(x)):
        fe.sample("z", dist.Normal(fe.param("a/b", 0.0) * x, fe.param("scale", 1.0, constraint=positive)))


@pytest.mark.parametrize("y", [0.0, 1e5])
def test_one_draw_a_step_does_not_bias_the_scale(y):
    fit = fe.fit(fe.Model(unit_model, np.full(10, y)), guide=normal_guide, seed=0)
    assert fit.converged
    assert (fit.params["loc"], fit.params["scale"]) == pytest.approx((y / 1.1, 0.301511), abs=2e-3)


def test_a_guide_finds_params_on_a_scale_far_above_its_steps():
    def wide_model(y):
        fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1e6)), 1e5), obs=y)

    fit = fe.fit(fe.Model(wide_model, 3e5), guide=normal_guide, seed=0)
    assert fit.converged
    assert (fit.params["loc"], fit.params["scale"]) == pytest.approx((3e5 / 1.01, 1e5 / 1.01**0.5), rel=0.01)


def test_batches_are_scaled_but_pointwise_values_are_not():
    fit = fe.fit(fe.Model(unit_model, np.full(10, 2.0)), batch_size=4, seed=0)
    assert (fit.q.mean[0], fit.q.sd[0], fit.elbo.value) == pytest.approx(
        (1.818182, 0.301511, -12.206515), abs=1e-3
    )
    assert fit.model.log_likelihood({"z": [0.0]})["y"] == pytest.approx(-2.918939)


def test_local_latents():
    fit = fe.fit(fe.Model(local_model, X), batch_size=2, seed=0)
    assert fit.converged
    assert [*fit.q.mean, *fit.q.sd, fit.elbo.value] == pytest.approx(
        [*X / 2, *[0.707107] * 4, -25.062048], abs=2e-3
    )


@pytest.mark.parametrize("family", ["fullrank", "meanfield"])
def test_a_badly_scaled_regression_with_no_plate(family):
    def regression_model(X, y):
        fe.sample("y", dist.Normal(X @ fe.sample("beta", dist.Normal(np.zeros(3), 1e4)), 1), obs=y)

    rng = np.random.default_rng(0)
    X = np.column_stack(
        [np.ones(20_000), 50 + np.sort(rng.standard_normal(20_000)), 1e3 * rng.random(20_000)]
    )
    y = X @ [300, -2, 0.01] + rng.standard_normal(len(X))
    fit = fe.fit(fe.Model(regression_model, X, y), family=family, batch_size=100, seed=0)
    precision = X.T @ X + 1e-8 * np.eye(3)
    error = fit.q.mean - np.linalg.solve(precision, X.T @ y)
    variances = np.linalg.inv(precision).diagonal() if family == "fullrank" else 1 / precision.diagonal()
    assert fit.converged
    assert error @ precision @ error < 0.05
    assert fit.q.sd == pytest.approx(np.sqrt(variances), rel=0.05)


def test_rows_are_found_inside_a_sum():
    def summed_model(x):
        z = fe.sample("z", dist.Normal(np.zeros(4), 1).to_event(1))
        fe.factor("x", -0.5 * np.sum((x - z) ** 2))

    assert fe.fit(fe.Model(summed_model, X), batch_size=2, seed=0).q.mean == pytest.approx(X / 2, abs=5e-3)


def test_logistic_rows_sorted_by_label():
    workload = workloads.load_workload("logistic_100k")
    X, y = workload.args
    order = np.argsort(y, kind="stable")
    fit = fe.fit(fe.Model(workload.function, X[order], y[order]), batch_size=512, seed=0, progress=False)
    assert fit.converged
    assert fit.elbo.value == pytest.approx(-62441.632, abs=0.3)


def test_a_shared_latent_with_one_in_each_row():
    def hierarchy_model(X, y):
        beta = fe.sample("beta", dist.Normal(np.zeros(2), 10))
        with fe.plate("row", len(y)):
            fe.sample("y", dist.Normal(fe.sample("effect", dist.Normal(X @ beta, 0.5)), 1), obs=y)

    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(200), 3 + rng.standard_normal(200)])
    y = X @ [1, 2] + rng.standard_normal(200)
    fit = fe.fit(fe.Model(hierarchy_model, X, y), batch_size=20, seed=0)
    covariance = np.linalg.inv(X.T @ X / 1.25 + np.eye(2) / 100)
    assert fit.converged
    assert fit.q.mean[:2] == pytest.approx(covariance @ X.T @ y / 1.25, abs=0.01)
    assert fit.q.sd[:2] == pytest.approx(np.sqrt(covariance.diagonal()), rel=0.05)


def test_many_group_effects_are_correlated_with_the_shared_latents():
    def groups_model(group, y):
        mean = fe.sample("mean", dist.Normal(0, 10))
        effect = fe.sample("effect", dist.Normal(np.zeros(400), 1))
        fe.sample("y", dist.Normal(mean + effect[group], 1), obs=y)

    y = np.random.default_rng(0).normal(3, 2, 4000)
    fit = fe.fit(fe.Model(groups_model, np.arange(4000) // 10, y), batch_size=200, seed=0)
    assert (fit.converged, fit.family) == (True, "sparse")
    assert fit.q.mean[0] == pytest.approx(y.mean(), abs=0.01)
    assert fit.q.sd[0] == pytest.approx((1.1 / 400) ** 0.5, rel=0.1)  # mean-field gives a third of it


@pytest.mark.parametrize("batch_size", [None, 10])
def test_empirical_bayes_needs_no_guide(batch_size, tmp_path):
    def effects_model(y):
        centre, spread = fe.param("centre", 0.0), fe.param("spread", 1.0, constraint=positive)
        with fe.plate("row", len(y)):
            fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(centre, spread)), 1), obs=y)

    y = np.random.default_rng(0).normal(5, 3, 30)
    model = fe.Model(effects_model, y)
    fit = fe.fit(model, batch_size=batch_size, seed=0)
    assert fit.params == pytest.approx({"centre": y.mean(), "spread": np.sqrt(y.var() - 1)}, rel=0.01)
    assert fit.elbo.value == pytest.approx(stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=0.05)
    fit.save(tmp_path / "fit")
    loaded = fe.load(tmp_path / "fit", model)
    assert (loaded.params, loaded.elbo) == (fit.params, fit.elbo)


@pytest.mark.parametrize("batch_size", [None, 50])
def test_an_autoencoder_reaches_probabilistic_pca(batch_size):
    rng = np.random.default_rng(0)
    x = 1 + rng.standard_normal((400, 2)) @ rng.standard_normal((2, 6)) + 0.5 * rng.standard_normal((400, 6))
    model, encoder = linear_autoencoder.make_model_and_guide(x, 2)
    best, noise = linear_autoencoder.compute_optimum(x, 2)
    fit = fe.fit(model, guide=encoder, batch_size=batch_size, seed=0)
    assert fit.converged
    assert fit.elbo.value == pytest.approx(best, abs=0.1)
    assert fit.params["noise"] == pytest.approx(noise, rel=0.005)


def test_a_saved_encoder_gives_q_for_new_rows(tmp_path):
    model = fe.Model(local_model, X)
    fit = fe.fit(model, guide=linear_guide, batch_size=2, seed=0)
    fit.save(tmp_path / "fit")
    loaded = fe.load(tmp_path / "fit", model, linear_guide)
    assert (loaded.params, loaded.elbo, repr(loaded)) == (fit.params, fit.elbo, repr(fit))
    z = loaded.q.sample(model.with_data([10.0, 20.0]), 20_000, seed=0)["z"]
    assert [*z.mean(axis=0), *z.std(axis=0)] == pytest.approx([5, 10, 0.5**0.5, 0.5**0.5], abs=0.02)
    assert loaded.summary()["z"].mean == pytest.approx(X / 2, abs=0.02)
    assert len(loaded.plot().axes) == 5
    assert loaded.to_arviz(10).log_likelihood["x"].shape == (1, 10, 4)
    with pytest.raises(ValueError, match="pass guide="):
        fe.load(tmp_path / "fit", model)
    with pytest.raises(fe.ModelError, match="not of this model"):
        fe.load(tmp_path / "fit", model.with_data(X + 1), linear_guide)


@pytest.mark.parametrize("guide", [None, normal_guide])
def test_a_resumed_fit_ends_with_the_same_bits(guide, tmp_path):
    model = fe.Model(unit_model, np.arange(10.0))
    options = {"guide": guide, "batch_size": 3, "seed": 0}
    expected = fe.fit(model, **options)
    options["checkpoint"] = tmp_path / "checkpoint"
    first = fe.fit(model, callback=lambda step: step.gradients > expected.gradient_evaluations / 2, **options)
    resumed = fe.fit(model, **options | {"seed": 1})
    assert (first.reason, resumed.reason) == ("callback", "converged")
    assert (resumed.sample(3, seed=0)["z"] == expected.sample(3, seed=0)["z"]).all()
    assert resumed.gradient_evaluations == expected.gradient_evaluations
    with pytest.raises(fe.ModelError, match="checkpoint is of another fit"):
        fe.fit(model.with_data(np.ones(10)), **options)


def test_a_fit_that_exhausts_its_budget_warns_and_can_continue():
    model = fe.Model(unit_model, np.full(10, 9.0))
    with pytest.warns(fe.ConvergenceWarning, match="budget of 100 gradients"):
        fit = fe.fit(model, guide=normal_guide, max_gradients=100, seed=0)
    assert (fit.converged, fit.gradient_evaluations) == (False, 100)
    assert fit.params["loc"] > 1
    assert fe.fit(model, guide=normal_guide, init=fit, seed=0).params["loc"] == pytest.approx(
        90 / 11, abs=1e-3
    )


def test_an_improper_posterior_does_not_converge():
    def flat_model(y):
        fe.sample("z", dist.ImproperUniform(dist.constraints.real, (), ()))
        fe.sample("y", dist.Normal(fe.param("mean", 0.0), 1), obs=y)

    for guide in None, normal_guide:
        with pytest.warns(fe.ConvergenceWarning):
            assert not fe.fit(fe.Model(flat_model, X), guide=guide, seed=0).converged


def test_a_guide_outside_the_support_is_named():
    model = fe.Model(lambda y: fe.sample("z", dist.Exponential(1)), 0.0)
    with pytest.raises(fe.ModelError, match=r"not finite where the fit starts.*site 'z' is -inf"):
        fe.fit(model, guide=normal_guide, seed=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"guide": 3}, TypeError, "guide must be"),
        ({"guide": normal_guide, "family": "meanfield"}, ValueError, "one or the other"),
        ({"batch_size": 2, "family": "dense"}, ValueError, "not 'dense'"),
        ({"guide": lambda y: fe.sample("z", dist.Normal())}, fe.ModelError, "nothing to fit"),
    ],
)
def test_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fe.fit(fe.Model(unit_model, X), **options)
