"""The optimiser on hand-written densities, whose best Gaussians are known in closed form or by quadrature."""

import _thread
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

import fastelbo as fe
from fastelbo.fitting import Reason, optimise

DENSE_FAMILIES = ["meanfield", "fullrank", "lowrank"]


def make_batched_density(function, dim):
    return fe.from_gradient(function, dim, batched=True)


def make_gaussian(mean, precision, constant=0.0):
    mean, precision = np.atleast_1d(mean), np.atleast_2d(precision)

    def density(z):
        pull = (mean - z) @ precision
        return constant + 0.5 * np.sum(pull * (z - mean), axis=1), pull

    return make_batched_density(density, len(mean))


def make_regression(X, y):
    """Flat priors on the coefficients and on the noise's SD, whose log comes last."""

    def density(z):
        residuals, weight = y - z[:, :-1] @ X.T, np.exp(-2 * z[:, -1:])
        squares = weight * np.sum(residuals**2, axis=1, keepdims=True)
        value = -0.5 * squares - (len(y) - 1) * z[:, -1:]
        return value[:, 0], np.hstack([weight * (residuals @ X), squares - len(y) + 1])

    return make_batched_density(density, X.shape[1] + 1)


def evaluate_funnel(z):
    v, x = z[:, :1], z[:, 1:]
    squares = np.exp(-v) * np.sum(x**2, axis=1, keepdims=True)
    value = -(v**2) / 18 - 4.5 * v - 0.5 * squares
    return value[:, 0], np.hstack([-v / 9 - 4.5 + 0.5 * squares, -x * np.exp(-v)])


def evaluate_two_modes(z):
    """The start lies in the basin of the worse mode."""
    near, far = -0.5 * ((z + 0.5) / 0.2) ** 2, 3 - 0.5 * ((z - 2) / 0.2) ** 2
    value = np.logaddexp(near, far)
    return value[:, 0], -25 * ((z + 0.5) * np.exp(near - value) + (z - 2) * np.exp(far - value))


@given(st.integers(1, 12), st.integers(0, 10_000), st.sampled_from(DENSE_FAMILIES))
@settings(max_examples=60)
def test_finds_any_gaussian_however_badly_scaled(dim, seed, family):
    rng = np.random.default_rng(seed)
    units, axes = 10 ** rng.uniform(-6, 6, dim), np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    root = units[:, None] * axes * 10 ** rng.uniform(-1.5, 1.5, dim)
    sd, inverse = np.linalg.norm(root, axis=1), np.linalg.inv(root)
    mean, precision = 1000 * units * rng.normal(size=dim), inverse.T @ inverse
    outcome = optimise(make_gaussian(mean, precision), family=family, seed=seed)
    assert outcome.converged
    assert outcome.family == family
    assert np.abs((outcome.q.mean - mean) / sd).max() < 0.03
    best_sd = precision.diagonal() ** -0.5 if family == "meanfield" else sd
    assert_allclose(outcome.q.sd, best_sd, rtol=0.03 if family == "lowrank" else 0.01)


@pytest.mark.parametrize("constant", [1e6, -1e6, 1e15])
def test_a_constant_changes_neither_the_answer_nor_the_cost(constant):
    plain, shifted = (optimise(make_gaussian(0.0, 1.0, c), seed=0) for c in (0, constant))
    assert shifted.converged
    assert_allclose([shifted.q.mean[0], shifted.q.sd[0]], [0, 1], atol=0.01)
    assert shifted.gradient_evaluations <= 1.25 * plain.gradient_evaluations


