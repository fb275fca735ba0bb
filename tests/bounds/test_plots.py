import io
import subprocess
import sys

import numpy as np
import pytest
from bound_cases import FAMILIES, LOG_EVIDENCE, make_gaussian_model
from matplotlib import pyplot
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import plots

NAME = r"$\not{maths$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def fit():
    def model():
        fe.sample("many", dist.Normal(np.zeros((5, 4)), 1))
        fe.sample(NAME, dist.LogNormal(0, 0.3))

    return fe.fit(fe.Model(model), seed=0)


def test_the_overview_shows_the_trace_and_every_site(fit):
    figure = fit.plot(fe.refine(fit.model, fit.q, seed=0))
    figure.savefig(io.BytesIO(), dpi=30)
    trace, *panels = figure.axes
    np.testing.assert_allclose(trace.lines[0].get_ydata(), fit.trace.elbo - fit.trace.elbo[-1])
    assert [ax.get_title("left") for ax in panels[-2:]] == ["many[2, 2]", NAME]
    refined, q_line = panels[-1].lines
    for line, tolerance in (refined, 0.3), (q_line, 0.1):
        np.testing.assert_allclose(line.get_ydata(), stats.lognorm(0.3).pdf(line.get_xdata()), atol=tolerance)


def test_sites_choose_the_panels(fit):
    assert len(plots.marginals(fit, sites=NAME).axes) == 1
    with pytest.raises(ValueError, match="'other'"):
        plots.marginals(fit, sites="other")
    with pytest.raises(TypeError, match="refine"):
        fit.plot(fit)


def test_fixed_elements_get_no_panel():
    fit = fe.fit(fe.Model(lambda: fe.sample("L", dist.LKJCholesky(2, 2.0))), seed=0)
    assert [ax.get_title("left") for ax in plots.marginals(fit, seed=0).axes] == ["L[1, 0]", "L[1, 1]"]


def test_tightening_draws_the_bounds():
    model, q = make_gaussian_model(), FAMILIES["meanfield"]
    ax = plots.tightening(model, q, evidence=fe.evidence(model, q, seed=0), draws=4096, seed=0)
    sizes, values = ax.containers[0].lines[0].get_data()
    expected = [fe.iw_elbo(model, q, k=int(k), draws=4096, seed=0).value for k in sizes]
    np.testing.assert_allclose(np.array(values, float), expected)
    assert ax.lines[0].get_ydata()[0] == pytest.approx(LOG_EVIDENCE, abs=0.1)


def test_jensens_gap_spans_the_elbo_and_the_evidence():
    model, q = make_gaussian_model(), FAMILIES["meanfield"]
    low, high = plots.jensen_gap(model, q, seed=0).lines[-1].get_ydata()
    assert low == pytest.approx(fe.elbo(model, q, draws=16_384, seed=0).value)
    assert high == pytest.approx(LOG_EVIDENCE, abs=0.05)
    narrow = plots.jensen_gap(model, fe.MeanField(q.loc + 3, 0.2 * q.scale), seed=0)
    assert narrow.lines[-1].get_label().startswith("KL ≳")


def test_a_missing_matplotlib_raises_an_install_hint():
    code = "import sys; sys.modules['matplotlib'] = None; import fastelbo; import fastelbo.plots"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert "pip install matplotlib" in result.stderr


def test_a_discrete_site_is_drawn_over_its_refined_draws():
    def model():
        mean = fe.sample("mean", dist.Normal(0, 1))
        fe.sample("y", dist.Normal(mean + fe.sample("on", dist.Bernoulli(0.5)), 1), obs=1.0)

    fit = fe.fit(fe.Model(model), seed=0)
    (panel,) = plots.marginals(fit, fe.refine(fit.model, fit, seed=0), sites="on", seed=0).axes
    assert panel.get_title("left") == "on" and len(panel.lines) == 2
