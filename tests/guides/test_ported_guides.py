"""Models and guides as a NumPyro user would port them, against closed forms."""

import numpy as np
import pytest
from scipy import stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.distributions import constraints

positive = constraints.positive


def fit_to_convergence(model, guide=None, **options):
    fit = fe.fit(model, guide=guide, seed=0, progress=False, **options)
    assert fit.converged
    return fit


def test_a_beta_guide_for_a_subsampled_coin():
    def coin_model(y):
        fairness = fe.sample("fairness", dist.Beta(10, 10))
        with fe.plate("flip", len(y), subsample_size=20):
            fe.sample("y", dist.Bernoulli(fairness), obs=fe.subsample(y, event_dim=0))

    def guide(y):
        fe.sample("fairness", dist.Beta(*fe.param("counts", np.full(2, 15.0), constraint=positive)))

    fit = fit_to_convergence(fe.Model(coin_model, np.arange(200) < 50), guide)
    assert fit.params["counts"] == pytest.approx([60, 160], rel=0.1)


def test_an_amortised_guide_over_the_last_axis_of_nested_plates():
    def groups_model(y):
        with fe.plate("group", 200, subsample_size=20, dim=-1):
            effect = fe.sample("effect", dist.Normal(0, 1))
            with fe.plate("repeat", 5, dim=-2):
                fe.sample("y", dist.Normal(effect, 1), obs=fe.subsample(y, event_dim=0))

    def guide(y):
        with fe.plate("group", 200, subsample_size=20, dim=-1):
            loc = fe.param("weights", np.zeros(5)) @ fe.subsample(y, event_dim=0)
            fe.sample("effect", dist.Normal(loc, fe.param("scale", 1.0, constraint=positive)))

    params = fit_to_convergence(
        fe.Model(groups_model, np.random.default_rng(0).normal(size=(5, 200))), guide
    ).params
    assert [*params["weights"], params["scale"] ** 2] == pytest.approx([1 / 6] * 6, rel=0.01)


def test_two_plates_with_a_subsample_size():
    def table_model(y):
        mean = fe.sample("mean", dist.Normal(0, 1))
        with (
            fe.plate("a", 40, subsample_size=8, dim=-2) as a,
            fe.plate("b", 50, subsample_size=5, dim=-1) as b,
        ):
            fe.sample("y", dist.Normal(mean, 1), obs=y[a][:, b])

    y = np.random.default_rng(0).normal(2, 1, (40, 50))
    q = fit_to_convergence(fe.Model(table_model, y)).q
    assert (q.mean[0], q.sd[0]) == pytest.approx((y.sum() / 2001, 2001**-0.5), rel=0.01)


def test_a_guide_with_a_cholesky_param():
    def regression_model(X, y):
        beta = fe.sample("beta", dist.Normal(0, 1).expand([3]).to_event(1))
        with fe.plate("row", len(y), subsample_size=100) as row:
            fe.sample("y", dist.Normal(X[row] @ beta, 1), obs=y[row])

    def guide(X, y):
        root = fe.param("root", np.eye(3), constraint=constraints.lower_cholesky)
        fe.sample("beta", dist.MultivariateNormal(fe.param("loc", np.zeros(3)), scale_tril=root))

    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (400, 3))
    y, covariance = rng.normal(X @ [1, 2, 3]), np.linalg.inv(X.T @ X + np.eye(3))
    params = fit_to_convergence(fe.Model(regression_model, X, y), guide).params
    assert params["loc"] == pytest.approx(covariance @ X.T @ y, abs=0.005)
    assert params["root"] @ params["root"].T == pytest.approx(covariance, rel=0.15)


def test_each_rows_q_depends_on_a_shared_draw():
    def hierarchy_model(y):
        mean = fe.sample("mean", dist.Normal(0, 10))
        with fe.plate("row", len(y), subsample_size=10) as row:
            fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(mean, 1)), 1), obs=y[row])

    def guide(y):
        scales, shares = fe.param("scales", np.ones(2), constraint=positive), fe.param("weights", np.zeros(2))
        mean = fe.sample("mean", dist.Normal(fe.param("loc", 0.0), scales[0]))
        with fe.plate("row", len(y), subsample_size=10) as row:
            fe.sample("z", dist.Normal(shares[0] * mean + shares[1] * y[row], scales[1]))

    params = fit_to_convergence(fe.Model(hierarchy_model, np.linspace(0, 6, 100)), guide).params
    expected = [150 / 50.01, 0.5, 0.5, 50.01**-0.5, 0.5**0.5]
    assert [params["loc"], *params["weights"], *params["scales"]] == pytest.approx(expected, rel=0.03)


