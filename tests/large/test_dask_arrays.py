"""Dask arrays give the in-memory answer, with or without a cluster, which may lose a worker."""

import os
import signal

import dask.array as da
import distributed
import numpy as np
import pytest
import streamed_cases as cases

import fastelbo as fe
from fastelbo import reference
from fastelbo.errors import ModelError

DATA = cases.make_data()


def make_dask_arrays(**changes):
    """Every array is chunked differently, and some chunks have one row or none."""
    chunks = {"X": ((100, 0, 1, 120, 80), 2), "y": 70, "label": 301, "group": ((150, 151),)}
    return {name: da.from_array(array, chunks[name]) for name, array in (DATA | changes).items()}


def test_without_a_cluster():
    cases.assert_same_density(
        fe.Model(cases.standardised, **make_dask_arrays()), fe.Model(cases.standardised, **DATA)
    )


def test_unknown_sizes_are_refused():
    y = make_dask_arrays()["y"]
    with pytest.raises(ModelError, match="compute_chunk_sizes"):
        fe.Model(lambda y: None, y[y > 0])


def test_masked_entries_are_not_read():
    model = fe.Model(
        cases.linear, **make_dask_arrays(y=np.ma.masked_array(DATA["y"], np.arange(cases.ROWS) == 250))
    )
    with pytest.raises(ModelError, match="site 'y' at row 250"):
        model.log_density(np.zeros(model.dim))


class TestOnTwoWorkers:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def client(cls):
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with (
            distributed.LocalCluster(2, scheduler_kwargs={"dashboard": False}, **options) as cluster,
            distributed.Client(cluster) as client,
        ):
            yield client

    @pytest.mark.parametrize("function", [cases.standardised, cases.multivariate, cases.mixture])
    def test_graphs_reach_the_workers_intact(self, function):
        model, loaded = fe.Model(function, **make_dask_arrays()), fe.Model(function, **DATA)
        z = cases.make_points(model)
        np.testing.assert_allclose(reference.log_density(model, z), reference.log_density(loaded, z), 1e-12)

    def test_results_match_one_process(self):
        model = fe.Model(cases.linear, **make_dask_arrays() | {"y": DATA["y"]})
        loaded = fe.Model(cases.linear, **DATA)
        q = fe.MeanField(np.zeros(model.dim), np.full(model.dim, 0.1))
        (estimate, gradient), (expected, expected_gradient) = (
            fe.elbo_and_grad(x, q, seed=0) for x in (model, loaded)
        )
        assert estimate.value == pytest.approx(expected.value, rel=1e-12)
        np.testing.assert_allclose(
            [gradient.loc, gradient.scale], [expected_gradient.loc, expected_gradient.scale], rtol=1e-10
        )
        assert fe.elbo(model, q, seed=1).value == pytest.approx(fe.elbo(loaded, q, seed=1).value, rel=1e-12)

    def test_errors_come_back_from_workers(self):
        model = fe.Model(
            cases.logistic, **make_dask_arrays(label=np.where(np.arange(cases.ROWS) == 250, 2, 0))
        )
        with pytest.raises(ModelError, match="site 'label' at row 250"):
            model.log_density(np.zeros(model.dim))

    def test_fit_survives_a_killed_worker(self, client):
        killed = []

        def kill_a_worker(progress):
            if not killed:
                partition_counts = {
                    name: sum("Partition" in str(key) for key in keys)
                    for name, keys in client.has_what().items()
                }
                busiest = max(partition_counts, key=partition_counts.get)
                killed.append(partition_counts[busiest])
                os.kill(client.run(os.getpid)[busiest], signal.SIGKILL)

        fit = fe.fit(fe.Model(cases.linear, **make_dask_arrays()), seed=0, callback=kill_a_worker)
        expected = fe.fit(fe.Model(cases.linear, **DATA), seed=0)
        assert killed[0] > 0
        assert fit.converged
        np.testing.assert_allclose([fit.q.mean, fit.q.sd], [expected.q.mean, expected.q.sd], atol=1e-6)
