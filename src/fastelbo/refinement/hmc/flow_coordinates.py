"""Coordinates in which a `Flow` is a standard normal, and their construction from the chains' draws."""

import numpy as np

from fastelbo._native.flow import ComposedWhitening
from fastelbo.approximations.flow import Flow
from fastelbo.approximations.flow.affine_map import AffineMap, Gaussian, make_ordered_gaussian
from fastelbo.approximations.gaussian import FullRank, MeanField
from fastelbo.approximations.gaussian.base import LOG_2PI, Array
from fastelbo.fitting.flow.graph import order_coordinates
from fastelbo.fitting.flow.options import GRAPH_OPTIONS, REGRESSION_OPTIONS
from fastelbo.fitting.flow.regression import regress_flow
from fastelbo.refinement.hmc.coordinates import AffineTransform, Coordinates, make_coordinates


class FlowCoordinates(Coordinates):
    """The flow's noise is `inner.whitening(u)`. Adaptation changes only that affine map."""

    def __init__(self, flow: Flow, inner: Coordinates | None = None) -> None:
        if inner is None:
            zeros, is_dense = np.zeros(flow.dim), flow.dim <= GRAPH_OPTIONS.always_dense_dim
            inner = make_coordinates(
                FullRank(zeros, np.eye(flow.dim)) if is_dense else MeanField(zeros, zeros + 1)
            )
        self.flow, self._inner = flow, inner
        self.whitening = ComposedWhitening(flow._whitening, inner.whitening)
        self.log_peak = flow._log_peak + inner.log_peak + 0.5 * flow.dim * LOG_2PI

    def adapt(self, u: Array, gradients: Array) -> tuple[FlowCoordinates, AffineTransform]:
        inner, transform = self._inner.adapt(u, gradients)
        return FlowCoordinates(self.flow, inner), transform

    def to_whitened(self, z: Array) -> Array:
        return self._inner.to_whitened(self.flow._invert(z)[0])


def make_flow_coordinates(q: Gaussian, z: Array, gradients: Array) -> FlowCoordinates | None:
    """Fit coordinates to (n, dim) draws of the posterior and the gradients of log p at them.

    Return None if the draws show nothing that an affine map cannot correct. No gradient is evaluated.
    """
    kept = np.linspace(0, len(z) - 1, min(len(z), REGRESSION_OPTIONS.max_draws)).astype(np.intp)
    z, gradients = z[kept], gradients[kept]
    affine = AffineMap(q)
    order = order_coordinates(affine, z, gradients, GRAPH_OPTIONS)
    if isinstance(q, FullRank):
        q = make_ordered_gaussian(q.loc, q.scale_tril, order)
    flow = regress_flow(q, order, z, gradients)
    if not flow.parents.size and not np.ptp(flow.log_slopes, axis=1).any():
        return None
    coordinates = FlowCoordinates(flow)
    u = coordinates.to_whitened(z)
    return coordinates.adapt(u, coordinates.whitening.transform(u, gradients)[2])[0]
