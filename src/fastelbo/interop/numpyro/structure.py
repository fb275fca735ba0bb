"""The sites of a NumPyro model, found by tracing it abstractly."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var, jaxprs_in_params
from numpyro import distributions as numpyro_dist
from numpyro import handlers
from numpyro.distributions import censored, discrete
from numpyro.primitives import Messenger

from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape
from fastelbo.interop.jax.interpreter import find_dependencies
from fastelbo.interop.jax.translator import is_prng_key
from fastelbo.interop.translated import make_point_mass_error

_MODULE_PARAM_SUFFIX = "$params"  # NumPyro's name for the weights of a Flax, Equinox or stax module
_POINT_MASS_TYPES = (
    numpyro_dist.Delta,
    discrete.HurdleProbs,
    censored.IntervalCensoredDistribution,
    censored.LeftCensoredDistribution,
    censored.RightCensoredDistribution,
)


class ImportHandler(Messenger):
    """Gives every plate all of its rows, supplies the key that NUTS supplies, and refuses free params."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg.get("value") is not None:
            return
        if msg["type"] == "plate":
            size = msg["args"][0]
            msg["value"], msg["args"] = jnp.arange(size), (size, size)
        elif msg["type"] == "prng_key" and msg["kwargs"]["rng_key"] is None:
            msg["value"] = jax.random.key(0)
        elif msg["type"] == "param" and not msg["name"].endswith(_MODULE_PARAM_SUFFIX):
            raise _make_param_error(msg["name"])


class _ModuleWeightRecorder(Messenger):
    """Records the initial weights of each module as tracers, so that a use of them shows in the jaxpr."""

    def __init__(self, zero: Any) -> None:
        super().__init__()
        self._zero = zero
        self.weights: dict[str, list[Any]] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "param" and msg["value"] is None:
            initial_value = msg["fn"](*msg["args"], **msg["kwargs"])
            leaves = jax.tree.leaves(initial_value)
            if not all(isinstance(x, jax.core.Tracer) for x in leaves):
                initial_value = jax.tree.map(lambda x: x + self._zero.astype(x.dtype), initial_value)
            msg["value"], self.weights[msg["name"]] = initial_value, jax.tree.leaves(initial_value)


def _make_param_error(name: str) -> ModelError:
    return ModelError(
        f"site {name!r} is a numpyro.param, which has no prior. Sample it instead, "
        "or fix its value with numpyro.handlers.substitute"
    )


