"""A saved fit or a checkpoint is refused for changed data, and accepted for the same data in any storage."""

import math

import numpy as np
import pytest
from result_models import make_fit

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.results.serialisation.identity import compute_identity, describe_identity_change

ROW_COUNT = 2000


def logistic(x, y):
    fe.sample("y", dist.Bernoulli(logits=x * fe.sample("b", dist.Normal(0, 1))), obs=y > 0)


def regression(x, y):
    fe.sample("y", dist.Normal(x * fe.sample("b", dist.Normal(0, 1)), 1), obs=y)


def large_regression(x, y):
    fe.sample("y", dist.Normal(x * fe.sample("b", dist.Normal(0, 1e6)), 1e6), obs=1e6 * y + 1e7)


def exponential(x, y):
    fe.sample("y", dist.Exponential(fe.sample("b", dist.Gamma(2, 1))), obs=y)


def summed_factor(x, y):
    fe.factor("y", -0.5 * np.sum((y - x * fe.sample("b", dist.Normal(0, 1))) ** 2))


def local_latents(x, y):
    fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(np.zeros(len(y)), 1)), 1), obs=y)


def local_params(x, y):
    fe.sample("y", dist.Normal(fe.param("z", np.zeros(len(y))) + fe.sample("b", dist.Normal(0, 1)), 1), obs=y)


def zero_param(x, y):
    fe.sample("y", dist.Normal(x * fe.param("w", 0.0) + fe.sample("b", dist.Normal(0, 1)), 1), obs=y)


def series(x, y):
    decay = fe.sample("b", dist.Uniform(0, 1))
    _, levels = fe.scan(lambda level, value: (decay * level + (1 - decay) * value, level), 0.0, y)
    fe.sample("y", dist.Normal(levels, 100), obs=y)


def overflowing(x, y):
    fe.sample("y", dist.Normal(np.exp(1e4 * (x + 9) * fe.sample("b", dist.Normal(0, 1))), 1), obs=y)


def mixture(x, y):
    b = fe.sample("b", dist.Normal(0, 1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(b * x + fe.sample("label", dist.Bernoulli(0.4)), 1), obs=y)


def global_guide(x, y):
    fe.sample("b", dist.Normal(fe.param("loc", 0.0), 1e-6))


def local_guide(x, y):
    fe.sample("z", dist.Normal(fe.param("loc", np.zeros(len(y))), 1))


def make_data(row_count=ROW_COUNT):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=row_count), rng.uniform(1, 2, row_count)
    y[[7, 717]] = 1.5, 1.501  # sin(j k) is nearly equal at indices j that are 710 apart
    return x, y


def change_covariate(x, y):
    x[1234] += 0.01


def change_outcome(x, y):
    y[1234] += 1e-3


def negate_outcome(x, y):
    y[1234] *= -1


def preserve_sum(x, y):
    y[[3, 1500]] += 0.5, -0.5


def swap_rows(x, y):
    x[[7, 717]], y[[7, 717]] = x[[717, 7]], y[[717, 7]]


def swap_outcomes(x, y):
    y[[7, 717]] = y[[717, 7]]


def shuffle_rows(x, y):
    order = np.random.default_rng(1).permutation(len(y))
    x[:], y[:] = x[order], y[order]


