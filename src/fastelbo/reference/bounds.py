"""Bounds on log p(x) from powers of the weights w = p / q.

Jensen's inequality makes log(mean(w^power)) / power a lower bound in expectation for a power up to one,
and log(E[w^2]) / 2 an upper bound.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.elbo import get_family_kernels
from fastelbo.approximations.gaussian.base import Array, Family
from fastelbo.approximations.guides import Guide
from fastelbo.estimators import Estimate, Gradient
from fastelbo.estimators.bounds import check_alpha, resolve_group_size
from fastelbo.estimators.chi_square import DEFAULT_DRAWS
from fastelbo.model.density import Density
from fastelbo.reference import guides
from fastelbo.reference.densities import log_density, log_density_and_grad, raise_non_finite_error
from fastelbo.reference.estimators import average_log_weights, resolve_noise
from fastelbo.seeds import Seed


def renyi_bound(
    model: Density,
    q: Family | Guide,
    *,
    alpha: float = 0.5,
    k: int | None = None,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
) -> Estimate:
    """Estimate the Rényi bound, as `fastelbo.renyi_bound` does.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
    >>> round(renyi_bound(model, fe.MeanField([0, 0], [1, 1]), seed=0).value, 6)
    1.837877
    """
    k, draws = resolve_group_size(model, q, k, False, draws, seed, noise)
    if isinstance(q, Guide):
        return guides.estimate_renyi_bound(model, q, k, check_alpha(alpha), False, (draws, seed, noise, k))[0]
    z, log_q = q._transform_noise(resolve_noise(q, draws, seed, noise, k))
    return _estimate_by_groups(model, z, log_density(model, z) - log_q, k, 1 - check_alpha(alpha))[0]


def renyi_bound_and_grad(
    model: Density,
    q: Family | Guide,
    *,
    alpha: float = 0.5,
    k: int | None = None,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
) -> tuple[Estimate, Any]:
    """Estimate the Rényi bound and its gradient, as `fastelbo.renyi_bound_and_grad` does.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> renyi_bound_and_grad(model, fe.MeanField([1.0], [1.0]), seed=0)[1].loc.round(1)
    array([-0.5])
    """
    alpha, (k, draws) = check_alpha(alpha), resolve_group_size(model, q, k, True, draws, seed, noise)
    if isinstance(q, Guide):
        return guides.estimate_renyi_bound(model, q, k, alpha, True, (draws, seed, noise, k))
    noise = resolve_noise(q, draws, seed, noise, k)
    z, log_q = q._transform_noise(noise)
    log_p, gradients = log_density_and_grad(model, z)
    estimate, normalised_weights = _estimate_by_groups(model, z, log_p - log_q, k, 1 - alpha)

    # The standard gradient weights each draw by its normalised weight. It includes the score-function term,
    # which has high variance. Reparameterising that term too (DReG) gives these factors.
    factors = (alpha * normalised_weights + (1 - alpha) * normalised_weights**2)[:, None]
    gradients = np.where(factors > 0, gradients - q._compute_score(noise), 0)
    raise_non_finite_error(model, z, np.isinf(gradients).any(axis=1), "the gradient is not finite")
    return estimate, Gradient(**q._pull_back_to_parameters(noise, k * factors * gradients))


def iw_elbo(
    model: Density,
    q: Family | Guide,
    *,
    k: int,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
) -> Estimate:
    """Estimate the importance-weighted bound, as `fastelbo.iw_elbo` does.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
    >>> round(iw_elbo(model, fe.MeanField([0, 0], [1, 1]), k=8, seed=0).value, 6)
    1.837877
    """
    return renyi_bound(model, q, alpha=0, k=k, draws=draws, seed=seed, noise=noise)


def iw_elbo_and_grad(
    model: Density,
    q: Family | Guide,
    *,
    k: int,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
) -> tuple[Estimate, Any]:
    """Estimate the importance-weighted bound and its gradient, as `fastelbo.iw_elbo_and_grad` does.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> iw_elbo_and_grad(model, fe.MeanField([0.0], [1.0]), k=8, seed=0)[1].loc
    array([0.])
    """
    return renyi_bound_and_grad(model, q, alpha=0, k=k, draws=draws, seed=seed, noise=noise)


def chi_square_estimate(
    model: Density, q: Family, *, draws: int | None = None, seed: Seed = None, noise: ArrayLike | None = None
) -> Estimate:
    """Give the `sample_estimate` of `fastelbo.chi_square_bound`, which is finite even if the bound is not.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
    >>> round(chi_square_estimate(model, fe.MeanField([0, 0], [1, 1]), draws=100, seed=0).value, 6)
    1.837877
    """
    get_family_kernels(model, q)
    z, log_q = q._transform_noise(resolve_noise(q, draws, seed, noise, DEFAULT_DRAWS))
    estimate, normalised_weights = _estimate_by_groups(model, z, log_density(model, z) - log_q, len(z), 2)
    if len(z) == 1 or estimate.value == -math.inf:
        return estimate
    return Estimate(estimate.value, 0.5 * math.sqrt(len(z)) * normalised_weights.std(ddof=1))


@np.errstate(invalid="ignore")
def _estimate_by_groups(
    model: Density, z: Array, log_weights: Array, k: int, power: float
) -> tuple[Estimate, Array]:
    """Average log(mean(w^power)) / power over groups of k. Also return w^power, normalised by group."""
    if power == 0 or k == 1:
        return average_log_weights(model, z, log_weights), np.full(len(z), 1 / k)
    raise_non_finite_error(model, z, log_weights == np.inf, "the log density is +inf")
    powers = power * log_weights.reshape(-1, k)
    totals = np.logaddexp.reduce(powers, axis=1)
    normalised_weights = np.nan_to_num(np.exp(powers - totals[:, None]))
    return average_log_weights(model, z, (totals - math.log(k)) / power), normalised_weights.ravel()
