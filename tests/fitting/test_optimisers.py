"""The general numerical routines, against NumPy and SciPy."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

import fastelbo as fe
from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.optimisers.context import OptimisationStopped, Reason, RunContext
from fastelbo.optimisers.curvature import CurvatureOperator, run_lanczos, solve_conjugate_gradients
from fastelbo.optimisers.lbfgs import iterate_lbfgs
from fastelbo.optimisers.line_search import LineSearchOptions, find_step_length
from fastelbo.optimisers.objective import Objective, Trial, estimate_gain


class NegatedRosenbrock(Objective):
    def __init__(self, uses_slopes=False):
        self.uses_slopes = uses_slopes

    def evaluate_step(self, point, gradient, step):
        end, end_gradient = point + step, -optimize.rosen_der(point + step)
        if self.uses_slopes:
            return Trial(end, end_gradient, estimate_gain(step, gradient, end_gradient))
        return Trial(end, end_gradient, optimize.rosen(point) - optimize.rosen(end))


@pytest.mark.parametrize("uses_slopes", [False, True])
def test_lbfgs_finds_the_rosenbrock_optimum(uses_slopes):
    start, options = np.array([-1.2, 1.0]), LineSearchOptions(refines_bracket=True)
    states = iterate_lbfgs(
        NegatedRosenbrock(uses_slopes), start, -optimize.rosen_der(start), LbfgsHistory(2, 10), options
    )
    *_, last = islice(states, 100)
    assert last.point == pytest.approx([1, 1], abs=1e-6)


@settings(max_examples=40)
@given(st.integers(0, 1000), st.floats(-8, 3))
def test_a_step_satisfies_the_weak_wolfe_conditions(seed, log_length):
    point, options = np.random.default_rng(seed).normal(size=4), LineSearchOptions(refines_bracket=True)
    gradient = -optimize.rosen_der(point)
    direction = 10**log_length * gradient
    length, trial = find_step_length(NegatedRosenbrock(), point, gradient, direction, options)
    assert trial.gain > options.armijo_factor * length * gradient @ direction
    assert trial.gradient @ direction < options.curvature_factor * gradient @ direction


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(2, 12))
def test_krylov_methods_match_dense_linear_algebra(seed, dim):
    rng = np.random.default_rng(seed)
    root, targets = rng.normal(size=(dim, 2 * dim)), rng.normal(size=(3, dim))
    matrix = root @ root.T
    curvature = CurvatureOperator(lambda vectors: vectors @ matrix)
    with np.errstate(invalid="ignore"):
        solutions = solve_conjugate_gradients(curvature, targets, 100, 1e-10)
    assert solutions == pytest.approx(np.linalg.solve(matrix, targets.T).T, abs=1e-7)
    projected = run_lanczos(curvature, targets[0], dim, rng)[1]
    assert np.linalg.eigvalsh(projected) == pytest.approx(np.linalg.eigvalsh(matrix))


@pytest.mark.parametrize("centre", [0.0, 1e13])
def test_curvature_is_accurate_where_differences_would_round_away(centre):
    model = fe.from_log_density(lambda z: -np.sum(np.cosh(z - centre) * np.array([2.0, 3.0])), 2)
    curvature = DensityEvaluator(model, RunContext()).make_curvature(np.full(2, centre), np.ones(2))
    assert curvature.multiply(np.eye(2)) == pytest.approx(np.diag([2, 3]), abs=1e-5)


def test_a_child_context_handles_only_its_own_budget():
    parent = RunContext(max_gradients=10)
    child = parent.with_budget(max_gradients=4)
    child.spend(3)
    assert child.run(lambda: child.spend(2)).reason is Reason.MAX_GRADIENTS
    parent.spend(7)
    with pytest.raises(OptimisationStopped, match="budget of 10 gradients"):
        child.run(lambda: child.spend(1))
    assert (parent.gradient_count, child.gradient_count) == (10, 3)
