"""Mode finding by a saddle-free trust-region Newton method, from many random starts at once.

From a poor start, the q of a nonlinear regression attributes the data to noise, and widens onto a plateau
where the curve is flat. A point gains no entropy from a plateau, so it follows even a small gradient.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.initialisation.initial_point import InitialPoint
from fastelbo.fitting.initialisation.search_space import SearchSpace, make_search_spaces
from fastelbo.optimisers.curvature import MAX_CURVATURE, CurvatureOperator


@dataclass(frozen=True)
class NewtonOptions:
    # Stop after the first batch of starts if enough are within `agreement_nats` of the best log mass.
    initial_start_count: int = 16
    initial_agreement_count: int = 12
    final_agreement_count: int = 8
    agreement_nats: float = 1.0
    batch_coordinates: int = 320  # in each later batch, since a step costs a gradient for each coordinate
    max_batches: int = 4
    min_coupling: float = 1e-3  # scaled curvature between two coordinates, below which they are decoupled
    coupling_reference_rows: int = 1000

    # Lengths are relative to each coordinate's magnitude.
    max_steps: int = 60
    difference_step: float = 1e-7
    radius_factors: tuple[float, float] = (0.25, 4.0)
    min_radius: float = 1e-6
    min_gain_nats: float = 1e-3
    magnitude_decay_factor: float = 0.7  # slow enough for a coordinate to cross zero

    max_modes: int = 3
    max_log_mass_deficit_nats: float = 6.0  # more than the usual error of the Laplace approximation
    same_mass_nats: float = 0.01
    same_mode_sds: float = 3.0
    min_eigenvalue: float = 1e-2


OPTIONS = NewtonOptions()


class ModeCandidates(NamedTuple):
    """A row for each start: its end point, marginal and conditional SDs, and Laplace log mass."""

    points: np.ndarray
    marginal_sds: np.ndarray
    conditional_sds: np.ndarray
    log_masses: np.ndarray

    def count_near_best(self, max_deficit: float) -> int:
        return int((self.log_masses > self.log_masses.max(initial=-np.inf) - max_deficit).sum())

    def to_initial_point(self, space: SearchSpace, index: int) -> InitialPoint:
        loc = space.to_model_coordinates(self.points[index])
        return loc, space.compute_conditional_sds(self.conditional_sds[index])


def find_modes(evaluator: DensityEvaluator, rng: np.random.Generator) -> list[InitialPoint]:
    """Return the few modes that may have the largest mass; none if the model has too many latents."""
    starts, spaces = [], make_search_spaces(evaluator, rng)
    for space in spaces:
        modes = _run_batches(space, OPTIONS.max_batches // min(len(spaces), 2))
        # A mode that one start alone found may be a spike, so the best that two found always comes first.
        order = np.argsort(-modes.log_masses)
        confirmed = order[:-1][np.diff(modes.log_masses[order]) > -OPTIONS.same_mass_nats][:1]
        indices = [*confirmed, *order[: modes.count_near_best(OPTIONS.max_log_mass_deficit_nats)]]
        for _ in range(OPTIONS.max_modes):
            if not indices:
                break
            best = int(indices[0])
            starts.append(modes.to_initial_point(space, best))
            radii = OPTIONS.same_mode_sds * np.minimum(modes.marginal_sds, modes.marginal_sds[best])
            is_distinct = (np.abs(modes.points - modes.points[best]) > radii).any(axis=1)
            indices = [index for index in indices if is_distinct[index]]
    return starts


def has_decoupled_coordinate(evaluator: DensityEvaluator, loc: np.ndarray, sd: np.ndarray) -> bool:
    """Whether some latent has no curvature with any other, as when the likelihood is flat in it."""
    values, gradients = evaluator.evaluate(np.vstack([loc + np.diag(sd), loc]))
    coupling = np.abs(gradients[:-1] - gradients[-1]) * sd
    np.fill_diagonal(coupling, 0)
    # The coupling of orthogonal latents is about 1 / sqrt(rows), and the log density grows with the rows.
    min_coupling = OPTIONS.min_coupling / np.sqrt(max(1, abs(values[-1]) / OPTIONS.coupling_reference_rows))
    return len(loc) > 1 and not np.maximum(coupling, coupling.T).max(axis=0).min() > min_coupling


def _run_batches(space: SearchSpace, batch_count: int) -> ModeCandidates:
    """Run batches of starts until enough of them agree on the best mode."""
    modes, required_count = _run_newton(space, OPTIONS.initial_start_count), OPTIONS.initial_agreement_count
    is_pooled = space.dim < space.evaluator.model.dim
    for _ in range(1, batch_count):
        if modes.count_near_best(OPTIONS.agreement_nats) >= required_count:
            # All starts may end on one plateau. The test for that costs too much where latents are pooled.
            best = modes.to_initial_point(space, int(modes.log_masses.argmax()))
            if is_pooled or not has_decoupled_coordinate(space.evaluator, *best):
                break
        batch = _run_newton(space, OPTIONS.batch_coordinates // max(space.dim, 4))
        modes = ModeCandidates(*map(np.concatenate, zip(modes, batch, strict=True)))
        required_count = OPTIONS.final_agreement_count
    return modes


def _run_newton(space: SearchSpace, start_count: int) -> ModeCandidates:
    """Maximise from `start_count` random starts, omitting those at which the density is not finite."""
    points = space.draw_starts(start_count)
    values, gradients = space.evaluate(points)
    points, values, gradients = (x[values > -np.inf] for x in (points, values, gradients))
    magnitudes, radii, active = np.zeros_like(points), np.ones(len(points)), np.arange(len(points))
    eigenvalues, eigenvectors = np.zeros_like(points), np.zeros((*points.shape, space.dim))
    for _ in range(OPTIONS.max_steps):
        if not len(active):
            break
        space.evaluator.report_progress()
        decayed = OPTIONS.magnitude_decay_factor * magnitudes[active]
        magnitudes[active] = np.where(space.is_signed, np.maximum(abs(points[active]), decayed), 1)
        point, gradient, scales = points[active, None], gradients[active, None], magnitudes[active, None]
        eigenvalues[active], eigenvectors[active] = _decompose_hessians(space, point, gradient, scales)

        # Along each eigenvector, take the Newton step if it is short, and otherwise about one radius.
        basis, trial_radii = eigenvectors[active], radii[active, None] * OPTIONS.radius_factors
        projected = (gradient * scales) @ basis
        steps = projected / (eigenvalues[active, None] + np.abs(projected) / trial_radii[:, :, None] + 1e-300)
        trials = point + steps @ basis.swapaxes(1, 2) * scales
        trial_values, trial_gradients = space.evaluate(trials)
        best = np.arange(len(active)), trial_values.argmax(axis=1)
        gains = trial_values[best] - values[active]
        improved = gains > 0
        for state, trial in (points, trials), (values, trial_values), (gradients, trial_gradients):
            state[active[improved]] = trial[best][improved]
        shrunk_radii = trial_radii[:, 0] * OPTIONS.radius_factors[0]
        radii[active] = np.where(improved, np.minimum(trial_radii[best], 1), shrunk_radii)
        active = active[np.where(improved, gains > OPTIONS.min_gain_nats, radii[active] > OPTIONS.min_radius)]

    eigenvalues = np.maximum(eigenvalues, OPTIONS.min_eigenvalue)
    marginal_sds = magnitudes * np.sqrt((eigenvectors**2 / eigenvalues[:, None]).sum(axis=2))
    conditional_sds = magnitudes / np.sqrt((eigenvectors**2 * eigenvalues[:, None]).sum(axis=2))
    log_volumes = space.compute_log_jacobian(points)[0] + np.log(magnitudes / np.sqrt(eigenvalues))
    return ModeCandidates(points, marginal_sds, conditional_sds, values + log_volumes.sum(axis=1))


def _decompose_hessians(
    space: SearchSpace, points: np.ndarray, gradients: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the absolute eigenvalues and the eigenvectors of the scaled curvature at each point."""
    curvature = CurvatureOperator.from_differences(
        lambda offsets: space.evaluate(points + offsets)[1] - gradients, OPTIONS.difference_step
    )
    half = 0.5 * curvature.scale(scales).multiply(np.eye(space.dim))
    half = np.where(np.abs(half) < MAX_CURVATURE, half, 0)
    eigenvalues, eigenvectors = np.linalg.eigh(half + half.swapaxes(1, 2))
    return np.abs(eigenvalues), eigenvectors
