"""The variance of the "stl" gradient over that of the "entropy" gradient, at and around the optimum.

Each variance is summed over all parameters, in the coordinates that whiten the optimal q.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import fastelbo as fe

from . import report, workloads

PAGE = Path(__file__).parent.parent / "docs" / "estimators.md"
DRAWS, RUNS = 16, 60
MAX_FULL_RANK_LATENTS = 200


def make_candidates(best):
    """The q's at which the estimators are compared."""
    family, (loc, scale) = type(best), best.parameters.values()
    unit = np.ones(best.dim) if family is fe.MeanField else np.eye(best.dim)
    moved = best.sample(noise=3 * np.random.default_rng(0).standard_normal((1, best.dim)))[0]
    return {
        "the optimum": best,
        "its means moved by 3 SDs": family(moved, scale),
        "its scale doubled": family(loc, 2 * scale),
        "its scale times 0.3": family(loc, 0.3 * scale),
        "a cold start: means 0, SDs 0.1": family(0 * loc, 0.1 * unit),
    }


def whiten_gradient(gradient, best):
    if isinstance(best, fe.MeanField):
        return np.concatenate([best.scale * gradient.loc, best.scale * gradient.scale])
    upper = best.scale_tril.T
    return np.concatenate([upper @ gradient.loc, np.tril(upper @ gradient.scale_tril).ravel()])


def estimate_variance(model, q, best, estimator):
    runs = (fe.elbo_and_grad(model, q, draws=DRAWS, seed=seed, estimator=estimator) for seed in range(RUNS))
    return np.var([whiten_gradient(gradient, best) for _, gradient in runs], axis=0).sum()


def format_ratios(ratios):
    mean, minimum, maximum = (
        np.format_float_positional(x, precision=2, fractional=False, trim="-")
        for x in (geometric_mean(ratios), min(ratios), max(ratios))
    )
    return f"{mean} ({minimum} to {maximum})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriordb", type=Path, metavar="FOLDER", help="use its data, not simulated ones")
    parser.add_argument("--write", action="store_true", help=f"put the table in docs/{PAGE.name}")
    options = parser.parse_args()

    ratios = {"meanfield": {}, "fullrank": {}}
    for name in workloads.MAIN:
        model = workloads.load_workload(name, options.posteriordb).model()
        for family in ratios if model.dim <= MAX_FULL_RANK_LATENTS else ["meanfield"]:
            best = fe.fit(model, family=family, seed=0).q
            for title, q in make_candidates(best).items():
                ratio = estimate_variance(model, q, best, "stl") / estimate_variance(
                    model, q, best, "entropy"
                )
                ratios[family].setdefault(title, []).append(ratio)

    mean_field, full_rank = ratios.values()
    counts = [len(column["the optimum"]) for column in ratios.values()]
    header = ["q", f"mean-field, {counts[0]} workloads", f"full-rank, {counts[1]} workloads"]
    text = report.format_table(
        header, [[q, format_ratios(mean_field[q]), format_ratios(full_rank[q])] for q in mean_field]
    )
    print(text)
    if options.write:
        report.write_section(PAGE, "variance", text)


if __name__ == "__main__":
    main()
