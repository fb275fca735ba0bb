"""Elementwise ops beyond arithmetic. Booleans are 0.0 and 1.0, and anything but zero is true."""

import math

import numpy as np
from scipy import special

from fastelbo.graph.node import Adjoints, Elementwise, Node, Op, define_composite_op

less = Elementwise("less", np.less, None)
less_equal = Elementwise("less_equal", np.less_equal, None)
equal = Elementwise("equal", np.equal, None)
not_equal = Elementwise("not_equal", np.not_equal, None)
sign = Elementwise("sign", np.sign, None)
floor = Elementwise("floor", np.floor, None)
ceil = Elementwise("ceil", np.ceil, None)
rint = Elementwise("rint", np.rint, None)
trunc = Elementwise("trunc", np.trunc, None)
stop_gradient = Elementwise("stop_gradient", np.positive, None, expand=lambda x: x)

where: Elementwise = Elementwise(
    "where", np.where, lambda g, out, c, x, y: (None, where(c, g, 0), where(c, 0, g)), discards=True
)


# where(adjoint, part, 0), for a `part` that is proportional to `adjoint`: zero times NaN becomes zero.
# Unlike `where`, it keeps the derivative of a finite `part` at an adjoint that is zero only at this point.
_zero_guard = define_composite_op(
    "zero_guard",
    lambda adjoint, part: where(adjoint, part, 0),
    lambda g, out, adjoint, part: (None, where(adjoint, g, where(part, 0, g))),
    discards=True,
)


def guard_zero_adjoint(adjoint: Node, part: Node) -> Node:
    """Return `part`, which is proportional to `adjoint`, with zero wherever `adjoint` is zero."""
    return _zero_guard(adjoint, part) if adjoint.varies else where(adjoint, part, 0)


def _select_maximum_adjoint(g: Node, x: Node, y: Node) -> Node:
    """A tie splits the adjoint evenly."""
    return where(less(y, x), g, where(equal(x, y), 0.5 * g, 0))


maximum = Elementwise(
    "maximum",
    np.maximum,
    lambda g, out, x, y: (_select_maximum_adjoint(g, x, y), _select_maximum_adjoint(g, y, x)),
    discards=True,
)
minimum = Elementwise(
    "minimum",
    np.minimum,
    lambda g, out, x, y: (_select_maximum_adjoint(g, y, x), _select_maximum_adjoint(g, x, y)),
    discards=True,
)
absolute = Elementwise("absolute", np.abs, lambda g, out, x: (g * sign(x),))
remainder = Elementwise("remainder", np.remainder, lambda g, out, x, y: (g, -g * rint((x - out) / y)))

square = Elementwise("square", np.square, lambda g, out, x: (2 * g * x,), expand=lambda x: x * x)
# A root's derivative at zero is defined as zero. An exact zero, such as a point's distance from itself, is
# structural, and an infinite derivative would turn its zero gradient into NaN.
sqrt = Elementwise("sqrt", np.sqrt, lambda g, out, x: (where(out, 0.5 * g / out, 0),))
cbrt = Elementwise("cbrt", np.cbrt, lambda g, out, x: (where(out, g / (3 * square(out)), 0),))
hypot = Elementwise(
    "hypot", np.hypot, lambda g, out, x, y: (where(out, g * x / out, 0), where(out, g * y / out, 0))
)
exp: Elementwise = Elementwise("exp", np.exp, lambda g, out, x: (g * out,))
expm1 = Elementwise("expm1", np.expm1, lambda g, out, x: (g * exp(x),))
log = Elementwise("log", np.log, lambda g, out, x: (g / x,))
log1p = Elementwise("log1p", np.log1p, lambda g, out, x: (g / (1 + x),))
# Cheaper than exp, since it need not handle overflow.
exp_nonpositive = Elementwise("exp_nonpositive", np.exp, lambda g, out, x: (g * out,))
# Cheaper than log1p, for arguments between 0 and 1.
log1p_fraction = Elementwise("log1p_fraction", np.log1p, log1p.rule)


def _build_power_derivative(x: Node, y: Node, value: Node) -> Node:
    derivative_at_zero = where(less(y, 0), -math.inf, equal(y, 1))
    return where(x, where(value, y * value / x, 0), derivative_at_zero)


def _differentiate_power_derivative(g: Node, out: Node, x: Node, y: Node, value: Node) -> Adjoints:
    by_x = weighted(y * (y - 1), power(x, y - 2))
    by_y = power(x, y - 1) + weighted(out, log(x))
    return weighted(g, by_x), weighted(g, by_y), None


# y * x**(y - 1), given value = x**y
_power_derivative = define_composite_op(
    "power_derivative", _build_power_derivative, _differentiate_power_derivative
)
power: Elementwise = Elementwise(
    "power",
    np.power,
    lambda g, out, x, y: (g * _power_derivative(x, y, out), g * where(out, out * log(x), 0)),
)

