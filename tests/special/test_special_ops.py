"""Every special op's value and gradient against mpmath, in the reference and in both kinds of kernel."""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.special
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal

from fastelbo.compiler.program import compile_program
from fastelbo.errors import TracingError
from fastelbo.graph.gradient import build_gradient
from fastelbo.graph.node import constant, get_constant_value, placeholder
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops import special
from fastelbo.graph.ops.special_quantiles import log_gamma_quantile
from fastelbo.graph.traversal import Interpreter
from fastelbo.model.hessian import GraphHessian

ENGINES = ["reference", "single", "lanes"]


@functools.cache
def build_evaluator(function, arity, engine):
    """A function from points (n, arity) to rows of the value and then the gradient."""
    latents = [placeholder("x", ()) for _ in range(arity)]
    value = function(*latents)
    if engine == "reference":
        interpreter = Interpreter(latents, [value, *build_gradient(value, latents)])
        return lambda points: np.column_stack(np.broadcast_arrays(*interpreter(*points.T)))
    target = compile_program(latents, value, gradient=True, single=engine == "single").target
    return lambda points: np.column_stack(target(points))


def evaluate_op(name, points, engine):
    points = np.array(points, dtype=float).reshape(len(points), -1)
    return build_evaluator(getattr(special, name), points.shape[1], engine)(points)


def make_grid(*axes):
    return list(itertools.product(*axes))


def log_rising(a, n):
    return mp.loggamma(a + n) - mp.loggamma(a)


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def log_ndtr_difference(a, b):
    return mp.log(mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a))


