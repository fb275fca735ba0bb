"""Elementwise functions: accuracy against mpmath, and special values against NumPy."""

import functools
import itertools

import mpmath
import numpy as np
import pytest
from lane_harness import evaluate_function, run_kernel
from numpy.testing import assert_allclose, assert_array_equal

MAGNITUDES = [0, 5e-324, 1e-310, 2.2250738585072014e-308, 1e-200, 1e-17, 0.5, 0.75, 1, 1.5, 2, 2.5, 3]
MAGNITUDES += [18.7, 709.78, 709.79, 745.1, 745.2, 2.0**53, 1e200, 1.7976931348623157e308, np.inf]
SPECIAL = np.array([*MAGNITUDES, *np.negative(MAGNITUDES), np.nan])

# 4 takes the portable path on every processor, 8 and 16 that of AVX-512 where it exists.
WIDTHS = [1, 4, 8, 16]


def sample_full_range(rng, size=150):
    return rng.choice([-1, 1], size) * 2.0 ** rng.uniform(-1074, 1024, size)


def make_sampler(*bounds):
    return lambda rng: [
        np.concatenate([sample_full_range(rng), *(rng.uniform(*pair, 250) for pair in bounds)])
    ]


def sample_angles(rng):
    multiples = np.pi / 2 * np.rint(10 ** rng.uniform(0, 10, 200))
    nearby = multiples * (1 + 10 ** rng.uniform(-16, -10, 200))
    return [np.concatenate([*make_sampler((-7, 7), (-1e9, 1e9))(rng), multiples, nearby])]


def sample_power_arguments(rng):
    base = np.concatenate(
        [abs(sample_full_range(rng)), rng.uniform(0.5, 2, 600), 1 + rng.normal(0, 1e-9, 100)]
    )
    return [base, rng.uniform(-1, 1, base.size) * rng.choice([1, 128, 750], base.size) / np.log(base)]


def sample_pairs(rng):
    return [np.concatenate([sample_full_range(rng), rng.normal(size=200)]) for _ in range(2)]


ROUNDED = {
    "exp": (mpmath.exp, make_sampler((-2, 2), (-746, 710), (-746, -700))),
    "expm1": (mpmath.expm1, make_sampler((-1, 1), (-50, 50), (690, 710))),
    "log": (mpmath.log, make_sampler((0.5, 2), (0.999, 1.001), (0, 100))),
    "log1p": (mpmath.log1p, make_sampler((-1, 1), (-1e-3, 1e-3), (0, 1e17))),
    "tanh": (mpmath.tanh, make_sampler((-1, 1), (-22, 22), (17, 20))),
    "sin": (mpmath.sin, sample_angles),
    "cos": (mpmath.cos, sample_angles),
    "power": (mpmath.power, sample_power_arguments),
    "sinh": (mpmath.sinh, make_sampler((-3, 3))),
    "cosh": (mpmath.cosh, make_sampler((-3, 3))),
    "arcsin": (mpmath.asin, make_sampler((-1, 1))),
    "arccos": (mpmath.acos, make_sampler((-1, 1))),
    "arctan": (mpmath.atan, make_sampler((-3, 3))),
    "arcsinh": (mpmath.asinh, make_sampler((-3, 3))),
    "arccosh": (mpmath.acosh, make_sampler((1, 1.1), (1, 3))),
    "arctanh": (mpmath.atanh, make_sampler((-1, 1))),
    "arctan2": (mpmath.atan2, sample_pairs),
    "hypot": (mpmath.hypot, sample_pairs),
    "tan": (mpmath.tan, sample_angles),
    "cbrt": (lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)), make_sampler((-9, 9))),
}
EXACT = "sqrt absolute sign floor ceil rint trunc remainder maximum minimum less less_equal equal not_equal"


def evaluate_numpy(name, *arguments):
    with np.errstate(all="ignore"):
        return getattr(np, name)(*arguments).astype(float)


def make_special_arguments(name):
    return np.array(list(itertools.product(SPECIAL, repeat=getattr(np, name).nin))).T


def assert_same_signs(actual, expected):
    known = ~np.isnan(expected)
    assert_array_equal(np.signbit(actual[known]), np.signbit(expected[known]))


