"""Monte Carlo error bounds for the 5%, 50% and 95% quantiles of each coordinate.

A quantile's error is |ndtri(F) - ndtri(level)|, where F is the posterior mass below it. Its standard error
follows from the effective sample size of the indicator of that quantile (Vehtari and others, 2021).
"""

import numpy as np
lazy from scipy import sparse

from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.correction.options import OPTIONS
from fastelbo.results.correction import SiteDiagnostics
from fastelbo.results.marginal_check import MAX_REPORTED_ERROR, NORMAL_QUANTILES
from fastelbo.results.statistics import PROBABILITIES

_LEVELS = np.array(PROBABILITIES)[:, None]
# The standard error of each quantile's error, for one effective draw.
_UNIT_STDERRS = np.sqrt(2 * np.pi * _LEVELS * (1 - _LEVELS)) * np.exp(NORMAL_QUANTILES[:, None] ** 2 / 2)
_NORMAL_GRID = np.linspace(-4, 4, 161)
_NORMAL_CDF = np.cumsum(np.exp(-0.5 * (_NORMAL_GRID - 0.025) ** 2)) * 0.05 / np.sqrt(2 * np.pi)
BATCHES_PER_CHAIN = 16
_MAX_SORTED_DRAWS = 512
_BLOCK_ELEMENTS = 1 << 21


