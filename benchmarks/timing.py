"""The one way in which everything here is timed."""

from time import perf_counter

MIN_BATCH_SECONDS = 0.002  # seconds; long enough to hide the clock and a compiled loop's own call
BUDGET_SECONDS = 0.15  # seconds for each figure


def measure_min_seconds(run, budget=BUDGET_SECONDS):
    """Return the seconds of one evaluation, where `run(count)` makes `count` of them.

    Noise only ever adds time, so this is the minimum over many short batches, and at least three.
    """

    def time_batch(count):
        start = perf_counter()
        run(count)
        return perf_counter() - start

    run(1)  # may compile
    count = 1
    while (best := min(time_batch(count), time_batch(count))) < MIN_BATCH_SECONDS:
        count *= 2
    deadline = perf_counter() + budget
    while True:
        best = min(best, time_batch(count))
        if perf_counter() > deadline:
            return best / count


def make_call_loop(function, *args, **kwargs):
    """Turn a Python call into the `run` that `measure_min_seconds` takes."""

    def run(count):
        for _ in range(count):
            function(*args, **kwargs)

    return run
