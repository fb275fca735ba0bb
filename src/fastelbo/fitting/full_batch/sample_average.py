"""Sample-average approximation (SAA): optimise on fixed draws, in stages of growing sample size.

The error of a stage's optimum shrinks as 1 / draws, or faster. So when k times as many new draws gain g
nats, about g / (k + 1) of that is the new stage's own error. If the gains shrink more slowly than the
draws grow, the ratio of the gains replaces k.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastelbo.fitting import diagnosis
from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation, Iterate
from fastelbo.fitting.full_batch.stage_optimiser import StageOptimiser
from fastelbo.optimisers.context import OptimisationStopped


@dataclass(frozen=True)
class SaaOptions:
    inner_tolerance_fraction: float = 0.05  # of the tolerance, which a stage may leave on its own draws
    max_draws: int = 1 << 17
    max_noise_elements: int = 1 << 27
    # Two samples with fewer elements than this may agree by chance, so they must agree more closely.
    min_reliable_elements: int = 2048
    fast_growth_max_draws: int = 512  # below this, the second stage has four times the draws and not twice
    relaxed_tolerance_min_draws: int = 8192
    # From this sample size, a q that only starts the correction may leave a fraction of its KL divergence.
    proposal_min_draws: int = 2048
    proposal_kl_fraction: float = 0.1
    max_proposal_tolerance_nats: float = 0.5
    max_failed_stages: int = 3
    ray_check_gain_nats: float = 1.0  # a later stage that gains this much may be diverging
    sample_dependent_gain_nats: float = 10.0
    shrinkage_factor: float = 0.7  # on q's scale, while some draws are not finite


OPTIONS = SaaOptions()


class SaaResult(NamedTuple):
    """`failure` is None if the stages converged."""

    point: Iterate
    failure: OptimisationStopped | None
    tolerance: float = math.inf  # the one that was met
    is_sample_dependent: bool = False  # whether new draws once moved q to an optimum of another shape


def compute_tolerance(dim: int, draw_count: int = 0) -> float:
    """Return the nats that a converged fit may leave: less on small models and samples, which are cheap."""
    strict = max(0.0006 * dim, min(0.015, 0.0001 * dim**2))
    return min(strict * max(1, draw_count / OPTIONS.relaxed_tolerance_min_draws), max(0.06, 0.0012 * dim))


def run_stages(optimiser: StageOptimiser, start: Iterate) -> SaaResult:
    """Run stages, the first on the draws of `start`, until the error is small or clearly will not be."""
    parameterisation, dim = optimiser.parameterisation, optimiser.parameterisation.dim
    tolerance = compute_tolerance(dim)
    max_draws = min(OPTIONS.max_draws, OPTIONS.max_noise_elements // dim)
    max_draws = max(4 * parameterisation.min_draw_count, max_draws)
    # Later stages start within the noise of the optimum, so only the first can be far from it.
    point, _, has_converged = optimiser.maximise_with_newton_steps(
        start, OPTIONS.inner_tolerance_fraction * tolerance
    )
    diagnosis.check_rays(parameterisation, point)
    growth = 4 if parameterisation.draw_count < OPTIONS.fast_growth_max_draws else 2
    shrunk_count, stall_count = 0, int(not (has_converged or optimiser.was_truncated))
    last_gain, was_shrunk, is_sample_dependent = math.inf, False, False
    while (
        max(shrunk_count, stall_count) < OPTIONS.max_failed_stages
        and growth * parameterisation.draw_count <= max_draws
    ):
        scale = point.scale
        if not has_converged and not parameterisation.is_fully_parameterised:
            # Fixed-point updates can reach a scale from which none succeeds, so rebuild it at this location.
            scale = parameterisation.make_diagonal_scale(parameterisation.compute_sds(scale)[1])
            optimiser = StageOptimiser(parameterisation)
        start, was_shrunk = start_stage(
            parameterisation, point.loc, scale, growth * parameterisation.draw_count
        )
        tolerance = compute_tolerance(dim, parameterisation.draw_count)
        if (
            parameterisation.evaluator.is_for_proposal
            and parameterisation.draw_count >= OPTIONS.proposal_min_draws
        ):
            tolerance = max(tolerance, _compute_proposal_tolerance(parameterisation, start))
        point, gain, has_converged = optimiser.maximise(start, OPTIONS.inner_tolerance_fraction * tolerance)

        reliability = min(1, parameterisation.draw_count * dim / OPTIONS.min_reliable_elements)
        gain_ratio = growth if last_gain >= growth * gain else max(1, last_gain / max(gain, 1e-300))
        relative_error, last_gain = gain / (gain_ratio + 1) / (reliability * tolerance), gain
        if relative_error < 1 or not has_converged or gain > OPTIONS.ray_check_gain_nats + tolerance:
            diagnosis.check_rays(parameterisation, point)
        if relative_error < 1 and has_converged and not was_shrunk:
            return SaaResult(point, None, tolerance, is_sample_dependent)
        if gain > OPTIONS.sample_dependent_gain_nats + tolerance:
            is_sample_dependent |= _has_scale_changed(parameterisation, start, point)
        shrunk_count += was_shrunk
        stall_count = 0 if has_converged or optimiser.was_truncated else stall_count + 1
        is_close = has_converged and relative_error < 2
        growth = 2 if is_close or 4 * parameterisation.draw_count > max_draws else 4

    diagnosis.check_bounded(parameterisation, point, diagnosis.SUSPECT_RATIO)
    failure = diagnosis.diagnose_overflow(parameterisation, point)
    if failure := failure or diagnosis.diagnose_collapse(parameterisation, point):
        return SaaResult(point, failure)
    if was_shrunk or optimiser.objective.met_non_finite:
        return SaaResult(point, diagnosis.make_non_finite_stop(parameterisation))
    if stall_count:
        return SaaResult(point, diagnosis.make_stalled_stop(parameterisation, point))
    return SaaResult(point, diagnosis.make_noisy_stop(parameterisation, start, point))


def _compute_proposal_tolerance(parameterisation: FamilyParameterisation, point: Iterate) -> float:
    """Estimate the KL divergence as half the variance of the log weights, and return a fraction of it."""
    q, draw_count = parameterisation.to_family(point.loc, point.scale), OPTIONS.proposal_min_draws // 8
    elbo = parameterisation.evaluator.estimate_elbo(
        q, draw_count, int(parameterisation.rng.integers(1 << 63))
    )
    divergence = 0.5 * draw_count * elbo.stderr**2 if math.isfinite(elbo.stderr) else 0
    return min(OPTIONS.proposal_kl_fraction * divergence, OPTIONS.max_proposal_tolerance_nats)


def _has_scale_changed(parameterisation: FamilyParameterisation, before: Iterate, after: Iterate) -> bool:
    """Whether some coordinate's SD has doubled or halved."""
    ratios = parameterisation.compute_step_sds(after.scale) / parameterisation.compute_step_sds(before.scale)
    return bool(ratios.max() > 2 or ratios.min() < 0.5)


def start_stage(
    parameterisation: FamilyParameterisation, loc: np.ndarray, scale: Any, draw_count: int
) -> tuple[Iterate, bool]:
    """Evaluate on new draws, shrinking q until all are finite. Also return whether it had to be shrunk."""
    scale = parameterisation.resample_noise(scale, draw_count)
    point, factor = parameterisation.evaluate(loc, scale), 1.0
    while point.value == -math.inf:
        factor *= min(factor, OPTIONS.shrinkage_factor)
        if factor < 1e-40:
            raise diagnosis.make_non_finite_stop(parameterisation)
        point = parameterisation.evaluate(loc, parameterisation.multiply_scale(scale, factor))
    return parameterisation.accept_step(point), factor < 1
