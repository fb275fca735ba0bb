"""Recurrences, recorded once and compiled as loops."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fastelbo.errors import ModelError
from fastelbo.graph.node import (
    Constant,
    Elementwise,
    Node,
    broadcast,
    constant,
    get_constant_value,
    placeholder,
)
from fastelbo.graph.ops.loops import make_loop
from fastelbo.graph.ops.views import validate_indices
from fastelbo.graph.tracing.conversion import as_operand, to_node
from fastelbo.graph.tracing.dtypes import cast_node
from fastelbo.graph.tracing.recording import record_operations
from fastelbo.graph.tracing.tracer import Recording, Tracer, wrap_node
from fastelbo.graph.traversal import Interpreter, sort_topologically


def _flatten_tree(tree: Any) -> list[Any]:
    """List the arrays in nested tuples, lists and dicts. None has no leaves."""
    if isinstance(tree, Mapping):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in _flatten_tree(branch)]
    return [] if tree is None else [as_operand(tree)]


def _unflatten_tree(tree: Any, leaves: Iterator[Any]) -> Any:
    """Copy a tree with other leaves, taken in the order of `_flatten_tree`."""
    if isinstance(tree, Mapping):
        filled = {key: _unflatten_tree(tree[key], leaves) for key in sorted(tree)}
        return {key: filled[key] for key in tree}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([_unflatten_tree(branch, leaves) for branch in tree])
    return None if tree is None else next(leaves)


def _get_tree_structure(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _get_tree_structure(branch) for key, branch in tree.items()}
    return tuple(map(_get_tree_structure, tree)) if isinstance(tree, tuple | list) else tree is None


def _resolve_length(sequences: Sequence[Any], length: int | None) -> int:
    if any(x.ndim == 0 for x in sequences):
        raise ModelError("fe.scan iterates over the first axis of each array in xs, but one is a scalar")
    lengths = {len(x) for x in sequences} | (set() if length is None else {operator.index(length)})
    if len(lengths) != 1 or min(lengths) < 0:
        raise ModelError(f"fe.scan needs one length, from xs or length=, but got {sorted(lengths)}")
    return lengths.pop()


def _make_carry(*values: Any) -> Tracer:
    """Make a loop variable that can hold each of the values. Only counters and flags count as data."""
    dtype = np.result_type(*(x.dtype for x in values))
    varies = dtype.kind == "f" or any(isinstance(x, Tracer) and x.node.varies for x in values)
    if len(shapes := {x.shape for x in values} - {()}) > 1:
        raise ModelError(f"a carry of fe.scan changes its shape from {values[0].shape} to {values[1].shape}")
    return Tracer(placeholder("carry", shapes.pop() if shapes else (), varies), dtype)


def _get_signature(carries: Sequence[Tracer]) -> list[Any]:
    return [(x.shape, x.dtype, x.node.varies) for x in carries]


def _evaluate_all_steps(x: Node, steps: dict[Node, Node]) -> Node | None:
    """Compute a value for all steps at once, if it is arithmetic on steps of data, such as `t - 1`."""
    order = sort_topologically([x])
    data = {
        step: array
        for step in order
        if step in steps and (array := get_constant_value(steps[step])) is not None
    }
    if not all(node in data or isinstance(node.op, Constant | Elementwise) for node in order):
        return None
    return constant(Interpreter(list(data), [x])(*data.values())[0])


def _check_indices(
    recording: Recording,
    indices: Sequence[tuple[Node, int]],
    length: int,
    carries: dict[Node, tuple[Node, Node]],
    steps: dict[Node, Node],
    reverse: bool,
) -> None:
    """Run just the part of a loop that computes its indices, which is data, and check their range."""
    needed = set(sort_topologically(index for index, _ in indices))
    if needed & {*carries}:
        needed.update(carry for carry in carries if not carry.varies)
    counters = {carry: transitions for carry, transitions in carries.items() if carry in needed}
    initial_values = {carry: first for carry, (first, _) in counters.items()}
    known = {index: _evaluate_all_steps(index, steps) for index, _ in indices}
    computed = [index for index, stack in known.items() if stack is None]
    updates = [update for _, update in counters.values()]
    stacks = make_loop(length, initial_values, steps, updates, computed, (), reverse)[1] if computed else []
    looped = dict(zip(computed, stacks, strict=True))
    for index, limit in indices:
        stack = known[index] or looped[index]
        if (values := get_constant_value(stack)) is not None:
            validate_indices(values, limit)
        elif recording.scans:  # they depend on an outer scan's step
            recording.scans[-1].append((stack, limit))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run a recurrence as one compiled loop, as `jax.lax.scan` does.

    Parameters
    ----------
    f : callable
        ``f(carry, x)`` returns ``(next_carry, y)``. It may use latents, but not declare sites.
    init
        The first carry: an array, or tuples, lists and dicts of arrays.
    xs
        Arrays, nested likewise, whose first axes give one ``x`` a step; or None.
    length : int, optional
        The number of steps, needed if `xs` is None.
    reverse : bool
        Whether to iterate from the last step to the first. The ``y`` keep the order of `xs`.

    Returns
    -------
    carry, ys
        The last carry, and every ``y`` stacked along a new first axis.

    Examples
    --------
    >>> import numpy as np
    >>> last, path = scan(lambda level, x: (0.5 * level + x, level), 0.0, np.ones(3))
    >>> float(last), path.tolist()
    (1.75, [0.0, 1.0, 1.5])
    """
    initial_values, sequences = _flatten_tree(init), _flatten_tree(xs)
    length = _resolve_length(sequences, length)
    with record_operations() as recording:
        arrays = [cast_node(x, x.dtype) for x in sequences]
        steps = {placeholder("step", x.shape[1:], x.varies): x for x in arrays}
        carries = [_make_carry(first) for first in initial_values]
        while True:  # each further pass widens a carry: from a scalar, an integer or data
            recording.scans.append([])
            try:
                # Each pass gets its own arrays, which the step may change in place.
                carry = _unflatten_tree(init, (Tracer(x.node, x.dtype) for x in carries))
                step = _unflatten_tree(xs, map(Tracer, steps, (x.dtype for x in sequences), strict=True))
                result = f(carry, step)
            finally:
                indices = recording.scans.pop()
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ModelError("the function given to fe.scan must return a pair (carry, y); y may be None")
            if _get_tree_structure(result[0]) != _get_tree_structure(init):
                raise ModelError("the carry that fe.scan's function returns must be nested like init")
            widened = list(map(_make_carry, carries, _flatten_tree(result[0]), strict=True))
            if _get_signature(widened) == _get_signature(carries):
                break
            carries = widened

        transitions = {
            carry.node: (broadcast(to_node(first), carry.shape), broadcast(to_node(update), carry.shape))
            for carry, first, update in zip(carries, initial_values, _flatten_tree(result[0]), strict=True)
        }
        _check_indices(recording, indices, length, transitions, steps, reverse)
        ys = _flatten_tree(result[1])
        starts = {carry: first for carry, (first, _) in transitions.items()}
        updates = [update for _, update in transitions.values()]
        last, stacks, _ = make_loop(length, starts, steps, updates, list(map(to_node, ys)), (), reverse)
        return (
            _unflatten_tree(init, map(wrap_node, last, (x.dtype for x in carries), strict=True)),
            _unflatten_tree(result[1], map(wrap_node, stacks, (y.dtype for y in ys), strict=True)),
        )
