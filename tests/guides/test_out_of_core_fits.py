"""Guides, params and minibatches on Dask arrays, and on memory maps that kernels cannot read in place."""

import errno
import io
import tempfile
import tracemalloc

import dask.array as da
import numpy as np
import pytest

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.errors import LimitError
from fastelbo.graph.streams import staging

RNG = np.random.default_rng(0)
X = np.float32(RNG.standard_normal((300, 3))).astype(float)
Y = np.float32(X @ [1, -2, 0.5] + 2 * RNG.standard_normal(300)).astype(float)
COEFFICIENTS, (SQUARED_ERROR,), *_ = np.linalg.lstsq(X, Y)


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(staging, "BLOCK_ELEMENTS", 200)


def to_dask(array):
    return da.from_array(array, ((100, 0, 1, 120, 79), *[2] * (array.ndim - 1)))


def params_model(X, y):
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(X @ fe.param("beta", np.zeros(X.shape[1])), 1), obs=y)


def row_latent_model(X, y):
    spread = fe.param("spread", 1.0, constraint=dist.constraints.positive)
    with fe.plate("row", len(y)):
        effect = fe.sample("effect", dist.Normal(0, spread))
        fe.sample("y", dist.Normal(X @ fe.param("beta", np.zeros(3)) + effect, 1), obs=y)


def amortised_guide(X, y):
    loc = X @ fe.param("slopes", np.zeros(3)) + fe.param("weight", 0.0) * y
    with fe.plate("row", len(y)):
        fe.sample("effect", dist.Normal(loc, fe.param("scale", 1.0, constraint=dist.constraints.positive)))


@pytest.mark.parametrize(
    ("guide", "batch_size"), [(amortised_guide, 30), (amortised_guide, None), (None, None)]
)
def test_params_and_row_latents_on_dask_arrays_reach_the_maximum_likelihood(guide, batch_size):
    model = fe.Model(row_latent_model, to_dask(X), to_dask(Y))
    fit = fe.fit(model, guide=guide, batch_size=batch_size, seed=0, progress=False)
    variance = SQUARED_ERROR / len(Y)
    assert fit.converged
    assert fit.params["beta"] == pytest.approx(COEFFICIENTS, abs=0.02)
    assert fit.elbo.value == pytest.approx(-len(Y) / 2 * (np.log(2 * np.pi * variance) + 1), abs=0.05)


def test_minibatches_on_dask_arrays_give_the_exact_posterior():
    def regression_model(X, y):
        fe.sample("y", dist.Normal(X @ fe.sample("beta", dist.Normal(np.zeros(3), 1)), 1), obs=y)

    q = fe.fit(fe.Model(regression_model, to_dask(X), to_dask(Y)), batch_size=30, seed=0, progress=False).q
    covariance = np.linalg.inv(X.T @ X + np.eye(3))
    assert q.mean == pytest.approx(covariance @ X.T @ Y, abs=0.005)
    assert q.sd == pytest.approx(np.sqrt(covariance.diagonal()), rel=0.05)


@pytest.mark.parametrize("array", [np.float32(X), np.asfortranarray(X)], ids=["float32", "fortran"])
def test_minibatches_read_a_memory_map_of_any_layout(array, tmp_path):
    np.save(tmp_path / "X.npy", array)
    model = fe.Model(params_model, np.load(tmp_path / "X.npy", mmap_mode="r"), Y)
    fit = fe.fit(model, batch_size=30, seed=0, progress=False)
    assert fit.params["beta"] == pytest.approx(COEFFICIENTS, abs=1e-3)


def test_a_dask_array_is_never_held_in_memory():
    features = da.random.default_rng(0).standard_normal((40_000, 50), chunks=(2000, -1))
    model, guide = fe.Model(params_model, features, np.zeros(40_000)), fe.Guide(lambda X, y: None)
    fe.elbo(model.with_data(features[:4000], np.zeros(4000)), guide, draws=1)  # compiles the kernel
    tracemalloc.start()
    try:
        estimate = fe.elbo(model, guide, draws=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert estimate.value == pytest.approx(-20_000 * np.log(2 * np.pi))
    assert peak_bytes < features.nbytes / 3


def test_a_full_disk_is_reported(monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: FullFile())
    with pytest.raises(LimitError, match=r"7,200 bytes.*No space left.*TMPDIR"):
        fe.fit(fe.Model(params_model, to_dask(X), Y))
