"""Logarithms of the incomplete gamma and beta functions, with two derivatives in every argument.

The tail on x's side of the mean is a power term over a continued fraction, and the other is its
complement. One fraction serves all: that of DiDonato and Morris (1992) for the beta function, which
becomes the gamma function's as either shape grows. The power terms are in Stirling's form, so large
shapes do not cancel.

The fraction is slowest at the mean, where it takes about 10 * shape**(1/3) terms. With every shape
above 1e12, and x within 0.1 SD of the mean, it can reach its limit; the result is then NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from fastelbo.graph.node import Adjoints, Elementwise, Node, Operand, as_node, define_composite_op
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.continued_fraction import evaluate_fraction
from fastelbo.graph.ops.special_definitions import define_helper_op, intern_scalar
from fastelbo.graph.ops.special_gamma import (
    HALF_LOG_TWO_PI,
    build_digamma_minus_log,
    build_log1p_remainder,
    build_trigamma_difference,
    log_beta,
    stirling_error,
    trigamma,
)

# A beta shape that stands for infinity, and whose square is finite.
_INFINITE_SHAPE = intern_scalar(2.0**500)
# Below this shape a tail is too near 1 to subtract from it, and its complement is linear in the shape.
_MIN_SHAPE = intern_scalar(1e-7)
_NAN = intern_scalar(math.nan)

# F(a, b, x, gap) = x**a (1 - x)**b / (beta(a, b) betainc(a, b, x)), given gap = a (1 - x) - b x > -1
beta_fraction = define_helper_op("beta_fraction", partial(evaluate_fraction, 0))
# The first and second derivatives of log F, when a, b and gap change at the three further rates
beta_fraction_slope = define_helper_op("beta_fraction_slope", partial(evaluate_fraction, 1))
beta_fraction_curvature = define_helper_op("beta_fraction_curvature", partial(evaluate_fraction, 2))


def _build_log_ratio(base: Node, step: Node, log_sum: Node) -> Node:
    """log((base + step) / base), given log(base + step) for when `step` is close to `-base`."""
    t = step / base
    return ew.where(
        ew.less(intern_scalar(-0.9), t) * ew.less(t, math.inf), ew.log1p(t), log_sum - ew.log(base)
    )


def build_gamma_fraction_arguments(a: Node, x: Node, lower: Node) -> tuple[Node, Node, Node, Node]:
    """The arguments of `beta_fraction` for the lower or the upper tail of Gamma(a, 1)."""
    pairs = (a, _INFINITE_SHAPE), (_INFINITE_SHAPE, a), (x / _INFINITE_SHAPE, 1.0), (a - x, x - a)
    first, second, point, gap = (ew.where(lower, *pair) for pair in pairs)
    return first, second, point, gap


def build_log_gamma_tail(a: Node, x: Node, lower: Node) -> Node:
    """The log of that tail, where `lower` is x < a + 1."""
    deficit = build_log1p_remainder(a, x - a, _build_log_ratio(a, x - a, ew.log(x)))
    power = 0.5 * ew.log(a) - intern_scalar(HALF_LOG_TWO_PI) - stirling_error(a) - deficit
    return power - ew.log(beta_fraction(*build_gamma_fraction_arguments(a, x, lower)))


def _differentiate_gamma_fraction(op: Elementwise, a: Node, x: Node, lower: Node) -> Node:
    """The derivative of log F in the gamma shape `a`, of the order that `op` computes."""
    return op(*build_gamma_fraction_arguments(a, x, lower), lower, 1 - lower, 2 * lower - 1)


def _build_gamma_tail_by_shape(a: Node, x: Node, lower: Node) -> Node:
    by_power = _build_log_ratio(a, x - a, ew.log(x)) - build_digamma_minus_log(a)
    return by_power - _differentiate_gamma_fraction(beta_fraction_slope, a, x, lower)


def _build_gamma_tail_by_point(a: Node, x: Node, lower: Node) -> Node:
    return (2 * lower - 1) * beta_fraction(*build_gamma_fraction_arguments(a, x, lower)) / x


def _build_gamma_mixed_derivative(a: Node, x: Node, lower: Node) -> Node:
    slope = _differentiate_gamma_fraction(beta_fraction_slope, a, x, lower)
    return log_gamma_tail_by_point(a, x, lower) * slope


def _differentiate_gamma_tail_by_shape(g: Node, out: Node, a: Node, x: Node, lower: Node) -> Adjoints:
    by_a = -trigamma(a) - _differentiate_gamma_fraction(beta_fraction_curvature, a, x, lower)
    return g * by_a, g * _build_gamma_mixed_derivative(a, x, lower), None


def _differentiate_gamma_tail_by_point(g: Node, out: Node, a: Node, x: Node, lower: Node) -> Adjoints:
    return g * _build_gamma_mixed_derivative(a, x, lower), g * (out * ((a - 1 - x) / x - out)), None


# The partial derivatives of the log tail are ops, so that their own derivatives have closed forms.
log_gamma_tail_by_shape = define_composite_op(
    "log_gamma_tail_by_shape", _build_gamma_tail_by_shape, _differentiate_gamma_tail_by_shape
)
log_gamma_tail_by_point = define_composite_op(
    "log_gamma_tail_by_point", _build_gamma_tail_by_point, _differentiate_gamma_tail_by_point
)
_log_gamma_tail = define_composite_op(
    "log_gamma_tail",
    build_log_gamma_tail,
    lambda g, out, *inputs: (
        g * log_gamma_tail_by_shape(*inputs),
        g * log_gamma_tail_by_point(*inputs),
        None,
    ),
)


def _build_beta_terms(a: Node, b: Node, x: Node, y: Node) -> tuple[Node, Node, Node]:
    """The gap, and the logarithms of x and y over their means."""
    gap, log_total = a * y - b * x, ew.log(a + b)
    return (
        gap,
        _build_log_ratio(a, -gap, log_total + ew.log(x)),
        _build_log_ratio(b, gap, log_total + ew.log(y)),
    )


def _build_log_beta_tail(a: Node, b: Node, x: Node, y: Node) -> Node:
    gap, log_x, log_y = _build_beta_terms(a, b, x, y)
    deficit = build_log1p_remainder(a, -gap, log_x) + build_log1p_remainder(b, gap, log_y)
    errors = stirling_error(a + b) - stirling_error(a) - stirling_error(b)
    power = 0.5 * ew.log(a / (a + b) * b) - intern_scalar(HALF_LOG_TWO_PI) + errors - deficit
    return power - ew.log(beta_fraction(a, b, x, gap))


def _differentiate_beta_fraction(op: Elementwise, inputs: Sequence[Node], da: Operand, db: Operand) -> Node:
    """The derivative of log F along (da, db) in the shapes, of the order that `op` computes."""
    a, b, x, y = inputs
    return op(a, b, x, a * y - b * x, da, db, ew.weighted(da, y) - ew.weighted(db, x))


def _build_beta_tail_by_shape(index: int, *inputs: Node) -> Node:
    """The derivative of the log tail in a, for `index` 0, or in b, for `index` 1."""
    digammas = build_digamma_minus_log(inputs[0] + inputs[1]) - build_digamma_minus_log(inputs[index])
    slope = _differentiate_beta_fraction(beta_fraction_slope, inputs, 1 - index, index)
    return _build_beta_terms(*inputs)[1 + index] + digammas - slope


def _build_beta_mixed_derivative(index: int, inputs: Sequence[Node]) -> Node:
    slope = _differentiate_beta_fraction(beta_fraction_slope, inputs, 1 - index, index)
    return _log_beta_tail_by_point(*inputs) * slope


def _assign_point_adjoint(adjoint: Node, x: Node, y: Node) -> tuple[Node, Node]:
    """y is 1 - x, so the whole adjoint may go to either. The smaller has the more accurate derivative."""
    return ew.where(ew.less(x, y), adjoint, 0), ew.where(ew.less(x, y), 0, -adjoint)


def _differentiate_beta_tail_by_shape(index: int, g: Node, out: Node, *inputs: Node) -> Adjoints:
    a, b, x, y = inputs
    in_a, in_b, in_both = (
        _differentiate_beta_fraction(beta_fraction_curvature, inputs, *direction)
        for direction in ((1, 0), (0, 1), (1, b / a))
    )
    # The polarisation identity, along a direction that changes both shapes by the same fraction.
    by_other = trigamma(a + b) - 0.5 * ((in_both - in_a) * (a / b) - in_b * (b / a))
    by_same = build_trigamma_difference(inputs[index], inputs[1 - index]) - (in_b if index else in_a)
    by_a, by_b = (by_other, by_same) if index else (by_same, by_other)
    return g * by_a, g * by_b, *_assign_point_adjoint(g * _build_beta_mixed_derivative(index, inputs), x, y)


def _differentiate_beta_tail_by_point(g: Node, out: Node, *inputs: Node) -> Adjoints:
    a, b, x, y = inputs
    by_a, by_b = (g * _build_beta_mixed_derivative(index, inputs) for index in range(2))
    return by_a, by_b, *_assign_point_adjoint(g * (out * ((a - 1) / x - (b - 1) / y - out)), x, y)


def _differentiate_log_beta_tail(g: Node, out: Node, *inputs: Node) -> Adjoints:
    by_a, by_b = (g * op(*inputs) for op in _log_beta_tail_by_shapes)
    return by_a, by_b, *_assign_point_adjoint(g * _log_beta_tail_by_point(*inputs), *inputs[2:])


_log_beta_tail_by_shapes = [
    define_composite_op(
        f"log_beta_tail_by_{name}",
        partial(_build_beta_tail_by_shape, index),
        partial(_differentiate_beta_tail_by_shape, index),
    )
    for index, name in enumerate("ab")
]
_log_beta_tail_by_point = define_composite_op(
    "log_beta_tail_by_point",
    lambda a, b, x, y: beta_fraction(a, b, x, a * y - b * x) / (x * y),
    _differentiate_beta_tail_by_point,
)
_log_beta_tail = define_composite_op("log_beta_tail", _build_log_beta_tail, _differentiate_log_beta_tail)


def _build_tail_and_complement(
    tail: Callable[[Node], Node], shape: Node, floor: Node, empty: Node
) -> tuple[Node, Node]:
    """tail(shape) and its complement, as logarithms. `empty` marks a tail of no mass."""
    tiny = ew.less(shape, floor)
    direct = tail(ew.where(tiny, floor, shape))
    complement = ew.log1mexp(direct) + ew.where(tiny, ew.log(shape / floor), 0)
    direct = ew.where(tiny, ew.log1mexp(complement), direct)
    return ew.where(empty, -math.inf, direct), ew.where(empty, 0, complement)


def _build_log_gamma_tails(a: Node, x: Node) -> tuple[Node, Node]:
    x = ew.where(ew.less(x, 0), _NAN, x)  # a negative x would run the fraction to its term limit
    lower = ew.less(x, a + 1)
    empty = (ew.equal(x, 0) + ew.equal(x, math.inf)) * ew.less(0, a)
    direct, complement = _build_tail_and_complement(
        lambda shape: _log_gamma_tail(shape, x, lower), a, _MIN_SHAPE * lower, empty
    )
    return ew.where(lower, direct, complement), ew.where(lower, complement, direct)


def log_gammainc(a: Operand, x: Operand) -> Node:
    """log(gammainc(a, x)), the log CDF of Gamma(a, 1)."""
    return _build_log_gamma_tails(as_node(a), as_node(x))[0]


def log_gammaincc(a: Operand, x: Operand) -> Node:
    """log(gammaincc(a, x)), the log survival function of Gamma(a, 1)."""
    return _build_log_gamma_tails(as_node(a), as_node(x))[1]


def _build_log_beta_tails(a: Node, b: Node, x: Node, y: Node) -> tuple[Node, Node]:
    lower = ew.less(x * (b + 1), y * (a + 1))
    a, b, x, y = (ew.where(lower, *pair) for pair in ((a, b), (b, a), (x, y), (y, x)))
    empty = ew.equal(x, 0) * ew.less(0, a) * ew.less(0, b)
    direct, complement = _build_tail_and_complement(
        lambda shape: _log_beta_tail(shape, b, x, y), a, _MIN_SHAPE * ew.minimum(b, 1), empty
    )
    return ew.where(lower, direct, complement), ew.where(lower, complement, direct)


def log_betainc(a: Operand, b: Operand, x: Operand) -> Node:
    """log(betainc(a, b, x)), the log CDF of Beta(a, b)."""
    x = as_node(x)
    return _build_log_beta_tails(as_node(a), as_node(b), x, 1 - x)[0]


def log_betaincc(a: Operand, b: Operand, x: Operand) -> Node:
    """log(1 - betainc(a, b, x)), the log survival function of Beta(a, b)."""
    x = as_node(x)
    return _build_log_beta_tails(as_node(a), as_node(b), x, 1 - x)[1]


def log_stdtr(df: Operand, t: Operand) -> Node:
    """log(stdtr(df, t)), the log CDF of Student's t. It is -inf below t = -1e154."""
    df, t = ew.minimum(df, intern_scalar(1e100)), as_node(t)  # indistinguishable from an infinite df
    square, half, log_two = ew.square(t), as_node(0.5), intern_scalar(math.log(2))
    log_tails = _build_log_beta_tails(0.5 * df, half, 1 / (1 + square / df), 1 / (1 + df / square))[0]
    outside = log_tails - log_two
    # `square` has a zero derivative at t = 0, so use the CDF's linearisation there.
    linearised = ew.log1p(2 * t * ew.exp(-log_beta(0.5 * df, half)) / ew.sqrt(df)) - log_two
    general = ew.where(ew.less(t, 0), outside, ew.log1mexp(outside))
    return ew.where(ew.less(square, intern_scalar(1e-16) * ew.minimum(df, 1)), linearised, general)
