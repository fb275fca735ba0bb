"""Transforms onto ordered vectors, simplices and arrays that sum to zero."""

import math
from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.numerics import get_last_axes, pad_last_axis, softplus, to_real_array
from fastelbo.distributions.range_analysis import Array, simplex_exp
from fastelbo.distributions.transforms.base import Transform
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape, get_broadcast_shape
from fastelbo.graph.tracing import lift_node_function

_simplex_exp = lift_node_function(simplex_exp)


def _resize_last_axes(shape: Shape, axes: int, change: int, owner: Transform) -> Shape:
    """Add `change` to the length of each of the last axes."""
    kept = len(shape) - axes
    if kept < 0 or any(n + change < 0 for n in shape[kept:]):
        raise ModelError(
            f"the support {owner.codomain} needs {axes} non-empty last axes, but got shape {shape}"
        )
    return (*shape[:kept], *(n + change for n in shape[kept:]))


def _compute_tail_sums(x: Array) -> Array:
    """The sum of the elements after each one but the last. Unlike 1 - cumsum, it does not cancel."""
    return np.cumsum(x[..., :0:-1], axis=-1)[..., ::-1]


class OrderedTransform(Transform):
    """Onto increasing vectors: the first element, then the logs of the gaps."""

    domain, codomain = constraints.real_vector, constraints.ordered_vector

    def _forward(self, x: Array) -> Array:
        steps = np.concatenate([x[..., :1], np.exp(x[..., 1:])], axis=-1)
        return self.codomain.certify(np.cumsum(steps, axis=-1))

    def _inverse(self, y: Array) -> Array:
        return np.concatenate([y[..., :1], np.log(y[..., 1:] - y[..., :-1])], axis=-1)

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return np.sum(x[..., 1:], axis=-1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return _resize_last_axes(shape, 1, 0, self)


class StickBreakingTransform(Transform):
    """Onto the simplex, from the logit of each element's fraction of the remaining mass.

    Zero maps to the uniform vector. The work is in logs, so the log of the result is exact.
    """

    domain, codomain = constraints.real_vector, constraints.simplex

    @staticmethod
    def _count_remaining(length: int) -> np.ndarray:
        return np.arange(length, 0.0, -1)

    def _compute_logits(self, x: Array) -> Array:
        return x - np.log(self._count_remaining(x.shape[-1])) if x.shape[-1] > 1 else x

    def _forward(self, x: Array) -> Array:
        logits = self._compute_logits(x)
        cumulative_softplus = np.cumsum(softplus(logits), axis=-1)
        logs = -(pad_last_axis(softplus(-logits), after=0.0) + pad_last_axis(cumulative_softplus, before=0.0))
        return self.codomain.certify(_simplex_exp(logs))

    def _inverse(self, y: Array) -> Array:
        return (
            np.log(y[..., :-1])
            - np.log(_compute_tail_sums(y))
            + np.log(self._count_remaining(y.shape[-1] - 1))
        )

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        logits = self._compute_logits(x)
        return np.sum(logits - (self._count_remaining(x.shape[-1]) + 1) * softplus(logits), axis=-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return _resize_last_axes(shape, 1, 1, self)

    def inverse_shape(self, shape: Shape) -> Shape:
        return _resize_last_axes(shape, 1, -1, self)


class SimplexToOrderedTransform(Transform):
    """From category probabilities to the cutpoints that give them at the predictor `anchor_point`."""

    domain, codomain = constraints.simplex, constraints.ordered_vector

    def __init__(self, anchor_point: Any = 0.0) -> None:
        self.anchor_point = to_real_array(anchor_point)

    def _forward(self, x: Array) -> Array:
        logits = np.log(np.cumsum(x[..., :-1], axis=-1)) - np.log(_compute_tail_sums(x))
        return logits + self.anchor_point[..., None]

    def _inverse(self, y: Array) -> Array:
        logits = y - self.anchor_point[..., None]
        upper, lower = special.expit(logits), special.expit(-logits)
        gaps = pad_last_axis(-np.expm1(logits[..., :-1] - logits[..., 1:]), 1.0, 1.0)
        return self.domain.certify(pad_last_axis(upper, after=1.0) * pad_last_axis(lower, before=1.0) * gaps)

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        logits = y - self.anchor_point[..., None]
        return np.sum(2 * softplus(logits) - logits, axis=-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return _resize_last_axes(get_broadcast_shape(shape, (*self.anchor_point.shape, 1)), 1, -1, self)

    def inverse_shape(self, shape: Shape) -> Shape:
        return _resize_last_axes(get_broadcast_shape(shape, (*self.anchor_point.shape, 1)), 1, 1, self)


class ZeroSumTransform(Transform):
    """Onto arrays that sum to zero along each of the last axes, by a reflection, which keeps lengths."""

    def __init__(self, transform_ndims: int = 1) -> None:
        self.transform_ndims = transform_ndims
        self.domain = constraints.independent(constraints.real, transform_ndims)
        self.codomain = constraints.zero_sum(transform_ndims)

    def _forward(self, x: Array) -> Array:
        for axis in get_last_axes(self.transform_ndims):
            root = math.sqrt(x.shape[axis] + 1)
            last = np.sum(x, axis, keepdims=True) / -root
            x = np.concatenate([x + last / (root + 1), last], axis)
        return self.codomain.certify(x)

    def _inverse(self, y: Array) -> Array:
        for axis in get_last_axes(self.transform_ndims):
            y = np.moveaxis(y, axis, -1)
            y = np.moveaxis(y[..., :-1] - y[..., -1:] / (math.sqrt(y.shape[-1]) + 1), -1, axis)
        return y

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return np.zeros(x.shape[: x.ndim - self.transform_ndims])

    def forward_shape(self, shape: Shape) -> Shape:
        return _resize_last_axes(shape, self.transform_ndims, 1, self)

    def inverse_shape(self, shape: Shape) -> Shape:
        return _resize_last_axes(shape, self.transform_ndims, -1, self)
