"""The pilot fit, which runs the multi-start search for a fit with params, a guide or minibatches.

Params become latents with vague priors, and minibatches are replaced by one subsample of the rows. The
posterior of a subsample is wider than the full one by about the error of its mean, so it also gives the
scale of the first steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastelbo.approximations.gaussian import Family, MeanField
from fastelbo.errors import ModelError
from fastelbo.fitting.derived_models import DerivedModel, make_param_site, make_row_site
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch.gaussian_fit import GaussianFit
from fastelbo.fitting.initialisation import initial_point
from fastelbo.fitting.minibatch.latent_partition import LatentPartition
from fastelbo.fitting.minibatch.objective import constrain_params
from fastelbo.fitting.minibatch.subsampling import restrict_to_rows
from fastelbo.graph.flat_layout import get_flat_indices, split_points
from fastelbo.graph.node import Node, constant
from fastelbo.graph.ops.reductions import sum_all
from fastelbo.graph.traversal import transform_graph
from fastelbo.model.sites import Site
from fastelbo.optimisers.context import Reason, RunContext


@dataclass(frozen=True)
class PilotOptions:
    row_count: int = 4096
    row_count_with_row_latents: int = 256
    max_param_count: int = 300  # more are probably a network's weights, which stay fixed
    max_gradients: int = 200_000
    max_budget_fraction: float = 0.5


OPTIONS = PilotOptions()


class PilotModel:
    """`density` has the latents that all rows share, then the searched params, then the rows' own latents."""

    def __init__(self, partition: LatentPartition, rng: np.random.Generator) -> None:
        self._partition, self._rng = partition, rng
        trace, batch = partition.run, partition.batch
        self._inputs = {name: x for name, x in trace.inputs.items() if x not in batch.local}
        if sum(x.size for x in self._inputs.values()) > OPTIONS.max_param_count:
            self._inputs = {}
        self.has_searched_params = bool(self._inputs)

    @cached_property
    def density(self) -> DerivedModel:
        partition = self._partition
        trace, batch = partition.run, partition.batch
        param_sites = [make_param_site(trace.params[name], x) for name, x in self._inputs.items()]
        if not batch.split and len(self._inputs) == len(trace.inputs):
            return DerivedModel([*partition.traced_sites, *param_sites])
        fixed = {
            x: trace.params[name].unconstrained
            for name, x in trace.inputs.items()
            if name not in self._inputs
        }
        graph, row_inputs = batch.value, dict[Node, Node]()
        if batch.split:
            row_count = OPTIONS.row_count_with_row_latents if batch.local else OPTIONS.row_count
            rows = np.sort(self._rng.choice(batch.length, min(row_count, batch.length), replace=False))
            graph, row_inputs = restrict_to_rows(batch.split, rows)
            for x in [x for x in row_inputs if x in fixed]:
                fixed[row_inputs.pop(x)] = np.moveaxis(fixed[x], batch.axes[x], 0)[rows]
        replacements = {x: constant(value) for x, value in fixed.items()}
        (graph,) = transform_graph([graph], replacements=replacements)
        graph = sum((sum_all(term) for site in param_sites for term in site.terms), graph)
        shared_sites = [
            _substitute_inputs(site, replacements)
            for site in partition.sites
            if site.unconstrained in partition.whole
        ]
        row_sites = [make_row_site(index, x) for index, x in enumerate(row_inputs.values())]
        return DerivedModel([*shared_sites, *param_sites, *row_sites], graph)

    def fit(
        self,
        start: initial_point.InitialPoint,
        family: str,
        start_count: int | None,
        context: RunContext,
        threads: int | None,
    ) -> Family | None:
        """Return a q on `density`, or None if the pilot finds no optimum. `start` covers all latents."""
        max_gradients = min(OPTIONS.max_gradients, OPTIONS.max_budget_fraction * context.remaining_gradients)
        max_time = OPTIONS.max_budget_fraction * context.remaining_seconds
        if max_gradients < 1 or max_time <= 0 or not self.density.dim:
            return None
        child = context.with_budget(max_time, max_gradients)
        fit = GaussianFit(DensityEvaluator(self.density, child, threads), self._rng, family)
        try:
            stop = child.run(lambda: fit.maximise_elbo(None, start_count, self._make_start(start)))
        except ModelError:  # not finite at any start; the main phase finds the same, and names the site
            return None
        # A subsample may leave a direction flat that other rows determine.
        has_diverged = stop is not None and stop.reason in (Reason.IMPROPER, Reason.NON_FINITE)
        return None if has_diverged or fit.evaluator.best is None else fit.get_best_q()

    def _make_start(self, start: initial_point.InitialPoint) -> initial_point.InitialPoint:
        loc, sd = initial_point.make_initial_point(self.density, None, self._rng)
        shared = self._partition.whole
        own, model_indices = self.get_indices(shared), get_flat_indices(self._partition.latents, shared)
        loc[own], sd[own] = start[0][model_indices], start[1][model_indices]
        for name, x in self._inputs.items():
            # The random offset breaks symmetries. It is relative for a small value, whose sign may matter.
            own, value = self.get_indices([x]), self._partition.run.params[name].unconstrained.ravel()
            scale = np.where(value == 0, 1, np.minimum(np.abs(value), 1))
            loc[own], sd[own] = value + scale * loc[own], scale * sd[own]
        return loc, sd

    def get_indices(self, inputs: Sequence[Node]) -> np.ndarray:
        """Return the indices of some latents or params among the coordinates of `density`."""
        return get_flat_indices(self.density.latents, inputs)

    def extract_params(self, q: Family) -> Mapping[str, np.ndarray]:
        """Return all params, with the searched ones at the mean of `q`."""
        values = split_points(q.mean, self.density.latents)
        return constrain_params(self._partition.run.params, self._inputs, values)

    def extract_latents(self, q: Family, default: initial_point.InitialPoint) -> MeanField:
        """Return the marginals of `q` on the model's coordinates, with `default` for the rows' latents."""
        loc, sd = (x.copy() for x in default)
        own, model_indices = (
            self.get_indices(self._partition.whole),
            get_flat_indices(self._partition.latents, self._partition.whole),
        )
        loc[model_indices], sd[model_indices] = q.mean[own], q.sd[own]
        return MeanField(loc, sd)


def _substitute_inputs(site: Site, replacements: Mapping[Node, Node]) -> Site:
    """Return a latent site with some inputs of its value and its terms replaced."""
    assert site.log_prob is not None and site.log_jacobian is not None
    nodes = transform_graph([site.value, site.log_prob, site.log_jacobian], replacements=dict(replacements))
    return replace(site, value=nodes[0], log_prob=nodes[1], log_jacobian=nodes[2])
