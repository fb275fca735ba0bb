"""Improper posteriors whose ELBO has a maximum, and proper ones that resemble them."""

import numpy as np
import pytest

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.distributions import constraints
from fastelbo.fitting import Reason, optimise

# A function of two latents, and its gradient.
RIDGES = {
    "sum": lambda a, b: (a + b, 1 + 0 * a, 1 + 0 * b),
    "product": lambda a, b: (a * b, b, a),
    "product near zero": lambda a, b: (a * b + 2, b, a),
    "parabola": lambda a, b: (a + b**2, 1 + 0 * a, 2 * b),
}


def make_ridge(kind, prior_sd):
    """The data put one function of z[0] and z[1] at two. z[2] has nothing to do with them."""

    def density(z):
        mean, *slopes = RIDGES[kind](z[:, 0], z[:, 1])
        pull = -z / np.array([prior_sd, prior_sd, 1]) ** 2
        value = 0.5 * np.sum(pull * z, axis=1) - 15 * (mean - 2) ** 2
        return value, pull + 30 * (2 - mean)[:, None] * np.column_stack([*slopes, 0 * mean])

    return fe.from_gradient(density, 3, batched=True)


@pytest.mark.parametrize("family", ["auto", "meanfield"])
@pytest.mark.parametrize("kind", RIDGES)
def test_a_flat_ridge_is_named(kind, family):
    for seed in range(3):
        outcome = optimise(make_ridge(kind, np.inf), family=family, seed=seed)
        assert (outcome.converged, outcome.reason) == (False, Reason.IMPROPER)
        assert "'z'[0] and 'z'[1]," in outcome.message


@pytest.mark.parametrize("prior_sd", [10, 1e6])
@pytest.mark.parametrize("family", ["auto", "meanfield"])
@pytest.mark.parametrize("kind", RIDGES)
def test_a_vague_prior_ends_the_ridge(kind, family, prior_sd):
    assert optimise(make_ridge(kind, prior_sd), family=family, seed=0).converged


def test_a_ridge_with_cauchy_tails_is_proper():
    def density(z):
        misfit, b = z.sum(axis=1, keepdims=True), z[:, 1:] / 1000
        return (-15 * misfit**2 - np.log1p(b**2))[:, 0], -30 * misfit - [0, 0.002] * b / (1 + b**2)

    assert optimise(fe.from_gradient(density, 2, batched=True), family="meanfield", seed=0).converged


def test_a_ridge_that_ends_at_a_boundary_is_not_improper():
    def density(z):
        misfit = z.sum(axis=1, keepdims=True)
        return np.where(np.abs(z).max(axis=1) < 1000, -15 * misfit[:, 0] ** 2, -np.inf), -30 * misfit * [1, 1]

    assert optimise(fe.from_gradient(density, 2, batched=True), family="meanfield", seed=0).converged


def test_an_intercept_beside_many_flat_effects_is_named():
    def density(z):
        misfit = 1 - z[:, :1] - z[:, 1:]
        return -0.5 * np.sum(misfit**2, axis=1), np.column_stack([misfit.sum(axis=1), misfit])

    outcome = optimise(fe.from_gradient(density, 500, batched=True), family="meanfield", seed=0)
    assert outcome.reason is Reason.IMPROPER


def make_flat_prior(name, support=constraints.real):
    return fe.sample(name, dist.ImproperUniform(support, (), ()))


def mean_model(mean):
    def model(y):
        fe.sample("y", dist.Normal(mean(), fe.sample("sd", dist.HalfNormal(2))), obs=y)

    return fe.Model(model, np.random.default_rng(0).normal(2, 1, 30))


def groups_model():
    return fe.sample("effect", dist.Normal(make_flat_prior("a") * np.ones(5), 1))[np.arange(30) % 5]


@pytest.mark.parametrize("family", ["auto", "meanfield"])
@pytest.mark.parametrize("support", [constraints.real, constraints.positive])
def test_two_sites_that_only_appear_as_a_product_are_named(support, family):
    outcome = optimise(
        mean_model(lambda: make_flat_prior("a", support) * make_flat_prior("b", support)),
        family=family,
        seed=0,
    )
    assert outcome.reason is Reason.IMPROPER
    assert " 'a' and 'b'," in outcome.message


# With a flat prior on a, and p on b, the marginal density of a in a * b falls as p(1 / a) / a.
MEANS = {
    "'a' and 'b'": lambda: make_flat_prior("a") * fe.sample("b", dist.Normal(1, 1)),
    "'a' and 'rate'": lambda: (
        make_flat_prior("a", constraints.positive) * fe.sample("rate", dist.Exponential(1))
    ),
    "'a', 'effect' and 'b'": lambda: groups_model() + make_flat_prior("b"),
}


@pytest.mark.parametrize("family", ["auto", "meanfield"])
@pytest.mark.parametrize("names", MEANS)
def test_a_ridge_that_moves_a_latent_with_a_proper_prior_is_named(names, family):
    outcome = optimise(mean_model(MEANS[names]), family=family, seed=0)
    assert outcome.reason is Reason.IMPROPER
    assert f" {names}," in outcome.message


@pytest.mark.parametrize("family", ["auto", "meanfield"])
def test_a_prior_that_vanishes_at_zero_ends_the_ridge(family):
    model = mean_model(lambda: make_flat_prior("a", constraints.positive) * fe.sample("b", dist.Gamma(3, 1)))
    assert optimise(model, family=family, seed=0).converged


def test_many_effects_follow_their_flat_centre_along_a_ridge():
    def model(y):
        effect = fe.sample("effect", dist.Normal(make_flat_prior("a") * np.ones(400), 1))
        fe.sample("y", dist.Normal(effect + make_flat_prior("b"), 1), obs=y)

    outcome = optimise(fe.Model(model, np.random.default_rng(0).normal(size=400)), family="meanfield", seed=0)
    assert outcome.reason is Reason.IMPROPER
