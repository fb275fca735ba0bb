"""Circular and hyperbolic functions as vector code. The C library takes only rare arguments."""

import math

from fastelbo.compiler.cpu.lanes.control import call_libm, select_if_any
from fastelbo.compiler.cpu.lanes.exponential import exp, log, log1p
from fastelbo.compiler.cpu.lanes.exponents import ROUNDING_SHIFT
from fastelbo.compiler.cpu.lanes.registry import lane_function
from fastelbo.compiler.cpu.lanes.values import (
    Lanes,
    Mask,
    Real,
    call_intrinsic,
    clamp_max,
    clamp_min,
    copysign,
    evaluate_paired_polynomial,
    evaluate_polynomial,
    fma,
    multiply_add,
    where,
)

_HALF_PI_HIGH, _HALF_PI_LOW = math.pi / 2, 6.123233995736766e-17

# fmt: off
# Chebyshev fits in r**2, for |r| <= pi / 4, of (sin(r) - r) / r**3 and (cos(r) - 1 + r**2 / 2) / r**4
_SIN = (
    -0.16666666666666666, 0.008333333333330948, -0.00019841269836756774, 2.7557316101617874e-06,
    -2.505113165023518e-08, 1.5918115263265974e-10,
)
_COS = (
    0.041666666666666664, -0.0013888888888887398, 2.480158729876456e-05, -2.7557317271145144e-07,
    2.087614614655861e-09, -1.1382623647474604e-11,
)
# Likewise of (arctan(r) - r) / r**3 for |r| <= 0.55, and of (arcsin(r) - r) / r**3 for |r| <= 1/2
_ARCTAN = (
    -0.3333333333333333, 0.19999999999999724, -0.14285714285654572, 0.11111111106023758,
    -0.09090908863985787, 0.07692301604813975, -0.06666560334352166, 0.05881083654057798,
    -0.05252496695434043, 0.04697897173031055, -0.04071743212322443, 0.03147747598887358,
    -0.01839325882379991, 0.005746109253696299,
)
_ARCSIN = (
    0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247,
    0.02237217294214989, 0.017352392720869973, 0.013971212973552933, 0.011479177415184906,
    0.01032281435018578, 0.005457506718640358, 0.01740087944269402, -0.014851887071247204,
    0.028757851367421566,
)
# fmt: on
_SINH = tuple(1 / math.factorial(n) for n in range(3, 25, 2))  # Taylor's series, for |r| <= 2


class _ReducedAngle:
    """x as a number of quarter turns plus r, with sin(r) = r + sine_rest and cos(r) = 1 + cosine_rest."""

    def __init__(self, x: Lanes) -> None:
        shifted = multiply_add(x, 2 / math.pi, ROUNDING_SHIFT)
        n, self.quadrant = shifted - ROUNDING_SHIFT, shifted.to_bits()
        approximation = fma(n, -_HALF_PI_HIGH, x)
        self.r = r = fma(n, -_HALF_PI_LOW, approximation)
        r_error, square = fma(n, -_HALF_PI_LOW, approximation - r), r * r
        self.sine_rest = multiply_add(r * square, evaluate_polynomial(square, _SIN), r_error)
        self.cosine_rest = multiply_add(square, evaluate_polynomial(square, (-0.5, *_COS)), -r * r_error)
        self.needs_exact_reduction = (abs(x) > 1e9) | (abs(r) < abs(n) * 2.0**-46)


def _compute_shifted_sine(x: Lanes, quarter_turns: int, name: str) -> Lanes:
    """sin(x + quarter_turns * pi / 2), which the C library calls `name`."""
    angle = _ReducedAngle(x)
    sine, cosine = copysign(angle.r + angle.sine_rest, angle.r), 1.0 + angle.cosine_rest
    quadrant = angle.quadrant + quarter_turns
    result = (where((quadrant & 1) == 0, sine, cosine).to_bits() ^ ((quadrant & 2) << 62)).to_float()
    return select_if_any(angle.needs_exact_reduction, lambda: call_libm(name, x), result)


