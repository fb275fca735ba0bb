"""Fits with params or minibatches that need more correlations than the stochastic steps hold."""

import numpy as np
import pytest
from scipy import optimize, stats

import fastelbo as fe
from fastelbo import distributions as dist

positive = dist.constraints.positive
STEPS = 320


def walk_model(y):
    x = fe.sample("x", dist.GaussianRandomWalk(fe.param("step", 1.0, constraint=positive), len(y)))
    fe.sample(
        "y", dist.Normal(fe.param("level", 0.0) + x, fe.param("noise", 1.0, constraint=positive)), obs=y
    )


def make_walk_data():
    rng = np.random.default_rng(0)
    return 3 + np.cumsum(0.05 * rng.standard_normal(STEPS)) + rng.standard_normal(STEPS)


@pytest.mark.parametrize("unit", [1, 1e-4])  # from far above, the noise first runs to nearly zero
def test_the_params_of_a_random_walk_maximise_its_evidence(unit):
    y, times = unit * make_walk_data(), np.arange(1, STEPS + 1)
    variances, axes = np.linalg.eigh(np.minimum.outer(times, times))

    def compute_loss(free):
        sd = unit * np.sqrt(np.exp(2 * free[0]) * variances + np.exp(2 * free[2]))
        return -stats.norm.logpdf((y - unit * free[1]) @ axes, 0, sd).sum()

    best = optimize.minimize(compute_loss, [-2, 3, 0])
    fit = fe.fit(fe.Model(walk_model, y), seed=0, progress=False)
    assert (fit.converged, fit.family) == (True, "sparse")
    assert fit.params["step"] == pytest.approx(unit * np.exp(best.x[0]), rel=0.05)
    assert fit.elbo.value == pytest.approx(-best.fun, abs=0.02)
    exact = axes**2 @ (1 / (1 / (fit.params["step"] ** 2 * variances) + fit.params["noise"] ** -2))
    assert fit.q.sd == pytest.approx(np.sqrt(exact), rel=0.01)
    assert (np.diff(fit.trace.gradients) >= 0).all()


def field_model(y):
    z = fe.sample("z", dist.Normal(np.zeros(STEPS), 10).to_event(1))
    fe.factor("smooth", -50 * np.sum(np.diff(z) ** 2))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(z[np.arange(len(y)) % STEPS], 1), obs=y)


@pytest.mark.parametrize(("requested", "fitted"), [("auto", "sparse"), ("meanfield", "meanfield")])
def test_minibatches_keep_the_correlations_of_a_field_unless_asked_not_to(requested, fitted):
    y, differences = np.tile(make_walk_data(), 2), np.diff(np.eye(STEPS), axis=0)
    precision = 100 * differences.T @ differences + 2.01 * np.eye(STEPS)
    exact = np.linalg.inv(precision).diagonal() if requested == "auto" else 1 / precision.diagonal()
    fit = fe.fit(fe.Model(field_model, y), family=requested, batch_size=160, seed=0, progress=False)
    assert (fit.converged, fit.family) == (True, fitted)
    assert fit.q.sd == pytest.approx(np.sqrt(exact), rel=0.01 if requested == "auto" else 0.1)


def test_the_latents_within_a_row_are_correlated():
    def parts_model(y):
        with fe.plate("row", len(y)):
            z = fe.sample("z", dist.Normal(np.zeros(2), 1).to_event(1))
            fe.sample("y", dist.Normal(z.sum(axis=-1), 0.1), obs=y)

    fit = fe.fit(fe.Model(parts_model, np.linspace(-2, 2, 40)), batch_size=10, seed=0, progress=False)
    assert fit.q.sd == pytest.approx((1 - 1 / 2.01) ** 0.5, rel=0.01)  # seven times mean-field's


def test_minibatches_do_not_change_a_fit_that_needs_all_rows():
    model = fe.Model(field_model, np.tile(make_walk_data(), 2))
    with_batches, without = (fe.fit(model, batch_size=size, seed=0).q for size in (160, None))
    assert (with_batches.mean == without.mean).all()


@pytest.mark.parametrize("is_chain", [False, True])
def test_many_params_are_learnt_beside_correlated_latents(is_chain):
    """Each param has an observation of its own, which is its estimate."""

    def model(y):
        level = fe.sample("level", dist.Normal(0, 10))
        z = fe.sample("z", dist.GaussianRandomWalk(1.0, len(y)) if is_chain else dist.Normal(0 * y, 1))
        fe.sample("y", dist.Normal(level + z, 0.3), obs=y)
        fe.sample("direct", dist.Normal(fe.param("offsets", np.zeros(len(y))), 1), obs=y)

    y, times = make_walk_data(), np.arange(1, 321)
    covariance = (np.minimum.outer(times, times) if is_chain else np.eye(320)) + 0.09 * np.eye(320)
    fit = fe.fit(fe.Model(model, y), seed=0, correct=False)
    assert (fit.converged, fit.family) == (True, "sparse")
    assert fit.params["offsets"] == pytest.approx(y, abs=0.05)
    assert fit.q.sd[0] == pytest.approx((0.01 + np.linalg.inv(covariance).sum()) ** -0.5, rel=0.02)


@pytest.mark.parametrize("budget", [1, 700, 5000])
def test_budgets_hold_while_the_params_are_learnt(budget):
    with pytest.warns(fe.ConvergenceWarning, match=f"budget of {budget:,} gradients"):
        fit = fe.fit(fe.Model(walk_model, make_walk_data()), max_gradients=budget, seed=0, progress=False)
    assert fit.gradient_evaluations <= budget
    assert fit.family == "sparse"


def test_a_callback_stops_the_learning_of_params():
    fit = fe.fit(fe.Model(walk_model, make_walk_data()), callback=lambda step: step.gradients > 6000, seed=0)
    assert fit.reason == "callback"
    assert fit.params["step"] < 1
