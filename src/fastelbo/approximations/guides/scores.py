"""A guide's discrete sites: their draws, and the score-function gradient that passes through them.

Each site is drawn twice, and each draw is the other's baseline (Kool, van Hoof and Welling, 2019). A
term t of log p - log q then adds (t - t') (grad log q - grad log q') / 2 to the gradient, where log q
covers only the elements that t depends on. That addition is laid out as t is, so a minibatch scales it once.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from fastelbo import distributions as dist
from fastelbo.approximations.guides.draws import NoiseSource
from fastelbo.errors import ModelError
from fastelbo.graph.discrete.element_dependence import (
    MULTIPLE_DEPENDENCE,
    NO_DEPENDENCE,
    find_element_dependence,
)
from fastelbo.graph.discrete.elimination import MAX_TABLE_SIZE, collapse_constant_axes
from fastelbo.graph.discrete.labels import drawn_label
from fastelbo.graph.node import Elementwise, Node, Shape, broadcast, constant
from fastelbo.graph.ops.reductions import sum_to
from fastelbo.graph.ops.views import reshape, take
from fastelbo.graph.tracing import Tracer, to_node
from fastelbo.graph.traversal import transform_graph
from fastelbo.model.primitives import compute_batch_log_prob
from fastelbo.model.sites import Site

# Zero, with a gradient of `weight` in its second input. An infinite weight leaves the value alone.
gradient_surrogate = Elementwise(
    "score",
    lambda weight, x: np.zeros(np.broadcast_shapes(weight.shape, x.shape)),
    lambda g, out, weight, x: (None, g * weight),
    expand=lambda weight, x: broadcast(constant(0.0), np.broadcast_shapes(weight.shape, x.shape)),
)


@dataclass(frozen=True)
class DiscreteDraw:
    """A discrete site's draw, a second and independent one, and log q of the first."""

    name: str
    value: Node
    other: Node
    log_q: Node


def draw_discrete_site(name: str, fn: dist.Distribution, noise: NoiseSource) -> DiscreteDraw:
    """Draw a discrete site. No gradient passes through the values."""
    base = fn
    while isinstance(base, dist.ExpandedDistribution | dist.Independent):
        base = base.base_dist
    value, other = (
        drawn_label(to_node(_compute_quantile(base, noise.standard_normal(fn.shape())))) for _ in range(2)
    )
    return DiscreteDraw(
        name, value, other, to_node(compute_batch_log_prob(fn, fn.support.certify(Tracer(value, int))))
    )


def _compute_quantile(fn: dist.Distribution, normal: Any) -> Any:
    if type(fn) is dist.Bernoulli:
        return special.ndtr(-normal) < fn.probs
    if type(fn) is dist.Categorical:
        return _invert_cumulative_probs(fn.probs, normal)
    if type(fn) is dist.Geometric:
        return np.floor(special.log_ndtr(-normal) / fn._compute_log_probabilities()[1])
    if type(fn) is dist.Poisson:
        return _compute_poisson_quantile(fn, normal)
    if not fn.has_enumerate_support or isinstance(fn, dist.MaskedDistribution):
        raise ModelError(
            f"a guide cannot draw from {type(fn).__name__}. It can draw from Poisson, Geometric, and "
            "unmasked distributions whose elements all have the same finite support"
        )
    low, high = int(np.max(fn.support.lower_bound)), int(np.max(fn.support.upper_bound))
    if (high - low + 1) * normal.size > MAX_TABLE_SIZE:
        raise ModelError(f"its elements have more than {MAX_TABLE_SIZE:,} values in all. Narrow the support")
    return low + _invert_cumulative_probs(
        np.moveaxis(np.exp(fn.log_prob(fn.enumerate_support(False))), 0, -1), normal
    )


def _invert_cumulative_probs(probs: Any, normal: Any) -> Any:
    totals = np.cumsum(probs, axis=-1)
    return np.sum(totals[..., :-1] < special.ndtr(normal)[..., None] * totals[..., -1:], axis=-1)


def _compute_poisson_quantile(fn: dist.Poisson, normal: Any) -> Any:
    """Bisect. The quantile is above the normal one by less than normal**2 / 4 + 3 (Short, 2013)."""
    count = np.maximum(np.floor(fn.rate + normal * np.sqrt(fn.rate)) - 1, 0)
    for step in 16, 8, 4, 2, 1:
        count = count + step * (fn.log_cdf(count + (step - 1)) < special.log_ndtr(normal))
    return count


def make_score_sites(choice: DiscreteDraw, sites: Sequence[Site]) -> list[Site]:
    """Give a site of zeros, which carries the score's gradient, for each that depends on a choice."""
    terms = {site: site.log_prob for site in sites if site.log_prob}
    other_log_q, *others = transform_graph(
        [choice.log_q, *terms.values()], replacements={choice.value: choice.other}
    )
    log_q_difference = choice.log_q - other_log_q
    return [
        replace(
            site,
            log_prob=gradient_surrogate(
                0.5 * (term - other), _sum_over_term_dependencies(log_q_difference, choice.value, term)
            ),
            log_jacobian=None,
        )
        for (site, term), other in zip(terms.items(), others, strict=True)
        if other is not term
    ]


def _sum_over_term_dependencies(log_q_difference: Node, value: Node, term: Node) -> Node:
    """For each element of `term`, sum `log_q_difference` over the fewest axes that cover its dependencies."""
    for rows in _list_coarser_shapes(log_q_difference.shape):
        numbers = np.arange(math.prod(rows)).reshape(rows + (1,) * (value.ndim - log_q_difference.ndim))
        (found,) = find_element_dependence([term], value, numbers)
        if not (found == MULTIPLE_DEPENDENCE).any():
            break
    found, sums = (
        collapse_constant_axes(np.where(found == NO_DEPENDENCE, 0, found)),
        sum_to(log_q_difference, rows),
    )
    if np.array_equal(found.ravel(), numbers.ravel()):
        return reshape(sums, found.shape)
    return take(reshape(sums, (sums.size,)), found)


def _list_coarser_shapes(shape: Shape) -> list[Shape]:
    return sorted(itertools.product(*({n, 1} for n in shape)), key=lambda rows: (-math.prod(rows), rows))
