"""The ELBO on fixed draws, as an objective for L-BFGS."""

import math

import numpy as np

from fastelbo._native.reductions import compute_max_abs
from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation, Iterate
from fastelbo.optimisers.objective import Objective, Trial, estimate_gain

_MAX_LOG_SCALE_STEP = 3.0  # the ELBO is exponential in a log SD, so a quadratic model of it is local
_RELATIVE_ROUNDING = 1e-14


class FixedDrawObjective(Objective[Iterate]):
    """`met_non_finite` says whether any trial of the last line search was not finite."""

    def __init__(self, parameterisation: FamilyParameterisation) -> None:
        self._parameterisation = parameterisation
        self.met_non_finite = False

    def get_length_limits(self, point: Iterate, direction: np.ndarray) -> tuple[float, float]:
        self.met_non_finite = False
        return 1.0, _MAX_LOG_SCALE_STEP / max(compute_max_abs(direction, self._parameterisation.dim), 1e-300)

    def evaluate_step(self, point: Iterate, gradient: np.ndarray, step: np.ndarray) -> Trial[Iterate] | None:
        parameterisation = self._parameterisation
        end = parameterisation.evaluate(*parameterisation.apply_step(point, step))
        if end.value == -math.inf:
            self.met_non_finite = True
            return None
        end_gradient, gain = parameterisation.compute_gradient(end), end.value - point.value
        if abs(gain) < _RELATIVE_ROUNDING * abs(point.value):  # a large constant hides the gain
            gain = estimate_gain(step, gradient, end_gradient)
        return Trial(end, end_gradient, gain)
