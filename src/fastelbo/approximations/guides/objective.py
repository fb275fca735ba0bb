"""One graph for log p - log q: the guide is traced on noise, and the model on the guide's draws."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fastelbo.approximations.guides import gamma_draws  # noqa: F401  (registers draw formulas)
from fastelbo.approximations.guides.draws import NoiseSource, draw_reparameterised
from fastelbo.approximations.guides.scores import DiscreteDraw, draw_discrete_site, make_score_sites
from fastelbo.distributions import Distribution, biject_to
from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.node import Input, Node, constant, placeholder
from fastelbo.graph.ops.elementwise import stop_gradient
from fastelbo.graph.ops.reductions import sum_all
from fastelbo.graph.tracing import Tracer, to_node
from fastelbo.graph.tracing.tracer import wrap_node
from fastelbo.graph.traversal import sort_topologically, transform_graph
from fastelbo.model import Model
from fastelbo.model.capture.outlines import GraphSignature
from fastelbo.model.capture.scope import Scope
from fastelbo.model.discrete import DiscreteMarginalisation
from fastelbo.model.parameters import list_traced_parameters, map_tracers
from fastelbo.model.primitives import TraceContext, compute_batch_log_prob, record_sites
from fastelbo.model.sites import Param, Site


@dataclass
class ParamTraceContext(TraceContext):
    """A trace in which params are `inputs` of the graph. If `free`, those are on the unconstrained scale."""

    free: bool = False
    inputs: dict[str, Node] = field(default_factory=dict)

    def read_param(self, param: Param) -> Any:
        start = param.unconstrained if self.free else param.value
        if not start.size:
            return super().read_param(param)
        given = Tracer(self.inputs.setdefault(param.name, placeholder(param.name, start.shape)))
        return biject_to(param.constraint)(given) if self.free else given


@dataclass
class _GuideTraceContext(ParamTraceContext):
    """With `sticking`, log q is differentiated only along the draws (Roeder, Wu and Duvenaud, 2017)."""

    sticking: bool = False
    noise: NoiseSource = field(default_factory=NoiseSource)
    choices: list[DiscreteDraw] = field(default_factory=list)

    def add_latent(self, name: str, fn: Distribution) -> Any:
        fn.check_parameters()
        if fn.is_discrete:
            self.choices.append(draw_discrete_site(name, fn, self.noise))
            value = wrap_node(self.choices[-1].value, int)
        else:
            value = np.broadcast_to(draw_reparameterised(fn, self.noise, fn.batch_shape), fn.shape())
        # The score has mean zero, and so may be left out, only if the support does not move.
        scored = self._detach_params(fn) if self.sticking and not list_traced_parameters(fn.support) else fn
        log_prob = to_node(compute_batch_log_prob(scored, value))
        self.add(Site(name, "latent", to_node(value), tuple(self.plates), fn, log_prob))
        return value

    def _detach_params(self, fn: Distribution) -> Distribution:
        detached = {x: stop_gradient(x) for x in self.inputs.values()}
        detached.update({site.value: site.value for site in self.sites.values() if site.kind == "latent"})
        return map_tracers(lambda x: Tracer(transform_graph([x.node], replacements=detached)[0], x.kind), fn)


@dataclass
class _ReplayTraceContext(ParamTraceContext):
    """A trace of the model in which each latent takes the guide's draw."""

    drawn: Mapping[str, Site] = field(default_factory=dict)

    def add_latent(self, name: str, fn: Distribution) -> Any:
        if name not in self.drawn:
            return super().add_latent(name, fn)
        own = self.drawn[name]
        assert own.distribution is not None
        if fn.decompose_unobserved():
            raise ModelError(
                f"it has a point mass in the model, which the guide's draw omits. Draw '{name}_continuous' "
                f"in the guide instead; '{name}_component' is then summed out"
            )
        if own.shape != fn.shape():
            raise ModelError(f"it has shape {fn.shape()} in the model, but {own.shape} in the guide")
        guide_dim, model_dim = map(_count_unconstrained_elements, (own.distribution, fn))
        if own.distribution.is_discrete != fn.is_discrete or guide_dim != model_dim:
            raise ModelError(
                f"its support is {fn.support} in the model, but {own.distribution.support} in the guide"
            )
        fn.check_parameters()
        value = Tracer(own.value, int if fn.is_discrete else float) if own.value.size else np.zeros(own.shape)
        self.add(
            Site(
                name, "latent", own.value, tuple(self.plates), fn, to_node(compute_batch_log_prob(fn, value))
            )
        )
        return value


