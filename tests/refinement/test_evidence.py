import pickle
import signal
import time

import numpy as np
import pytest
from refinement_cases import (
    LOG_COSH_INTEGRAL,
    make_batched_density,
    make_bimodal_density,
    make_centred_schools,
    make_cosh_density,
    make_meanfield,
)
from scipy import special, stats

import fastelbo as fe
from benchmarks.evidence_accuracy import build_regression
from fastelbo import distributions as dist


def assert_near(result, truth):
    assert result.reliable
    assert abs(result.log_evidence.value - truth) < min(4 * result.log_evidence.stderr, 0.3)


@pytest.mark.parametrize("noise_is_known", [True, False])
@pytest.mark.parametrize("size", [2, 20, 200])
def test_conjugate_regression_from_a_mean_field_q(size, noise_is_known):
    model, q, truth = build_regression(size, noise_is_known)
    result = fe.evidence(model, q, seed=0)
    assert_near(result, truth)
    assert result.kl.value == pytest.approx(result.log_evidence.value - result.elbo.value)
    elbo = fe.elbo(model, q, draws=20_000, seed=1)
    assert abs(result.kl.value - (truth - elbo.value)) < 4 * np.hypot(result.kl.stderr, elbo.stderr)


@pytest.mark.parametrize("size", [2, 20])
def test_two_standard_errors_cover_the_truth(size):
    model, q, truth = build_regression(size, False)
    results = [fe.evidence(model, q, seed=seed, starts=1) for seed in range(100)]
    errors = np.abs([result.log_evidence.value - truth for result in results])
    assert np.sum(errors < [2 * result.log_evidence.stderr for result in results]) >= 90
    assert errors.max() < 0.1 and all(result.reliable for result in results)


def test_kl_between_gaussians():
    model = make_batched_density(lambda z: (stats.norm.logpdf(z).sum(axis=1), -z), 3)
    exact = fe.evidence(model, make_meanfield(3), seed=0)
    assert exact.method == "importance sampling" and exact.kl.value == pytest.approx(0, abs=1e-9)
    result = fe.evidence(model, make_meanfield(3, 1.0, 0.5), seed=0)
    assert abs(result.kl.value - 3 * (np.log(2) + 0.125)) < 4 * result.kl.stderr < 0.1


def test_logistic_regression_by_quadrature():
    x = np.linspace(-2, 2, 12)
    y = x + np.sin(9 * x) > 0

    def logistic():
        a, b = fe.sample("a", dist.Normal(0, 3)), fe.sample("b", dist.Normal(0, 3))
        fe.sample("y", dist.Bernoulli(logits=a + b * x), obs=y)

    grid, step = np.linspace(-20, 20, 201, retstep=True)
    a, b = np.meshgrid(grid, grid)
    likelihood = special.log_expit((2 * y - 1) * (a[..., None] + b[..., None] * x)).sum(axis=-1)
    truth = special.logsumexp(likelihood + stats.norm(0, 3).logpdf([a, b]).sum(axis=0), b=step**2)
    model = fe.Model(logistic)
    assert_near(fe.evidence(model, fe.fit(model, seed=0), seed=0), truth)


def test_funnel_by_quadrature():
    model, truth, _, _ = make_centred_schools()
    result = fe.evidence(model, fe.fit(model, seed=0), seed=0)
    assert result.method == "annealing"
    assert_near(result, truth)


def test_a_gap_too_wide_to_bridge_is_annealed():
    model = fe.Model(lambda: fe.sample("x", dist.Exponential(np.ones(200))))
    result = fe.evidence(model, make_meanfield(200), seed=0, starts=1)
    assert_near(result, 0)
    assert result.log_evidence.stderr < 0.06


def test_a_guide_with_the_model_at_its_params():
    def counts():
        rate = fe.sample("rate", dist.Gamma(fe.param("shape", 1.0), 1))
        fe.sample("y", dist.Poisson(rate), obs=4)

    def guide():
        fe.sample("rate", dist.LogNormal(fe.param("loc", 0.0), 0.4))

    model, q = fe.Model(counts), fe.Guide(guide, {"loc": 1.0, "shape": 3.0})
    result = fe.evidence(model, q, seed=0)
    assert_near(result, stats.nbinom(3, 0.5).logpmf(4))
    assert result.elbo.value == pytest.approx(fe.elbo(model, q, draws=20_000, seed=1).value, abs=0.03)
    assert fe.refine(model, q, seed=0).summary()["rate"].mean == pytest.approx(3.5, abs=0.12)


