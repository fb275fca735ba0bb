"""Evaluations of the density, for planning."""

from collections.abc import Iterator

import numpy as np

from fastelbo.approximations.gaussian.base import Array
from fastelbo.refinement.context import RefinementContext

_MAX_BATCH_ELEMENTS = 1 << 16


def evaluate_points(context: RefinementContext, z: Array) -> tuple[Array, Array]:
    context.spend(len(z))
    return context.target(z, threads=context.threads)


def iterate_axis_probes(
    context: RefinementContext, point: Array, coordinates: np.ndarray, steps: Array
) -> Iterator[tuple[np.ndarray, Array, Array]]:
    """Move each of `coordinates` in turn by its entry of the (dim,) `steps`, in batches.

    Yield a batch's coordinates, the changes in log p, and the gradients, of which the first is at `point`.
    """
    batch_size = max(_MAX_BATCH_ELEMENTS // len(point), 16) - 1
    for start in range(0, len(coordinates), batch_size):
        batch = coordinates[start : start + batch_size]
        points = np.tile(point, (1 + len(batch), 1))
        points[1 + np.arange(len(batch)), batch] += steps[batch]
        values, gradients = evaluate_points(context, points)
        yield batch, values[1:] - values[0], gradients
