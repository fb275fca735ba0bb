"""Models of other shapes, which show whether speed on the main ones carries over.

They run in NumPyro in the same way as those of models.py.
"""

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.distributions import constraints


def softmax(X, y, classes):
    intercept = fe.sample("intercept", dist.Normal(0.0, 2.5).expand([classes]).to_event(1))
    weights = fe.sample("weights", dist.Normal(0.0, 1.0).expand([X.shape[1], classes]).to_event(2))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Categorical(logits=intercept + X @ weights), obs=y)


def ordinal(X, y, levels):
    beta = fe.sample("beta", dist.Normal(0.0, 2.5).expand([X.shape[1]]).to_event(1))
    cutpoints = fe.sample("cutpoints", dist.ImproperUniform(constraints.ordered_vector, (), (levels - 1,)))
    fe.factor("cutpoints_prior", dist.Normal(0.0, 5.0).log_prob(cutpoints).sum())
    with fe.plate("row", len(y)):
        fe.sample("y", dist.OrderedLogistic(X @ beta, cutpoints), obs=y)


def survival(X, time, censored):
    """Weibull regression; a censored patient is only known to have outlived `time`."""
    intercept = fe.sample("intercept", dist.Normal(0.0, 5.0))
    beta = fe.sample("beta", dist.Normal(0.0, 1.0).expand([X.shape[1]]).to_event(1))
    shape = fe.sample("shape", dist.LogNormal(0.0, 1.0))
    scale = np.exp(intercept + X @ beta)
    log_survival = -((time / scale) ** shape)
    log_density = dist.Weibull(scale, shape).log_prob(time)
    fe.factor("time", np.where(censored, log_survival, log_density).sum())


def slopes(group, groups, x, y):
    """Student-t regression whose intercept and slope vary by group."""
    mean = fe.sample("mean", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
    spread = fe.sample("spread", dist.HalfNormal(1.0).expand([2]).to_event(1))
    sigma = fe.sample("sigma", dist.HalfNormal(1.0))
    nu = fe.sample("nu", dist.Gamma(2.0, 0.1))
    with fe.plate("group", groups):
        intercept = mean[0] + spread[0] * fe.sample("intercept_offset", dist.Normal(0.0, 1.0))
        slope = mean[1] + spread[1] * fe.sample("slope_offset", dist.Normal(0.0, 1.0))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.StudentT(nu, intercept[group] + slope[group] * x, sigma), obs=y)


def wide(X, y):
    """Ridge regression with ten times as many columns as rows."""
    tau = fe.sample("tau", dist.HalfNormal(0.1))
    sigma = fe.sample("sigma", dist.HalfNormal(1.0))
    with fe.plate("column", X.shape[1]):
        beta = tau * fe.sample("z", dist.Normal(0.0, 1.0))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def gp_200(x, y):
    """Gaussian-process regression, with the function integrated out."""
    rho = fe.sample("rho", dist.InverseGamma(5.0, 5.0))
    alpha = fe.sample("alpha", dist.HalfNormal(2.0))
    sigma = fe.sample("sigma", dist.HalfNormal(1.0))
    covariance = alpha**2 * np.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + sigma**2 * np.eye(len(x))
    fe.sample("y", dist.MultivariateNormal(np.zeros(len(x)), covariance_matrix=covariance), obs=y)


def network(X, y, units):
    """A neural network with two hidden layers. Nearly all of its work is dense matrix products."""

    def weights(name, *shape):
        return fe.sample(name, dist.Normal(0.0, shape[0] ** -0.5).expand(shape).to_event(len(shape)))

    hidden = np.tanh(X @ weights("first", X.shape[1], units) + weights("bias", units))
    mean = np.tanh(hidden @ weights("second", units, units)) @ weights("last", units)
    sigma = fe.sample("sigma", dist.HalfNormal(1.0))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(mean, sigma), obs=y)
