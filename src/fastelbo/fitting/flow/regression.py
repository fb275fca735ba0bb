"""Fits a flow to draws of the posterior and their scores, with no further gradient evaluations.

Given its parents, a coordinate y with score g should have u = (y - a) / s - b equal to -s g. Each row
minimises that Fisher divergence, by alternating a robust linear regression for a and b with one for log s.
Children come first, and their scores are pulled back to their parents, which leaves each parent the score of
its marginal. The spline h then matches the quantiles of u.
"""

import numpy as np
lazy from scipy.special import ndtri

from fastelbo.approximations.flow import Flow
from fastelbo.approximations.flow.affine_map import AffineMap, Gaussian
from fastelbo.approximations.flow.triangular_map import (
    FEATURE_COUNT,
    FEATURE_WHITENING,
    SLOPES_TO_SPLINE,
    WEIGHT_COUNT,
    compute_features,
)
from fastelbo.approximations.gaussian.base import Array
from fastelbo.fitting.flow.graph import select_parents
from fastelbo.fitting.flow.options import GRAPH_OPTIONS, REGRESSION_OPTIONS

OPTIONS = REGRESSION_OPTIONS


def regress_flow(gaussian: Gaussian, order: np.ndarray, z: Array, gradients: Array) -> Flow:
    """Fit a flow over `gaussian` to (n, dim) draws and the gradients of log p at them."""
    affine = AffineMap(gaussian)
    whitened = affine.invert(z)
    shift = whitened.mean(axis=0)
    scale = (np.sqrt(np.pi / 2) * np.abs(whitened - shift).mean(axis=0)).clip(*OPTIONS.scale_range)
    y, scores = (whitened - shift) / scale, affine.pull_back(gradients) * scale
    parents = select_parents(affine, order, y, scores, GRAPH_OPTIONS)
    regression = _RowRegression(parents, y, scores)
    parent_counts, heights = np.sum(parents >= 0, axis=1), _compute_heights(order, parents)
    for height in range(heights.max() + 1):
        for parent_count in np.unique(parent_counts[heights == height]):
            if parent_count:
                rows = np.flatnonzero((heights == height) & (parent_counts == parent_count))
                elements = len(rows) * len(y) * (FEATURE_COUNT + 1) * parent_count
                for batch in np.array_split(rows, min(len(rows), 1 + elements // OPTIONS.batch_elements)):
                    regression.fit_rows(batch, parent_count)
    log_slopes, offsets = _match_quantiles(regression.residuals)
    regression.biases[:, 2] += offsets
    return Flow(
        gaussian, order, parents, shift, np.log(scale), log_slopes, regression.biases, regression.weights
    )


def _compute_heights(order: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """Return the length of the longest path from each coordinate to one with no children."""
    heights, parent_lists = [0] * (len(order) + 1), parents.tolist()  # the last entry absorbs the padding
    for child in order[::-1].tolist():
        for parent in parent_lists[child]:
            heights[parent] = max(heights[parent], heights[child] + 1)
    return np.array(heights[:-1])


class _RowRegression:
    """Arrays hold the draws on their last axis. `residuals` hold u for a fitted row, and otherwise y."""

    def __init__(self, parents: np.ndarray, y: Array, scores: Array) -> None:
        self.residuals, self._scores, self._parents = y.T.copy(), scores.T.copy(), parents
        self.biases, self.weights = np.zeros((len(parents), 3)), np.zeros((*parents.shape, WEIGHT_COUNT))
        self._distinct = np.unique(parents[parents >= 0])
        features, slopes = compute_features(self.residuals[self._distinct])
        self._features, self._slopes = (
            np.ascontiguousarray((x @ FEATURE_WHITENING).swapaxes(1, 2)) for x in (features, slopes)
        )

    def fit_rows(self, rows: np.ndarray, parent_count: int) -> None:
        """Fit rows that have `parent_count` parents each, and whose children are all fitted."""
        parents, y, g = self._parents[rows, :parent_count], self.residuals[rows], self._scores[rows]
        indices, (row_count, count) = np.searchsorted(self._distinct, parents), y.shape
        size, ones = 1 + FEATURE_COUNT * parent_count, np.ones((row_count, 1, count))
        features = self._features[indices]
        outer = np.concatenate([ones, features.reshape(row_count, -1, count)], axis=1)
        design = np.concatenate([outer, ones, features[:, :, 0]], axis=1)
        inner = design[:, size:].copy()
        gram, penalty = outer @ outer.mT, OPTIONS.prior_draws
        is_penalised = np.ones(design.shape[1])
        is_penalised[0] = 0
        scale_weights, offsets, b, s = np.zeros((row_count, size, 1)), y, 0.0, 1.0
        for iteration in range(OPTIONS.iteration_count):
            # For Gaussian u and g, the mean of this robust statistic is zero where var(u) = var(s g).
            floor = OPTIONS.log_ratio_floor if iteration else 1e-4
            log_ratios = np.log((floor + (offsets / s - b) ** 2) / (floor + (s * g) ** 2))
            step = outer @ log_ratios[..., None] * (0.35 if iteration else 0.25)
            ridge = penalty * np.diag(is_penalised[:size])
            scale_weights += np.linalg.solve(gram + ridge, step - ridge @ scale_weights)
            t = 0.25 * (scale_weights.mT @ outer)[:, 0]
            root = np.sqrt(1 + t * t)
            s = np.square(np.square(t + root))
            errors = s * g + offsets / s - b
            robust = 1 / np.sqrt(1 + errors * errors / OPTIONS.robust_variance)
            np.multiply(outer, (robust / s)[:, None], out=design[:, :size])
            np.multiply(inner, robust[:, None], out=design[:, size:])
            variances = np.mean((robust * errors) ** 2, axis=1) + OPTIONS.min_error_variance
            penalty = OPTIONS.prior_draws * variances[:, None, None]
            ridge = penalty * np.diag(is_penalised)
            targets = robust * (s * g + y / s)
            location_weights = np.linalg.solve(design @ design.mT + ridge, design @ targets[..., None])
            offsets = y - (location_weights[:, :size].mT @ outer)[:, 0]
            b = (location_weights[:, size:].mT @ inner)[:, 0]
        self.residuals[rows] = offsets / s - b

        weights = np.zeros((row_count, parent_count, 3, FEATURE_COUNT))
        weights[:, :, 0] = location_weights[:, 1:size].reshape(row_count, parent_count, -1)
        weights[:, :, 1] = scale_weights[:, 1:].reshape(row_count, parent_count, -1)
        weights[:, :, 2, 0] = location_weights[:, size + 1 :, 0]
        self.biases[rows] = np.hstack(
            [location_weights[:, 0], scale_weights[:, 0], location_weights[:, size]]
        )
        unwhitened = (weights @ FEATURE_WHITENING.T).reshape(row_count, parent_count, -1)
        self.weights[rows, :parent_count] = unwhitened[..., :WEIGHT_COUNT]
        cotangents = np.stack([g, (g * offsets + 1) / root, g * s], axis=1)
        terms = np.einsum("rpfn,rpfn->rpn", weights.mT @ cotangents[:, None], self._slopes[indices])
        for parent, term in zip(parents.ravel().tolist(), terms.reshape(-1, count), strict=True):
            self._scores[parent] += term


def _match_quantiles(residuals: Array) -> tuple[Array, Array]:
    """Return the log slopes and the offset of a spline h with the quantiles of each (dim, n) row."""
    count = residuals.shape[1]
    normal = ndtri((np.arange(count) + 0.5) / count)
    basis = compute_features(normal)[0] @ SLOPES_TO_SPLINE.T
    centred, quantiles = basis - basis.mean(axis=0), np.sort(residuals, axis=1)
    means = quantiles.mean(axis=1)
    linear = (quantiles @ normal / (normal @ normal)).clip(*OPTIONS.scale_range)
    errors = (quantiles - means[:, None]) / linear[:, None] - normal
    gram = centred.T @ centred + OPTIONS.marginal_prior_draws * np.eye(FEATURE_COUNT)
    changes = np.linalg.solve(gram, centred.T @ errors.T).T
    effects = np.einsum("df,fg,dg->d", changes, centred.T @ centred / count, changes)
    changes[effects < OPTIONS.min_marginal_effect**2] = 0
    slopes = linear[:, None] * (1 + changes).clip(*OPTIONS.slope_range)
    return np.log(slopes), means - slopes @ basis.mean(axis=0)
