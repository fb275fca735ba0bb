"""The same accuracy cases through `fit` on every route: full batch, minibatches, params and guides."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from scipy import optimize

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.fitting import optimise

POSITIVE = dist.constraints.positive


class Case(NamedTuple):
    """`compute_mean` declares the latents, and `noise_sd` maximises the marginal likelihood, or nearly."""

    compute_mean: Callable
    y: np.ndarray
    noise_sd: float
    site: str
    mean: np.ndarray
    sd: np.ndarray


def make_linear_case(compute_mean, design, prior_sds, y, site, indices):
    """The posterior and the marginal likelihood of a linear Gaussian model have closed forms."""

    def solve(noise_sd):
        precision = design.T @ design / noise_sd**2 + np.diag(prior_sds**-2.0)
        mean = np.linalg.solve(precision, design.T @ y / noise_sd**2)
        misfit = np.sum((y - design @ mean) ** 2) / noise_sd**2 + np.sum((mean / prior_sds) ** 2)
        loss = misfit + np.linalg.slogdet(precision)[1] + 2 * len(y) * np.log(noise_sd)
        return loss, mean, np.sqrt(np.linalg.inv(precision).diagonal())

    noise_sd = optimize.minimize_scalar(lambda x: solve(x)[0], bounds=(0.05, 20)).x
    _, mean, sd = solve(noise_sd)
    return Case(compute_mean, y, noise_sd, site, mean[indices], sd[indices])


def make_shifted_regression():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(6000), rng.normal(500, 1, 6000)])  # more rows than the pilot's subsample
    y = rng.normal(X @ [-300, 2], 3)
    return make_linear_case(
        lambda: X @ fe.sample("b", dist.Normal(np.zeros(2), 1e3)), X, np.full(2, 1e3), y, "b", [0, 1]
    )


def make_hierarchy(has_links):
    """With `has_links`, five rows alone contrast two groups, which a sample of the rows would miss."""
    rng, group = np.random.default_rng(0), np.arange(1600) // 5
    weights = np.zeros(1600)
    weights[1001:1006] = -30.0 * has_links
    scales = 1 - weights
    design = np.column_stack([np.ones(1600), np.eye(320)[group] * scales[:, None]])
    design[:, 8] += weights

    def compute_mean():
        mean, effects = fe.sample("mean", dist.Normal(0, 1e3)), fe.sample("u", dist.Normal(np.zeros(320), 1))
        linked = np.where(weights != 0, 7, group)
        return mean + effects[group] * scales + effects[linked] * weights

    y = rng.normal(design @ np.r_[500, rng.normal(size=320)], 0.3)
    site, indices = ("u", slice(1, None)) if has_links else ("mean", 0)
    return make_linear_case(compute_mean, design, np.r_[1e3, np.ones(320)], y, site, indices)


def make_curve():
    """With this little noise, the posterior is the Gaussian of nonlinear least squares."""
    t = np.linspace(0, 100, 120)
    y = np.random.default_rng(0).normal(200 * np.exp(-0.05 * t), 2)
    estimate, covariance = optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), t, y, [200, 0.05])
    noise_sd = np.sqrt(np.sum((y - estimate[0] * np.exp(-estimate[1] * t)) ** 2) / 118)

    def compute_mean():
        amplitude, rate = fe.sample("b", dist.HalfNormal(np.full(2, 1000.0)))
        return amplitude * np.exp(-rate * t)

    return Case(compute_mean, y, noise_sd, "b", estimate, np.sqrt(covariance.diagonal()))


def draw_correlated_pair(transforms):
    scale_tril = fe.param("scale_tril", np.eye(2), constraint=dist.constraints.lower_cholesky)
    normal = dist.MultivariateNormal(fe.param("loc", np.zeros(2)), scale_tril=scale_tril)
    fe.sample("b", dist.TransformedDistribution(normal, transforms) if transforms else normal)


CASES = {
    "shifted regression": make_shifted_regression(),
    "hierarchy": make_hierarchy(False),
    "linked hierarchy": make_hierarchy(True),
    "curve": make_curve(),
}
GUIDES = {
    "shifted regression": lambda: draw_correlated_pair([]),
    "curve": lambda: draw_correlated_pair([dist.transforms.ExpTransform()]),
}
# Whether the noise is a param, whether q is a guide, and the further arguments of `fit`.
ROUTES = {
    "full batch": (False, False, {}),
    "minibatches": (False, False, {"batch_size": 40}),
    "param": (True, False, {}),
    "param, minibatches": (True, False, {"batch_size": 40}),
    "guide": (False, True, {}),
    "guide, param, minibatches": (True, True, {"batch_size": 40}),
}


def make_model(case, has_param):
    def model():
        mean = case.compute_mean()
        noise_sd = fe.param("noise_sd", 1.0, constraint=POSITIVE) if has_param else case.noise_sd
        with fe.plate("row", len(case.y)):
            fe.sample("y", dist.Normal(mean, noise_sd), obs=case.y)

    return fe.Model(model)


def assert_matches_posterior(fit, case, sd_tolerance=0.07):
    draws = fit.sample(10_000, seed=0)[case.site]
    assert fit.converged, fit.message
    assert np.abs((draws.mean(axis=0) - case.mean) / case.sd).max() < 0.15
    assert draws.std(axis=0) == pytest.approx(case.sd, rel=sd_tolerance)
    assert fit.params.get("noise_sd", case.noise_sd) == pytest.approx(case.noise_sd, rel=0.02)


@pytest.mark.parametrize(
    ("name", "route"),
    [(name, route) for name in CASES for route in ROUTES if name in GUIDES or "guide" not in route],
)
def test_every_route_finds_the_posterior(name, route):
    has_param, has_guide, options = ROUTES[route]
    fit = fe.fit(
        make_model(CASES[name], has_param),
        guide=GUIDES[name] if has_guide else None,
        seed=0,
        correct=False,
        **options,
    )
    assert_matches_posterior(fit, CASES[name])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("options", [{"starts": 3}, {"k": 4}, {"family": "lowrank", "rank": 1}], ids=str)
def test_options_compose_with_every_route(route, options):
    """The posterior is in each family, so it also maximises the importance-weighted bound."""
    (has_param, has_guide, route_options), case = ROUTES[route], CASES["shifted regression"]
    model, options = make_model(case, has_param), options | route_options | {"seed": 0, "correct": False}
    if has_guide:
        options["guide"] = GUIDES["shifted regression"]
    if has_guide and ("rank" in options or {"k", "batch_size"} <= options.keys()):
        with pytest.raises(ValueError, match=r"takes the place of a family|no unbiased estimate"):
            fe.fit(model, **options)
    else:
        assert_matches_posterior(fe.fit(model, **options), case, sd_tolerance=0.15)


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_resumes_from_a_checkpoint(route, tmp_path):
    (has_param, has_guide, options), case = ROUTES[route], CASES["curve"]
    model = make_model(case, has_param)
    options = options | {
        "guide": GUIDES["curve"] if has_guide else None,
        "seed": 0,
        "correct": False,
        "checkpoint": tmp_path / "state",
    }
    first = fe.fit(model, callback=lambda step: step.gradients > 200, **options)
    resumed = fe.fit(model, **options)
    assert first.reason == "callback"
    assert_matches_posterior(resumed, case)

    finished = fe.fit(model, **options)
    assert (finished.converged, finished.gradient_evaluations) == (True, resumed.gradient_evaluations)
    assert (finished.sample(3, seed=0)["b"] == resumed.sample(3, seed=0)["b"]).all()
    changed = case._replace(y=case.y + 0.01 * (np.arange(120) == 100))
    with pytest.raises(fe.ModelError, match="checkpoint is of another fit"):
        fe.fit(make_model(changed, has_param), **options)
    with pytest.raises(fe.ModelError, match="checkpoint is of another fit"):
        fe.fit(model, **options | {"batch_size": 7})


@pytest.mark.parametrize("options", [{}, {"batch_size": 50}], ids=str)
@pytest.mark.parametrize("has_latent", [False, True])
def test_params_leave_a_saddle_point(has_latent, options):
    def mixture(y):
        sd = fe.sample("sd", dist.HalfNormal(5)) if has_latent else 1.0
        components = dist.Normal(fe.param("means", np.zeros(2)), sd)
        fe.sample("y", dist.MixtureSameFamily(dist.Categorical(np.array([0.5, 0.5])), components), obs=y)

    fit = fe.fit(
        fe.Model(mixture, np.r_[np.linspace(-4, -2, 100), np.linspace(2, 4, 100)]), seed=0, **options
    )
    assert fit.converged
    assert np.sort(fit.params["means"]) == pytest.approx([-3, 3], abs=0.03)


@pytest.mark.parametrize("constraint", [dist.constraints.real, POSITIVE], ids=str)
def test_a_scale_param_leaves_zero(constraint):
    def effects(y):
        scale = (
            np.sqrt(fe.param("v", 1e-30, constraint=POSITIVE))
            if constraint is POSITIVE
            else fe.param("s", 0.0)
        )
        fe.sample("y", dist.Normal(scale * fe.sample("u", dist.Normal(np.zeros(40), 1)), 1), obs=y)

    y = np.random.default_rng(0).normal(0, 3, 40)
    fit = fe.fit(fe.Model(effects, y), seed=0)
    assert fit.converged
    assert fit.params.get("v", fit.params.get("s", 0) ** 2) == pytest.approx(np.mean(y**2) - 1, rel=0.02)


@pytest.mark.parametrize("options", [{}, {"batch_size": 50}], ids=str)
def test_params_reach_the_optimum_at_a_kink(options):
    def regression(X, y):
        fe.sample(
            "y", dist.Laplace(X @ fe.param("b", np.zeros(3)), fe.sample("scale", dist.HalfNormal(5))), obs=y
        )

    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(200), 50 + rng.normal(size=(200, 1)) + 0.05 * rng.normal(size=(200, 2))])
    y = rng.laplace(X @ [3, 1, -2], 1)
    constraints = np.hstack([X, np.eye(200), -np.eye(200)])
    bounds = [(None, None)] * 3 + [(0, None)] * 400
    min_loss = optimize.linprog(np.r_[np.zeros(3), np.ones(400)], A_eq=constraints, b_eq=y, bounds=bounds).fun
    fit = fe.fit(fe.Model(regression, X, y), seed=0, **options)
    assert fit.converged
    assert 200 * np.log(np.abs(y - X @ fit.params["b"]).sum() / min_loss) < 0.1


@pytest.mark.parametrize("group_count", [12, 200])
def test_shifting_the_data_does_not_multiply_the_cost(group_count):
    def scores(group, y):
        mean, sd = fe.sample("mean", dist.Normal(0, 1000)), fe.sample("sd", dist.HalfNormal(100))
        effects = mean + sd * fe.sample("offset", dist.Normal(np.zeros(group_count), 1))
        fe.sample("y", dist.Normal(effects[group], 10), obs=y)

    rng, group = np.random.default_rng(0), np.arange(50 * group_count) % group_count
    y, counts = rng.normal(rng.normal(0, 40, group_count)[group], 10), {}
    for shift in 0, 500:
        outcomes = [optimise(fe.Model(scores, group, y + shift), seed=seed) for seed in range(5)]
        assert all(abs(x.q.mean[0] - y.mean() - shift) < 0.2 * 40 / group_count**0.5 for x in outcomes)
        counts[shift] = np.median([x.gradient_evaluations for x in outcomes])
    assert counts[500] < 2 * counts[0]


def test_params_maximise_the_importance_weighted_bound():
    """A mean-field q biases the ELBO's scale param, and the bias vanishes as k grows."""

    def pair(y):
        z = fe.sample("z", dist.Normal(np.zeros(2), fe.param("scale", 1.0, constraint=POSITIVE)))
        fe.sample("y", dist.Normal(z.sum(), 1), obs=y)

    model, exact = fe.Model(pair, 3.0), 2.0  # 2 scale^2 + 1 = y^2
    elbo_scale, bound_scale = (
        fe.fit(model, family="meanfield", k=k, seed=0).params["scale"] for k in (1, 32)
    )
    assert abs(bound_scale - exact) < 0.3 * abs(elbo_scale - exact)


