import itertools

import numpy as np
import pytest
from bound_cases import FAMILIES, compute_exact_renyi, make_gaussian_model
from scipy import stats

import fastelbo as fe
from fastelbo.quasi_monte_carlo import iterate_sobol_noise


@pytest.mark.parametrize("name", ["meanfield", "sparse"])
def test_the_error_is_smaller_and_its_estimate_is_valid(name):
    model, q = make_gaussian_model(), FAMILIES[name]
    estimates = [fe.elbo(model, q, draws=2048, seed=seed, sobol=True) for seed in range(200)]
    errors = np.array([each.value for each in estimates]) - compute_exact_renyi(q, 1 - 1e-7)
    assert np.mean(np.abs(errors) < [2 * each.stderr for each in estimates]) > 0.88
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(200)
    assert errors.std() < 0.5 * fe.elbo(model, q, draws=2048, seed=0).stderr


def test_each_point_is_normal_and_each_coordinate_is_stratified():
    rng = np.random.default_rng(0)
    sets = np.array(list(itertools.islice(iterate_sobol_noise(4, 5, rng), 2000)))
    assert stats.kstest(sets[:, 1].ravel(), "norm").pvalue > 0.001
    np.testing.assert_allclose(np.corrcoef(sets[:, 2].T), np.eye(5), atol=0.1)
    assert (np.sort(np.floor(4 * stats.norm.cdf(sets)), axis=1) == np.arange(4)[:, None]).all()


def test_pairs_of_late_coordinates_are_stratified():
    # A Latin hypercube would leave the whole variance of this interaction.
    model = fe.from_log_density(lambda z: 0.5 * z[30] * z[39] - 0.5 * z @ z, 40)
    q = fe.MeanField(np.zeros(40), np.ones(40))
    estimate = fe.elbo(model, q, draws=2**16, seed=0, sobol=True)
    assert abs(estimate.value - 20 * np.log(2 * np.pi)) < 4 * estimate.stderr
    assert estimate.stderr < 0.3 * fe.elbo(model, q, draws=2**16, seed=0).stderr


@pytest.mark.parametrize("dim", [0, stats.qmc.Sobol.MAXDIM + 3])
def test_every_coordinate_is_stratified_in_any_dimension(dim):
    noise = next(iterate_sobol_noise(8, dim, np.random.default_rng(0)))
    assert noise.shape == (8, dim)
    assert (np.sort(np.floor(8 * stats.norm.cdf(noise)), axis=0) == np.arange(8)[:, None]).all()


def test_arguments():
    model, q = make_gaussian_model(), FAMILIES["meanfield"]
    assert fe.elbo(model, q, seed=1, sobol=True) == fe.elbo(model, q, seed=1, sobol=True, threads=1)
    assert fe.elbo(model, q, draws=1, sobol=True).stderr == np.inf
    with pytest.raises(ValueError, match="one or the other"):
        fe.elbo(model, q, noise=np.zeros((2, 3)), sobol=True)
