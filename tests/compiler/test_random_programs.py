import os

import numpy as np
from checked_kernel import check_accesses
from hypothesis import given, settings
from hypothesis import strategies as st
from random_programs import make_random_program

import fastelbo as fe
from fastelbo import compiler, reference
from fastelbo.graph.rewrites.pipeline import optimise_graph
from fastelbo.model.hessian import GraphHessian


def check_program(seed, steps=12):
    program, dim = make_random_program(seed, steps)
    with np.errstate(all="ignore"):  # a branch that is discarded may take the log of data
        model = fe.from_log_density(program, dim)
    rng = np.random.default_rng(seed)
    z, direction = rng.normal(size=(3, dim)), rng.normal(size=dim)
    values, gradients = reference.log_density_and_grad(model, z)
    tolerances = {"rtol": 1e-9, "atol": 1e-11 * (1 + np.abs(gradients).max())}

    with np.errstate(all="ignore"):
        np.testing.assert_allclose(values[0], program(z[0]), **tolerances)
        # A steep program needs a short step, and a flat one a long step.
        step_sizes = 1e-5, 1e-6, 1e-7, 1e-8
        derivatives = [
            (program(z[0] + h * direction) - program(z[0] - h * direction)) / (2 * h) for h in step_sizes
        ]
    assert np.isclose(
        gradients[0] @ direction, derivatives, rtol=1e-4, atol=1e-6 * (1 + abs(values[0]))
    ).any()

    rows = slice(None) if seed % 3 else 0  # a block of draws, or the kernel for one point
    check_accesses(
        compiler.generate_kernel_source(model.latents, model.graph, gradient=True, single=rows == 0), dim
    )
    value, gradient = model.log_density_and_grad(z[rows])
    np.testing.assert_allclose(value, values[rows], **tolerances)
    np.testing.assert_allclose(gradient, gradients[rows], **tolerances)


def check_hessian_product(seed, compiled):
    program, dim = make_random_program(seed, 12)
    with np.errstate(all="ignore"):
        model = fe.from_log_density(program, dim)
    z, v = np.random.default_rng(seed).normal(size=(2, 1, dim))
    if compiled:
        row_count = 1 + seed % 2  # the kernel for one point, or for a block
        actual = model.hessian_vector_product(z.repeat(row_count, axis=0), v)[0]
    else:
        actual = GraphHessian(model.latents, optimise_graph(model.graph)).multiply_in_numpy(z, v)[0]
    # Fourth-order differences of the reference gradient, with several steps, since programs have kinks.
    steps, offsets = np.array([1e-3, 1e-4, 1e-5, 1e-6]), np.array([-2, -1, 1, 2])
    _, gradients = reference.log_density_and_grad(model, z + np.outer(steps, offsets).reshape(-1, 1) * v)
    estimates = np.array([1, -8, 8, -1]) @ gradients.reshape(4, 4, dim) / (12 * steps[:, None])
    tolerance = 1e-7 * np.abs(actual).max() + 1e-9 * np.abs(gradients).max()
    assert np.abs(estimates - actual).max(axis=1).min() <= tolerance


def test_hessian_products_of_random_programs_match_differences():
    for seed in range(int(os.environ.get("FASTELBO_PROGRAMS", 30))):
        check_hessian_product(seed, compiled=seed % 15 == 0)


# Set FASTELBO_PROGRAMS to some thousands for a long run.
@settings(max_examples=int(os.environ.get("FASTELBO_PROGRAMS", 40)))
@given(st.integers(0, 2**32))
def test_random_program_matches_numpy_reference_and_differences(seed):
    check_program(seed)
