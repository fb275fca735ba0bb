"""Unconstrained points from a model's prior, for the searches that need to cover it."""

import contextlib
from collections.abc import Sequence

import numpy as np

from fastelbo.errors import LimitError, ModelError
from fastelbo.graph.flat_layout import join_points
from fastelbo.model.coordinates import unconstrain_value
from fastelbo.model.predictive import sample_site
from fastelbo.model.sites import Site

FALLBACK_SD = 2.0  # of the unconstrained coordinates of a latent whose prior cannot be drawn
_MAX_COORDINATE = 1e9


@np.errstate(all="ignore")
def draw_prior_points(sites: Sequence[Site], count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (count, dim) finite points by ancestral sampling, with normal coordinates where that fails."""
    latents = {site: x for site in sites if (x := site.unconstrained) is not None and x.size}
    # A site inside an imported loop may depend on later ones, so every site has a value from the start.
    known = {x: FALLBACK_SD * rng.standard_normal((count, *x.shape)) for x in latents.values()}
    for site, latent in latents.items():
        # The errors come from improper priors, discrete parents and parameters that overflowed.
        with contextlib.suppress(ModelError, LimitError, NotImplementedError, ValueError, KeyError):
            z = unconstrain_value(site, sample_site(site, known, count, rng), known)
            known[latent] = np.where(np.abs(z) < _MAX_COORDINATE, z, known[latent])
    return join_points(list(known.values()), count)
