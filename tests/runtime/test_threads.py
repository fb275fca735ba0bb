import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gaussian_density import FAMILIES, Gaussian, get_result_bits, make_full_rank, make_mean_field

import fastelbo as fe
from fastelbo._native.pool import check_thread_limit, get_last_thread_limit


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dim", "draws"), [(3, 50_001), (40, 999), (200, 16), (200, 300)])
def test_any_number_of_threads_gives_the_same_bits(family, dim, draws):
    model, q = Gaussian(dim), family(dim)
    results = {
        get_result_bits(fe.elbo_and_grad(model, q, draws=draws, seed=1, threads=n))
        for n in (1, 2, 3, 8, None)
    }
    assert len(results) == 1


def test_another_python_thread_does_not_change_this_threads_limit():
    check_thread_limit(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check_thread_limit, 5).result()
    assert get_last_thread_limit() == 1


def test_eight_python_threads_share_one_model():
    model, q = Gaussian(20), make_full_rank(20)

    def estimate_bits(seed):
        return get_result_bits(fe.elbo_and_grad(model, q, draws=500, seed=seed, threads=3))

    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(estimate_bits, range(400)))
    assert results == [estimate_bits(seed) for seed in range(400)]


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_long_call_and_leaves_the_pool_usable(threads):
    model, q = Gaussian(30), make_mean_field(30)
    before = fe.elbo(model, q, draws=5000, seed=0, threads=threads)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            fe.elbo(model, q, draws=10**10, seed=0, threads=threads)  # an hour's work
    finally:
        signal.signal(signal.SIGINT, previous)
    assert fe.elbo(model, q, draws=5000, seed=0, threads=threads) == before


FORK_SCRIPT = """
import os, threading
from gaussian_density import *

model, q = Gaussian(20), make_mean_field(20)
run = lambda **options: get_result_bits(fe.elbo_and_grad(model, q, draws=5000, seed=0, **options))
expected = run(threads=2)
threading.Thread(target=fe.elbo, args=(model, q), kwargs={"draws": 10**10, "threads": 2}, daemon=True).start()
run()
if os.fork() == 0:  # while the pool is busy
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    assert run() == expected and threading.active_count() == 1
    assert run(threads=2) == expected and threading.active_count() == 2
    print(hash(expected[0]), flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs fork and CPU affinity")
def test_a_forked_child_gets_its_own_pool_within_its_affinity_and_the_same_bits():
    command = [sys.executable, "-c", FORK_SCRIPT]
    child = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr
    assert int(child.stdout) == hash(fe.elbo(Gaussian(20), make_mean_field(20), draws=5000, seed=0).value)


@pytest.mark.parametrize("threads", [0, -1, 1.5])
def test_invalid_thread_counts_are_rejected(threads):
    with pytest.raises((ValueError, TypeError), match="threads must be"):
        fe.elbo(Gaussian(2), make_mean_field(2), threads=threads)
