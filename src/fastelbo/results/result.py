"""A fitted approximation, with its diagnostics."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_draw_count
from fastelbo.approximations.base import get_site_shapes
from fastelbo.estimators import Estimate
from fastelbo.estimators.pareto import PsisResult
from fastelbo.fitting import Outcome
from fastelbo.formatting import format_html_paragraph, wrap_text
from fastelbo.model import Density
from fastelbo.optimisers.blas import limit_blas_threads
from fastelbo.results import fit_diagnostics, inference_data, marginals, verdict
from fastelbo.results.correction import CheckedPosterior
from fastelbo.results.marginal_check import GAUSSIANS, check_marginals
from fastelbo.results.selection import select_sites
from fastelbo.results.serialisation import storage
from fastelbo.results.serialisation.archive import FilePath
from fastelbo.results.serialisation.identity import Identity
from fastelbo.results.summary import Summary
from fastelbo.seeds import Seed, make_generator
lazy from fastelbo import plots  # matplotlib is optional

# Gives up to a number of further corrected points. The sampler lies in a higher layer, which passes it in.
type PointSampler = Callable[[Fit, int, np.random.Generator], np.ndarray]


class Fit:
    """What `fit` and `load` return.

    The ELBO, k-hat and the summary come from fresh draws, made when they are first asked for. The
    fit's seed fixes them.

    Attributes
    ----------
    model : Density
    q : Family or Guide
        The approximation. A family lies on the unconstrained scale.
    family : str
        The family that was fitted; never "auto".
    converged : bool
        Whether q is the best of its family, or a correction made up for it. `verdict` says whether the
        draws are accurate.
    correction : Correction or None
        What was done to correct q. With None, the draws and the summary are q's own.
    reason : str
        Why the optimiser stopped: "converged", "max_time", "max_gradients", "callback", "interrupted",
        "improper", "non_finite", "stalled" or "noisy". `load` may also give "unrecognised".
    message : str
        The same in words, with the sites at fault.
    gradient_evaluations : int
        The gradients of single draws that the optimiser used.
    trace : fastelbo.fitting.Trace
        Arrays of `gradients`, `seconds` and `elbo`, with an entry for each step.

    Examples
    --------
    >>> import fastelbo as fe
    >>> fit = fe.fit(fe.from_log_density(lambda z: -2 * ((z - 3) ** 2).sum(), dim=1), seed=0)
    >>> fit.reason, fit.khat < 0.7, fit.verdict
    ('converged', True, '')
    """

    def __init__(
        self,
        model: Density,
        outcome: Outcome,
        seed: int,
        threads: int | None = None,
        checked: CheckedPosterior | None = None,
        draw_more_points: PointSampler | None = None,
    ) -> None:
        self.model, self._outcome, self._seed, self._threads = model, outcome, seed, threads
        self.q, self.family, self.trace = outcome.q, outcome.family, outcome.trace
        self._checked, self._draw_more_points = checked, draw_more_points
        self.correction = correction = checked.correction if checked else None
        has_points = correction is not None and correction.method != "none"
        self._points = correction.points if correction and has_points else None
        # No correction makes up for params that have not converged.
        is_recovered = bool(correction and has_points and correction.converged and not outcome.params)
        self.converged = outcome.converged or is_recovered
        self.message = outcome.message
        self.reason: str = outcome.reason.value
        self.gradient_evaluations = outcome.gradient_evaluations
        self._frozen_diagnostics: tuple[Estimate, PsisResult] | None = None

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The fitted value of each `param`, by name. `model` has its own at these values."""
        return self.q._get_params(self.model)

    @cached_property
    def _fresh_seed(self) -> int:
        """A seed whose stream is independent of the optimiser's, and of later calls with the fit's seed."""
        return int(np.random.SeedSequence(self._seed, spawn_key=[1]).generate_state(1, np.uint64)[0])

    @cached_property
    def elbo(self) -> Estimate:
        """The ELBO of q and its standard error, which is at most about 0.05 nats where that is cheap."""
        return fit_diagnostics.estimate_final_elbo(self.model, self.q, self._fresh_seed, self._threads)

    @cached_property
    def _weights(self) -> PsisResult:
        return fit_diagnostics.compute_smoothed_weights(self.model, self.q, self._fresh_seed, self._threads)

    @property
    def khat(self) -> float:
        """The Pareto shape of the weights p / q. Above 0.7, q misses part of the posterior."""
        return self._weights.khat

    @property
    def ess(self) -> float:
        """How many posterior draws the `weight_draws` weighted draws of q are worth."""
        return self._weights.ess

    @property
    def weight_draws(self) -> int:
        """The number of draws behind `khat` and `ess`."""
        return len(self._weights.log_weights)

    @property
    def verdict(self) -> str:
        """What is wrong with the fit and what to do about it. It is empty for a good fit."""
        message = self.correction.message if self.correction else ""
        if not self.converged:
            return f"{verdict.describe_non_convergence(self._outcome)} {message}".strip()
        if self._checked:
            return message
        if self.family != "guide" and self.model._jump_sites:
            return verdict.describe_jumps(self.model._jump_sites)
        return verdict.describe_problems(self._outcome, self.elbo, self._weights, self._site_errors)

    @cached_property
    def _site_errors(self) -> str | None:
        """The inaccurate sites of an unchecked q. An opaque density's data may have changed since the fit."""
        if not (isinstance(self.q, GAUSSIANS) and self.model.dim) or self._frozen_diagnostics:
            return None
        with limit_blas_threads():
            check = check_marginals(self.model, self.q, self._fresh_seed, self._threads)
        return verdict.describe_site_errors(check.errors, self.model.site_shapes) if check.is_smooth else None

    def sample(self, n: int = 1000, *, seed: Seed = None) -> dict[str, np.ndarray]:
        """Give `n` posterior draws of each latent and deterministic site, as arrays of shape (n, ...).

        They are q's own, unless there is a `correction`. Then they are a random subset of its points, and
        its sampler makes any more that are needed. Beyond the correction's budget of work, draws repeat.

        A discrete site is drawn from its exact posterior given each draw of the continuous ones.

        Examples
        --------
        >>> import fastelbo as fe
        >>> fit = fe.fit(fe.from_log_density(lambda z: -z @ z, dim=2), seed=0)
        >>> fit.sample(100, seed=1)["z"].shape
        (100, 2)
        """
        if self._points is None:
            return self.q._sample_sites(self.model, check_draw_count(n), seed, self._threads)
        rng = make_generator(seed)
        return self.model._compute_site_values(self._select_points(check_draw_count(n), rng), rng)

    def _select_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` corrected points, in random order."""
        assert self._points is not None
        chain_count, draw_count, dim = self._points.shape
        if count <= chain_count * draw_count:
            return self._points[np.divmod(rng.permutation(chain_count * draw_count)[:count], draw_count)]
        z = self._points.reshape(-1, dim)
        if self._draw_more_points:
            z = np.concatenate([z, self._draw_more_points(self, count - len(z), rng)])
        return z[rng.permutation(count) % len(z)]

    def summary(self, sites: str | Iterable[str] | None = None) -> Summary:
        """Give each site's posterior mean, SD and quantiles, with the diagnostics and the verdict.

        Parameters
        ----------
        sites : str or iterable of str, optional
            By default, every latent site, and deterministic ones up to 200,000 elements in all.

        Returns
        -------
        Summary
            Prints as a table, and maps each name to arrays.

        Examples
        --------
        >>> import fastelbo as fe
        >>> fit = fe.fit(fe.from_log_density(lambda z: -2 * ((z - 3) ** 2).sum(), dim=2), seed=0)
        >>> fit.summary()["z"].sd.round(2)
        array([0.5, 0.5])
        """
        if self._points is None:
            chosen, note = select_sites(*self.q._get_site_shapes(self.model), sites)
            statistics = marginals.summarise_marginals(
                self.model, self.q, chosen, self._fresh_seed, self._threads
            )
        else:
            chosen, note = select_sites(get_site_shapes(self.model), self.model.site_shapes, sites)
            statistics = marginals.summarise_rows(
                self.model, chosen, self._points.reshape(-1, self.model.dim)
            )
        return Summary(statistics, self._format_heading(), list(filter(None, [self.verdict, note])))

    def plot(self, refined: Any = None, *, sites: str | Iterable[str] | None = None) -> Any:
        """Draw the ELBO's trace and the marginals, and return the matplotlib figure.

        Parameters
        ----------
        refined : Refinement, optional
            From `refine`, to draw its marginals too.
        sites : str or iterable of str, optional
            By default the latent sites. Up to 12 of their elements are shown.

        Examples
        --------
        >>> import fastelbo as fe
        >>> len(fe.fit(fe.from_log_density(lambda z: -z @ z, dim=2), seed=0).plot().axes)
        3
        """
        return plots.overview(self, refined, sites=sites, seed=self._fresh_seed)

    def to_arviz(
        self,
        draws: int = 1000,
        *,
        seed: Seed = None,
        coords: Mapping[str, ArrayLike] | None = None,
        log_likelihood: bool = True,
    ) -> Any:
        """Give posterior draws to ArviZ, as one chain whose dimensions are named after the plates.

        Parameters
        ----------
        draws : int, default 1000
        seed : int or numpy.random.Generator, optional
            By default the fit's seed fixes the draws.
        coords : mapping, optional
            Labels by dimension.
        log_likelihood : bool, default True
            Whether to include each observation's log likelihood at each draw.

        Returns
        -------
        xarray.DataTree
            For a family, its "sample_stats" hold "lp" and "log_q", both on the unconstrained scale.
            Corrected draws have "lp" alone.

        Examples
        --------
        >>> import fastelbo as fe
        >>> fit = fe.fit(fe.from_log_density(lambda z: -z @ z, dim=2), seed=0)
        >>> fit.to_arviz(100).posterior["z"].shape
        (1, 100, 2)
        """
        draws = check_draw_count(draws)
        inference_data.check_request(self.model, draws, log_likelihood)
        seed = self._fresh_seed if seed is None else seed
        if self._points is not None:
            rng = make_generator(seed)
            points = self._select_points(draws, rng)[None]
            return inference_data.convert_points(
                self.model, points, rng, self._threads, log_likelihood, coords or {}
            )
        values, statistics = self.q._sample_with_log_densities(self.model, draws, seed, self._threads)
        model_sites = get_site_shapes(self.model)  # a guide may have deterministic sites of its own
        posterior = {name: value for name, value in values.items() if name in model_sites}
        return inference_data.build_data_tree(self.model, posterior, statistics, log_likelihood, coords or {})

    def save(self, path: FilePath) -> None:
        """Write the fit to one file, which `load` reads. The file holds neither code nor the data.

        An existing file is replaced atomically.

        Examples
        --------
        >>> import tempfile
        >>> import fastelbo as fe
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fe.fit(fe.from_log_density(lambda z: -z @ z, dim=2), seed=0).save(f"{directory}/normal.fit")
        """
        storage.save_fit(
            path,
            storage.SavedFit(self.model, self._outcome, self._seed, self._frozen_diagnostics, self._checked),
            self._identity,
        )

    @cached_property
    def _identity(self) -> Identity:
        return storage.compute_fit_identity(self.model, self.q, self._seed)

    def _freeze_diagnostics(self, diagnostics: tuple[Estimate, PsisResult]) -> None:
        """Fix the diagnostics and the model's identity now, since an opaque density's data may change."""
        self.elbo, self._weights = self._frozen_diagnostics = diagnostics
        _ = self._identity

    def _format_heading(self) -> list[str]:
        state = "converged" if self._outcome.converged else f"not converged ({self.reason})"
        size = f"{self.model.dim:,} dimension{'s' * (self.model.dim != 1)}"
        cost = f"{self.gradient_evaluations:,} gradients"
        lines = [f"Fit of the {self.family} family in {size}: {state} after {cost}", self._format_elbo()]
        return [*lines, self.correction._format_heading()] if self.correction else lines

    def _format_elbo(self) -> str:
        """After a check, k-hat decides nothing, so printing makes no further draws."""
        elbo = self._checked.elbo if self._checked else self.elbo
        if math.isnan(elbo.value):
            elbo = self.elbo
        qualifier = " up to a constant" * self.model.up_to_constant
        text = f"ELBO {elbo.value:.3f}{qualifier} (standard error {elbo.stderr:.3f})"
        if self._checked:
            return text if self.correction else f"{text}; the marginals of q are accurate"
        khat_note = " (harmless: the weights hardly vary)" * (
            self.khat > 0.7 and self._weights.nearly_constant
        )
        effective = f"{self.ess:,.0f} of {self.weight_draws:,} draws effective"
        return f"{text}, k-hat {self.khat:z.2f}{khat_note}, {effective}"

    def __repr__(self) -> str:
        return "\n".join(filter(None, [*self._format_heading(), wrap_text(self.verdict)]))

    def _repr_html_(self) -> str:
        return format_html_paragraph(list(filter(None, [*self._format_heading(), self.verdict])))
