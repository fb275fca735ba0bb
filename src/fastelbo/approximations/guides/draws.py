"""Draws of a guide's sites, as differentiable functions of standard normal noise."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from scipy import special

from fastelbo import distributions as dist
from fastelbo.errors import ModelError
from fastelbo.graph.node import Node, Shape, placeholder
from fastelbo.graph.ops.special_quantiles import log_gamma_quantile
from fastelbo.graph.tracing import Tracer, lift_node_function

type DrawFormula = Callable[[Any, "NoiseSource", Shape], Any]


class NoiseSource:
    """Replaces a NumPy generator in a distribution's `_draw`. `inputs` are the normals it used."""

    def __init__(self) -> None:
        self.inputs: list[Node] = []

    def standard_normal(self, size: Shape) -> Any:
        if 0 in size:
            return np.zeros(size)
        self.inputs.append(placeholder("noise", size))
        return Tracer(self.inputs[-1])

    def random(self, size: Shape) -> Any:
        return special.ndtr(self.standard_normal(size))

    def lognormal(self, mean: Any, sigma: Any, size: Shape) -> Any:
        return np.exp(mean + sigma * self.standard_normal(size))

    def standard_exponential(self, size: Shape) -> Any:
        return -special.log_ndtr(-self.standard_normal(size))

    def log_gamma(self, a: Any, size: Shape) -> Any:
        """Gamma(a) is Gamma(a + 1) times a uniform to the power 1 / a. The quantile needs a shape above 1."""
        boosted = lift_node_function(log_gamma_quantile)(a + 1, self.standard_normal(size))
        return boosted - self.standard_exponential(size) / a

    def chisquare(self, df: Any, size: Shape) -> Any:
        return 2 * np.exp(self.log_gamma(df / 2, size))

    def weibull(self, a: Any, size: Shape) -> Any:
        return np.exp(np.log(self.standard_exponential(size)) / a)

    def gumbel(self, size: Shape) -> Any:
        return -np.log(-special.log_ndtr(self.standard_normal(size)))

    def logistic(self, size: Shape) -> Any:
        normal = self.standard_normal(size)
        return special.log_ndtr(normal) - special.log_ndtr(-normal)

    def laplace(self, size: Shape) -> Any:
        normal = self.standard_normal(size)
        return -np.sign(normal) * (math.log(2) + special.log_ndtr(-np.abs(normal)))

    def standard_cauchy(self, size: Shape) -> Any:
        normal = self.standard_normal(size)
        return np.sign(normal) / np.tan(math.pi * special.ndtr(-np.abs(normal)))


def _raise_unsupported_distribution(fn: dist.Distribution, noise: NoiseSource, shape: Shape) -> NoReturn:
    raise ModelError(
        f"a guide cannot draw from {type(fn).__name__} with an unbiased gradient. Use a Normal, or another "
        "location-scale distribution, under a TransformedDistribution"
    )


# Takes (fn, noise, shape), and draws independent events to fill `shape`, to which the batch shape broadcasts.
draw_reparameterised: Any = functools.singledispatch(_raise_unsupported_distribution)


def register_draw_formula(*kinds: type) -> Callable[[DrawFormula], DrawFormula]:
    """Register a formula for some of our classes. A user's subclass may have another density."""

    def register_formula(formula: DrawFormula) -> DrawFormula:
        def draw_if_builtin(fn: dist.Distribution, noise: NoiseSource, shape: Shape) -> Any:
            return (
                formula if type(fn).__module__.startswith("fastelbo.") else _raise_unsupported_distribution
            )(fn, noise, shape)

        for kind in kinds:
            draw_reparameterised.register(kind, draw_if_builtin)
        return formula

    return register_formula


@register_draw_formula(dist.Normal, dist.Cauchy, dist.Laplace, dist.Logistic, dist.Gumbel, dist.Uniform)
@register_draw_formula(
    dist.LogNormal, dist.HalfNormal, dist.HalfCauchy, dist.Exponential, dist.Weibull, dist.Pareto
)
@register_draw_formula(
    dist.MultivariateNormal, dist.LowRankMultivariateNormal, dist.GaussianRandomWalk, dist.ZeroSumNormal
)
@register_draw_formula(dist.MatrixNormal, dist.LKJ, dist.LKJCholesky)
@register_draw_formula(dist.Wishart, dist.InverseWishart, dist.WishartCholesky, dist.InverseWishartCholesky)
def _draw_with_own_formula(fn: Any, noise: NoiseSource, shape: Shape) -> Any:
    """For a distribution whose `_draw` is a smooth function of what `NoiseSource` offers."""
    return fn._draw_samples(noise, shape)


@register_draw_formula(dist.TruncatedDistribution)
def _draw_truncated_normal(fn: dist.TruncatedDistribution, noise: NoiseSource, shape: Shape) -> Any:
    """Invert the base's CDF in whichever tail is nearer, to keep precision in a far tail."""
    base = fn.base_dist
    if type(base) is not dist.Normal:
        _raise_unsupported_distribution(fn, noise, shape)
    normal = noise.standard_normal(shape)
    below, above = (
        special.ndtr(-normal) * np.exp(log_tail(fn.low)) + special.ndtr(normal) * np.exp(log_tail(fn.high))
        for log_tail in (base.log_cdf, base.log_survival)
    )
    z = np.where(below < above, 1, -1) * special.ndtri(np.where(below < above, below, above))
    return np.clip(base.loc + base.scale * z, fn.low, fn.high)


@register_draw_formula(dist.FoldedDistribution)
def _draw_folded(fn: dist.FoldedDistribution, noise: NoiseSource, shape: Shape) -> Any:
    return np.abs(draw_reparameterised(fn.base_dist, noise, shape))


@draw_reparameterised.register(dist.ExpandedDistribution)
@draw_reparameterised.register(dist.Independent)
def _draw_wrapped(fn: dist.ExpandedDistribution | dist.Independent, noise: NoiseSource, shape: Shape) -> Any:
    return draw_reparameterised(fn.base_dist, noise, shape + fn.event_shape[: fn._absorbed_axes])


@draw_reparameterised.register(dist.TransformedDistribution)
def _draw_transformed(fn: dist.TransformedDistribution, noise: NoiseSource, shape: Shape) -> Any:
    return fn._transform(draw_reparameterised(fn.base_dist, noise, shape))
