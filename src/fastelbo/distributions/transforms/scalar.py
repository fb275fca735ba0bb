"""Transforms that act on each element by itself."""

from typing import Any

import numpy as np
from scipy import special

from fastelbo.distributions import constraints
from fastelbo.distributions.numerics import broadcast_result, log1mexp, softplus, to_real_array
from fastelbo.distributions.range_analysis import Array, infer_bounds, is_traced
from fastelbo.distributions.transforms.base import Transform
from fastelbo.distributions.validation import describe_first_violation
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape, get_broadcast_shape


class IdentityTransform(Transform):
    """y = x."""

    sign = 1

    def _forward(self, x: Array) -> Array:
        return x

    def _inverse(self, y: Array) -> Array:
        return y

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return np.zeros(x.shape)


class AbsTransform(Transform):
    """y = |x|, which has no inverse."""

    codomain = constraints.positive

    def _forward(self, x: Array) -> Array:
        return np.abs(x)


class ExpTransform(Transform):
    """y = exp(x)."""

    codomain = constraints.positive
    sign = 1

    def __init__(self, domain: constraints.Constraint = constraints.real) -> None:
        self._restrict_domain(domain)

    def compute_image(self, subset: constraints.Constraint) -> constraints.Constraint:
        is_ordered = subset is constraints.ordered_vector
        return constraints.positive_ordered_vector if is_ordered else super().compute_image(subset)

    def _forward(self, x: Array) -> Array:
        return np.exp(x)

    def _inverse(self, y: Array) -> Array:
        return np.log(y)

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return x


class SigmoidTransform(Transform):
    """y = 1 / (1 + exp(-x))."""

    codomain = constraints.unit_interval
    sign = 1

    def _forward(self, x: Array) -> Array:
        return special.expit(x)

    def _inverse(self, y: Array) -> Array:
        return np.log(y) - np.log1p(-y)

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return x - 2 * softplus(x)


class SoftplusTransform(Transform):
    """y = log(1 + exp(x))."""

    codomain = constraints.softplus_positive
    sign = 1

    def _forward(self, x: Array) -> Array:
        return softplus(x)

    def _inverse(self, y: Array) -> Array:
        return y + log1mexp(-y)

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return -softplus(-x)


class _Broadcasting(Transform):
    """A transform whose parameters, of shape `_shape`, broadcast against its input."""

    _shape: Shape

    def forward_shape(self, shape: Shape) -> Shape:
        return get_broadcast_shape(tuple(shape), self._shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.forward_shape(shape)

    def _validate_parameter(self, name: str, value: Any, nonzero: bool = False) -> Array:
        value = to_real_array(value)
        is_valid = constraints.real.check(value) & ((value != 0) | (not nonzero))
        if violation := describe_first_violation(is_valid, value, 0, None):
            requirement = "finite and not zero" if nonzero else "finite"
            raise ModelError(f"{type(self).__name__}'s {name} must be {requirement}, but is {violation}")
        return value


def _infer_sign(factor: Array) -> int:
    """As in NumPyro, a traced factor of unknown sign counts as positive."""
    low, high = infer_bounds(factor)
    return -1 if high <= 0 else 1 if low > 0 or is_traced(factor) else 0


class AffineTransform(_Broadcasting):
    """y = loc + scale * x."""

    def __init__(self, loc: Any, scale: Any, domain: constraints.Constraint = constraints.real) -> None:
        self.loc, self.scale = (
            self._validate_parameter("loc", loc),
            self._validate_parameter("scale", scale, nonzero=True),
        )
        self._shape, self.sign = (
            get_broadcast_shape(self.loc.shape, self.scale.shape),
            _infer_sign(self.scale),
        )
        self._restrict_domain(domain)

    def _forward(self, x: Array) -> Array:
        return self.loc + self.scale * x

    def _inverse(self, y: Array) -> Array:
        return (y - self.loc) / self.scale

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return broadcast_result(np.log(np.abs(self.scale)), self.forward_shape(x.shape))


class PowerTransform(_Broadcasting):
    """y = x ** exponent, for positive x."""

    domain = codomain = constraints.positive

    def __init__(self, exponent: Any) -> None:
        self.exponent = self._validate_parameter("exponent", exponent, nonzero=True)
        self._shape, self.sign = self.exponent.shape, _infer_sign(self.exponent)

    def compute_image(self, subset: constraints.Constraint) -> constraints.Constraint:
        return subset if subset is constraints.positive else super().compute_image(subset)

    def _forward(self, x: Array) -> Array:
        return x**self.exponent

    def _inverse(self, y: Array) -> Array:
        return y ** (1 / self.exponent)

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        return np.log(np.abs(self.exponent)) + (self.exponent - 1) * np.log(x)


class RangeTransform(_Broadcasting):
    """Onto a range: lower + exp(x), upper - exp(x), or lower + (upper - lower) * expit(x)."""

    def __init__(self, codomain: constraints.Range) -> None:
        self.codomain = codomain
        low, high = self._bounds = to_real_array(codomain.lower_bound), to_real_array(codomain.upper_bound)
        self._shape = get_broadcast_shape(low.shape, high.shape)
        if violation := describe_first_violation(low < high, low, 0, None):
            raise ModelError(f"the support {codomain} is empty: its lower bound is {violation}")
        # Arrays of bounds may be infinite in some elements only.
        above, below = (np.True_ if is_traced(bound) else np.isfinite(bound) for bound in self._bounds)
        self._cases = [above & below, above & ~below, ~above & below, ~above & ~below]

    def _apply_by_bounds(self, *formulas: Any) -> Array:
        """Select among `formulas` for two bounds, lower only, upper only and none; skip unused ones."""
        result = None
        for case, formula in zip(self._cases, formulas, strict=True):
            if case.any() or not case.size:
                result = formula() if result is None else np.where(case, formula(), result)
        return result

    def _forward(self, x: Array) -> Array:
        low, high = self._bounds
        y = self._apply_by_bounds(
            lambda: low + (high - low) * special.expit(x),
            lambda: low + np.exp(x),
            lambda: high - np.exp(x),
            lambda: x,
        )
        return self.codomain.certify(y) if is_traced(y) else np.clip(y, low, high)

    def _inverse(self, y: Array) -> Array:
        low, high = self._bounds
        return self._apply_by_bounds(
            lambda: np.log(y - low) - np.log(high - y),
            lambda: np.log(y - low),
            lambda: np.log(high - y),
            lambda: y,
        )

    def _compute_log_jacobian(self, x: Array, y: Array) -> Array:
        low, high = self._bounds
        terms = self._apply_by_bounds(
            lambda: x - 2 * softplus(x) + np.log(high - low), lambda: x, lambda: x, lambda: 0.0
        )
        return broadcast_result(terms, self.forward_shape(x.shape))
