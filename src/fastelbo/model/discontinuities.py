"""Finds the latents in which a log density jumps.

The graph shows which latents reach a comparison or a rounding, but a hinge or a Huber loss has those too. So
a segment along each such site is subdivided, again and again, where the change of the density differs most
from the integral of its gradient. That difference vanishes with the length, except across a jump.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fastelbo.distributions import mixtures
from fastelbo.graph.node import Node
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model.parameters import list_traced_parameters
from fastelbo.model.sites import Site

type BatchEvaluator = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]

_STEP_OPS = (ew.less, ew.less_equal, ew.sign, ew.floor, ew.ceil, ew.rint, ew.trunc, ew.remainder, ew.arctan2)


@dataclass(frozen=True)
class JumpOptions:
    segment_count: int = 12
    interval_count: int = 16  # in each subdivision
    level_count: int = 8
    max_slope_fraction: float = 0.01  # of a jump, that the gradient may explain; more indicates a pole
    # The absolute and relative sizes below which a jump is rounding error.
    traced_tolerances: tuple[float, float] = (1e-5, 1e-9)
    opaque_tolerances: tuple[float, float] = (0.1, 1e-5)  # for float32, and for adaptive solvers
    max_point_elements: int = 1 << 22


OPTIONS = JumpOptions()


def list_jump_candidates(sites: Sequence[Site]) -> list[Site]:
    """Return the latent sites that reach a step function, other than in the library's own densities."""
    roots: list[Node] = []
    for site in sites:
        module = type(site.base_distribution).__module__
        # A mixture jumps at the boundary of one component's support.
        if module.startswith("fastelbo.distributions.") and module != mixtures.__name__:
            roots += [site.value, *list_traced_parameters(site.distribution)]
        elif site.log_prob is not None:
            roots.append(site.log_prob)
    inputs = set(sort_topologically(list(filter(_has_step, sort_topologically(roots)))))
    return [site for site in sites if site.unconstrained in inputs and site.value.size]


def _has_step(node: Node) -> bool:
    if isinstance(node.op, Loop):
        return node.varies and any(map(_has_step, sort_topologically(node.op.body)))
    return node.varies and node.op in _STEP_OPS


@np.errstate(all="ignore")
def has_jump(
    evaluate: BatchEvaluator, starts: np.ndarray, offsets: np.ndarray, tolerances: tuple[float, float]
) -> bool:
    """Whether the density has a finite jump between any of the (n, dim) `starts` and `starts + offsets`."""
    count, (absolute, relative) = OPTIONS.interval_count, tolerances
    for _ in range(OPTIONS.level_count):
        offsets, rows = offsets / count, np.arange(len(starts))
        z = starts[:, None] + np.arange(count + 1)[:, None] * offsets[:, None]
        values, gradients = evaluate(z.reshape(-1, z.shape[2]))
        assert gradients is not None
        values, slopes = (
            values.reshape(z.shape[:2]),
            np.einsum("nkd,nd->nk", gradients.reshape(z.shape), offsets),
        )
        residuals = np.diff(values) - (slopes[:, 1:] + slopes[:, :-1]) / 2
        residuals[~np.isfinite(residuals)] = 0
        # The error of the trapezoidal rule varies smoothly, so a running median removes it.
        padded = np.pad(residuals, [(0, 0), (1, 1)], mode="reflect")
        outliers = np.abs(residuals - np.median([padded[:, :-2], residuals, padded[:, 2:]], axis=0))
        is_large = np.abs(residuals) > absolute + relative * np.abs(values[:, 1:])
        best = np.where(is_large, outliers + np.minimum(np.abs(residuals), absolute), -1).argmax(axis=1)
        if not (is_kept := is_large[rows, best]).any():
            return False
        rows, best = rows[is_kept], best[is_kept]
        starts, offsets = z[rows, best], offsets[rows]
    steepest = np.maximum(np.abs(slopes[rows, best]), np.abs(slopes[rows, best + 1]))
    return bool((steepest < OPTIONS.max_slope_fraction * np.abs(residuals[rows, best])).any())
