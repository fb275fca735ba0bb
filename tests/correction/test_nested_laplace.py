"""Nested Laplace importance sampling agrees with quadrature over the scales, or declines."""

import numpy as np
import pytest
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo._native.hessian_colouring import colour_rows
from fastelbo._native.laplace import LaplaceDraws
from fastelbo.correction.nested_laplace import draw_by_nested_laplace
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.laplace import plan_nested_laplace, sample_nested_laplace
from fastelbo.refinement.laplace.hessian_layout import build_hessian_layout
from fastelbo.refinement.laplace.options import OPTIONS

LEVELS = np.array([0.05, 0.5, 0.95])
STEP_COUNT = 30
NOISE = np.random.default_rng(3).standard_normal((2, STEP_COUNT))
SERIES = np.cumsum(0.4 * NOISE[0]) + 0.25 * NOISE[1]


def compute_quantile_error(draws, grid, masses):
    """Compare `draws` with the distribution that has `masses` in the cells centred on `grid`."""
    fractions = np.interp(np.quantile(draws, LEVELS), grid, (masses.cumsum() - masses / 2) / masses.sum())
    return np.abs(special.ndtri(fractions) - special.ndtri(LEVELS)).max()


def run_nested_laplace(model, q, threads=1, **limits):
    context = RefinementContext(model, 0, threads, None)
    plan = plan_nested_laplace(context, q)
    return plan, plan and sample_nested_laplace(context, plan, **limits)


def local_level(y, is_centred):
    step_sd, noise_sd = fe.sample("step_sd", dist.HalfNormal(1)), fe.sample("noise_sd", dist.HalfNormal(1))
    if is_centred:
        level = fe.sample("level", dist.GaussianRandomWalk(step_sd, len(y)))
    else:
        shocks = fe.sample("shock", dist.Normal(0, 1).expand([len(y)]).to_event(1))
        level = fe.deterministic("level", np.cumsum(step_sd * shocks))
    fe.sample("y", dist.Normal(level, noise_sd), obs=y)


@pytest.fixture(scope="module")
def kalman_posterior():
    """The grid of log SDs, the evidence in each cell, and the last level's mean and SD there."""
    grid = np.linspace(-10, 1.5, 400)
    step_sd, noise_sd = np.exp(np.meshgrid(grid, grid, indexing="ij"))
    log_masses = sum(
        stats.halfnorm.logpdf(sd) + np.log(sd * (grid[1] - grid[0])) for sd in (step_sd, noise_sd)
    )
    mean = variance = 0
    for value in SERIES:
        variance = variance + step_sd**2
        total_variance = variance + noise_sd**2
        log_masses += stats.norm.logpdf(value, mean, np.sqrt(total_variance))
        mean = mean + variance / total_variance * (value - mean)
        variance = variance * noise_sd**2 / total_variance
    return grid, np.exp(log_masses), mean, np.sqrt(variance)


@pytest.fixture(scope="module", params=[True, False], ids=["centred", "noncentred"])
def level_fit(request):
    return fe.fit(fe.Model(local_level, SERIES, request.param), seed=0)


@pytest.mark.parametrize("draw_count", [4000, 10_000])
def test_both_forms_of_a_state_space_model_match_the_kalman_filter(level_fit, kalman_posterior, draw_count):
    grid, masses, last_mean, last_sd = kalman_posterior
    assert (level_fit.correction.method, level_fit.verdict) == ("nested laplace", "")
    assert level_fit.correction.gradient_evaluations < 40_000
    draws = level_fit.sample(draw_count, seed=1)
    assert len(np.unique(draws["level"][:, -1])) > 0.8 * draw_count
    max_error = min(level_fit.correction.error, 0.25)
    assert compute_quantile_error(np.log(draws["step_sd"]), grid, masses.sum(axis=1)) < max_error
    assert compute_quantile_error(np.log(draws["noise_sd"]), grid, masses.sum(axis=0)) < max_error
    quantiles = np.quantile(draws["level"][:, -1], LEVELS)
    fractions = [np.average(special.ndtr((x - last_mean) / last_sd), weights=masses) for x in quantiles]
    np.testing.assert_allclose(special.ndtri(fractions), special.ndtri(LEVELS), atol=max_error)


