"""What is measured, and the target for each figure.

A measure takes a `CallTimer` and the names of workloads, and returns a section of the report.
"""

import tempfile
import tracemalloc
from statistics import geometric_mean

import numpy as np

import fastelbo as fe

from . import startup, workloads
from .call_timing import FEW_DRAWS, FULL_RANK, HEADLINE, MANY_DRAWS, ONE_DRAW, POINT, time_call
from .peers import PEERS
from .report import (
    Section,
    check_maximum,
    check_minimum,
    format_microseconds,
    format_number,
    format_ratio,
    format_speedup,
    format_table,
)
from .timing import make_call_loop, measure_min_seconds


def compute_speedup(timer, name, case, **options):
    """How many times faster fastelbo is than the fastest peer."""
    return min(timer.time_peers(name, case).values()) / timer.time_fastelbo(name, case, **options)


def _measure_headline(timer, names, title):
    rows, ratios, one_thread = [], {}, {}
    for name in names:
        ratios[name], one_thread[name] = (
            compute_speedup(timer, name, HEADLINE),
            compute_speedup(timer, name, HEADLINE, threads=1),
        )
        others = timer.time_peers(name, HEADLINE)
        cells = [format_microseconds(others[peer]) if peer in others else "" for peer in PEERS]
        rows.append(
            [
                name,
                format_microseconds(timer.time_fastelbo(name, HEADLINE)),
                *cells,
                format_speedup(ratios[name]),
                format_speedup(one_thread[name]),
            ]
        )
    mean, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    rows.append(
        [
            "geometric mean",
            *[""] * (1 + len(PEERS)),
            format_speedup(mean),
            format_speedup(geometric_mean(one_thread.values())),
        ]
    )
    targets = [
        check_minimum(f"{title}, 64 draws: geometric mean", mean, 5),
        check_minimum(f"{title}, 64 draws: the worst ({worst})", ratios[worst], 2),
    ]
    header = ["workload", "fastelbo, µs", *(f"{peer}, µs" for peer in PEERS), "speed-up", "on one thread"]
    return Section(targets, format_table(header, rows))


def measure_main_workloads(timer, names):
    return _measure_headline(timer, names, f"{len(names)} workloads")


def measure_further_workloads(timer, names):
    return _measure_headline(timer, names, f"{len(names)} further workloads")


def _measure_cases(timer, names, targets):
    """A table with a pair of columns for each case in the dict `targets`."""
    rows = [
        [name]
        + [
            cell
            for case in targets
            for cell in (
                format_microseconds(timer.time_fastelbo(name, case)),
                format_speedup(compute_speedup(timer, name, case)),
            )
        ]
        for name in names
    ]
    means = {case: geometric_mean(compute_speedup(timer, name, case) for name in names) for case in targets}
    rows.append(["geometric mean", *(cell for case in targets for cell in ("", format_speedup(means[case])))])
    header = ["workload", *(cell for case in targets for cell in (f"{case.title}, µs", "speed-up"))]
    met = [check_minimum(f"{case.title}: geometric mean", means[case], targets[case]) for case in targets]
    return Section(met, format_table(header, rows))


def measure_draw_counts(timer, names):
    return _measure_cases(timer, names, {FEW_DRAWS: 4, MANY_DRAWS: 4})


def measure_fullrank(timer, names):
    return _measure_cases(timer, names, {FULL_RANK: 4})


def measure_single_draw(timer, names):
    section = _measure_cases(timer, names, {ONE_DRAW: 1.5, POINT: 1.5})
    trivial = fe.from_log_density(lambda z: -0.5 * np.sum(z**2), 1)
    for case in (ONE_DRAW, POINT):
        section.targets.append(
            check_maximum(f"{case.title}: call overhead", 1e6 * time_call(trivial, case), 3, " µs")
        )
    return section


def measure_reference(timer, names):
    pairs = {
        name: (timer.time_fastelbo(name, HEADLINE), timer.time_reference(name, HEADLINE)) for name in names
    }
    rows = [
        [
            name,
            format_microseconds(fastelbo_time),
            format_microseconds(numpy),
            format_speedup(numpy / fastelbo_time),
        ]
        for name, (fastelbo_time, numpy) in pairs.items()
    ]
    mean = geometric_mean(numpy / fastelbo_time for fastelbo_time, numpy in pairs.values())
    rows.append(["geometric mean", "", "", format_speedup(mean)])
    targets = [check_minimum("64 draws against the NumPy reference: geometric mean", mean, 20)]
    return Section(targets, format_table(["workload", "fastelbo, µs", "reference, µs", "speed-up"], rows))


def measure_threads(timer, names):
    cases, rows, long_calls, short_calls = (HEADLINE, MANY_DRAWS), [], {}, {}
    for name in names:
        rows.append([name])
        for case in cases:
            single_thread_seconds = timer.time_fastelbo(name, case, threads=1)
            gain = single_thread_seconds / timer.time_fastelbo(name, case)
            (long_calls if single_thread_seconds > 1e-3 else short_calls)[f"{name}, {case.title}"] = gain
            rows[-1] += [format_microseconds(single_thread_seconds), format_ratio(gain)]
    targets = []
    if long_calls:
        mean = geometric_mean(long_calls.values())
        targets.append(check_minimum("gain from threads, calls over 1 ms: geometric mean", mean, 1.8))
    for kind, gains, target in (("over", long_calls, 1.8), ("under", short_calls, 1)):
        if gains:
            worst = min(gains, key=gains.get)
            targets.append(
                check_minimum(
                    f"gain from threads, calls {kind} 1 ms: the worst ({worst})", gains[worst], target
                )
            )
    header = ["workload", *(cell for case in cases for cell in (f"{case.title} on one thread, µs", "gain"))]
    return Section(targets, format_table(header, rows))


