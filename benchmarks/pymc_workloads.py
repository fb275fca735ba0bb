"""Twelve of the workloads, as a PyMC user would write them. Each takes the workload's own arguments."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def eight_schools(y, sigma):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("offset", shape=len(y)))
    pm.Normal("y", theta, sigma, observed=y)


def earnings(height, earn):
    beta, sigma = pm.Flat("beta", shape=2), pm.HalfFlat("sigma")
    pm.Normal("earn", beta[0] + beta[1] * height, sigma, observed=earn)


def diamonds(X, y):
    b, intercept = pm.Normal("b", shape=X.shape[1]), pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    sigma = pm.HalfStudentT("sigma", nu=3, sigma=10)
    pm.Normal("y", intercept + (X - X.mean(axis=0)) @ b, sigma, observed=y)


def wells(X, y):
    alpha, beta = pm.Normal("alpha", 0, 10), pm.Normal("beta", 0, 10, shape=X.shape[1])
    pm.Bernoulli("y", logit_p=alpha + pm.math.dot(pm.Data("X", X), beta), observed=y)


def overdispersed(X, y):
    beta, concentration = pm.Normal("beta", 0, 2.5, shape=X.shape[1]), pm.Exponential("concentration", 0.2)
    pm.NegativeBinomial("y", mu=pm.math.exp(X @ beta), alpha=concentration, observed=y)


def seeds(X, trials, germinated):
    alpha, tau = pm.Normal("alpha", 0, 1000, shape=4), pm.Gamma("tau", 1e-3, 1e-3)
    b = pm.Normal("b", 0, tau=tau, shape=len(trials))
    pm.Binomial("germinated", trials, pm.math.invlogit(X @ alpha + b), observed=germinated)


def radon(county, counties, uranium, floor, y):
    mu, sigma_alpha = pm.Normal("mu_alpha", 0, 10), pm.HalfNormal("sigma_alpha")
    sigma, beta = pm.HalfNormal("sigma_y"), pm.Normal("beta", 0, 10, shape=2)
    alpha = mu + sigma_alpha * pm.Normal("offset", shape=counties)
    pm.Normal("y", alpha[county] + beta[0] * uranium + beta[1] * floor, sigma, observed=y)


def election(X, groups, sizes, y):
    logits = X @ pm.Normal("beta", 0, 100, shape=X.shape[1])
    for name, index in groups.items():
        logits += pm.Normal(name, 0, pm.Uniform(f"sigma_{name}", 0, 100), shape=sizes[name])[index]
    pm.Bernoulli("y", logit_p=logits, observed=y)


def irt(y):
    sigma_theta, sigma_a = pm.HalfCauchy("sigma_theta", 2), pm.HalfCauchy("sigma_a", 2)
    mu_b, sigma_b = pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2)
    theta = pm.Normal("theta", 0, sigma_theta, shape=y.shape[1])
    a, b = pm.LogNormal("a", 0, sigma_a, shape=len(y)), pm.Normal("b", mu_b, sigma_b, shape=len(y))
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=y)


def mixture(y):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=y)


def topics(document, word, documents, vocabulary):
    theta = pm.Dirichlet("theta", np.ones(2), shape=(documents, 2))
    phi = pm.Dirichlet("phi", np.ones(vocabulary), shape=(2, vocabulary))
    pm.Potential("words", pt.log((theta[document] * phi.T[word]).sum(axis=-1)).sum())


def garch(y, first_sd):
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1", 0, 1)
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("flat_beta1", pt.log1p(-alpha1))

    def step(previous, variance, mu, alpha0, alpha1, beta1):
        return alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * variance

    first, fixed = pt.constant(np.float64(first_sd) ** 2), [mu, alpha0, alpha1, beta1]
    variance = pytensor.scan(step, pt.constant(y[:-1]), first, fixed, return_updates=False)
    pm.Normal("first", mu, first_sd, observed=y[0])
    pm.Normal("y", mu, pt.sqrt(variance), observed=y[1:])


FUNCTIONS = (eight_schools, earnings, diamonds, wells, overdispersed, seeds)
FUNCTIONS += (radon, election, irt, mixture, topics, garch)
BY_NAME = {function.__name__: function for function in FUNCTIONS}


def build_model(name, args):
    with pm.Model() as model:
        BY_NAME[name](*args)
    return model