@pytest.fixture
def store_array(tmp_path_factory):
    def store_array(array, storage):
        if storage == "dask":
            return pytest.importorskip("dask.array").from_array(array.copy(), chunks=len(array) // 3)
        if storage == "memmap":
            np.save(path := tmp_path_factory.mktemp("data") / "array.npy", array)
            return np.load(path, mmap_mode="r")
        return array

    return store_array


def save_fit(path, model, guide=None):
    if guide is None:
        make_fit(model, fe.MeanField(np.zeros(model.dim), np.full(model.dim, 1e-6))).save(path)
    else:
        make_fit(model, fe.Guide(guide).complete(model), "guide").save(path)


CHANGES = [
    (logistic, None, change_covariate),
    (regression, None, change_covariate),
    (regression, None, negate_outcome),
    (regression, None, swap_outcomes),
    (regression, global_guide, change_outcome),
    (large_regression, None, change_outcome),
    (exponential, None, preserve_sum),
    (summed_factor, None, change_covariate),
    (mixture, None, change_covariate),
    (zero_param, None, change_covariate),
    (zero_param, global_guide, change_covariate),
    (overflowing, global_guide, negate_outcome),
    (local_latents, None, swap_rows),
    (local_latents, local_guide, swap_rows),
    (local_params, None, shuffle_rows),
    (local_params, global_guide, shuffle_rows),
    (series, None, swap_rows),
]


@pytest.mark.parametrize(("function", "guide", "change_data"), CHANGES)
def test_changed_data_are_refused(function, guide, change_data, tmp_path):
    x, y = make_data()
    save_fit(path := tmp_path / "fit", fe.Model(function, x, y), guide)
    assert fe.load(path, fe.Model(function, x, y), guide).converged
    change_data(x, y)
    with pytest.raises(fe.ModelError, match="not of this model"):
        fe.load(path, fe.Model(function, x, y), guide)


@pytest.mark.parametrize(("function", "guide", "change_data"), CHANGES)
def test_the_identity_of_a_checkpoint_detects_changed_data(function, guide, change_data):
    (x, y), guide = make_data(), guide and fe.Guide(guide)
    model = fe.Model(function, x, y)
    identity = compute_identity(model, guide)
    moved = model.with_params({name: value + 1 for name, value in model.params.items()})
    assert describe_identity_change(*identity, moved, guide and guide.complete(moved)) == ""
    change_data(x, y)
    assert "in the model" in describe_identity_change(*identity, fe.Model(function, x, y), guide)


@pytest.mark.parametrize("storage", ["memory", "memmap"])
def test_the_identity_of_a_checkpoint_detects_another_prior_or_guide(storage, store_array):
    def function(x, y, scale):
        fe.sample("y", dist.Normal(x * fe.param("w", 0.0) + fe.sample("b", dist.Normal(0, scale)), 1), obs=y)

    def make_guide(scale):
        return fe.Guide(lambda *data: fe.sample("b", dist.Normal(fe.param("loc", 0.0), scale)))

    x, y = make_data()
    model, stored = fe.Model(function, x, y, 1.0), store_array(y, storage)
    identity = compute_identity(model)
    assert describe_identity_change(*identity, fe.Model(function, x, stored, 1.0)) == ""
    assert "changed" in describe_identity_change(*identity, fe.Model(function, x, stored, 1.1))
    identity = compute_identity(model, make_guide(1.0))
    assert "in the guide" in describe_identity_change(*identity, model, make_guide(1.1))


def test_the_identity_of_an_opaque_density_tolerates_an_error_at_the_probes():
    def make_density(centre):
        return fe.from_gradient(lambda z: (math.log(z[0] - centre), 1 / (z - centre)), 1)

    assert describe_identity_change(*compute_identity(make_density(5)), make_density(5)) == ""
    assert "changed" in describe_identity_change(*compute_identity(make_density(0)), make_density(-1))
    assert "raises" in describe_identity_change(*compute_identity(make_density(0)), make_density(5))


@pytest.mark.parametrize("saved_storage", ["memory", "memmap", "dask"])
@pytest.mark.parametrize(
    ("function", "change_data"), [(regression, change_covariate), (exponential, preserve_sum)]
)
def test_storage_does_not_affect_the_check(function, change_data, saved_storage, store_array, tmp_path):
    def make_model(data, storage):
        return fe.Model(function, *(store_array(array, storage) for array in data))

    data, changed = make_data(), make_data()
    change_data(*changed)
    save_fit(path := tmp_path / "fit", make_model(data, saved_storage))
    for storage in "memory", "memmap", "dask":
        assert fe.load(path, make_model(data, storage)).converged
        with pytest.raises(fe.ModelError, match="site 'y'"):
            fe.load(path, make_model(changed, storage))


def test_a_small_change_to_one_streamed_row_in_a_million_is_refused(store_array, tmp_path):
    x, y = make_data(1_200_000)  # two partitions
    save_fit(path := tmp_path / "fit", fe.Model(regression, x, y))
    assert path.stat().st_size < 10_000
    assert fe.load(path, fe.Model(regression, x, store_array(y, "dask"))).converged
    x[-1] += 1e-5
    with pytest.raises(fe.ModelError, match="site 'y'"):
        fe.load(path, fe.Model(regression, store_array(x, "memmap"), y))


def test_a_rare_column_whose_param_is_zero_is_checked(tmp_path):
    def function(design, y):
        fe.sample("y", dist.Normal(design @ fe.param("w", np.zeros(2)), 1), obs=y)

    x, y = make_data()
    design = np.c_[x, np.zeros(len(x))]
    save_fit(path := tmp_path / "fit", fe.Model(function, design, y))
    design[5, 1] = 1
    with pytest.raises(fe.ModelError, match="data of site 'y'"):
        fe.load(path, fe.Model(function, design, y))


def test_an_opaque_density_detects_a_change_of_a_thousandth_of_a_nat(tmp_path):
    def make_density(y):
        return fe.from_gradient(lambda z: (-0.5 * np.sum((y - z) ** 2), np.sum(y - z, keepdims=True)), 1)

    y = np.random.default_rng(0).normal(size=1_000_000)
    make_fit(make_density(y.copy()), fe.MeanField([0], [1e-3])).save(path := tmp_path / "fit")
    assert fe.load(path, make_density(y[::-1].astype(np.float32))).converged
    y[np.abs(y - 1).argmin()] *= -1
    with pytest.raises(fe.ModelError, match="log density has changed"):
        fe.load(path, make_density(y))


def standardised(x, y):
    regression((x - x.mean()) / x.std(), y)


def design_matrix(x, y):
    fe.sample("y", dist.Normal(np.c_[x, x**2] @ fe.sample("b", dist.Normal(np.zeros(2), 1)), 1), obs=y)


def grouped(x, y):
    effects = fe.sample("effects", dist.Normal(np.zeros(2), 1))
    fe.sample("y", dist.Normal(effects[(x > 0).astype(int)], 1), obs=y)


def round_to_float32(x, y):
    x[:], y[:] = np.float32(x), np.float32(y)


def perturb_last_bits(x, y):
    x[::100] = np.nextafter(x[::100], np.inf)


@pytest.mark.parametrize("change_data", [shuffle_rows, swap_rows, round_to_float32, perturb_last_bits])
@pytest.mark.parametrize(
    "function", [regression, logistic, summed_factor, mixture, standardised, design_matrix, grouped]
)
def test_rounding_and_permutations_of_exchangeable_rows_are_accepted(function, change_data, tmp_path):
    x, y = make_data()
    save_fit(path := tmp_path / "fit", fe.Model(function, x, y))
    change_data(x, y)
    assert fe.load(path, fe.Model(function, x, y)).converged


def test_data_that_only_a_deterministic_site_reads_may_change(tmp_path):
    def function(x, y, new_x):
        fe.sample("y", dist.Normal(x * (b := fe.sample("b", dist.Normal(0, 1))), 1), obs=y)
        fe.deterministic("prediction", new_x * b)

    x, y = make_data()
    save_fit(path := tmp_path / "fit", fe.Model(function, x, y, x))
    assert fe.load(path, fe.Model(function, x, y, y)).converged


def test_a_change_to_a_large_integer_is_not_taken_for_a_permutation(tmp_path):
    def function(seconds, y):
        fe.sample("y", dist.Normal(seconds * fe.sample("b", dist.Normal(0, 1)), 1e9), obs=y)

    _, y = make_data()
    seconds = 1_700_000_000 + 1024 * np.arange(len(y))
    save_fit(path := tmp_path / "fit", fe.Model(function, seconds, y))
    seconds[3] += 10
    with pytest.raises(fe.ModelError, match="data of site 'y'"):
        fe.load(path, fe.Model(function, seconds, y))


def test_rounding_residue_in_place_of_zeros_is_accepted(tmp_path):
    x, y = np.zeros(ROW_COUNT), make_data()[1]
    x[:20] = 1
    save_fit(path := tmp_path / "fit", fe.Model(regression, x, y))
    assert fe.load(path, fe.Model(regression, x + 1e-17 * y, y)).converged


def test_operands_may_be_swapped(tmp_path):
    def function(first, second):
        b = fe.sample("b", dist.Normal(0, 1))
        fe.factor("y", -((b * first + b * second) ** 2))

    x, y = make_data()
    save_fit(path := tmp_path / "fit", fe.Model(function, x, y))
    assert fe.load(path, fe.Model(function, y, x)).converged
