"""Abstract interpretation that finds where data make a value infinite and a later op makes it finite again.

With a dose of 0, `expit(slope * log(dose))` is smooth in `slope`, but the chain rule multiplies a zero
adjoint by an infinity. Each node gets the set of special values that its elements may take at every draw.
The sets are over-approximations, whose only cost is an unnecessary guard in the gradient.
"""

import enum
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastelbo.graph.feeds import Feed
from fastelbo.graph.node import LITERALS, Constant, Elementwise, Node, View, multiply
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.linalg import cholesky
from fastelbo.graph.ops.reductions import Contract
from fastelbo.graph.ops.views import Pad, Scatter
from fastelbo.graph.traversal import sort_topologically
lazy from fastelbo.graph.ops import loops  # it imports this module through `gradient`


class Magnitude(enum.Flag):
    """The absolute values that an element may have. ONE matters since 1 - x and log(x) turn it into ZERO."""

    ZERO = enum.auto()
    ONE = enum.auto()
    INFINITE = enum.auto()
    GENERIC = enum.auto()


_SPECIAL = {0.0: Magnitude.ZERO, 1.0: Magnitude.ONE, math.inf: Magnitude.INFINITE}
_ALL = ~Magnitude(0)


def find_absorbing_nodes(order: Sequence[Node]) -> set[Node]:
    """Return the nodes of a topological `order` that may map an infinite input to a finite result."""
    return _propagate_magnitudes(order, {})[1]


def _propagate_magnitudes(
    order: Sequence[Node], given: Mapping[Node, Magnitude]
) -> tuple[dict[Node, Any], set[Node]]:
    """Return each node's `Magnitude`, or a list of them for a loop, and the absorbing nodes."""
    magnitudes: dict[Node, Any] = {}
    absorbing = set()
    for node in order:
        op, inputs, is_absorbing = node.op, [magnitudes[x] for x in node.inputs], False
        result: Any
        if isinstance(op, loops.Loop):
            result, is_absorbing = _propagate_through_loop(op, inputs)
        elif not inputs:
            result = given.get(node) or _classify_leaf(node)
        elif isinstance(op, loops.LoopResult):
            result = inputs[0][op.position]
        elif isinstance(op, Elementwise):
            result, is_absorbing = _apply_elementwise(op, *inputs)
        elif isinstance(op, Contract):
            factors = map(_restrict_matrix_factor, node.inputs, inputs, strict=True)
            result = _apply_elementwise(multiply, *factors)[0] | Magnitude.GENERIC
        elif isinstance(op, Pad | Scatter) or op is cholesky:
            result = inputs[0] | Magnitude.ZERO
        elif isinstance(op, View):
            result = inputs[0]
        else:  # a sum, a maximum, a factorisation or a solve
            result = _join_magnitudes(inputs) | Magnitude.GENERIC
        magnitudes[node] = result
        if is_absorbing:
            absorbing.add(node)
    return magnitudes, absorbing


def _join_magnitudes(magnitudes: Iterable[Magnitude]) -> Magnitude:
    return functools.reduce(operator.or_, magnitudes, Magnitude(0))


def _classify_leaf(node: Node) -> Magnitude:
    if isinstance(node.op, Feed) and node.op.is_data:
        return _ALL
    if not isinstance(node.op, Constant):
        return Magnitude.GENERIC
    data = node.op.value
    if not data.ndim and float(data) in LITERALS:
        return _SPECIAL.get(abs(float(data)), Magnitude.GENERIC)
    result = Magnitude.GENERIC | Magnitude.ONE  # assumed, so that a 1 in the data changes no kernel
    if not data.all():
        result |= Magnitude.ZERO
    return result | Magnitude.INFINITE if np.isinf(data).any() else result


def _restrict_matrix_factor(x: Node, magnitude: Magnitude) -> Magnitude:
    """A feed that is a factor of a product must be finite."""
    while isinstance(x.op, View):
        x = x.inputs[0]
    return magnitude & ~Magnitude.INFINITE if isinstance(x.op, Feed) else magnitude


@functools.cache
def _apply_elementwise(op: Elementwise, *inputs: Magnitude) -> tuple[Magnitude, bool]:
    """Evaluate `op` on representative values. Return its magnitudes, and whether it absorbs an infinity."""
    if op is ew.where:
        return inputs[1] | inputs[2], False  # it guards what it discards already
    if len(inputs) > 2:  # special functions, which may be slow on arguments that they are never given
        return _join_magnitudes(inputs) | Magnitude.GENERIC, False
    samples = [_list_samples(magnitude, index) for index, magnitude in enumerate(inputs)]
    arguments = np.array(list(itertools.product(*samples))).T.copy()
    with np.errstate(all="ignore"):
        values = np.abs(np.asarray(op.numpy(*arguments), float))
    result = _join_magnitudes(_SPECIAL.get(x, Magnitude.GENERIC) for x in values.tolist())
    return result, bool((np.isinf(arguments).any(axis=0) & np.isfinite(values)).any())


def _list_samples(magnitude: Magnitude, operand_index: int) -> list[float]:
    """Generic samples differ between operands, so that they never cancel."""
    sizes = [size for size, flag in _SPECIAL.items() if flag in magnitude]
    if Magnitude.GENERIC in magnitude:
        sizes += [0.3 + 0.13 * operand_index, 1.9 + 0.53 * operand_index]
    return [sign * size for size in sizes for sign in (1, -1)]


def _propagate_through_loop(op: loops.Loop, inputs: Sequence[Magnitude]) -> tuple[list[Magnitude], bool]:
    """Iterate the carries to a fixed point. Return the results' magnitudes, and whether the body absorbs."""
    carries, sequences, shared = op.split_inputs(inputs)
    order = sort_topologically(op.body)
    while True:
        given = dict(zip(op.carries + op.steps + op.shared, [*carries, *sequences, *shared], strict=True))
        magnitudes, absorbing = _propagate_magnitudes(order, given)
        updates, stacked, summed = op.split_results([magnitudes[x] for x in op.body])
        widened = list(map(operator.or_, carries, updates, strict=True))
        if widened == list(carries):
            return [*carries, *stacked, *(x | Magnitude.GENERIC for x in summed)], bool(absorbing)
        carries = widened