def diagnose_chains(z: Array, q: Family, thin: int = 1) -> SiteDiagnostics:
    """Diagnose (draws, chains, dim) points `thin` transitions apart, at least `BATCHES_PER_CHAIN` a chain."""
    z = z[len(z) % BATCHES_PER_CHAIN :]
    width = max(_BLOCK_ELEMENTS // (z.shape[0] * z.shape[1]), 1)
    blocks = [_compute_ess_and_rhat(z[..., start : start + width]) for start in range(0, q.dim, width)]
    ess, rhat = np.concatenate(blocks, axis=-1)
    q_errors = _compute_q_errors(z.reshape(-1, q.dim), q)
    autocorrelation_times = thin * z.shape[0] * z.shape[1] / ess.min(axis=0)
    # Kept draws that are nearly independent span many autocorrelation times.
    inflation = autocorrelation_times / max(OPTIONS.max_trusted_autocorrelation_time, 2 * thin)
    errors = compute_error_bounds(ess / inflation.clip(1, OPTIONS.max_variance_inflation))
    return SiteDiagnostics(q_errors, errors, ess.min(axis=0), rhat.max(axis=0))


def diagnose_weighted_draws(z: Array, weights: Array, resampled: Array, q: Family) -> SiteDiagnostics:
    """Diagnose the `resampled` rows of (draws, dim) points `z`, whose `weights` sum to one."""
    squares = weights**2
    masses = np.array([np.einsum("n,nd->d", squares, z < x) for x in _estimate_quantiles(resampled)])
    variances = masses * (1 - 2 * _LEVELS) + _LEVELS**2 * squares.sum()
    ess = 1 / (variances / (_LEVELS * (1 - _LEVELS)) + 1 / len(resampled))
    rhat = np.full(q.dim, np.nan)
    return SiteDiagnostics(_compute_q_errors(resampled, q), compute_error_bounds(ess), ess.min(axis=0), rhat)


def diagnose_clustered_draws(
    z: Array, cluster_indices: np.ndarray, neighbour_indices: np.ndarray, q: Family
) -> SiteDiagnostics:
    """Diagnose (draws, dim) points that come in clusters. Each cluster has a nearest neighbour.

    Clusters are stratified, so only differences between neighbours are noise (Grafstrom and Schelin, 2014).
    """
    shape = len(neighbour_indices), len(z)
    members = sparse.csc_array((np.ones(len(z), np.uint16), cluster_indices, np.arange(len(z) + 1)), shape)
    sizes, ess = np.bincount(cluster_indices, minlength=shape[0]).astype(np.float32), []
    for quantiles in _estimate_quantiles(z):
        counts = (members @ (z < quantiles).astype(np.uint16)).astype(np.float32)
        fractions = counts.sum(axis=0) / len(z)
        residuals = counts - sizes[:, None] * fractions
        variances = 0.5 * np.square(residuals - residuals[neighbour_indices]).sum(axis=0) / len(z) ** 2
        ess.append(np.fmin(fractions * (1 - fractions) / variances, len(z)))
    errors, rhat = compute_error_bounds(np.array(ess, float)), np.full(q.dim, np.nan)
    return SiteDiagnostics(_compute_q_errors(z, q), errors, np.min(ess, axis=0), rhat)


def compute_error_bounds(ess: Array) -> Array:
    """Turn (3, dim) sample sizes into a bound for each coordinate. The largest holds for all at once."""
    stderrs = _UNIT_STDERRS / np.sqrt(ess)
    ratios, multiplier = stderrs.max() / stderrs, 3.0
    for _ in range(4):  # Newton's method on the log of the union bound, with Mills' ratio for the tails
        scores = multiplier * ratios
        probability = np.sum(np.exp(-0.5 * scores**2) / scores) * np.sqrt(2 / np.pi)
        multiplier += np.log(probability / OPTIONS.bound_failure_probability) / (multiplier + 1)
    return np.minimum(multiplier * stderrs.max(axis=0), MAX_REPORTED_ERROR)


def _estimate_quantiles(rows: Array) -> Array:
    """Return approximate (3, dim) quantiles. The stride is odd, so that it visits every chain."""
    columns = np.ascontiguousarray(rows[:: len(rows) // _MAX_SORTED_DRAWS | 1].T)
    columns = np.sort(columns)
    return np.ascontiguousarray(columns[:, (_LEVELS[:, 0] * columns.shape[1]).astype(int)].T)


def _compute_ess_and_rhat(z: Array) -> Array:
    """Return a (2, 3, dim) array, from the autocovariances of the indicators' batch means."""
    draw_count, chain_count, dim = z.shape
    batches = z.reshape(BATCHES_PER_CHAIN, -1, chain_count, dim)
    quantiles = _estimate_quantiles(z.reshape(-1, dim))
    counts = [(batches < x).view(np.uint8).sum(axis=1, dtype=np.uint16) for x in quantiles]
    means = np.stack(counts, axis=2).astype(np.float32) / batches.shape[1]  # (batches, chains, 3, dim)
    fractions = means.mean(axis=(0, 1))
    variances = fractions * (1 - fractions)
    # Offsets from the mean of all chains, so that any disagreement between chains counts as autocorrelation.
    offsets = (means - fractions).reshape(-1, 3, dim)

    def compute_autocovariance(lag: int) -> Array:
        return np.einsum(
            "nkd,nkd->kd", offsets[lag * chain_count :], offsets[: len(offsets) - lag * chain_count]
        )

    total = lag_zero = compute_autocovariance(0)
    covariance = lag_zero
    for lag in range(1, BATCHES_PER_CHAIN):  # an initial positive, monotone sequence
        covariance = np.minimum(compute_autocovariance(lag), covariance).clip(min=0)
        total = total + 2 * covariance
        if not (covariance > 0.1 * total).any():
            break
    between = np.mean(offsets.reshape(2, -1, chain_count, 3, dim).mean(axis=1) ** 2, axis=(0, 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        ess = np.fmax(variances * len(offsets) ** 2 / total, 1)  # a coordinate that never moves gives NaN
        rhat = np.where(variances > between, np.sqrt(variances / (variances - between)), np.inf)
    return np.array([np.minimum(ess, draw_count * chain_count), rhat], float)


def _compute_q_errors(rows: Array, q: Family) -> Array:
    """Return each coordinate's largest error among the quantiles of a Gaussian `q`."""
    thresholds = q.mean + NORMAL_QUANTILES[:, None] * q.sd
    fractions = np.array([(rows < x).view(np.uint8).sum(axis=0, dtype=np.uint32) for x in thresholds]) / len(
        rows
    )
    errors = np.abs(np.interp(fractions, _NORMAL_CDF, _NORMAL_GRID) - NORMAL_QUANTILES[:, None])
    return np.minimum(errors.max(axis=0), MAX_REPORTED_ERROR)
