"""Finds the scales g: the few coordinates given which log p is nearly quadratic in all others.

Forward selection adds the coordinates that account for the cubic term of log p, and backward elimination
drops those that later choices made redundant. Both use gradients alone, so they serve any density.
"""

import math
from typing import NamedTuple

import numpy as np

from fastelbo.approximations.gaussian.base import Array
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.laplace.options import OPTIONS
from fastelbo.refinement.laplace.probes import evaluate_points, iterate_axis_probes

_OPTIONS = OPTIONS.selection


class ScaleSelection(NamedTuple):
    """`variance` is that of log p about its quadratic approximation in the coordinates not in `indices`."""

    indices: list[int]
    variance: float
    contributions: Array  # of each coordinate to the variance of the cubic term
    gradients: Array  # at the draws
    penalty: float

    @property
    def penalised_variance(self) -> float:
        return self.variance + self.penalty


def select_scales(context: RefinementContext, mean: Array, offsets: Array) -> ScaleSelection | None:
    """`offsets` are centred draws of a Gaussian q. Return None if no small set of scales is enough."""
    probe = _NonlinearityProbe(context, mean, offsets)
    path = [probe.measure([])]
    for _ in range(min(_OPTIONS.max_scale_count, len(mean) - 1)):
        path.append(_add_scale(probe, path[-1]))
        best = min(path[1:], key=lambda selection: selection.penalised_variance)
        has_stalled = len(path) > _OPTIONS.stall_steps + 1 and not (
            best.variance < _OPTIONS.stall_ratio * path[-1 - _OPTIONS.stall_steps].variance
        )
        if has_stalled or best.penalised_variance < path[-1].penalty + _OPTIONS.variance_per_scale:
            break
    if best.variance > _OPTIONS.max_variance:
        return None
    for index in best.indices[:-1]:
        trial = probe.measure([other for other in best.indices if other != index])
        best = min(best, trial, key=lambda selection: selection.penalised_variance)
    return best


def find_heavy_tails(context: RefinementContext, mean: Array, latents: np.ndarray, sds: Array) -> list[int]:
    """Return the `latents` that have mass far beyond their conditional `sds`, where no Gaussian draw lands.

    The weights cannot reveal such mass. It is extrapolated from the value and the slope at a distant point.
    """
    masses = np.zeros(len(mean))
    for sign in (-1, 1):
        steps = sign * _OPTIONS.tail_distance_sds * sds
        for coordinates, changes, gradients in iterate_axis_probes(context, mean, latents, steps):
            slopes = gradients[1:][np.arange(len(coordinates)), coordinates]
            decay_rates = np.fmax(-sign * slopes * sds[coordinates], _OPTIONS.min_tail_decay_rate)
            masses[coordinates] += np.exp(changes) / (math.sqrt(2 * math.pi) * decay_rates)
    return np.flatnonzero(masses > _OPTIONS.max_tail_mass).tolist()


def _add_scale(probe: _NonlinearityProbe, current: ScaleSelection) -> ScaleSelection:
    """Return the best selection with one more scale."""
    scores = np.abs(current.contributions) / probe.site_sizes
    scores[current.indices] = -1
    ranking = np.argsort(-scores)[: len(scores) - len(current.indices)]
    leaders, others = np.split(ranking, [_OPTIONS.candidate_count])
    trials = [probe.measure([*current.indices, index]) for index in leaders.tolist()]
    best = min(trials, key=lambda trial: trial.penalised_variance)
    # The ranking is noisy, and a scale that it misses leaves x with a tail that its proposal lacks.
    if best.penalised_variance > current.penalised_variance or not probe.is_in_small_site[best.indices[-1]]:
        others = others[probe.is_in_small_site[others]][: _OPTIONS.extra_candidate_count]
        trials += [probe.measure([*current.indices, index]) for index in others.tolist()]
    return min(trials, key=lambda trial: trial.penalised_variance)


class _NonlinearityProbe:
    def __init__(self, context: RefinementContext, mean: Array, offsets: Array) -> None:
        self._context, self._mean, self._offsets = context, mean, offsets
        (self._value,), (self._gradient,) = evaluate_points(context, mean[None])
        # A scale is usually in a small site, and the best of a large site's coordinates is mostly noise.
        sizes = [math.prod(shape) for shape in context.model.site_shapes.values()]
        self.site_sizes = np.repeat(sizes, sizes)
        relative_sizes = self.site_sizes / max(self.site_sizes.min(), _OPTIONS.small_site_size)
        self.is_in_small_site = relative_sizes <= 1
        self._penalties = _OPTIONS.variance_per_scale * np.sqrt(np.maximum(relative_sizes, 1))

    def _condition_offsets(self, indices: list[int]) -> Array:
        """Return the residuals of a regression on the scales, which are draws of q given the scales."""
        if not indices:
            return self._offsets
        scales = self._offsets[:, indices]
        residuals = self._offsets - scales @ np.linalg.solve(scales.T @ scales, scales.T @ self._offsets)
        residuals[:, indices] = 0
        return residuals * math.sqrt(len(scales) / (len(scales) - len(indices)))

    def measure(self, indices: list[int]) -> ScaleSelection:
        """Estimate the cubic and quartic terms of log p from antithetic draws, given the scales `indices`."""
        offsets = self._condition_offsets(indices)
        points = self._mean + np.concatenate([offsets, -offsets])
        values, gradients = evaluate_points(self._context, points)
        forward, backward = values.reshape(2, -1) - self._value
        forward_gradients, backward_gradients = gradients.reshape(2, *offsets.shape) - self._gradient
        cubic = 0.5 * (forward - backward) - offsets @ self._gradient
        quartic = 0.25 * np.vecdot(forward_gradients - backward_gradients, offsets)
        quartic -= 0.5 * (forward + backward)
        quartic -= quartic.mean()
        variance = float(cubic @ cubic + quartic @ quartic) / len(offsets)
        # By Euler's theorem on homogeneous functions, each row of these terms sums to 6 times `cubic`.
        terms = (forward_gradients + backward_gradients) * offsets
        variance, penalty = variance if variance < math.inf else math.inf, self._penalties[indices].sum()
        return ScaleSelection(indices, variance, cubic @ terms, gradients, penalty)
