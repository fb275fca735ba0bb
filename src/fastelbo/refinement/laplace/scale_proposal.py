"""The proposal for the scales g: a mixture of linear maps of split Student t variables (Geweke, 1989).

One component fits the bulk. As a scale tends to zero, the others stop depending on it, so the posterior has
ridges that bend towards the axes. A further component for each end of each axis follows those.
"""

import math
from typing import NamedTuple

import numpy as np

from fastelbo.approximations.gaussian.base import Array
from fastelbo.refinement.laplace.options import OPTIONS

_OPTIONS = OPTIONS.proposal
_T_SD = math.sqrt(2)  # with 4 degrees of freedom, for which the quantile function has a closed form
_KRONECKER_GENERATORS = np.sqrt([2, 3, 7, 11, 13, 19, 23, 29])


def compute_t_quantiles(levels: Array) -> Array:
    """Return the quantiles of Student's t with 4 degrees of freedom."""
    root = np.sqrt(4 * levels * (1 - levels))
    return np.copysign(2 * np.sqrt(np.maximum(np.cos(np.arccos(root) / 3) / root - 1, 0)), levels - 0.5)


def compute_ess(weights: Array) -> float:
    return float(weights.sum() ** 2 / np.vdot(weights, weights))


_FITTED_LEVELS = np.array([_OPTIONS.tail_probability, 0.5, 1 - _OPTIONS.tail_probability])
_TAIL_QUANTILE = float(compute_t_quantiles(_FITTED_LEVELS)[2])


class ScaleProposal(NamedTuple):
    """In component c, g = median[c] + factor[c] @ (t * (left[c] if t < 0 else right[c])). The bulk is 0."""

    median: Array
    factor: Array
    left: Array
    right: Array

    def draw_nodes(self, count: int, rng: np.random.Generator) -> tuple[Array, np.ndarray]:
        """Return `count` quasi-random values of g, and the number that come from each component."""
        component_count, dim = self.median.shape
        counts = np.full(component_count, int(count * _OPTIONS.tail_fraction / max(component_count - 1, 1)))
        counts[0] = count - counts[1:].sum()
        components = np.repeat(np.arange(component_count), counts)
        # Each component has a randomly shifted Kronecker sequence, whose first axis is a regular grid.
        generators = np.column_stack([1 / counts[components], np.tile(_KRONECKER_GENERATORS, (count, 1))])
        levels = np.arange(count)[:, None] * generators[:, :dim] + rng.random(self.median.shape)[components]
        t = compute_t_quantiles((levels % 1).clip(1e-9, 1 - 1e-9))
        residuals = t * np.where(t < 0, self.left[components], self.right[components])
        return self.median[components] + np.matvec(self.factor[components], residuals), counts

    def whiten(self, scales: Array) -> Array:
        """Return coordinates in which the bulk has about unit variance."""
        return (scales - self.median[0]) @ np.linalg.inv(self.factor[0]).T

    def compute_densities(self, scales: Array) -> Array:
        """Return the (components, nodes) densities."""
        residuals = np.linalg.inv(self.factor) @ (scales.T - self.median[:, :, None])
        widths = np.where(residuals < 0, self.left[:, :, None], self.right[:, :, None])
        base = (1 + 0.25 * np.square(residuals / widths)).prod(axis=1)
        normalisers = 0.375 ** scales.shape[1] / np.abs(np.linalg.det(self.factor))
        return normalisers[:, None] / (base * base * np.sqrt(base) * widths.prod(axis=1))


def make_initial_proposal(scales: Array) -> ScaleProposal:
    """Return a proposal that is wider than the (draws, scales) draws of q, and much wider on each axis."""
    dim, mean = scales.shape[1], scales.mean(axis=0)
    covariances = np.tile((scales - mean).T @ (scales - mean) / len(scales), (1 + dim, 1, 1))
    axes = np.arange(dim)
    covariances[1 + axes, axes, axes] *= _OPTIONS.initial_axis_inflation**2
    widths = np.full((1 + dim, dim), _OPTIONS.initial_inflation / _T_SD)
    return ScaleProposal(np.tile(mean, (1 + dim, 1)), np.linalg.cholesky(covariances), widths, widths)


def fit_proposal(previous: ScaleProposal, scales: Array, log_weights: Array) -> ScaleProposal:
    """Fit a proposal to weighted nodes. With a small ESS, it stays close to `previous`."""
    # Clipping the largest weights keeps the covariance from collapsing (Koblents and Miguez, 2015).
    min_ess = _OPTIONS.min_adaptation_ess + 2 * scales.shape[1]
    weights = np.exp(log_weights - log_weights.max())
    if compute_ess(weights) < min_ess:
        limit = np.sort(log_weights[np.isfinite(log_weights)])[-min_ess:][0]
        weights = np.exp(np.minimum(log_weights - limit, 0))
    weights /= weights.sum()
    mean, ess = weights @ scales, compute_ess(weights)
    offsets, previous_factor = scales - mean, previous.factor[0] * (previous.left[0] + previous.right[0]) / 2
    scatter = ess * (offsets.T * weights) @ offsets
    scatter += _OPTIONS.prior_node_count * previous_factor @ previous_factor.T
    covariance = scatter / (ess + _OPTIONS.prior_node_count)
    factor = np.linalg.cholesky(covariance)
    residuals = np.linalg.inv(factor) @ offsets.T
    low, middle, high = np.transpose([_compute_quantiles(row, weights) for row in residuals])
    # Sample quantiles of a few nodes are noisy, so they are shrunk towards the covariance's symmetry.
    skew_fraction = ess / (ess + min_ess)
    widths = skew_fraction * np.array([middle - low, high - middle]) / _TAIL_QUANTILE + 1 - skew_fraction
    components = [(mean + factor @ (skew_fraction * middle), factor, *(_OPTIONS.inflation * widths))]
    if len(mean) > 1:
        for axis in range(len(mean)):
            components += _fit_tail_components(scales, weights, covariance, axis)
    return ScaleProposal(*map(np.array, zip(*components, strict=True)))


def _compute_quantiles(values: Array, weights: Array) -> Array:
    order = values.argsort()
    return np.interp(_FITTED_LEVELS, weights[order].cumsum() - 0.5 * weights[order], values[order])


def _fit_tail_components(
    scales: Array, weights: Array, covariance: Array, axis: int
) -> list[tuple[Array, Array, Array, Array]]:
    """Return two components that start at the outermost nodes on `axis`, and extend parallel to it."""
    variance = covariance[axis, axis]
    independent = covariance - np.outer(covariance[axis], covariance[axis]) / variance
    independent[axis, axis] = variance
    factor, order = np.linalg.cholesky(independent), scales[:, axis].argsort()
    inward, outward = np.ones((2, len(covariance)))
    inward[axis], outward[axis] = _OPTIONS.tail_widths
    medians = []
    for indices in (order, order[::-1]):
        fractions = np.minimum(weights[indices].cumsum() / _OPTIONS.tail_mass, 1)
        fractions[1:] -= fractions[:-1].copy()
        medians.append(fractions @ scales[indices])
    return [(medians[0], factor, outward, inward), (medians[1], factor, inward, outward)]
