"""Fits of params and guides that start on a saddle or a plateau, or end at a kink or on a narrow ridge."""

import linear_autoencoder
import numpy as np
import pytest
from scipy import optimize, stats

import fastelbo as fe
from fastelbo import distributions as dist

positive = dist.constraints.positive
RNG = np.random.default_rng(0)
Y = RNG.normal(0, 2, 200)


def fit_locally(model, **options):
    """With one start, only the local optimiser can leave the initial params."""
    fit = fe.fit(model, starts=1, seed=0, progress=False, **options)
    assert fit.converged
    return fit


@pytest.mark.parametrize(("shift", "batch_size"), [(0, None), (0, 20), (500, None)])
def test_equal_mixture_means_separate(shift, batch_size):
    def mixture_model(y):
        components = dist.Normal(fe.param("means", np.zeros(3)), 1)
        fe.sample("y", dist.MixtureSameFamily(dist.Categorical(np.full(3, 1 / 3)), components), obs=y)

    centres = shift + np.array([-6.0, 0.0, 6.0])
    model = fe.Model(mixture_model, (centres[:, None] + np.linspace(-1, 1, 60)).ravel())
    assert np.sort(fit_locally(model, batch_size=batch_size).params["means"]) == pytest.approx(
        centres, abs=0.01
    )


def test_a_product_of_three_zeros_leaves_its_saddle_and_an_unused_param_stays():
    def product_model(y):
        factors = fe.param("factors", np.zeros(4))
        fe.sample("y", dist.Normal(factors[0] * factors[1] * factors[2], 2), obs=y)

    factors = fit_locally(fe.Model(product_model, Y - 3)).params["factors"]
    assert (factors[:3].prod(), factors[3]) == (pytest.approx(Y.mean() - 3, abs=1e-3), 0)


def test_zero_loadings_reach_probabilistic_pca():
    def factor_model(x):
        loadings, noise = fe.param("loadings", np.zeros((5, 2))), fe.param("noise", 1.0, constraint=positive)
        covariance = loadings @ loadings.T + noise**2 * np.eye(5)
        fe.sample("x", dist.MultivariateNormal(fe.param("mean", np.zeros(5)), covariance), obs=x)

    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 2)) @ rng.standard_normal((2, 5)) + rng.normal(0, 0.5, (200, 5))
    expected, _ = linear_autoencoder.compute_optimum(x, 2)
    assert fit_locally(fe.Model(factor_model, x)).elbo.value == pytest.approx(expected, abs=0.01)


def amortised_guide(y):
    with fe.plate("row", len(y)):
        fe.sample("z", dist.Normal(fe.param("slope", 0.0) * y, fe.param("scale", 1.0, constraint=positive)))


@pytest.mark.parametrize(
    ("to_scale", "initial", "batch_size"),
    [
        (lambda p: np.sqrt(p**2), 0.0, None),
        (np.square, 0.0, 20),
        (np.exp, -60.0, None),
        (lambda p: np.exp(p - 25), 0.0, 20),
    ],
)
def test_a_model_scale_leaves_zero(to_scale, initial, batch_size):
    def noncentred_model(y):
        spread = to_scale(fe.param("p", initial))
        with fe.plate("row", len(y)):
            fe.sample("y", dist.Normal(spread * fe.sample("z", dist.Normal(0, 1)), 1), obs=y)

    fit = fit_locally(fe.Model(noncentred_model, Y), guide=amortised_guide, batch_size=batch_size)
    assert to_scale(fit.params["p"]) == pytest.approx(np.sqrt(np.mean(Y**2) - 1), rel=0.01)


@pytest.mark.parametrize("initial", [0.0, 1.0])
def test_a_guide_scale_that_is_a_norm_may_start_at_zero_or_end_near_it(initial):
    def mean_model(y):
        fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 0.01), obs=y)

    def norm_guide(y):
        fe.sample("z", dist.Normal(fe.param("loc", 0.0), np.linalg.norm(fe.param("p", np.full(2, initial)))))

    params = fit_locally(fe.Model(mean_model, Y / 200), guide=norm_guide).params
    assert np.linalg.norm(params["p"]) == pytest.approx((1 + 200 / 0.01**2) ** -0.5, rel=0.01)


