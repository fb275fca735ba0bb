"""Simulated models on which a plain optimiser fails, each with the arguments of its fit."""

from typing import NamedTuple

import numpy as np
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist

from . import simulate_workload

TIMES = np.linspace(1, 300, 60)
SIGNED, POSITIVE = dist.Normal(0, 1000), dist.HalfNormal(1000)


class Case(NamedTuple):
    model: fe.Density
    options: dict
    max_gap: float | None = None  # for a fit that a budget ends; it then need not converge


def make_curve(curve, prior, truth):
    def model(t, y):
        mean = curve(t, *(fe.sample(name, prior) for name in "abc"))
        sd = fe.sample("sd", dist.HalfNormal(100))
        with fe.plate("row", len(y)):
            fe.sample("y", dist.Normal(mean, sd), obs=y)

    return fe.Model(model, TIMES, np.random.default_rng(0).normal(curve(TIMES, *truth), 6))


def compute_decay(t, amplitude, rate, offset):
    return amplitude * np.exp(-rate * t) + offset


def make_decay_with_param():
    def model(t, y):
        rate = fe.param("rate", 1.0, constraint=dist.constraints.positive)
        mean = compute_decay(t, fe.sample("a", POSITIVE), rate, fe.sample("c", SIGNED))
        fe.sample("y", dist.Normal(mean, fe.sample("sd", dist.HalfNormal(100))), obs=y)

    return fe.Model(model, TIMES, np.random.default_rng(0).normal(compute_decay(TIMES, 250, 0.02, 40), 6))


def make_shifted_hierarchy(group_count):
    def model(group, y):
        mean, sd = fe.sample("mean", SIGNED), fe.sample("sd", dist.HalfNormal(100))
        effects = mean + sd * fe.sample("offset", dist.Normal(np.zeros(group_count), 1))
        with fe.plate("row", len(y)):
            fe.sample("y", dist.Normal(effects[group], 10), obs=y)

    rng, group = np.random.default_rng(0), np.arange(100 * group_count) % group_count
    return fe.Model(model, group, rng.normal(rng.normal(500, 40, group_count)[group], 10))


def make_mixture(centres, prior_centres, prior_sd):
    def model(y):
        weights = fe.sample("weights", dist.Dirichlet(np.full(len(centres), 2.0)))
        means = fe.sample("means", dist.Normal(prior_centres, prior_sd))
        sds = fe.sample("sds", dist.HalfNormal(np.full(len(centres), prior_sd)))
        fe.sample("y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, sds)), obs=y)

    return fe.Model(model, np.random.default_rng(0).normal(np.repeat(centres, 40)))


def make_labelled_mixture():
    centres, counts = np.array([-8.0, -4, 0, 4, 8]), [40, 120, 80, 100, 60]

    def model(y):
        weights = dist.Categorical(fe.sample("weights", dist.Dirichlet(np.full(5, 5.0))))
        components = dist.Normal(fe.sample("means", dist.Normal(centres, 2)), 1)
        fe.sample("y", dist.MixtureSameFamily(weights, components), obs=y)

    return fe.Model(model, np.random.default_rng(0).normal(np.repeat(centres, counts)))


def make_raw_poisson():
    def model(X, y):
        fe.sample("y", dist.Poisson(np.exp(X @ fe.sample("b", dist.Normal(np.zeros(3), 1e4)))), obs=y)

    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(400), rng.normal(5e4, 2e4, 400), rng.uniform(1990, 2020, 400)])
    return fe.Model(model, X, rng.poisson(np.exp(X @ [-39, 1e-5, 0.02])))


def make_random_walk():
    def model(y):
        x = fe.sample("x", dist.GaussianRandomWalk(fe.sample("step", dist.HalfNormal(1)), len(y)))
        fe.sample("y", dist.Normal(fe.sample("level", SIGNED) + x, 1), obs=y)

    rng = np.random.default_rng(0)
    return fe.Model(model, rng.normal(30 + np.cumsum(rng.normal(0, 0.3, 400))))


def make_horseshoe():
    def model(X, y):
        scales = fe.sample("tau", dist.HalfCauchy(0.1)) * fe.sample("local", dist.HalfCauchy(np.ones(60)))
        coefficients = scales * fe.sample("z", dist.Normal(np.zeros(60), 1))
        fe.sample("y", dist.Normal(X @ coefficients, fe.sample("sd", dist.HalfNormal(3))), obs=y)

    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 60))
    return fe.Model(model, X, rng.normal(X[:, :3] @ [6, -5, 4]))


def make_network():
    def model(X, y):
        first, second, third = (
            fe.sample(f"layer {index}", dist.Normal(np.zeros(shape), 1))
            for index, shape in enumerate([(3, 7), (7, 7), 7])
        )
        fe.sample("y", dist.Normal(np.tanh(np.tanh(X @ first) @ second) @ third, 0.1), obs=y)

    X = np.random.default_rng(0).normal(size=(60, 3))
    return fe.Model(model, X, np.sin(X[:, 0]))


def make_tight_sums():
    def model(y):
        first, second = (fe.sample(name, dist.Normal(np.zeros(200), 100)) for name in ("first", "second"))
        fe.sample("sum", dist.Normal(first + second, 1e-3), obs=y)
        fe.sample("part", dist.Normal(first * np.linspace(0.1, 2, 200), 10), obs=np.full(200, 50.0))

    return fe.Model(model, np.random.default_rng(0).normal(size=200))


def make_double_well():
    return fe.from_log_density(lambda z: np.sum(-20 * (z**2 - 1) ** 2 + 3 * z * np.array([1, -1, 1])), 3)


def make_cases():
    """Return the cases by name."""
    decay = make_curve(compute_decay, POSITIVE, [250, 0.02, 40])
    return {
        "decay": Case(decay, {}),
        "decay, minibatches": Case(decay, {"batch_size": 20}),
        "decay, param": Case(make_decay_with_param(), {}),
        "growth": Case(
            make_curve(
                lambda t, a, b, c: a * special.expit(b * (t - c)), dist.Uniform(0, 1000), [500, 0.04, 140]
            ),
            {},
        ),
        "wave": Case(
            make_curve(lambda t, a, b, c: a * np.exp(-b * t) * np.sin(c * t), POSITIVE, [200, 0.01, 0.1]), {}
        ),
        "log link": Case(make_curve(lambda t, a, b, c: np.exp(a + b * t) + c, SIGNED, [5.5, -0.02, 40]), {}),
        "12 shifted groups": Case(make_shifted_hierarchy(12), {}),
        "200 shifted groups": Case(make_shifted_hierarchy(200), {}),
        "vague mixture": Case(make_mixture([50, 60, 80], np.zeros(3), 100.0), {}),
        "labelled mixture": Case(make_labelled_mixture(), {}),
        "raw Poisson": Case(make_raw_poisson(), {}),
        "random walk": Case(make_random_walk(), {}),
        "random walk, mean-field": Case(make_random_walk(), {"family": "meanfield"}),
        "horseshoe": Case(make_horseshoe(), {"family": "meanfield"}),
        "network": Case(make_network(), {"family": "fullrank", "max_gradients": 100_000}, max_gap=50),
        "tight sums, mean-field": Case(make_tight_sums(), {"family": "meanfield"}),
        "spatial": Case(simulate_workload("spatial", areas=800, borders=2200).model(), {}),
        "wide horseshoe": Case(simulate_workload("horseshoe").model(), {"family": "meanfield"}),
        "predator and prey": Case(simulate_workload("predator_prey").model(), {}),
        "double well": Case(make_double_well(), {}),
    }
