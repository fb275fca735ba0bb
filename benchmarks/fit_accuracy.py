"""Check the optimiser on the 18 workloads against their best known ELBOs and reference posteriors.

    python -m benchmarks.fit_accuracy EXPECTED_JSON POSTERIORDB [--seeds 10] [--workloads ...]

EXPECTED_JSON has an entry for each workload. Under "meanfield" and "fullrank" it gives "best_elbo", scored
as in `score` below, and "sketch_gradients", the cost of a baseline. Under "posterior", "sites" gives the
"mean" and "sd" of sites. The exit status is 1 if any fit misses its target.

Without --seeds and --workloads, it also fits two large hierarchies and writes its tables to docs/fitting.md.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.stats import qmc

import fastelbo as fe
from fastelbo.fitting import optimise

from . import report, workloads

PAGE = Path(__file__).parent.parent / "docs" / "fitting.md"
SEEDS = 10
FAMILY_NAMES = {"meanfield": "mean-field", "fullrank": "full-rank"}
LARGE = {"radon": {"counties": 100_000, "rows": 1_000_000}, "slopes": {"groups": 50_000, "rows": 1_000_000}}

# The largest error of a mean in reference SDs, and the largest factor on an SD, with all defaults.
MOMENT_TARGETS = {
    **dict.fromkeys(["earnings", "kidiq", "diamonds", "mixture", "garch", "hmm"], (0.2, 1.3)),
    **dict.fromkeys(["radon", "election"], (0.2, 1.6)),
}


@cache
def make_scoring_noise(dim, count=4096):
    """Antithetic scrambled-Sobol normals with exact second moments; not the optimiser's own draws."""
    points = qmc.Sobol(dim, seed=np.random.default_rng(99)).random(count // 2)
    half = special.ndtri(points.clip(1e-9, 1 - 1e-9))
    if len(half) >= dim:
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = left @ right
    half /= np.sqrt(np.mean(half**2, axis=0))
    return np.vstack([half, -half])


def compute_elbo(model, q):
    return fe.elbo(model, q, noise=make_scoring_noise(q.noise_dim)).value


class Check(NamedTuple):
    """A workload's cells in a table, whether it meets its target, and its gradients."""

    cells: list[str]
    passed: bool
    gradients: float


def run_fits(model, family, seeds):
    """Return the outcomes, the geometric mean of their gradients, and the cells that every table has."""
    outcomes, seconds = [], []
    for seed in range(seeds):
        start = time.perf_counter()
        outcomes.append(optimise(model, family=family, seed=seed))
        seconds.append(time.perf_counter() - start)
    gradients = geometric_mean(outcome.gradient_evaluations for outcome in outcomes)
    return outcomes, gradients, [f"{gradients:,.0f}", report.format_number(1e3 * median(seconds))]


def get_allowed_gap(model):
    return max(0.1, 0.002 * model.dim)


def mark_result(text, passed):
    return text if passed else f"**{text} (missed)**"


def check_elbo(model, family, expected, seeds):
    outcomes, gradients, costs = run_fits(model, family, seeds)
    gap = max(expected["best_elbo"] - compute_elbo(model, outcome.q) for outcome in outcomes)
    passed = gap <= get_allowed_gap(model) and all(outcome.converged for outcome in outcomes)
    return Check([mark_result(f"{gap:z.3f}", passed), *costs], passed, gradients)


def check_moments(name, model, sites, seeds):
    outcomes, gradients, costs = run_fits(model, "auto", seeds)
    error = factor = 0.0
    for outcome in outcomes if sites else []:
        draws = model.constrain(outcome.q.sample(20_000, seed=0))
        for site, truth in sites.items():
            values = draws[site].reshape(20_000, -1)
            error = max(error, np.max(np.abs(values.mean(axis=0) - truth["mean"]) / truth["sd"]))
            factor = max(factor, np.exp(np.max(np.abs(np.log(values.std(axis=0) / truth["sd"])))))
    max_error, max_factor = MOMENT_TARGETS.get(name, (np.inf, np.inf))
    passed = error <= max_error and factor <= max_factor and all(o.converged for o in outcomes)
    moments = [f"{error:.2f}", f"{factor:.2f}"] if sites else ["", ""]
    return Check([mark_result(outcomes[0].family, passed), *costs, *moments], passed, gradients)


def build_elbo_section(models, expected, seeds):
    """Each section gives its Markdown, and whether all its fits met their targets."""
    rows, passed, gradient_ratios = [], True, {family: [] for family in FAMILY_NAMES}
    for name, model in models.items():
        rows.append([name, f"{get_allowed_gap(model):.2f}"])
        for family in FAMILY_NAMES:
            if known := expected[name].get(family):
                check = check_elbo(model, family, known, seeds)
                gradient_ratios[family].append(check.gradients / known["sketch_gradients"])
                passed &= check.passed
            rows[-1] += check.cells if known else ["", "", ""]
    header = ["workload", "allowed gap"]
    for label in FAMILY_NAMES.values():
        header += [f"{label} gap", "gradients", "ms"]
    means = " and ".join(
        f"{geometric_mean(x):.2f} ({FAMILY_NAMES[f]})" for f, x in gradient_ratios.items() if x
    )
    note = f"That is {means} of the gradients of a plain staged L-BFGS with one start,\nas a geometric mean."
    return f"{report.format_table(header, rows)}\n\n{note}", passed


def build_moments_section(models, expected, seeds):
    checks = {
        name: check_moments(name, model, expected[name].get("posterior", {}).get("sites"), seeds)
        for name, model in models.items()
    }
    header = ["workload", "family", "gradients", "ms", "error of a mean, in SDs", "factor on an SD"]
    rows = [[name, *check.cells] for name, check in checks.items()]
    return report.format_table(header, rows), all(check.passed for check in checks.values())


def fit_large_workload(name, sizes):
    """Run in a process of its own. Give the cells of a row, and whether the fit converged."""
    import resource  # not on Windows, where the tests import this module too

    workload, start = workloads.simulate_workload(name, **sizes), time.perf_counter()
    with tempfile.TemporaryDirectory() as os.environ["FASTELBO_CACHE_DIR"]:
        fit = fe.fit(workload.model(), seed=0, progress=False)
    seconds = mark_result(report.format_number(time.perf_counter() - start), fit.converged)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [f"{fit.q.dim:,}", f"{fit.gradient_evaluations:,}", seconds, f"{peak / 1e9:.1f} GB"], fit.converged


def build_large_section():
    rows, passed = [], True
    for name, sizes in LARGE.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            cells, converged = pool.submit(fit_large_workload, name, sizes).result()
        rows.append([", ".join([name, *(f"{size:,} {unit}" for unit, size in sizes.items())]), *cells])
        passed &= converged
    return report.format_table(
        ["workload", "latents", "gradients", "seconds in all", "peak memory"], rows
    ), passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("expected", type=Path)
    parser.add_argument("posteriordb", type=Path)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--workloads", nargs="+", choices=workloads.MAIN)
    options = parser.parse_args()
    is_complete_run = options.seeds == SEEDS and not options.workloads
    expected = json.loads(options.expected.read_text())
    models = {
        n: workloads.load_workload(n, options.posteriordb).model()
        for n in options.workloads or workloads.MAIN
    }

    # The large fits come first, since a new process inherits this one's peak memory.
    sections = {"large": build_large_section} if is_complete_run else {}
    sections["elbo"] = lambda: build_elbo_section(models, expected, options.seeds)
    sections["moments"] = lambda: build_moments_section(models, expected, options.seeds)
    all_passed = True
    for name, measure in sections.items():
        text, passed = measure()
        print(text, end="\n\n", flush=True)
        all_passed &= passed
        if is_complete_run:
            report.write_section(PAGE, name, text)
    if is_complete_run:
        report.write_section(PAGE, "conditions", report.describe_environment(options.posteriordb))
    return int(not all_passed)


if __name__ == "__main__":
    sys.exit(main())
