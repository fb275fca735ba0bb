"""The budgets, clock, progress reports and interrupt handling of one call."""

import enum
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class Reason(enum.Enum):
    """Why the optimiser stopped."""

    CONVERGED = "converged"
    MAX_TIME = "max_time"
    MAX_GRADIENTS = "max_gradients"
    CALLBACK = "callback"
    INTERRUPTED = "interrupted"
    IMPROPER = "improper"  # a flat or divergent direction
    NON_FINITE = "non_finite"  # q keeps reaching points where the density is not finite
    STALLED = "stalled"  # the line search fails, though the gradient is large
    NOISY = "noisy"  # the largest allowed sample does not determine the optimum
    UNRECOGNISED = "unrecognised"  # q was loaded for a model that differs from the fitted one

    @property
    def is_external(self) -> bool:
        """Whether the user, rather than the optimiser, ended the run."""
        return self in (Reason.MAX_TIME, Reason.MAX_GRADIENTS, Reason.CALLBACK, Reason.INTERRUPTED)


class OptimisationStopped(Exception):
    """Ends a run early, from any depth. `context` is the one whose budget ran out, if any."""

    def __init__(self, reason: Reason, message: str, context: RunContext | None = None) -> None:
        super().__init__(message)
        self.reason, self.message, self.context = reason, message, context


@dataclass(frozen=True)
class Trace:
    """One entry for each accepted step. The ELBO is on the optimiser's own draws, so it is biased upwards."""

    gradients: np.ndarray
    seconds: np.ndarray
    elbo: np.ndarray


@dataclass(frozen=True)
class Progress:
    """What a callback receives after each step. Calling `current_q()` builds the q of that step.

    `stage` is "fitting", and then "correcting", during which `elbo` and q stay as they are.
    """

    gradients: int
    seconds: float
    elbo: float
    current_q: Callable[[], Any] = field(repr=False)
    stage: str = "fitting"


type Callback = Callable[[Progress], object]


class RunContext:
    """Counts gradients, enforces budgets and records progress. Raises `OptimisationStopped` to end the run.

    `trace_rows` holds the gradient count, the seconds and the ELBO of each report.
    """

    def __init__(
        self,
        max_time: float | None = None,
        max_gradients: float | None = None,
        callback: Callback | None = None,
    ) -> None:
        check_callback(callback)
        self.max_time = read_budget(max_time, "max_time")
        self.max_gradients = read_budget(max_gradients, "max_gradients")
        self.gradient_count = 0
        self.trace_rows: list[tuple[int, float, float]] = []
        self.on_report: Callable[[], None] | None = None  # runs before the callback
        self._callback = callback
        self._parent: RunContext | None = None
        self._start_time = time.perf_counter()
        self._restored_seconds = 0.0

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        own = self.max_time - self.elapsed_seconds
        return min(own, self._parent.remaining_seconds) if self._parent else own

    @property
    def remaining_gradients(self) -> float:
        own = self.max_gradients - self.gradient_count
        return min(own, self._parent.remaining_gradients) if self._parent else own

    def check_budget(self, gradient_count: int = 1) -> None:
        """Raise unless time remains, and this many gradients."""
        if self._parent:
            self._parent.check_budget(gradient_count)
        if self.gradient_count + gradient_count > self.max_gradients:
            message = f"The budget of {self.max_gradients:,.0f} gradients ran out."
            raise OptimisationStopped(Reason.MAX_GRADIENTS, message, self)
        if self.max_time < math.inf and self.elapsed_seconds > self.max_time:
            raise OptimisationStopped(
                Reason.MAX_TIME, f"The budget of {self.max_time:g} seconds ran out.", self
            )

    def count_gradients(self, gradient_count: int) -> None:
        """Record gradients without checking the budgets."""
        self.gradient_count += gradient_count
        if self._parent:
            self._parent.count_gradients(gradient_count)

    def spend(self, gradient_count: int) -> None:
        """Check the budgets, and record gradients that are about to be evaluated."""
        self.check_budget(gradient_count)
        self.count_gradients(gradient_count)

    def report(self, elbo: float, get_q: Callable[[], Any], stage: str = "fitting") -> None:
        """Add a row to the trace, and raise if the callback returns True."""
        row = self.gradient_count, self._restored_seconds + self.elapsed_seconds, elbo
        self.trace_rows.append(row)
        if self.on_report:
            self.on_report()
        if self._callback and self._callback(Progress(*row, get_q, stage)):
            raise OptimisationStopped(Reason.CALLBACK, "The callback stopped the fit.")

    def get_trace(self) -> Trace:
        gradients, seconds, elbo = np.array(self.trace_rows).reshape(-1, 3).T
        return Trace(gradients.astype(np.int64), seconds, elbo)

    def restore(self, gradient_count: int, trace_rows: np.ndarray) -> None:
        """Continue the count and the trace of an earlier run. `max_time` applies to this run alone."""
        self.gradient_count = gradient_count
        self.trace_rows = [(int(count), seconds, elbo) for count, seconds, elbo in trace_rows.tolist()]
        self._restored_seconds = self.trace_rows[-1][1] if self.trace_rows else 0.0

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Exclude compilation from `max_time`."""
        paused_at = time.perf_counter()
        try:
            yield
        finally:
            context: RunContext | None = self
            while context:
                context._start_time += time.perf_counter() - paused_at
                context = context._parent

    def with_budget(self, max_time: float | None = None, max_gradients: float | None = None) -> RunContext:
        """Make a child with budgets of its own. It spends this context's too, but reports nothing to it."""
        child = RunContext(max_time, max_gradients)
        child._parent = self
        return child

    def run(self, function: Callable[[], object]) -> OptimisationStopped | None:
        """Call `function`, and return what stopped it, if anything.

        A child passes on Ctrl-C and the end of an ancestor's budget, which only the root handles.
        """
        try:
            function()
        except OptimisationStopped as stop:
            if self._parent and stop.reason.is_external and stop.context is not self:
                raise
            return stop
        except KeyboardInterrupt:
            if self._parent:
                raise
            return OptimisationStopped(Reason.INTERRUPTED, "The fit was interrupted.")
        return None


@contextmanager
def suppress_divergence() -> Iterator[None]:
    """Suppress a stop with reason `IMPROPER` or `NON_FINITE` during a trial. Other reasons propagate."""
    try:
        yield
    except OptimisationStopped as stop:
        if stop.reason not in (Reason.IMPROPER, Reason.NON_FINITE):
            raise


def check_callback(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable, not a {type(callback).__name__}")


def read_budget(value: Any, name: str) -> float:
    """Validate a limit on time or gradients. None means no limit."""
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not a {type(value).__name__}")
    if not value > 0:  # type: ignore[operator]
        raise ValueError(f"{name} must be positive, not {value}")
    return float(value) if value < sys.float_info.max else math.inf