def gammainc(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def gammaincc(a, x):
    return mp.hyperu(1 - a, 1 - a, x) * mp.exp(-x) / mp.gamma(a) if x > a + 99 else 1 - gammainc(a, x)


def betainc(a, b, x):
    if x > (a + 1) / (a + b + 2):
        return 1 - betainc(b, a, 1 - x)
    return x**a * (1 - x) ** b / (a * mp.beta(a, b)) * mp.hyp2f1(a + b, 1, a + 1, x)


def stdtr(df, t):
    tail = betainc(df / 2, 0.5, df / (df + t * t)) / 2
    return tail if t < 0 else 1 - tail


def compose_with_log(function):
    return lambda *arguments: mp.log(function(*arguments))


POSITIVE = [1e-8, 0.3, 0.99, 1.2, 2.6, 7.4, 7.6, 10.5, 150]
REAL = [-25, -4.5, -0.7, -1e-9, 0, 0.3, 1.1, 5, 25]
NORMAL = [*REAL, -37, 37]
RISING = [
    *make_grid([1e-9, 0.4, 3, 12, 400, 1e6, 6e16], [0.75, 2, 39, 1e4, 1e9]),
    (1e-200, 3),
    (1e40, 5),
    (2.5, 0),
]
SHAPES = make_grid([1e-9, 0.5, 3, 40, 1e9], [0.2, 2.5, 1e4, 6e16])
GAMMA = [*make_grid([0.01, 0.5, 1, 3, 30.5], [1e-8, 0.4, 1.7, 4, 29, 70]), (1000, 990), (1000, 1040)]
GAMMA_TAILS = [*GAMMA, (3, 1e-200), (2.5, 2000), (2.5, 1e12), (5000, 100), (1e9, 3)]
BETA = [*make_grid([0.02, 1, 7.5], [0.5, 3, 20], [1e-6, 0.25, 0.5, 0.875]), (300, 700, 0.29), (2, 1e9, 1e-9)]
BETA_TAILS = [*BETA, (3, 2, 1e-200), (5000, 2.5, 0.25), (2.5, 5000, 0.75)]
STUDENT = make_grid([0.3, 1, 4, 60], [-30, -2, -1e-5, 0, 1e-12, 0.5, 6])

# name: mpmath's function, points, relative tolerance, absolute tolerance
CASES = {
    "gammaln": (lambda x: mp.loggamma(x).real, [*POSITIVE, -0.4, -7.3, 1e20], 2e-14, 0),
    "gamma": (mp.gamma, [*POSITIVE, -0.4, -7.3], 2e-14, 0),
    "digamma": (mp.digamma, [*POSITIVE, -0.4, -7.3, 1e20], 1e-14, 0),
    "stirling_error": (
        lambda x: mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2,
        [*POSITIVE, 1e9],
        1e-12,
        0,
    ),
    "log_rising": (log_rising, RISING, 2e-14, 1e-14),
    "log_beta": (compose_with_log(mp.beta), SHAPES, 1e-14, 1e-15),
    "betaln": (
        lambda a, b: mp.log(abs(mp.beta(a, b))),
        [(0.5, 3), (40, 2.5), (1e12, 3), (-0.3, 4)],
        1e-13,
        0,
    ),
    "erf": (mp.erf, REAL[1:-1], 1e-14, 0),
    "erfc": (mp.erfc, REAL[1:], 1e-13, 0),
    "erfcx": (lambda x: mp.exp(x * x) * mp.erfc(x), [*REAL, 49, 51, 1e6], 3e-12, 0),
    "erfinv": (mp.erfinv, [-0.999999, -0.5, 0, 1e-9, 0.8], 1e-14, 0),
    "ndtr": (mp.ncdf, [*REAL[:-1], -37], 3e-13, 0),
    "log_ndtr": (log_ndtr, [*NORMAL, -1e3, -1e9], 3e-13, 0),
    "ndtri": (lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1), [1e-12, 0.1, 0.5, 0.7, 0.99999], 3e-14, 0),
    "i0": (lambda x: mp.besseli(0, x), REAL, 1e-14, 0),
    "i1": (lambda x: mp.besseli(1, x), REAL, 1e-14, 0),
    "i0e": (lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), [*REAL, 19.9, 1e3, 1e12], 1e-13, 0),
    "i1e": (lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), [*REAL, 19.9, 1e3, 1e12], 1e-13, 0),
    "log_ndtr_difference": (
        log_ndtr_difference,
        [(a, a + w) for a, w in make_grid([-300, -40, -1, 0, 2, 40], [1e-9, 4e-4, 0.019, 0.03, 0.05, 1, 9])],
        1e-12,
        1e-15,
    ),
    "gammainc": (gammainc, GAMMA, 1e-12, 1e-40),
    "gammaincc": (gammaincc, GAMMA, 1e-12, 1e-40),
    "log_gammainc": (compose_with_log(gammainc), GAMMA_TAILS[:-3] + GAMMA_TAILS[-2:], 1e-12, 1e-40),
    "log_gammaincc": (compose_with_log(gammaincc), GAMMA_TAILS, 1e-12, 1e-40),
    "betainc": (betainc, BETA, 1e-12, 1e-40),
    "betaincc": (lambda a, b, x: betainc(b, a, 1 - x), BETA, 1e-12, 1e-40),
    "log_betainc": (compose_with_log(betainc), BETA_TAILS, 1e-12, 1e-40),
    "log_betaincc": (lambda a, b, x: mp.log(betainc(b, a, 1 - x)), BETA, 1e-12, 1e-40),
    "stdtr": (stdtr, STUDENT, 1e-12, 1e-15),
    "log_stdtr": (compose_with_log(stdtr), [*STUDENT, (3, -1e100), (1e4, -60)], 1e-12, 1e-15),
}


@functools.cache
def compute_expected(name):
    function, points, *_ = CASES[name]
    rows = []
    with mp.workdps(160 if "rising" in name else 80):
        for point in points:
            point = [mp.mpf(float(x)) for x in np.atleast_1d(point)]
            rows.append([function(*point)])
            for k, x in enumerate(point):
                step = (abs(x) or 1) * mp.mpf(10) ** -20
                up, down = (function(*point[:k], x + h, *point[k + 1 :]) for h in (step, -step))
                rows[-1].append((up - down) / (2 * step))
    return np.array(rows, dtype=float)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name, engine):
    _, points, relative, absolute = CASES[name]
    assert_allclose(evaluate_op(name, points, engine), compute_expected(name), rtol=relative, atol=absolute)


def test_every_ufunc_has_its_op_and_a_case():
    for ufunc, op in special.UFUNCS.items():
        assert op.numpy is ufunc
        assert op.name in CASES


@pytest.mark.parametrize("engine", ENGINES)
def test_normal_tails_are_within_a_few_ulp(engine):
    x = np.random.default_rng(0).uniform(-1, 1, 200) * np.repeat([3, 37], 100)
    with mp.workdps(30):
        exact = np.array([(mp.ncdf(v), log_ndtr(v), mp.npdf(v) / mp.ncdf(v)) for v in x], dtype=float)
    actual = np.column_stack([evaluate_op("ndtr", x, engine)[:, 0], evaluate_op("log_ndtr", x, engine)])
    assert_allclose(actual, exact, rtol=5e-13 if engine == "reference" else 1e-15)


