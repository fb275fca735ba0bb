import json
import pickle
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from refinement_cases import (
    make_batched_density,
    make_bimodal_density,
    make_centred_schools,
    make_cosh_density,
    make_meanfield,
)
from scipy import stats

import fastelbo as fe
from benchmarks import workloads
from benchmarks.evidence_accuracy import build_regression
from benchmarks.refine_speed import compute_moment_errors
from fastelbo import distributions as dist
from fastelbo._native.hamiltonian import Transitions
from fastelbo.refinement.hmc.coordinates import make_coordinates

SHARED = Path(__file__).resolve().parents[3] / "shared"


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference posteriors")
@pytest.mark.parametrize(
    "name",
    [
        "eight_schools",
        "earnings",
        "kidiq",
        "diamonds",
        "seeds",
        "radon",
        "mixture",
        "garch",
        "hmm",
        "gp_poisson",
    ],
)
def test_reference_posteriors(name):
    sites = json.loads((SHARED / "suite" / "expected.json").read_text())[name]["posterior"]["sites"]
    model = workloads.load_workload(name, SHARED / "posteriordb").model()
    refined = fe.refine(model, fe.fit(model, seed=0), seed=0)
    mean_error, sd_factor = compute_moment_errors(refined.summary(), sites)
    assert refined.converged and refined.ess >= 400 and refined.rhat <= 1.01
    assert mean_error < 0.2 and sd_factor < 1.25


def test_chains_continue_until_a_long_tail_s_sd_is_precise():
    model, exact = fe.Model(lambda: fe.sample("x", dist.LogNormal(np.zeros(60), 1))), stats.lognorm(1).std()
    fit = fe.fit(model, seed=0)
    sds = [fe.refine(model, fit, seed=seed, starts=1).summary()["x"].sd for seed in range(9)]
    assert np.median(np.max(sds, axis=1)) < 1.18 * exact  # about 1.11, and 1.22 by the ranks' checks alone


def test_an_sd_that_may_be_infinite_is_named_and_ends_the_run():
    model = fe.Model(lambda: [fe.sample("a", dist.Normal(0, 1)), fe.sample("heavy", dist.HalfCauchy(1))])
    refined = fe.refine(model, fe.fit(model, seed=0), seed=0)
    assert refined.converged and refined.transitions < 16 * 2048
    assert "'heavy', which may be infinite" in refined.summary().notes[0]


def test_the_params_of_a_fit_are_applied_to_the_model():
    def shifted(y):
        fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(fe.param("centre", 0.0), 1)), 1), obs=y)

    model = fe.Model(shifted, 10.0)
    fit = fe.fit(model, seed=0)
    assert fe.refine(model, fit, seed=0).summary()["z"].mean == pytest.approx(10, abs=0.1)
    assert fe.evidence(model, fit, seed=0).kl.value == pytest.approx(0, abs=0.01)


def test_the_neck_of_a_centred_funnel():
    model, _, mean, sd = make_centred_schools()
    refined = fe.refine(model, fe.fit(model, seed=0), seed=0)
    log_tau = refined.points[..., 1]
    assert refined.converged
    assert log_tau.mean() == pytest.approx(mean, abs=0.1 * sd)
    assert log_tau.std() == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize("family", ["meanfield", "fullrank", "lowrank", "sparse", None])
def test_any_q_leads_to_the_posterior(family):
    model, _, _ = build_regression(20, True)
    exact = fe.fit(model, family="fullrank", seed=0).q
    q = fe.fit(model, family=family, seed=0) if family else make_meanfield(20, 50.0, 1e-3)
    found = fe.refine(model, q, seed=0).summary()["b"]
    assert np.abs((found.mean - exact.mean) / exact.sd).max() < 0.12
    assert found.sd == pytest.approx(exact.sd, rel=0.1)


def test_the_effective_size_bounds_the_error_of_the_mean():
    runs = [fe.refine(make_cosh_density(2), make_meanfield(2), seed=seed, starts=1) for seed in range(20)]
    scores = [
        run.points.mean(axis=(0, 1)) / run.points.std() * np.sqrt(run.diagnostics["z"].ess) for run in runs
    ]
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.3


