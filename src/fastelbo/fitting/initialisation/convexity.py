"""Properties of a log density that follow from its graph, and decide how far the search for optima goes.

If a log density is concave, as in logistic and Poisson regression, so is a Gaussian's ELBO in its location
and Cholesky factor, and all starts reach one optimum. The proof follows the rules of disciplined convex
programming. An op that has no rule gives an unknown convexity.
"""

import enum
import weakref
from typing import NamedTuple

from fastelbo.fitting.initialisation.nonlinearity import LOG_SUM_EXP, is_nonlinear_regression
from fastelbo.graph import node as arithmetic
from fastelbo.graph.node import Input, Node, View, get_constant_value
from fastelbo.graph.ops import elementwise
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.ops.reductions import Contract, Sum
from fastelbo.graph.ops.views import Pad, Scatter
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import Density, Model


class DensityProperties(NamedTuple):
    """`is_log_concave` is true only if proved. `may_be_mixture` says that it may sum over components.

    `is_nonlinear_regression` says that it fits a curve to data, and is None if the graph leaves that open.
    """

    is_log_concave: bool
    may_be_mixture: bool
    is_nonlinear_regression: bool | None


class Convexity(enum.Flag):
    """The curvature of a node as a function of the latents."""

    AFFINE = 0
    CONVEX = 1
    CONCAVE = 2
    UNKNOWN = CONVEX | CONCAVE


_MIRRORED = {Convexity.CONVEX: Convexity.CONCAVE, Convexity.CONCAVE: Convexity.CONVEX}
_CONVEX = (elementwise.square, elementwise.absolute, elementwise.exp, elementwise.softplus)
_cache: weakref.WeakKeyDictionary[Node, DensityProperties] = weakref.WeakKeyDictionary()


def analyse_density(model: Density) -> DensityProperties:
    """Analyse the graph. Nothing is known of a density without one."""
    if not isinstance(model, Model):
        return DensityProperties(is_log_concave=False, may_be_mixture=False, is_nonlinear_regression=None)
    if model.graph not in _cache:
        convexities: dict[Node, Convexity] = {}
        for node in sort_topologically([model.graph]):
            convexities[node] = _infer_convexity(node, [convexities[x] for x in node.inputs])
        may_be_mixture = any(x.op in LOG_SUM_EXP or isinstance(x.op, Loop) for x in convexities)
        _cache[model.graph] = DensityProperties(
            Convexity.CONVEX not in convexities[model.graph],
            may_be_mixture,
            is_nonlinear_regression(model, list(convexities)),
        )
    return _cache[model.graph]


def _infer_convexity(node: Node, inputs: list[Convexity]) -> Convexity:
    op, varying = node.op, [x.varies for x in node.inputs]
    if not node.varies or isinstance(op, Input):
        return Convexity.AFFINE
    if op is arithmetic.add:
        return inputs[0] | inputs[1]
    if op is arithmetic.subtract:
        return inputs[0] | _negate_convexity(inputs[1])
    if op is arithmetic.negative:
        return _negate_convexity(inputs[0])
    if op in _CONVEX and inputs[0] is Convexity.AFFINE:
        return Convexity.CONVEX
    if isinstance(op, View | Sum | Pad | Scatter) and not any(varying[1:]):
        return inputs[0]
    is_product = op is arithmetic.multiply or isinstance(op, Contract)
    if varying == [True, False] and (is_product or op is arithmetic.divide):
        return _scale_convexity(inputs[0], node.inputs[1])
    if varying == [False, True] and is_product:
        return _scale_convexity(inputs[1], node.inputs[0])
    return Convexity.UNKNOWN


def _negate_convexity(convexity: Convexity) -> Convexity:
    return _MIRRORED.get(convexity, convexity)


def _scale_convexity(convexity: Convexity, factor: Node) -> Convexity:
    if convexity is Convexity.AFFINE:
        return convexity
    values = get_constant_value(factor)
    if values is None:
        return Convexity.UNKNOWN
    return (
        convexity
        if values.min() >= 0
        else _negate_convexity(convexity)
        if values.max() <= 0
        else Convexity.UNKNOWN
    )
