import pickle

import numpy as np
import pytest
from gaussian_density import WIDTHS, Gaussian, make_mean_field

import fastelbo as fe
from fastelbo import reference


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("shape", [(5,), (0, 5), (1, 5), (7, 5), (16, 5), (5003, 5)])
def test_matches_scipy_for_any_number_of_points(width, shape):
    model, z = Gaussian(5, width), np.random.default_rng(0).normal(size=shape)
    value, gradient = model.log_density_and_grad(z)
    expected, expected_gradient = reference.log_density_and_grad(model, z)
    assert np.shape(value) == shape[:-1]
    np.testing.assert_allclose(value, expected, rtol=1e-12)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-12)
    np.testing.assert_array_equal(model.log_density(z, threads=3), value)
    np.testing.assert_array_equal(reference.log_density(model, z), expected)


def test_takes_any_real_layout():
    model, z = Gaussian(3), np.arange(12.0).reshape(4, 3)
    unaligned = np.frombuffer(b"\0" + z.tobytes(), offset=1).reshape(4, 3)
    layouts = [z.tolist(), z.astype(int), z.astype(">f8"), z.astype("f4"), z.T.copy().T, unaligned]
    for points in layouts:
        np.testing.assert_array_equal(model.log_density(points), model.log_density(z))


@pytest.mark.parametrize("z", [0.0, np.zeros(2), np.zeros((3, 1)), np.zeros((1, 1, 3))])
def test_wrong_shapes_are_rejected(z):
    with pytest.raises(ValueError, match=r"z must have shape \(3,\) or \(n, 3\)"):
        Gaussian(3).log_density(z)


def test_nan_in_z_is_named():
    with pytest.raises(fe.ModelError, match="z itself is not finite"):
        Gaussian(2).log_density([[0, 0], [np.nan, 0]])


def test_the_target_depends_on_the_arguments_alone_and_is_built_once():
    model, q = Gaussian(2), make_mean_field(2)
    for _ in range(2):
        fe.elbo_and_grad(model, q)
        fe.elbo(model, q)
        model.log_density_and_grad([0, 0])
        fe.elbo(model, q, draws=1)
    assert model.builds == [(True, False), (False, False), (True, True), (False, True)]


def test_pickles_without_its_targets():
    model = Gaussian(2)
    value = model.log_density([1, 2])
    restored = pickle.loads(pickle.dumps(model))
    assert restored.log_density([1, 2]) == value
    assert len(restored.builds) == 2


def test_default_site():
    model, z = Gaussian(2), np.ones((3, 2))
    assert model.site_shapes == {"z": (2,)}
    np.testing.assert_array_equal(model.unconstrain(model.constrain(z)), z)
    np.testing.assert_array_equal(model.unconstrain({}, default=z[0]), z[0])
    with pytest.raises(ValueError, match="only site, 'z'"):
        model.unconstrain({"x": z})
