"""Checks that every kind of imported model must pass."""

import pickle

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import fastelbo as fe

# Each library's "conjugate" model has log(rate) ~ Normal(0, 1), y ~ Normal(log(rate), 1), twice = 2 * rate.
Y = np.array([0.3, 1.1, 0.7])
MEAN, SD = Y.sum() / 4, 0.5
LOG_EVIDENCE = stats.multivariate_normal(np.zeros(3), np.eye(3) + 1).logpdf(Y)


def assert_same_density(actual, expected_pair, tolerance=1e-9):
    (value, gradient), (expected, expected_gradient) = actual, expected_pair
    assert np.isfinite(expected).all()
    assert_allclose(value, expected, rtol=tolerance, atol=tolerance)
    assert_allclose(
        gradient, expected_gradient, rtol=0, atol=tolerance * max(np.abs(expected_gradient).max(), 1)
    )


def check_conjugate(model, output_directory):
    """Fit, summarise, save, export and refine the conjugate model, and return the fit and its ArviZ data."""
    fit = fe.fit(model, seed=0, progress=False)
    assert fit.converged
    assert_allclose([fit.q.mean[0], fit.q.sd[0]], [MEAN, SD], atol=0.01)
    assert_allclose(fit.summary()["twice"].median, 2 * np.exp(MEAN), rtol=0.03)

    fit.save(output_directory / "conjugate.fit")
    assert (
        fe.load(output_directory / "conjugate.fit", pickle.loads(pickle.dumps(model))).elbo.value
        == fit.elbo.value
    )

    z = np.array([[-0.5], [1.5]])
    assert_allclose(model.constrain(z)["rate"], np.exp(z[:, 0]))
    assert_allclose(model.unconstrain(model.constrain(z)), z)
    assert_allclose(np.log(fe.refine(model, fit, seed=0).sample(400, seed=0)["rate"]).mean(), MEAN, atol=0.1)
    if not model.up_to_constant:
        assert_allclose(fe.evidence(model, fit, seed=0).log_evidence.value, LOG_EVIDENCE, atol=0.01)
    data = fit.to_arviz(50)
    assert_allclose(data.posterior["twice"], 2 * data.posterior["rate"])
    return fit, data
