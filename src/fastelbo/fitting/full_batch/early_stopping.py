"""Early stopping on held-out draws.

A family with far more parameters than there are fixed draws can overfit them on a very nonlinear model,
such as a neural network. Its ELBO on those draws then increases while the true ELBO collapses.
"""

import math
from dataclasses import dataclass

from fastelbo._native.estimate import Estimate
from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation, Iterate


@dataclass(frozen=True)
class EarlyStoppingOptions:
    draw_count: int = 128
    steps_per_check: int = 8
    max_loss_nats: float = 1.0  # beyond two standard errors


OPTIONS = EarlyStoppingOptions()


class EarlyStopping:
    """Monitors one run of L-BFGS. `best` is the point with the highest ELBO on the held-out draws."""

    def __init__(self, parameterisation: FamilyParameterisation, start: Iterate) -> None:
        self._parameterisation, self.best = parameterisation, start
        self._step_count = self._seed = 0
        self._best_elbo: Estimate | None = None

    def is_overfitted(self, point: Iterate) -> bool:
        """Call after each step. A run that ends before the first check costs nothing."""
        self._step_count += 1
        if self._step_count % OPTIONS.steps_per_check:
            return False
        if self._best_elbo is None:
            self._seed = int(self._parameterisation.rng.integers(1 << 63))
            self._best_elbo = self._estimate_elbo(self.best)
        elbo, best_elbo = self._estimate_elbo(point), self._best_elbo
        if not elbo.value < best_elbo.value:
            self.best, self._best_elbo = point, elbo
        max_loss = OPTIONS.max_loss_nats + 2 * math.hypot(elbo.stderr, best_elbo.stderr)
        return elbo.value < best_elbo.value - max_loss

    def _estimate_elbo(self, point: Iterate) -> Estimate:
        q = self._parameterisation.to_family(point.loc, point.scale)
        return self._parameterisation.evaluator.estimate_elbo(q, OPTIONS.draw_count, self._seed)
