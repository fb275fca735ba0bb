import numpy as np
import pytest
from bound_cases import COVARIANCE, FAMILIES, MEAN, compute_covariance
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference


@pytest.mark.parametrize(
    ("prior", "scipy_prior"),
    [
        (dist.LogNormal(0.3, 2), stats.lognorm(2, scale=np.exp(0.3))),
        (dist.Exponential(2), stats.expon(scale=0.5)),
        (dist.Gamma(3, 2), stats.gamma(3, scale=0.5)),
        (dist.Chi2(3), stats.chi2(3)),
        (dist.InverseGamma(3, 2), stats.invgamma(3, scale=2)),
        (dist.HalfNormal(2), stats.halfnorm(scale=2)),
        (dist.Weibull(2, 1.5), stats.weibull_min(1.5, scale=2)),
    ],
)
def test_closed_forms_agree_with_quadrature(prior, scipy_prior):
    q = fe.MeanField([0.4, -1.0], [0.7, 0.2])
    terms = fe.elbo_terms(fe.Model(lambda: fe.sample("x", prior.expand([2]).to_event())), q)
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    z = q.sample(noise=np.column_stack([nodes, nodes]))
    kl = np.average(q.log_prob(z) - (scipy_prior.logpdf(np.exp(z)) + z).sum(axis=1), weights=weights)
    assert (terms.kl.value, terms.kl.stderr) == pytest.approx((kl, 0), abs=1e-9)


@pytest.mark.parametrize("q", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize(
    ("prior", "covariance"),
    [(dist.MultivariateNormal(MEAN, COVARIANCE), COVARIANCE), (dist.Normal(MEAN, 2), 4 * np.eye(3))],
)
def test_the_kl_between_gaussians_is_exact(q, prior, covariance):
    ratio, offset = np.linalg.solve(covariance, compute_covariance(q)), q.mean - MEAN
    kl = 0.5 * (
        np.trace(ratio) - 3 - np.linalg.slogdet(ratio)[1] + offset @ np.linalg.solve(covariance, offset)
    )
    terms = fe.elbo_terms(fe.Model(lambda: fe.sample("x", prior)), q)
    assert (terms.kl.value, terms.kl.stderr) == pytest.approx((kl, 0), abs=1e-10)


def test_the_terms_of_a_hierarchy_add_up():
    def hierarchy():
        mu, tau = fe.sample("mu", dist.Normal(0, 3)), fe.sample("tau", dist.HalfCauchy(1))
        effect = fe.deterministic("twice", 2 * fe.sample("effect", dist.Normal(mu, tau))) / 2
        fe.sample("y", dist.Normal(effect, 1), obs=[1.0, 2.0])
        fe.factor("constant", -1.5)

    model, q = fe.Model(hierarchy), fe.MeanField([0.5, 0.1, 1.0], [0.5, 0.3, 0.4])
    terms, expected = (
        fe.elbo_terms(model, q, draws=300_000, seed=0),
        reference.elbo(model, q, draws=100_000, seed=0),
    )
    assert list(terms.sites) == ["mu", "tau", "effect", "y", "constant"] and terms.closed_form == ("mu",)
    assert sum(map(float, terms.sites.values())) + terms.entropy == pytest.approx(terms.elbo.value)
    assert terms.expected_log_likelihood.value - terms.kl.value == pytest.approx(terms.elbo.value)
    assert abs(terms.elbo.value - expected.value) < 4 * np.hypot(terms.elbo.stderr, expected.stderr)
    y = terms.sites["y"]
    assert abs(y.value - (-np.log(2 * np.pi) - 0.5 - 0.4**2)) < 4 * y.stderr
    assert "exact" in repr(terms)


def test_reports_models_whose_elbo_cannot_be_split():
    q = fe.MeanField([0.0], [1.0])
    assert "up to a constant" in repr(fe.elbo_terms(fe.from_log_density(lambda z: -z @ z, 1), q))
    with pytest.raises(TypeError, match="sites"):
        fe.elbo_terms(fe.from_gradient(lambda z: (0.0, z), 1), q)
    with pytest.raises(fe.ModelError, match="NaN"):
        fe.elbo_terms(fe.from_log_density(lambda z: np.sqrt(z[0]), 1), q)


def test_closed_forms_are_exact_even_from_one_draw():
    model = fe.Model(lambda: fe.sample("x", dist.Normal(2, 1)))
    terms = fe.elbo_terms(model, fe.MeanField([1.0], [1.0]), draws=1, seed=0)
    assert terms.elbo.value == pytest.approx(-0.5)
    assert terms.elbo.stderr == terms.expected_log_likelihood.stderr == terms.kl.stderr == 0
