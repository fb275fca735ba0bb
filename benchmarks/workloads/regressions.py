"""One regression for each likelihood.

Each function gives the likelihood from a linear predictor `eta` and a positive `size`, which is its
scale or concentration. The predictor has a last axis if the function is in `VECTORS`.
"""

import numpy as np
from numpy.random import default_rng
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist

ROWS, COLUMNS, OUTCOMES, TRIALS = 5000, 5, 3, 20
CENSORED = default_rng(1).random(ROWS) < 0.3
CUTPOINTS = np.array([-1.0, 0.0, 1.0])
FACTOR = np.array([[1.0, 0.0, 0.0], [0.5, 1.0, 0.0], [-0.3, 0.2, 1.0]])


def softmax(eta):
    return np.exp(eta) / np.exp(eta).sum(-1, keepdims=True)


def compute_beta_shapes(eta, size):
    return special.expit(eta) * size, (1 - special.expit(eta)) * size


def make_mixture(eta, size):
    weights = dist.Categorical(np.array([0.3, 0.7]))
    return dist.MixtureGeneral(weights, [dist.Normal(eta, size), dist.Normal(-eta, 1.0)])


def make_ordered_probit(eta, size):
    below = special.ndtr(size[..., None] * CUTPOINTS / 3 - eta[:, None])
    return dist.Categorical(np.concatenate([below[:, :1], np.diff(below), 1 - below[:, -1:]], axis=-1))


def make_zero_inflated(base, size):
    return dist.ZeroInflatedDistribution(base, gate_logits=-np.log(size))


def make_hurdle(base, size):
    return dist.HurdleDistribution(base, gate_logits=-np.log(size))


def make_gamma(eta, size):
    return dist.Gamma(size, size / np.exp(eta))


