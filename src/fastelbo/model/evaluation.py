"""Running parts of a model's graph in NumPy, for any number of draws in bounded memory."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from fastelbo.graph.flat_layout import join_points, split_points
from fastelbo.graph.gradient import build_gradient as differentiate
from fastelbo.graph.node import Node
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.traversal import Interpreter, sort_topologically

# The maximum elements (16 MB) of an intermediate array, unless a single draw needs more.
_CHUNK_ELEMENTS = 2**21


def _count_elements(node: Node) -> int:
    if isinstance(node.op, Loop):
        stacks = node.op.length * sum(x.size for x in node.op.stacked)
        return max([stacks, *(_count_elements(x) for x in sort_topologically(node.op.body) if x.varies)])
    return node.size


class Evaluator:
    """Computes `outputs` from `inputs`. Arrays, in and out, lead with an axis of draws."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._outputs, self._interpreter = outputs, Interpreter(inputs, outputs)
        largest = max(
            (_count_elements(x) for x in sort_topologically(outputs, set(inputs).__contains__) if x.varies),
            default=1,
        )
        self._chunk = max(_CHUNK_ELEMENTS // max(largest, 1), 1)

    def iterate_chunks(
        self, draw_count: int, values: Sequence[np.ndarray]
    ) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """Give the outputs for a few draws at a time. Those that are data have a leading length of 1."""
        for start in range(0, draw_count, self._chunk):
            rows = slice(start, min(start + self._chunk, draw_count))
            yield rows, self._interpreter(*(np.asarray(value[rows], np.float64) for value in values))

    def __call__(self, draw_count: int, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = [np.empty((draw_count, *node.shape)) for node in self._outputs]
        for rows, parts in self.iterate_chunks(draw_count, values):
            for result, part in zip(results, parts, strict=True):
                result[rows] = part
        return results


def evaluate_nodes(
    outputs: Sequence[Node], known: Mapping[Node, np.ndarray], draw_count: int
) -> list[np.ndarray]:
    """Compute `outputs` once, from the `known` values of other nodes."""
    return Evaluator(list(known), outputs)(draw_count, list(known.values()))


class InterpretedDensity:
    """Computes a scalar node of `latents`, and perhaps its gradient, at points of shape (n, dim)."""

    def __init__(self, latents: Sequence[Node], graph: Node) -> None:
        self._latents, self._graph = latents, graph

    @cached_property
    def _value(self) -> Evaluator:
        return Evaluator(self._latents, [self._graph])

    @cached_property
    def _with_gradient(self) -> Evaluator:
        return Evaluator(self._latents, [self._graph, *differentiate(self._graph, self._latents)])

    def __call__(self, z: np.ndarray, gradient: bool) -> tuple[np.ndarray, np.ndarray | None]:
        evaluator = self._with_gradient if gradient else self._value
        values, *gradients = evaluator(len(z), list(split_points(z, self._latents).values()))
        return values, join_points(gradients, len(z)) if gradient else None
