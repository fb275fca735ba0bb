"""A smooth density has finite derivatives, whichever path takes a zero in its data to a singularity."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.graph.gradient import build_gradient
from fastelbo.graph.rewrites.pipeline import optimise_graph
from fastelbo.graph.traversal import Interpreter, sort_topologically
from fastelbo.model.hessian import GraphHessian

SPEND = np.array([0.0, 0.0, 1.5, 0.0, 0.7, 2.0])
LAGS = np.tril(np.subtract.outer(np.arange(6), np.arange(6)))


def compute_adstock(rate, spend=SPEND):
    return fe.scan(lambda stock, x: (x + rate * stock,) * 2, 0.0, spend)[1]


def solve_adstock(rate):
    return np.linalg.solve(np.eye(6) - rate * np.eye(6, k=-1), SPEND)


# Each gives values that are exactly zero in some rows, at every positive rate.
PATHS = {
    "scan": compute_adstock,
    "nested scan": lambda r: fe.scan(lambda _, x: (0.0, compute_adstock(r, x)), 0.0, np.stack([SPEND] * 2))[
        1
    ],
    "initial carry": lambda r: fe.scan(lambda stock, _: (1 + r * stock, stock), 0.0, length=6)[1],
    "convolution": lambda r: np.convolve(SPEND, r ** np.arange(3.0))[:6],
    "latent matrix": lambda r: (np.tri(6) * r**LAGS) @ SPEND,
    "data matrix": lambda r: np.tril(SPEND[LAGS]) @ r ** np.arange(6.0),
    "sum of lags": lambda r: SPEND + r * np.roll(SPEND, -1),
    "cumulative sum": lambda r: np.cumsum(r * SPEND),
    "padding": lambda r: np.pad(r * np.ones(3), (2, 0)),
    "solve": solve_adstock,
    "mask": lambda r: np.where(SPEND > 0, r, 0.0),
    "saturation": lambda r: np.tanh(np.sqrt(np.log1p(compute_adstock(r)))),
    "complement": lambda r: 1 - r**SPEND,
}
CURVES = {
    "ratio": lambda a, K, S: a**S / (a**S + K**S),
    "negative power": lambda a, K, S: 1 / (1 + (a / K) ** -S),
    "reciprocal": lambda a, K, S: 1 / (1 + (K / a) ** S),
    "log-logistic": lambda a, K, S: special.expit(S * (np.log(a) - np.log(K))),
    "log-normal": lambda a, K, S: special.ndtr(S * np.log(a / K)),
    "Arrhenius": lambda a, K, S: S * np.exp(-K / a),
    "exponent": lambda a, K, S: (S / 3) ** (K / a),
}


def check_derivatives(compute_curve):
    def log_density(z):
        with np.errstate(all="ignore"):
            return np.sum((compute_curve(*np.exp(z)) - 0.3) ** 2)

    z, v = np.log([[0.6, 1.2, 1.7]]), np.array([[0.3, -1.0, 0.5]])
    model, step = fe.from_log_density(log_density, 3), 1e-5
    expected = [(log_density(z[0] + x) - log_density(z[0] - x)) / (2 * step) for x in step * np.eye(3)]
    # The graph runs without the recovery that a model's methods attempt after a NaN.
    for graph in model.graph, optimise_graph(model.graph):
        compute_gradient = Interpreter(model.latents, build_gradient(graph, model.latents))
        assert_allclose(compute_gradient(z)[0], [expected], rtol=1e-6, atol=1e-8)
    difference = (compute_gradient(z + step * v)[0] - compute_gradient(z - step * v)[0]) / (2 * step)
    assert_allclose(
        GraphHessian(model.latents, graph).multiply_in_numpy(z, v), difference, rtol=1e-6, atol=1e-8
    )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("curve", CURVES)
def test_derivatives_match_differences(curve, path):
    check_derivatives(lambda r, K, S: CURVES[curve](PATHS[path](r), K, S))


@pytest.mark.parametrize("curve", CURVES)
def test_the_curve_may_be_inside_the_scan(curve):
    def compute_curve(r, K, S):
        return fe.scan(lambda stock, x: (x + r * stock, CURVES[curve](x + r * stock, K, S)), 0.0, SPEND)[1]

    check_derivatives(compute_curve)


def test_an_infinity_may_enter_or_leave_a_scan_or_a_product():
    check_derivatives(lambda r, K, S: fe.scan(lambda c, x: (r * c + np.tanh(S * x), c), 0.0, K / SPEND)[1])
    check_derivatives(lambda r, K, S: np.tanh(S * fe.scan(lambda c, x: (c + x, r * K / c), 0.0, SPEND)[1]))
    check_derivatives(lambda r, K, S: special.expit(np.log(np.c_[SPEND, SPEND + 1] / r) @ np.stack([K, S])))


def test_a_density_without_infinities_gets_no_guards():
    def model():
        rate = fe.sample("rate", dist.Beta(2, 2))
        fe.sample("y", dist.Poisson(np.exp(np.tanh(compute_adstock(rate)))), obs=np.arange(6))

    traced = fe.Model(model)
    nodes = sort_topologically(build_gradient(traced.graph, traced.latents))
    assert "zero_guard" not in {getattr(node.op, "name", None) for node in nodes}


def test_a_marketing_mix_model_has_its_posterior():
    rng = np.random.default_rng(0)
    spend = rng.gamma(3, 1 / 3, 104) * (rng.random(104) < 0.5)
    spend[:8] = 0
    stock = np.convolve(spend, 0.5 ** np.arange(104))[:104]
    sales = 2 + 1.5 * stock**1.5 / (stock**1.5 + 1) + 0.1 * rng.normal(size=104)

    def model():
        b, K, S = (fe.sample(name, dist.LogNormal(0, 1)) for name in "bKS")
        response = CURVES["log-logistic"](compute_adstock(fe.sample("r", dist.Beta(1, 1)), spend), K, S)
        fe.sample("sales", dist.Normal(fe.sample("base", dist.Normal(0, 5)) + b * response, 0.1), obs=sales)

    summary = fe.fit(fe.Model(model), seed=0, progress=False).summary()
    # The posterior means and SDs, by importance sampling in SciPy with an ESS of 38,000.
    expected = {"b": (1.4553, 0.1362), "K": (1.0592, 0.1280), "S": (1.7063, 0.2251), "r": (0.5183, 0.0209)}
    for name, (mean, sd) in expected.items():
        assert abs(summary[name].mean - mean) < 0.3 * sd


def test_zero_doses_may_be_in_a_minibatch():
    rng = np.random.default_rng(1)
    dose = rng.gamma(2, 1, 400) * (rng.random(400) < 0.7)
    y = dose**2 / (dose**2 + 1) + 0.1 * rng.normal(size=400)

    def model():
        K, S = (fe.sample(name, dist.LogNormal(0, 1)) for name in "KS")
        fe.sample("y", dist.Normal(CURVES["log-logistic"](dose, K, S), 0.1), obs=y)

    with np.errstate(divide="ignore"):
        q = fe.fit(fe.Model(model), batch_size=50, seed=0, progress=False).q
    assert (np.abs(q.mean - np.log([1, 2])) < 4 * q.sd).all() and (q.sd < 0.1).all()