# These have no second parameter.
SIMPLE = {
    "logistic": lambda eta, size: dist.Bernoulli(logits=eta),
    "probit": lambda eta, size: dist.Bernoulli(special.ndtr(eta)),
    "cloglog": lambda eta, size: dist.Bernoulli(1 - np.exp(-np.exp(eta))),
    "Binomial": lambda eta, size: dist.Binomial(TRIALS, logits=eta),
    "Binomial probit": lambda eta, size: dist.Binomial(TRIALS, special.ndtr(eta)),
    "Poisson": lambda eta, size: dist.Poisson(np.exp(eta)),
    "Geometric": lambda eta, size: dist.Geometric(logits=eta),
    "Exponential": lambda eta, size: dist.Exponential(np.exp(-eta)),
    "HalfNormal": lambda eta, size: dist.HalfNormal(np.exp(eta)),
    "HalfCauchy": lambda eta, size: dist.HalfCauchy(np.exp(eta)),
    "Chi2": lambda eta, size: dist.Chi2(np.exp(eta + 1)),
    "Pareto": lambda eta, size: dist.Pareto(1.0, np.exp(eta)),
    "truncated Poisson": lambda eta, size: dist.TruncatedDistribution(dist.Poisson(np.exp(eta)), low=1),
    "Categorical": lambda eta, size: dist.Categorical(logits=eta),
    "Multinomial": lambda eta, size: dist.Multinomial(TRIALS, logits=eta),
}
DISPERSED = {
    "Normal": lambda eta, size: dist.Normal(eta, size),
    "StudentT": lambda eta, size: dist.StudentT(4.0, eta, size),
    "StudentT df": lambda eta, size: dist.StudentT(size, eta, 1.0),
    "Cauchy": lambda eta, size: dist.Cauchy(eta, size),
    "Laplace": lambda eta, size: dist.Laplace(eta, size),
    "quantile": lambda eta, size: dist.AsymmetricLaplaceQuantile(eta, size, 0.9),
    "SoftLaplace": lambda eta, size: dist.SoftLaplace(eta, size),
    "Logistic": lambda eta, size: dist.Logistic(eta, size),
    "Gumbel": lambda eta, size: dist.Gumbel(eta, size),
    "LogNormal": lambda eta, size: dist.LogNormal(eta, size),
    "Gamma": make_gamma,
    "InverseGamma": lambda eta, size: dist.InverseGamma(size, size * np.exp(eta)),
    "Weibull": lambda eta, size: dist.Weibull(np.exp(eta), size),
    "Gompertz": lambda eta, size: dist.Gompertz(np.exp(eta), size),
    "Beta": lambda eta, size: dist.Beta(*compute_beta_shapes(eta, size)),
    "BetaProportion": lambda eta, size: dist.BetaProportion(special.expit(eta), size),
    "Kumaraswamy": lambda eta, size: dist.Kumaraswamy(np.exp(eta), size),
    "VonMises": lambda eta, size: dist.VonMises(eta, size),
    "VonMises arctan": lambda eta, size: dist.VonMises(2 * np.arctan(eta), size),
    "BetaBinomial": lambda eta, size: dist.BetaBinomial(*compute_beta_shapes(eta, size), TRIALS),
    "NegativeBinomial2": lambda eta, size: dist.NegativeBinomial2(np.exp(eta), size),
    "OrderedLogistic": lambda eta, size: dist.OrderedLogistic(eta, size[..., None] * CUTPOINTS),
    "ordered probit": make_ordered_probit,
    "zero-inflated Poisson": lambda eta, size: make_zero_inflated(dist.Poisson(np.exp(eta)), size),
    "zero-inflated NB": lambda eta, size: make_zero_inflated(dist.NegativeBinomial2(np.exp(eta), size), size),
    "hurdle Poisson": lambda eta, size: make_hurdle(dist.Poisson(np.exp(eta)), size),
    "hurdle NB": lambda eta, size: make_hurdle(dist.NegativeBinomial2(np.exp(eta), size), size),
    "hurdle Gamma": lambda eta, size: make_hurdle(make_gamma(eta, size), size),
    "truncated Normal": lambda eta, size: dist.TruncatedNormal(eta, size, low=0.0),
    "two-sided Normal": lambda eta, size: dist.TruncatedNormal(eta, size, low=-2.0, high=3.0),
    "truncated Cauchy": lambda eta, size: dist.TruncatedCauchy(eta, size, low=0.0),
    "censored Normal": lambda eta, size: dist.LeftCensoredDistribution(dist.Normal(eta, size), CENSORED),
    "censored Weibull": lambda eta, size: dist.RightCensoredDistribution(
        dist.Weibull(np.exp(eta), size), CENSORED
    ),
    "censored Gamma": lambda eta, size: dist.RightCensoredDistribution(make_gamma(eta, size), CENSORED),
    "censored StudentT": lambda eta, size: dist.RightCensoredDistribution(
        dist.StudentT(4.0, eta, size), CENSORED
    ),
    "folded Normal": lambda eta, size: dist.FoldedDistribution(dist.Normal(eta, size)),
    "mixture": make_mixture,
    "Dirichlet": lambda eta, size: dist.Dirichlet(softmax(eta) * size[..., None]),
    "DirichletMultinomial": lambda eta, size: dist.DirichletMultinomial(
        softmax(eta) * size[..., None], TRIALS
    ),
    "MultivariateNormal": lambda eta, size: dist.MultivariateNormal(
        eta, scale_tril=size[..., None, None] * FACTOR
    ),
    "MultivariateStudentT": lambda eta, size: dist.MultivariateStudentT(
        4.0, eta, size[..., None, None] * FACTOR
    ),
}
LIKELIHOODS = SIMPLE | DISPERSED
VECTORS = [name for name in LIKELIHOODS if name.startswith(("Categorical", "Multi", "Dirichlet"))]


def regression(name, by_row, X, y):
    """The size is exp(1 + a latent), or `by_row` the exp of a second linear predictor."""
    shape = (COLUMNS, OUTCOMES) if name in VECTORS else (COLUMNS,)
    beta = fe.sample("beta", dist.Normal().expand(shape).to_event(len(shape)))
    size = None
    if by_row:
        size = np.exp(1 + X @ fe.sample("slopes", dist.Normal().expand([COLUMNS]).to_event(1)))
    elif name in DISPERSED:
        size = np.exp(1 + fe.sample("log_size", dist.Normal()))
    fe.sample("y", LIKELIHOODS[name](X @ beta, size), obs=y)


def simulate_arguments(name, by_row):
    """Simulate data for `regression`."""
    rng = default_rng(0)
    X = rng.normal(size=(ROWS, COLUMNS))
    beta = 0.2 * rng.normal(size=(COLUMNS, OUTCOMES) if name in VECTORS else COLUMNS)
    return name, by_row, X, LIKELIHOODS[name](X @ beta, np.full(ROWS, 3.0)).sample(seed=rng)
