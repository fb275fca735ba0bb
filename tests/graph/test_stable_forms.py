import mpmath
import numpy as np
import pytest
from scipy import special

import fastelbo as fe
from fastelbo import reference


def expit(x):
    return 1 / (1 + mpmath.exp(-x))


# An expression, the same in exact arithmetic, and a point where float64 fails on it as written.
UNSTABLE_FORMS = [
    (lambda x: np.log(3 * np.exp(x)), lambda x: mpmath.log(3 * mpmath.exp(x)), -800),
    (lambda x: np.log(np.exp(x) / 3), lambda x: mpmath.log(mpmath.exp(x) / 3), 800),
    (lambda x: np.log(special.expit(x)), lambda x: mpmath.log(expit(x)), -800),
    (lambda x: np.log(1 - special.expit(x)), lambda x: mpmath.log(1 - expit(x)), 50),
    (lambda x: np.log1p(-1 / (1 + np.exp(-x))), lambda x: mpmath.log(1 - expit(x)), 50),
    (lambda x: np.log(np.exp(x) / (1 + np.exp(x))), lambda x: mpmath.log(expit(x)), -800),
    (lambda x: np.log(1 + np.exp(x)), lambda x: mpmath.log(1 + mpmath.exp(x)), 800),
    (lambda x: np.log(1 - np.exp(x)), lambda x: mpmath.log(1 - mpmath.exp(x)), -1e-20),
    (lambda x: np.log(1 + x), lambda x: mpmath.log(1 + x), 1e-20),
    (
        lambda x: np.log(np.exp(x) + np.exp(2 * x)),
        lambda x: mpmath.log(mpmath.exp(x) + mpmath.exp(2 * x)),
        500,
    ),
    (lambda x: np.log(np.exp(x * np.ones(3)).sum()), lambda x: mpmath.log(3 * mpmath.exp(x)), -900),
    (lambda x: np.log(special.softmax(x * np.arange(3))[0]), lambda x: -2 * x, 400),
]


def discard_nan_values(z):
    """At negative z, every term has a NaN derivative in what it discards."""
    roots = np.sqrt(z * np.array([1.0, -1.0]))
    impossible = special.logsumexp(z[0] + np.full(3, -np.inf))
    return (
        np.where(z[0] > 0, np.sqrt(z[0]) * z[1], z[0])
        + np.where(z[0] > 0, np.log(z) @ z + np.linalg.cholesky(np.diag(z)).sum(), 0.0)
        + np.where(z[0] > 0, fe.scan(lambda c, x: (np.sqrt(c * x), None), 1.0, z)[0], 0.0)
        + roots[1]
        + roots[[1, 1]].sum()
        + special.xlogy(0.0, z[0])
        + np.logaddexp(impossible, z[1])
    )


@pytest.mark.parametrize("evaluate", [fe.Density.log_density_and_grad, reference.log_density_and_grad])
def test_unstable_forms_are_rewritten(evaluate):
    def compute_weighted_sum(z):
        """The gradient in each weight is the value of its expression."""
        return sum(
            weight * f(x) for (weight, x), (f, _, _) in zip(z.reshape(-1, 2), UNSTABLE_FORMS, strict=True)
        )

    model = fe.from_log_density(compute_weighted_sum, 2 * len(UNSTABLE_FORMS))
    point = np.array([(1.0, x) for _, _, x in UNSTABLE_FORMS])
    with mpmath.workdps(80):
        expected = [
            (float(f(mpmath.mpf(x))), float(mpmath.diff(f, x, h=1e-45))) for _, f, x in UNSTABLE_FORMS
        ]
    np.testing.assert_allclose(evaluate(model, point.ravel())[1].reshape(-1, 2), expected, rtol=1e-14)


@pytest.mark.parametrize("evaluate", [fe.Density.log_density_and_grad, reference.log_density_and_grad])
def test_discarded_values_leave_no_nan_in_the_gradient(evaluate):
    value, gradient = evaluate(fe.from_log_density(discard_nan_values, 2), np.array([-1.0, -4.0]))
    np.testing.assert_allclose([value, *gradient], [-1 + 6 - 4, 1, 1 - 0.75])


def test_zero_times_nan_stays_nan():
    with pytest.raises(fe.ModelError, match="NaN"):
        fe.from_log_density(lambda z: 0 * np.sqrt(z[0]), 1).log_density([-1.0])


DOSES = np.array([0.0, 0.0, 1.0, 3.0, 10.0])
POINTS = np.array([[0.0, 1.0], [2.0, 0.5], [2.0, 3.0]])

# Smooth in z, though a chain rule taken literally meets zero times infinity.
CURVES = {
    "hill": lambda z: 1 / (1 + (DOSES / np.exp(z[0])) ** z[1]),
    "hill, inverted": lambda z: z[0] / (1 + (np.exp(z[0]) / DOSES) ** z[1]),
    "hill, negative power": lambda z: z[0] / (1 + (DOSES / z[0]) ** -z[1]),
    "log-logistic": lambda z: special.expit(z[1] * (np.log(DOSES) - z[0])),
    "log of a ratio": lambda z: special.ndtr(z[1] * np.log(DOSES / z[0])),
    "growth": lambda z: z[0] / (1 + np.exp(z[1] * (300 * DOSES - 300))),
    "floored dose": lambda z: z[0] / (1 + (np.exp(z[0]) / np.maximum(DOSES, 1e-9)) ** np.exp(z[1])),
    "distances": lambda z: np.exp(-np.linalg.norm((POINTS[:, None] - POINTS) / z, axis=-1)),
    "roots": lambda z: np.cbrt(z[0] * DOSES) + np.hypot(z[0] * DOSES, z[1] * DOSES),
}


@pytest.mark.parametrize("name", CURVES)
def test_zeros_and_infinities_in_data_leave_gradients_finite(name):
    def compute_total(z):
        with np.errstate(all="ignore"):
            return np.sum((CURVES[name](z) - 0.3) ** 2)

    model, z = fe.from_log_density(compute_total, 2), np.array([1.3, 0.6])
    expected = [(compute_total(z + step) - compute_total(z - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    for value, gradient in model.log_density_and_grad(z), reference.log_density_and_grad(model, z):
        np.testing.assert_allclose([value, *gradient], [compute_total(z), *expected], rtol=1e-6, atol=1e-8)
    _, in_lanes = fe.elbo_and_grad(model, fe.MeanField(z, [1, 1]), noise=np.zeros((8, 2)))
    np.testing.assert_allclose(in_lanes.loc, expected, rtol=1e-6, atol=1e-8)
