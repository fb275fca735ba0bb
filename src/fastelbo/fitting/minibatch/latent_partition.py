"""The structure of the Gaussian q that Adam can fit to a model."""

from collections.abc import Sequence

import numpy as np

from fastelbo.approximations.guides.objective import ParamTraceContext
from fastelbo.fitting.minibatch.subsampling import subsample_sites
from fastelbo.graph.flat_layout import get_flat_indices
from fastelbo.graph.node import Node
from fastelbo.model import Density, Model
from fastelbo.model.discrete import DiscreteMarginalisation

# A step with a dense basis costs dim^2, and a full-rank fit needs about dim^2 steps.
MAX_DENSE_DIM = 300
_MAX_COUPLING_ELEMENTS = 5_000_000  # each takes about 100 bytes


class LatentPartition:
    """A model traced with its params as inputs, and its latents grouped by their role in q.

    Attributes
    ----------
    latents, whole, shared : list of Node
        All the latents; those that every row may read; and those of them that have a dense covariance,
        or all of them in a mean-field q. The others are independent given the shared ones.
    family : str
        What the steps fit.
    """

    def __init__(self, model: Model, family: str, batch_size: int | None) -> None:
        self.model, self.run = model, ParamTraceContext(model.params, free=True)
        self.traced_sites = list((model._retrace(self.run) if model.params else model.sites).values())
        self.sites = DiscreteMarginalisation(self.traced_sites).sites if model.params else model.summed_sites
        self.latents = [x for site in self.sites if (x := site.unconstrained) is not None and x.size]
        self.batch = subsample_sites(self.sites, batch_size)
        self.whole = [x for x in self.latents if x not in self.batch.local]
        global_latents = [] if family == "meanfield" else _select_global_latents(self.whole, model.dim)
        self.shared = global_latents or self.whole
        remaining = [x for x in self.latents if x not in global_latents]
        self.family = "meanfield" if not global_latents else "sparse" if remaining else "fullrank"
        self._remaining = remaining

    def has_all_correlations(self, density: Density) -> bool:
        """Whether no term of `density`, in any row, couples two latents outside the dense block."""
        if not self._remaining:
            return True
        interactions = density.find_interactions()
        assert interactions is not None
        terms = interactions[:, get_flat_indices(self.latents, self._remaining)]
        return not (np.diff(terms.indptr) > 1).any()


def _select_global_latents(latents: Sequence[Node], dim: int) -> list[Node]:
    """The smallest latents, as many as can have a dense covariance on which the rest are conditioned."""
    chosen, size = set(), 0
    for x in sorted(latents, key=lambda x: x.size):
        size += x.size
        if size <= MAX_DENSE_DIM and size * (dim - size) <= _MAX_COUPLING_ELEMENTS:
            chosen.add(x)
    return [x for x in latents if x in chosen]