@pytest.mark.parametrize(
    ("log_density", "gradient"),
    [
        (lambda z: -np.log1p((z - 50) ** 2), lambda z: -2 * (z - 50) / (1 + (z - 50) ** 2)),
        (lambda z: -np.abs(z - 3), lambda z: -np.sign(z - 3)),
        (lambda z: 0.5 * z - np.exp(z), lambda z: 0.5 - np.exp(z)),
    ],
    ids=["cauchy", "laplace", "log-gamma"],
)
def test_matches_quadrature_on_targets_that_are_not_gaussian(log_density, gradient):
    q = optimise(make_batched_density(lambda z: (log_density(z[:, 0]), gradient(z)), 1), seed=0).q
    nodes = special.ndtri((np.arange(100_000) + 0.5) / 100_000)
    best = optimize.minimize(
        lambda x: -np.mean(log_density(x[0] + np.exp(x[1]) * nodes)) - x[1], [q.mean[0] + 0.5, 0]
    ).x
    assert_allclose(q.mean, best[0], atol=0.03 * np.exp(best[1]))
    assert_allclose(q.sd, np.exp(best[1]), rtol=0.03)


@pytest.mark.parametrize("family", DENSE_FAMILIES)
@pytest.mark.parametrize("seed", range(3))
def test_reaches_the_best_gaussian_of_a_funnel(family, seed):
    model = make_batched_density(evaluate_funnel, 10)
    outcome = optimise(model, family=family, seed=seed)
    variance = 1 / (1 / 9 + 4.5)  # of v; each x has the variance exp(-variance / 2)
    best = -variance / 18 - 4.5 - 2.25 * variance + 0.5 * np.log(variance) + 5 * np.log(2 * np.pi * np.e)
    assert outcome.converged
    assert fe.elbo(model, outcome.q, draws=50_000, seed=0).value > best - 0.06


@pytest.mark.parametrize("degree", [2, 3])
def test_fits_a_polynomial_in_raw_calendar_years(degree):
    years = np.arange(1960.0, 2020.0)
    y = 0.01 * (years - 1990) ** 2 + np.random.default_rng(0).normal(size=60)
    X = np.vander(years, degree + 1)
    outcome = optimise(make_regression(X, y), seed=0)
    orthogonal, triangle = np.linalg.qr(X)
    fitted = orthogonal @ (orthogonal.T @ y)
    sd = np.std(y - fitted, ddof=degree + 2) * np.linalg.norm(np.linalg.inv(triangle), axis=1)
    assert outcome.converged
    assert_allclose(X @ outcome.q.mean[:-1], fitted, atol=0.02)
    assert_allclose(outcome.q.sd[:-1], sd, rtol=0.05)


def test_low_rank_finds_the_low_curvature_directions_of_a_large_opaque_model():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(1200, 2))
    core = np.linalg.inv(np.eye(2) + factor.T @ factor)

    def density(z):
        pull = z @ factor @ core @ factor.T - z
        return 0.5 * np.sum(pull * z, axis=1), pull

    outcome = optimise(make_batched_density(density, 1200), seed=0)
    assert (outcome.converged, outcome.family) == (True, "lowrank")
    assert_allclose(outcome.q.sd, np.sqrt(1 + np.sum(factor**2, axis=1)), rtol=0.15)


def test_crosses_a_region_where_the_density_is_not_finite():
    def density(z):
        mean, sd = z.T
        squares = 200 * (9 + (mean - 40) ** 2) / sd**2
        value = np.where(sd > 0, -200 * np.log(np.abs(sd)) - 0.5 * squares, -np.inf)
        return value, np.column_stack([-200 * (mean - 40) / sd**2, (squares - 200) / sd])

    for seed in range(5):
        outcome = optimise(make_batched_density(density, 2), seed=seed)
        assert outcome.converged
        assert_allclose(outcome.q.mean, [40, 3], atol=0.05)


def test_a_boundary_that_cuts_the_posterior_is_reported():
    model = make_batched_density(lambda z: (np.where(z[:, 0] > 0, -0.5 * z[:, 0] ** 2, -np.inf), -z), 1)
    outcome = optimise(model, seed=0)
    assert (outcome.converged, outcome.reason) == (False, Reason.NON_FINITE)
    assert 0 < outcome.q.mean[0] < 2


def test_a_density_that_is_nowhere_finite_is_an_error():
    with pytest.raises(fe.ModelError, match="not finite at any start"):
        optimise(make_batched_density(lambda z: (np.full(len(z), np.nan), z), 2), seed=0)


