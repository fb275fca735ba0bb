"""Nested Laplace importance sampling as a correction: when it is worth trying, and its error bounds."""

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.correction.options import OPTIONS
from fastelbo.correction.quantile_error import diagnose_clustered_draws
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.laplace import LaplaceSample, plan_nested_laplace, sample_nested_laplace
from fastelbo.results.correction import MAX_QUANTILE_ERROR, SiteDiagnostics


def draw_by_nested_laplace(context: RefinementContext, start: Family) -> LaplaceSample | None:
    """Return None if the method does not apply near `start`, is slower than chains, or fails."""
    max_kept_draws = OPTIONS.max_kept_elements // start.dim
    # A failure must leave most of the budget to the chains.
    max_steps = min(OPTIONS.max_laplace_steps, context.remaining_gradients / 2)
    if min(max_kept_draws, max_steps) < 2 * OPTIONS.draw_count:
        return None
    if (plan := plan_nested_laplace(context, start)) is None:
        return None
    steps_per_gradient = min(plan.gradient_cost / context.step_cost, 1)
    max_gradients = min(max_steps / steps_per_gradient, OPTIONS.max_laplace_overrun * plan.expected_gradients)
    # The context's own budget counts leapfrog steps, which can cost far more than these gradients.
    budget, start_count = context.max_gradients, context.gradient_count
    context.max_gradients += 2 * max_gradients
    try:
        max_gradients = min(max_gradients, context.remaining_gradients / 2)
        if plan.expected_gradients > max_gradients:
            return None
        return sample_nested_laplace(context, plan, OPTIONS.draw_count, max_gradients, max_kept_draws)
    finally:
        saved_steps = (context.gradient_count - start_count) * (1 - steps_per_gradient)
        context.max_gradients = budget + round(saved_steps)


def correct_by_nested_laplace(
    context: RefinementContext, q: Family, start: Family
) -> tuple[Array, SiteDiagnostics] | None:
    """Return (1, draws, dim) points and their diagnostics against `q`, or None as above."""
    if (sample := draw_by_nested_laplace(context, start)) is None:
        return None
    diagnostics = diagnose_clustered_draws(sample.z, sample.node_indices, sample.neighbour_indices, q)
    return (sample.z[np.newaxis], diagnostics) if diagnostics.error.max() <= MAX_QUANTILE_ERROR else None
