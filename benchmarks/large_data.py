"""Measure streamed data: the memory of a fit to a memory map, and the cost of a step on a Dask cluster.

python -m benchmarks.large_data memmap --model linear    # writes 4 GB to a temporary directory
python -m benchmarks.large_data dask
"""

import argparse
import functools
import tempfile
import threading
import time
import timeit
from pathlib import Path

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist

COLUMNS = 50
TRUTH = np.linspace(-0.3, 0.3, COLUMNS)


def linear(X, y):
    beta = fe.sample("beta", dist.Normal(np.zeros(COLUMNS), 1))
    sigma = fe.sample("sigma", dist.HalfNormal(1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def logistic(X, y):
    beta = fe.sample("beta", dist.Normal(np.zeros(COLUMNS), 1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Bernoulli(logits=X @ beta), obs=y)


def simulate_data(model, rows, rng):
    X = rng.random((rows, COLUMNS)) * 2 - 1
    if model is linear:
        return X, X @ TRUTH + rng.normal(size=rows)
    return X, 1.0 * (X @ TRUTH + rng.logistic(size=rows) > 0)


def read_private_megabytes():
    """Resident memory that no file backs, as Linux reports it."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024 / 1e6


def measure_peak_memory(function):
    """Return the function's result, and the most private memory seen in samples 2 ms apart."""
    done, peak = threading.Event(), [read_private_megabytes()]

    def poll_memory():
        while not done.wait(0.002):
            peak[0] = max(peak[0], read_private_megabytes())

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        return function(), peak[0]
    finally:
        done.set()


def measure_memmap(model, rows, batch_size):
    with tempfile.TemporaryDirectory() as directory:
        paths, rng = (Path(directory, "X"), Path(directory, "y")), np.random.default_rng(0)
        with paths[0].open("wb") as features, paths[1].open("wb") as outcomes:
            for start in range(0, rows, 20_000):
                X, y = simulate_data(model, min(20_000, rows - start), rng)
                X.tofile(features)
                y.tofile(outcomes)
        X, y = np.memmap(paths[0], float, "r", shape=(rows, COLUMNS)), np.memmap(paths[1], float, "r")
        options = {"batch_size": batch_size, "seed": 0, "progress": False}
        start, cpu_start = time.perf_counter(), time.process_time()
        fit, peak = measure_peak_memory(lambda: fe.fit(fe.Model(model, X, y), **options))
    error = np.abs(fit.q.mean[:COLUMNS] - TRUTH) / fit.q.sd[:COLUMNS]
    print(f"{model.__name__}, {rows:,} x {COLUMNS}: {X.nbytes / 1e6:,.0f} MB mapped, {peak:.0f} MB private")
    print(f"{time.perf_counter() - start:.1f} s ({time.process_time() - cpu_start:.1f} s of CPU)")
    print(f"converged: {fit.converged}, in {fit.gradient_evaluations:,} gradients")
    print(f"the largest error in a coefficient is {error.max():.1f} posterior SDs")


def time_step(model):
    """Return the least time of a 64-draw gradient on one thread, and the estimate."""
    q = fe.MeanField(np.zeros(model.dim), np.full(model.dim, 0.1))
    step = functools.partial(fe.elbo_and_grad, model, q, draws=64, seed=0, threads=1)
    estimate, _ = step()
    return min(timeit.repeat(step, number=1, repeat=25)), estimate.value


def measure_dask(workers):
    import dask.array as da
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    print("     rows  chunks  one process  cluster  relative difference")
    with distributed.LocalCluster(workers, **options) as cluster, distributed.Client(cluster):
        for rows, chunks_per_worker in (
            (2000, 1),
            (2000, 8),
            (30_000, 1),
            (100_000, 1),
            (300_000, 1),
            (1_000_000, 1),
        ):
            rng, chunk = da.random.default_rng(0), -(-rows // (chunks_per_worker * workers))
            X = rng.random((rows, COLUMNS), chunks=(chunk, -1)) * 2 - 1
            y = X @ TRUTH + rng.logistic(size=rows, chunks=chunk) > 0
            local_seconds, expected = time_step(fe.Model(logistic, *da.compute(X, y)))
            cluster_seconds, value = time_step(fe.Model(logistic, X, y))
            times = f"{local_seconds * 1e3:8.1f} ms {cluster_seconds * 1e3:5.1f} ms"
            print(f"{rows:9,}  {chunks_per_worker * workers:6}  {times}  {abs(value / expected - 1):.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["memmap", "dask"])
    parser.add_argument("--model", choices=["linear", "logistic"], default="linear")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.measure == "dask":
        measure_dask(arguments.workers)
    else:
        measure_memmap(
            {"linear": linear, "logistic": logistic}[arguments.model], arguments.rows, arguments.batch_size
        )


if __name__ == "__main__":
    main()
