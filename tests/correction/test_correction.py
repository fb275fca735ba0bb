"""`fit` gives accurate quantiles by default, or says which sites are uncertain."""

import dataclasses
import pickle

import numpy as np
import pytest
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.correction import hamiltonian, nested_laplace, pipeline
from fastelbo.correction.options import OPTIONS
from fastelbo.correction.quantile_error import diagnose_chains
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.hmc.flow_coordinates import FlowCoordinates
from fastelbo.refinement.options import FlowTrialOptions, RefinementOptions
from fastelbo.results.marginal_check import check_marginals

LEVELS = np.array([0.05, 0.5, 0.95])


def compute_quantile_error(draws, distribution):
    fractions = [(draws < distribution.ppf(level)).mean(axis=0) for level in LEVELS]
    return np.abs(special.ndtri(np.clip(fractions, 1e-4, 1 - 1e-4)).T - special.ndtri(LEVELS)).max()


def gamma(shape):
    fe.deterministic("twice", 2 * fe.sample("x", dist.Gamma(shape, 1)))


def funnel(y):
    """The marginal posterior of log_scale is the same normal distribution for any `y`."""
    scale = np.exp(fe.sample("log_scale", dist.Normal(0, 1)))
    fe.sample("effect", dist.Normal(0, scale).expand([6]))
    fe.sample("y", dist.Normal(fe.sample("mean", dist.Normal(0, 1)), 1), obs=y)


@pytest.fixture(scope="module")
def model():
    return fe.Model(funnel, 1.0)


@pytest.fixture(scope="module")
def fit(model):
    return fe.fit(model, seed=0)


def override_options(monkeypatch, **options):
    for module in (pipeline, hamiltonian, nested_laplace):
        monkeypatch.setattr(module, "OPTIONS", dataclasses.replace(OPTIONS, **options))


def quartic():
    x = fe.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
    fe.factor("density", -(fe.deterministic("twice", 2 * x) ** 4) / 16)


@pytest.mark.parametrize(
    ("arguments", "exact", "method"),
    [
        ((gamma, np.array([500.0])), stats.gamma(500), None),
        ((quartic,), stats.gennorm(4), "importance resampling"),
        ((gamma, np.array([0.3])), stats.gamma(0.3), "hmc"),
    ],
)
def test_the_cheapest_accurate_method_is_used(arguments, exact, method):
    fit = fe.fit(fe.Model(*arguments), seed=0)
    assert (fit.correction and fit.correction.method) == method and fit.verdict == ""
    for draw_count in (4000, 20_000):
        draws = fit.sample(draw_count, seed=1)
        assert compute_quantile_error(draws["x"], exact) < 0.2
        assert len(np.unique(draws["x"])) > 0.6 * draw_count
    assert fit.summary()["twice"].sd == pytest.approx(2 * exact.std(), rel=0.12)


@pytest.mark.parametrize("seed", range(3))
def test_a_funnel_is_corrected_and_q_is_unchanged(model, seed):
    fit, plain = fe.fit(model, seed=seed), fe.fit(model, seed=seed, correct=False)
    assert fit.verdict == "" and fit.correction.uncertain_sites == () and plain.correction is None
    assert compute_quantile_error(fit.sample(4000, seed=0)["log_scale"], stats.norm) < 0.3
    assert compute_quantile_error(plain.sample(4000, seed=0)["log_scale"], stats.norm) > 1
    assert np.array_equal(fit.q.mean, plain.q.mean) and fit.khat == plain.khat
    assert fit.gradient_evaluations == plain.gradient_evaluations
    assert "'log_scale' by" in plain.verdict and "'mean'" not in plain.verdict
    diagnostics = fit.correction.diagnostics
    assert diagnostics["log_scale"].q_error > 1 and diagnostics["mean"].q_error < 0.3


def test_an_explicit_family_or_guide_is_corrected_only_on_request():
    def guide(_):
        fe.sample("x", dist.LogNormal(fe.param("loc", np.zeros(1)), 0.5))

    model = fe.Model(gamma, np.array([0.5]))
    for arguments in ({"family": "meanfield"}, {"guide": guide}):
        assert fe.fit(model, seed=0, **arguments).correction is None
        draws = fe.fit(model, seed=0, correct=True, **arguments).sample(4000, seed=0)
        assert compute_quantile_error(draws["x"], stats.gamma(0.5)) < 0.25
    with pytest.raises(ValueError, match="correct must be"):
        fe.fit(model, correct="yes")


def test_a_fit_with_params_is_corrected_at_the_fitted_params():
    def poisson_rate(counts):
        fe.sample("y", dist.Normal(rate := fe.param("rate", 1.0), 0.01), obs=3.0)
        fe.sample("counts", dist.Poisson(fe.sample("x", dist.Gamma(0.5, rate))), obs=counts)

    fit = fe.fit(fe.Model(poisson_rate, 0), seed=0)
    assert compute_quantile_error(fit.sample(4000, seed=0)["x"], stats.gamma(0.5, scale=1 / 4)) < 0.25


