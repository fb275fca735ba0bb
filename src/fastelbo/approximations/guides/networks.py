"""Dense networks, for encoders and decoders."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastelbo._native.arguments import check_positive_integer
from fastelbo.errors import ModelError
from fastelbo.graph.ops.elementwise import softplus
from fastelbo.graph.tracing import as_array, lift_node_function
from fastelbo.model import param

_softplus = lift_node_function(softplus)


def _draw_initial_weights(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(shape) / math.sqrt(shape[0])


def dense(name: str, x: Any, sizes: int | Sequence[int], activation: Callable[[Any], Any] = _softplus) -> Any:
    """Pass the last axis of `x` through fully connected layers, whose weights are params.

    Parameters
    ----------
    name : str
        Layer k has the params ``f"{name}.{k}.weight"`` and ``f"{name}.{k}.bias"``. The names seed the
        initial weights, which are normal with variance 1 / inputs.
    x : array, shape (..., inputs)
    sizes : int or sequence of int
        The number of outputs of each layer.
    activation : callable, default softplus
        Applied between layers, and not after the last.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def curve(x, y):
    ...     fe.sample("y", dist.Normal(dense("mean", x, [8, 1], np.tanh)[:, 0], 1), obs=y)
    >>> fe.Model(curve, np.ones((5, 3)), np.zeros(5)).params["mean.0.weight"].shape
    (3, 8)
    """
    widths = [check_positive_integer(size, "a layer's size") for size in np.atleast_1d(sizes).tolist()]
    x = as_array(x)
    if not widths or not x.ndim or not x.shape[-1]:
        raise ModelError(
            f"network {name!r} needs layers and inputs, but has sizes {sizes} on shape {x.shape}"
        )
    for k, width in enumerate(widths):
        weight = param(f"{name}.{k}.weight", functools.partial(_draw_initial_weights, (x.shape[-1], width)))
        x = (activation(x) if k else x) @ weight + param(f"{name}.{k}.bias", np.zeros(width))
    return x
