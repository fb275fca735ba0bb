"""The evidence, and the gap between it and the ELBO: log p(x) = ELBO + KL(q || posterior)."""

import contextlib
import copy
import functools
import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from fastelbo import estimators
from fastelbo._native.arguments import check_positive_integer, derive_seed_key
from fastelbo.approximations.base import Approximation
from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import ConvergenceWarning, ModelError
from fastelbo.estimators import Estimate
from fastelbo.estimators.pareto import smooth_log_weights
from fastelbo.formatting import format_html_paragraph, wrap_text
from fastelbo.model import Density, Model
from fastelbo.optimisers.context import OptimisationStopped
from fastelbo.refinement.context import (
    DEFAULT_MAX_TIME,
    ApproximationOrFit,
    RefinementContext,
    check_model_and_q,
    check_resumed_model,
)
from fastelbo.refinement.hmc.cells import Cell
from fastelbo.refinement.hmc.chains import select_start, start_chains
from fastelbo.refinement.hmc.metropolis import TailMove, make_tail_move, needs_metropolis_moves
from fastelbo.refinement.hmc.sampling import DEFAULT_CHAINS, SamplingRun
from fastelbo.refinement.mode_mixture import (
    ModeRuns,
    estimate_log_masses,
    list_rough_fits,
    normalise_masses,
    select_modes,
)
from fastelbo.refinement.modes import DEFAULT_STARTS, SampledRegion
from fastelbo.refinement.options import ImportanceOptions
from fastelbo.refinement.relabelling import estimate_log_multiplicity
from fastelbo.results.fit_diagnostics import estimate_final_elbo
from fastelbo.results.progress import check_progress
from fastelbo.seeds import Seed

Method = Literal["importance sampling", "annealing", "summation"]

_ROUNDING = 1e-11  # relative error of a log density, which is all that is left when q is exact


@dataclass(frozen=True, repr=False)
class Evidence:
    """What `evidence` returns.

    Attributes
    ----------
    log_evidence, elbo, kl : Estimate
        log p(x), the ELBO of the given q, and their difference KL(q || posterior), in nats.
    reliable : bool
        Whether the estimates and their standard errors pass every check.
    message : str
        Why they do not, and whether a prior is improper. It is otherwise empty.
    improper_sites : tuple of str
        Latents with improper priors. If there are any, `log_evidence` and `elbo` are defined only up to a
        constant, which cancels in `kl`.
    method : {"importance sampling", "annealing", "summation"}
    gradient_evaluations : int

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> model = fe.Model(lambda: fe.sample("z", dist.Normal(0, 1)))
    >>> result = evidence(model, fe.MeanField([2.0], [1.0]), seed=0)
    >>> result.reliable, round(result.kl.value, 1)
    (True, 2.0)
    """

    log_evidence: Estimate
    elbo: Estimate
    kl: Estimate
    reliable: bool
    message: str
    improper_sites: tuple[str, ...]
    method: Method
    gradient_evaluations: int
    _run: _EvidenceRun | None = field(default=None, compare=False)  # only an unreliable result keeps draws

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}  # its model may not pickle

    def _format_lines(self) -> list[str]:
        rows = {"log evidence": self.log_evidence, "ELBO": self.elbo, "KL": self.kl}
        return [
            f"Evidence by {self.method}: {'' if self.reliable else 'not '}reliable",
            *(f"{name:<12}{x.value:>z14.3f} (standard error {x.stderr:.3f})" for name, x in rows.items()),
        ]

    def __repr__(self) -> str:
        return "\n".join(filter(None, [*self._format_lines(), wrap_text(self.message)]))

    def _repr_html_(self) -> str:
        return format_html_paragraph(list(filter(None, [*self._format_lines(), self.message])))


