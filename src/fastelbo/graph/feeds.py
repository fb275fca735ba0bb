"""Data that change between the calls of a kernel, such as a minibatch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastelbo.graph.node import Node, Op


@dataclass(frozen=True, eq=False)
class Feed(Op):
    """The contents of `array` at evaluation time. It is never constant-folded."""

    array: np.ndarray
    is_data: bool  # whether it holds a model's data, whose zeros and infinities the gradient must allow for

    def evaluate(self, node: Node, *values: Any) -> np.ndarray:
        return self.array.reshape(1, *node.shape)


def make_feed(array: np.ndarray, is_data: bool = True) -> Node:
    """Make a node that reads a C-ordered array of float64, or of int64 indices, in place."""
    assert array.flags.c_contiguous
    return Node(Feed(array, is_data), (), array.shape, False)
