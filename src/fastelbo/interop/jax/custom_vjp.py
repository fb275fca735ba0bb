"""A scalar whose gradient comes with its value, as a JAX function with a custom VJP."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def make_differentiable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function`, which maps NumPy arrays to a scalar and its gradient with respect to each."""

    def forward(*arrays: Any) -> tuple[Any, list[Any]]:
        dtype = jnp.result_type(float, *(x for x in arrays if _is_floating(x)))

        def evaluate_on_host(*host_arrays: Any) -> tuple[np.ndarray, list[np.ndarray]]:
            value, gradients = function(*map(np.asarray, host_arrays))
            with np.errstate(over="ignore"):
                return np.asarray(value, dtype), [np.asarray(gradient, dtype) for gradient in gradients]

        shapes = jax.ShapeDtypeStruct((), dtype), [jax.ShapeDtypeStruct(x.shape, dtype) for x in arrays]
        value, input_gradients = jax.pure_callback(
            evaluate_on_host, shapes, *arrays, vmap_method="sequential"
        )
        pairs = zip(arrays, input_gradients, strict=True)
        return value, [gradient.astype(x.dtype) if _is_floating(x) else None for x, gradient in pairs]

    def backward(input_gradients: list[Any], adjoint: Any) -> tuple[Any, ...]:
        return tuple(
            None if gradient is None else (adjoint * gradient).astype(gradient.dtype)
            for gradient in input_gradients
        )

    wrapped = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
    wrapped.defvjp(forward, backward)
    return lambda *arrays: wrapped(*map(jnp.asarray, arrays))


def _is_floating(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
