"""Each rewrite must take effect, and leave the density as the reference computes it."""

import os

import mpmath
import numpy as np
import pytest
from scipy import special, stats

import fastelbo as fe
from fastelbo import compiler, reference
from fastelbo import distributions as dist

ROWS, GROUPS = 3000, 40


def generate_source(model):
    return compiler.generate_kernel_source(model.latents, model.graph, gradient=True, single=False)


def get_max_array_size(model):
    return max(entry.size for entry in generate_source(model).table if isinstance(entry, np.ndarray))


def assert_matches_reference(model):
    z = np.random.default_rng(0).normal(size=(3, model.dim))
    expected = reference.log_density_and_grad(model, z)
    for actual, reference_value in zip(model.log_density_and_grad(z), expected, strict=True):
        np.testing.assert_allclose(
            actual, reference_value, rtol=1e-11, atol=1e-12 * np.abs(reference_value).max()
        )


def sample_normal(name, *shape):
    return fe.sample(name, dist.Normal(np.zeros(shape), 1))


def regression(X, g, y):
    return dist.Normal(sample_normal("a") + X @ sample_normal("b", 3), np.exp(sample_normal("s"))), y


def collinear(X, g, y):
    b = sample_normal("b", 3)
    return dist.Normal(b[0] * X[:, 0] + b[1] * X[:, 0] - b[2] * 0 * X[:, 1], 2.0), y


def known_scales(X, g, y):
    return dist.Normal(sample_normal("a") + sample_normal("b") * X[:, 0], np.exp(X[:, 1])), y


def varying_slopes(X, g, y):
    return dist.Normal((sample_normal("b", GROUPS, 3)[g] * X).sum(-1), np.exp(sample_normal("s"))), y


def group_scales(X, g, y):
    return dist.Normal(
        sample_normal("a", GROUPS)[g] + X @ sample_normal("b", 3), np.exp(sample_normal("s", 2))[g % 2]
    ), y


def panel(X, g, y):
    return dist.Normal(
        sample_normal("a", 3) + sample_normal("b", 3) * X, np.exp(sample_normal("s", 3))
    ), X + y[:, None]


def with_missing(X, g, y):
    return dist.Normal(X @ sample_normal("b", 3), np.exp(sample_normal("s"))), np.ma.masked_where(g == 3, y)


def repeated_rows(X, g, y):
    return dist.Bernoulli(logits=sample_normal("a", GROUPS)[g] + sample_normal("b") * (X[:, 0] > 0)), y > 0


def few_doses(X, g, y):
    return dist.Normal(
        sample_normal("a") * g / (np.exp(sample_normal("k")) + g), np.exp(sample_normal("s", 2))[g % 2]
    ), y


def exposures(X, g, y):
    return dist.Poisson(np.exp(X[:, 0]) * np.exp(sample_normal("a", GROUPS))[g]), np.floor(y**2)


def waiting_times(X, g, y):
    return dist.Exponential(np.exp(sample_normal("a", GROUPS)[g])), np.exp(y)


def rainfall(X, g, y):
    return dist.Gamma(np.exp(sample_normal("shape")), np.exp(sample_normal("a", GROUPS)[g])), np.exp(y)


def shares(X, g, y):
    return dist.Beta(np.exp(sample_normal("a", GROUPS))[g], np.exp(sample_normal("b"))), special.expit(y)


def compositions(X, g, y):
    return dist.Dirichlet(np.exp(sample_normal("a", 3))), special.softmax(X, axis=1)


def correlated_outcomes(X, g, y):
    factor = fe.sample("factor", dist.LKJCholesky(3, 2.0)) * np.exp(sample_normal("s", 3, 1))
    return dist.MultivariateNormal(
        sample_normal("a", 3) + sample_normal("b", 3) * y[:, None], scale_tril=factor
    ), X


def make_model(likelihood, rows=ROWS, seed=1):
    def model(*data):
        distribution, observed = likelihood(*data)
        fe.sample("y", distribution, obs=observed)

    rng = np.random.default_rng(seed)
    groups = np.minimum(rng.geometric(0.1, rows), GROUPS - 2)  # of very unequal sizes, and some empty
    return fe.Model(model, rng.normal(size=(rows, 3)), groups, rng.normal(size=rows))


