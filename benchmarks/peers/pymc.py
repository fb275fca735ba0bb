"""PyMC on its Numba back end, called from a native loop.

It takes seconds to compile a model, so only those on which it comes near the fastest peer are here.
"""

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.pytensorf import join_nonshared_inputs


def overdispersed(X, y):
    beta, shape = pm.Normal("beta", 0, 2.5, shape=X.shape[1]), pm.Exponential("concentration", 0.2)
    odds = X @ beta - pt.log(shape)
    ways = pt.gammaln(y + shape) - pt.gammaln(shape)
    pm.Potential("y", (ways + y * odds - (y + shape) * pt.softplus(odds)).sum())


def survival(X, time, censored):
    intercept, beta = pm.Normal("intercept", 0, 5), pm.Normal("beta", 0, 1, shape=X.shape[1])
    shape = pm.LogNormal("shape", 0, 1)
    log_hazard = shape * (np.log(time) - intercept - X @ beta)
    pm.Potential("time", ((1.0 - censored) * (pt.log(shape) + log_hazard) - pt.exp(log_hazard)).sum())


def gp_200(x, y):
    rho, alpha, sigma = pm.InverseGamma("rho", 5, 5), pm.HalfNormal("alpha", 2), pm.HalfNormal("sigma", 1)
    covariance = alpha**2 * pt.exp(-0.5 * (x[:, None] - x) ** 2 / rho**2) + sigma**2 * np.eye(len(x))
    pm.MvNormal("y", np.zeros(len(x)), cov=covariance, observed=y)


MODELS = {model.__name__: model for model in (overdispersed, survival, gp_200)}
WORKLOADS = tuple(MODELS)


class Peer:
    def __init__(self, name, workload):
        with pm.Model(check_bounds=False) as model:
            MODELS[name](*workload.args)
            start = {var.name: np.zeros(var.type.shape) for var in model.value_vars}
            [log_density], z = join_nonshared_inputs(start, [model.logp()], model.value_vars)
            function = pm.compile([z], [log_density, pt.grad(log_density, z)], mode="NUMBA")
        native = function.vm.jit_fn

        @numba.njit
        def evaluate_points(points, count):
            for index in range(count):
                _, gradient = native(points[index % 2])
            return gradient

        self._evaluate_points = evaluate_points

    def compute_gradient(self, z):
        return self._evaluate_points(np.stack([z, z]), 1)

    def make_point_loop(self, points):
        return lambda count: self._evaluate_points(points, count)
