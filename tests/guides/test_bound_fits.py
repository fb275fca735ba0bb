"""Guides that train on the importance-weighted and Rényi bounds."""

import linear_autoencoder
import numpy as np
import pytest

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo._native.noise import standard_normal
from fastelbo.fitting.minibatch.guide_objective import GuideObjective
from fastelbo.fitting.minibatch.runner import MinibatchRunner
from fastelbo.optimisers.context import RunContext

positive = dist.constraints.positive
X = np.linspace(-2, 3, 6)


def row_model(x):
    with fe.plate("row", len(x)):
        fe.sample("x", dist.Normal(fe.param("gain", 1.5) * fe.sample("z", dist.Normal(0, 1)), 1), obs=x)


def shared_model(x):
    z = fe.sample("z", dist.Normal(0, 1))
    with fe.plate("row", len(x)):
        fe.sample("x", dist.Normal(fe.param("gain", 0.5) * z, 1), obs=x)


def row_guide(x):
    with fe.plate("row", len(x)):
        fe.sample("z", dist.Normal(fe.param("slope", 0.2) * x, np.exp(fe.param("log_scale", 0.0))))


def model_param_guide(x):
    with fe.plate("row", len(x)):
        fe.sample("z", dist.Normal(fe.param("slope", 0.2) * x, 1 / fe.param("gain", 1.5)))


def moving_support_guide(x):
    with fe.plate("row", len(x)):
        fe.sample("z", dist.Uniform(fe.param("slope", 0.2) * x - 1, fe.param("high", 2.0)))


def shared_guide(x):
    fe.sample("z", dist.Normal(fe.param("loc", -0.3), np.exp(fe.param("log_scale", 0.0))))


@pytest.mark.parametrize(
    ("function", "guide", "batch_size", "alpha"),
    [
        (row_model, row_guide, 2, 0.0),
        (row_model, row_guide, None, 0.4),
        (row_model, model_param_guide, 3, 0.0),
        (row_model, moving_support_guide, None, 0.0),
        (shared_model, shared_guide, None, 0.0),
    ],
)
def test_the_steps_are_unbiased_for_the_bound_and_its_gradient(function, guide, batch_size, alpha):
    model, guide = fe.Model(function, X), fe.Guide(guide)
    objective = GuideObjective(model, guide, batch_size, bound=(4, alpha))
    point = objective.make_point({})
    context = RunContext()
    value, gradient = MinibatchRunner(objective, context).estimate_gradient(
        point, 0, 60_000, 2, two_point=False
    )
    expected, expected_gradient = fe.renyi_bound_and_grad(
        model, guide, k=4, alpha=alpha, draws=400_000, seed=0
    )
    assert value == pytest.approx(expected.value, abs=0.02)
    for name, derivative in objective.build_result(gradient)[1].items():  # no param is constrained
        assert derivative == pytest.approx(expected_gradient[name], abs=0.04)
    assert context.gradient_count == 4 * 120_000


def test_a_step_equals_iw_elbo_on_the_same_noise():
    model, guide = fe.Model(row_model, X), fe.Guide(row_guide)
    objective = GuideObjective(model, guide, None, bound=(4, 0.4))
    objective.optimiser.start(objective.make_point({}), 0.0)
    noise = standard_normal(7, 1, 4 * len(X)).reshape(4, len(X))
    expected = fe.renyi_bound(model, guide, k=4, alpha=0.4, noise=noise).value
    assert objective.run(7, 0, 1, moving=False) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("batch_size", [None, 50])
def test_importance_weights_remove_the_bias_of_a_poor_encoder(batch_size):
    def wide_encoder(x):
        with fe.plate("row", len(x)):
            fe.sample("z", dist.Normal(fe.dense("encoder", x, 1), 0.7).to_event(1))

    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 1)) * [1.0, -1.0, 0.5] + 0.5 * rng.standard_normal((200, 3))
    model, _ = linear_autoencoder.make_model_and_guide(x, 1)
    log_likelihood, noise = linear_autoencoder.compute_optimum(x, 1)
    options = {"guide": wide_encoder, "batch_size": batch_size, "seed": 0, "progress": False}
    assert fe.fit(model, **options).params["noise"] > 1.2 * noise
    fit = fe.fit(model, k=32, **options)
    assert fit.converged
    assert fit.params["noise"] == pytest.approx(noise, rel=0.02)
    assert fe.iw_elbo(fit.model, fit.q, k=1000, seed=0).value == pytest.approx(log_likelihood, abs=0.4)


def test_the_renyi_bound_gives_the_variances_of_its_divergence():
    """At alpha = 1/2, each precision shrinks by sqrt(1 - correlation^2) (Li and Turner, 2016)."""

    def correlated_model():
        fe.sample("z", dist.MultivariateNormal(np.zeros(2), precision_matrix=np.array([[1, 0.8], [0.8, 1]])))

    def meanfield_guide():
        fe.sample("z", dist.Normal(0, fe.param("scale", np.ones(2), constraint=positive)).to_event(1))

    fit = fe.fit(fe.Model(correlated_model), guide=meanfield_guide, k=128, alpha=0.5, seed=0, progress=False)
    assert fit.converged
    assert fit.params["scale"] == pytest.approx(0.6**-0.5, rel=0.03)


def test_minibatches_with_a_shared_latent_are_refused():
    with pytest.raises(fe.ModelError, match=r"k=4 has no unbiased estimate.*'z' is not inside"):
        fe.fit(fe.Model(shared_model, X), guide=shared_guide, k=4, batch_size=2)


def test_a_discrete_guide_site_is_refused():
    model = fe.Model(lambda: fe.sample("z", dist.Bernoulli(0.3)))
    with pytest.raises(fe.ModelError, match=r"no unbiased gradient.*discrete site 'z'"):
        fe.fit(model, guide=lambda: fe.sample("z", dist.Bernoulli(logits=fe.param("logit", 0.0))), k=4)
