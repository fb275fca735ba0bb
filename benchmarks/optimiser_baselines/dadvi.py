"""PyMC's DADVI: the objective and optimiser of `pymc_extras.fit_dadvi`, compiled before the clock starts."""

import numpy as np
import pymc as pm
from pymc_extras.inference.dadvi.dadvi import create_dadvi_graph
from pymc_extras.inference.laplace_approx.scipy_interface import scipy_optimize_funcs_from_loss
from scipy.optimize import minimize

from .. import workloads

SETTINGS = (30, 300)  # fixed draws: the default, which seldom comes near enough, and ten times as many


def eight_schools(y, sigma):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    pm.Normal("y", mu + tau * pm.Normal("offset", 0, 1, shape=len(y)), sigma, observed=y)


def kidiq(school, iq, score):
    beta, sigma = pm.Flat("beta", shape=4), pm.HalfCauchy("sigma", 2.5)
    pm.Normal(
        "score", np.column_stack([np.ones(len(iq)), school, iq, school * iq]) @ beta, sigma, observed=score
    )


def wells(X, y):
    alpha, beta = pm.Normal("alpha", 0, 10), pm.Normal("beta", 0, 10, shape=X.shape[1])
    pm.Bernoulli("y", logit_p=alpha + X @ beta, observed=y)


MODELS = {model.__name__: model for model in (eight_schools, kidiq, wells)}
WORKLOADS = tuple(MODELS)


def prepare_run(name, workload, model):
    with pm.Model(check_bounds=False) as peer:
        MODELS[name](*workload.args)
    z = workloads.make_probe_points(model.dim)[1]
    point = pm.blocking.DictToArrayBijection.map(peer.initial_point())
    values = pm.blocking.DictToArrayBijection.rmap(point._replace(data=z))
    np.testing.assert_allclose(
        peer.compile_logp(mode="FAST_COMPILE")(values), model.log_density(z), rtol=1e-7
    )
    start = np.concatenate([point.data, np.zeros(model.dim)])

    def run_optimiser(draws, record):
        parameters, loss = create_dadvi_graph(peer, model.dim, n_fixed_draws=draws, random_seed=0)
        with peer:
            fused, product = scipy_optimize_funcs_from_loss(
                loss, [parameters], use_grad=True, use_hess=False, use_hessp=True, inputs_are_flat=True
            )
        fused(start), product(start, start)  # the first calls compile

        def record_iterate(x):
            if record(x[: model.dim], np.exp(x[model.dim :])):
                raise StopIteration

        record.start()
        minimize(fused, start, method="trust-ncg", jac=True, hessp=product, callback=record_iterate)

    return run_optimiser
