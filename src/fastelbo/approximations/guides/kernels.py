"""An objective's compiled kernels, and the same computations in NumPy."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fastelbo._native.arguments import check_draw_count, derive_seed_key
from fastelbo._native.estimate import Estimate
from fastelbo._native.family_kernels import check_noise, check_sample_size
from fastelbo._native.guided import evaluate_guide_draws
from fastelbo._native.noise import standard_normal
from fastelbo._native.pool import check_thread_limit
from fastelbo._native.target import Target
from fastelbo.approximations.guides.objective import ElboGraph
from fastelbo.errors import ModelError
from fastelbo.graph.flat_layout import concatenate_flat, split_points
from fastelbo.graph.node import Node
from fastelbo.graph.streams import find_sources, guard_sources
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model.diagnosis import explain_non_finite
from fastelbo.model.discrete import find_label_dependencies
from fastelbo.model.evaluation import evaluate_nodes
from fastelbo.seeds import Seed, make_generator
lazy from fastelbo import compiler
lazy from fastelbo.compiler.matrix_products import is_matrix_product


def compile_target(
    inputs: Sequence[Node], noise: Sequence[Node], value: Node, *, gradient: bool, single: bool
) -> Target:
    """Compile `value` as a function of the inputs and then the noise. Only the inputs get a gradient."""
    return compiler.compile_program(inputs, value, gradient=gradient, single=single, noise=noise).target


def has_matrix_products(value: Node) -> bool:
    """Whether a graph is better run one draw at a time, with its products on BLAS."""
    return any(map(is_matrix_product, sort_topologically([value])))


def estimate_mean(values: np.ndarray) -> Estimate:
    with np.errstate(over="ignore", invalid="ignore"):
        mean = values.mean()
        has_stderr = len(values) > 1 and math.isfinite(mean)
        return Estimate(mean, values.std(ddof=1) / math.sqrt(len(values)) if has_stderr else math.inf)


class DrawRequest:
    """The arguments `draws`, `seed` and `noise`, checked."""

    def __init__(self, noise_dim: int, draws: int | None, seed: Seed, noise: Any, default: int) -> None:
        self._dim = noise_dim
        self.given = None if noise is None else check_noise(noise, noise_dim, draws, seed)
        self.count = (
            check_draw_count(default if draws is None else draws) if self.given is None else len(self.given)
        )
        self.key = derive_seed_key(seed) if self.given is None else 0
        check_sample_size(self.count, 1)

    def get_noise(self, first: int, count: int) -> np.ndarray:
        if self.given is not None:
            return self.given[first : first + count]
        return standard_normal(self.key, count, self._dim, first)


class GuideKernels:
    """Evaluates an objective, whose inputs are params on their own scale, compiling on first use."""

    def __init__(self, objective: ElboGraph) -> None:
        self.objective = objective
        self.inputs = list(objective.inputs.values())
        self.sources = find_sources([objective.value])
        self.weighted: Any = None  # the kernel of the importance-weighted bounds, once there is one
        self._targets: dict[tuple[bool, bool], Target] = {}

    @cached_property
    def _uses_blas(self) -> bool:
        return has_matrix_products(self.objective.value)

    def pack_params(self, given: Mapping[str, np.ndarray]) -> np.ndarray:
        """Concatenate the params, with initial values for those that are not given."""
        params = self.objective.params
        return concatenate_flat([given.get(name, params[name].value) for name in self.objective.inputs])

    def unpack_params(self, gradient: np.ndarray) -> dict[str, np.ndarray]:
        parts, start = {}, 0
        for name, param in self.objective.params.items():
            parts[name] = gradient[start : start + param.value.size].reshape(param.value.shape)
            start += param.value.size
        return parts

    def evaluate_draws(
        self, point: np.ndarray, draws: DrawRequest, gradient: bool, threads: int | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Give log p - log q of each draw and the mean gradient, without checking for NaN."""
        check_thread_limit(threads)
        key = gradient, self._uses_blas or draws.count == 1
        if key not in self._targets:
            self._targets[key] = compile_target(
                self.inputs, self.objective.noise, self.objective.value, gradient=gradient, single=key[1]
            )
        threads = 1 if self._uses_blas else threads  # BLAS has threads of its own
        with guard_sources(self.sources):
            return evaluate_guide_draws(
                self._targets[key], point, draws.count, draws.key, draws.given, gradient, threads
            )

    def check_finite(
        self, point: np.ndarray, draws: DrawRequest, values: np.ndarray, gradient: np.ndarray | None
    ) -> None:
        """Raise an error that names the site that causes a NaN."""
        if not (usable := values < np.inf).all():
            cause = self.explain_non_finite(point, draws.get_noise(int(usable.argmin()), 1)[0])
            raise ModelError(f"log p - log q is {values[usable.argmin()]} at a draw of the guide: {cause}")
        if gradient is not None and np.isnan(gradient).any():
            name = next(name for name, part in self.unpack_params(gradient).items() if np.isnan(part).any())
            cause = self.explain_non_finite(point, draws.get_noise(int(values.argmin()), 1)[0])
            raise ModelError(f"the gradient in param {name!r} is NaN" + (f": {cause}" if cause else ""))

    def explain_non_finite(self, point: np.ndarray, noise: np.ndarray) -> str:
        return explain_non_finite_draw(self.objective, np.concatenate([point, noise]))

    def bind_inputs(self, point: np.ndarray, noise: np.ndarray) -> dict[Node, np.ndarray]:
        """The inputs' values at some draws, as `evaluate_nodes` takes them."""
        points = np.broadcast_to(point, (len(noise), len(point)))
        return split_points(points, self.inputs) | split_points(noise, self.objective.noise)

    def evaluate_sites(
        self, nodes: Sequence[Node], point: np.ndarray, noise: np.ndarray, seed: Seed
    ) -> list[np.ndarray]:
        """Compute `nodes` at some draws. The `seed` draws the discrete sites that are summed out."""
        known = self.bind_inputs(point, noise)
        if any(find_label_dependencies(nodes).values()):
            known |= self.objective.summation.draw(known, len(noise), make_generator(seed))
        return evaluate_nodes(nodes, known, len(noise))


def explain_non_finite_draw(objective: ElboGraph, z: np.ndarray) -> str:
    """Name the site, in the guide or the model, that is not finite for these params and this noise."""
    inputs = [*objective.inputs.values(), *objective.noise]
    for owner, sites in ("guide", list(objective.guide_sites.values())), ("model", objective.summation.sites):
        if cause := explain_non_finite(sites, inputs, z):
            return f"in the {owner}, {cause}"
    return ""