sin: Elementwise = Elementwise("sin", np.sin, lambda g, out, x: (g * cos(x),))
cos: Elementwise = Elementwise("cos", np.cos, lambda g, out, x: (-g * sin(x),))
tan = Elementwise("tan", np.tan, lambda g, out, x: (g * (1 + square(out)),))
sinh: Elementwise = Elementwise("sinh", np.sinh, lambda g, out, x: (g * cosh(x),))
cosh: Elementwise = Elementwise("cosh", np.cosh, lambda g, out, x: (g * sinh(x),))
tanh = Elementwise("tanh", np.tanh, lambda g, out, x: (g * ((1 - out) * (1 + out)),))
arcsin = Elementwise("arcsin", np.arcsin, lambda g, out, x: (g / sqrt((1 - x) * (1 + x)),))
arccos = Elementwise("arccos", np.arccos, lambda g, out, x: (-g / sqrt((1 - x) * (1 + x)),))
arctan = Elementwise("arctan", np.arctan, lambda g, out, x: (g / (1 + square(x)),))
arcsinh = Elementwise("arcsinh", np.arcsinh, lambda g, out, x: (g / hypot(x, 1),))
arccosh = Elementwise("arccosh", np.arccosh, lambda g, out, x: (g / (sqrt(x - 1) * sqrt(x + 1)),))
arctanh = Elementwise("arctanh", np.arctanh, lambda g, out, x: (g / ((1 - x) * (1 + x)),))
arctan2 = Elementwise(
    "arctan2",
    np.arctan2,
    lambda g, out, y, x: (g * x / (square(x) + square(y)), -g * y / (square(x) + square(y))),
)


# The logistic family expands to one shared exponential, which cannot overflow.
def _exp_negative_abs(x: Node) -> Node:
    return exp_nonpositive(-absolute(x))


# x - y, but zero for equal infinities
_subtract_allowing_inf = define_composite_op(
    "subtract_allowing_inf",
    lambda x, y: where(equal(x, y), 0, x - y),
    lambda g, out, x, y: (g, -g),
    discards=True,
)


expit: Elementwise = Elementwise(
    "expit",
    special.expit,
    lambda g, out, x: (g * (out * expit(-x)),),
    expand=lambda x: where(less(0, x), 1, _exp_negative_abs(x)) * (1 / (1 + _exp_negative_abs(x))),
)
softplus = Elementwise(
    "softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    lambda g, out, x: (g * expit(x),),
    expand=lambda x: where(less(0, x), x, 0) + log1p_fraction(_exp_negative_abs(x)),
)
logaddexp = Elementwise(
    "logaddexp",
    np.logaddexp,
    lambda g, out, x, y: (g * expit(_subtract_allowing_inf(x, y)), g * expit(-_subtract_allowing_inf(x, y))),
    expand=lambda x, y: (
        where(less(0, _subtract_allowing_inf(x, y)), x, y)
        + log1p_fraction(_exp_negative_abs(_subtract_allowing_inf(x, y)))
    ),
    discards=True,
)
# exp(x - largest), for a fixed `largest` that is no less than x, and may be infinite.
exp_relative = Elementwise(
    "exp_relative",
    lambda x, largest: np.exp(np.where(x == largest, 0.0, x - largest)),
    lambda g, out, x, largest: (g * out, None),
    expand=lambda x, largest: exp_nonpositive(_subtract_allowing_inf(x, largest)),
    discards=True,
)
# log(1 - p), given also an accurate p - 1. It appears only in kernels, after differentiation.
_log_complement = Elementwise(
    "log_complement",
    lambda p, p_minus_one: np.where(p > 0.5, np.log(-p_minus_one), np.log1p(-p)),
    lambda g, out, p, p_minus_one: (None, g / p_minus_one),
)
# log(1 - exp(x)) for x <= 0. Each form is accurate on one side of log(1/2) (Maechler, 2012).
log1mexp = Elementwise(
    "log1mexp",
    lambda x: np.where(x > -math.log(2), np.log(-np.expm1(x)), np.log1p(-np.exp(x))),
    lambda g, out, x: (g * (exp(x) / expm1(x)),),
    expand=lambda x: _log_complement(exp(x), expm1(x)),
)
# x * y, but zero where x is zero, whatever y is: the product in xlogy.
weighted: Elementwise = Elementwise(
    "weighted",
    lambda x, y: np.where(x == 0, 0.0, x * y),
    lambda g, out, x, y: (g * y, g * x),
    expand=lambda x, y: where(x, x * y, 0),
    discards=True,
)


def is_slow(op: Op) -> bool:
    """Whether an op is elementwise, and more than arithmetic, a comparison or a selection."""
    return isinstance(op, Elementwise) and not (
        op.code or not op.rule or op.discards or op in (absolute, square)
    )