@dataclass
class ModelStructure:
    """The fields of a `TranslatableSource`, and whether the model computes pseudorandom constants."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    value_shapes: dict[str, Shape] = field(default_factory=dict)
    dims: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    discrete_sites: list[str] = field(default_factory=list)
    improper_sites: list[str] = field(default_factory=list)
    has_random_constants: bool = False

    def add_site(self, name: str, site: dict[str, Any]) -> None:
        shape = jnp.shape(site["value"])
        self.dims[name] = _get_site_dims(site)
        if site["type"] == "sample" and site["is_observed"]:
            return
        self.value_shapes[name] = shape
        if site["type"] == "deterministic":
            return
        if site["fn"].support.is_discrete:
            self.discrete_sites.append(name)
            return
        if point_mass := _find_point_mass(site["fn"]):
            raise make_point_mass_error(name, type(point_mass).__name__)
        if get_base_distribution_type(site["fn"]) is numpyro_dist.ImproperUniform:
            self.improper_sites.append(name)
        self.shapes[name] = tuple(numpyro_dist.biject_to(site["fn"].support).inverse_shape(shape))


def read_structure(model: Callable[[], None]) -> ModelStructure:
    """Trace `model`, which runs under an `ImportHandler`, without evaluating it."""
    structure, module_names = ModelStructure(), list[str]()

    def trace_model(zero: Any) -> tuple[list[Any], list[Any]]:
        def make_initial_value(site: dict[str, Any]) -> Any:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            shape, support = site["kwargs"]["sample_shape"] + site["fn"].shape(), site["fn"].support
            if support.is_discrete:
                return jnp.full(shape, zero, int)
            transform = numpyro_dist.biject_to(support)
            return transform(jnp.full(transform.inverse_shape(shape), zero, float))

        recorder = _ModuleWeightRecorder(zero)
        with recorder:
            trace = handlers.trace(handlers.substitute(model, substitute_fn=make_initial_value)).get_trace()
        outputs = []
        for name, site in flatten_sites(trace).items():
            structure.add_site(name, site)
            outputs.append(site["value"])
            if site["type"] == "sample":
                outputs.append(get_site_scale(site) * site["fn"].log_prob(site["value"]))
        module_names.extend(name for name, weights in recorder.weights.items() for _ in weights)
        return [x for weights in recorder.weights.values() for x in weights], outputs

    jaxpr = jax.make_jaxpr(trace_model)(0.0)
    live_variables, live_equations = find_dependencies(jaxpr, jaxpr.outvars[len(module_names) :])
    for name, weight in zip(module_names, jaxpr.outvars, strict=False):
        if isinstance(weight, Var) and weight in live_variables:
            raise _make_param_error(name)
    structure.has_random_constants = _has_random_bits(equation for equation, _ in live_equations)
    return structure


def _has_random_bits(equations: Iterable[Any]) -> bool:
    return any(
        equation.primitive.name in ("random_bits", "random_gamma")
        or any(_has_random_bits(body.eqns) for body in jaxprs_in_params(equation.params))
        for equation in equations
    )


def flatten_values(values: dict[str, Any]) -> dict[str, Any]:
    """Replace each value that is a pytree by its numeric leaves, named as in "site.key"."""
    return {
        jax.tree_util.keystr((jax.tree_util.DictKey(name), *path), simple=True, separator="."): leaf
        for name, value in values.items()
        for path, leaf in jax.tree.leaves_with_path(value)
        if not (isinstance(leaf, str | bytes) or is_prng_key(leaf))
    }


def flatten_sites(trace: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the sample sites of `trace`, and one deterministic site for each leaf of such a value."""
    sites = {}
    for name, site in trace.items():
        if site["type"] == "sample":
            sites[name] = site
        elif site["type"] == "deterministic":
            for leaf_name, leaf in flatten_values({name: site["value"]}).items():
                if leaf_name != name and leaf_name in trace:
                    raise ModelError(f"a part of site {name!r} has the same name as site {leaf_name!r}")
                sites[leaf_name] = {**site, "value": jnp.asarray(leaf)}
    return sites


def get_base_distribution_type(fn: Any) -> type:
    wrappers = numpyro_dist.ExpandedDistribution, numpyro_dist.Independent, numpyro_dist.MaskedDistribution
    while isinstance(fn, wrappers):
        fn = fn.base_dist
    return type(fn)


def _find_point_mass(fn: Any) -> Any:
    """Return the distribution with a point mass that `fn` is, wraps or mixes, or None."""
    nested = jax.tree.leaves(
        vars(fn),
        is_leaf=lambda x: isinstance(x, numpyro_dist.Distribution),
    )
    components = (_find_point_mass(x) for x in nested if isinstance(x, numpyro_dist.Distribution))
    return fn if isinstance(fn, _POINT_MASS_TYPES) else next(filter(None, components), None)


def get_site_scale(site: dict[str, Any]) -> Any:
    return 1.0 if site["scale"] is None else site["scale"]


def _get_site_dims(site: dict[str, Any]) -> tuple[str | None, ...]:
    shape = jnp.shape(site["value"])
    batch_ndim = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
    if site["type"] == "sample" and site["fn"].event_shape == (0,):  # a factor, whose value is its terms
        shape, batch_ndim = site["fn"].batch_shape, len(site["fn"].batch_shape)
    names = {(batch_ndim + plate.dim, plate.size): plate.name for plate in site.get("cond_indep_stack", ())}
    return tuple(names.get(axis) for axis in enumerate(shape))
