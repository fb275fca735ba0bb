"""Extremes where other libraries fail: through links and compiled models, and in distribution functions."""

import mpmath as mp
import numpy as np
import pytest
from distribution_harness import compute_directional_derivatives, evaluate_exact, evaluate_traced
from distribution_table import (
    binomial_log_mass,
    expit,
    negative_binomial_log_mass,
    normal_mass,
    poisson_log_mass,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from mpmath import exp, log
from numpy.testing import assert_allclose
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist

# A log density of one flat latent, the latent's value, and the right value and gradient.
KNOWN = [
    (lambda x: dist.NegativeBinomial2(np.exp(x), 6e16), 39, 4.0, -5.229910, 39 - np.exp(4)),
    (lambda x: dist.NegativeBinomial2(np.exp(4), np.exp(x)), 39, np.log(6e16), -5.229910, 0.0),
    (lambda x: dist.Poisson(1e9 * np.exp(x)), 1e9, 0.0, -11.280571, 0.0),
    (lambda x: dist.Poisson(x), 1e9, 1e9, -11.280571, 0.0),
    (lambda x: dist.Poisson(np.exp(x)), 3, -800.0, -2401.791759, 3.0),
    (lambda x: dist.Bernoulli(logits=x), 0, 800.0, -800.0, -1.0),
    (lambda x: dist.Bernoulli(logits=x), 1, 800.0, 0.0, 0.0),
    (lambda x: dist.Bernoulli(special.expit(x)), 0, 800.0, -800.0, -1.0),
    (lambda x: dist.TruncatedNormal(x, 1.0, low=40.0), 40.5, 0.0, -16.435497, 0.475031),
    (lambda x: dist.Beta(1.0, np.exp(x)), 0.0, np.log(8), 2.079442, 1.0),
]


def test_known_values_in_a_model():
    def model():
        for i, (make, value, *_) in enumerate(KNOWN):
            x = fe.sample(f"x{i}", dist.ImproperUniform(dist.constraints.real, (), ()))
            fe.sample(f"y{i}", make(x), obs=value)

    z, values, derivatives = np.array([case[2:] for case in KNOWN]).T
    compiled = fe.Model(model)
    for points in z, np.tile(z, (16, 1)):
        value, gradient = compiled.log_density_and_grad(points)
        assert_allclose(value, values.sum(), rtol=0, atol=4e-6)  # seven values, each to six decimals
        assert_allclose(np.atleast_2d(gradient)[0], derivatives, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 300])
def test_huge_counts_keep_precision_when_summed(rows):
    counts = np.random.default_rng(0).poisson(1e12, rows)

    def model():
        x = fe.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
        fe.sample("poisson", dist.Poisson(np.exp(x)), obs=counts)
        fe.sample("binomial", dist.Binomial(2e12, logits=x - np.log(1e12)), obs=counts)
        fe.sample("gamma", dist.Gamma(np.exp(x), 1.0), obs=counts)

    def reference(x):
        return sum(
            poisson_log_mass(k, exp(x))
            + binomial_log_mass(k, 2 * 10**12, expit(x - float(np.log(1e12))))
            + poisson_log_mass(exp(x) - 1, mp.mpf(k))
            for k in counts.tolist()
        )

    x = np.log(1e12) + 1e-7
    assert_allclose(
        fe.Model(model).log_density(np.full((16, 1), x)), evaluate_exact(reference, [x])[0], rtol=1e-9
    )


