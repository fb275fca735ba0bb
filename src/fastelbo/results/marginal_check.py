"""Estimates the error of each marginal of a Gaussian q from the scores of its own draws (Stein's method).

Let x be a coordinate in SDs of q, and d the same coordinate of cov(q) @ grad log(p / q). To first order in
log(p / q), a term c He_k(x) of the Hermite expansion of d moves the quantile at x = t by c He_k(t) / (k + 1)
SDs. The second-order term, which dominates for dropped correlations and for a hierarchy's scale, is
proportional to the variance of d that is not linear in x. Unlike importance weights, neither term degrades
with the dimension, so a few dozen draws suffice.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fastelbo.approximations.gaussian import Family, FullRank, LowRank, MeanField, SparsePrecision
from fastelbo.approximations.gaussian.base import Array
from fastelbo.estimators import Estimate
from fastelbo.model import Density
from fastelbo.results.statistics import PROBABILITIES

GAUSSIANS = (MeanField, FullRank, LowRank, SparsePrecision)
NORMAL_QUANTILES = np.array([NormalDist().inv_cdf(p) for p in PROBABILITIES])
MAX_REPORTED_ERROR = 2.0  # beyond this, no estimate of a quantile error is accurate


@dataclass(frozen=True)
class CheckOptions:
    """Costs are in the units of `Density._gradient_cost`."""

    draw_range: tuple[int, int] = (64, 1024)
    max_cost: int = 1 << 21
    batch_elements: int = 1 << 20
    second_order_factor: float = 1.5  # 0.82 for a small dropped correlation; heavy tails need more
    # By the Poincaré inequality, var(log p / q) is at most the Fisher divergence, unless the density jumps.
    max_variance_ratio: float = 1.5
    variance_tolerance: float = 0.002


OPTIONS = CheckOptions()


@dataclass(frozen=True)
class MarginalCheck:
    """`errors` has each coordinate's quantile error. It is unreliable unless the density `is_smooth`."""

    errors: Array
    is_smooth: bool
    log_weights: Array

    @property
    def elbo(self) -> Estimate:
        if not np.isfinite(self.log_weights).all():
            return Estimate(-math.inf, math.inf)
        with np.errstate(over="ignore"):
            stderr = self.log_weights.std(ddof=1) / math.sqrt(len(self.log_weights))
            return Estimate(self.log_weights.mean(), stderr)

    @property
    def ess_fraction(self) -> float:
        """The effective fraction of the draws, under the weights p / q."""
        if (largest := self.log_weights.max()) == -math.inf:
            return 0.0
        weights = np.exp(self.log_weights - largest)
        return float(weights.mean() ** 2 / np.mean(weights**2))


def count_check_draws(model: Density) -> int:
    """Return the number of gradients that `check_marginals` evaluates."""
    return int(np.clip(OPTIONS.max_cost // (model._gradient_cost + 16 * model.dim), *OPTIONS.draw_range))


@np.errstate(all="ignore")
def check_marginals(model: Density, q: Family, seed: int, threads: int | None) -> MarginalCheck:
    """Check one of `GAUSSIANS`, in memory linear in the dimension."""
    rng, draw_count, sd = np.random.default_rng(seed), count_check_draws(model), q.sd
    batch_size = max(OPTIONS.batch_elements // q.noise_dim, 1)
    moments, fisher_divergence, log_weights = np.zeros((4, q.dim)), 0.0, []
    for start in range(0, draw_count, batch_size):
        noise = rng.standard_normal((min(batch_size, draw_count - start), q.noise_dim))
        z, log_q = q._kernels.sample(None, None, noise, threads)
        log_p, gradients = model._target(True, False)(z, threads=threads)
        is_finite = np.isfinite(log_p + gradients.sum(axis=1))
        log_weights.append(np.where(is_finite, log_p - log_q, -np.inf))
        residuals = gradients - q._compute_score(noise)
        residuals[~is_finite] = 0
        displacements = q._multiply_covariance(residuals)
        fisher_divergence += np.vdot(residuals, displacements) / draw_count
        d, x = displacements / sd, (z - q.mean) / sd
        dx = d * x
        moments += d.sum(axis=0), dx.sum(axis=0), np.einsum("nd,nd->d", dx, x), np.einsum("nd,nd->d", d, d)
    constant, linear, quadratic, mean_square = moments / draw_count
    t = NORMAL_QUANTILES[:, None]
    first_order = constant + linear / 2 * t + (quadratic - constant) / 6 * (t**2 - 1)
    second_order = OPTIONS.second_order_factor * np.maximum(mean_square - constant**2 - linear**2, 0)
    errors = np.fmin(np.abs(first_order).max(axis=0) + second_order, MAX_REPORTED_ERROR)
    weights = np.concatenate(log_weights)
    is_smooth = weights.var() <= OPTIONS.max_variance_ratio * fisher_divergence + OPTIONS.variance_tolerance
    return MarginalCheck(errors, bool(is_smooth), weights)
