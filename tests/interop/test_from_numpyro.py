"""NumPyro models, against NumPyro's own density and gradient."""
# ruff: noqa: E402 (the imports follow a skip)

import pickle

import numpy as np
import pytest

jax = pytest.importorskip("jax")
numpyro = pytest.importorskip("numpyro")

import jax.numpy as jnp
import numpyro.distributions as dist
from imported_checks import Y, assert_same_density, check_conjugate
from jax import lax
from jax.scipy import linalg, special
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam

import fastelbo as fe
from benchmarks import workloads
from benchmarks.peers import numpyro as peer
from fastelbo import reference

# The benchmarks change these on import. Users have the defaults.
numpyro.enable_x64(False)
numpyro.enable_validation(True)

V = np.array([0.5, 1.5, 2.5])
INDEX = np.array([2, 0, 2, -1])


@pytest.fixture(autouse=True)
def _exact_betaln(monkeypatch):
    """JAX's betaln is off by up to 1e-6 when an argument is above 8. Ours is tested against mpmath."""

    def betaln(a, b):
        return special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)

    monkeypatch.setattr("numpyro.distributions.conjugate.betaln", betaln)


def check_import(f, *args, kernel=False):
    model = fe.from_numpyro(f, *args)
    assert "fastelbo's kernels" in str(model)
    z = workloads.make_probe_points(model.dim)[1]
    with jax.enable_x64(True):
        function = jax.jit(jax.value_and_grad(peer.make_flat_log_density(f, args)))
        expected = function.lower(z).compile({"xla_backend_optimization_level": 0})(z)
    assert_same_density(
        model.log_density_and_grad(z) if kernel else reference.log_density_and_grad(model, z), expected
    )
    assert_allclose(model.unconstrain(model.constrain(z)), z, atol=1e-8)
    return model


@pytest.mark.parametrize("name", workloads.MAIN)
def test_workloads_match_numpyro_on_our_kernels(name):
    workload = workloads.load_workload(name)
    check_import(peer.to_numpyro_model(workload.function), *workload.args, kernel=True)


def make_continuous_distributions(a, b, v):
    return [
        *(kind(a, b) for kind in (dist.Normal, dist.LogNormal, dist.Cauchy, dist.Laplace, dist.Logistic)),
        *(kind(b, v) for kind in (dist.Gumbel, dist.Gamma, dist.InverseGamma, dist.Beta, dist.Weibull)),
        *(kind(b) for kind in (dist.HalfNormal, dist.HalfCauchy, dist.Exponential, dist.Chi2)),
        *(dist.Pareto(b, v), dist.StudentT(b, a, v), dist.Uniform(a - v, a + b), dist.VonMises(a, b)),
        *(dist.FoldedDistribution(dist.Normal(a, b)), dist.GaussianRandomWalk(b, 3)),
    ]


def make_structured_distributions(a, b, v):
    tril = jnp.tril(jnp.outer(v, v))
    return [
        *(dist.Dirichlet(v), dist.LKJCholesky(3, b), dist.MultivariateNormal(a, scale_tril=tril)),
        *(dist.MultivariateStudentT(b, v, tril), dist.Normal(v, b).expand([2, 3]).to_event(2)),
        dist.Normal(v, b).mask(np.array([True, False, True])),
        dist.MixtureSameFamily(dist.Categorical(logits=v), dist.Normal(v, b)),
        *(dist.ImproperUniform(x, (), (3, 3)) for x in (constraints.corr_matrix, constraints.lower_cholesky)),
        dist.ImproperUniform(constraints.positive_definite, (), (2, 2)),
        dist.ImproperUniform(constraints.less_than(a), (), ()),
    ]


def make_formula_distributions(a, b, v):
    return [
        *(dist.Kumaraswamy(b, v), dist.AsymmetricLaplace(a, b, v), dist.SoftLaplace(a, b)),
        *(dist.Gompertz(b, v), dist.AsymmetricLaplaceQuantile(a, b, special.expit(v))),
        *(dist.TruncatedNormal(a, b, low=-v), dist.ZeroSumNormal(b, (3,))),
        *(dist.TruncatedCauchy(a, b, low=-v, high=v), dist.TruncatedNormal(a, high=b)),
        dist.TransformedDistribution(dist.Normal(v, b), dist.transforms.OrderedTransform()),
        dist.ImproperUniform(constraints.softplus_lower_cholesky, (), (2, 2)),
    ]


