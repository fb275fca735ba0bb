"""Finds the site and row behind a NaN or an infinity."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.flat_layout import split_points
from fastelbo.graph.gradient import build_gradient
from fastelbo.graph.node import LITERALS, Constant, Input, Node, constant, make_node
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.ops.reductions import sum_all
from fastelbo.graph.traversal import sort_topologically, transform_graph
from fastelbo.model.evaluation import evaluate_nodes
from fastelbo.model.parameters import list_traced_parameters, substitute_parameters
from fastelbo.model.sites import Site, describe_first_row

# The number of random points at which to evaluate the effect of non-finite data.
_PROBE_COUNT = 4
# Half-widths of the boxes around zero that are searched for a point with valid parameters.
_PROBE_RADII = (1.0, 4.0, 16.0)


def check_inputs(sites: Sequence[Site]) -> None:
    """Refuse traced values that escaped from a scan or from another model."""
    model_inputs = {site.unconstrained or site.value for site in sites if site.kind in ("latent", "discrete")}
    for node in sort_topologically(x for site in sites for x in (site.value, *site.terms)):
        if isinstance(node.op, Input) and node not in model_inputs:
            raise TracingError(
                "the model uses a traced value that was kept from inside fe.scan or from another model. "
                "Return values from a scan as its y, and keep no latents between calls"
            )


def _is_non_finite_constant(node: Node) -> bool:
    """Whether a node is data with a NaN or infinity, but not a bare infinity, which densities use."""
    if not isinstance(node.op, Constant) or (not node.shape and float(node.op.value) in LITERALS):
        return False
    return not np.isfinite(node.op.value).all()


def _find_non_finite_constants(outputs: Iterable[Node]) -> list[Node]:
    nodes = sort_topologically(outputs)
    inner = [
        x for node in nodes if isinstance(node.op, Loop) for x in _find_non_finite_constants(node.op.body)
    ]
    return [node for node in nodes if _is_non_finite_constant(node)] + inner


def _get_constant_value(node: Node) -> np.ndarray:
    assert isinstance(node.op, Constant)
    return node.op.value


def check_data(sites: Sequence[Site], latents: Sequence[Node]) -> None:
    """Raise if NaN or infinite data reach the density. Those that a mask or `where` discards do not."""
    terms = [(site, term) for site in sites for term in site.terms]
    labels = [site.value for site in sites if site.kind == "discrete"]
    for k, mask in find_non_finite_data([term for _, term in terms], latents, labels):
        site, term = terms[k]
        constants = _find_responsible_constants(term, latents, labels)
        raise ModelError(f"site {site.name!r}: {_describe_non_finite_data(mask, constants)}")


def _replace_non_finite(outputs: Sequence[Node], excluded: Node | None = None) -> list[Node]:
    """Replace each NaN and infinity in the data by 0.5, except in the constant `excluded`."""

    def replace_constant(node: Node) -> Node | None:
        if isinstance(node.op, Loop):
            return make_node(
                node.op.transform_body(lambda body: _replace_non_finite(body, excluded)), node.inputs, ()
            )
        if node is excluded or not _is_non_finite_constant(node):
            return None
        return constant(np.nan_to_num(_get_constant_value(node), nan=0.5, posinf=0.5, neginf=0.5))

    return transform_graph(outputs, replace_constant)


def _make_probe_points(
    radius: float, latents: Sequence[Node], labels: Sequence[Node]
) -> dict[Node, np.ndarray]:
    """Give points with all coordinates positive, all negative, and of mixed signs."""
    points = np.random.default_rng(0).uniform(-radius, radius, (_PROBE_COUNT, sum(x.size for x in latents)))
    points[0], points[1] = np.abs(points[0]), -np.abs(points[1])
    return split_points(points, latents) | {x: np.zeros((_PROBE_COUNT, *x.shape)) for x in labels}


def find_non_finite_data(
    terms: Sequence[Node], latents: Sequence[Node], labels: Sequence[Node] = ()
) -> Iterator[tuple[int, np.ndarray]]:
    """Give the index of each term that NaN or infinite data reach, and the elements that they reach.

    An element counts only if finite data make it finite, since a probe point may itself be invalid.
    """
    if not _find_non_finite_constants(terms):
        return
    points_near_zero = _make_probe_points(1.0, latents, labels)
    for k, (term, values) in enumerate(
        zip(terms, evaluate_nodes(terms, points_near_zero, _PROBE_COUNT), strict=True)
    ):
        if np.isfinite(values).all() or not _find_non_finite_constants([term]):
            continue
        finite_term = _replace_non_finite([term])
        (finite_values,) = evaluate_nodes(finite_term, points_near_zero, _PROBE_COUNT)
        mask = (np.isfinite(finite_values) & ~np.isfinite(values)).any(axis=0)
        if (always_nan := np.isnan(values).all(axis=0) & ~mask).any():
            for radius in _PROBE_RADII:
                values, finite_values = evaluate_nodes(
                    [term, *finite_term], _make_probe_points(radius, latents, labels), _PROBE_COUNT
                )
                mask = mask | (always_nan & (np.isnan(values) & ~np.isnan(finite_values)).any(axis=0))
        if mask.any():
            yield k, mask


def _find_responsible_constants(term: Node, latents: Sequence[Node], labels: Sequence[Node]) -> list[Node]:
    """Find a constant that alone makes `term` non-finite. Others, such as padding, may have no effect."""
    constants = _find_non_finite_constants([term])
    for candidate in constants:
        if any(find_non_finite_data(_replace_non_finite([term], candidate), latents, labels)):
            return [candidate]
    return constants


def _describe_non_finite_data(mask: np.ndarray, constants: Sequence[Node]) -> str:
    data = max(map(_get_constant_value, constants), key=lambda array: np.isnan(array).any()).squeeze()
    found = np.isnan(data) if np.isnan(data).any() else np.isinf(data)
    description = "NaN (or a masked value)" if np.isnan(data).any() else "an infinite value"
    source = f"; an array of shape {data.shape} holds one{describe_first_row(found)}" if data.ndim else ""
    return (
        f"{description} in the data reaches the density{describe_first_row(mask)}{source}. "
        "Drop or fill those rows, or leave their observations out with .mask(...)"
    )


def explain_non_finite(sites: Sequence[Site], latents: Sequence[Node], z: np.ndarray) -> str:
    """Name the first site whose density, or failing that whose gradient, is not finite at one point."""
    known = split_points(z[None], latents)
    terms = [(site, term) for site in sites for term in site.terms]
    values = [value[0] for value in evaluate_nodes([term for _, term in terms], known, 1)]
    for predicate in np.isnan, np.isinf:
        for (site, term), value in zip(terms, values, strict=True):
            if (mask := predicate(value)).any():
                part = "log density" if term is site.log_prob else "log Jacobian"
                if site.kind == "discrete":
                    part += " summed over the values"
                found = f"the {part} of site {site.name!r} is {value[mask][0]}{describe_first_row(mask)}"
                return found + _describe_invalid_parameter(site, known)
    names = {x: x.op.name for x in latents if isinstance(x.op, Input)}
    for site, term in terms:
        used = [x for x in sort_topologically([term]) if x in known]
        for x, derivative in zip(
            used, evaluate_nodes(build_gradient(sum_all(term), used), known, 1), strict=True
        ):
            if (mask := ~np.isfinite(derivative[0])).any():
                element, row = derivative[0][mask][0], describe_first_row(mask)
                return f"site {site.name!r} has a gradient of {element} in {names[x]!r}{row}"
    return ""


def _describe_invalid_parameter(site: Site, known: Mapping[Node, np.ndarray]) -> str:
    if site.distribution is None:
        return ""
    nodes = list_traced_parameters(site.distribution)
    values = [value[0] for value in evaluate_nodes(nodes, known, 1)]
    try:
        substitute_parameters(site.distribution, dict(zip(nodes, values, strict=True))).check_parameters()
    except ModelError as error:
        return f", where {error}"
    return ""
