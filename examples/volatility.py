"""Stochastic volatility with heavy tails: a latent for each of 2,000 simulated days."""

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist


def stochastic_volatility(returns):
    step = fe.sample("step", dist.Exponential(10))
    df = fe.sample("df", dist.Gamma(2, 0.1))
    log_scale = fe.sample("log_scale", dist.GaussianRandomWalk(step, num_steps=len(returns)))
    fe.sample("returns", dist.StudentT(df, 0, np.exp(log_scale)), obs=returns)


rng = np.random.default_rng(0)
log_scale = np.cumsum(rng.normal(0, 0.05, 2000))
fit = fe.fit(fe.Model(stochastic_volatility, np.exp(log_scale) * rng.standard_t(8, 2000)), seed=0)
low, high = np.quantile(fit.sample(1000, seed=0)["log_scale"], [0.05, 0.95], axis=0)
print("Simulated with step 0.05 and df 8.")
print(fit.summary(["step", "df"]))
print(
    f"The 90% intervals hold the true scale on {np.mean((low < log_scale) & (log_scale < high)):.0%} of days."
)