@pytest.mark.parametrize("route", ["minibatches", "param"])
def test_every_route_detects_an_improper_ridge(route):
    def product(y):
        a, b = (fe.sample(name, dist.ImproperUniform(dist.constraints.real, (), ())) for name in "ab")
        sd = fe.param("sd", 1.0, constraint=POSITIVE) if route == "param" else 1.0
        fe.sample("y", dist.Normal(a * b, sd), obs=y)

    y = np.random.default_rng(0).normal(5, 1, 200)
    assert optimise(fe.Model(product, y), seed=0, **ROUTES[route][2]).reason.value == "improper"


def test_an_early_stop_keeps_the_initial_correlations(tmp_path):
    model = make_model(CASES["shifted regression"], has_param=False)
    q = optimise(model, seed=0).q
    for options in {}, {"k": 4}:
        assert (
            optimise(model, seed=0, init=q, max_gradients=2, **options).q.scale_tril == q.scale_tril
        ).all()

    options = {"seed": 0, "max_gradients": 200, "checkpoint": tmp_path / "state"}
    with pytest.warns(fe.ConvergenceWarning):
        first, second = (fe.fit(model, **options) for _ in range(2))
    assert (second.q.scale_tril == first.q.scale_tril).all()


def test_a_checkpoint_from_before_the_first_finite_point_resumes(tmp_path):
    model = fe.from_log_density(lambda z: 400 * np.log(z[0] - 5) - 40 * z[0], 1)  # 5 + Gamma(401, 40)
    with pytest.warns(fe.ConvergenceWarning):
        fe.fit(model, seed=0, max_gradients=10, checkpoint=tmp_path / "state")
    fit = fe.fit(model, seed=0, checkpoint=tmp_path / "state", correct=False)
    assert fit.q.mean == pytest.approx(5 + 401 / 40, abs=0.02)
