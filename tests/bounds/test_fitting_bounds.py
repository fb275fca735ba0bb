import numpy as np
import pytest
from bound_cases import LOG_EVIDENCE, make_gaussian_model
from scipy import optimize

import fastelbo as fe


@pytest.mark.parametrize("alpha", [0, 0.5])
def test_reaches_the_optimum_that_quadrature_finds(alpha):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    weights, power = weights / weights.sum(), 1 - alpha

    def compute_loss(x):
        z = x[0] + np.exp(x[1]) * nodes
        log_w = power * (z - np.exp(z) + 0.5 * nodes**2 + x[1])
        return -weights @ np.logaddexp.outer(log_w, log_w) @ weights / power

    best = optimize.minimize(compute_loss, [0.0, 0.0])
    fit = fe.fit(fe.from_log_density(lambda z: np.sum(z - np.exp(z)), 1), k=2, alpha=alpha, seed=0)
    assert fit.converged and "k = 2" in fit.message
    assert (
        compute_loss([fit.q.mean[0], np.log(fit.q.sd[0])]) - best.fun
        < 3e-4
        < compute_loss([-0.5, 0.0]) - best.fun
    )


@pytest.mark.parametrize("family", ["meanfield", "fullrank", "lowrank", "sparse"])
def test_every_family_improves_on_the_elbo_optimum(family):
    def compute_skewed_log_density(z):
        return np.sum(0.5 * z - np.exp(z)) - 0.05 * np.sum((z[1:] - z[:-1]) ** 2)

    model = fe.from_log_density(compute_skewed_log_density, 4)
    plain, tight = (fe.fit(model, family=family, k=k, seed=0) for k in (1, 8))
    before, after = (fe.iw_elbo(model, fit.q, k=8, draws=400_000, seed=1) for fit in (plain, tight))
    assert tight.converged and type(tight.q) is type(plain.q)
    assert after.value > before.value + 3 * after.stderr
    assert (tight.q.sd > plain.q.sd).all()


def test_an_exact_q_is_unchanged_and_max_gradients_is_respected():
    model = make_gaussian_model()
    assert fe.fit(model, k=16, seed=0).elbo.value == pytest.approx(LOG_EVIDENCE, abs=1e-3)
    budget = fe.fit(model, family="meanfield", seed=0).gradient_evaluations + 3000
    with pytest.warns(fe.ConvergenceWarning):
        fit = fe.fit(model, family="meanfield", k=16, seed=0, max_gradients=budget)
    assert fit.reason == "max_gradients" and fit.gradient_evaluations <= budget


@pytest.mark.parametrize("arguments", [{"k": 0}, {"k": 10**9}, {"alpha": 0.5}, {"k": 2, "alpha": 2}])
def test_invalid_objectives_are_rejected(arguments):
    with pytest.raises(ValueError, match=r"k |alpha"):
        fe.fit(make_gaussian_model(), **arguments)
