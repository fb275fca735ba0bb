"""The ELBO and its reparameterisation gradient.

A draw is a function z = draw(parameters, noise) of noise that does not depend on q, so

    ELBO = E[log p(x, z) - log q(z)]

is an expectation over the noise alone, and can be differentiated draw by draw with the chain rule.
Each family states its own function and that function's derivative.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_draw_count
from fastelbo._native.elbo import (
    DEFAULT_GRADIENT_DRAWS,
    DEFAULT_VALUE_DRAWS,
    get_family_kernels,
    is_stl_estimator,
)
from fastelbo._native.family_kernels import check_noise, check_sample_size
from fastelbo.approximations.gaussian.base import Array, Estimator, Family
from fastelbo.approximations.guides import Guide
from fastelbo.estimators import Estimate, Gradient
from fastelbo.model.density import Density
from fastelbo.reference import guides
from fastelbo.reference.densities import log_density, log_density_and_grad, raise_non_finite_error
from fastelbo.seeds import Seed, make_generator


def sample(
    q: Family, draws: int | None = None, *, seed: Seed = None, noise: ArrayLike | None = None
) -> Array:
    """Draw from q, as `Family.sample` does.

    Examples
    --------
    >>> import fastelbo as fe
    >>> sample(fe.MeanField([0.0, 1.0], [1.0, 2.0]), noise=[[1.0, -1.0]])
    array([[ 1., -1.]])
    """
    if not isinstance(q, Family):
        advice = ". Draw from a guide with guide.sample(model)" if isinstance(q, Guide) else ""
        raise TypeError(f"q must be a family such as MeanField, not a {type(q).__name__}{advice}")
    z, _ = q._transform_noise(resolve_noise(q, draws, seed, noise, default_draws=1))
    return z[0] if draws is None and noise is None else z


def elbo(
    model: Density,
    q: Family | Guide,
    *,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
) -> Estimate:
    """Estimate the evidence lower bound, as `fastelbo.elbo` does.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
    >>> round(elbo(model, fe.MeanField([0, 0], [1, 1]), draws=100, seed=0).value, 6)
    1.837877
    """
    if isinstance(q, Guide):
        return guides.estimate_elbo(model, q, False, (draws, seed, noise, DEFAULT_VALUE_DRAWS))[0]
    get_family_kernels(model, q)
    z, log_q = q._transform_noise(resolve_noise(q, draws, seed, noise, DEFAULT_VALUE_DRAWS))
    return average_log_weights(model, z, log_density(model, z) - log_q)


@np.errstate(invalid="ignore")
def elbo_and_grad(
    model: Density,
    q: Family | Guide,
    *,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    estimator: Estimator | None = None,
) -> tuple[Estimate, Any]:
    """Estimate the evidence lower bound and its gradient, as `fastelbo.elbo_and_grad` does.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
    >>> elbo_and_grad(model, fe.MeanField([1, -2], [1, 1]), seed=0, estimator="stl")[1].loc.round(6)
    array([-1.,  2.])
    """
    if isinstance(q, Guide):
        return guides.estimate_elbo(model, q, True, (draws, seed, noise, DEFAULT_GRADIENT_DRAWS), estimator)
    get_family_kernels(model, q)
    noise = resolve_noise(q, draws, seed, noise, DEFAULT_GRADIENT_DRAWS)
    z, log_q = q._transform_noise(noise)
    log_p, gradients = log_density_and_grad(model, z)
    estimate = average_log_weights(model, z, log_p - log_q)

    if is_stl_estimator(estimator):
        # Sticking the landing: the path derivative of log p - log q. The score-function term has mean zero
        # and is omitted, so at the exact posterior every draw's gradient is zero.
        gradient = q._pull_back_to_parameters(noise, gradients - q._compute_score(noise))
    else:
        # The path derivative of log p, plus the gradient of the entropy, E[-log q].
        gradient = q._pull_back_to_parameters(noise, gradients)
        for name, part in q._compute_entropy_gradient(noise).items():
            gradient[name] += part

    if any(np.isnan(part).any() for part in gradient.values()):
        raise_non_finite_error(model, z, np.isinf(gradients).any(axis=1), "the gradient is not finite")
    return estimate, Gradient(**gradient)


def resolve_noise(
    q: Family, draws: int | None, seed: Seed, noise: ArrayLike | None, default_draws: int
) -> Array:
    if noise is not None:
        return check_noise(noise, q.noise_dim, draws, seed)
    draws = default_draws if draws is None else check_draw_count(draws)
    check_sample_size(draws, q.noise_dim)
    return make_generator(seed).standard_normal((draws, q.noise_dim))


@np.errstate(over="ignore")
def average_log_weights(model: Density, z: Array, log_weights: Array) -> Estimate:
    raise_non_finite_error(model, z, log_weights == np.inf, "the log density is +inf")
    value = log_weights.mean()
    if len(log_weights) == 1 or value == -np.inf:
        return Estimate(value, math.inf)
    return Estimate(value, log_weights.std(ddof=1) / math.sqrt(len(log_weights)))
