"""PyMC models, against PyMC's own density and gradient."""
# ruff: noqa: E402 (the imports follow a skip)

import numpy as np
import pytest

pm = pytest.importorskip("pymc")


import pytensor
import pytensor.tensor as pt
from imported_checks import Y, assert_same_density, check_conjugate
from numpy.testing import assert_allclose
from pytensor.compile.mode import Mode
from pytensor.compile.ops import wrap_py

import fastelbo as fe
from benchmarks import pymc_workloads, workloads
from fastelbo import reference

V = np.array([0.5, 1.5, 2.5])
INDEX = np.array([2, 0, 2, -1])


@pytest.fixture(autouse=True)
def _configure_pytensor():
    """PyMC 5 would round constants such as log(5) to float32, and compiling takes seconds a model."""
    with pytensor.config.change_flags(cast_policy="numpy+floatX", cxx="", mode="FAST_COMPILE"):
        yield


def evaluate_in_pymc(model, z):
    density, shapes = model.logp(), model.eval_rv_shapes()
    gradients = [gradient.ravel() for gradient in pt.grad(density, model.value_vars)]
    shapes = [shapes[x.name] for x in model.value_vars]
    parts = np.split(z, np.cumsum([np.prod(shape, dtype=int) for shape in shapes])[:-1])
    function = pytensor.function(model.value_vars, [density, pt.concatenate(gradients)], Mode("py", "merge"))
    with np.errstate(all="ignore"):
        return function(*map(np.reshape, parts, shapes, strict=True))


def check_import(pymc_model, kernel=False):
    model = fe.from_pymc(pymc_model)
    assert "fastelbo's kernels" in str(model)
    z = workloads.make_probe_points(model.dim)[1]
    actual = model.log_density_and_grad(z) if kernel else reference.log_density_and_grad(model, z)
    assert_same_density(actual, evaluate_in_pymc(pymc_model, z))
    assert_allclose(model.unconstrain(model.constrain(z)), z, atol=1e-8)


@pytest.mark.parametrize("name", pymc_workloads.BY_NAME)
def test_workloads_match_pymc_on_our_kernels(name):
    check_import(pymc_workloads.build_model(name, workloads.load_workload(name).args), kernel=True)


def add_continuous_sites(a, b, v):
    for kind in pm.Normal, pm.LogNormal, pm.Cauchy, pm.Laplace, pm.Logistic, pm.Gumbel:
        kind(kind.__name__, a, v)
    for kind in pm.Gamma, pm.InverseGamma, pm.Beta, pm.Weibull, pm.HalfStudentT:
        kind(kind.__name__, b, v)
    for kind in pm.HalfNormal, pm.HalfCauchy, pm.Exponential, pm.Dirichlet:
        kind(kind.__name__, v)
    pm.StudentT("t", b, mu=a, sigma=v), pm.Uniform("u", a - v, a + b)
    pm.MvNormal("m", v, tau=pt.diag(v) + b, shape=(2, 3))


def add_count_sites(a, b, v):
    p, probs, y = pm.math.invlogit(a), v / v.sum(), [1, 0, 1]
    pm.Bernoulli("be", p, observed=y), pm.Binomial("bi", 5, p, observed=y), pm.Poisson("p", v, observed=y)
    pm.BetaBinomial("bb", alpha=b, beta=v, n=5, observed=y), pm.Categorical("c", probs, observed=y)
    pm.NegativeBinomial("n", n=v, p=p, observed=y), pm.Multinomial("m", 2, probs, observed=y)
    pm.ZeroInflatedPoisson("z", p, v, observed=y), pm.OrderedLogistic("o", a * V, v, observed=y)


def add_formula_sites(a, b, v):
    pm.TruncatedNormal("t", a, b, lower=-v), pm.SkewNormal("s", mu=a, sigma=b, alpha=v)
    pm.ZeroSumNormal("z", b, shape=3), pm.Wald("w", b, v)
    pm.Censored("c", pm.Normal.dist(a, b), None, 2.0, observed=[0.3, 2.0])
    pm.CustomDist("d", b, logp=lambda x, rate: pt.log(rate) - rate * x, observed=V)


def add_time_series_sites(a, b, v):
    pm.GaussianRandomWalk("g", a, b, init_dist=pm.Normal.dist(), steps=3)
    pm.AR("ar", v[:2] / 4, b, init_dist=pm.Normal.dist(), observed=np.cos(np.arange(6)))
    with pytest.warns(UserWarning, match="imputed"):
        pm.Normal("missing", a, b, observed=np.array([0.5, np.nan, 1.0]))
    lagged = {"initial": v[:2], "taps": [-2, -1]}
    path, squares = pytensor.scan(
        lambda x, older, old, a: (a * older + pt.tanh(old * x), old**2),
        v,
        [lagged, None],
        a,
        return_updates=False,
    )
    pm.Potential("path", path * V + squares)


def add_covariance_sites(a, b, v):
    factor, _, _ = pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.Exponential.dist(1, shape=3))
    pm.MvNormal("y", a, chol=factor, observed=V)
    process = pm.gp.Latent(cov_func=pm.gp.cov.Matern52(1, b))
    pm.Normal("seen", process.prior("f", V[:, None]), observed=Y)