@pytest.mark.parametrize(
    "likelihood",
    [
        regression,
        collinear,
        known_scales,
        varying_slopes,
        group_scales,
        panel,
        with_missing,
        repeated_rows,
        few_doses,
        exposures,
        waiting_times,
        rainfall,
        shares,
        compositions,
        correlated_outcomes,
    ],
)
def test_rows_are_reduced(likelihood):
    model = make_model(likelihood)
    assert get_max_array_size(model) < ROWS / 5
    assert_matches_reference(model)


def logistic(X, g, y):
    return dist.Bernoulli(logits=sample_normal("a", GROUPS)[g] + X @ sample_normal("b", 3)), y > 0


def wide_softmax(X, g, y):
    return dist.Categorical(logits=np.hstack([X, X**2, X**3, np.sin(X)]) @ sample_normal("b", 12, 4)), g % 4


def mixture(X, g, y):
    weights = dist.Categorical(logits=sample_normal("w", 3))
    return dist.MixtureSameFamily(
        weights, dist.StudentT(np.exp(sample_normal("df")), sample_normal("m", 3), 1.0)
    ), y


def censored(X, g, y):
    normal = dist.Normal(X @ sample_normal("b", 3), np.exp(sample_normal("s")))
    fe.factor("censored", np.where(y > 1, normal.log_survival(1.0), normal.log_prob(y)))
    return dist.Normal(sample_normal("a"), 1), 0.3


@pytest.mark.parametrize("likelihood", [logistic, wide_softmax, mixture, censored, regression])
def test_neither_source_nor_scratch_memory_depends_on_the_data(likelihood):
    models = [make_model(likelihood, rows, seed) for seed, rows in enumerate([150, 2001, 30_000])]
    assert len({model.source() for model in models}) == 1
    assert len({generate_source(model).work_vectors for model in models}) == 1
    assert_matches_reference(models[1])


@pytest.mark.parametrize("family", [dist.Poisson, dist.Exponential, lambda x: dist.Bernoulli(logits=x)])
def test_a_round_mean_changes_no_source(family):
    def model(y):
        fe.sample("y", family(np.exp(sample_normal("a"))), obs=y)

    samples = [0, 1] * 5, [0, 1, 1] * 7, [1, 0, 0, 0] * 300
    assert len({fe.Model(model, y).source() for y in samples}) == 1


@pytest.mark.parametrize("offset", [0.0, 1e12])
def test_moments_are_used_only_where_they_keep_precision(offset):
    rng = np.random.default_rng(2)
    group = rng.integers(2, size=500)
    y = offset * group + rng.normal(size=500)

    def log_density(z):
        return -np.sum(np.exp(z[2:])[group] * (y - z[:2][group]) ** 2)

    model, z = fe.from_log_density(log_density, 4), np.array([0.5, offset + 0.25, 0.3, -0.2])
    assert (get_max_array_size(model) < 500) == (offset == 0)
    np.testing.assert_allclose(model.log_density_and_grad([z, z])[0], log_density(z), rtol=1e-13)


@pytest.mark.parametrize("shape", [1e4, 1e12])
def test_gamma_data_with_little_spread_keep_their_precision(shape):
    y = np.random.default_rng(2).gamma(shape, 1 / shape, 100)
    model = fe.from_log_density(lambda z: dist.Gamma(z[0], z[0]).log_prob(y).sum(), 1)
    with mpmath.workdps(60):
        a = mpmath.mpf(shape)
        terms = (a * mpmath.log(a * x) - mpmath.log(x) - a * x - mpmath.loggamma(a) for x in y)
        expected = float(sum(terms))
    assert model.log_density_and_grad([[shape]] * 2)[0] == pytest.approx(expected, rel=1e-9)


