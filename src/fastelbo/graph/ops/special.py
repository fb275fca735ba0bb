"""The special functions: those of `scipy.special` that can be traced, and stable forms for densities."""

from collections.abc import Callable

import numpy as np
from scipy import special

from fastelbo.graph.node import Node, is_literal, negative, subtract
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.special_bessel import i0, i0e, i1, i1e, log_i0
from fastelbo.graph.ops.special_definitions import define_expanded_op
from fastelbo.graph.ops.special_gamma import (
    betaln,
    digamma,
    gamma,
    gammaln,
    log_beta,
    stirling_error,
    trigamma,
)
from fastelbo.graph.ops.special_incomplete import (
    log_betainc,
    log_betaincc,
    log_gammainc,
    log_gammaincc,
    log_stdtr,
)
from fastelbo.graph.ops.special_normal import (
    erf,
    erfc,
    erfcx,
    erfinv,
    log_ndtr,
    log_ndtr_difference,
    ndtr,
    ndtri,
)
from fastelbo.graph.ops.special_shifted import log_rising
from fastelbo.graph.rewrites.identities import register_identity

__all__ = [
    "UFUNCS", "betainc", "betaincc", "betaln", "digamma", "erf", "erfc", "erfcx", "erfinv", "gamma",
    "gammainc", "gammaincc", "gammaln", "i0", "i0e", "i1", "i1e", "log_beta", "log_betainc", "log_betaincc",
    "log_gammainc", "log_gammaincc", "log_ndtr", "log_ndtr_difference", "log_rising",
    "log_stdtr", "ndtr", "ndtri", "stdtr", "stirling_error", "trigamma",
]  # fmt: skip


gammainc = define_expanded_op("gammainc", special.gammainc, lambda a, x: ew.exp(log_gammainc(a, x)))
gammaincc = define_expanded_op("gammaincc", special.gammaincc, lambda a, x: ew.exp(log_gammaincc(a, x)))
betainc = define_expanded_op("betainc", special.betainc, lambda a, b, x: ew.exp(log_betainc(a, b, x)))
betaincc = define_expanded_op("betaincc", special.betaincc, lambda a, b, x: ew.exp(log_betaincc(a, b, x)))
stdtr = define_expanded_op("stdtr", special.stdtr, lambda df, t: ew.exp(log_stdtr(df, t)))

UFUNCS: dict[np.ufunc, Callable[..., Node]] = {
    getattr(special, op.name): op
    for op in (
        *(gamma, gammaln, digamma, betaln),
        *(erf, erfc, erfcx, erfinv, ndtr, log_ndtr, ndtri),
        *(i0, i0e, i1, i1e),
        *(gammainc, gammaincc, betainc, betaincc, stdtr),
    )
}

# Users write log(ndtr(x)) and 1 - gammainc(a, x), which underflow or cancel in the tails.
_LOGARITHMS: dict[object, Callable[..., Node]] = {
    ndtr: log_ndtr,
    erfc: lambda x: log_ndtr(-np.sqrt(2) * x) + np.log(2),
    i0: log_i0,
    gammainc: log_gammainc,
    gammaincc: log_gammaincc,
    betainc: log_betainc,
    betaincc: log_betaincc,
    stdtr: log_stdtr,
}
_COMPLEMENTS: dict[object, Callable[..., Node]] = {
    ndtr: lambda x: ndtr(-x),
    gammainc: gammaincc,
    gammaincc: gammainc,
    betainc: betaincc,
    betaincc: betainc,
    stdtr: lambda df, t: stdtr(df, -t),
}


@register_identity(ew.log)
def _rewrite_log(x: Node) -> Node | None:
    if x.op is subtract and all(term.op is ndtr for term in x.inputs):  # an ordered probit
        return log_ndtr_difference(x.inputs[1].inputs[0], x.inputs[0].inputs[0])
    return _LOGARITHMS[x.op](*x.inputs) if x.op in _LOGARITHMS else None


@register_identity(subtract)
def _rewrite_complement(x: Node, y: Node) -> Node | None:
    return _COMPLEMENTS[y.op](*y.inputs) if is_literal(x, 1) and y.op in _COMPLEMENTS else None


@register_identity(ew.log1p)
def _rewrite_log_complement(x: Node) -> Node | None:
    if x.op is negative and x.inputs[0].op in _COMPLEMENTS:
        return ew.log(1 - x.inputs[0])
    return None
