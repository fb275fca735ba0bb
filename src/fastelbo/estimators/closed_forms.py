"""Expected log priors under a Gaussian q, for the priors with fixed parameters that have a closed form.

Each is the site's own log density at q's mean, minus a Jensen gap from q's variance. So no density is
repeated here, and the constants and Jacobians are included.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastelbo import distributions as dist
from fastelbo.approximations.flow import Flow
from fastelbo.approximations.gaussian.base import Array, Family
from fastelbo.distributions.range_analysis import is_traced
from fastelbo.graph.flat_layout import split_points
from fastelbo.graph.node import Node, constant
from fastelbo.graph.ops.reductions import sum_all
from fastelbo.model.evaluation import Evaluator
from fastelbo.model.model import Model
from fastelbo.model.sites import Site

# The exact rule for a correlated prior takes two points for each normal in a draw of q.
_MAX_NOISE_DIM = 4096
_CHUNK_SIZE = 64


def _compute_exp_jensen_gap(log_mean: Array, sd: Array) -> Array:
    """E[exp(x)] - exp(E[x]), for a normal x."""
    return np.exp(log_mean + 0.5 * sd**2) * -np.expm1(-0.5 * sd**2)


def _compute_normal_gap(prior: Any, mean: Array, sd: Array) -> Array:
    return 0.5 * (sd / prior.scale) ** 2


def _compute_gamma_gap(prior: Any, mean: Array, sd: Array) -> Array:
    return prior.rate * _compute_exp_jensen_gap(mean, sd)


# The value at the mean minus the expectation. A positive site is the exp of its coordinate.
_JENSEN_GAPS: dict[type, Callable[[Any, Array, Array], Array]] = {
    dist.Normal: _compute_normal_gap,
    dist.LogNormal: _compute_normal_gap,
    dist.Exponential: _compute_gamma_gap,
    dist.Gamma: _compute_gamma_gap,
    dist.Chi2: _compute_gamma_gap,
    dist.InverseGamma: lambda prior, mean, sd: _compute_gamma_gap(prior, -mean, sd),
    dist.HalfNormal: lambda prior, mean, sd: (
        0.5 * _compute_exp_jensen_gap(2 * (mean - np.log(prior.scale)), 2 * sd)
    ),
    dist.Weibull: lambda prior, mean, sd: _compute_exp_jensen_gap(
        prior.concentration * (mean - np.log(prior.scale)), prior.concentration * sd
    ),
}
_QUADRATIC_PRIORS = (
    dist.MultivariateNormal,
    dist.LowRankMultivariateNormal,
    dist.GaussianRandomWalk,
    dist.ZeroSumNormal,
)


def sum_site_terms(site: Site) -> Node:
    """Return the sum of the site's terms in the log density."""
    return sum(map(sum_all, site.terms), constant(0.0))


@np.errstate(over="ignore")
def compute_expected_log_priors(model: Model, q: Family) -> dict[str, float]:
    """Return E[log prior + log Jacobian] for each latent site that has a closed form."""
    expectations: dict[str, float] = {}
    if isinstance(q, Flow):
        return expectations
    means = split_points(q.mean[None], model.latents)
    for site in model.summed_sites:
        prior, latent = _get_fixed_prior(site), site.unconstrained
        is_quadratic = type(prior) in _QUADRATIC_PRIORS and q.noise_dim <= _MAX_NOISE_DIM
        if latent is None or latent not in means or not (is_quadratic or type(prior) in _JENSEN_GAPS):
            continue
        evaluator = Evaluator([latent], [sum_site_terms(site)])
        value_at_mean = float(evaluator(1, [means[latent]])[0][0])
        if is_quadratic:
            gap = _compute_quadratic_gap(model, q, latent, evaluator, value_at_mean)
        else:
            sd = split_points(q.sd[None], model.latents)[latent]
            gap = float(_JENSEN_GAPS[type(prior)](prior, means[latent], sd).sum())
        expectations[site.name] = value_at_mean - gap
    return expectations


def _get_fixed_prior(site: Site) -> dist.Distribution | None:
    """The distribution of a whole latent site, unless it depends on other latents."""
    prior = site.distribution
    while isinstance(prior, dist.ExpandedDistribution | dist.Independent):
        prior = prior.base_dist
    if prior is None or site.kind != "latent" or site.rows is not None:
        return None
    return None if is_traced(*(getattr(prior, name) for name in prior.arg_constraints)) else prior


def _compute_quadratic_gap(
    model: Model, q: Family, latent: Node, evaluator: Evaluator, value_at_mean: float
) -> float:
    """A quadratic's expectation is its value at the mean, plus half its second differences in the noise."""
    gap = 0.0
    for first in range(0, q.noise_dim, _CHUNK_SIZE):
        axes = np.eye(min(_CHUNK_SIZE, q.noise_dim - first), q.noise_dim, first)
        z = q.sample(noise=np.concatenate([axes, -axes]))
        gap += 0.5 * float(
            np.sum(value_at_mean - evaluator(len(z), [split_points(z, model.latents)[latent]])[0])
        )
    return gap
