"""Exponential and logarithmic functions, within 2 ulp on the whole range of doubles.

Each reduces its argument by a power of two and evaluates a short polynomial. The coefficients are
Chebyshev fits (`mpmath.chebyfit`) of the function and on the interval named above them.
"""

import math

from fastelbo.compiler.cpu.lanes.control import call_libm, emit_if, select_if_any
from fastelbo.compiler.cpu.lanes.exponents import (
    ROUNDING_SHIFT,
    compute_power_of_two,
    has_avx512,
    ldexp,
    look_up_table,
    split_float,
)
from fastelbo.compiler.cpu.lanes.memory import Variable
from fastelbo.compiler.cpu.lanes.registry import lane_function, primitive
from fastelbo.compiler.cpu.lanes.values import (
    Bits,
    Lanes,
    Real,
    clamp_max,
    clamp_min,
    copysign,
    evaluate_paired_polynomial,
    evaluate_polynomial,
    fma,
    multiply_add,
    where,
)

# log 2 in two parts. The first has 32 bits, so its product with any exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_LOG2_E = 1 / math.log(2)
# exp rounds to 0 below the first, and to infinity above the second.
_UNDERFLOW, _OVERFLOW = -746.0, 710.0

# fmt: off
# (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2
_EXP = (
    0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062,
    0.0013888888917213717, 0.00019841269863053618, 2.4801521295954376e-05, 2.7557268459997064e-06,
    2.7620088445409746e-07, 2.510038549551032e-08,
)
# The same with one more term, since expm1 has no leading 1 to hide the error.
_EXPM1 = (
    0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326136, 0.0013888888888883748,
    0.00019841269874820627, 2.4801587325547743e-05, 2.7557255400206422e-06, 2.75572736431103e-07,
    2.5105217004720745e-08, 2.0914686968086876e-09,
)
# The same for |r| <= log(2) / 32
_EXP_NARROW = (0.5, 0.16666666665301144, 0.041666666664959766, 0.008333449724528355, 0.0013889034377693012)
# (r - tanh(r)) / r**3 as a quotient in r**2, which interpolates it at Chebyshev points of |r| <= 0.8
_TANH_NUMERATOR = (0.33333333333333093, 0.020486068048282784, 0.00019861498352777195)
_TANH_DENOMINATOR = (1.0, 0.4614582041446404, 0.023274364705770524, 0.00020593080969362647)
# (2 atanh(s) - 2 s) / s**3 in s**2, for |s| <= 1/5
_LOG = (
    0.6666666666666666, 0.400000000000078, 0.2857142856733919, 0.22222223037807243, 0.18181738454723026,
    0.15388834677801916, 0.1321036048513262, 0.13604015707124079,
)
# The same for s <= 1/3
_LOG_WIDE = (
    0.6666666666666666, 0.40000000000014585, 0.2857142856710876, 0.22222222717427864,
    0.18181789436132859, 0.15385570064958623, 0.13314144209654935, 0.12001072809590713,
    0.08800738486144674, 0.1616404561194353,
)
# (2 atanh(s) - 2 s - 2 s**3 / 3) / s**5, likewise
_LOG_TAIL = (
    0.39999999999999997, 0.28571428571435636, 0.22222222218517385, 0.18181818920691084,
    0.15384543159505473, 0.13337155343891088, 0.11653325572378419, 0.1219181334216037,
)
# fmt: on
_EXP2_TABLE = tuple(2 ** (k / 16) for k in range(16))


def _reduce_argument(x: Lanes, rounding_shift: float) -> tuple[Lanes, Lanes, Bits]:
    """Return r and n with x = r + n log 2, and the bits of n + rounder, which round n."""
    shifted = multiply_add(x, _LOG2_E, rounding_shift)
    n = shifted - rounding_shift
    return multiply_add(n, -_LOG2_LOW, multiply_add(n, -_LOG2_HIGH, x)), n, shifted.to_bits()


def _evaluate_exp_series(r: Lanes, factor: float = 1.0) -> Lanes:
    """factor * exp(r), for a power of two."""
    return evaluate_polynomial(
        r, (factor, factor, evaluate_paired_polynomial(r, [factor * term for term in _EXP]))
    )


