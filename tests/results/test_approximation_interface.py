"""A family and a guide that define the same q give the same results through every consumer."""

import numpy as np
import pytest
from result_models import make_fit, unit
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist

LOC, SCALE = 1.5, 1.2
LOG_EVIDENCE = stats.norm(0, 2**0.5).logpdf(2.0)
KL = np.log(0.5**0.5 / SCALE) + SCALE**2 + (LOC - 1) ** 2 - 0.5  # the posterior is N(1, 1 / 2)


def guide(y):
    fe.deterministic("doubled", 2 * fe.sample("z", dist.Normal(fe.param("loc", LOC), SCALE)))


@pytest.fixture(scope="module", params=["meanfield", "guide"])
def fit(request):
    model = fe.Model(unit, 2.0)
    q = fe.Guide(guide).complete(model) if request.param == "guide" else fe.MeanField([LOC], [SCALE])
    return make_fit(model, q, request.param)


def test_diagnostics_and_summary_match_the_closed_form(fit):
    assert type(fit) is fe.Fit
    assert fit.elbo.value == pytest.approx(LOG_EVIDENCE - KL, abs=4 * fit.elbo.stderr)
    assert fit.elbo.stderr < 0.05
    assert fit.verdict == "" if fit.family == "guide" else "'z' by" in fit.verdict  # q is 0.7 SD off centre
    statistics = fit.summary("z")["z"]
    assert (statistics.mean, statistics.sd) == pytest.approx((LOC, SCALE), abs=0.02)
    assert stats.kstest(fit.sample(2000, seed=0)["z"], stats.norm(LOC, SCALE).cdf).pvalue > 0.001


def test_arviz_gets_only_the_sites_of_the_model(fit):
    pytest.importorskip("arviz")
    assert list(fit.to_arviz(10).posterior) == ["z"]


def test_evidence_gives_the_kl_of_q(fit):
    result = fe.evidence(fit.model, fit, seed=0, starts=1)
    assert result.log_evidence.value == pytest.approx(LOG_EVIDENCE, abs=0.03)
    assert result.kl.value == pytest.approx(KL, abs=4 * result.kl.stderr)
