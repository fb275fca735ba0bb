"""Random NumPy programs compute the same values in a model as in NumPy, or raise an error.

FASTELBO_PROGRAMS sets their number. Run with `-s` to see the fraction that is refused.
"""

import collections
import os

import numpy as np
from numpy_programs import GLOBALS, LATENT_SHAPES, generate_program, make_inputs

import fastelbo as fe
from fastelbo import distributions as dist

PROGRAM_COUNT = int(os.environ.get("FASTELBO_PROGRAMS", "200"))


def trace_program(source, data):
    """Return a model with a deterministic site for each variable of the program, and their dtypes."""
    namespace, dtypes = dict(GLOBALS), []
    exec(source, namespace)

    def model(program, data):
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        latents = {name: fe.sample(name, flat, sample_shape=shape) for name, shape in LATENT_SHAPES.items()}
        for index, value in enumerate(program(**latents, **data)):
            dtypes.append(np.result_type(fe.deterministic(f"result {index}", value)))

    return fe.Model(model, namespace["program"], data), dtypes


def check_program(seed):
    """Return the error if the program is refused, and otherwise assert that it agrees with NumPy."""
    source, expected = generate_program(seed)
    latents, data = make_inputs(seed)
    try:
        model, dtypes = trace_program(source, data)
    except (fe.TracingError, fe.ModelError) as error:
        return error
    actual = model.constrain(model.unconstrain(latents))
    # Functions of latents are computed in float64, where NumPy may round them to a narrower type.
    is_narrow = any(
        np.result_type(x) in (np.float32, np.float16) for name, x in expected.items() if name != "dose"
    )
    tolerance = 1e-4 if is_narrow or "dose" in source.partition(":")[2].rpartition("return")[0] else 1e-9
    for index, (name, value) in enumerate(expected.items()):
        message = f"{name} for seed {seed} in\n{source}"
        assert actual[f"result {index}"].shape == np.shape(value), message
        np.testing.assert_allclose(actual[f"result {index}"], value, tolerance, tolerance, err_msg=message)
        dtype = np.result_type(value)
        assert dtypes[index] == dtype or (dtype.kind == "f" and dtypes[index] == np.float64), message
    for name, original in make_inputs(seed)[1].items():
        np.testing.assert_array_equal(data[name], original, strict=True, err_msg="the caller's data changed")
    model._check_repeatable()
    return None


def test_random_programs_agree_with_numpy_or_are_refused():
    errors = [error for error in map(check_program, range(PROGRAM_COUNT)) if error is not None]
    print(f"\n{len(errors)} of {PROGRAM_COUNT} programs were refused:")
    counts = collections.Counter(str(error)[:70] for error in errors)
    for reason, count in sorted(counts.items(), key=lambda item: -item[1])[:10]:
        print(f"{count:6} {reason}")
    assert len(errors) <= 0.25 * PROGRAM_COUNT
