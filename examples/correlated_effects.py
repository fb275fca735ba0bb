"""A regression whose intercept and slope vary together by group, on simulated data."""

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist


def varying_slopes(group, groups, x, y):
    mean = fe.sample("mean", dist.Normal(0, 5).expand([2]).to_event(1))
    spread = fe.sample("spread", dist.Exponential(1).expand([2]).to_event(1))
    factor = fe.sample("factor", dist.LKJCholesky(2, concentration=2))
    fe.deterministic("correlation", factor[1, 0])
    sigma = fe.sample("sigma", dist.Exponential(1))
    with fe.plate("group", groups):
        effect = fe.sample("effect", dist.MultivariateNormal(mean, scale_tril=spread[:, None] * factor))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(effect[group, 0] + effect[group, 1] * x, sigma), obs=y)


rng = np.random.default_rng(0)
effect = rng.multivariate_normal([1, -2], [[1, 0.3], [0.3, 0.25]], size=200)
group, x = rng.integers(200, size=6000), rng.normal(size=6000)
y = rng.normal(effect[group, 0] + effect[group, 1] * x, 0.5)
fit = fe.fit(fe.Model(varying_slopes, group, 200, x, y), seed=0)
print("Simulated with mean (1, -2), spread (1, 0.5), correlation 0.6 and sigma 0.5.")
print(fit.summary(["mean", "spread", "correlation", "sigma"]))
