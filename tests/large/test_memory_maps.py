"""Memory-mapped data give the in-memory answer or a clear refusal, in bounded memory."""

import pickle
import tracemalloc

import numpy as np
import pytest
import streamed_cases as cases

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.streams import partitions

DATA = cases.make_data()


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_SIZE", 250)


@pytest.fixture
def write_memory_map(tmp_path):
    def write(array):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        np.save(path, array)
        return np.load(path, mmap_mode="r")

    return write


@pytest.fixture
def maps(write_memory_map):
    return {name: write_memory_map(array) for name, array in DATA.items()}


@pytest.mark.parametrize("function", cases.MODELS)
def test_density_is_that_in_memory(function, maps):
    cases.assert_same_density(fe.Model(function, **maps), fe.Model(function, **DATA))


def test_hessian_product_has_its_closed_form(maps):
    def logistic(X, label):
        fe.sample("label", dist.Bernoulli(logits=X @ fe.sample("b", dist.Normal(zeros, 2))), obs=label)

    X, zeros = DATA["X"], np.zeros(DATA["X"].shape[1])
    model = fe.Model(logistic, maps["X"], maps["label"])
    z, *vectors = np.random.default_rng(0).normal(size=(3, model.dim))
    weights = 0.25 / np.cosh(X @ z / 2) ** 2
    for v in vectors:  # the second call uses the cached kernels
        np.testing.assert_allclose(model.hessian_vector_product(z, v), -X.T @ (weights * (X @ v)) - v / 4)


@pytest.mark.parametrize("name", DATA)
def test_maps_mix_with_arrays_in_memory(name, maps):
    model = fe.Model(cases.grouped, **DATA | {name: maps[name]})
    cases.assert_same_density(model, fe.Model(cases.grouped, **DATA))


@pytest.mark.parametrize("convert", [np.float32, np.int16, np.asfortranarray, lambda X: X.astype(">f8")])
def test_any_type_and_order(convert, maps, write_memory_map, monkeypatch):
    monkeypatch.setattr(partitions, "MAX_CACHED_BYTES", 4000)  # so some partitions are prepared at every call
    X = convert(DATA["X"])
    model = fe.Model(cases.logistic, **maps | {"X": write_memory_map(X)})
    cases.assert_same_density(model, fe.Model(cases.logistic, **DATA | {"X": X}))


def test_closures_strides_and_two_lengths(write_memory_map):
    def make_model(first, second):
        def two_stream_model():
            mean = fe.sample("mean", dist.Normal(0, 1))
            fe.sample("first", dist.Normal(mean, 1), obs=first)
            fe.sample("second", dist.Normal(mean, 2), obs=second)

        return fe.Model(two_stream_model)

    y = DATA["y"]
    model = make_model(write_memory_map(y), write_memory_map(y)[::-3])
    cases.assert_same_density(model, make_model(y, y[::-3]))
    assert model._has_streams


def test_arithmetic_on_a_map_is_ordinary_data(maps):
    doubled = maps["y"].copy()
    model = fe.Model(
        lambda y: fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(y, 1)), 1), obs=y), doubled
    )
    before = model.log_density(np.zeros(cases.ROWS))
    doubled *= 2
    assert model.log_density(np.zeros(cases.ROWS)) == before


def test_fit_predict_save_and_pickle(maps, tmp_path):
    model, loaded = fe.Model(cases.linear, **maps), fe.Model(cases.linear, **DATA)
    fit, expected = fe.fit(model, seed=0), fe.fit(loaded, seed=0)
    assert fit.converged
    np.testing.assert_allclose(fit.q.mean, expected.q.mean, atol=1e-3)
    np.testing.assert_allclose(fit.summary()["sigma"].sd, expected.summary()["sigma"].sd, rtol=0.01)
    draws = fit.sample(3, seed=0)
    np.testing.assert_allclose(model.log_likelihood(draws)["y"], loaded.log_likelihood(draws)["y"])
    np.testing.assert_allclose(*(x.posterior_predictive(draws, seed=0)["y"] for x in (model, loaded)))
    fit.save(tmp_path / "fit")
    np.testing.assert_array_equal(fe.load(tmp_path / "fit", model).q.mean, fit.q.mean)
    with pytest.raises(ModelError, match="not of this model"):
        fe.load(tmp_path / "fit", model.with_data(**maps | {"y": DATA["y"] + 1}))
    cases.assert_same_density(pickle.loads(pickle.dumps(model)), loaded)


