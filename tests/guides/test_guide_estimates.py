"""The ELBO, its gradient and the tighter bounds, for user-written guides."""

import pickle

import numpy as np
import pytest
from scipy import special, stats

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference
from fastelbo._native.noise import standard_normal

positive = dist.constraints.positive
X = np.array([-6.0, -2.0, 2.0, 6.0])


def unit_model(y):
    fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 1), obs=y)


def normal_guide(y):
    fe.sample("z", dist.Normal(fe.param("loc", 0.5), fe.param("scale", 2.0, constraint=positive)))


def local_model(x):
    with fe.plate("row", len(x)):
        fe.sample("x", dist.Normal(fe.sample("z", dist.Normal(0, 1)), 1), obs=x)


def linear_guide(x):
    with fe.plate("row", len(x)):
        fe.sample("z", dist.Normal(fe.param("slope", 0.3) * x, fe.param("scale", 1.0, constraint=positive)))


def compute_central_difference(bound, guide, name, index=()):
    """A central difference in one element of one param."""
    step = np.zeros(guide.params[name].shape)
    step[index] = 1e-6
    up, down = (bound(guide.with_params({name: guide.params[name] + x})).value for x in (step, -step))
    return (up - down) / 2e-6


@pytest.mark.parametrize("estimator", ["stl", "entropy"])
def test_matches_the_mean_field_family_on_the_same_noise(estimator):
    model, noise = fe.Model(unit_model, np.full(10, 2.0)), standard_normal(1, 37, 1)
    estimate, gradient = fe.elbo_and_grad(model, fe.Guide(normal_guide), noise=noise, estimator=estimator)
    expected, gradients = fe.elbo_and_grad(
        model, fe.MeanField([0.5], [2.0]), noise=noise, estimator=estimator
    )
    assert (estimate.value, estimate.stderr) == pytest.approx((expected.value, expected.stderr))
    assert (gradient["loc"], gradient["scale"]) == pytest.approx((gradients.loc[0], gradients.scale[0]))


def test_the_exact_posterior_has_no_variance():
    guide = fe.Guide(normal_guide, {"loc": 20 / 11, "scale": 11**-0.5})
    estimate, gradient = fe.elbo_and_grad(fe.Model(unit_model, np.full(10, 2.0)), guide, seed=0)
    assert estimate.value == pytest.approx(-12.206515, abs=1e-6)
    assert np.abs([estimate.stderr, *gradient.values()]).max() < 1e-12


def test_a_seed_fixes_the_bits_for_any_threads_and_survives_pickling():
    model, guide = fe.Model(local_model, X), fe.Guide(linear_guide)
    one = fe.elbo_and_grad(model, guide, draws=5003, seed=3, threads=1)
    assert one == fe.elbo_and_grad(model, pickle.loads(pickle.dumps(guide)), draws=5003, seed=3, threads=2)
    assert fe.elbo(model, guide, draws=1, seed=0).stderr == np.inf


DRAWN = [
    (lambda a: dist.Normal(a, 2), stats.norm(1.5, 2)),
    (lambda a: dist.Cauchy(a, 2), stats.cauchy(1.5, 2)),
    (lambda a: dist.Laplace(a, 2), stats.laplace(1.5, 2)),
    (lambda a: dist.Logistic(a, 2), stats.logistic(1.5, 2)),
    (lambda a: dist.Gumbel(a, 2), stats.gumbel_r(1.5, 2)),
    (lambda a: dist.Uniform(a, 4), stats.uniform(1.5, 2.5)),
    (lambda a: dist.LogNormal(0, a), stats.lognorm(1.5)),
    (lambda a: dist.TruncatedNormal(a, 2, low=0), stats.truncnorm(-0.75, np.inf, 1.5, 2)),
    (lambda a: dist.TruncatedNormal(0, a, high=-18), stats.truncnorm(-np.inf, -12, 0, 1.5)),
    (lambda a: dist.TruncatedNormal(0, 1, low=a, high=3), stats.truncnorm(1.5, 3)),
    (lambda a: dist.FoldedDistribution(dist.Normal(a, 1)), stats.foldnorm(1.5)),
    (dist.HalfNormal, stats.halfnorm(0, 1.5)),
    (dist.HalfCauchy, stats.halfcauchy(0, 1.5)),
    (dist.Exponential, stats.expon(0, 1 / 1.5)),
    (lambda a: dist.Weibull(2, a), stats.weibull_min(1.5, 0, 2)),
    (lambda a: dist.Pareto(a, 3), stats.pareto(3, 0, 1.5)),
    (
        lambda a: dist.TransformedDistribution(dist.Normal(0, a), dist.transforms.ExpTransform()),
        stats.lognorm(1.5),
    ),
]


