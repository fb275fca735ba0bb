"""Distributions of functions of another's draws."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution, Wrapper, require_distribution, strip_expansion
from fastelbo.distributions.methods import draw_broadcast_samples
from fastelbo.distributions.numerics import LOG_2, sum_last_axes
from fastelbo.distributions.point_masses import Decomposition
from fastelbo.distributions.range_analysis import Array, is_same
from fastelbo.distributions.real_line import LocationScale, Normal
from fastelbo.distributions.transforms import AffineTransform, ComposeTransform, Transform
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape


class TransformedDistribution(Wrapper):
    """The distribution of a draw from `base_distribution` after one or more invertible `transforms`.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> affine = dist.transforms.AffineTransform(2.0, 3.0)
    >>> TransformedDistribution(dist.Beta(2.0, 2.0), affine).support
    [2, 5]
    """

    def __init__(self, base_distribution: Distribution, transforms: Transform | Sequence[Transform]) -> None:
        base = require_distribution(base_distribution, "base_distribution")
        if base.is_discrete:
            raise ModelError(f"only a continuous distribution can be transformed, but got {base}")
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        whole = self._transform = ComposeTransform(self.transforms)
        if len(base.shape()) < whole.domain.event_dim:
            raise ModelError(f"the transform needs {whole.domain.event_dim} axes, which {base} lacks")
        shape = whole.forward_shape(base.shape())
        needed = whole.inverse_shape(shape)
        base = base.expand(needed[: len(needed) - base.event_dim])
        super().__init__(base.to_event(max(whole.domain.event_dim - base.event_dim, 0)))
        self.event_shape = shape[len(self.batch_shape) :]
        self.support = whole.compute_image(self.base_dist.support)

    def _compute_log_density(self, value: Array) -> Array:
        log_jacobian: Array = 0.0
        event_dim = self.event_dim
        for part in reversed(self.transforms):
            source = part.inv(value)
            terms = part.log_abs_det_jacobian(source, value)
            log_jacobian = log_jacobian + sum_last_axes(terms, event_dim - part.codomain.event_dim)
            value, event_dim = source, event_dim - part.codomain.event_dim + part.domain.event_dim
        log_prob = self.base_dist.log_prob(value)
        if isinstance(log_prob, np.ndarray | np.floating) and isinstance(value, np.ndarray | np.floating):
            # A support boundary may be the image of infinity, where the Jacobian is also infinite.
            log_jacobian = np.where(log_prob == -np.inf, 0.0, log_jacobian)
        return log_prob - log_jacobian

    def _is_increasing(self) -> bool:
        if not self._transform.sign:
            raise NotImplementedError("a distribution function needs transforms whose `sign` is known")
        return self._transform.sign > 0

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        source = self._transform.inv(value)
        return (
            self.base_dist.log_survival(source)
            if upper == self._is_increasing()
            else self.base_dist.log_cdf(source)
        )

    def _compute_quantile(self, q: Array) -> Array:
        return self._transform(self.base_dist.icdf(q if self._is_increasing() else 1 - q))

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self._transform(draw_broadcast_samples(self.base_dist, rng, shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        affine = [part for part in self.transforms if isinstance(part, AffineTransform)]
        if len(affine) < len(self.transforms):
            return super()._compute_moments()
        scale: Any = math.prod(part.scale for part in affine)
        return self._transform(self.base_dist.mean), np.square(scale) * self.base_dist.variance

    def _compute_decomposition(self) -> Decomposition | None:
        is_elementwise = all(x.domain.event_dim == x.codomain.event_dim == 0 for x in self.transforms)
        if not is_elementwise or (base := self.base_dist._get_decomposition()) is None:
            return None
        return base.map_parts(self._transform, TransformedDistribution(base.continuous, self.transforms))


class FoldedDistribution(Wrapper):
    """The absolute value of a draw from `base_dist`, which is scalar and continuous.

    Examples
    --------
    >>> from fastelbo import distributions as dist
    >>> float(FoldedDistribution(dist.Laplace()).log_prob(2.0).round(4))
    -2.0
    """

    support = constraints.positive
    _domain = constraints.nonnegative
    _is_defined_outside = True

    def __init__(self, base_dist: Distribution) -> None:
        super().__init__(base_dist)
        if base_dist.event_shape or base_dist.is_discrete:
            raise ModelError(f"only a continuous scalar distribution can be folded, but got {base_dist}")

    def _compute_log_density(self, value: Array) -> Array:
        base = strip_expansion(self.base_dist)
        if isinstance(base, LocationScale) and base.is_symmetric and is_same(base.loc, 0.0):
            return base.log_prob(value) + LOG_2
        return np.logaddexp(base.log_prob(value), base.log_prob(-value))

    def _compute_log_tail(self, value: Array, upper: bool) -> Array:
        base = strip_expansion(self.base_dist)
        return (
            np.logaddexp(base.log_survival(value), base.log_cdf(-value))
            if upper
            else base._compute_log_mass(-value, value)
        )

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return np.abs(draw_broadcast_samples(self.base_dist, rng, shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        base = strip_expansion(self.base_dist)
        if not isinstance(base, Normal):
            return super()._compute_moments()
        z = np.abs(base.loc) / base.scale
        excess = math.sqrt(2 / math.pi) * np.exp(-0.5 * np.square(z)) - 2 * z * special.ndtr(-z)
        return base.scale * (z + excess), np.square(base.scale) * (1 - excess * (2 * z + excess))

    def _compute_decomposition(self) -> Decomposition | None:
        base = self.base_dist._get_decomposition()
        return None if base is None else base.map_parts(np.abs, FoldedDistribution(base.continuous))
