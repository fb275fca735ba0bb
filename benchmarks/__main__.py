"""Time fastelbo's public calls against NumPyro, stanli, PyMC and the NumPy reference."""

import argparse
import os
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

import fastelbo as fe

from . import measures, report, workloads
from .call_timing import CallTimer
lazy from . import chart

DOCS = Path(__file__).parent.parent / "docs"


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--posteriordb", type=Path, metavar="FOLDER", help="take real data from here; the default simulates")
    add("--workloads", nargs="+", choices=workloads.NAMES, metavar="NAME", help="any of: %(choices)s")
    add("--measures", nargs="+", choices=measures.MEASURES, metavar="NAME", help="any of: %(choices)s")
    add(
        "--peer-times",
        type=Path,
        metavar="JSON",
        help="reuse the peers' times from here, and add missing ones",
    )
    add("--write", action="store_true", help="update docs/performance.md and docs/speed.svg")
    options = parser.parse_args()
    if options.write and (options.workloads or options.peer_times):
        parser.error("--write takes every workload and fresh peer times: drop --workloads and --peer-times")
    if options.posteriordb and not (options.posteriordb / "data" / "data").is_dir():
        parser.error(f"--posteriordb: {options.posteriordb} has no directory data/data")
    return options


def run_measures(options, empty_cache):
    chosen = options.measures or list(measures.MEASURES)
    if "compiling" in chosen:
        os.environ["FASTELBO_CACHE_DIR"] = empty_cache
        # Load Numba now, so that the first workload is not charged for it.
        fe.elbo_and_grad(fe.from_log_density(np.sum, 1), workloads.make_meanfield(1), draws=64, seed=0)

    timer, targets, page = CallTimer(options.posteriordb, options.peer_times), [], DOCS / "performance.md"
    for name in chosen:
        (measure, default_names), start = measures.MEASURES[name], perf_counter()
        names = options.workloads or default_names
        section = measure(timer, names)
        targets += section.targets
        print(f"## {name} ({perf_counter() - start:.0f} s)\n\n{section.table}\n", flush=True)
        if options.write:
            report.write_section(page, name, section.table)
        if options.write and name == "main":
            chart.draw_speedup_chart(timer, names, DOCS / "speed.svg")

    print(report.format_targets(targets))
    if options.write and not options.measures:
        report.write_section(
            page,
            "targets",
            f"{report.format_targets(targets)}\n\n{report.describe_environment(timer.data_directory)}",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run_measures(parse_options(), directory)
