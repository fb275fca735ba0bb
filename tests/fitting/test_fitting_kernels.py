"""The optimiser's building blocks, against dense linear algebra."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import fastelbo as fe
from fastelbo._native.antithetic_pairs import evaluate_pairs
from fastelbo._native.lbfgs import LbfgsHistory
from fastelbo._native.reductions import compute_max_abs, find_best_finite
from fastelbo._native.regressions import decorrelate_noise, refit_precision_factor
from fastelbo.approximations.gaussian.precision import Precision
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch import fixed_draws
from fastelbo.fitting.full_batch.parameterisations import sparsity_pattern
from fastelbo.fitting.full_batch.parameterisations.fullrank import FullRankParameterisation
from fastelbo.fitting.full_batch.parameterisations.lowrank import (
    LowRankParameterisation,
    SmallLowRankParameterisation,
)
from fastelbo.fitting.full_batch.parameterisations.meanfield import MeanFieldParameterisation
from fastelbo.fitting.full_batch.parameterisations.sparse import SparseParameterisation
from fastelbo.optimisers.context import RunContext


def evaluate_quartic(z):
    total = z.sum(axis=1, keepdims=True)
    return -0.1 * np.sum(z**4, axis=1) - total[:, 0] ** 2, -0.4 * z**3 - 2 * total


def draw_random_terms(dim, rng):
    return sparse.csr_array(rng.normal(size=(dim, dim)) * (rng.random((dim, dim)) < 2 / dim))


def get_pattern_mask(structure):
    fixed_index = np.zeros((structure.dim, structure.dim), bool)
    fixed_index[np.repeat(structure.order, structure.widths), structure.columns] = True
    return fixed_index | fixed_index.T


@pytest.mark.parametrize(("count", "dim"), [(8, 1), (16, 300), (1024, 40)])
def test_each_coordinate_of_the_draws_has_exact_moments(count, dim):
    half = fixed_draws.draw_stratified(count, dim, np.random.default_rng(0))
    assert half.shape == (count // 2, dim)
    assert_allclose(np.mean(half**2, axis=0), 1)
    assert_allclose(np.mean(half**4, axis=0), 3)


def test_the_draws_integrate_better_than_random_ones():
    rng, weights = np.random.default_rng(0), np.full(3, 0.5)
    estimates = [np.mean(np.cos(fixed_draws.draw_stratified(2048, 3, rng) @ weights)) for _ in range(20)]
    random_error = np.std(np.cos(rng.normal(size=(10_000, 3)) @ weights)) / np.sqrt(1024)
    assert np.sqrt(np.mean((estimates - np.exp(-0.375)) ** 2)) < random_error / 3


def test_uncorrelated_draws_have_an_exact_covariance():
    half = fixed_draws.draw_uncorrelated(16, 7, np.random.default_rng(0))
    assert_allclose(half.T @ half / 8, np.eye(7), atol=1e-8)


def test_lbfgs_history_matches_the_dense_bfgs_update():
    rng, memory, pairs = np.random.default_rng(0), LbfgsHistory(11, 3), []
    for step in rng.normal(size=(5, 11)):
        pairs.append((step, np.arange(1.0, 12) * step))
        memory.add_pair(*pairs[-1])
        memory.add_pair(step, -step)  # curves the wrong way, so it is ignored
    step, fall = pairs[-1]
    inverse = np.eye(11) * (step @ fall) / (fall @ fall)
    for step, fall in pairs[-3:]:
        projection = np.eye(11) - np.outer(step, fall) / (step @ fall)
        inverse = projection @ inverse @ projection.T + np.outer(step, step) / (step @ fall)
    gradient = rng.normal(size=11)
    assert_allclose(memory.compute_direction(gradient), inverse @ gradient)


@pytest.mark.parametrize("pairs", [1, 5, 700])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("traced", [False, True])
def test_pairs_match_plain_evaluation(pairs, order, traced):
    rng = np.random.default_rng(0)
    if traced:
        model = fe.from_log_density(lambda z: -0.1 * np.sum(z**4) - z.sum() ** 2, 3)
    else:
        model = fe.from_gradient(evaluate_quartic, 3, batched=True)
    loc, offsets = rng.normal(size=3), np.asarray(rng.normal(size=(pairs, 3)), order=order)
    value, gradient, differences = evaluate_pairs(model._target(True, False), loc, offsets, None)
    up, down = evaluate_quartic(loc + offsets), evaluate_quartic(loc - offsets)
    assert_allclose(value, np.sum(up[0] + down[0]))
    assert_allclose(gradient, np.sum(up[1] + down[1], axis=0))
    assert_allclose(differences, up[1] - down[1])


@given(st.integers(2, 25), st.integers(0, 1000))
@settings(max_examples=40)
def test_one_sweep_recovers_a_sparse_precision(dim, seed):
    rng = np.random.default_rng(seed)
    terms = draw_random_terms(dim, rng)
    truth = (terms.T @ terms).toarray() + np.eye(dim)
    structure, exact, *_ = sparsity_pattern.compute_sparsity_pattern(terms.astype(bool))
    assert exact
    values = 0.3 * rng.normal(size=structure.pattern.size)
    values[structure.diagonal] = 1
    old = Precision(structure, values, np.zeros((dim, 0)))
    z = old.solve(decorrelate_noise(structure.pattern, values, rng.normal(size=(dim, 64))))
    fixed_index, covariance = (
        get_pattern_mask(structure),
        np.linalg.inv((old.to_csr().T @ old.to_csr()).toarray()),
    )
    assert_allclose((z @ z.T / 64)[fixed_index], covariance[fixed_index], atol=1e-9)
    root = Precision(
        structure, refit_precision_factor(structure.pattern, values, z, -truth @ z)[0], old.factor
    ).to_csr()
    assert_allclose((root.T @ root).toarray(), truth, atol=1e-8)


def test_the_order_keeps_a_hierarchy_and_a_chain_free_of_fill():
    groups = 3000
    hierarchy = sparse.hstack([sparse.eye_array(groups), np.ones((groups, 2))], format="csr")
    assert (
        sparsity_pattern.compute_sparsity_pattern(
            sparse.csr_array(hierarchy, dtype=bool)
        ).structure.pattern.size
        == 3 * groups + 3
    )
    chain = sparse.diags_array([1.0, 1.0], offsets=[0, 1], shape=(groups - 1, groups), format="csr")
    shuffled = chain[:, np.random.default_rng(0).permutation(groups)].astype(bool)
    assert sparsity_pattern.compute_sparsity_pattern(shuffled).structure.pattern.size == 2 * groups - 1


def test_a_capped_pattern_still_gives_exact_variances(monkeypatch):
    monkeypatch.setattr(sparsity_pattern, "_MAX_NOISE_ELEMENTS", 1)
    rng = np.random.default_rng(0)
    structure, exact, *_ = sparsity_pattern.compute_sparsity_pattern(
        sparse.csr_array(rng.random((200, 60)) < 0.05)
    )
    assert not exact
    assert structure.widths.max() <= 5
    precision = Precision(structure, rng.uniform(0.5, 1, structure.pattern.size), np.zeros((60, 0)))
    assert_allclose(
        precision.compute_variances(), np.sum(np.linalg.inv(precision.to_csr().toarray()) ** 2, axis=1)
    )


@pytest.mark.parametrize("kind", ["meanfield", "fullrank", "lowrank", "small lowrank", "sparse"])
def test_a_parameterisation_gradient_matches_finite_differences(kind):
    rng, evaluator = (
        np.random.default_rng(0),
        DensityEvaluator(fe.from_gradient(evaluate_quartic, 8, batched=True), RunContext()),
    )
    pattern = sparsity_pattern.compute_sparsity_pattern(draw_random_terms(8, rng).astype(bool))._replace(
        wide=np.arange(8), wide_terms=2
    )
    parameterisation = {
        "meanfield": MeanFieldParameterisation(evaluator, rng),
        "fullrank": FullRankParameterisation(evaluator, rng),
        "lowrank": LowRankParameterisation(evaluator, rng, 2),
        "small lowrank": SmallLowRankParameterisation(evaluator, rng, 2),
        "sparse": SparseParameterisation(evaluator, rng, pattern),
    }[kind]
    parameterisation.select_rank(np.ones(8), np.ones(8))
    point = parameterisation.evaluate(
        rng.normal(size=8),
        parameterisation.resample_noise(parameterisation.make_diagonal_scale(np.ones(8)), 64),
    )
    for change in (parameterisation.propose_scale, lambda point: parameterisation.match_curvature(point, 1)):
        if (scale := change(point)) is not None:
            point = parameterisation.evaluate(point.loc, scale)
    parameterisation.set_preconditioner(point)
    step = rng.normal(size=parameterisation.size)
    up, down = (
        parameterisation.evaluate(*parameterisation.apply_step(point, h * step)).value for h in (1e-6, -1e-6)
    )
    assert_allclose(parameterisation.compute_gradient(point) @ step, (up - down) / 2e-6, rtol=1e-5)


@given(st.integers(0, 1000))
@settings(max_examples=40)
def test_reductions_match_numpy(seed):
    rng = np.random.default_rng(seed)
    table = rng.choice([-3, -1, 0, 2, 2.5, np.inf, -np.inf, np.nan], (4, 3), p=[0.14] * 5 + [0.1] * 3)
    values, gradients = table[:, 0], table[:, 1:]
    assert_allclose(compute_max_abs(values, 1), np.abs(values[1:]).max())
    usable = np.isfinite(table).all(axis=1)
    expected = np.where(usable, values, -np.inf).argmax() if usable.any() else None
    assert find_best_finite(values, gradients) == expected
