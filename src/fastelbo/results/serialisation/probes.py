"""Evaluation of a model or a guide at a few probe points, which identifies it in a saved fit.

The responses are part of the saved format. They use only what the public API fixes: the unconstrained
coordinates, and each site's value and log density. They must never depend on the shape of a graph, on
random numbers, or on how a draw is made, since a later release may change those.
"""

import contextlib
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastelbo.approximations.base import get_site_shapes
from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.guides import Guide
from fastelbo.approximations.guides.objective import ParamTraceContext
from fastelbo.distributions import Distribution, constraints
from fastelbo.errors import ModelError
from fastelbo.graph.discrete.labels import drawn_label
from fastelbo.graph.flat_layout import split_points
from fastelbo.graph.node import Node
from fastelbo.graph.tracing import to_node
from fastelbo.graph.tracing.tracer import wrap_node
from fastelbo.model import Density, Model
from fastelbo.model.capture.scope import Scope
from fastelbo.model.discrete import DiscreteMarginalisation
from fastelbo.model.evaluation import Evaluator
from fastelbo.model.primitives import TraceContext, compute_batch_log_prob, record_sites
from fastelbo.model.sites import Site
from fastelbo.model.traced import TracedDensity
from fastelbo.results.serialisation import rounding

PROBE_COUNT = 3
DENSITY, VALUE = 0, 1  # the second axis of responses
SUM, SIZE = 0, 1  # the third


class SiteSpec(NamedTuple):
    """The name, kind and shape of a site."""

    name: str
    kind: str
    shape: tuple[int, ...]


class SiteProber:
    """Probes a traced model by site. Deterministic sites do not affect the fit, so are excluded.

    Each site has a row. A density that cannot be split by site is all in one further row.
    With `by_partition`, that includes a density on streamed data, which is then evaluated in bounded memory.
    """

    def __init__(self, model: Model, sites: Sequence[Site], by_partition: bool = False) -> None:
        self._model = model
        self._streamed = TracedDensity(sites) if by_partition and model._has_streams else None
        self._latents = [x for site in sites if (x := site.unconstrained) is not None and x.size]
        self.dim = sum(x.size for x in self._latents)
        sites = [site for site in sites if site.kind != "deterministic"]
        self.site_specs = [SiteSpec(site.name, site.kind, site.shape) for site in sites]
        is_split = self._streamed is None and all(site.kind != "discrete" for site in sites)
        self._row_count = len(sites) + (not is_split)
        self._outputs: list[tuple[tuple[int, int], Node]] = []
        self.summed_sites = DiscreteMarginalisation(sites).sites
        for row, site in enumerate(self.summed_sites):
            self._outputs += [((row if is_split else -1, DENSITY), term) for term in site.terms]
            self._outputs += [((row, VALUE), site.value)] * (site.kind == "latent")

    def compute_responses(self, z: np.ndarray) -> np.ndarray:
        """Return sums, with the axes (row, DENSITY or VALUE, SUM or SIZE, point)."""
        result = np.zeros((self._row_count, 2, 2, len(z)))
        outputs = self._outputs
        if self._streamed is not None:
            outputs = [(index, node) for index, node in outputs if index[1] == VALUE]
            result[-1, DENSITY] = _sum_finite_terms(self._streamed._evaluate_in_numpy(z, False)[0])
        evaluator = Evaluator(self._latents, [node for _, node in outputs])
        for points, parts in evaluator.iterate_chunks(len(z), list(split_points(z, self._latents).values())):
            for (index, _), part in zip(outputs, parts, strict=True):
                result[index][:, points] += _sum_finite_terms(part)
        return result

    def estimate_magnitudes(self, z: np.ndarray) -> np.ndarray:
        """Return the magnitude of the constants in the graph of each row's DENSITY and VALUE.

        The graph does not show which data were folded into a term, so all count, except for priors.
        """
        result, data = np.zeros((self._row_count, 2)), estimate_model_data_magnitude(self._model)
        for (row, part), node in self._outputs:
            is_prior = row >= 0 and self.site_specs[row].kind == "latent"
            result[row, part] = max(
                result[row, part], rounding.estimate_constant_magnitude([node]), 0 if is_prior else data
            )
        return result


class DensityProber:
    """Probes only the total density, for an opaque model or one with streamed data."""

    def __init__(self, model: Density) -> None:
        self._model, self.dim, shapes = model, model.dim, get_site_shapes(model)
        self.site_specs = [SiteSpec(name, "latent", shapes[name]) for name in model.site_shapes]

    def compute_responses(self, z: np.ndarray) -> np.ndarray:
        """As `SiteProber.compute_responses`, with a row for each latent and one for the density."""
        result = np.zeros((len(self.site_specs) + 1, 2, 2, len(z)))
        result[-1, DENSITY] = _sum_finite_terms(self._model._evaluate_in_numpy(z, False)[0])
        with contextlib.suppress(ModelError):  # Stan gives no values at a point that it rejects
            for row, value in enumerate(
                self._model._compute_site_values(z, None, [*self._model.site_shapes]).values()
            ):
                result[row, VALUE] = _sum_finite_terms(value)
        return result

    def estimate_magnitudes(self, z: np.ndarray) -> np.ndarray:
        """As `SiteProber.estimate_magnitudes`."""
        model, result = self._model, np.zeros((len(self.site_specs) + 1, 2))
        if isinstance(model, Model):
            result[:-1, VALUE] = [
                rounding.estimate_constant_magnitude([model.sites[x.name].value]) for x in self.site_specs
            ]
            result[-1, DENSITY] = max(
                estimate_model_data_magnitude(model), rounding.estimate_constant_magnitude([model.graph])
            )
        else:
            result[-1, DENSITY] = rounding.LARGE_MAGNITUDE * rounding.has_gradient_mismatch(model, z)
        return result