def test_threads_change_no_bit(maps):
    model = fe.Model(cases.logistic, **maps)
    q = fe.MeanField(np.zeros(model.dim), np.ones(model.dim))
    assert fe.elbo(model, q, seed=0, threads=1).value == fe.elbo(model, q, seed=0, threads=2).value


def test_interactions_are_those_in_memory(maps):
    streamed, loaded = (fe.Model(cases.grouped, **data).find_interactions() for data in (maps, DATA))
    np.testing.assert_array_equal((streamed.T @ streamed).toarray(), (loaded.T @ loaded).toarray())


ROW_COUPLINGS = {
    "slices or indexes the rows": lambda y, z: -((y[1:] - z * y[:-1]) ** 2),
    "slices or indexes": lambda y, z: -((y - z * y[::-1]) ** 2),
    "indexes the rows": lambda y, z: -((y - y[0] * z) ** 2),
    "sum or maximum over all rows": lambda y, z: -((y - np.mean(np.exp(z * y))) ** 2),
    "over all rows that depends on a latent": lambda y, z: np.log(np.sum(np.exp(z * y))),
    "accumulates rows": lambda y, z: -((np.cumsum(y) - z) ** 2),
    "scan": lambda y, z: -(fe.scan(lambda h, x: (z * h + x, h), 0.0, y)[1] ** 2),
    "not a sum over the rows": lambda y, z: -((y[:, None] - z * y) ** 2),
}


@pytest.mark.parametrize("cause", ROW_COUPLINGS)
def test_mixed_rows_are_exact_for_a_column_and_refused_for_a_matrix(cause, maps):
    def coupled_model(data):
        fe.factor("f", ROW_COUPLINGS[cause](data[:, 0], fe.sample("z", dist.Normal(0, 1))))

    cases.assert_same_density(
        fe.Model(coupled_model, maps["y"][:, None]), fe.Model(coupled_model, DATA["y"][:, None])
    )
    model = fe.Model(coupled_model, maps["X"])
    with pytest.raises(ModelError, match=f"site 'f' .*{cause}.*np.array"):
        model.log_density(np.zeros(model.dim))


def test_a_latent_for_each_row_reads_a_matrix_in_place(maps, write_memory_map):
    def row_effects(X, y):
        own = fe.sample("own", dist.Normal(y, 1))
        fe.sample("y", dist.Normal((X - 1) @ cases.sample_coefficients(X) + own, 1), obs=y)

    cases.assert_same_density(*(fe.Model(row_effects, data["X"], data["y"]) for data in (maps, DATA)))
    invalid_data = np.where(np.arange(cases.ROWS)[:, None] == 200, np.nan, DATA["X"])
    model = fe.Model(row_effects, write_memory_map(invalid_data), maps["y"])
    with pytest.raises(ModelError, match=r"'y'.* row 200"):
        model.log_density(np.zeros(model.dim))


@pytest.mark.parametrize("use", [np.unique, lambda y: y[y > 0], lambda y: float(y[0])])
def test_untraceable_uses_name_the_map(use, maps):
    with pytest.raises(TracingError, match="Memory-mapped and Dask arrays"):
        fe.Model(use, maps["y"])


@pytest.mark.parametrize(
    ("function", "name", "value", "message"),
    [
        (cases.linear, "y", np.nan, "site 'y' at row 200"),
        (cases.linear, "X", np.inf, "site 'y' at row 200"),
        (cases.logistic, "label", 2, "site 'label' at row 200"),
        (cases.softmax, "group", 5, "site 'group' at row 200"),
    ],
)
def test_bad_rows_are_named(function, name, value, message, maps, write_memory_map):
    invalid_data = DATA[name].copy()
    invalid_data[200] = value
    model = fe.Model(function, **maps | {name: write_memory_map(invalid_data)})
    with pytest.raises(ModelError, match=message):
        fe.fit(model, seed=0)


@pytest.mark.parametrize("bad", [-4, 3])
def test_indices_are_checked(bad, write_memory_map):
    def lookup(index):
        fe.factor("f", fe.sample("z", dist.Normal(np.zeros((3, 3)), 1))[index * 0 + 1, index])

    with pytest.raises(ModelError, match=f"index {bad} is out of range"):
        fe.Model(lookup, write_memory_map(np.where(np.arange(cases.ROWS) == 200, bad, 0)))


