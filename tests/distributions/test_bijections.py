"""Constraints, and the transforms onto them."""

import pickle

import numpy as np
import pytest
from distribution_harness import evaluate_traced
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fastelbo import ModelError
from fastelbo.distributions import biject_to, constraints, transforms
from fastelbo.graph.node import placeholder
from fastelbo.graph.tracing import Tracer


def flatten_all(y):
    return y.ravel()


def extract_strict_triangle(y):
    return y[np.tril_indices(len(y), -1)]


def extract_triangle(y):
    return y[np.tril_indices(len(y))]


LOWS, HIGHS = np.array([-np.inf, 0.5, -np.inf, 1.0]), np.array([np.inf, np.inf, 2.0, 3.0])
# A support, the shape of a value, and the coordinates in which its densities are written.
SUPPORTS = [
    (constraints.real, (), flatten_all),
    (constraints.positive, (), flatten_all),
    (constraints.nonnegative, (), flatten_all),
    (constraints.softplus_positive, (), flatten_all),
    (constraints.unit_interval, (), flatten_all),
    (constraints.circular, (), flatten_all),
    (constraints.interval(-1, 3), (), flatten_all),
    (constraints.open_interval(-1, 3), (), flatten_all),
    (constraints.greater_than(2), (), flatten_all),
    (constraints.less_than(2), (), flatten_all),
    (constraints.less_than_eq(2), (), flatten_all),
    (constraints.independent(constraints.interval(LOWS, HIGHS), 1), (4,), flatten_all),
    (constraints.real_matrix, (2, 3), flatten_all),
    (constraints.ordered_vector, (4,), flatten_all),
    (constraints.ordered_vector, (1,), flatten_all),
    (constraints.positive_ordered_vector, (4,), flatten_all),
    (constraints.simplex, (2,), lambda y: y[:-1]),
    (constraints.simplex, (5,), lambda y: y[:-1]),
    (constraints.independent(constraints.simplex, 1), (2, 3), lambda y: y[:, :-1].ravel()),
    (constraints.zero_sum(1), (4,), flatten_all),
    (constraints.zero_sum(2), (3, 4), flatten_all),
    (constraints.corr_cholesky, (2, 2), extract_strict_triangle),
    (constraints.corr_cholesky, (4, 4), extract_strict_triangle),
    (constraints.corr_matrix, (3, 3), extract_strict_triangle),
    (constraints.lower_cholesky, (1, 1), extract_triangle),
    (constraints.lower_cholesky, (3, 3), extract_triangle),
    (constraints.softplus_lower_cholesky, (3, 3), extract_triangle),
    (constraints.scaled_unit_lower_cholesky, (3, 3), extract_triangle),
    (constraints.positive_definite, (3, 3), extract_triangle),
]
each_support = pytest.mark.parametrize(
    "support, shape, coordinates", SUPPORTS, ids=[f"{row[0]}{row[1]}" for row in SUPPORTS]
)


def compute_log_volume_factor(function, x, step=1e-6):
    """The log of the factor by which a function stretches volume, by central differences."""
    perturbations = step * np.eye(x.size).reshape(x.size, *x.shape)
    jacobian = np.array(
        [function(x + perturbation) - function(x - perturbation) for perturbation in perturbations]
    ) / (2 * step)
    return np.log(np.linalg.svd(jacobian, compute_uv=False)).sum()


@each_support
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32))
def test_round_trip_and_jacobian(support, shape, coordinates, seed):
    transform = biject_to(support)
    x = np.random.default_rng(seed).normal(size=(2, *transform.inverse_shape(shape)))
    y = transform(x)
    assert y.shape == transform.forward_shape(x.shape) == (2, *shape)
    assert support.check(y).tolist() == [True, True]
    assert_allclose(transform.inv(y), x, atol=1e-9)
    expected = [compute_log_volume_factor(lambda x: coordinates(transform(x)), row) for row in x]
    assert_allclose(transform.log_abs_det_jacobian(x, y), expected, atol=1e-6, strict=True)
    assert_allclose(transform.inv.log_abs_det_jacobian(y, x), -np.array(expected), atol=1e-6)


@each_support
def test_traced_results_agree_and_need_no_support_check(support, shape, coordinates):
    transform, rng = biject_to(support), np.random.default_rng(0)
    x, weights = rng.normal(size=transform.inverse_shape(shape)), rng.normal(size=shape)

    def compute_objective(x):
        y = transform(x)
        return np.sum(weights * y) + transform.log_abs_det_jacobian(x, y)

    value, (gradient,) = evaluate_traced(compute_objective, [x], [0])
    perturbations = 1e-6 * np.eye(x.size).reshape(x.size, *x.shape)
    assert_allclose(value, compute_objective(x))
    assert_allclose(
        gradient.ravel(),
        [
            (compute_objective(x + perturbation) - compute_objective(x - perturbation)) / 2e-6
            for perturbation in perturbations
        ],
        atol=1e-7,
    )
    assert support.provably_contains(transform(Tracer(placeholder("x", x.shape))))


