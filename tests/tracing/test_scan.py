"""fe.scan against the Python loop that defines it."""

from typing import NamedTuple

import numpy as np
import pytest

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference

Y = np.random.default_rng(0).normal(size=(6, 2))
STATES = np.array([0, 2, 1, 1, -1, 0])


class State(NamedTuple):
    level: float
    trend: float


def map_tree(f, *trees):
    first = trees[0]
    if isinstance(first, dict):
        return {key: map_tree(f, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple | list):
        return [map_tree(f, *branches) for branches in zip(*trees, strict=True)]
    return None if first is None else f(*trees)


def run_python_scan(f, init, xs=None, length=None, reverse=False):
    lengths = [length]
    map_tree(lambda x: lengths.append(len(x)), xs)
    carry, ys = init, {}
    for t in range(lengths[-1])[:: -1 if reverse else 1]:
        carry, ys[t] = f(carry, map_tree(lambda x, t=t: x[t], xs))
    return carry, map_tree(lambda *steps: np.stack(steps), *(ys[t] for t in sorted(ys)))


def scan_tuple_carry(scan, z):
    def step(state, y):
        level = state.level + state.trend + z[0] * (y - state.level)
        return State(level, z[1] * state.trend), (level, state.trend)

    last, (levels, trends) = scan(step, State(z[2], 1), Y[:, 0])
    return last.level + levels @ trends


def scan_dict_carry(scan, z):
    def step(state, x):
        return {"b": state["a"] * x["z"], "a": np.tanh(state["b"] + x["y"].sum())}, {"out": state["a"]}

    last, ys = scan(step, {"a": 0.5, "b": z[0]}, {"z": z, "y": Y[:3]}, reverse=True)
    return last["a"] - 2 * last["b"] + ys["out"] @ np.arange(3)


def scan_without_inputs(scan, z):
    return np.sum(scan(lambda x, _: (np.sin(x + z), x), z, None, length=4)[1] ** 2)


def broadcast_scalar_carry(scan, z):
    return scan(lambda total, y: (total * z[:2] + y, None), 0, Y)[0] @ z[1:]


def index_by_step(scan, z):
    return scan(lambda x, t: (x * z[STATES[t]] + Y[t - 1, 0] + Y[t][1] + Y[t, t % 2], x), 1.0, np.arange(6))[
        0
    ]


def index_by_counter(scan, z):
    def step(carry, _):
        t, flag, path = carry
        return [t + 1, ~flag, path.at[t].set(np.where(flag, z[t % 3], path[t - 1] * z[0]))], None

    return scan(step, [0, np.True_, np.zeros(5)], None, length=5)[0][2] @ np.arange(1, 6)


def index_sliding_window(scan, z):
    return scan(lambda total, t: (total + np.exp(z @ Y[t + np.arange(3), 0]), None), 0.0, np.arange(4))[0]


def nest_scans(scan, z):
    def outer(level, t):
        return scan(lambda x, k: (np.cos(x * z[k] + Y[t, k]), x), level, np.arange(2))

    last, path = scan(outer, z[2], np.arange(6))
    return last + np.sum(path * Y)


def scan_data_only(scan, z):
    return scan(lambda x, y: (0.5 * x + y, x), 0.0, Y[:3, 0])[1] @ z**2


CASES = [
    scan_tuple_carry,
    scan_dict_carry,
    scan_without_inputs,
    broadcast_scalar_carry,
    index_by_step,
    index_by_counter,
]
CASES += [index_sliding_window, nest_scans, scan_data_only]
Z = np.array([0.3, -0.6, 0.9])


@pytest.mark.parametrize("case", CASES)
def test_scan_matches_a_python_loop(case):
    looped = fe.from_log_density(lambda z: case(fe.scan, z), 3)
    unrolled = fe.from_log_density(lambda z: case(run_python_scan, z), 3)
    value, gradient = reference.log_density_and_grad(unrolled, Z)
    for actual in reference.log_density_and_grad(looped, Z), looped.log_density_and_grad([Z, Z]):
        np.testing.assert_allclose(actual[0], value, rtol=1e-12)
        np.testing.assert_allclose(np.atleast_2d(actual[1])[0], gradient, rtol=1e-10)


def test_scan_runs_on_plain_arrays():
    np.testing.assert_allclose(scan_tuple_carry(fe.scan, Z), scan_tuple_carry(run_python_scan, Z))


def test_a_scan_of_length_zero_returns_init():
    model = fe.from_log_density(lambda z: fe.scan(lambda x, y: (x * y, x), z[0], np.zeros(0))[0], 1)
    assert reference.log_density(model, [2.0]) == 2.0


def test_source_does_not_depend_on_the_number_of_steps():
    def model(y):
        rate = fe.sample("rate", dist.Normal(0, 1))
        fe.factor("path", fe.scan(lambda x, t: (rate * x + y[t], x), 0.0, np.arange(len(y)))[1] ** 2)

    assert fe.Model(model, np.arange(500.0)).source() == fe.Model(model, np.arange(700.0)).source()


def index_out_of_range_in_inner_scan(z):
    return fe.scan(
        lambda x, t: fe.scan(lambda x, k: (x + z[t + k], None), x, np.arange(2)), 0.0, np.arange(3)
    )[0]


def leak_step_value(z):
    kept = []
    fe.scan(lambda x, y: (kept.append(x * y) or x, None), 0.0, z)
    return kept[0]


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (
            lambda z: fe.scan(lambda x, t: (x + z[t], None), 0.0, np.arange(4)),
            fe.ModelError,
            "index 3 .*out of range",
        ),
        (
            lambda z: fe.scan(lambda x, t: (x + Y[0, t - 3], None), z[0], np.arange(2)),
            fe.ModelError,
            "index -3",
        ),
        (lambda z: fe.scan(lambda t, _: (t + 2, z[t]), 0, None, length=3), fe.ModelError, "index 4"),
        (index_out_of_range_in_inner_scan, fe.ModelError, "index 3"),
        (lambda z: fe.scan(lambda t, x: (t + (x > 0), z[t]), 0, z), fe.TracingError, "index cannot depend"),
        (
            lambda z: fe.scan(lambda x, y: (fe.sample("e", dist.Normal(x, 1)), y), 0.0, z),
            fe.TracingError,
            "'e'.*inside",
        ),
        (lambda z: fe.scan(lambda x, y: x + y, 0.0, z), fe.ModelError, "pair"),
        (lambda z: fe.scan(lambda x, y: ((x, x), y), 0.0, z), fe.ModelError, "nested like init"),
        (lambda z: fe.scan(lambda x, y: (x[1:], y), z, z), fe.ModelError, r"from \(3,\) to \(2,\)"),
        (lambda z: fe.scan(lambda x, y: (x, y), 0.0, (z, Y)), fe.ModelError, r"one length.*\[3, 6\]"),
        (lambda z: fe.scan(lambda x, y: (x, y), 0.0), fe.ModelError, "length="),
        (leak_step_value, fe.TracingError, "kept from inside"),
    ],
)
def test_misuse_is_refused(f, error, message):
    with pytest.raises(error, match=message):
        fe.from_log_density(f, 3)
