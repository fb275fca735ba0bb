"""A JAX function of one point, evaluated on NumPy batches of any length."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fastelbo.approximations.gaussian.base import Array

_BLOCK_SIZE = 32  # points for each call of the compiled function


class BatchedFunction:
    """Maps `function` over rows of `row_size` elements, in the precision that JAX is currently set to.

    The function is lowered at once, which copies the data that it reads, and compiled on first use.
    """

    def __init__(self, function: Callable[[Any], Any], row_size: int) -> None:
        def evaluate_block(points: Any, row_count: Any) -> Any:
            def store_row(k: Any, stacks: Any) -> Any:
                return jax.tree.map(lambda stack, x: stack.at[k].set(x), stacks, evaluate_row(points[k]))

            types = jax.eval_shape(evaluate_row, points[0])
            stacks = jax.tree.map(lambda x: jnp.zeros((_BLOCK_SIZE, *x.shape)), types)
            return jax.lax.fori_loop(0, row_count, store_row, stacks)

        evaluate_row = jax.jit(function)  # so that it is traced only once
        self._is_x64, self._dtype = jax.config.jax_enable_x64, jnp.result_type(float)
        self._lowered = jax.jit(evaluate_block).lower(np.zeros((_BLOCK_SIZE, row_size), self._dtype), 0)

    @cached_property
    def _compiled(self) -> Any:
        return self._lowered.compile()

    def __call__(self, z: Array) -> Any:
        blocks = []
        with jax.enable_x64(self._is_x64):
            for start in range(0, max(len(z), 1), _BLOCK_SIZE):
                rows, padded = (
                    z[start : start + _BLOCK_SIZE],
                    np.zeros((_BLOCK_SIZE, z.shape[1]), self._dtype),
                )
                padded[: len(rows)] = rows
                blocks.append(jax.device_get(self._compiled(padded, len(rows))))
        return jax.tree.map(lambda *parts: np.concatenate(parts, dtype=np.float64)[: len(z)], *blocks)