LINKS = {
    "probit": (lambda x: dist.Bernoulli(special.ndtr(x)).log_prob(0), lambda x: log(mp.ncdf(-x))),
    "cloglog": (lambda x: dist.Bernoulli(1 - np.exp(-np.exp(x / 4))).log_prob(0), lambda x: -exp(x / 4)),
    "product": (
        lambda x: dist.Bernoulli(0.5 * special.expit(x)).log_prob([0, 1]),
        lambda x: log(1 - expit(x) / 2) + log(expit(x) / 2),
    ),
    "binomial": (
        lambda x: dist.Binomial(7, special.expit(x)).log_prob(2),
        lambda x: binomial_log_mass(2, 7, expit(x), expit(-x)),
    ),
    "zero exposure": (
        lambda x: dist.Poisson(np.array([0.0, 2.0]) * np.exp(-abs(x))).log_prob([0, 1]),
        lambda x: poisson_log_mass(1, 2 * exp(-abs(x))),
    ),
    "overdispersed": (
        lambda x: dist.NegativeBinomial2(np.exp(x), 2.0).log_prob(3),
        lambda x: negative_binomial_log_mass(3, exp(x), 2),
    ),
    "Poisson hurdle": (
        lambda x: dist.HurdlePoisson(0.5, np.exp(-abs(x))).log_prob(2),
        lambda x: poisson_log_mass(2, exp(-abs(x))) - log(-2 * mp.expm1(-exp(-abs(x)))),
    ),
    "overdispersed hurdle": (
        lambda x: dist.HurdleNegativeBinomial2(0.5, np.exp(x), 1.0).log_prob(2),
        lambda x: negative_binomial_log_mass(2, exp(x), 1) - log(2 * expit(x)),
    ),
    "binomial hurdle": (
        lambda x: dist.HurdleDistribution(dist.Binomial(5, logits=x / 8), gate=0.5).log_prob(1),
        lambda x: binomial_log_mass(1, 5, expit(x / 8)) - log(2 - 2 * expit(-x / 8) ** 5),
    ),
    "ordered probit": (
        lambda x: np.log(special.ndtr(1 - x) - special.ndtr(-x)),
        lambda x: log(normal_mass(-x, 1 - x)),
    ),
    "half Cauchy": (
        lambda x: dist.HalfCauchy().log_prob(np.exp(x)),
        lambda x: log(2 / mp.pi / (1 + exp(2 * x))),
    ),
    "log normal": (lambda x: dist.LogNormal().log_prob(np.exp(x)), lambda x: log(mp.npdf(x)) - x),
    "beta": (
        lambda x: dist.Beta(2.0, 3.0).log_prob(special.expit(x)),
        lambda x: log(12 * expit(x) * expit(-x) ** 2),
    ),
    "Dirichlet": (
        lambda x: dist.Dirichlet([2.0, 3.0]).log_prob(dist.biject_to(dist.constraints.simplex)(x[None])),
        lambda x: log(12 * expit(x) * expit(-x) ** 2),
    ),
    "softmax": (
        lambda x: dist.Categorical(np.exp(x * np.arange(2)) / np.exp(x * np.arange(2)).sum()).log_prob(1),
        lambda x: log(expit(x)),
    ),
}


@pytest.mark.parametrize("name", LINKS)
@pytest.mark.parametrize("x", [-800.0, 0.7, 800.0])
def test_links_are_accurate_where_their_values_underflow(name, x):
    function, reference = LINKS[name]
    value, gradients = evaluate_traced(function, [x], [0])
    expected, derivatives = evaluate_exact(reference, [x], [0])
    assert_allclose(
        [value, *compute_directional_derivatives(gradients, [x], [0])],
        [expected, *derivatives],
        rtol=1e-11,
        atol=1e-11,
    )


def upper_gamma(a, x):
    return mp.gammainc(a, x, regularized=True)


def lower_beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


