"""Chooses between q's own draws, importance resampling, nested Laplace and Hamiltonian Monte Carlo."""

import math
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np

from fastelbo._native.arguments import derive_seed_key
from fastelbo.approximations.base import Approximation
from fastelbo.approximations.gaussian import Family, LowRank, MeanField
from fastelbo.approximations.gaussian.base import Array
from fastelbo.correction.hamiltonian import ChainCorrection, count_max_kept_draws
from fastelbo.correction.importance import resample_from_q
from fastelbo.correction.multimodal import MultimodalCorrection, describe_missing_modes
from fastelbo.correction.nested_laplace import correct_by_nested_laplace, draw_by_nested_laplace
from fastelbo.correction.options import OPTIONS
from fastelbo.correction.quantile_error import diagnose_weighted_draws
from fastelbo.errors import LimitError, ModelError
from fastelbo.estimators import Estimate
from fastelbo.fitting import Outcome, Reason
from fastelbo.fitting.outcome import DROPPED_CORRELATIONS
from fastelbo.fitting.request import FitRequest
from fastelbo.model import Density
from fastelbo.optimisers.blas import limit_blas_threads
from fastelbo.optimisers.context import OptimisationStopped, RunContext
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.hmc.chains import select_start, start_chains
from fastelbo.refinement.hmc.metropolis import needs_metropolis_moves
from fastelbo.refinement.hmc.sampling import DEFAULT_CHAINS, ChainHistory
from fastelbo.refinement.mode_mixture import select_modes
from fastelbo.results import Fit, verdict
from fastelbo.results.correction import (
    MAX_QUANTILE_ERROR,
    CheckedPosterior,
    Correction,
    Method,
    SiteDiagnostics,
)
from fastelbo.results.marginal_check import (
    GAUSSIANS,
    MAX_REPORTED_ERROR,
    MarginalCheck,
    check_marginals,
    count_check_draws,
)
from fastelbo.seeds import Seed

_REFINE_ADVICE = "fe.refine(model, fit) continues with a budget that you set."


def should_correct(correct: bool | str, request: FitRequest, outcome: Outcome) -> bool:
    """Whether to check q. A stop by the user ends the whole call, and an improper posterior has no draws."""
    if not request.model.dim or outcome.reason.is_external or outcome.reason is Reason.IMPROPER:
        return False
    return request.family == "auto" and request.guide is None if correct == "auto" else bool(correct)


def correct_posterior(
    model: Density, outcome: Outcome, parent: RunContext, seed: int, threads: int | None, is_forced: bool
) -> tuple[CheckedPosterior, Reason | None]:
    """Check and correct `outcome.q`, within the budgets of `parent`. Also return the reason for any stop."""
    context = _make_context(model, outcome.q, np.random.default_rng([seed, 2]), threads, parent)
    elbo = float(outcome.trace.elbo[-1]) if len(outcome.trace.elbo) else math.nan
    context.on_progress = lambda: parent.report(elbo, lambda: outcome.q, "correcting")
    run = _CorrectionRun(context, outcome, is_forced)
    with np.errstate(all="ignore"), _limit_blas_threads(context):
        stop = parent.run(run.run)
        is_user_stop = stop is not None and stop.context is not context
        correction = run.build_correction(stop if is_user_stop else None)
    check_elbo = run.check.elbo if run.check and run.q is outcome.q else Estimate(math.nan, math.nan)
    return CheckedPosterior(check_elbo, correction), stop.reason if stop and is_user_stop else None


