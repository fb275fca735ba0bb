"""The model, random generator, budget and options of one call of `refine` or `evidence`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from fastelbo._native.density import check_model
from fastelbo._native.pool import check_thread_limit
from fastelbo.approximations.base import Approximation
from fastelbo.approximations.flow import Flow
from fastelbo.approximations.gaussian import Family, FullRank, SparsePrecision
from fastelbo.errors import ModelError
from fastelbo.fitting import Outcome
from fastelbo.fitting.driver import fit_gaussian
from fastelbo.model import Density, Model
from fastelbo.optimisers.context import OptimisationStopped, Progress, Reason, RunContext
from fastelbo.refinement.options import RefinementOptions
from fastelbo.results import Fit
from fastelbo.results.progress import check_progress, show_progress_bar
from fastelbo.seeds import Seed, make_generator

type ApproximationOrFit = Approximation | Fit

DEFAULT_MAX_TIME = 120.0


class RefinementContext(RunContext):
    """The clock starts once the model is compiled. A timeout raises `OptimisationStopped`."""

    options = RefinementOptions()

    def __init__(
        self,
        model: Density,
        seed: Seed,
        threads: int | None,
        max_time: float | None,
        parent: RunContext | None = None,
    ) -> None:
        super().__init__(max_time)
        self._parent = parent
        self.on_progress: Callable[[], object] | None = None
        check_thread_limit(threads)
        self.model, self.threads, self.rng = model, threads, make_generator(seed)
        with self.pause_clock():
            self.target = model._target(True, False)
        # The cost of one leapfrog step of one chain, in the units of `Density._gradient_cost`.
        self.step_cost = model._gradient_cost + 8 * model.dim + 256

    @contextmanager
    def show_progress(self, progress: bool, stage: str) -> Iterator[None]:
        """If `progress`, draw a progress bar labelled `stage` once the call has run for two seconds."""
        check_progress(progress)
        with show_progress_bar(None) as report:
            if progress:
                self.on_progress = lambda: report(
                    Progress(self.gradient_count, self.elapsed_seconds, math.nan, lambda: None, stage)
                )
            yield

    def report_progress(self) -> None:
        if self.on_progress:
            self.on_progress()

    def count_batch_gradients(self) -> int:
        """Return the number of gradients between two progress reports."""
        return max(self.options.max_batch_cost // self.step_cost, 1)

    @property
    def timeout_message(self) -> str:
        return f"The time ran out after {self.max_time:g} s; pass a larger max_time to go on for longer."

    def check_remaining_seconds(self) -> float:
        """Return the seconds until `max_time`, or raise if there are none."""
        if (seconds := self.remaining_seconds) <= 0:
            self.raise_timeout()
        return seconds

    def raise_timeout(self) -> NoReturn:
        if self._parent:
            self._parent.check_budget(0)
        raise OptimisationStopped(Reason.MAX_TIME, self.timeout_message, self)

    def fit_gaussian(self, init: Family, family: str, max_gradients: int) -> Outcome:
        """Optimise from `init`, within a fraction of the remaining time."""
        child = self.with_budget(
            self.options.fit_time_fraction * self.check_remaining_seconds(), max_gradients
        )
        return fit_gaussian(self.model, init, family, child, self.rng, self.threads)

    def find_correlated_gaussian(self, q: ApproximationOrFit) -> Family:
        """Return a Gaussian with the posterior's correlations. It is fitted unless `q` is known to be one."""
        if isinstance(q, Fit):
            if q.converged and q.model is self.model and q.family in ("fullrank", "sparse"):
                return q.q
            q = q.q
        if isinstance(q, Flow) and isinstance(q.gaussian, FullRank | SparsePrecision):
            return q.gaussian
        gaussian = q._to_gaussian(self.model, self.rng)
        try:
            outcome = self.fit_gaussian(gaussian, "auto", self.options.max_fit_gradients)
        except OptimisationStopped:
            return gaussian
        if outcome.reason is Reason.IMPROPER:
            raise ModelError(outcome.message)
        return outcome.q


def check_model_and_q(model: Any, q: Any) -> tuple[Density, Approximation]:
    """Check the first two arguments. Return the model, at a fit's or a guide's params, and the q."""
    check_model(model)
    if isinstance(q, Fit):
        if isinstance(model, Model) and model is not q.model:
            model = model.with_own_params(q.params)
        q = q.q
    if not isinstance(q, Approximation):
        raise TypeError(f"q must be a Fit, a Guide or a family such as MeanField, not a {type(q).__name__}")
    return q._bind_model(model), q


def check_resumed_model(model: Density, earlier: Density, z: np.ndarray) -> Density:
    """Return `earlier`, which may be `model` at a fit's params, if the two agree at the points `z`."""
    check_model(model)
    if isinstance(model, Model) and isinstance(earlier, Model) and model is not earlier:
        model = model.with_own_params(earlier.params)
    if model is not earlier and not (
        model.site_shapes == earlier.site_shapes
        and np.allclose(model.log_density(z), earlier.log_density(z), rtol=1e-12, atol=1e-9)
    ):
        raise ValueError("q is a result for another model, so its chains cannot resume. Pass a Fit as q")
    return earlier
