"""A progress bar that is created only once a fit has run for `DELAY_SECONDS`."""

import contextlib
from collections.abc import Callable, Iterator

lazy from tqdm import tqdm

from fastelbo.fitting import Progress

type Callback = Callable[[Progress], object]

DELAY_SECONDS = 2.0  # seconds


def check_progress(progress: object) -> None:
    if progress not in (True, False):
        raise TypeError(f"progress must be True or False, not {progress!r}")


@contextlib.contextmanager
def show_progress_bar(callback: Callback | None) -> Iterator[Callback]:
    """Yield a callback that draws on stderr once `DELAY_SECONDS` has passed, and then calls `callback`."""
    bar = None

    def report_progress(step: Progress) -> object:
        nonlocal bar
        if step.seconds >= DELAY_SECONDS:
            status = f"{step.stage.capitalize()}: {step.seconds:.0f} s, {step.gradients:,} gradients"
            if step.stage == "fitting":
                status += f", ELBO {step.elbo:,.2f}"
            if bar is None:
                # The number of steps is not known in advance, so the bar has no total.
                bar = tqdm(desc=status, bar_format="{desc}", leave=False, mininterval=0.25, miniters=1)
            bar.set_description_str(status, refresh=False)
            bar.update()
        return None if callback is None else callback(step)

    try:
        yield report_progress
    finally:
        if bar is not None:
            bar.close()
