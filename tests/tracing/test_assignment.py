"""In-place updates have the effect that they have in NumPy, or are refused."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from traced_cases import CASES, SHAPES

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo.graph.tracing import Tracer

GROUP = np.array([0, 2, 2, 1])
POINT = np.array([0.3, -0.7, 1.1, 0.4])


def fill_recurrence(z):
    path = np.zeros_like(z, shape=(5, 2))
    path[0] = z[:2]
    for t in range(1, 5):
        path[t, 0] = path[t - 1, 0] + z[2] * path[t - 1, 1]
        path[t, -1] += np.sin(path[t - 1]).sum() + path[max(t - 2, 0) : t + 1].mean()
    return path


def assign_masks_and_slices(z):
    x = 2 * z
    x[GROUP == 2] += z[0]
    x[1:] = x[:-1]
    x[::2] *= z[2:]
    x[x < 0] = z[1] ** 2
    x[[0, 0]] = [[z[0], 5]]
    x.reshape(2, 2).copy()[2:] = z[:2]
    return x


def scatter_values(z):
    totals = np.ones_like(z[:3])
    np.add.at(totals, GROUP, z)
    np.subtract.at(totals, [0, 0], 1.0)
    totals[GROUP] += z
    return totals * np.bincount(GROUP, weights=z)


def assign_to_matrices(z):
    m = np.diag(z)
    m[0, 1:] = m[1:, 0] = z[:3]
    m[np.diag_indices(4)] += 0.5
    np.linalg.matrix_power(m, 1)[1, 2] = np.diff(m, 0)[2, 3] = 3
    np.diff(m, axis=0)[0] = 9
    square = m @ m
    np.fill_diagonal(square, z)
    row = square[1]
    row[0] = 7
    square[1] = row
    return square + z


def assign_after_copying(z):
    x = z.copy()
    alias, others = x, [x.copy(), np.array(x), x.flatten(), copy.copy(x), x[GROUP], x + 0, x.astype(float)]
    first, counts = x[0], (x > 0).astype(int)
    x[0], counts[1] = 9.0, 3 * z[2]
    return np.stack([alias, z, *others, counts]) * first


def read_constant_arrays(z):
    return np.cumsum(np.ones_like(z))[::-1] * z + dist.Normal(np.zeros_like(z), np.ones_like(z)).log_prob(z)


def assign_in_scan(z):
    def step(state, t):
        new = np.empty_like(state, order="C")
        new[0], new[1:] = state[1], z[0] * state[1:]
        new[t] += 1
        return new, new

    return fe.scan(step, z[1:], np.arange(3))[1]


def compute_weighted_sum(x):
    return np.cos(np.arange(x.size)) @ x.ravel()


def add_effect(mean, effect):
    mean += effect


def update_in_helper(z):
    mean, other = np.zeros(4), 2 * z
    add_effect(mean, z)
    add_effect(other[::2], mean[1:3])
    return (mean - 1) ** 2 + other


def normalise_rows(z):
    x = np.outer(z, z + 1)
    for row in x:
        row /= row.sum() + 5
    for column in x.T:
        column -= column.mean()
    return x


def fill_plain_zeros(z):
    table = np.zeros(6).reshape(2, 3)
    row, transposed, scalar = table[1], table.T, table[0, 0]
    table[:, 0] = z[:2]
    np.add.at(row, [1, 1, 2, 0], z)
    scalar += z[3]
    return np.concatenate([transposed, transposed + row[:, None]]) + scalar


def write_to_outputs(z):
    x, safe = z.copy(), np.ones(4)
    np.take(z, [1, 0, 2, 3], out=x)
    np.divide(z, GROUP, out=safe, where=GROUP > 0)
    np.cumsum(z, 0, None, x[::-1])
    np.clip(x, 0, 1, out=x)
    np.nan_to_num(invalid := np.where(GROUP, z, np.nan), copy=False, nan=3.0)
    np.copyto(safe, z**2, where=z > 1)
    return x + safe + invalid


def update_carry(z):
    def step(total, x):
        total += np.sin(x * total + 1)
        return total, None

    return fe.scan(step, np.zeros(2), z)[0]


PROGRAMS = [
    fill_recurrence,
    assign_masks_and_slices,
    scatter_values,
    assign_to_matrices,
    assign_after_copying,
]
PROGRAMS += [read_constant_arrays, assign_in_scan, update_in_helper, normalise_rows, fill_plain_zeros]
PROGRAMS += [write_to_outputs, update_carry]


@pytest.mark.parametrize("f", PROGRAMS)
def test_values_and_gradients_match_numpy(f):
    value, gradient = reference.log_density_and_grad(
        fe.from_log_density(lambda z: compute_weighted_sum(f(z)), 4), POINT
    )
    assert_allclose(value, compute_weighted_sum(f(POINT.copy())))
    finite_differences = [
        (compute_weighted_sum(f(POINT + step)) - compute_weighted_sum(f(POINT - step))) / 2e-6
        for step in 1e-6 * np.eye(4)
    ]
    assert_allclose(gradient, finite_differences, atol=1e-7)


def test_the_kernel_matches_numpy():
    def compute_total(z):
        return sum(compute_weighted_sum(f(z)) for f in PROGRAMS)

    assert_allclose(fe.from_log_density(compute_total, 4).log_density(POINT), compute_total(POINT.copy()))


VIEWS = [
    *(lambda x: x[0], lambda x: x[:, 1:], lambda x: x[0, 0, ...], lambda x: x.T, lambda x: x.reshape(4)[:2]),
    *(lambda x: np.asarray(x), lambda x: x.astype(float, copy=False), lambda x: next(iter(x))),
    *(lambda x: np.split(x, 2)[0], lambda x: np.einsum("ii->i", x), lambda x: np.atleast_1d(1.0, x)[1]),
]


def evaluate_in_model(f, *data):
    """Return `f(z, *data)` at `POINT`, as a model computes it."""
    model = fe.Model(
        lambda *args: fe.deterministic("f", f(fe.sample("z", dist.Normal(np.zeros(4))), *args)), *data
    )
    return model.constrain(POINT)["f"]


@pytest.mark.parametrize(
    "create", [lambda z: z.copy(), lambda z: np.ones_like(z), lambda z: np.ones(z.shape)]
)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("target", ["array", "view", "operator"])
def test_an_array_and_its_view_see_each_others_changes(create, view, target):
    def f(z):
        x = create(z.reshape(2, 2))
        derived = view(x)
        if target == "array":
            x[0] = z[3]
        elif target == "view":
            derived[...] = z[3]
        else:
            derived += z[3]
        return np.append(x, derived)

    assert_allclose(evaluate_in_model(f), f(POINT.copy()))


@pytest.mark.parametrize("name", CASES)
def test_results_have_numpys_aliasing_and_layout(name):
    keys = CASES[name].__code__.co_varnames[: CASES[name].__code__.co_argcount]
    plain = [np.random.default_rng(0).uniform(0.1, 0.9, SHAPES[key])[()] for key in keys]

    def run_case(arrays):
        results = CASES[name](*arrays)
        return results if isinstance(results, tuple) else (results,)

    results = run_case(plain)
    is_shared = [[np.shares_memory(result, x) for x in plain] for result in results]
    is_contiguous = [np.asarray(result).flags.c_contiguous for result in results]

    def model():
        traced = [fe.sample(key, dist.Normal().expand(SHAPES[key])) for key in keys]
        for k, actual in enumerate(run_case(traced)):
            if not isinstance(actual, Tracer):
                continue
            assert [actual.memory is x.memory for x in traced] == is_shared[k], k
            if actual.view_link is None and actual.memory.is_c_contiguous and actual.ndim > 1:
                assert is_contiguous[k], k

    fe.Model(model)


class Accumulator:
    """Methods use NumPy itself, so their arrays are plain ndarrays."""

    def add_to_local(self, z):
        total, squares = np.zeros(4), np.ones(4)
        total += z
        squares += squares * z**2
        return total + squares

    def add_to_item(self, z):
        totals = {"sum": np.arange(4.0).reshape(2, 2)}
        totals["sum"] *= z[0]
        return totals["sum"]

    def add_to_alias(self, z):
        total = alias = np.zeros(4)
        total += z
        return alias

    def add_to_list_item(self, z):
        total = np.zeros(4)
        totals = [total]
        total += 2 * z
        return totals[0]

    def add_in_helper(self, z):
        total = np.zeros(4)
        add_effect(total, z)
        return total

    def add_to_rows(self, z):
        table = np.zeros((2, 4))
        for row in table:
            row += z
        return table

    def add_to_output(self, z):
        total = np.zeros(4)
        np.add(total, z, out=total)
        return total

    def compare_as_array(self, x):
        return np.asarray(x) > 0


ACCUMULATOR = Accumulator()


@pytest.mark.parametrize("name", ["add_to_local", "add_to_item"])
def test_a_plain_array_with_one_reference_takes_in_place_operators(name):
    assert_allclose(
        evaluate_in_model(lambda z: getattr(ACCUMULATOR, name)(z)), getattr(ACCUMULATOR, name)(POINT)
    )


@pytest.mark.parametrize(
    "name", ["add_to_alias", "add_to_list_item", "add_in_helper", "add_to_rows", "add_to_output"]
)
def test_a_plain_array_with_other_references_is_refused(name):
    with pytest.raises(fe.TracingError, match="plain NumPy array"):
        evaluate_in_model(lambda z: getattr(ACCUMULATOR, name)(z))


def test_the_old_values_of_a_promoted_array_cannot_be_read():
    def f(z):
        add_effect(mean := np.zeros(4), z)
        return ACCUMULATOR.compare_as_array(mean)

    with pytest.raises(TypeError):
        evaluate_in_model(f)


def write_to_reshape_of_unknown_layout(z):
    x = np.outer(z, z).T * 2
    x.ravel()[0] = 0
    return x


def write_to_outer_array_in_scan(z):
    x = z.copy()
    fe.scan(lambda carry, t: (x.__setitem__(t, carry), None), 0.0, np.arange(3))


def write_to_outer_data_in_scan(z):
    x = np.zeros(4)
    fe.scan(lambda carry, t: (add_effect(x[:2], carry), None), 0.0, np.arange(3))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (write_to_reshape_of_unknown_layout, fe.TracingError, "may share memory"),
        (write_to_outer_array_in_scan, fe.TracingError, "arrays that it creates"),
        (write_to_outer_data_in_scan, fe.TracingError, "arrays that it creates"),
        (lambda z: add_effect(np.broadcast_to(z, (2, 4)), 1), fe.TracingError, "read-only"),
        (lambda z: add_effect(np.zeros(4, int), z), fe.TracingError, "array of int64"),
        (lambda z: add_effect(z[:1], z), fe.ModelError, r"shape \(4,\).*shape \(1,\)"),
        (lambda z: add_effect(np.ones(8, np.float32)[:4], z), fe.TracingError, "rounded to float32"),
        (lambda z: np.sum(z, out=z[0]), fe.TracingError, "scalar"),
        (lambda z: z.reshape(2, 2).T.reshape(4, copy=False), fe.TracingError, "copy=False"),
        (lambda z: np.asarray(z, int, copy=False), fe.TracingError, "copy=False"),
    ],
)
def test_invalid_and_untraceable_writes_are_refused(f, error, message):
    with pytest.raises(error, match=message):
        evaluate_in_model(f)


def test_sites_keep_the_values_that_they_were_given():
    def model():
        x = fe.sample("x", dist.Normal(np.zeros(2), 1))
        x[0] = 100.0
        fe.sample("y", dist.Normal(fe.deterministic("mean", x), 1e-9), obs=np.zeros(2))
        x[1] = -100.0

    drawn = fe.Model(model).posterior_predictive({"x": [1.0, 2.0]}, seed=0)
    assert_allclose([drawn["mean"], drawn["y"]], [[100, 2], [100, 2]])


def test_the_parameters_of_a_users_distribution_keep_their_values_after_its_site():
    class Tilt(dist.Distribution):
        support = dist.constraints.real

        def __init__(self, slope):
            self.slope = slope
            super().__init__(slope.shape)

        def log_prob(self, value):
            return self.slope * value

    def model():
        slope = 2 * fe.sample("x", dist.Normal(np.zeros(2), 1))
        fe.sample("y", Tilt(slope), obs=np.ones(2))
        slope[0] = 0.0

    likelihood = fe.Model(model).log_likelihood({"x": [[1.0, 3.0]]})
    assert_allclose(likelihood["y"], [[2, 6]])


def test_predictions_use_the_data_that_a_site_was_declared_with():
    def model():
        offset = np.ones(2)
        fe.sample("y", dist.Normal(offset, 1e-9), obs=np.ones(2))
        offset *= 5
        offset += fe.sample("x", dist.Normal(0, 1))

    assert_allclose(fe.Model(model).prior_predictive(1, seed=0)["y"], [[1, 1]], rtol=1e-6)
