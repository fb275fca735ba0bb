"""The gamma function's family, with SciPy's values at poles and infinities.

Each table is a weighted least-squares fit of the function named above it, made with mpmath at 90
digits on 70 Chebyshev nodes. A ratio p / q is fitted as p - f q = 0, reweighted five times by the last
q (Sanathanan and Koerner, 1963). Every fit's relative error is below 2e-17, and no ratio has terms
of mixed sign, so none cancels. Below, u is 1 / x.
"""

import math

from fastelbo.compiler.cpu.lanes.control import call_libm, emit_if, select_if_any
from fastelbo.compiler.cpu.lanes.exponential import exp, log, log1p, power
from fastelbo.compiler.cpu.lanes.memory import Variable
from fastelbo.compiler.cpu.lanes.registry import lane_function
from fastelbo.compiler.cpu.lanes.values import (
    Lanes,
    call_intrinsic,
    evaluate_paired_polynomial,
    evaluate_polynomial,
    multiply_add,
    where,
)

# fmt: off
# gammaln(2 + t) / t for |t| <= 1/2
_NEAR_TWO = (
    0.42278433509846713, 0.3224670334241133, -0.06735230105319566, 0.020580808427769198,
    -0.007385551028934225, 0.00289051033165982, -0.0011927539010406173, 0.0005096694996972383,
    -0.00022315497679676626, 9.945788292753754e-05, -4.4923733258160045e-05, 2.0504008155282092e-05,
    -9.45626156100469e-06, 4.39151808634283e-06, -1.974377116455834e-06, 9.04485952103159e-07,
    -5.810612806693221e-07, 2.9338593141328227e-07,
)
# x stirling_error(x) in u**2, for x >= 7.5
_STIRLING_FAR = (
    0.08333333333333283, -0.002777777776977176, 0.0007936504313361701, -0.0005951674571703819,
    0.0008349855427769319, -0.0015982304753496912,
)
# (x stirling_error(x) - 1/12) x**2 in u, for x >= 1
_ERROR_NUMERATOR = (
    -0.002777777777781259, -0.019916444240197333, -0.07732012294773337, -0.17953881089468854,
    -0.26646558438493667, -0.24185411997349338, -0.11884712206589038, -0.019166597443585516,
    -8.281565616922795e-05,
)
_ERROR_DENOMINATOR = (
    1.0, 7.169919926668226, 28.1209585344487, 66.68252090704092, 103.74787460545747, 104.58336784132229,
    66.70269770419736, 24.677937858568285, 4.603515292705946, 0.2921016708408597,
)
# (-x**2 stirling_slope(x) - 1/12) x**2, likewise
_DERIVATIVE_NUMERATOR = (
    -0.008333333333361314, -0.06551649288719263, -0.28042945057092594, -0.7262236435964315,
    -1.214111732270847, -1.257337378371861, -0.7119192585075559, -0.13210633473899155,
    -0.00013237658545781541,
)
_DERIVATIVE_DENOMINATOR = (
    1.0, 7.861979147017193, 34.12772450804488, 90.89063816472078, 161.4446741732548, 190.2312481815498,
    146.14823599192937, 68.19011514060307, 17.063598259888888, 1.6341799028704658,
)
# (trigamma(x) - u - u**2 / 2) x**3, likewise
_TRIGAMMA_NUMERATOR = (
    0.1666666666666154, 1.8105014780476956, 9.472574020277008, 29.730277991891185, 59.66076052214094,
    76.24586754869378, 57.768913375591424, 20.379248144385745, 2.2487473809503672e-06,
)
_TRIGAMMA_DENOMINATOR = (
    1.0, 10.863008868233123, 57.03544412533003, 180.55426958455942, 369.2287982500283, 492.03414247500325,
    412.5120450273931, 197.0545874419207, 40.75855229620049,
)
# fmt: on
_STIRLING_CONSTANT = 0.4189385332046727  # (log(2 pi) - 1) / 2
_STIRLING_START = 7.5
_ROOT_TWO_PI = 2.5066282746310007


