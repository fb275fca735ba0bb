"""A sparse precision B'B, with a low-rank part UU' for terms that join very many latents.

Each row of B regresses one coordinate on its parents. Steps change only the residual SDs and the
norms of U's columns. Steps in the rest would overfit the draws, the more so the longer the range
of the correlations, so the coefficients come from regressing the gradients, and U from the curvature.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastelbo._native.regressions import decorrelate_noise, refit_precision_factor
from fastelbo.approximations.gaussian import Family, SparsePrecision
from fastelbo.approximations.gaussian.precision import Precision
from fastelbo.fitting.curvature import estimate_coupling_rank, solve_newton_steps
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch import fixed_draws
from fastelbo.fitting.full_batch.parameterisations.base import (
    ROOT_TWO,
    FamilyParameterisation,
    Iterate,
)
from fastelbo.fitting.full_batch.parameterisations.sparsity_pattern import SparsityPattern
from fastelbo.optimisers.curvature import CurvatureOperator, is_safe_to_factorise


@dataclass(frozen=True)
class SparseOptions:
    max_rank: int = 256
    max_factor_entries: int = 1 << 22
    fallback_rank: int = 16  # if the wide terms need more than the maximum
    max_global_count: int = 8
    subspace_iterations: int = 3
    oversampling_directions: int = 4
    # U hides a direction from the regressions, along which a full update can make B nearly singular.
    low_rank_damping_fraction: float = 0.7
    min_update_gain_nats: float = 0.002


OPTIONS = SparseOptions()


class RankLimitExceeded(Exception):
    """The wide terms have a higher rank than U can hold, and a full-rank fit should take over."""


class SparseScale(NamedTuple):
    """A precision, and noise adjusted so that the draws' covariance is exact on its pattern."""

    precision: Precision
    noise: np.ndarray


