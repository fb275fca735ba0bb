"""Fits whose params are so correlated that Adam converges slowly, against closed forms."""

import dataclasses

import linear_autoencoder
import numpy as np
import pytest
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.fitting.minibatch import adam_schedule
from fastelbo.fitting.minibatch.guide_objective import GuideObjective
from fastelbo.fitting.minibatch.runner import MinibatchRunner
from fastelbo.optimisers.context import RunContext

positive = dist.constraints.positive
RNG = np.random.default_rng(1)
X = np.column_stack([np.ones(1000), RNG.normal(2000, 10, 1000)])  # years, as they come
Y = X @ [-100, 0.06] + RNG.standard_normal(1000)


def regression_model(X, y):
    beta = fe.sample("beta", dist.Normal(np.zeros(X.shape[1]), 1e3).to_event(1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(X @ beta, 1), obs=y)


def meanfield_guide(X, y):
    scale = np.exp(fe.param("log_scale", np.zeros(2)))
    fe.sample("beta", dist.Normal(fe.param("loc", np.zeros(2)), scale).to_event(1))


def fullrank_guide(X, y):
    root = fe.param("root", np.eye(X.shape[1]), constraint=dist.constraints.lower_cholesky)
    fe.sample("beta", dist.MultivariateNormal(fe.param("loc", np.zeros(X.shape[1])), scale_tril=root))


def compute_elbo_deficit(params, X, y):
    """Nats below the best ELBO of the guide."""
    precision = X.T @ X + 1e-6 * np.eye(X.shape[1])
    error = params["loc"] - np.linalg.solve(precision, X.T @ y)
    if "root" in params:
        ratios = np.linalg.eigvalsh(params["root"].T @ precision @ params["root"])
    else:
        ratios = np.exp(2 * params["log_scale"]) * precision.diagonal()
    return (error @ precision @ error + np.sum(ratios - 1 - np.log(ratios))) / 2


@pytest.mark.parametrize(
    ("guide", "batch_size"), [(meanfield_guide, None), (meanfield_guide, 100), (fullrank_guide, None)]
)
def test_a_guide_for_a_regression_in_raw_units(guide, batch_size):
    fit = fe.fit(fe.Model(regression_model, X, Y), guide=guide, batch_size=batch_size, seed=0, progress=False)
    assert fit.converged
    assert compute_elbo_deficit(fit.params, X, Y) < 0.005


def test_rounding_in_a_nearly_singular_guide_is_no_gain():
    rng = np.random.default_rng(1)
    X, y = rng.standard_normal((1000, 40)), rng.standard_normal(1000)
    objective = GuideObjective(fe.Model(regression_model, X, y), fe.Guide(fullrank_guide), None)
    start = objective.make_point({})
    singular = np.where(objective.is_logarithm, -6, rng.standard_normal(len(start)))
    steps = MinibatchRunner(objective, RunContext())
    assert steps.estimate_values(singular, [0], 4) > 0  # though the evidence is below -1,000
    assert sum(steps.compare_points(singular, start, range(8), 32)) < 0


@pytest.mark.parametrize("has_latents", [False, True])
def test_params_of_collinear_columns_reach_the_maximum_likelihood(has_latents):
    def line_model(X, y):
        mean, spread = X @ fe.param("beta", np.zeros(2)), fe.param("spread", 1.0, constraint=positive)
        with fe.plate("row", len(y)):
            fn = dist.Normal(mean, spread)
            fe.sample("y", dist.Normal(fe.sample("z", fn), 0.5) if has_latents else fn, obs=y)

    fit = fe.fit(fe.Model(line_model, X, Y), seed=0, progress=False)
    residuals = Y - X @ np.linalg.lstsq(X, Y, rcond=None)[0]
    assert fit.converged
    assert fit.elbo.value == pytest.approx(stats.norm.logpdf(residuals, 0, residuals.std()).sum(), abs=0.05)


def test_a_linear_autoencoder_rotates_its_latents_to_the_principal_axes():
    rng = np.random.default_rng(0)
    x = 1 + rng.standard_normal((500, 4)) @ rng.standard_normal((4, 30)) + rng.normal(0, 0.5, (500, 30))
    model, encoder = linear_autoencoder.make_model_and_guide(x, 4)
    best, _ = linear_autoencoder.compute_optimum(x, 4)
    fit = fe.fit(model, guide=encoder, batch_size=100, seed=0, progress=False)
    assert fit.converged
    assert fit.elbo.value == pytest.approx(best, abs=0.28)  # the tolerance


def test_a_fit_that_stops_between_lbfgs_runs_resumes_with_the_same_bits(tmp_path):
    model, options = fe.Model(regression_model, X, Y), {"guide": fullrank_guide, "seed": 0, "progress": False}
    expected = fe.fit(model, **options)
    with pytest.warns(fe.ConvergenceWarning):
        fe.fit(
            model, max_gradients=expected.gradient_evaluations - 1, checkpoint=tmp_path / "file", **options
        )
    resumed = fe.fit(model, checkpoint=tmp_path / "file", **options)
    assert resumed.gradient_evaluations == expected.gradient_evaluations
    assert all((resumed.params[name] == value).all() for name, value in expected.params.items())


def test_lbfgs_runs_that_keep_gaining_end_with_advice(monkeypatch):
    options = dataclasses.replace(adam_schedule._OPTIONS, last_lbfgs_round_lengths=1)
    monkeypatch.setattr(adam_schedule, "_OPTIONS", options)
    with pytest.warns(fe.ConvergenceWarning, match="still rising.*Centre and scale the data"):
        assert not fe.fit(
            fe.Model(regression_model, X, Y), guide=fullrank_guide, seed=0, progress=False
        ).converged


def test_draws_whose_signs_cancel_give_the_exact_gradient_of_a_gaussian():
    model = fe.Model(regression_model, X[:40], Y[:40])
    objective = GuideObjective(model, fe.Guide(fullrank_guide), 10)
    point = objective.make_point({})
    _, gradient = MinibatchRunner(objective, RunContext()).estimate_gradient(point, 0, 4, 4, two_point=True)
    precision = X[:40].T @ X[:40] + 1e-6 * np.eye(2)
    assert gradient == pytest.approx([-precision[1, 0], *(1 - precision.diagonal()), *X[:40].T @ Y[:40]])