@pytest.mark.parametrize(("make", "expected"), DRAWN)
def test_draws_and_gradients_follow_their_distribution(make, expected):
    model = fe.Model(
        lambda: fe.factor("f", np.sin(fe.sample("z", dist.ImproperUniform(dist.constraints.real, (), ()))))
    )
    guide = fe.Guide(lambda: fe.sample("z", make(fe.param("a", 1.5)))).complete(model)
    assert stats.kstest(guide.sample(model, 4000, seed=0)["z"], expected.cdf).pvalue > 1e-3
    noise = special.ndtri((np.arange(20_000)[:, None] + 0.5) / 20_000)
    slope = compute_central_difference(lambda q: reference.elbo(model, q, noise=noise), guide, "a")
    for estimator, tolerance in ("entropy", 1e-4), ("stl", 0.01):
        gradient = reference.elbo_and_grad(model, guide, noise=noise, estimator=estimator)[1]
        assert gradient["a"] == pytest.approx(slope, abs=tolerance, rel=tolerance)


MATRICES = [
    lambda a: dist.MatrixNormal(np.zeros((2, 3)), a * np.tri(2), np.tri(3)),
    lambda a: dist.LKJ(3, a),
    lambda a: dist.LKJCholesky(3, a),
    lambda a: dist.Wishart(a, np.eye(2) + 1),
    lambda a: dist.InverseWishart(a, a * np.eye(2) + 1),
    lambda a: dist.WishartCholesky(a, scale_tril=a * np.tri(2)),
    lambda a: dist.InverseWishartCholesky(a, np.eye(2) + 1),
]


@pytest.mark.parametrize("make", MATRICES)
def test_matrices_follow_their_distribution(make):
    model = fe.Model(lambda: fe.sample("z", make(6.0)))
    guide = fe.Guide(lambda: fe.sample("z", make(fe.param("a", 4.5)))).complete(model)
    drawn, expected = guide.sample(model, 4000, seed=0)["z"], make(4.5).sample((4000,), seed=1)
    assert stats.ks_2samp(drawn[:, 1, 0], expected[:, 1, 0]).pvalue > 1e-3
    noise = standard_normal(0, 50, guide.noise_size(model))
    slope = compute_central_difference(lambda q: reference.elbo(model, q, noise=noise), guide, "a")
    gradient = reference.elbo_and_grad(model, guide, noise=noise, estimator="entropy")[1]
    assert gradient["a"] == pytest.approx(slope, rel=1e-4)


def test_stl_gradient_passes_through_dependent_sites():
    def chain_model():
        first = fe.sample(
            "first", dist.MultivariateNormal(np.zeros(2), scale_tril=np.array([[1, 0], [1, 2.0]]))
        )
        fe.sample("second", dist.LogNormal(first.sum(), 1))

    def same_guide():
        factor = fe.param("factor", [[1, 0], [1, 2.0]], constraint=dist.constraints.lower_cholesky)
        first = fe.sample("first", dist.MultivariateNormal(fe.param("loc", np.zeros(2)), scale_tril=factor))
        fe.sample("second", dist.LogNormal(fe.param("weight", 1.0) * first.sum(), 1))

    estimate, gradient = fe.elbo_and_grad(fe.Model(chain_model), fe.Guide(same_guide), seed=0)
    assert max(abs(estimate.value), *(np.abs(x).max() for x in gradient.values())) < 1e-12


