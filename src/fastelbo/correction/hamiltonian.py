"""Runs Hamiltonian chains until every quantile is accurate, or that proves out of reach."""

import math

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.correction.options import OPTIONS
from fastelbo.correction.quantile_error import BATCHES_PER_CHAIN, diagnose_chains
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.hmc.cells import Cell
from fastelbo.refinement.hmc.chains import start_chains
from fastelbo.refinement.hmc.flow_coordinates import FlowCoordinates
from fastelbo.refinement.hmc.sampling import DEFAULT_CHAINS, ChainHistory
from fastelbo.results.correction import SiteDiagnostics


def count_max_kept_draws(dim: int) -> int:
    """Return the number of draws of each chain that fit in the memory budget."""
    return OPTIONS.max_kept_elements // (DEFAULT_CHAINS * dim)


class ChainCorrection:
    """`history` holds the draws so far, even if `run` raises `OptimisationStopped`."""

    def __init__(
        self, context: RefinementContext, q: Family, start: Family, cell: Cell | None = None
    ) -> None:
        self._context, self._q, self._start, self._cell = context, q, start, cell
        self.history: ChainHistory | None = None
        self._diagnosed: tuple[int, SiteDiagnostics | None] = (0, None)

    def run(self) -> None:
        context = self._context
        context.check_budget(2 * DEFAULT_CHAINS)
        chains = start_chains(context, self._start, DEFAULT_CHAINS, cell=self._cell)
        chains.warm_up(context)
        target = OPTIONS.draw_count // DEFAULT_CHAINS
        self.history = history = ChainHistory(chains, min(count_max_kept_draws(self._q.dim), 4 * target))
        start_count, is_retuned = context.gradient_count, False
        while True:
            if isinstance(chains.coordinates, FlowCoordinates):
                target = max(target, OPTIONS.min_flow_transitions)
            history.extend(context, target)
            diagnostics = self.diagnose()
            assert diagnostics is not None
            shortfall = float(diagnostics.error.max() / OPTIONS.target_error) ** 2
            required_gradients = (context.gradient_count - start_count) * (shortfall - 1)
            is_out_of_reach = required_gradients > OPTIONS.max_budget_shortfall * context.max_gradients or (
                target >= OPTIONS.min_transitions_before_abort and diagnostics.rhat.max() > OPTIONS.abort_rhat
            )
            if shortfall <= 1 or is_out_of_reach or target >= OPTIONS.max_transitions:
                return
            if shortfall > OPTIONS.min_retuning_shortfall and not is_retuned:
                # The chains have now reached tails that warm-up missed. Their draws so far stay valid.
                chains.warm_up(context, OPTIONS.retuning_window)
                is_retuned, shortfall = True, 2
            growth = np.clip(1.1 * shortfall, 1.25, OPTIONS.max_growth_factor)
            target = min(math.ceil(target * growth), OPTIONS.max_transitions)

    def diagnose(self) -> SiteDiagnostics | None:
        """Return the diagnostics of the draws so far, or None if there are too few."""
        history = self.history
        if history is None or len(history.z) < BATCHES_PER_CHAIN:
            return None
        if self._diagnosed[0] != history.transitions:
            self._diagnosed = history.transitions, diagnose_chains(history.z, self._q, history.thin)
        return self._diagnosed[1]
