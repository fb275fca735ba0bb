"""Finding wrong gradients, and the parts of interop that need no other library."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime, minimize

import fastelbo as fe

COVARIANCE, CENTRE = np.array([[2.0, -0.9], [-0.9, 0.5]]), np.array([3.0, -1.0])
PRECISION = np.linalg.inv(COVARIANCE)
GAUSSIAN = fe.from_gradient(
    lambda z: (-0.5 * (z - CENTRE) @ PRECISION @ (z - CENTRE), PRECISION @ (CENTRE - z)), 2
)


@settings(max_examples=25)
@given(st.sampled_from([1, 5, 3000]), st.floats(0, 0.999), st.sampled_from([1e-8, 1.0, 1e10]))
def test_one_wrong_coordinate_is_found_at_any_size_and_scale(dim, fraction, scale):
    wrong_index = int(fraction * dim)

    def make_model(error):
        factors = 1 + error * (np.arange(dim) == wrong_index)
        return fe.from_gradient(lambda z: (-scale * np.exp(z).sum(), -scale * np.exp(z) * factors), dim)

    assert fe.check_gradient(make_model(0.0))
    with pytest.raises(fe.ModelError, match=rf"gradient in z\[{wrong_index}\]"):
        fe.check_gradient(make_model(0.01))


@pytest.mark.parametrize(
    "f",
    [
        lambda z: (np.sin(500 * z).sum(), 500 * np.cos(500 * z)),
        lambda z: (1e12 - z @ z, -2 * z),
        lambda z: (-np.abs(z).sum(), -np.sign(z)),
        lambda z: (np.log(z).sum(), 1 / z) if (z > 0).all() else (-np.inf, 0 * z),
        lambda z: (0.0, 0 * z),
    ],
    ids=["oscillating", "large constant", "non-smooth", "bounded", "flat"],
)
def test_correct_gradients_of_ill_behaved_densities_pass(f):
    assert all(fe.check_gradient(fe.from_gradient(f, 2), seed=seed) for seed in range(10))


def test_non_finite_density_or_wrong_type_raises():
    with pytest.raises(fe.ModelError, match="gradient is not finite"):
        fe.check_gradient(fe.from_gradient(lambda z: (0.0, z * np.nan), 1))
    with pytest.raises(fe.ModelError, match="pass z"):
        fe.check_gradient(fe.from_gradient(lambda z: (-np.inf, z), 1))
    with pytest.raises(TypeError, match="from_gradient"):
        fe.check_gradient(np.sum)


@pytest.mark.parametrize("start", [fe.MeanField([0, 1], [1, 2]), fe.FullRank([0, 1], [[1, 0], [0.3, 2]])])
def test_scipy_finds_the_best_gaussian(start):
    objective = fe.ScipyObjective(GAUSSIAN, start, seed=0)
    assert_allclose(objective.to_q(objective.x0).sd, start.sd)
    finite_differences = approx_fprime(objective.x0, lambda x: objective(x)[0])
    assert_allclose(objective(objective.x0)[1], finite_differences, rtol=1e-5)
    q = objective.to_q(minimize(objective, objective.x0, jac=True).x)
    assert_allclose(q.mean, CENTRE, atol=1e-4)
    if isinstance(q, fe.FullRank):
        assert_allclose(q.scale_tril @ q.scale_tril.T, COVARIANCE, atol=1e-4)
    else:
        assert_allclose(q.sd, np.diag(PRECISION) ** -0.5, rtol=0.1)
    assert objective(objective.x0 + 1e3)[0] == np.inf


def test_an_unbounded_objective_is_refused():
    with pytest.raises(ValueError, match="no minimum"):
        fe.ScipyObjective(GAUSSIAN, fe.FullRank([0, 0], np.eye(2)), draws=2)


@pytest.mark.parametrize(
    ("q", "expected"),
    [
        (fe.MeanField([1, 2], [3, 4]), [9, 16]),
        (fe.FullRank(1e12 * CENTRE, np.linalg.cholesky(COVARIANCE)), COVARIANCE),
        (fe.LowRank([1, 2], [1, 2], [[1], [3]]), [[2, 3], [3, 13]]),
        (fe.SparsePrecision([0, 5], [1, -1, 1], [0, 1, 3], [0, 0, 1]), [[1, 1], [1, 2]]),
    ],
)
def test_nuts_starts_from_q_with_its_covariance(q, expected):
    start = fe.nuts_start(q, 3, seed=0)
    assert_allclose(start.inverse_mass_matrix, expected)
    assert_allclose(start.points, q.sample(3, seed=0))
    assert_allclose(fe.nuts_start(q, dense=False).inverse_mass_matrix, q.sd**2)


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("numpyro", lambda: fe.from_numpyro(print)),
        ("pymc", lambda: fe.from_pymc(None)),
        ("stanli", lambda: fe.from_stan("model {}")),
        ("torch", lambda: fe.torch_elbo(GAUSSIAN, fe.MeanField)),
        ("jax", lambda: fe.jax_log_density(GAUSSIAN)),
    ],
)
def test_missing_library_error_names_the_package(module, call, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {module}"):
        call()


def test_no_library_is_imported_until_used():
    code = "import fastelbo, sys; print({'jax', 'pytensor', 'stanli', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
