"""The 18 main models, in fastelbo's public API.

Each also runs in NumPyro once `fe`, `dist`, `constraints`, `np` and `special` name their NumPyro
and JAX counterparts.
"""

import numpy as np
from scipy import special

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.distributions import constraints


def flat(support=constraints.real, shape=()):
    return dist.ImproperUniform(support, (), shape)


def eight_schools(y, sigma):
    mu = fe.sample("mu", dist.Normal(0.0, 5.0))
    tau = fe.sample("tau", dist.HalfCauchy(5.0))
    with fe.plate("school", len(y)):
        offset = fe.sample("offset", dist.Normal(0.0, 1.0))
        theta = fe.deterministic("theta", mu + tau * offset)
        fe.sample("y", dist.Normal(theta, sigma), obs=y)


def earnings(height, earn):
    """Flat priors and unscaled data: the answer lies some 60,000 units from the origin."""
    beta = fe.sample("beta", flat(shape=(2,)))
    sigma = fe.sample("sigma", flat(constraints.positive))
    fe.sample("earn", dist.Normal(beta[0] + beta[1] * height, sigma), obs=earn)


def kidiq(school, iq, score):
    beta = fe.sample("beta", flat(shape=(4,)))
    sigma = fe.sample("sigma", dist.HalfCauchy(2.5))
    mean = beta[0] + beta[1] * school + beta[2] * iq + beta[3] * school * iq
    fe.sample("score", dist.Normal(mean, sigma), obs=score)


def diamonds(X, y):
    b = fe.sample("b", dist.Normal(0.0, 1.0).expand([X.shape[1]]).to_event(1))
    intercept = fe.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = fe.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(intercept + (X - X.mean(axis=0)) @ b, sigma), obs=y)