def gamma():
    fe.deterministic("twice", 2 * fe.sample("x", dist.Gamma(2, 1)))


def test_sample_extends_the_chains_without_duplicates_or_mutation():
    model = fe.Model(gamma)
    refined = fe.refine(model, fe.fit(model, seed=0), seed=0)
    few = refined.sample(7, seed=1)
    many = refined.sample(30_001, seed=1)
    assert many["x"].shape == (30_001,) and np.array_equal(many["twice"], 2 * many["x"])
    assert len(np.unique(many["x"])) > 29_900
    assert stats.kstest(many["x"], stats.gamma(2).cdf).statistic < 0.015
    assert np.array_equal(pickle.loads(pickle.dumps(refined)).sample(30_001, seed=1)["x"], many["x"])
    assert np.array_equal(refined.sample(7, seed=1)["x"], few["x"])
    assert not np.array_equal(refined.sample(7, seed=2)["x"], few["x"])
    with pytest.raises(fe.LimitError):
        refined.sample(10**10)


def test_more_effective_draws_and_an_odd_number_of_chains():
    refined = fe.refine(make_cosh_density(2), make_meanfield(2), seed=0, effective_draws=6000, chains=5)
    assert refined.ess >= 6000 and len(refined.points) == 5
    assert "5 chains" in repr(refined.summary()) and "R-hat" in refined._repr_html_()


def test_same_seed_same_bits():
    model, q, _ = build_regression(200, False)
    first, second = (fe.refine(model, q, seed=1, threads=n, chains=32, starts=1) for n in (1, 2))
    assert np.array_equal(first.points, second.points)


def test_sparse_coordinates_survive_pickling():
    model = build_regression(20, True)[0]
    refined = fe.refine(model, fe.fit(model, family="sparse", seed=0), seed=0, starts=1)
    restored = pickle.loads(pickle.dumps(refined))
    assert np.array_equal(restored.sample(3000, seed=0)["b"], refined.sample(3000, seed=0)["b"])


def test_a_flat_density_with_bounded_support():
    box = fe.from_log_density(lambda z: np.where(np.abs(z) < 1, 0 * z, -np.inf).sum(), 3)
    refined = fe.refine(box, make_meanfield(3, scale=0.2), seed=0)
    assert refined.converged and refined.divergences == 0
    assert refined.summary()["z"].sd == pytest.approx(3**-0.5, rel=0.06)


def test_a_mode_that_q_misses_is_sampled():
    refined = fe.refine(make_bimodal_density(6, -6), make_meanfield(1, 6.0), seed=0)
    assert refined.converged and refined.mode_weights == pytest.approx([0.5, 0.5], abs=0.02)
    assert np.mean(refined.points > 0) == pytest.approx(0.5, abs=0.02)


def test_chains_in_separate_modes_abort():
    model = fe.from_log_density(lambda z: np.logaddexp(-0.5 * (z - 8) ** 2, -0.5 * (z + 8) ** 2).sum(), 1)
    with pytest.warns(fe.ConvergenceWarning, match="disagree about 'z'"):
        refined = fe.refine(model, make_meanfield(1, scale=8.0), seed=0, max_time=None)
    assert not refined.converged and refined.rhat > 1.5


def test_chains_cross_a_large_jump():
    model = fe.from_log_density(lambda z: np.sum(-0.5 * z**2 + np.where(z > 3, 6.0, 0.0)), 1)
    refined, upper_mass = fe.refine(model, make_meanfield(1), seed=0), np.exp(6) * stats.norm.sf(3)
    assert refined.converged and refined.divergences == 0
    assert np.mean(refined.points > 3) == pytest.approx(
        upper_mass / (upper_mass + stats.norm.cdf(3)), abs=0.04
    )