def make_discrete_distributions(a, b, v):
    p, probs = special.expit(a), v / v.sum()
    return [
        *(dist.Bernoulli(p), dist.Bernoulli(logits=v), dist.Geometric(p), dist.Geometric(logits=v)),
        *(dist.Binomial(5, p), dist.Binomial(5, logits=v), dist.BetaBinomial(b, v, 5), dist.Poisson(v)),
        *(dist.Categorical(probs), dist.Categorical(logits=v), dist.OrderedLogistic(a * V, v)),
        *(dist.NegativeBinomialProbs(b, p), dist.NegativeBinomialLogits(b, v), dist.GammaPoisson(b, v)),
        *(dist.NegativeBinomial2(b, v), dist.ZeroInflatedPoisson(p, v), dist.DirichletMultinomial(v, 2)),
        *(dist.Multinomial(2, probs), dist.Multinomial(2, logits=v)),
    ]


@pytest.mark.parametrize(
    "build",
    [
        make_continuous_distributions,
        make_structured_distributions,
        make_formula_distributions,
        make_discrete_distributions,
    ],
)
def test_distributions_match(build):
    def model():
        a, b = numpyro.sample("a", dist.Normal()), numpyro.sample("b", dist.LogNormal())
        for k, fn in enumerate(build(a, b, b * V)):
            numpyro.sample(
                f"x{k}", fn, obs=np.array([1, 0, 1]) if build is make_discrete_distributions else None
            )

    check_import(model)


def apply_elementwise_ops(x):
    p = special.expit(x)
    unary = "sin cos tan sinh cosh tanh arcsinh arctan expm1 exp2 abs sign floor square cbrt round"
    return [
        *(getattr(jnp, name)(3 * x) for name in unary.split()),
        *(f(p) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.log1p, jnp.sqrt, lax.rsqrt, special.logit)),
        *(f(p) for f in (special.gammaln, special.erfinv, special.ndtri, special.i0e, special.i1e)),
        *(f(x) for f in (special.erf, special.erfc, special.ndtr, special.log_ndtr, jax.nn.softplus)),
        *(f(x) for f in (jax.nn.relu, jax.nn.log_sigmoid, jax.nn.gelu, jax.nn.softmax, jax.nn.log_softmax)),
        *(f(p, p.T) for f in (jnp.power, jnp.arctan2, jnp.logaddexp, special.xlogy, special.xlog1py)),
        *(jnp.clip(x, -0.2, 0.3), x % 0.3, x**-2, jnp.where((x > 0) & ~(x > 0.4), x, x * x)),
        *(f(p) for f in (jnp.log2, jnp.sinc, special.gamma, special.erfcx)),
        lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
    ]


def apply_array_ops(x):
    rows = jnp.asarray(INDEX)
    return [
        *(x.at[INDEX].subtract(x[1]), jnp.interp(V - 0.3, V, x[0])),
        lax.conv_general_dilated(x[None, None], x[None, None, :2], (2, 1), [(1, 2), (2, -1)], (1, 2), (2, 1)),
        *(x[INDEX], x[:, INDEX], x[INDEX, INDEX[::-1]], x[INDEX[:, None], INDEX], x[1:, INDEX], x[::-1, ::2]),
        *(
            x.at[rows + 1].get(mode="clip"),
            jnp.take_along_axis(x, np.array([[1], [0], [2]]), 1),
            x[np.tri(3, dtype=bool)],
        ),
        *(x.at[INDEX].add(x[0]), x.at[1, 1:].set(x[0, :2]), x.at[:, 0].multiply(x[2]), jnp.diag(x[0], 1)),
        *(lax.dynamic_slice(x, (2, rows[1]), (2, 2)), lax.dynamic_update_slice(x, x[:1, :2], (1, 5))),
        *(
            jax.vmap(lambda row, k: lax.dynamic_slice(row, (k,), (2,)))(x, rows[:3]),
            jnp.sort(x),
            jnp.tile(x, 2),
        ),
        *(jnp.pad(x, ((1, 0), (0, 2)), constant_values=0.5), jnp.roll(x, 1, 0), jnp.stack([x, x.T], 1)),
        *(
            jnp.cumsum(x, 0),
            jnp.cumprod(x, 1),
            lax.cumlogsumexp(x, reverse=True),
            x.max(0),
            x.prod(1),
            x.std(),
        ),
        *(
            special.logsumexp(800 * x, 1),
            special.logsumexp(x, keepdims=True),
            special.logsumexp(x, 0, b=V[:, None]),
        ),
        *(
            *jnp.split(x, [1], 1),
            jnp.einsum("ij,kj,k->ik", x, x, V),
        ),
    ]


