"""The rewrites for speed must keep the value, its precision and the cost of a build on any data."""

import math
import tracemalloc

import numpy as np
import pytest
from random_rows import DIM, make_random_density
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo.graph.gradient import build_gradient
from fastelbo.graph.rewrites.pipeline import optimise_graph
from fastelbo.graph.traversal import Interpreter, sort_topologically

rng = np.random.default_rng(0)
GROUP, NOISE, POSITIVE = rng.integers(2, size=500), rng.normal(size=500), rng.gamma(2, 0.5, 500)


def make_matrix_stack():
    return np.broadcast_to(np.tril(np.eye(3) + 0.5), (5, 3, 3))


def evaluate_optimised(model, z):
    """The value and the gradient that a kernel would compute, without the wait for its compilation."""
    value = optimise_graph(model.graph)
    return Interpreter(model.latents, [value, *build_gradient(value, model.latents)])(np.array([z], float))


def assert_unchanged(log_density, z, tolerance=1e-12):
    model = fe.from_log_density(log_density, len(z))
    for actual, expected in zip(
        evaluate_optimised(model, z), reference.log_density_and_grad(model, [z]), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * (1 + np.abs(expected).max()))


def test_random_densities_are_unchanged():
    for seed in range(200):
        assert_unchanged(make_random_density(seed), np.random.default_rng(seed).normal(size=DIM), 1e-10)


@pytest.mark.parametrize(
    "log_density",
    [
        lambda z: special.logsumexp(np.broadcast_to(z, (9, 3)), axis=1).sum(),
        lambda z: np.linalg.solve(make_matrix_stack(), z[:, None]).sum(),
        lambda z: dist.MultivariateNormal(z, scale_tril=make_matrix_stack()).log_prob(np.ones(3)).sum(),
    ],
)
def test_broadcast_rows_all_count(log_density):
    assert_unchanged(log_density, [0.3, -1.0, 2.0])


def test_rows_that_differ_in_the_sign_of_zero_stay_apart():
    north = np.r_[np.zeros(40), -np.zeros(60)]
    model = fe.from_log_density(lambda z: np.arctan2(north, -np.exp(z[0])).sum(), dim=1)
    assert model.log_density([0.0]) == pytest.approx(-20 * np.pi)


OUTER_BROADCASTS = {
    "square": lambda a, x: -((a * x[:, None] - x) ** 2),
    "slow function": lambda a, x: np.sin(a * x[:, None] * x),
    "latent row": lambda a, x: np.abs((a * x)[:, None] - np.exp(a * x)),
    "outer product": lambda a, x: np.tanh(np.outer(a * x, x)),
    "matrix product": lambda a, x: (a * x[:, None] * np.ones(2)) @ np.stack([x, x]),
    "explicit broadcast": lambda a, x: np.sin(np.broadcast_to(a * x, (len(x), len(x))).cumsum(axis=0)),
}


@pytest.mark.parametrize("name", OUTER_BROADCASTS)
def test_a_column_against_a_row_is_refused_or_takes_little_memory(name):
    def model(x):
        fe.factor("pairs", OUTER_BROADCASTS[name](fe.sample("a", dist.Normal(0, 1)), x))

    with pytest.raises(fe.LimitError, match=r"40,000,000,000 elements.*broadcasts against a row"):
        fe.Model(model, np.arange(200_000.0))
    within_limit = fe.Model(model, np.arange(8_000.0))
    tracemalloc.start()
    try:
        within_limit.source()
        assert tracemalloc.get_traced_memory()[1] < 25e6
    finally:
        tracemalloc.stop()


def test_the_sparsity_pattern_of_all_pairs_takes_little_memory():
    model = fe.from_log_density(lambda z: np.sum(np.cos(z[:, None] - z)), 8000)
    model.find_interactions()  # imports SciPy's sparse arrays
    tracemalloc.start()
    try:
        assert model.find_interactions().sum(axis=1).max() == 8000
        assert tracemalloc.get_traced_memory()[1] < 25e6
    finally:
        tracemalloc.stop()


def test_one_narrow_group_keeps_its_precision():
    y = 1 + NOISE * np.where(GROUP, 1, 1e-11)
    assert_unchanged(lambda z: -np.sum(z[2:][GROUP] * (y - z[:2][GROUP]) ** 2), [1, 1, 1e22, 1])
    y = np.where(GROUP, POSITIVE, 1 + 1e-6 * NOISE)
    assert_unchanged(lambda z: dist.Gamma(z[GROUP], z[GROUP]).log_prob(y).sum(), [1e12, 2])


