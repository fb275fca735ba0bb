"""Runs tuned chains until R-hat and the effective sample size pass, or a stopping rule aborts them."""

import copy
import math

import numpy as np

from fastelbo.approximations.gaussian.base import Array
from fastelbo.model.coordinates import describe_coordinates
from fastelbo.optimisers.context import OptimisationStopped
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.hmc.chains import Chains
from fastelbo.refinement.hmc.convergence_diagnostics import compute_chain_diagnostics
from fastelbo.refinement.hmc.sd_uncertainty import find_uncertain_sd

DEFAULT_CHAINS = 16


class ChainHistory:
    """Every `thin`-th state of tuned chains. `thin` doubles as needed to keep at most `max_kept_draws`.

    `z` has shape (draws, chains, dim).
    """

    def __init__(self, chains: Chains, max_kept_draws: float) -> None:
        self.chains, self.max_kept_draws, self.thin = chains, max_kept_draws, 1
        self.transitions = self.divergences = self._repeats = 0
        self._batches: list[Array] = [np.empty((0, *chains.u.shape))]

    @property
    def z(self) -> Array:
        if len(self._batches) > 1:
            self._batches = [np.concatenate(self._batches)]
        return self._batches[0]

    @property
    def repeat_rate(self) -> float:
        """The fraction of transitions that were rejected."""
        return self._repeats / (self.transitions * len(self.chains.u)) if self.transitions else 0.5

    @property
    def divergent_fraction(self) -> float:
        return self.divergences / max(self.transitions * len(self.chains.u), 1)

    def with_draws(self, z: Array) -> ChainHistory:
        """Return a copy that holds the (draws, chains, dim) points `z`."""
        history = copy.copy(self)
        history._batches = [z]
        return history

    def copy_chains(self) -> Chains:
        """Return chains that continue these without moving them."""
        return self.chains.with_positions(self.chains.u)

    def extend(self, context: RefinementContext, transition_target: int) -> None:
        """Run until each chain has made at least `transition_target` transitions."""
        while self.transitions < transition_target:
            if self.transitions + self.thin > self.max_kept_draws * self.thin:
                self._batches, self.thin = [self.z[::-2][::-1].copy()], 2 * self.thin
            # In batches, since a stop discards the current batch.
            batch_size = min(
                min(transition_target, self.max_kept_draws * self.thin) - self.transitions,
                self.chains.count_batch_transitions(context),
                max(context.options.sampling.first_batch_transitions, self.transitions // 2),
            )
            self._append_draws(context, math.ceil(batch_size / self.thin))

    def _append_draws(self, context: RefinementContext, draws: int) -> None:
        moves = self.chains.run_transitions(context, np.ones(draws * self.thin), self.thin)
        self._batches.append(self.chains.coordinates.whitening(moves.positions))
        self.transitions += draws * self.thin
        self.divergences += int(moves.divergences.sum())
        self._repeats += int(np.sum(moves.log_ratios[1:] == moves.log_ratios[:-1]))

    def describe_divergences(self) -> str:
        return (
            f"{self.divergent_fraction:.1%} of the trajectories diverged at every step size, so part of "
            "the posterior may be out of reach. The usual causes are a density that jumps or is NaN, a "
            "wrong gradient, or a very deep funnel."
        )


class SamplingRun(ChainHistory):
    """Warms up the chains, and runs them until R-hat and the ESS pass. `problems` is empty if they do.

    With `checks_sds`, converged chains run on until each latent's SD is precise. If one never is,
    `heavy_tail_note` says so. A run that is given a `history` of the same chains continues it.
    """

    def __init__(
        self,
        context: RefinementContext,
        chains: Chains,
        effective_draws: int,
        checks_sds: bool = False,
        history: ChainHistory | None = None,
    ) -> None:
        options = context.options.sampling
        self._min_kept_draws = math.ceil(4 * effective_draws / len(chains.u))
        kept_draws = int(np.clip(options.kept_elements // chains.u.size, *options.kept_draw_range))
        super().__init__(chains, 2 * max(kept_draws, self._min_kept_draws))
        self.problems: list[str] = []
        self.heavy_tail_note = ""
        self._target_ess = effective_draws
        try:
            if history and history.transitions:
                self._batches, self.thin, self._repeats = [history.z], history.thin, history._repeats
                self.transitions, self.divergences = history.transitions, history.divergences
            else:
                chains.warm_up(context)
            if (
                self._run_until_converged(context, self.transitions + options.initial_transitions)
                and checks_sds
            ):
                self._run_until_sds_precise(context)
        except OptimisationStopped:
            self.problems.append(context.timeout_message)
            if not len(self.z):
                self._batches = [chains.coordinates.whitening(chains.u[None])]
            self._update_diagnostics()
        self._record_problems(context)

    def _run_until_converged(self, context: RefinementContext, transition_target: int) -> bool:
        """Run at least `transition_target` transitions. Return whether R-hat and the ESS pass."""
        options = context.options.sampling
        max_transitions = max(options.max_transitions, 64 * self._min_kept_draws, transition_target)
        start_seconds = context.elapsed_seconds
        while True:
            self.extend(context, transition_target)
            self._update_diagnostics()
            rhat, ess = self.rhat.max(), self.ess.min()
            shortfall = max((rhat**2 - 1) / (options.max_rhat**2 - 1), self._target_ess / ess)
            should_abort = (
                rhat > options.abort_rhat or self.divergent_fraction > options.abort_divergent_fraction
            )
            if (
                shortfall <= 1
                or transition_target >= max_transitions
                or (should_abort and transition_target >= options.min_transitions_before_abort)
            ):
                return bool(shortfall <= 1)
            if (
                context.elapsed_seconds - start_seconds
            ) * shortfall > options.abort_time_factor * context.max_time:
                self.problems.append(
                    f"The chains were stopped, as they need far more than max_time={context.max_time:g} s."
                )
                return False
            transition_target = min(math.ceil(self.transitions * min(1.25 * shortfall, 4)), max_transitions)

    def _run_until_sds_precise(self, context: RefinementContext) -> None:
        """Extend the run while an SD is imprecise. Rank diagnostics do not detect heavy tails."""
        options = context.options.sampling
        max_transitions = min(options.max_extension_factor * self.transitions, options.max_transitions)
        heavy_tail_count = 0  # one k-hat estimate is noisy, so stopping takes two
        while uncertainty := find_uncertain_sd(context.model, self.z, options.max_sd_relative_error):
            heavy_tail_count += not uncertainty.has_variance
            is_past_time_limit = (
                2 * context.elapsed_seconds > options.extension_time_fraction * context.max_time
            )
            if is_past_time_limit or 2 * self.transitions > max_transitions or heavy_tail_count == 2:
                state = (
                    f"is uncertain by {uncertainty.error:.0%}"
                    if uncertainty.has_variance
                    else "may be infinite"
                )
                self.heavy_tail_note = (
                    f"A few far draws decide the SD of {uncertainty.site!r}, which {state}. "
                    "Read the quantiles of sites with long tails."
                )
                return
            if not self._run_until_converged(context, 2 * self.transitions):
                return

    def _update_diagnostics(self) -> None:
        self.rhat, self.ess = compute_chain_diagnostics(self.z)

    def _record_problems(self, context: RefinementContext) -> None:
        options = context.options.sampling
        max_rhat_index, min_ess_index = int(self.rhat.argmax()), int(self.ess.argmin())
        if not self.transitions:
            self.problems.append("The chains had not finished warming up.")
        elif self.rhat[max_rhat_index] > options.max_rhat:
            self.problems.append(
                f"The chains disagree about {describe_coordinates(context.model, max_rhat_index)}: R-hat is "
                f"{self.rhat[max_rhat_index]:.3f} after {self.transitions:,} transitions each, and should be "
                f"at most {options.max_rhat}. The usual causes are separate modes, a weakly identified "
                "model, or a hierarchy that needs its non-centred form."
            )
        elif self.ess[min_ess_index] < self._target_ess:
            self.problems.append(
                f"{describe_coordinates(context.model, min_ess_index)} has only "
                f"{self.ess[min_ess_index]:,.0f} effective draws, of the {self._target_ess:,} requested."
            )
        if self.problems and self.chains.step < options.min_step_sds:
            self.problems.append(
                f"The step size fell to {self.chains.step:.1g} SDs, which points to a wrong gradient or a "
                "density that is not smooth."
            )
        if self.divergent_fraction > options.max_divergent_fraction:
            self.problems.append(self.describe_divergences())
