"""Recurrences: a loop with a graph as its body, whose gradient is the same loop run backwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastelbo.graph.gradient import backpropagate
from fastelbo.graph.node import (
    Adjoints,
    ConstantLoopResults,
    Node,
    Op,
    Shape,
    broadcast,
    constant,
    divide,
    get_constant_value,
    make_node,
    placeholder,
)
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.views import move_axis
from fastelbo.graph.traversal import Interpreter, sort_topologically, transform_graph

# Values that the backward loop reads back, because computing them again would cost more.
_SAVED_OPS = (divide, ew.exp, ew.exp_relative, ew.log, ew.sqrt, ew.tanh, ew.power, ew.logaddexp)


@dataclass(frozen=True, eq=False)
class Loop(Op):
    """A loop whose body sees only its placeholders (`carries`, `steps` and `shared`) and data.

    The node's inputs are the first carries, the arrays that `steps` iterate over, and the shared values.
    Its results are the last carries, each of `stacked` for every step, and the totals of `summed`.
    """

    length: int
    reverse: bool
    carries: tuple[Node, ...]
    steps: tuple[Node, ...]
    shared: tuple[Node, ...]
    updates: tuple[Node, ...]
    stacked: tuple[Node, ...]
    summed: tuple[Node, ...]

    @property
    def body(self) -> tuple[Node, ...]:
        return self.updates + self.stacked + self.summed

    @cached_property
    def discards(self) -> bool:  # type: ignore[override]
        return any(node.op.discards for node in sort_topologically(self.body))

    def split_inputs(self, items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        first, second = len(self.carries), len(self.carries) + len(self.steps)
        return items[:first], items[first:second], items[second:]

    def split_results(self, items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        first, second = len(self.updates), len(self.updates) + len(self.stacked)
        return items[:first], items[first:second], items[second:]

    def transform_body(self, transform: Callable[[Sequence[Node]], Sequence[Node]]) -> Loop:
        updates, stacked, summed = map(tuple, self.split_results(transform(self.body)))
        return replace(self, updates=updates, stacked=stacked, summed=summed)

    def get_results(self, node: Node) -> list[Node]:
        shapes = [x.shape for x in self.updates] + [(self.length, *x.shape) for x in self.stacked]
        return [
            _get_loop_result(node, k, shape)
            for k, shape in enumerate(shapes + [x.shape for x in self.summed])
        ]

    def evaluate(self, node: Node, *values: Any) -> tuple[np.ndarray, ...]:
        carries, sequences, shared = self.split_inputs(values)
        draw_count = max(map(len, values), default=1)
        body = Interpreter(self.carries + self.steps + self.shared, self.body)
        stacks = [np.empty((draw_count, self.length, *x.shape)) for x in self.stacked]
        totals = [np.zeros((draw_count, *x.shape)) for x in self.summed]
        for t in range(self.length)[:: -1 if self.reverse else 1]:
            carries, stacked, summed = self.split_results(
                body(*carries, *(x[:, t] for x in sequences), *shared)
            )
            for stack, value in zip(stacks, stacked, strict=True):
                stack[:, t] = value
            for running, value in zip(totals, summed, strict=True):
                running += value
        return (*carries, *stacks, *totals)

    def build_adjoints(self, node: Node, adjoint: dict[int, Node]) -> Adjoints:
        return self._build_backward_loop(node, adjoint, self.discards)

    def build_guarded_adjoints(self, node: Node, adjoint: dict[int, Node]) -> Adjoints:
        return self._build_backward_loop(node, adjoint, True)

    def _build_backward_loop(self, node: Node, adjoints: dict[int, Node], has_zeros: bool) -> Adjoints:
        _, sequences, shared = self.split_inputs(node.inputs)
        last_adjoints, stacked_adjoints, summed_adjoints = self.split_results(
            [adjoints.get(k) for k in range(len(self.body))]
        )
        active = [k for k, carry in enumerate(self.carries) if carry.varies]
        carries = [placeholder("adjoint", self.carries[k].shape) for k in active]
        outputs, seeds = [self.updates[k] for k in active], list(carries)
        steps = dict(zip(self.steps, sequences, strict=True))
        for x, given in zip(self.stacked, stacked_adjoints, strict=True):
            if given is not None:
                outputs.append(x)
                seeds.append(placeholder("adjoint", x.shape))
                steps[seeds[-1]] = given
        for x, given in zip(self.summed, summed_adjoints, strict=True):
            if given is not None:
                outputs.append(x)
                seeds.append(given)

        variables = self.carries + self.steps + self.shared
        variable_adjoints = backpropagate(outputs, seeds, variables, has_zeros)
        known = dict(zip(self.shared, shared, strict=True))
        for x, stack in zip(self.stacked, self.split_results(self.get_results(node))[1], strict=True):
            if x not in known and x not in steps and get_constant_value(x) is None:
                known[x] = placeholder("saved", x.shape, x.varies)
                steps[known[x]] = stack
        parts = [part or _make_zeros(x.shape) for x, part in zip(variables, variable_adjoints, strict=True)]
        to_carries, to_steps, to_shared = self.split_inputs(transform_graph(parts, replacements=known))

        first = [last_adjoints[k] or _make_zeros(self.carries[k].shape) for k in active]
        updates = [to_carries[k] for k in active]
        last, stacks, totals = make_loop(
            self.length,
            dict(zip(carries, first, strict=True)),
            steps,
            updates,
            to_steps,
            to_shared,
            not self.reverse,
        )
        to_first = dict(zip(active, last, strict=True))
        return [*(to_first.get(k) for k in range(len(self.carries))), *stacks, *totals]


@dataclass(frozen=True)
class LoopResult(Op):
    """One of a loop's results."""

    position: int

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return values[0][self.position]

    def build_adjoints(self, node: Node, adjoint: Node) -> Any:
        return [{self.position: adjoint}]

    def rebuild(self, node: Node, inputs: Sequence[Node]) -> Node:
        return _get_loop_result(inputs[0], self.position, node.shape)


