"""The optimiser on models written with sites, against closed forms and reference posteriors."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats
from threadpoolctl import threadpool_info, threadpool_limits

import fastelbo as fe
from benchmarks import fit_accuracy, workloads
from fastelbo import distributions as dist
from fastelbo.distributions import constraints
from fastelbo.fitting import Reason, family_selection, optimise
from fastelbo.fitting.full_batch.parameterisations import sparse

SHARED = Path(__file__).parents[3] / "shared"


def make_flat_prior(*shape, support=constraints.real):
    return dist.ImproperUniform(support, (), shape)


def normal_mean_model(y, sd, seen):
    z = fe.sample("z", dist.Normal(0.0, 1.0))
    fe.sample("y", dist.Normal(z, sd).mask(seen), obs=y)


def hierarchy_model(group, groups, y):
    mean = fe.sample("mean", dist.Normal(0.0, 10.0))
    with fe.plate("group", groups):
        offset = fe.sample("offset", dist.Normal(0.0, 1.0))
    fe.sample("y", dist.Normal(mean + 2 * offset[group], 0.5), obs=y)


def walk_model(y, total_sd):
    level = fe.sample("level", make_flat_prior(len(y)))
    fe.factor("steps", dist.Normal(0.0, 0.05).log_prob(level[1:] - level[:-1]).sum())
    if total_sd:
        fe.factor("centring", dist.Normal(0.0, total_sd).log_prob(level.sum()))
    fe.sample("y", dist.Normal(level, 3.0), obs=y)


def make_hierarchy(groups):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(groups), 4)
    y = 3 + 2 * rng.normal(size=groups)[group] + 0.5 * rng.normal(size=len(group))
    return fe.Model(hierarchy_model, group, groups, y)


def compute_exact_posterior(model):
    """The mean and SDs of a model whose gradient is linear."""
    gradients = model._target(True, False)(np.vstack([np.zeros(model.dim), np.eye(model.dim)]))[1]
    covariance = linalg.inv(gradients[0] - gradients[1:])
    return covariance @ gradients[0], np.sqrt(covariance.diagonal())


@pytest.mark.parametrize("family", ["auto", "meanfield", "fullrank", "lowrank", "sparse"])
@pytest.mark.parametrize(
    ("y", "sd", "mean", "posterior_sd", "evidence"),
    [([10.0], 0.5, 8, 0.447214, -41.030510), ([1, np.nan, 3], 1.0, 1.333333, 0.577350, -4.720517)],
)
def test_conjugate_means(family, y, sd, mean, posterior_sd, evidence):
    model = fe.Model(normal_mean_model, np.array(y), sd, ~np.isnan(y))
    outcome = optimise(model, family=family, seed=0)
    assert outcome.converged
    assert_allclose(outcome.q.mean, mean, atol=0.03 * posterior_sd)
    assert_allclose(outcome.q.sd, posterior_sd, rtol=0.01)
    assert_allclose(fe.elbo_and_grad(model, outcome.q, seed=0)[0].value, evidence, atol=0.01)


@pytest.mark.parametrize(("groups", "family"), [(10, "fullrank"), (400, "sparse")])
def test_auto_gets_a_hierarchys_marginals_right(groups, family):
    model = make_hierarchy(groups)
    outcome, (mean, sd) = optimise(model, seed=0), compute_exact_posterior(model)
    assert (outcome.converged, outcome.family) == (True, family)
    assert_allclose(outcome.q.mean, mean, atol=0.01 * sd.min())
    assert_allclose(outcome.q.sd, sd, rtol=0.01)


@pytest.mark.parametrize("total_sd", [None, 0.1])
def test_sparse_keeps_long_range_correlations_and_a_soft_constraint(total_sd):
    model = fe.Model(walk_model, stats.norm.rvs(size=600, random_state=0), total_sd)
    (mean, sd), sd_errors = compute_exact_posterior(model), []
    for seed in range(5):
        outcome = optimise(model, family="sparse", seed=seed)
        assert outcome.converged
        assert len(outcome.q.values) == 2 * 600 - 1
        assert np.abs((outcome.q.mean - mean) / sd).max() < 0.05
        sd_errors.append(np.abs(outcome.q.sd / sd - 1).max())
    # The draws are not exact along the low-rank part, so the error varies with the seed.
    assert np.median(sd_errors) < 0.08 if total_sd else max(sd_errors) < 0.01


def test_a_sparse_fit_resumes_and_is_the_same_on_any_number_of_threads():
    model = make_hierarchy(5000)
    one, two = (optimise(model, seed=3, threads=threads) for threads in (1, 2))
    assert_array_equal(one.q.values, two.q.values)
    assert_array_equal(one.q.loc, two.q.loc)
    again = optimise(model, seed=4, init=one.q)
    assert again.converged
    assert again.gradient_evaluations < one.gradient_evaluations


def test_a_sparse_fit_that_is_stopped_early_is_still_sparse():
    assert isinstance(optimise(make_hierarchy(400), seed=0, max_gradients=50).q, fe.SparsePrecision)


def test_init_may_name_only_some_sites():
    def wells():
        fe.sample("other", dist.Normal(0.0, 1.0))
        x = fe.sample("x", make_flat_prior())
        fe.factor("double_well", -((x**2 - 9) ** 2))

    model = fe.Model(wells)
    for sign in (-1, 1):
        assert_allclose(optimise(model, seed=0, init={"x": 2.0 * sign}).q.mean, [0, 3 * sign], atol=0.02)


@pytest.mark.parametrize("groups", [3, 2000])
def test_two_flat_terms_that_only_appear_as_a_sum_are_named(groups):
    def model(y):
        total = fe.sample("a", make_flat_prior()) + fe.sample("b", make_flat_prior())
        effect = fe.sample("effect", dist.Normal(0.0, 1.0).expand([groups]).to_event(1))
        fe.sample("y", dist.Normal(total + effect, fe.sample("sd", dist.LogNormal(0.0, 0.5))), obs=y)

    outcome = optimise(fe.Model(model, stats.norm.rvs(5, 1.5, size=groups, random_state=0)), seed=0)
    assert (outcome.converged, outcome.reason) == (False, Reason.IMPROPER)
    assert "of 'a' and 'b'," in outcome.message


@pytest.mark.parametrize("seed", range(4))
def test_separable_logistic_data_are_named(seed):
    def model(X, y):
        fe.sample("unrelated", dist.Normal(1.0, 1.0))
        logits = fe.sample("intercept", make_flat_prior()) + X @ fe.sample("slopes", make_flat_prior(2))
        fe.sample("y", dist.Bernoulli(logits=logits), obs=y)

    X = np.random.default_rng(seed).normal(size=(60, 2))
    outcome = optimise(fe.Model(model, X, X @ [1, -2] > 0.5), seed=seed)
    assert (outcome.converged, outcome.reason) == (False, Reason.IMPROPER)
    assert "slopes" in outcome.message
    assert "unrelated" not in outcome.message


def test_a_density_that_is_nowhere_finite_names_the_site():
    def model():
        x = fe.sample("x", dist.Normal(0.0, 1.0))
        fe.factor("broken", np.log(-1 - x**2))

    with pytest.raises(fe.ModelError, match=r"any start.*broken"):
        optimise(fe.Model(model), seed=0)


def test_the_components_of_an_unordered_mixture_separate():
    def model(y):
        means = fe.sample("means", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
        fe.sample(
            "y", dist.MixtureSameFamily(dist.Categorical(np.ones(3) / 3), dist.Normal(means, 1.0)), obs=y
        )

    centres = np.array([-6.0, 1, 9])
    mixture = fe.Model(model, np.repeat(centres, 100) + stats.norm.rvs(size=300, random_state=0))
    for seed in range(10):
        assert_allclose(np.sort(optimise(mixture, seed=seed).q.mean), centres, atol=0.3)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference results")
@pytest.mark.parametrize("name", ["eight_schools", "earnings", "diamonds", "radon", "garch", "gp_poisson"])
def test_workloads_reach_their_best_elbo_and_reference_moments(name):
    expected = json.loads((SHARED / "suite" / "expected.json").read_text())[name]
    model = workloads.load_workload(name, SHARED / "posteriordb").model()
    for family in {"meanfield", "fullrank"} & expected.keys():
        assert fit_accuracy.check_elbo(model, family, expected[family], seeds=3).passed
    assert fit_accuracy.check_moments(name, model, expected["posterior"]["sites"], seeds=1).passed


def test_blas_is_limited_during_a_fit_and_restored_after():
    def limits():
        return [library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"]]

    during = []
    with threadpool_limits(2):
        before = limits()
        optimise(make_hierarchy(10), seed=0, callback=lambda _: during.extend(limits()) or True)
        assert limits() == before
    assert during == [1] * len(before)


def test_crossed_effects_keep_the_intercepts_sd_when_fill_is_dropped(monkeypatch):
    def model(users, items, y):
        user = fe.sample("user", dist.Normal(0.0, 1.0).expand([1000]).to_event(1))
        item = fe.sample("item", dist.Normal(0.0, 1.0).expand([150]).to_event(1))
        fe.sample(
            "y", dist.Normal(fe.sample("mean", dist.Normal(0.0, 5.0)) + user[users] + item[items], 1.0), obs=y
        )

    monkeypatch.setattr(
        "fastelbo.fitting.full_batch.parameterisations.sparsity_pattern._MAX_NOISE_ELEMENTS", 1
    )
    rng = np.random.default_rng(0)
    crossed = fe.Model(
        model, rng.integers(1000, size=10_000), rng.integers(150, size=10_000), rng.normal(size=10_000)
    )
    outcome = optimise(crossed, seed=0)
    assert outcome.converged
    assert "SDs may be too small" in outcome.message
    assert_allclose(outcome.q.sd, compute_exact_posterior(crossed)[1], rtol=0.15)


def test_a_neural_network_does_not_overfit_the_fixed_draws():
    def network(X, y):
        hidden = np.tanh(X @ fe.sample("first", dist.Normal(np.zeros((3, 7)), 1.0)))
        hidden = np.tanh(hidden @ fe.sample("second", dist.Normal(np.zeros((7, 7)), 1.0)))
        fe.sample("y", dist.Normal(hidden @ fe.sample("third", dist.Normal(np.zeros(7), 1.0)), 0.1), obs=y)

    X = np.random.default_rng(0).normal(size=(60, 3))
    model = fe.Model(network, X, np.sin(X[:, 0]))
    full, diagonal = (
        fe.elbo_and_grad(model, optimise(model, family=family, seed=0, max_gradients=150_000).q, seed=0)[0]
        for family in ("fullrank", "meanfield")
    )
    assert full.value > diagonal.value - 50


@pytest.mark.parametrize(("max_rank", "family"), [(256, "sparse"), (10, "fullrank")])
def test_auto_gets_a_wide_regressions_marginals_right(monkeypatch, max_rank, family):
    def model(X, y):
        fe.sample("y", dist.Normal(X @ fe.sample("b", dist.Normal(np.zeros(200), 1.0)), 1.0), obs=y)

    monkeypatch.setattr(
        family_selection, "OPTIONS", family_selection.FamilySelectionOptions(affordable_full_rank_dim=100)
    )
    monkeypatch.setattr(sparse, "OPTIONS", sparse.SparseOptions(max_rank=max_rank))
    rng = np.random.default_rng(0)
    wide = fe.Model(model, rng.normal(size=(20, 200)), rng.normal(size=20))
    outcome = optimise(wide, seed=0)
    assert (outcome.converged, outcome.family) == (True, family)
    assert_allclose(outcome.q.sd, compute_exact_posterior(wide)[1], rtol=0.1)


@pytest.mark.parametrize("seed", range(6))
def test_a_mixture_is_not_left_with_its_labels_swapped(seed):
    centres = np.array([3.0, 7.0])

    def mixture(y):
        components = dist.Normal(fe.sample("mu", dist.Normal(centres, 1)), 1)
        fe.sample("y", dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), components), obs=y)

    model = fe.Model(mixture, np.random.default_rng(0).normal(np.repeat(centres, 100)))
    np.testing.assert_allclose(fe.fit(model, seed=seed).q.mean, centres, atol=0.3)
