"""The base class of transforms, and the ways to combine them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.constraints import Constraint
from fastelbo.distributions.numerics import sum_last_axes, to_real_array
from fastelbo.distributions.range_analysis import Array
from fastelbo.graph.node import Shape


class Transform:
    """A map from `domain` to `codomain`.

    A subclass writes `__call__`, `_inverse` and `log_abs_det_jacobian`, as in NumPyro.
    """

    domain: Any = constraints.real
    codomain: Any = constraints.real
    # For a map of scalars: 1 if it increases, -1 if it decreases, and 0 if that is not known.
    sign: int = 0

    def __call__(self, x: Any) -> Array:
        with np.errstate(all="ignore"):
            return self._forward(to_real_array(x))

    def _forward(self, x: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")

    def _inverse(self, y: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} has no inverse")

    @property
    def inv(self) -> Transform:
        """The inverse transform."""
        return _Inverse(self)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        """Return log |dy/dx| for each event, where `y` is the transform of `x`."""
        with np.errstate(all="ignore"):
            return self._compute_log_jacobian(to_real_array(x), to_real_array(y))

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        raise NotImplementedError(f"{type(self).__name__} has no Jacobian")

    def forward_shape(self, shape: Shape) -> Shape:
        """Return the shape of the output from that of the input."""
        return tuple(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        """Return the shape of the input from that of the output."""
        return tuple(shape)

    def compute_image(self, subset: Constraint) -> Constraint:
        """Return the set that a subset of the domain maps onto, or failing that the codomain."""
        domain, codomain = self.domain, self.codomain
        if isinstance(subset, constraints.independent) and domain.event_dim == 0:
            inner = self.compute_image(subset.base_constraint)
            return constraints.independent(inner, subset.reinterpreted_batch_ndims)
        if not self.sign or not isinstance(subset, constraints.Range):
            return codomain
        if not (subset.has_lower_bound or subset.has_upper_bound):
            return codomain
        limits = (codomain.lower_bound, codomain.upper_bound)[:: self.sign]
        ends = [
            (self(subset.lower_bound), subset.open_below) if subset.has_lower_bound else (limits[0], True),
            (self(subset.upper_bound), subset.open_above) if subset.has_upper_bound else (limits[1], True),
        ]
        (low, open_below), (high, open_above) = ends[:: self.sign]
        return constraints.Range(low, high, open_below, open_above)

    def _restrict_domain(self, domain: Constraint) -> None:
        """Restrict a map of scalars to a range."""
        if isinstance(domain, constraints.Range):
            self.domain, self.codomain = domain, self.compute_image(domain)


class _Inverse(Transform):
    def __init__(self, transform: Transform) -> None:
        self._transform = transform
        self.domain, self.codomain, self.sign = transform.codomain, transform.domain, transform.sign

    @property
    def inv(self) -> Transform:
        return self._transform

    def _forward(self, x: Array) -> Array:
        return self._transform._inverse(x)

    def _inverse(self, y: Array) -> Array:
        return self._transform(y)

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return -self._transform.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._transform.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._transform.forward_shape(shape)


def _widen_constraint(constraint: Constraint, event_dim: int) -> Constraint:
    extra = event_dim - constraint.event_dim
    return constraints.independent(constraint, extra) if extra > 0 else constraint


class ComposeTransform(Transform):
    """The transforms in `parts`, applied from first to last. `codomain` may name what they map onto."""

    def __init__(self, parts: Sequence[Transform], codomain: Constraint | None = None) -> None:
        self.parts, self._declared_codomain = list(parts), codomain
        if not self.parts or not all(isinstance(part, Transform) for part in self.parts):
            raise TypeError(f"expected one or more of fastelbo.distributions.transforms, but got {parts!r}")
        event_dim = gained = 0
        for part in self.parts:
            event_dim = max(event_dim, part.domain.event_dim - gained)
            gained += part.codomain.event_dim - part.domain.event_dim
        self.sign = int(np.prod([part.sign for part in self.parts]))
        self.domain = _widen_constraint(self.parts[0].domain, event_dim)
        self.codomain = codomain or self.compute_image(self.domain)

    def compute_image(self, subset: Constraint) -> Constraint:
        event_dim = max(subset.event_dim, self.domain.event_dim)
        for part in self.parts:
            subset = part.compute_image(subset)
            event_dim += part.codomain.event_dim - part.domain.event_dim
        return self._declared_codomain or _widen_constraint(subset, event_dim)

    def _forward(self, x: Array) -> Array:
        for part in self.parts:
            x = part(x)
        return self._declared_codomain.certify(x) if self._declared_codomain else x

    def _inverse(self, y: Array) -> Array:
        for part in reversed(self.parts):
            y = part.inv(y)
        return y

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        total, event_dim = 0.0, self.domain.event_dim
        for position, part in enumerate(self.parts, 1):
            image = y if position == len(self.parts) else part(x)
            total = total + sum_last_axes(
                part.log_abs_det_jacobian(x, image), event_dim - part.domain.event_dim
            )
            x, event_dim = image, event_dim + part.codomain.event_dim - part.domain.event_dim
        return total

    def forward_shape(self, shape: Shape) -> Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return shape


class IndependentTransform(Transform):
    """`base_transform`, with its Jacobian summed over `reinterpreted_batch_ndims` further axes."""

    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int) -> None:
        self.base_transform, self.reinterpreted_batch_ndims = base_transform, reinterpreted_batch_ndims
        self.domain = constraints.independent(base_transform.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(base_transform.codomain, reinterpreted_batch_ndims)

    def _forward(self, x: Array) -> Array:
        return self.base_transform(x)

    def _inverse(self, y: Array) -> Array:
        return self.base_transform.inv(y)

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return sum_last_axes(self.base_transform.log_abs_det_jacobian(x, y), self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.base_transform.inverse_shape(shape)
