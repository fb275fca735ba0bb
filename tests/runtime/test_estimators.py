import inspect
import pickle
import tracemalloc

import numpy as np
import pytest
from gaussian_density import (
    FAMILIES,
    WIDTHS,
    Gaussian,
    flatten_gradient,
    get_result_bits,
    make_full_rank,
    make_mean_field,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import fastelbo as fe
from fastelbo import reference
from fastelbo._native.arguments import derive_seed_key
from fastelbo._native.elbo import compute_log_weights_on_target, estimate_elbo_on_target
from fastelbo._native.noise import standard_normal
from fastelbo._native.target import CallbackTarget

ESTIMATORS = ["entropy", "stl"]
parametrize_engines = pytest.mark.parametrize("engine", [fe, reference], ids=["native", "reference"])


@settings(max_examples=150)
@given(
    dim=st.integers(1, 40),
    draws=st.integers(1, 40) | st.integers(1, 3000),
    width=st.sampled_from(WIDTHS),
    family=st.sampled_from(FAMILIES),
    estimator=st.sampled_from(ESTIMATORS),
)
def test_matches_the_reference_for_any_number_of_draws(dim, draws, width, family, estimator):
    model, q, noise = Gaussian(dim, width), family(dim), standard_normal(derive_seed_key(5), draws, dim)
    expected, expected_gradient = reference.elbo_and_grad(model, q, noise=noise, estimator=estimator)
    estimate, gradient = fe.elbo_and_grad(model, q, noise=noise, estimator=estimator)
    assert (estimate.value, estimate.stderr) == pytest.approx((expected.value, expected.stderr), rel=1e-10)
    assert list(vars(gradient)) == list(vars(expected_gradient)) == list(q.parameters)
    np.testing.assert_allclose(flatten_gradient(gradient), flatten_gradient(expected_gradient), atol=1e-10)

    # A seed stands for the same noise at every width.
    seeded, seeded_gradient = fe.elbo_and_grad(model, q, draws=draws, seed=5, estimator=estimator)
    assert seeded == estimate == fe.elbo(model, q, draws=draws, seed=5)
    np.testing.assert_array_equal(flatten_gradient(seeded_gradient), flatten_gradient(gradient))


def make_standard_normal_density(dim, width):
    class Density(fe.Density):
        def _build_target(self, gradient, single):
            return CallbackTarget(lambda z: self._evaluate_in_numpy(z, True), dim, width)

        def _evaluate_in_numpy(self, z, gradient):
            return -0.5 * (z * z).sum(axis=1), -z

    return Density(dim)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    ("dim", "draws", "width"),
    [(256, 1, 1), (259, 129, 2), (259, 130, 4), (321, 37, 16), (1027, 71, 8), (1027, 530, 16)],
)
def test_a_large_full_rank_q_matches_the_reference(dim, draws, width, estimator):
    # On both sides of the sizes from which draws are batched, and are kept in place of sums.
    q, noise = make_full_rank(dim), standard_normal(0, draws, dim)
    callback = make_standard_normal_density(dim, width)
    for model in [callback, Gaussian(dim, width)] if draws < 200 else [callback]:
        expected, expected_gradient = reference.elbo_and_grad(model, q, noise=noise, estimator=estimator)
        estimate, gradient = fe.elbo_and_grad(model, q, noise=noise, estimator=estimator, threads=3)
        assert estimate.value == pytest.approx(expected.value, rel=1e-10)
        assert np.abs(flatten_gradient(gradient) - flatten_gradient(expected_gradient)).max() < 1e-10
        single_threaded = fe.elbo_and_grad(model, q, noise=noise, estimator=estimator, threads=1)
        assert get_result_bits(single_threaded) == get_result_bits((estimate, gradient))


