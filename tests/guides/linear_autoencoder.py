"""A linear autoencoder, whose best ELBO is the likelihood of probabilistic PCA."""

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist

positive = dist.constraints.positive


def make_model_and_guide(x, latents):
    def decoder(x):
        noise = fe.param("noise", 1.0, constraint=positive)
        with fe.plate("row", len(x)):
            z = fe.sample("z", dist.Normal(np.zeros(latents), 1).to_event(1))
            fe.sample("x", dist.Normal(fe.dense("decoder", z, x.shape[1]), noise).to_event(1), obs=x)

    def encoder(x):
        scale = fe.param("scale", np.ones(latents), constraint=positive)
        with fe.plate("row", len(x)):
            fe.sample("z", dist.Normal(fe.dense("encoder", x, latents), scale).to_event(1))

    return fe.Model(decoder, x), encoder


def compute_optimum(x, latents):
    """The highest log likelihood, and the SD of its noise (Tipping and Bishop, 1999)."""
    variances = np.linalg.eigvalsh(np.cov(x.T, bias=True))
    variances[:-latents] = variances[:-latents].mean()
    return -0.5 * len(x) * np.sum(np.log(2 * np.pi * variances) + 1), np.sqrt(variances[0])
