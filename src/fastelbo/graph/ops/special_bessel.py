"""Modified Bessel functions of orders 0 and 1."""

import math

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from fastelbo.graph.node import Adjoints, Elementwise, Node, define_composite_op
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.special_definitions import build_polynomial

# From here up, the first term left out of an asymptotic series is under 3e-17 of the function.
ASYMPTOTIC_START, _ASYMPTOTIC_TERMS = 20.0, 25


def compute_asymptotic_coefficients(order: int) -> np.ndarray:
    """The coefficients of sqrt(x) exp(-x) I(x) in 1 / x (DLMF 10.40)."""
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, _ASYMPTOTIC_TERMS)]
    return np.cumprod([1 / math.sqrt(2 * math.pi), *ratios])


def _compute_bessel_difference(x: np.ndarray) -> np.ndarray:
    far = polyval(1 / x, compute_asymptotic_coefficients(0) - compute_asymptotic_coefficients(1)) / np.sqrt(x)
    return np.where(x > ASYMPTOTIC_START, far, special.i0e(x) - special.i1e(x))


def _differentiate_bessel_difference(g: Node, out: Node, x: Node) -> Adjoints:
    series = compute_asymptotic_coefficients(0) - compute_asymptotic_coefficients(1)
    coefficients = [-(k + 0.5) * float(term) for k, term in enumerate(series)]
    asymptotic = build_polynomial(1 / x, coefficients) / (x * ew.sqrt(x))
    return (
        g
        * ew.where(
            ew.less(ASYMPTOTIC_START, x), asymptotic, _divide_by_argument(i1e(x), x, is_scaled=True) - 2 * out
        ),
    )


# i0e(x) - i1e(x) for x >= 0, where the subtraction itself would lose a factor of 2 x in accuracy
bessel_gap = Elementwise("bessel_gap", _compute_bessel_difference, _differentiate_bessel_difference)


def _divide_by_argument(bessel: Node, x: Node, is_scaled: bool) -> Node:
    """i1(x) / x or i1e(x) / x. Near zero the quotient's derivative cancels, so it is a power series."""
    series = 0.5 + ew.square(x) / 16
    near_zero = series * ew.exp(-ew.absolute(x)) if is_scaled else series
    return ew.where(ew.less(ew.absolute(x), 1e-4), near_zero, bessel / x)


i0e = Elementwise("i0e", special.i0e, lambda g, out, x: (-g * (ew.sign(x) * bessel_gap(ew.absolute(x))),))
i1e = Elementwise(
    "i1e",
    special.i1e,
    lambda g, out, x: (g * (bessel_gap(ew.absolute(x)) - _divide_by_argument(out, x, is_scaled=True)),),
)
# The formula's two kinks at zero cancel, which its own second derivative would miss.
log_i0 = define_composite_op(
    "log_i0", lambda x: ew.log(i0e(x)) + ew.absolute(x), lambda g, out, x: (g * (i1e(x) / i0e(x)),)
)
i0: Elementwise = Elementwise(
    "i0", special.i0, lambda g, out, x: (g * i1(x),), expand=lambda x: i0e(x) * ew.exp(ew.absolute(x))
)
i1: Elementwise = Elementwise(
    "i1",
    special.i1,
    lambda g, out, x: (g * (i0(x) - _divide_by_argument(out, x, is_scaled=False)),),
    expand=lambda x: i1e(x) * ew.exp(ew.absolute(x)),
)
