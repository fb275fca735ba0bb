"""Modified Bessel functions of orders 0 and 1, scaled by exp(-|x|), from their two series (DLMF 10)."""

import math
from collections.abc import Iterable

from fastelbo.compiler.cpu.lanes.control import select_if_any
from fastelbo.compiler.cpu.lanes.exponential import exp_nonpositive
from fastelbo.compiler.cpu.lanes.registry import lane_function
from fastelbo.compiler.cpu.lanes.values import (
    Lanes,
    call_intrinsic,
    copysign,
    evaluate_paired_polynomial,
    evaluate_polynomial,
)
from fastelbo.graph.ops.special_bessel import ASYMPTOTIC_START, compute_asymptotic_coefficients

# The terms that leave out under 3e-17 of a power series: up to the short series' end, and beyond it.
_SHORT_END, _SHORT_TERMS, _POWER_TERMS = 6.0, 18, 35


def _evaluate_power_series(order: int, x: Lanes) -> Lanes:
    """The unscaled function."""
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_POWER_TERMS)]
    square = 0.25 * x * x
    tail = select_if_any(
        x > _SHORT_END, lambda: evaluate_paired_polynomial(square, terms[_SHORT_TERMS:]), 0.0, likely=None
    )
    total = evaluate_polynomial(square, [*terms[:_SHORT_TERMS], tail])
    return total * (0.5 * x) if order else total


def _compute_scaled_bessel(x: Lanes, power_series: Lanes, asymptotic_coefficients: Iterable[float]) -> Lanes:
    """For x >= 0, from an unscaled power series and the coefficients of an asymptotic one."""

    def evaluate_asymptotic_series() -> Lanes:
        return evaluate_polynomial(
            1.0 / x, [float(term) for term in asymptotic_coefficients]
        ) / call_intrinsic("sqrt", x)

    return select_if_any(
        x > ASYMPTOTIC_START, evaluate_asymptotic_series, power_series * exp_nonpositive(-x), likely=None
    )


@lane_function
def i0e(x: Lanes) -> Lanes:
    return _compute_scaled_bessel(
        abs(x), _evaluate_power_series(0, abs(x)), compute_asymptotic_coefficients(0)
    )


@lane_function
def i1e(x: Lanes) -> Lanes:
    return copysign(
        _compute_scaled_bessel(abs(x), _evaluate_power_series(1, abs(x)), compute_asymptotic_coefficients(1)),
        x,
    )


@lane_function
def bessel_gap(x: Lanes) -> Lanes:
    """i0e(x) - i1e(x), for x >= 0."""
    return _compute_scaled_bessel(
        x,
        _evaluate_power_series(0, x) - _evaluate_power_series(1, x),
        compute_asymptotic_coefficients(0) - compute_asymptotic_coefficients(1),
    )