@lane_function
def sin(x: Lanes) -> Lanes:
    return where(x == 0.0, x, _compute_shifted_sine(x, 0, "sin"))


@lane_function
def cos(x: Lanes) -> Lanes:
    return _compute_shifted_sine(x, 1, "cos")


@lane_function
def tan(x: Lanes) -> Lanes:
    angle = _ReducedAngle(x)
    is_even = (angle.quadrant & 1) == 0
    numerator, numerator_low = (
        where(is_even, angle.r, -1.0),
        where(is_even, angle.sine_rest, -angle.cosine_rest),
    )
    denominator, denominator_low = (
        where(is_even, 1.0, angle.r),
        where(is_even, angle.cosine_rest, angle.sine_rest),
    )
    inverse = 1.0 / (denominator + denominator_low)
    approximation = (numerator + numerator_low) * inverse
    residual = multiply_add(
        -approximation, denominator_low, fma(-approximation, denominator, numerator) + numerator_low
    )
    result = where(x == 0.0, x, multiply_add(residual, inverse, approximation))
    return select_if_any(angle.needs_exact_reduction, lambda: call_libm("tan", x), result)


def _evaluate_odd_series_tail(r: Lanes, coefficients: tuple[float, ...]) -> Lanes:
    """The terms of an odd series from r**3 on."""
    square = r * r
    return (
        r
        * square
        * evaluate_polynomial(square, (coefficients[0], evaluate_paired_polynomial(square, coefficients[1:])))
    )


def _add_quadrants(quadrants: Lanes, high: Lanes, low: Lanes) -> Lanes:
    """quarters * pi / 2 + high + low. pi's last three bits are zero, so the first product is exact."""
    return multiply_add(quadrants, _HALF_PI_HIGH, high + multiply_add(quadrants, _HALF_PI_LOW, low))


def _compute_arcsine_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """Two parts of arcsin(x) if |x| <= 1/2, and otherwise of arccos(|x|), with the sign of x."""
    is_central, half_gap = abs(x) <= 0.5, multiply_add(abs(x), -0.5, 0.5)
    root = call_intrinsic("sqrt", half_gap)
    rounding = fma(-root, root, half_gap) / clamp_min(root + root, 1e-300)
    r = where(is_central, abs(x), root)
    factor = copysign(where(is_central, 1.0, 2.0), x)
    return factor * r, factor * (_evaluate_odd_series_tail(r, _ARCSIN) + where(is_central, 0.0, rounding))


@lane_function
def arcsin(x: Lanes) -> Lanes:
    high, low = _compute_arcsine_parts(abs(x))
    return copysign(where(abs(x) <= 0.5, high + low, (_HALF_PI_HIGH - high) + (_HALF_PI_LOW - low)), x)


@lane_function
def arccos(x: Lanes) -> Lanes:
    high, low = _compute_arcsine_parts(x)
    outer = _add_quadrants(where(x < 0.0, 2.0, 0.0), high, low)
    return where(abs(x) <= 0.5, _add_quadrants(Lanes.coerce(1.0), -high, -low), outer)


def _is_in_safe_range(x: Lanes, y: Lanes) -> Mask:
    """Whether sums and squares of the two neither overflow nor both vanish. False for NaN."""
    size = abs(x) + abs(y)
    return (size > 1e-140) & (size < 1e140)


@lane_function
def arctan2(y: Lanes, x: Lanes) -> Lanes:
    # The angle is a multiple of pi / 4, plus or minus the arctangent of a small ratio.
    small, large = clamp_max(abs(x), abs(y)), clamp_min(abs(x), abs(y))
    is_diagonal, is_steep, is_left = small > 0.55 * large, abs(y) > abs(x), x < 0.0
    r = where(is_diagonal, small - large, small) / where(is_diagonal, small + large, large)
    r = where(is_steep ^ is_left, -r, r)
    quadrants = where(is_diagonal, 0.5, where(is_steep, 1.0, 0.0))
    angle = _add_quadrants(
        where(is_left, 2.0 - quadrants, quadrants), r, _evaluate_odd_series_tail(r, _ARCTAN)
    )
    return select_if_any(~_is_in_safe_range(x, y), lambda: call_libm("atan2", y, x), copysign(angle, y))