def test_a_slow_function_of_few_values_is_looked_up():
    answers = np.random.default_rng(5).integers(2, size=(200, 15))

    def model():
        by_class = dist.Bernoulli(logits=sample_normal("a", 4, 15)).log_prob(answers[:, None]).sum(-1)
        fe.factor("answers", special.logsumexp(by_class, axis=1))

    assert "index_1" in fe.Model(model).source()
    assert_matches_reference(fe.Model(model))


@pytest.mark.parametrize("columns", [(), (3,)])
def test_the_zeros_of_a_matrix_are_skipped(columns):
    rng = np.random.default_rng(6)
    X = rng.normal(size=(300, 200)) * (rng.random((300, 200)) < 0.02)

    def model():
        fe.factor("rows", np.sin(X @ sample_normal("b", 200, *columns)))
        fe.factor("columns", np.cos(sample_normal("c", *columns, 300) @ X))

    assert get_max_array_size(fe.Model(model)) < X.size / 10
    assert_matches_reference(fe.Model(model))


@pytest.mark.parametrize(
    "form",
    [
        lambda x, Q, s: -0.5 * x @ Q @ x,
        lambda x, Q, s: np.sum(x * (Q @ x)) / s,
        lambda x, Q, s: -(s * x) @ (Q @ (x / 3)),
    ],
)
def test_a_quadratic_form_takes_one_product(form):
    Q = np.random.default_rng(7).normal(size=(20, 20))
    model = fe.from_log_density(lambda z: form(z[1:] - 1, Q, np.exp(z[0])), 21)
    assert model.source().count("matmul") == 1
    assert_matches_reference(model)


@pytest.mark.parametrize(
    "chain",
    [
        lambda A, B, z: A @ (B @ z[:3]),
        lambda A, B, z: (z[:3] @ B.T / z[3]) @ A.T,
        lambda A, B, z: A @ (B @ z.reshape(3, 4)),
        lambda A, B, z: z.reshape(4, 3) @ B.T @ A.T,
        lambda A, B, z: A.reshape(5, 10, 40) @ -(B @ z.reshape(3, 4)),
        lambda A, B, z: A @ (B @ z.reshape(2, 3, 2)),
    ],
)
def test_two_matrices_of_data_are_multiplied_first(chain):
    rng = np.random.default_rng(8)
    A, B = rng.normal(size=(50, 40)), rng.normal(size=(40, 3))
    weights = rng.normal(size=chain(A, B, np.ones(12)).shape)
    model = fe.from_log_density(lambda z: np.sum(weights * np.tanh(chain(A, B, z) / 10)), 12)
    assert get_max_array_size(model) < A.size
    assert_matches_reference(model)


@pytest.mark.parametrize("shape", [(70, 5, 20), (20, 8, 70), (6, 70, 20), (70, 12, 9)])
def test_products_of_latent_matrices_are_tiled(shape):
    rows, inner, columns = shape
    y = np.random.default_rng(9).normal(size=(rows, columns))

    def factors():
        fe.sample(
            "y", dist.Cauchy(sample_normal("u", rows, inner) @ sample_normal("v", inner, columns), 1), obs=y
        )

    model = fe.Model(factors)
    assert model.source().count("matmul") == 3
    assert_matches_reference(model)


@pytest.mark.parametrize("name", ["covariance_matrix", "precision_matrix", "scale_tril"])
def test_a_multiple_of_a_known_matrix_is_factored_once(name):
    K = np.eye(12) + 0.5
    K = np.linalg.cholesky(K) if name == "scale_tril" else K

    def model():
        fe.sample("u", dist.MultivariateNormal(np.zeros(12), **{name: np.exp(sample_normal("s")) * K}))

    source = fe.Model(model).source()
    assert "cholesky" not in source and "solve" not in source
    assert_matches_reference(fe.Model(model))


@pytest.mark.parametrize("offset", [1e6, 1e12])
def test_sufficient_statistics_keep_their_precision_far_from_zero(offset):
    y = offset + np.random.default_rng(2).normal(size=500)
    model = fe.from_log_density(lambda z: -np.sum((y - z[0]) ** 2), 1)
    with mpmath.workdps(60):
        residuals = [mpmath.mpf(value) - mpmath.mpf(offset + 0.25) for value in y]
        value, derivative = float(-sum(r * r for r in residuals)), float(2 * sum(residuals))
    actual = model.log_density_and_grad([[offset + 0.25]] * 2)
    np.testing.assert_allclose([actual[0][0], actual[1][0, 0]], [value, derivative], rtol=1e-13)