@pytest.mark.parametrize("engine", ENGINES)
def test_log1mexp_is_within_a_few_ulp(engine):
    x = -np.concatenate([np.geomspace(1e-300, 700, 100), np.linspace(0.3, 40, 100)])
    with mp.workdps(340):
        exact = np.array([(mp.log(-mp.expm1(v)), -1 / mp.expm1(-v)) for v in x], dtype=float)
    assert_allclose(build_evaluator(ew.log1mexp, 1, engine)(x[:, None]), exact, rtol=7e-16)


def test_the_gamma_quantile_of_a_kernel_is_scipys():
    points = np.array(make_grid([1, 1.7, 30, 1e4], [-8, -2, 0, 0.5, 8]), dtype=float)
    actual, expected = (
        build_evaluator(log_gamma_quantile, 2, engine)(points) for engine in ("lanes", "reference")
    )
    assert_allclose(actual, expected, rtol=1e-11, atol=1e-12)


EDGES = [
    ("log_ndtr", (-inf,), (-inf, inf)),
    ("log_ndtr", (inf,), (0, 0)),
    ("ndtr", (-inf,), (0, 0)),
    ("ndtr", (inf,), (1, 0)),
    ("log_ndtr_difference", (-inf, inf), (0, 0, 0)),
    ("log_ndtr_difference", (40, inf), (-804.6084420137538, -40.02496884720726, 0)),
    ("log_ndtr_difference", (-inf, -40), (-804.6084420137538, 0, 40.02496884720726)),
    ("log_ndtr_difference", (1e9, inf), (-5e17, -1e9, 0)),
    ("log_ndtr_difference", (inf, inf), (-inf, 0, 0)),
    ("log_gammainc", (2, 0), (-inf, 0, 0)),
    ("log_gammainc", (2, inf), (0, 0, 0)),
    ("log_gammaincc", (2, 0), (0, 0, 0)),
    ("log_gammaincc", (2, inf), (-inf, 0, 0)),
    ("log_betainc", (2, 3, 0), (-inf, 0, 0, 0)),
    ("log_betainc", (2, 3, 1), (0, 0, 0, 0)),
    ("log_stdtr", (inf, -2), (-3.783184333682032, 0, 2.373215532822841)),
    ("log_stdtr", (3, inf), (0, 0, 0)),
    ("log_stdtr", (3, -inf), (-inf, 0, 0)),
]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "point", "expected"), EDGES)
def test_edges(name, point, expected, engine):
    assert_allclose(evaluate_op(name, [point], engine)[0], expected, rtol=5e-14)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["gammainc", "gammaincc", "betainc", "betaincc", "stdtr"])
def test_incomplete_functions_match_scipy_everywhere(name, engine):
    rng, ufunc = np.random.default_rng(1), getattr(scipy.special, name)
    shapes, p = 10 ** rng.uniform(-2, 5, (ufunc.nin - 1, 300)), rng.uniform(size=300)
    inverse = getattr(scipy.special, {"stdtr": "stdtrit"}.get(name, name.replace("incc", "inc") + "inv"))
    points = np.column_stack([*shapes, inverse(*shapes, p)])
    invalid = [(*[2] * (ufunc.nin - 1), np.nan), (*[-1.5] * (ufunc.nin - 1), 0.5)]
    points = np.vstack([points, invalid])
    actual = np.exp(evaluate_op(f"log_{name}", points, engine)[:, 0])
    assert_allclose(actual, ufunc(*points.T), rtol=1e-10)


@pytest.mark.parametrize("engine", ENGINES)
def test_huge_and_tiny_shapes(engine):
    # At the mean, gammaincc(a, a) = 1/2 - 1 / (3 sqrt(2 pi a)) + O(a**-1.5).
    density = 1 / np.sqrt(2e9 * np.pi)
    tail = 0.5 - density / 3
    expected = np.log(tail), density / tail, -density / tail
    assert_allclose(evaluate_op("log_gammaincc", [(1e9, 1e9)], engine)[0], expected, rtol=1e-10, atol=3e-12)
    # gammaincc(a, x) tends to a exp1(x).
    integral = scipy.special.exp1(0.5)
    expected = np.log(1e-30 * integral), 1e30, -2 * np.exp(-0.5) / integral
    assert_allclose(evaluate_op("log_gammaincc", [(1e-30, 0.5)], engine)[0], expected, rtol=1e-6)


