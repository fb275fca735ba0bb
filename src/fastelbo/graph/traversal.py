"""Non-recursive graph traversals: topological sorting, rebuilding and evaluation."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fastelbo.graph.node import Node


def sort_topologically(
    outputs: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    """List the nodes that `outputs` need, inputs first, skipping the inputs of nodes that satisfy `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack += [(x, False) for x in reversed(node.inputs) if x not in seen]
    return order


def _rebuild_node(node: Node, new: Mapping[Node, Node]) -> Node:
    inputs = tuple(new[x] for x in node.inputs)
    return node if inputs == node.inputs else node.op.rebuild(node, inputs)


def transform_graph(
    outputs: Sequence[Node],
    rule: Callable[[Node], Node | None] = lambda node: None,
    replacements: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """Rebuild a graph from its inputs up, with `replacements` and whatever `rule` gives for a node."""
    new = dict(replacements or {})
    rewritten: dict[Node, Node] = {}
    for node in sort_topologically(outputs, stop=new.__contains__):
        if node not in new:
            rebuilt = _rebuild_node(node, new)
            if rebuilt not in rewritten:
                rewritten[rebuilt] = rule(rebuilt) or rebuilt
            new[node] = rewritten[rebuilt]
    return [new[node] for node in outputs]


def substitute_nodes(outputs: Sequence[Node], builders: Mapping[Node, Callable[..., Node]]) -> list[Node]:
    """Rebuild a graph, with each node of `builders` made from its new inputs by its function."""
    new: dict[Node, Node] = {}
    for node in sort_topologically(outputs):
        build = builders.get(node)
        new[node] = build(*(new[x] for x in node.inputs)) if build else _rebuild_node(node, new)
    return [new[node] for node in outputs]


class Interpreter:
    """Runs a graph in NumPy, for many draws at once."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._inputs, self._outputs = list(inputs), list(outputs)
        given = set(inputs)
        order = [node for node in sort_topologically(outputs, stop=given.__contains__) if node not in given]
        uses = Counter([x for node in order for x in node.inputs] + self._outputs)
        self._steps: list[tuple[Node, list[Node]]] = []
        for node in order:
            uses.subtract(node.inputs)
            self._steps.append((node, [x for x in set(node.inputs) if not uses[x]]))

    def __call__(self, *values: np.ndarray) -> list[np.ndarray]:
        """Return the outputs. Each array, in and out, leads with an axis of draws, or of length 1."""
        known: dict[Node, Any] = dict(zip(self._inputs, values, strict=True))
        with np.errstate(all="ignore"):
            for node, finished in self._steps:
                known[node] = node.op.evaluate(node, *(known[x] for x in node.inputs))
                for x in finished:
                    del known[x]
        return [known[node] for node in self._outputs]
