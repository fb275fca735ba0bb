"""NumPyro's names for single parameterisations, which here share a class."""

from typing import Any

from fastelbo.distributions.base import Distribution
from fastelbo.distributions.categorical import Categorical, Multinomial
from fastelbo.distributions.counts import NegativeBinomial
from fastelbo.distributions.excess_zeros import HurdleDistribution, ZeroInflatedDistribution
from fastelbo.distributions.trials import Bernoulli, Binomial, Geometric
from fastelbo.distributions.truncated import TruncatedDistribution


def BernoulliProbs(probs: Any, **options: Any) -> Bernoulli:
    """`Bernoulli` by its `probs`."""
    return Bernoulli(probs=probs, **options)


def BernoulliLogits(logits: Any, **options: Any) -> Bernoulli:
    """`Bernoulli` by its `logits`."""
    return Bernoulli(logits=logits, **options)


def BinomialProbs(probs: Any, total_count: Any = 1, **options: Any) -> Binomial:
    """`Binomial` by its `probs`."""
    return Binomial(total_count, probs=probs, **options)


def BinomialLogits(logits: Any, total_count: Any = 1, **options: Any) -> Binomial:
    """`Binomial` by its `logits`."""
    return Binomial(total_count, logits=logits, **options)


def CategoricalProbs(probs: Any, **options: Any) -> Categorical:
    """`Categorical` by its `probs`."""
    return Categorical(probs=probs, **options)


def CategoricalLogits(logits: Any, **options: Any) -> Categorical:
    """`Categorical` by its `logits`."""
    return Categorical(logits=logits, **options)


def GeometricProbs(probs: Any, **options: Any) -> Geometric:
    """`Geometric` by its `probs`."""
    return Geometric(probs=probs, **options)


def GeometricLogits(logits: Any, **options: Any) -> Geometric:
    """`Geometric` by its `logits`."""
    return Geometric(logits=logits, **options)


def MultinomialProbs(probs: Any, total_count: Any = 1, **options: Any) -> Multinomial:
    """`Multinomial` by its `probs`."""
    return Multinomial(total_count, probs=probs, **options)


def MultinomialLogits(logits: Any, total_count: Any = 1, **options: Any) -> Multinomial:
    """`Multinomial` by its `logits`."""
    return Multinomial(total_count, logits=logits, **options)


def NegativeBinomialProbs(total_count: Any, probs: Any, **options: Any) -> NegativeBinomial:
    """`NegativeBinomial` by its `probs`."""
    return NegativeBinomial(total_count, probs=probs, **options)


def NegativeBinomialLogits(total_count: Any, logits: Any, **options: Any) -> NegativeBinomial:
    """`NegativeBinomial` by its `logits`."""
    return NegativeBinomial(total_count, logits=logits, **options)


def HurdleProbs(base_dist: Distribution, gate: Any, **options: Any) -> HurdleDistribution:
    """`HurdleDistribution` by its `gate`."""
    return HurdleDistribution(base_dist, gate=gate, **options)


def HurdleLogits(base_dist: Distribution, gate_logits: Any, **options: Any) -> HurdleDistribution:
    """`HurdleDistribution` by its `gate_logits`."""
    return HurdleDistribution(base_dist, gate_logits=gate_logits, **options)


def ZeroInflatedProbs(base_dist: Distribution, gate: Any, **options: Any) -> ZeroInflatedDistribution:
    """`ZeroInflatedDistribution` by its `gate`."""
    return ZeroInflatedDistribution(base_dist, gate=gate, **options)


def ZeroInflatedLogits(base_dist: Distribution, gate_logits: Any, **options: Any) -> ZeroInflatedDistribution:
    """`ZeroInflatedDistribution` by its `gate_logits`."""
    return ZeroInflatedDistribution(base_dist, gate_logits=gate_logits, **options)


def LeftTruncatedDistribution(
    base_dist: Distribution, low: Any = 0.0, **options: Any
) -> TruncatedDistribution:
    """`base_dist` without its values below `low`."""
    return TruncatedDistribution(base_dist, low=low, **options)


def RightTruncatedDistribution(
    base_dist: Distribution, high: Any = 0.0, **options: Any
) -> TruncatedDistribution:
    """`base_dist` without its values above `high`."""
    return TruncatedDistribution(base_dist, high=high, **options)


def TwoSidedTruncatedDistribution(
    base_dist: Distribution, low: Any = 0.0, high: Any = 1.0, **options: Any
) -> TruncatedDistribution:
    """`base_dist` without its values below `low` and above `high`."""
    return TruncatedDistribution(base_dist, low, high, **options)
