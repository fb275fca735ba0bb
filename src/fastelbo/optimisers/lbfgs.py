"""L-BFGS for maximisation, as a generator. The caller owns the stopping rule."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo.optimisers.line_search import LineSearchOptions, find_step_length
from fastelbo.optimisers.objective import Objective


class LbfgsState[Point](NamedTuple):
    """An iterate, the gain of the step that reached it, and the direction of the next line search."""

    point: Point
    gradient: np.ndarray
    direction: np.ndarray
    gain: float
    step_count: int

    @property
    def predicted_gain(self) -> float:
        """The gain of the next step under the quadratic model."""
        return 0.5 * float(self.gradient.dot(self.direction))


def iterate_lbfgs[Point](
    objective: Objective[Point],
    point: Point,
    gradient: np.ndarray,
    history: LbfgsHistory,
    options: LineSearchOptions,
) -> Iterator[LbfgsState[Point]]:
    """Yield the initial state, and then one for each accepted step, until a line search fails.

    `history` is updated in place, so its curvature pairs can serve a later call.
    """
    gain, step_count = 0.0, 0
    while True:
        direction = history.compute_direction(gradient, objective.get_initial_diagonal(point))
        yield LbfgsState(point, gradient, direction, gain, step_count)
        if (found := find_step_length(objective, point, gradient, direction, options)) is None:
            return
        length, trial = found
        history.add_pair(length * direction, gradient - trial.gradient)
        (point, gradient, gain), step_count = trial, step_count + 1