def test_data_arguments_broadcast_in_values_and_gradients():
    a, x = placeholder("a", (2, 1)), np.array([0.5, 2.0, 9.0])
    shapes, node = np.array([[0.7], [3.0]]), special.gammainc(a, x)
    by_a, _ = node.op.build_adjoints(node, constant(np.ones((2, 3))))
    actual = Interpreter([a], [by_a])(shapes[None])[0][0]
    difference = scipy.special.gammainc(shapes + 1e-6, x) - scipy.special.gammainc(shapes - 1e-6, x)
    assert_allclose(actual, difference / 2e-6, rtol=1e-6)
    assert_array_equal(get_constant_value(special.log_rising(shapes, np.zeros(3))), np.zeros((2, 3)))


def test_unstable_forms_are_rewritten():
    a, x = placeholder("a", ()), placeholder("x", ())
    assert ew.log(special.ndtr(x)) is special.log_ndtr(x)
    assert ew.log(1 - special.ndtr(x)) is ew.log1p(-special.ndtr(x)) is special.log_ndtr(-x)
    assert ew.log(special.ndtr(x) - special.ndtr(a)) is special.log_ndtr_difference(a, x)
    assert 1 - special.gammainc(a, x) is special.gammaincc(a, x)
    logs = [ew.log(special.erfc(x)), ew.log(special.i0(x)), ew.log(1 - special.gammainc(a, x))]
    actual = np.ravel(Interpreter([a, x], logs)(np.array([1.0]), np.array([900.0])))
    assert_allclose(
        actual, [float(mp.log(mp.erfc(900))), float(mp.log(mp.besseli(0, 900))), -900], rtol=1e-14
    )


@functools.cache
def compute_second_derivatives(name):
    """Return rows of a point, a direction and mpmath's second derivative along it."""
    function, points, *_ = CASES[name]
    points = np.array(points, dtype=float).reshape(len(points), -1)
    # Beyond this range a second derivative overflows, or is negligible beside the square of the first.
    points = points[((points == 0) | ((abs(points) > 1e-50) & (abs(points) < 1e11))).all(axis=1)]
    scales = np.where(points == 0, 1, np.abs(points)) if name in SCALED_CASES else 1
    directions = scales * np.random.default_rng(0).normal(size=points.shape)

    def differentiate_twice(point, direction):
        step = mp.mpf(10) ** -22
        low, middle, high = (
            function(*(mp.mpf(x) + k * step * v for x, v in zip(point, direction, strict=True)))
            for k in (-1, 0, 1)
        )
        return float((low - 2 * middle + high) / step**2)

    with mp.workdps(160 if "rising" in name else 110):
        return points, directions, list(map(differentiate_twice, points, directions, strict=True))


# Their directions are relative to the point, whose arguments span many orders of magnitude.
SCALED_CASES = {
    name for name in CASES if any(part in name for part in ("gamma", "beta", "rising", "stirling"))
}
# These cover every op that only second derivatives bring into a kernel.
COMPILED_CASES = ["digamma", "log_ndtr_difference", "log_gammaincc", "log_betainc"]


@pytest.mark.parametrize(
    ("name", "compiled"), [*((name, False) for name in CASES), *((name, True) for name in COMPILED_CASES)]
)
def test_second_derivative(name, compiled):
    points, directions, expected = compute_second_derivatives(name)
    latents = [placeholder("x", ()) for _ in points.T]
    hessian = GraphHessian(latents, getattr(special, name)(*latents))
    multiply = functools.partial(hessian.multiply, threads=1, single=False)
    products = (multiply if compiled else hessian.multiply_in_numpy)(points, directions)
    is_smooth = (points[:, 0] != 0) | (name not in ("i0e", "i1e"))  # exp(-|x|) has a kink
    actual, expected = np.vecdot(products, directions)[is_smooth], np.array(expected)[is_smooth]
    # Student's t is a function of t**2, whose second derivative has an error of eps / t.
    atol = 1e-9 if "stdtr" in name else 1e-13
    # A log tail's second derivative cancels to 1 / shape of its terms, and the shapes reach 1e9.
    assert_allclose(actual, expected, rtol=1e-6 if name == "log_gammainc" else 1e-8, atol=atol)


def test_a_missing_third_derivative_is_refused():
    a = placeholder("a", ())
    (second,) = build_gradient(*build_gradient(special.log_gammainc(a, 2.5), [a]), [a])
    with pytest.raises(TracingError, match="only twice"):
        build_gradient(second, [a])
