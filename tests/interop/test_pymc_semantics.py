"""Imported PyMC models compute what PyMC computes, in translation or else by falling back."""
# ruff: noqa: E402 (the imports follow a skip)

from pathlib import Path

import numpy as np
import pytest

pm = pytest.importorskip("pymc")

import pytensor
import pytensor.tensor as pt
from numpy.testing import assert_allclose
from pymc.model.transform.optimization import freeze_dims_and_data, freeze_model
from pytensor.tensor.signal import convolve1d
from scipy import stats

import fastelbo as fe
from fastelbo import reference
from fastelbo.interop.pymc.pytensor_ops import SCALAR_RULES

X = np.array([0.5, -1.5, 2.5, 1.0, 0.0])


@pytest.fixture(autouse=True)
def _disable_compilation():
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def import_translated(pymc_model):
    model = fe.from_pymc(pymc_model)
    assert isinstance(model, fe.Model), str(model)
    return model


def compute_log_density(model, z):
    return reference.log_density_and_grad(model, np.asarray(z, float))[0]


def test_cumulative_sum_of_booleans_counts():
    y = np.array([0, 1, 1, 2, 2, 3.0])
    with pm.Model() as pymc_model:
        is_break = pm.Data("time", np.arange(6)) % 2 > 0
        pm.Normal("y", pm.Normal("step") * pt.cumsum(is_break)[::-1], observed=y[::-1])
    expected = stats.norm.logpdf(1) + 6 * stats.norm.logpdf(0)
    assert_allclose(compute_log_density(import_translated(pymc_model), [1.0]), expected)