def evidence(
    model: Density,
    q: ApproximationOrFit | Evidence,
    *,
    seed: Seed = None,
    starts: int = DEFAULT_STARTS,
    threads: int | None = None,
    max_time: float | None = DEFAULT_MAX_TIME,
    progress: bool = True,
) -> Evidence:
    """Estimate log p(x), and how far q is from the posterior.

    For a density from `from_log_density` or `from_gradient`, the evidence is its integral.

    Parameters
    ----------
    model : Density
    q : Family, Guide, Fit or Evidence
        It need not be good: the evidence comes from a better Gaussian, fitted from it, or from annealing.
        An `Evidence` of this model that is not `reliable` resumes, with its q, its modes and its chains.
    seed, starts, threads, max_time, progress
        As for `refine`.

    Returns
    -------
    Evidence

    Raises
    ------
    ModelError
        If the density drops constants, the posterior proves improper, or nothing near q has a density.

    Warns
    -----
    ConvergenceWarning
        If the result is not reliable.
    UserWarning
        If a prior is improper.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def unit(y):
    ...     fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 1), obs=y)
    >>> model = fe.Model(unit, 1.0)
    >>> round(evidence(model, fe.fit(model, seed=0), seed=0).log_evidence.value, 2)
    -1.52
    """
    run, starts = _start_run(model, q), check_positive_integer(starts, "starts")
    model, approximation = run.model, run.q
    check_progress(progress)
    if model.up_to_constant:
        raise ModelError(
            "this density drops constant terms, so it has no evidence. refine still gives its posterior"
        )
    if model.dim == 0:
        return _compute_exact_evidence(model, approximation, seed, threads)
    context = RefinementContext(model, seed, threads, max_time)
    with context.show_progress(progress, "estimating the evidence"):
        log_weights = _draw_log_weights(context, approximation)
        elbo = _estimate_elbo(context, approximation, log_weights)
        log_evidence, method, problems = run.estimate(context, log_weights, starts)
    if not problems and log_evidence.stderr > context.options.annealing.max_stderr_nats:
        problems = ["The masses of the other labellings of the model's components are not known precisely."]
    log_evidence = Estimate(
        log_evidence.value, math.hypot(log_evidence.stderr, _ROUNDING * (1 + abs(log_evidence.value)))
    )
    kl = Estimate(log_evidence.value - elbo.value, math.hypot(log_evidence.stderr, elbo.stderr))

    notes = list(problems)
    if problems:
        warnings.warn(f"The evidence is not reliable. {' '.join(notes)}", ConvergenceWarning, stacklevel=2)
    if elbo.value == -math.inf:
        notes.append("q reaches points where the density is zero or not finite, so its KL is infinite.")
    if improper := model._improper_sites:
        notes.append(
            f"The prior of {', '.join(map(repr, improper))} is improper, so the log evidence is defined only "
            "up to a constant and cannot compare models. The KL is not affected."
        )
        warnings.warn(notes[-1], stacklevel=2)
    return Evidence(
        log_evidence,
        elbo,
        kl,
        not problems,
        " ".join(notes),
        improper,
        method,
        context.gradient_count,
        run if problems else None,
    )


def _start_run(model: Density, q: ApproximationOrFit | Evidence) -> _EvidenceRun:
    if not isinstance(q, Evidence):
        model, approximation = check_model_and_q(model, q)
        return _EvidenceRun(model, q, approximation)
    if q._run is None or q._run.modes is None:
        raise ValueError(
            "q is an Evidence that is reliable or was pickled, so it cannot resume. Pass a Fit as q"
        )
    check_resumed_model(model, q._run.model, q._run.modes.gaussians[0].mean)
    return copy.copy(q._run)


def _compute_exact_evidence(model: Density, q: Any, seed: Seed, threads: int | None) -> Evidence:
    """With no continuous latent, the log density is the log evidence. Only discrete draws add to the KL."""
    exact = elbo = Estimate(float(model.log_density(np.zeros(0))), 0.0)
    if q._get_noise_dim(model):
        elbo = estimators.elbo(model, q, draws=ImportanceOptions.draw_count, seed=seed, threads=threads)
    kl = Estimate(exact.value - elbo.value, elbo.stderr)
    return Evidence(exact, elbo, kl, True, "", (), "summation", 0)


