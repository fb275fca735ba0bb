"""The interface that Gaussian families and guides share."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.estimate import Estimate
from fastelbo.graph.node import Node, Shape
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import Density, Model
from fastelbo.seeds import Seed

if TYPE_CHECKING:
    from fastelbo.approximations.gaussian import Family

type ArraysByName = dict[str, np.ndarray]


class Approximation(ABC):
    """An approximation q, as the estimators, `Fit`, `evidence` and `refine` use it. Its methods are internal.

    They take the model, since a guide's draws depend on the model's data.
    """

    @abstractmethod
    def _bind_model(self, model: Density) -> Density:
        """Raise unless q suits `model`. Return the model at any of its params that q holds."""

    @abstractmethod
    def _get_params(self, model: Density) -> ArraysByName:
        """Return the value of each `param` of q and of the model that was fitted with it."""

    @abstractmethod
    def _get_noise_dim(self, model: Density) -> int:
        """Return the number of standard normals in one draw."""

    @abstractmethod
    def _get_site_shapes(self, model: Density) -> tuple[dict[str, Shape], Container[str]]:
        """Return the shape of each site that `_sample_sites` gives, and the names of those that q draws."""

    @abstractmethod
    def _sample_sites(
        self,
        model: Density,
        draw_count: int,
        seed: Seed,
        threads: int | None,
        names: Sequence[str] | None = None,
    ) -> ArraysByName:
        """Draw latent and deterministic sites, by default all, on the constrained scale."""

    def _sample_with_log_densities(
        self, model: Density, draw_count: int, seed: Seed, threads: int | None
    ) -> tuple[ArraysByName, ArraysByName]:
        """Return draws of the sites, and their "lp" and "log_q" if q has unconstrained points."""
        return self._sample_sites(model, draw_count, seed, threads), {}

    @abstractmethod
    def _compute_log_weights(
        self, model: Density, draw_count: int, seed: Seed, threads: int | None
    ) -> np.ndarray:
        """Return log p - log q at new draws. Non-finite values are returned, and raise no error."""

    @abstractmethod
    def _estimate_elbo(self, model: Density, draw_count: int, seed: Seed, threads: int | None) -> Estimate:
        """Estimate the ELBO on the kernel of `_compute_log_weights`. It may be NaN."""

    @abstractmethod
    def _estimate_bound(
        self,
        model: Density,
        k: int,
        alpha: float,
        gradient: bool,
        arguments: tuple[int | None, Seed, ArrayLike | None],
        threads: int | None,
    ) -> tuple[Estimate, Any]:
        """Estimate the Rényi bound and any gradient. `arguments` holds draws, seed and noise."""

    @abstractmethod
    def _estimate_draw_cost(self, model: Density) -> int:
        """Return the cost of one log weight, in units of about one nanosecond, or four graph elements."""

    @abstractmethod
    def _to_gaussian(self, model: Density, seed: Seed) -> Family:
        """Return a Gaussian on the model's coordinates with about the same means and SDs."""

    @abstractmethod
    def _to_arrays(self) -> ArraysByName:
        """Return the arrays that a saved fit holds for q, other than params."""


def check_approximation(q: object) -> Approximation:
    """Return the argument `q`, or raise if it is not an approximation."""
    if not isinstance(q, Approximation):
        raise TypeError(
            f"q must be a Guide or a variational family such as MeanField, not {type(q).__name__}"
        )
    return q


def get_site_shapes(model: Density) -> dict[str, Shape]:
    """Return the constrained shape of each latent and deterministic site."""
    if isinstance(model, Model):
        return {x.name: x.shape for x in model.sites.values() if x.kind not in ("observed", "factor")}
    return {name: value.shape[1:] for name, value in model.constrain(np.empty((0, model.dim))).items()}


def count_graph_elements(outputs: Sequence[Node]) -> int:
    """Count the array elements, data included, in the graph of `outputs`."""
    return sum(
        node.op.length * count_graph_elements(node.op.body) if isinstance(node.op, Loop) else node.size
        for node in sort_topologically(outputs)
    )
