import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from refinement_cases import make_batched_density
from scipy import signal, stats

import fastelbo as fe
from fastelbo._native.hamiltonian import Transitions
from fastelbo.refinement.annealing import solve_acceptance_ratio
from fastelbo.refinement.hmc.convergence_diagnostics import compute_chain_diagnostics
from fastelbo.refinement.hmc.coordinates import make_coordinates


def make_random_q(kind, dim, rng):
    loc, scale, factor = rng.normal(size=dim), rng.uniform(0.5, 2, dim), rng.normal(size=(dim, min(dim, 2)))
    lower = np.tril(rng.normal(size=(dim, dim)), -1) / dim + np.diag(scale)
    if kind == "sparse":
        rows, columns = np.nonzero(lower * (np.eye(dim) + (rng.random((dim, dim)) < 0.4)))
        starts = np.searchsorted(rows, np.arange(dim + 1))
        return fe.SparsePrecision(loc, lower[rows, columns], starts, columns, factor)
    families = fe.MeanField(loc, scale), fe.FullRank(loc, lower), fe.LowRank(loc, scale, factor)
    return families[["meanfield", "fullrank", "lowrank"].index(kind)]


def run_transitions(model, q, u, betas, step, duration):
    whitening = make_coordinates(q).whitening
    moves = Transitions(model._target(True, False), whitening, u, betas, step, duration, 1, 1, True)
    assert moves.compute(None, 60)
    return moves


@settings(max_examples=40)
@given(
    st.sampled_from(["meanfield", "fullrank", "lowrank", "sparse"]), st.integers(1, 20), st.integers(0, 99)
)
def test_coordinates_make_q_standard_and_pull_gradients_back(kind, dim, seed):
    rng = np.random.default_rng(seed)
    q, u = make_random_q(kind, dim, rng), rng.normal(size=(11, dim))
    coordinates = make_coordinates(q)
    assert q.log_prob(coordinates.whitening(u)) == pytest.approx(coordinates.log_peak - 0.5 * (u**2).sum(1))

    matrix = (coordinates.whitening(np.eye(dim)) - q.mean).T
    moves = run_transitions(
        make_batched_density(lambda z: (-0.5 * (z**2).sum(axis=1), -z), dim), q, u, np.ones(1), 0.1, 0.2
    )
    assert moves.gradients[0] == pytest.approx(-coordinates.whitening(u) @ matrix, abs=1e-9)


def test_new_coordinates_are_exact_for_a_gaussian_that_the_draws_do_not_follow():
    rng = np.random.default_rng(0)
    covariance = np.array([[0.5, 0.3], [0.3, 0.4]])
    u = rng.uniform(-3, 3, (100_000, 2))
    coordinates, change = make_coordinates(fe.FullRank([0, 0], np.eye(2))).adapt(
        u, -u @ np.linalg.inv(covariance)
    )
    assert coordinates.lower @ coordinates.lower.T == pytest.approx(covariance, rel=0.01)
    assert coordinates.whitening(change(u[:5])) == pytest.approx(u[:5])


def test_exact_draws_of_a_funnel_stay_exact_with_a_step_that_needs_halving():
    def funnel(z):
        return -(z[0] ** 2) / 8 - z[0] - 0.5 * (z[1] * np.exp(-z[0])) ** 2

    rng = np.random.default_rng(0)
    v = 2 * rng.normal(size=20_003)
    u = np.column_stack([v, np.exp(v) * rng.normal(size=len(v))])
    moves = run_transitions(
        fe.from_log_density(funnel, 2), fe.MeanField([0, 0], [1, 1]), u, np.ones(8), 1.0, 2.0
    )
    assert np.mean(u[v < -3, 0] != v[v < -3]) > 0.9  # where a step of 1 is twenty times too long
    assert moves.divergences.sum() < 0.001 * 8 * len(u)
    assert stats.kstest(u[:, 0] / 2, "norm").pvalue > 0.01
    assert stats.kstest(u[:, 1] * np.exp(-u[:, 0]), "norm").pvalue > 0.01


def test_a_tempered_move_keeps_the_geometric_mixture():
    model = make_batched_density(lambda z: (-4.5 * (z[:, 0] - 2) ** 2, -9 * (z - 2)), 1)
    u = np.zeros((2000, 1))
    run_transitions(model, fe.MeanField([0], [1]), u, np.full(12, 0.375), 0.3, 0.8)
    assert stats.kstest(u[:, 0], stats.norm(6.75 / 4, 0.5).cdf).pvalue > 0.01


def test_chains_where_there_is_no_density_do_not_move():
    model = make_batched_density(
        lambda z: (np.where(z[:, 0] > 0, -z[:, 0], -np.inf), np.where(z > 0, -1, np.nan)), 1
    )
    u = np.array([[-1.0], [1.0]])
    moves = run_transitions(model, fe.MeanField([0], [1]), u, np.ones(50), 0.5, 1.0)
    assert u[0, 0] == -1 and np.all(moves.log_ratios[:, 0] == -np.inf)
    assert np.all(moves.positions[:, 1] > 0) and moves.boundary_hits[1] > 0 and moves.divergences.sum() == 0


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.9])
def test_effective_size_of_an_autoregression(correlation):
    draws = signal.lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=(4100, 8, 3)), axis=0)
    rhat, ess = compute_chain_diagnostics(np.exp(draws[100:]))
    assert ess == pytest.approx(32_000 * (1 - correlation) / (1 + correlation), rel=0.15)
    assert np.all(rhat < 1.01)


def test_rhat_sees_a_shifted_a_wider_a_drifting_and_a_stuck_chain():
    draws = np.random.default_rng(0).normal(size=(1000, 4, 6))
    draws[:, 0, 1] += 1
    draws[:, 0, 2] *= 3
    draws[:, :, 3] += np.linspace(-1, 1, 1000)[:, None]
    draws[:, 0, 4] = 0
    draws[:, :, 5] = 0
    rhat, ess = compute_chain_diagnostics(draws)
    assert rhat[0] < 1.01 and np.all(rhat[1:] > 1.05) and np.all(ess[1:] < 200)


def test_acceptance_ratio_covers_the_truth_where_mean_weights_fail():
    # Work that is N(-s^2 / 2, s) one way and N(s^2 / 2, s) the other has a free energy of 0.
    rng = np.random.default_rng(0)
    found = [solve_acceptance_ratio(rng.normal(-8, 4, 1024), rng.normal(8, 4, (64, 16))) for _ in range(200)]
    assert 0.9 <= np.mean([abs(x.log_evidence.value) < 2 * x.log_evidence.stderr for x in found]) < 0.995
    assert solve_acceptance_ratio(rng.normal(-200, 20, 1024), rng.normal(200, 20, (64, 16))).overlap < 1