@each_support
def test_feasible_values_are_inside_and_nan_is_not(support, shape, coordinates):
    support = pickle.loads(pickle.dumps(support))
    inside = support.feasible_like(np.empty((3, *shape)))
    assert inside.shape == (3, *shape)
    assert np.isfinite(biject_to(support).inv(inside)).all()
    inside[1] = np.nan
    assert support.check(inside).tolist() == [True, False, True]


@pytest.mark.parametrize(
    "support, value",
    [
        (constraints.real, np.inf),
        (constraints.positive, 0.0),
        (constraints.open_interval(0, 1), 1.0),
        (constraints.less_than(2), 2.0),
        (constraints.boolean, 2),
        (constraints.nonnegative_integer, 1.5),
        (constraints.positive_integer, 0),
        (constraints.integer_interval(1, 3), 4),
        (constraints.multinomial(3), [1, 1]),
        (constraints.simplex, [0.5, 0.6]),
        (constraints.simplex, [-0.5, 1.5]),
        (constraints.ordered_vector, [1.0, 1.0]),
        (constraints.positive_ordered_vector, [0.0, 1.0]),
        (constraints.zero_sum(2), [[1.0, -1.0], [1.0, -1.0]]),
        (constraints.lower_cholesky, [[1.0, 0.1], [0.0, 1.0]]),
        (constraints.corr_cholesky, [[1.0, 0.0], [0.5, 1.0]]),
        (constraints.corr_matrix, 2 * np.eye(2)),
        (constraints.positive_definite, [[1.0, 2.0], [2.0, 1.0]]),
        (constraints.positive_definite, [[1.0, 0.5], [0.0, 1.0]]),
    ],
)
def test_values_outside(support, value):
    assert not support.check(value)
    assert support.check(support.feasible_like(value))


@pytest.mark.parametrize(
    "support, x, expected",
    [
        (constraints.interval(1, 5), 0.0, 3.0),
        (constraints.less_than(1), np.log(2), -1.0),
        (constraints.positive_ordered_vector, [0.0, np.log(2)], np.exp([0, 2])),
        (constraints.simplex, np.log([2, 3]), [0.5, 0.375, 0.125]),
        (constraints.zero_sum(1), [6.0, 0.0, 0.0], [5, -1, -1, -3]),
        (constraints.lower_cholesky, [7.0, np.log(2), np.log(3)], [[2, 0], [7, 3]]),
        (
            constraints.corr_cholesky,
            np.arctanh([0.6, 0.6, 0.8]),
            [[1, 0, 0], [0.6, 0.8, 0], [0.6, 0.64, 0.48]],
        ),
    ],
)
def test_coordinates_are_those_of_numpyro(support, x, expected):
    assert_allclose(biject_to(support)(x), expected, atol=1e-15)


@pytest.mark.parametrize(
    "transform, x",
    [
        (transforms.AffineTransform(1.0, -2.0), 0.3),
        (transforms.PowerTransform(2.5), 0.3),
        (transforms.ComposeTransform([transforms.SigmoidTransform(), transforms.AffineTransform(1, 2)]), 0.3),
        (transforms.ComposeTransform([transforms.ExpTransform(), transforms.OrderedTransform()]), [0.3, 0.1]),
        (transforms.LowerCholeskyAffine([1.0, 2.0], [[2.0, 0.0], [0.5, 3.0]]), [0.3, 0.1]),
        (
            transforms.ComposeTransform(
                [transforms.StickBreakingTransform(), transforms.SimplexToOrderedTransform(0.5)]
            ),
            [0.3, 0.1, -2.0],
        ),
    ],
)
def test_other_transforms(transform, x):
    x = np.array(x)
    y = transform(x)
    assert transform.codomain.check(y)
    assert_allclose(transform.inv(y), x)
    expected = compute_log_volume_factor(lambda x: transform(x).ravel(), x)
    assert_allclose(transform.log_abs_det_jacobian(x, y), expected, atol=1e-7)


def test_bounds_may_be_traced():
    def transform_with_jacobian(x, high):
        transform = biject_to(constraints.interval(1.0, high))
        return transform(x) + transform.log_abs_det_jacobian(x, transform(x))

    value, gradients = evaluate_traced(transform_with_jacobian, [0.0, 5.0], [0, 1])
    assert_allclose([value, *gradients], [3.0, 1.0, 0.75])


def test_the_simplex_keeps_tiny_elements():
    transform, y = biject_to(constraints.simplex), np.array([1 - 1e-16, 1e-100, 1e-16, 1e-200])
    assert_allclose(transform(transform.inv(y)), y, rtol=1e-12)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: biject_to(constraints.boolean), "no bijection"),
        (lambda: biject_to(constraints.interval(2, 1)), "empty"),
        (lambda: biject_to(constraints.greater_than(np.nan)), "NaN"),
        (lambda: biject_to(constraints.simplex).inverse_shape(()), "simplex needs"),
        (lambda: biject_to(constraints.corr_cholesky).inverse_shape((2, 3)), "square"),
        (lambda: biject_to(constraints.corr_cholesky)(np.zeros(2)), "triangle"),
        (lambda: transforms.AffineTransform(0.0, 0.0), "scale must be finite and not zero"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ModelError, match=message):
        call()
