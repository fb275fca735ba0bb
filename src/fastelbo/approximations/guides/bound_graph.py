"""One graph for a guide's Rényi bound on a group of k draws, so that a fit's step is one call of a kernel."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from fastelbo.approximations.guides.bounds import check_continuous_sites, split_independent_log_weights
from fastelbo.approximations.guides.objective import ElboGraph, sum_terms
from fastelbo.approximations.guides.scores import gradient_surrogate
from fastelbo.graph.discrete.batching import vectorise_graph
from fastelbo.graph.node import Node, placeholder
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import logsumexp_over, sum_over
from fastelbo.graph.ops.views import reshape
from fastelbo.graph.traversal import sort_topologically, transform_graph
from fastelbo.model.parameters import list_traced_parameters
from fastelbo.model.sites import Plate, Site


@dataclass(frozen=True)
class BoundGraph:
    """The bound as `sites`, with one term for each row of `plate`, if any. `noise` has a first axis of k."""

    sites: list[Site]
    noise: list[Node]
    plate: Plate | None

    @property
    def value(self) -> Node:
        return sum_terms([term for site in self.sites for term in site.terms])


def supports_doubly_reparameterised(graph: ElboGraph, model_params: Collection[str]) -> bool:
    """Whether the guide's params affect the log weights of a sticking-the-landing graph only by its draws.

    The model must not read them, and a site's support must be fixed. Sites must also be independent, since
    a simplified expression can bypass an earlier site's value, and so lose that path's gradient.
    """
    fns = [site.distribution for site in graph.guide_sites.values() if site.distribution]
    nodes = set(sort_topologically(x for fn in fns for x in list_traced_parameters(fn)))
    shared_params = (x for name, x in graph.inputs.items() if name in model_params)
    has_fixed_supports = not any(list_traced_parameters(fn.support) for fn in fns)
    return has_fixed_supports and nodes.isdisjoint([*graph.noise, *shared_params])


def build_bound_graph(graph: ElboGraph, k: int, alpha: float) -> BoundGraph:
    """Build the bound that `renyi_bound` estimates, with an unbiased gradient.

    For a sticking-the-landing graph, the gradient in the guide's params is doubly reparameterised (Tucker et
    al., 2019; Daudel et al., 2023), so its signal-to-noise ratio does not fall as k grows.
    """
    check_continuous_sites(graph)
    log_weight, rest, plate = split_independent_log_weights(graph)
    noise = {x: placeholder("noise", (k, *x.shape)) for x in graph.noise}
    (log_weights,) = vectorise_graph([log_weight], noise, k)

    inputs = set(graph.inputs.values())
    draws = [site.value for site in graph.guide_sites.values() if site.kind == "latent"]
    path_inputs = inputs.intersection(sort_topologically(draws)) if graph.sticking else set()
    exponents = (1 - alpha) * _detach_inputs(log_weights, path_inputs)
    log_total = logsumexp_over(exponents, [0])
    bound = (log_total - math.log(k)) / (1 - alpha)
    if path_inputs:
        weights = ew.exp(exponents - log_total)
        # A draw of weight zero may be outside the model's support, where its gradient is NaN.
        path_log_weights = ew.where(weights, _detach_inputs(log_weights, inputs - path_inputs), 0)
        bound += sum_over(
            gradient_surrogate(weights * (alpha + (1 - alpha) * weights), path_log_weights), [0]
        )

    bound, plates = reshape(bound, log_weight.shape), (replace(plate, dim=-1),) if plate else ()
    sites = [
        Site("bound", "factor", bound, plates, log_prob=bound),
        Site("rest", "factor", rest, log_prob=rest),
    ]
    return BoundGraph(sites, list(noise.values()), plate)


def _detach_inputs(node: Node, inputs: Iterable[Node]) -> Node:
    return transform_graph([node], replacements={x: ew.stop_gradient(x) for x in inputs})[0]
