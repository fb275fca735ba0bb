"""Time to within max(0.1, 0.002 dim) nats of the best mean-field ELBO, against NumPyro and PyMC's DADVI.

Every optimiser's q is scored as it goes, on the same draws and off the clock. Compilation is left out.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import math
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import NamedTuple

import numpy as np

import fastelbo as fe

from . import report, workloads
from .fit_accuracy import compute_elbo, make_scoring_noise
lazy from . import gap_chart

DOCS = Path(__file__).parent.parent / "docs"
# Each peer's module in optimiser_baselines/, and the package that it needs.
PEERS = {"NumPyro": ("adam", "numpyro"), "DADVI": ("dadvi", "pymc_extras")}
SEEDS = range(3)
TARGET = 20
SCORING_INTERVAL_SECONDS = 0.2  # seconds


class GapScorer:
    """Computes the ELBO gap, in nats, between a q and the best known one."""

    def __init__(self, model, known_best):
        self.model, self.allowed_gap = model, max(0.1, 0.002 * model.dim)
        fits = [fe.fit(model, family="meanfield", seed=100 + seed, progress=False).q for seed in SEEDS]
        best, q = max(((compute_elbo(model, q), q) for q in fits), key=lambda pair: pair[0])
        self.best = max(best, known_best)
        self.best_estimate = self._estimate_elbo(q) + self.best - best

    def _estimate_elbo(self, q):
        return fe.elbo(self.model, q, noise=make_scoring_noise(q.dim, 128)).value

    def compute_gap(self, loc, scale):
        """Return the ELBO gap, from 128 draws if it is far above the allowed gap."""
        try:
            q = fe.MeanField(loc, scale)
            estimated_gap = self.best_estimate - self._estimate_elbo(q)
            return (
                estimated_gap
                if estimated_gap > 5 * self.allowed_gap
                else self.best - compute_elbo(self.model, q)
            )
        except ValueError:  # the optimiser has diverged
            return math.inf


class GapRecorder:
    """One run's ELBO gap against time. A call records a q, and returns whether to stop.

    Scoring evicts CPU caches and wakes threads, so it happens once per `SCORING_INTERVAL_SECONDS`.
    """

    def __init__(self, scorer, limit, setting=None):
        self.scorer, self.limit, self.setting = scorer, limit, setting
        self.seconds, self.gaps, self.seconds_to_target = [], [], math.inf

    def start(self):
        self._unscored, self._start_time = [], perf_counter()

    def __call__(self, loc, scale):
        seconds = perf_counter() - self._start_time
        if seconds > self.limit:
            return True
        self._unscored.append((seconds, loc.copy(), scale.copy()))
        if seconds - self._unscored[0][0] > SCORING_INTERVAL_SECONDS:
            self.score_pending()
            self._start_time = perf_counter() - seconds
        return self.seconds_to_target < math.inf

    def score_pending(self):
        """Score the recorded q's, up to the first that reaches the target."""
        for seconds, loc, scale in self._unscored:
            if self.seconds_to_target == math.inf:
                self.seconds.append(seconds)
                self.gaps.append(self.scorer.compute_gap(loc, scale))
                self.seconds_to_target = seconds if self.gaps[-1] <= self.scorer.allowed_gap else math.inf
        self._unscored = []


class Comparison(NamedTuple):
    """`total_seconds` is the time of fastelbo's complete call, including its convergence check."""

    scorer: GapScorer
    fastelbo_run: GapRecorder
    total_seconds: float
    peers: dict[str, GapRecorder]


def run_fastelbo(scorer, seed):
    """Return the record of one fit, and the time of the same fit without a callback."""
    start = perf_counter()
    fe.fit(scorer.model, family="meanfield", seed=seed, progress=False)
    total_seconds, record, next_gradient_count = perf_counter() - start, GapRecorder(scorer, math.inf), 0

    def record_step(step):
        nonlocal next_gradient_count
        if step.gradients < next_gradient_count:
            return False
        next_gradient_count, q = 1.1 * step.gradients, step.current_q()
        return record(q.loc, q.scale)

    record.start()
    fit = fe.fit(scorer.model, family="meanfield", seed=seed, progress=False, callback=record_step)
    record(fit.q.loc, fit.q.scale)
    record.score_pending()
    return record, total_seconds


def run_peer(module, name, workload, scorer, limit):
    """Return the run of the setting that reaches the target first, or else has the smallest gap."""
    run, records = module.prepare_run(name, workload, scorer.model), []
    for setting in module.SETTINGS:
        records.append(
            GapRecorder(scorer, min([limit, *(record.seconds_to_target for record in records)]), setting)
        )
        with np.errstate(all="ignore"):
            run(setting, records[-1])
        records[-1].score_pending()
    return min(records, key=lambda record: (record.seconds_to_target, min(record.gaps, default=math.inf)))