def test_a_truncated_guide_is_exact_for_a_half_normal_prior():
    def half_model(y):
        fe.sample("y", dist.Normal(fe.sample("z", dist.HalfNormal(1)), 1), obs=y)

    def guide(y):
        scale = fe.param("scale", 1.0, constraint=constraints.interval(0, 2))
        fe.sample("z", dist.TruncatedNormal(fe.param("loc", 1.0), scale, low=0.0))

    assert fit_to_convergence(fe.Model(half_model, 0.5), guide).params == pytest.approx(
        {"loc": 0.25, "scale": 0.7071}, abs=0.01
    )


def mixture_model(y):
    weights = fe.param("weights", np.full(2, 0.5), constraint=constraints.simplex)
    centres = fe.param("centres", [-1.0, 1.0])
    with fe.plate("row", len(y), subsample_size=30) as row:
        fe.sample("y", dist.Normal(centres[fe.sample("label", dist.Categorical(weights))], 1), obs=y[row])


def classifier_guide(y):
    with fe.plate("row", len(y), subsample_size=30) as row:
        fe.sample("label", dist.Categorical(logits=fe.dense("classifier", y[row][:, None], 2)))


@pytest.mark.parametrize("guide", [None, classifier_guide])
def test_a_mixture_reaches_the_answer_of_em(guide, tmp_path):
    y = np.random.default_rng(0).normal(np.repeat([-2, 2], [100, 200]))
    weights, centres = np.full(2, 0.5), np.array([-1.0, 1.0])
    for _ in range(100):
        joint = weights * stats.norm.pdf(y[:, None], centres)
        shares = joint / joint.sum(axis=1, keepdims=True)
        weights, centres = shares.mean(axis=0), y @ shares / shares.sum(axis=0)
    fit_to_convergence(fe.Model(mixture_model, y), guide).save(tmp_path / "fit")
    fit = fe.load(tmp_path / "fit", fe.Model(mixture_model, y), guide)
    assert [*fit.params["weights"], *fit.params["centres"]] == pytest.approx([*weights, *centres], abs=0.02)
    assert fit.elbo.value == pytest.approx(np.log(joint.sum(axis=1)).sum(), abs=0.02)


def test_params_alone_reach_the_maximum_likelihood():
    def line_model(x, y):
        fe.sample("y", dist.Normal(fe.param("level", 0.0) + fe.param("slope", 0.0) * x, 1), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(500, 100, 200)
    y = rng.normal(7 + 0.02 * x)
    params = fit_to_convergence(fe.Model(line_model, x, y)).params
    assert [params["slope"], params["level"]] == pytest.approx(np.polyfit(x, y, 1), rel=0.005)


def test_an_encoder_on_a_memory_map_resumes_from_its_checkpoint(tmp_path):
    def decoder(x):
        with fe.plate("row", len(x), subsample_size=50) as row:
            z = fe.sample("z", dist.Normal(np.zeros((len(row), 3)), 1).to_event(1))
            fe.sample("x", dist.Normal(z, 1).to_event(1), obs=x[row])

    def encoder(x):
        scale = fe.param("scale", 1.0, constraint=positive)
        with fe.plate("row", len(x), subsample_size=50) as row:
            fe.sample("z", dist.Normal(fe.param("slope", 0.0) * x[row], scale).to_event(1))

    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(5000, 3)))
    model = fe.Model(decoder, np.load(tmp_path / "x.npy", mmap_mode="r"))
    with pytest.warns(fe.ConvergenceWarning):
        fe.fit(model, guide=encoder, seed=0, checkpoint=tmp_path / "progress", max_gradients=3000)
    params = fit_to_convergence(model, encoder, checkpoint=tmp_path / "progress").params
    assert params == fit_to_convergence(model, encoder).params
    assert params == pytest.approx({"slope": 0.5, "scale": 0.5**0.5}, rel=0.005)