def logistic(X, y):
    alpha = fe.sample("alpha", dist.Normal(0.0, 10.0))
    beta = fe.sample("beta", dist.Normal(0.0, 10.0).expand([X.shape[1]]).to_event(1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Bernoulli(logits=alpha + X @ beta), obs=y)


def seeds(X, trials, germinated):
    alpha = fe.sample("alpha", dist.Normal(np.zeros(4), 1000.0).to_event(1))
    tau = fe.sample("tau", dist.Gamma(1e-3, 1e-3))
    with fe.plate("dish", len(trials)):
        b = fe.sample("b", dist.Normal(0.0, tau**-0.5))
        fe.sample("germinated", dist.Binomial(trials, logits=X @ alpha + b), obs=germinated)


def radon(county, counties, uranium, floor, y):
    mu_alpha = fe.sample("mu_alpha", dist.Normal(0.0, 10.0))
    sigma_alpha = fe.sample("sigma_alpha", dist.HalfNormal(1.0))
    sigma_y = fe.sample("sigma_y", dist.HalfNormal(1.0))
    beta = fe.sample("beta", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
    with fe.plate("county", counties):
        alpha = mu_alpha + sigma_alpha * fe.sample("offset", dist.Normal(0.0, 1.0))
    with fe.plate("house", len(y)):
        mean = alpha[county] + beta[0] * uranium + beta[1] * floor
        fe.sample("y", dist.Normal(mean, sigma_y), obs=y)


def election(X, groups, sizes, y):
    logits = X @ fe.sample("beta", dist.Normal(0.0, 100.0).expand([X.shape[1]]).to_event(1))
    for name, index in groups.items():
        sigma = fe.sample(f"sigma_{name}", dist.Uniform(0.0, 100.0))
        with fe.plate(f"{name}_level", sizes[name]):
            logits = logits + fe.sample(name, dist.Normal(0.0, sigma))[index]
    with fe.plate("voter", len(y)):
        fe.sample("y", dist.Bernoulli(logits=logits), obs=y)


def irt(y):
    sigma_theta = fe.sample("sigma_theta", dist.HalfCauchy(2.0))
    sigma_a = fe.sample("sigma_a", dist.HalfCauchy(2.0))
    mu_b = fe.sample("mu_b", dist.Normal(0.0, 5.0))
    sigma_b = fe.sample("sigma_b", dist.HalfCauchy(2.0))
    items, people = fe.plate("item", y.shape[0], dim=-2), fe.plate("person", y.shape[1], dim=-1)
    with people:
        theta = fe.sample("theta", dist.Normal(0.0, sigma_theta))
    with items:
        a = fe.sample("a", dist.LogNormal(0.0, sigma_a))
        b = fe.sample("b", dist.Normal(mu_b, sigma_b))
    with items, people:
        fe.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def horseshoe(X, y, global_scale):
    columns = X.shape[1]
    beta0 = fe.sample("beta0", dist.Normal(0.0, 5.0))
    tau = fe.sample("tau", dist.HalfCauchy(2 * global_scale))
    slab = 4.0 * fe.sample("slab", dist.InverseGamma(50.0, 50.0))
    with fe.plate("column", columns):
        z = fe.sample("z", dist.Normal(0.0, 1.0))
        local = fe.sample("local", dist.HalfCauchy(1.0))
    beta = z * tau * np.sqrt(slab * local**2 / (slab + (tau * local) ** 2))
    fe.sample("y", dist.Bernoulli(logits=beta0 + X @ beta), obs=y)


def spatial(left, right, exposure, scaling, y):
    beta0 = fe.sample("beta0", dist.Normal(0.0, 1.0))
    sigma = fe.sample("sigma", dist.HalfNormal(1.0))
    rho = fe.sample("rho", dist.Beta(0.5, 0.5))
    theta = fe.sample("theta", dist.Normal(0.0, 1.0).expand([len(y)]).to_event(1))
    phi = fe.sample("phi", flat(shape=(len(y),)))
    fe.factor("neighbours", -0.5 * np.sum((phi[left] - phi[right]) ** 2))
    fe.factor("centring", dist.Normal(0.0, 0.001 * len(y)).log_prob(phi.sum()))
    effect = np.sqrt(1 - rho) * theta + np.sqrt(rho / scaling) * phi
    fe.sample("y", dist.Poisson(exposure * np.exp(beta0 + sigma * effect)), obs=y)


def mixture(y):
    mu = fe.sample("mu", flat(constraints.ordered_vector, (2,)))
    fe.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = fe.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = fe.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(probs=np.stack([theta, 1 - theta]))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def topics(document, word, documents, vocabulary):
    with fe.plate("document", documents):
        theta = fe.sample("theta", dist.Dirichlet(np.ones(2)))
    with fe.plate("topic", 2):
        phi = fe.sample("phi", dist.Dirichlet(np.ones(vocabulary)))
    fe.factor("words", np.log((theta[document] * phi.T[word]).sum(axis=-1)).sum())


def garch(y, first_sd):
    mu = fe.sample("mu", flat())
    alpha0 = fe.sample("alpha0", flat(constraints.positive))
    alpha1 = fe.sample("alpha1", dist.Uniform(0.0, 1.0))
    beta1 = fe.sample("beta1", flat(constraints.interval(0.0, 1 - alpha1)))

    def step(variance, previous):
        variance = alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * variance
        return variance, variance

    _, variance = fe.scan(step, first_sd**2, y[:-1])
    fe.sample("first", dist.Normal(mu, first_sd), obs=y[0])
    fe.sample("y", dist.Normal(mu, np.sqrt(variance)), obs=y[1:])


def hmm(y):
    transition = fe.sample("transition", dist.Dirichlet(np.ones(2)).expand([2]).to_event(1))
    mu = fe.sample("mu", flat(constraints.positive_ordered_vector, (2,)))
    fe.factor("mu_prior", dist.Normal(np.array([3.0, 10.0]), 1.0).log_prob(mu).sum())
    emission = dist.Normal(mu, 1.0)

    def forward(belief, value):
        moved = special.logsumexp(belief[:, None] + np.log(transition), axis=0)
        return moved + emission.log_prob(value), None

    belief, _ = fe.scan(forward, emission.log_prob(y[0]), y[1:])
    fe.factor("y", special.logsumexp(belief))


def gp_poisson(x, counts):
    rho = fe.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = fe.sample("alpha", dist.HalfNormal(2.0))
    white = fe.sample("white", dist.Normal(0.0, 1.0).expand([len(x)]).to_event(1))
    kernel = alpha**2 * np.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * np.eye(len(x))
    f = fe.deterministic("f", np.linalg.cholesky(kernel) @ white)
    fe.sample("counts", dist.Poisson(np.exp(f)), obs=counts)


def overdispersed(X, y):
    beta = fe.sample("beta", dist.Normal(0.0, 2.5).expand([X.shape[1]]).to_event(1))
    concentration = fe.sample("concentration", dist.Exponential(0.2))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.NegativeBinomial2(np.exp(X @ beta), concentration), obs=y)
