"""Shapes, masks, supports, errors, and distributions that users write."""

import pickle

import numpy as np
import pandas as pd
import pytest
from distribution_harness import evaluate_traced
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.distributions import biject_to, constraints, transforms
from fastelbo.distributions.concentration_sums import sum_concentration_pair, sum_concentrations
from fastelbo.distributions.numerics import logsumexp
from fastelbo.graph.node import add, is_literal, placeholder
from fastelbo.graph.ops.elementwise import where
from fastelbo.graph.tracing import Tracer, to_node
from fastelbo.graph.traversal import sort_topologically

EQUAL_WEIGHTS = dist.Categorical([0.5, 0.5])


def make_latent(*shape):
    return Tracer(placeholder("x", shape))


def count_barriers(log_prob):
    """Count the terms of the form where(inside, 0, -inf) that are added to a density."""
    sums = [x for x in sort_topologically([to_node(log_prob)]) if x.op is add]
    choices = [x for node in sums for x in node.inputs if x.op is where]
    return sum(is_literal(x.inputs[1], 0) and is_literal(x.inputs[2], -np.inf) for x in choices)


class Rayleigh(dist.Distribution):
    arg_constraints = {"scale": constraints.positive}  # noqa: RUF012
    support = constraints.positive

    def __init__(self, scale):
        self.scale = scale
        super().__init__(np.shape(scale))

    def log_prob(self, value):
        return np.log(value / self.scale**2) - 0.5 * (value / self.scale) ** 2

    def sample(self, shape=(), *, seed=None):
        return np.random.default_rng(seed).rayleigh(self.scale, self.shape(shape))


def test_a_users_distribution_works_in_wrappers_and_models():
    scale = np.array([[1.0], [100.0]])
    wrapped = Rayleigh(scale).expand([2, 3]).mask([True, True, False]).to_event(1)
    assert_allclose(wrapped.log_prob([1.0, 2.0, np.nan]), stats.rayleigh(0, scale).logpdf([1, 2]).sum(1))
    assert_allclose(wrapped.sample(4000, seed=0).mean(0), np.tile(scale * np.sqrt(np.pi / 2), 3), rtol=0.05)
    model = fe.Model(lambda: fe.sample("y", Rayleigh(fe.sample("s", Rayleigh(1.0))), obs=2.0))
    assert_allclose(model.log_density([0.0]), stats.rayleigh.logpdf([1, 2]).sum())
    with pytest.raises(fe.ModelError, match="Rayleigh's scale must be positive"):
        Rayleigh(-1.0).check_parameters()


def test_an_overridden_density_is_used_by_wrappers():
    class Tempered(dist.Normal):
        def log_prob(self, value):
            return 0.5 * super().log_prob(value)

    assert_allclose(Tempered().expand([4]).to_event().log_prob(np.ones(4)), 2 * stats.norm.logpdf(1))


def test_shapes_of_wrappers():
    base = dist.Dirichlet(np.ones((2, 1, 3)), validate_args=True)
    assert base.expand_by([5]).batch_shape == (5, 2, 1)
    joint = pickle.loads(pickle.dumps(base.expand([2, 4]).to_event(1)))
    assert (joint.batch_shape, joint.event_shape, joint.support.event_dim) == ((2,), (4, 3), 2)
    assert joint.sample((6,), seed=0).shape == (6, 2, 4, 3)
    assert_allclose(joint.log_prob(joint.mean), [4 * np.log(2)] * 2)
    assert not dist.ImproperUniform(constraints.real, (), ()).expand([2]).to_event(1).is_proper


def test_enumeration():
    assert dist.Bernoulli([0.1, 0.2]).enumerate_support().tolist() == [[0, 0], [1, 1]]
    assert dist.Binomial(2, [0.1, 0.2]).enumerate_support(expand=False).tolist() == [[0], [1], [2]]
    assert not dist.Binomial([2, 3], 0.5).has_enumerate_support
    assert not dist.Poisson(1.0).has_enumerate_support


@pytest.mark.parametrize("convert", [list, pd.Series, np.uint8, np.float32, lambda x: np.int8(x)[::-1][::-1]])
def test_data_of_any_type(convert):
    assert_allclose(dist.Binomial(convert([127, 127]), 0.5).log_prob(convert([127, 0])), 127 * np.log(0.5))
    assert_allclose(dist.Bernoulli(logits=1.0).log_prob(convert([0, 1])), np.log(special.expit([-1, 1])))


