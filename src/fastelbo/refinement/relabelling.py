"""Modes that differ only in the labels of exchangeable components."""

import itertools
import math
from collections.abc import Callable

import numpy as np
lazy from scipy import special

from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import ModelError
from fastelbo.estimators import Estimate
from fastelbo.fitting.initialisation.convexity import analyse_density
from fastelbo.fitting.initialisation.mixture_moves import permute_axes
from fastelbo.refinement.context import RefinementContext


def is_relabelling(context: RefinementContext, first: Family, second: Family) -> bool:
    """Whether the latents that differ between two modes have the same values in another order."""
    model, options = context.model, context.options.relabelling
    if list(model.site_shapes) == ["z"]:  # a plain density has no labels
        return False
    try:
        (first_means, first_sds, is_scalar), (second_means, second_sds, _) = (
            _summarise_values(context, q) for q in (first, second)
        )
    except ModelError:
        return False
    differs = np.abs(first_means - second_means) > options.min_difference_sds * np.maximum(
        first_sds, second_sds
    )
    means, sds = (
        np.array([first_means, second_means])[:, differs],
        np.array([first_sds, second_sds])[:, differs],
    )
    if not (np.abs(means[0, :, None] - means[1]) < options.max_mismatch_sds * sds[0, :, None]).any():
        return False
    # The weight of two components is one number w, or its logit, which a swap turns into 1 - w.
    is_fraction = ((means > 0) & (means < 1)).all(axis=0)
    reflected = np.where(is_fraction, np.minimum(means, 1 - means), np.abs(means))
    is_weight = is_scalar[differs] & (is_fraction | analyse_density(model).may_be_mixture)
    for values in means, np.where(is_weight, reflected, means):
        order = np.argsort(values)
        mismatches = np.abs(np.diff(np.take_along_axis(values, order, 1), axis=0))
        if (mismatches < options.max_mismatch_sds * np.take_along_axis(sds, order, 1).max(axis=0)).all():
            return True
    return False


def _summarise_values(context: RefinementContext, q: Family) -> tuple[Array, Array, np.ndarray]:
    """Return the median and SD of each constrained element, and whether it is its site's only one."""
    z = q.sample(context.options.relabelling.draw_count, seed=context.rng, threads=context.threads)
    sites = context.model._compute_site_values(z, 0, list(context.model.site_shapes))
    parts = [x.reshape(len(z), -1) for x in sites.values()]
    values, sizes = np.hstack(parts), [x.shape[1] for x in parts]
    return np.median(values, axis=0), values.std(axis=0), np.repeat(np.equal(sizes, 1), sizes)


def estimate_log_multiplicity(
    context: RefinementContext, draws: Array, is_covered: Callable[[Array], bool]
) -> Estimate:
    """Return the log of the mass of all labellings over that of those that `draws` cover.

    A permutation of the latents' axes preserves volume, so its mass is the draws' mean density ratio.
    """
    model, options = context.model, context.options.relabelling
    if list(model.site_shapes) == ["z"] or analyse_density(model).is_log_concave:
        return Estimate(0.0, 0.0)
    z = draws[:: 1 + len(draws) // options.draw_count | 1]
    try:
        values = model._compute_site_values(z, 0, list(model.site_shapes))
    except ModelError:
        return Estimate(0.0, 0.0)

    def permute_points(order: np.ndarray) -> Array:
        sites = {name: x for name, x in values.items() if len(order) in x.shape[1:]}
        permuted = {name: np.array([permute_axes(row, order) for row in x]) for name, x in sites.items()}
        return model.unconstrain(permuted, default=z)

    def evaluate(points: Array) -> Array:
        context.count_gradients(len(points))
        return np.nan_to_num(context.target(points, threads=context.threads)[0], nan=-np.inf)

    sizes = {size for x in values.values() for size in x.shape[1:] if 2 <= size <= options.max_components}
    base = evaluate(z)
    for size in sorted(sizes, reverse=True):
        try:
            orders = [np.roll(np.arange(size), 1), np.r_[1, 0, 2:size]]  # these generate all permutations
            changes = np.array([evaluate(permute_points(order)) - base for order in orders])
        except ValueError:  # a permutation leaves a site's support, as with an ordered vector
            continue
        # A relabelling preserves the likelihood, so only the prior changes the density, and smoothly.
        if not (
            changes.mean(axis=1).min() > -options.max_change_nats
            and changes.std(axis=1).max() < options.max_change_sd_nats
        ):
            continue
        if size > options.max_enumerated_components:
            # Too many to enumerate. The count is exact only for a symmetric density with separate components.
            swaps = (
                np.r_[:i, j, i + 1 : j, i, j + 1 : size] for i, j in itertools.combinations(range(size), 2)
            )
            is_inside = [is_covered(permute_points(order).mean(axis=0)) for order in swaps]
            if all(is_inside):
                continue
            is_exact = np.abs(changes).max() < options.symmetry_tolerance_nats and not any(is_inside)
            return Estimate(math.lgamma(size + 1), 0.0 if is_exact else math.lgamma(size + 1))
        if all(is_covered(permute_points(order).mean(axis=0)) for order in orders):
            continue
        log_masses, is_inside = [np.zeros(len(z))], [True]
        for order in list(itertools.permutations(range(size)))[1:]:
            points = permute_points(np.array(order))
            log_masses.append(evaluate(points) - base)
            is_inside.append(is_covered(points.mean(axis=0)))
        ratios = np.exp(
            special.logsumexp(log_masses, axis=0) - special.logsumexp(np.array(log_masses)[is_inside], axis=0)
        )
        return Estimate(math.log(ratios.mean()), ratios.std(ddof=1) / ratios.mean() / math.sqrt(len(z)))
    return Estimate(0.0, 0.0)
