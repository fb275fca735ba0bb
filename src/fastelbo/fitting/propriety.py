"""Detection of an improper posterior whose ELBO nevertheless has a maximum.

A Gaussian q cannot spread along a flat ridge that is curved, nor a mean-field q along an oblique one. So
this finds a direction in which the log density is far from quadratic, and profiles along it: one coordinate
is fixed at increasing distances, and a q is fitted to the others. That ELBO is a lower bound on the
coordinate's log marginal density. If the density decays no faster than 1 / distance, its integral diverges.
"""

import math
from dataclasses import dataclass

import numpy as np

from fastelbo.fitting import diagnosis
from fastelbo.fitting.curvature import MAX_DENSE_DIM, find_low_curvature_directions
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation, Iterate
from fastelbo.fitting.full_batch.parameterisations.meanfield import MeanFieldParameterisation
from fastelbo.fitting.full_batch.stage_optimiser import StageOptimiser
from fastelbo.optimisers.context import suppress_divergence


@dataclass(frozen=True)
class ProprietyOptions:
    direction_count: int = 4
    probe_distance_sds: float = 3.0
    max_quadratic_misfit_factor: float = 1.5  # on the decrease and the slope at that distance
    min_relative_curvature: float = 1e-6

    distance_growth_factor: int = 4
    max_ridge_steps: int = 24
    max_iterations_per_step: int = 50
    tolerance_nats: float = 0.1
    max_mass_decrease_nats: float = 3.0  # over all the steps, even a Cauchy tail decreases by 25
    min_reported_change: float = 100  # of a coordinate on the ridge: in SDs, or as a factor on its SD


OPTIONS = ProprietyOptions()


def check_propriety(parameterisation: FamilyParameterisation, point: Iterate) -> None:
    """Stop if a ridge of unbounded mass passes through this optimum."""
    evaluator, rng, loc = parameterisation.evaluator, parameterisation.rng, point.loc
    improper = diagnosis.find_improper_coordinates(evaluator.model)
    if failure := diagnosis.diagnose_overflow(parameterisation, point):
        raise failure
    marginal_sd, sd = parameterisation.compute_sds(point.scale)
    curvature = evaluator.make_secant_curvature(loc)
    # Latents with proper priors may move too. Lanczos only estimates that, so first search without them.
    subsets = [improper] if len(improper) < len(loc) > MAX_DENSE_DIM else []
    for free in [*subsets, np.arange(len(loc))]:
        directions = find_low_curvature_directions(
            curvature, rng, sd, improper, free, OPTIONS.direction_count
        )
        if (direction := _find_non_quadratic_direction(evaluator, loc, *directions)) is None:
            continue
        index = improper[np.abs(direction / sd)[improper].argmax()]
        if direction[index]:
            step = direction * (OPTIONS.probe_distance_sds * marginal_sd[index] / direction[index])
            _check_ridge(FixedCoordinateParameterisation(evaluator, rng, index), loc, sd, step)


def _check_ridge(
    conditional: FixedCoordinateParameterisation, loc: np.ndarray, sd: np.ndarray, step: np.ndarray
) -> None:
    conditional.resample_noise(sd, conditional.min_draw_count)
    start = conditional.evaluate(loc, sd)
    with conditional.evaluator.trial_scope():
        end = _follow_ridge(conditional, start, step) or _follow_ridge(conditional, start, -step)
    if end is not None:
        change = np.abs(end.loc - start.loc) / sd + sd / end.scale + end.scale / sd
        sites = diagnosis.name_sites(conditional.evaluator.model, change, OPTIONS.min_reported_change)
        raise diagnosis.make_improper_stop(f"is flat along a combination of {sites}")