@pytest.mark.parametrize(
    "distribution, value",
    [
        (dist.Uniform(0, 5), 7.0),
        (dist.HalfNormal(), -1.0),
        (dist.Exponential(), -1.0),
        (dist.LogNormal(), 0.0),
        (dist.Gamma(0.5), -1.0),
        (dist.Beta(2, 2), 1.5),
        (dist.Pareto(2, 2), 1.0),
        (dist.TruncatedNormal(low=1.0), 0.5),
        (dist.FoldedDistribution(dist.Normal()), -1.0),
        (dist.TransformedDistribution(dist.Normal(), transforms.ExpTransform()), -1.0),
        (dist.TransformedDistribution(dist.Exponential(), transforms.AffineTransform(1, -1)), 2.0),
        (dist.ImproperUniform(constraints.ordered_vector, (), (2,)), [2.0, 1.0]),
        (dist.Dirichlet([2.0, 2.0]), [0.7, 0.7]),
        (dist.LKJ(2), [[1.0, 2.0], [2.0, 1.0]]),
        (dist.Poisson(2.0), 1.5),
        (dist.Poisson(2.0), -1),
        (dist.Bernoulli(0.5), 2),
        (dist.Binomial(3, 0.5), 4),
        (EQUAL_WEIGHTS, 2),
        (EQUAL_WEIGHTS, -1),
        (dist.Multinomial(3, [0.5, 0.5]), [1, 1]),
        (dist.ZeroInflatedPoisson(0.5), -1),
        (dist.Mixture(EQUAL_WEIGHTS, dist.Uniform([0, 1], [2, 3])), 4.0),
        (dist.Mixture(EQUAL_WEIGHTS, [dist.Gamma(2.0), dist.Uniform(-1, 1)]), -2.0),
        (dist.Exponential().expand([2]).to_event(1), [1.0, -1.0]),
    ],
    ids=lambda x: type(x).__name__,
)
def test_outside_the_support(distribution, value):
    assert distribution.log_prob(value) == -np.inf
    actual, (gradient,) = evaluate_traced(distribution.log_prob, [value], [0])
    assert actual == -np.inf
    assert np.isfinite(gradient).all()
    with pytest.raises(fe.ModelError, match="outside the support"):
        distribution.check_observed(value)
    distribution.check_observed(value, mask=np.False_)
    assert distribution.mask(False).log_prob(value) == 0


@pytest.mark.parametrize(
    "function, inside, outside",
    [
        (lambda high: dist.Uniform(0, high).log_prob(2.0), 3.0, 1.0),
        (lambda low: dist.Pareto(low, 2.0).log_prob(2.0), 1.0, 3.0),
        (lambda low: dist.TruncatedNormal(low=low).log_prob(2.0), 1.0, 3.0),
        (lambda p: dist.Bernoulli(p).log_prob(1), 1 + 1e-15, 1.5),
        (lambda p: dist.Binomial(3, p).log_prob(0), 0.5, -0.5),
        (lambda rate: dist.Poisson(rate).log_prob(0), 0.5, -0.5),
    ],
)
def test_traced_bounds_and_parameters_that_exclude_the_data(function, inside, outside):
    assert np.isfinite(evaluate_traced(function, [inside], [0])[0])
    assert evaluate_traced(function, [outside], [0])[0] == -np.inf


@pytest.mark.parametrize(
    "make",
    [
        lambda: dist.Normal(make_latent()),
        lambda: dist.HalfNormal(),
        lambda: dist.Beta(2, 3).expand([2]).to_event(1),
        lambda: dist.Uniform(make_latent(), 5.0),
        lambda: dist.Uniform([0.1, 0.2], [0.3, 0.7]),
        lambda: dist.TruncatedNormal(low=make_latent()),
        lambda: dist.TruncatedGamma(2.0, high=np.exp(make_latent())),
        lambda: dist.Dirichlet(np.ones(3)).expand([2]),
        lambda: dist.LKJCholesky(3),
        lambda: dist.Wishart(4.0, np.eye(2)),
        lambda: dist.ZeroSumNormal(1.0, (3,)),
        lambda: dist.Mixture(EQUAL_WEIGHTS, dist.Exponential([1.0, 2.0])),
        lambda: dist.TransformedDistribution(dist.Beta(2, 3), transforms.AffineTransform(1.0, 2.0)),
    ],
)
def test_latent_log_prob_has_no_support_barrier(make):
    prior = make()
    transform = biject_to(prior.support)
    assert (
        count_barriers(prior.log_prob(transform(make_latent(*transform.inverse_shape(prior.shape()))))) == 0
    )
    assert (
        count_barriers(prior.log_prob(make_latent(*prior.shape()))) > 0 or prior.support is constraints.real
    )


