"""The flow's kernels, against the NumPy reference, finite differences and quadrature."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo import reference

DIM = 5
ORDER = [3, 0, 4, 1, 2]
PARENTS = [[3, -1], [4, 0], [-1, -1], [-1, -1], [0, 3]]
SHAPES = {
    "shift": (DIM,),
    "log_scale": (DIM,),
    "log_slopes": (DIM, 4),
    "biases": (DIM, 3),
    "weights": (DIM, 2, 9),
}
GAUSSIAN_KINDS = ["meanfield", "fullrank", "lowrank", "sparse"]


def define_model():
    fe.sample("x", dist.StudentT(5.0, np.arange(DIM) / 4, 1.5).to_event(1))


@pytest.fixture(scope="module")
def model():
    return fe.Model(define_model)


def make_gaussian(kind, rng):
    loc, scale, factor = rng.normal(size=DIM), rng.uniform(0.5, 1.5, DIM), 0.5 * rng.normal(size=(DIM, 2))
    match kind:
        case "meanfield":
            return fe.MeanField(loc, scale)
        case "fullrank":
            return fe.FullRank(loc, np.diag(scale) + 0.3 * np.tril(rng.normal(size=(DIM, DIM)), -1))
        case "lowrank":
            return fe.LowRank(loc, scale, factor)
    values = [1.1, 0.4, 0.9, -0.5, 1.2, 0.8, 0.3, 1.3]
    return fe.SparsePrecision(loc, values, [0, 1, 3, 5, 6, 8], [2, 2, 0, 0, 4, 1, 2, 3], factor)


def make_flow(kind):
    rng = np.random.default_rng(0)
    arrays = {name: 0.15 * rng.normal(size=shape) for name, shape in SHAPES.items()}
    arrays["log_slopes"][2] = 0.2  # equal slopes take the kernel's linear branch
    return fe.Flow(make_gaussian(kind, rng), ORDER, PARENTS, **arrays)


def draw_noise(count):
    return np.random.default_rng(1).standard_normal((count, DIM))


def assert_estimates_match(actual, expected):
    assert actual[0].value == pytest.approx(expected[0].value, rel=1e-11)
    assert vars(actual[1]).keys() == SHAPES.keys()
    for name, gradient in vars(actual[1]).items():
        assert_allclose(gradient, getattr(expected[1], name), rtol=1e-9, atol=1e-11, err_msg=name)


@pytest.mark.parametrize("kind", GAUSSIAN_KINDS)
@pytest.mark.parametrize("estimator", ["stl", "entropy"])
@pytest.mark.parametrize("draw_count", [3, 37])
def test_elbo_gradient_matches_reference(model, kind, estimator, draw_count):
    options = {"noise": draw_noise(draw_count), "estimator": estimator}
    q = make_flow(kind)
    assert_estimates_match(
        fe.elbo_and_grad(model, q, **options), reference.elbo_and_grad(model, q, **options)
    )


@pytest.mark.parametrize("kind", GAUSSIAN_KINDS)
def test_importance_weighted_gradient_matches_reference(model, kind):
    q, options = make_flow(kind), {"k": 3, "noise": draw_noise(21)}
    assert_estimates_match(
        fe.iw_elbo_and_grad(model, q, **options), reference.iw_elbo_and_grad(model, q, **options)
    )


@pytest.mark.parametrize("kind", ["lowrank", "sparse"])
@pytest.mark.parametrize("estimator", ["stl", "entropy"])
def test_elbo_gradient_matches_finite_differences(model, kind, estimator):
    q, noise, rng = make_flow(kind), draw_noise(11), np.random.default_rng(2)
    gradient = fe.elbo_and_grad(model, q, noise=noise, estimator=estimator)[1]

    def compute_value(name, step):
        moved = fe.Flow(**q.parameters | {name: getattr(q, name) + step})
        z = moved.sample(noise=noise)
        return np.mean(model.log_density(z) - (q if estimator == "stl" else moved).log_prob(z))

    for name, shape in SHAPES.items():
        step = 1e-6 * rng.normal(size=shape)
        expected = (compute_value(name, step) - compute_value(name, -step)) / 2
        assert np.sum(getattr(gradient, name) * step) == pytest.approx(expected, rel=1e-5), name


def test_density_and_moments_match_quadrature():
    weights = np.zeros((2, 1, 9))
    weights[1, 0] = [0.2, 0.1, -0.2, 0.1, 0.3, 0.05, -0.1, 0, 0.2]
    gaussian = fe.FullRank([1, -1], [[1, 0], [0.3, 0.8]])
    q = fe.Flow(gaussian, parents=[[-1], [0]], log_slopes=[[0.6, 0.2, -0.2, -0.4]] * 2, weights=weights)
    axis = np.arange(-20, 20, 0.1)
    z = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    log_q = q.log_prob(z)
    mass = np.exp(log_q) * 0.01
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    assert_allclose(q.mean, mass @ z, atol=0.02)
    assert_allclose(q.sd, np.sqrt(mass @ (z - mass @ z) ** 2), rtol=0.02)
    assert q.entropy() == pytest.approx(-mass @ log_q, abs=0.01)


def test_log_prob_inverts_a_steep_spline():
    q = fe.Flow(fe.MeanField([0, 0], [1, 1]), log_slopes=[[-6, 5, -6, 4], [6, -6, -6, 6]])
    z, expected = q._kernels.sample(None, None, 3 * draw_noise(200)[:, :2], 1)
    assert_allclose(q.log_prob(z), expected, rtol=1e-8)


@pytest.mark.parametrize("kind", GAUSSIAN_KINDS)
def test_default_parameters_give_the_gaussian(kind):
    gaussian = make_gaussian(kind, np.random.default_rng(0))
    q, z = fe.Flow(gaussian), draw_noise(7)
    assert_allclose(q.log_prob(z), gaussian.log_prob(z), rtol=1e-12)
    assert_allclose([q.mean, q.sd], [gaussian.mean, gaussian.sd], rtol=1e-10)


@pytest.mark.parametrize("kind", GAUSSIAN_KINDS)
def test_copies_give_the_same_draws(kind):
    q = make_flow(kind)
    for copy in pickle.loads(pickle.dumps(q)), fe.Flow._from_arrays(**q._to_arrays()):
        assert_array_equal(copy.sample(9, seed=0), q.sample(9, seed=0))


def test_gradient_is_independent_of_thread_count(model):
    one, two = (fe.elbo_and_grad(model, make_flow("sparse"), draws=20_000, seed=0, threads=n) for n in (1, 2))
    assert_array_equal(one[1].weights, two[1].weights)


def test_elbo_terms_average_the_entropy(model):
    q, noise = make_flow("fullrank"), draw_noise(500)
    terms, expected = fe.elbo_terms(model, q, noise=noise), fe.elbo(model, q, noise=noise)
    assert (terms.elbo.value, terms.elbo.stderr) == pytest.approx((expected.value, expected.stderr))
    assert terms.entropy == pytest.approx(-q.log_prob(q.sample(noise=noise)).mean())
    assert terms.kl.value == pytest.approx(-expected.value)
    assert "exact" not in repr(terms)


def test_chi_square_bound_matches_that_of_the_gaussian():
    model, gaussian = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1), fe.MeanField([0.0], [2.0])
    actual, expected = (
        fe.chi_square_bound(model, q, draws=2000, seed=0) for q in (fe.Flow(gaussian), gaussian)
    )
    assert actual.value == pytest.approx(expected.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"order": [0, 0]}, "order must be a permutation"),
        ({"parents": [[1], [-1]]}, "earlier in order"),
        ({"parents": [[-1], [1]]}, "earlier in order"),
        ({"parents": [[-1], [2]]}, "from -1 to 1"),
        ({"parents": [[-1, -1], [-1, 0]]}, "padded with -1"),
        ({"parents": [[-1.0], [0.0]]}, "parents must be integers"),
        ({"weights": np.zeros((2, 1, 9))}, "weights must have shape"),
        ({"shift": [0, np.nan]}, "shift must be finite"),
        ({"log_scale": [0, 800]}, "log_scale must be at most"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        fe.Flow(fe.MeanField([0, 0], [1, 1]), **arguments)