def _count_unconstrained_elements(fn: Distribution) -> int:
    """Two densities can be compared only on sets of the same dimension."""
    shape = fn.shape() if fn.is_discrete else biject_to(fn.support).inverse_shape(fn.shape())
    return int(np.prod(shape))


@dataclass(frozen=True)
class ElboGraph:
    """log p - log q, as a function of the params' `inputs` and of standard normal `noise`."""

    params: dict[str, Param]
    inputs: dict[str, Node]
    noise: list[Node]
    model_sites: dict[str, Site]
    guide_sites: dict[str, Site]
    choices: Sequence[DiscreteDraw]
    sticking: bool  # whether the gradient omits the score of q

    @cached_property
    def summation(self) -> DiscreteMarginalisation:
        """The model's sites, with the discrete ones that the guide lacks summed out."""
        return DiscreteMarginalisation(list(self.model_sites.values()))

    @cached_property
    def sites(self) -> list[Site]:
        """Sites whose terms add up to the objective: the model's, the guide's negated, and the scores."""
        negated = [
            dataclasses.replace(x, log_prob=-x.log_prob) for x in self.guide_sites.values() if x.log_prob
        ]
        sites = [*self.summation.sites, *negated]
        return sites + [site for choice in self.choices for site in make_score_sites(choice, sites)]

    @cached_property
    def value(self) -> Node:
        return sum_terms([term for site in self.sites for term in site.terms])

    @property
    def outputs(self) -> dict[str, Node]:
        """The values of the latent and deterministic sites. The model's take precedence over the guide's."""
        sites = self.guide_sites | self.model_sites
        return {name: x.value for name, x in sites.items() if x.kind not in ("observed", "factor")}

    @property
    def noise_dim(self) -> int:
        return sum(x.size for x in self.noise)


def sum_terms(terms: Sequence[Node]) -> Node:
    return sum(map(sum_all, terms), constant(0.0))


def _record_guide_sites(
    model: Model, function: Callable[..., Any], captured: dict[Any, Any], run: _GuideTraceContext
) -> None:
    try:
        record_sites(lambda: Scope(captured).call(function, model._args, model._kwargs), run)
    except ModelError as error:
        error.args = (f"in the guide, {error}",)
        raise


def compute_guide_signature(
    model: Model, function: Callable[..., Any], captured: dict[Any, Any], given: Mapping[str, np.ndarray]
) -> GraphSignature:
    """Run a guide's function, to compare it with another run. The values of the params play no part."""
    run = _GuideTraceContext({**model.params, **given})
    _record_guide_sites(model, function, captured, run)
    return GraphSignature(run.sites)


def trace_elbo_graph(
    model: Model,
    function: Callable[..., Any],
    captured: dict[Any, Any],
    given: Mapping[str, np.ndarray],
    *,
    free: bool,
    sticking: bool,
) -> ElboGraph:
    """Trace a guide's `function`, which reads the `captured` data around it, and then the model."""
    guide = _GuideTraceContext({**model.params, **given}, free=free, sticking=sticking)
    _record_guide_sites(model, function, captured, guide)
    drawn = {name: site for name, site in guide.sites.items() if site.kind == "latent"}
    replay = _ReplayTraceContext(guide.given, guide.params, free=free, inputs=guide.inputs, drawn=drawn)
    model_sites = model._retrace(replay)
    objective = ElboGraph(
        guide.params, guide.inputs, guide.noise.inputs, model_sites, guide.sites, guide.choices, sticking
    )
    _check_guide_matches_model(objective, given)
    return objective


def _check_guide_matches_model(objective: ElboGraph, given: Mapping[str, np.ndarray]) -> None:
    model, guide = objective.model_sites, objective.guide_sites
    for name, site in guide.items():
        if site.kind in ("observed", "factor"):
            raise ModelError(f"site {name!r} of the guide is {site.kind!r}, but a guide only draws latents")
        if site.kind == "latent" and (name not in model or model[name].kind != "latent"):
            raise ModelError(f"the guide draws {name!r}, which is not a latent site of the model")
    for name, site in model.items():
        if site.rows is not None and site.value.size:
            raise ModelError(
                f"a guide cannot draw {name!r}, from obs_mask. Declare it as a latent of its own"
            )
        if site.unconstrained and site.value.size:
            raise ModelError(f"the guide has no site {name!r}, which is a latent of the model")
    if unknown := [name for name in given if name not in objective.params]:
        raise ModelError(f"no param is named {unknown[0]!r}; the params are {list(objective.params)}")
    own = {*objective.inputs.values(), *objective.noise}
    if any(isinstance(x.op, Input) and x not in own for x in sort_topologically([objective.value])):
        raise TracingError("the guide uses a traced value that was kept from fe.scan or from another call")
