"""A guide's estimates in NumPy.

The guide's draws are a function of noise and params, so log p - log q is one too. Its graph is run on
every draw's noise at once, and so is the graph of its gradient.
"""

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.elbo import is_stl_estimator
from fastelbo._native.family_kernels import check_sample_size
from fastelbo.approximations.guides import Guide
from fastelbo.approximations.guides.bounds import WeightedObjective, estimate_grouped_bound
from fastelbo.approximations.guides.kernels import DrawRequest, estimate_mean
from fastelbo.estimators import Estimate
from fastelbo.graph.flat_layout import join_points, split_points
from fastelbo.graph.gradient import build_gradient as differentiate
from fastelbo.model import Density
from fastelbo.model.evaluation import evaluate_nodes
from fastelbo.seeds import Seed

Result = tuple[Estimate, dict[str, np.ndarray] | None]


def estimate_elbo(
    model: Density,
    guide: Guide,
    gradient: bool,
    arguments: tuple[int | None, Seed, ArrayLike | None, int],
    estimator: str | None = None,
) -> Result:
    """The ELBO, and optionally its gradient. `arguments` are draws, seed, noise and the default for draws."""
    kernels, point = guide._get_kernels_and_point(model, is_stl_estimator(estimator))
    objective = kernels.objective
    draws = DrawRequest(objective.noise_dim, *arguments)
    check_sample_size(draws.count, objective.noise_dim + len(point))
    outputs = [objective.value, *(differentiate(objective.value, kernels.inputs) if gradient else ())]
    values, *gradients = evaluate_nodes(
        outputs, kernels.bind_inputs(point, draws.get_noise(0, draws.count)), draws.count
    )
    mean = join_points(gradients, draws.count).mean(axis=0)
    kernels.check_finite(point, draws, values, mean if gradient else None)
    return estimate_mean(values), kernels.unpack_params(mean) if gradient else None


def estimate_renyi_bound(
    model: Density,
    guide: Guide,
    k: int,
    alpha: float,
    gradient: bool,
    arguments: tuple[int | None, Seed, ArrayLike | None, int],
) -> Result:
    """The Rényi bound from groups of `k` draws, and optionally its gradient."""
    if k == 1 or alpha == 1:
        return estimate_elbo(model, guide, gradient, arguments)
    kernels, point = guide._get_kernels_and_point(model, sticking=False)
    weighted, noise = WeightedObjective.from_objective(kernels.objective), kernels.objective.noise
    outputs = [weighted.value, *differentiate(weighted.value, weighted.inputs)]

    def evaluate_in_numpy(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, *gradients = evaluate_nodes(outputs, split_points(z, [*weighted.inputs, *noise]), len(z))
        return values, join_points(gradients, len(z))

    draws = DrawRequest(kernels.objective.noise_dim, *arguments)
    return estimate_grouped_bound(kernels, point, (weighted, evaluate_in_numpy), k, alpha, gradient, draws)
