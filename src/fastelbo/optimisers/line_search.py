"""A bracketing line search for the weak Wolfe conditions."""

import math
from dataclasses import dataclass

import numpy as np

from fastelbo.optimisers.objective import Objective, Trial


@dataclass(frozen=True)
class LineSearchOptions:
    armijo_factor: float = 1e-4  # of the gain that the initial slope predicts, which a step must achieve
    curvature_factor: float = 0.7  # of the initial slope; a step that ends steeper is lengthened
    # Whether to enforce the curvature condition after backtracking too. BFGS needs that to cross the kinks
    # of a non-smooth objective (Lewis and Overton, 2013).
    refines_bracket: bool = False
    expansion_factor: float = 4.0
    min_backtrack_fraction: float = 0.1
    max_backtrack_fraction: float = 0.5
    max_trials: int = 30


def find_step_length[Point](
    objective: Objective[Point],
    point: Point,
    gradient: np.ndarray,
    direction: np.ndarray,
    options: LineSearchOptions,
) -> tuple[float, Trial[Point]] | None:
    """Return the best acceptable length along `direction` and its trial, or None if no trial gains."""
    slope = float(gradient.dot(direction))
    if not 0 < slope < math.inf:
        return None
    length, max_length = objective.get_length_limits(point, direction)
    length, best = min(length, max_length), None
    low, low_gain, low_slope, high = 0.0, 0.0, slope, math.inf
    for _ in range(options.max_trials):
        trial = objective.evaluate_step(point, gradient, length * direction)
        if trial is not None and trial.gain > max(options.armijo_factor * length * slope, low_gain):
            best = length, trial
            low, low_gain, low_slope = length, trial.gain, float(trial.gradient.dot(direction))
            if low_slope < options.curvature_factor * slope or length >= max_length:
                break
            length = min(options.expansion_factor * low, max_length) if high == math.inf else (low + high) / 2
        else:
            high, predicted_gain = length, (length - low) * low_slope
            shortfall = math.inf if trial is None else predicted_gain - (trial.gain - low_gain)
            fraction = 0.5 * predicted_gain / shortfall if shortfall > 0 else 0  # quadratic interpolation
            fraction = min(max(fraction, options.min_backtrack_fraction), options.max_backtrack_fraction)
            length = low + (high - low) * fraction
        if best is not None and high < math.inf and not options.refines_bracket:
            break
    return best
