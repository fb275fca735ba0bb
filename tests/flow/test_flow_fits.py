"""Fits of a flow, and chains in its coordinates, on funnels whose evidence and quantiles are known."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.approximations.flow.affine_map import AffineMap
from fastelbo.approximations.gaussian.base import LOG_2PI
from fastelbo.fitting.flow.graph import select_parents
from fastelbo.fitting.flow.options import GraphOptions
from fastelbo.refinement.hmc.flow_coordinates import make_flow_coordinates

OPTIONS = {"family": "flow", "seed": 0, "progress": False, "correct": False}


def define_funnel():
    """It has no data, so the log evidence is zero and the KL is minus the ELBO."""
    log_scale = fe.sample("log_scale", dist.Normal(0.0, 1.0))
    fe.sample("x", dist.Normal(0.0, np.exp(log_scale)).expand([5]).to_event(1))


def compute_funnel_gradients(z, scale_indices):
    """Each z[:, j] is normal with log SD z[:, scale_indices[j]], or with SD 1 where that index is -1."""
    precisions = np.where(scale_indices >= 0, np.exp(-2 * z[:, scale_indices]), 1)
    gradients = -z * precisions
    for child in np.flatnonzero(scale_indices >= 0):
        gradients[:, scale_indices[child]] += z[:, child] ** 2 * precisions[:, child] - 1
    return gradients


def draw_funnel(scale_indices, count, seed):
    noise = np.random.default_rng(seed).standard_normal((count, len(scale_indices)))
    z = noise * np.where(scale_indices >= 0, np.exp(noise[:, scale_indices]), 1)
    return z, compute_funnel_gradients(z, scale_indices)


@pytest.fixture(scope="module")
def model():
    return fe.Model(define_funnel)


@pytest.fixture(scope="module")
def fit(model):
    return fe.fit(model, **OPTIONS)


def test_flow_removes_the_kl_of_a_funnel(model, fit):
    assert isinstance(fit.q, fe.Flow) and fit.family == "flow" and fit.converged
    assert fe.elbo(model, fit.q.gaussian, draws=20_000, seed=1).value < -1
    assert fe.elbo(model, fit.q, draws=20_000, seed=1).value > -0.03
    assert fit.sample(4000, seed=0)["log_scale"].std() == pytest.approx(1, abs=0.1)
    assert "log_scale" in str(fit.summary())


def test_fit_is_independent_of_thread_count(model, fit):
    assert_array_equal(fe.fit(model, threads=1, **OPTIONS).q.weights, fit.q.weights)


def test_saved_fit_gives_the_same_draws(model, fit, tmp_path):
    fit.save(tmp_path / "flow.fit")
    loaded = fe.load(tmp_path / "flow.fit", model)
    assert loaded.family == "flow"
    assert_array_equal(loaded.sample(5, seed=0)["x"], fit.sample(5, seed=0)["x"])


def test_nuts_start_has_the_variances_of_the_flow(fit):
    assert_allclose(fe.nuts_start(fit, seed=0).inverse_mass_matrix.diagonal(), fit.q.sd**2)


def test_evidence_and_refine_use_the_flow(model, fit):
    estimate = fe.evidence(model, fit, seed=0).log_evidence
    assert abs(estimate.value) < max(4 * estimate.stderr, 0.01) < 0.15
    refined = fe.refine(model, fit, seed=0, progress=False)
    assert refined.sample(2000, seed=0)["log_scale"].std() == pytest.approx(1, abs=0.1)
    assert refined._modes.runs[0].chains.coordinates.flow is fit.q


def test_default_correction_accepts_a_flow(model):
    draws = fe.fit(model, family="flow", seed=0, progress=False).sample(4000, seed=0)["log_scale"]
    levels = np.array([0.05, 0.5, 0.95])
    assert_allclose(ndtr(np.quantile(draws, levels)), levels, atol=0.03)


def test_flow_fits_a_skewed_opaque_density():
    """The logarithm of a standard exponential, whose best Gaussian has a KL of 0.081."""
    model = fe.from_gradient(lambda z: (z[0] - np.exp(z[0]), 1 - np.exp(z)), dim=1)
    assert fe.elbo(model, fe.fit(model, **OPTIONS).q, draws=4000, seed=1).value > -0.005


def test_flow_maximises_an_importance_weighted_bound(model):
    q = fe.fit(model, k=4, **OPTIONS).q
    assert fe.iw_elbo(model, q, k=4, draws=20_000, seed=1).value > -0.02


def test_checkpoint_resumes_a_stopped_fit(model, fit, tmp_path):
    path = tmp_path / "checkpoint"
    stopped = fe.fit(model, checkpoint=path, callback=lambda x: isinstance(x.current_q(), fe.Flow), **OPTIONS)
    assert isinstance(stopped.q, fe.Flow) and not stopped.converged
    for options in {"checkpoint": path}, {"init": stopped}:
        assert fe.elbo(model, fe.fit(model, **options, **OPTIONS).q, draws=20_000, seed=1).value > -0.03


def define_rows(y):
    mean = fe.sample("mean", dist.Normal(0.0, 10.0))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(mean, fe.param("sd", 1.0, constraint=dist.constraints.positive)), obs=y)


def test_flow_keeps_the_fitted_params():
    y = np.random.default_rng(0).normal(1, 3, 50)
    fit = fe.fit(fe.Model(define_rows, y), **OPTIONS)
    assert fit.params["sd"] == pytest.approx(y.std(ddof=1), rel=0.01)
    assert fit.q.sd[0] == pytest.approx(y.std(ddof=1) / np.sqrt(50), rel=0.02)


def test_minibatches_are_refused():
    with pytest.raises(ValueError, match="family='flow' fits on all rows"):
        fe.fit(fe.Model(define_rows, np.zeros(50)), batch_size=10, **OPTIONS)


@pytest.mark.parametrize(
    "scale_indices",
    [np.array([5, 5, 5, 5, 5, -1]), np.array([4, 5, 6, 7, -1, -1, -1, -1]), np.array([599] * 599 + [-1])],
    ids=["shared scale", "own scales", "large"],
)
def test_regression_standardises_a_funnel(scale_indices):
    dim = len(scale_indices)
    gaussian = fe.MeanField(np.zeros(dim), np.ones(dim))
    coordinates = make_flow_coordinates(gaussian, *draw_funnel(scale_indices, 512, seed=0))
    z, gradients = draw_funnel(scale_indices, 200, seed=1)
    u = coordinates.to_whitened(z)
    mapped, log_jacobian, scores = pickle.loads(pickle.dumps(coordinates)).whitening.transform(u, gradients)
    assert_allclose(mapped, z, rtol=1e-7, atol=1e-9)
    assert np.median(np.abs(scores + u)) < 0.1
    log_q = coordinates.log_peak - 0.5 * np.sum(u**2, axis=1) - log_jacobian
    log_sds = np.where(scale_indices >= 0, z[:, scale_indices], 0)
    log_p = np.sum(-0.5 * (z * np.exp(-log_sds)) ** 2 - log_sds - 0.5 * LOG_2PI, axis=1)
    assert abs(np.mean(log_p - log_q)) < 0.02 * dim


def test_pull_back_matches_finite_differences():
    scale_indices = np.array([2, 2, -1])
    z, gradients = draw_funnel(scale_indices, 512, seed=0)
    whitening = make_flow_coordinates(fe.FullRank(np.zeros(3), np.eye(3)), z**3 / 9 + z, gradients).whitening
    u, weights, direction = np.random.default_rng(1).standard_normal((3, 11, 3))

    def compute_value(u):
        z, log_jacobian, _ = whitening.transform(u)
        return np.sum(weights * z, axis=1) + log_jacobian

    expected = (compute_value(u + 1e-6 * direction) - compute_value(u - 1e-6 * direction)) / 2e-6
    assert_allclose(np.sum(whitening.transform(u, weights)[2] * direction, axis=1), expected, rtol=1e-5)


def test_regression_declines_a_gaussian_posterior():
    z = np.random.default_rng(0).standard_normal((512, 3))
    assert make_flow_coordinates(fe.MeanField(np.zeros(3), np.ones(3)), z, -z) is None


def test_large_graph_finds_own_scales_in_the_pattern():
    pairs = np.arange(40).reshape(20, 2)
    scale_indices = np.column_stack([np.full(20, -1), pairs[:, 0]]).ravel()
    indptr = np.concatenate([[0], np.cumsum(np.tile([1, 2], 20))])
    gaussian = fe.SparsePrecision(np.zeros(40), np.tile([1, 0, 1], 20), indptr, pairs[:, [0, 0, 1]].ravel())
    z, gradients = draw_funnel(scale_indices, 2000, seed=0)
    parents = select_parents(
        AffineMap(gaussian), pairs.T.ravel(), z, gradients, GraphOptions(max_all_pairs_dim=0)
    )
    assert np.all(np.any(parents[pairs[:, 1]] == pairs[:, :1], axis=1))
