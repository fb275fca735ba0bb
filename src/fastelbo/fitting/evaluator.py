"""The full-batch optimiser's access to a density: counted evaluations, and the best q so far."""

import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from fastelbo._native.antithetic_pairs import evaluate_pairs
from fastelbo._native.bounds import estimate_renyi_bound
from fastelbo._native.elbo import estimate_elbo_on_target
from fastelbo._native.estimate import Estimate
from fastelbo._native.target import Target
from fastelbo.approximations.gaussian import Family
from fastelbo.errors import ModelError
from fastelbo.model import Density, Model
from fastelbo.model.coordinates import split_by_site
from fastelbo.optimisers.context import RunContext
from fastelbo.optimisers.curvature import CurvatureOperator

if TYPE_CHECKING:
    from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation, Iterate

# What a user's function may raise at a point outside its domain: from overflow, a solver or a lookup.
_DOMAIN_ERRORS = (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError, Warning)
_IGNORE_FILTER = ("ignore", None, Warning, None, 0)
_DIFFERENCE_STEP_SDS = 1e-3
# A difference over less than this fraction of a coordinate's magnitude keeps under four digits.
_MIN_RELATIVE_STEP = 1e-12


class DensityEvaluator:
    """Evaluates `model` within the budgets of `context`. Results may be NaN. `best` holds the best q."""

    def __init__(self, model: Density, context: RunContext, threads: int | None = None) -> None:
        self.model, self.context, self.threads = model, context, threads
        self.best: tuple[FamilyParameterisation, Iterate] | None = None
        self._non_finite_pairs: tuple[np.ndarray, np.ndarray] | None = None
        self._in_trial = False
        self.is_for_proposal = False  # whether a correction follows, which needs only an approximate q

    @cached_property
    def _target(self) -> Target:
        with self.context.pause_clock():
            return self.model._target(True, False)

    def set_model(self, model: Density) -> None:
        """Switch to a density with the same coordinates, and forget the best q."""
        self.model, self.best = model, None
        vars(self).pop("_target", None)

    def evaluate(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log densities and gradients at the rows of `z`."""
        target = self._target
        self.context.spend(len(z))
        with self._tolerate_errors():
            values, gradients = target(z, threads=self.threads)
            assert gradients is not None
            return values, gradients
        if len(z) <= 1:
            return np.full(len(z), np.nan), np.full(z.shape, np.nan)
        values, gradients = map(np.concatenate, zip(*map(self.evaluate, z[:, None]), strict=True))
        return values, gradients

    def evaluate_remote(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate at points that may be far from q."""
        with self.trial_scope():
            return self.evaluate(z)

    def _tolerate_errors(self) -> AbstractContextManager[None]:
        """An opaque function need only work near q, so during a trial its errors count as NaN."""
        is_opaque_trial = self._in_trial and not isinstance(self.model, Model)
        return _suppress_user_errors() if is_opaque_trial else nullcontext()

    def evaluate_pairs(self, loc: np.ndarray, offsets: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Evaluate at the antithetic pairs `loc + offsets` and `loc - offsets`.

        Returns the sum of the values, which is NaN unless everything is finite, the sum of the gradients,
        and each pair's gradient difference.
        """
        target, result = self._target, None
        self.context.spend(2 * len(offsets))
        with self._tolerate_errors():
            result = evaluate_pairs(target, loc, offsets, self.threads)
        if result is None:
            result = math.nan, np.full(loc.shape, np.nan), np.full(offsets.shape, np.nan)
        if math.isnan(result[0]):
            self._non_finite_pairs = loc, offsets
        return result

    def make_secant_curvature(self, loc: np.ndarray, step: float = 1.0) -> CurvatureOperator:
        """Return the curvature averaged over `step` times each vector, to either side of `loc`."""
        return CurvatureOperator.from_differences(lambda x: 0.5 * self.evaluate_pairs(loc, x)[2], step)

    def make_curvature(self, loc: np.ndarray, sd: np.ndarray) -> CurvatureOperator:
        """Return the curvature at `loc`, for vectors of about the size of `sd`.

        Exact Hessian-vector products need a further compilation, so central differences replace them
        wherever rounding allows.
        """
        if (_DIFFERENCE_STEP_SDS * sd > _MIN_RELATIVE_STEP * np.abs(loc)).all():
            return self.make_secant_curvature(loc, _DIFFERENCE_STEP_SDS)

        def multiply_exactly(vectors: np.ndarray) -> np.ndarray:
            self.context.spend(2 * len(vectors))
            points = np.broadcast_to(loc, vectors.shape)
            return -self.model._multiply_hessian(points, vectors, threads=self.threads)

        return CurvatureOperator(multiply_exactly)

    def estimate_elbo(self, q: Family, draw_count: int, seed: int) -> Estimate:
        """Estimate the ELBO from independent draws."""
        self.context.spend(draw_count)
        return estimate_elbo_on_target(
            self._target, q, gradient=False, draws=draw_count, seed=seed, threads=self.threads
        )[0]

    def evaluate_bound(
        self, q: Family, k: int, alpha: float, draw_count: int, seed: int
    ) -> tuple[float, dict[str, np.ndarray]]:
        """Return a Rényi bound and its gradient by parameter of q, from independent draws."""
        self.context.spend(draw_count)
        estimate, gradient = estimate_renyi_bound(
            self._target, q, k, alpha, True, draw_count, seed, None, self.threads
        )
        return estimate.value, vars(gradient)

    def compute_latent_values(self, z: np.ndarray) -> dict[str, np.ndarray]:
        """Return the latents' constrained values at one point; none if the model rejects it, as Stan can."""
        try:
            values = self.model._compute_site_values(z[None], 0, list(self.model.site_shapes))
        except ModelError:
            return {}
        return {name: value[0] for name, value in values.items()}

    def compute_coordinate_values(self, z: np.ndarray) -> np.ndarray:
        """Return each coordinate's constrained value; NaN where it has none of its own, as in a simplex."""
        result = np.full(len(z), np.nan)
        parts = split_by_site(self.model, result)
        for name, value in self.compute_latent_values(z).items():
            if value.shape == parts[name].shape:
                parts[name][...] = value
        return result

    def explain_non_finite(self) -> str:
        """Return the model's diagnosis of the most recent non-finite draw, if any."""
        if self._non_finite_pairs is None:
            return ""
        loc, offsets = self._non_finite_pairs
        z = np.concatenate([loc + offsets, loc - offsets])
        values, gradients = self.evaluate(z)
        draw = z[np.isfinite(values + gradients.sum(axis=1)).argmin()]
        return self.model._explain_non_finite(draw) if np.isfinite(draw).all() else ""

    def accept_step(self, parameterisation: FamilyParameterisation, point: Iterate) -> None:
        """Record `point` as the best q, except during a trial, and report progress."""
        if not self._in_trial:
            self.best = parameterisation, point
        self.report_progress()

    def report_progress(self) -> None:
        """Report the best q, which lets the callback stop the fit."""
        if self.best is not None:
            parameterisation, point = self.best
            self.context.report(point.value, lambda: parameterisation.to_family(point.loc, point.scale))

    @contextmanager
    def trial_scope(self) -> Iterator[None]:
        """Run steps that must not replace the best q, such as those from another start."""
        was_in_trial, self._in_trial = self._in_trial, True
        try:
            yield
        finally:
            self._in_trial = was_in_trial


@contextmanager
def _suppress_user_errors() -> Iterator[None]:
    """Suppress domain errors and warnings."""
    # With two threads fitting, `catch_warnings` could leave warnings ignored permanently.
    filters = cast(list[object], warnings.filters)
    filters.insert(0, _IGNORE_FILTER)
    try:
        with suppress(*_DOMAIN_ERRORS):
            yield
    finally:
        with suppress(ValueError):
            filters.remove(_IGNORE_FILTER)
