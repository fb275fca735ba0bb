"""Every row of the table, against mpmath and SciPy."""

import functools

import numpy as np
import pytest
from distribution_harness import (
    compute_directional_derivatives,
    evaluate_exact,
    evaluate_traced,
    list_differentiable_indices,
    make_direction,
)
from distribution_table import CENSORED, ROWS
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist

DENSITIES = ROWS + CENSORED
BY_NAME = {row.name: row for row in DENSITIES}
VALUE_TOLERANCE = {"rtol": 1e-11, "atol": 5e-9}
DERIVATIVE_TOLERANCE = {
    "rtol": 1e-7,
    "atol": 1e-5,
}  # along steps of the argument's own size, which reaches 1e15


def parametrise_rows(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def make_first_distribution(row):
    return row.make(*row.points[0][1:])


def make_log_prob(row):
    return lambda value, *parameters: row.make(*parameters).log_prob(value)


@functools.cache
def compute_reference_values(name):
    """List each point that has a gradient, with its free indices, true value and true derivatives."""
    row = BY_NAME[name]
    points = [(point, list_differentiable_indices(row, point)) for point in [*row.points, *row.extremes]]
    return [
        (point, free_indices, *evaluate_exact(row.reference, point, free_indices))
        for point, free_indices in points
    ]


SCALAR = [row for row in ROWS if row.scipy and not make_first_distribution(row).event_shape]
WITH_CDF = [row for row in SCALAR if not row.name.startswith("Categorical")]


def test_the_table_has_every_distribution():
    classes = {name for name in dist.__all__ if isinstance(getattr(dist, name), type)}
    elsewhere = {
        "Distribution",
        "ExpandedDistribution",
        "Independent",
        "MaskedDistribution",
        "ImproperUniform",
    }
    assert classes - elsewhere == {name.partition("-")[0] for name in BY_NAME}


@parametrise_rows(DENSITIES)
def test_values(row):
    for point in [*row.points, *row.extremes, *row.edges]:
        assert_allclose(
            make_log_prob(row)(*point),
            evaluate_exact(row.reference, point)[0],
            **VALUE_TOLERANCE,
            err_msg=str(point),
        )


@parametrise_rows(DENSITIES)
def test_traced_values_on_edges(row):
    for point in row.edges:
        finite = [
            i for i in list_differentiable_indices(row, point) if np.isfinite(point[i]).all()
        ]  # as latents are
        value, _ = evaluate_traced(make_log_prob(row), point, finite)
        assert_allclose(value, evaluate_exact(row.reference, point)[0], **VALUE_TOLERANCE, err_msg=str(point))


@parametrise_rows(DENSITIES)
def test_gradients_with_all_arguments_traced_and_with_each_alone(row):
    for point, free_indices, value, derivatives in compute_reference_values(row.name):
        for traced_indices in {tuple(free_indices), *((i,) for i in free_indices)}:
            actual, gradients = evaluate_traced(make_log_prob(row), point, traced_indices)
            expected, error_message = (
                [derivatives[free_indices.index(i)] for i in traced_indices],
                f"{point}, tracing {traced_indices}",
            )
            assert_allclose(actual, value, **VALUE_TOLERANCE, err_msg=error_message)
            assert_allclose(
                compute_directional_derivatives(gradients, point, traced_indices),
                expected,
                **DERIVATIVE_TOLERANCE,
                err_msg=error_message,
            )


@parametrise_rows([row for row in ROWS if make_first_distribution(row).is_discrete])
def test_traced_counts(row):
    for point, _, value, _ in compute_reference_values(row.name):
        assert_allclose(
            evaluate_traced(make_log_prob(row), point, [0])[0], value, **VALUE_TOLERANCE, err_msg=str(point)
        )


@parametrise_rows([row for row in ROWS if row.scipy])
def test_density_agrees_with_scipy(row):
    for value, *parameters in row.points:
        peer = row.scipy(*parameters)
        expected = peer.logpmf(value) if make_first_distribution(row).is_discrete else peer.logpdf(value)
        assert_allclose(row.make(*parameters).log_prob(value), expected, rtol=1e-9)


@parametrise_rows(WITH_CDF)
def test_distribution_functions_agree_with_scipy(row):
    for value, *parameters in row.points:
        distribution, peer = row.make(*parameters), row.scipy(*parameters)
        values = np.array([-np.inf, -50.0, 0.0, value, value + 0.5, np.inf])
        assert_allclose(distribution.cdf(values), peer.cdf(values), rtol=1e-8, atol=1e-14)
        assert_allclose(np.exp(distribution.log_survival(values)), peer.sf(values), rtol=1e-8, atol=1e-14)
        fractions = np.array([0.013, 0.47, 0.96])
        quantiles = distribution.icdf(fractions)
        if distribution.is_discrete:
            assert np.all((peer.cdf(quantiles - 1) < fractions) & (fractions <= peer.cdf(quantiles)))
        else:
            assert_allclose(peer.cdf(quantiles), fractions, rtol=1e-8)


@parametrise_rows(WITH_CDF)
@pytest.mark.parametrize("method, scipy_method", [("log_cdf", "cdf"), ("log_survival", "sf")])
def test_gradients_of_distribution_functions(row, method, scipy_method):
    point, step = row.points[0], 1e-5
    free_indices = [i for i in list_differentiable_indices(row, point) if np.ndim(point[i]) == 0]
    _, gradients = evaluate_traced(lambda x, *rest: getattr(row.make(*rest), method)(x), point, free_indices)

    def evaluate_scipy(i, change):
        value, *parameters = (x + change if j == i else x for j, x in enumerate(point))
        return np.log(getattr(row.scipy(*parameters), scipy_method)(value))

    expected = [(evaluate_scipy(i, step) - evaluate_scipy(i, -step)) / (2 * step) for i in free_indices]
    assert_allclose(gradients, expected, rtol=1e-6, atol=1e-8)


@parametrise_rows([row for row in SCALAR if row.has_moments])
def test_moments_agree_with_scipy(row):
    for _, *parameters in row.points:
        distribution, peer = row.make(*parameters), row.scipy(*parameters)
        actual, expected = (
            np.array([distribution.mean, distribution.variance]),
            np.array([peer.mean(), peer.var()]),
        )
        assert_array_equal(np.isfinite(actual), np.isfinite(expected))
        assert_allclose(actual[np.isfinite(actual)], expected[np.isfinite(actual)], rtol=1e-7)


@parametrise_rows(ROWS)
def test_draws_lie_in_the_support_and_have_the_moments(row):
    distribution, n = make_first_distribution(row), 20_000
    draws = distribution.sample(n, seed=1)
    assert draws.shape == (n, *distribution.event_shape)
    assert draws.dtype == (np.int64 if distribution.is_discrete else np.float64)
    assert distribution.support.check(draws).all()
    assert np.isfinite(distribution.log_prob(draws)).all()
    assert_array_equal(draws, distribution.sample((n,), seed=np.random.default_rng(1)))
    if row.has_moments and np.isfinite(distribution.variance).all():
        for terms, moment in (
            (draws, distribution.mean),
            ((draws - distribution.mean) ** 2, distribution.variance),
        ):
            assert np.all(abs(terms.mean(0) - moment) <= 4.5 * terms.std(0) / np.sqrt(n) + 1e-12)


@parametrise_rows(SCALAR)
def test_draws_follow_scipy(row):
    for _, *parameters in row.points:
        distribution, peer = row.make(*parameters), row.scipy(*parameters)
        draws = distribution.sample(4000, seed=2)
        fractions = peer.cdf(draws)
        if distribution.is_discrete:  # spread each atom evenly over its step of the CDF
            fractions -= np.random.default_rng(0).random(len(draws)) * (fractions - peer.cdf(draws - 1))
        assert stats.kstest(fractions, "uniform").pvalue > 1e-4


@parametrise_rows(DENSITIES)
def test_batches_broadcast(row):
    value, *parameters = row.points[0]
    single = make_first_distribution(row)
    for index in range(len(parameters)):
        stacked = [
            np.broadcast_to(x, (4, 1, *np.shape(x))) if i == index else x for i, x in enumerate(parameters)
        ]
        if row.name.startswith("Mixture"):
            stacked = np.broadcast_arrays(*stacked)
        batch = row.make(*stacked)
        assert (batch.batch_shape, batch.event_shape) == ((4, 1), single.event_shape)
        actual = batch.log_prob(np.broadcast_to(value, (5, *np.shape(value))))
        assert_allclose(actual, np.full((4, 5), single.log_prob(value)), rtol=1e-12, strict=True)
        draws = batch.expand((4, 5)).sample((30,), seed=0)
        assert draws.shape == (30, 4, 5, *single.event_shape)
        assert len({draws[:, i, j].tobytes() for i, j in np.ndindex(4, 5)}) == 20
        if row.has_moments and row in ROWS:
            assert batch.mean.shape == batch.variance.shape == batch.shape()


@parametrise_rows(DENSITIES)
def test_nan_is_refused_unless_masked(row):
    point = row.points[0]
    for index in range(len(point)):
        if index and row.name == "TransformedDistribution-affine":
            continue  # a transform checks its own parameters when it is made
        with_nan = [np.stack([x, x * np.nan if i == index else x]) for i, x in enumerate(point)]
        with pytest.raises(fe.ModelError, match=r"NaN.* at row 1"):
            make_log_prob(row)(*with_nan)

        def compute_masked_log_prob(value, *parameters):
            return row.make(*parameters).mask([True, False]).log_prob(value)

        _, free_indices, value, derivatives = compute_reference_values(row.name)[0]
        assert_allclose(compute_masked_log_prob(*with_nan), [value, 0.0], **VALUE_TOLERANCE)
        derivatives = [
            derivative for i, derivative in zip(free_indices, derivatives, strict=True) if i != index
        ]
        free_indices = [i for i in free_indices if i != index]
        actual, gradients = evaluate_traced(compute_masked_log_prob, with_nan, free_indices)
        assert_allclose(actual, value, **VALUE_TOLERANCE)
        assert_allclose(
            compute_directional_derivatives([g[0] for g in gradients], point, free_indices),
            derivatives,
            **DERIVATIVE_TOLERANCE,
        )
        assert not any(g[1].any() for g in gradients)
        if index:
            draws = row.make(*with_nan[1:]).mask([True, False]).sample(seed=0)
            assert np.isfinite(draws[0]).all()


@pytest.mark.parametrize("start", range(0, len(DENSITIES), 9))
def test_kernels(start):
    """Nine rows share a kernel. Each term has a latent weight, whose gradient is that term's value."""
    cases = []
    for row in DENSITIES[start : start + 9]:
        own = compute_reference_values(row.name)
        cases += [(row, *case) for case in own[:1] + own[len(row.points) :][:1]]
    step = 2.0**-70  # so short that no latent value makes an argument invalid

    def density(z):
        latents, total = iter(z), 0.0
        for row, point, free_indices, _, _ in cases:
            weight = 1 + next(latents)
            perturbed = (
                x + step * make_direction(x) * next(latents) if i in free_indices else x
                for i, x in enumerate(point)
            )
            total += weight * make_log_prob(row)(*perturbed)
        return total

    dim = sum(1 + len(free_indices) for _, _, free_indices, _, _ in cases)
    gradients = iter(fe.from_log_density(density, dim).log_density_and_grad(np.zeros((16, dim)))[1][0])
    for row, point, free_indices, value, derivatives in cases:
        error_message = f"{row.name} at {point}"
        assert_allclose(next(gradients), value, **VALUE_TOLERANCE, err_msg=error_message)
        assert_allclose(
            [next(gradients) / step for _ in free_indices],
            derivatives,
            **DERIVATIVE_TOLERANCE,
            err_msg=error_message,
        )
