"""R-hat and effective sample sizes, after Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).

Chains are split in two, and draws are replaced by the normal scores of their ranks. Both figures are taken
for those scores, which tests the centre, and for the scores of the ranks' distances from the middle, which
tests the spread and the tails. The worse of the two counts.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import fft, special

from fastelbo.approximations.gaussian.base import Array

MIN_DRAWS = 8
_BLOCK_ELEMENTS = 1 << 17


class ChainDiagnostics(NamedTuple):
    """Each has an entry for each column."""

    rhat: Array
    ess: Array


def compute_chain_diagnostics(draws: Array) -> ChainDiagnostics:
    """Diagnose (draws, chains, columns) values."""
    count, chains, columns = draws.shape
    if count < MIN_DRAWS:
        return ChainDiagnostics(np.full(columns, np.inf), np.zeros(columns))
    half = count // 2
    total = 2 * half * chains
    quantiles = (np.arange(total) + 0.5) / total
    tables = special.ndtri([quantiles, np.abs(2 * quantiles - 1)]).astype(np.float32)
    rhat, ess = np.empty((2, columns))
    width = max(1, _BLOCK_ELEMENTS // total)
    for start in range(0, columns, width):
        part = slice(start, start + width)
        ranks = _compute_ranks(draws[-2 * half :, :, part].T.reshape(-1, total))
        rhats, sizes = _compute_rhat_and_ess(tables.take(ranks, axis=1).reshape(2, -1, 2 * chains, half))
        rhat[part], ess[part] = rhats.max(axis=0), sizes.min(axis=0)
    return ChainDiagnostics(rhat, ess)


def estimate_variance_of_mean(values: Array) -> float:
    """The Monte Carlo variance of the mean of (draws, chains) values."""
    if len(values) < MIN_DRAWS:
        return float(values.mean(axis=0).var(ddof=1) / values.shape[1])
    half = len(values) // 2
    split = values[-2 * half :].T.reshape(-1, half)
    return float(values.var(ddof=1) / min(float(_compute_rhat_and_ess(split)[1]), values.size))


def _compute_ranks(rows: Array) -> np.ndarray:
    """Ties share the lowest of their ranks, so that a chain that is stuck does not seem to move."""
    order = rows.argsort(axis=1) + rows.shape[1] * np.arange(len(rows))[:, None]
    ascending = rows.take(order)
    firsts = np.zeros(rows.shape, np.intp)
    firsts[:, 1:] = (ascending[:, 1:] != ascending[:, :-1]) * np.arange(1, rows.shape[1])
    ranks = np.empty(rows.size, np.intp)
    ranks[order] = np.maximum.accumulate(firsts, axis=1)
    return ranks.reshape(rows.shape)


def _compute_rhat_and_ess(values: np.ndarray) -> tuple[Array, Array]:
    """R-hat and the effective size of (..., chains, draws) values."""
    chains, count = values.shape[-2:]
    means = values.mean(axis=-1, dtype=np.float64)
    length = fft.next_fast_len(2 * count, real=True)
    spectra = fft.rfft(values - means[..., None].astype(values.dtype), length)
    power = (spectra.real**2 + spectra.imag**2).mean(axis=-2, dtype=np.float64)
    covariances = fft.irfft(power, length)[..., : count - count % 2] / count
    within = covariances[..., 0] * count / (count - 1)
    pooled = covariances[..., 0] + means.var(axis=-1, ddof=1)
    has_variance = within > 0
    within, pooled = np.where(has_variance, within, 1), np.where(has_variance, pooled, 1)
    correlations = 1 - (within[..., None] - covariances) / pooled[..., None]
    correlations[..., 0] = 1
    # Geyer's initial monotone sequence: sums of adjacent autocorrelations are positive and decreasing.
    pairs = np.minimum.accumulate(correlations[..., ::2] + correlations[..., 1::2], axis=-1).clip(min=0)
    autocorrelation_time = np.maximum(2 * pairs.sum(axis=-1) - 1, 1 / np.log10(chains * count))
    return np.where(has_variance, np.sqrt(pooled / within), np.inf), np.where(
        has_variance, chains * count / autocorrelation_time, 1
    )