def apply_matrix_ops(x):
    spd = x @ x.T + jnp.eye(3)
    root = jnp.linalg.cholesky(spd)
    return [
        *(root, linalg.cholesky(spd), linalg.cho_solve((root, True), x), jnp.linalg.inv(spd + x)),
        *(linalg.solve_triangular(root, x[0], lower=True), linalg.solve_triangular(root.T, x, trans=1)),
        lax.linalg.triangular_solve(root, x, left_side=False, lower=True, unit_diagonal=True),
        *(jnp.linalg.solve(spd + x, x[0]), jnp.linalg.slogdet(spd)[1], jnp.linalg.det(x + spd)),
        *(x * jnp.linalg.eigvalsh(jnp.diag(V)), jnp.stack([x, spd]) @ jnp.stack([spd, x])),
    ]


def apply_loops(x):
    return [
        *lax.scan(lambda total, row: (jnp.tanh(total + row * x[0]), total), jnp.zeros(3), x, reverse=True),
        lax.fori_loop(1, 3, lambda k, y: y.at[k].set(y[k - 1] * x[k]), x),
        lax.map(lambda k: x[k] * jnp.asarray(V)[k], INDEX),
    ]


@pytest.mark.parametrize("build", [apply_elementwise_ops, apply_array_ops, apply_matrix_ops, apply_loops])
def test_operations_match(build):
    def model():
        for k, y in enumerate(build(numpyro.sample("x", dist.Normal().expand([3, 3])))):
            numpyro.factor(f"f{k}", y * np.cos(np.arange(y.size)).reshape(y.shape))

    check_import(model)


def test_handlers_and_sites_inside_scan_are_translated():
    @handlers.reparam(config={"drift": LocScaleReparam(0)})
    def model(y):
        scale = numpyro.sample("scale", dist.HalfNormal())
        drift = numpyro.sample("drift", dist.Normal(1, scale))

        def step(level, observation):
            level = numpyro.sample("level", dist.Normal(level + drift, scale))
            numpyro.sample(
                "y", dist.Normal(level, numpyro.sample("noise", dist.LogNormal())), obs=observation
            )
            return level, None

        with handlers.scale(scale=0.5):
            scan(step, 0.0, y)
        with handlers.mask(mask=np.array([True, False])), numpyro.plate("pair", 2):
            numpyro.sample("masked", dist.LogNormal(V).to_event(1))

    imported = check_import(model, Y, kernel=True)
    assert imported.site_shapes == {
        "scale": (),
        "drift_decentered": (),
        "level": (3,),
        "noise": (3,),
        "masked": (2, 3),
    }
    assert imported.with_data(np.zeros(5)).dim == 18


@jax.custom_jvp
def opaque_log(x):
    return jnp.log(x)


opaque_log.defjvps(lambda tangent, _, x: tangent / x)


def conjugate_model(y, opaque):
    rate = numpyro.sample("rate", dist.LogNormal())
    numpyro.deterministic("twice", 2 * rate)
    with numpyro.plate("row", len(y), subsample_size=2):
        mean = numpyro.deterministic("mean", jnp.full(len(y), (opaque_log if opaque else jnp.log)(rate)))
        numpyro.sample("y", dist.Normal(mean), obs=numpyro.subsample(y, 0))


@pytest.mark.parametrize("opaque", [False, True])
def test_imported_model_works_end_to_end(opaque, tmp_path):
    y = Y.copy()
    model = fe.from_numpyro(conjugate_model, y, opaque=opaque)
    y[:] = 100
    assert ("the custom derivative of opaque_log" if opaque else "fastelbo's kernels") in str(model)
    fit, data = check_conjugate(model, tmp_path)
    assert data.posterior["mean"].dims == ("chain", "draw", "row")
    if not opaque:
        assert data.log_likelihood["y"].shape == (1, 50, 3)
        assert_allclose(
            model.posterior_predictive(fit.sample(4000, seed=0), seed=1)["y"].var(), 1.25, rtol=0.1
        )


