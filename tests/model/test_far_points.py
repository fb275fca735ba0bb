"""The log density and its gradient where float64 overflows, and where a model is undefined."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference

Y = np.array([0.3, -1.2, 2.0])


def overflowing_model():
    loc, scale = fe.sample("loc", dist.Normal(0, 1)), fe.sample("scale", dist.LogNormal(0, 100))
    fe.sample("y", dist.Normal(loc, scale), obs=Y)
    fe.sample("w", dist.Laplace(0, fe.sample("width", dist.HalfCauchy(1))), obs=Y)
    fe.sample("k", dist.NegativeBinomial2(2.0, fe.sample("shape", dist.Gamma(2, 1))), obs=[0, 4])
    fe.sample("t", dist.TruncatedNormal(0, fe.sample("cut", dist.HalfCauchy(1)), low=-2, high=3), obs=Y)
    growth = fe.sample("growth", dist.Normal(0, 1))
    last, _ = fe.scan(lambda x, _: (growth * x - x, None), 1.0, length=200)
    fe.sample("last", dist.Normal(last, 1), obs=0.0)


@pytest.fixture(scope="module")
def model():
    return fe.Model(overflowing_model)


def test_overflow_gives_the_right_value_or_minus_infinity(model):
    z = np.concatenate([size * np.eye(model.dim) for size in (1, 40, -40, 400, -400, 800, -800)])
    values, gradients = model.log_density_and_grad(z)
    assert (values < np.inf).all()
    assert np.isfinite(gradients).all()
    assert not gradients[values == -np.inf].any()
    is_finite = np.isfinite(values)
    assert is_finite[np.abs(z[:, :5]).max(axis=1) == 40].all()
    assert_allclose(values[is_finite], reference.log_density(model, z[is_finite]))
    assert (model.log_density(z) < np.inf).all()


def test_a_scale_that_overflows_keeps_its_gradient(model):
    z = np.array([0.5, 800.0, 0, 0, 0, 1])
    value, gradient = model.log_density_and_grad(z)
    at_400, others = model.log_density_and_grad(z - [0, 400, 0, 0, 0, 0])
    assert value - at_400 == pytest.approx(-3 * 400 - (8**2 - 4**2) / 2)
    assert_allclose(gradient, [-0.5, -3 - 0.08, *others[2:]])


def test_an_undefined_density_is_an_error_even_beside_an_overflow():
    model = fe.from_log_density(lambda z: np.log(z[0]) + z[1] / z[2] + np.exp(z[3]) - np.expm1(z[3]), 4)
    assert model.log_density([1.0, 1.0, 1.0, 800.0]) == -np.inf
    for z in [-1.0, 1, 1, 0], [-1.0, 1, 1, 800], [1.0, 0, 0, 800], [1.0, 1, 1, np.nan]:
        with pytest.raises(fe.ModelError, match="the log density is NaN"):
            model.log_density(z)
    assert model.log_density([1.0, 1.0, 0.0, 0.0]) == np.inf


@pytest.mark.parametrize("f", [lambda z: np.arctan(1 / z[0]), lambda z: 1 / (1 + 1 / z[0])])
def test_a_gradient_that_the_model_leaves_undefined_is_not_taken_for_zero(f):
    with pytest.raises(fe.ModelError, match="the gradient is NaN"):
        fe.from_log_density(f, 1).log_density_and_grad([0.0])


def test_saturation_keeps_the_order_of_numbers():
    def truncated():
        scale = fe.sample("scale", dist.HalfCauchy(1))
        fe.sample("y", dist.TruncatedNormal(-40, scale, low=0, high=3), obs=1.0)

    assert fe.Model(truncated).log_density([-400.0]) == -np.inf
    with pytest.raises(fe.ModelError, match="the log density is NaN"):
        fe.from_log_density(lambda z: np.log(360 - np.log1p(np.exp(z[0]))), 1).log_density([400.0])


def test_an_error_is_raised_before_later_points_are_recovered(monkeypatch):
    model, recovered_rows = fe.from_log_density(lambda z: np.log(z[0]), 1), []
    monkeypatch.setattr(
        type(model), "_recover_from_overflow", lambda *arguments: recovered_rows.extend(arguments[-1])
    )
    with pytest.raises(fe.ModelError, match="the log density is NaN"):
        model.log_density(np.linspace(2.5, -97.5, 101)[:, None])
    assert recovered_rows == [3]


def test_an_opaque_density_has_no_gradient_where_it_is_zero():
    model = fe.from_gradient(lambda z: (-np.inf if z[0] < 0 else 0.0, np.full(1, np.nan)), dim=1)
    assert model.log_density_and_grad([-1.0]) == (-np.inf, 0)
    with pytest.raises(fe.ModelError, match="the gradient is NaN"):
        model.log_density_and_grad([1.0])


def test_a_latent_matrix_may_be_nearly_singular():
    def correlated():
        matrix = fe.sample("matrix", dist.LKJ(2, 2.0))
        fe.sample("y", dist.MultivariateNormal(np.zeros(2), matrix), obs=np.zeros(2))

    # With s = 1 - tanh(z)^2, the prior is 3 s / 4, the Jacobian s, and the likelihood 1 / (2 pi sqrt(s)).
    value, gradient = reference.log_density_and_grad(fe.Model(correlated), [40.0])
    assert value == pytest.approx(np.log(3 / (8 * np.pi)) - 3 * np.log(np.cosh(40)))
    assert_allclose(gradient, -3)
