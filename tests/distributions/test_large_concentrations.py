"""At any concentration, a density and its gradient are as exact as float64 inputs allow.

One standard deviation from the mean of Poisson(1e15), moving the rate to the next double changes the
true log density by 4e-9. No formula that rounds can be expected to do better than that, so errors are
measured against what a rounding of each argument does to the truth.
"""

import mpmath as mp
import numpy as np
import pytest
from distribution_harness import evaluate_traced
from distribution_table import (
    beta_log_density,
    binomial_log_mass,
    expit,
    gamma_log_density,
    log_beta,
    log_choose,
    multinomial_log_mass,
    negative_binomial_log_mass,
    poisson_log_mass,
    softmax,
    student_log_density,
    weibull_log_density,
    xlog,
)
from mpmath import exp, log
from numpy.testing import assert_allclose
from scipy import special

from fastelbo import distributions as dist

ROUNDINGS, FLOOR = 4, 1e-9
ULP = 2.0**-52
LOGITS = np.array([1.0, 0.0, -2.0])


def compute_beta_shapes(x, c):
    return special.expit(x) * c, (1 - special.expit(x)) * c


def compute_fractions(x):
    return np.array(softmax(x * LOGITS))


def dirichlet_log_density(y, a):
    return sum(map(xlog, a - 1, y / sum(y), strict=True)) - log_beta(*a)


# A distribution and its true log density at y, from a location x and a concentration c.
CASES = {
    "Gamma": (lambda x, c: dist.Gamma(c, c / np.exp(x)), lambda y, x, c: gamma_log_density(y, c, c / exp(x))),
    "Gamma by rate": (lambda x, c: dist.Gamma(c, x), lambda y, x, c: gamma_log_density(y, c, x)),
    "InverseGamma": (
        lambda x, c: dist.InverseGamma(c, c * x),
        lambda y, x, c: gamma_log_density(1 / y, c, c * x) - 2 * log(y),
    ),
    "Weibull": (lambda x, c: dist.Weibull(np.exp(x), c), lambda y, x, c: weibull_log_density(y, exp(x), c)),
    "StudentT": (lambda x, c: dist.StudentT(c, x), lambda y, x, c: student_log_density(y, c, x, 1)),
    "VonMises": (dist.VonMises, lambda y, x, c: c * mp.cos(y - x) - log(2 * mp.pi * mp.besseli(0, c))),
    "Beta": (
        lambda x, c: dist.Beta(*compute_beta_shapes(x, c)),
        lambda y, x, c: beta_log_density(y, expit(x) * c, expit(-x) * c),
    ),
    "Beta by shapes": (lambda x, c: dist.Beta(x * c, c), lambda y, x, c: beta_log_density(y, x * c, c)),
    "Beta near zero": (dist.Beta, beta_log_density),
    "Dirichlet": (
        lambda x, c: dist.Dirichlet(np.exp(x * LOGITS) / np.exp(x * LOGITS).sum() * c),
        lambda y, x, c: dirichlet_log_density(y, compute_fractions(x) * c),
    ),
    "Dirichlet by shapes": (
        lambda x, c: dist.Dirichlet(np.array([1.0, 2.0, 0.0]) * c + x),
        lambda y, x, c: dirichlet_log_density(y, np.array([c + x, 2 * c + x, x])),
    ),
    "Poisson": (lambda x, c: dist.Poisson(x * c), lambda y, x, c: poisson_log_mass(y, x * c)),
    "Poisson by logs": (
        lambda x, c: dist.Poisson(np.exp(x) * c),
        lambda y, x, c: poisson_log_mass(y, exp(x) * c),
    ),
    "NegativeBinomial2": (
        lambda x, c: dist.NegativeBinomial2(30 * np.exp(x), c),
        lambda y, x, c: negative_binomial_log_mass(y, 30 * exp(x), c),
    ),
    "NegativeBinomial2 of huge counts": (
        lambda x, c: dist.NegativeBinomial2(1e12 * np.exp(x), c),
        lambda y, x, c: negative_binomial_log_mass(y, 10**12 * exp(x), c),
    ),
    "Binomial": (
        lambda x, c: dist.Binomial(1e15, logits=x - np.log(c)),
        lambda y, x, c: binomial_log_mass(y, 10**15, expit(x - log(c))),
    ),
    "Multinomial": (
        lambda x, c: dist.Multinomial(1e14, logits=x * LOGITS),
        lambda y, x, c: multinomial_log_mass(y, compute_fractions(x)),
    ),
    **{
        f"BetaBinomial of {n:g}": (
            lambda x, c, n=n: dist.BetaBinomial(*compute_beta_shapes(x, c), n),
            lambda y, x, c, n=n: (
                log_choose(y, n - y)
                + log_beta(expit(x) * c + y, expit(-x) * c + n - y)
                - log_beta(expit(x) * c, expit(-x) * c)
            ),
        )
        for n in (40, 10**12)
    },
    **{
        f"DirichletMultinomial of {n:g}": (
            lambda x, c, n=n: dist.DirichletMultinomial(np.exp(x * LOGITS) * c, n),
            lambda y, x, c: (
                log_choose(*y) + log_beta(*(a := np.array([*map(exp, x * LOGITS)]) * c) + y) - log_beta(*a)
            ),
        )
        for n in (40, 10**12)
    },
}


