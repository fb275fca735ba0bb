"""The continued fraction of the incomplete beta and gamma functions (DiDonato and Morris, 1992).

Its derivatives come from running the same recurrence on truncated Taylor series. The recurrence is generic
in its number type, so kernels run it on SIMD vectors and the reference on NumPy arrays.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_TERMS = 100_000


@dataclass(frozen=True)
class TaylorSeries:
    """The coefficients of a Taylor series in one variable, from degree 0. All operands have as many."""

    coefficients: Sequence[Any]

    def __add__(self, other: Any) -> TaylorSeries:
        if isinstance(other, TaylorSeries):
            return TaylorSeries(list(map(operator.add, self.coefficients, other.coefficients, strict=True)))
        return TaylorSeries([self.coefficients[0] + other, *self.coefficients[1:]])

    def __neg__(self) -> TaylorSeries:
        return TaylorSeries([-x for x in self.coefficients])

    def __mul__(self, other: Any) -> TaylorSeries:
        x = self.coefficients
        if isinstance(other, TaylorSeries):
            return TaylorSeries([_convolve(x[: k + 1], other.coefficients[: k + 1]) for k in range(len(x))])
        return TaylorSeries([coefficient * other for coefficient in x])

    def compute_reciprocal(self) -> TaylorSeries:
        result = [1.0 / self.coefficients[0]]
        for k in range(1, len(self.coefficients)):
            result.append(-_convolve(self.coefficients[1 : k + 1], result) * result[0])
        return TaylorSeries(result)


def _convolve(x: Sequence[Any], y: Sequence[Any]) -> Any:
    return functools.reduce(operator.add, map(operator.mul, x, y[::-1], strict=True))


# The partial sum of Steed's method, the reciprocal of its last denominator, and the factor of its next term.
type SteedState = Sequence[TaylorSeries]


class BetaFraction:
    """F(a, b, x, gap), as a Taylor series of degree `order` when (a, b, gap) change at the given `rates`."""

    def __init__(self, order: int, a: Any, b: Any, x: Any, gap: Any, *rates: Any) -> None:
        self._order, self._x = order, x
        self._a, self._b, self._gap = (
            TaylorSeries([value, rate, 0.0][: order + 1])
            for value, rate in zip((a, b, gap), rates or (0.0,) * 3, strict=True)
        )

    def make_initial_state(self) -> SteedState:
        zero = TaylorSeries([0.0] * (self._order + 1))
        return self._a * (self._a + 1.0).compute_reciprocal() * (self._gap + 1.0), zero, zero + 1.0

    def add_term(self, state: SteedState, m: Any) -> tuple[SteedState, Any]:
        """Return the state after term `m`, and whether any coefficient of the sum still changed."""
        a, b, x = self._a, self._b, self._x
        total, inverse, carry = state
        reciprocal = (a + (2.0 * m - 1.0)).compute_reciprocal()
        shared = (b + -m) * x * reciprocal * m
        numerator = shared * ((a + (m - 1.0)) * reciprocal) * ((a + b + (m - 1.0)) * x)
        ratio = (a + m) * (a + (2.0 * m + 1.0)).compute_reciprocal()
        denominator = shared + m + ratio * (self._gap + (1.0 + m * (2.0 - x)))
        inverse = (denominator + numerator * inverse).compute_reciprocal()
        change = numerator * inverse * carry
        total += change
        pairs = zip(change.coefficients, total.coefficients, strict=True)
        is_active = functools.reduce(operator.or_, (abs(step) > 1e-17 * abs(part) for step, part in pairs))
        return (total, inverse, -inverse * change), is_active


def extract_result(coefficients: Sequence[Any]) -> Any:
    """Return F from a series of degree 0, and otherwise the derivative of log F of the series' degree."""
    value, *higher = coefficients
    if not higher:
        return value
    first = higher[0] / value
    return first if len(higher) == 1 else 2.0 * higher[1] / value - first * first


def evaluate_fraction(order: int, *arguments: np.ndarray) -> np.ndarray:
    """Sum a `BetaFraction` in NumPy. The result is NaN where it has not converged after MAX_TERMS."""
    shape = np.broadcast_shapes(*(x.shape for x in arguments))
    columns = [np.broadcast_to(x, shape).ravel() for x in arguments]
    result, pending = np.full(columns[0].shape, np.nan), np.arange(columns[0].size)
    fraction = BetaFraction(order, *columns)
    state = fraction.make_initial_state()
    for m in range(1, MAX_TERMS):
        state, is_active = fraction.add_term(state, m)
        if not is_active.all():
            result[pending[~is_active]] = extract_result(state[0].coefficients)[~is_active]
            pending = pending[is_active]
            fraction = BetaFraction(order, *(x[pending] for x in columns))
            state = [TaylorSeries([x[is_active] for x in series.coefficients]) for series in state]
        if not pending.size:
            break
    return result.reshape(shape)
