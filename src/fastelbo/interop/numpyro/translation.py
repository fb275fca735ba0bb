"""The translation of a NumPyro model into sites.

The model is recorded once as a jaxpr. Its inputs are each latent's coordinates and, separately, its value,
so that a site can use an equivalent bijection or distribution if there is one, and NumPyro's formula if not.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as numpyro_dist
from numpyro import handlers

from fastelbo.distributions import biject_to
from fastelbo.interop.jax.translator import JaxprTranslator
from fastelbo.interop.numpyro.distributions import Thunk, find_equivalent
from fastelbo.interop.numpyro.structure import flatten_sites, get_base_distribution_type, get_site_scale
from fastelbo.interop.operations import make_discrete_placeholder, make_latent_placeholder, widen_dtype
from fastelbo.interop.translated import Bijection, DensityOnlyDistribution, TranslatableSource

# Separates the name of a latent from any prefix that `handlers.scope` adds to the name of its weight.
_WEIGHT_MARKER = "<jacobian weight>"

type SiteBuilder = Callable[[dict[str, Bijection]], None]


def _trace_with_weights(model: Callable[[], None], values: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    """Return the sites at `values`, and the factor that multiplies each latent's log Jacobian."""

    def substitute_value(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["name"] not in values:
            return None
        # NumPyro adds a log Jacobian as a factor, which the handlers around the site scale and mask.
        batch_shape = site["kwargs"]["sample_shape"] + site["fn"].batch_shape
        numpyro.factor(_WEIGHT_MARKER + site["name"], jnp.ones(batch_shape))
        return values[site["name"]]

    sites = flatten_sites(
        handlers.trace(handlers.substitute(model, substitute_fn=substitute_value)).get_trace()
    )
    weights = {
        name.partition(_WEIGHT_MARKER)[2]: get_site_scale(site) * site["fn"].log_prob(site["value"])
        for name, site in sites.items()
        if _WEIGHT_MARKER in name
    }
    return sites, weights


def _scale_log_jacobian(bijection: Bijection, weights: Any) -> Bijection:
    if isinstance(weights, np.ndarray) and (weights == 1).all():
        return bijection
    weights = weights.reshape(weights.shape + (1,) * (np.ndim(bijection.log_jacobian) - weights.ndim))
    return bijection._replace(log_jacobian=weights * bijection.log_jacobian)


class ModelTranslator:
    """Records the jaxpr of `model`, with a builder for each site that translates its parts of the jaxpr."""

    def __init__(self, source: TranslatableSource, model: Callable[[], None]) -> None:
        self._source, self._model = source, model
        self._outputs: list[Any] = []
        self._bijection_builders: dict[str, Callable[[Any], Bijection]] = {}
        self._site_builders: list[SiteBuilder] = []
        self._weights: dict[str, Thunk] = {}
        self._latent_names = [*source.shapes, *source.discrete_sites]
        float_type, int_type = jnp.result_type(float), jnp.result_type(int)
        types = [jax.ShapeDtypeStruct(shape, float_type) for shape in source.shapes.values()] + [
            jax.ShapeDtypeStruct(source.value_shapes[name], float_type if name in source.shapes else int_type)
            for name in self._latent_names
        ]
        jaxpr = jax.make_jaxpr(self._record_model)(*types)
        # The model may keep this object, which must not keep JAX's float64 views of the user's arrays alive.
        self._outputs.clear()
        constants = [np.array(x) if isinstance(x, np.ndarray) else x for x in jaxpr.consts]
        self._translator = JaxprTranslator(jaxpr.replace(consts=constants))
        inputs = self._translator.jaxpr.invars
        self._coordinate_inputs = dict(zip(source.shapes, inputs, strict=False))
        self._value_inputs = dict(zip(self._latent_names, inputs[len(source.shapes) :], strict=True))

    def add_sites(self) -> None:
        # A site inside scan may depend on later latents, so every value comes before any density.
        source, bijections, known = self._source, {}, self._translator.known
        for name in source.discrete_sites:
            known[self._value_inputs[name]] = make_discrete_placeholder(name, source.value_shapes[name])
        for name, shape in source.shapes.items():
            known[self._coordinate_inputs[name]] = z = make_latent_placeholder(name, shape)
            bijections[name] = self._bijection_builders[name](z)
            known[self._value_inputs[name]] = bijections[name].value
        weighted = {name: _scale_log_jacobian(x, self._weights[name]()) for name, x in bijections.items()}
        for build_site in self._site_builders:
            build_site(weighted)

    def _register_output(self, value: Any) -> Callable[..., Any]:
        """Make `value` an output of the jaxpr, and return a function that translates it."""
        if not isinstance(value, jax.core.Tracer):
            data = widen_dtype(np.array(value))
            return lambda known=None: data
        index = len(self._outputs)
        self._outputs.append(value)
        return lambda known=None: self._translator.translate([self._translator.jaxpr.outvars[index]], known)[
            0
        ]

    def _record_model(self, *inputs: Any) -> list[Any]:
        coordinates = dict(zip(self._source.shapes, inputs, strict=False))
        values = dict(zip(self._latent_names, inputs[len(coordinates) :], strict=True))
        sites, weights = _trace_with_weights(self._model, values)
        for name, z in coordinates.items():
            support = sites[name]["fn"].support
            self._bijection_builders[name] = self._make_bijection_builder(name, support, z, values[name])
            self._weights[name] = self._register_output(weights[name])
        for name, value in values.items():
            sites[name]["value"] = value  # and not the copy that a scan returns
        self._site_builders = [self._make_site_builder(name, sites[name]) for name in self._source.dims]
        return self._outputs

    def _make_bijection_builder(
        self, name: str, support: Any, z: Any, value: Any
    ) -> Callable[[Any], Bijection]:
        if build_support := find_equivalent(support, self._register_output):

            def build_equivalent(z: Any) -> Bijection:
                transform = biject_to(build_support())
                value = np.broadcast_to(transform(z), self._source.value_shapes[name])
                return Bijection(z, value, transform.log_abs_det_jacobian(z, value), transform.inv)

            return build_equivalent
        transform = numpyro_dist.biject_to(support)
        constrained = transform(z)
        outputs = constrained, transform.log_abs_det_jacobian(z, constrained), transform.inv(value)
        translate_value, translate_log_jacobian, translate_inverse = map(self._register_output, outputs)

        def build_translated(z: Any) -> Bijection:
            known = dict(self._translator.known)

            def invert_value(x: Any) -> Any:
                return translate_inverse({**known, self._value_inputs[name]: x})

            return Bijection(z, translate_value(), translate_log_jacobian(), invert_value)

        return build_translated

    def _make_site_builder(self, name: str, site: dict[str, Any]) -> SiteBuilder:
        add_site = self._source.add_site
        if site["type"] == "deterministic":
            value = self._register_output(site["value"])
            return lambda _: add_site(name, "deterministic", value())
        fn, scale = site["fn"], self._register_output(get_site_scale(site))
        if fn.event_shape == (0,):  # numpyro.factor
            terms = self._register_output(fn.log_prob(site["value"]))
            return lambda _: add_site(name, "factor", terms(), scale=scale())
        value = self._register_output(site["value"])
        build_fn = find_equivalent(fn, self._register_output) or self._make_formula_builder(fn, site["value"])
        kind: Any = "latent" if name in self._source.shapes else "discrete"
        kind = "observed" if site["is_observed"] else kind
        return lambda bijections: add_site(name, kind, value(), build_fn(), bijections.get(name), scale())

    def _make_formula_builder(self, fn: Any, value: Any) -> Thunk:
        terms, base_type = self._register_output(fn.log_prob(value)), get_base_distribution_type(fn)
        support = type(fn.support).__name__.lstrip("_").lower()
        is_proper = base_type is not numpyro_dist.ImproperUniform
        return lambda: DensityOnlyDistribution.from_terms(base_type.__name__, support, terms(), is_proper)
