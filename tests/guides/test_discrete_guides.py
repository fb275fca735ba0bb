"""Score-function gradients, summed-out sites under a guide, and gamma draws, against exact expectations."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo.approximations.guides.scores import _compute_quantile
from fastelbo.fitting.minibatch.subsampling import subsample_sites
from fastelbo.graph.gradient import build_gradient
from fastelbo.graph.node import placeholder
from fastelbo.graph.ops.reductions import sum_all
from fastelbo.graph.ops.special_quantiles import log_gamma_quantile
from fastelbo.model.evaluation import evaluate_nodes

POSITIVE = dist.constraints.positive


def switches_model(y):
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(fe.sample("z", dist.Bernoulli(0.5)), 1), obs=y)


def shared_logit_guide(y):
    with fe.plate("row", len(y)):
        fe.sample("z", dist.Bernoulli(logits=fe.param("logit", 0.0)))


def assert_unbiased(model, guide, compute_exact, draws=4000):
    """Compare the ELBO and its gradient with `compute_exact(params)` and its finite differences."""
    params = dict(guide.complete(model).params)
    runs = [fe.elbo_and_grad(model, guide, draws=draws, seed=seed) for seed in range(20)]

    def assert_mean_matches(samples, expected):
        error = np.std(samples, axis=0, ddof=1) / np.sqrt(len(samples))
        assert np.all(error < 0.05)
        assert np.all(np.abs(np.mean(samples, axis=0) - expected) <= 4.5 * error + 1e-6)

    assert_mean_matches([estimate.value for estimate, _ in runs], compute_exact(**params))
    for name, value in params.items():
        steps = 1e-5 * np.eye(value.size).reshape(-1, *value.shape)
        above, below = (
            [compute_exact(**params | {name: value + s * step}) for step in steps] for s in (1, -1)
        )
        assert_mean_matches(
            [gradients[name].ravel() for _, gradients in runs], np.subtract(above, below) / 2e-5
        )


def test_a_guide_for_one_switch_reaches_the_posterior():
    model = fe.Model(switches_model, [1.0])
    estimate, gradients = fe.elbo_and_grad(model, fe.Guide(shared_logit_guide, {"logit": 0.5}), seed=0)
    assert (estimate.value, gradients["logit"]) == pytest.approx((-1.138009, 0), abs=1e-6)
    fit = fe.fit(model, guide=shared_logit_guide, seed=0, progress=False)
    assert special.expit(fit.q.params["logit"]) == pytest.approx(0.622459, abs=2e-3)


def test_each_row_is_scored_by_its_own_terms():
    model, guide = fe.Model(switches_model, np.ones(100)), fe.Guide(shared_logit_guide)
    gradients = [fe.elbo_and_grad(model, guide, draws=1, seed=seed)[1]["logit"] for seed in range(400)]
    assert np.mean(gradients) == pytest.approx(12.5, abs=0.25)
    assert np.std(gradients) == pytest.approx(1.25, rel=0.15)  # a quarter for each pair of unequal draws


def test_a_minibatch_scales_the_score_once():
    objective = fe.Guide(shared_logit_guide)._trace(
        fe.Model(switches_model, np.ones(100)), free=False, sticking=True
    )
    batch = subsample_sites(objective.sites, 1)
    for fed, data in batch.data.items():
        fed.op.array[:] = data[:1]
    logit, signs = objective.inputs["logit"], np.array(list(itertools.product([-1.0, 1.0], repeat=2)))
    known = {batch.local[x]: signs[:, [k]] for k, x in enumerate(objective.noise)} | {logit: np.zeros(4)}
    assert evaluate_nodes(build_gradient(batch.value, [logit]), known, 4)[0].mean() == pytest.approx(12.5)


def test_the_importance_weighted_bound_is_taken_by_row_and_has_no_gradient():
    def separated_model(y):
        with fe.plate("row", 2):
            fe.sample("y", dist.Normal(3 * fe.sample("z", dist.Bernoulli(0.5)), 1), obs=y)

    model, guide = fe.Model(separated_model, [3.0, 3.0]), fe.Guide(shared_logit_guide)
    bound = fe.iw_elbo(model, guide, k=2, draws=200_000, seed=0)
    assert bound.value == pytest.approx(-4.769977, abs=4 * bound.stderr)
    with pytest.raises(fe.ModelError, match=r"no unbiased gradient.*'z'"):
        fe.iw_elbo_and_grad(model, guide, k=2)


def test_dependent_discrete_and_continuous_sites():
    y, item = np.array([0.5, -1.0, 2.0]), np.array([1, 0, 1])

    def model():
        a = fe.sample("a", dist.Categorical(np.full((2, 3), 1 / 3)))
        b = fe.sample("b", dist.Bernoulli(logits=a.sum() - 2.0))
        x = fe.sample("x", dist.Normal(b, 1))
        fe.sample("y", dist.Normal(fe.param("mu", np.array([0.0, 1.0, -1.0]))[a[item]] + x, 1), obs=y)

    def guide():
        a = fe.sample("a", dist.Categorical(logits=fe.param("logits", np.array([[0.0, 1, 0], [1, 0, -1]]))))
        b = fe.sample("b", dist.Bernoulli(logits=fe.param("slope", 0.4) * a[0]))
        fe.sample("x", dist.Normal(fe.param("loc", np.array([0.2, -0.3]))[b], 1))

    def compute_exact(mu, logits, slope, loc):
        result = 0.0
        for *a, b in itertools.product(range(3), range(3), range(2)):
            a = np.array(a)
            log_q = special.log_softmax(logits, 1)[[0, 1], a].sum() + special.log_expit(
                (2 * b - 1) * slope * a[0]
            )
            log_p = -2 * np.log(3) + special.log_expit((2 * b - 1) * (a.sum() - 2.0))
            log_p += (stats.norm.logpdf(y, mu[a[item]] + loc[b]) - 0.5).sum() - 0.5 * (loc[b] - b) ** 2
            result += np.exp(log_q) * (log_p - log_q)
        return result

    assert_unbiased(fe.Model(model), fe.Guide(guide), compute_exact)


def test_the_score_passes_back_through_a_continuous_draw():
    def model():
        fe.sample("x", dist.Normal(0, 1))
        fe.sample("z", dist.Bernoulli(0.9))

    def guide():
        fe.sample("z", dist.Bernoulli(logits=fe.sample("x", dist.Normal(fe.param("loc", -0.5), 1))))

    def compute_exact(loc):
        nodes, weights = special.roots_hermitenorm(60)
        p = special.expit(loc + nodes)
        return (
            -0.5 * loc**2
            - weights @ (special.rel_entr(p, 0.9) + special.rel_entr(1 - p, 0.1)) / weights.sum()
        )

    assert_unbiased(fe.Model(model), fe.Guide(guide), compute_exact)


@pytest.mark.parametrize(
    ("make", "peer", "start"),
    [
        (dist.Poisson, stats.poisson, 6.0),
        (dist.Geometric, lambda p: stats.geom(p, loc=-1), 0.6),
        (lambda p: dist.Binomial(5, p), lambda p: stats.binom(5, p), 0.3),
    ],
)
def test_counts(make, peer, start):
    def compute_exact(p):
        counts = np.arange(200)
        return peer(p).pmf(counts) @ stats.poisson.logpmf(counts, 2) + peer(p).entropy()

    model = fe.Model(lambda: fe.sample("k", dist.Poisson(2.0)))
    assert_unbiased(model, fe.Guide(lambda: fe.sample("k", make(fe.param("p", start)))), compute_exact)


def test_poisson_draws_are_its_quantiles():
    rate, normal = np.geomspace(1e-6, 1e6, 25)[:, None], np.linspace(-7.01, 7.01, 57)
    counts = _compute_quantile(dist.Poisson(rate), normal)
    assert (stats.poisson.sf(counts, rate) <= special.ndtr(-normal)).all()
    assert (stats.poisson.cdf(counts - 1, rate) < special.ndtr(normal)).all()


def test_a_site_that_the_guide_lacks_is_summed_out_and_drawn():
    def model(y):
        with fe.plate("row", len(y)):
            z = fe.sample("z", dist.Bernoulli(fe.param("fraction", 0.5)))
            fe.sample("y", dist.Normal(z, 1), obs=y)

    model, guide = fe.Model(model, [1.0, 1.0]), fe.Guide(lambda y: None)
    assert fe.elbo(model, guide).value == pytest.approx(2 * -1.138009, abs=1e-6)
    assert guide.sample(model, 20_000, seed=0)["z"].mean() == pytest.approx(0.622459, abs=0.01)


def test_a_distribution_that_cannot_be_drawn_is_refused():
    def both_model():
        fe.sample("k", dist.NegativeBinomial2(1.0, 2.0))

    with pytest.raises(fe.ModelError, match=r"'k'.*cannot draw from NegativeBinomial2"):
        fe.elbo(fe.Model(both_model), fe.Guide(both_model))


def test_the_gamma_quantile_and_its_gradient():
    shape, normal = np.meshgrid(np.geomspace(1, 1e5, 31), np.linspace(-9, 9, 73))

    def compute_exact(a):
        tail = special.ndtr(-np.abs(normal))
        return np.log(np.where(normal < 0, special.gammaincinv(a, tail), special.gammainccinv(a, tail)))

    a = placeholder("a", shape.shape)
    node = log_gamma_quantile(a, normal)
    value, slope = evaluate_nodes([node, *build_gradient(sum_all(node), [a])], {a: shape[None]}, 1)
    np.testing.assert_allclose(value[0], compute_exact(shape), rtol=1e-12, atol=1e-12)
    differences = (compute_exact(shape * (1 + 1e-5)) - compute_exact(shape * (1 - 1e-5))) / (2e-5 * shape)
    np.testing.assert_allclose(slope[0], differences, rtol=1e-6)


def test_gamma_beta_and_dirichlet_guides():
    def model():
        fe.sample("rate", dist.Gamma(2.0, 3.0))
        fe.sample("fraction", dist.Beta(2.0, 1.5))
        fe.sample("parts", dist.Dirichlet(np.array([1.0, 2.0, 0.5])))

    def guide():
        fe.sample("rate", dist.Gamma(*fe.param("g", np.array([0.7, 2.0]), constraint=POSITIVE)))
        fe.sample("fraction", dist.Beta(*fe.param("b", np.array([3.0, 0.8]), constraint=POSITIVE)))
        fe.sample("parts", dist.Dirichlet(fe.param("d", np.array([0.6, 4.0, 1.0]), constraint=POSITIVE)))

    def compute_negative_kl(q, p):
        constant = special.gammaln(p.sum()) - special.gammaln(p).sum()
        return (
            stats.dirichlet.entropy(q) + constant + (p - 1) @ (special.digamma(q) - special.digamma(q.sum()))
        )

    def compute_exact(g, b, d):
        rate = (
            stats.gamma.entropy(g[0], scale=1 / g[1])
            + np.log(9 / g[1])
            + special.digamma(g[0])
            - 3 * g[0] / g[1]
        )
        return (
            rate
            + compute_negative_kl(b, np.array([2.0, 1.5]))
            + compute_negative_kl(d, np.array([1.0, 2.0, 0.5]))
        )

    assert_unbiased(fe.Model(model), fe.Guide(guide), compute_exact)


@pytest.mark.parametrize(
    ("fn", "peer"),
    [
        (dist.Chi2(3.0), stats.chi2(3)),
        (dist.InverseGamma(2.0, 3.0), stats.invgamma(2, scale=3)),
        (dist.StudentT(2.5, 1.0, 2.0), stats.t(2.5, 1, 2)),
        (dist.Gamma(0.05, 2.0), stats.gamma(0.05, scale=0.5)),
    ],
)
def test_draws_from_gamma_variables(fn, peer):
    def prior():
        fe.sample("x", fn)

    assert stats.kstest(fe.Guide(prior).sample(fe.Model(prior), 5000, seed=0)["x"], peer.cdf).pvalue > 1e-3


def test_tiny_concentrations_keep_a_finite_density():
    def sparse_model():
        size = fe.param("size", 1e-4, constraint=POSITIVE)
        fe.sample("parts", dist.Dirichlet(size * np.ones(3)))
        fe.sample("fraction", dist.Beta(size, size))
        fe.sample("rate", dist.Gamma(size, 1.0))

    assert reference.elbo(fe.Model(sparse_model), fe.Guide(sparse_model), seed=0).value == pytest.approx(
        0, abs=1e-8
    )
