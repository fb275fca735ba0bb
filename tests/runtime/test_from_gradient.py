import pickle

import numba
import numpy as np
import pytest
from gaussian_density import flatten_gradient, get_result_bits, make_full_rank, make_mean_field

import fastelbo as fe
from fastelbo import reference


class DensityError(Exception):
    pass


def evaluate_point(z):
    if z[0] > 50:
        raise DensityError("too far", 50)
    gradient = -z
    value = -0.5 * (z * z).sum()
    z[:] = np.nan  # mutating the argument must be safe
    return value, gradient


def evaluate_batch(z):
    if (z[:, 0] > 50).any():
        raise DensityError("too far", 50)
    return -0.5 * (z * z).sum(axis=1), -z


native = numba.njit(evaluate_point)
FUNCTIONS = {
    "pointwise": evaluate_point,
    "batched": evaluate_batch,
    "native": native,
    "jitted batch": numba.njit(evaluate_batch),
}


@pytest.fixture(scope="module", params=FUNCTIONS)
def model(request):
    return fe.from_gradient(FUNCTIONS[request.param], 3)


@pytest.mark.parametrize("draws", [1, 3, 13, 2100])
def test_every_kind_of_function_gives_the_same_answer(model, draws):
    q, noise = make_full_rank(3), np.random.default_rng(0).normal(size=(draws, 3))
    z = q.sample(noise=noise)
    value, gradient = model.log_density_and_grad(z)
    np.testing.assert_allclose(value, -0.5 * (z**2).sum(axis=1))
    np.testing.assert_array_equal(gradient, -z)
    estimate, gradient = fe.elbo_and_grad(model, q, noise=noise)
    assert estimate.value == pytest.approx(np.mean(value - q.log_prob(z)))
    np.testing.assert_allclose(
        flatten_gradient(gradient), flatten_gradient(reference.elbo_and_grad(model, q, noise=noise)[1])
    )


@pytest.mark.parametrize("threads", [1, 4])
def test_exceptions_propagate_unchanged_from_any_thread(model, threads):
    q = make_mean_field(3)
    before = fe.elbo_and_grad(model, q, seed=0)
    for row in 0, 20_000, 39_999:
        noise = np.zeros((40_000 if not model._target(True, False).needs_gil else 40, 3))
        noise[row * len(noise) // 40_000, 0] = 1000
        with pytest.raises(DensityError) as caught:
            fe.elbo_and_grad(model, q, noise=noise, threads=threads)
        assert caught.value.args == ("too far", 50)
    assert get_result_bits(fe.elbo_and_grad(model, q, seed=0)) == get_result_bits(before)


def test_an_exception_at_the_very_first_point_propagates_unchanged():
    with pytest.raises(DensityError):
        fe.from_gradient(evaluate_point, 3).log_density([60, 0, 0])


def test_a_numba_function_needs_no_gil_even_after_pickling():
    model = fe.from_gradient(native, 2)
    assert model.log_density([1, 1]) == -1
    restored = pickle.loads(pickle.dumps(model))
    assert restored.log_density([1, 1]) == -1
    assert not restored._target(True, False).needs_gil


def test_a_batched_numba_function_is_recognised_even_if_it_compiles_for_a_vector():
    model = fe.from_gradient(numba.njit(lambda z: (-0.5 * (z * z).sum(axis=1), -z)), 2)
    assert model.log_density([1, 1]) == -1


def test_a_numba_function_with_its_own_threads_is_not_entered_twice():
    @numba.njit(parallel=True)
    def evaluate_in_parallel(z):
        return -0.5 * np.sum(z * z), -z

    assert fe.from_gradient(evaluate_in_parallel, 2)._target(True, False).needs_gil


def test_a_batched_function_gets_large_batches_and_only_real_draws():
    sizes = []
    model = fe.from_gradient(lambda z: sizes.append(len(z)) or evaluate_batch(z), 3, batched=True)
    fe.elbo(model, make_mean_field(3), draws=2051, seed=0)
    assert sizes == [1024, 1024, 3]


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_a_function_of_one_point_is_never_misread_on_a_square_batch(dim):
    z = np.arange(dim * dim, dtype=float).reshape(dim, dim)
    model = fe.from_gradient(lambda z: (-0.5 * sum(z**2), -z), dim)  # sums a batch along the wrong axis
    np.testing.assert_array_equal(model.log_density(z), -0.5 * (z**2).sum(axis=1))


@pytest.mark.parametrize("wrap", [lambda f: f, numba.njit], ids=["python", "numba"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: 0.0, r"a pair \(value, gradient\)"),
        (lambda z: (0.0, z[:1]), r"returned shapes \(\) and \(1,\)"),
        (lambda z: (z, z), r"returned shapes \(3,\) and \(3,\)"),
        (lambda z: (0.0, z.reshape(3, 1)), r"returned shapes \(\) and \(3, 1\)"),
        (lambda z: (1j, z), "value that f returns must hold real numbers"),
    ],
)
def test_wrong_results_are_explained(wrap, function, message):
    with pytest.raises((fe.ModelError, TypeError), match=message):
        fe.from_gradient(wrap(function), 3).log_density(np.zeros(3))


@pytest.mark.parametrize(
    ("arguments", "message"), [((None, 2), "f must be callable"), ((sum, 0), "dim"), ((sum, 2.0), "dim")]
)
def test_invalid_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fe.from_gradient(*arguments)