def compare_optimisers(name, options, modules):
    workload = workloads.load_workload(name, options.posteriordb)
    known = json.loads(options.expected.read_text())[name]["meanfield"] if options.expected else {}
    scorer = GapScorer(workload.model(), known.get("best_elbo", -math.inf))
    records, total_times = zip(*(run_fastelbo(scorer, seed) for seed in SEEDS), strict=True)
    fastelbo_run = sorted(records, key=lambda record: record.seconds_to_target)[len(records) // 2]
    peers = {
        peer: run_peer(module, name, workload, scorer, options.limit)
        for peer, module in modules.items()
        if name in module.WORKLOADS
    }
    return Comparison(scorer, fastelbo_run, median(total_times), peers)


def compute_speedup(result, peer, limit, use_total=False):
    """Return the peer's time over fastelbo's. A run that misses the target counts as `limit`."""
    seconds = result.total_seconds if use_total else result.fastelbo_run.seconds_to_target
    return min(result.peers[peer].seconds_to_target, limit) / (
        seconds if result.fastelbo_run.seconds_to_target < math.inf else limit
    )


def format_row(name, result, peers, limit):
    def format_milliseconds(record):
        if record.seconds_to_target < math.inf:
            return report.format_number(1e3 * record.seconds_to_target)
        return f"never (gap {min(record.gaps, default=math.inf):.3g})"

    cells = [
        name,
        f"{result.scorer.allowed_gap:.2f}",
        format_milliseconds(result.fastelbo_run),
        report.format_number(1e3 * result.total_seconds),
    ]
    for peer in peers:
        if (record := result.peers.get(peer)) is None:
            cells += ["", "", ""]
        else:
            bound = "> " * (
                record.seconds_to_target == math.inf and result.fastelbo_run.seconds_to_target < math.inf
            )
            cells += [
                format_milliseconds(record),
                f"{record.setting:g}",
                bound + report.format_speedup(compute_speedup(result, peer, limit)),
            ]
    return cells


def format_section(results, options):
    peers = [peer for peer in PEERS if any(peer in result.peers for result in results.values())]
    header, targets = ["workload", "nats allowed", "fastelbo, ms", "whole `fit`, ms"], []
    for peer in peers:
        header += [f"{peer}, ms", "step size" if peer == "NumPyro" else "draws", "speed-up"]
        compared = [result for result in results.values() if peer in result.peers]
        failure_count = sum(result.peers[peer].seconds_to_target == math.inf for result in compared)
        for use_total, description in [(False, "Time to accuracy"), (True, "The whole `fit`")]:
            mean = geometric_mean(
                compute_speedup(result, peer, options.limit, use_total) for result in compared
            )
            description = (
                f"{description}, against {peer} (which never arrives on {failure_count} of {len(compared)})"
            )
            targets.append(report.check_minimum(description, mean, TARGET))
    rows = [format_row(name, result, peers, options.limit) for name, result in results.items()]
    extras = f" pymc-extras {importlib.metadata.version('pymc-extras')}." if "DADVI" in peers else ""
    notes = f"A peer that never arrives counts at its limit of {options.limit:g} s."
    notes += f"\n{report.describe_environment(options.posteriordb)}{extras}"
    return "\n\n".join([report.format_table(header, rows), report.format_targets(targets), notes])


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_speed", description=__doc__)
    add = parser.add_argument
    add("--posteriordb", type=Path, metavar="FOLDER", help="take real data from here; the default simulates")
    add(
        "--expected", type=Path, metavar="JSON", help="best known ELBOs on the real data, as for fit_accuracy"
    )
    add("--workloads", nargs="+", choices=workloads.MAIN, metavar="NAME", help="any of: %(choices)s")
    add("--limit", type=float, default=3, metavar="SECONDS", help="for each run of a peer (%(default)s)")
    add("--plot", type=Path, metavar="FILE", help="draw gap against time here")
    add("--write", action="store_true", help="update docs/performance.md and docs/convergence.svg")
    options = parser.parse_args()
    if options.write and (options.workloads or options.plot):
        parser.error("--write takes every workload, and draws in docs/: drop --workloads and --plot")
    if options.expected and not options.posteriordb:
        parser.error("--expected is for the real data, so it needs --posteriordb")
    return options


def main():
    options, results = parse_options(), {}
    modules = {
        peer: importlib.import_module(f"{__package__}.optimiser_baselines.{module}")
        for peer, (module, package) in PEERS.items()
        if importlib.util.find_spec(package)
    }
    for name in options.workloads or workloads.MAIN:
        start = perf_counter()
        results[name] = compare_optimisers(name, options, modules)
        print(
            *format_row(name, results[name], modules, options.limit),
            f"({perf_counter() - start:.0f} s)",
            sep=" | ",
            flush=True,
        )
    text = format_section(results, options)
    print(f"\n{text}")
    if options.write:
        report.write_section(DOCS / "performance.md", "fit_speed", text)
    if path := DOCS / "convergence.svg" if options.write else options.plot:
        gap_chart.draw_gap_chart(results, path)


if __name__ == "__main__":
    main()
