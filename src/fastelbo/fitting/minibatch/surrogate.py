"""A deterministic surrogate of a stochastic objective, on a few fixed draws and rows, for L-BFGS."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastelbo.fitting.minibatch.objective import StochasticObjective
from fastelbo.fitting.minibatch.runner import MinibatchRunner
from fastelbo.optimisers.context import RunContext
from fastelbo.optimisers.curvature import CurvatureOperator, equilibrate_scales
from fastelbo.optimisers.objective import Objective, Trial, estimate_gain


@dataclass(frozen=True)
class _SurrogateOptions:
    # A long step along a ridge can move a log scale to where its gradient vanishes or is lost in rounding.
    # In one run it may fall by the soft limit freely, and then by the margin against a quadratic penalty.
    log_scale_soft_limit: float = 3.0
    log_scale_hard_margin: float = 4.0
    max_gain_ratio: float = 10.0  # to the gain that a step's initial slope predicts
    # Secant steps, in the current estimate of the SDs. The long ones average the curvature over kinks.
    diagonal_secant_sds: tuple[float, ...] = (1e-4, 1e-2, 0.1, 0.1)
    dense_secant_sds: tuple[float, ...] = (1e-2, 1.0, 1.0, 1.0, 1.0)
    diagonal_probe_count: int = 3
    max_offset_fraction: float = 0.3  # of a coordinate's magnitude
    max_relative_scale: float = 1e4  # times the largest offset
    max_dense_scale_growth: float = 100.0  # in one round
    max_whitened_eigenvalue_ratio: float = 4.0  # above or below 1
    value_precision: float = 1e-11  # relative
    perturbation_sds: float = 0.02
    kink_probe_sds: float = 0.01
    max_smooth_asymmetry: float = 0.03


_OPTIONS = _SurrogateOptions()


class SurrogatePoint(NamedTuple):
    """A position in the surrogate's coordinates, with its value and gradient."""

    position: np.ndarray
    value: float
    gradient: np.ndarray


