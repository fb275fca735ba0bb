"""The contents of a checkpoint, which docs/saved-format.md specifies."""

import math
import operator
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.errors import ModelError
from fastelbo.fitting.minibatch.adam_schedule import AdamScheduleState
from fastelbo.fitting.minibatch.gaussian_objective import GaussianObjective
from fastelbo.fitting.minibatch.objective import StochasticObjective
from fastelbo.fitting.plan import FitPlan, Phase
from fastelbo.fitting.state import FitState, Solution
from fastelbo.optimisers.context import OptimisationStopped, RunContext

_MAX_PROBE_STEPS = 256
_SAVE_INTERVAL_SECONDS = 5.0


class CheckpointContents(NamedTuple):
    header: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]
    q: Family | None = None


class CheckpointStore(Protocol):
    """Storage for one checkpoint. `read` raises if the checkpoint belongs to another model or other data."""

    def read_contents(self) -> CheckpointContents | None: ...
    def write_contents(self, contents: CheckpointContents) -> None: ...


class Checkpoint:
    """Saves and restores a fit. Adam's state is exact; a full-batch phase restarts from its best q."""

    def __init__(self, store: CheckpointStore, plan: FitPlan, context: RunContext) -> None:
        self._store, self._plan, self._context = store, plan, context
        request = plan.request
        self._options = [request.family, request.rank, request.batch_size, list(request.bound or (1, 0.0))]
        self._saved_at = -math.inf  # so a path that cannot be written fails at the first step
        self.adam_state: AdamScheduleState | None = None  # set by `restore`

    @contextmanager
    def track_phase(self, phase: Phase, state: FitState) -> Iterator[None]:
        """Save the best q of a full-batch phase every few seconds, and when it is stopped."""

        def save_if_due() -> None:
            if time.perf_counter() - self._saved_at > _SAVE_INTERVAL_SECONDS:
                self.save_solution(phase, state)

        self._context.on_report, row_count = save_if_due, len(self._context.trace_rows)
        try:
            yield
        except OptimisationStopped, KeyboardInterrupt:
            if len(self._context.trace_rows) > row_count:  # before a first step, q may not be usable
                self.save_solution(phase, state)
            raise
        finally:
            self._context.on_report = None

    def save_adam_state(self, objective: StochasticObjective, state: AdamScheduleState) -> None:
        arrays = {"point": state.point, "boosts": state.boosts, **objective.frame}
        arrays["response"] = np.array(_probe_objective(objective, state.point))
        self._write({"checkpoint": _describe_objective(objective), **state.to_header()}, arrays)

    def save_solution(self, phase: Phase, state: FitState) -> None:
        """Record that the fit is to resume at `phase`, from its best q."""
        q, params, family, dropped_correlations = state.get_best()
        header = {
            "checkpoint": [family, q.dim],
            "phase": phase.value,
            "params": list(params),
            "message": state.message,
            "starts": state.start_count,
            "dropped_correlations": dropped_correlations,
        }
        self._write(header, {f"params/{index}": x for index, x in enumerate(params.values())}, q)

    def _write(
        self, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], q: Family | None = None
    ) -> None:
        header = {**header, "options": self._options, "gradients": self._context.gradient_count}
        trace = np.array(self._context.trace_rows).reshape(-1, 3)
        self._store.write_contents(CheckpointContents(header, {**arrays, "trace": trace}, q))
        self._saved_at = time.perf_counter()

    def restore(self, state: FitState) -> tuple[Phase, ...]:
        """Load the checkpoint, if there is one, and return the phases that remain."""
        phases = self._plan.phases
        if (saved := self._store.read_contents()) is None:
            return phases
        header, arrays, q = saved
        if header.get("options", self._options) != self._options:
            raise _make_mismatch_error(
                "family, rank, batch size, k and alpha", header["options"], self._options
            )
        self._context.restore(operator.index(header["gradients"]), arrays["trace"])
        if q is None:
            # Release 0.1 ran Adam on more models. Its last point then starts the full-batch phase.
            objective, partition = self._plan.objective, self._plan.partition
            if objective is None and partition is not None:
                objective = GaussianObjective(partition, None)
            self.adam_state = _restore_adam_state(objective, header, arrays)
            if objective and not self._plan.objective:
                state.continue_from(
                    Solution(*objective.build_result(self.adam_state.point), objective.family)
                )
            return tuple(phase for phase in phases if phase is not Phase.PILOT)
        params = {str(name): arrays[f"params/{index}"] for index, name in enumerate(header["params"])}
        state.continue_from(
            Solution(q, params, header["checkpoint"][0], bool(header["dropped_correlations"]))
        )
        state.message, state.start_count = (
            str(header["message"]),
            state.start_count and (header["starts"] or state.start_count),
        )
        return phases[phases.index(Phase(header["phase"])) :]


def _restore_adam_state(
    objective: StochasticObjective | None, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> AdamScheduleState:
    point = arrays["point"]
    description = objective and _describe_objective(objective)
    if objective is None or header["checkpoint"] != description:
        fields = "family, number of parameters, rows and batch size"
        raise _make_mismatch_error(fields, header["checkpoint"], description)
    for name, array in objective.frame.items():
        array[...] = arrays[name]
    objective.update_frame(point)  # recomputes the control variate from the current data
    if not np.isclose(_probe_objective(objective, point), arrays["response"], 1e-9, 1e-9, equal_nan=True):
        raise ModelError("the checkpoint is of another fit: the data, the model or the guide has changed")
    if "options" not in header and header["converged"]:
        # Release 0.1 saved no checksums of the data, so its convergence is tested again on these data.
        header = {**header, "converged": 0, "quiet": 0, "halvings": 0, "failures": 0, "rounds": 1}
    return AdamScheduleState.from_header(header, point, arrays["boosts"])


def _make_mismatch_error(fields: str, saved: Any, current: Any) -> ModelError:
    return ModelError(
        f"the checkpoint is of another fit: its {fields} are {saved}, and this fit's are {current}"
    )


def _describe_objective(objective: StochasticObjective) -> list[Any]:
    return [objective.family, objective.optimiser.dim, objective.batch.length, objective.batch.size]


def _probe_objective(objective: StochasticObjective, point: np.ndarray) -> float:
    """Return the objective on fixed draws and rows, which another density would change."""
    objective.optimiser.start(point, 0.0)
    step_count = min(-(-objective.batch.length // objective.batch.size), _MAX_PROBE_STEPS)
    return objective.run(0, 0, step_count, moving=False)
