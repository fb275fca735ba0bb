"""The ELBO in PyTorch and JAX, against the gradient of a Gaussian's KL divergence."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastelbo as fe

MODEL = fe.from_gradient(lambda z: (-0.5 * (z**2).sum(-1) - np.log(2 * np.pi), -z), 2, batched=True)
LOC, TRIL, DRAWS = np.array([1.0, -2.0]), np.array([[0.5, 0.0], [0.3, 2.0]]), 40_000
ELBO = -0.5 * (LOC @ LOC + (TRIL**2).sum() - 2) + np.log(np.diag(TRIL)).sum()
TRIL_GRADIENT = np.diag(1 / np.diag(TRIL)) - TRIL


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_torch_back_propagates_through_the_users_own_graph(dtype):
    torch = pytest.importorskip("torch")
    loc, square = (torch.tensor(x, dtype=getattr(torch, dtype), requires_grad=True) for x in (LOC, TRIL))
    value = fe.torch_elbo(MODEL, fe.FullRank, loc, square.tril(), draws=DRAWS, seed=0)
    (-3 * value).backward()
    assert value.dtype == loc.dtype
    assert_allclose(value.item(), ELBO, atol=0.1)
    assert_allclose(loc.grad / -3, -LOC, atol=0.05)
    assert_allclose(square.grad / -3, TRIL_GRADIENT, atol=0.05)


def test_torch_seeds_the_draws_and_propagates_errors():
    torch = pytest.importorskip("torch")

    def estimate_elbo(scale=1.0):
        return fe.torch_elbo(MODEL, fe.MeanField, torch.ones(2), torch.full([2], scale)).item()

    torch.manual_seed(0)
    first, second = estimate_elbo(), estimate_elbo()
    torch.manual_seed(0)
    assert estimate_elbo() == first != second
    with pytest.raises(ValueError, match="scale must be positive"):
        estimate_elbo(-1.0)
    with pytest.raises(TypeError, match="class"):
        fe.torch_elbo(MODEL, fe.MeanField([0, 0], [1, 1]))


def test_a_sparse_pattern_needs_no_gradient():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    pattern_arguments = np.ones(2), np.arange(3), np.arange(2)
    loc = torch.tensor(LOC, requires_grad=True)
    fe.torch_elbo(MODEL, fe.SparsePrecision, loc, *pattern_arguments).backward()
    assert_allclose(loc.grad, -LOC)
    gradient = jax.grad(
        lambda loc: fe.jax_elbo(MODEL, fe.SparsePrecision, loc, *pattern_arguments, key=jax.random.key(0))
    )
    assert_allclose(gradient(LOC), -LOC, rtol=1e-6)


def test_jax_differentiates_under_jit_and_vmap():
    jax = pytest.importorskip("jax")

    def compute_loss(loc, square, key):
        return -3 * fe.jax_elbo(MODEL, fe.FullRank, loc, jax.numpy.tril(square), key=key, draws=DRAWS)

    keys = jax.vmap(jax.random.key)(np.array([0, 0, 1]))
    batched_gradient = jax.jit(jax.vmap(jax.value_and_grad(compute_loss, (0, 1)), (None, None, 0)))
    values, (loc_gradient, square_gradient) = batched_gradient(LOC, TRIL, keys)
    assert values[0] == values[1] != values[2]
    assert_allclose(values / -3, ELBO, atol=0.1)
    assert_allclose(loc_gradient[2] / -3, -LOC, atol=0.05)
    assert_allclose(square_gradient[2] / -3, TRIL_GRADIENT, atol=0.05)


def test_jax_log_density_returns_nan_without_raising():
    jax = pytest.importorskip("jax")
    log_density = fe.jax_log_density(MODEL)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(log_density)))(np.array([LOC, [np.nan, 0]]))
    assert_allclose(values, [-2.5 - np.log(2 * np.pi), np.nan], rtol=1e-6)
    assert_allclose(gradients[0], -LOC)
    with pytest.raises(ValueError, match="vmap"):
        log_density(np.zeros((3, 2)))
