"""The gamma function's family.

A difference of log gammas cancels when an argument is large. Here each log gamma is split into
Stirling's formula, whose differences have closed forms, and the small remainder `stirling_error`.
"""

import math

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from fastelbo.graph.node import Elementwise, Node, define_composite_op
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.special_definitions import (
    build_polynomial,
    define_expanded_op,
    intern_scalar,
)

HALF_LOG_TWO_PI = 0.9189385332046728

# From here up, nine terms of Stirling's series are exact in float64.
_SERIES_START = 10.0
STIRLING_SERIES = (
    1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400, 43867 / 244188
)  # fmt: skip
STIRLING_DERIVATIVE_SERIES = tuple((2 * k + 1) * term for k, term in enumerate(STIRLING_SERIES))


def _compute_stirling_error(x: np.ndarray) -> np.ndarray:
    direct = special.gammaln(x + 1) - (x + 0.5) * np.log(x) + x - HALF_LOG_TWO_PI
    return np.where(x < _SERIES_START, direct, polyval(1 / (x * x), STIRLING_SERIES) / x)


def _compute_stirling_derivative(x: np.ndarray) -> np.ndarray:
    direct = special.digamma(x + 1) - np.log(x) - 0.5 / x
    return np.where(x < _SERIES_START, direct, -polyval(1 / (x * x), STIRLING_DERIVATIVE_SERIES) / (x * x))


def _compute_trigamma(x: np.ndarray) -> np.ndarray:
    # SciPy's zeta takes one step for each unit below zero, so reflect.
    right = special.zeta(2, np.where(x < 0, 1 - x, x))
    return np.where(x < 0, np.square(np.pi / np.sin(np.pi * (x - np.rint(x)))) - right, right)


def _build_stirling_series_derivative(x: Node, order: int) -> Node:
    """The derivative of `stirling_error` of the given `order`, for x >= _SERIES_START."""
    coefficients = [
        (-1) ** order * math.perm(2 * k + order, order) * term for k, term in enumerate(STIRLING_SERIES)
    ]
    return build_polynomial(1 / ew.square(x), coefficients) / ew.power(x, order + 1)


def _build_tetragamma(x: Node) -> Node:
    """Reflect a negative x, and shift it by the recurrence to where Stirling's series holds."""
    is_negative = ew.less(x, 0)
    positive = ew.where(is_negative, 1 - x, x)
    shifted = positive + _SERIES_START
    result = _build_stirling_series_derivative(shifted, 3) - (1 + 1 / shifted) / ew.square(shifted)
    for k in reversed(range(int(_SERIES_START))):
        result -= 2 / ew.power(positive + k, 3)
    cotangent = 1 / ew.tan(math.pi * (x - ew.rint(x)))
    return result - ew.where(is_negative, 2 * math.pi**3 * cotangent * (1 + ew.square(cotangent)), 0)


def build_stirling_second_derivative(x: Node) -> Node:
    direct = trigamma(x) - (1 + 0.5 / x) / x
    return ew.where(ew.less(x, _SERIES_START), direct, _build_stirling_series_derivative(x, 2))


trigamma = Elementwise("trigamma", _compute_trigamma, lambda g, out, x: (g * _build_tetragamma(x),))
digamma = Elementwise("digamma", special.digamma, lambda g, out, x: (g * trigamma(x),))
gammaln = Elementwise("gammaln", special.gammaln, lambda g, out, x: (g * digamma(x),))
gamma = Elementwise("gamma", special.gamma, lambda g, out, x: (g * (out * digamma(x)),))

stirling_slope = Elementwise(
    "stirling_slope",
    _compute_stirling_derivative,
    lambda g, out, x: (g * build_stirling_second_derivative(x),),
)
# gammaln(x) - ((x - 1/2) log(x) - x + log(2 pi) / 2), for x >= 0
stirling_error = Elementwise(
    "stirling_error", _compute_stirling_error, lambda g, out, x: (g * stirling_slope(x),)
)


def build_digamma_minus_log(x: Node) -> Node:
    return stirling_slope(x) - 0.5 / x


def build_log1p_remainder(base: Node, step: Node, log_ratio: Node) -> Node:
    """step - base * log_ratio, where log_ratio is log1p(step / base), without cancellation."""
    t = step / base
    # log1p(t) = 2 atanh(s). Six terms of its series are exact below the cut-off; above, 4 bits cancel.
    s = t / (2 + t)
    square = s * s
    series = square * intern_scalar(1 / 13)
    for odd in 11, 9, 7, 5, 3:
        series = square * (intern_scalar(1 / odd) + series)
    near = step * (s - (1 - s) * series)
    return ew.where(ew.less(ew.absolute(t), intern_scalar(0.1)), near, step - ew.weighted(base, log_ratio))


def _build_log_growth(a: Node, n: Node) -> Node:
    return ew.log1p(n / a)


def _build_digamma_difference(a: Node, n: Node) -> Node:
    """digamma(a + n) - digamma(a)."""
    return _build_log_growth(a, n) + (0.5 * (n / a) / (a + n) + (stirling_slope(a + n) - stirling_slope(a)))


def build_trigamma_difference(a: Node, n: Node) -> Node:
    """trigamma(a + n) - trigamma(a)."""
    leading = n / a / (a + n) * (1 + 0.5 / a + 0.5 / (a + n))
    return build_stirling_second_derivative(a + n) - build_stirling_second_derivative(a) - leading


def _build_log_beta(a: Node, b: Node) -> Node:
    leading = (a - 0.5) * _build_log_growth(a, b) + (b - 0.5) * _build_log_growth(b, a) + 0.5 * ew.log(a + b)
    return HALF_LOG_TWO_PI - leading + (stirling_error(b) - (stirling_error(a + b) - stirling_error(a)))


# betaln for positive arguments only, at half the cost
log_beta = define_composite_op(
    "log_beta",
    _build_log_beta,
    lambda g, out, a, b: (-g * _build_digamma_difference(a, b), -g * _build_digamma_difference(b, a)),
)


def _build_betaln(a: Node, b: Node) -> Node:
    ordinary = ew.less(0, a) * ew.less(a / b + b / a, math.inf) * ew.less(0, b)
    larger = ew.maximum(a, b)
    plain = gammaln(ew.minimum(a, b)) + (gammaln(larger) - gammaln(a + b))
    return ew.where(ordinary, log_beta(a, b), plain)


betaln = define_expanded_op("betaln", special.betaln, _build_betaln)
