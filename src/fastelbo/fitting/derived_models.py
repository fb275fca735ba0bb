"""Densities that a fit derives from the user's model: with variable params, or on a subsample of rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastelbo.distributions import Normal, biject_to
from fastelbo.graph.feeds import make_feed
from fastelbo.graph.node import Node
from fastelbo.graph.tracing import Tracer, record_operations, to_node
from fastelbo.model import Model
from fastelbo.model.primitives import TraceContext
from fastelbo.model.sites import Param, Site
from fastelbo.model.traced import TracedDensity

_VAGUE_PRIOR_SD = 1000.0  # times the magnitude of a param's initial value, if that is above one


class DerivedModel(Model):
    """A model made from traced sites, with no function to run again. `graph` may replace their sum."""

    def __init__(self, sites: Iterable[Site], graph: Node | None = None) -> None:
        self.sites, self.params = frozendict({site.name: site for site in sites}), frozendict()
        TracedDensity.__init__(self, self.sites.values())
        if graph is not None:
            self.graph = graph


@dataclass
class _FeedTraceContext(TraceContext):
    """A trace in which each param reads one of `arrays`, whose contents may change between kernel calls."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def read_param(self, param: Param) -> Any:
        if not param.value.size:
            return super().read_param(param)
        return Tracer(make_feed(self.arrays.setdefault(param.name, np.array(param.value, order="C"))))


class ParametricModel:
    """Gives a model at any values of its params, with one trace and one compilation where possible."""

    def __init__(self, model: Model) -> None:
        self._model, self._trace = model, _FeedTraceContext(model.params)
        # Partitions of streamed data are copied to workers, which would not see a change in the arrays.
        self._fed = None if model._has_streams else DerivedModel(model._retrace(self._trace).values())

    def set_params(self, params: Mapping[str, np.ndarray]) -> Model:
        """Return the model at `params`. That changes the models that earlier calls returned."""
        if self._fed is None:
            return self._model.with_params(params)
        for name, array in self._trace.arrays.items():
            array[...] = params[name]
        return self._fed


def make_param_site(param: Param, unconstrained: Node) -> Site:
    """Turn a param into a latent with a vague proper prior, so that the search for optima can move it."""
    transform = biject_to(param.constraint)
    prior = Normal(param.value, _VAGUE_PRIOR_SD * np.maximum(1, np.abs(param.value)))
    with record_operations():
        value = transform(Tracer(unconstrained))
        log_prob = to_node(prior.log_prob(value))
        log_jacobian = to_node(transform.log_abs_det_jacobian(Tracer(unconstrained), value))
    name = f"param {param.name}"
    return Site(
        name, "latent", to_node(value), (), prior, log_prob, unconstrained, log_jacobian, transform.inv
    )


def make_row_site(index: int, unconstrained: Node) -> Site:
    """Make a site for the subsampled rows of a latent. Its density is part of the subsample's graph."""
    prior = Normal(np.zeros(unconstrained.shape), 1)
    return Site(f"rows {index}", "latent", unconstrained, (), prior, None, unconstrained, None, lambda x: x)