def _reduce_gamma_argument(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return gammaln(2 + t) for some |t| <= 1/2, and the product that steps from there to 0 <= x < 7.5.

    By gamma(x + 1) = x gamma(x), the product multiplies gamma(2 + t) if x >= 1.5, and otherwise divides
    it. Each of its factors x - k is exact.
    """
    nearest_integer = call_intrinsic("rint", x)
    t = x - nearest_integer
    product = where(nearest_integer < 1.0, multiply_add(x, x, x), where(nearest_integer < 2.0, x, 1.0))
    for k in range(1, 6):
        product = where(nearest_integer >= k + 2.0, product * (x - k), product)
    return t * evaluate_polynomial(t, (*_NEAR_TWO[:2], evaluate_paired_polynomial(t, _NEAR_TWO[2:]))), product


@lane_function
def gamma(x: Lanes) -> Lanes:
    def evaluate_stirling_series() -> Lanes:
        u = 1.0 / x
        return (
            power(x, x - 0.5) * exp(-x) * (_ROOT_TWO_PI * exp(u * evaluate_polynomial(u * u, _STIRLING_FAR)))
        )

    near_two, product = _reduce_gamma_argument(x)
    small = where(x < 1.5, exp(near_two) / product, exp(near_two) * product)
    result = select_if_any(x >= _STIRLING_START, evaluate_stirling_series, small, likely=None)
    return select_if_any(
        (x <= 0.0) | (x > 140.0), lambda: call_libm("tgamma", x), result
    )  # the power overflows past 143


@lane_function
def gammaln(x: Lanes) -> Lanes:
    # Both regions are weight * log(argument) + rest, so that they share the logarithm.
    small = x < _STIRLING_START
    u = 1.0 / x
    rest = Variable(multiply_add(u, evaluate_polynomial(u * u, _STIRLING_FAR), _STIRLING_CONSTANT))
    argument, weight = Variable(x), Variable(x - 0.5)
    with emit_if(small.any()):
        near_two, product = _reduce_gamma_argument(x)
        rest.value = where(small, near_two, rest.value)
        argument.value = where(small, product, x)
        weight.value = where(small, where(x < 1.5, -1.0, 1.0), weight.value)
    result = multiply_add(weight.value, log(argument.value) - where(small, 0.0, 1.0), rest.value)
    return select_if_any(x < 0.0, lambda: where(x == -math.inf, x, call_libm("lgamma", x)), result)


def _evaluate_stirling_correction(
    u: Lanes, numerator: tuple[float, ...], denominator: tuple[float, ...]
) -> Lanes:
    return multiply_add(
        u * u, evaluate_polynomial(u, numerator) / evaluate_polynomial(u, denominator), 1 / 12
    )


def _compute_log_ratio(x: Lanes) -> Lanes:
    """log((x + 1) / x), with no overflow for a subnormal x."""
    return log1p(x) - log(x)


@lane_function
def stirling_error(x: Lanes) -> Lanes:
    small = x < 1.0
    u = 1.0 / where(small, x + 1.0, x)
    result = u * _evaluate_stirling_correction(u, _ERROR_NUMERATOR, _ERROR_DENOMINATOR)
    return select_if_any(
        small, lambda: result + multiply_add(x + 0.5, _compute_log_ratio(x), -1.0), result, likely=None
    )


@lane_function
def stirling_slope(x: Lanes) -> Lanes:
    small = x < 1.0
    u = 1.0 / where(small, x + 1.0, x)
    result = -(u * _evaluate_stirling_correction(u, _DERIVATIVE_NUMERATOR, _DERIVATIVE_DENOMINATOR)) * u
    return select_if_any(
        small, lambda: (result - 0.5 * u + _compute_log_ratio(x)) - 0.5 / x, result, likely=None
    )


def _shift_above_one(x: Lanes) -> Lanes:
    """Reflect a negative x to 1 - x, and step any other below 1 to 1 + x."""
    return where(x < 1.0, 1.0 + abs(x), x)


def _reduce_angle(x: Lanes) -> Lanes:
    """pi x, less the nearest multiple of pi."""
    return math.pi * (x - call_intrinsic("rint", x))


@lane_function
def digamma(x: Lanes) -> Lanes:
    def compute_cotangent() -> Lanes:
        angle = _reduce_angle(x)
        return where(angle == 0.0, math.nan, math.pi / call_libm("tan", angle))

    right = _shift_above_one(x)
    u = 1.0 / right
    result = multiply_add(
        -u,
        multiply_add(
            u, _evaluate_stirling_correction(u, _DERIVATIVE_NUMERATOR, _DERIVATIVE_DENOMINATOR), 0.5
        ),
        log(right),
    )
    return select_if_any(
        x < 1.0, lambda: result - select_if_any(x < 0.0, compute_cotangent, 1.0 / x), result, likely=None
    )


@lane_function
def trigamma(x: Lanes) -> Lanes:
    def compute_reflection() -> Lanes:
        cosecant = math.pi / call_libm("sin", _reduce_angle(x))
        return multiply_add(cosecant, cosecant, -result)

    u = 1.0 / _shift_above_one(x)
    ratio = evaluate_polynomial(u, _TRIGAMMA_NUMERATOR) / evaluate_polynomial(u, _TRIGAMMA_DENOMINATOR)
    result = multiply_add(u * u, multiply_add(u, ratio, 0.5), u)
    return select_if_any(x < 0.0, compute_reflection, where(x < 1.0, result + 1.0 / (x * x), result))
