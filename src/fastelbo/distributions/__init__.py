"""Probability distributions, with NumPyro's names, arguments and shapes."""

from fastelbo.distributions import constraints, transforms
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.bounded import (
    Beta,
    BetaProportion,
    ImproperUniform,
    LogUniform,
    Uniform,
    VonMises,
)
from fastelbo.distributions.categorical import (
    Categorical,
    Dirichlet,
    DirichletMultinomial,
    DiscreteUniform,
    Multinomial,
    OrderedLogistic,
)
from fastelbo.distributions.counts import GammaPoisson, NegativeBinomial, NegativeBinomial2, Poisson
from fastelbo.distributions.matrices import LKJ, InverseWishart, LKJCholesky, Wishart
from fastelbo.distributions.mixtures import Mixture, MixtureGeneral, MixtureSameFamily
from fastelbo.distributions.multivariate import (
    GaussianRandomWalk,
    LowRankMultivariateNormal,
    MultivariateNormal,
    MultivariateStudentT,
    ZeroSumNormal,
)
from fastelbo.distributions.positive import (
    Chi2,
    Exponential,
    Gamma,
    Gompertz,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    LogNormal,
    Pareto,
    Weibull,
)
from fastelbo.distributions.real_line import Cauchy, Gumbel, Laplace, Logistic, Normal, StudentT
from fastelbo.distributions.transformed import FoldedDistribution, TransformedDistribution
from fastelbo.distributions.transforms import biject_to
from fastelbo.distributions.trials import Bernoulli, BetaBinomial, Binomial, Geometric
from fastelbo.distributions.wrappers import ExpandedDistribution, Independent, MaskedDistribution

__all__ = [
    "LKJ",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "BetaProportion",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Chi2",
    "Dirichlet",
    "DirichletMultinomial",
    "DiscreteUniform",
    "Distribution",
    "ExpandedDistribution",
    "Exponential",
    "FoldedDistribution",
    "Gamma",
    "GammaPoisson",
    "GaussianRandomWalk",
    "Geometric",
    "Gompertz",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "ImproperUniform",
    "Independent",
    "InverseGamma",
    "InverseWishart",
    "LKJCholesky",
    "Laplace",
    "LogNormal",
    "LogUniform",
    "Logistic",
    "LowRankMultivariateNormal",
    "MaskedDistribution",
    "Mixture",
    "MixtureGeneral",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial",
    "NegativeBinomial2",
    "Normal",
    "OrderedLogistic",
    "Pareto",
    "Poisson",
    "StudentT",
    "TransformedDistribution",
    "Uniform",
    "VonMises",
    "Weibull",
    "Wishart",
    "ZeroSumNormal",
    "biject_to",
    "constraints",
    "transforms",
]  # fmt: skip
