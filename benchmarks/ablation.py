"""Turn each of the optimiser's heuristics off in turn, and measure what is lost.

    python -m benchmarks.ablation [--seeds 5] [--heuristics ...] [--cases ...] [--write]

A fit succeeds if it converges within max(0.3, 0.004 dim) nats of the best ELBO of any run on its case.
"""

import argparse
import contextlib
import dataclasses
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple
from unittest import mock

import fastelbo as fe
from fastelbo.fitting import optimise
from fastelbo.fitting.full_batch import early_stopping, scale_updates, stage_optimiser
from fastelbo.fitting.initialisation import gaussian_multistart, initial_point, pilot, warm_start
from fastelbo.fitting.initialisation.convexity import analyse_density
from fastelbo.fitting.initialisation.gaussian_multistart import GaussianMultistart

from . import report
from .fit_accuracy import compute_elbo
from .workloads.difficult_fits import make_cases

PAGE = Path(__file__).parent.parent / "docs" / "fitting.md"
MAX_GRADIENTS = 400_000


def override_options(module, **changes):
    return lambda: mock.patch.object(module, "OPTIONS", dataclasses.replace(module.OPTIONS, **changes))


def remove_proposer(name):
    return lambda: mock.patch.object(GaussianMultistart, name, lambda self: iter(()))


def override_properties(**changes):
    def analyse(model):
        return analyse_density(model)._replace(**changes)

    return lambda: mock.patch.object(gaussian_multistart, "analyse_density", analyse)


ABLATIONS = {
    "nothing": contextlib.nullcontext,
    "MAP ascent": override_options(warm_start, max_map_steps=0),
    "global latents first": override_options(warm_start, local_site_min_size=1),
    "shrinking an extreme start": override_options(initial_point, extreme_log_density_factor=1e300),
    "scale updates": override_options(scale_updates, max_updates=0),
    "extrapolation": override_options(scale_updates, extrapolation_factors=()),
    "Newton steps": override_options(stage_optimiser, max_newton_steps=0),
    "early stopping": override_options(early_stopping, steps_per_check=1 << 30),
    "convexity proof": override_properties(is_log_concave=False),
    "nonlinear-regression test": override_properties(is_nonlinear_regression=None),
    "restarts": remove_proposer("propose_restarts"),
    "prior draws": remove_proposer("propose_prior_draws"),
    "Newton multi-start": remove_proposer("propose_modes"),
    "mixture splits": remove_proposer("propose_splits"),
    "relabelling": remove_proposer("propose_relabelling"),
    "repeats": remove_proposer("propose_repeats"),
    "pilot fit": override_options(pilot, max_gradients=0),
}


class Run(NamedTuple):
    elbo: float
    converged: bool
    gradient_count: int


def run_case(case, seed):
    outcome = optimise(case.model, seed=seed, threads=1, **{"max_gradients": MAX_GRADIENTS} | case.options)
    model = case.model.with_own_params(outcome.params)
    try:
        elbo = compute_elbo(model, outcome.q)
    except fe.ModelError:
        elbo = float("-inf")
    return Run(elbo, outcome.converged or case.max_gap is not None, outcome.gradient_evaluations)


def format_results(cases, results):
    """`results` holds the runs of each case for each ablation."""

    def count_successes(runs, name):
        best = max(run.elbo for ablated in results.values() for run in ablated[name])
        max_gap = cases[name].max_gap or max(0.3, 0.004 * cases[name].model.dim)
        return sum(run.converged and run.elbo > best - max_gap for run in runs)

    def average_gradients(runs):
        return geometric_mean(run.gradient_count for run in runs)

    rows, baseline = [], results["nothing"]
    for label, ablated in results.items():
        successes = {name: count_successes(runs, name) for name, runs in ablated.items()}
        losses = [name for name in cases if successes[name] < count_successes(baseline[name], name)]
        ratios = {
            name: average_gradients(ablated[name]) / average_gradients(baseline[name]) for name in cases
        }
        worst = max(ratios, key=ratios.get)
        rows.append([
            label,
            f"{sum(successes.values())} of {sum(map(len, ablated.values()))}",
            "; ".join(losses),
            f"{geometric_mean(ratios.values()):.2f}x",
            f"{ratios[worst]:.1f}x, {worst}" if ratios[worst] > 1.05 else "",
        ])  # fmt: skip
    return report.format_table(["turned off", "successes", "fewer on", "gradients", "largest increase"], rows)


def main():
    cases = make_cases()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--heuristics", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--write", action="store_true", help="put the table in docs/fitting.md")
    options = parser.parse_args()
    cases, results = {name: cases[name] for name in options.cases}, {}
    for label in dict.fromkeys(["nothing", *options.heuristics]):
        with ABLATIONS[label]():
            results[label] = {
                name: [run_case(case, seed) for seed in range(options.seeds)] for name, case in cases.items()
            }
    print(table := format_results(cases, results))
    if options.write:
        report.write_section(PAGE, "ablation", table)


if __name__ == "__main__":
    main()