def _find_non_quadratic_direction(
    evaluator: DensityEvaluator, loc: np.ndarray, curvatures: np.ndarray, directions: np.ndarray
) -> np.ndarray | None:
    """Return the first direction along which the log density does not decrease as its curvature predicts."""
    if not (count := len(directions)):
        return None
    if curvatures[0] < OPTIONS.min_relative_curvature:
        return directions[0]
    offsets = directions * (OPTIONS.probe_distance_sds / np.sqrt(curvatures))[:, None]
    values, gradients = evaluator.evaluate_remote(np.concatenate([loc + offsets, loc - offsets, loc[None]]))
    decreases = 2 * values[-1] - values[:count] - values[count:-1]
    slopes = ((gradients[count:-1] - gradients[:count]) * offsets).sum(axis=1) / 2
    misfits = np.abs(np.log(np.array([decreases, slopes]) / OPTIONS.probe_distance_sds**2)).max(axis=0)
    is_quadratic = misfits < math.log(OPTIONS.max_quadratic_misfit_factor)
    return None if is_quadratic.all() else directions[is_quadratic.argmin()]


def _follow_ridge(
    conditional: FixedCoordinateParameterisation, start: Iterate, step: np.ndarray
) -> Iterate | None:
    """Profile outwards from `start`. Return the last point, or None if the mass decays on the way."""
    point, max_log_mass, growth = start, start.value, OPTIONS.distance_growth_factor
    for count in range(1, OPTIONS.max_ridge_steps + 1):
        step = step * (growth - 1 if count == 2 else growth)  # the distance from `start` grows geometrically
        further = conditional.maximise_after(point, step)
        if further is None:
            return point if _has_overflowed(conditional.evaluator, start.loc, point.loc) else None
        log_mass = further.value + count * math.log(growth)  # density times distance
        if log_mass < max_log_mass - OPTIONS.max_mass_decrease_nats:
            return None
        point, step, max_log_mass = further, further.loc - point.loc, max(log_mass, max_log_mass)
        if np.abs((point.loc - start.loc) / start.scale).max() > diagnosis.FLAT_RATIO:
            return point
    return None


def _has_overflowed(evaluator: DensityEvaluator, start: np.ndarray, end: np.ndarray) -> bool:
    """Whether the next step is not finite because of overflow, as on a log scale, rather than a boundary."""
    if end is start:
        return False
    values = evaluator.compute_latent_values(start + OPTIONS.distance_growth_factor * (end - start))
    return any((np.abs(value) > diagnosis.MAX_MAGNITUDE).any() for value in values.values())


class FixedCoordinateParameterisation(MeanFieldParameterisation):
    """A mean-field q over all coordinates but `fixed_index`, which stays at its location."""

    def __init__(self, evaluator: DensityEvaluator, rng: np.random.Generator, fixed_index: int) -> None:
        super().__init__(evaluator, rng)
        self._fixed_index = fixed_index
        self._is_free = np.arange(self.dim) != fixed_index

    def compute_offsets(self, scale: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return noise * (scale * self._is_free)

    def evaluate(self, loc: np.ndarray, scale: np.ndarray) -> Iterate:
        point = super().evaluate(loc, scale)
        point.loc_gradient[self._fixed_index], point.moment[self._fixed_index] = 0, -1  # as at an optimum
        return point

    def set_preconditioner(self, point: Iterate) -> None:
        super().set_preconditioner(point._replace(scale=point.scale * self._is_free))

    def maximise_after(self, point: Iterate, step: np.ndarray) -> Iterate | None:
        """Return the best q after `step`, or None if no finite one is found."""
        all_moved = self.evaluate(point.loc + step, point.scale)
        one_moved = self.evaluate(np.where(self._is_free, point.loc, all_moved.loc), point.scale)
        start = max(all_moved, one_moved, key=lambda trial: trial.value)
        if start.value == -math.inf:
            return None
        with suppress_divergence():
            optimiser = StageOptimiser(self)
            return optimiser.maximise(start, OPTIONS.tolerance_nats, OPTIONS.max_iterations_per_step).point
        return None
