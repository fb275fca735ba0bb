"""The fixed draws over which a stage averages.

Draws come in antithetic pairs, so every odd moment is exact. Each coordinate takes each of a set of
normal quantiles once, so its second and fourth moments are exact too. Only one of each pair is stored.
"""

from functools import cache
from statistics import NormalDist

import numpy as np

from fastelbo._native.sobol import build_antithetic_design

_normal_quantile = NormalDist().inv_cdf  # scipy.special takes longer to import than a small fit takes


@cache
def _compute_nodes(count: int) -> np.ndarray:
    """Return equally weighted normal quantiles, with the outermost pair moved to give a kurtosis of 3."""
    half = count // 2
    inner = np.array([_normal_quantile(0.5 + (k + 0.5) / count) for k in range(half - 1)])
    second, fourth = np.sum(inner**2), np.sum(inner**4)
    # The outer node's square y solves half * (fourth + y^2) = 3 (second + y)^2.
    square = (3 * second + np.sqrt(3 * half * second**2 - half * (half - 3) * fourth)) / (half - 3)
    positive = np.append(inner, np.sqrt(square)) / np.sqrt((second + square) / half)
    return np.concatenate([-positive[::-1], positive])


def draw_stratified(count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Draw one of each pair of `count` draws, as (count / 2, dim); `count` is a power of two, at least 8."""
    return build_antithetic_design(_compute_nodes(count), dim, int(rng.integers(1 << 63))).T


def draw_uncorrelated(count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a stratified sample, with ZCA whitening to make its covariance exact; needs count > 2 dim."""
    while True:
        noise = draw_stratified(count, dim, rng)
        variances, axes = np.linalg.eigh(noise.T @ noise / len(noise))
        if variances[0] > 1e-7:  # a small design is occasionally singular
            return noise @ ((axes / np.sqrt(variances)) @ axes.T)


def get_min_uncorrelated_count(dim: int) -> int:
    """Return the minimum sample size at which `dim` decorrelated coordinates stay nearly normal."""
    return max(16, round_up_to_power_of_two(2.5 * dim))


def round_up_to_power_of_two(minimum: float) -> int:
    """Return the smallest power of two that is at least `minimum`."""
    return 1 << (int(np.ceil(minimum)) - 1).bit_length()