@pytest.mark.parametrize(
    ("f", "operation_name"),
    [(lambda x: jnp.abs(jnp.fft.fft(x)).sum(), "complex"), (lambda x: x[jnp.argmax(x)], "slice")],
)
def test_untranslated_operation_is_named_and_falls_back_to_jax(f, operation_name):
    def model():
        numpyro.factor("f", f(numpyro.sample("x", dist.LogNormal(V))))

    imported, z = fe.from_numpyro(model), np.random.default_rng(0).normal(size=(40, 3))
    assert operation_name in imported.untranslated and operation_name in str(imported)
    with jax.enable_x64(True):
        expected = jax.jit(jax.vmap(jax.value_and_grad(peer.make_flat_log_density(model, ()))))(z)
    assert_same_density(imported.log_density_and_grad(z), expected)
    with pytest.raises(fe.ModelError, match="'x' is not strictly inside"):
        imported.unconstrain({"x": -V})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: numpyro.sample("k", dist.Poisson(1.0)), "'k' cannot be summed out"),
        (lambda: numpyro.param("w", 1.0), "'w' is a numpyro.param"),
        (lambda: numpyro.sample("y", dist.Normal(), obs=np.array([0, np.nan])), "'y'.*row 1"),
    ],
)
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_unsupported_site_raises_with_its_name(model, message):
    with pytest.raises(fe.ModelError, match=message):
        fe.from_numpyro(model).log_density([])


GLOBAL_DATA = {"y": Y.copy()}


def global_data_model(opaque):
    rate = numpyro.sample("rate", dist.LogNormal())
    numpyro.deterministic("residual", GLOBAL_DATA["y"] - rate)
    residual = jax.jit(lambda mean: GLOBAL_DATA["y"] - mean)((opaque_log if opaque else jnp.log)(rate))
    numpyro.factor("y", dist.Normal().log_prob(residual))


@pytest.mark.parametrize("opaque", [False, True])
def test_global_data_are_copied(opaque, monkeypatch):
    monkeypatch.setitem(GLOBAL_DATA, "y", Y.copy())
    model = fe.from_numpyro(handlers.scale(global_data_model, 1.0), opaque)
    plain = fe.from_numpyro(global_data_model, opaque)
    GLOBAL_DATA["y"][:] = 100
    assert_allclose(model.log_density_and_grad([0.0])[1], [Y.sum()])
    assert_allclose(model.constrain([0.0])["residual"], Y - 1)
    with pytest.raises(fe.ModelError, match="not the one that was pickled"):
        pickle.loads(pickle.dumps(plain))


def test_a_saved_fit_opens_once_its_operations_gain_a_translation(tmp_path):
    models = [fe.from_numpyro(conjugate_model, Y, opaque=opaque) for opaque in (True, False)]
    for first, second in models, models[::-1]:
        fe.fit(first, seed=0).save(tmp_path / "fit")
        assert fe.load(tmp_path / "fit", second).converged


def test_factors_print_with_their_plates():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("one", -(x**2))
        with numpyro.plate("row", 3):
            numpyro.factor("each", -V * x**2)

    imported = fe.from_numpyro(model)
    assert imported.site_dims == {"x": (), "one": (), "each": ("row",)}
    assert "(row=3)" in str(imported)


def test_a_guide_is_refused():
    model = fe.from_numpyro(lambda: numpyro.sample("a", dist.Normal()))
    with pytest.raises(fe.ModelError, match="imported model"):
        fe.fit(model, guide=lambda: fe.sample("a", fe.distributions.Normal(fe.param("loc", 0.0), 1)))


def test_loop_too_long_to_compile_falls_back_to_jax(monkeypatch):
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("f", sum(jnp.sin(k * x) for k in range(200)))

    monkeypatch.setattr("fastelbo.compiler.program.MAX_LINES", 100)
    monkeypatch.setattr("fastelbo.interop.translated._MAX_SAFE_LINES", 100)
    assert "so long a Python loop has no translation" in str(fe.from_numpyro(model))


def test_discrete_latents_are_summed_out():
    def model(summed):
        weights, means = numpyro.sample("w", dist.Dirichlet(V)), numpyro.sample("m", dist.Normal(V))
        with numpyro.plate("row", len(Y)):
            if summed:
                numpyro.sample(
                    "y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means)), obs=Y
                )
            else:
                numpyro.sample("y", dist.Normal(means[numpyro.sample("k", dist.Categorical(weights))]), obs=Y)

    z = workloads.make_probe_points(5)
    assert_same_density(
        fe.from_numpyro(model, False).log_density_and_grad(z),
        check_import(model, True).log_density_and_grad(z),
    )
