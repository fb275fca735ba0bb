"""The kernel source language, and the machine code generated from it."""

import platform
import re

import numba
import numpy as np
import pytest
from lane_harness import make_kernel_source, run_kernel
from numpy.testing import assert_allclose, assert_array_equal

from fastelbo.compiler.cpu import jit, processor
from fastelbo.compiler.cpu.lanes.backend import build_kernel

LOGISTIC = """
x, y = to_float_pointer(table[1]), to_float_pointer(table[2])
total, derivative = 0.0, 0.0
for i in range(table[0]):
    logit = z[0] + z[1] * x[i]
    tail = exp_nonpositive(-absolute(logit))
    total += logit * y[i] - maximum(logit, 0.0) - log1p(tail)
    derivative += (y[i] - where(less(0.0, logit), 1.0, tail) / (1.0 + tail)) * x[i]
gradient[0] = total
gradient[1] = derivative
"""

x86_only = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="reads x86 assembly")


def set_processor(monkeypatch, name, features):
    monkeypatch.setenv("NUMBA_CPU_NAME", name)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)


@pytest.mark.parametrize("width", [1, 4, 8, 16])
def test_pointers_locals_and_scatter(width):
    body = """
    y, group = to_float_pointer(table[1]), to_index_pointer(table[2])
    sums, small = gradient + table[3], local(3)
    for i in range(table[0]):
        for k in range(3):
            small[k] = z[k] * (y + 3 * i)[k]
        sums[group[i]] += (small[0] - 2.0) / -small[1] * small[2]
    gradient[0] = 7.0
    """
    rng = np.random.default_rng(0)
    z, y, group = rng.normal(size=(3, width)), rng.normal(size=(20, 3)), rng.integers(4, size=20)
    small, expected = y[:, :, None] * z, np.zeros((5, width))
    np.add.at(expected, 1 + group, (small[:, 0] - 2) / -small[:, 1] * small[:, 2])
    expected[0] = 7
    assert_allclose(run_kernel(body, z, 5, [20, y, group, 1], initial=0.0), expected, rtol=1e-12)


@pytest.mark.parametrize("bounds", [(0, 5, 1), (3, 3, 1), (5, 2, 1), (1, 10, 4), (6, -1, -1), (9, 0, -4)])
def test_integers_and_ranges_match_python(bounds):
    body = """
    count = 0
    for i in range(table[0], table[1], table[2]):
        gradient[count] = min(i, 3) * 100 - i
        count = count + 1
    """
    expected = [min(i, 3) * 100 - i for i in range(*bounds)]
    actual = run_kernel(body, np.zeros((1, 4)), 8, bounds)[:, 0]
    assert_array_equal(actual[~np.isnan(actual)], expected)


@pytest.mark.parametrize("width", [1, 8])
def test_arithmetic_keeps_nan_and_order(width):
    body = """
    gradient[0] = 0.0 * z[0]
    gradient[1] = z[0] - z[0]
    gradient[2] = (z[1] + 1e30) - 1e30
    gradient[3] = maximum(-inf, nan)
    """
    actual = run_kernel(body, np.repeat([[np.inf], [1.0]], width, axis=1), 4, initial=5.0)
    assert_array_equal(actual[:, 0], [np.nan, np.nan, 0, np.nan])


def compile_to_assembly(body, width):
    machine = jit.create_target_machine(processor.get_processor())
    return machine.emit_assembly(
        build_kernel(make_kernel_source(body), "kernel", width, processor.get_processor(), machine)[0]
    )


def check_logistic(width):
    rng = np.random.default_rng(1)
    z, x, y = rng.normal(size=(2, width)), rng.normal(size=(101, 1)), rng.integers(2, size=(101, 1)) * 1.0
    logit = z[0] + z[1] * x
    expected = [(logit * y - np.logaddexp(0, logit)).sum(0), ((y - 1 / (1 + np.exp(-logit))) * x).sum(0)]
    assert_allclose(run_kernel(LOGISTIC, z, 2, [101, x, y]), expected, rtol=1e-12)


@pytest.mark.parametrize("width", [1, 4, 8, 16])
def test_logistic_regression(width):
    check_logistic(width)


@pytest.mark.parametrize("width", [1, 4, 8])
def test_logistic_regression_on_a_generic_processor(width, monkeypatch):
    set_processor(monkeypatch, "generic", "")
    assert processor.get_processor().width == 4
    check_logistic(width)


@x86_only
@pytest.mark.parametrize(
    ("name", "features", "width", "register"),
    [("haswell", "+avx2,+fma", 4, "ymm"), ("skylake-avx512", "+avx512f", 8, "zmm")],
)
def test_row_loops_use_whole_registers(name, features, width, register, monkeypatch):
    set_processor(monkeypatch, name, features)
    assert processor.get_processor().width == width
    for lanes in 1, width:
        code = compile_to_assembly(LOGISTIC, lanes)
        assert re.search(rf"vdivpd.*{register}", code)
        assert "call" not in code
        assert register == "zmm" or "zmm" not in code


@x86_only
def test_a_comparison_feeds_where_directly(monkeypatch):
    set_processor(monkeypatch, "haswell", "+avx2,+fma")
    code = compile_to_assembly("gradient[0] = where(less(z[0], z[1]), z[2], z[3])", 4)
    assert code.count("vcmp") == 1


def test_bad_source_is_rejected():
    with pytest.raises(numba.TypingError):
        jit.compile_kernel(make_kernel_source("to_float_pointer(table[0])[0] = 1.0"), 4)


def test_ordinary_numba_is_unaffected():
    check_logistic(4)
    assert numba.njit(lambda n: sum([0.5 * k for k in range(n)]))(4) == 3.0
