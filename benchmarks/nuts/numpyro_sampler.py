"""NumPyro's NUTS kernel with parallel chains, compiled ahead of time. `MCMC.run` compiles as it runs."""

import jax
import numpy as np
import numpyro
from numpyro.infer import NUTS

from . import CHAINS, KEPT_DRAWS, WARM_UP_DRAWS

numpyro.set_host_device_count(CHAINS)


def compile_sampler(name, args):
    from .. import workloads
    from ..peers.numpyro import to_numpyro_model

    kernel = NUTS(to_numpyro_model(workloads.FUNCTIONS[name]))
    keys = jax.random.split(jax.random.PRNGKey(0), CHAINS)
    states = [kernel.init(key, WARM_UP_DRAWS, None, args, {}) for key in keys]
    states = jax.tree.map(lambda *leaves: np.stack(leaves), *states)

    def advance_chain(state, _):
        state = kernel.sample(state, args, {})
        return state, state.z

    def run_chain(state):
        return jax.lax.scan(advance_chain, state, length=WARM_UP_DRAWS + KEPT_DRAWS)[1]

    def extract_draws(z):
        rows = jax.tree.map(lambda x: np.concatenate(np.asarray(x)[:, WARM_UP_DRAWS:]), z)
        return jax.tree.map(np.asarray, jax.jit(jax.vmap(kernel.postprocess_fn(args, {})))(rows))

    run_chains = jax.pmap(run_chain).lower(states).compile()
    return lambda: jax.block_until_ready(run_chains(states)), extract_draws
