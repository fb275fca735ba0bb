"""Randomised quasi-Monte Carlo: replicates of one scrambled Sobol set, each with its own digital shift.

The points of one replicate are dependent, so their variance does not estimate the error. But a random shift
makes each point exactly uniform, so the replicates' means are unbiased and, given the set, independent.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import ndtri
lazy from scipy.stats import qmc

from fastelbo._native.arguments import check_draw_count
from fastelbo._native.estimate import Estimate, RunningMean
from fastelbo.seeds import Seed, make_generator

_MIN_REPLICATES = 16  # two standard errors then cover 94%, by Student's t
_MAX_REPLICATE_ELEMENTS = 1 << 21  # a replicate is held in memory
_CELL_COUNT = 1 << 52  # the finest grid on (0, 1) whose cell midpoints are all exact in float64


def iterate_sobol_noise(
    point_count: int, dim: int, rng: np.random.Generator
) -> Iterator[NDArray[np.float64]]:
    """Yield replicates of (point_count, dim) standard normals forever. `point_count` is a power of two."""
    cells = np.empty((point_count, dim), np.int64)
    # Beyond SciPy's dimension limit, join independent sets in random row order: Latin supercube sampling.
    for start in range(0, dim, qmc.Sobol.MAXDIM):
        columns = cells[:, start : start + qmc.Sobol.MAXDIM]
        columns[:] = _CELL_COUNT * rng.permutation(qmc.Sobol(columns.shape[1], rng=rng).random(point_count))
    while True:
        shifted_cells = cells ^ rng.integers(_CELL_COUNT, size=dim)
        yield ndtri((shifted_cells + 0.5) / _CELL_COUNT)


def estimate_sobol_mean(estimator: Callable[..., Estimate], dim: int, draws: int, seed: Seed) -> Estimate:
    """Average ``estimator(noise=...)`` over replicates that hold at least `draws` points in total."""
    draws = check_draw_count(draws)
    max_point_count = max(1, min(draws // _MIN_REPLICATES, _MAX_REPLICATE_ELEMENTS // max(1, dim)))
    point_count = 1 << (max_point_count.bit_length() - 1)
    replicates = iterate_sobol_noise(point_count, dim, make_generator(seed))
    mean = RunningMean()
    for noise in itertools.islice(replicates, -(-draws // point_count)):
        mean.add_values(np.array([estimator(noise=noise).value]))
    return mean.get_estimate()
