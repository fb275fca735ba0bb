"""Sums of shape parameters that are written as fractions of one concentration.

Regressions write Beta(p * c, (1 - p) * c) and Dirichlet(softmax(x) * c). Matching the sum to c
saves one log-gamma evaluation per row.
"""

import itertools

import numpy as np

from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.graph.node import Node, divide, multiply, subtract, unbroadcast
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import logsumexp_over, sum_over
from fastelbo.graph.tracing import Tracer


def _list_factor_pairs(x: Node) -> list[tuple[Node, ...]]:
    return [x.inputs, x.inputs[::-1]] if x.op is multiply else []


def _match_total(part: Node, rest: Node) -> Node | None:
    if rest.op is subtract and rest.inputs[1] is part:
        return rest.inputs[0]
    for (p, scale), (q, other) in itertools.product(_list_factor_pairs(part), _list_factor_pairs(rest)):
        if scale is other and p.varies and 1 - p is q:
            return scale
    return None


def sum_concentration_pair(a: Array, b: Array) -> Array:
    """Return a + b, in a shape that broadcasts to theirs."""
    if is_traced(a) and is_traced(b):
        x, y = unbroadcast(a.node), unbroadcast(b.node)
        if whole := _match_total(x, y) or _match_total(y, x):
            return Tracer(whole)
    return a + b


def _is_softmax(p: Node) -> bool:
    if p.op is divide:
        return p.inputs[1] is sum_over(p.inputs[0], [-1])
    if p.op is ew.exp and p.inputs[0].op is subtract:
        logits, normaliser = p.inputs[0].inputs
        return normaliser is logsumexp_over(logits, [-1])
    return False


def sum_concentrations(a: Array) -> Array:
    """Return the sum along the last axis, which stays, in a shape that broadcasts to the sum's."""
    for p, scale in _list_factor_pairs(a.node) if is_traced(a) else ():
        if p.shape[-1:] == a.shape[-1:] != (1,) and scale.shape[-1:] in ((), (1,)) and _is_softmax(p):
            return np.atleast_1d(Tracer(scale))
    return np.sum(a, axis=-1, keepdims=True)