@pytest.mark.parametrize(("rows", "pixels", "hidden"), [(40, 17, 33), (9, 70, 9)])
def test_networks_on_blas_match_numpy_and_differences(rows, pixels, hidden):
    def decoder(x):
        with fe.plate("row", len(x)):
            z = fe.sample("z", dist.Normal(np.zeros(3), 1).to_event(1))
            logits = (
                fe.dense("decoder", z, [hidden, pixels], np.tanh)
                + z @ fe.param("skip", np.ones((pixels, 3))).T
            )
            fe.sample("x", dist.Bernoulli(logits=logits).to_event(1), obs=x)

    def encoder(x):
        code = fe.dense("encoder", x, [hidden, 6])
        with fe.plate("row", len(x)):
            fe.sample("z", dist.Normal(code[:, :3], np.exp(code[:, 3:])).to_event(1))

    model = fe.Model(decoder, np.random.default_rng(0).random((rows, pixels)) < 0.4)
    guide = fe.Guide(encoder).complete(model)
    noise = standard_normal(0, 3, guide.noise_size(model))
    estimate, gradient = fe.elbo_and_grad(model, guide, noise=noise, estimator="entropy")
    expected, gradients = reference.elbo_and_grad(model, guide, noise=noise, estimator="entropy")
    assert estimate.value == pytest.approx(expected.value, rel=1e-12)
    assert list(gradient) == list(guide.params)
    for name, slope in gradients.items():
        np.testing.assert_allclose(gradient[name], slope, rtol=1e-9, atol=1e-9)
    for name in "encoder.0.weight", "decoder.1.weight":
        found = compute_central_difference(
            lambda q: reference.elbo(model, q, noise=noise), guide, name, (2, 1)
        )
        assert gradient[name][2, 1] == pytest.approx(found, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("library", [fe, reference])
def test_importance_weights_are_averaged_row_by_row(library):
    model, noise = fe.Model(local_model, X), standard_normal(0, 12, 4)
    guide = fe.Guide(linear_guide).complete(model)
    z = 0.3 * X + noise
    logs = (stats.norm.logpdf(z) + stats.norm.logpdf(X, z) - stats.norm.logpdf(noise)).reshape(4, 3, 4)
    estimate, gradient = library.iw_elbo_and_grad(model, guide, k=3, noise=noise)
    assert estimate.value == pytest.approx((special.logsumexp(logs, axis=1) - np.log(3)).sum(axis=1).mean())
    for name in guide.params:
        found = compute_central_difference(lambda q: library.iw_elbo(model, q, k=3, noise=noise), guide, name)
        assert gradient[name] == pytest.approx(found, rel=1e-6)


def test_a_shared_latent_makes_one_importance_weighted_integral():
    model, noise = fe.Model(unit_model, X), standard_normal(0, 12, 1)
    expected = fe.iw_elbo(model, fe.MeanField([0.5], [2.0]), k=4, noise=noise)
    assert fe.iw_elbo(model, fe.Guide(normal_guide), k=4, noise=noise).value == pytest.approx(expected.value)


def test_with_params_leaves_the_first_guide_as_it_was():
    model, guide = fe.Model(unit_model, 1.0), fe.Guide(normal_guide)
    fe.elbo(model, guide.with_params({"loc": 9.0}), seed=0)
    assert dict(guide.complete(model).params) == {"loc": 0.5, "scale": 2.0}


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (fe.Guide(lambda y: None), "guide has no site 'z'"),
        (fe.Guide(lambda y: (normal_guide(y), fe.sample("w", dist.Normal()))), "'w', which is not a latent"),
        (fe.Guide(lambda y: fe.sample("z", dist.Normal(np.zeros(2)))), r"shape \(\) in the model"),
        (fe.Guide(lambda y: fe.sample("z", dist.Normal(), obs=y)), "only draws latents"),
        (fe.Guide(lambda y: fe.sample("z", dist.VonMises(0, 1))), "cannot draw from VonMises"),
        (fe.Guide(lambda y: fe.sample("z", dist.Normal(0, fe.param("s", -1.0)))), "in the guide.*site 'z'"),
        (
            fe.Guide(lambda y: fe.sample("z", dist.Normal(np.random.default_rng().normal()))),
            "when it ran again",
        ),
        (fe.Guide(lambda y: fe.param("s")), "needs an initial value"),
        (fe.Guide(normal_guide, {"scale": -1.0}), "'scale'.*not strictly inside"),
        (fe.Guide(normal_guide, {"loc": [1.0, 2.0]}), "'loc'.*has shape"),
        (fe.Guide(normal_guide, {"lock": 1.0}), "no param is named 'lock'"),
    ],
)
def test_an_invalid_guide_is_refused_by_name(guide, message):
    with pytest.raises(fe.ModelError, match=message):
        fe.elbo(fe.Model(unit_model, 1.0), guide, seed=0)


def test_the_reference_sampler_says_how_to_draw_from_a_guide():
    with pytest.raises(TypeError, match=r"not a Guide.*guide\.sample\(model\)"):
        reference.sample(fe.Guide(lambda: None))