def test_a_gradient_that_does_not_match_the_value_is_not_converged():
    outcome = optimise(make_batched_density(lambda z: (-0.5 * np.sum(z**2, axis=1), 3 - z), 2), seed=0)
    assert outcome.reason is Reason.STALLED
    assert "gradient may not match" in outcome.message


@pytest.mark.parametrize("family", ["auto", "lowrank"])
@pytest.mark.parametrize("seed", range(3))
def test_collinear_predictors_are_named(family, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(90, 3))
    model = make_regression(np.column_stack([X, X[:, :2] @ [0.3, 0.7]]), X[:, 0] + rng.normal(size=90))
    outcome = optimise(model, family=family, seed=seed)
    assert (outcome.converged, outcome.reason) == (False, Reason.IMPROPER)
    assert "of 'z'[0], 'z'[1] and 'z'[3]," in outcome.message


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_an_unused_coordinate_is_named(family):
    outcome = optimise(make_gaussian([0, 0], np.diag([1.0, 0.0])), family=family, seed=0)
    assert outcome.reason is Reason.IMPROPER
    assert "along 'z'[1]," in outcome.message


def test_an_unbounded_likelihood_is_not_converged():
    outcome = optimise(make_regression(np.ones((10, 1)), np.ones(10)), seed=0)
    assert not outcome.converged
    assert "'z'" in outcome.message


def test_several_starts_find_the_better_mode():
    model = make_batched_density(evaluate_two_modes, 1)
    assert_allclose(optimise(model, seed=0, starts=1).q.mean, -0.5, atol=0.01)
    outcome = optimise(model, seed=0, starts=5)
    assert_allclose(outcome.q.mean, 2, atol=0.01)
    assert "several local optima" in outcome.message


@pytest.mark.parametrize("init", [{"z": [1.9]}, fe.MeanField([1.9], [0.1]), fe.FullRank([1.9], [[0.1]])])
def test_init_picks_the_mode(init):
    assert_allclose(
        optimise(make_batched_density(evaluate_two_modes, 1), seed=0, init=init).q.mean, 2, atol=0.01
    )


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_an_earlier_fit_is_a_cheaper_start(family):
    model = make_gaussian([1e3, -1e3, 5], [[2, 1, 0], [1, 2, 0], [0, 0, 1e6]])
    first = optimise(model, family=family, seed=0)
    again = optimise(model, family=family, seed=1, init=first.q)
    assert again.converged
    assert again.gradient_evaluations < first.gradient_evaluations
    assert_allclose(again.q.sd, first.q.sd, rtol=0.01)


@pytest.mark.parametrize("family", DENSE_FAMILIES)
@pytest.mark.parametrize("budget", [1, 40, 600])
def test_the_gradient_budget_is_never_exceeded(family, budget):
    outcome = optimise(make_batched_density(evaluate_funnel, 10), family=family, seed=0, max_gradients=budget)
    assert (outcome.converged, outcome.reason) == (False, Reason.MAX_GRADIENTS)
    assert outcome.gradient_evaluations <= budget
    assert type(outcome.q).__name__.lower() == family


def test_the_time_budget_stops_the_fit():
    assert (
        optimise(make_batched_density(evaluate_funnel, 10), seed=0, max_time=1e-9).reason is Reason.MAX_TIME
    )


def test_every_gradient_is_counted_and_traced():
    rows = []
    outcome = optimise(make_batched_density(lambda z: rows.append(len(z)) or evaluate_funnel(z), 10), seed=0)
    trace = outcome.trace
    assert outcome.gradient_evaluations == sum(rows) >= trace.gradients[-1]
    assert len(trace.gradients) == len(trace.seconds) == len(trace.elbo)
    assert np.all(np.diff(trace.gradients) >= 0)
    assert trace.elbo[-1] > trace.elbo[0]


