"""Small models with known posteriors. Run this file to write the saved fits of a new format version."""

from pathlib import Path

import numpy as np

import fastelbo as fe
from fastelbo import distributions as dist
from fastelbo.fitting import Outcome, Reason, Trace

SAVED = Path(__file__).parent / "saved"
FAMILIES = ("meanfield", "fullrank", "lowrank", "sparse")
Y = np.array([1.0, -2.0, 0.5, 3.0])


def unit(y, sd=1.0):
    fe.sample("y", dist.Normal(fe.sample("z", dist.Normal(0, 1)), sd), obs=y)


def groups(y, sd=1.0, plate="group"):
    mu = fe.sample("mu", dist.Normal(0, 2))
    with fe.plate(plate, len(y)):
        theta = fe.sample("theta", dist.Normal(mu, 1))
        fe.deterministic("effect", theta - mu)
        fe.sample("y", dist.Normal(theta, sd), obs=y)


def compute_groups_posterior(y):
    """The mean and covariance of (mu, theta), and the log evidence."""
    from scipy import stats

    prior = 4 + np.diag([0, *np.ones(len(y))])
    marginal = prior[1:, 1:] + np.eye(len(y))
    gain = np.linalg.solve(marginal, prior[1:]).T
    return gain @ y, prior - gain @ prior[1:], stats.multivariate_normal(cov=marginal).logpdf(y)


def standard_normal(z):
    return -0.5 * np.sum(z**2, axis=-1), -z


def make_fit(model, q, family="meanfield"):
    """A Fit that holds a chosen q."""
    return fe.Fit(model, Outcome(q, family, True, Reason.CONVERGED, "", 0, Trace(*np.empty((3, 0)))), seed=0)


def supports():
    """Every kind of support, since a saved q lies on the coordinates that their bijections define."""
    for name, fn in {
        "positive": dist.Gamma(2, 1),
        "interval": dist.Uniform(-1, 3),
        "simplex": dist.Dirichlet(np.array([1.0, 2.0, 3.0])),
        "correlations": dist.LKJCholesky(3, 2.0),
        "ordered": dist.TransformedDistribution(
            dist.Normal(Y, 1).to_event(1), dist.transforms.OrderedTransform()
        ),
        "zero_sum": dist.ZeroSumNormal(1.0, (3,)),
    }.items():
        fe.sample(name, fn)
    fe.sample("gappy", dist.Normal(fe.param("centre", 0.0), 1), obs=Y, obs_mask=Y > 0)


def mixture(y):
    means = fe.sample("means", dist.Normal(np.array([-1.0, 2.0]), 1))
    with fe.plate("row", len(y)):
        fe.sample("y", dist.Normal(means[fe.sample("label", dist.Bernoulli(0.4))], 1), obs=y)


def decoder(x, rate=2.0):
    noise = fe.sample("noise", dist.Gamma(2, rate))
    with fe.plate("row", len(x)):
        shift = fe.sample("count", dist.Poisson(0.5)) - fe.sample("summed", dist.Bernoulli(0.3))
        code = fe.sample("code", dist.Normal(np.zeros(2), 1).to_event(1))
        fe.sample("x", dist.Normal(fe.dense("decoder", code, 2) + shift[:, None], noise).to_event(1), obs=x)


def encoder(x, rate=2.0, spread=0.5):
    positive = dist.constraints.positive
    fe.sample("noise", dist.Gamma(fe.param("shape", 3.0, constraint=positive), 2))
    with fe.plate("row", len(x)):
        fe.sample("count", dist.Poisson(fe.param("mean", 0.5, constraint=positive)))
        fe.sample("code", dist.Normal(fe.dense("encoder", x, [3, 2]), spread).to_event(1))


# Beside a fit of `groups` for each family: the model and the guide of each further saved file.
KINDS = {
    "supports": lambda: (fe.Model(supports), None),
    "mixture": lambda: (fe.Model(mixture, Y), None),
    "opaque": lambda: (fe.from_gradient(standard_normal, 2), None),
    "diagnostics": lambda: (fe.from_gradient(lambda z: (-np.cosh(z).sum(), -np.sinh(z)), 1), None),
    "guide": lambda: (fe.Model(decoder, Y.reshape(2, 2)), encoder),
}

CHECKPOINTS = {
    "family": lambda: (fe.Model(unit, np.sin(np.arange(100.0))), {"batch_size": 10}),
    "guide": lambda: (KINDS["guide"]()[0], {"guide": encoder}),
}

if __name__ == "__main__":
    from fastelbo.results.serialisation.archive import VERSION

    cases = {family: (fe.Model(groups, Y), {"family": family}) for family in FAMILIES}
    cases |= {kind: (make()[0], {"guide": make()[1], "max_gradients": 2000}) for kind, make in KINDS.items()}
    for name, (model, options) in cases.items():
        if not (path := SAVED / f"{name}-v{VERSION}.fit").exists():  # a released file is never rewritten
            fe.fit(model, seed=0, **options).save(path)
    for name, make in CHECKPOINTS.items():
        if not (path := SAVED / f"{name}-v{VERSION}.checkpoint").exists():
            model, options = make()
            fe.fit(model, seed=0, checkpoint=path, callback=lambda step: step.gradients > 20_000, **options)