@pytest.mark.parametrize(("dim", "k", "width"), [(19, 5, 16), (19, 70, 4), (1027, 35, 8)])
@pytest.mark.parametrize("family", FAMILIES)
def test_grouped_bounds_match_the_reference_on_kernels_of_any_width(family, dim, k, width):
    model, q, noise = Gaussian(dim, width), family(dim), standard_normal(0, 2 * k, dim)
    expected, expected_gradient = reference.renyi_bound_and_grad(model, q, k=k, noise=noise)
    estimate, gradient = fe.renyi_bound_and_grad(model, q, k=k, noise=noise)
    assert estimate.value == pytest.approx(expected.value, rel=1e-10)
    assert np.abs(flatten_gradient(gradient) - flatten_gradient(expected_gradient)).max() < 1e-8


def test_nan_in_the_gradient_of_a_large_full_rank_q_is_raised():
    model = fe.from_gradient(lambda z: (0.0, np.where(np.arange(300) == 200, np.nan, 0)), 300)
    with pytest.raises(fe.ModelError, match="gradient is not finite"):
        fe.elbo_and_grad(model, make_full_rank(300), seed=0)


@parametrize_engines
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("family", FAMILIES)
def test_value_and_gradient_are_unbiased(engine, family, estimator):
    model, q = Gaussian(4), family(4)
    runs = [engine.elbo_and_grad(model, q, draws=3, seed=seed, estimator=estimator) for seed in range(1000)]
    samples = np.array([[estimate.value, *flatten_gradient(gradient)] for estimate, gradient in runs])
    error = samples.mean(axis=0) - [model.compute_exact_elbo(q), *model.compute_exact_gradient(q)]
    assert np.all(np.abs(error) <= 4 * samples.std(axis=0) / np.sqrt(len(runs)))


def test_standard_errors_cover_the_exact_elbo():
    model, q = Gaussian(5), make_mean_field(5)
    runs = [fe.elbo(model, q, draws=300, seed=seed) for seed in range(1000)]
    covered = np.mean([abs(run.value - model.compute_exact_elbo(q)) < 1.96 * run.stderr for run in runs])
    assert 0.925 < covered < 0.97


def test_a_large_constant_does_not_change_the_standard_error():
    plain, shifted = (fe.elbo(Gaussian(5, log_evidence=c), make_mean_field(5), seed=0) for c in (0, 1e10))
    assert shifted.stderr == pytest.approx(plain.stderr, rel=1e-6)
    assert shifted.value - 1e10 == pytest.approx(plain.value, abs=1e-5)


@parametrize_engines
def test_one_draw_has_an_infinite_standard_error(engine):
    estimate = engine.elbo(Gaussian(2), make_mean_field(2), draws=1, seed=0)
    assert np.isfinite(estimate.value)
    assert estimate.stderr == np.inf


def make_piecewise_model(value, derivative=0.0):
    def function(z):
        far = z[:, 0] > 2
        return np.where(far, value, -0.5 * z[:, 0] ** 2), np.where(far[:, None], derivative, -z)

    return fe.from_gradient(function, 1, batched=True)


@parametrize_engines
@pytest.mark.parametrize("noise", [[[3.0], [0.0]], [[0.0], [3.0]], [[3.0], [3.0]]])
def test_zero_density_gives_minus_infinity(engine, noise):
    estimate, gradient = engine.elbo_and_grad(
        make_piecewise_model(-np.inf), fe.MeanField([0], [1]), noise=noise
    )
    assert estimate == fe.Estimate(-np.inf, np.inf)
    assert np.isfinite(flatten_gradient(gradient)).all()


@parametrize_engines
def test_values_whose_squares_overflow_keep_their_mean(engine):
    estimate = engine.elbo(make_piecewise_model(-1e200), fe.MeanField([0], [1]), noise=[[0.0], [3.0]])
    assert estimate == fe.Estimate(-5e199, np.inf)


@parametrize_engines
@pytest.mark.parametrize(
    ("value", "derivative", "message"),
    [
        (np.nan, 0, "log density is NaN"),
        (np.inf, 0, r"log density is \+inf"),
        (0, np.nan, "gradient is (NaN|not finite)"),
        (0, np.inf, "gradient is not finite"),
    ],
)
def test_nan_is_raised_with_its_draw(engine, value, derivative, message):
    noise = np.full((3000, 1), -2.0)
    noise[[2500, 2900], 0] = 0, 1
    with pytest.raises(fe.ModelError, match=message + r" at z = \[3.\]"):
        engine.elbo_and_grad(make_piecewise_model(value, derivative), fe.MeanField([3], [1]), noise=noise)


