"""Estimates of the rounding error in a model's log density at a probe point.

Cancellation or an ill-conditioned matrix makes the error much larger than the terms' magnitudes suggest.
Most of it is measurable as noise between nearby points. The rest is constant across them: cancellation
within the data, as in `t - t.mean()`, or absorption, as in `1e12 + z`. That part cannot be measured, but
it requires constants of large magnitude, which can be detected.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastelbo.graph.node import Constant, Node
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.streams import Source
from fastelbo.graph.tracing.frames.libraries import is_labelled, list_columns, strip_labels
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import Density
from fastelbo.model.capture.snapshots import get_parts

LARGE_MAGNITUDE = 1e9  # above this, a few rounding errors exceed 1e-6
_MAX_FINITE_MAGNITUDE = 1e100  # the library's formulas use larger numbers as sentinels for infinity
# Fractions of the distance between two probes: large enough to change the rounding, small enough for a
# quadratic fit. The spacing is irregular, since rounding errors are periodic on a regular grid.
_LINE_FRACTIONS = 1e-4 * np.sqrt([0, 2, 7, 13, 23, 41, 59])
_SAMPLE_ELEMENTS = 1 << 16  # the sample size for estimating an array's magnitude


def make_line_points(z: np.ndarray) -> np.ndarray:
    """Return closely spaced points, from the first probe towards the second."""
    return z[0] + np.outer(_LINE_FRACTIONS, z[1] - z[0])


def estimate_rounding_error(values: np.ndarray) -> np.ndarray:
    """Return, for each row of values along a `line`, the largest residual of a quadratic fit."""
    parabolas = np.linalg.qr(np.vander(_LINE_FRACTIONS, 3))[0]
    with np.errstate(over="ignore", invalid="ignore"):
        changes = values - values[:, :1]
        return np.nan_to_num(np.abs(changes - changes @ parabolas @ parabolas.T).max(axis=1), posinf=0)


def has_gradient_mismatch(model: Density, z: np.ndarray) -> bool:
    """Whether the change in density disagrees with the gradient along `line`, a sign of absorption."""
    ends = make_line_points(z)[[0, -1]]
    values, gradients = model._evaluate_in_numpy(ends, True)
    assert gradients is not None
    with np.errstate(over="ignore", invalid="ignore"):
        residual = values[1] - values[0] - gradients.mean(axis=0) @ (ends[1] - ends[0])
        return bool(abs(residual) > 1e-6 + 1e-12 * abs(values[0]))


def estimate_constant_magnitude(outputs: Iterable[Node]) -> float:
    """Return the largest absolute sum of a floating-point constant in the graph of `outputs`."""
    ops = [node.op for node in sort_topologically(outputs)]
    sizes = [
        _estimate_absolute_sum(op.value)
        for op in ops
        if isinstance(op, Constant) and op.value.dtype.kind == "f"
    ]
    return max(
        sizes + [estimate_constant_magnitude(op.body) for op in ops if isinstance(op, Loop)], default=0.0
    )


def estimate_data_magnitude(data: Any) -> float:
    """Return the largest absolute sum of an array, column or number in nested containers."""
    if is_labelled(data):
        return max((_estimate_absolute_sum(strip_labels(x)) for x in list_columns(data)), default=0.0)
    if isinstance(data, Source):
        return _estimate_absolute_sum(data.array)
    if isinstance(data, float | int | np.generic | np.ndarray):
        return _estimate_absolute_sum(data)
    return max(map(estimate_data_magnitude, (get_parts(data) or {}).values()), default=0.0)


def _estimate_absolute_sum(array: Any) -> float:
    """Estimate the sum of the absolute values of the finite elements."""
    count = math.prod(shape := np.shape(array))
    sample = np.asarray(
        array[:: min(count // _SAMPLE_ELEMENTS, shape[0]) + 1] if count > _SAMPLE_ELEMENTS else array
    )
    if sample.dtype.kind not in "fiu" or not count:
        return 0.0
    sizes = np.abs(sample.astype(float))
    return float(sizes[sizes < _MAX_FINITE_MAGNITUDE].sum() * (count / sample.size))
