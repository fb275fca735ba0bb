"""Random pandas, polars and xarray programs give the library's own value inside a model, or an error.

FASTELBO_PROGRAMS sets the number of programs for each library.
"""

import os
import pickle

import frame_programs
import numpy as np
import pytest

import fastelbo as fe
from fastelbo import distributions as dist

PROGRAM_COUNT = int(os.environ.get("FASTELBO_PROGRAMS", 150))
MAX_REFUSED_FRACTION = 0.25

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries warn about log(-1) and the like


def build_model(source, frame, latents):
    namespace = dict(frame_programs.NAMESPACE)
    exec(source, namespace)
    program, shapes = namespace["program"], {name: np.shape(value) for name, value in latents.items()}

    def record_result(df):
        values = [fe.sample(name, dist.Normal(0, 1), sample_shape=shape) for name, shape in shapes.items()]
        fe.deterministic("result", program(df, *values))

    return fe.Model(record_result, frame)


def check_program(library, seed):
    """Return whether the model accepts the program, after checking its value if so."""
    source, frame, latents, expected = frame_programs.generate_program(library, seed)
    message, original = f"seed {seed}:\n{source}", pickle.dumps(frame)
    try:
        model = build_model(source, frame, latents)
    except TypeError, ValueError:  # TracingError and ModelError, or the library's own refusal of a tracer
        return False
    actual = model.constrain(np.hstack(list(latents.values())))["result"]
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10, strict=True, err_msg=message)
    assert repr(frame) == repr(pickle.loads(original)), message
    if seed % 10 == 0:
        model._check_repeatable()
    return True


@pytest.mark.parametrize("library", frame_programs.LIBRARIES)
def test_a_program_gives_the_librarys_value_or_is_refused(library):
    accepted_count = sum(check_program(library, seed) for seed in range(PROGRAM_COUNT))
    print(f"{library}: {PROGRAM_COUNT - accepted_count} of {PROGRAM_COUNT} programs refused")
    assert accepted_count >= (1 - MAX_REFUSED_FRACTION) * PROGRAM_COUNT
