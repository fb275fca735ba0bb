"""Special functions on lanes: accuracy against mpmath, and special values against SciPy."""

import functools

import mpmath as mp
import numpy as np
import pytest
from lane_harness import evaluate_function
from numpy.testing import assert_allclose, assert_array_equal

from fastelbo.compiler.cpu import processor
from fastelbo.graph.ops import special, special_bessel, special_gamma, special_normal

WIDTHS = sorted({1, 4, processor.get_processor().width})
MAGNITUDES = [0, 5e-324, 1e-310, 1e-200, 1e-17, 0.49999999999999994, 0.5, 1, 1.5, 2, 2.5, 7.5, 20, 26.6, 27]
MAGNITUDES += [38.4, 40, 171.6, 172, 2.0**53, 1e200, 1e305, 1e308, np.inf]
SPECIAL = np.array([*MAGNITUDES, *np.negative(MAGNITUDES), np.nan])


def stirling_error(x):
    with mp.extradps(int(2 * max(0, mp.log10(x))) + 5):
        return mp.loggamma(x) - ((x - 0.5) * mp.log(x) - x + mp.log(2 * mp.pi) / 2)


def stirling_slope(x):
    with mp.extradps(int(2 * max(0, mp.log10(x))) + 5):
        return mp.digamma(x) - mp.log(x) + 0.5 / x


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 1e3 else mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)


def ndtri(p):
    return mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), special.ndtri.numpy(float(p)))


def make_region(low, high, ulps, floor=0.0):
    """Errors are in ulps of the result or of `floor`, whichever is larger."""
    return low, high, ulps, floor


ACCURACY = {
    "gammaln": (
        lambda x: mp.loggamma(x).real,
        [
            make_region(1e-320, 0.5, 2.5),
            make_region(0.5, 1.5, 1, floor=1),
            make_region(1.5, 20, 3),
            make_region(20, 1e305, 2),
            make_region(-30, 0, 3, floor=1),
        ],
    ),
    "digamma": (
        mp.digamma,
        [
            make_region(1e-300, 1, 3.5),
            make_region(1, 2.5, 1, floor=1),
            make_region(2.5, 20, 2),
            make_region(20, 1e308, 2),
            make_region(-30, 0, 4, floor=4),
        ],
    ),
    "trigamma": (
        lambda x: mp.psi(1, x),
        [make_region(1e-150, 1, 3), make_region(1, 1e300, 2), make_region(-9, 0, 7)],
    ),
    "gamma": (mp.gamma, [make_region(1e-300, 171, 8), make_region(0, 9, 8), make_region(-170, 0, 8)]),
    "stirling_error": (
        stirling_error,
        [make_region(1e-320, 1, 2.5, floor=1), make_region(1, 9, 3), make_region(9, 1e99, 3)],
    ),
    "stirling_slope": (
        stirling_slope,
        [make_region(1e-300, 1, 2.5, floor=1), make_region(1, 9, 4), make_region(9, 1e99, 4)],
    ),
    "erf": (mp.erf, [make_region(1e-320, 1, 1.5), make_region(-6, 6, 1.5)]),
    "erfc": (mp.erfc, [make_region(-6, 2, 3.5), make_region(2, 28, 3.5)]),
    "erfcx": (erfcx, [make_region(-26, 0, 3.5), make_region(-1, 3, 3.5), make_region(3, 1e308, 2)]),
    "erfinv": (
        mp.erfinv,
        [
            make_region(1e-300, 1, 2),
            make_region(-1, 1, 3),
            make_region(0.998, 1, 3),
            make_region(1 - 1e-14, 1 - 1e-15, 2),
        ],
    ),
    "ndtri": (ndtri, [make_region(1e-320, 0.5, 3.5), make_region(0.01, 1, 3.5)]),
    "normal_density": (mp.npdf, [make_region(-3, 3, 2), make_region(3, 39, 2)]),
    "normal_hazard": (
        lambda x: mp.sqrt(2 / mp.pi) / erfcx(x / mp.sqrt(2)),
        [make_region(0, 3, 2.5), make_region(3, 1e308, 1)],
    ),
    "i0e": (
        lambda x: mp.besseli(0, x) * mp.exp(-abs(x)),
        [make_region(-20, 20, 12), make_region(20, 1e9, 3)],
    ),
    "i1e": (
        lambda x: mp.besseli(1, x) * mp.exp(-abs(x)),
        [make_region(-20, 20, 12), make_region(20, 1e9, 3)],
    ),
    "bessel_gap": (
        lambda x: (mp.besseli(0, x) - mp.besseli(1, x)) * mp.exp(-x),
        [make_region(0, 6, 40), make_region(6, 20, 200), make_region(20, 1e15, 20)],
    ),
}
POSITIVE_ONLY = {"stirling_error", "stirling_slope", "normal_hazard", "bessel_gap"}


@functools.cache
def compute_expected(name):
    function, regions = ACCURACY[name]
    rng, rows = np.random.default_rng(0), []
    for low, high, ulps, floor in regions:
        points = rng.uniform(low, high, 40)
        if low > 0:
            points[::2] = np.exp(rng.uniform(np.log(low), np.log(high), 20))
        with mp.workdps(40):
            rows += [(x, function(mp.mpf(x)), ulps, floor) for x in points]
    return rows


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ACCURACY)
def test_accuracy(name, width):
    rows = compute_expected(name)
    results = evaluate_function(name, width, np.array([row[0] for row in rows]))
    for result, (x, exact, ulps, floor) in zip(results, rows, strict=True):
        assert abs(mp.mpf(result) - exact) / np.spacing(max(abs(float(exact)), floor)) <= ulps, x


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ACCURACY)
def test_special_values_match_the_reference(name, width):
    op = (vars(special_bessel) | vars(special_gamma) | vars(special_normal) | vars(special))[name]
    x = SPECIAL[~(SPECIAL < 0)] if name in POSITIVE_ONLY else SPECIAL
    if name == "gammaln":  # SciPy overflows on subnormal numbers; test_accuracy has them
        x = x[~((x != 0) & (abs(x) < 1e-308))]
    with np.errstate(all="ignore"):
        expected = op.numpy(x)
    tolerance = 1e-14 if name in ("gammaln", "stirling_error", "stirling_slope") else 1e-308
    assert_allclose(evaluate_function(name, width, x), expected, rtol=1e-12, atol=tolerance)


@pytest.mark.parametrize("name", ["gammaln", "digamma", "stirling_error", "erf", "erfcx", "i1e"])
def test_lanes_are_independent(name):
    x, width = np.random.default_rng(1).permutation(SPECIAL), processor.get_processor().width
    assert_array_equal(
        evaluate_function(name, width, x), evaluate_function(name, width, x.repeat(width))[::width]
    )


@pytest.mark.parametrize("width", WIDTHS)
def test_the_continued_fraction_terminates_on_any_input(width):
    values = [-np.inf, -3.5, 0, 1e-300, 0.3, 4, 1e30, np.inf, np.nan]
    arguments = np.random.default_rng(2).choice(values, (7, 200))
    arguments[:, 0] = 1e30, 1e30, 0.5, 0, 1, 0, 0.5  # at the mean, where the term limit is reached
    for name, count in ("beta_fraction", 4), ("beta_fraction_slope", 7):
        results = evaluate_function(name, width, *arguments[:count])
        assert np.isnan(results[0])
        assert np.isnan(results[np.isnan(arguments[:4]).any(axis=0)]).all()
