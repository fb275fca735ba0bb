"""The time of a 64-draw gradient on models imported from NumPyro and PyMC, over that on our own."""

import argparse
from pathlib import Path

import numpy as np

import fastelbo as fe

from . import pymc_workloads, report, workloads
from .peers import numpyro
from .timing import make_call_loop, measure_min_seconds

ROUNDS, BUDGET, MAX_RATIO = 6, 0.04, 1.5


def time_versions(name, data_directory):
    """Return the seconds of each version. They are interleaved, so that noise affects all equally."""
    workload = workloads.load_workload(name, data_directory)
    models = [workload.model(), fe.from_numpyro(numpyro.to_numpyro_model(workload.function), *workload.args)]
    if name in pymc_workloads.BY_NAME:
        models.append(fe.from_pymc(pymc_workloads.build_model(name, workload.args)))
    if not all(isinstance(model, fe.Model) for model in models):
        raise SystemExit(f"an imported version of {name} does not run on fastelbo's kernels")
    q = workloads.make_meanfield(models[0].dim)
    runs = [make_call_loop(fe.elbo_and_grad, model, q, draws=64, seed=0, threads=1) for model in models]
    return np.min([[measure_min_seconds(run, BUDGET) for run in runs] for _ in range(ROUNDS)], axis=0)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.imported_speed", description=__doc__)
    add = parser.add_argument
    add("--posteriordb", type=Path, metavar="FOLDER", help="take real data from here; the default simulates")
    add("--workloads", nargs="+", choices=workloads.MAIN, metavar="NAME", help="any of: %(choices)s")
    options = parser.parse_args()
    rows, worst = [], 0
    for name in options.workloads or workloads.MAIN:
        own, *imported = time_versions(name, options.posteriordb)
        rows.append(
            [name, report.format_microseconds(own), *(report.format_ratio(x / own) for x in imported), ""][:4]
        )
        worst = max(worst, max(imported) / own)
    print(
        report.format_table(["workload", "our model, in µs", "from NumPyro", "from PyMC"], rows), end="\n\n"
    )
    print(report.format_targets([report.check_maximum("the worst ratio", worst, MAX_RATIO, "x")]))


if __name__ == "__main__":
    main()