def test_a_timeout_is_reported_in_the_result():
    with pytest.warns(fe.ConvergenceWarning, match="time ran out"):
        refined = fe.refine(make_cosh_density(2), make_meanfield(2), seed=0, max_time=1e-9)
    assert not refined.converged and refined.ess == 0 and "not converged" in repr(refined.summary())
    with pytest.raises(fe.LimitError, match="max_time"):
        refined.sample(1000)


@pytest.mark.parametrize(
    ("density", "message"),
    [
        (lambda z: (-(z[:, 0] ** 2), z * [-2, 0]), "improper"),
        (lambda z: (-np.cosh(z).sum(axis=1), -2 * np.sinh(z)), "does not match its value"),
        (lambda z: (np.full(len(z), np.nan), z), "not finite"),
    ],
)
def test_densities_that_cannot_be_sampled_are_refused(density, message):
    with pytest.raises(fe.ModelError, match=message):
        fe.refine(make_batched_density(density, 2), make_meanfield(2), seed=0)


def test_ctrl_c_ends_the_native_loop():
    model, *_ = make_centred_schools()
    whitening = make_coordinates(make_meanfield(model.dim)).whitening
    u = np.zeros((16, model.dim))
    moves = Transitions(model._target(True, False), whitening, u, np.ones(500_000), 0.01, 3.0, key=0)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        moves.compute(None, 60)
    assert 0 < moves.acceptance.max() < 250_000


@pytest.mark.parametrize("function", [fe.refine, fe.evidence])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": len}, TypeError, "model must"),
        ({"q": np.zeros(2)}, TypeError, "q must"),
        ({"q": make_meanfield(3)}, ValueError, "3 dimensions"),
        ({"seed": "one"}, TypeError, "seed"),
        ({"starts": 0}, ValueError, "starts"),
        ({"threads": 0}, ValueError, "threads"),
        ({"max_time": np.nan}, ValueError, "max_time"),
    ],
)
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**{"model": make_cosh_density(2), "q": make_meanfield(2)} | arguments)


@pytest.mark.parametrize("arguments", [{"chains": 3}, {"chains": 10**9}, {"effective_draws": 10**9}])
def test_bad_sizes(arguments):
    with pytest.raises(ValueError, match=r"chains|effective"):
        fe.refine(make_cosh_density(2), make_meanfield(2), **arguments)


def test_arviz_gets_each_chain_in_order():
    pytest.importorskip("arviz")
    model = fe.Model(lambda: fe.sample("y", dist.Normal(fe.sample("x", dist.Exponential(1)), 1), obs=2.0))
    refined = fe.refine(model, fe.fit(model, seed=0), seed=0)
    data, x = refined.to_arviz(), np.exp(refined.points[..., 0])
    np.testing.assert_allclose(data.posterior["x"], x)
    np.testing.assert_allclose(data.log_likelihood["y"], stats.norm.logpdf(2.0, x))
    np.testing.assert_allclose(data.sample_stats["lp"], stats.norm.logpdf(2.0, x) - x + np.log(x))


def test_a_refinement_resumes_with_its_draws():
    model = make_cosh_density(2)
    first = fe.refine(model, make_meanfield(2), seed=0, starts=1)
    resumed = fe.refine(model, first, seed=1, starts=1, effective_draws=int(2 * first.ess))
    assert resumed.converged and resumed.ess >= int(2 * first.ess)
    assert np.array_equal(resumed.points[:, : first.points.shape[1]], first.points)
    with pytest.warns(fe.ConvergenceWarning, match="time ran out"):
        stopped = fe.refine(model, make_meanfield(2), seed=0, max_time=1e-9)
    assert fe.refine(model, stopped, seed=0, starts=1).converged
    with pytest.raises(ValueError, match="another model"):
        fe.refine(make_cosh_density(3), first)


@pytest.mark.parametrize("progress", [True, False])
def test_progress_goes_to_stderr(progress, monkeypatch, capsys):
    monkeypatch.setattr("fastelbo.results.progress.DELAY_SECONDS", 0)
    fe.refine(make_cosh_density(2), make_meanfield(2), seed=0, starts=1, progress=progress)
    assert ("Refining" in capsys.readouterr().err) == progress