def test_small_groups_that_are_narrow_by_chance_are_still_averaged():
    group, y = np.arange(6000) // 2, np.exp(np.random.default_rng(1).normal(size=6000))
    model = fe.from_log_density(lambda z: dist.Exponential(np.exp(z[group])).log_prob(y).sum(), 3000)
    assert max(node.size for node in sort_topologically([optimise_graph(model.graph)])) == 3000


def test_an_outlier_in_the_first_row_loses_no_precision():
    y, group = np.r_[1e15, np.tile(POSITIVE, 100)], np.r_[0, np.tile(GROUP, 100)]
    _, gradients = evaluate_optimised(fe.from_log_density(lambda z: np.sum(z[group] * y), 2), [0.3, 0.2])
    assert gradients[0, 0] == pytest.approx(math.fsum(y[group == 0]), rel=1e-13)


def test_huge_counts_with_exposures_keep_their_precision():
    y = np.random.default_rng(2).poisson(1e12 * POSITIVE)
    assert_unchanged(
        lambda z: dist.Poisson(POSITIVE * np.exp(z[GROUP])).log_prob(y).sum(), np.log([1e12, 1e12])
    )


def test_positive_data_stay_positive_beside_a_square():
    def log_density(z):
        mean = z[:2][GROUP]
        return np.sum(special.xlogy(POSITIVE**4, mean) - z[2:][GROUP] * (NOISE - mean) ** 2)

    assert evaluate_optimised(fe.from_log_density(log_density, 4), [0, 1, 1, 1])[0] == -np.inf
    assert_unchanged(log_density, [0.5, 1, 2, 3])


def test_a_badly_conditioned_solve_keeps_its_precision():
    x = np.linspace(0, 1, 60)
    K = np.exp(-((x[:, None] - x) ** 2) / 0.2) + 1e-9 * np.eye(60)
    z = K @ np.sin(3 * x)
    model = fe.from_log_density(lambda z: z @ np.linalg.solve(K, z), 60)
    assert evaluate_optimised(model, z)[0] == pytest.approx(z @ np.sin(3 * x), rel=1e-12)
    factor = np.linalg.cholesky(K)
    assert_unchanged(
        lambda z: dist.MultivariateNormal(np.zeros(60), scale_tril=factor).log_prob(z), np.sin(3 * x), 1e-8
    )


def test_a_badly_conditioned_solve_may_need_pivots():
    matrices = np.random.default_rng(3).normal(size=(2, 4, 4))
    matrices[0, 0] = matrices[0, 1] + 1e-7 * matrices[0, 0]
    assert_unchanged(lambda z: np.linalg.solve(matrices, z[:, None]).sum(), [1, 2, 3, 4], 1e-7)


def test_a_loop_of_conditionals_does_not_multiply_the_work():
    seen = np.random.default_rng(4).random((12, 500)) < 0.7

    def log_density(z):
        total = 0.0
        for item in range(12):
            total = np.where(seen[item], total + np.sin(z[item] * NOISE), total)
        return total.sum()

    graph = fe.from_log_density(log_density, 12).graph
    assert len(sort_topologically([optimise_graph(graph)])) < 2 * len(sort_topologically([graph]))


def multivariate_regression_density(z):
    X, Y = np.random.default_rng(5).normal(size=(2, 4000, 40))
    return dist.Normal(X @ z.reshape(40, 40), 2.0).log_prob(Y).sum()


def select_density(z):
    kind, x = np.arange(10_000) % 50, np.tile(NOISE, 20)
    return np.select([kind == k for k in range(50)], [np.sin(z[k] * x) for k in range(50)]).sum()


@pytest.mark.parametrize("log_density", [multivariate_regression_density, select_density])
def test_rewriting_takes_memory_in_proportion_to_the_data(log_density):
    graph = fe.from_log_density(log_density, 1600).graph
    tracemalloc.start()
    try:
        optimise_graph(graph)
        assert tracemalloc.get_traced_memory()[1] < 25e6
    finally:
        tracemalloc.stop()
    assert_unchanged(log_density, np.linspace(-1, 1, 1600))


@pytest.mark.parametrize("n", [60, 150])
def test_many_vectors_keep_their_precision_under_a_nearly_singular_covariance(n):
    x = np.linspace(0, 1, n)
    factor = np.linalg.cholesky(np.exp(-((x[:, None] - x) ** 2) / 0.2) + 1e-9 * np.eye(n))
    white = np.random.default_rng(0).normal(size=(500, n))
    expected = -0.5 * (white**2 + np.log(2 * np.pi)).sum(1) - np.log(np.diag(factor)).sum()
    actual = dist.MultivariateNormal(np.zeros(n), scale_tril=factor).log_prob(white @ factor.T)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-8)