def test_a_function_of_one_point():
    model = fe.from_gradient(lambda z: (-np.cosh(z).sum(), -np.sinh(z)), 2)
    assert_near(fe.evidence(model, make_meanfield(2), seed=0), 2 * LOG_COSH_INTEGRAL)


def test_q_that_crosses_a_boundary_has_infinite_kl():
    model = make_batched_density(lambda z: (np.where(z > 0, -0.5 * z**2, -np.inf).sum(axis=1), -z), 2)
    result = fe.evidence(model, make_meanfield(2, 1.0), seed=0)
    assert_near(result, np.log(np.pi / 2))
    assert result.kl.value == np.inf and "infinite" in result.message


@pytest.mark.parametrize("modes", [(6, -6), (0, 12)])
def test_a_mode_that_q_misses_is_included(modes):
    assert_near(fe.evidence(make_bimodal_density(*modes), make_meanfield(1, modes[0]), seed=0), 0)


def test_a_gaussian_that_spans_two_modes_is_not_a_third():
    for seed in range(3):
        assert_near(fe.evidence(make_bimodal_density(6, -6), make_meanfield(1, 6.0), seed=seed), 0)


def test_a_timed_out_estimate_resumes(monkeypatch, capsys):
    monkeypatch.setattr("fastelbo.results.progress.DELAY_SECONDS", 0)
    model = fe.Model(lambda: fe.sample("x", dist.Exponential(np.ones(3))))
    with pytest.warns(fe.ConvergenceWarning, match="time ran out"):
        stopped = fe.evidence(model, make_meanfield(3), seed=0, max_time=1e-9, progress=False)
    assert not capsys.readouterr().err
    resumed = fe.evidence(model, stopped, seed=0, starts=1)
    assert_near(resumed, 0)
    assert "Estimating the evidence" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot resume"):
        fe.evidence(model, resumed)


def test_a_mode_with_negligible_mass_is_ignored():
    result = fe.evidence(make_bimodal_density(-6, 6, weight=1e-6), make_meanfield(1, 6.0), seed=0)
    assert result.reliable and result.log_evidence.value == pytest.approx(0, abs=1e-4)


def test_a_slow_density_stops_soon_after_max_time():
    calls = []

    def slow(z):
        calls.append(time.sleep(0.002))
        return -np.cosh(z).sum(), -np.sinh(z)

    with pytest.warns(fe.ConvergenceWarning, match="time ran out"):
        result = fe.evidence(fe.from_gradient(slow, 2), make_meanfield(2), seed=0, max_time=0.05)
    assert not result.reliable and len(calls) < 200


def test_same_seed_same_bits():
    model, q, _ = build_regression(20, False)
    first, second, other = (fe.evidence(model, q, seed=s, threads=n) for s, n in [(1, 1), (1, 2), (2, 2)])
    assert first == second == pickle.loads(pickle.dumps(first)) != other


def flat_prior():
    fe.sample(
        "y", dist.Normal(fe.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ())), 1), obs=0.0
    )


def test_an_improper_prior_is_labelled_and_cannot_be_compared():
    model = fe.Model(flat_prior)
    with pytest.warns(UserWarning, match="'mu' is improper"):
        result = fe.evidence(model, make_meanfield(1, 1.0), seed=0)
    assert result.improper_sites == ("mu",) and "up to a constant" in result.message
    assert result.kl.value == pytest.approx(0.5, abs=0.06)
    for entry in (result, model, (model, make_meanfield(1))):
        with pytest.raises(fe.ModelError, match="'mu' is improper"):
            fe.compare({"flat": entry})


def test_a_density_that_drops_constants_is_refused():
    model = make_cosh_density(1)
    model.up_to_constant = True
    with pytest.raises(fe.ModelError, match="drops constant"):
        fe.evidence(model, make_meanfield(1))
    with pytest.raises(fe.ModelError, match="drops constant"):
        fe.compare([model])
    assert fe.refine(model, make_meanfield(1), seed=0).converged