def _compute_bounded_exp(x: Lanes, correction: Lanes | None = None) -> Lanes:
    """exp(x + correction), for |x| < 1000 and a tiny correction."""
    r, n, bits = _reduce_argument(x, ROUNDING_SHIFT / 16 if has_avx512() else ROUNDING_SHIFT)
    if correction is not None:
        r += correction
    if has_avx512():
        step = look_up_table(_EXP2_TABLE, bits)
        return ldexp(multiply_add(step * r, evaluate_polynomial(r, (1.0, *_EXP_NARROW)), step), n)
    return ldexp(_evaluate_exp_series(r), n)


@lane_function
def exp(x: Lanes) -> Lanes:
    return _compute_bounded_exp(clamp_max(clamp_min(x, _UNDERFLOW), _OVERFLOW))


@lane_function
def exp_nonpositive(x: Lanes) -> Lanes:
    """exp, with the precondition that x <= 0 or is NaN."""
    x = clamp_min(x, _UNDERFLOW)
    if has_avx512():
        return _compute_bounded_exp(x)
    # 2**(n + 64) is a normal number, so one multiplication reaches the subnormals.
    r, _, bits = _reduce_argument(x, ROUNDING_SHIFT + 1023 + 64)
    return _evaluate_exp_series(r, 2.0**-64) * (bits << 52).to_float()


@lane_function
def expm1(x: Lanes) -> Lanes:
    bounded = clamp_min(x, -40.0)  # below, the result rounds to -1
    n = multiply_add(bounded, _LOG2_E, ROUNDING_SHIFT) - ROUNDING_SHIFT
    high, low = multiply_add(n, -_LOG2_HIGH, bounded), n * -_LOG2_LOW
    r, power_of_two = high + low, compute_power_of_two(n)
    tail = multiply_add(r * r, multiply_add(r, evaluate_paired_polynomial(r, _EXPM1[1:]), _EXPM1[0]), low)
    head = multiply_add(power_of_two, high, power_of_two - 1.0)  # exact where the sum cancels
    return select_if_any(x > 700.0, lambda: exp(x), copysign(multiply_add(power_of_two, tail, head), x))


@lane_function
def tanh(x: Lanes) -> Lanes:
    # With |x| = r + n log(2) / 2 and tanh(r) = r - deficit / even, exp(2 |x|) is 2**n total / gap.
    size = clamp_max(abs(x), 20.0)  # beyond, the result rounds to 1
    n = (
        multiply_add(size, 2 * _LOG2_E, -0.3) + 4 * ROUNDING_SHIFT - 4 * ROUNDING_SHIFT
    )  # a multiple of 4, and 0 up to 0.8
    r = multiply_add(n, -0.5 * _LOG2_LOW, multiply_add(n, -0.5 * _LOG2_HIGH, size))
    square = r * r
    even, deficit = (
        evaluate_polynomial(square, _TANH_DENOMINATOR),
        r * square * evaluate_polynomial(square, _TANH_NUMERATOR),
    )
    total, gap = multiply_add(1.0 + r, even, -deficit), multiply_add(-r, even, even + deficit)
    is_small = n == 0.0
    # The quotient is a small correction to r or 1, so its rounding error is negligible.
    numerator = where(is_small, deficit, gap + gap)
    denominator = where(is_small, even, multiply_add(total, compute_power_of_two(n), gap))
    return copysign(where(is_small, r, 1.0) - numerator / denominator, x)


def _compute_log_from_parts(f: Lanes, k: Lanes) -> Lanes:
    """log((1 + f) * 2**k), from log(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - s f."""
    s = f / (2.0 + f)
    square = s * s
    deficit = multiply_add(-square, evaluate_paired_polynomial(square, _LOG), f)
    return multiply_add(k, _LOG2_HIGH, f + multiply_add(-s, deficit, k * _LOG2_LOW))


@lane_function
def log(x: Lanes) -> Lanes:
    mantissa, k = split_float(x)
    return _compute_log_from_parts(mantissa - 1.0, k)


@lane_function
def log1p(x: Lanes) -> Lanes:
    mantissa, k = split_float(1.0 + x)
    # Rebuild the mantissa from x itself, to recover the digits that 1 + x lost.
    inverse = compute_power_of_two(-k)
    f = where(abs(k) < 60.0, multiply_add(x, inverse, inverse - 1.0), mantissa - 1.0)
    return copysign(_compute_log_from_parts(f, k), x)