def _get_loop_result(source: Node, index: int, shape: Shape) -> Node:
    if isinstance(source.op, ConstantLoopResults):
        return constant(source.op.values[index][0], owned=True)
    return make_node(LoopResult(index), [source], shape)


def _make_zeros(shape: Shape) -> Node:
    return broadcast(constant(0.0), shape)


def make_loop(
    length: int,
    carries: dict[Node, Node],
    steps: dict[Node, Node],
    updates: Sequence[Node],
    stacked: Sequence[Node] = (),
    summed: Sequence[Node] = (),
    reverse: bool = False,
) -> tuple[Sequence[Node], Sequence[Node], Sequence[Node]]:
    """Run a body `length` times, and return the last carries, the stacked values and the sums.

    `carries` maps placeholders to their first values, and `steps` maps placeholders to the arrays
    whose leading axis they iterate over. `updates` gives each carry's next value. The body may use any
    outer node: whatever does not change from step to step is computed once, before the loop.
    """
    body = [*updates, *stacked, *summed]
    order = sort_topologically(body)
    inside = {*carries, *steps}
    for node in order:
        if any(x in inside for x in node.inputs):
            inside.add(node)
    used = [x for node in order if node in inside for x in node.inputs] + body
    shared = {
        x: placeholder("shared", x.shape, x.varies)
        for x in used
        if x not in inside and get_constant_value(x) is None
    }
    needed = set(order)
    steps = {step: array for step, array in steps.items() if step in needed}

    body = transform_graph(body, replacements=shared)
    count = len(updates) + len(stacked)
    # Every loop outputs the values that its gradient needs. A kernel stores only the results that are used.
    saved = [*carries, *(x for x in sort_topologically(body) if x.op in _SAVED_OPS)]
    op = Loop(
        length,
        reverse,
        tuple(carries),
        tuple(steps),
        tuple(shared.values()),
        tuple(body[: len(updates)]),
        (*body[len(updates) : count], *saved),
        tuple(body[count:]),
    )
    if length == 0:
        return (
            list(carries.values()),
            [_make_zeros((0, *x.shape)) for x in stacked],
            [_make_zeros(x.shape) for x in summed],
        )
    last, stacks, totals = op.split_results(
        op.get_results(make_node(op, [*carries.values(), *steps.values(), *shared], ()))
    )
    return last, stacks[: len(stacked)], totals


@dataclass(frozen=True)
class CumulativeSum(Op):
    """Running sums along the first axis. Kernels compute them with a `Loop`."""

    reverse: bool

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        step = -1 if self.reverse else 1
        return values[0][:, ::step].cumsum(axis=1)[:, ::step]

    def build_adjoints(self, node: Node, adjoint: Node) -> Adjoints:
        return [cumulative_sum(adjoint, 0, not self.reverse)]

    def get_input_axes(self, node: Node, axis: int) -> Sequence[int | None] | None:
        return [axis] if axis else None

    def expand(self, x: Node) -> Node:
        running, step = placeholder("running", x.shape[1:]), placeholder("step", x.shape[1:])
        after = [running + step]
        return make_loop(
            x.shape[0], {running: _make_zeros(running.shape)}, {step: x}, after, after, (), self.reverse
        )[1][0]


def cumulative_sum(x: Node, axis: int, reverse: bool = False) -> Node:
    if x.shape[axis] <= 1:
        return x
    leading = move_axis(x, axis, 0)
    return move_axis(make_node(CumulativeSum(reverse), [leading], leading.shape), 0, axis)
