"""The fitting pipeline: plan, initialise, run the phases, and check propriety."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from fastelbo._native.arguments import derive_seed_key
from fastelbo.approximations.gaussian import Family, MeanField
from fastelbo.approximations.guides import Guide
from fastelbo.fitting.checkpoint import Checkpoint, CheckpointStore
from fastelbo.fitting.initialisation.initial_point import make_initial_point
from fastelbo.fitting.outcome import DROPPED_CORRELATIONS, Outcome
from fastelbo.fitting.phases import PhaseRunner, get_gaussian_solution
from fastelbo.fitting.plan import FitPlan, Phase, make_fit_plan
from fastelbo.fitting.request import FitRequest, read_request
from fastelbo.fitting.state import FitState, Solution
from fastelbo.model import Density, Model
from fastelbo.optimisers.blas import limit_blas_threads
from fastelbo.optimisers.context import Callback, Reason, RunContext
from fastelbo.seeds import Seed, make_generator

_FULL_BATCH_PHASES = Phase.SAMPLE_AVERAGE, Phase.PROFILE_ELBO, Phase.RENYI


def optimise(
    model: Density,
    *,
    family: str = "auto",
    guide: Guide | Callable[..., Any] | None = None,
    batch_size: int | None = None,
    rank: int | None = None,
    k: int = 1,
    alpha: float = 0.0,
    seed: Seed = None,
    threads: int | None = None,
    init: Any = None,
    starts: int | None = None,
    max_time: float | None = None,
    max_gradients: int | None = None,
    callback: Callback | None = None,
) -> Outcome:
    """Maximise the ELBO as `fastelbo.fit` does, but without diagnostics, warnings or a checkpoint.

    The parameters are those of `fastelbo.fit`. `init` is a q or a dict, and not a `Fit`.

    Returns
    -------
    Outcome
        It has the best q so far whatever the reason for stopping, Ctrl-C included.

    Raises
    ------
    ModelError
        If the density is not finite at any start.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-2 * (z - 3) @ (z - 3), -4 * (z - 3)), dim=1)
    >>> outcome = optimise(model, seed=0)
    >>> outcome.converged, outcome.q.mean.round(2), outcome.q.sd.round(2)
    (True, array([3.]), array([0.5]))
    """
    request = read_request(model, family, guide, batch_size, rank, k, alpha, threads, init, starts)
    return run_pipeline(request, RunContext(max_time, max_gradients, callback), make_generator(seed))


def run_pipeline(
    request: FitRequest, context: RunContext, rng: np.random.Generator, store: CheckpointStore | None = None
) -> Outcome:
    """Run a fit. With a `store`, resume from its checkpoint, and keep that up to date."""
    rng = np.random.default_rng(derive_seed_key(rng))  # phases reseed it, which the caller's must not see
    with np.errstate(all="ignore"):
        with context.pause_clock():
            plan = make_fit_plan(request, context, rng)
            state = _make_initial_state(plan, rng)
            checkpoint = Checkpoint(store, plan, context) if store else None
            phases = checkpoint.restore(state) if checkpoint else plan.phases
            # A Python density runs on this thread alone, and may use BLAS's threads itself.
            needs_gil = not isinstance(request.model, Model) and request.model._target(True, False).needs_gil
        runner = PhaseRunner(plan, state, context, checkpoint)

        def run_phases() -> None:
            for phase, next_phase in zip(phases, [*phases[1:], None], strict=False):
                if checkpoint and phase in _FULL_BATCH_PHASES:
                    with checkpoint.track_phase(phase, state):
                        runner.run_phase(phase)
                    assert next_phase is not None
                    checkpoint.save_solution(next_phase, state)
                else:
                    runner.run_phase(phase)

        with nullcontext() if needs_gil else limit_blas_threads():
            stop = context.run(run_phases)
            q, params, family, dropped_correlations = state.get_best()
    if stop:
        reason, notes = stop.reason, [stop.message, state.stop_note]
    else:
        reason, notes = Reason.CONVERGED, [state.message, DROPPED_CORRELATIONS * dropped_correlations]
    message, trace = " ".join(filter(None, notes)), context.get_trace()
    other_modes = plan.gaussian.other_modes if plan.gaussian and not params else ()
    return Outcome(
        q,
        family,
        stop is None,
        reason,
        message,
        context.gradient_count,
        trace,
        dropped_correlations,
        params,
        other_modes,
    )


def fit_gaussian(
    model: Density,
    init: Family,
    family: str,
    context: RunContext,
    rng: np.random.Generator,
    threads: int | None,
) -> Outcome:
    """Fit a q from `init` alone, on all rows, and with any params held at their current values."""
    request = FitRequest(model, None, family, None, None, None, init, 1, threads, is_q_only=True)
    return run_pipeline(request, context, rng)


def _make_initial_state(plan: FitPlan, rng: np.random.Generator) -> FitState:
    request, gaussian, objective = plan.request, plan.gaussian, plan.objective
    params = request.model.params if isinstance(request.model, Model) else frozendict()
    if gaussian is not None:
        start = make_initial_point(request.model, request.init, rng)
        return FitState(
            rng,
            lambda: get_gaussian_solution(gaussian, gaussian.get_best_q(start), params),
            request.init,
            params,
            request.start_count,
            start,
        )
    if objective is not None:
        return FitState(
            rng, lambda: Solution(*objective.build_result(objective.make_point({})), objective.family)
        )
    message = "Every latent is discrete and summed out, so the fit is exact."
    return FitState(rng, lambda: Solution(MeanField([], []), params, "meanfield"), message=message)