def measure_hardware(timer, _):
    """Normal draws, and how near a tall regression comes to the rate of BLAS."""
    q, out = workloads.make_meanfield(256), np.empty((64, 256))
    fastelbo_time = (
        1e9 * measure_min_seconds(make_call_loop(q.sample, len(out), seed=0, threads=1)) / out.size
    )
    numpy = (
        1e9
        * measure_min_seconds(make_call_loop(np.random.default_rng(0).standard_normal, out=out))
        / out.size
    )

    left, right, product = np.ones((3, 1000, 1000))
    peak = (
        2
        * len(left) ** 3
        / measure_min_seconds(make_call_loop(np.matmul, left, right, out=product), budget=1.0)
        / 1e9
    )
    X, _ = workloads.load_workload("logistic_100k").args
    rate = 4 * X.size * HEADLINE.draws / timer.time_fastelbo("logistic_100k", HEADLINE) / 1e9
    targets = [
        check_maximum("a normal draw on one thread", fastelbo_time, 2, " ns"),
        check_minimum(
            "logistic_100k, 64 draws: share of the matrix-product rate", 100 * rate / peak, 50, "%"
        ),
    ]
    rows = [
        ["a normal draw on one thread, ns", format_number(fastelbo_time), format_number(numpy)],
        [
            "GFLOP/s: logistic_100k's two products, and a product of large squares",
            format_number(rate),
            format_number(peak),
        ],
    ]
    return Section(targets, format_table(["what", "fastelbo", "NumPy"], rows))


def _measure_peak_memory(model, case):
    """Bytes that one call allocates through Python, NumPy and Numba."""
    q = case.family(model.dim)
    tracemalloc.start()
    fe.elbo_and_grad(model, q, draws=case.draws, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure_scaling(timer, _):
    def time_workload(name, **sizes):
        return time_call(workloads.simulate_workload(name, **sizes).model(), HEADLINE)

    def time_schools(size):
        return time_workload("eight_schools", schools=size)

    growing = {
        "rows of wells": (10_000, lambda size: time_workload("wells", rows=size)),
        "draws on wells": (
            256,
            lambda size: time_call(timer.load_model("wells"), HEADLINE._replace(draws=size)),
        ),
        "latents of eight_schools, leaving the L2 cache": (1000, time_schools),
        "latents of eight_schools, leaving the L3 cache": (100_000, time_schools),
    }
    targets, rows = [], []
    for description, (size, seconds) in growing.items():
        before, after = seconds(size), seconds(10 * size)
        targets.append(check_maximum(f"time for ten times the {description}", after / before, 11, "x"))
        rows.append(
            [
                description,
                f"{size:,}",
                format_microseconds(before),
                format_microseconds(after),
                format_ratio(after / before),
            ]
        )

    # One float for each would be 8 bytes, so a tenth of a byte counts as none.
    cells = 100_000 * MANY_DRAWS.draws
    peak = _measure_peak_memory(workloads.simulate_workload("wells", rows=100_000).model(), MANY_DRAWS)
    targets.append(
        check_maximum("memory per row and draw, 100,000 rows at 1,024 draws", peak / cells, 0.1, " bytes")
    )
    return Section(targets, format_table(["what grows", "from", "µs", "µs at ten times", "growth"], rows))


def measure_fitting(timer, names):
    rows, ratios, targets = [], {}, []
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (
                startup.time_new_process("fastelbo", name, timer.data_directory, FASTELBO_CACHE_DIR=cache)
                for _ in range(3)
            )
        ratios[name] = timer.time_numpyro_fit(name) / cold
        rows.append(
            [
                name,
                format_number(cold),
                format_number(min(warm)),
                format_number(timer.time_numpyro_fit(name)),
                format_speedup(ratios[name]),
            ]
        )
        if name == "eight_schools":
            targets.append(
                check_maximum("new process to fitted eight_schools, warm cache", min(warm), 1, " s")
            )
    mean = geometric_mean(ratios.values())
    targets.append(
        check_minimum(f"new process to fitted model, empty cache: geometric mean of {len(names)}", mean, 2)
    )
    header = ["workload", "empty cache, s", "warm cache, s", "NumPyro, s", "speed-up, empty cache"]
    return Section(targets, format_table(header, rows))


def measure_compilation(timer, names):
    rows = [
        [name, f"{timer.load_model(name).dim:,}", format_number(timer.first_call_seconds[name])]
        for name in names
    ]
    return Section([], format_table(["workload", "latents", "first call, s"], rows))


# Each section's name, with its function and default workloads.
MEASURES = {
    "main": (measure_main_workloads, workloads.MAIN),
    "further": (measure_further_workloads, workloads.FURTHER),
    "draws": (measure_draw_counts, workloads.MAIN),
    "fullrank": (measure_fullrank, workloads.MAIN),
    "single": (measure_single_draw, workloads.MAIN),
    "reference": (measure_reference, workloads.MAIN),
    "threads": (measure_threads, workloads.MAIN),
    "machine": (measure_hardware, ()),
    "scaling": (measure_scaling, ()),
    "fitting": (measure_fitting, ("eight_schools", "wells", "radon", "garch")),
    "compiling": (measure_compilation, workloads.NAMES),
}
