"""Decides, during warm-up, whether chains move in the coordinates of a flow or in those of a Gaussian.

A flow that is fitted to the chains' draws can make a funnel 30 times cheaper, or extrapolate badly and hide a
tail. So it is tried only where the Gaussian's coordinates would take seconds, and kept only if it measures
several times faster.
"""

import math
from typing import NamedTuple

import numpy as np

from fastelbo.approximations.flow.affine_map import Gaussian
from fastelbo.approximations.gaussian.base import Array
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.hmc.coordinates import Coordinates
from fastelbo.refinement.hmc.flow_coordinates import make_flow_coordinates


class Tuning(NamedTuple):
    """Coordinates and a step size, with the cost of one effective draw in gradients of the model."""

    coordinates: Coordinates
    step: float
    cost: float


class FlowTrial:
    """Holds the best Gaussian tuning, for as long as a flow has not proved faster."""

    def __init__(self, context: RefinementContext, gaussian: Gaussian | None) -> None:
        self._context, self._gaussian, self._options = context, gaussian, context.options.flow_trial
        self._fallback: Tuning | None = None
        self._fit_count = 0
        self._is_open = gaussian is not None and gaussian.dim <= self._options.max_dim

    @property
    def is_undecided(self) -> bool:
        """Whether the current flow needs a further window, to be measured or refitted."""
        return self._is_open and self._fit_count > 0

    def propose_tuning(self, current: Tuning, u: Array) -> tuple[Tuning, Array] | None:
        """Given a window's (draws, chains, dim) `u`, return any new tuning, and some of the draws as z."""
        context, options, dim = self._context, self._options, u.shape[2]
        if not self._is_open:
            return None
        if self._fallback is None:
            remaining_cost = current.cost * options.effective_draws * context.step_cost
            if current.cost < options.min_gradients_per_draw or remaining_cost < max(
                options.min_run_cost, options.fit_cost * dim
            ):
                return None
        z = current.coordinates.whitening(u[:: -math.ceil(u.size / dim / options.max_draws)])
        if self._fallback is not None:
            cost = current.cost * (1 + options.step_cost * dim / context.step_cost)
            if self._fit_count >= options.min_fit_count and cost * options.min_speedup < self._fallback.cost:
                self._is_open = False
                return None
            if (
                self._fit_count == options.max_fit_count
                or cost > options.abort_cost_ratio * self._fallback.cost
            ):
                self._is_open = False
                return self._fallback, z
        rows = z.reshape(-1, dim)
        context.spend(len(rows))
        assert self._gaussian is not None
        flow = make_flow_coordinates(self._gaussian, rows, context.target(rows, threads=context.threads)[1])
        if flow is None or not np.isfinite(flow.to_whitened(z[0])).all():
            self._is_open = False
            return None
        self._fallback, self._fit_count = self._fallback or current, self._fit_count + 1
        return Tuning(flow, max(current.step, dim**-0.25 / 2), math.nan), z
