"""Fits the params of a guide and its model, by the ELBO or by an importance-weighted or Rényi bound."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastelbo.approximations.gaussian import MeanField
from fastelbo.approximations.guides import Guide
from fastelbo.approximations.guides.bound_graph import build_bound_graph, supports_doubly_reparameterised
from fastelbo.approximations.guides.kernels import explain_non_finite_draw
from fastelbo.approximations.guides.objective import ElboGraph
from fastelbo.errors import ModelError
from fastelbo.fitting.minibatch.objective import (
    StochasticObjective,
    constrain_params,
    unconstrain_params,
)
from fastelbo.fitting.minibatch.subsampling import Minibatch, subsample_sites
from fastelbo.graph.flat_layout import concatenate_flat
from fastelbo.graph.node import Node
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import Model

# Maximising over a param overfits by some 500 times as much.
_TOLERANCE_NATS_PER_PARAM = 1e-3
_MAX_LOW_DIMENSIONAL_PARAMS = 8192
_DIAGNOSIS_DRAW_COUNT = 16


class GuideObjective(StochasticObjective):
    """`bound` holds the `k` and `alpha` of a Rényi bound, or is None for the ELBO."""

    family = "guide"

    def __init__(
        self,
        model: Model,
        guide: Guide,
        batch_size: int | None,
        threads: int | None = None,
        bound: tuple[int, float] | None = None,
    ) -> None:
        self._guide, graph = guide, guide._trace(model, free=True, sticking=True)
        if not graph.inputs:
            raise ModelError("there is no param in the guide or the model, so there is nothing to fit")
        self.bound = bound if graph.noise else None  # without draws, every bound is the likelihood
        if self.bound and not supports_doubly_reparameterised(graph, model.params):
            graph = guide._trace(model, free=True, sticking=False)
        self._compile_graph(graph, batch_size, threads)

        dim = self.optimiser.dim
        self.tolerance = _TOLERANCE_NATS_PER_PARAM * (1 + dim)
        # Fixed draws give a discrete site no useful gradient, and a network overfits them.
        is_network = sum(mask.any() for mask in self.unpack(self.is_weight).values()) > 1
        self.is_low_dimensional = dim <= _MAX_LOW_DIMENSIONAL_PARAMS and not (is_network or graph.choices)
        # On fixed draws, the noise in a bound's plain gradient would swamp its small curvature.
        if self.is_low_dimensional and not (self.has_consistent_gradient or self.bound):
            self._surrogate_objective = surrogate = copy.copy(self)
            surrogate._compile_graph(guide._trace(model, free=True, sticking=False), batch_size, threads)

    def _compile_graph(self, graph: ElboGraph, batch_size: int | None, threads: int | None) -> None:
        batch, noise = subsample_sites(graph.sites, batch_size), graph.noise
        if self.bound:
            batch, noise = _subsample_bound(graph, batch, *self.bound)
        super().__init__(batch, batch.value, list(graph.inputs.values()), noise, threads)
        self._graph = graph
        self.is_param[:] = True
        self.has_consistent_gradient = not (self.draws_noise and graph.sticking)

    def make_point(self, params: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.pack(unconstrain_params(self._graph.params, self._graph.inputs, params))

    def build_result(self, point: np.ndarray) -> tuple[Any, dict[str, np.ndarray]]:
        params = constrain_params(self._graph.params, self._graph.inputs, self.unpack(point))
        return self._guide.with_params(params), params

    def explain_non_finite(self, point: np.ndarray, rng: np.random.Generator) -> str:
        values = self.unpack(point)
        params = [values[x] for x in self._graph.inputs.values()]
        for _ in range(_DIAGNOSIS_DRAW_COUNT):
            inputs = concatenate_flat([*params, rng.standard_normal(self._graph.noise_dim)])
            if cause := explain_non_finite_draw(self._graph, inputs):
                return cause
        return ""


def _subsample_bound(
    graph: ElboGraph, batch: Minibatch, k: int, alpha: float
) -> tuple[Minibatch, list[Node]]:
    """Return the bound on the rows of the ELBO's `batch`, and its noise inputs."""
    bound = build_bound_graph(graph, k, alpha)
    if batch.split is None:
        return Minibatch(bound.value), bound.noise
    shared_noise = set(graph.noise) - batch.local.keys()
    if shared_noise or bound.plate is None or bound.plate.size != batch.length:
        latents = {name: site for name, site in graph.guide_sites.items() if site.kind == "latent"}
        shared = (
            name for name, x in latents.items() if shared_noise.intersection(sort_topologically([x.value]))
        )
        raise ModelError(
            f"k={k} has no unbiased estimate from minibatches, because the latent "
            f"{next(shared, next(iter(latents)))!r} is not inside the subsampled plate. Put every latent in "
            "that fe.plate, or fit with k=1 or without batch_size and subsample_size"
        )
    return subsample_sites(bound.sites, batch.size), bound.noise


class ParamsObjective(GuideObjective):
    """A model with no continuous latents, so that the ELBO is its likelihood and q is empty."""

    family = "meanfield"

    def __init__(self, model: Model, batch_size: int | None, threads: int | None) -> None:
        if not model.params:
            raise ModelError(
                "the model has no latent that is continuous, and no param, so there is nothing to fit"
            )
        super().__init__(model, Guide(lambda *args, **kwargs: None), batch_size, threads)

    def build_result(self, point: np.ndarray) -> tuple[MeanField, dict[str, np.ndarray]]:
        return MeanField(np.zeros(0), np.zeros(0)), super().build_result(point)[1]
