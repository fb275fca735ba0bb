"""Importance-weighted and Rényi bounds for a guide.

If every latent belongs to one row of a plate, the rows are separate integrals, and each gets its chunk
mean of weights. That bound is far tighter than one mean over the products of all the rows' weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from fastelbo._native.estimate import Estimate
from fastelbo._native.family_kernels import check_sample_size
from fastelbo.approximations.guides.kernels import (
    DrawRequest,
    GuideKernels,
    compile_target,
    estimate_mean,
    has_matrix_products,
)
from fastelbo.approximations.guides.objective import ElboGraph, sum_terms
from fastelbo.approximations.guides.rows import split_rows
from fastelbo.errors import ModelError
from fastelbo.graph.node import Node, constant, placeholder
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import sum_all, sum_over
from fastelbo.graph.ops.views import reshape
from fastelbo.graph.streams import guard_sources
from fastelbo.model.sites import Plate

_MAX_HELD_ELEMENTS = 1 << 21

# Maps rows of (params, weights, noise) to values, and to gradients in the params and the weights.
type WeightedEvaluator = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def check_continuous_sites(objective: ElboGraph) -> None:
    """Raise if a discrete site leaves the bound without an unbiased gradient."""
    if choices := objective.choices:
        raise ModelError(
            f"this bound has no unbiased gradient through the guide's discrete site {choices[0].name!r}. "
            "Leave the site out of the guide, so that it is summed out, or use the ELBO"
        )


def split_independent_log_weights(objective: ElboGraph) -> tuple[Node, Node, Plate | None]:
    """Give the log weight of each separate integral, the terms that hold no latent, and the rows' plate."""
    latents = [site for site in objective.guide_sites.values() if site.kind == "latent"]
    for plate in sorted(latents[0].plates if latents else (), key=lambda plate: -plate.size):
        try:
            split = split_rows(objective.sites, plate) if plate.size > 1 else None
        except ModelError:  # the rows depend on each other, so they are one integral
            continue
        if split and all(x in split.local for x in objective.noise):
            sums = (sum_over(x, set(range(x.ndim)) - {axis}) for x, axis in split.terms)
            log_weights = sum((reshape(x, (plate.size,)) for x in sums), constant(0.0))
            return log_weights, sum_terms(split.others), plate
    return reshape(objective.value, (1,)), constant(0.0), None


@dataclass(frozen=True)
class WeightedObjective:
    """A weighted sum of the log importance weights. Its gradient in the weights is those log weights."""

    inputs: list[Node]
    value: Node

    @classmethod
    def from_objective(cls, objective: ElboGraph) -> WeightedObjective:
        log_weights, rest, _ = split_independent_log_weights(objective)
        weights, common = placeholder("weights", log_weights.shape), placeholder("common_weight", (1,))
        value = sum_all(ew.weighted(weights, log_weights)) + sum_all(common) * rest
        return cls([*objective.inputs.values(), weights, common], value)


def compile_weighted_objective(
    kernels: GuideKernels, threads: int | None
) -> tuple[WeightedObjective, WeightedEvaluator]:
    if kernels.weighted is None:
        weighted, noise = WeightedObjective.from_objective(kernels.objective), kernels.objective.noise
        single = has_matrix_products(weighted.value)
        kernels.weighted = (
            weighted,
            compile_target(weighted.inputs, noise, weighted.value, gradient=True, single=single),
        )
    weighted, target = kernels.weighted

    def evaluate_points(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with guard_sources(kernels.sources):
            values, gradients = target(z, threads=threads)
        assert gradients is not None
        return values, gradients

    return weighted, evaluate_points


def estimate_grouped_bound(
    kernels: GuideKernels,
    point: np.ndarray,
    compiled: tuple[WeightedObjective, WeightedEvaluator],
    k: int,
    alpha: float,
    gradient: bool,
    draws: DrawRequest,
) -> tuple[Estimate, dict[str, np.ndarray] | None]:
    """Estimate the bound from groups of `k` consecutive draws, with its plain reparameterised gradient."""
    if gradient:
        check_continuous_sites(kernels.objective)
    weighted, evaluate = compiled
    size, row_count, power = len(point), weighted.inputs[-2].size, 1 - alpha
    check_sample_size(k, row_count)  # a whole group is held at once
    chunk_size = max(_MAX_HELD_ELEMENTS // (size + row_count + 1 + kernels.objective.noise_dim), 1)

    def reduce_gradients(
        first: int, weights: np.ndarray, columns: slice, reduce: Callable
    ) -> list[np.ndarray]:
        parts = []
        for start in range(0, len(weights), chunk_size):
            chunk = weights[start : start + chunk_size]
            points = np.broadcast_to(point, (len(chunk), size))
            z = np.hstack([points, chunk, draws.get_noise(first + start, len(chunk))])
            parts.append(reduce(evaluate(z)[1][:, columns]))
        return parts

    bounds, mean, step = [], np.zeros(size), max(chunk_size // k, 1) * k
    for first in range(0, draws.count, step):
        ones = np.broadcast_to(1.0, (min(step, draws.count - first), row_count + 1))
        log_weights = np.vstack(reduce_gradients(first, ones, slice(size, size + row_count + 1), np.array))
        if not (usable := (log_weights < math.inf).all(axis=1)).all():
            cause = kernels.explain_non_finite(point, draws.get_noise(first + int(usable.argmin()), 1)[0])
            raise ModelError(f"log p - log q is NaN or infinite at a draw of the guide: {cause}")
        log_weights = power * log_weights.reshape(-1, k, row_count + 1)
        totals = special.logsumexp(log_weights, axis=1, keepdims=True)
        bounds.append((totals - math.log(k)).sum(axis=(1, 2)) / power)
        if gradient:
            with np.errstate(invalid="ignore"):
                weights = np.nan_to_num(np.exp(log_weights - totals)).reshape(-1, row_count + 1)
            mean += sum(reduce_gradients(first, weights, slice(size), lambda x: x.sum(axis=0))) * (
                k / draws.count
            )
    values = np.concatenate(bounds)
    kernels.check_finite(point, draws, values, mean)
    return estimate_mean(values), kernels.unpack_params(mean) if gradient else None
