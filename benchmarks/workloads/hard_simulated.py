"""Simulated arguments for each function of hard_models.py."""

import numpy as np
from scipy.integrate import solve_ivp

from .simulated import simulate_eight_schools


def simulate_scores(group_count=50, row_count=5000):
    rng = np.random.RandomState(10)
    group = np.sort(np.r_[np.arange(group_count), rng.randint(group_count, size=row_count)])
    return (
        group,
        group_count,
        500 + 40 * rng.standard_normal(group_count)[group] + 10 * rng.standard_normal(len(group)),
    )


def simulate_returns(length=500):
    rng = np.random.RandomState(11)
    log_variance = [rng.standard_normal()]
    for _ in range(length - 1):
        log_variance.append(0.98 * log_variance[-1] + 0.2 * rng.standard_normal())
    return (np.exp(np.array(log_variance) / 2) * rng.standard_normal(length),)


def simulate_growth():
    rng = np.random.RandomState(12)
    stage = np.repeat([0, 1], 20)
    initial_weight, heat = np.where(stage, 590.0, 30.0), rng.uniform(40, 2000, 40)
    mean = (initial_weight ** (1 / 3) + np.array([0.2, 0.14])[stage] * heat / 100) ** 3
    return initial_weight, heat, stage, mean * np.exp(0.05 * rng.standard_normal(40))


def simulate_sparse_regression():
    rng = np.random.RandomState(13)
    X = rng.standard_normal((100, 30))
    return X, X[:, :4] @ [2.0, -1.0, 0.5, 0.25] + rng.standard_normal(100)


def simulate_populations():
    times = 0.1 * np.arange(1, 101)
    path = solve_ivp(
        lambda _, s: [s[0] * (1.5 - s[1]), s[1] * (s[0] - 3)],
        (0, 10),
        [1, 1],
        t_eval=times,
        rtol=1e-10,
        atol=1e-12,
    )
    return (np.round(path.y.T, 5) + 0.5 * np.random.RandomState(14).standard_normal((100, 2)),)


def simulate_trend(length=192):
    rng = np.random.RandomState(15)
    level = 7.4 + np.cumsum(
        np.cumsum(0.002 * rng.standard_normal(length)) + 0.1 * rng.standard_normal(length)
    )
    return (level + 0.05 * rng.standard_normal(length),)


SIMULATORS = {
    "centred_schools": simulate_eight_schools,
    "noncentred_scores": simulate_scores,
    "centred_volatility": simulate_returns,
    "growth": simulate_growth,
    "sparse_regression": simulate_sparse_regression,
    "predator_prey": simulate_populations,
    "local_trend": simulate_trend,
}