def test_the_callback_sees_each_step_and_can_stop():
    seen = []
    outcome = optimise(
        make_batched_density(evaluate_funnel, 10), seed=0, callback=lambda p: seen.append(p) or len(seen) == 4
    )
    assert outcome.reason is Reason.CALLBACK
    assert_array_equal([progress.elbo for progress in seen], outcome.trace.elbo)
    assert_array_equal(seen[-1].current_q().mean, outcome.q.mean)


def test_ctrl_c_leaves_the_best_q_so_far():
    seen = []

    def density(z):
        if len(seen) == 5:
            _thread.interrupt_main()
        return evaluate_funnel(z)

    outcome = optimise(make_batched_density(density, 10), seed=0, callback=seen.append)
    assert (outcome.converged, outcome.reason) == (False, Reason.INTERRUPTED)
    assert_array_equal(outcome.q.mean, seen[-1].current_q().mean)


def test_an_exception_in_the_density_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        optimise(make_batched_density(lambda z: 1 / 0, 2), seed=0)


def test_a_seed_gives_the_same_bits_in_a_new_process():
    code = (
        "import numpy as np, fastelbo as fe; from fastelbo.fitting import optimise\n"
        "model = fe.from_gradient(lambda z: (np.sum(z - np.exp(z)), 1 - np.exp(z)), 3)\n"
        "bits = optimise(model, seed=7).q.scale_tril.tobytes().hex()"
    )
    here = {}
    exec(code, here)
    there = subprocess.run([sys.executable, "-c", f"{code}\nprint(bits)"], capture_output=True, check=True)
    assert there.stdout.decode().strip() == here["bits"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"family": "diagonal"}, ValueError, "family must be one of"),
        ({"family": "sparse"}, ValueError, "opaque"),
        ({"rank": 2}, ValueError, "rank applies only"),
        ({"family": "lowrank", "rank": 0}, ValueError, "rank"),
        ({"starts": 0}, ValueError, "starts"),
        ({"starts": 10**12}, fe.LimitError, "starts is limited to 10,000"),
        ({"k": 10**12}, fe.LimitError, "limited to k"),
        ({"threads": 0}, ValueError, "threads"),
        ({"max_time": float("nan")}, ValueError, "max_time must be positive"),
        ({"max_gradients": "many"}, TypeError, "max_gradients must be a number"),
        ({"callback": 3}, TypeError, "callback must be callable"),
        ({"init": [0.0]}, TypeError, "init must be a dict"),
        ({"init": {"z": [np.inf]}}, ValueError, "finite"),
        ({"init": fe.MeanField([0, 0], [1, 1])}, ValueError, "init has 2 dimensions"),
    ],
)
def test_invalid_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        optimise(make_gaussian(0.0, 1.0), **options)


@pytest.mark.parametrize("options", [{"family": "fullrank"}, {"family": "lowrank", "rank": 5000}])
def test_a_huge_family_is_refused(options):
    with pytest.raises(fe.LimitError, match="limited to"):
        optimise(fe.from_gradient(lambda z: (0.0, z), 50_000), **options)


@pytest.mark.parametrize("option", ["rank", "threads", "max_time", "max_gradients"])
def test_a_huge_upper_bound_is_no_bound(option):
    assert optimise(make_gaussian(0.0, 1.0), family="lowrank", seed=0, **{option: 10**400}).converged


def test_a_pole_that_only_rounding_reaches_is_not_improper():
    model = make_batched_density(
        lambda z: (np.where(z[:, 0] > 37, np.inf, -0.5 * (z[:, 0] - 3) ** 2), 3 - z), 1
    )
    assert fe.fit(model, seed=0, progress=False).converged


def test_a_rate_that_is_linear_in_wide_covariates_finds_a_start():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 30, (500, 5))
    counts = rng.poisson(50 + 0.1 * x.sum(axis=1))

    def log_density(z):
        return fe.distributions.Poisson(x @ z[:5] + z[5]).log_prob(counts).sum()

    outcome = optimise(fe.from_log_density(log_density, 6), seed=0)
    assert outcome.converged
    assert (abs(outcome.q.mean - ([0.1] * 5 + [50])) < 4 * outcome.q.sd).all()