# A distribution, its exact CDF, its exact survival function, and values far out in both tails.
TAILS = [
    (dist.Normal(), mp.ncdf, lambda x: mp.ncdf(-x), [-500, -9, 9, 500]),
    (dist.Cauchy(), lambda x: mp.atan2(1, -x) / mp.pi, lambda x: mp.atan2(1, x) / mp.pi, [-1e200, 1e200]),
    (dist.StudentT(3.0), None, lambda x: lower_beta(1.5, 0.5, 3 / (3 + x**2)) / 2, [1e4, 1e120]),
    (dist.Laplace(), None, lambda x: exp(-x) / 2, [50, 900]),
    (dist.AsymmetricLaplace(0.0, 1.0, 2.0), None, lambda x: exp(-2 * x) / 5, [50, 900]),
    (dist.SoftLaplace(), lambda x: 2 / mp.pi * mp.atan(exp(x)), None, [-900, -30, 30]),
    (dist.Kumaraswamy(2.0, 3.0), lambda x: -mp.expm1(3 * mp.log1p(-x * x)), None, [1e-200, 1 - 1e-15]),
    (dist.Logistic(), expit, lambda x: expit(-x), [-900, -50, 50, 900]),
    (dist.Gumbel(), lambda x: exp(-exp(-x)), lambda x: -mp.expm1(-exp(-x)), [-9, -4, 50, 900]),
    (dist.HalfNormal(), lambda x: mp.erf(x / mp.sqrt(2)), lambda x: 2 * mp.ncdf(-x), [1e-200, 9, 500]),
    (dist.HalfCauchy(), None, lambda x: 2 * mp.acot(x) / mp.pi, [1e-100, 1e200]),
    (dist.LogNormal(), lambda x: mp.ncdf(log(x)), lambda x: mp.ncdf(-log(x)), [1e-200, 1e200]),
    (dist.Exponential(2.0), None, lambda x: exp(-2 * x), [1e-100, 30, 900]),
    (dist.Weibull(1.0, 3.0), lambda x: -mp.expm1(-(x**3)), lambda x: exp(-(x**3)), [1e-200, 4, 50]),
    (dist.Gamma(2.5), None, lambda x: upper_gamma(2.5, x), [1e-50, 60, 900]),
    (dist.InverseGamma(2.5), lambda x: upper_gamma(2.5, 1 / x), None, [1e-3, 1e50]),
    (dist.Pareto(1.0, 2.0), None, lambda x: x**-2, [1 + 1e-12, 1e200]),
    (dist.Beta(2.0, 30.0), None, lambda x: lower_beta(30, 2, 1 - x), [1e-50, 1 - 1e-15]),
    (dist.Poisson(900.0), lambda k: upper_gamma(k + 1, 900), None, [0, 1400]),
    (dist.Binomial(50, logits=40.0), lambda k: lower_beta(50 - k, k + 1, expit(mp.mpf(-40))), None, [0, 49]),
    (dist.NegativeBinomial2(1.0, 3.0), None, lambda k: lower_beta(k + 1, 3, 0.25), [40, 900]),
    (dist.Geometric(0.5), None, lambda k: 2 ** (-k - 1), [60, 2000]),
]


@pytest.mark.parametrize(
    "distribution, cdf, survival, values", TAILS, ids=[type(row[0]).__name__ for row in TAILS]
)
def test_far_tails_of_distribution_functions(distribution, cdf, survival, values):
    cdf, survival = cdf or (lambda x: 1 - survival(x)), survival or (lambda x: 1 - cdf(x))
    for method, reference in (distribution.log_cdf, cdf), (distribution.log_survival, survival):
        expected = [
            evaluate_exact(lambda x, reference=reference: log(reference(x)), [value])[0] for value in values
        ]
        assert_allclose(method(values), expected, rtol=1e-9, atol=1e-240)


def test_truncated_normal_moments_in_far_tails_and_narrow_intervals():
    # These tend to an exponential and to a uniform distribution.
    cut = dist.TruncatedNormal(low=[1e6, 1.0, -np.inf], high=[np.inf, 1 + 2.0**-30, np.inf])
    assert_allclose(cut.mean, [1e6 + 1e-6, 1 + 2.0**-31, 0.0], rtol=1e-14, atol=1e-14)
    assert_allclose(cut.variance, [1e-12, 2.0**-60 / 12, 1.0], rtol=1e-9)


@settings(max_examples=40)
@given(st.floats(0, 14), st.floats(-12, 0), st.floats(-4, 4), st.floats(-3, 18))
def test_counts_of_any_size(log_total, log_share, z, log_concentration):
    n, p, r = round(10**log_total), 0.5 * 10**log_share, 10**log_concentration
    k = min(max(round(n * p + z * np.sqrt(n * p)), 0), n)
    for distribution, reference, parameters in [
        (dist.Poisson, poisson_log_mass, [n * p]),
        (dist.Binomial, binomial_log_mass, [n, p]),
        (dist.NegativeBinomial2, negative_binomial_log_mass, [n * p, r]),
    ]:
        assert_allclose(
            distribution(*parameters).log_prob(k),
            evaluate_exact(reference, [k, *parameters])[0],
            rtol=3e-8,
            atol=2e-9,
        )