type Prober = SiteProber | DensityProber


def estimate_model_data_magnitude(model: Model) -> float:
    """Return the largest absolute sum of an array, column or number that the model function reads."""
    return rounding.estimate_data_magnitude((model._args, model._kwargs, model._captured))


def _sum_finite_terms(values: np.ndarray) -> np.ndarray:
    """Return the sum and the absolute sum at each point, excluding non-finite terms."""
    finite, axes = np.where(np.isfinite(values), values, 0), tuple(range(1, values.ndim))
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array([finite.sum(axis=axes), np.abs(finite).sum(axis=axes)])


def make_model_prober(model: Density) -> Prober:
    """Return the prober that suits `model`."""
    if isinstance(model, Model) and not model._has_streams:
        return SiteProber(model, [*model.sites.values()])
    return DensityProber(model)


def make_guided_probers(model: Model, guide: Guide, *, probes_params: bool = False) -> dict[str, Prober]:
    """Return probers for the "model" and the "guide", each on its own unconstrained coordinates.

    With `probes_params`, the params are further coordinates, and so their values have no effect.
    """
    drawn = guide._get_kernels_and_point(model)[0].objective.guide_sites
    params: dict[str, Any] = {**model.params, **guide.params}
    model_context, guide_context = (
        _FixedDiscreteParamTraceContext(params, drawn=drawn, free=True)
        if probes_params
        else _FixedDiscreteTraceContext(params, drawn=drawn)
        for _ in range(2)
    )
    record_sites(
        lambda: Scope(guide._captured).call(guide._function, model._args, model._kwargs), guide_context
    )
    model._retrace(model_context)
    return {
        "model": SiteProber(model, _list_sites(model_context)),
        "guide": SiteProber(model, _list_sites(guide_context)),
    }


def make_param_independent_probers(model: Density, guide: Guide | None) -> dict[str, Prober]:
    """Return probers by role, whose coordinates are the latents and then the unconstrained params."""
    if not isinstance(model, Model):
        return {"model": DensityProber(model)}
    if guide is not None:
        return make_guided_probers(model, guide, probes_params=True)
    sites = list(model.sites.values())
    if model.params:
        model._retrace(context := ParamTraceContext(model.params, free=True))
        sites = _list_sites(context)
    return {"model": SiteProber(model, sites, by_partition=True)}


def _list_sites(context: TraceContext) -> list[Site]:
    """Return the recorded sites, and a latent with a flat prior for each param that is a graph input."""
    inputs = context.inputs if isinstance(context, ParamTraceContext) else {}
    params = [Site(f"params/{name}", "latent", node, unconstrained=node) for name, node in inputs.items()]
    return [*context.sites.values(), *params]


def draw_probe_points(model: Density, q: Family, seed: int) -> np.ndarray:
    """Draw from q. Draws with a non-finite density identify no model, so are shrunk to the mean."""
    z = q.sample(PROBE_COUNT, seed=seed)
    is_non_finite = ~np.isfinite(model._evaluate_in_numpy(z, False)[0])
    with np.errstate(over="ignore", invalid="ignore"):
        return np.where(is_non_finite[:, None], q.mean + 1e-3 * (z - q.mean), z)


def make_fixed_probe_points(dim: int) -> np.ndarray:
    """Return deterministic probe points, for when there is no Gaussian q to draw from."""
    return np.sin(np.outer(np.arange(1, PROBE_COUNT + 1), np.arange(1, dim + 1)))


@dataclass
class _FixedDiscreteTraceContext(TraceContext):
    """The discrete sites that a guide draws may have no finite sum, so they take fixed values."""

    drawn: Container[str] = ()

    def add_latent(self, name: str, fn: Distribution) -> Any:
        if not fn.is_discrete or name not in self.drawn:
            return super().add_latent(name, fn)
        support: Any = fn.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        cycle = np.arange(1, math.prod(fn.shape()) + 1).reshape(fn.shape()) % 3
        value = wrap_node(
            drawn_label(to_node(np.minimum(support.lower_bound + cycle, support.upper_bound))), int
        )
        terms = to_node(compute_batch_log_prob(fn, value))
        self.add(Site(name, "latent", to_node(value), tuple(self.plates), fn, terms))
        return value


@dataclass
class _FixedDiscreteParamTraceContext(_FixedDiscreteTraceContext, ParamTraceContext):
    """Also makes the params inputs of the graph."""
