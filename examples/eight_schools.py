"""Fit the eight-schools model: what coaching adds to test scores, pooled over eight experiments.

The data are from Rubin (1981), "Estimation in parallel randomized experiments", Journal of
Educational Statistics 6(4).
"""

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist

effects = np.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
standard_errors = np.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def schools(y, sigma):
    mu = fe.sample("mu", dist.Normal(0, 5))
    tau = fe.sample("tau", dist.HalfCauchy(5))
    with fe.plate("school", len(y)):
        offset = fe.sample("offset", dist.Normal(0, 1))
        theta = fe.deterministic("theta", mu + tau * offset)
        fe.sample("y", dist.Normal(theta, sigma), obs=y)


fit = fe.fit(fe.Model(schools, effects, standard_errors), seed=0)
print(fit.summary())
