"""Label-swap and split moves for the components of a mixture, or the states of a hidden Markov model.

Each of the K! labellings is a local optimum with the same likelihood, and random starts seldom find the
one that the priors favour. Greedy transpositions of two labels, in all sites at once, find it.

Other local optima have two components in one cluster, and one component across two. A split move puts the
component whose removal costs least next to another one (Ueda, Nakano, Ghahramani and Hinton, 2000).
"""

import contextlib
import functools
import itertools
from dataclasses import dataclass

import numpy as np

from fastelbo._native.reductions import find_best_finite
from fastelbo.fitting.evaluator import DensityEvaluator


@dataclass(frozen=True)
class MixtureOptions:
    max_components: int = 20
    max_elements: int = 1 << 22  # in the points of one round of transpositions
    min_swap_gain_nats: float = 0.1
    max_swap_change_nats: float = 5.0  # a transposition that changes the density by more is no relabelling
    min_separation_sds: float = 1e-3  # ordered values must differ
    max_unused_loss_nats: float = 10.0  # a component whose removal costs less has no cluster of its own
    # A split gains nothing until the two components are about a cluster's width apart: many SDs of q.
    split_distances_sds: tuple[float, ...] = (40, 10, 20, 10, 5, 5)
    small_split_distance_sds: float = 3.0


OPTIONS = MixtureOptions()


def find_best_labelling(evaluator: DensityEvaluator, loc: np.ndarray) -> np.ndarray | None:
    """Apply transpositions while they increase the density. Return None if none does."""
    best, value = loc, evaluator.evaluate(loc[None])[0][0]
    for component_count in _list_component_counts(evaluator, loc):
        for _ in range(2 * component_count):
            try:
                trials = _make_swapped_points(evaluator, best, component_count)
            except ValueError:  # an exchange leaves a site's support, as with an ordered vector
                break
            values, gradients = evaluator.evaluate(trials)
            index = find_best_finite(values, gradients)
            if index is None or not values[index] > value + OPTIONS.min_swap_gain_nats:
                break
            best, value = trials[index], values[index]
    return None if best is loc else best


def count_components(evaluator: DensityEvaluator, loc: np.ndarray) -> int | None:
    """Return the number of components along an axis, if they are exchangeable or ordered."""
    # An axis of length two may be a coincidence, so it is tried last.
    counts = sorted(_list_component_counts(evaluator, loc), key=lambda component_count: component_count == 2)
    return next(
        (
            component_count
            for component_count in counts
            if _are_exchangeable(evaluator, loc, component_count) is not False
        ),
        None,
    )


def propose_splits(
    evaluator: DensityEvaluator,
    loc: np.ndarray,
    sd: np.ndarray,
    component_count: int,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return points with the least useful component next to each other one, to be tried from the last.

    It is offset, since two equal components would have equal gradients.
    """
    exchangeable = _are_exchangeable(evaluator, loc, component_count)
    is_ordered = (
        exchangeable is None and component_count > 2 and _has_ordered_vector(evaluator, loc, component_count)
    )
    if not (exchangeable or is_ordered):
        return []
    moved = functools.partial(_make_split_points, evaluator, loc, component_count, is_ordered)
    values = evaluator.evaluate(np.vstack([loc, moved(loc + OPTIONS.min_separation_sds * sd)]))[0]
    losses = np.where(np.isfinite(values[1:]), values[0] - values[1:], np.inf)
    losses = np.median(losses.reshape(component_count, -1), axis=1)
    # An ordered component cannot pass its neighbours, so two often share a cluster.
    has_unused = losses.min() < OPTIONS.max_unused_loss_nats or is_ordered
    if component_count == 2 and not has_unused:
        return []
    offsets: list[np.ndarray] = [
        distance * rng.choice([-1, 1], len(loc)) for distance in OPTIONS.split_distances_sds if has_unused
    ]
    offsets.append(OPTIONS.small_split_distance_sds * rng.standard_normal(len(loc)))
    moves = (moved(loc + sd * offset) for offset in offsets)
    return [
        z
        for points in moves
        for z in points.reshape(component_count, component_count - 1, -1)[losses.argmin()]
    ]


def _list_component_counts(evaluator: DensityEvaluator, loc: np.ndarray) -> list[int]:
    """Return the lengths of the latents' axes that could be a number of components."""
    sizes = {size for value in evaluator.compute_latent_values(loc).values() for size in value.shape}
    return sorted(
        k for k in sizes if 2 <= k <= OPTIONS.max_components and k**2 * len(loc) <= OPTIONS.max_elements
    )


def _has_ordered_vector(evaluator: DensityEvaluator, loc: np.ndarray, component_count: int) -> bool:
    return any(
        x.shape == (component_count,) and (np.diff(x) > 0).all()
        for x in evaluator.compute_latent_values(loc).values()
    )


def _are_exchangeable(evaluator: DensityEvaluator, loc: np.ndarray, component_count: int) -> bool | None:
    try:
        trials = _make_swapped_points(evaluator, loc, component_count)
    except ValueError:  # an exchange leaves a site's support
        return None
    values = evaluator.evaluate(np.vstack([loc, trials]))[0]
    return bool(np.ptp(values) < OPTIONS.max_swap_change_nats)


def _make_split_points(
    evaluator: DensityEvaluator, loc: np.ndarray, component_count: int, is_ordered: bool, nearby: np.ndarray
) -> np.ndarray:
    """Return a point for each ordered pair, at which the first component has the second's values at `nearby`.

    If `is_ordered`, the first is then moved to the index next to the second.
    """
    pairs = list(itertools.permutations(range(component_count), 2))
    orders = [
        np.where(np.arange(component_count) == moved, target, np.arange(component_count))
        for moved, target in pairs
    ]
    points, drawn = np.tile(loc, (len(pairs), 1)), evaluator.compute_latent_values(nearby)
    for name, value in evaluator.compute_latent_values(loc).items():
        if component_count not in value.shape:
            continue
        copies = np.array([permute_axes(value, order) for order in orders])
        copies = np.where(copies == value, value, [permute_axes(drawn[name], order) for order in orders])
        # Weights must sum to one, so the two share theirs. A site that allows neither stays as it is.
        averages = np.array(
            [(value + permute_axes(value, _make_transposition(component_count, *pair))) / 2 for pair in pairs]
        )
        if is_ordered:
            sort_orders = [np.argsort(order, kind="stable") for order in orders]
            copies, averages = (
                np.array(list(map(permute_axes, x, sort_orders, strict=True))) for x in (copies, averages)
            )
        for trial in copies, np.sort(copies), averages:
            with contextlib.suppress(ValueError):
                points = evaluator.model.unconstrain({name: trial}, default=points)
                break
    return points


def _make_transposition(component_count: int, first: int, second: int) -> np.ndarray:
    order = np.arange(component_count)
    order[[first, second]] = second, first
    return order


def _make_swapped_points(evaluator: DensityEvaluator, loc: np.ndarray, component_count: int) -> np.ndarray:
    """Return a point for each pair of components, transposed along every axis of that length."""
    orders = [
        _make_transposition(component_count, *pair)
        for pair in itertools.combinations(range(component_count), 2)
    ]
    exchanged = {
        name: np.array([permute_axes(value, order) for order in orders])
        for name, value in evaluator.compute_latent_values(loc).items()
        if component_count in value.shape
    }
    return evaluator.model.unconstrain(exchanged, default=loc)


def permute_axes(value: np.ndarray, order: np.ndarray) -> np.ndarray:
    return value[np.ix_(*(order if size == len(order) else np.arange(size) for size in value.shape))]
