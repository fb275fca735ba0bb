"""The normal distribution function and the error functions.

The tail beyond |x| is the density over the hazard. In a kernel, ndtr, log_ndtr and their derivatives
all expand to those two, so a value and its gradient share nearly all their work.
"""

import math

import numpy as np
from scipy import special

from fastelbo.graph.node import Adjoints, Elementwise, Node, define_composite_op, negative
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.special_definitions import build_polynomial, define_helper_op, intern_scalar
from fastelbo.graph.rewrites.identities import register_identity

_ROOT_TWO_PI = 2.5066282746310007
_ERF_DERIVATIVE_AT_ZERO = 2 / math.sqrt(math.pi)

normal_density = Elementwise(
    "normal_density",
    lambda x: np.exp(-0.5 * x * x) / _ROOT_TWO_PI,
    lambda g, out, x: (-g * ew.weighted(out, x),),
)


@register_identity(normal_density)
def _simplify_even_density(x: Node) -> Node | None:
    """So that the two tails at x share one density."""
    return normal_density(x.inputs[0]) if x.op is negative else None


def _compute_hazard(x: np.ndarray) -> np.ndarray:
    return 2 / _ROOT_TWO_PI / special.erfcx(x / math.sqrt(2))


# normal_density(x) / ndtr(-x), for x >= 0
normal_hazard = define_helper_op("normal_hazard", _compute_hazard)


def _build_mills_ratio(x: Node) -> Node:
    """The tail beyond |x| over the density."""
    return 1 / normal_hazard(ew.absolute(x))


def _build_tail_probability(x: Node) -> Node:
    return normal_density(x) * _build_mills_ratio(x)


def _build_log_ndtr(x: Node) -> Node:
    left = ew.less(x, 0)
    # One logarithm serves both sides. The rounding error of scaled_tail - 1 is negligible beside x**2.
    scaled_tail = ew.maximum(_build_mills_ratio(x) * intern_scalar(1 / _ROOT_TWO_PI), intern_scalar(1e-15))
    return ew.where(left, -0.5 * x * x, 0) + ew.log1p(
        ew.where(left, scaled_tail - 1, -_build_tail_probability(x))
    )


def _differentiate_log_ndtr_slope(g: Node, out: Node, x: Node) -> Adjoints:
    # x + out cancels to 1 / x**2 of its terms, so below -50 it comes from its asymptotic series.
    asymptotic = -build_polynomial(1 / ew.square(x), (1, -2, 10, -74, 706, -8162)) / x
    return (-g * ew.weighted(out, ew.where(ew.less(x, -50), asymptotic, x + out)),)


log_ndtr_slope = Elementwise(
    "log_ndtr_slope",
    lambda x: _compute_hazard(-x),
    _differentiate_log_ndtr_slope,
    expand=lambda x: ew.where(
        ew.less(x, 0), normal_hazard(ew.absolute(x)), normal_density(x) / (1 - _build_tail_probability(x))
    ),
)
log_ndtr = Elementwise(
    "log_ndtr", special.log_ndtr, lambda g, out, x: (g * log_ndtr_slope(x),), expand=_build_log_ndtr
)
ndtr = Elementwise(
    "ndtr",
    special.ndtr,
    lambda g, out, x: (g * normal_density(x),),
    expand=lambda x: ew.where(ew.less(x, 0), _build_tail_probability(x), 1 - _build_tail_probability(x)),
)
ndtri = Elementwise("ndtri", special.ndtri, lambda g, out, p: (g / normal_density(out),))


def _build_erf_derivative(x: Node) -> Node:
    return _ERF_DERIVATIVE_AT_ZERO * ew.exp(-ew.square(x))


def _differentiate_erfcx(g: Node, out: Node, x: Node) -> Adjoints:
    # The exact form cancels to 1 / (2 x**2) of its terms. From 50 up, its asymptotic series is exact.
    w = 0.5 / ew.square(x)
    far = -out / x * (1 - w * (2 - w * (10 - w * (74 - w * 706))))
    return (g * ew.where(ew.less(50, x), far, 2 * x * out - _ERF_DERIVATIVE_AT_ZERO),)


