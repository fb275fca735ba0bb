"""NumPyro: the workloads' own model functions, in compiled loops that never return to Python."""

import importlib.util
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.scipy import special
from numpyro import distributions as dist
from numpyro.infer import SVI, Trace_ELBO, init_to_uniform
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import potential_energy

from .. import workloads

numpyro.enable_x64()
numpyro.enable_validation(False)

WORKLOADS = workloads.NAMES
COUNTERPARTS = {
    "fe": SimpleNamespace(**vars(numpyro), scan=jax.lax.scan),
    "dist": dist,
    "constraints": dist.constraints,
    "np": jnp,
    "special": special,
}


def mixture(y):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = numpyro.sample("theta", dist.Beta(5.0, 5.0))
    first, second = (dist.Normal(mu[k], sigma[k]).log_prob(y) for k in range(2))
    numpyro.factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum())


def overdispersed(X, y):
    beta = numpyro.sample("beta", dist.Normal(0.0, 2.5).expand([X.shape[1]]).to_event(1))
    shape = numpyro.sample("concentration", dist.Exponential(0.2))
    odds = X @ beta - jnp.log(shape)
    ways = special.gammaln(y + shape) - special.gammaln(shape) - special.gammaln(y + 1.0)
    numpyro.factor("y", (ways + y * odds - (y + shape) * jax.nn.softplus(odds)).sum())


def survival(X, time, censored):
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 5.0))
    beta = numpyro.sample("beta", dist.Normal(0.0, 1.0).expand([X.shape[1]]).to_event(1))
    shape = numpyro.sample("shape", dist.LogNormal(0.0, 1.0))
    power = shape * (np.log(time) - intercept - X @ beta)
    numpyro.factor("time", (~censored * (jnp.log(shape) + power) - jnp.exp(power)).sum())


# Written out, these run several times faster than with NumPyro's own distributions.
HANDWRITTEN_MODELS = {model.__name__: model for model in (mixture, overdispersed, survival)}


def to_numpyro_model(function):
    """Return a workload's function as a NumPyro model, from a private copy of its module."""
    spec = importlib.util.find_spec(function.__module__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module).update(COUNTERPARTS)
    if hasattr(module, "flat"):  # its default support was bound when the module ran
        module.flat.__defaults__ = (dist.constraints.real, ())
    return getattr(module, function.__name__)


def make_flat_log_density(model, args):
    """Return the log density of one unconstrained vector, with latents in order of appearance."""
    shapes = {}

    def record_shapes():
        started = numpyro.handlers.substitute(numpyro.handlers.seed(model, 0), substitute_fn=init_to_uniform)
        for name, site in numpyro.handlers.trace(started).get_trace(*args).items():
            if site["type"] == "sample" and not site["is_observed"]:
                shapes[name] = dist.biject_to(site["fn"].support).inverse_shape(site["value"].shape)

    jax.eval_shape(record_shapes)
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])

    def log_density(z):
        parts = zip(shapes.items(), jnp.split(z, ends[:-1]), strict=True)
        values = {name: part.reshape(shape) for (name, shape), part in parts}
        return -potential_energy(model, args, {}, values)

    return log_density


class Peer:
    def __init__(self, name, workload):
        self._log_density = make_flat_log_density(
            HANDWRITTEN_MODELS.get(name) or to_numpyro_model(workload.function), workload.args
        )

        @jax.jit
        def evaluate_points(points, count):
            def run_step(index, totals):
                return jax.tree.map(jnp.add, totals, jax.value_and_grad(self._log_density)(points[index % 2]))

            return jax.lax.fori_loop(0, count, run_step, (0.0, jnp.zeros(points.shape[1])))

        self._evaluate_points = evaluate_points

    def compute_gradient(self, z):
        return np.asarray(self._evaluate_points(jnp.asarray(np.stack([z, z])), 1)[1])

    def make_point_loop(self, points):
        points = jnp.asarray(points)
        return lambda count: jax.block_until_ready(self._evaluate_points(points, count))

    def make_elbo_loop(self, q, draws):
        shape = (draws, len(q.loc))

        def compute_elbo(parameters, noise):
            loc, scale = parameters
            return jax.vmap(self._log_density)(loc + scale * noise).mean() + jnp.log(scale).sum()

        @jax.jit
        def run_loop(parameters, key, count):
            # Each step draws for the next: otherwise XLA repeats the generator inside every gather.
            def run_step(index, state):
                noise, totals = state
                totals = jax.tree.map(jnp.add, totals, jax.value_and_grad(compute_elbo)(parameters, noise))
                return jax.random.normal(jax.random.fold_in(key, index), shape), totals

            start = jnp.ones(shape), (0.0, jax.tree.map(jnp.zeros_like, parameters))
            return jax.lax.fori_loop(0, count, run_step, start)

        # The generator that measures faster at this size.
        key = jax.random.key(0, impl="rbg" if np.prod(shape) < 1000 else "threefry2x32")
        parameters = jnp.asarray(q.loc), jnp.asarray(q.scale)
        return lambda count: jax.block_until_ready(run_loop(parameters, key, count))


def fit_workload(workload):
    """NumPyro's customary fit: a mean-field guide and 10,000 steps of Adam, in one compiled loop."""
    model = to_numpyro_model(workload.function)
    svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO())
    return jax.block_until_ready(svi.run(jax.random.key(0), 10_000, *workload.args, progress_bar=False))