def draw_more_points(fit: Fit, draw_count: int, seed: Seed) -> Array:
    """Return up to `draw_count` new points by the method of `fit.correction`, within the work budget."""
    model, correction = fit.model, fit.correction
    assert correction is not None
    if draw_count * model.dim > OPTIONS.max_sampled_elements:
        raise LimitError(
            f"{draw_count:,} draws of {model.dim:,} latents are over {OPTIONS.max_sampled_elements:,} numbers"
        )
    context = _make_context(model, fit.q, seed, fit._threads, None)
    points, q = [np.empty((0, model.dim))], fit.q._to_gaussian(model, context.rng)
    with np.errstate(all="ignore"), _limit_blas_threads(context), suppress(OptimisationStopped):
        if correction.method == "importance resampling":
            for _ in range(math.ceil(draw_count / OPTIONS.draw_count)):
                points.append(resample_from_q(context, q, OPTIONS.draw_count).points)
        elif (
            correction.converged and correction.method != "multimodal hmc"
        ):  # a fit keeps only the first mode's q
            if isinstance(q, MeanField | LowRank):
                q = context.find_correlated_gaussian(q)
            starts = correction.points[:, -1]
            if correction.method == "nested laplace":
                while sum(map(len, points)) < draw_count and (sample := draw_by_nested_laplace(context, q)):
                    points.append(sample.z)
                if sum(map(len, points)) >= draw_count:
                    return np.concatenate(points)[:draw_count]
                starts = correction.points[0, :DEFAULT_CHAINS]
            chains = start_chains(context, q, len(starts), starts)
            chains.warm_up(context)
            history = ChainHistory(chains, math.inf)
            history.thin = correction.thin  # so that the new points are as informative as the stored ones
            with suppress(OptimisationStopped):
                history.extend(context, correction.thin * math.ceil(draw_count / len(chains.u)))
            points.append(history.z.reshape(-1, model.dim))
    return np.concatenate(points)[:draw_count]


