"""The correction of a posterior with several modes: chains in each, mixed in proportion to its mass."""

from fastelbo.approximations.gaussian import Family
from fastelbo.correction.hamiltonian import ChainCorrection
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.hmc.cells import make_cells
from fastelbo.refinement.mode_mixture import estimate_log_masses, mix_draws, normalise_masses


class MultimodalCorrection(ChainCorrection):
    """Until `run` completes, `history` covers the first mode alone, and `problem` says so."""

    def __init__(self, context: RefinementContext, q: Family, gaussians: list[Family]) -> None:
        super().__init__(context, q, gaussians[0])
        self._parts = [
            ChainCorrection(context, q, gaussian, cell)
            for gaussian, cell in zip(gaussians, make_cells(gaussians), strict=True)
        ]
        self.problem = describe_missing_modes(len(gaussians))

    def run(self) -> None:
        try:
            for part in self._parts:
                part.run()
        finally:
            self.history = self._parts[0].history
        histories = [part.history for part in self._parts if part.history]
        log_masses, problems = estimate_log_masses(self._context, histories, has_converged=True)
        z = mix_draws([history.z for history in histories], normalise_masses(log_masses), self._context.rng)
        self.history = histories[0].with_draws(z)
        self.history.divergences = sum(history.divergences for history in histories)
        self.history.transitions = sum(history.transitions for history in histories)
        self.problem = (
            f"The weights of the {len(histories)} modes are uncertain. {problems[0]}" if problems else ""
        )


def describe_missing_modes(mode_count: int) -> str:
    return (
        f"The posterior has at least {mode_count} modes, and the draws cover only one. "
        "fe.refine(model, fit) samples each of them."
    )
