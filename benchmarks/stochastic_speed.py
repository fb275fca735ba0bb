"""Times a step of the stochastic optimiser, on autoencoders and on minibatches of a regression.

Run `python -m benchmarks.stochastic_speed`. A step picks and gathers its rows, draws noise, finds the
gradient and updates the parameters by Adam.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import fastelbo as fe
from benchmarks import report, workloads
from benchmarks.stochastic_peers import (
    BATCH,
    BUDGET,
    LOGISTIC_BATCH,
    VAES,
    simulate_images,
    simulate_logistic_data,
)
from benchmarks.timing import measure_min_seconds
from benchmarks.workloads.models import logistic
from fastelbo import distributions as dist
from fastelbo.fitting.minibatch.gaussian_objective import GaussianObjective
from fastelbo.fitting.minibatch.guide_objective import GuideObjective
from fastelbo.fitting.minibatch.latent_partition import LatentPartition
from fastelbo.optimisers.blas import limit_blas_threads

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def decoder(x, hidden, latents):
    with fe.plate("image", len(x)):
        z = fe.sample("z", dist.Normal(np.zeros(latents), 1).to_event(1))
        fe.sample("x", dist.Bernoulli(logits=fe.dense("decoder", z, [hidden, x.shape[1]])).to_event(1), obs=x)


def encoder(x, hidden, latents):
    code = fe.dense("encoder", x, [hidden, 2 * latents])
    with fe.plate("image", len(x)):
        fe.sample("z", dist.Normal(code[:, :latents], np.exp(code[:, latents:])).to_event(1))


def with_row_effects(y):
    mean = fe.sample("mean", dist.Normal(0, 1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(fe.sample("effect", dist.Normal(mean, 1)), 1), obs=y)


def time_step(problem):
    """Time steps from the origin, since their cost does not depend on the point."""
    point = problem.update_frame(problem.pack({})) if problem.frame else problem.make_point({})
    problem.optimiser.start(point, 1e-3 * problem.step_scales)
    keys = itertools.count()
    with limit_blas_threads():
        return measure_min_seconds(
            lambda count: problem.optimiser.run(next(keys), 0, count, averaging=True), BUDGET
        )


def time_peer(python, peer, dtype):
    command = [python, "-m", "benchmarks.stochastic_peers", peer, dtype]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=PAGE.parents[1]).stdout)


def measure_autoencoders(peers):
    rows, targets = [], []
    for name, (count, pixels, hidden, latents) in VAES.items():
        model = fe.Model(decoder, simulate_images(count, pixels), hidden, latents)
        single_thread_time, fastelbo_time = (
            time_step(GuideObjective(model, fe.Guide(encoder), BATCH, n)) for n in (1, None)
        )
        ratio = min(times[name] for (_, dtype), times in peers.items() if dtype == "float64") / fastelbo_time
        rows.append(
            [
                name,
                *map(
                    report.format_microseconds,
                    [single_thread_time, fastelbo_time, *(x[name] for x in peers.values())],
                ),
                report.format_speedup(ratio),
            ]
        )
        targets.append(report.check_minimum("autoencoder on digits, against the faster peer", ratio, 2))
    header = [
        "network",
        "fastelbo, one thread",
        "fastelbo, float64",
        *(", ".join(peer) for peer in peers),
        "lead at float64",
    ]
    return report.Section(targets[:1], report.format_table(header, rows))


def measure_minibatches(numpyro):
    def time_gaussian_step(model, family="meanfield", threads=None):
        return time_step(GaussianObjective(LatentPartition(model, family, LOGISTIC_BATCH), threads))

    rows, fastelbo_time = [], {}
    for count in 10_000, 100_000, 1_000_000:
        X, y = simulate_logistic_data(count)
        model = fe.Model(logistic, X, y)
        fastelbo_time[count] = time_gaussian_step(model)
        times = [
            time_gaussian_step(model, threads=1),
            fastelbo_time[count],
            time_gaussian_step(model, "fullrank"),
            time_gaussian_step(fe.Model(with_row_effects, y)),
        ]
        peer_cells = [
            report.format_microseconds(numpyro[name]) if count == 100_000 else ""
            for name in ("plate", "shuffled")
        ]
        rows.append([f"{count:,}", *map(report.format_microseconds, times), *peer_cells])
    header = [
        "rows",
        "mean-field, one thread",
        "mean-field",
        "full-rank",
        "a latent in each row",
        "NumPyro",
        "NumPyro, given its rows",
    ]

    X, y = workloads.load_workload("logistic_100k").args
    order = np.argsort(y, kind="stable")
    model = fe.Model(logistic, X[order], y[order])
    best = fe.fit(model, family="fullrank", seed=0, progress=False).elbo.value
    started = time.perf_counter()
    fit = fe.fit(model, batch_size=LOGISTIC_BATCH, seed=0, progress=False)
    seconds = time.perf_counter() - started
    description = f"logistic_100k, sorted, in batches: short of the full fit, after {seconds:.1f} s"
    targets = [
        report.check_minimum("minibatch step, against NumPyro", numpyro["plate"] / fastelbo_time[100_000], 3),
        report.check_minimum(
            "the same, with NumPyro given its rows", numpyro["shuffled"] / fastelbo_time[100_000], 3
        ),
        report.check_maximum(
            "a step at 1,000,000 rows, against 10,000",
            fastelbo_time[1_000_000] / fastelbo_time[10_000],
            1.1,
            "x",
        ),
        report.check_maximum(description, max(best - fit.elbo.value, 0), 1, " nats"),
    ]
    return report.Section(targets, report.format_table(header, rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--numpyro", default=sys.executable, help="a Python that has NumPyro")
    parser.add_argument("--torch", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/performance.md")
    options = parser.parse_args()
    peers = {
        (name, dtype): time_peer(getattr(options, peer), peer, dtype)
        for dtype in ("float64", "float32")
        for name, peer in (("NumPyro", "numpyro"), ("PyTorch", "torch"))
    }
    sections = {
        "autoencoders": measure_autoencoders(peers),
        "minibatches": measure_minibatches(peers["NumPyro", "float64"]),
    }
    for name, section in sections.items():
        text = f"{section.table}\n\n{report.format_targets(section.targets)}"
        print(text, end="\n\n")
        if options.write:
            report.write_section(PAGE, name, text)


if __name__ == "__main__":
    main()
