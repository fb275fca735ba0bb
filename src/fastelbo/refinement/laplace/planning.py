"""Decides whether nested Laplace importance sampling applies to a model, and what it would cost."""

import math
from dataclasses import dataclass

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.laplace.hessian_layout import HessianLayout, build_hessian_layout
from fastelbo.refinement.laplace.options import OPTIONS
from fastelbo.refinement.laplace.scale_proposal import ScaleProposal, make_initial_proposal
from fastelbo.refinement.laplace.scale_selection import find_heavy_tails, select_scales

DEFAULT_DRAW_COUNT = 4096
# Costs, in the units of `Density._gradient_cost`.
_MULTIPLICATION_COST = 0.1
_ENTRY_COST = 8  # forming one entry of the Hessian, and the solves of one Newton step
_COORDINATE_COST = 4  # moving and storing one coordinate of one point
_NON_GAUSSIAN_ITERATIONS = 3


@dataclass(frozen=True)
class LaplacePlan:
    """Work is in gradient equivalents: multiples of the cost of one of the model's gradients."""

    scale_indices: list[int]
    layout: HessianLayout
    mean: Array
    proposal: ScaleProposal
    variance: float  # of the log weights within a node
    gradient_cost: float

    @property
    def min_node_ess(self) -> int:
        return OPTIONS.min_node_ess + OPTIONS.min_node_ess_per_scale * len(self.scale_indices)

    @property
    def expected_node_count(self) -> float:
        return self.min_node_ess / OPTIONS.expected_efficiency

    @property
    def factorisation_gradients(self) -> float:
        """The work of one factorisation, without the gradients that give its matrix."""
        cost = _MULTIPLICATION_COST * self.layout.count_multiplications()
        return (cost + _ENTRY_COST * len(self.layout.columns)) / self.gradient_cost

    @property
    def expected_gradients(self) -> int:
        """The expected work of `sample_nested_laplace` for the default number of draws."""
        iterations = 1 if self.variance < OPTIONS.selection.gaussian_variance else _NON_GAUSSIAN_ITERATIONS
        node_work = iterations * (self.layout.colour_count + 2 + self.factorisation_gradients)
        return round(self.expected_node_count * (node_work + 2 * self.count_pairs(DEFAULT_DRAW_COUNT)))

    @property
    def node_cost(self) -> float:
        return self.gradient_cost * self.expected_gradients / self.expected_node_count

    def count_pairs(self, draw_count: int) -> int:
        """Return the number of antithetic pairs for each node that give `draw_count` effective draws."""
        # The noise's mean and the antithetic pairs remove most of `variance`.
        return math.ceil(0.5 * draw_count * math.exp(0.25 * self.variance) / self.min_node_ess)


def plan_nested_laplace(context: RefinementContext, q: Family) -> LaplacePlan | None:
    """Find the scales and the Hessian's pattern near the Gaussian `q`; None if the method does not apply."""
    if q.dim < 2:
        return None
    mean = q.mean
    offsets = q.sample(OPTIONS.selection.draw_count, seed=context.rng) - mean
    with np.errstate(all="ignore"):
        if (selection := select_scales(context, mean, offsets)) is None:
            return None
        indices = selection.indices
        conditional_sds = 1 / selection.gradients.std(axis=0)
        conditional_sds[indices] = 1
        if not np.all((conditional_sds > 0) & (conditional_sds < np.inf)):
            return None
        if selection.variance > OPTIONS.selection.gaussian_variance:
            latents = np.delete(np.arange(q.dim), indices)
            indices = indices + find_heavy_tails(context, mean, latents, conditional_sds)
            if len(indices) > min(OPTIONS.selection.max_scale_count, q.dim - 1):
                return None
        # Entries such as those of a product of two latents can vanish at the mean, but not at a draw.
        latents = np.delete(np.arange(q.dim), indices)
        layout = build_hessian_layout(context, mean + 0.5 * offsets[0], latents, conditional_sds)
    if layout is None:
        return None
    proposal = make_initial_proposal((mean + offsets)[:, indices])
    gradient_cost = context.model._gradient_cost + _COORDINATE_COST * q.dim
    return LaplacePlan(indices, layout, mean, proposal, selection.variance, gradient_cost)
