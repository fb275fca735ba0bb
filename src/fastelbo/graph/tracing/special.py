"""Elementwise functions of scipy.special on traced values."""

import math
from typing import Any

import numpy as np
from scipy import special

from fastelbo.graph.node import Node
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.special import UFUNCS as SPECIAL_OPS
from fastelbo.graph.tracing.conversion import as_array
from fastelbo.graph.tracing.tracer import UFUNCS, register_function

_gammaln, _gammainc, _gammaincc = (
    SPECIAL_OPS[f] for f in (special.gammaln, special.gammainc, special.gammaincc)
)

# Below this, the closed forms' derivatives cancel, and five terms of a series are exact to rounding.
_SERIES_THRESHOLD = 1e-3


def _logit(p: Node) -> Node:
    return p.inputs[0] if p.op is ew.expit else ew.log(p) - ew.log1p(-p)


def _exprel(x: Node) -> Node:
    """expm1(x) / x."""
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120)))
    return ew.where(ew.less(ew.absolute(x), _SERIES_THRESHOLD), series, ew.expm1(x) / x)


def _compute_boxcox_from_log(log_x: Node, power: Node) -> Node:
    product = power * log_x
    near_zero = ew.where(ew.equal(ew.absolute(log_x), math.inf), log_x, log_x * _exprel(product))
    return ew.where(ew.less(_SERIES_THRESHOLD, ew.absolute(product)), ew.expm1(product) / power, near_zero)


def _compute_log_inv_boxcox(y: Node, power: Node) -> Node:
    x = power * y
    series = y * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x / 5))))
    return ew.where(ew.less(ew.absolute(x), _SERIES_THRESHOLD), series, ew.log1p(x) / power)


def _compute_gamma_sign(x: Node) -> Node:
    return ew.where(ew.less(x, 0), 1 - 2 * ew.remainder(ew.floor(x), 2), 1)


def _beta(a: Node, b: Node) -> Node:
    sign = _compute_gamma_sign(a) * _compute_gamma_sign(b) * _compute_gamma_sign(a + b)
    magnitude = ew.exp(SPECIAL_OPS[special.betaln](a, b))
    return ew.where(ew.less(magnitude, math.inf), sign, 1) * magnitude


def _require_nonnegative(x: Node) -> Node:
    return ew.where(ew.less(x, 0), math.nan, x)


def _binom(n: Node, k: Node) -> Node:
    total, first, second = n + 1, k + 1, n - k + 1
    sign = _compute_gamma_sign(total) * _compute_gamma_sign(first) * _compute_gamma_sign(second)
    is_pole = ew.less(n, 0) * ew.equal(n, ew.floor(n))
    return ew.where(is_pole, math.nan, sign * ew.exp(_gammaln(total) - _gammaln(first) - _gammaln(second)))


def _rel_entr(x: Node, y: Node) -> Node:
    return ew.where(ew.less(ew.minimum(x, y), 0), math.inf, ew.weighted(x, ew.log(x / ew.absolute(y))))


def _huber(delta: Node, r: Node) -> Node:
    loss = ew.where(ew.less(delta, ew.absolute(r)), delta * (ew.absolute(r) - 0.5 * delta), 0.5 * r * r)
    return ew.where(ew.less(delta, 0), math.inf, loss)


UFUNCS.update(SPECIAL_OPS)
UFUNCS.update(
    {
        special.expit: ew.expit,
        special.logit: _logit,
        special.log_expit: lambda x: -ew.softplus(-x),
        special.xlogy: lambda x, y: ew.weighted(x, ew.log(y)),
        special.xlog1py: lambda x, y: ew.weighted(x, ew.log1p(y)),
        special.entr: lambda x: ew.where(ew.less(x, 0), -math.inf, -ew.weighted(x, ew.log(x))),
        special.rel_entr: _rel_entr,
        special.kl_div: lambda x, y: _rel_entr(x, y) - x + y,
        special.huber: _huber,
        special.beta: _beta,
        special.loggamma: lambda x: ew.where(ew.less(x, 0), math.nan, _gammaln(x)),
        special.binom: _binom,
        special.erfcinv: lambda x: -SPECIAL_OPS[special.ndtri](0.5 * x) / math.sqrt(2),
        special.chdtr: lambda df, x: _gammainc(0.5 * df, 0.5 * x),
        special.chdtrc: lambda df, x: _gammaincc(0.5 * df, 0.5 * x),
        special.gdtr: lambda rate, shape, x: _gammainc(shape, rate * _require_nonnegative(x)),
        special.gdtrc: lambda rate, shape, x: _gammaincc(shape, rate * _require_nonnegative(x)),
        special.pdtr: lambda k, rate: _gammaincc(ew.floor(_require_nonnegative(k)) + 1, rate),
        special.pdtrc: lambda k, rate: _gammainc(ew.floor(_require_nonnegative(k)) + 1, rate),
        special.exprel: _exprel,
        special.boxcox: lambda x, power: _compute_boxcox_from_log(ew.log(x), power),
        special.boxcox1p: lambda x, power: _compute_boxcox_from_log(ew.log1p(x), power),
        special.inv_boxcox: lambda y, power: ew.exp(_compute_log_inv_boxcox(y, power)),
        special.inv_boxcox1p: lambda y, power: ew.expm1(_compute_log_inv_boxcox(y, power)),
        special.log1p: ew.log1p,
        special.expm1: ew.expm1,
        special.exp2: lambda x: ew.power(2, x),
        special.exp10: lambda x: ew.power(10, x),
        special.cbrt: ew.cbrt,
    }
)


@register_function(special.multigammaln)
def _multigammaln(a: Any, d: int) -> Any:
    return d * (d - 1) / 4 * math.log(math.pi) + special.gammaln(a[..., None] - np.arange(d) / 2).sum(-1)


@register_function(special.comb)
def _comb(N: Any, k: Any) -> Any:
    N, k = as_array(N), as_array(k)
    return np.where((k < 0) | (k > N), 0.0, special.binom(N, k))


register_function(special.factorial)(lambda n: np.where(n < 0, 0.0, special.gamma(n + 1)))
register_function(np.i0)(special.i0)