def test_linear_terms_keep_their_precision_far_from_zero():
    rng = np.random.default_rng(2)
    y, group = 1e12 + rng.normal(size=500), rng.integers(2, size=500)

    def log_density(z):
        return z[2] * np.sum(y - z[0]) + np.sum(z[:2][group] - y) / z[2] + 3 * (z[1] - y[0])

    z = np.array([1e12 + 0.25, 1e12 - 0.5, 0.3])
    values, _ = fe.from_log_density(log_density, 3).log_density_and_grad([z, z])
    np.testing.assert_allclose(values, log_density(z), rtol=1e-13)


def test_long_sums_keep_their_precision():
    x = 0.1 + 1e-9 * np.arange(2_000_000)
    model = fe.from_log_density(lambda z: np.sum(np.abs(x - z[0])), 1)
    assert model.log_density(np.zeros((2, 1)))[0] == pytest.approx(x.sum(), rel=2e-14)


@pytest.mark.parametrize("function", [np.log, np.log1p])
def test_summed_logs_handle_extreme_factors(function):
    x = np.exp(np.random.default_rng(3).uniform(-1, 1, 300))
    model = fe.from_log_density(lambda z: z[1] * np.sum(function(z[0] * x)), 2)
    assert "accumulate_log" in model.source()
    scales = np.array([1e-300, 1e-20, 1.0, 1e200, np.inf, 0.0, -0.3 if function is np.log1p else 0.5])
    with np.errstate(divide="ignore"):
        expected = 3 * function(scales[:, None] * x).sum(1)
    actual, _ = model._target(True, False)(np.column_stack([scales, np.full(7, 3.0)]))
    np.testing.assert_allclose(actual, expected, rtol=1e-13)


def test_a_variance_needs_no_root_and_must_still_be_positive():
    x, y = np.linspace(1, 2, 20), np.linspace(-1, 1, 20)
    model = fe.from_log_density(lambda z: dist.Normal(z[0], np.sqrt(z[1] + x)).log_prob(y).sum(), 2)
    assert "sqrt" not in model.source()
    expected = stats.norm.logpdf(y, 0.3, np.sqrt(0.5 + x)).sum()
    assert model.log_density_and_grad([[0.3, 0.5]] * 2)[0] == pytest.approx(expected, rel=1e-14)
    with pytest.raises(fe.ModelError):
        model.log_density_and_grad([[0.3, -1.5]] * 2)


def test_many_solves_share_one_factor():
    y = np.random.default_rng(4).normal(size=(500, 3))

    def model():
        factor = fe.sample("factor", dist.LKJCholesky(3, 2.0)) * special.expit(sample_normal("scale", 3, 1))
        fe.sample("y", dist.MultivariateNormal(sample_normal("mean", 3), scale_tril=factor), obs=y)

    assert generate_source(fe.Model(model)).work_vectors < 100
    assert_matches_reference(fe.Model(model))


def test_many_draws_on_a_large_matrix_match_the_reference(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    rng = np.random.default_rng(8)
    X, y = rng.normal(size=(3001, 100)), rng.integers(2, size=3001)
    model = fe.Model(lambda: fe.sample("y", dist.Bernoulli(logits=X @ sample_normal("b", 100)), obs=y))
    q = fe.MeanField(np.zeros(100), np.full(100, 0.1))
    for draws in 9, 70:  # the second takes wider blocks, if the processor has room for them
        noise = rng.normal(size=(draws, 100))
        (actual, gradient), (reference_value, expected) = (
            x.elbo_and_grad(model, q, noise=noise) for x in (fe, reference)
        )
        assert actual.value == pytest.approx(reference_value.value, rel=1e-13)
        np.testing.assert_allclose(gradient.scale, expected.scale, rtol=1e-10)
        assert fe.elbo_and_grad(model, q, noise=noise, threads=1)[0] == actual
