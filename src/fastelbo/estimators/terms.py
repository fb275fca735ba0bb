"""The ELBO split by site, and as expected log likelihood minus KL(q || prior)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.elbo import DEFAULT_VALUE_DRAWS, get_family_kernels
from fastelbo._native.estimate import Estimate, RunningMean
from fastelbo.approximations.flow import Flow
from fastelbo.approximations.gaussian import Family
from fastelbo.errors import ModelError
from fastelbo.estimators.closed_forms import compute_expected_log_priors, sum_site_terms
from fastelbo.estimators.weights import iterate_noise_chunks
from fastelbo.formatting import format_table
from fastelbo.graph.flat_layout import split_points
from fastelbo.model.evaluation import Evaluator
from fastelbo.model.model import Model
from fastelbo.seeds import Seed


@dataclass(frozen=True, repr=False)
class ElboTerms:
    """What `elbo_terms` returns. It prints as a table.

    ``elbo = sum(sites) + entropy = expected_log_likelihood - kl``. A closed form has no standard error.

    Attributes
    ----------
    sites : mapping of str to Estimate
        The expected log density of each latent, observed and factor site. A latent's includes its
        Jacobian, so it is on q's unconstrained scale. A discrete site that is summed out holds the terms
        of the sites that depend on it.
    entropy : float
        That of q.
    entropy_stderr : float
        Zero, except for a `Flow`, whose entropy is averaged over the draws.
    expected_log_likelihood : Estimate
        The sum over all but the continuous latent sites.
    kl : Estimate
        KL(q || prior). If `improper` names any site, this is only defined up to a constant.
    elbo : Estimate
    closed_form : tuple of str
        The sites whose expectations are exact.
    improper : tuple of str
        The latent sites whose priors do not integrate to one.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> model = fe.Model(lambda: fe.sample("x", dist.Normal(0, 1)))
    >>> elbo_terms(model, fe.MeanField([0.0], [1.0])).closed_form
    ('x',)
    """

    sites: Mapping[str, Estimate]
    entropy: float
    expected_log_likelihood: Estimate
    kl: Estimate
    elbo: Estimate
    closed_form: tuple[str, ...]
    improper: tuple[str, ...]
    entropy_stderr: float = 0.0

    def __repr__(self) -> str:
        rows = [
            *((f"site {name!r}", value, name in self.closed_form) for name, value in self.sites.items()),
            ("entropy of q", Estimate(self.entropy, self.entropy_stderr), self.entropy_stderr == 0),
            ("ELBO", self.elbo, False),
            ("= expected log likelihood", self.expected_log_likelihood, False),
            ("- KL(q || prior)", self.kl, self.kl.stderr == 0),
        ]
        cells = [
            (label, f"{estimate.value:z.3f}", "exact" if exact else f"{estimate.stderr:.3f}")
            for label, estimate, exact in rows
        ]
        lines = [format_table([("term", "value", "stderr"), *cells])]
        if self.improper:
            names = ", ".join(map(repr, self.improper))
            lines.append(f"The prior of {names} is improper, so the KL is only defined up to a constant.")
        return "\n".join(lines)


def elbo_terms(
    model: Model, q: Family, *, draws: int | None = None, seed: Seed = None, noise: ArrayLike | None = None
) -> ElboTerms:
    """Split the ELBO by site, and into expected log likelihood and KL(q || prior).

    A Gaussian q's entropy is exact, and so is its term of a normal, multivariate normal, log-normal,
    half-normal, exponential, gamma, inverse gamma or Weibull prior whose parameters are fixed. The rest are
    averaged over draws, in NumPy.

    Parameters
    ----------
    model : Model
    q, draws, seed, noise
        As for `elbo`.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> def unit(y):
    ...     fe.sample("y", dist.Normal(fe.sample("mean", dist.Normal(0, 1)), 1), obs=y)
    >>> kl = elbo_terms(fe.Model(unit, 1.0), fe.MeanField([2.0], [1.0]), seed=0).kl
    >>> round(kl.value, 12), kl.stderr
    (2.0, 0.0)
    """
    get_family_kernels(model, q)
    if not isinstance(model, Model):
        raise TypeError("only a Model has sites to split the ELBO by; this density is one opaque function")
    if mixed := [x.name for x in model.summed_sites if x.kind == "latent" and x.distribution is None]:
        raise ModelError(
            f"the prior of site {mixed[0]!r} depends on a discrete site, and once that is summed out "
            "it cannot be told apart from the likelihood"
        )
    chunks = iterate_noise_chunks(q, draws, seed, noise, DEFAULT_VALUE_DRAWS)
    sites = [site for site in model.summed_sites if site.terms]
    exact = compute_expected_log_priors(model, q)
    sampled_sites = [site for site in sites if site.name not in exact]
    evaluator = Evaluator(model.latents, [sum_site_terms(site) for site in sampled_sites])
    is_prior = np.array([site.kind == "latent" for site in sampled_sites], bool)

    means = [RunningMean() for _ in range(len(sampled_sites) + 4)]
    for chunk in chunks:
        z, log_q = q._kernels.sample(None, None, chunk, None)
        values = np.reshape(evaluator(len(z), list(split_points(z, model.latents).values())), (-1, len(z)))
        if (is_non_finite := ~(values < math.inf).all(axis=0)).any():
            raise model._make_non_finite_error("the log density is NaN or +inf", z[is_non_finite.argmax()])
        entropies = -log_q if isinstance(q, Flow) else np.zeros(len(z))  # the part with no closed form
        priors, likelihoods = values[is_prior].sum(axis=0) + entropies, values[~is_prior].sum(axis=0)
        sums = [priors, likelihoods, values.sum(axis=0) + entropies, entropies]
        for mean, row in zip(means, [*values, *sums], strict=True):
            mean.add_values(row)

    *by_site, prior, likelihood, joint, entropy = (mean.get_estimate() for mean in means)
    exact_zero = Estimate(0, 0)  # a sum over no sites is exact, even from one draw
    is_gaussian = not isinstance(q, Flow)
    entropy = Estimate(q.entropy(), 0) if is_gaussian else entropy
    prior = prior if is_prior.any() or not is_gaussian else exact_zero
    likelihood = exact_zero if is_prior.all() else likelihood
    joint = joint if sampled_sites or not is_gaussian else exact_zero
    estimates = dict(zip((site.name for site in sampled_sites), by_site, strict=True))
    estimates |= {name: Estimate(value, 0) for name, value in exact.items()}
    exact_total = (entropy.value if is_gaussian else 0) + sum(exact.values())
    return ElboTerms(
        {site.name: estimates[site.name] for site in sites},
        entropy.value,
        likelihood,
        Estimate(-exact_total - prior.value, prior.stderr),
        Estimate(exact_total + joint.value, joint.stderr),
        tuple(exact),
        tuple(site.name for site in sites if site.kind == "latent" and not site.is_proper),
        entropy.stderr,
    )
