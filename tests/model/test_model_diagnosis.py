"""NaN and infinite data are reported when they reach the density, and only then."""

import numpy as np
import pytest

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference

DATA_WITH_NAN = np.array([1.0, np.nan, 3.0])


def shifted_scale(x, keep):
    s = fe.sample("s", dist.Normal(5, 1))
    fe.sample("y", dist.Normal(x * s, s - 2).mask(keep), obs=[1.0, 2.0, 3.0])


def test_cutpoints_that_are_unordered_at_a_probe_are_not_bad_data():
    def ordinal():
        predictor = fe.sample("predictor", dist.Normal(0, 1))
        cuts = fe.sample("cuts", dist.Normal(np.zeros(3), 1))
        fe.sample("y", dist.OrderedLogistic(predictor, cuts), obs=[0, 1, 2, 3])

    assert np.isfinite(reference.log_density(fe.Model(ordinal), [0.3, -1.0, 0.0, 1.0]))


def test_infinite_data_are_distinguished_from_a_densitys_own_padding():
    def ordinal(x):
        slope = fe.sample("slope", dist.Normal(0, 1))
        fe.sample("y", dist.OrderedLogistic(slope * x, [0.0, 1.0]), obs=[0, 1, 2])

    with pytest.raises(fe.ModelError, match=r"infinite value .* holds one at row 1"):
        fe.Model(ordinal, [1.0, np.inf, 3.0])


def test_masked_nan_is_not_reported_for_an_invalid_parameter():
    assert np.isfinite(
        reference.log_density(fe.Model(shifted_scale, DATA_WITH_NAN, ~np.isnan(DATA_WITH_NAN)), [5.0])
    )


def test_nan_is_found_behind_an_invalid_parameter():
    with pytest.raises(fe.ModelError, match=r"NaN .* reaches the density at row 1"):
        fe.Model(shifted_scale, DATA_WITH_NAN, True)


def test_nan_is_found_inside_a_scan():
    def recurrence():
        start = fe.sample("start", dist.Normal(np.zeros(3), 1))
        last, _ = fe.scan(lambda state, x: (state * DATA_WITH_NAN + x, state), start, np.ones(4))
        fe.sample("y", dist.Normal(last, 1), obs=np.zeros(3))

    with pytest.raises(fe.ModelError, match=r"NaN .* reaches the density at row 1"):
        fe.Model(recurrence)
