import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from result_models import Y, compute_groups_posterior, groups, make_fit
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.approximations.base import get_site_shapes
from fastelbo.distributions import constraints
from fastelbo.results import Summary, marginals, summarise_draws

LEVELS = [0.05, 0.5, 0.95]


def compute_statistics(function, loc, scale):
    model = fe.Model(function)
    q = fe.MeanField(np.broadcast_to(loc, model.dim), np.broadcast_to(scale, model.dim))
    return marginals.summarise_marginals(model, q, get_site_shapes(model), seed=0, threads=1)


@given(arrays(float, array_shapes(min_dims=1, max_dims=3, min_side=2), elements=st.floats(-1e6, 1e6)))
def test_statistics_of_draws_match_numpy(draws):
    expected = [draws.mean(axis=0), draws.std(axis=0, ddof=1), *np.quantile(draws, LEVELS, axis=0)]
    statistics = summarise_draws({"x": draws})
    np.testing.assert_allclose(statistics["x"], expected, rtol=1e-9, atol=1e-8)
    assert "nan" not in str(Summary(statistics))


def test_one_draw_is_refused():
    with pytest.raises(ValueError, match="site 'x' must hold two or more draws"):
        summarise_draws({"x": [1.0]})


@pytest.mark.parametrize("family", ["fullrank", "lowrank", "sparse"])
def test_latent_and_derived_sites_match_the_closed_form(family):
    mean, covariance, _ = compute_groups_posterior(Y)
    summary = fe.fit(fe.Model(groups, Y), family=family, seed=0).summary()
    rows = np.eye(5)
    for name, weights in {"mu": rows[:1], "theta": rows[1:], "effect": rows[1:] - rows[0]}.items():
        sd = np.sqrt(np.diag(weights @ covariance @ weights.T))
        assert np.all(np.abs(summary[name].mean - weights @ mean) < 0.03 * sd)
        assert np.all(np.abs(summary[name].q95 - weights @ mean - 1.644854 * sd) < 0.05 * sd)
        np.testing.assert_allclose(summary[name].sd, sd, rtol=0.01)


@pytest.mark.parametrize("scale", [1e-4, 0.5, 3.0])
def test_positive_and_bounded_sites_are_exact(scale):
    def function():
        fe.sample("positive", dist.HalfNormal(1))
        fe.sample("below", dist.ImproperUniform(constraints.less_than(2.0), (), ()))
        fe.sample("unit", dist.Beta(1, 1))

    found, lognormal = compute_statistics(function, 0.7, scale), stats.lognorm(scale, scale=np.exp(0.7))
    mean, sd, quantiles = lognormal.mean(), lognormal.std(), lognormal.ppf(LEVELS)
    np.testing.assert_allclose(found["positive"], [mean, sd, *quantiles], rtol=1e-6)
    np.testing.assert_allclose(found["below"], [2 - mean, sd, *(2 - quantiles[::-1])], rtol=1e-6)
    mean = stats.norm.expect(lambda x: special.expit(0.7 + scale * x))
    variance = stats.norm.expect(lambda x: (special.expit(0.7 + scale * x) - mean) ** 2)
    np.testing.assert_allclose(found["unit"][:2], [mean, np.sqrt(variance)], rtol=1e-4)


def test_a_site_whose_bound_is_latent_is_not_taken_for_elementwise():
    def function():
        fe.sample("inner", dist.Uniform(0, fe.sample("outer", dist.HalfNormal(1))))

    assert compute_statistics(function, 0.0, 0.5)["inner"].mean == pytest.approx(
        0.5 * np.exp(0.125), rel=0.01
    )


def test_several_passes_over_the_draws_give_what_one_does(monkeypatch):
    def function():
        fe.sample("shares", dist.Dirichlet(np.ones(5)))
        fe.deterministic("none", np.zeros(0))

    monkeypatch.setattr(marginals, "_MAX_DRAWS", 1000)
    whole = compute_statistics(function, 0.0, 1.0)
    monkeypatch.setattr(marginals, "_MAX_BUFFER_ELEMENTS", 2000)
    np.testing.assert_array_equal(compute_statistics(function, 0.0, 1.0)["shares"], whole["shares"])
    assert whole["shares"].mean.sum() == pytest.approx(1) and whole["none"].mean.shape == (0,)


def test_100_000_latents_stay_readable_and_small():
    def function():
        with fe.plate("unit", 100_000):
            rate = fe.sample("rate", dist.LogNormal(0, 1))
        fe.deterministic("rows", rate[:, None] * np.arange(3))

    fit = make_fit(fe.Model(function), fe.MeanField(np.zeros(100_000), np.ones(100_000)))
    assert fit.verdict == ""
    tracemalloc.start()
    summary = fit.summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6 and len(str(summary).splitlines()) < 20
    assert "99,990 more of rate" in str(summary) and "Left out for size: 'rows'" in str(summary)
    np.testing.assert_allclose(summary["rate"].mean, np.exp(0.5))


def test_sites_can_be_chosen():
    fit = fe.fit(fe.Model(groups, Y), seed=0)
    assert list(fit.summary("theta")) == ["theta"] and list(fit.summary(["effect", "mu"])) == ["effect", "mu"]
    with pytest.raises(ValueError, match="'y' is not a latent or deterministic site"):
        fit.summary("y")


@pytest.mark.parametrize(
    ("mean", "sd"), [(0, 1), (-61234.5, 9000), (1e6, 1e-3), (3e-12, 1e-13), (1e20, 1e15)]
)
def test_printed_numbers_keep_the_digits_that_matter(mean, sd):
    statistics = summarise_draws({"x": mean + sd * np.random.default_rng(0).normal(size=100)})
    printed = [float(cell) for cell in str(Summary(statistics)).splitlines()[1].split()[1:]]
    np.testing.assert_allclose(printed, statistics["x"], rtol=0, atol=0.01 * sd)


def test_many_sites_are_truncated():
    summary = Summary(summarise_draws({f"x{k}": [0.0, 1.0] for k in range(1000)}))
    assert str(summary).endswith("... and 900 more sites") and len(summary) == 1000


def test_names_are_escaped():
    name = "<script>\"a'\n&"
    fit = fe.fit(fe.Model(lambda: fe.sample(name, dist.Normal(np.zeros(100), 1))), seed=0)
    assert "<script>" not in fit.summary()._repr_html_() and "&lt;script&gt;" in fit.summary()._repr_html_()
    assert f"{name!r}[0]" in str(fit.summary())
    with pytest.warns(fe.ConvergenceWarning):
        flat = fe.fit(
            fe.Model(lambda: fe.sample(name, dist.ImproperUniform(constraints.real, (), ()))), seed=0
        )
    assert "<script>" not in flat._repr_html_() and "&lt;script&gt;" in flat._repr_html_()


def test_a_data_frame_has_every_element():
    draws = {"a": np.arange(5.0), "none": np.empty((5, 0)), "b": np.arange(1000.0).reshape(5, 100, 2)}
    frame = Summary(summarise_draws(draws)).to_frame()
    assert frame.shape == (201, 5) and list(frame.index[:3]) == ["a", "b[0, 0]", "b[0, 1]"]
    column = draws["b"][:, 99, 0]
    expected = [column.mean(), column.std(ddof=1), *np.quantile(column, [0.05, 0.5, 0.95])]
    np.testing.assert_allclose(frame.loc["b[99, 0]", ["mean", "sd", "q5", "median", "q95"]], expected)
    assert Summary({}).to_frame().shape == (0, 5)
