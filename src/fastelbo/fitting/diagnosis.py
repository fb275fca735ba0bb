"""Detection of flat and divergent directions, and the messages of fits that do not converge."""

import math

import numpy as np

from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation, Iterate
from fastelbo.model import Density, Model
from fastelbo.model.coordinates import describe_coordinates, split_by_site
from fastelbo.optimisers.context import OptimisationStopped, Reason

# Along a flat direction q widens without bound. This limit on marginal over conditional SD precedes rounding;
# a cubic in raw calendar years, which is proper, has a ratio of 1e8.
FLAT_RATIO = 1e11
SUSPECT_RATIO = 1e6  # the limit for a fit that has failed for another reason
MAX_MAGNITUDE = 1e100
_TAIL_SDS = 4  # the range of the draws of a late stage


def check_bounded(
    parameterisation: FamilyParameterisation, point: Iterate, max_ratio: float = FLAT_RATIO
) -> None:
    """Stop if q is wider, or further from the origin, than a proper posterior allows."""
    marginal, conditional = parameterisation.compute_sds(point.scale)
    model = parameterisation.evaluator.model
    ratio, extent = marginal / conditional, marginal + np.abs(point.loc)
    if ratio.max() > max_ratio:
        raise make_improper_stop(
            f"is flat along a combination of {name_sites(model, ratio, math.sqrt(max_ratio))}"
        )
    if extent.max() > MAX_MAGNITUDE:
        raise make_improper_stop(
            f"does not fall off along {name_sites(model, extent, math.sqrt(MAX_MAGNITUDE))}"
        )


def check_rays(parameterisation: FamilyParameterisation, point: Iterate) -> None:
    """Stop if the density does not decrease along the ray from the origin through q."""
    evaluator = parameterisation.evaluator
    size = np.abs(point.loc)
    # Each ray keeps the largest coordinates, down to each gap of a factor of three.
    ranked = np.sort(size)[::-1]
    cuts = np.concatenate([ranked[:-1][ranked[:-1] > 3 * ranked[1:]][:6], ranked[-1:]])
    rays = np.where(size >= cuts[:, None], point.loc, 0)
    values = evaluator.evaluate_remote(np.concatenate([point.loc[None], point.loc + 1e30 * rays]))[0]
    for ray in np.flatnonzero((values[1:] >= values[0] - 1) & (cuts > 0)):
        # If the density falls first, +inf is rounding, as when a probability reaches a beta density's pole.
        if (
            values[ray + 1] == np.inf
            and evaluator.evaluate_remote(point.loc + rays[ray : ray + 1])[0][0] < values[0]
        ):
            continue
        # A heavy tail can be higher than a poor location, but it keeps decreasing.
        if evaluator.evaluate_remote(point.loc + 1e60 * rays[ray : ray + 1])[0][0] >= values[ray + 1] - 1:
            raise make_improper_stop(
                f"does not fall off along {name_sites(evaluator.model, size, cuts[ray])}"
            )


def find_improper_coordinates(model: Density) -> np.ndarray:
    """Return the coordinates without a proper prior; all of them if the priors are unknown."""
    if not isinstance(model, Model):
        return np.arange(model.dim)
    parts = split_by_site(model, np.arange(model.dim)).items()
    flat = [part.ravel() for name, part in parts if not model.sites[name].is_proper]
    return np.concatenate(flat) if flat else np.zeros(0, int)


def diagnose_overflow(parameterisation: FamilyParameterisation, point: Iterate) -> OptimisationStopped | None:
    """Detect q reaching `MAX_MAGNITUDE` in a latent with no proper prior, as it can on a log scale."""
    evaluator, extent = parameterisation.evaluator, _TAIL_SDS * parameterisation.compute_sds(point.scale)[0]
    size = np.abs(point.loc) + extent
    if size.max() < math.log(MAX_MAGNITUDE):
        return None
    ends = point.loc + np.outer([-1, 1], extent)
    values = np.array([evaluator.compute_coordinate_values(z) for z in ends])
    huge = (np.abs(values) > MAX_MAGNITUDE).any(axis=0)
    if not huge[find_improper_coordinates(evaluator.model)].any():
        return None
    # Coordinates that compensate for it have diverged about as far, possibly towards a bound.
    diverged = huge | ((values != ends).all(axis=0) & (size > math.log(MAX_MAGNITUDE) / 4))
    return make_improper_stop(f"does not fall off along {describe_coordinates(evaluator.model, diverged)}")


def make_improper_stop(finding: str) -> OptimisationStopped:
    return OptimisationStopped(
        Reason.IMPROPER,
        f"The density {finding}, so the posterior is improper and the ELBO has no maximum. "
        "Give these sites proper priors, or remove what the data cannot determine.",
    )


def diagnose_collapse(parameterisation: FamilyParameterisation, point: Iterate) -> OptimisationStopped | None:
    """Detect q becoming narrower than the spacing of floating-point numbers."""
    relative_spacing = np.spacing(np.abs(point.loc)) / parameterisation.compute_sds(point.scale)[1]
    if relative_spacing.max() < 0.1:
        return None
    sites = name_sites(parameterisation.evaluator.model, relative_spacing, 0.1)
    return OptimisationStopped(
        Reason.STALLED,
        f"q has narrowed to a point in {sites}. Either the density is unbounded there, as when a scale can "
        "go to zero, or the data need centring.",
    )


def make_non_finite_stop(parameterisation: FamilyParameterisation) -> OptimisationStopped:
    cause = parameterisation.evaluator.explain_non_finite()
    return OptimisationStopped(
        Reason.NON_FINITE,
        "q keeps reaching points where the log density or its gradient is not finite"
        + (f" ({cause})" if cause else "")
        + ". If a constraint is missing, declare it as the site's support, since a Gaussian q has mass "
        "everywhere. If a value overflows, its site may need a proper prior.",
    )


def make_stalled_stop(parameterisation: FamilyParameterisation, point: Iterate) -> OptimisationStopped:
    gradient = np.abs(point.loc_gradient) * parameterisation.compute_sds(point.scale)[1]
    sites = name_sites(parameterisation.evaluator.model, gradient, gradient.max() / 2)
    return OptimisationStopped(
        Reason.STALLED,
        f"The line search failed repeatedly. The largest scaled gradient is {gradient.max():.3g}, at "
        f"{sites}. The density may have a jump or a very sharp ridge there, or its gradient may not match "
        "its value.",
    )


def make_noisy_stop(
    parameterisation: FamilyParameterisation, before: Iterate, after: Iterate
) -> OptimisationStopped:
    old, new = parameterisation.compute_sds(before.scale)[0], parameterisation.compute_sds(after.scale)[0]
    change = np.abs(after.loc - before.loc) / new + np.abs(np.log(new / old))
    sites = name_sites(parameterisation.evaluator.model, change, change.max() / 2)
    return OptimisationStopped(
        Reason.NOISY,
        f"With {parameterisation.draw_count:,} draws a step, new draws still move q, mainly in {sites}. The "
        "log density may fall so steeply in q's tails that the ELBO has no finite variance.",
    )


def name_sites(model: Density, scores: np.ndarray, min_score: float) -> str:
    """Name the coordinates that score at least `min_score`, or NaN."""
    return describe_coordinates(model, ~(scores < min_score))
