"""The ELBO and the log density as functions that PyTorch and JAX can differentiate."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.estimators import elbo_and_grad
from fastelbo.model import Density
from fastelbo.optional_imports import import_optional
from fastelbo.seeds import Seed
lazy from fastelbo.interop.jax.custom_vjp import make_differentiable
lazy from fastelbo.interop.torch import PrecomputedGradientFunction


def _make_estimator(
    model: Density, family: type[Family], **options: Any
) -> Callable[..., tuple[float, list[Array]]]:
    """Make a function from a seed and q's parameters to the ELBO and its gradient in each of them."""
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise TypeError(f"family must be a class such as fe.MeanField, not {type(family).__name__}")

    def estimate_elbo(seed: Seed, parameters: Sequence[Any]) -> tuple[float, list[Array]]:
        q = family(*parameters)
        result, gradient = elbo_and_grad(model, q, seed=seed, **options)
        named_parameters = zip(q.parameters, parameters, strict=False)
        return result.value, [getattr(gradient, name, np.zeros(np.shape(x))) for name, x in named_parameters]

    return estimate_elbo


def torch_elbo(
    model: Density, family: type[Family], *parameters: Any, seed: Seed = None, **options: Any
) -> Any:
    """Estimate the ELBO as a PyTorch scalar that can be back-propagated, once.

    Parameters
    ----------
    model : Density
    family : type
        Such as `MeanField` or `FullRank`.
    *parameters : torch.Tensor
        The family's arguments, in order, of any floating type and on any device.
    seed : int or numpy.random.Generator, optional
        By default it is drawn from PyTorch's generator, so ``torch.manual_seed`` fixes it.
    **options
        `draws`, `threads` and `estimator`, as for `elbo_and_grad`.

    Examples
    --------
    >>> import pytest, fastelbo as fe
    >>> torch = pytest.importorskip("torch")
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> loc = torch.tensor([2.0], requires_grad=True)
    >>> torch_elbo(model, fe.MeanField, loc, torch.ones(1)).backward()
    >>> loc.grad
    tensor([-2.])
    """
    torch = import_optional("torch")
    estimate_elbo = _make_estimator(model, family, **options)
    seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
    return PrecomputedGradientFunction.apply(
        lambda arrays: estimate_elbo(seed, arrays), *map(torch.as_tensor, parameters)
    )


def jax_elbo(model: Density, family: type[Family], *parameters: Any, key: Any, **options: Any) -> Any:
    """Estimate the ELBO as a JAX scalar, which works under ``jit``, ``grad``, ``vmap`` and ``scan``.

    Parameters
    ----------
    model : Density
    family : type
        Such as `MeanField` or `FullRank`.
    *parameters : jax.Array
        The family's arguments, in order.
    key : jax.Array
        A random key, which fixes the draws.
    **options
        `draws`, `threads` and `estimator`, as for `elbo_and_grad`.

    Examples
    --------
    >>> import pytest, fastelbo as fe
    >>> jax = pytest.importorskip("jax")
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> bound = lambda loc: jax_elbo(model, fe.MeanField, loc, np.ones(1), key=jax.random.key(0))
    >>> jax.jit(jax.grad(bound))(np.array([2.0])).round(6).tolist()
    [-2.0]
    """
    jax = import_optional("jax")
    estimate_elbo = _make_estimator(model, family, **options)

    def evaluate_on_host(seed_words: np.ndarray, *arrays: np.ndarray) -> tuple[float, list[Array]]:
        value, gradients = estimate_elbo(int.from_bytes(seed_words.tobytes(), "little"), arrays)
        return value, [np.zeros(seed_words.shape), *gradients]

    return make_differentiable(evaluate_on_host)(jax.random.bits(key, (2,), np.uint32), *parameters)


def jax_log_density(model: Density) -> Callable[[Any], Any]:
    """Return the log density as a JAX function of one unconstrained point, for NumPyro's or BlackJAX's NUTS.

    Where the density is NaN it returns NaN, which samplers reject, and does not raise.

    Examples
    --------
    >>> import pytest, fastelbo as fe
    >>> jax = pytest.importorskip("jax")
    >>> log_density = jax_log_density(fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2))
    >>> jax.grad(log_density)(np.array([1.0, 2.0])).tolist()
    [-1.0, -2.0]
    """
    import_optional("jax")
    target = model._target(True, True)

    def evaluate_on_host(z: np.ndarray) -> tuple[float, list[Array]]:
        (value,), (gradient,) = target(z[None])
        return value, [gradient]

    function = make_differentiable(evaluate_on_host)

    def log_density(z: Any) -> Any:
        if np.shape(z) != (model.dim,):
            raise ValueError(f"z must have shape ({model.dim},), not {np.shape(z)}; use jax.vmap for a batch")
        return function(z)

    return log_density
