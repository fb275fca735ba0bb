"""Degenerate models and unusual site names, through a whole analysis."""

import fault_cases as cases
import numpy as np
import pytest
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist

NAMES = ['it\'s "x"', "a\nb\r\x00", "<script>alert(1)</script>", "../up", "{0} for $\\x^{$", "μ\u2028", " "]


def normal_mean_model(y):
    mean = fe.sample("mean", dist.Normal(0, 1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(mean, 1), obs=y)


@pytest.mark.parametrize(
    ("y", "mean", "variance", "evidence"), [([], 0, 1, 0), ([3.0], 1.5, 0.5, stats.norm.logpdf(3, 0, 2**0.5))]
)
def test_zero_rows_and_one_row_give_the_closed_form(y, mean, variance, evidence, tmp_path):
    model = fe.Model(normal_mean_model, np.array(y))
    fe.fit(model, seed=0).save(tmp_path / "fit")
    fit = fe.load(tmp_path / "fit", model)
    assert fit.converged
    np.testing.assert_allclose(
        [*fit.q.mean, *fit.q.sd**2, fit.elbo.value], [mean, variance, evidence], atol=1e-2
    )
    assert fit.summary()["mean"].mean == pytest.approx(mean, abs=1e-2)
    draws = fit.sample(4, seed=0)
    assert model.posterior_predictive(draws, seed=0)["y"].shape == (4, len(y))
    assert model.log_likelihood(draws)["y"].shape == (4, len(y))
    assert fe.evidence(model, fit, seed=0).log_evidence.value == pytest.approx(evidence, abs=1e-2)


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}, {"family": "sparse"}])
def test_a_model_without_latents_says_that_there_is_nothing_to_fit(options):
    def observed_only_model(y):
        with fe.plate("row", len(y)):
            fe.sample("y", dist.Normal(0, 1), obs=y)

    with pytest.raises(ValueError, match="no latent"):
        fe.fit(fe.Model(observed_only_model, [1.0, 2.0, 3.0]), **options)


DECLARATIONS = {
    "latent": lambda: fe.sample("x", dist.Normal(0, 1)),
    "observed": lambda: fe.sample("x", dist.Normal(0, 1), obs=1.0),
    "factor": lambda: fe.factor("x", 1.0),
    "deterministic": lambda: fe.deterministic("x", 1.0),
}


@pytest.mark.parametrize("first", DECLARATIONS)
@pytest.mark.parametrize("second", DECLARATIONS)
def test_a_name_used_twice_is_refused(first, second):
    with pytest.raises(fe.ModelError, match="'x'"):
        fe.Model(lambda: (DECLARATIONS[first](), DECLARATIONS[second]()))


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_stay_text_from_the_kernel_to_the_file_and_the_plot(tmp_path):
    def unusual_names_model():
        for centre, name in enumerate(NAMES):
            with fe.plate(name + "s", 2):
                fe.sample(name, dist.Normal(centre, 1))

    model = fe.Model(unusual_names_model)
    fe.fit(model, seed=0).save(tmp_path / "fit")
    fit = fe.load(tmp_path / "fit", model)
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]
    summary = fit.summary()
    np.testing.assert_allclose([summary[name].mean[0] for name in NAMES], range(len(NAMES)), atol=0.01)
    assert "<script>" not in summary._repr_html_()
    assert list(fit.sample(2, seed=0)) == NAMES
    assert set(NAMES) <= set(fe.elbo_terms(model, cases.make_standard_normal(model), seed=0).sites)
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = fit.plot()
    figure.canvas.draw()
    pyplot.close(figure)
