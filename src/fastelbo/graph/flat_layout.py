"""The layout of several arrays in one flat vector: one after another, each in C order."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fastelbo.graph.node import Node, Shape
from fastelbo.graph.ops.views import reshape, slice_axis


def compute_slices[Key](shapes: Mapping[Key, Shape]) -> dict[Key, slice]:
    """Return the slice of the flat vector that holds each array."""
    slices, end = {}, 0
    for key, shape in shapes.items():
        slices[key] = slice(end, end := end + math.prod(shape))
    return slices


def split_vectors[Key](vectors: np.ndarray, shapes: Mapping[Key, Shape]) -> dict[Key, np.ndarray]:
    """Split the last axis of `vectors` into arrays of the given `shapes`. Leading axes are kept."""
    slices = compute_slices(shapes)
    return {key: vectors[..., slices[key]].reshape(vectors.shape[:-1] + shapes[key]) for key in shapes}


def split_points(z: np.ndarray, inputs: Iterable[Node]) -> dict[Node, np.ndarray]:
    """Split `z`, of shape (dim,) or (n, dim), into the values of `inputs`."""
    return split_vectors(z, {x: x.shape for x in inputs})


def split_node(vector: Node, inputs: Iterable[Node]) -> dict[Node, Node]:
    """`split_points` for a `vector` that is itself a node."""
    slices = compute_slices({x: x.shape for x in inputs})
    return {x: reshape(slice_axis(vector, 0, key), x.shape) for x, key in slices.items()}


def join_points(values: Sequence[np.ndarray], point_count: int) -> np.ndarray:
    """Undo `split_points` for `point_count` points."""
    columns = [value.reshape(point_count, math.prod(value.shape[1:])) for value in values]
    return np.concatenate([np.empty((point_count, 0)), *columns], axis=1)


def concatenate_flat(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Undo `split_points` for one point of shape (dim,)."""
    return np.concatenate([np.empty(0), *(array.ravel() for array in arrays)])


def get_flat_indices(inputs: Iterable[Node], selected: Iterable[Node]) -> np.ndarray:
    """Return the indices of the `selected` inputs in the flat vector of all `inputs`."""
    slices = compute_slices({x: x.shape for x in inputs})
    return np.concatenate(
        [np.empty(0, np.intp), *(np.arange(slices[x].start, slices[x].stop) for x in selected)]
    )
