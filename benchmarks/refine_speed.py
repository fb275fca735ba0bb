"""Time for `fit` plus `refine` to reach the posterior, against stanli's default NUTS.

Compilation is left out for both. Without stanli, fastelbo's columns are printed alone.
"""

import argparse
import importlib.util
import json
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import NamedTuple

import numpy as np

import fastelbo as fe
from fastelbo.refinement.hmc.convergence_diagnostics import compute_chain_diagnostics

from . import report, workloads

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
NAMES = ("diamonds", "mixture", "hmm", "gp_poisson", "radon", "irt", "election")
SEEDS = 3
SEED_TIME_LIMIT_SECONDS = 4.0  # seconds, after which a sampler gets no further seed on a workload
TARGET, MAX_MEAN_ERROR, MAX_SD_FACTOR = 5, 0.2, 1.25


class Run(NamedTuple):
    seconds: float
    ess: float
    rhat: float
    divergences: int


def compute_moment_errors(summary, sites):
    """The largest error of a mean, in reference SDs, and the largest factor on an SD."""
    means = [np.abs(summary[name].mean.ravel() - site["mean"]) / site["sd"] for name, site in sites.items()]
    sds = [np.abs(np.log(summary[name].sd.ravel() / site["sd"])) for name, site in sites.items()]
    return np.concatenate(means).max(), np.exp(np.concatenate(sds).max())


def repeat_runs(run, seeds):
    """Call `run(seed)` for the first seed, and for the others while that is quick."""
    runs = []
    while len(runs) < seeds and sum(done.seconds for done in runs) < SEED_TIME_LIMIT_SECONDS:
        runs.append(run(len(runs)))
    return runs


def time_fastelbo(workload, sites, seeds):
    """Return the runs, and each one's errors if there is a reference."""
    model, moment_errors = workload.model(), []
    model._target(True, False)

    def time_seed(seed):
        start = perf_counter()
        refined = fe.refine(model, fe.fit(model, seed=seed, progress=False), seed=seed)
        seconds = perf_counter() - start
        if sites:
            moment_errors.append(compute_moment_errors(refined.summary(list(sites)), sites))
        return Run(seconds, refined.ess, refined.rhat, refined.divergences)

    return repeat_runs(time_seed, seeds), moment_errors


def time_stanli(name, workload, seeds):
    from .peers import stanli

    model = stanli.Peer(name, workload)._model

    def time_seed(seed):
        start = perf_counter()
        fit = model.sample(seed=1 + seed, refresh=0)
        seconds = perf_counter() - start
        rhat, ess = compute_chain_diagnostics(fit.draws().swapaxes(0, 1))
        return Run(seconds, ess.min(), rhat.max(), int(np.sum(fit.divergences)))

    return repeat_runs(time_seed, seeds)


def get_median_seconds(runs):
    return median(run.seconds for run in runs)


def format_cells(runs):
    return [
        report.format_number(get_median_seconds(runs)),
        report.format_number(median(run.ess / run.seconds for run in runs)),
        f"{max(run.rhat for run in runs):.3f}",
        f"{max(run.divergences for run in runs):,}",
    ]


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.refine_speed", description=__doc__)
    add = parser.add_argument
    add("--posteriordb", type=Path, metavar="FOLDER", help="take real data from here; the default simulates")
    add("--expected", type=Path, metavar="JSON", help="reference posteriors, as for benchmarks.fit_accuracy")
    add("--workloads", nargs="+", choices=workloads.MAIN, metavar="NAME", help="any of: %(choices)s")
    add("--seeds", type=int, default=SEEDS)
    add("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    options.with_peer = importlib.util.find_spec("stanli") is not None
    if options.expected and not options.posteriordb:
        parser.error("--expected describes the real data, so it needs --posteriordb")
    if options.write and (options.workloads or not options.with_peer):
        parser.error("--write takes every workload, and needs stanli")
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    return options


def main():
    options = parse_options()
    expected = json.loads(options.expected.read_text()) if options.expected else {}
    time_fastelbo(workloads.load_workload("eight_schools"), None, 1)  # the first call pays for lazy imports
    rows, speedups, moment_errors = [], [], []
    for name in options.workloads or NAMES:
        workload = workloads.load_workload(name, options.posteriordb)
        sites = expected.get(name, {}).get("posterior", {}).get("sites")
        fastelbo_runs, own_errors = time_fastelbo(workload, sites, options.seeds)
        moment_errors += own_errors
        row = [
            name,
            *format_cells(fastelbo_runs),
            *([f"{x:.2f}" for x in np.max(own_errors, axis=0)] if sites else ["", ""]),
        ]
        if options.with_peer:
            stanli_runs = time_stanli(name, workload, options.seeds)
            speedups.append(get_median_seconds(stanli_runs) / get_median_seconds(fastelbo_runs))
            row += [*format_cells(stanli_runs), report.format_speedup(speedups[-1])]
        rows.append(row)

    columns = ["seconds", "effective draws a second", "R-hat", "divergences"]
    header, targets = ["workload", *columns, "mean error", "SD factor"], []
    if options.with_peer:
        header += [*(f"NUTS: {column}" for column in columns), "sooner"]
        targets.append(
            report.check_minimum("sooner than NUTS, geometric mean", geometric_mean(speedups), TARGET)
        )
    if moment_errors:
        mean_error, sd_factor = np.max(moment_errors, axis=0)
        targets.append(report.check_maximum("worst error of a mean", mean_error, MAX_MEAN_ERROR, " SD"))
        targets.append(report.check_maximum("worst factor on an SD", sd_factor, MAX_SD_FACTOR, "x"))
    text = report.format_table(header, rows) + (f"\n\n{report.format_targets(targets)}" if targets else "")
    print(text)
    if options.write:
        report.write_section(PAGE, "refine", f"{text}\n\n{report.describe_environment(options.posteriordb)}")


if __name__ == "__main__":
    main()