def test_every_reader_uses_the_correction(model, fit, tmp_path):
    assert fit.summary()["log_scale"].sd == pytest.approx(1, rel=0.1)
    assert "Corrected by" in repr(fit) and "elbo" not in vars(fit)
    start = fe.nuts_start(fit, 500, seed=0)
    assert start.points[:, 0].var() == pytest.approx(1, rel=0.3)
    assert start.inverse_mass_matrix[0, 0] == pytest.approx(1, rel=0.2)
    fit.save(tmp_path / "funnel.fit")
    expected = fit.sample(9000, seed=1)["effect"]
    for restored in (fe.load(tmp_path / "funnel.fit", model), pickle.loads(pickle.dumps(fit))):
        assert repr(restored.summary()) == repr(fit.summary())
        assert np.array_equal(restored.sample(9000, seed=1)["effect"], expected)
    assert fe.load(tmp_path / "funnel.fit", model.with_data(2.0), strict=False).correction is None
    pytest.importorskip("arviz")
    assert float(fit.to_arviz(2000).posterior["log_scale"].std()) == pytest.approx(1, rel=0.1)


def test_the_result_does_not_depend_on_the_thread_count(model, fit):
    assert np.array_equal(fe.fit(model, seed=0, threads=1).correction.points, fit.correction.points)


@pytest.mark.parametrize("extra_gradients", [10, 1030, 3000])
def test_max_gradients_covers_the_correction(model, fit, extra_gradients):
    with pytest.warns(fe.ConvergenceWarning, match="did not finish. The budget of"):
        stopped = fe.fit(model, seed=0, max_gradients=fit.gradient_evaluations + extra_gradients)
    assert stopped.correction.gradient_evaluations <= extra_gradients
    assert "log_scale" in stopped.correction.uncertain_sites
    assert stopped.sample(5000, seed=0)["effect"].shape == (5000, 6)


def test_the_callback_and_ctrl_c_stop_the_correction(model):
    def interrupt_correction(progress):
        if progress.stage == "correcting":
            raise KeyboardInterrupt

    stopped = fe.fit(model, seed=0, callback=lambda progress: progress.stage == "correcting")
    assert stopped.converged and "The callback stopped" in stopped.verdict
    with pytest.warns(fe.ConvergenceWarning, match="'log_scale' by .* interrupted"):
        fe.fit(model, seed=0, callback=interrupt_correction)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_cost": 1}, "more than its budget"),
        ({"max_kept_elements": 100}, "keeps at most 100 numbers"),
    ],
)
def test_the_uncertain_sites_are_named_when_chains_are_unaffordable(model, monkeypatch, options, cause):
    override_options(monkeypatch, **options)
    with pytest.warns(fe.ConvergenceWarning, match=cause):
        correction = fe.fit(model, seed=0).correction
    assert correction.method == "none" and "log_scale" in correction.uncertain_sites
    assert "mean" not in correction.uncertain_sites


def test_the_kept_draws_stay_within_the_memory_budget(model, monkeypatch):
    override_options(monkeypatch, max_kept_elements=20_000)
    fit = fe.fit(model, seed=0)
    assert fit.correction.points.size <= 20_000
    assert compute_quantile_error(fit.sample(2000, seed=0)["log_scale"], stats.norm) < 0.4


@pytest.mark.parametrize("family", ["meanfield", "fullrank", "lowrank", "sparse"])
def test_the_check_measures_a_known_shift(family):
    def make_density(shift):
        return fe.Model(
            lambda loc: fe.sample("z", dist.MultivariateNormal(loc, np.linalg.inv(precision))), shift
        )

    precision = np.diag([1.0, 4.0, 9.0]) + (family != "meanfield") * 0.8
    q = fe.fit(make_density(np.zeros(3)), family=family, seed=0).q
    check = check_marginals(make_density(q.sd * [0.1, 0, -0.3]), q, 0, None)
    assert check.errors == pytest.approx([0.1, 0, 0.3], abs=0.06)


def test_the_check_detects_a_jump_that_the_gradient_omits():
    density = fe.from_gradient(lambda z: (-0.5 * z @ z - (z[0] > 0), -z), dim=1)
    assert not check_marginals(density, fe.MeanField([0.0], [1.0]), 0, None).is_smooth


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_the_error_bound_holds_for_autoregressive_chains(correlation):
    z = np.random.default_rng(0).standard_normal((512, 16, 200))
    for index in range(1, len(z)):
        z[index] = correlation * z[index - 1] + np.sqrt(1 - correlation**2) * z[index]
    bound = diagnose_chains(z, fe.MeanField(np.zeros(200), np.ones(200))).error.max()
    assert bound / 3 < compute_quantile_error(z.reshape(-1, 200), stats.norm) < bound


@pytest.mark.parametrize("min_speedup", [3.0, 1e9])
def test_slow_chains_keep_a_flow_only_if_it_is_faster(model, monkeypatch, min_speedup):
    trial = FlowTrialOptions(min_gradients_per_draw=0, min_run_cost=0, fit_cost=0, min_speedup=min_speedup)
    monkeypatch.setattr(RefinementContext, "options", RefinementOptions(flow_trial=trial))
    refined = fe.refine(model, fe.fit(model, seed=0, correct=False), seed=0, starts=1)
    assert isinstance(refined._modes.runs[0].chains.coordinates, FlowCoordinates) == (min_speedup == 3)
    assert compute_quantile_error(refined.sample(2000, seed=0)["log_scale"], stats.norm) < 0.25


def test_chains_correct_a_funnel(model, monkeypatch):
    override_options(monkeypatch, max_laplace_steps=0)
    fit = fe.fit(model, seed=1)
    assert fit.correction.method == "hmc" and fit.verdict == ""
    assert compute_quantile_error(fit.sample(9000, seed=0)["log_scale"], stats.norm) < 0.25
