"""What L-BFGS and the line search need from a function that they maximise."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np


class Trial[Point](NamedTuple):
    """The point at the end of a step, the gradient there, and the objective's increase over the step."""

    point: Point
    gradient: np.ndarray
    gain: float


class Objective[Point](ABC):
    """A function of points of any type. Steps and gradients are flat vectors."""

    @abstractmethod
    def evaluate_step(self, point: Point, gradient: np.ndarray, step: np.ndarray) -> Trial[Point] | None:
        """Evaluate at `point` moved by `step`, or return None if that point is unusable.

        An objective whose values are noisy returns `estimate_gain` in place of their difference.
        """

    def get_length_limits(self, point: Point, direction: np.ndarray) -> tuple[float, float]:
        """Return the first and the largest step length for a line search along `direction`."""
        return 1.0, math.inf

    def get_initial_diagonal(self, point: Point) -> np.ndarray | None:
        """Return the diagonal of L-BFGS's initial inverse Hessian, or None for Shanno-Phua scaling."""
        return None


def estimate_gain(step: np.ndarray, start_gradient: np.ndarray, end_gradient: np.ndarray) -> float:
    """Estimate a step's gain by the trapezoidal rule.

    This turns the Armijo test into a test of slopes alone: the approximate Wolfe conditions of Hager and
    Zhang (2005).
    """
    return 0.5 * float(step.dot(start_gradient) + step.dot(end_gradient))
