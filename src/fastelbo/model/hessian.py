"""Hessian-vector products: exact for a graph, and by central differences for any other gradient."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fastelbo._native.target import Target
from fastelbo.errors import LimitError
from fastelbo.graph.flat_layout import join_points, split_points
from fastelbo.graph.gradient import build_hessian_vector_product
from fastelbo.graph.node import Node, placeholder
from fastelbo.model.evaluation import Evaluator
lazy from fastelbo import compiler


class GraphHessian:
    """The Hessian of a scalar `graph` of `latents`. Its methods take z and v of shape (n, dim)."""

    def __init__(self, latents: Sequence[Node], graph: Node) -> None:
        self._latents, self._graph = latents, graph
        self._directions = [placeholder("direction", x.shape) for x in latents]
        self._programs: dict[bool, compiler.Program | None] = {}

    @property
    def arrays(self) -> list[np.ndarray]:
        """The data that the compiled kernels read."""
        return [array for program in self._programs.values() if program for array in program.arrays]

    def multiply(self, z: np.ndarray, v: np.ndarray, threads: int | None, single: bool) -> np.ndarray:
        """Run the kernel for blocks of draws or for `single` points. The result may hold NaN."""
        if single not in self._programs:
            self._programs[single] = self._compile_program(single)
        if (program := self._programs[single]) is None:
            return self.multiply_in_numpy(z, v)
        _, products = program.target(np.hstack([z, v]), threads=threads)
        return products[:, : z.shape[1]].copy()

    def multiply_in_numpy(self, z: np.ndarray, v: np.ndarray) -> np.ndarray:
        inputs = split_points(z, self._latents) | split_points(v, self._directions)
        return join_points(self._evaluator(len(z), list(inputs.values())), len(z))

    def _compile_program(self, single: bool) -> compiler.Program | None:
        """Return None if only the gradient's kernel, which is shorter, is within the compiler's limits."""
        try:
            return compiler.compile_program(
                self._latents, self._graph, gradient=True, single=single, directions=self._directions
            )
        except LimitError:
            compiler.compile_program(self._latents, self._graph, gradient=True, single=single)
            return None

    @cached_property
    def _evaluator(self) -> Evaluator:
        products = build_hessian_vector_product(self._graph, self._latents, self._directions)
        return Evaluator([*self._latents, *self._directions], products)


def estimate_hessian_product(target: Target, z: np.ndarray, v: np.ndarray, threads: int | None) -> np.ndarray:
    """Take central differences of the gradient along each row of `v`; NaN where a value is not finite."""
    with np.errstate(all="ignore"):
        # This step balances truncation, at a length scale of 1, against the rounding of z.
        max_steps = np.cbrt(np.finfo(float).eps * np.maximum(np.abs(z), 1))
        norms = np.max(np.abs(v) / max_steps, axis=1, keepdims=True, initial=0)
        steps = v / np.where(norms > 0, norms, 1)
        points = np.vstack([z + steps, z - steps])
    values, gradients = target(points, threads=threads)
    with np.errstate(all="ignore"):
        products = 0.5 * (gradients[: len(z)] - gradients[len(z) :]) * norms
    products[~np.isfinite(values).reshape(2, -1).all(axis=0)] = np.nan
    return products
