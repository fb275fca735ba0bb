"""Draws from a model's sites, and its pointwise log likelihood."""

from collections.abc import Mapping, Sequence

import numpy as np

from fastelbo.distributions.methods import MAX_RESULT_SIZE
from fastelbo.errors import LimitError, ModelError
from fastelbo.graph.node import Node
from fastelbo.model.coordinates import add_known_value
from fastelbo.model.evaluation import Evaluator, evaluate_nodes
from fastelbo.model.parameters import (
    can_stack,
    list_traced_parameters,
    stack_parameters,
    substitute_parameters,
)
from fastelbo.model.sites import Site, describe_first_row


def check_result_size(draw_count: int, nodes: Sequence[Node]) -> None:
    if (size := draw_count * sum(node.size for node in nodes)) > MAX_RESULT_SIZE:
        raise LimitError(
            f"{draw_count:,} draws would hold {size:,} numbers, and the limit is {MAX_RESULT_SIZE:,}. "
            "Ask for fewer draws at a time"
        )


def sample_site(
    site: Site, known: Mapping[Node, np.ndarray], draw_count: int, rng: np.random.Generator
) -> np.ndarray:
    fn = site.distribution
    assert fn is not None
    if not (nodes := list_traced_parameters(fn)) or not draw_count:
        return _select_site_rows(
            site, fn.sample((draw_count,), seed=rng) if draw_count else np.empty((0, *fn.shape()))
        )
    parts = []
    for rows, values in Evaluator(list(known), nodes).iterate_chunks(draw_count, list(known.values())):
        count = rows.stop - rows.start
        stacks = {
            x: np.broadcast_to(value, (count, *x.shape)) for x, value in zip(nodes, values, strict=True)
        }
        if can_stack(fn):
            part = stack_parameters(fn, stacks, count).sample(seed=rng)
        else:
            per_draw = ({x: stack[k] for x, stack in stacks.items()} for k in range(count))
            part = np.stack(
                [substitute_parameters(fn, parameters).sample(seed=rng) for parameters in per_draw]
            )
        parts.append(_select_site_rows(site, part))
    return np.concatenate(parts)


def _select_site_rows(site: Site, values: np.ndarray) -> np.ndarray:
    return values if site.rows is None else values[:, site.rows]


def simulate_sites(
    sites: Sequence[Site], given: Mapping[Site, np.ndarray], draw_count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draw every sample site that is not given, in order, and compute the deterministic ones."""
    requested = [site for site in sites if site not in given and site.kind != "factor"]
    check_result_size(draw_count, [site.value for site in requested])
    known: dict[Node, np.ndarray] = {}
    results = {}
    for site in sites:
        if site in given:
            add_known_value(site, given[site], known)
        elif site.kind == "deterministic":
            (results[site.name],) = evaluate_nodes([site.value], known, draw_count)
        elif site.kind != "factor":
            try:
                results[site.name] = sample_site(site, known, draw_count, rng)
            except (ModelError, NotImplementedError) as error:
                raise ModelError(f"site {site.name!r} cannot be drawn from: {error}") from None
            if site.kind != "observed":
                add_known_value(site, results[site.name], known)
    return results


def collect_latent_values(sites: Sequence[Site], given: Mapping[Site, np.ndarray]) -> dict[Node, np.ndarray]:
    """Give the graph's inputs from the values of all continuous latents."""
    known: dict[Node, np.ndarray] = {}
    for site in sites:
        if site in given:
            add_known_value(site, given[site], known)
        elif site.kind == "latent" and site.value.size:
            raise ModelError(f"no value is given for the latent site {site.name!r}")
    return known


def evaluate_log_likelihood(
    terms: Mapping[str, Node], known: Mapping[Node, np.ndarray], draw_count: int
) -> dict[str, np.ndarray]:
    """Give each observed site's terms at every draw."""
    check_result_size(draw_count, list(terms.values()))
    results = dict(zip(terms, evaluate_nodes(list(terms.values()), known, draw_count), strict=True))
    for name, values in results.items():
        if (is_nan := np.isnan(values)).any():
            draw = int(is_nan.reshape(draw_count, -1).any(axis=1).argmax())
            raise ModelError(
                f"site {name!r}: the log likelihood of draw {draw} is NaN{describe_first_row(is_nan[draw])}"
            )
    return results
