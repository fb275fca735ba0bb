import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
from result_models import FAMILIES, Y, compute_groups_posterior, groups, make_fit, standard_normal, unit

import fastelbo as fe
from fastelbo.compiler.cpu.jit import get_compilation_count
from fastelbo.results import progress


@pytest.fixture(scope="module")
def model():
    return fe.Model(groups, Y)


def make_correlated_density(rho):
    precision = np.linalg.inv([[1, rho], [rho, 1]])
    constant = -np.log(2 * np.pi) - 0.5 * np.log(1 - rho**2)
    return fe.from_log_density(lambda z: constant - 0.5 * z @ precision @ z, 2)


def test_a_far_observation_is_fitted_and_the_verdict_is_empty():
    fit = fe.fit(fe.Model(unit, 10.0, 0.5), seed=0)
    assert (fit.converged, fit.reason, fit.verdict, fit.summary().notes) == (True, "converged", "", ())
    assert fit.elbo.value == pytest.approx(-41.030510, abs=0.01)
    assert fit.summary()["z"].mean == pytest.approx(8, abs=0.03 * 0.447214)
    assert fit.summary()["z"].sd == pytest.approx(0.447214, rel=0.01)
    assert 0 < fit.trace.gradients[-1] <= fit.gradient_evaluations


def test_the_exact_posterior_has_perfect_diagnostics():
    fit = make_fit(fe.Model(unit, 1.0), fe.MeanField([0.5], [np.sqrt(0.5)]))
    assert fit.elbo.value == pytest.approx(-1.515512, abs=1e-6) and fit.elbo.stderr < 1e-12
    assert (fit.khat, round(fit.ess), fit.verdict) == (0, fit.weight_draws, "")


def test_a_narrow_q_in_100_dimensions_is_flagged():
    fit = make_fit(
        fe.from_gradient(standard_normal, 100, batched=True), fe.MeanField(np.zeros(100), [0.5] * 100)
    )
    assert fit.khat > 0.7 and fit.ess < 50 and "too narrow" in fit.verdict


@pytest.mark.parametrize("seed", range(5))
def test_a_narrow_family_is_distinguished_from_a_failure_to_converge(seed):
    fit = fe.fit(make_correlated_density(0.95), family="meanfield", seed=seed)
    assert fit.converged and "did not converge" not in fit.verdict
    assert all(words in fit.verdict for words in ("too narrow", "family='auto'", "fe.refine"))
    assert fit.verdict in fit.summary().notes
    assert fit.elbo.value == pytest.approx(0.5 * np.log(1 - 0.95**2), abs=0.01)
    assert fe.fit(fit.model, seed=seed).verdict == ""


def test_the_elbo_has_a_calibrated_standard_error_within_its_target():
    dim = 2000
    model = fe.from_log_density(lambda z: -0.5 * z @ z - 0.5 * dim * np.log(2 * np.pi), dim)
    elbo = make_fit(model, fe.MeanField(np.zeros(dim), np.full(dim, 0.95))).elbo
    assert 0.03 < elbo.stderr < 0.056
    assert elbo.value == pytest.approx(-dim * (0.5 * (0.95**2 - 1) - np.log(0.95)), abs=4 * elbo.stderr)


def test_diagnostics_take_few_draws_when_one_factor_hides_many_rows():
    def count_draws(rows):
        x = np.linspace(-1, 1, rows)
        model = fe.from_log_density(lambda z: -np.mean(np.cosh(z[0] - x)), 1)
        return make_fit(model, fe.MeanField([0.0], [0.7])).weight_draws

    assert (count_draws(10), count_draws(50_000)) == (16_384, 1024)


def test_draws_where_the_density_is_nan_are_reported():
    fit = make_fit(fe.from_log_density(lambda z: np.sum(np.log(z) - z), 1), fe.MeanField([1.0], [1.0]))
    assert fit.elbo.value == -np.inf and "not finite" in fit.verdict and "nan" not in repr(fit)


