"""Imported NumPyro models compute what NumPyro computes, in translation or else by falling back."""
# ruff: noqa: E402 (the imports follow a skip)

import pickle

import numpy as np
import pytest

jax = pytest.importorskip("jax")
numpyro = pytest.importorskip("numpyro")

import jax.numpy as jnp
import numpyro.distributions as dist
from imported_checks import assert_same_density
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib import module as numpyro_module
from numpyro.infer import NUTS
from numpyro.infer.util import potential_energy
from scipy import special, stats

import fastelbo as fe
from fastelbo import reference
from fastelbo.interop.jax.primitives import PRIMITIVE_RULES

X = np.array([0.5, -1.5, 2.5])


def evaluate_model(model, z):
    return reference.log_density_and_grad(model, np.asarray(z, float))


def import_translated(f, *args):
    model = fe.from_numpyro(f, *args)
    assert isinstance(model, fe.Model), str(model)
    return model


def make_slope_model(make_covariate):
    """Return a model whose gradient at zero is the covariate."""

    def model(*args):
        covariate = make_covariate(*args)
        numpyro.factor("f", numpyro.sample("slope", dist.Normal().expand(covariate.shape)) * covariate)

    return model


def test_mixture_written_with_vmap_matches_scipy():
    counts, z = np.array([0, 1, 7]), np.array([-1.0, 0.0, 1.0])

    def model():
        rates = numpyro.sample("rates", dist.LogNormal(0, 1).expand([3]).to_event(1))
        log_probs = jax.vmap(lambda rate: dist.Poisson(rate).log_prob(counts))(rates)
        numpyro.factor("counts", jax.nn.logsumexp(log_probs, axis=0).sum())

    likelihood = special.logsumexp(stats.poisson(np.exp(z)[:, None]).logpmf(counts), axis=0).sum()
    assert_allclose(evaluate_model(import_translated(model), z)[0], stats.norm.logpdf(z).sum() + likelihood)


def test_nested_scopes_name_the_sites_and_scale_the_jacobian():
    def model():
        with handlers.scope(prefix="a"), handlers.scale(scale=2.0), handlers.scope(prefix="b", divider="."):
            numpyro.sample("x", dist.LogNormal())

    imported = import_translated(model)
    assert imported.site_shapes == {"a/b.x": ()}
    assert_same_density(evaluate_model(imported, [0.7]), (2 * stats.norm.logpdf(0.7), np.array([-1.4])))


@pytest.mark.parametrize("is_x64", [False, True])
def test_random_constants_are_those_of_the_users_precision(is_x64):
    with jax.enable_x64(is_x64):
        expected = np.array(jax.random.normal(jax.random.key(0), [3]))
        model = import_translated(make_slope_model(lambda: jax.random.normal(numpyro.prng_key(), [3])))
    assert_allclose(evaluate_model(model, np.zeros(3))[1], expected, rtol=1e-12)


def random_fallback_model():
    x = numpyro.sample("x", dist.Normal().expand([3]))
    numpyro.factor("f", x[jnp.argmax(x)] * jax.random.uniform(jax.random.key(5)))


def test_random_constants_survive_the_fallback_and_a_pickle():
    with jax.enable_x64(False):
        weight, pickled = (
            jax.random.uniform(jax.random.key(5)),
            pickle.dumps(fe.from_numpyro(random_fallback_model)),
        )
    with jax.enable_x64(True):
        gradient = pickle.loads(pickled).log_density_and_grad(X)[1]
    assert_allclose(gradient, [0, 0, float(weight)] - X, rtol=1e-6)


def test_flax_module_needs_a_prior_for_every_weight():
    layer = pytest.importorskip("flax.linen").Dense(1)

    def model(prior):
        network = numpyro_module.random_flax_module("net", layer, prior, input_shape=(1,))
        numpyro.sample("y", dist.Normal(network(X[:, None])[:, 0]), obs=X**2)

    imported = import_translated(model, dist.Normal())
    z = imported.unconstrain({"net/bias": [0.3], "net/kernel": [[-0.8]]})
    expected = stats.norm.logpdf(z).sum() + stats.norm(0.3 - 0.8 * X).logpdf(X**2).sum()
    assert_allclose(evaluate_model(imported, z)[0], expected, rtol=1e-12)
    with pytest.raises(fe.ModelError, match=r"'net\$params' is a numpyro.param"):
        fe.from_numpyro(model, {"bias": dist.Normal()})


@pytest.mark.parametrize("transform", [jnp.cos, lambda x: jnp.fft.fft(x[None])[0].real])
def test_deterministic_pytree_has_a_site_for_each_leaf(transform):
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("f", transform(x))
        numpyro.deterministic("parts", {"twice": 2 * x, "powers": (x**2, x**3)})

    values = fe.from_numpyro(model).constrain([3.0])
    assert values == {"x": 3, "parts.twice": 6, "parts.powers.0": 9, "parts.powers.1": 27}


