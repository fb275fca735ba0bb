"""The evidence from a mean-field q against the closed form, over many seeds."""

import argparse
from functools import cache

import numpy as np
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist

from . import report

SIZES, SEEDS = (2, 20, 200), 100
HEADER = ["coefficients", "KL of q", "worst error, in nats", "mean standard error"]
HEADER += ["within two standard errors", "reliable"]


def _regression_model(X, y, noise_is_known):
    sd = 1.0 if noise_is_known else np.sqrt(fe.sample("variance", dist.InverseGamma(3, 2)))
    fe.sample("y", dist.Normal(X @ fe.sample("b", dist.Normal(np.zeros(X.shape[1]), sd)), sd), obs=y)


@cache
def build_regression(size, noise_is_known):
    """A conjugate model whose features have a correlation of 0.9, its best mean-field q, and its evidence."""
    rng, rows = np.random.default_rng(size), 2 * size + 20
    X = 0.9**0.5 * rng.normal(size=(rows, 1)) + 0.1**0.5 * rng.normal(size=(rows, size))
    y = X @ rng.normal(size=size) + rng.normal(size=rows)
    spread = np.eye(rows) + X @ X.T
    law = (
        stats.multivariate_normal(cov=spread)
        if noise_is_known
        else stats.multivariate_t(None, spread / 1.5, 6)
    )
    model = fe.Model(_regression_model, X, y, noise_is_known)
    return model, fe.fit(model, family="meanfield", seed=0, progress=False).q, law.logpdf(y)


def measure_errors(size, noise_is_known, seeds):
    model, q, truth = build_regression(size, noise_is_known)
    results = [fe.evidence(model, q, seed=seed, max_time=None) for seed in range(seeds)]
    errors = np.array([abs(result.log_evidence.value - truth) for result in results])
    stderrs = np.array([result.log_evidence.stderr for result in results])
    return [
        size,
        report.format_number(np.mean([result.kl.value for result in results])),
        f"{errors.max():.2g}",
        f"{stderrs.mean():.2g}",
        np.sum(errors <= 2 * stderrs),
        sum(result.reliable for result in results),
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evidence_accuracy", description=__doc__)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--known-noise", action="store_true", help="make the posterior Gaussian")
    options = parser.parse_args()
    print(
        report.format_table(
            HEADER, [measure_errors(size, options.known_noise, options.seeds) for size in SIZES]
        )
    )


if __name__ == "__main__":
    main()
