"""The rewrite to minibatches, and the order in which rows are read."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo._native.batches import select_batch_rows
from fastelbo._native.noise import standard_normal
from fastelbo.fitting.minibatch.guide_objective import GuideObjective


@given(st.integers(0, 2**64 - 1), st.integers(1, 300), st.data())
def test_every_epoch_reads_every_row_once(key, length, data):
    size = data.draw(st.integers(1, length))
    stream = np.concatenate(
        [select_batch_rows(key, step, size, length) for step in range(3 * length // size + 1)]
    )
    assert (np.sort(stream[: 3 * length].reshape(3, length)) == np.arange(length)).all()


def test_batches_of_sorted_data_are_random_samples():
    batches = np.array([select_batch_rows(7, step, 512, 100_000) for step in range(1000)])
    for marked in batches < 50_000, batches % 2 == 0, batches % 317 < 158:
        assert marked.sum(axis=1).var() == pytest.approx(128, rel=0.15)
    pairs = np.array([select_batch_rows(key, 0, 2, 7) for key in range(8000)])
    assert stats.chisquare(np.unique(pairs @ [7, 1], return_counts=True)[1]).pvalue > 1e-3


def regression_model(X, group, y, seen):
    beta = fe.param("beta", np.linspace(-1, 1, X.shape[1]))
    effect = fe.param("effect", [0.5, -1.0, 2.0])
    offset = fe.param("offset", np.linspace(0, 1, 2 * len(y)).reshape(2, -1))
    with fe.plate("row", len(y)) as row:
        mean = X[row] @ beta + effect[group] + offset[:, row].sum(axis=0)
        fe.sample("y", dist.StudentT(4, mean, 1).mask(seen), obs=fe.subsample(y, event_dim=0))
    fe.factor("penalty", -beta @ beta)


@pytest.mark.parametrize(("size", "columns", "order"), [(1, 2, "C"), (4, 12, "F"), (20, 12, "C")])
def test_an_epoch_of_batches_sums_to_the_full_objective(size, columns, order):
    rng = np.random.default_rng(0)
    X, seen = np.asarray(rng.standard_normal((40, columns)), order=order), np.arange(40) != 5
    X[5] = np.nan
    model = fe.Model(regression_model, X, rng.integers(3, size=40), rng.standard_normal(40), seen)
    guide = fe.Guide(lambda *data: None)
    objective = GuideObjective(model, guide, size)
    point = objective.make_point({})
    objective.optimiser.start(point, 0.0)
    total = objective.optimiser.run(3, 0, 40 // size)
    assert total * size / 40 == pytest.approx(reference.elbo(model, guide, draws=1).value, rel=1e-12)
    assert (objective.optimiser.compute_average() == point).all()


def test_model_and_guide_get_the_same_rows_and_a_step_moves_only_those():
    def model(x):
        with fe.plate("row", len(x)):
            fe.sample("x", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 1), obs=x)

    def guide(x):
        with fe.plate("row", len(x), subsample_size=3) as row:
            fe.sample("z", dist.Normal(fe.param("loc", np.zeros(len(x)))[row] + x[row] / 4, 1))

    x = np.arange(10.0)
    objective = GuideObjective(fe.Model(model, x), fe.Guide(guide), None)
    objective.optimiser.start(np.zeros(10), 0.1)
    rows, noise = select_batch_rows(5, 2, 3, 10), standard_normal(5, 1, 3, 2)[0]
    z = x[rows] / 4 + noise
    expected = stats.norm.logpdf(z) + stats.norm.logpdf(x[rows], z) - stats.norm.logpdf(noise)
    assert objective.optimiser.run(5, 2, 1) == pytest.approx(10 / 3 * expected.sum())
    assert set(np.flatnonzero(objective.optimiser.compute_average())) == set(rows)


def walk_model(y):
    steps = fe.sample("steps", dist.Normal(np.zeros(len(y)), 1))
    fe.sample("y", dist.Normal(np.cumsum(steps), 1), obs=y)


def centred_model(y):
    with fe.plate("row", len(y)):
        z = fe.sample("z", dist.Normal(0, 1))
        fe.sample("y", dist.Normal(z - z.mean(), 1), obs=y)


def one_event_model(y):
    fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 1), obs=y.sum())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (walk_model, "'y' are computed together"),
        (centred_model, "'y' reads.*across rows"),
        (one_event_model, "a sum over rows"),
    ],
)
def test_a_model_that_cannot_be_subsampled_is_refused_with_the_reason(function, reason):
    with pytest.raises(fe.ModelError, match=f"cannot be fitted by minibatches.*{reason}"):
        fe.fit(fe.Model(function, np.arange(12.0)), batch_size=3)


def test_subsample_checks_the_rows():
    def model(x):
        with fe.plate("row", len(x), subsample_size=2):
            fe.subsample(x, event_dim=0)

    with pytest.raises(fe.ModelError, match=r"plate 'row' has size 4.*Check event_dim"):
        fe.Model(model, np.ones((4, 3)))


def network_model(x, y):
    with fe.plate("row", len(y)):
        mean = fe.dense("mean", x, [96, 1], np.tanh)[:, 0] + fe.param("offset", np.zeros(len(y)))
        fe.sample("y", dist.Normal(mean, 1), obs=y)


def wide_model(x, y):
    fe.sample("y", dist.Normal(x @ fe.param("beta", np.ones(x.shape[1])), 1), obs=y)


@pytest.mark.parametrize(("function", "rows", "shards"), [(network_model, 512, 4), (wide_model, 10_240, 1)])
def test_threads_change_no_bit_of_the_steps(function, rows, shards):
    """A network's batch is cut into shards, and the rows of large data are read ahead."""
    rng = np.random.default_rng(0)
    model = fe.Model(function, rng.standard_normal((rows, 128)), rng.standard_normal(rows))
    guide, ends = fe.Guide(lambda *data: None), []
    for threads in 1, 3:
        objective = GuideObjective(model, guide, 256, threads)
        objective.optimiser.start(objective.make_point({}), 1e-3)
        ends.append([objective.run(key, 0, 25, moving=True, averaging=True) for key in range(4)])
        point = objective.optimiser.compute_average()
        objective.optimiser.start(point, 0.0)
        ends[-1].append(objective.measure(5, 0, 10, flips=3, two_point=True))
        ends[-1] += [*point, *objective.optimiser.get_gradient_sum()]
    assert (objective.batch.shards, ends[0]) == (shards, ends[1])
    objective.optimiser.start(point, 0.0)
    expected = reference.elbo(model, objective.build_result(point)[0], draws=1).value
    assert objective.run(9, 0, rows // 256, moving=False) * 256 / rows == pytest.approx(expected, rel=1e-12)


def test_the_gradients_of_the_shards_add_up():
    rng = np.random.default_rng(0)
    model = fe.Model(network_model, rng.standard_normal((512, 128)), rng.standard_normal(512))
    objective = GuideObjective(model, fe.Guide(lambda *data: None), 256)
    point = objective.make_point({})
    objective.optimiser.start(point, 1.0)
    objective.run(4, 0, 1, moving=True)
    seen = np.isin(np.arange(512), select_batch_rows(4, 0, 256, 512))

    def masked_model(x, y):
        mean = fe.dense("mean", x, [96, 1], np.tanh)[:, 0] + fe.param("offset", np.zeros(len(y)))
        fe.sample("y", dist.Normal(mean, 1).mask(seen), obs=y)

    _, gradient = reference.elbo_and_grad(
        fe.Model(masked_model, *model._args), fe.Guide(lambda *data: None), draws=1
    )
    for name, value in objective.build_result(objective.optimiser.compute_average())[
        1
    ].items():  # Adam's first step is a sign
        assert (np.sign(value - model.params[name]) == np.sign(gradient[name])).all()