@pytest.mark.parametrize(("quantile", "batch_size"), [(0.5, None), (0.9, 40)])
def test_quantile_regression_on_collinear_columns_matches_a_linear_programme(quantile, batch_size):
    def quantile_model(X, y, quantile):
        residuals = y - X @ fe.param("beta", np.zeros(X.shape[1]))
        fe.factor("y", -np.maximum(quantile * residuals, (quantile - 1) * residuals))

    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(400), rng.normal(500, 1, (400, 11))])
    y = X @ rng.standard_normal(12) + rng.laplace(size=400)
    dual = optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(12), bounds=(quantile - 1, quantile))
    fit = fit_locally(fe.Model(quantile_model, X, y, quantile), batch_size=batch_size)
    assert fit.elbo.value == pytest.approx(dual.fun, abs=0.01)


@pytest.mark.parametrize(("group_count", "batch_size"), [(20, 20), (200, None)])
def test_a_conditional_guide_finds_the_exact_sd_of_a_hierarchy_far_from_zero(group_count, batch_size):
    def hierarchy_model(group, y):
        mean = fe.sample("mean", dist.Normal(0, 1e3))
        effect = fe.sample("effect", dist.Normal(np.zeros(group_count), 1))
        fe.sample("y", dist.Normal(mean + effect[group], 1), obs=y)

    def conditional_guide(group, y):
        mean = fe.sample("mean", dist.Normal(fe.param("loc", 0.0), fe.param("sd", 1.0, constraint=positive)))
        loc = fe.param("offsets", np.zeros(group_count)) + fe.param("slopes", np.zeros(group_count)) * mean
        fe.sample("effect", dist.Normal(loc, fe.param("sds", np.ones(group_count), constraint=positive)))

    rng, group = np.random.default_rng(0), np.arange(10 * group_count) % group_count
    y = rng.normal(500, 1, group_count)[group] + rng.standard_normal(len(group))
    fit = fit_locally(fe.Model(hierarchy_model, group, y), guide=conditional_guide, batch_size=batch_size)
    assert fit.params["sd"] == pytest.approx(np.sqrt(1.1 / group_count), rel=0.05)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: fe.factor("linear", fe.param("slope", 0.0) * y),
        lambda y: fe.sample(
            "y", dist.Normal(fe.param("mean", 0.0), fe.param("sd", 1.0, constraint=positive)), obs=y
        ),
    ],
)
def test_a_likelihood_with_no_maximum_does_not_converge(function):
    with pytest.warns(fe.ConvergenceWarning):
        fit = fe.fit(fe.Model(function, np.ones(10)), max_gradients=5_000_000, seed=0, progress=False)
    assert fit.reason in ("improper", "non_finite")


def params_model(X, y):
    fe.sample("y", dist.Normal(X @ fe.param("beta", np.zeros(3)), 2), obs=y)


def latent_model(X, y):
    fe.sample("y", dist.Normal(X @ fe.sample("beta", dist.Normal(np.zeros(3), 1e5).to_event(1)), 2), obs=y)


def fullrank_guide(X, y):
    root = fe.param("root", np.eye(3), constraint=dist.constraints.lower_cholesky)
    fe.sample("beta", dist.MultivariateNormal(fe.param("beta", np.zeros(3)), scale_tril=root))


@pytest.mark.parametrize(
    ("function", "guide", "batch_size"),
    [(params_model, None, None), (params_model, None, 20), (latent_model, fullrank_guide, None)],
)
def test_shifted_predictors_do_not_multiply_the_cost(function, guide, batch_size):
    predictors, costs = np.random.default_rng(1).standard_normal((200, 2)), []
    for shift in 0, 500:
        X = np.column_stack([np.ones(200), predictors + shift])
        fit = fit_locally(fe.Model(function, X, Y), guide=guide, batch_size=batch_size)
        expected = stats.norm.logpdf(Y, X @ np.linalg.lstsq(X, Y)[0], 2).sum()
        assert stats.norm.logpdf(Y, X @ fit.params["beta"], 2).sum() == pytest.approx(expected, abs=0.005)
        costs.append(fit.gradient_evaluations)
    assert costs[1] < 3 * costs[0]
