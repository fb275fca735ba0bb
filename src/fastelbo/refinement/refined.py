"""Posterior draws of MCMC quality, starting from an approximation."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_draw_count, check_positive_integer
from fastelbo.approximations.base import get_site_shapes
from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import ConvergenceWarning, LimitError
from fastelbo.formatting import format_html_paragraph, wrap_text
from fastelbo.model import Density
from fastelbo.model.coordinates import split_by_site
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
from fastelbo.refinement.hmc.convergence_diagnostics import ChainDiagnostics
from fastelbo.refinement.hmc.sampling import DEFAULT_CHAINS, SamplingRun
from fastelbo.refinement.mode_mixture import (
    ModeRuns,
    estimate_log_masses,
    list_rough_fits,
    mix_draws,
    normalise_masses,
    select_modes,
)
from fastelbo.refinement.modes import DEFAULT_STARTS
from fastelbo.results import Summary, inference_data
from fastelbo.results.marginals import summarise_rows
from fastelbo.results.selection import select_sites
from fastelbo.seeds import Seed

_MIN_CHAINS = 4
_MAX_EFFECTIVE_DRAWS = 1_000_000
_MAX_SAMPLED_ELEMENTS = 1 << 30
_MAX_REPEAT_PROBABILITY, _MAX_SPACING = 1e-4, 64


class Refinement:
    """What `refine` returns.

    Attributes
    ----------
    model : Density
    converged : bool
        Whether the draws pass every check.
    message : str
        What is wrong with them and what to do about it. It is empty if they converged.
    rhat, ess : float
        The largest R-hat and the smallest effective sample size of any unconstrained coordinate.
    diagnostics : dict
        Arrays `rhat` and `ess` for each latent site, in its unconstrained shape.
    divergences, transitions : int
        The trajectories that failed at every step size, and all trajectories, after warm-up.
    points : ndarray, shape (chains, draws, dim)
        The unconstrained draws behind the summary and the diagnostics.
    mode_weights : ndarray
        The posterior mass of each mode that was found. The draws mix the modes in these proportions.
    gradient_evaluations : int

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_log_density(lambda z: -2 * ((z - 3) ** 2).sum(), dim=1)
    >>> refined = refine(model, fe.MeanField([0.0], [1.0]), seed=0)
    >>> refined.converged, refined.ess >= 400, refined.divergences
    (True, True, 0)
    """

    def __init__(
        self, context: RefinementContext, modes: ModeRuns, weights: Array, problems: list[str]
    ) -> None:
        runs, self.mode_weights = modes.runs, weights
        self.model, self._threads, self._max_time = context.model, context.threads, context.max_time
        self.converged, self.message = not problems, " ".join(problems)
        self._verdict = self.message or max(run.heavy_tail_note for run in runs)
        max_rhat, min_ess = (
            np.max([run.rhat for run in runs], axis=0),
            np.min([run.ess for run in runs], axis=0),
        )
        self.rhat, self.ess = float(max_rhat.max()), float(min_ess.min())
        rhat, ess = split_by_site(context.model, max_rhat), split_by_site(context.model, min_ess)
        self.diagnostics = {name: ChainDiagnostics(rhat[name], ess[name]) for name in rhat}
        self.divergences = sum(run.divergences for run in runs)
        self.transitions = sum(run.transitions * len(run.chains.u) for run in runs)
        self.points = mix_draws([run.z for run in runs], weights, context.rng).swapaxes(0, 1)
        self.points.setflags(write=False)
        self.gradient_evaluations = context.gradient_count
        self._modes, self._thin = modes, min(run.thin for run in runs)
        # A rejected move repeats a point, so `sample` takes draws this many transitions apart.
        rate = min(max(*(run.repeat_rate for run in runs), _MAX_REPEAT_PROBABILITY), 0.99)
        self._spacing = min(math.ceil(math.log(_MAX_REPEAT_PROBABILITY) / math.log(rate)), _MAX_SPACING)

    def sample(self, n: int = 1000, *, seed: Seed = None) -> dict[str, np.ndarray]:
        """Give `n` draws of each latent and deterministic site, as arrays of shape (n, ...).

        The draws are spread over all chains and shuffled. The chains run on if more are needed.

        Raises
        ------
        LimitError
            If running on takes longer than the `max_time` given to `refine`.

        Examples
        --------
        >>> import fastelbo as fe
        >>> model = fe.from_log_density(lambda z: -z @ z, dim=2)
        >>> refine(model, fe.fit(model, seed=0), seed=0).sample(10_000, seed=1)["z"].shape
        (10000, 2)
        """
        n, (chains, kept, dim) = check_draw_count(n), self.points.shape
        if n * dim > _MAX_SAMPLED_ELEMENTS:
            raise LimitError(f"{n:,} draws of {dim:,} latents are over {_MAX_SAMPLED_ELEMENTS:,} numbers")
        context = RefinementContext(self.model, seed, self._threads, self._max_time)
        draws_per_chain = math.ceil(n / chains)
        stride = max(math.ceil(self._spacing / self._thin), kept // draws_per_chain)
        z = self.points[:, context.rng.integers(min(stride, kept)) :: stride]
        if z.shape[1] < draws_per_chain:
            z = np.concatenate([z, self._extend_chains(context, draws_per_chain - z.shape[1])], axis=1)
        return self.model._compute_site_values(context.rng.permutation(z.reshape(-1, dim))[:n], context.rng)

    def _extend_chains(self, context: RefinementContext, draws: int) -> Array:
        parts = []
        try:
            for chains in (run.copy_chains() for run in self._modes.runs):
                moves = chains.run_transitions(context, np.ones(draws * self._spacing), self._spacing)
                parts.append(chains.coordinates.whitening(moves.positions))
        except OptimisationStopped:
            raise LimitError(
                f"the chains could not make that many draws in max_time={self._max_time:g} s. "
                "Ask for fewer, or give refine a larger max_time"
            ) from None
        return mix_draws(parts, self.mode_weights, context.rng).swapaxes(0, 1)

    def summary(self, sites: str | Iterable[str] | None = None) -> Summary:
        """Give each site's mean, SD and quantiles, with the diagnostics. `sites` is as for `Fit.summary`.

        Examples
        --------
        >>> import fastelbo as fe
        >>> model = fe.from_log_density(lambda z: -2 * ((z - 3) ** 2).sum(), dim=2)
        >>> refine(model, fe.fit(model, seed=0), seed=0).summary()["z"].mean.round(1)
        array([3., 3.])
        """
        shapes, note = select_sites(get_site_shapes(self.model), self.model.site_shapes, sites)
        statistics = summarise_rows(self.model, shapes, self.points.reshape(-1, self.model.dim))
        return Summary(statistics, self._format_heading(), list(filter(None, [self._verdict, note])))

    def to_arviz(
        self, *, seed: Seed = None, coords: Mapping[str, ArrayLike] | None = None, log_likelihood: bool = True
    ) -> Any:
        """Give the chains in `points` to ArviZ. The arguments are as for `Fit.to_arviz`.

        Only discrete sites, which are drawn given each point, depend on `seed`.

        Examples
        --------
        >>> import fastelbo as fe
        >>> model = fe.from_log_density(lambda z: -z @ z, dim=2)
        >>> refine(model, fe.fit(model, seed=0), seed=0).to_arviz().posterior.sizes["chain"]
        16
        """
        inference_data.check_request(self.model, math.prod(self.points.shape[:2]), log_likelihood)
        return inference_data.convert_points(
            self.model, self.points, seed, self._threads, log_likelihood, coords or {}
        )

    def _format_heading(self) -> list[str]:
        chains, draws, dim = self.points.shape
        return [
            f"Refined draws in {dim:,} dimension{'s' * (dim != 1)}: {'' if self.converged else 'not '}"
            f"converged after {self.gradient_evaluations:,} gradients",
            f"{chains} chains of {draws:,} draws, at least {self.ess:,.0f} effective; R-hat at most "
            f"{self.rhat:.3f}; {self.divergences:,} of {self.transitions:,} trajectories diverged",
        ]

    def __repr__(self) -> str:
        return "\n".join(filter(None, [*self._format_heading(), wrap_text(self._verdict)]))

    def _repr_html_(self) -> str:
        return format_html_paragraph(list(filter(None, [*self._format_heading(), self._verdict])))


def refine(
    model: Density,
    q: ApproximationOrFit | Refinement,
    *,
    seed: Seed = None,
    effective_draws: int = 400,
    chains: int = DEFAULT_CHAINS,
    starts: int = DEFAULT_STARTS,
    threads: int | None = None,
    max_time: float | None = DEFAULT_MAX_TIME,
    progress: bool = True,
) -> Refinement:
    """Correct an approximation, with Hamiltonian chains that start from it and tune themselves.

    Parameters
    ----------
    model : Density
    q : Family, Guide, Fit or Refinement
        The chains of a `Refinement` of this model resume, with their draws, their tuning and their number.
    seed : int, numpy.random.Generator or None
    effective_draws : int, default 400
        The chains run until every coordinate has this many, and an R-hat of at most 1.01. They run
        on, up to 16 times as long, while a long tail leaves the SD of a latent uncertain by over a tenth.
    chains : int, default 16
        At least 4. One thread runs a SIMD vector of them, so more chains can use more cores.
    starts : int, default 13
        All but the first are short fits from scattered points, which look for other modes.
    threads : int, optional
        The most threads to use. A run that ends within a tenth of `max_time` does not depend on it.
    max_time : float or None, default 120
        A budget in seconds, not counting compilation.
    progress : bool, default True
        Whether a run that takes over two seconds shows its progress on stderr.

    Returns
    -------
    Refinement

    Raises
    ------
    ModelError
        If the posterior proves improper, nothing near q has a density, or a supplied gradient is wrong.

    Warns
    -----
    ConvergenceWarning
        If the draws fail a check.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> model = fe.Model(lambda: fe.sample("x", dist.Exponential(1)))
    >>> refined = refine(model, fe.fit(model, seed=0), seed=0, effective_draws=20_000)
    >>> round(float(refined.summary()["x"].sd), 1)
    1.0
    """
    if isinstance(q, Refinement):
        model = check_resumed_model(model, q.model, q.points[:, -1])
    else:
        model, _ = check_model_and_q(model, q)
    if model.dim == 0:
        raise ValueError("the model has no latent that is continuous, so there is nothing to refine")
    target_ess, starts = (
        check_positive_integer(effective_draws, "effective_draws"),
        check_positive_integer(starts, "starts"),
    )
    if check_positive_integer(chains, "chains") < _MIN_CHAINS:
        raise ValueError(f"chains must be at least {_MIN_CHAINS}, for R-hat to compare, not {chains}")
    if target_ess > _MAX_EFFECTIVE_DRAWS or 4 * target_ess * model.dim > _MAX_SAMPLED_ELEMENTS:
        raise LimitError(f"{target_ess:,} effective draws of {model.dim:,} latents are too many to keep")
    context = RefinementContext(model, seed, threads, max_time)
    with context.show_progress(progress, "refining"):
        if isinstance(q, Refinement):
            modes, given, chains = replace(q._modes), None, len(q.points)
        else:
            gaussian, given = context.find_correlated_gaussian(q), q
            modes = ModeRuns(select_modes(context, gaussian, list_rough_fits(model, q)))

        def run_mode(gaussian: Family, cell: Cell | None, history: SamplingRun | None) -> SamplingRun:
            start = gaussian if given is None else select_start(given, gaussian)
            started = (
                history.copy_chains() if history else start_chains(context, start, int(chains), cell=cell)
            )
            return SamplingRun(context, started, target_ess, checks_sds=True, history=history)

        problems, weights = modes.sample(context, run_mode, starts), np.ones(1)
        if len(modes.runs) > 1:
            log_masses, mass_problems = estimate_log_masses(context, modes.runs, not problems)
            problems, weights = problems or mass_problems, normalise_masses(log_masses)
    result = Refinement(context, modes, weights, problems)
    if problems:
        warnings.warn(f"The draws cannot be trusted. {result.message}", ConvergenceWarning, stacklevel=2)
    return result
