"""Log gammas for densities, at the cost of one logarithm for a value and its gradient.

Every argument a is shifted to A = a + 8, where a few terms of Stirling's series are enough:

    gammaln(a) = (a - 1/2) log(A) - A + log(2 pi) / 2 + series(A) - log(steps(a)),

where steps(a) = a (a + 1) ... (a + 7) / A**8. There is no branch, the gradient reuses the factors of
`steps`, and a kernel sums the logs of `steps` as one running product. The terms that grow with a are
cancelled analytically. What is left has an absolute error near 1e-14, which is all that a density
needs; `special_gamma` has the slower functions with small relative errors.
"""

import sys

from fastelbo.graph.node import Adjoints, Node, define_composite_op, is_literal
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.special_definitions import build_polynomial, intern_scalar
from fastelbo.graph.ops.special_gamma import HALF_LOG_TWO_PI, STIRLING_DERIVATIVE_SERIES, STIRLING_SERIES
from fastelbo.graph.rewrites.identities import register_identity

SHIFT = 8.0
# From 8 up, the next term of the series and of its derivative is under 2e-15.
_SERIES_TERM_COUNT = 7


def shift_argument(a: Node) -> Node:
    return a + intern_scalar(SHIFT)


class _StirlingTerms:
    """The small parts of gammaln(a) and digamma(a). Nodes are interned, so equal a's share them."""

    def __init__(self, a: Node) -> None:
        self.inverse = u = 1 / shift_argument(a)
        self._square = u * u
        # Over A**2, the factors (a + k) (a + 7 - k) are t, t + 6 u**2, t + 10 u**2 and t + 12 u**2.
        self._first, self._last = a * u, 1 - u
        t = self._first * self._last
        self._pairs = [t, *(t + intern_scalar(k) * self._square for k in (6.0, 10.0, 12.0))]
        self._halves = self._pairs[0] * self._pairs[1], self._pairs[2] * self._pairs[3]
        self.steps = self._halves[0] * self._halves[1]

    @property
    def series(self) -> Node:
        return self.inverse * build_polynomial(self._square, STIRLING_SERIES[:_SERIES_TERM_COUNT])

    @property
    def log_minus_digamma(self) -> Node:
        """log(A) - digamma(a)."""
        (p, q, r, s), (low, high), u = self._pairs, self._halves, self.inverse
        reciprocals = (self._first + self._last) * ((p + q) * high + (r + s) * low) / self.steps
        return u * (
            reciprocals
            + (0.5 + u * build_polynomial(self._square, STIRLING_DERIVATIVE_SERIES[:_SERIES_TERM_COUNT]))
        )


def _build_log_growth(a: Node, n: Node) -> Node:
    return ew.log1p(n / shift_argument(a))


def _build_log_rising(a: Node, n: Node) -> Node:
    start, end = _StirlingTerms(a), _StirlingTerms(a + n)
    leading = n * (ew.log(shift_argument(a + n)) - 1) + (a - 0.5) * _build_log_growth(a, n)
    return leading + (end.series - start.series) - ew.log(end.steps / start.steps)


def _differentiate_log_rising(g: Node, out: Node, a: Node, n: Node) -> Adjoints:
    start, end = _StirlingTerms(a), _StirlingTerms(a + n)
    return g * (_build_log_growth(a, n) + (start.log_minus_digamma - end.log_minus_digamma)), g * (
        ew.log(shift_argument(a + n)) - end.log_minus_digamma
    )


# gammaln(a + n) - gammaln(a), for a > 0 and n >= 0
log_rising = define_composite_op("log_rising", _build_log_rising, _differentiate_log_rising)


@register_identity(log_rising)
def _simplify_log_rising(a: Node, n: Node) -> Node | None:
    return n if is_literal(n, 0) else None


def _build_gamma_log_reference(a: Node) -> Node:
    parts = _StirlingTerms(a)
    return (
        ew.log(parts.steps)
        - 0.5 * ew.log(shift_argument(a))
        - (parts.series + intern_scalar(HALF_LOG_TWO_PI))
    )


def _differentiate_gamma_log_reference(g: Node, out: Node, a: Node) -> Adjoints:
    parts = _StirlingTerms(a)
    return (g * (parts.log_minus_digamma - intern_scalar(SHIFT + 1) * parts.inverse),)


# The log density of Gamma(a, 1) at A
gamma_log_reference = define_composite_op(
    "gamma_height", _build_gamma_log_reference, _differentiate_gamma_log_reference
)


def _differentiate_gamma_log_ratio(
    g: Node, out: Node, a: Node, log_x: Node, offset: Node, excess: Node
) -> Adjoints:
    mode_offset = intern_scalar(SHIFT + 1)
    return (
        g * (offset + mode_offset / shift_argument(a)),
        -g * (shift_argument(a) * excess + mode_offset),
        None,
        None,
    )


# The log density of Gamma(a, 1) at x, less `gamma_log_reference`: a function of a and log(x). The offset
# log(x / A) and the excess x / A - 1 must come from one rounding of x / A, whose error then cancels.
gamma_log_ratio = define_composite_op(
    "gamma_fall",
    lambda a, log_x, offset, excess: ew.weighted(a - 1, offset) - shift_argument(a) * excess,
    _differentiate_gamma_log_ratio,
)


def build_gamma_log_ratio_from_quotient(a: Node, log_x: Node, ratio: Node) -> Node:
    """The log density of Gamma(a, 1) at x less that at A, given also x / A."""
    finite = ew.where(
        ew.less(ratio, intern_scalar(sys.float_info.max)), ratio, 1
    )  # or overflow gives inf - inf
    return gamma_log_ratio(a, log_x, ew.log(finite), ratio - 1)


def build_gamma_log_ratio_from_offset(a: Node, log_x: Node, offset: Node) -> Node:
    """The same, given log(x / A). It costs one more exp, and allows x to underflow."""
    return gamma_log_ratio(a, log_x, offset, ew.expm1(offset))