class Surrogate:
    """The objective on `batch_count` fixed batches with `flip_count` draws each, plus penalties.

    A position is a point of the objective, except that a small guide's scales replace their logs. The ELBO of
    a Gaussian is concave in its Cholesky factor, but has narrow curved ridges in the log of the diagonal.
    """

    def __init__(
        self,
        objective: StochasticObjective,
        context: RunContext,
        origin: np.ndarray,
        key: int,
        batch_count: int,
        flip_count: int,
    ) -> None:
        self.objective = objective.surrogate_objective
        self._runner, self._origin = MinibatchRunner(self.objective, context), origin
        # Balanced noise of -1 or 1 gives the least noisy curvature, but it would distort importance weights.
        self._is_two_point = objective.bound is None
        if not self._is_two_point:
            batch_count, flip_count = batch_count * flip_count // 2, 2
        self._sample = key, batch_count, flip_count
        self._is_scale = objective.is_exponent & (objective.is_low_dimensional and objective.draws_noise)
        floor = np.minimum(origin, 0) - _OPTIONS.log_scale_soft_limit
        self._soft_floor = np.where(objective.is_logarithm, floor, -math.inf)
        self.min_position = self.to_position(self._soft_floor - _OPTIONS.log_scale_hard_margin)

    def to_position(self, point: np.ndarray) -> np.ndarray:
        return np.exp(point, where=self._is_scale, out=point.copy())

    def to_point(self, position: np.ndarray) -> np.ndarray:
        return np.log(position, where=self._is_scale, out=position.copy())

    def convert_gradient(self, gradient: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Turn a gradient in the objective's point into one in the position."""
        return np.divide(gradient, position, where=self._is_scale, out=gradient.copy())

    def evaluate_sample(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the value and the gradient at a point of the objective, without penalties."""
        return self._runner.estimate_gradient(point, *self._sample, two_point=self._is_two_point)

    def evaluate(self, position: np.ndarray) -> SurrogatePoint:
        point = self.to_point(position)
        value, gradient = self.evaluate_sample(point)
        offset, excess = point - self._origin, np.maximum(self._soft_floor - point, 0)
        penalty_gradient = self.objective.known_curvature * offset
        value -= (penalty_gradient @ offset + excess @ excess) / 2
        gradient = self.convert_gradient(gradient - penalty_gradient + excess, position)
        return SurrogatePoint(position, value, gradient)

    def get_magnitudes(self, position: np.ndarray) -> np.ndarray:
        """Return the change in each coordinate that would about double what it stands for."""
        return np.where(
            self._is_scale, position, np.where(self.objective.is_logarithm, 1, 1 + np.abs(position))
        )

    def get_max_offsets(self, position: np.ndarray) -> np.ndarray:
        """Return how far a probe or a perturbation may move each coordinate."""
        return _OPTIONS.max_offset_fraction * self.get_magnitudes(position)

    def get_curvature(self, point: SurrogatePoint, step: float) -> CurvatureOperator:
        """Return the curvature by secants over `step` times each vector, or over less if that is too far."""
        max_offsets = self.get_max_offsets(point.position)

        def multiply_vector(vector: np.ndarray) -> np.ndarray:
            length = min(step, np.min(max_offsets / np.abs(vector)))
            return (point.gradient - self.evaluate(point.position + length * vector).gradient) / length

        return CurvatureOperator(lambda vectors: np.array([multiply_vector(x) for x in vectors]))

    def estimate_scales(self, point: SurrogatePoint, rng: np.random.Generator) -> np.ndarray:
        """Return a scale for each coordinate, in which the curvature's rows have norms of about one."""
        scales = self.objective.step_scales * np.where(self._is_scale, point.position, 1)
        max_scales = _OPTIONS.max_relative_scale * self.get_max_offsets(point.position)
        for step in _OPTIONS.diagonal_secant_sds:
            curvature = self.get_curvature(point, step)
            scales = equilibrate_scales(curvature, scales, rng, _OPTIONS.diagonal_probe_count, 1)
            scales = np.minimum(scales, max_scales)
        return scales

    def estimate_basis(self, point: SurrogatePoint, scales: np.ndarray) -> np.ndarray:
        """Return a matrix B for which B' H B has singular values of about one, H being the curvature.

        L-BFGS in this basis is invariant to affine changes of the params, such as shifted predictors cause.
        Singular vectors serve for indefinite H too, and for the rough secants of a non-smooth objective.
        """
        basis, ratio = np.diag(scales), _OPTIONS.max_whitened_eigenvalue_ratio
        for step in _OPTIONS.dense_secant_sds:
            whitened = self.get_curvature(point, step).multiply(basis.T) @ basis
            if not np.isfinite(whitened).all():
                break
            _, singular_values, axes = np.linalg.svd(whitened)
            basis = basis @ axes.T * np.minimum(singular_values**-0.5, _OPTIONS.max_dense_scale_growth)
            if step >= 1 and 1 / ratio < singular_values[-1] and singular_values[0] < ratio:
                break
        return basis

    def perturb_point(
        self, point: SurrogatePoint, basis: np.ndarray, rng: np.random.Generator
    ) -> SurrogatePoint:
        """Move the params by a small random step in `basis`. The noise of a Gaussian q needs no such help."""
        if not self.objective.is_param.any():
            return point
        noise = _OPTIONS.perturbation_sds * rng.standard_normal(len(basis))
        max_offsets = self.get_max_offsets(point.position)
        if basis.ndim == 2:  # clipping the coordinates of a direction would move it off its ridge
            offset = basis @ (noise * np.minimum(np.min(max_offsets[:, None] / np.abs(basis), axis=0), 1))
        else:
            offset = np.minimum(basis, max_offsets) * noise
        moved = self.evaluate(point.position + offset * self.objective.is_param)
        if not math.isfinite(moved.value + moved.gradient.sum()):
            return point
        is_unused = (moved.gradient == 0) & (point.gradient == 0)
        return moved._replace(position=np.where(is_unused, point.position, moved.position))

    def is_smooth(self, point: SurrogatePoint, scales: np.ndarray, rng: np.random.Generator) -> bool:
        """Whether the gradient changes oppositely on either side, as it does not at a kink or in rounding."""
        offset = _OPTIONS.kink_probe_sds * scales * rng.choice([-1.0, 1.0], len(scales))
        up, down = (
            scales * (self.evaluate(point.position + x).gradient - point.gradient) for x in (offset, -offset)
        )
        return bool(np.linalg.norm(up + down) < _OPTIONS.max_smooth_asymmetry * np.linalg.norm(up - down))


class WhitenedSurrogate(Objective[SurrogatePoint]):
    """The surrogate plus a linear term whose gradient is `correction`, as a function of whitened steps.

    `basis` maps those to steps in the params. It is a matrix, or the diagonal of one.
    """

    def __init__(self, surrogate: Surrogate, basis: np.ndarray, correction: np.ndarray) -> None:
        self._surrogate, self._basis, self._correction = surrogate, basis, correction
        self._initial_diagonal = np.ones(len(basis)) if surrogate.objective.is_low_dimensional else None
        self.non_finite_count = 0

    def whiten_gradient(self, point: SurrogatePoint) -> np.ndarray:
        return _apply_basis(self._basis.T, point.gradient + self._correction)

    def get_initial_diagonal(self, point: SurrogatePoint) -> np.ndarray | None:
        """Shanno-Phua scaling collapses at a kink (Asl and Overton, 2021). A full history needs none."""
        return self._initial_diagonal

    def get_length_limits(self, point: SurrogatePoint, direction: np.ndarray) -> tuple[float, float]:
        """Distant points are slow or not finite, so the first trial at most doubles any coordinate."""
        step = _apply_basis(self._basis, direction)
        room = point.position - self._surrogate.min_position
        max_length = np.min(np.maximum(room, 0) / -step, where=step < 0, initial=math.inf)
        return min(
            1, np.min(self._surrogate.get_magnitudes(point.position) / np.abs(step)), max_length / 2
        ), max_length

    def evaluate_step(
        self, point: SurrogatePoint, gradient: np.ndarray, step: np.ndarray
    ) -> Trial[SurrogatePoint] | None:
        objective, offset = self._surrogate.objective, _apply_basis(self._basis, step)
        end = self._surrogate.evaluate(point.position + offset)
        end_gradient, gain = self.whiten_gradient(end), end.value - point.value + offset @ self._correction
        end_slope = step @ end_gradient
        if not math.isfinite(gain + end_slope):
            self.non_finite_count += 1
            return None
        # Where a scale is lost in rounding, log q is arbitrary, and may seem to gain without limit.
        if objective.draws_noise and gain > 1 + _OPTIONS.max_gain_ratio * max(step @ gradient, end_slope):
            return None
        is_resolved = abs(gain) > _OPTIONS.value_precision * abs(point.value)
        is_past_kink = end_slope < 0 < gain
        if not (is_resolved and (objective.has_consistent_gradient or is_past_kink)):
            if gain < -1 - _OPTIONS.max_gain_ratio * step @ gradient:
                return None
            gain = estimate_gain(step, gradient, end_gradient)
        return Trial(end, end_gradient, gain)


def _apply_basis(basis: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Multiply by a matrix, or by a diagonal one that is given as a vector."""
    return basis @ vector if basis.ndim == 2 else basis * vector