class SparseParameterisation(FamilyParameterisation):
    """`moment` has the derivatives for the log residual SDs, by coordinate, then for the log column norms."""

    name = "sparse"
    is_fully_parameterised = False

    def __init__(
        self,
        evaluator: DensityEvaluator,
        rng: np.random.Generator,
        pattern: SparsityPattern,
        allow_dense_fallback: bool = False,
    ) -> None:
        super().__init__(evaluator, rng)
        self.pattern, self.structure, self._allow_dense_fallback = (
            pattern,
            pattern.structure,
            allow_dense_fallback,
        )
        self.has_all_correlations = pattern.exact
        self._max_rank = min(self.dim, OPTIONS.max_rank, OPTIONS.max_factor_entries // self.dim + 1)
        self._set_rank(0)
        # Global latents come first in the order, and are parents to most rows.
        children = np.bincount(self.structure.columns)[self.structure.order[: OPTIONS.max_global_count]]
        self._global_count = 0 if pattern.exact else int(np.cumprod(children > self.dim / 2).sum())
        self._is_global_solve_due = False  # once for each set of draws
        self._evaluated: Iterate | None = None
        self._differences: list[np.ndarray] = []  # the gradient differences there, by chunk

    def _set_rank(self, rank: int) -> None:
        self.rank, self.size = rank, 2 * self.dim + rank
        self.preconditioner_cost = (
            2 * OPTIONS.subspace_iterations * (rank + OPTIONS.oversampling_directions) if rank else 0
        )
        self.min_draw_count = max(
            32, fixed_draws.get_min_uncorrelated_count(max(self.structure.widths.max() + 1, rank))
        )
        self.noise = np.empty((0, self.dim + rank))

    def select_rank(self, loc: np.ndarray, sd: np.ndarray) -> None:
        """Measure U's rank: one wide term may stand for a single sum, or for all rows of a design matrix."""
        if self.pattern.wide_terms and not self.rank:
            curvature = self.evaluator.make_curvature(loc, sd)
            rank = estimate_coupling_rank(curvature, self.rng, sd, self.pattern.wide, self._max_rank)
            rank = min(max(rank, self.pattern.wide_terms), len(self.pattern.wide))
            if rank > self._max_rank:
                if self._allow_dense_fallback:
                    raise RankLimitExceeded
                # The omitted directions dominate the error, so a high rank is not worth its cost.
                rank, self.has_all_correlations = min(OPTIONS.fallback_rank, self._max_rank), False
            self._set_rank(rank)

    def resample_noise(self, scale: SparseScale, count: int) -> SparseScale:
        self.noise = fixed_draws.draw_stratified(count, self.dim + self.rank, self.rng)
        self._is_global_solve_due = self._global_count > 0
        return self._decorrelate_noise(scale.precision)

    def _decorrelate_noise(self, precision: Precision) -> SparseScale:
        noise = decorrelate_noise(self.structure.pattern, precision.values, self.noise.T[: self.dim])
        return SparseScale(
            precision, (np.concatenate([noise, self.noise.T[self.dim :]]) if self.rank else noise).T
        )

    def get_noise(self, scale: SparseScale) -> np.ndarray:
        return scale.noise

    def evaluate(self, loc: np.ndarray, scale: SparseScale) -> Iterate:
        self._differences = []
        self._evaluated = super().evaluate(loc, scale)
        return self._evaluated

    def compute_offsets(self, scale: SparseScale, noise: np.ndarray) -> np.ndarray:
        """`Precision.offsets`, keeping the two products with U that `moment` needs too."""
        update, conditioned = scale.precision.low_rank_update, noise.T
        if self.rank:
            residual = update.compute_residual(noise.T)
            correction = update.axes @ residual
            self._products, conditioned = (residual, correction), noise.T[: self.dim] + correction
        return scale.precision.solve(conditioned).T

    def compute_moment(
        self, scale: SparseScale, noise: np.ndarray, offsets: np.ndarray, differences: np.ndarray
    ) -> np.ndarray:
        """`Precision.pull_back`, summed over each row of B and each column of U."""
        self._differences.append(differences)
        update, whitened = scale.precision.low_rank_update, scale.precision.solve_transposed(differences.T)
        if not self.rank:
            return np.einsum("ij,ij->i", whitened, noise.T)
        along, (residual, correction) = update.axes.T @ whitened, self._products
        whitened -= update.axes @ along
        by_sd = np.einsum("ij,ij->i", whitened, noise.T[: self.dim])
        by_sd += 2 * np.einsum("ij,ij->i", whitened, correction)
        by_column_norm = (update.mixing.T @ along) * (2 * update.mixing.T @ residual - noise.T[self.dim :])
        return np.concatenate([by_sd, by_column_norm.sum(axis=1)])

    def compute_log_determinant(self, scale: SparseScale) -> float:
        return scale.precision.compute_log_determinant()

    def set_preconditioner(self, point: Iterate) -> None:
        self.basis: Precision = point.scale.precision

    def compute_gradient(self, point: Iterate) -> np.ndarray:
        update = point.scale.precision.low_rank_update
        loc = self.basis.low_rank_update.multiply_inverse_sqrt(
            self.basis.solve_transposed(point.loc_gradient[:, None])
        )[:, 0]
        entropy = np.concatenate([1 - np.sum(update.axes**2, axis=1), np.sum(update.mixing**2, axis=0) - 1])
        return np.concatenate([loc, (point.moment + entropy) / ROOT_TWO])

    def apply_step(self, point: Iterate, step: np.ndarray) -> tuple[np.ndarray, SparseScale]:
        loc = (
            point.loc
            + self.basis.solve(self.basis.low_rank_update.multiply_inverse_sqrt(step[: self.dim, None]))[:, 0]
        )
        factors = np.exp(step[self.dim :] / ROOT_TWO)
        return loc, self._multiply_sds(point.scale, factors[self.structure.order], factors[self.dim :])

    def _multiply_sds(
        self, scale: SparseScale, by_row: np.ndarray, column_factors: np.ndarray | float
    ) -> SparseScale:
        values = scale.precision.values / np.repeat(by_row, self.structure.widths)
        return SparseScale(
            Precision(self.structure, values, scale.precision.factor * column_factors), scale.noise
        )

    def _get_odd_gradients(self, point: Iterate) -> np.ndarray:
        """Return the odd part of the gradient at each pair of draws, as (dim, pairs)."""
        if self._evaluated is not point:
            self.evaluate(point.loc, point.scale)
        gradients = np.concatenate(
            [differences.T for differences in self._differences],
            axis=1,
            out=np.empty(self.noise.T[: self.dim].shape),
        )
        gradients /= 2
        return gradients

    def match_curvature(self, point: Iterate, fraction: float) -> SparseScale | None:
        """Move B'B that fraction of the way to the mean curvature."""
        precision, gradients = point.scale.precision, self._get_odd_gradients(point)
        offsets = precision.compute_offsets(point.scale.noise.T)
        damping = fraction * OPTIONS.low_rank_damping_fraction if self.rank else fraction
        gradients *= damping
        if damping < 1:
            root, axes = precision.to_csr(), precision.low_rank_update.axes
            # What lies along U is left to U.
            others = axes @ (axes.T @ precision.solve_transposed(gradients)) if self.rank else 0
            gradients -= root.T @ (others + (1 - damping) * (root @ offsets))
        values, gain = refit_precision_factor(self.structure.pattern, precision.values, offsets, gradients)
        del offsets, gradients
        if fraction == 1:
            self.predicted_scale_gain = gain / damping**2
        if not OPTIONS.min_update_gain_nats < gain < np.inf:
            return None
        return self._decorrelate_noise(Precision(self.structure, values, precision.factor))

    def extrapolate_scale(self, before: SparseScale, after: SparseScale, factor: float) -> SparseScale:
        diagonal, widths = self.structure.diagonal, self.structure.widths
        old, new = before.precision.values, after.precision.values
        growth = np.repeat(new[diagonal] / old[diagonal], widths)
        values = (new + factor * (new - growth * old)) * growth**factor
        return self._decorrelate_noise(Precision(self.structure, values, after.precision.factor))

    def propose_scale(self, point: Iterate) -> SparseScale | None:
        if self.rank:
            return self._solve_low_rank_part(point)
        due, self._is_global_solve_due = self._is_global_solve_due, False
        return self._solve_global_coefficients(point) if due else None

    def _solve_global_coefficients(self, point: Iterate) -> SparseScale:
        """Solve for the regression of all latents on the global ones.

        Where fill was dropped, sweeps converge to it as slowly as backfitting does on crossed effects,
        with gains below the tolerance. The global latents' SDs depend on it.
        """
        structure, precision = self.structure, point.scale.precision
        global_indices = structure.order[: self._global_count]
        gradients = self._get_odd_gradients(point) @ point.scale.noise[:, global_indices] / len(self.noise)
        others = np.ones((self.dim, 1))
        others[global_indices] = 0
        steps = solve_newton_steps(
            self._make_curvature(point),
            gradients,
            lambda steps: precision.solve(others * steps),
            lambda gradients: others * precision.solve_transposed(gradients),
        )
        root = precision.to_csr()
        change = structure.pattern.compute_outer_product(
            root @ steps, np.ascontiguousarray(root[global_indices].toarray().T)
        )
        return self._decorrelate_noise(Precision(structure, precision.values - change, precision.factor))

    def _make_curvature(self, point: Iterate) -> CurvatureOperator:
        return self.evaluator.make_curvature(point.loc, point.scale.precision.diagonal() ** -0.5)

    def _solve_low_rank_part(self, point: Iterate) -> SparseScale | None:
        """Find the best U given B: the top eigenvectors of the residual curvature, by subspace iteration."""
        precision, curvature = point.scale.precision, self._make_curvature(point)
        block = self.rng.standard_normal(
            (self.dim, min(self.dim, self.rank + OPTIONS.oversampling_directions))
        )
        block[:, : self.rank] += 100 * self.dim * precision.low_rank_update.axes
        for _ in range(OPTIONS.subspace_iterations):
            axes = np.linalg.qr(block)[0]
            block = precision.solve_transposed(curvature.multiply(precision.solve(axes).T).T) - axes
            if not is_safe_to_factorise(block):
                return None
        excess, rotation = np.linalg.eigh(axes.T @ block)
        whitened = axes @ (rotation * np.sqrt(np.maximum(excess, 0)))[:, -self.rank :]
        # Eigenvectors come with either sign, and the draws should change as little as they can.
        factor = precision.to_csr().T @ whitened
        factor *= np.where(np.sum(factor * precision.factor, axis=0) < 0, -1, 1)
        return SparseScale(Precision(self.structure, precision.values, factor), point.scale.noise)

    def compute_step_sds(self, scale: SparseScale) -> np.ndarray:
        return 1 / scale.precision.values[self.structure.diagonal]

    def compute_sds(self, scale: SparseScale) -> tuple[np.ndarray, np.ndarray]:
        return np.sqrt(scale.precision.compute_variances()), scale.precision.diagonal() ** -0.5

    def multiply_scale(self, scale: SparseScale, factor: float) -> SparseScale:
        return self._multiply_sds(scale, np.full(self.dim, factor), 1 / factor)

    def make_diagonal_scale(self, sd: np.ndarray) -> SparseScale:
        values = np.zeros(self.structure.pattern.size)
        values[self.structure.diagonal] = 1 / sd[self.structure.order]
        return SparseScale(Precision(self.structure, values, np.zeros((self.dim, self.rank))), self.noise)

    def extract_scale(self, q: Family) -> SparseScale | None:
        structure = self.structure
        if not isinstance(q, SparsePrecision) or bool(q.factor.shape[1]) != bool(self.pattern.wide_terms):
            return None
        if not (np.array_equal(q.indptr, structure.starts) and np.array_equal(q.indices, structure.columns)):
            return None
        self._set_rank(q.factor.shape[1])
        return SparseScale(Precision(structure, q.values, q.factor), self.noise)

    def to_family(self, loc: np.ndarray, scale: SparseScale) -> SparsePrecision:
        structure, precision = self.structure, scale.precision
        return SparsePrecision(loc, precision.values, structure.starts, structure.columns, precision.factor)

    def convert_to_moment(self, q: SparsePrecision, gradient: dict[str, np.ndarray]) -> np.ndarray:
        by_sd = np.empty(self.dim)
        by_sd[self.structure.order] = -np.add.reduceat(gradient["values"] * q.values, q.indptr[:-1])
        return np.concatenate([by_sd, np.sum(gradient["factor"] * q.factor, axis=0)])
