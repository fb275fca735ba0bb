"""The error functions, their inverses, and the two parts of the normal distribution function.

A tail probability is the density divided by the hazard. The hazard is a linear term plus a decaying rational
function, so one formula serves every x >= 0. The tables are fitted as in `special_gamma`; for x >= 0, the
nodes are x = 4 c / (1 - c) for Chebyshev nodes c in (0, 1).
"""

import math

from fastelbo.compiler.cpu.lanes.control import emit_loop, select_if_any
from fastelbo.compiler.cpu.lanes.exponential import exp, exp_nonpositive, log
from fastelbo.compiler.cpu.lanes.memory import Variable
from fastelbo.compiler.cpu.lanes.registry import lane_function
from fastelbo.compiler.cpu.lanes.values import (
    Lanes,
    call_intrinsic,
    clamp_max,
    copysign,
    evaluate_paired_polynomial,
    evaluate_polynomial,
    fma,
    multiply_add,
    where,
)

# fmt: off
# normal_hazard(x) - x for x >= 0
_HAZARD_NUMERATOR = (
    0.7978845608028654, 1.0922002453648743, 0.7601482536235764, 0.3453699606558694, 0.11202200640375762,
    0.026917736276442037, 0.004837485879496351, 0.0006419135423960324, 6.03552707828367e-05,
    3.6536869955887745e-06, 1.0942762286792476e-07,
)
_HAZARD_DENOMINATOR = (
    1.0, 1.82429958480789, 1.6469247676957663, 0.9576538628485726, 0.39550758566930755, 0.12133943441218936,
    0.028179641517951777, 0.004957539848292656, 0.0006492209165099349, 6.057412602721206e-05,
    3.6536869955970653e-06, 1.0942762286790468e-07,
)
# 1 / erfcx(x) - sqrt(pi) x for x >= 0
_ERFCX_NUMERATOR = (
    1.0, 1.9373140115369218, 1.908035464919988, 1.2267379617576328, 0.5630566437085704, 0.1914610521463432,
    0.04869388448542213, 0.009144761270718126, 0.0012170036168994704, 0.0001042908327418477,
    4.422534994001199e-06,
)
_ERFCX_DENOMINATOR = (
    1.0, 2.5813886953469254, 3.297403027931109, 2.712982881591536, 1.5854066024082412, 0.6882528436771937,
    0.22618290341668568, 0.05631092082452522, 0.010436437710812213, 0.0013782318239128092,
    0.00011767960298519561, 4.9902963529809715e-06,
)
# erf(x) / x - 1 in x**2, for |x| <= 1
_ERF = (
    0.12837916709551256, -0.37612638903183543, 0.1128379167094513, -0.026866170643256995,
    0.005223977607269946, -0.0008548325982543225, 0.00012055295112667001, -1.4924740785377576e-05,
    1.6447471190594618e-06, -1.6208829856810202e-07, 1.3721520406351094e-08, -7.798543850549947e-10,
)
# (erfinv(y) / y - sqrt(pi) / 2) / w in w - 3.125, for w = -log(1 - y**2) <= 6.25, by `mpmath.chebyfit`
_ERFINV = (
    0.2455768439137103, -0.001733971676199045, -0.001375903742472898, 0.00020326438666202898,
    -5.289657165509473e-06, -2.7497171936945396e-06, 4.429593657011116e-07, -6.23377477642995e-09,
    -7.307717279747638e-09, 1.0224174811770739e-09, 9.217886679473671e-12, -2.027513547661932e-11,
    2.334825634139762e-12, 9.450569113674081e-14, -5.607198416852527e-14, 5.163016647799693e-15,
    4.3466139638482707e-16, -1.5567452262506162e-16, 1.0725808224325015e-17, 1.9310190995337624e-18,
    -4.2352448938439503e-19, -1.3585827209432723e-21, 6.83237843505519e-21, -2.059953684044855e-22,
    -4.9063974676970057e-23,
)
# fmt: on
_ERFINV_MIDDLE = 3.125
_ROOT_PI_HIGH, _ROOT_PI_LOW = 1.772453850905516, -7.666586499825799e-17
# log(2 pi) / 2. The first part has 30 bits, so it leaves a sum exactly.
_LOG_SCALE_HIGH, _LOG_SCALE_LOW = 0.9189385334029794, -1.9830663215155503e-10
# Above the first, the rational term is negligible beside the linear one. Above the second, every Gaussian
# density here underflows.
_MAX_RATIONAL_ARGUMENT, _UNDERFLOW = 1e10, 40.0


def _evaluate_rational_correction(
    x: Lanes, numerator: tuple[float, ...], denominator: tuple[float, ...]
) -> Lanes:
    x = clamp_max(x, _MAX_RATIONAL_ARGUMENT)
    return evaluate_polynomial(x, numerator) / evaluate_polynomial(x, denominator)


