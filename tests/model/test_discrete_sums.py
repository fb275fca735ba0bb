"""Summed-out discrete sites, against a sum over every joint value of the same model with them observed."""

import itertools

import numpy as np
import pytest
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.graph.flat_layout import split_points
from fastelbo.model.evaluation import evaluate_nodes

Y = np.array([-1.2, 0.3, 2.5])
SEEN = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 0]])


def sample_normal(name, *shape):
    return fe.sample(name, dist.Normal(np.zeros(shape), 1))


def mixture(sample_discrete):
    weights, mu = fe.sample("weights", dist.Dirichlet(np.ones(3))), sample_normal("mu", 3)
    sigma = fe.sample("sigma", dist.HalfNormal(np.ones(3)))
    with fe.plate("row", 3):
        z = sample_discrete("z", dist.Categorical(weights))
        fe.sample("y", dist.Normal(mu[z], sigma[z]), obs=Y)


def occupancy(sample_discrete):
    psi, p = fe.sample("psi", dist.Beta(1, 1)), fe.sample("p", dist.Beta(1, 1))
    with fe.plate("site", 3, dim=-2):
        z = sample_discrete("z", dist.Bernoulli(psi))
        with fe.plate("visit", 3, dim=-1):
            fe.sample("y", dist.Bernoulli(z * p), obs=SEEN)


def change_point(sample_discrete):
    rates = fe.sample("rates", dist.Exponential(np.ones(2)))
    day = sample_discrete("day", dist.DiscreteUniform(1, 4))
    fe.sample("y", dist.Poisson(np.where(np.arange(5) < day, rates[0], rates[1])), obs=[4, 5, 0, 1, 0])


def dawid_skene(sample_discrete):
    confusion = fe.sample("confusion", dist.Dirichlet(np.ones((2, 3, 3))))
    with fe.plate("item", 4):  # nobody rates the last
        z = sample_discrete("z", dist.Categorical(logits=sample_normal("prevalence", 3, 1)[:, 0]))
    item, rater = np.array([2, 0, 0, 1, 2]), np.array([0, 0, 1, 1, 1])
    fe.sample("y", dist.Categorical(confusion[rater, z[item]]), obs=[0, 2, 2, 1, 1])


def shared_plate(sample_discrete):
    table, logits = sample_normal("table", 2, 3), sample_normal("logits", 2, 3)
    with fe.plate("row", 2):
        a = sample_discrete("a", dist.Bernoulli(0.5))
        b = sample_discrete("b", dist.Categorical(logits=logits[a]))
        fe.sample("y", dist.Normal(table[a, b], 1), obs=Y[:2])
        fe.sample("w", dist.Normal(b, 1), obs=Y[1:])


def three_levels(sample_discrete):
    x = sample_normal("x", 3)
    top = sample_discrete("top", dist.Bernoulli(logits=x[0]))
    with fe.plate("group", 2, dim=-1):
        middle = sample_discrete("middle", dist.Bernoulli(logits=x[1] * top))
        with fe.plate("member", 2, dim=-2):
            low = sample_discrete("low", dist.Bernoulli(logits=middle - x[2]))
            fe.sample("y", dist.Normal(low + top * x[2], 1), obs=[[0.1, 1.0], [2.0, -1.0]])


def switches(sample_discrete):
    beta, on = sample_normal("beta", 3), sample_discrete("on", dist.Bernoulli(np.full(3, 0.3)))
    fe.sample("y", dist.Normal((SEEN + 0.5) @ (on * beta), 1), obs=Y)


def switches_by_row(sample_discrete):
    on = sample_discrete("on", dist.Bernoulli(logits=sample_normal("x", 2, 2)).to_event(2))
    fe.sample("y", dist.Normal(np.cumsum(on, axis=1).max(axis=1) ** 2, 1), obs=Y[:2])


def ragged_counts(sample_discrete):
    p = fe.sample("p", dist.Beta(2, 2))
    present = sample_discrete("present", dist.Binomial(np.array([1, 3, 2]), p))
    fe.sample("y", dist.Binomial(present, p), obs=[0, 2, 1])


def chain(sample_discrete):
    logits, state = sample_normal("logits", 2, 2), 0
    for t in range(3):
        state = sample_discrete(f"s{t}", dist.Categorical(logits=logits[state]))
        fe.sample(f"y{t}", dist.Normal(state, 1), obs=Y[t])


def recurrence(sample_discrete):
    decay, z = sample_normal("decay", 2), sample_discrete("z", dist.Bernoulli(np.full(3, 0.4)))
    _, path = fe.scan(lambda level, x: (decay[z] * level + x * z, level), np.ones(3), Y)
    fe.sample("y", dist.Normal(path, 1), obs=SEEN)


def partly_known(sample_discrete):
    z = sample_discrete("z", dist.Bernoulli(logits=sample_normal("x", 2)))
    filled = np.concatenate([np.ones(1), z])
    fe.sample(
        "y", dist.Normal(filled[::-1] + np.zeros(3).at[np.array([2, 0])].add(z)[[2, 0, 1]] * 0.5, 1), obs=Y
    )


