"""Refined means and SDs against reference posteriors, over many seeds."""

import argparse
import json
from pathlib import Path

import numpy as np

import fastelbo as fe

from . import report, workloads
from .refine_speed import MAX_SD_FACTOR, compute_moment_errors

HEADER = ["workload", "worst mean error, in SDs", "median SD factor", "worst SD factor"]
HEADER += [f"runs over {MAX_SD_FACTOR}"]


def measure_errors(model, sites, seed):
    fit = fe.fit(model, seed=seed, progress=False)
    return compute_moment_errors(fe.refine(model, fit, seed=seed, max_time=None).summary(list(sites)), sites)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refine_accuracy", description=__doc__)
    add = parser.add_argument
    add("expected", type=Path, help="reference posteriors, as for benchmarks.fit_accuracy")
    add("posteriordb", type=Path, help="the directory that holds data/data")
    add("--workloads", nargs="+", choices=workloads.MAIN, metavar="NAME", help="any of: %(choices)s")
    add("--seeds", type=int, default=3)
    options = parser.parse_args()
    expected, rows = json.loads(options.expected.read_text()), []
    for name in options.workloads or workloads.MAIN:
        if sites := expected[name].get("posterior", {}).get("sites"):
            model = workloads.load_workload(name, options.posteriordb).model()
            means, sds = np.transpose([measure_errors(model, sites, seed) for seed in range(options.seeds)])
            figures = (f"{x:.2f}" for x in (means.max(), np.median(sds), sds.max()))
            rows.append([name, *figures, f"{np.sum(sds > MAX_SD_FACTOR)} of {options.seeds}"])
    print(report.format_table(HEADER, rows))


if __name__ == "__main__":
    main()
