"""The continued fraction of the incomplete beta and gamma functions, and two derivatives of its log.

`graph.ops.continued_fraction` defines the recurrence.
"""

import math

from fastelbo.compiler.cpu.lanes.control import emit_while
from fastelbo.compiler.cpu.lanes.memory import Variable
from fastelbo.compiler.cpu.lanes.registry import lane_function
from fastelbo.compiler.cpu.lanes.values import Lanes, Mask, where
from fastelbo.graph.ops.continued_fraction import MAX_TERMS, BetaFraction, TaylorSeries, extract_result


def _sum_fraction(order: int, *arguments: Lanes) -> Lanes:
    """A lane stops when it converges, so its result does not depend on the other lanes."""
    fraction = BetaFraction(order, *arguments)
    variables = [
        [Variable(Lanes.coerce(x)) for x in series.coefficients] for series in fraction.make_initial_state()
    ]
    term_index, is_active = Variable(Lanes.coerce(1.0)), Variable(Mask.coerce(True))
    with emit_while(lambda: (is_active.value & (term_index.value < float(MAX_TERMS))).any()):
        state = [TaylorSeries([x.value for x in row]) for row in variables]
        new_state, has_changed = fraction.add_term(state, term_index.value)
        for row, series in zip(variables, new_state, strict=True):
            for variable, coefficient in zip(row, series.coefficients, strict=True):
                variable.value = where(is_active.value, coefficient, variable.value)
        is_active.value &= has_changed
        term_index.value += 1.0
    return where(is_active.value, math.nan, extract_result([x.value for x in variables[0]]))


@lane_function
def beta_fraction(a: Lanes, b: Lanes, x: Lanes, gap: Lanes) -> Lanes:
    return _sum_fraction(0, a, b, x, gap)


@lane_function
def beta_fraction_slope(
    a: Lanes, b: Lanes, x: Lanes, gap: Lanes, by_a: Lanes, by_b: Lanes, by_gap: Lanes
) -> Lanes:
    return _sum_fraction(1, a, b, x, gap, by_a, by_b, by_gap)


@lane_function
def beta_fraction_curvature(
    a: Lanes, b: Lanes, x: Lanes, gap: Lanes, by_a: Lanes, by_b: Lanes, by_gap: Lanes
) -> Lanes:
    return _sum_fraction(2, a, b, x, gap, by_a, by_b, by_gap)