def _make_context(
    model: Density, q: Approximation, seed: Seed, threads: int | None, parent: RunContext | None
) -> RefinementContext:
    context = RefinementContext(model, seed, threads, None, parent)
    context.step_cost += sum(map(np.size, q._to_arrays().values())) // 4  # the map to the coordinates of q
    context.max_gradients = max(OPTIONS.max_cost // context.step_cost, count_check_draws(model))
    return context


def _limit_blas_threads(context: RefinementContext) -> AbstractContextManager[None]:
    """A Python density runs on one thread, and may use the threads of BLAS itself."""
    return nullcontext() if context.target.needs_gil else limit_blas_threads()


class _CorrectionRun:
    """Holds the best result so far, since `run` can stop at any point."""

    def __init__(self, context: RefinementContext, outcome: Outcome, is_forced: bool) -> None:
        self._context, self._outcome, self._is_forced = context, outcome, is_forced
        self.q: Family = outcome.q
        self.check: MarginalCheck | None = None
        self._is_q_accurate = False
        self._resampled: tuple[Method, Array, SiteDiagnostics] | None = None
        self._chains: ChainCorrection | None = None
        self._start_failure = ""
        self._modes: list[Family] = []

    def run(self) -> None:
        context, model = self._context, self._context.model
        if not isinstance(self.q, GAUSSIANS):
            self.q = self.q._to_gaussian(model, context.rng)
        self._modes = select_modes(context, self.q, self._outcome.other_modes)
        is_local = len(self._modes) == 1 and not needs_metropolis_moves(model, self.q)  # as q's check is
        if isinstance(self.q, GAUSSIANS) and is_local:
            context.spend(count_check_draws(model))
            self.check = check_marginals(model, self.q, derive_seed_key(context.rng), context.threads)
            self._is_q_accurate = not self._is_forced and self._passes_check(self.check)
            if self._is_q_accurate or self._try_importance_resampling(self.check):
                return
        if (
            context.max_gradients - context.gradient_count < OPTIONS.min_chain_gradients
            or count_max_kept_draws(model.dim) < OPTIONS.min_kept_draws
        ):
            return
        try:
            is_restricted = isinstance(self.q, MeanField | LowRank) and not self._outcome.dropped_correlations
            start = context.find_correlated_gaussian(self.q) if is_restricted and model.dim > 1 else self.q
            if len(self._modes) > 1:
                self._chains = MultimodalCorrection(context, self.q, [start, *self._modes[1:]])
                return self._chains.run()
            if (
                is_local
                and (self.check is None or self.check.is_smooth)
                and (result := correct_by_nested_laplace(context, self.q, start))
            ):
                self._resampled = "nested laplace", *result
                return
            self._chains = ChainCorrection(context, self.q, select_start(self._outcome.q, start))
            self._chains.run()
        except ModelError as error:
            self._start_failure = f"The chains could not start: {error}."

    def _passes_check(self, check: MarginalCheck) -> bool:
        has_correlations = not isinstance(self.q, MeanField | LowRank)
        return bool(
            check.is_smooth
            and check.errors.max() <= OPTIONS.max_q_error
            and (has_correlations or check.ess_fraction >= OPTIONS.min_uncorrelated_ess_fraction)
        )

    def _try_importance_resampling(self, check: MarginalCheck) -> bool:
        context, proposal_count = self._context, OPTIONS.proposals_per_draw * OPTIONS.draw_count
        if (
            self.q is not self._outcome.q
            or check.ess_fraction < OPTIONS.min_importance_ess_fraction
            or context.gradient_count + proposal_count > context.max_gradients
            or proposal_count * self.q.dim > OPTIONS.max_kept_elements
        ):
            return False
        proposals, weights, points, is_reliable = resample_from_q(context, self.q, OPTIONS.draw_count)
        if is_reliable:
            diagnostics = diagnose_weighted_draws(proposals, weights, points, self.q)
            if diagnostics.error.max() <= OPTIONS.target_error:
                self._resampled = "importance resampling", points[None], diagnostics
        return self._resampled is not None

    def build_correction(self, user_stop: OptimisationStopped | None) -> Correction | None:
        """Return the most accurate result so far; None if that is an accurate q."""
        if self._is_q_accurate:
            return None
        if self._resampled:
            return self._make_correction(*self._resampled, "")
        dim, chains = self._context.model.dim, self._chains
        diagnostics = chains.diagnose() if chains else None
        check = self.check if self.check and self.check.is_smooth else None
        q_errors = check.errors if check else np.full(dim, MAX_REPORTED_ERROR)
        if (
            chains
            and chains.history
            and diagnostics
            and diagnostics.error.mean()
            < max(q_errors.mean(), diagnostics.q_error.mean(), MAX_QUANTILE_ERROR)
        ):
            message = self._describe_errors(diagnostics, user_stop)
            if chains.history.divergent_fraction > OPTIONS.max_divergent_fraction:
                message = f"{message} {chains.history.describe_divergences()}".strip()
            method: Method = "hmc"
            if isinstance(chains, MultimodalCorrection):
                method, message = "multimodal hmc", f"{chains.problem} {message}".strip()
            return self._make_correction(
                method, chains.history.z.swapaxes(0, 1), diagnostics, message, chains.history.thin
            )
        diagnostics = SiteDiagnostics(q_errors, q_errors, *np.full((2, dim), np.nan))
        message = self._describe_errors(diagnostics, user_stop)
        if len(self._modes) > 1:
            message = f"{describe_missing_modes(len(self._modes))} {message}"
        if not message and self._outcome.dropped_correlations:
            message = DROPPED_CORRELATIONS
        return self._make_correction("none", np.empty((1, 0, dim)), diagnostics, message)

    def _make_correction(
        self, method: Method, points: Array, diagnostics: SiteDiagnostics, message: str, thin: int = 1
    ) -> Correction:
        context = self._context
        return Correction(
            method,
            message,
            points,
            context.gradient_count,
            np.array(diagnostics),
            context.model.site_shapes,
            thin,
        )

    def _describe_errors(self, diagnostics: SiteDiagnostics, user_stop: OptimisationStopped | None) -> str:
        context, history = self._context, self._chains and self._chains.history
        if not (finding := verdict.describe_site_errors(diagnostics.error, context.model.site_shapes)):
            return ""
        if user_stop:
            cause = f"The correction did not finish. {user_stop.message} Pass init=fit to run it again."
        elif self._start_failure:
            cause = self._start_failure
        elif history and np.max(diagnostics.rhat) > OPTIONS.abort_rhat:
            cause = (
                f"The chains disagree (R-hat {np.max(diagnostics.rhat):.2f}). The usual causes are separate "
                "modes and a weakly identified model."
            )
        elif count_max_kept_draws(context.model.dim) < OPTIONS.draw_count // DEFAULT_CHAINS:
            cause = (
                f"The correction keeps at most {OPTIONS.max_kept_elements:,} numbers, too few for this model."
            )
        else:
            cause = (
                f"The correction needs more than its budget of {context.max_gradients:,.0f} gradients and "
                f"{OPTIONS.max_transitions:,} transitions a chain. {_REFINE_ADVICE}"
            )
        return f"{finding} {cause}"
