"""Identities applied whenever a node is made, for the reference and the kernels alike.

Most give the stable form of what a user wrote: `log(expit(x))` must not become -inf at x = -800.
None folds `0 * x`, which would hide a NaN.
"""

from collections.abc import Callable

from fastelbo.graph.node import (
    IDENTITIES,
    Node,
    Op,
    View,
    add,
    divide,
    get_constant_value,
    is_literal,
    multiply,
    negative,
    subtract,
    unbroadcast,
)
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import Sum, logsumexp_over

# How many ops deep to look for an exponential under a log. Link functions are far shallower.
_MAX_SEARCH_DEPTH = 8


def register_identity[Identity: Callable[..., Node | None]](op: Op) -> Callable[[Identity], Identity]:
    """Register a function of the op's inputs that gives a better node, or None."""

    def register(function: Identity) -> Identity:
        IDENTITIES[op].append(function)
        return function

    return register


@register_identity(add)
def _simplify_add(x: Node, y: Node) -> Node | None:
    if is_literal(x, 0) or is_literal(y, 0):
        return y if is_literal(x, 0) else x
    return x - y.inputs[0] if y.op is negative else None


@register_identity(subtract)
def _simplify_subtract(x: Node, y: Node) -> Node | None:
    if is_literal(y, 0):
        return x
    if is_literal(x, 0):
        return -y
    if is_literal(x, 1) and (rest := _build_stable_complement(y)):
        return rest
    return x + y.inputs[0] if y.op is negative else None


def _build_stable_complement(p: Node) -> Node | None:
    """1 - p, where the subtraction would cancel."""
    if p.op is ew.expit:
        return ew.expit(-p.inputs[0])
    if p.op is ew.exp:
        return -ew.expm1(p.inputs[0])
    if p.op is negative and p.inputs[0].op is ew.expm1:
        return ew.exp(p.inputs[0].inputs[0])
    if isinstance(p.op, View) and (rest := _build_stable_complement(p.inputs[0])):
        return p.op.rebuild(p, [rest, *p.inputs[1:]])
    return None


@register_identity(multiply)
def _simplify_multiply(x: Node, y: Node) -> Node | None:
    for factor, other in (x, y), (y, x):
        if is_literal(factor, 1):
            return other
        if is_literal(factor, -1):
            return -other
    return None


@register_identity(divide)
def _simplify_divide(x: Node, y: Node) -> Node | None:
    if is_literal(x, -1):
        return -(1 / y)
    if (power := _match_one_plus(y)) and power.op is ew.exp:
        if x is power:
            return ew.expit(power.inputs[0])
        if x.op is multiply and power in x.inputs:
            return x.inputs[x.inputs[0] is power] * ew.expit(power.inputs[0])
        return x * ew.expit(-power.inputs[0])
    return x if is_literal(y, 1) else None


def _match_one_plus(x: Node) -> Node | None:
    """Return y if x is 1 + y."""
    if x.op is add and any(is_literal(term, 1) for term in x.inputs):
        return x.inputs[is_literal(x.inputs[0], 1)]
    return None


@register_identity(negative)
def _simplify_negative(x: Node) -> Node | None:
    return x.inputs[0] if x.op is negative else None


@register_identity(ew.absolute)
def _simplify_absolute(x: Node) -> Node | None:
    if x.op is negative:
        return ew.absolute(x.inputs[0])
    return x if x.op is ew.exp else None


@register_identity(ew.square)
def _simplify_square(x: Node) -> Node | None:
    return ew.square(x.inputs[0]) if x.op in (negative, ew.absolute) else None


