"""Polynomials whose points or coefficients are traced."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, legendre, polynomial

from fastelbo.graph.tracing.conversion import as_array
from fastelbo.graph.tracing.frames.missing import may_be_nan
from fastelbo.graph.tracing.tracer import Tracer, register_function


def _replace_infinity(x: Any) -> Any:
    """NumPy's Horner schemes start from `0 * x`, so an infinite point gives NaN."""
    may_be_infinite = may_be_nan(x) if isinstance(x, Tracer) else np.isinf(x).any()
    return np.where(np.isinf(x), np.nan, x) if may_be_infinite else x


@register_function(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    x = _replace_infinity(as_array(x))
    result = np.zeros_like(x)
    for position, coefficient in enumerate(as_array(p)):
        result = (result * x if position else result) + coefficient
    return result


@register_function(np.vander)
def _vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    columns = [np.ones(len(x))]
    for _ in range((len(x) if N is None else N) - 1):
        columns.append(columns[-1] * x)
    return np.stack(columns if increasing else columns[::-1], -1)[:, :N]


def _evaluate_series(recurrence: Callable[[int, Any, Any, Any], Any], x: Any, c: Any) -> Any:
    """Sum a basis that starts with 1 and x. `recurrence(n, x, P[n], P[n - 1])` gives P[n + 1]."""
    x, c = as_array(x), np.atleast_1d(as_array(c))
    x = _replace_infinity(x) if recurrence is _RECURRENCES[polynomial.polyval] else x
    basis = [np.ones(x.shape), x]
    for n in range(1, len(c) - 1):
        basis.append(recurrence(n, x, basis[n], basis[n - 1]))
    return np.tensordot(c, np.stack(basis[: len(c)]), (0, 0))


_RECURRENCES: dict[Any, Callable[[int, Any, Any, Any], Any]] = {
    polynomial.polyval: lambda n, x, current, previous: x * current,
    chebyshev.chebval: lambda n, x, current, previous: 2 * x * current - previous,
    legendre.legval: lambda n, x, current, previous: ((2 * n + 1) * x * current - n * previous) / (n + 1),
}
for _function, _recurrence in _RECURRENCES.items():
    register_function(_function)(functools.partial(_evaluate_series, _recurrence))