def test_internal_calls_use_one_target_and_propagate_nan():
    model, q = Gaussian(3), make_mean_field(3)
    target = model._target(True, False)
    z = q.sample(50, seed=0)
    weights = compute_log_weights_on_target(target, q, draws=50, seed=0)
    np.testing.assert_allclose(weights, target(z)[0] - q.log_prob(z))
    assert estimate_elbo_on_target(target, q, gradient=False, draws=1, seed=0)[0].value == weights[0]
    assert model.builds == [(True, False)]

    broken, q = make_piecewise_model(np.nan)._target(True, False), fe.MeanField([0], [1])
    assert np.isnan(estimate_elbo_on_target(broken, q, gradient=True, draws=500, seed=0)[0].value)
    assert np.isnan(compute_log_weights_on_target(broken, q, draws=5000, seed=0)[2000:]).all()


@parametrize_engines
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"draws": 0}, ValueError, "draws must be at least 1"),
        ({"draws": 2.5}, TypeError, "draws must be an integer"),
        ({"draws": True}, TypeError, "draws must be an integer"),
        ({"draws": 10**12}, fe.LimitError, "past the limit"),
        ({"draws": 10**30}, fe.LimitError, "past the limit"),
        ({"seed": -1}, ValueError, "seed must not be negative"),
        ({"seed": "1"}, TypeError, "seed must be an int"),
        ({"seed": True}, TypeError, "seed must be an int"),
        ({"seed": np.array([1, 2])}, TypeError, "seed must be an int"),
        ({"draws": np.array([3])}, TypeError, "draws must be an integer"),
        ({"noise": np.zeros((4, 3))}, ValueError, r"noise must have shape \(draws, 2\)"),
        ({"noise": np.zeros((0, 2))}, ValueError, "noise must have shape"),
        ({"noise": [[0, np.nan]]}, ValueError, "noise must be finite"),
        ({"noise": [[0, 0]], "draws": 1}, ValueError, "noise replaces draws and seed"),
        ({"estimator": "score"}, ValueError, "estimator must be"),
    ],
)
def test_invalid_arguments_are_named(engine, arguments, error, message):
    with pytest.raises(error, match=message):
        engine.elbo_and_grad(Gaussian(2), make_mean_field(2), **arguments)


@parametrize_engines
def test_a_mismatched_model_or_q_is_rejected_before_compiling(engine):
    model = Gaussian(2)
    with pytest.raises(ValueError, match="q has 3 dimensions, but the model has 2"):
        engine.elbo(model, make_mean_field(3))
    with pytest.raises(TypeError, match="q must be"):
        engine.elbo(model, np.zeros(2))
    with pytest.raises(TypeError, match="model must"):
        engine.elbo(np.sum, make_mean_field(2))
    assert model.builds == []


def test_memory_depends_on_neither_draws_nor_calls():
    model, q = Gaussian(3), make_mean_field(3)
    fe.elbo_and_grad(model, q, seed=0)
    tracemalloc.start()
    try:
        fe.elbo_and_grad(model, q, draws=2_000_000, seed=0)
        for seed in range(20_000):
            fe.elbo_and_grad(model, q, seed=seed)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 150_000


def test_a_gradients_dict_outlives_it():
    parts = vars(fe.elbo_and_grad(Gaussian(2), make_mean_field(2), seed=0)[1])
    assert list(parts) == ["loc", "scale"]


def test_results_pickle_and_calls_have_signatures():
    result = fe.elbo_and_grad(Gaussian(2), make_mean_field(2), seed=0)
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    assert list(inspect.signature(fe.elbo).parameters)[:3] == ["model", "q", "draws"]