def test_compare_gives_bayes_factors_for_every_kind_of_entry():
    def coin(strength):
        fe.sample("heads", dist.Binomial(30, fe.sample("p", dist.Beta(strength, strength))), obs=22)

    models = {strength: fe.Model(coin, float(strength)) for strength in (100, 1, 3, 20)}
    entries = models | {1: fe.fit(models[1], seed=0), 3: (models[3], make_meanfield(1))}
    ranking = fe.compare(entries | {20: fe.evidence(models[20], make_meanfield(1), seed=0)}, seed=0)
    truth = {strength: stats.betabinom(30, strength, strength).pmf(22) for strength in models}
    assert list(ranking) == sorted(truth, key=truth.get, reverse=True) and ranking.reliable
    for name, rank in ranking.items():
        assert rank.probability == pytest.approx(truth[name] / sum(truth.values()), abs=0.01)
        assert rank.log_bayes_factor.value == pytest.approx(
            np.log(truth[name] / truth[ranking.best]), abs=0.03
        )


def test_compare_refuses_models_of_different_rows():
    def unit(y, seen=True):
        fe.sample("y", dist.Normal(fe.sample("mu", dist.Normal(0, 1)), 1).mask(seen), obs=y)

    y = np.array([0.5, 1.0, 2.0])
    with pytest.raises(fe.ModelError, match=r"different numbers of values, \{'all': 3, 'some': 2\}"):
        fe.compare({"all": fe.Model(unit, y), "some": fe.Model(unit, y[:2])})
    ranking = fe.compare([fe.Model(unit, y, y < 2), fe.Model(unit, y[:2])], seed=0)
    assert ranking[0].probability == pytest.approx(0.5, abs=0.01)


def test_compare_shows_what_is_unreliable_and_escapes_names():
    reliable = fe.evidence(make_cosh_density(1), make_meanfield(1), seed=0, starts=1)
    with pytest.warns(fe.ConvergenceWarning):
        ranking = fe.compare(
            {"<b>": (make_cosh_density(2), make_meanfield(2)), "cosh": reliable}, seed=0, max_time=1e-9
        )
    assert not ranking.reliable and "<b>: The time ran out" in repr(ranking)
    assert "<b>" not in ranking._repr_html_()


@pytest.mark.parametrize(
    ("models", "error"), [({}, ValueError), ("ab", TypeError), ([make_meanfield(1)], TypeError)]
)
def test_compare_refuses_bad_input(models, error):
    with pytest.raises(error, match="model"):
        fe.compare(models)


def test_models_without_continuous_latents_have_exact_evidence():
    def switch():
        fe.sample("y", dist.Normal(fe.sample("z", dist.Bernoulli(0.5)), 1), obs=1.0)

    model, null = fe.Model(switch), fe.Model(lambda: fe.sample("y", dist.Normal(0, 1), obs=1.0))
    result = fe.evidence(model, fe.fit(model))
    assert result.reliable and result.kl.value == 0
    assert result.log_evidence.value == pytest.approx(-1.138009, abs=1e-6)

    prior = fe.evidence(model, fe.Guide(lambda: fe.sample("z", dist.Bernoulli(0.5))), seed=0)
    assert prior.kl.value == pytest.approx(stats.entropy([0.5, 0.5], [0.622459, 0.377541]), abs=0.015)

    ranking = fe.compare({"switch": model, "null": null})
    assert ranking["null"].log_bayes_factor.value == pytest.approx(np.log(2 * 0.377541), abs=1e-5)
    with pytest.raises(ValueError, match="nothing to refine"):
        fe.refine(model, fe.fit(model))


@pytest.mark.filterwarnings("ignore::fastelbo.ConvergenceWarning")
@pytest.mark.parametrize(
    "run",
    [
        lambda model: fe.compare([model], seed=0),
        lambda model: fe.evidence(model, make_meanfield(2), seed=0),
        lambda model: fe.refine(model, make_meanfield(2), seed=0),
    ],
    ids=["compare", "evidence", "refine"],
)
def test_ctrl_c_reaches_the_caller_from_every_stage(run):
    def density(z):
        nonlocal call_count
        call_count += 1
        if call_count == interrupted_call:
            signal.raise_signal(signal.SIGINT)
        return -np.cosh(z - 1).sum(axis=1), -np.sinh(z - 1)

    call_count = interrupted_call = 0
    run(make_batched_density(density, 2))
    total = call_count
    for interrupted_call in sorted({*np.geomspace(1, total, 12).astype(int), total - 20, total - 1}):
        call_count = 0
        with pytest.raises(KeyboardInterrupt):
            run(make_batched_density(density, 2))
        assert call_count == interrupted_call
