"""Whole models, against values computed in NumPyro and against the NumPy reference."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastelbo as fe
from benchmarks import workloads
from fastelbo import reference

SHARED = Path(__file__).resolve().parents[2] / "shared"
EXPECTED = SHARED / "suite" / "expected.json"


def assert_gradients_close(actual, expected_gradient):
    # An entry that is a sum of large terms which cancel cannot be closer than their rounding.
    assert_allclose(
        actual, expected_gradient, rtol=1e-8, atol=1e-13 * np.abs(expected_gradient).max(), equal_nan=False
    )


@pytest.mark.skipif(not EXPECTED.exists(), reason="needs ../shared")
@pytest.mark.parametrize("name", workloads.MAIN)
def test_log_density_matches_numpyro(name):
    expected = json.loads(EXPECTED.read_text())[name]
    model = workloads.load_workload(name, SHARED / "posteriordb").model()
    assert model.dim == expected["dim"]

    values, gradients = model.log_density_and_grad(workloads.make_probe_points(model.dim))
    assert_allclose(values, expected["log_density"], rtol=1e-9)
    for gradient, expected_gradient in zip(gradients, expected["gradient"], strict=True):
        assert_gradients_close(gradient, expected_gradient)


@pytest.mark.parametrize("name", workloads.NAMES)
def test_kernels_match_reference(name):
    model = workloads.load_workload(name).model()
    z = workloads.make_probe_points(model.dim)[1]
    value, gradient = model.log_density_and_grad(z)
    expected_value, expected_gradient = reference.log_density_and_grad(model, z)
    assert_allclose(value, expected_value, rtol=1e-9, equal_nan=False)
    assert_gradients_close(gradient, expected_gradient)

    q = workloads.make_meanfield(model.dim)
    noise = np.random.default_rng(0).standard_normal((19, q.noise_dim))  # whole blocks of lanes, and a part
    estimate, grad = fe.elbo_and_grad(model, q, noise=noise)
    expected_estimate, expected_grad = reference.elbo_and_grad(model, q, noise=noise)
    assert_allclose(estimate.value, expected_estimate.value, rtol=1e-9, equal_nan=False)
    assert_allclose(estimate.stderr, expected_estimate.stderr, rtol=1e-7, equal_nan=False)
    assert_gradients_close(grad.loc, expected_grad.loc)
    assert_gradients_close(grad.scale, expected_grad.scale)


@pytest.mark.skipif(not (SHARED / "posteriordb").exists(), reason="needs ../shared")
@pytest.mark.parametrize("name", workloads.posteriordb.SOURCES)
def test_simulated_data_have_the_real_shapes(name):
    def describe_layout(value):
        if isinstance(value, dict):
            return {key: describe_layout(item) for key, item in value.items()}
        return np.shape(value), np.asarray(value).dtype.kind

    real, simulated = workloads.load_workload(name, SHARED / "posteriordb"), workloads.load_workload(name)
    assert list(map(describe_layout, simulated.args)) == list(map(describe_layout, real.args))
