"""Whole models from applied work, against SciPy and finite differences."""

import numpy as np
import pytest
from applied_models import JOINTS

import fastelbo as fe
from fastelbo import reference
from fastelbo.graph.flat_layout import split_points
from fastelbo.model.evaluation import evaluate_nodes


@pytest.mark.parametrize("function", JOINTS, ids=lambda function: function.__name__)
def test_density_and_gradient(function):
    model = fe.Model(function)
    z = np.random.default_rng(1).uniform(-1, 1, model.dim)
    jacobians = [site.log_jacobian for site in model.sites.values() if site.kind == "latent"]
    log_jacobian = sum(x.sum() for x in evaluate_nodes(jacobians, split_points(z[None], model.latents), 1))
    value, gradient = reference.log_density_and_grad(model, z)
    assert value - log_jacobian == pytest.approx(JOINTS[function](**model.constrain(z)), rel=1e-10)
    steps = 1e-6 * np.eye(model.dim)
    slopes = (reference.log_density(model, z + steps) - reference.log_density(model, z - steps)) / 2e-6
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-6)