def test_integer_arithmetic_is_exact_and_wraps():
    large, small = np.array([2**60 + 19, -(2**60) - 1]), np.array([100, -7], np.int8)
    with pm.Model() as pymc_model:
        parts = pt.constant(large)[::-1] // 10 % 7, pt.constant(small) * small, pt.constant(small) // 2
        pm.Deterministic("value", pt.concatenate(parts) * pm.Normal("one"))
    expected = np.concatenate([large[::-1] // 10 % 7, small * small, small // 2])
    assert_allclose(import_translated(pymc_model).constrain([1.0])["value"], expected, rtol=0)


@pytest.mark.parametrize(
    "add_likelihood",
    [
        lambda a: pm.Normal("y", 0, a, observed=X),
        lambda a: pm.HalfStudentT("y", a, 1.0, observed=abs(X)),
        lambda a: pm.Beta("y", a, 2.0, observed=[0.2, 0.7]),
        lambda a: pm.Categorical("y", pt.stack([a, 1 - a]), observed=[1, 1]),
        lambda a: pm.NormalMixture("y", [0.5, 0.5], 0.0, pt.stack([1.0, a]), observed=X),
        lambda a: pm.NormalMixture("y", pt.stack([a, 1 - a]), [0.0, 1.0], 1.0, observed=X),
        lambda a: pm.MvNormal("y", 0, pt.diag(pt.stack([1.0, a])), observed=X[:2]),
        lambda a: pm.MvNormal("y", 0, pt.diag(pt.stack([1.0, a])), observed=X[:4].reshape(2, 2)),
    ],
)
def test_parameter_out_of_range_gives_zero_density(add_likelihood):
    with pm.Model() as pymc_model:
        add_likelihood(pm.Normal("a"))
    model, log_density = import_translated(pymc_model), pymc_model.compile_logp()
    assert compute_log_density(model, [-0.5]) == -np.inf
    assert_allclose(compute_log_density(model, [0.5]), log_density({"a": 0.5}), rtol=1e-7)


def test_checks_are_removed_without_check_bounds():
    with pm.Model(check_bounds=False) as pymc_model:
        a = pm.Normal("a")
        pm.Potential("f", pm.distributions.dist_math.check_parameters(a, a > 0))
    assert_allclose(compute_log_density(import_translated(pymc_model), [-0.5]), stats.norm.logpdf(0.5) - 0.5)


@pytest.mark.parametrize("freeze", [freeze_model, freeze_dims_and_data])
def test_frozen_model_is_imported(freeze):
    with pm.Model(coords={"row": range(5)}) as pymc_model:
        pm.SkewNormal("y", mu=pm.Normal("a") * pm.Data("x", X, dims="row"), alpha=2, observed=X, dims="row")
    expected = stats.norm.logpdf(0.3) + stats.skewnorm(2, 0.3 * X).logpdf(X).sum()
    assert_allclose(compute_log_density(import_translated(freeze(pymc_model)), [0.3]), expected, rtol=1e-7)


def test_batched_convolutions_run_on_the_kernels():
    signals, z = np.stack([X, X**2]), np.array([[0.3, -0.8], [1.1, 0.4]])
    with pm.Model() as pymc_model:
        kernels = pm.Normal("kernels", shape=(2, 2))
        outputs = [convolve1d(signals, kernels, mode) for mode in ("full", "valid", "same")]
        outputs = pt.concatenate([*outputs, convolve1d(kernels, X, "valid")], axis=1)
        pm.Potential("f", pt.sin(pm.Deterministic("outputs", outputs)))
    expected = [
        np.concatenate(
            [*(np.convolve(x, k, mode) for mode in ("full", "valid", "same")), np.convolve(k, X, "valid")]
        )
        for x, k in zip(signals, z, strict=True)
    ]
    model = import_translated(pymc_model)
    assert_allclose(model.constrain(z.ravel())["outputs"], expected)
    assert_allclose(model.log_density(z.ravel()), stats.norm.logpdf(z).sum() + np.sin(expected).sum())


def test_mistranslation_falls_back(monkeypatch):
    monkeypatch.setitem(SCALAR_RULES, "Sin", np.tanh)
    with pm.Model() as pymc_model:
        pm.Potential("f", pt.sin(pm.Normal("a")))
    model = fe.from_pymc(pymc_model)
    assert "PyMC's own gradient, since the" in str(model)
    value, gradient = model.log_density_and_grad([2.0])
    assert_allclose([value, *gradient], [stats.norm.logpdf(2) + np.sin(2), np.cos(2) - 2], rtol=1e-7)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "add_site",
    [
        lambda: pm.HurdleGamma("x", 0.5, 2.0, 1.0),
        lambda: pm.HurdleLogNormal("x", 0.5, 0.0, 1.0, observed=np.array([0.0, np.nan, 1.0])),
        lambda: pm.Censored("x", pm.Normal.dist(), 0.0, None),
    ],
)
def test_latent_with_a_point_mass_is_refused(add_site):
    with pm.Model() as pymc_model:
        add_site()
    with pytest.raises(
        fe.ModelError, match=r"'x(_unobserved)?' is a continuous latent, but .* has a point mass"
    ):
        fe.from_pymc(pymc_model)


def make_heading_model():
    with pm.Model() as pymc_model:
        pm.VonMises("angle", np.pi, 10.0)
    return fe.from_pymc(pymc_model)


def test_a_circular_latent_has_a_proper_density():
    model = make_heading_model()
    fit = fe.fit(model, seed=0)
    offsets = fit.sample(4000, seed=0)["angle"] % (2 * np.pi) - np.pi
    assert not fit.verdict and stats.kstest(offsets, stats.vonmises(10.0).cdf).statistic < 0.05
    assert fe.evidence(model, fit, seed=0, starts=1).log_evidence.value == pytest.approx(0, abs=0.1)


def test_a_format_1_fit_of_a_circular_latent_opens():
    fit = fe.load(Path(__file__).parent / "saved" / "circular-v1.fit", make_heading_model())
    assert np.cos(fit.sample(1000, seed=0)["angle"]).mean() == pytest.approx(-0.95, abs=0.02)
