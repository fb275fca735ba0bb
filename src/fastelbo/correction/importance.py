"""Sampling importance resampling, with Pareto-smoothed weights."""

from typing import NamedTuple

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.correction.options import OPTIONS
from fastelbo.estimators.pareto import smooth_log_weights
from fastelbo.refinement.context import RefinementContext

_MIN_BATCH_DRAWS = 64


class Resample(NamedTuple):
    """`points` are rows of `proposals`. `is_reliable` says whether the normalised `weights` pass k-hat."""

    proposals: Array
    weights: Array
    points: Array
    is_reliable: bool


def resample_from_q(context: RefinementContext, q: Family, draw_count: int) -> Resample:
    """Draw `draw_count` points by systematic resampling, which repeats the fewest proposals."""
    proposal_count = OPTIONS.proposals_per_draw * draw_count
    proposals, log_q = q._kernels.sample(proposal_count, context.rng, None, context.threads)
    log_p, batch_size = [], max(context.count_batch_gradients(), _MIN_BATCH_DRAWS)
    for batch in np.split(proposals, range(batch_size, proposal_count, batch_size)):
        context.spend(len(batch))
        log_p.append(context.target(batch, gradient=False, threads=context.threads)[0])
        context.report_progress()
    log_weights = np.concatenate(log_p) - log_q
    smoothed = smooth_log_weights(np.where(np.isfinite(log_weights), log_weights, -np.inf))
    weights = np.exp(smoothed.log_weights - smoothed.log_weights.max())
    weights /= weights.sum()
    indices = np.searchsorted(weights.cumsum(), (np.arange(draw_count) + context.rng.random()) / draw_count)
    is_reliable = smoothed.nearly_constant or (
        smoothed.khat <= OPTIONS.max_importance_khat
        and smoothed.ess >= OPTIONS.min_importance_ess_fraction * proposal_count
    )
    points = proposals[context.rng.permutation(np.minimum(indices, proposal_count - 1))]
    return Resample(proposals, weights, points, is_reliable)
