"""Threads, forks and process pools give results identical to a serial run."""

import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import fault_cases as cases
import numpy as np
import pytest
import threadpoolctl

import fastelbo as fe

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.fixture(scope="module")
def expected():
    return cases.fit_and_summarise(cases.make_model(), threads=1)


@pytest.fixture
def short_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def run_in_eight_threads(work):
    barrier = threading.Barrier(8)

    def run(_):
        barrier.wait()
        return work()

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(run, range(8)))


def compute_estimates(model, q, threads=None):
    options = {"seed": 0, "draws": 2048, "threads": threads}
    estimate, gradient = fe.elbo_and_grad(model, q, **options)
    gradients = gradient if isinstance(gradient, dict) else vars(gradient)
    return (
        estimate.value,
        {name: derivative.tolist() for name, derivative in gradients.items()},
        fe.iw_elbo(model, q, k=8, **options).value,
        model.log_density_and_grad(np.ones(model.dim))[1].tolist(),
    )


def test_eight_threads_fit_a_model_that_none_has_used(expected, short_switch_interval):
    model = cases.make_model()
    assert run_in_eight_threads(lambda: cases.fit_and_summarise(model)) == [expected] * 8


def test_eight_threads_read_one_fit(expected, short_switch_interval):
    fit = fe.fit(cases.make_model(), seed=0)
    assert run_in_eight_threads(lambda: cases.summarise_fit(fit)) == [expected] * 8


@pytest.mark.parametrize(
    "make_q", [cases.make_standard_normal, lambda _: fe.Guide(cases.grouped_guide)], ids=["family", "guide"]
)
def test_estimates_are_independent_of_threads(make_q, short_switch_interval):
    serial_model, model = cases.make_model(), cases.make_model()
    q, serial_result = make_q(model), compute_estimates(serial_model, make_q(serial_model), threads=1)
    assert run_in_eight_threads(lambda: compute_estimates(model, q)) == [serial_result] * 8
    assert [compute_estimates(model, q, threads) for threads in (2, 7)] == [serial_result] * 2


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_models_guides_and_fits_go_to_a_process_pool_and_back(method, expected):
    model, guide = cases.make_model(), fe.Guide(cases.grouped_guide)
    serial_result = compute_estimates(model, guide, threads=2)  # so the parent has workers and kernels by now
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        assert cases.summarise_fit(pool.submit(fe.fit, model, seed=0).result(300)) == expected
        assert pool.submit(cases.summarise_fit, fe.fit(model, seed=0)).result(300) == expected
        assert pool.submit(compute_estimates, model, guide).result(300) == serial_result


def get_blas_thread_counts():
    return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}


def fit_then_count_blas_threads():
    return cases.fit_and_summarise(cases.make_model()), get_blas_thread_counts()


@needs_fork
def test_a_child_forked_during_another_threads_fit_can_fit(expected):
    inside, forked = threading.Event(), threading.Event()

    def wait(_):
        inside.set()
        return forked.wait(300)

    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as threads:
        before = get_blas_thread_counts()
        threads.submit(fe.fit, cases.make_model(), callback=wait, progress=False)
        try:
            assert inside.wait(300)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.apply_async(fit_then_count_blas_threads).get(300) == (expected, before)
        finally:
            forked.set()


@needs_fork
def test_a_fork_while_another_thread_reads_a_fit_leaves_the_child_no_lock(expected):
    should_block, inside, forked = threading.Event(), threading.Event(), threading.Event()

    def normal(z):
        if should_block.is_set():
            inside.set()
            forked.wait(300)
        return -0.5 * z @ z, -z

    with pytest.warns(fe.ConvergenceWarning):  # a fit that is cut short leaves its ELBO for later
        fit = fe.fit(fe.from_gradient(normal, 2), seed=0, max_gradients=10)
    should_block.set()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(lambda: fit.elbo)
        try:
            assert inside.wait(300)
            with multiprocessing.get_context("fork").Pool(1) as pool:
                assert pool.apply_async(cases.fit_and_summarise, [cases.make_model()]).get(60) == expected
        finally:
            forked.set()