@pytest.mark.parametrize(
    "distribution, message",
    [
        (dist.Normal(0, [1.0, -2.0]), "Normal's scale must be positive and finite, but is -2 at row 1"),
        (dist.Normal(np.inf), "loc must be finite"),
        (dist.Uniform(2, 1), r"high must be in \(2, inf\), but is 1"),
        (dist.NegativeBinomial2(-1, 1), "'s mean must be nonnegative"),
        (dist.Binomial(2.5, 0.5), "total_count must be a nonnegative whole number"),
        (dist.Bernoulli([[0.5, 1.5]]), r"probs must be in \[0, 1\], but is 1.5 at row 0, index \(0, 1\)"),
        (dist.Categorical([0.5, 0.6]), r"sum to 1, but is \[0.5, 0.6\]"),
        (dist.OrderedLogistic(0, [1, 0]), "cutpoints must be finite and strictly increasing"),
        (dist.MultivariateNormal(0, [[1, 2], [2, 1]]), "symmetric and positive definite"),
        (dist.Wishart(1.0, np.eye(3)), r"concentration must be in \(2, inf\)"),
        (dist.TruncatedNormal(low=2, high=1), "no mass between low and high"),
        (dist.TruncatedGamma(high=-1), "no mass between low and high"),
        (
            dist.Mixture(EQUAL_WEIGHTS, dist.Normal(0, [1, 0])).expand([3]).to_event(),
            "scale must be positive",
        ),
    ],
    ids=lambda x: type(x).__name__,
)
def test_bad_parameters_raise_in_every_call(distribution, message):
    zeros = np.zeros(distribution.shape())
    for call in distribution.check_parameters, distribution.sample, lambda: distribution.log_prob(zeros):
        with pytest.raises(fe.ModelError, match=message):
            call()
    distribution.check_parameters(mask=np.False_)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: dist.Normal(np.zeros(2), np.ones(3)), r"loc of shape \(2,\) with scale of shape \(3,\)"),
        (lambda: dist.Normal("a"), "Normal's loc: expected real numbers"),
        (lambda: dist.Bernoulli(), "exactly one of probs and logits"),
        (lambda: dist.Dirichlet(1.0), "concentration must be a vector"),
        (lambda: dist.MultivariateNormal(0, np.ones((2, 3))), "square matrix"),
        (lambda: dist.MultivariateNormal(np.zeros(3), np.eye(2)), "does not match"),
        (lambda: dist.Normal(np.zeros(2)).expand([3]), "cannot expand"),
        (lambda: dist.Normal().to_event(1), "cannot move 1 batch axes"),
        (lambda: dist.Normal(np.zeros(2)).mask([True] * 3), r"mask of shape \(3,\)"),
        (lambda: dist.Normal().mask(0.5), "true or false"),
        (lambda: dist.Normal(np.zeros(2)).log_prob(np.zeros(3)), r"value of shape \(3,\)"),
        (lambda: dist.Dirichlet([1, 1]).log_prob([1.0]), r"value of shape \(1,\)"),
        (lambda: dist.Normal().icdf(1.5), r"q must be in \[0, 1\]"),
        (lambda: dist.Mixture(EQUAL_WEIGHTS, dist.Normal(np.zeros(3))), "2 weights but 3 components"),
        (lambda: dist.ImproperUniform(constraints.simplex, (), ()), "event_shape"),
        (lambda: dist.ImproperUniform(constraints.real, (), ()).sample(), "cannot be drawn"),
        (lambda: dist.Uniform(0, make_latent()).check_observed([1.0, -1.0]), "-1 at row 1 is outside"),
        (lambda: dist.Gamma(make_latent()).check_observed([1.0, 0.0]), "0 at row 1 is on the edge"),
        (lambda: dist.Beta(1, 2).check_observed([0.0, 1.0]), "1 at row 1 is on the edge"),
        (lambda: dist.HurdleGamma(0.5, 2.0).check_observed([0.0, -1.0]), "-1 at row 1 is outside"),
        (lambda: dist.LeftCensoredDistribution(dist.LogNormal(), True).check_observed(0), "leaves nothing"),
        (lambda: dist.RightCensoredDistribution(dist.Weibull(1, 2), [1, 0]).check_observed([0, 0]), "row 1"),
        (lambda: dist.IntervalCensoredDistribution(dist.Normal(), 0, 0).log_prob([2, 1]), "the lower first"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(fe.ModelError, match=message):
        call()


def test_a_traced_distribution_cannot_draw():
    with pytest.raises(fe.TracingError, match=r"fe\.sample"):
        dist.Normal(make_latent()).expand([2]).sample()


@pytest.mark.parametrize("rows", [2, 6])
def test_masked_rows_do_not_affect_a_shared_matrix_gradient(rows):
    rng = np.random.default_rng(0)
    x, y, is_observed = rng.normal(size=(rows, 1)), rng.normal(size=(rows, 3)), np.arange(rows) > 0
    x[0] = y[0] = np.nan

    def make_likelihood(keep, mask):
        return lambda coefficient, factor: (
            dist.MultivariateNormal(x[keep] * coefficient, scale_tril=factor).mask(mask).log_prob(y[keep])
        )

    point = [rng.normal(size=3), np.tri(3)]
    masked, dropped = (
        evaluate_traced(f, point, [0, 1])
        for f in (make_likelihood(..., is_observed), make_likelihood(is_observed, True))
    )
    for actual, expected in zip([masked[0], *masked[1]], [dropped[0], *dropped[1]], strict=True):
        assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "distribution",
    [
        dist.Gamma(1e-3, 1e-3),
        dist.InverseGamma(1e-3, 1e-3),
        dist.Beta(1e-3, 1e-3),
        dist.Dirichlet(np.full(3, 1e-3)),
        dist.Poisson(1e25),
        dist.Geometric(1e-25),
        dist.NegativeBinomial2(1e25, 0.5),
        dist.TruncatedNormal(low=900.0),
        dist.TruncatedDistribution(dist.Logistic(), high=-900.0),
        dist.TruncatedDistribution(dist.Poisson(1e-9), low=1),
    ],
    ids=repr,
)
def test_draws_of_extreme_distributions_have_a_finite_density(distribution):
    assert np.isfinite(distribution.log_prob(distribution.sample(200, seed=0))).all()