@pytest.mark.parametrize(
    ("budget", "reason"), [({"max_gradients": 20}, "max_gradients"), ({"max_time": 1e-9}, "max_time")]
)
def test_an_exhausted_budget_warns_and_can_be_resumed(model, budget, reason):
    with pytest.warns(fe.ConvergenceWarning, match="ran out"):
        fit = fe.fit(model, seed=0, **budget)
    assert (fit.converged, fit.reason) == (False, reason)
    assert "did not converge" in str(fit.summary()) and "too narrow" not in fit.verdict
    assert fe.fit(model, init=fit, seed=0).elbo.value == pytest.approx(
        compute_groups_posterior(Y)[2], abs=0.01
    )


def test_a_callback_stops_the_fit_without_a_warning(model):
    with warnings.catch_warnings(action="error"):
        fit = fe.fit(model, seed=0, callback=lambda step: True)
    assert fit.reason == "callback" and len(fit.trace.elbo) == 1


def test_ctrl_c_returns_the_best_q_at_once():
    calls = []

    def density(z):
        calls.append(z)
        if len(calls) == 100:
            raise KeyboardInterrupt
        return np.sum(z - np.exp(z)), 1 - np.exp(z)

    with pytest.warns(fe.ConvergenceWarning, match="interrupted"):
        fit = fe.fit(fe.from_gradient(density, 3, batched=False), seed=0)
    assert fit.reason == "interrupted" and len(calls) == 100
    assert fit.sample(5, seed=0)["z"].shape == (5, 3)


def test_an_opaque_density_is_assessed_before_its_data_can_change():
    centre = np.zeros(1)
    fit = fe.fit(fe.from_gradient(lambda z: standard_normal(z - centre), 1, batched=True), seed=0)
    centre += 10
    assert fit.elbo.value == pytest.approx(0.5 * np.log(2 * np.pi), abs=0.01) and fit.verdict == ""


def test_only_a_long_fit_shows_progress(model, capsys, monkeypatch):
    fe.fit(model, seed=0)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    fe.fit(model, seed=0, progress=False)
    assert capsys.readouterr() == ("", "")
    steps = []
    fit = fe.fit(model, seed=0, callback=steps.append)
    assert "gradients, ELBO" in capsys.readouterr().err and len(steps) == len(fit.trace.elbo)


@pytest.mark.parametrize("seed", [lambda: 3, lambda: np.random.default_rng(3)])
def test_a_seed_fixes_everything_whatever_the_threads_or_the_access_order(model, seed):
    first, second = (fe.fit(model, family="meanfield", seed=seed(), threads=threads) for threads in (1, 2))
    assert (first.khat, first.elbo) == (second.elbo, second.khat)[::-1]
    np.testing.assert_array_equal(first.summary()["effect"], second.summary()["effect"])


@pytest.mark.parametrize("family", FAMILIES)
def test_fits_pickle_with_diagnostics_that_are_not_yet_computed(model, family):
    fit = fe.fit(model, family=family)
    copy = pickle.loads(pickle.dumps(fit))
    assert str(copy.summary()) == str(fit.summary()) and copy.elbo == fit.elbo


def test_reading_a_fit_compiles_nothing(tmp_path):
    fit = fe.fit(fe.from_log_density(lambda z: -np.sum(np.cosh(z) + z**6), 2), seed=0)
    compiled = get_compilation_count()
    fit.summary(), fit.sample(1), fit.to_arviz(10), fit.save(tmp_path / "fit")
    assert get_compilation_count() == compiled


def test_a_short_fit_imports_nothing_heavy():
    script = (
        "import sys, fastelbo as fe;"
        "print(fe.fit(fe.from_gradient(lambda z: (-z @ z, -2 * z), 2)).summary());"
        "assert not {'arviz', 'matplotlib', 'pandas', 'scipy.stats', 'tqdm', 'xarray'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("bad", [{"callback": 3}, {"progress": "yes"}, {"seed": 1.5}, {"init": [1.0]}])
def test_bad_arguments_are_named(model, bad):
    with pytest.raises(TypeError, match=next(iter(bad))):
        fe.fit(model, **bad)
