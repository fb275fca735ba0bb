"""Repeated work leaks no memory. FASTELBO_REPEATS=1000 makes a million calls and a thousand models."""

import gc
import os
import tracemalloc
import weakref

import fault_cases as cases
import numpy as np
import pytest

import fastelbo as fe
from fastelbo.compiler.cpu import jit

REPEATS = int(os.environ.get("FASTELBO_REPEATS", 10))


def measure_memory_growth(run_workload, repeat_count):
    """The bytes that stay allocated, by Python, NumPy and the extensions.

    It is the minimum of two rounds: a leak shows in both, and a resized table of the interpreter's in one.
    """

    def measure_memory_after(seeds):
        for seed in seeds:
            run_workload(seed)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    run_workload(0)
    tracemalloc.start()
    try:
        rounds = range(5), range(5, 5 + repeat_count), range(5 + repeat_count, 5 + 2 * repeat_count)
        return np.diff([measure_memory_after(seeds) for seeds in rounds]).min()
    finally:
        tracemalloc.stop()


def test_gradient_calls():
    model = cases.make_model()
    q, z = cases.make_standard_normal(model), np.zeros(model.dim)

    def run_workload(seed):
        fe.elbo_and_grad(model, q, draws=8, seed=seed)
        model.log_density_and_grad(z)

    assert measure_memory_growth(run_workload, 1000 * REPEATS) < 10_000


def test_models_of_one_structure():
    def run_workload(seed):
        model = fe.Model(cases.grouped_model, *cases.make_data(seed, rows=800 + seed % 200))
        fe.elbo_and_grad(model, cases.make_standard_normal(model), seed=0)

    run_workload(0)
    before = jit.get_compilation_count()
    assert measure_memory_growth(run_workload, REPEATS) < 50_000  # one model's data take 13,000
    assert jit.get_compilation_count() == before


@pytest.mark.parametrize(
    "use",
    [
        lambda model, guide: cases.fit_and_summarise(model),
        lambda model, guide: fe.elbo_and_grad(model, guide, seed=0),
        lambda model, guide: fe.iw_elbo(model, guide, k=4, seed=0),
    ],
    ids=["fit", "guide", "bound"],
)
def test_a_used_model_is_garbage_collected(use):
    model, guide = cases.make_model(), fe.Guide(cases.grouped_guide)
    use(model, guide)
    references = weakref.ref(model), weakref.ref(model.graph)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]
