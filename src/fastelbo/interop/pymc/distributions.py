"""PyMC's distributions that have equivalents in fastelbo.

The equivalents are faster and numerically more stable than translated formulas, and can be sampled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm

from fastelbo import distributions as dist
from fastelbo.distributions import constraints
from fastelbo.distributions.range_analysis import is_same
from fastelbo.graph.node import add, divide, unbroadcast
from fastelbo.graph.tracing import Tracer
from fastelbo.graph.tracing.tracer import wrap_node
from fastelbo.interop.operations import get_attributes


def _build_negative_binomial(n: Any, p: Any) -> dist.Distribution:
    """Given `mu`, PyMC makes p = n / (mu + n), from which 1 - p would lose precision."""
    if isinstance(p, Tracer) and (ratio := unbroadcast(p.node)).op is divide and ratio.inputs[1].op is add:
        numerator, (mean, addend) = wrap_node(ratio.inputs[0]), map(wrap_node, ratio.inputs[1].inputs)
        if is_same(numerator, n) and is_same(addend, n):
            return dist.NegativeBinomial2(mean, n)
    return dist.NegativeBinomial(n, probs=1 - p)


# Each takes the parameters of PyMC's random variable, which are not always those that its users give.
_BUILDERS_BY_NAME: dict[str, Callable[..., dist.Distribution]] = {
    **get_attributes(
        dist, "Normal LogNormal Cauchy Laplace Logistic Gumbel Uniform Beta StudentT InverseGamma"
    ),
    **get_attributes(
        dist, "HalfCauchy Poisson Bernoulli Binomial Categorical Multinomial Dirichlet DiscreteUniform"
    ),
    "Flat": lambda: dist.ImproperUniform(constraints.real),
    "HalfFlat": lambda: dist.ImproperUniform(constraints.positive),
    "HalfNormal": lambda _, sigma: dist.HalfNormal(sigma),
    "HalfStudentT": lambda nu, sigma: dist.FoldedDistribution(dist.StudentT(nu, 0.0, sigma)),
    "Exponential": lambda scale: dist.Exponential(1 / scale),
    "Gamma": lambda alpha, scale: dist.Gamma(alpha, 1 / scale),
    "Weibull": lambda alpha, beta: dist.Weibull(beta, alpha),
    "BetaBinomial": lambda n, alpha, beta: dist.BetaBinomial(alpha, beta, n),
    "NegativeBinomial": _build_negative_binomial,
    "MvNormal": lambda mu, cov: dist.MultivariateNormal(mu, covariance_matrix=cov),
}
_BUILDERS_BY_TYPE = {getattr(pm, name).rv_type: build for name, build in _BUILDERS_BY_NAME.items()}


def find_equivalent(rv: Any, evaluate: Callable[[Sequence[Any]], list[Any]]) -> dist.Distribution | None:
    """Return the equivalent of the distribution of `rv`, or None if there is none."""
    op, inputs = rv.owner.op, rv.owner.inputs
    if type(op) is pm.Mixture.rv_type and len(inputs) == 3 and op.ndim_supp == 0:
        _, weights, components = inputs
        if (component_distribution := find_equivalent(components, evaluate)) is None:
            return None
        (probs,) = evaluate([weights])
        component_distribution = component_distribution.expand(
            np.broadcast_shapes(component_distribution.batch_shape, probs.shape[-1:])
        )
        return dist.MixtureSameFamily(dist.Categorical(probs), component_distribution)
    if type(op) not in _BUILDERS_BY_TYPE:
        return None
    return _BUILDERS_BY_TYPE[type(op)](*evaluate(op.dist_params(rv.owner)))
