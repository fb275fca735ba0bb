"""Random JAX programs, translated inside a NumPyro model and run directly in JAX.

FASTELBO_PROGRAMS sets their number, and FASTELBO_FIRST_PROGRAM the first seed.
"""
# ruff: noqa: E402 (the imports follow a skip)

import os

import numpy as np
import pytest

jax = pytest.importorskip("jax")
numpyro = pytest.importorskip("numpyro")

from numpy.testing import assert_allclose
from numpyro.distributions import ImproperUniform, constraints
from random_jax_programs import SIZE, generate_program

from fastelbo import reference
from fastelbo.interop.numpyro.model import NumPyroSource
from fastelbo.interop.operations import UntranslatedError
from fastelbo.interop.translated import TranslatedModel

PROGRAM_COUNT = int(os.environ.get("FASTELBO_PROGRAMS", 12))
FIRST_SEED = int(os.environ.get("FASTELBO_FIRST_PROGRAM", 0))
SHAPE = (2, SIZE, SIZE)


def compare_program(seed):
    """Assert that the translation of one program agrees with JAX. Return False if it has no translation."""
    rng = np.random.default_rng(seed)
    function, text = generate_program(rng, ndim=2, depth=int(rng.integers(1, 4)))
    x, weights = rng.normal(size=SHAPE), rng.normal(size=SHAPE[1:])

    def compute_total(x):
        return (weights * function(*x)).sum()

    def model():
        numpyro.factor("f", compute_total(numpyro.sample("x", ImproperUniform(constraints.real, (), SHAPE))))

    try:
        # from_numpyro would hide a mistranslation, by falling back to JAX.
        translated = TranslatedModel(NumPyroSource(model, (), {}, is_user_x64=True))
    except UntranslatedError:
        return False
    value, gradient = reference.log_density_and_grad(translated, x.ravel())
    with jax.enable_x64(True), jax.disable_jit():
        expected_value, expected_gradient = jax.value_and_grad(compute_total)(x)
    actual, expected = np.append(value, gradient), np.append(np.array(expected_value), expected_gradient)
    assert np.isfinite(expected).all(), f"seed {seed}: {text}"
    assert_allclose(actual, expected, rtol=1e-7, atol=1e-8, err_msg=f"seed {seed}: {text}")
    return True


def test_random_programs_match_jax():
    translated_count = sum(map(compare_program, range(FIRST_SEED, FIRST_SEED + PROGRAM_COUNT)))
    assert translated_count >= 0.9 * PROGRAM_COUNT