@pytest.mark.parametrize("function", [cases.logistic, cases.grouped])
def test_minibatches_reach_the_optimum(function, maps):
    fit = fe.fit(fe.Model(function, **maps), batch_size=32, seed=0)
    expected = fe.fit(fe.Model(function, **DATA), seed=0)
    assert fit.elbo.value == pytest.approx(expected.elbo.value, abs=0.2)


def test_a_guide_reads_maps(maps):
    def guide(X, y, label, group):
        fe.sample("beta", dist.Normal(fe.param("loc", np.zeros(3)) + X.mean(0), 0.1))

    (actual, gradient), (expected, expected_gradient) = (
        fe.elbo_and_grad(fe.Model(cases.logistic, **data), fe.Guide(guide), seed=0) for data in (maps, DATA)
    )
    assert actual.value == pytest.approx(expected.value, rel=1e-12)
    np.testing.assert_allclose(gradient["loc"], expected_gradient["loc"], rtol=1e-11)


def test_minibatches_refuse_shifted_rows(maps):
    lagged = fe.Model(lambda y: fe.factor("f", -((y[1:] - fe.sample("z", dist.Normal())) ** 2)), maps["y"])
    with pytest.raises(ModelError, match=r"shifts.* the rows of a memory map"):
        fe.fit(lagged, batch_size=32)


def test_nan_in_a_whole_column_is_named(write_memory_map):
    y = write_memory_map(np.where(np.arange(cases.ROWS) == 200, np.nan, DATA["y"]))
    model = fe.Model(lambda: fe.sample("lag", dist.Normal(fe.sample("z", dist.Normal()), 1), obs=y[1:]))
    with pytest.raises(ModelError, match="site 'lag' at row 199"):
        model.log_density([0.0])


def test_masked_nan_drops_out(write_memory_map):
    def normal_mean_model(y):
        fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 1).mask(~np.isnan(y)), obs=y)

    y = np.where(np.arange(cases.ROWS) < 200, np.nan, DATA["y"])
    cases.assert_same_density(
        fe.Model(normal_mean_model, write_memory_map(y)), fe.Model(normal_mean_model, y)
    )


def test_nan_at_a_point_names_the_row(maps):
    model = fe.Model(lambda y: fe.factor("f", np.log(fe.sample("z", dist.Normal(0, 1)) - y)), maps["y"])
    with pytest.raises(ModelError, match=f"site 'f' at row {np.argmax(DATA['y'] > 3)}"):
        model.log_density([3.0])


def test_records_are_refused(write_memory_map):
    with pytest.raises(ModelError, match="fields of records"):
        fe.Model(lambda x: None, write_memory_map(np.zeros(3, [("a", float)])))


@pytest.mark.parametrize(("function", "kind"), [(cases.linear, "f8"), (cases.logistic, "f4")])
def test_memory_stays_far_below_the_data(function, kind, write_memory_map, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_SIZE", 2**17)
    monkeypatch.setattr(partitions, "MAX_CACHED_BYTES", 2**21)
    rng = np.random.default_rng(0)
    X, y = write_memory_map(rng.random((80_000, 50), kind)), write_memory_map(rng.integers(2, size=80_000))
    small = fe.Model(function, X[:2500], y[:2500], y[:2500], None)
    small.log_density(np.zeros(small.dim))  # compiling takes memory of its own
    tracemalloc.start()
    try:
        fe.Model(function, X, y, y, None).log_density(np.zeros(small.dim))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * X.size / 3


@pytest.mark.parametrize("from_matrix", [False, True])
def test_mapped_groups_get_their_correlations_wherever_their_labels_lie(write_memory_map, from_matrix):
    def groups(labels, y):
        centre = fe.sample("centre", dist.Normal(fe.param("guess", 0.0), 1))
        effect = fe.sample("effect", dist.Normal(centre + np.zeros(400), 1))
        group = labels[:, 0].astype(int) if from_matrix else labels
        fe.sample("y", dist.Normal(effect[group], 1), obs=y)

    labels = np.arange(800) % 400
    labels = np.column_stack([labels, np.ones(800)]) if from_matrix else labels
    fit = fe.fit(fe.Model(groups, write_memory_map(labels), write_memory_map(np.sin(np.arange(800)))), seed=0)
    assert fit.converged
    assert fit.q.sd[0] == pytest.approx((1 + 400 / 1.5) ** -0.5, rel=0.1)
