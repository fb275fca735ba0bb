"""NumPyro's SVI with Adam, in a compiled loop that returns to Python only to be scored."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.infer import SVI, Trace_ELBO

from .. import workloads
from ..peers.numpyro import HANDWRITTEN_MODELS, make_flat_log_density, to_numpyro_model

WORKLOADS = workloads.MAIN
SETTINGS = (0.1, 0.01, 0.001)  # step sizes
GROWTH = 0.15  # of the steps so far, between scores


def prepare_run(name, workload, model):
    log_density = make_flat_log_density(
        HANDWRITTEN_MODELS.get(name) or to_numpyro_model(workload.function), workload.args
    )

    def flat_model():
        z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), (model.dim,)))
        with numpyro.handlers.block():  # or SVI would count the inner sites a second time
            value = log_density(z)
        numpyro.factor("log_density", value)

    def guide():
        """AutoNormal, with its start and its parameterisation, on fastelbo's coordinates."""
        loc = numpyro.param("loc", np.random.default_rng(0).uniform(-2, 2, model.dim))
        scale = numpyro.param("scale", np.full(model.dim, 0.1), constraint=dist.constraints.softplus_positive)
        numpyro.sample("z", dist.Normal(loc, scale).to_event(1))

    svi = SVI(flat_model, guide, numpyro.optim.Adam(SETTINGS[0]), Trace_ELBO())
    first = jax.jit(svi.init)(jax.random.key(0))

    @jax.jit
    def run_steps(state, step_size, steps):
        svi.optim = numpyro.optim.Adam(step_size)  # traced, so that one compilation serves every size
        state = jax.lax.fori_loop(0, steps, lambda _, state: svi.stable_update(state)[0], state)
        parameters = svi.get_params(state)
        return state, jnp.stack([parameters["loc"], parameters["scale"]])

    def run_optimiser(step_size, record):
        state, steps = run_steps(run_steps(first, step_size, 0)[0], step_size, 0)[0], 0
        jax.block_until_ready(state)
        record.start()
        while True:
            step_count = max(math.ceil(GROWTH * steps), 10)
            state, parameters = run_steps(state, step_size, step_count)
            steps += step_count
            if record(*np.asarray(parameters)):
                return

    return run_optimiser
