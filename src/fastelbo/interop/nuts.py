"""A fit as the starting state of another library's NUTS."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastelbo._native.arguments import check_positive_integer
from fastelbo.approximations.flow import Flow
from fastelbo.approximations.gaussian import Family, MeanField
from fastelbo.approximations.gaussian.base import Array
from fastelbo.approximations.gaussian.fullrank import check_full_rank_size
from fastelbo.graph.node import Shape
from fastelbo.interop.foreign import split_point
from fastelbo.results import Fit
from fastelbo.seeds import Seed, make_generator

_MAX_DENSE_DIM = 500  # dimensions; beyond this, a dense product costs more than most gradients do


class NutsStart(NamedTuple):
    """What `nuts_start` returns. Both are on the unconstrained scale.

    Attributes
    ----------
    points : ndarray of shape (chains, dim), or a dict of arrays by site
    inverse_mass_matrix : ndarray of shape (dim, dim), or (dim,) for a diagonal one
        The covariance of q. Stan calls it the inverse metric.
    """

    points: Any
    inverse_mass_matrix: Array


def nuts_start(
    fit: Fit | Family,
    chains: int = 4,
    *,
    dense: bool | None = None,
    by_site: bool = False,
    seed: Seed = None,
) -> NutsStart:
    """Return a draw of q to start each chain, and q's covariance as the inverse mass matrix.

    A corrected fit gives its corrected draws as the starts, and their variances on the matrix's diagonal.

    Parameters
    ----------
    fit : Fit, or its q
    chains : int, default 4
    dense : bool, optional
        By default the matrix is dense if q has correlations and at most 500 dimensions.
    by_site : bool, default False
        Whether to use the layout of NumPyro's ``NUTS(model)``: the points are a dict by site, with a leading
        axis of chains if there are several, and the matrix has the sites sorted by name. This needs a `Fit`.
        By default both follow the model's flat vector, as `jax_log_density` does.
    seed : int or numpy.random.Generator, optional

    Examples
    --------
    >>> import fastelbo as fe
    >>> start = nuts_start(fe.FullRank([0, 0], [[1, 0], [1, 2]]), seed=0)
    >>> start.points.shape, start.inverse_mass_matrix.tolist()
    ((4, 2), [[1.0, 1.0], [1.0, 5.0]])
    """
    q = fit.q if isinstance(fit, Fit) else fit
    if not isinstance(q, Family):
        raise TypeError(f"nuts_start needs a Gaussian family, or a fit of one, not {type(q).__name__}")
    chains = check_positive_integer(chains, "chains")
    is_dense = q.dim <= _MAX_DENSE_DIM and not isinstance(q, MeanField) if dense is None else dense
    matrix = _compute_covariance(q) if is_dense else q.sd**2
    if isinstance(fit, Fit) and fit._points is not None and fit.correction and fit.correction.converged:
        factors = fit._points.std(axis=(0, 1)) / q.sd
        matrix = matrix * (np.outer(factors, factors) if is_dense else factors**2)
        start = NutsStart(fit._select_points(chains, make_generator(seed)), matrix)
    else:
        start = NutsStart(q.sample(chains, seed=seed), matrix)
    if not by_site:
        return start
    if not isinstance(fit, Fit):
        raise TypeError(f"by_site=True needs a Fit, which has the site names, not a {type(fit).__name__}")
    return _arrange_by_site(start, fit.model.site_shapes)


def _compute_covariance(q: Family) -> Array:
    check_full_rank_size(q.dim)
    if isinstance(q, Flow):  # its own SDs, with its Gaussian's correlations
        factors = q.sd / q.gaussian.sd
        return _compute_covariance(q.gaussian) * np.outer(factors, factors)
    centred = type(q)(**{**q.parameters, "loc": np.zeros(q.dim)})
    factor = centred.sample(noise=np.eye(q.noise_dim))  # a draw is linear in its noise
    return factor.T @ factor


def _arrange_by_site(start: NutsStart, shapes: Mapping[str, Shape]) -> NutsStart:
    points, matrix = start
    indices = split_point(np.arange(points.shape[1]), shapes)
    order = np.concatenate([indices[name].ravel() for name in sorted(shapes)])
    points = points[0] if len(points) == 1 else points  # MCMC.run expects no axis for a single chain
    site_points = {name: points[..., site_indices] for name, site_indices in indices.items()}
    return NutsStart(site_points, matrix[np.ix_(*[order] * matrix.ndim)])
