"""Finds params on a plateau, such as the log of a scale near zero, and where each has an effect again.

On a plateau the gradient and the curvature both vanish, so no local test shows a higher optimum beyond it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastelbo.fitting.minibatch.objective import StochasticObjective


@dataclass(frozen=True)
class _PlateauOptions:
    # Changes in a coordinate's derivative, in nats per unit: at the plateau's edge, and too small to measure.
    edge_derivative: float = 0.5
    negligible_derivative: float = 1e-6
    linearity_tolerance: float = 0.1  # relative
    max_stride_count: int = 96
    inward_stride_fraction: float = 0.125  # of the distance from zero, if that exceeds a stride of 1


_OPTIONS = _PlateauOptions()

type GradientFunction = Callable[[np.ndarray], np.ndarray]


def find_plateau_edge(
    objective: StochasticObjective, compute_gradient: GradientFunction, point: np.ndarray
) -> np.ndarray | None:
    """Return `point` with its params moved off any plateaus, or None if there are none."""
    gradient, inward = compute_gradient(point), np.where(point > 0, -1.0, 1.0)
    is_flat = objective.is_param & ~objective.is_weight & (np.abs(gradient) < _OPTIONS.edge_derivative)
    if is_flat.any():  # most coordinates fail this test, and must not disturb the scans of the others
        changes = np.abs(compute_gradient(point + is_flat * inward) - gradient)
        is_flat &= ~(changes >= _OPTIONS.edge_derivative)
    edge, is_decoupled = point, is_flat
    for signs in inward, -inward:
        ends, changes = _scan_coordinates(lambda x: compute_gradient(x) - gradient, point, is_flat * signs)
        is_at_edge = is_flat & (changes >= _OPTIONS.edge_derivative) & (np.abs(ends - point) > 1.5)
        edge, is_flat = np.where(is_at_edge, ends, edge), is_flat & ~is_at_edge
        is_decoupled = is_decoupled & is_flat & (changes < _OPTIONS.negligible_derivative)
    edge = _copy_coupled_entries(objective, edge, is_decoupled)
    return edge if (edge != point).any() else None


def _scan_coordinates(
    compute_change: GradientFunction, point: np.ndarray, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Move each coordinate by its sign until its derivative changes, unless it changes linearly.

    Return where each stopped, and the absolute change in its derivative there.
    """
    is_active, changes = signs != 0, np.zeros(len(point))
    for stride_count in range(1, _OPTIONS.max_stride_count + 1):
        if not is_active.any():
            break
        is_negligible = changes < _OPTIONS.negligible_derivative
        inward_strides = np.maximum(-signs * point * _OPTIONS.inward_stride_fraction, 1)
        point = point + is_active * signs * np.where(is_negligible & (stride_count > 2), inward_strides, 1)
        previous, changes = changes, np.where(is_active, np.abs(compute_change(point)), changes)
        is_active &= changes < _OPTIONS.edge_derivative
        if stride_count == 2:  # a quadratic with a large SD is no plateau
            is_active &= is_negligible | ~np.isclose(changes, 2 * previous, rtol=_OPTIONS.linearity_tolerance)
    return point, changes


def _copy_coupled_entries(
    objective: StochasticObjective, point: np.ndarray, is_decoupled: np.ndarray
) -> np.ndarray:
    """Set entries that have no effect to the mean of the others along their param's first axis.

    That returns a mixture component to the data, however far from them it is.
    """
    values, masks = objective.unpack(point), objective.unpack(is_decoupled)
    for x, mask in masks.items():
        if x.ndim and mask.any():
            counts = np.sum(~mask, axis=0)
            means = np.sum(values[x], axis=0, where=~mask) / np.maximum(counts, 1)
            values[x] = np.where(mask & (counts > 0), means, values[x])
    return objective.pack(values)
