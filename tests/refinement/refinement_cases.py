"""Models whose evidence and posterior are known."""

from functools import cache

import numpy as np
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist

EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
LOG_COSH_INTEGRAL = np.log(0.8420488764814167)  # of exp(-cosh z): 2 K0(1)


def make_meanfield(dim, loc=0.0, scale=1.0):
    return fe.MeanField(np.full(dim, loc), np.full(dim, scale))


def make_batched_density(f, dim):
    return fe.from_gradient(f, dim, batched=True)


def make_cosh_density(dim):
    return make_batched_density(lambda z: (-np.cosh(z).sum(axis=1), -np.sinh(z)), dim)


def make_bimodal_density(first, second, weight=0.5):
    def density(z):
        offsets = z - [first, second]
        terms = np.log([weight, 1 - weight]) + stats.norm.logpdf(offsets)
        total = np.logaddexp(*terms.T)
        return total, -(np.exp(terms - total[:, None]) * offsets).sum(axis=1, keepdims=True)

    return make_batched_density(density, 1)


def _centred_schools():
    mu, tau = fe.sample("mu", dist.Normal(0, 5)), fe.sample("tau", dist.HalfCauchy(5))
    fe.sample("y", dist.Normal(fe.sample("theta", dist.Normal(mu * np.ones(8), tau)), ERRORS), obs=EFFECTS)


@cache
def make_centred_schools():
    """The model, and by quadrature its evidence and the mean and SD of log tau."""
    grid, step = np.linspace(-14, 8, 400, retstep=True)
    laws = [stats.multivariate_normal(cov=np.diag(ERRORS**2 + np.exp(2 * t)) + 25) for t in grid]
    mass = (
        np.array([law.pdf(EFFECTS) for law in laws]) * stats.halfcauchy(0, 5).pdf(np.exp(grid)) * np.exp(grid)
    )
    mean = np.average(grid, weights=mass)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=mass))
    return fe.Model(_centred_schools), np.log(mass.sum() * step), mean, sd