@functools.cache
def compute_expected(name):
    """Arguments, NumPy's results, and mpmath's wherever those are finite and not zero."""
    function, sample = ROUNDED[name]
    arguments = np.concatenate([sample(np.random.default_rng(0)), make_special_arguments(name)], axis=1)
    numpy_values = evaluate_numpy(name, *arguments)
    is_regular = (
        np.isfinite(numpy_values)
        & (numpy_values != 0)
        & np.isfinite(arguments).all(0)
        & (arguments != 0).all(0)
    )
    with mpmath.workprec(100):
        return (
            arguments,
            numpy_values,
            is_regular,
            [function(*map(mpmath.mpf, x)) for x in arguments.T[is_regular]],
        )


def assert_accurate(actual, name, selected=True):
    arguments, numpy_values, is_regular, exact = compute_expected(name)
    assert_allclose(actual[selected & ~is_regular], numpy_values[selected & ~is_regular], rtol=3e-16)
    assert_same_signs(actual, np.where(selected, numpy_values, np.nan))
    ulps, spacing = np.zeros(len(actual)), np.spacing(np.minimum(abs(numpy_values[is_regular]), 1e308))
    ulps[is_regular] = [
        abs(x - y) / ulp for x, y, ulp in zip(exact, actual[is_regular], spacing, strict=True)
    ]
    ulps = np.where(selected, ulps, 0)
    assert ulps.max() <= 2, arguments[:, ulps.argmax()]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ROUNDED)
def test_within_two_ulp(name, width):
    assert_accurate(evaluate_function(name, width, *compute_expected(name)[0]), name)


@pytest.mark.parametrize("width", WIDTHS)
def test_exp_nonpositive(width):
    (x,) = compute_expected("exp")[0]
    assert_accurate(evaluate_function("exp_nonpositive", width, x), "exp", selected=~(x > 0))


@pytest.mark.parametrize("name", ROUNDED)
def test_scalar_code_is_as_accurate(name):
    # A scatter keeps the loop from being vectorised.
    arguments = compute_expected(name)[0]
    size = arguments.shape[1]
    operands = ", ".join(f"z[{k} * table[0] + order[i]]" for k in range(len(arguments)))
    body = f"""
    order = to_index_pointer(table[1])
    for i in range(table[0]):
        gradient[order[i]] += {name}({operands})
    """
    assert_accurate(
        run_kernel(body, arguments.reshape(-1, 1), size, [size, np.arange(size)], initial=-0.0)[:, 0], name
    )


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("name", EXACT.split())
def test_exact_functions(name, width):
    arguments = make_special_arguments(name)
    actual, expected = evaluate_function(name, width, *arguments), evaluate_numpy(name, *arguments)
    assert_array_equal(actual, expected)
    if name not in ("maximum", "minimum"):  # NumPy's choice between 0 and -0 varies by platform
        assert_same_signs(actual, expected)


def test_where_takes_anything_but_zero_as_true():
    then, otherwise = np.ones_like(SPECIAL), np.full_like(SPECIAL, np.nan)
    assert_array_equal(
        evaluate_function("where", 4, SPECIAL, then, otherwise), np.where(SPECIAL, then, otherwise)
    )


@pytest.mark.parametrize("width", [1, 8])
def test_to_index_stays_in_range(width):
    x = np.array([0, 2.9, 4, 5, -1, 1e300, np.inf, -np.inf, np.nan])
    body = "for i in range(table[0]):\n    gradient[i] = to_index(z[i], 5)"
    z = np.column_stack([x, np.ones((len(x), width - 1))])
    assert_array_equal(run_kernel(body, z, len(x), [len(x)])[:, -1], [0, 2, 4, 4, 0, 4, 4, 0, 0])


@pytest.mark.parametrize("width", [4, 8, 16])
def test_accumulate_log_is_a_sum_of_logs(width):
    body = """
    total, product = 0.0, 1.0
    for i in range(table[0]):
        total, product = accumulate_log(total, product, z[i])
    gradient[0] = finish_log(total, product)
    """
    rng = np.random.default_rng(0)
    for first, second in itertools.product([1, 0, -1, 5e-324, 1e308, np.inf, np.nan], repeat=2):
        x = np.exp(rng.normal(size=(300, width)) * np.geomspace(0.1, 100, width))
        x[100:102, 1] = first, second
        with np.errstate(all="ignore"):
            assert_allclose(
                run_kernel(body, x, 1, [len(x)])[0], np.log(x).sum(axis=0), rtol=1e-12, atol=1e-12
            )


@pytest.mark.parametrize("width", WIDTHS)
def test_log1p_fraction(width):
    x = np.r_[np.linspace(0, 1, 400), np.geomspace(5e-324, 1, 400), np.nan]
    np.testing.assert_array_max_ulp(evaluate_function("log1p_fraction", width, x), np.log1p(x), 2)