def covariances(sample_discrete):
    scale = np.exp(sample_normal("scale", 2))
    with fe.plate("row", 3):
        z = sample_discrete("z", dist.Bernoulli(0.3))
        covariance = scale[z][:, None, None] * np.eye(3) + 0.5
        fe.sample("y", dist.MultivariateNormal(np.zeros(3), covariance), obs=SEEN)


def scatter_counts(sample_discrete):
    z = sample_discrete("z", dist.Categorical(logits=sample_normal("x", 2, 3)))
    fe.sample("y", dist.Normal(np.zeros(3).at[z].add(1.0), 1), obs=Y)


MODELS = [mixture, occupancy, change_point, dawid_skene, shared_plate, three_levels, switches]
MODELS += [switches_by_row, ragged_counts, chain, recurrence, partly_known, covariances, scatter_counts]


class BruteForce:
    """Every joint value of the discrete sites, with each site's terms there, at one point."""

    def __init__(self, f):
        self.model = model = fe.Model(f, fe.sample)
        self.z = np.random.default_rng(0).normal(size=model.dim)
        self.sites = [x for x in model.sites.values() if x.kind == "discrete"]
        self.ranges = {}
        for x in self.sites:
            support = getattr(x.distribution.support, "base_constraint", x.distribution.support)
            self.ranges[x.name] = range(
                int(np.min(support.lower_bound)), int(np.max(support.upper_bound)) + 1
            )
        site_values = [
            [np.reshape(v, x.shape) for v in itertools.product(self.ranges[x.name], repeat=x.value.size)]
            for x in self.sites
        ]
        self.values, self.terms = [], []
        for values in itertools.product(*site_values):
            given = dict(zip(self.ranges, values, strict=True))
            self.values.append(given)
            self.terms.append(self._compute_terms(f, given))
        self.joint = np.array([sum(x.sum() for x in terms.values()) for terms in self.terms])
        self.log_density = special.logsumexp(self.joint)
        self.weights = np.exp(self.joint - self.log_density)

    def _compute_terms(self, f, given):
        """Run the function on plain arrays, so that no graph is involved."""
        values, terms = self.model.constrain(self.z) | given, {}

        def sample(name, fn, obs=None):
            value = values[name] if obs is None else np.asarray(obs)
            terms[name] = np.asarray(fn.log_prob(value))
            return value

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fe, "sample", sample)
            fe.Model(lambda: f(sample))
        return terms

    def compute_probabilities(self, name):
        values = np.array([given[name] for given in self.values])
        return np.tensordot(self.weights, values[..., None] == np.array(self.ranges[name]), 1)


@pytest.fixture(scope="module", params=MODELS, ids=lambda f: f.__name__)
def brute_force(request):
    return BruteForce(request.param)


def test_the_kernel_gives_the_sum_over_all_values_and_its_gradient(brute_force):
    model, z = brute_force.model, brute_force.z
    jacobians = [x.log_jacobian for x in model.sites.values() if x.log_jacobian]
    jacobian = sum(x.sum() for x in evaluate_nodes(jacobians, split_points(z[None], model.latents), 1))
    values, gradients = model._target(True, False)(z[None])
    assert values[0] == pytest.approx(brute_force.log_density + jacobian, rel=1e-12)
    steps = 1e-6 * np.eye(model.dim)
    above, below = (model._evaluate_in_numpy(z + sign * steps, False)[0] for sign in (1, -1))
    np.testing.assert_allclose(gradients[0], (above - below) / 2e-6, rtol=1e-6, atol=1e-7)


def test_probabilities_are_those_of_the_joint(brute_force):
    actual = brute_force.model.discrete_probabilities(brute_force.model.constrain(brute_force.z))
    assert list(actual) == list(brute_force.ranges)
    for name, probabilities in actual.items():
        np.testing.assert_allclose(probabilities, brute_force.compute_probabilities(name), atol=1e-12)


def test_draws_follow_the_joint(brute_force):
    n = 20_000
    draws = brute_force.model._compute_site_values(np.tile(brute_force.z, (n, 1)), 0)
    for given, weight in zip(brute_force.values, brute_force.weights, strict=True):
        hits = np.all([(draws[name] == x).reshape(n, -1).all(axis=1) for name, x in given.items()], axis=0)
        assert abs(hits.mean() - weight) <= 4.5 * np.sqrt(weight / n) + 2 * (weight > 0) / n


def test_the_pointwise_likelihood_leaves_one_out(brute_force):
    for name, actual in brute_force.model.log_likelihood(brute_force.model.constrain(brute_force.z)).items():
        for index in np.ndindex(actual.shape):
            rest = [
                sum(x.sum() for other, x in terms.items() if other != name)
                + np.delete(terms[name], np.ravel_multi_index(index, actual.shape) if index else 0).sum()
                for terms in brute_force.terms
            ]
            assert actual[index] == pytest.approx(
                brute_force.log_density - special.logsumexp(rest), abs=1e-11
            )


def test_a_fit_of_discrete_latents_alone_is_exact():
    model = fe.Model(lambda: fe.sample("y", dist.Normal(fe.sample("z", dist.Bernoulli(0.5)), 1), obs=1.0))
    fit = fe.fit(model, seed=0)
    assert fit.converged and fit.elbo.value == pytest.approx(-1.138009, abs=1e-6)
    assert fit.sample(40_000, seed=0)["z"].mean() == pytest.approx(0.622459, abs=0.01)
