"""Models that must give the same answer on streamed data as in memory."""

import numpy as np
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference

ROWS, COLUMNS, GROUPS = 301, 3, 5


def make_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROWS, COLUMNS)) + np.linspace(0, 2, ROWS)[:, None]  # partitions differ in mean
    group = np.sort(rng.integers(GROUPS, size=ROWS))  # and most lack some groups
    y = X @ [1.0, -0.5, 0.2] + 0.3 * group + rng.normal(size=ROWS)
    return {"X": X, "y": y, "label": (y > 1).astype(np.int8), "group": group}


def sample_coefficients(X):
    return fe.sample("beta", dist.Normal(np.zeros(X.shape[1]), 2))


def linear(X, y, label, group):
    mean = X @ sample_coefficients(X) + fe.sample("intercept", dist.Normal(0, 5))
    sigma = fe.sample("sigma", dist.HalfNormal(1))
    with fe.plate("row", len(y)) as rows:
        fe.sample("y", dist.Normal(mean[rows], sigma), obs=y[rows])


def logistic(X, y, label, group):
    fe.sample("label", dist.Bernoulli(logits=(X - 1) @ sample_coefficients(X)), obs=label)


def standardised(X, y, label, group):
    sigma = fe.sample("sigma", dist.Exponential(len(y) ** -0.5 / y.std()))
    shift = fe.sample("shift", dist.Uniform(y.min(), y.max()))
    fe.sample(
        "y", dist.StudentT(4, shift + (X - X.mean(0)) / X.std(0) @ sample_coefficients(X), sigma), obs=y
    )


def grouped(X, y, label, group):
    effect = fe.sample("effect", dist.Normal(np.zeros(group.max() + 1), 1))
    rate = np.exp(effect[group] + effect[-1 - group] * X[:, 0] / np.arange(1, len(y) + 1))
    fe.sample("count", dist.Poisson(rate).mask(y > 0), obs=group + label)


def softmax(X, y, label, group):
    weights = fe.sample("weights", dist.Normal(np.zeros((COLUMNS, GROUPS)), 1))
    fe.sample("group", dist.Categorical(logits=X @ weights), obs=group)


def explicit_factors(X, y, label, group):
    beta = sample_coefficients(X)
    logits = X @ beta
    fe.factor("fit", label @ logits + np.sum(special.log_expit(-logits)) - np.mean(logits**2))
    fe.factor("prior", -beta @ (X.T @ X / len(X)) @ beta)


def multivariate(X, y, label, group):
    lower = fe.sample("lower", dist.LKJCholesky(COLUMNS, 2.0))
    fe.sample("X", dist.MultivariateNormal(sample_coefficients(X), scale_tril=lower), obs=X)


def mixture(X, y, label, group):
    centres = fe.sample("centres", dist.Normal(np.array([-1.0, 1.0]), 1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(centres[fe.sample("kind", dist.Bernoulli(0.3))], 1), obs=y)


MODELS = [linear, logistic, standardised, grouped, softmax, explicit_factors, multivariate, mixture]


def make_points(model, count=11):
    return np.random.default_rng(1).uniform(-0.7, 0.7, (count, model.dim))


def assert_same_density(streamed, loaded):
    z = make_points(loaded)
    expected = reference.log_density_and_grad(loaded, z)
    for result in streamed.log_density_and_grad(z), reference.log_density_and_grad(streamed, z):
        for actual, expected_part in zip(result, expected, strict=True):
            np.testing.assert_allclose(actual, expected_part, rtol=1e-11, atol=1e-10)
