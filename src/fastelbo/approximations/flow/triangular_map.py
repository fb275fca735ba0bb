"""The nonlinear part of a flow, in NumPy. csrc/flow.pyx has the same map on SIMD lanes.

Coordinate j of T(u) is shift + exp(log_scale) y, where y = a + s(t) (b + h(u[j])).

- The location a and the log scale t are sums of splines of the parents' y. The inner location b is linear in
  them. As s multiplies b, a parent's coefficient can depend on a scale, as it does in a hierarchy.
- s(t) = exp(4 asinh(t / 4)) is near exp(t), but grows as a polynomial, so every moment is finite.
- h is an increasing spline. Its slope is a weighted mean of exp(log_slopes), which are those of the left
  tail, the left and right of the centre, and the right tail.

Every spline is a combination of x and three multiquadrics, so it is smooth and extrapolates linearly.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from fastelbo.approximations.gaussian.base import Array

KNOTS = np.array([-2.0, 0.0, 2.0])
FEATURE_COUNT = 4
WEIGHT_COUNT = 2 * FEATURE_COUNT + 1
PARAMETER_NAMES = "shift", "log_scale", "log_slopes", "biases", "weights"
# slopes @ SLOPES_TO_SPLINE are the coefficients of the features.
SLOPES_TO_SPLINE = 0.5 * np.array([[1, -1, 0, 0], [0, 1, -1, 0], [0, 0, 1, -1], [1, 0, 0, 1]])
MAX_ABS_LOG = 15.0  # of a slope or a scale; a wider range of slopes would cancel to rounding error in h
_MAX_INVERSION_STEPS = 200


def compute_features(x: Array) -> tuple[Array, Array]:
    """Return the spline basis and its derivative, each of shape (*x.shape, FEATURE_COUNT)."""
    offsets = x[..., None] - KNOTS
    roots = np.sqrt(1 + offsets * offsets)
    return (
        np.concatenate([x[..., None], roots - np.sqrt(1 + KNOTS**2)], axis=-1),
        np.concatenate([np.ones((*x.shape, 1)), offsets / roots], axis=-1),
    )


def _compute_feature_whitening() -> Array:
    points, weights = np.polynomial.hermite_e.hermegauss(32)
    features = compute_features(points)[0]
    return np.linalg.inv(np.linalg.cholesky(np.cov(features.T, aweights=weights, ddof=0))).T


# features @ FEATURE_WHITENING has unit covariance for standard normal x, and x is still its first column.
FEATURE_WHITENING = _compute_feature_whitening()
WEIGHT_WHITENING = np.kron(np.eye(3), FEATURE_WHITENING)[:WEIGHT_COUNT, :WEIGHT_COUNT]


def compute_scale(t: Array) -> tuple[Array, Array]:
    """Return s(t) and the derivative of its logarithm."""
    root = np.sqrt(1 + t * t / 16)
    return np.square(np.square(t / 4 + root)), 1 / root


class MapState(NamedTuple):
    """The intermediate values at (n, dim) points."""

    u: Array
    y: Array
    scale: Array
    log_scale_slope: Array
    residual: Array  # b + h(u)
    slope: Array  # h'(u)
    curvature: Array  # h''(u) / h'(u)

    @property
    def log_jacobian(self) -> Array:
        """Of u -> y."""
        return np.log(self.scale * self.slope).sum(axis=1)


@dataclass(frozen=True, eq=False)
class TriangularMap:
    """The arrays are those of `Flow`, which validates them."""

    order: np.ndarray
    parents: np.ndarray
    shift: Array
    log_scale: Array
    log_slopes: Array
    biases: Array
    weights: Array

    @property
    def dim(self) -> int:
        return len(self.order)

    @cached_property
    def spline(self) -> Array:
        """The (dim, FEATURE_COUNT) coefficients of h."""
        return np.exp(self.log_slopes) @ SLOPES_TO_SPLINE

    def pull_back_spline(self, gradient: Array) -> Array:
        """Turn a gradient with respect to `spline` into one with respect to `log_slopes`."""
        return gradient @ SLOPES_TO_SPLINE.T * np.exp(self.log_slopes)

    def apply(self, u: Array) -> MapState:
        values, slope = _apply_spline(self.spline, u)
        y, features = np.zeros_like(u), np.zeros((self.dim, FEATURE_COUNT, len(u)))
        for j in self.order:
            is_parent = self.parents[j] >= 0
            weights, inputs = self._square_weights[j, is_parent], features[self.parents[j, is_parent]]
            a, t, b = self.biases[j, :, None] + np.sum(weights @ inputs, axis=0)
            y[:, j] = a + compute_scale(t)[0] * (b + values[:, j])
            features[j] = compute_features(y[:, j])[0].T
        _, t, b = self._compute_outputs(y)
        second_derivative = np.sum(self.spline[:, 1:] * (1 + (u[..., None] - KNOTS) ** 2) ** -1.5, axis=-1)
        return MapState(u, y, *compute_scale(t), b + values, slope, second_derivative / slope)

    def invert(self, whitened: Array) -> tuple[Array, Array]:
        """Return the u with T(u) = whitened, and the log Jacobian of u -> y there."""
        y = (whitened - self.shift) * np.exp(-self.log_scale)
        a, t, b = self._compute_outputs(y)
        scale = compute_scale(t)[0]
        values = (y - a) / scale - b
        u, slope = values / self.spline[:, 0], np.tile(self.spline[:, 0], (len(y), 1))
        if (is_curved := self.spline[:, 1:].any(axis=1)).any():
            u[:, is_curved], slope[:, is_curved] = _invert_spline(
                self.log_slopes[is_curved], values[:, is_curved]
            )
        return u, np.log(scale * slope).sum(axis=1)

    def compute_score(self, state: MapState) -> Array:
        """Return the gradient of the log density of T(u), for standard normal u."""
        own = -(state.u + state.curvature) / (state.slope * state.scale)
        score, slopes = own.copy(), compute_features(state.y)[1]
        for j in self.order:
            self._add_to_parents(j, -self._compute_cotangents(state, j, own[:, j], 1), slopes, score)
        return score * np.exp(-self.log_scale)

    def pull_back(
        self, state: MapState, gradients: Array, jacobian_weight: float = 0
    ) -> tuple[Array, dict[str, Array]]:
        """Differentiate sum(gradients * T(u)) + jacobian_weight * log Jacobian.

        Return the gradients with respect to u, and the mean gradient of each parameter.
        """
        count, scaled = len(gradients), gradients * np.exp(self.log_scale)
        total, (features, slopes) = scaled.copy(), compute_features(state.y)
        biases, weights = np.zeros_like(self.biases), np.zeros_like(self.weights)
        for j in self.order[::-1]:
            cotangents = self._compute_cotangents(state, j, total[:, j], jacobian_weight)
            self._add_to_parents(j, cotangents, slopes, total)
            biases[j] = cotangents.mean(axis=0)
            for slot, parent in enumerate(self.parents[j][self.parents[j] >= 0]):
                weights[j, slot] = (cotangents.T @ features[:, parent]).ravel()[:WEIGHT_COUNT] / count
        inner, (features, slopes) = total * state.scale, compute_features(state.u)
        spline = inner[..., None] * features + jacobian_weight * slopes / state.slope[..., None]
        return inner * state.slope + jacobian_weight * state.curvature, {
            "shift": gradients.mean(axis=0),
            "log_scale": (scaled * state.y).mean(axis=0) + jacobian_weight,
            "log_slopes": self.pull_back_spline(spline.mean(axis=0)),
            "biases": biases,
            "weights": weights,
        }

    @cached_property
    def _square_weights(self) -> Array:
        """The weights as (dim, max_parents, 3, FEATURE_COUNT), with zeros for the nonlinear features of b."""
        padded = np.pad(self.weights, [(0, 0), (0, 0), (0, FEATURE_COUNT - 1)])
        return padded.reshape(*self.parents.shape, 3, FEATURE_COUNT)

    def _compute_outputs(self, y: Array) -> Array:
        """Return a, t and b, each of shape (n, dim)."""
        is_parent = self.parents >= 0
        distinct, indices = np.unique(self.parents[is_parent], return_inverse=True)
        starts = np.concatenate([[0], np.cumsum(is_parent.sum(axis=1))])
        shape = 3 * self.dim, FEATURE_COUNT * len(distinct)
        matrix = sparse.bsr_array((self._square_weights[is_parent], indices, starts), shape=shape)
        features = compute_features(y[:, distinct])[0].reshape(len(y), shape[1])
        outputs = (matrix.tocsr() @ features.T).reshape(self.dim, 3, len(y)) + self.biases[..., None]
        return outputs.transpose(1, 2, 0)

    @staticmethod
    def _compute_cotangents(state: MapState, j: int, gradient: Array, jacobian_weight: float) -> Array:
        """Return the (n, 3) cotangents of a, t and b, from that of y[j]."""
        inner = gradient * state.scale[:, j]
        log_scale = (inner * state.residual[:, j] + jacobian_weight) * state.log_scale_slope[:, j]
        return np.stack([gradient, log_scale, inner], axis=1)

    def _add_to_parents(self, j: int, cotangents: Array, feature_slopes: Array, out: Array) -> None:
        for parent, weights in zip(self.parents[j], self.weights[j], strict=True):
            if parent >= 0:
                by_feature = cotangents[:, :2] @ weights[:-1].reshape(2, FEATURE_COUNT)
                out[:, parent] += np.sum(by_feature * feature_slopes[:, parent], axis=1)
                out[:, parent] += cotangents[:, 2] * weights[-1]


def _apply_spline(spline: Array, u: Array) -> tuple[Array, Array]:
    """Return h(u) and h'(u)."""
    values, slope = spline[:, 0] * u, spline[:, 0]
    for knot, coefficient in zip(KNOTS, spline.T[1:], strict=True):
        root = np.sqrt(1 + (u - knot) ** 2)
        values += coefficient * (root - np.sqrt(1 + knot**2))
        slope = slope + coefficient * (u - knot) / root
    return values, slope


def _invert_spline(log_slopes: Array, values: Array) -> tuple[Array, Array]:
    """Return the u with h(u) = values, and h'(u), by Newton's method with bisection as a safeguard."""
    slopes = np.exp(log_slopes)
    spline, ends = slopes @ SLOPES_TO_SPLINE, (values / slopes.min(axis=1), values / slopes.max(axis=1))
    low, high = np.minimum(*ends), np.maximum(*ends)
    u = np.clip(values, low, high)
    for step_count in range(_MAX_INVERSION_STEPS):
        current, slope = _apply_spline(spline, u)
        step = (values - current) / slope
        is_active = np.abs(step) > 1e-11 * (1 + np.abs(u))
        low, high = np.where(step > 0, u, low), np.where(step < 0, u, high)
        u = u + step
        if not is_active.any():
            break
        # Newton's method can cycle inside the bracket, so every fourth step is a bisection.
        needs_bisection = (u < low) | (u > high) | (step_count % 4 == 3 and step_count > 4)
        u = np.where(is_active & needs_bisection, 0.5 * (low + high), u)
    return u, slope
