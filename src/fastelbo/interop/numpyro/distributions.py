"""NumPyro's distributions and supports that have equivalents in fastelbo.

The equivalents are faster and numerically more stable than translated formulas, and can be sampled.
"""

from collections.abc import Callable
from typing import Any

import numpyro.distributions as numpyro_dist
from numpyro.distributions import constraints as numpyro_constraints

from fastelbo import distributions as dist
from fastelbo.distributions import constraints

type Thunk = Callable[[], Any]

# Each class's attributes that are the keywords of fastelbo's class of that name, without "Probs" or "Logits".
_CLASS_NAMES_BY_ATTRIBUTES = {
    "loc scale": "Normal LogNormal Cauchy Laplace Logistic Gumbel SoftLaplace",
    "loc scale asymmetry": "AsymmetricLaplace",
    "loc scale quantile": "AsymmetricLaplaceQuantile",
    "scale": "HalfNormal HalfCauchy",
    "rate": "Exponential Poisson",
    "concentration rate": "Gamma InverseGamma GammaPoisson",
    "concentration": "Dirichlet",
    "concentration1 concentration0": "Beta Kumaraswamy",
    "concentration1 concentration0 total_count": "BetaBinomial",
    "concentration total_count": "DirichletMultinomial",
    "df": "Chi2",
    "gate rate": "ZeroInflatedPoisson",
    "base_dist low": "LeftTruncatedDistribution",
    "base_dist high": "RightTruncatedDistribution",
    "base_dist low high": "TwoSidedTruncatedDistribution",
    "predictor cutpoints": "OrderedLogistic",
    "df loc scale": "StudentT",
    "low high": "Uniform DiscreteUniform",
    "scale alpha": "Pareto",
    "scale concentration": "Weibull",
    "loc concentration": "VonMises",
    "probs": "BernoulliProbs CategoricalProbs GeometricProbs",
    "logits": "BernoulliLogits CategoricalLogits GeometricLogits",
    "total_count probs": "BinomialProbs MultinomialProbs NegativeBinomialProbs",
    "total_count logits": "BinomialLogits MultinomialLogits NegativeBinomialLogits",
    "loc scale_tril": "MultivariateNormal",
    "df loc scale_tril": "MultivariateStudentT",
    "dimension concentration": "LKJCholesky",
    "scale num_steps": "GaussianRandomWalk",
    "mixing_distribution component_distribution": "MixtureSameFamily",
    "base_dist": "FoldedDistribution",
    "base_dist batch_shape": "ExpandedDistribution",
    "base_dist reinterpreted_batch_ndims": "Independent",
    "support batch_shape event_shape": "ImproperUniform",
}
_BUILDERS_BY_TYPE: dict[type, tuple[Callable[..., Any], str]] = {
    getattr(numpyro_dist, name): (
        getattr(dist, name.removesuffix("Probs").removesuffix("Logits")),
        attributes,
    )
    for attributes, names in _CLASS_NAMES_BY_ATTRIBUTES.items()
    for name in names.split()
}
_BUILDERS_BY_TYPE |= {
    numpyro_dist.NegativeBinomial2: (dist.GammaPoisson, "concentration rate"),
    numpyro_dist.MaskedDistribution: (lambda base_dist, _mask: base_dist.mask(_mask), "base_dist _mask"),
    numpyro_constraints.interval: (constraints.interval, "lower_bound upper_bound"),
    numpyro_constraints.greater_than: (constraints.greater_than, "lower_bound"),
    numpyro_constraints.less_than: (constraints.less_than, "upper_bound"),
    numpyro_constraints.independent: (constraints.independent, "base_constraint reinterpreted_batch_ndims"),
}
_CONSTRAINT_NAMES = """real real_vector real_matrix positive unit_interval simplex ordered_vector
    positive_ordered_vector corr_cholesky corr_matrix lower_cholesky positive_definite"""
_BUILDERS_BY_TYPE |= {
    type(getattr(numpyro_constraints, name)): (lambda name=name: getattr(constraints, name), "")
    for name in _CONSTRAINT_NAMES.split()
}


def find_equivalent(value: Any, register_output: Callable[[Any], Thunk]) -> Thunk | None:
    """Return a function that builds the equivalent of a distribution or support, or None if there is none.

    `register_output` takes a JAX array, and returns a function that later returns its translation.
    """
    if isinstance(value, int | float | tuple):
        return lambda: value
    if not isinstance(value, numpyro_dist.Distribution | numpyro_constraints.Constraint):
        return register_output(value)
    if type(value) not in _BUILDERS_BY_TYPE:  # a subclass may have any density
        return None
    build, names = _BUILDERS_BY_TYPE[type(value)]
    parts = {
        name: part
        for name in names.split()
        if (part := find_equivalent(getattr(value, name), register_output))
    }
    if len(parts) < len(names.split()):
        return None
    return lambda: build(**{name: part() for name, part in parts.items()})
