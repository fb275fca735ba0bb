"""The cost of each likelihood, in ns for one row and draw of an ELBO gradient on one thread.

python -m benchmarks.likelihoods [--numpyro] [NAME ...]
"""

import argparse

import fastelbo as fe

from . import workloads
from .timing import make_call_loop, measure_min_seconds
from .workloads import regressions

DRAWS = 64


def measure_nanoseconds(run):
    return 1e9 * measure_min_seconds(run) / (regressions.ROWS * DRAWS)


def time_likelihood(name, by_row, with_numpyro):
    workload = workloads.Workload(regressions.regression, regressions.simulate_arguments(name, by_row))
    model = workload.model()
    q = workloads.make_meanfield(model.dim)
    yield measure_nanoseconds(make_call_loop(fe.elbo_and_grad, model, q, draws=DRAWS, threads=1))
    if with_numpyro:
        from .peers import numpyro

        try:
            yield measure_nanoseconds(numpyro.Peer("regression", workload).make_elbo_loop(q, DRAWS))
        except AssertionError:  # NumPyro cannot truncate a Poisson
            yield float("nan")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(regressions.LIKELIHOODS))
    parser.add_argument("--numpyro", action="store_true", help="time NumPyro beside each figure")
    options = parser.parse_args()
    print("| likelihood | one dispersion | dispersion by row |\n| --- | --- | --- |")
    for name in options.names:
        variants = (False, True) if name in regressions.DISPERSED else (False,)
        cells = [
            " / ".join(f"{t:.2f}" for t in time_likelihood(name, each, options.numpyro)) for each in variants
        ]
        print(f"| {name} | {' | '.join([*cells, ''][:2])} |", flush=True)


if __name__ == "__main__":
    main()
