"""nutpie on PyMC models, with its Numba back end. This module does not import fastelbo."""

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt

from .. import pymc_workloads
from . import CHAINS, KEPT_DRAWS, WARM_UP_DRAWS


def gp_poisson(x, counts):
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    kernel = alpha**2 * pt.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * np.eye(len(x))
    f = pt.linalg.cholesky(kernel) @ pm.Normal("white", shape=len(x))
    pm.Poisson("counts", pt.exp(f), observed=counts)


def centred_schools(y, sigma):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    pm.Normal("y", pm.Normal("theta", mu, tau, shape=len(y)), sigma, observed=y)


def noncentred_scores(group, group_count, y):
    mu, tau = pm.Normal("mu", 0, 1000), pm.HalfNormal("tau", 100)
    pm.Normal("y", (mu + tau * pm.Normal("offset", shape=group_count))[group], 10, observed=y)


def centred_volatility(y):
    mu, step = pm.Normal("mu", 0, 10), pm.InverseGamma("step", 5, 0.05)
    phi, h = 2 * pm.Beta("persistence", 20, 1.5) - 1, pm.Flat("h", shape=len(y))
    pm.Potential("first", pm.logp(pm.Normal.dist(mu, step / pt.sqrt(1 - phi**2)), h[0]))
    pm.Potential("rest", pm.logp(pm.Normal.dist(mu + phi * (h[:-1] - mu), step), h[1:]).sum())
    pm.Normal("y", 0, pt.exp(h / 2), observed=y)


def growth(initial_weight, heat, stage, weight):
    exponent, rate = pm.Uniform("exponent", 0, 1), pm.HalfNormal("rate", 10, shape=2)
    mean = (pt.pow(initial_weight, exponent) + rate[stage] * heat / 100) ** (1 / exponent)
    pm.Normal("weight", mean, pm.HalfCauchy("sigma", 50), observed=weight)


def sparse_regression(X, y):
    scale = pm.HalfNormal("tau", 0.1) * pm.HalfCauchy("local", 1, shape=X.shape[1])
    beta = pm.Normal("z", shape=X.shape[1]) * scale / pt.sqrt(1 + scale**2 / 4)
    pm.Normal("y", X @ beta, pm.HalfNormal("sigma", 2), observed=y)


def predator_prey(y, step_size=0.1):
    def advance_populations(prey, predators, *rates):
        slopes = [(0.0, 0.0)]
        for fraction in (0.0, 0.5, 0.5, 1.0):
            a, b = (x + fraction * step_size * k for x, k in zip((prey, predators), slopes[-1], strict=True))
            slopes.append((a * (rates[0] - rates[1] * b), b * (rates[3] * a - rates[2])))
        return [
            x + step_size / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            for x, k1, k2, k3, k4 in zip((prey, predators), *slopes[1:], strict=True)
        ]

    rates, start = pm.LogNormal("rates", 0, 1, shape=4), pt.constant(np.float64(1))
    paths = pytensor.scan(
        advance_populations, None, [start, start], [rates[k] for k in range(4)], len(y), return_updates=False
    )
    pm.Normal("y", pt.stack(paths, axis=1), pm.HalfNormal("sigma", 1), observed=y)


def local_trend(y):
    slope = pt.cumsum(pm.HalfNormal("slope_scale", 0.01) * pm.Normal("slope_shock", shape=len(y)))
    changes = slope + pm.HalfNormal("level_scale", 0.1) * pm.Normal("level_shock", shape=len(y))
    pm.Normal(
        "y", pm.Normal("first_level", 7, 1) + pt.cumsum(changes), pm.HalfNormal("sigma", 0.2), observed=y
    )


def compile_sampler(name, args):
    with pm.Model() as model:
        (pymc_workloads.BY_NAME.get(name) or globals()[name])(*args)
    compiled = nutpie.compile_pymc_model(model)
    options = {"chains": CHAINS, "seed": 0, "progress_bar": False}
    nutpie.sample(compiled, tune=2, draws=2, **options)  # compiles what is left

    def extract_draws(trace):
        return {str(site): np.concatenate(values.to_numpy()) for site, values in trace.posterior.items()}

    return lambda: nutpie.sample(compiled, tune=WARM_UP_DRAWS, draws=KEPT_DRAWS, **options), extract_draws
