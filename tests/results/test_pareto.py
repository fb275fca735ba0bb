import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

from fastelbo.estimators.pareto import smooth_log_weights


@pytest.mark.parametrize("shape", [-0.3, 0.2, 0.6, 1.0])
def test_recovers_the_shape_of_pareto_weights(shape):
    smoothed = smooth_log_weights(np.log(stats.genpareto(shape).rvs(200_000, random_state=0)))
    assert smoothed.khat == pytest.approx(shape, abs=0.1)
    assert smoothed.reliable == (shape < 0.7)


@pytest.mark.parametrize("spread", [0.01, 1.0, 5.0])
@pytest.mark.parametrize("draws", [100, 10_000])
def test_matches_arviz(spread, draws):
    array_stats = pytest.importorskip("arviz_stats.base").array_stats
    log_weights = spread * np.random.default_rng(1).normal(size=draws)
    actual = smooth_log_weights(log_weights)
    expected, khat = array_stats.psislw(-log_weights)  # it negates its input
    assert actual.khat == pytest.approx(float(khat), abs=1e-8)
    np.testing.assert_allclose(
        special.log_softmax(actual.log_weights), special.log_softmax(expected), atol=1e-8
    )
    assert actual.ess == pytest.approx(1 / np.sum(special.softmax(expected) ** 2))


@pytest.mark.parametrize("level", [0.0, -1.5, 1e6, -1e12])
def test_weights_that_differ_by_rounding_are_perfect(level):
    rounding = np.spacing(max(abs(level), 1)) * np.random.default_rng(0).integers(-8, 8, 1000)
    smoothed = smooth_log_weights(level + rounding)
    assert (smoothed.khat, round(smoothed.ess), smoothed.reliable) == (0, 1000, True)


def test_a_heavy_shape_is_harmless_when_the_weights_hardly_vary():
    smoothed = smooth_log_weights(1e-7 * stats.genpareto(1).rvs(4000, random_state=0))
    assert smoothed.khat > 0.7 and smoothed.reliable


@pytest.mark.parametrize("log_weights", [1e5 * np.arange(100.0), [0.0, *[-np.inf] * 99], [-np.inf] * 100])
def test_one_draw_with_all_the_weight_is_unreliable(log_weights):
    smoothed = smooth_log_weights(log_weights)
    assert smoothed.khat == np.inf and smoothed.ess <= 1 and not smoothed.reliable


@given(arrays(float, st.integers(25, 300), elements=st.floats(-2000, 2000) | st.just(-np.inf)))
def test_smoothing_never_gives_nan_or_raises_the_largest_weight(log_weights):
    smoothed = smooth_log_weights(log_weights)
    assert not np.isnan([*smoothed.log_weights, smoothed.khat]).any()
    assert smoothed.log_weights.max() <= log_weights.max()
    assert 0 <= smoothed.ess <= len(log_weights) * (1 + 1e-12)


@pytest.mark.parametrize("bad", [np.zeros(24), np.zeros((30, 2)), [np.nan] * 30, [0.0] * 29 + [np.inf]])
def test_bad_weights_are_refused(bad):
    with pytest.raises(ValueError, match="log_weights must"):
        smooth_log_weights(bad)