erf = Elementwise("erf", special.erf, lambda g, out, x: (g * _build_erf_derivative(x),))
erfc = Elementwise("erfc", special.erfc, lambda g, out, x: (-g * _build_erf_derivative(x),))
erfcx = Elementwise("erfcx", special.erfcx, _differentiate_erfcx)
erfinv = Elementwise("erfinv", special.erfinv, lambda g, out, y: (g / _build_erf_derivative(out),))


class _NormalInterval:
    """The normal mass from a to b, mirrored so that its middle is not positive.

    `mass` and the two `densities` are relative to exp(-top**2 / 2), where `top` is the point of the
    interval that is nearest to zero, so none of them underflows.
    """

    def __init__(self, a: Node, b: Node) -> None:
        self.is_mirrored = ew.less(-a, b)
        low, high = ew.where(self.is_mirrored, -b, a), ew.where(self.is_mirrored, -a, b)
        self.is_empty, is_left = ew.equal(high, -math.inf), ew.less(high, 0)
        self.top, peak = ew.where(is_left, high, 0), intern_scalar(1 / _ROOT_TWO_PI)
        at_low = peak * ew.exp(0.5 * (self.top - low) * (self.top + low))
        at_high = ew.where(is_left, peak, normal_density(high))
        below, beyond = at_low * _build_mills_ratio(low), at_high * _build_mills_ratio(high)
        wide = ew.where(is_left, beyond - below, 1 - (beyond + below))
        # Where that cancels, integrate Hermite's quintic through the two ends.
        width, low_square, high_square = high - low, ew.square(low), ew.square(high)
        derivative_term = intern_scalar(0.1) * (high * at_high - low * at_low)
        curvature_term = intern_scalar(1 / 120) * ((low_square - 1) * at_low + (high_square - 1) * at_high)
        narrow = width * (0.5 * (at_low + at_high) + width * (derivative_term + width * curvature_term))
        self.mass = ew.where(ew.less(ew.square(width) * (1 + low_square), intern_scalar(2e-3)), narrow, wide)
        self.densities = at_low, at_high
        # The rounding error of subtracting two small tails from 1.
        self.rounding_error = ew.where(ew.less(0.5, self.mass), (1 - wide) - (beyond + below), 0)


def _build_log_ndtr_difference(a: Node, b: Node) -> Node:
    interval = _NormalInterval(a, b)
    mass = ew.where(interval.is_empty, 0, interval.mass)
    return ew.log(mass) + (interval.rounding_error - 0.5 * ew.square(interval.top))


def _build_endpoint_density(a: Node, b: Node, is_upper: bool) -> Node:
    interval = _NormalInterval(a, b)
    at_low, at_high = (ew.where(interval.is_empty, 0, x / interval.mass) for x in interval.densities)
    return ew.where(interval.is_mirrored, *((at_low, at_high) if is_upper else (at_high, at_low)))


# The density at a and at b of the standard normal that is truncated to [a, b]
_lower_density: Elementwise = define_composite_op(
    "lower_endpoint_density",
    lambda a, b: _build_endpoint_density(a, b, is_upper=False),
    lambda g, out, a, b: (g * ew.weighted(out, out - a), -g * (out * _upper_density(a, b))),
    discards=True,
)
_upper_density: Elementwise = define_composite_op(
    "upper_endpoint_density",
    lambda a, b: _build_endpoint_density(a, b, is_upper=True),
    lambda g, out, a, b: (g * (out * _lower_density(a, b)), -g * ew.weighted(out, out + b)),
    discards=True,
)


def _differentiate_log_ndtr_difference(g: Node, out: Node, a: Node, b: Node) -> Adjoints:
    return -g * _lower_density(a, b), g * _upper_density(a, b)


# log(ndtr(b) - ndtr(a)) for a <= b. Either may be infinite, and then has an adjoint of exactly zero.
log_ndtr_difference = define_composite_op(
    "log_ndtr_difference", _build_log_ndtr_difference, _differentiate_log_ndtr_difference, discards=True
)
