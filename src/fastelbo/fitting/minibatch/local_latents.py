"""Gaussian draws of the latents that belong to one row each, or are too many for a dense covariance.

Such a latent is loc + scale * (noise + coupling @ shared noise). The coupling correlates it with the few
shared latents, whose variances would otherwise be underestimated.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fastelbo.approximations.gaussian import SparsePrecision
from fastelbo.approximations.gaussian.base import LOG_2PI
from fastelbo.fitting.minibatch.subsampling import Minibatch
from fastelbo.graph.node import Node, constant, placeholder
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import contract, sum_all
from fastelbo.graph.ops.views import reshape


def build_negative_log_q(draw: Node, gradient: Node, noise: Node, log_scale: Node) -> Node:
    """-log q, whose gradient follows only the draw, where it is `gradient` (sticking the landing)."""
    fixed = ew.stop_gradient(sum_all(log_scale + 0.5 * ew.square(noise) + 0.5 * LOG_2PI))
    return fixed + sum_all(ew.stop_gradient(gradient) * (draw - ew.stop_gradient(draw)))


def draw_independent_normal(loc: Node, log_scale: Node, noise: Node) -> tuple[Node, Node]:
    """Give a draw and its -log q."""
    scale = ew.exp(log_scale)
    draw = loc + scale * noise
    return draw, build_negative_log_q(draw, noise / scale, noise, log_scale)


class LocalLatent:
    """The `inputs` of one latent's q for all rows, and its `draw` on a batch.

    `entropy` is -log q and `gradient` its gradient in the shared noise, both scaled up to all rows.
    """

    def __init__(self, batch: Minibatch, latent: Node, shared_noise: Node | None) -> None:
        by_row = latent in batch.local

        def declare_input(name: str, extra_axes: tuple[int, ...] = ()) -> Node:
            if by_row:
                return batch.add_local(name, latent, extra_axes)
            return placeholder(name, latent.shape + extra_axes)

        self.noise, self.inputs = declare_input("noise"), [declare_input("loc"), declare_input("log_scale")]
        noise, loc, log_scale = (batch.local.get(x, x) for x in (self.noise, *self.inputs))
        weight = batch.length / batch.shard_size if by_row else 1
        self.gradient = constant(0.0)
        if shared_noise is not None:
            self.inputs.append(declare_input("coupling", shared_noise.shape))
            coupling = batch.local.get(self.inputs[-1], self.inputs[-1])
            loc += ew.exp(log_scale) * reshape(contract(coupling, shared_noise, [-1]), loc.shape)
            summed = contract(coupling, reshape(noise, (*noise.shape, 1)), range(noise.ndim))
            self.gradient = -weight * reshape(summed, shared_noise.shape)
        self.draw, entropy = draw_independent_normal(loc, log_scale, noise)
        self.entropy = weight * entropy


def build_arrowhead_precision(
    loc: np.ndarray,
    basis: np.ndarray,
    shared: np.ndarray,
    local: Sequence[tuple[np.ndarray, LocalLatent]],
    values: Mapping[Node, np.ndarray],
) -> SparsePrecision:
    """Give the joint q. `shared`, and the array beside each local latent, hold their coordinates."""
    dim, inverse = len(shared), np.linalg.inv(basis)
    rows, columns = np.tril_indices(dim)
    entries, indices, widths = [inverse[rows, columns]], [shared[columns]], [np.arange(1, dim + 1)]
    for own, latent in local:
        _, log_scale, coupling = (values[x] for x in latent.inputs)
        entries.append(
            np.column_stack([-coupling.reshape(-1, dim) @ inverse, np.exp(-log_scale.ravel())]).ravel()
        )
        indices.append(np.column_stack([np.broadcast_to(shared, (len(own), dim)), own]).ravel())
        widths.append(np.full(len(own), dim + 1))
    starts = np.concatenate([[0], *widths]).cumsum()
    return SparsePrecision(loc, np.concatenate(entries), starts, np.concatenate(indices))
