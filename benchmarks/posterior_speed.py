"""Time for `fit(model).sample(4000)`, and its quantile error, against the default NUTS of three libraries.

Compilation is left out for all. Peers' results are kept in the `--cache` file, so a run can go in parts.
"""

import argparse
import json
import math
import pickle
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter, process_time
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

import fastelbo as fe

from . import report, workloads
from .nuts import PEERS

ROOT = Path(__file__).parent.parent
NAMES = ("eight_schools", "seeds", "radon", "irt", "gp_poisson", *workloads.HARD, "election")
DRAWS = 4000
QUANTILE_LEVELS = {"q5": 0.05, "median": 0.5, "q95": 0.95}
MAX_ERROR, MEAN_SPEEDUP_TARGET, MIN_SPEEDUP_TARGET = 0.4, 20, 2


class Run(NamedTuple):
    seconds: float
    error: float | None
    method: str
    gradient_count: int
    verdict: str


def compute_quantile_error(draws, reference_sites):
    """Return the largest |ndtri(F) - ndtri(level)|, where F is the fraction below a reference quantile."""
    errors = []
    for site in reference_sites.keys() & draws.keys():
        reference, values = reference_sites[site], np.reshape(draws[site], (len(draws[site]), -1))
        fractions = np.array([(values < reference[key]).mean(axis=0) for key in QUANTILE_LEVELS])
        scores = ndtri(np.clip(fractions, 0.5 / len(values), 1 - 0.5 / len(values)))
        differences = np.abs(scores - ndtri(list(QUANTILE_LEVELS.values()))[:, None])
        errors.append(float(differences[:, np.asarray(reference["sd"]) > 1e-12].max(initial=0)))
    return max(errors, default=None)


def run_fastelbo(model, reference_sites, seed, is_cpu_time):
    read_clock, threads = (process_time, 1) if is_cpu_time else (perf_counter, None)
    start = read_clock()
    fit = fe.fit(model, seed=seed, threads=threads, progress=False)
    draws = fit.sample(DRAWS, seed=seed)
    seconds = read_clock() - start
    correction = fit.correction
    method, gradient_count = (correction.method, correction.gradient_evaluations) if correction else ("q", 0)
    error = compute_quantile_error(draws, reference_sites)
    return Run(seconds, error, method, fit.gradient_evaluations + gradient_count, fit.verdict)


def run_peer(peer, name, workload, reference_sites, options):
    """Return the seconds and the error. After a timeout, the seconds are a lower bound."""
    python = options.nutpie_python if peer == "nutpie" else sys.executable
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "exchange.pickle"
        path.write_bytes(pickle.dumps(workload.args))
        command = [python, "-m", "benchmarks.nuts", peer, name, str(options.timeout), path]
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        if process.returncode == -signal.SIGALRM:
            return {"seconds": options.timeout, "error": None, "timed_out": True}
        if process.returncode:
            print(f"{peer} failed on {name}:\n{process.stderr[-2000:]}", file=sys.stderr)
            return None
        seconds, draws = pickle.loads(path.read_bytes())
    return {"seconds": seconds, "error": compute_quantile_error(draws, reference_sites), "timed_out": False}


def update_peer_results(cache, name, workload, reference_sites, options):
    """Run the chosen peers that `cache` lacks, or that timed out there under a shorter timeout."""
    results = cache.setdefault(f"{name}, {'posteriordb' if options.suite else 'simulated'}", {})
    for peer in options.peers:
        cached = results.get(peer)
        if cached and not (cached["timed_out"] and cached["seconds"] < options.timeout):
            continue
        if result := run_peer(peer, name, workload, reference_sites, options):
            results[peer] = result
            print(f"{name}, {peer}: {result}", file=sys.stderr)
            if options.cache:
                options.cache.write_text(json.dumps(cache, indent=1))
    return results


def format_error(error):
    return "" if error is None else f"{error:.2f}" if error <= MAX_ERROR else f"**{error:.2f}**"


def format_peer_cells(result):
    if result is None:
        return ["", ""]
    return [
        "over " * result["timed_out"] + report.format_number(result["seconds"]),
        format_error(result["error"]),
    ]