class _EvidenceRun:
    """The state of the estimate, which a later call can resume."""

    def __init__(self, model: Density, given: ApproximationOrFit, q: Approximation) -> None:
        self.model, self.given, self.q = model, given, q
        self.modes: ModeRuns | None = None

    def estimate(
        self, context: RefinementContext, log_weights: Array, starts: int
    ) -> tuple[Estimate, Method, list[str]]:
        """Try importance sampling from q with its `log_weights`, then from a Gaussian, then annealing."""
        if self.modes and self.modes.runs:
            self.modes, problems = replace(self.modes), list[str]()
        else:
            q, estimate = self._try_importance_sampling(context, log_weights)
            draw_count = context.options.mode_search.gaussian_region_draws
            draws = q.sample(draw_count, seed=context.rng, threads=context.threads)
            multiplicity = _estimate_multiplicity(context, draws)
            # Labellings that no permutation of an axis gives count as separate modes.
            merges = multiplicity.value > 0
            modes = select_modes(context, q, list_rough_fits(self.model, self.given), merges)
            self.modes, problems = ModeRuns(modes, merges_relabellings=merges), []
            if estimate is not None and len(modes) == 1:
                problems, starts = self.modes.add_unvisited_modes(context, [draws], starts), 1
                if len(self.modes.gaussians) == 1:
                    return _multiply_masses(estimate, multiplicity), "importance sampling", problems
        problems += self.modes.sample(context, functools.partial(self._run_mode, context), starts)
        log_masses, mass_problems = estimate_log_masses(context, self.modes.runs, not problems)
        log_masses = [
            _multiply_masses(mass, _estimate_multiplicity(context, run.z.reshape(-1, self.model.dim)))
            for mass, run in zip(log_masses, self.modes.runs, strict=True)
        ]
        return _add_masses(log_masses), "annealing", problems or mass_problems

    def _try_importance_sampling(
        self, context: RefinementContext, log_weights: Array
    ) -> tuple[Family, Estimate | None]:
        q, options = self.q, context.options.importance
        # The search for other modes compares Gaussians, so a guide's weights are not used.
        estimate = _estimate_by_importance_sampling(log_weights, options) if isinstance(q, Family) else None
        if estimate is None and (better := context.find_correlated_gaussian(self.given)) is not q:
            q, estimate = (
                better,
                _estimate_by_importance_sampling(_draw_log_weights(context, better), options),
            )
        assert isinstance(q, Family)
        return q, None if needs_metropolis_moves(self.model, q) else estimate

    def _run_mode(
        self, context: RefinementContext, gaussian: Family, cell: Cell | None, history: SamplingRun | None
    ) -> SamplingRun:
        effective_draws, start = context.options.annealing.effective_draws, select_start(self.given, gaussian)
        chains = history.copy_chains() if history else start_chains(context, start, DEFAULT_CHAINS, cell=cell)
        run = SamplingRun(context, chains, effective_draws, history=history)
        # Trajectories seldom reach the far end of a very heavy tail, and R-hat does not show the loss.
        is_repeatable = context.remaining_seconds > 0 and not any(
            isinstance(x, TailMove) for x in chains.moves
        )
        if is_repeatable and (move := make_tail_move(run.z.reshape(-1, gaussian.dim))):
            chains.moves += (move,)
            return SamplingRun(context, chains, effective_draws)
        return run


def _estimate_multiplicity(context: RefinementContext, draws: Array) -> Estimate:
    region = SampledRegion(draws, context.options.mode_search.max_region_draws)
    with np.errstate(all="ignore"):
        return estimate_log_multiplicity(context, draws, region.__contains__)


def _multiply_masses(first: Estimate, second: Estimate) -> Estimate:
    return Estimate(first.value + second.value, math.hypot(first.stderr, second.stderr))


def _add_masses(log_masses: list[Estimate]) -> Estimate:
    errors = (w * x.stderr for w, x in zip(normalise_masses(log_masses), log_masses, strict=True) if w > 0)
    return Estimate(float(np.logaddexp.reduce([x.value for x in log_masses])), math.hypot(*errors))


def _draw_log_weights(context: RefinementContext, q: Approximation) -> Array:
    """Draw in batches of doubling size, so that a slow density stops soon after max_time."""
    options, weights = context.options.importance, np.empty(0)
    with contextlib.suppress(OptimisationStopped):
        while len(weights) < options.draw_count:
            draws = int(np.clip(len(weights), *options.batch_draw_range))
            batch = q._compute_log_weights(context.model, draws, context.rng, context.threads)
            weights = np.concatenate([weights, batch])
            context.count_gradients(draws)
            context.report_progress()
            context.check_budget()
    return weights


def _estimate_elbo(context: RefinementContext, q: Approximation, log_weights: Array) -> Estimate:
    """A compiled model's cost is known, so it can take more draws if these are too few."""
    if not np.isfinite(log_weights).all():
        return Estimate(-math.inf, math.inf)
    with np.errstate(over="ignore"):
        elbo = Estimate(log_weights.mean(), log_weights.std(ddof=1) / math.sqrt(len(log_weights)))
    if elbo.stderr > context.options.annealing.target_stderr_nats and isinstance(context.model, Model):
        final = estimate_final_elbo(context.model, q, derive_seed_key(context.rng), context.threads)
        return elbo if elbo.stderr < final.stderr < math.inf else final
    return elbo


def _estimate_by_importance_sampling(log_weights: Array, options: ImportanceOptions) -> Estimate | None:
    """Return the log of the mean smoothed weight, or None if k-hat or the ESS fails its threshold."""
    if len(log_weights) < options.draw_count or not np.all(log_weights < math.inf):
        return None
    smoothed = smooth_log_weights(log_weights)
    ess_fraction = smoothed.ess / options.draw_count
    if ess_fraction < options.constant_weight_ess_fraction and not (
        smoothed.khat < options.max_khat and ess_fraction > options.min_ess_fraction
    ):
        return None
    largest = float(log_weights.max())
    raw, weights = np.exp(log_weights - largest), np.exp(smoothed.log_weights - largest)
    mean = float(weights.mean())
    # Besides the noise, allow for what smoothing changed, and for tails that one draw in all would reach.
    errors = raw.std(ddof=1) / math.sqrt(len(raw)), mean - raw.mean(), 2 * (1 - mean) / len(raw)
    return Estimate(largest + math.log(mean), math.hypot(*errors) / mean)