def add_array_potential(a, b, v):
    x = pm.Normal("x", shape=(3, 3))
    p, spd = pt.sigmoid(x), x @ x.T + pt.eye(3)
    root = pt.linalg.cholesky(spd)
    results = [
        *(f(x) for f in (pt.sin, pt.tanh, pt.arcsinh, pt.expm1, pt.abs, pt.erf, pt.erfc, pt.softplus)),
        *(pt.gammaln(p), pt.erfinv(p), pt.erfcinv(p), pt.log1mexp(-p), p**p.T, pt.maximum(x, a)),
        *(x[INDEX], x[1:, INDEX], x[INDEX, INDEX[::-1]], x[::-1, None, 1], x[np.tri(3, dtype=bool)]),
        *(x[INDEX].inc(v), x[1, 1:].set(v[:2]), pt.diag(v), pt.diag(x), pt.tile(x, 2), x.reshape((-1, 1))),
        *(pt.cumsum(x, 0), x.max(0), x.prod(1), x.std(), pt.logsumexp(x, 1), pt.special.softmax(x, axis=0)),
        *(pt.switch((x > 0) & ~(x > 0.4), x, x * x), pt.clip(x, -0.2, 0.3), pt.concatenate([x, spd], 1)),
        *(pt.linalg.solve_triangular(root, v, lower=True), pt.linalg.solve(spd, x, assume_a="pos")),
        *(pt.linalg.solve(spd + x, v), pt.linalg.inv(spd), pt.linalg.det(spd), pt.stack([x, spd]) @ x),
        *(v * pt.linalg.eigh(np.diag(V))[0], pt.sort(v - x[0]), pt.fill_diagonal(x, a)),
    ]
    y = pt.concatenate([result.ravel() for result in results])
    pm.Potential("f", y * pt.cos(pt.arange(y.size)))


@pytest.mark.parametrize(
    "build",
    [
        add_continuous_sites,
        add_count_sites,
        add_formula_sites,
        add_time_series_sites,
        add_covariance_sites,
        add_array_potential,
    ],
)
def test_distributions_and_operations_match(build):
    with pm.Model() as model:
        a, b = pm.Normal("a"), pm.LogNormal("b")
        build(a, b, b * V)
    check_import(model)


@pytest.mark.parametrize("opaque", [False, True])
def test_imported_model_works_end_to_end(opaque, tmp_path):
    with pm.Model(coords={"row": list("abc")}) as pymc_model:
        rate = pm.LogNormal("rate")
        pm.Deterministic("twice", 2 * rate)
        same = pt.linalg.eigh(rate.reshape((1, 1)))[0][0] if opaque else rate
        mean = pm.Deterministic("mean", pt.log(same) * np.ones(3), dims="row")
        pm.Normal("y", mean, observed=pm.Data("seen", Y), dims="row")
        model = fe.from_pymc(pymc_model)
        pm.set_data({"seen": Y + 100})
    assert ("Eigh has no translation" if opaque else "fastelbo's kernels") in str(model)
    fit, data = check_conjugate(model, tmp_path)
    assert data.posterior["mean"].sel(row="b").shape == (1, 50)
    if not opaque:
        assert data.log_likelihood["y"].dims == ("chain", "draw", "row")
        assert_allclose(
            model.posterior_predictive(fit.sample(4000, seed=0), seed=1)["y"].var(), 1.25, rtol=0.1
        )


def test_a_switch_point_is_summed_out():
    with pm.Model() as pymc_model:
        rates, switch = pm.Exponential("rates", 1, shape=2), pm.DiscreteUniform("switch", 0, 3)
        pm.Poisson("y", pm.math.switch(switch > np.arange(4), rates[0], rates[1]), observed=[4, 5, 0, 1])
    z, joint = np.array([1.0, -0.5]), pymc_model.compile_logp()
    expected = np.logaddexp.reduce([joint({"rates_log__": z, "switch": k}) for k in range(4)])
    assert_allclose(fe.from_pymc(pymc_model).log_density(z), expected, rtol=1e-12)


def test_a_black_box_with_no_gradient_is_refused():
    with pm.Model() as pymc_model:
        box = wrap_py([pt.dscalar], [pt.dscalar])(lambda x: np.asarray(2 * x))
        pm.Normal("y", box(pm.Normal("a")), observed=Y)
    with pytest.raises(fe.ModelError, match="cannot differentiate"):
        fe.fit(fe.from_pymc(pymc_model), progress=False)


def test_evidence_names_flat_priors_of_a_fallback_model():
    with pm.Model() as pymc_model:
        pm.Normal("y", pt.linalg.eigh(pm.Flat("a", shape=(1, 1)))[0][0], observed=Y)
    evidence = fe.evidence(fe.from_pymc(pymc_model), fe.MeanField([Y.mean()], [3**-0.5]), seed=0)
    assert evidence.improper_sites == ("a",)


def test_unsupported_site_raises_with_its_name():
    with pm.Model() as pymc_model:
        pm.SkewNormal("y", mu=pm.Normal("a"), observed=Y)
        with pytest.raises(fe.ModelError, match=r"'y' cannot be drawn.*SkewNormal"):
            fe.from_pymc(pymc_model).posterior_predictive({"a": [0.0]})
        pm.Poisson("k", 1)
    with pytest.raises(fe.ModelError, match="'k' cannot be summed out"):
        fe.from_pymc(pymc_model).log_density([0.0])
    with pm.Model() as pymc_model:
        pm.Normal("y", pm.Normal("a"), observed=pm.Minibatch(Y, batch_size=2))
    with pytest.raises(fe.ModelError, match="'y' sees a minibatch"):
        fe.from_pymc(pymc_model)
    with pytest.raises(TypeError, match=r"pymc\.Model"):
        fe.from_pymc(print)
