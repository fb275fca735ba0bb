"""The ELBO and importance weights of a fitted q, from draws independent of the optimiser's.

Draw counts follow from the model's size and never from a clock, so that a seed fixes the results.
"""

import math
from typing import NamedTuple

import numpy as np

from fastelbo.approximations.base import Approximation
from fastelbo.approximations.gaussian import Family
from fastelbo.estimators import Estimate
from fastelbo.estimators.pareto import PsisResult, smooth_log_weights
from fastelbo.model import Density


class _DrawBudget(NamedTuple):
    """`max_cost` is in the units of `Approximation._estimate_draw_cost`."""

    min_draws: int
    max_draws: int
    max_cost: int

    def count_draws(self, draw_cost: int) -> int:
        return min(max(self.max_cost // draw_cost, self.min_draws), self.max_draws)


class _DiagnosticOptions(NamedTuple):
    """`stderr_targets` pairs a standard error of the ELBO, in nats, with the maximum cost of reaching it."""

    elbo: _DrawBudget
    weights: _DrawBudget
    stderr_targets: tuple[tuple[float, int], ...] = ()


_FAMILY_OPTIONS = _DiagnosticOptions(
    _DrawBudget(128, 4096, 1 << 20), _DrawBudget(1024, 16384, 1 << 24), ((0.05, 1 << 28), (0.003, 1 << 21))
)
# One draw of a guide may run a network on all rows, and the cost estimate omits its matrix products.
_GUIDE_OPTIONS = _DiagnosticOptions(_DrawBudget(8, 16384, 1 << 25), _DrawBudget(64, 16384, 1 << 25))


def _get_options(q: Approximation) -> _DiagnosticOptions:
    return _FAMILY_OPTIONS if isinstance(q, Family) else _GUIDE_OPTIONS


def estimate_final_elbo(model: Density, q: Approximation, seed: int, threads: int | None) -> Estimate:
    """Estimate the ELBO, to 0.05 nats if the cost budget allows. A NaN density makes it -inf."""
    options, draw_cost = _get_options(q), q._estimate_draw_cost(model)
    draw_count = options.elbo.count_draws(draw_cost)
    estimate = q._estimate_elbo(model, draw_count, seed, threads)
    # A small sample underestimates the variance of a heavy tail, so re-estimate it after each increase.
    while options.stderr_targets and math.isfinite(estimate.stderr):
        required_count = max(
            min(draw_count * (estimate.stderr / target_stderr) ** 2, max_cost / draw_cost)
            for target_stderr, max_cost in options.stderr_targets
        )
        if required_count < 1.2 * draw_count:
            break
        draw_count = math.ceil(1.2 * required_count)
        estimate = q._estimate_elbo(model, draw_count, seed, threads)
    return estimate if math.isfinite(estimate.value) else Estimate(-math.inf, math.inf)


def compute_smoothed_weights(model: Density, q: Approximation, seed: int, threads: int | None) -> PsisResult:
    """Return Pareto-smoothed importance weights. A draw with a non-finite density has weight zero."""
    draw_count = _get_options(q).weights.count_draws(q._estimate_draw_cost(model))
    log_weights = q._compute_log_weights(model, draw_count, seed, threads)
    return smooth_log_weights(np.where(np.isfinite(log_weights), log_weights, -np.inf))