def test_the_scales_and_the_evidence_are_found(level_fit, kalman_posterior):
    plan, sample = run_nested_laplace(level_fit.model, level_fit.q)
    assert sorted(plan.scale_indices) == [0, 1]
    assert plan.layout.colour_count <= (3 if "level" in level_fit.model.site_shapes else STEP_COUNT)
    assert sample.log_evidence == pytest.approx(np.log(kalman_posterior[1].sum()), abs=0.05)


def test_the_draws_do_not_depend_on_the_thread_count(level_fit):
    first, second = (run_nested_laplace(level_fit.model, level_fit.q, threads)[1] for threads in (1, 2))
    np.testing.assert_array_equal(first.z, second.z)


@pytest.mark.parametrize("limit", ["max_gradients", "max_kept_draws"])
def test_a_run_that_exceeds_a_limit_gives_no_sample(level_fit, limit):
    assert run_nested_laplace(level_fit.model, level_fit.q, **{limit: 2000})[1] is None


def test_gradients_that_cost_less_than_leapfrog_steps_count_for_less(level_fit):
    context = RefinementContext(level_fit.model, 0, 1, None)
    context.step_cost, context.max_gradients = 100 * context.step_cost, 20_000
    assert draw_by_nested_laplace(context, level_fit.q) is not None
    assert context.gradient_count > 5000
    assert 19_000 < context.remaining_gradients < 20_000


def test_a_saved_fit_keeps_its_draws(level_fit, tmp_path):
    level_fit.save(tmp_path / "level.fit")
    loaded = fe.load(tmp_path / "level.fit", level_fit.model)
    assert loaded.correction.method == "nested laplace"
    np.testing.assert_array_equal(loaded.correction.points, level_fit.correction.points)


def test_the_weights_remove_the_laplace_error_of_small_counts():
    def poisson_effects(counts):
        sd = fe.sample("sd", dist.HalfNormal(2))
        with fe.plate("row", len(counts)):
            fe.sample("count", dist.Poisson(np.exp(fe.sample("effect", dist.Normal(0, sd)))), obs=counts)

    counts = np.array([0, 0, 1, 0, 5, 2, 0, 1, 0, 3, 1, 0])
    log_sds, scores = np.linspace(-9, 2, 300), np.linspace(-6, 6, 401)
    likelihoods = stats.poisson.pmf(counts[:, None, None], np.exp(np.outer(np.exp(log_sds), scores)))
    masses = (likelihoods @ special.softmax(-0.5 * scores**2)).prod(axis=0)
    masses *= stats.halfnorm.pdf(np.exp(log_sds), scale=2) * np.exp(log_sds) * (log_sds[1] - log_sds[0])
    model = fe.Model(poisson_effects, counts)
    sample = run_nested_laplace(model, fe.fit(model, seed=0, correct=False).q)[1]
    assert compute_quantile_error(sample.z[:, 0], log_sds, masses) < 0.15
    assert sample.log_evidence == pytest.approx(np.log(masses.sum()), abs=0.03)


def make_funnel(max_log_sd=np.inf):
    """Neal's funnel, as an opaque density. Its gradient is NaN above `max_log_sd`."""

    def evaluate(z):
        log_sd, x = z[-1], z[:-1]
        precision = np.exp(-2 * log_sd)
        gradient = np.append(-precision * x, precision * x @ x - len(x) - log_sd)
        value = -0.5 * (precision * x @ x + log_sd**2) - len(x) * log_sd
        return value, gradient if log_sd < max_log_sd else gradient * np.nan

    return fe.from_gradient(evaluate, dim=6)


FUNNEL_Q = fe.MeanField(np.zeros(6), np.array([1, 1, 1, 1, 1, 0.3]))


def test_the_scale_of_an_opaque_density_is_found():
    plan, sample = run_nested_laplace(make_funnel(), FUNNEL_Q)
    assert plan.scale_indices == [5]
    np.testing.assert_allclose(np.quantile(sample.z[:, 5], LEVELS), special.ndtri(LEVELS), atol=0.1)


