"""The messages that explain a fit's diagnostics."""

import math
from collections.abc import Mapping

from fastelbo.approximations.gaussian.base import Array
from fastelbo.estimators import Estimate
from fastelbo.estimators.pareto import PsisResult
from fastelbo.fitting import Outcome, Reason
from fastelbo.fitting.outcome import DROPPED_CORRELATIONS
from fastelbo.results.correction import find_inaccurate_sites
from fastelbo.results.marginal_check import MAX_REPORTED_ERROR

_USER_STOP_REASONS = (Reason.MAX_TIME, Reason.MAX_GRADIENTS, Reason.CALLBACK, Reason.INTERRUPTED)
_MIN_ESS_FRACTION = 0.1  # below it, weighting may still work, but q alone is a poor match
_MAX_NAMED_SITES = 5
_REFINE_ADVICE = "fit(correct=True) or fe.refine(model, fit) gives corrected draws."
_FAMILY_ADVICE = {
    "meanfield": "It leaves out all correlations, which family='auto' keeps if it can afford to.",
    "lowrank": "It keeps only some correlations, and a higher rank= keeps more.",
}


def is_stopped_by_user(outcome: Outcome) -> bool:
    """Whether the user, rather than the optimiser, ended the fit."""
    return outcome.reason in _USER_STOP_REASONS


def describe_non_convergence(outcome: Outcome) -> str:
    """Return the verdict for a fit that did not converge."""
    if outcome.reason is Reason.UNRECOGNISED:
        return (
            f"{outcome.message} So q may be far from the posterior. Pass init=fit to fit this model from it."
        )
    advice = " Pass init=fit to carry on from here." if is_stopped_by_user(outcome) else ""
    return f"The fit did not converge, so q may be far from the posterior. {outcome.message}{advice}"


def describe_site_errors(errors: Array, site_shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Name the sites whose quantile `errors` are too large, with their sizes; empty if there are none."""
    if not (sites := find_inaccurate_sites(errors, site_shapes)):
        return ""
    parts = [
        f"{name!r} by {error:.1f} SDs{' or more' * (error >= MAX_REPORTED_ERROR)}"
        for name, error in list(sites.items())[:_MAX_NAMED_SITES]
    ]
    if len(sites) > len(parts):
        parts.append(f"and {len(sites) - len(parts)} more sites")
    return f"Quantiles may be wrong: {', '.join(parts)}."


def describe_jumps(sites: tuple[str, ...]) -> str:
    """Return the verdict for an uncorrected fit of a density that jumps in `sites`."""
    return (
        f"The density jumps in {', '.join(map(repr, sites))}, and the gradient that fitted q omits jumps, "
        f"so q may be far from the posterior. {_REFINE_ADVICE}"
    )


def describe_problems(outcome: Outcome, elbo: Estimate, weights: PsisResult, site_errors: str | None) -> str:
    """Return the verdict for a converged, uncorrected fit; empty if its diagnostics pass.

    `site_errors` is from `describe_site_errors`, or None if the marginals of q cannot be checked.
    """
    if outcome.family == "guide":
        return _describe_guide_problems(elbo, weights)
    return _describe_family_problems(outcome, elbo, weights, site_errors)


def _describe_guide_problems(elbo: Estimate, weights: PsisResult) -> str:
    if _has_draws_outside_support(elbo, weights):
        return (
            "The fit converged, but the guide draws values where the model's density is zero or not finite."
        )
    if _has_reliable_weights(weights):
        return ""
    return (
        "The fit converged, but the guide does not match the posterior as a whole "
        f"(k-hat {weights.khat:.2f}). Small errors in many latents add up to that."
    )


def _describe_family_problems(
    outcome: Outcome, elbo: Estimate, weights: PsisResult, site_errors: str | None
) -> str:
    if _has_draws_outside_support(elbo, weights):
        return (
            "The fit converged, but q reaches points where the density is zero or not finite. "
            "Give each latent a distribution whose support holds only the values that it can take."
        )
    family, dropped = outcome.family, DROPPED_CORRELATIONS * outcome.dropped_correlations
    # k-hat is noisy, so it decides only where the marginals cannot show the error.
    is_checked = site_errors is not None and family not in _FAMILY_ADVICE
    if not site_errors and (is_checked or _has_reliable_weights(weights)):
        return dropped and f"{dropped} {_REFINE_ADVICE}"
    finding = (
        f"The fit converged, but the {family} family is too narrow to match this posterior as a whole "
        f"(k-hat {weights.khat:.2f}; {weights.ess:,.0f} of {len(weights.log_weights):,} draws effective). "
        "SDs and intervals may be too small, and more optimisation will not help."
    )
    return " ".join(
        filter(None, [finding, site_errors, dropped or _FAMILY_ADVICE.get(family), _REFINE_ADVICE])
    )


def _has_draws_outside_support(elbo: Estimate, weights: PsisResult) -> bool:
    return bool(elbo.value == -math.inf or weights.log_weights.min() == -math.inf)


def _has_reliable_weights(weights: PsisResult) -> bool:
    return weights.reliable and weights.ess > _MIN_ESS_FRACTION * len(weights.log_weights)
