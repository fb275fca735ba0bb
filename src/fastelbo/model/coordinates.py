"""Conversion between unconstrained coordinates and values by site name."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import to_real_array
from fastelbo.errors import ModelError
from fastelbo.graph.flat_layout import split_vectors
from fastelbo.graph.node import Node, broadcast, placeholder
from fastelbo.graph.tracing import Tracer, record_operations, to_node
from fastelbo.model.density import Density
from fastelbo.model.evaluation import evaluate_nodes
from fastelbo.model.sites import Site, describe_first_row

# The coordinate of a value that has rounded to the boundary of its support: exp(-746) rounds to zero.
_BOUNDARY_COORDINATE = 746.0
# How many sites, and how many elements of one site, a message names.
_MAX_NAMED_SITES, _MAX_NAMED_ELEMENTS = 5, 3


def split_by_site(model: Density, vector: np.ndarray) -> dict[str, np.ndarray]:
    """Split a vector with an entry for each coordinate into an array for each latent site."""
    return split_vectors(vector, model.site_shapes)


def describe_coordinates(model: Density, selection: int | np.ndarray) -> str:
    """Name the coordinates that an index or a mask selects, as in "'mean' and 'effect'[2]"."""
    is_selected, names = np.zeros(model.dim, bool), []
    is_selected[selection] = True
    for name, mask in split_by_site(model, is_selected).items():
        if mask.sum() == mask.size > 0 or mask.sum() > _MAX_NAMED_ELEMENTS:
            names.append(repr(name))
        else:
            names += [f"{name!r}{index}" for index in np.argwhere(mask).tolist()]
    if len(names) > _MAX_NAMED_SITES:
        names[_MAX_NAMED_SITES:] = [f"{len(names) - _MAX_NAMED_SITES} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def read_site_values(
    sites: Mapping[str, Site], values: Mapping[str, ArrayLike]
) -> tuple[dict[Site, np.ndarray], tuple[int, ...]]:
    """Give the values of unobserved sites, each with one axis of draws, and the draws' shape.

    A value with just its site's shape is broadcast to every draw.
    """
    if not isinstance(values, Mapping):
        advice = ". Pass its draws, from .sample(n)" if hasattr(values, "summary") else ""
        raise TypeError(f"expected a dict of values by site name, not {type(values).__name__}{advice}")
    if unknown := [name for name in values if name not in sites]:
        raise ModelError(f"the model has no site {unknown[0]!r}; its sites are {list(sites)}")
    given, leading = {}, {}
    for name, value in values.items():
        if (site := sites[name]).kind != "observed" and site.distribution is not None:
            given[site] = array = to_real_array(value, f"the value of site {name!r}")
            leading[name] = array.shape[: max(array.ndim - len(site.shape), 0)]
            if leading[name] + site.shape != array.shape:
                raise ModelError(
                    f"site {name!r} has shape {site.shape}, but its value has {array.shape}. To predict "
                    "for new groups or times, extend its draws, or leave it out to draw it from its prior"
                )
            if np.isnan(array).any():
                raise ModelError(f"the value of site {name!r} is NaN{describe_first_row(np.isnan(array))}")
    if len(shapes := set(leading.values()) - {()}) > 1:
        raise ModelError(f"the sites have different numbers of draws: {leading}")
    shape = shapes.pop() if shapes else ()
    draw_count = math.prod(shape)
    return {
        s: np.broadcast_to(x, shape + s.shape).reshape(draw_count, *s.shape) for s, x in given.items()
    }, shape


def unconstrain_value(site: Site, value: np.ndarray, known: Mapping[Node, np.ndarray]) -> np.ndarray:
    """Invert a latent's transform, whose bounds may depend on the `known` values of earlier sites."""
    assert site.inverse is not None and site.unconstrained is not None
    given = placeholder(site.name, site.shape)
    with record_operations():
        z = broadcast(to_node(site.inverse(Tracer(given))), site.unconstrained.shape)
    return evaluate_nodes([z], {**known, given: value}, len(value))[0]


def unconstrain_sites(
    sites: Sequence[Site], given: Mapping[Site, np.ndarray], defaults: Mapping[Node, np.ndarray]
) -> list[np.ndarray]:
    """Give each latent's unconstrained values, from `defaults` where none are given."""
    known: dict[Node, np.ndarray] = {}
    for site in sites:
        if site.unconstrained is None or not site.unconstrained.size:
            continue
        if site in given:
            value = given[site]
            known[site.unconstrained] = z = unconstrain_value(site, value, known)
            (round_trip,) = evaluate_nodes([site.value], known, len(value))
            # The tolerance admits values that were rounded, such as a simplex to six digits.
            if not (np.isfinite(z).all() and np.allclose(round_trip, value, rtol=1e-5, atol=1e-5)):
                support = site.distribution and site.distribution.support
                raise ModelError(
                    f"the value of site {site.name!r} is not strictly inside its support, {support}"
                )
        elif site.unconstrained in defaults:
            known[site.unconstrained] = defaults[site.unconstrained]
        else:
            raise ModelError(f"no value is given for the latent site {site.name!r}")
    return list(known.values())


def add_known_value(site: Site, value: np.ndarray, known: dict[Node, np.ndarray]) -> None:
    """Add an unobserved site's values to those known. They may lie on the boundary of the support."""
    if not site.value.varies:
        return
    # Stable forms, such as log(exp(z)), read the unconstrained value and not the site's own.
    if site.unconstrained is not None:
        z = unconstrain_value(site, value, known)
        known[site.unconstrained] = np.where(np.isinf(z), np.copysign(_BOUNDARY_COORDINATE, z), z)
    known[site.value] = value