@lane_function
def arctan(x: Lanes) -> Lanes:
    return arctan2(x, 1.0)


@lane_function
def sinh(x: Lanes) -> Lanes:
    growth = exp(abs(x))
    outer = copysign(multiply_add(growth, 0.5, -0.5 / growth), x)
    result = where(abs(x) < 2.0, x + _evaluate_odd_series_tail(x, _SINH), outer)
    return select_if_any(abs(x) > 709.0, lambda: call_libm("sinh", x), result)


@lane_function
def cosh(x: Lanes) -> Lanes:
    growth = exp(abs(x))
    return select_if_any(
        abs(x) > 709.0, lambda: call_libm("cosh", x), multiply_add(growth, 0.5, 0.5 / growth)
    )


@lane_function
def arcsinh(x: Lanes) -> Lanes:
    excess = x * x / (1.0 + call_intrinsic("sqrt", multiply_add(x, x, 1.0)))  # sqrt(1 + x**2) - 1
    return select_if_any(
        abs(x) > 1e150, lambda: call_libm("asinh", x), copysign(_compute_log1p_of_sum(abs(x), excess), x)
    )


def _compute_log1p_of_sum(large: Lanes, small: Lanes, correction: Real = 0.0) -> Lanes:
    """log1p(large + small + correction), with the sum's rounding error compensated."""
    total = large + small
    return log1p(total) + ((small - (total - large)) + correction) / (1.0 + total)


@lane_function
def arccosh(x: Lanes) -> Lanes:
    t = x - 1.0
    square = fma(t, t, t + t)
    root = call_intrinsic("sqrt", square)
    result = _compute_log1p_of_sum(root, t, fma(-root, root, square) / (root + root))
    return select_if_any(~((x > 1.0) & (x < 1e15)), lambda: call_libm("acosh", x), result)


@lane_function
def arctanh(x: Lanes) -> Lanes:
    twice = 2.0 * abs(x)
    rest = twice * abs(x) / (1.0 - abs(x))
    result = 0.5 * _compute_log1p_of_sum(clamp_min(twice, rest), clamp_max(twice, rest))
    return select_if_any(abs(x) >= 1.0, lambda: call_libm("atanh", x), copysign(result, x))


@lane_function
def hypot(x: Lanes, y: Lanes) -> Lanes:
    plain = call_intrinsic("sqrt", multiply_add(x, x, y * y))
    return select_if_any(~_is_in_safe_range(x, y), lambda: call_libm("hypot", x, y), plain)


@lane_function
def cbrt(x: Lanes) -> Lanes:
    # The logarithm's rounding costs up to 200 ulp, which one Newton step corrects.
    root = copysign(exp(log(abs(x)) * (1 / 3)), x)
    refined = multiply_add(x / (root * root) - root, 1 / 3, root)
    return where((x != 0.0) & (abs(x) < math.inf), refined, root)


@lane_function
def remainder(x: Lanes, y: Lanes) -> Lanes:
    """Python's x % y, which has the sign of y."""

    def compute_by_fmod() -> Lanes:
        rest = call_libm("fmod", x, y)
        return where(rest == 0.0, copysign(0.0, y), where((rest < 0.0) ^ (y < 0.0), rest + y, rest))

    # A result strictly between 0 and y shows that the quotient was not rounded to the wrong side.
    result = fma(-call_intrinsic("floor", x / y), y, x)
    return select_if_any(
        ~((result > clamp_max(y, 0.0)) & (result < clamp_min(y, 0.0))), compute_by_fmod, result
    )