def test_a_region_without_conditional_modes_gives_no_sample():
    plan, sample = run_nested_laplace(make_funnel(max_log_sd=1.3), FUNNEL_Q)
    assert plan is not None
    assert sample is None


@pytest.mark.parametrize("seed", range(4))
def test_a_heavy_tail_that_q_misses_counts_as_a_scale(seed):
    def evaluate(z):
        tail = np.logaddexp(np.log(0.8) - 0.5 * z[0] ** 2, np.log(0.2 / 8) - 0.5 * (z[0] / 8) ** 2)
        return tail - 0.5 * z[5] ** 2 - 4 * z[5] - 0.5 * np.sum(z[1:5] ** 2) * np.exp(-2 * z[5])

    context = RefinementContext(fe.from_log_density(evaluate, dim=6), seed, 1, None)
    plan = plan_nested_laplace(context, FUNNEL_Q)
    assert sorted(plan.scale_indices) == [0, 5]
    x = sample_nested_laplace(context, plan).z[:, 0]
    assert np.mean(np.abs(x) > 5) == pytest.approx(0.4 * special.ndtr(-5 / 8), abs=0.03)


def test_a_density_with_many_scales_is_declined_after_few_gradients():
    def evaluate_funnels(z):
        return np.sum(-0.5 * z[:40] ** 2 - z[:40] - 0.5 * z[40:] ** 2 * np.exp(-2 * z[:40]))

    context = RefinementContext(fe.from_log_density(evaluate_funnels, dim=80), 0, 1, None)
    assert plan_nested_laplace(context, fe.MeanField(np.zeros(80), np.full(80, 0.6))) is None
    assert context.gradient_count < 2000


def make_precision(pattern, dim=36):
    indices = np.arange(dim)
    distances = np.abs(indices[:, None] - indices)
    rng = np.random.default_rng(0)
    is_nonzero = {
        "dense": distances >= 0,
        "arrow": (indices[:, None] < 2) | (distances == 0),
        "two chains": np.isin(distances, [0, 1, dim // 2]),
        "lattice": np.isin(distances, [0, 1, 6]),
        "random": rng.random((dim, dim)) < 0.15,
    }[pattern]
    entries = rng.uniform(0.2, 1, (dim, dim)) * is_nonzero
    return entries + entries.T + np.diag((entries + entries.T).sum(axis=1) + 0.1)


@pytest.mark.parametrize(
    ("pattern", "max_colour_count"),
    [("dense", 36), ("arrow", 3), ("two chains", 8), ("lattice", 10), ("random", 30)],
)
def test_the_laplace_approximation_of_a_gaussian_is_exact(pattern, max_colour_count):
    precision, dim = make_precision(pattern), 36
    model = fe.from_log_density(lambda z: np.sum(z) - 0.5 * z @ (precision @ z), dim=dim)
    context = RefinementContext(model, 0, 1, None)
    layout = build_hessian_layout(context, np.zeros(dim), np.arange(dim), np.ones(dim))
    starts = np.random.default_rng(1).standard_normal((7, dim))
    job = LaplaceDraws(context.target, layout, starts, np.zeros(dim), 2, 0, OPTIONS.newton)
    job.compute(1, 0)
    mode = np.linalg.solve(precision, np.ones(dim))
    assert layout.colour_count <= max_colour_count
    assert job.converged.all()
    np.testing.assert_allclose(job.modes, np.tile(mode, (7, 1)), atol=1e-9)
    log_normaliser = 0.5 * (mode.sum() - np.linalg.slogdet(precision / (2 * np.pi))[1])
    np.testing.assert_allclose(job.log_weights, log_normaliser, atol=1e-7)


@pytest.mark.parametrize(("starts", "columns"), [([0, 1, 3], [0, 1]), ([0, 1, 2], [1, 1]), ([0, 0, 1], [1])])
def test_the_colouring_refuses_a_pattern_that_is_not_a_lower_triangle(starts, columns):
    with pytest.raises(ValueError, match="must"):
        colour_rows(np.array(starts), np.array(columns))