def check_targets(runs, speedups):
    targets = []
    if speedups:
        targets += [
            report.check_minimum("speedup, geometric mean", geometric_mean(speedups), MEAN_SPEEDUP_TARGET),
            report.check_minimum("speedup, smallest", min(speedups), MIN_SPEEDUP_TARGET),
        ]
    if scored := [run for run in runs if run.error is not None]:
        silent_count = sum(run.error > MAX_ERROR and not run.verdict for run in scored)
        warned = [bool(run.verdict) for run in scored if run.error <= MAX_ERROR]
        targets += [
            report.check_maximum("largest quantile error", max(run.error for run in scored), MAX_ERROR, ""),
            report.check_maximum("wrong results with an empty verdict", silent_count, 0, ""),
            report.check_maximum("right results with a warning", 100 * np.mean(warned or [0]), 5, "%"),
        ]
    return targets


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.posterior_speed", description=__doc__)
    add = parser.add_argument
    add("--suite", type=Path, metavar="DIRECTORY", help="holds posteriors.json, and lies beside posteriordb/")
    add("--workloads", nargs="+", default=NAMES, choices=NAMES, metavar="NAME", help="any of: %(choices)s")
    add("--seeds", type=int, default=3, help="the number of fastelbo's runs; 0 runs only the peers")
    add("--accuracy-only", action="store_true", help="print each seed's error and one-thread CPU time")
    add("--peers", nargs="*", default=[], choices=PEERS, help="those to run; others come from the cache")
    add("--cache", type=Path, metavar="JSON", help="the peers' results, which are read and updated")
    add("--timeout", type=float, default=10.0, help="seconds of sampling for each run of a peer")
    add("--nutpie-python", default=sys.executable, help="the interpreter of an environment with nutpie[pymc]")
    add("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if options.seeds < 0 or not 0 < options.timeout < math.inf:
        parser.error("--seeds must not be negative, and --timeout must be positive and finite")
    if options.write and (options.workloads != NAMES or options.accuracy_only or not options.seeds):
        parser.error("--write takes every workload and at least one seed, without --accuracy-only")
    return options


def main():
    options = parse_options()
    warnings.simplefilter("ignore", fe.ConvergenceWarning)
    data_directory = options.suite and options.suite.resolve().parent / "posteriordb"
    references = json.loads((options.suite / "posteriors.json").read_text()) if options.suite else {}
    cache = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    run_fastelbo(workloads.load_workload("centred_schools").model(), {}, 0, True)  # pays for lazy imports
    rows, all_runs, speedups = [], [], []
    for name in options.workloads:
        workload = workloads.load_workload(name, data_directory)
        sites = references.get(name, {}).get("sites", {})
        peers = {} if options.accuracy_only else update_peer_results(cache, name, workload, sites, options)
        if not options.seeds:
            continue
        model, runs = workload.model(), []
        model._target(True, False)
        for seed in range(options.seeds):
            runs.append(run := run_fastelbo(model, sites, seed, options.accuracy_only))
            print(
                f"{name}, seed {seed}: error {format_error(run.error) or 'unknown'}, {run.seconds:.3f} s, "
                f"{run.gradient_count:,} gradients, {run.method}. {run.verdict}",
                file=sys.stderr,
            )
        all_runs += runs
        seconds = median(run.seconds for run in runs)
        row = [
            name,
            report.format_number(seconds),
            format_error(max(run.error for run in runs) if sites else None),
        ]
        if not options.accuracy_only:
            row += [cell for peer in PEERS for cell in format_peer_cells(peers.get(peer))]
            fastest = min(peers.values(), key=lambda result: result["seconds"], default=None)
            speedups += [fastest["seconds"] / seconds] if fastest else []
            row.append(
                "over " * fastest["timed_out"] + report.format_speedup(speedups[-1]) if fastest else ""
            )
        rows.append(row)
    if not rows:
        return
    peer_header = [f"{peer}: {column}" for peer in PEERS for column in ("seconds", "error")]
    header = ["workload", "seconds", "error", *([] if options.accuracy_only else [*peer_header, "speedup"])]
    text = (
        f"{report.format_table(header, rows)}\n\n{report.format_targets(check_targets(all_runs, speedups))}"
    )
    print(text)
    if options.write:
        environment = report.describe_environment(data_directory)
        report.write_section(ROOT / "docs" / "performance.md", "posterior", f"{text}\n\n{environment}")


if __name__ == "__main__":
    main()