@lane_function
def normal_hazard(x: Lanes) -> Lanes:
    """normal_density(x) / ndtr(-x), for x >= 0."""
    return x + _evaluate_rational_correction(x, _HAZARD_NUMERATOR, _HAZARD_DENOMINATOR)


@lane_function
def normal_density(x: Lanes) -> Lanes:
    # The exponent's rounding would cost x**2 / 2 ulp, so it is compensated.
    x = clamp_max(abs(x), _UNDERFLOW)
    exponent = fma(-0.5 * x, x, -_LOG_SCALE_HIGH)
    rounding = fma(-0.5 * x, x, -_LOG_SCALE_HIGH - exponent) - _LOG_SCALE_LOW
    approximation = exp_nonpositive(exponent)
    return multiply_add(approximation, rounding, approximation)


def _compute_exp_square(x: Lanes, sign: float) -> Lanes:
    """exp(sign * x**2), likewise."""
    x = clamp_max(abs(x), _UNDERFLOW)
    exponent = sign * x * x
    if sign > 0:
        return exp(exponent) * (1.0 + fma(x, x, -exponent))
    approximation = exp_nonpositive(exponent)
    return multiply_add(approximation, fma(-x, x, -exponent), approximation)


def _compute_half_inverse_erfcx(x: Lanes) -> Lanes:
    """1 / (2 erfcx(x)) for x >= 0. The half keeps it finite."""
    rest = multiply_add(
        clamp_max(x, _MAX_RATIONAL_ARGUMENT),
        _ROOT_PI_LOW,
        _evaluate_rational_correction(x, _ERFCX_NUMERATOR, _ERFCX_DENOMINATOR),
    )
    return multiply_add(x, 0.5 * _ROOT_PI_HIGH, 0.5 * rest)


@lane_function
def erfcx(x: Lanes) -> Lanes:
    right = 0.5 / _compute_half_inverse_erfcx(abs(x))
    return select_if_any(
        x < 0.0, lambda: multiply_add(2.0, _compute_exp_square(x, 1.0), -right), right, likely=None
    )


@lane_function
def erfc(x: Lanes) -> Lanes:
    right = _compute_exp_square(x, -1.0) / (2.0 * _compute_half_inverse_erfcx(abs(x)))
    return where(x < 0.0, 2.0 - right, right)


def _compute_central_erf(x: Lanes) -> Lanes:
    return multiply_add(x, evaluate_polynomial(x * x, _ERF), x)


@lane_function
def erf(x: Lanes) -> Lanes:
    return select_if_any(
        abs(x) > 1.0, lambda: copysign(1.0 - erfc(abs(x)), x), _compute_central_erf(x), likely=None
    )


def _invert_erf_tail(outside: Lanes, log_rest: Lanes) -> Lanes:
    """The x > 2 with erfc(x) = outside, given also log(1 - erf(x)**2)."""
    # Winitzki's (2008) formula is within 0.4%, and each Newton step on log(erfc(x)) doubles the digits.
    log_outside, middle = log(outside), multiply_add(log_rest, 0.5, 2 / (math.pi * 0.147))
    root = Variable(
        call_intrinsic(
            "sqrt", call_intrinsic("sqrt", multiply_add(middle, middle, log_rest / -0.147)) - middle
        )
    )
    with emit_loop(0, 4):
        x = root.value
        over_erfcx = 2.0 * _compute_half_inverse_erfcx(x)
        step = (fma(-x, x, -log_outside) - log(over_erfcx)) / over_erfcx
        root.value = multiply_add(step, _ROOT_PI_HIGH / 2, x)
    return where(outside > 0.0, root.value, -log_outside)


def _invert_erf(inside: Lanes, outside: Lanes) -> Lanes:
    """The x >= 0 with erf(x) = inside and erfc(x) = outside. The smaller of the two must be exact."""
    # One polynomial in this log serves 99.9% of the range (after Giles, 2011).
    w = -log(multiply_add(outside, inside, outside))
    t = w - _ERFINV_MIDDLE
    curve = evaluate_polynomial(t, (*_ERFINV[:2], evaluate_paired_polynomial(t, _ERFINV[2:])))
    central = multiply_add(inside, _ROOT_PI_HIGH / 2, inside * multiply_add(w, curve, _ROOT_PI_LOW / 2))
    return select_if_any(t > _ERFINV_MIDDLE, lambda: _invert_erf_tail(outside, -w), central)


@lane_function
def erfinv(y: Lanes) -> Lanes:
    return copysign(_invert_erf(abs(y), 1.0 - abs(y)), y)


@lane_function
def ndtri(p: Lanes) -> Lanes:
    centred = 2.0 * p - 1.0
    return copysign(math.sqrt(2) * _invert_erf(abs(centred), 2.0 * clamp_max(p, 1.0 - p)), centred)