def compute_reference_and_sensitivity(density, y, point, is_count):
    """The value and gradient in (x, log c), and how far roundings of the arguments move them."""
    with mp.workdps(90):
        y, step = np.vectorize(mp.mpf, otypes=[object])(np.asarray(y, float))[()], mp.mpf(10) ** -35

        def evaluate_with_gradient(y, x, log_c):
            middle = density(y, x, exp(log_c))
            perturbed = density(y, x + step, exp(log_c)), density(y, x, exp(log_c + step))
            return np.array([middle, *((each - middle) / step for each in perturbed)])

        x, log_c = map(mp.mpf, point)
        exact = evaluate_with_gradient(y, x, log_c)
        # The log of a rate or a shape has the absolute rounding of log c, wherever c enters it.
        perturbations = [
            evaluate_with_gradient(y, x + ULP * log_c, log_c),
            evaluate_with_gradient(y, x, log_c + ULP * log_c),
        ]
        if not is_count:
            perturbations.append(evaluate_with_gradient(y + ULP * y * (y == np.max(y)), x, log_c))
        return exact.astype(float), sum(abs(each - exact) for each in perturbations).astype(float)


@pytest.mark.parametrize("name", CASES)
def test_errors_are_within_a_few_roundings_of_the_arguments(name):
    make, density = CASES[name]
    for seed, c in enumerate([1e7, 1e11, 1e15]):
        point, y = np.array([0.7, np.log(c)]), make(0.7, c).sample(seed=seed)
        value, (gradient,) = evaluate_traced(
            lambda z, y=y: make(z[0], np.exp(z[1])).log_prob(y), [point], [0]
        )
        exact, sensitivity = compute_reference_and_sensitivity(density, y, point, make(0.7, c).is_discrete)
        errors = abs(np.r_[value, gradient] - exact)
        assert np.all(errors <= ROUNDINGS * sensitivity + FLOOR), (c, errors, sensitivity)


def test_variances_do_not_cancel():
    with mp.workdps(60):
        for k in 10.0, 49.0, 51.0, 1e4, 1e12:
            exact = mp.gamma(1 + 2 / mp.mpf(k)) - mp.gamma(1 + 1 / mp.mpf(k)) ** 2
            assert_allclose(dist.Weibull(1.0, k).variance, float(exact), rtol=1e-11)
            assert_allclose(
                dist.VonMises(0.0, k).variance, float(1 - mp.besseli(1, k) / mp.besseli(0, k)), 1e-13
            )