def test_von_mises_draws_and_circular_moments():
    circular = dist.VonMises(3.0, 2.0)
    resultant = np.exp(1j * circular.sample(40_000, seed=0)).mean()
    assert_allclose([np.angle(resultant), 1 - abs(resultant)], [circular.mean, circular.variance], atol=0.02)


def test_probs_and_logits_derive_from_each_other():
    assert_allclose(dist.Binomial(3, logits=np.log(3)).probs, 0.75)
    assert_allclose(dist.Geometric(0.75).logits, np.log(3))
    assert_allclose(dist.Categorical(logits=np.log([1, 3])).probs, [0.25, 0.75])
    assert_array_equal(dist.Categorical([0.0, 1.0, 0.0]).sample(50, seed=0), 1)


def test_concentration_sum_is_matched():
    x, c = Tracer(placeholder("x", (4, 3))), Tracer(placeholder("c", (4, 1)))
    p = special.expit(x)
    for a, b in (p * c, c * (1 - p)), (x, c - x), ((1 - x) * c, x * c):
        assert sum_concentration_pair(a, b).node is c.node
    softmax = np.exp(x - logsumexp(x)[:, None])
    for fractions in softmax, np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True):
        assert sum_concentrations(fractions * c).node is c.node
    assert sum_concentration_pair(p * c, p * c).node is not c.node
    for other in np.exp(x) / np.exp(x).sum(axis=0) * c, softmax * x:
        assert sum_concentrations(other).node is np.sum(other, axis=-1, keepdims=True).node


def test_a_pickled_constraint_keeps_its_bijection():
    support = pickle.loads(pickle.dumps(dist.constraints.softplus_positive))
    assert_allclose(dist.biject_to(support)(0.0), np.log(2))


@pytest.mark.parametrize(
    "matrix, error, message",
    [
        ([0, 1], fe.ModelError, "one square matrix"),
        ([[0, 1], [2, 0]], fe.ModelError, "symmetric"),
        ([[0, -1], [-1, 0]], fe.ModelError, "nonnegative"),
        (sparse.csr_array([[0, 1, 0], [1, 0, 0], [0, 0, 0]]), fe.ModelError, "region 2 no neighbour"),
        (sparse.eye_array(10**6), fe.LimitError, "1,000,000 regions"),
    ],
)
def test_invalid_adjacency_matrix_is_rejected(matrix, error, message):
    with pytest.raises(error, match=message):
        dist.CAR(0.0, 0.5, 1.0, matrix)


def test_too_many_draws_are_refused():
    with pytest.raises(fe.LimitError, match="limit is 2,147,483,648"):
        dist.Dirichlet(np.ones(1000)).sample(10**7)


def test_argument_error_lists_the_signature():
    with pytest.raises(TypeError, match=r"Normal\(loc, scale\) got an unexpected keyword argument 'mu'"):
        dist.Normal(mu=0, sigma=1)
    with pytest.raises(TypeError, match=r"Weibull\(scale, concentration\) missing 1"):
        dist.Weibull(1.0)
