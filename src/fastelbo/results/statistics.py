"""Means, SDs and quantiles of draws."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

PROBABILITIES = (0.05, 0.5, 0.95)
_BLOCK_ELEMENTS = 1 << 19


class Statistics(NamedTuple):
    """One site's posterior. Each array has the site's shape; `q5` and `q95` are quantiles."""

    mean: np.ndarray
    sd: np.ndarray
    q5: np.ndarray
    median: np.ndarray
    q95: np.ndarray


def summarise_draws(draws: Mapping[str, ArrayLike]) -> dict[str, Statistics]:
    """Summarise equally weighted draws by site. `Summary` lays the result out as a table.

    Parameters
    ----------
    draws : mapping
        Arrays that lead with an axis of two or more draws.

    Examples
    --------
    >>> summarise_draws({"x": [[1.0, 10.0], [2.0, 20.0], [6.0, 30.0]]})["x"].median
    array([ 2., 20.])
    """
    result = {}
    for name, values in draws.items():
        values = np.asarray(values)
        if values.ndim == 0 or len(values) < 2:
            raise ValueError(f"site {name!r} must hold two or more draws, but has shape {values.shape}")
        result[name] = reshape_statistics(
            compute_column_statistics(values.reshape(len(values), -1)), values.shape[1:]
        )
    return result


def reshape_statistics(table: np.ndarray, shape: tuple[int, ...]) -> Statistics:
    """Convert a (5, size) table into one site's statistics."""
    return Statistics(*(row.reshape(shape) for row in table))


def compute_column_statistics(draws: np.ndarray) -> np.ndarray:
    """Return the (5, columns) table of (draws, columns) values, copying only a few columns at a time."""
    count, columns = draws.shape
    table = np.empty((len(Statistics._fields), columns))
    # A full sort is vectorised, and so several times quicker than the selection in np.quantile.
    positions = np.array(PROBABILITIES) * (count - 1)
    lower_indices = positions.astype(int)
    width = max(_BLOCK_ELEMENTS // count, 1)
    for start in range(0, columns, width):
        block = np.array(draws[:, start : start + width].T, np.float64, order="C")
        block.sort()
        low, high = block[:, lower_indices], block[:, lower_indices + 1]
        with np.errstate(invalid="ignore", over="ignore"):
            quantiles = np.where(low == high, low, low + (positions - lower_indices) * (high - low))
            sd = np.where(block[:, 0] == block[:, -1], 0, block.std(axis=1, ddof=1))
            table[:, start : start + width] = block.mean(axis=1), sd, *quantiles.T
    return table
