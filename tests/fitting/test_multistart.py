"""Initial points, restarts and labellings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo.fitting import optimise
from fastelbo.fitting.curvature import compute_whitening
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.initialisation.convexity import analyse_density
from fastelbo.optimisers.context import RunContext

X = np.random.default_rng(0).normal(size=(20, 3))
CONCAVE = {
    "logistic": lambda z: dist.Bernoulli(logits=X @ z).log_prob(1.0 * (X[:, 0] > 0)).sum(),
    "poisson": lambda z: dist.Poisson(np.exp(X @ z + z[np.arange(20) % 3])).log_prob(np.arange(20)).sum(),
    "laplace": lambda z: dist.Laplace(z[1:] - z[:-1], 2.0).log_prob(1.0).sum(),
    "weights of one sign": lambda z: np.exp(z) @ -np.arange(3.0),
}
NOT_CONCAVE = {
    "convex": lambda z: np.sum(z**2) / 3,
    "weights of both signs": lambda z: np.exp(z) @ np.array([-1.0, 3, -1]),
    "negative divisor": lambda z: -np.sum(z**2) / -3,
    "double well": lambda z: -np.sum((z**2 - 1) ** 2),
    "product": lambda z: -((z[0] * z[1] - 1) ** 2),
    "reciprocal": lambda z: -np.sum(3 / z),
    "heavy tails": lambda z: dist.Cauchy(X @ z, 1.0).log_prob(0.0).sum(),
    "mixture": lambda z: special.logsumexp(-((z - 1) ** 2)),
}


@pytest.mark.parametrize("name", CONCAVE | NOT_CONCAVE)
def test_only_a_concave_density_is_proved_so(name):
    model = fe.from_log_density((CONCAVE | NOT_CONCAVE)[name], 3)
    ends = np.random.default_rng(0).normal(0, 2, (2, 1000, 3))
    left, right, middle = (reference.log_density(model, z) for z in (*ends, ends.mean(axis=0)))
    lies_above_its_chords = (middle >= (left + right) / 2 - 1e-9).all()
    assert analyse_density(model).is_log_concave == lies_above_its_chords == (name in CONCAVE)


def test_a_poisson_regression_in_raw_units_needs_one_start_and_finds_the_estimate():
    def model(X, y):
        fe.sample("y", dist.Poisson(np.exp(X @ fe.sample("b", dist.Normal(np.zeros(3), 1e4)))), obs=y)

    rng = np.random.default_rng(0)
    raw = np.column_stack([np.ones(400), rng.normal(5e4, 2e4, 400), rng.uniform(1990, 2020, 400)])
    estimate = np.array([-39, 1e-5, 0.02])
    y = rng.poisson(np.exp(raw @ estimate))
    for _ in range(10):  # Newton's method
        rate = np.exp(raw @ estimate)
        estimate += np.linalg.lstsq(raw * np.sqrt(rate)[:, None], (y - rate) / np.sqrt(rate))[0]
    regression = fe.Model(model, raw, y)
    for seed in range(20):
        outcome = optimise(regression, seed=seed)
        assert outcome.converged
        assert (np.abs(outcome.q.mean - estimate) < 0.1 * outcome.q.sd).all()
    assert outcome.gradient_evaluations == optimise(regression, seed=seed, starts=1).gradient_evaluations


def clusters_model(X, count):
    weights = fe.sample("weights", dist.Dirichlet(np.ones(count)))
    with fe.plate("component", count):
        means = fe.sample("means", dist.Normal(X.mean(0), 2 * X.std(0)).to_event(1))
        scales = fe.sample("scales", dist.HalfNormal(X.std(0)).to_event(1))
    components = dist.Normal(means, scales).to_event(1)
    fe.sample("X", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=X)


def test_each_cluster_in_raw_units_gets_a_component():
    rng = np.random.default_rng(1)
    X = 100 + 8 * rng.normal(size=(6, 1, 3)) + rng.normal(size=(6, 25, 3))
    model = fe.Model(clusters_model, X.reshape(-1, 3), 6)
    for seed in range(3):
        means = model.constrain(optimise(model, seed=seed).q.mean)["means"]
        assert_allclose(np.sort(means, axis=0), np.sort(X.mean(1), axis=0), atol=0.1)


def test_five_components_take_the_labels_that_their_priors_favour():
    centres, weights = np.array([-8.0, -4, 0, 4, 8]), np.array([0.1, 0.3, 0.2, 0.25, 0.15])

    def mixture(y):
        shares = dist.Categorical(fe.sample("weights", dist.Dirichlet(np.full(5, 5.0))))
        components = dist.Normal(fe.sample("means", dist.Normal(centres, 2)), 1)
        fe.sample("y", dist.MixtureSameFamily(shares, components), obs=y)

    y = np.random.default_rng(0).normal(np.repeat(centres, (400 * weights).astype(int)))
    model = fe.Model(mixture, y)
    for seed in range(8):
        values = model.constrain(optimise(model, seed=seed).q.mean)
        assert_allclose(values["means"], centres, atol=0.4)
        assert_allclose(values["weights"], weights, atol=0.04)


def test_two_clusters_far_from_vague_priors_leave_no_component_unused():
    def mixture(y, named):
        def pair(name, prior):
            if named:
                return np.stack([fe.sample(name + "_one", prior), fe.sample(name + "_other", prior)])
            return fe.sample(name, prior.expand([2]))

        means = pair("mean", dist.Normal(0, 100))
        shares = dist.Categorical(fe.sample("weights", dist.Dirichlet(np.ones(2))))
        fe.sample(
            "y", dist.MixtureSameFamily(shares, dist.Normal(means, pair("sd", dist.HalfNormal(50)))), obs=y
        )

    y = np.random.default_rng(0).normal(np.repeat([55, 80], [100, 170]), 6)
    for named in False, True:
        model = fe.Model(mixture, y, named)
        for seed in range(5):
            values = model.constrain(optimise(model, seed=seed).q.mean)
            means = [values["mean_one"], values["mean_other"]] if named else values["mean"]
            assert_allclose(np.sort(means), [y[:100].mean(), y[100:].mean()], atol=1)


def test_components_that_are_kept_in_order_are_split():
    def mixture(y):
        shares = dist.Categorical(fe.sample("weights", dist.Dirichlet(np.ones(3))))
        means = fe.sample("means", dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,)))
        fe.factor("prior", dist.Normal(0, 1000).log_prob(means))
        components = dist.Normal(means, fe.sample("sd", dist.HalfNormal(np.full(3, 100))))
        fe.sample("y", dist.MixtureSameFamily(shares, components), obs=y)

    y = np.random.default_rng(0).normal(np.repeat([300, 380, 500], 100), 18)
    model = fe.Model(mixture, y)
    for seed in range(10):
        means = model.constrain(optimise(model, seed=seed).q.mean)["means"]
        assert_allclose(means, y.reshape(3, -1).mean(axis=1), atol=3)


def test_a_curvature_near_overflow_is_not_factored():
    def density(z):
        return np.zeros(len(z)), -z * 1.7e308 @ np.ones((3, 3)) / 2

    root = np.eye(3)
    with np.errstate(all="ignore"):
        assert (
            compute_whitening(
                DensityEvaluator(fe.from_gradient(density, 3, batched=True), RunContext()), np.zeros(3), root
            )
            is root
        )
