import sys

import numpy as np
import pytest
from result_models import Y, groups, standard_normal
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist

arviz = pytest.importorskip("arviz")


@pytest.fixture(scope="module")
def fit():
    return fe.fit(fe.Model(groups, Y), seed=0)


def test_groups_hold_the_right_numbers_under_plate_names(fit):
    data = fit.to_arviz(200, seed=1, coords={"group": list("abcd")})
    assert data.posterior["effect"].dims == data.log_likelihood["y"].dims == ("chain", "draw", "group")
    assert data.observed_data["y"].sel(group="b") == Y[1]
    mu, theta = data.posterior["mu"].values[0], data.posterior["theta"].values[0]
    np.testing.assert_array_equal(theta, fit.sample(200, seed=1)["theta"])
    pointwise = stats.norm(theta).logpdf(Y)
    np.testing.assert_allclose(data.log_likelihood["y"][0], pointwise)
    log_p = stats.norm(0, 2).logpdf(mu) + np.sum(stats.norm(mu[:, None]).logpdf(theta) + pointwise, axis=1)
    np.testing.assert_allclose(data.sample_stats["lp"][0], log_p)
    np.testing.assert_allclose(data.sample_stats["log_q"][0], fit.q.log_prob(np.column_stack([mu, theta])))


@pytest.mark.filterwarnings("ignore")
def test_arviz_can_use_the_result(fit):
    data = fit.to_arviz(4000)
    assert float(arviz.summary(data, kind="stats").loc["mu", "sd"]) == pytest.approx(fit.q.sd[0], rel=0.05)
    assert arviz.loo(data, pointwise=True).pareto_k.shape == (4,)
    np.testing.assert_array_equal(data.posterior["mu"], fit.to_arviz(4000).posterior["mu"])


@pytest.mark.parametrize("plate", ["theta", "draw", "a/b"])
def test_plate_names_that_xarray_would_misread(plate):
    data = fe.fit(fe.Model(groups, Y, plate=plate), seed=0).to_arviz(10)
    assert data.posterior["theta"].shape == (1, 10, 4) and len(data.posterior.data_vars) == 3


def test_site_names_that_xarray_would_misread():
    def function():
        for name in ("a/b", "a.b", "chain"):
            fe.sample(name, dist.Normal(0, 1))

    assert set(fe.fit(fe.Model(function), seed=0).to_arviz(10).posterior.data_vars) == {
        "a.b_",
        "a.b",
        "chain_",
    }


def test_an_opaque_density_has_no_likelihood():
    data = fe.fit(fe.from_gradient(standard_normal, 2), seed=0).to_arviz(10)
    assert data.posterior["z"].dims == ("chain", "draw", "z_dim_0") and "log_likelihood" not in data


def test_refusals_say_what_to_do(fit, monkeypatch):
    with pytest.raises(ValueError, match="coords names 'school'"):
        fit.to_arviz(10, coords={"school": [1]})
    with pytest.raises(fe.LimitError, match="log_likelihood=False"):
        fit.to_arviz(10**8)
    assert "log_likelihood" not in fit.to_arviz(10, log_likelihood=False)
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ModuleNotFoundError, match="pip install arviz"):
        fit.to_arviz()