def test_arithmetic_on_data_keeps_its_dtype():
    def make_covariate(nanoseconds, small, single):
        return jnp.concatenate(
            [
                jnp.asarray(nanoseconds) // 10 % 7,
                jnp.asarray([-7, 7, 7]) // jnp.asarray([2, -2, 0]),
                jnp.asarray(small) * 3,
                jnp.asarray(single) > 0.1,
                jnp.floor(jnp.asarray(single) * 10),
            ]
        )

    data = np.array([2**60 + 19, -(2**60) - 1]), np.array([100], np.int8), np.array([0.1, 0.7], np.float32)
    with jax.enable_x64(True):
        expected = np.array(make_covariate(*data))
    model = import_translated(make_slope_model(make_covariate), *data)
    assert_allclose(evaluate_model(model, np.zeros(model.dim))[1], expected, rtol=0)


def test_float32_data_may_initialise_a_scan():
    def model(y):
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("f", jax.lax.scan(lambda total, step: (total + x * step, None), y[0], y)[0])

    assert_allclose(evaluate_model(import_translated(model, X.astype(np.float32)), [0])[1], [X.sum()])


@pytest.mark.parametrize("select", [jnp.max, lambda x: x[jnp.argmax(x)]])
def test_model_still_runs_in_float32_after_its_import(select):
    y = X.copy()

    def model():
        x = numpyro.sample("x", dist.ZeroSumNormal(1.0, (3,)))
        numpyro.factor("f", y * select(x))

    with jax.enable_x64(False):
        imported = fe.from_numpyro(model)
        z = np.array([0.3, 1.0])
        energy = jax.jit(lambda z: potential_energy(model, (), {}, {"x": z}))(z)
    assert_allclose(-energy, evaluate_model(imported, z)[0], rtol=1e-6)


def sine_model(has_label):
    x = numpyro.sample("x", dist.Normal())
    label = numpyro.sample("label", dist.Bernoulli(0.5)) if has_label else 0
    numpyro.factor("f", jnp.sin(x + label))


def test_mistranslation_falls_back_or_raises_for_a_discrete_site(monkeypatch):
    monkeypatch.setitem(PRIMITIVE_RULES, "sin", lambda x, **_: np.tanh(x))
    model = fe.from_numpyro(sine_model, False)
    assert "NumPyro's own gradient, since the" in str(model)
    expected = stats.norm.logpdf(2) + np.sin(2), np.array([np.cos(2) - 2])
    assert_same_density(model.log_density_and_grad([2.0]), expected)
    with pytest.raises(fe.ModelError, match=r"'label' cannot be summed out.*in NumPyro but"):
        fe.from_numpyro(sine_model, True)


def test_gradient_that_alone_differs_falls_back():
    model = fe.from_numpyro(
        lambda: numpyro.factor("f", jax.lax.stop_gradient(numpyro.sample("x", dist.Normal())))
    )
    assert model.untranslated == "the gradient in 'x'"
    assert_allclose(model.log_density_and_grad([2.0])[1], [-2])


def test_saturation_in_numpyro_does_not_cause_a_fallback():
    def model():
        probs = jax.nn.sigmoid(numpyro.sample("slope", dist.Normal()) * 5000 * X)
        numpyro.sample("y", dist.Bernoulli(probs), obs=np.array([1, 1, 0]))

    with jax.enable_x64(True):
        clamped = -potential_energy(model, (), {}, {"slope": 1.0})
    exact = stats.norm.logpdf(1) + special.log_expit(5000 * X * [1, 1, -1]).sum()
    assert not np.isclose(clamped, exact)
    assert_allclose(evaluate_model(import_translated(model), [1.0])[0], exact)


@pytest.mark.parametrize(
    "make_distribution",
    [
        lambda: dist.HurdleGamma(0.3, 2.0, 1.0).expand([2]),
        lambda: dist.RightCensoredDistribution(dist.LogNormal(), True),
        lambda: dist.MixtureGeneral(
            dist.Categorical(np.array([0.5, 0.5])),
            [dist.Normal(), dist.Delta(0.0)],
            support=dist.constraints.real,
        ),
    ],
)
def test_latent_with_a_point_mass_is_refused(make_distribution):
    with pytest.raises(fe.ModelError, match=r"'x' is a continuous latent, but \w+ has a point mass"):
        fe.from_numpyro(lambda: numpyro.sample("x", make_distribution()))


def test_nuts_start_by_site_matches_numpyros_layout():
    def model():
        numpyro.sample("wide", dist.Normal(100.0, np.array([10.0, 20.0])))
        numpyro.sample("narrow", dist.LogNormal(-3.0, 0.1))

    fit = fe.fit(fe.from_numpyro(model), family="meanfield", seed=0)
    start = fe.nuts_start(fit, chains=1, dense=True, by_site=True, seed=0)
    kernel = NUTS(model, dense_mass=True, inverse_mass_matrix=start.inverse_mass_matrix)
    state = jax.jit(lambda key: kernel.init(key, 0, start.points))(jax.random.key(0))
    ((names, matrix),) = state.adapt_state.inverse_mass_matrix.items()
    assert names == ("narrow", "wide")
    assert_allclose(np.sqrt(np.diag(matrix)), [0.1, 10, 20], rtol=0.05)
    assert_allclose(state.z["narrow"], -3, atol=0.5)
    points, diagonal = fe.nuts_start(fit, chains=4, by_site=True, seed=0)
    assert {name: x.shape for name, x in points.items()} == {"wide": (4, 2), "narrow": (4,)}
    assert_allclose(diagonal, np.diag(start.inverse_mass_matrix))
    with pytest.raises(TypeError, match="needs a Fit"):
        fe.nuts_start(fit.q, by_site=True)
