"""Each traced case against NumPy, finite differences and the kernel."""

import functools
import inspect

import numpy as np
import pytest
from traced_cases import CASES, SHAPES

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo.graph.tracing import as_array

BATCHES = [list(CASES)[start : start + 10] for start in range(0, len(CASES), 10)]


def make_inputs(name):
    rng = np.random.default_rng(len(name))
    return {key: rng.uniform(0.1, 0.9, SHAPES[key]) for key in inspect.signature(CASES[name]).parameters}


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def compute_weighted_sum(results):
    """Use a distinct weight for each element, so that a permutation changes the sum."""
    return sum(np.sum(np.cos(np.arange(np.size(x)) + k) * np.ravel(x)) for k, x in enumerate(results))


def declare_cases(cases, record=lambda name, results: None):
    for name, case in cases.items():
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        inputs = {
            key: fe.sample(f"{name}/{key}", flat, sample_shape=SHAPES[key]) for key in make_inputs(name)
        }
        results = as_tuple(case(**inputs))
        record(name, results)
        for k, result in enumerate(results):
            fe.deterministic(f"{name}/{k}", result)
        fe.factor(name, compute_weighted_sum(results))


@functools.cache
def build_model(*names):
    model = fe.Model(declare_cases, {name: CASES[name] for name in names})
    return model, model.unconstrain({f"{n}/{k}": x for n in names for k, x in make_inputs(n).items()})


def run_in_numpy(name, inputs):
    return as_tuple(CASES[name](**{key: x.copy() for key, x in inputs.items()}))


@pytest.mark.parametrize("name", CASES)
def test_values_and_shapes_match_numpy(name):
    model, z = build_model(name)
    values = model.constrain(z)
    for k, expected in enumerate(run_in_numpy(name, make_inputs(name))):
        actual = values[f"{name}/{k}"]
        assert actual.shape == np.shape(expected), k
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-13, err_msg=f"result {k}")


@pytest.mark.parametrize("name", CASES)
def test_kinds_match_numpy(name):
    traced_results = []
    fe.Model(declare_cases, {name: CASES[name]}, lambda _, results: traced_results.extend(results))
    expected = [np.asarray(x).dtype.kind for x in run_in_numpy(name, make_inputs(name))]
    assert [as_array(x).dtype.kind for x in traced_results] == expected


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name):
    model, z = build_model(name)
    steps = 1e-6 * np.eye(model.dim)
    finite_differences = (
        reference.log_density(model, z + steps) - reference.log_density(model, z - steps)
    ) / 2e-6
    np.testing.assert_allclose(
        reference.log_density_and_grad(model, z)[1], finite_differences, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("names", BATCHES, ids=lambda names: names[0])
def test_kernel_matches_reference(names):
    model, z = build_model(*names)
    points = z + np.random.default_rng(0).uniform(-0.05, 0.05, (3, model.dim))
    (values, gradients), expected = (
        model.log_density_and_grad(points),
        reference.log_density_and_grad(model, points),
    )
    site_names = np.repeat(
        list(model.site_shapes), [np.prod(s, dtype=int) for s in model.site_shapes.values()]
    )
    assert not set(site_names[~np.isclose(gradients, expected[1], rtol=1e-9, atol=1e-9).all(axis=0)])
    np.testing.assert_allclose(values, expected[0], rtol=1e-10)
