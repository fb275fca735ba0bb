"""Runs an objective's compiled steps in chunks, enforcing the budgets and counting the gradients."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastelbo.fitting.minibatch.objective import StochasticObjective
from fastelbo.optimisers.context import OptimisationStopped, Reason, RunContext

KEY_COUNT = 8  # independent estimates in a comparison of two points


@dataclass(frozen=True)
class _RunnerOptions:
    # The clock, the callback and Ctrl-C are checked between chunks.
    chunk_graph_elements: int = 1 << 25
    max_chunk_steps: int = 1 << 16
    # Where q is nearly singular, rounding errors dominate log q. They are noisy, and may look like a gain.
    max_sd_ratio: float = 1e3
    max_value_nats: float = 1e30


_OPTIONS = _RunnerOptions()


class MinibatchRunner:
    """A key fixes the draws and rows of a run of steps, so that points can be compared on the same ones."""

    def __init__(self, objective: StochasticObjective, context: RunContext) -> None:
        self._objective, self._context = objective, context

    @property
    def step_count(self) -> int:
        """The steps that the gradients of the whole fit so far amount to."""
        return self._context.gradient_count // self._objective.gradients_per_step

    def round_to_epochs(self, step_count: float) -> int:
        """Round up to the steps that cover a whole number of periods."""
        batch = self._objective.batch
        epoch_steps = batch.length / batch.size if self._objective.period > 1 else 1
        return math.ceil(math.ceil(step_count / epoch_steps) * epoch_steps)

    def take_adam_steps(
        self, key: int, first: int, step_count: int, report: Callable[[float], None], *, averaging: bool
    ) -> float:
        """Continue from the optimiser's current point, and return the mean value of the steps."""
        run = functools.partial(self._objective.run, key, moving=True, averaging=averaging)
        return self._run_in_chunks(run, first, step_count, report)

    def estimate_values(self, point: np.ndarray, keys: Sequence[int], step_count: int) -> np.ndarray:
        """Return the mean value at `point` over `step_count` steps, for each key."""
        self._objective.optimiser.start(point, 0.0)
        runs = (functools.partial(self._objective.run, key, moving=False) for key in keys)
        return np.array([self._run_in_chunks(run, 0, step_count) for run in runs])

    def compare_points(
        self, point: np.ndarray, baseline: np.ndarray, keys: Sequence[int], step_count: float
    ) -> tuple[float, float]:
        """Return the gain over `baseline` in nats and two standard errors, in `step_count` / 2 steps."""
        steps_per_key = self.round_to_epochs(step_count / (4 * KEY_COUNT))
        keys = keys[: max(int(step_count / (4 * steps_per_key)), KEY_COUNT // 2)]
        new, old = (self.estimate_values(x, keys, steps_per_key) for x in (point, baseline))
        if new.std() > _OPTIONS.max_sd_ratio * (1 + old.std()):
            return float(-new.std()), 0.0
        if new.min() > _OPTIONS.max_value_nats:
            message = (
                f"The ELBO rose to {new.min():.2g}, so it has no maximum. Check for a param with no bound."
            )
            raise OptimisationStopped(Reason.IMPROPER, message)
        gains = new - old
        return float(gains.mean()), float(2 * gains.std(ddof=1) / math.sqrt(len(keys)))

    def estimate_gradient(
        self, point: np.ndarray, key: int, batch_count: int, flip_count: int, *, two_point: bool
    ) -> tuple[float, np.ndarray]:
        """Return the mean value and gradient over some batches, each with `flip_count` balanced draws.

        The draws of a batch differ in their signs. With `two_point`, the noise is -1 or 1.
        """
        objective = self._objective
        objective.optimiser.start(point, 0.0)
        objective.optimiser.set_sign_masks(objective.get_sign_masks(flip_count))
        runs = (
            functools.partial(objective.measure, key, flips=flips, two_point=two_point)
            for flips in range(flip_count)
        )
        value = sum(self._run_in_chunks(run, 0, batch_count) for run in runs) / flip_count
        step_count = batch_count * flip_count if math.isfinite(value) else math.nan
        return value, objective.optimiser.get_gradient_sum() / step_count

    def _run_in_chunks(
        self,
        run: Callable[[int, int], float],
        first: int,
        step_count: int,
        report: Callable[[float], None] | None = None,
    ) -> float:
        context, cost = self._context, self._objective.gradients_per_step
        max_steps = min(
            max(_OPTIONS.chunk_graph_elements // self._objective.work, 1), _OPTIONS.max_chunk_steps
        )
        total, end = 0.0, first + step_count
        while first < end and math.isfinite(total):
            context.check_budget(cost)
            chunk_steps = int(min(end - first, max_steps, context.remaining_gradients / cost))
            chunk_total = run(first, chunk_steps)
            context.count_gradients(chunk_steps * cost)
            first, total = first + chunk_steps, total + chunk_total
            if report and math.isfinite(chunk_total):
                report(chunk_total / chunk_steps)
        return total / step_count
