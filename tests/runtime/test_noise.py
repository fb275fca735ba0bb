import mpmath
import numpy as np
import pytest
from scipy import special, stats

from fastelbo._native.arguments import derive_seed_key
from fastelbo._native.noise import standard_normal

STEP, MASK = 0x9E3779B97F4A7C15, 2**64 - 1
MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def compute_splitmix(key, index):
    x = (key + (index + 1) * STEP) & MASK
    x = (x ^ x >> 30) * MULTIPLIERS[0] & MASK
    x = (x ^ x >> 27) * MULTIPLIERS[1] & MASK
    return x ^ x >> 31


def find_key_for_first_output(x):
    x ^= x >> 31 ^ x >> 62
    x = x * pow(MULTIPLIERS[1], -1, 2**64) & MASK
    x ^= x >> 27 ^ x >> 54
    x = x * pow(MULTIPLIERS[0], -1, 2**64) & MASK
    return ((x ^ x >> 30 ^ x >> 60) - STEP) & MASK


def compute_box_muller(first, second):
    with mpmath.workdps(40):
        u = mpmath.mpf(float(mpmath.mpf(first) + 0.5)) / 2**64
        radius = mpmath.sqrt(-2 * mpmath.log(u)) * (-1) ** (second & 1)
        angle = (mpmath.mpf(second >> 12) / 2**52 - 0.5) * mpmath.pi / 2
        pair = [float(radius * mpmath.cos(angle)), float(radius * mpmath.sin(angle))]
    return pair[::-1] if second & 2 else pair


@pytest.fixture(scope="module")
def noise():
    return standard_normal(derive_seed_key(0), 40_000, 50)


def test_draws_are_box_muller_of_splitmix_to_rounding():
    key, first, dim, pairs = derive_seed_key(7), 10**9, 37, 19
    expected = np.empty((20, 2, pairs))
    for draw, pair in np.ndindex(20, pairs):
        index = 2 * ((first + draw) * pairs + pair)
        expected[draw, :, pair] = compute_box_muller(
            compute_splitmix(key, index), compute_splitmix(key, index + 1)
        )
    actual = standard_normal(key, 20, dim, first)
    np.testing.assert_allclose(actual, expected.reshape(20, -1)[:, :dim], rtol=8e-16)


@pytest.mark.parametrize("word", [0, 1, 2**11, 2**32 - 1, 2**32, 2**63, 2**64 - 2**12, MASK])
def test_extreme_bits_give_the_right_radius(word):
    key = find_key_for_first_output(word)
    assert compute_splitmix(key, 0) == word
    np.testing.assert_allclose(
        standard_normal(key, 1, 2)[0], compute_box_muller(word, compute_splitmix(key, 1)), rtol=8e-16
    )


def test_distribution_is_normal(noise):
    counts = np.bincount((special.ndtr(noise.ravel()) * 1000).astype(int))
    assert 1e-3 < stats.chisquare(counts).pvalue < 1 - 1e-3
    assert stats.kstest(noise[:4000].ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("cut", [-4.5, -4, -3, 3, 4, 4.5])
def test_tail_probabilities_are_normal(noise, cut):
    beyond = np.count_nonzero(noise / cut > 1)
    assert stats.binomtest(beyond, noise.size, special.ndtr(-abs(cut))).pvalue > 1e-3


@pytest.mark.parametrize("power", [1, 2])
def test_coordinates_and_successive_draws_are_uncorrelated(noise, power):
    joined = np.hstack([noise[::2], noise[1::2]]) ** power
    scores = np.corrcoef(joined.T)[np.triu_indices(100, 1)] * np.sqrt(len(joined))
    assert stats.kstest(scores, "norm").pvalue > 1e-3
    assert np.abs(scores).max() < 5


def test_successive_seeds_are_independent():
    firsts = np.array([standard_normal(derive_seed_key(seed), 1, 2)[0] for seed in range(20_000)])
    cells = (special.ndtr(firsts[:, 0]) * 10).astype(int)
    assert stats.chisquare(np.bincount(10 * cells[::2] + cells[1::2])).pvalue > 1e-3
    assert len(np.unique(firsts)) == firsts.size


def test_seeds_of_every_kind():
    assert derive_seed_key(np.int32(5)) == derive_seed_key(5)
    assert len({derive_seed_key(seed) for seed in (0, 1, MASK, 2**64, 2**64 + 1, 2**200, None, None)}) == 8
    generator = np.random.default_rng(0)
    assert (
        derive_seed_key(generator) == derive_seed_key(np.random.default_rng(0)) != derive_seed_key(generator)
    )
