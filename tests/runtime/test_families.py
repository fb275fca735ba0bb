import copy
import pickle

import numpy as np
import pytest
from gaussian_density import FAMILIES, get_scale_matrix
from scipy import stats

import fastelbo as fe
from fastelbo import reference


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dim", [1, 7, 8, 19])
def test_matches_scipy(family, dim):
    q = family(dim)
    covariance = get_scale_matrix(q) @ get_scale_matrix(q).T
    scipy_normal = stats.multivariate_normal(q.loc, covariance)
    z, log_q = q._kernels.sample(11, 0, None, None)
    np.testing.assert_allclose(log_q, scipy_normal.logpdf(z), rtol=1e-11)
    np.testing.assert_allclose(q.log_prob(z), scipy_normal.logpdf(z), rtol=1e-11)
    assert q.log_prob(z[0]) == pytest.approx(scipy_normal.logpdf(z[0]))
    assert q.entropy() == pytest.approx(scipy_normal.entropy())
    np.testing.assert_allclose(q.sd, np.sqrt(covariance.diagonal()))
    np.testing.assert_array_equal(q.mean, q.loc)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("sample", [fe.Family.sample, reference.sample])
def test_samples_have_the_right_moments(family, sample):
    q = family(4)
    z = sample(q, 100_000, seed=0)
    np.testing.assert_allclose(z.mean(axis=0), q.loc, atol=0.02)
    np.testing.assert_allclose(np.cov(z.T), get_scale_matrix(q) @ get_scale_matrix(q).T, atol=0.03)
    assert sample(q, seed=0).shape == (4,)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_draw_depends_on_its_seed_and_index_only(family):
    q = family(13)
    z = q.sample(5000, seed=3, threads=1)
    np.testing.assert_array_equal(q.sample(5000, seed=3, threads=3), z)
    np.testing.assert_array_equal(q.sample(9, seed=3), z[:9])


@pytest.mark.parametrize("family", FAMILIES)
def test_given_noise_matches_the_reference(family):
    q, noise = family(21), np.random.default_rng(0).normal(size=(21, 13)).T
    np.testing.assert_allclose(q.sample(noise=noise), reference.sample(q, noise=noise), atol=1e-13)


def test_is_immutable():
    loc = np.zeros(2)
    q = fe.MeanField(loc, [1, 1])
    loc[0] = 5
    assert q.sample(noise=[[0, 0]]).tolist() == [[0, 0]]
    with pytest.raises(ValueError, match="read-only"):
        q.loc[0] = 1
    with pytest.raises(AttributeError, match="immutable"):
        q.scale = loc


@pytest.mark.parametrize("family", FAMILIES)
def test_survives_pickling_and_copying(family):
    q = family(3)
    for restored in pickle.loads(pickle.dumps(q)), copy.deepcopy(q):
        np.testing.assert_array_equal(restored.sample(4, seed=0), q.sample(4, seed=0))
        assert repr(restored) == repr(q)


@pytest.mark.parametrize(
    ("family", "loc", "scale", "message"),
    [
        (fe.MeanField, [0, 0], [1, 0], r"scale must be positive.*\[1\] is 0"),
        (fe.MeanField, [0], [-1], "scale must be positive"),
        (fe.MeanField, [0], [5e-324], "scale must be positive"),
        (fe.MeanField, [0], [np.nan], "scale must be finite"),
        (fe.MeanField, [np.inf], [1], "loc must be finite"),
        (fe.MeanField, [0, 0], [1], r"scale must have shape \(2,\)"),
        (fe.MeanField, [[0]], [[1]], r"loc must have shape \(dim,\)"),
        (fe.MeanField, [1j], [1], "loc must hold real numbers"),
        (fe.MeanField, [0, [0]], [1], "loc must be an array"),
        (fe.FullRank, [0, 0], [[1, 1], [0, 1]], r"lower triangular, but entry \[0, 1\]"),
        (fe.FullRank, [0, 0], [[1, 0], [0, -1]], "diagonal of scale_tril must be positive"),
        (fe.FullRank, [0, 0], [1, 1], r"scale_tril must have shape \(2, 2\)"),
    ],
)
def test_invalid_parameters_are_named(family, loc, scale, message):
    with pytest.raises((ValueError, TypeError), match=message):
        family(loc, scale)


def test_huge_requests_are_rejected():
    with pytest.raises(fe.LimitError, match="low-rank"):
        fe.FullRank(np.zeros(10**6), np.broadcast_to(1.0, (10**6, 10**6)))
    for sample in fe.Family.sample, reference.sample:
        with pytest.raises(fe.LimitError, match="smaller calls"):
            sample(fe.MeanField(np.zeros(1000), np.ones(1000)), 10**9)