@register_identity(ew.power)
def _simplify_power(x: Node, y: Node) -> Node | None:
    exponent = get_constant_value(y)
    if _has_exponential(x, _MAX_SEARCH_DEPTH, zeros=False) and (x.op is ew.exp or y.varies):
        return ew.exp(ew.log(x) * y)
    if exponent is None or exponent.ndim:
        return None
    by_exponent: dict[float, Callable[[], Node]] = {
        1: lambda: x,
        2: lambda: ew.square(x),
        3: lambda: ew.square(x) * x,
        4: lambda: ew.square(ew.square(x)),
        0.5: lambda: ew.sqrt(x),
        -0.5: lambda: 1 / ew.sqrt(x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / ew.square(x),
    }
    build = by_exponent.get(float(exponent))
    return build() if build else None


@register_identity(ew.where)
def _simplify_where(condition: Node, x: Node, y: Node) -> Node | None:
    if condition.ndim == 0 and (known := get_constant_value(condition)) is not None:
        return x if known else y
    return x if x is y else None


@register_identity(ew.weighted)
def _simplify_weighted(weight: Node, x: Node) -> Node | None:
    if weight.ndim or (known := get_constant_value(weight)) is None:
        return None
    return weight * x if known else weight


@register_identity(ew.log)
def _simplify_log(x: Node) -> Node | None:
    if term := _match_one_plus(x):
        return ew.log1p(term)
    if x.op is subtract and is_literal(x.inputs[0], 1):
        return ew.log1p(-x.inputs[1])
    if x.op is negative and x.inputs[0].op is ew.expm1:
        return ew.log1mexp(x.inputs[0].inputs[0])
    if x.op is ew.sqrt:
        return 0.5 * ew.log(x.inputs[0])
    return _build_stable_log(x) if x.varies and _has_exponential(x, _MAX_SEARCH_DEPTH) else None


@register_identity(ew.log1p)
def _simplify_log1p(x: Node) -> Node | None:
    if x.op is ew.exp:
        return ew.softplus(x.inputs[0])
    if x.op is negative and (rest := _build_stable_complement(x.inputs[0])):
        return ew.log(rest)
    return None


def _has_exponential(x: Node, depth: int, zeros: bool = True) -> bool:
    """Whether `x` cannot be negative, and is built from exponentials that may overflow or underflow.

    Its other factors are data, which may hold `zeros`.
    """
    if x.op in (ew.exp, ew.expit):
        return True
    if depth == 0 or not (isinstance(x.op, View | Sum) or x.op in (add, multiply, divide)):
        return False
    if isinstance(x.op, View):
        return _has_exponential(x.inputs[0], depth - 1, zeros)
    found = [_has_exponential(part, depth - 1, zeros) for part in x.inputs]
    if x.op in (multiply, divide):
        return any(found) and all(
            has or _is_positive_data(f, zeros) for has, f in zip(found, x.inputs, strict=True)
        )
    # Summing in log space costs an exponential a term, which is free only if each term has its own.
    return all(found) and all(_get_max_exponential_size(term) >= term.size for term in x.inputs)


def _get_max_exponential_size(x: Node) -> int:
    """The size of the largest exponential in an expression that `_has_exponential` accepted."""
    return x.size if x.op in (ew.exp, ew.expit) else max(map(_get_max_exponential_size, x.inputs), default=0)


def _is_positive_data(x: Node, zeros: bool) -> bool:
    data = get_constant_value(unbroadcast(x))
    return data is not None and not (data < 0 if zeros else data <= 0).any()


def _build_stable_log(x: Node) -> Node:
    if x.op is ew.exp:
        return x.inputs[0]
    if x.op is ew.expit:
        return -ew.softplus(-x.inputs[0])
    if isinstance(x.op, View):
        return x.op.rebuild(x, [ew.log(x.inputs[0]), *x.inputs[1:]])
    logs = [ew.log(part) for part in x.inputs]
    if isinstance(x.op, Sum):
        return logsumexp_over(logs[0], [axis for axis, n in enumerate(x.shape) if n == 1])
    return ew.logaddexp(*logs) if x.op is add else add(*logs) if x.op is multiply else subtract(*logs)
