"""Reparameterised draws of the distributions that are built from gamma variables.

They are computed in log space, since a small concentration underflows the draw but not its density.
"""

from typing import Any

import numpy as np
from scipy import special

from fastelbo import distributions as dist
from fastelbo.approximations.guides.draws import NoiseSource, register_draw_formula
from fastelbo.distributions.numerics import logsumexp
from fastelbo.distributions.range_analysis import simplex_exp
from fastelbo.graph.node import Shape
from fastelbo.graph.tracing import lift_node_function


@register_draw_formula(dist.Gamma)
def _draw_gamma(fn: dist.Gamma, noise: NoiseSource, shape: Shape) -> Any:
    return np.exp(noise.log_gamma(fn.concentration, shape) - np.log(fn.rate))


@register_draw_formula(dist.InverseGamma)
def _draw_inverse_gamma(fn: dist.InverseGamma, noise: NoiseSource, shape: Shape) -> Any:
    return np.exp(np.log(fn.rate) - noise.log_gamma(fn.concentration, shape))


@register_draw_formula(dist.Beta)
def _draw_beta(fn: dist.Beta, noise: NoiseSource, shape: Shape) -> Any:
    return special.expit(
        noise.log_gamma(fn.concentration1, shape) - noise.log_gamma(fn.concentration0, shape)
    )


@register_draw_formula(dist.Dirichlet)
def _draw_dirichlet(fn: dist.Dirichlet, noise: NoiseSource, shape: Shape) -> Any:
    logs = noise.log_gamma(fn.concentration, shape + fn.event_shape)
    return fn.support.certify(lift_node_function(simplex_exp)(logs - logsumexp(logs)[..., None]))


@register_draw_formula(dist.StudentT)
def _draw_student_t(fn: dist.StudentT, noise: NoiseSource, shape: Shape) -> Any:
    mixing_scale = np.exp(0.5 * (np.log(fn.df / 2) - noise.log_gamma(fn.df / 2, shape)))
    return fn.loc + fn.scale * mixing_scale * noise.standard_normal(shape)
