"""Chooses a flow's order and parents from draws and the model's scores at them.

The hubs come first. They are the coordinates that change the magnitude of the others' scores, as the scales
of a hierarchy do, and then those that are coupled to many others, as its locations are. A parent is an
earlier coordinate that explains the nonlinear part of its child's score.
"""

import numpy as np

from fastelbo.approximations.flow.affine_map import AffineMap
from fastelbo.approximations.gaussian.base import Array
from fastelbo.fitting.flow.options import GraphOptions


def order_coordinates(affine: AffineMap, z: Array, gradients: Array, options: GraphOptions) -> np.ndarray:
    """Return the hubs, chosen greedily, and then the other coordinates, from (n, dim) draws and scores."""
    count, dim = z.shape
    x, scores = _standardise(z), gradients - np.median(gradients, axis=0)
    scores = np.arcsinh(scores / (np.median(np.abs(scores), axis=0) + 1e-300))
    magnitudes, scores = _standardise(np.abs(scores)), _standardise(scores)
    # A coordinate whose own value changes its curvature is skewed or heavy-tailed.
    priorities = np.mean(magnitudes * x, axis=0) ** 2
    candidates = np.arange(dim)
    if dim > options.max_all_pairs_dim:  # a sparse factor draws the most connected coordinates first
        size = options.large_candidate_count
        candidates = np.union1d(affine.structure.order[:size], np.argsort(-priorities)[:size])
        candidates = np.union1d(candidates, np.argsort(-np.abs(magnitudes.mean(axis=1) @ x))[:size])
    x = x[:, candidates]
    noise = options.min_signal_to_noise / count
    couplings = np.maximum((scores.T @ scores[:, candidates] / count) ** 2 - noise, 0).sum(axis=0)
    if len(affine.values) < dim * dim / 4:  # a sparse pattern shows couplings that are too weak to sample
        degrees = np.bincount(affine.structure.columns)[candidates] - 1
        couplings += degrees / (dim * options.coupling_weight)
    covariances = magnitudes.T @ x / count
    hubs: list[int] = []
    for _ in range(min(options.hub_count, len(candidates))):
        variances = np.mean(x * x, axis=0) + 0.01
        influences = np.maximum(covariances**2 / variances - noise, 0).sum(axis=0)
        influences += options.coupling_weight * couplings
        priorities[candidates] = influences
        influences[hubs] = -np.inf
        hubs.append(hub := int(influences.argmax()))
        coefficients = x[:, hub] @ x / (count * variances[hub])  # regress the hub out of the others
        x, covariances = (
            x - np.outer(x[:, hub], coefficients),
            covariances - np.outer(covariances[:, hub], coefficients),
        )
    priorities[candidates[hubs]] = priorities.max() + np.arange(len(hubs), 0, -1)
    return np.argsort(-priorities, kind="stable")


def _standardise(columns: Array) -> Array:
    offsets = columns - columns.mean(axis=0)
    return offsets / (np.sqrt(np.mean(offsets * offsets, axis=0)) + 1e-300)


def select_parents(
    affine: AffineMap,
    order: np.ndarray,
    whitened: Array,
    gradients: Array,
    options: GraphOptions,
    existing: np.ndarray | None = None,
) -> np.ndarray:
    """Return (dim, parent_count) parents besides the `existing` ones, padded with -1.

    `whitened` holds standardised draws, and `gradients` are with respect to those.
    """
    count, dim = whitened.shape
    w = whitened.clip(-options.clip_sds, options.clip_sds)
    # A soft limit on the score, which has infinite variance in a funnel.
    scores = 2 * np.arcsinh(gradients / 2)
    curvatures = -np.mean(scores * w, axis=0) / np.mean(w * w, axis=0)
    mismatch = scores + curvatures * w
    mismatch -= mismatch.mean(axis=0)
    squares = (w * w - np.mean(w * w, axis=0)) / np.sqrt(2)
    # Each pair is a statistic of the child and one of the parent: scale, curvature, and an interaction.
    pairs = [(mismatch * w, w), (mismatch, squares), (mismatch * w[:, order[:1]], w)]
    if existing is not None and existing.size:  # a fitted flow can have outgrown its Gaussian's correlations
        pairs.append((mismatch, w))
    if dim <= options.max_all_pairs_dim:
        candidates = np.broadcast_to(np.arange(dim), (dim, dim))
        effects = sum((child.T @ parent) ** 2 for child, parent in pairs)
    else:
        hubs, neighbours = order[: options.hub_count], _list_neighbours(affine, order, options)
        candidates = np.hstack([np.broadcast_to(hubs, (dim, len(hubs))), neighbours])
        effects = sum(
            np.column_stack(
                [
                    child.T @ parent[:, hubs],
                    *(np.einsum("nd,nd->d", child, parent[:, x]) for x in neighbours.T),
                ]
            )
            ** 2
            for child, parent in pairs
        )
    positions = np.argsort(order)
    noise = np.sum([np.mean(child**2, axis=0) for child, _ in pairs], axis=0)[:, None] / count
    # There are far more candidates than hubs, so the others need stronger evidence.
    factors = np.where(positions[candidates] < options.hub_count, 1, options.non_hub_threshold_factor)
    effects = effects / (count**2 * factors) - options.min_signal_to_noise * noise
    effects[(candidates < 0) | (positions[candidates] >= positions[:, None])] = -np.inf
    for column in () if existing is None else existing.T:
        effects[candidates == column[:, None]] = -np.inf
    # In a funnel's neck, even a small error in the coefficient of a location dominates the child's scale.
    has_parents = effects.max(axis=1, keepdims=True) > options.min_effect**2
    effects[has_parents & (positions[candidates] < options.required_hub_count) & (effects > -np.inf)] = np.inf
    best = np.argsort(-effects, axis=1, kind="stable")[:, : options.max_parents]
    is_selected = np.take_along_axis(effects, best, axis=1) > options.min_effect**2
    parents = np.where(is_selected, np.take_along_axis(candidates, best, axis=1), -1)
    return parents[:, : is_selected.sum(axis=1).max()]


def _list_neighbours(affine: AffineMap, order: np.ndarray, options: GraphOptions) -> np.ndarray:
    """Return a few earlier neighbours of each coordinate in the Gaussian's pattern, padded with -1."""
    structure, positions = affine.structure, np.argsort(order)
    ends = positions[np.repeat(structure.order, structure.widths)], positions[structure.columns]
    children, parents = np.maximum(*ends), np.minimum(*ends)
    edges = np.flatnonzero((children != parents) & (parents >= options.hub_count))
    edges = edges[np.lexsort((parents[edges], children[edges]))]
    children, parents = children[edges], parents[edges]
    slots = np.arange(len(edges)) - np.searchsorted(children, children)
    is_kept = slots < options.max_parents
    neighbours = np.full((len(order), options.max_parents), -1)
    neighbours[order[children[is_kept]], slots[is_kept]] = order[parents[is_kept]]
    return neighbours