@lane_function
def log1p_fraction(x: Lanes) -> Lanes:
    """log1p, with the precondition that 0 <= x <= 1 or is NaN. Such an x needs no reduction."""
    s = x / (2.0 + x)
    square = s * s
    return multiply_add(-s, multiply_add(-square, evaluate_paired_polynomial(square, _LOG_WIDE), x), x)


@lane_function
def log_complement(p: Lanes, less_one: Lanes) -> Lanes:
    """log(1 - p), given also p - 1. For a small p, the digits that p - 1 has lost are restored."""
    return log(-less_one) + where(p < 0.5, (p - (less_one + 1.0)) / less_one, 0.0)


def _add_with_error(large: Lanes, small: Lanes) -> tuple[Lanes, Lanes]:
    """A sum and its rounding error. `large` is zero or has the greater magnitude."""
    total = large + small
    return total, small - (total - large)


def _multiply_with_error(a: Lanes, b: Real) -> tuple[Lanes, Lanes]:
    """A product and its rounding error."""
    product = a * b
    return product, fma(a, b, -product)


def _compute_extended_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """log(x) as a sum of two doubles, to about 63 bits."""
    mantissa, k = split_float(x)
    f = mantissa - 1.0
    denominator, denominator_error = _add_with_error(Lanes.coerce(2.0), f)
    inverse = 1.0 / denominator
    s = f * inverse
    s_error = multiply_add(-s, denominator_error, fma(-s, denominator, f)) * inverse
    square, square_error = _multiply_with_error(s, s)
    cube, cube_error = _multiply_with_error(square, s)
    cubic, cubic_error = _multiply_with_error(cube, 2 / 3)
    series = multiply_add(
        square, evaluate_paired_polynomial(square, _LOG_TAIL), 2.0**-53 / 3
    )  # what 2 / 3 lost
    low = multiply_add(
        cube, series, multiply_add(multiply_add(square_error, s, cube_error), 2 / 3, cubic_error)
    )
    low = multiply_add(s_error, evaluate_polynomial(square, (2.0, 2.0, 2.0)), multiply_add(k, _LOG2_LOW, low))
    high, first_error = _add_with_error(k * _LOG2_HIGH, s + s)
    high, second_error = _add_with_error(high, cubic)
    return _add_with_error(high, low + (first_error + second_error))


@lane_function
def power(x: Lanes, y: Lanes) -> Lanes:
    high, low = _compute_extended_log(x)
    exponent, error = _multiply_with_error(y, high)
    result = _compute_bounded_exp(exponent, multiply_add(y, low, error))
    # The exponent multiplies the logarithm's error, and is not finite unless x is positive.
    return select_if_any(~(abs(exponent) < 128.0), lambda: call_libm("pow", x, y), result)


@primitive()
def accumulate_log(exponent: Lanes, product: Lanes, x: Lanes) -> tuple[Lanes, Lanes]:
    """Multiply product * 2**exponent by x. `finish_log` gives the sum of the logs.

    Moving powers of two into the exponent is exact, so no lane's result depends on when another needs it.
    """
    new_exponent, new_product = Variable(exponent), Variable(product * x)
    # Zero, negative numbers, infinity and NaN all fail this one test for [2**-500, 2**500).
    outside = new_product.value.to_bits() - ((1023 - 500) << 52) >= 1000 << 52
    with emit_if(outside.any(), likely=False):
        (first, j), (second, k) = split_float(product), split_float(x)
        new_exponent.value, new_product.value = exponent + (j + k), first * second
    return new_exponent.value, new_product.value


@lane_function
def finish_log(exponent: Lanes, product: Lanes) -> Lanes:
    mantissa, k = split_float(product)
    return _compute_log_from_parts(mantissa - 1.0, k + exponent)


@primitive()
def accumulate_log1p(total: Lanes, excess: Lanes, x: Lanes) -> tuple[Lanes, Lanes]:
    """Add log1p(x) to total + log1p(excess). Keeping the product less 1 keeps the digits of a tiny x."""
    new_total, new_excess = Variable(total), Variable(multiply_add(excess, 1.0 + x, x))
    outside = ~((new_excess.value > -0.5) & (new_excess.value < 2.0**500))
    with emit_if(outside.any(), likely=False):
        new_total.value = where(outside, total + (log1p(excess) + log1p(x)), total)
        new_excess.value = where(outside, 0.0, new_excess.value)
    return new_total.value, new_excess.value


@lane_function
def finish_log1p(total: Lanes, excess: Lanes) -> Lanes:
    return total + log1p(excess)
