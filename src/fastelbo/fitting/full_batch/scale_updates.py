"""Fixed-point updates, which set q's scale from the measured curvature in one step."""

from dataclasses import dataclass
from typing import Any

from fastelbo.fitting.diagnosis import check_bounded
from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation, Iterate


@dataclass(frozen=True)
class ScaleUpdateOptions:
    max_updates: int = 3
    min_gain_nats: float = 0.3  # for another update to follow at once
    damping_fractions: tuple[float, ...] = (1, 0.3)
    fallback_damping_fraction: float = 0.08  # also tried where gradient steps cannot change the whole scale
    extrapolation_factors: tuple[float, ...] = (1, 3, 9)


OPTIONS = ScaleUpdateOptions()


def update_scale(parameterisation: FamilyParameterisation, point: Iterate) -> Iterate:
    """Match the scale to the curvature, which is exact for a Gaussian target, and precondition there."""
    fractions = OPTIONS.damping_fractions
    if not parameterisation.is_fully_parameterised:
        fractions += (OPTIONS.fallback_damping_fraction,)
    for _ in range(OPTIONS.max_updates):
        before = point = _accept_if_better(parameterisation, point, parameterisation.propose_scale(point))
        for fraction in fractions:
            scale = parameterisation.match_curvature(point, fraction)
            point = _accept_if_better(parameterisation, point, scale)
            if scale is None or point is not before:
                break
        if point.value - before.value < OPTIONS.min_gain_nats:
            break
    check_bounded(parameterisation, point)
    parameterisation.set_preconditioner(point)
    return point


def extrapolate_iterates(
    parameterisation: FamilyParameterisation, before: Iterate, after: Iterate
) -> Iterate:
    """Continue along the line through two iterates for as long as the ELBO increases."""
    best = after
    for factor in OPTIONS.extrapolation_factors:
        loc = after.loc + factor * (after.loc - before.loc)
        trial = parameterisation.evaluate(
            loc, parameterisation.extrapolate_scale(before.scale, after.scale, factor)
        )
        if not trial.value > best.value:
            break
        best = parameterisation.accept_step(trial)
    return best


def _accept_if_better(parameterisation: FamilyParameterisation, point: Iterate, scale: Any | None) -> Iterate:
    trial = point if scale is None else parameterisation.evaluate(point.loc, scale)
    return parameterisation.accept_step(trial) if trial.value > point.value else point
