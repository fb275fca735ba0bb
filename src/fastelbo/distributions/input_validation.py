"""The first layer of `Distribution`: its parameters and shapes, and the checks on its input."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.constraints import Constraint
from fastelbo.distributions.numerics import (
    append_unit_axes,
    get_last_axes,
    to_real_array,
)
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.distributions.validation import describe_first_violation, describe_requirement, parse_shape
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape, get_broadcast_shape

_in_call: ContextVar[bool] = ContextVar("in_call", default=False)


class DistributionValidation:
    """Parameters that `arg_constraints` describes, and values that `support` does."""

    batch_shape: Shape = ()
    event_shape: Shape = ()
    arg_constraints: Any = {}
    support: Any = constraints.real

    def _set_parameters(self, **parameters: Any) -> None:
        """Store the parameters as arrays, and broadcast their shapes into `batch_shape`."""
        owner, shapes = type(self).__name__, {}
        for name, value in parameters.items():
            try:
                setattr(self, name, to_real_array(value))
            except ModelError as error:
                raise ModelError(f"{owner}'s {name.lstrip('_')}: {error}") from None
        for name, constraint in self.arg_constraints.items():
            shape, name = getattr(self, name).shape, name.lstrip("_")
            batch, event = shape[: len(shape) - constraint.event_dim], shape[::-1][: constraint.event_dim]
            is_non_square = len(set(event)) > 1 and not isinstance(constraint, constraints.independent)
            if len(event) < constraint.event_dim or 0 in event or is_non_square:
                matrix = "a square matrix" if is_non_square else "a matrix"
                kind = "a vector" if constraint.event_dim == 1 else matrix
                raise ModelError(f"{owner}'s {name} must be {kind} or a batch of them, but has shape {shape}")
            shapes[f"{name} of shape {shape}"] = batch
        shapes.update({f"a batch of shape {self.batch_shape}": self.batch_shape} if self.batch_shape else {})
        try:
            self.batch_shape = get_broadcast_shape(*shapes.values())
        except ModelError:
            raise ModelError(f"{owner} cannot broadcast {' with '.join(shapes)}") from None

    @derived_property
    def event_dim(self) -> int:
        return len(self.event_shape)

    @derived_property
    def is_discrete(self) -> bool:
        return bool(self.support.is_discrete)

    def shape(self, sample_shape: Any = ()) -> Shape:
        """Return the shape of `sample(sample_shape)`."""
        return parse_shape(sample_shape, "sample_shape") + self.batch_shape + self.event_shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={self.batch_shape}, event_shape={self.event_shape})"

    def check_parameters(self, mask: Array | None = None) -> None:
        """Raise `ModelError` for a parameter out of range. Traced and masked entries are skipped."""
        for name, value, constraint in self._list_concrete_parameters():
            if violation := describe_first_violation(
                constraint.check(value), value, constraint.event_dim, mask
            ):
                owner, name = type(self).__name__, name.lstrip("_")
                raise ModelError(
                    f"{owner}'s {name} must be {describe_requirement(constraint)}, but is {violation}"
                )
        for part, extra_axes in self._list_components():
            part.check_parameters(None if mask is None else append_unit_axes(mask, extra_axes))

    def _list_concrete_parameters(self) -> Iterable[tuple[str, np.ndarray, Constraint]]:
        for name, constraint in self.arg_constraints.items():
            if not is_traced(value := to_real_array(getattr(self, name))):
                yield name, value, constraint.drop_traced_bounds()

    def _list_components(self) -> Iterable[tuple[DistributionValidation, int]]:
        """List the nested distributions, each with its number of additional batch axes."""
        return ()

    @derived_property
    def _has_point_mass(self) -> bool:
        """Whether the support is continuous, but single values have positive probability."""
        return bool(self._wraps_point_mass)

    @derived_property
    def _wraps_point_mass(self) -> bool:
        return any(component._has_point_mass for component, _ in self._list_components())

    def _check_unobserved(self, mask: Array | None) -> None:
        """Raise `ModelError` if `log_prob` is only a likelihood for a batch entry where `mask` is true."""
        for component, extra_axes in self._list_components():
            component._check_unobserved(None if mask is None else append_unit_axes(mask, extra_axes))

    def _sanitise_masked_parameters(self, mask: Array) -> Self:
        """Return a copy in which parameters used only by masked entries have valid values.

        Elementwise gradients skip masked entries, but a matrix product would propagate their NaN.
        """
        copied = copy.copy(self)
        for name, constraint in self.arg_constraints.items() if self.event_shape else ():
            value = to_real_array(getattr(self, name))
            if batch := value.shape[: value.ndim - constraint.event_dim]:
                shape = get_broadcast_shape(batch, np.shape(mask))
                shared = tuple(
                    axis for axis in get_last_axes(len(shape)) if -axis > len(batch) or batch[axis] == 1
                )
                is_used = np.any(np.broadcast_to(mask, shape), axis=shared, keepdims=True).reshape(batch)
                setattr(copied, name, constraint.keep_or_replace(is_used, value))
        return copied

    def check_observed(self, value: Any, mask: Array | None = None) -> None:
        """Raise `ModelError` for an impossible observation. Traced and masked entries are skipped."""
        value = self._parse_value(value)
        if not is_traced(value):
            self._check_not_nan(value, mask)
            self._check_support(value, mask)

    @contextlib.contextmanager
    def _validate_call(self, value: Array | None = None) -> Iterator[None]:
        """Check the input of a public call, and silence NumPy's warnings during it.

        Only the outermost call validates, because nested calls do not receive the mask.
        """
        is_outermost, token = not _in_call.get(), _in_call.set(True)
        try:
            with np.errstate(all="ignore"):
                if is_outermost:
                    self.check_parameters()
                    if isinstance(value, np.ndarray):
                        self._check_not_nan(value, None)
                yield
        finally:
            _in_call.reset(token)

    def _parse_value(self, value: Any) -> Array:
        value = to_real_array(value)
        batch = value.shape[: value.ndim - self.event_dim]
        fits = all(m == n or 1 in (m, n) for m, n in zip(batch[::-1], self.batch_shape[::-1], strict=False))
        if not fits or value.shape[len(batch) :] != self.event_shape:
            raise ModelError(f"a value of shape {value.shape} does not fit {self}")
        return value

    def _check_not_nan(self, value: np.ndarray, mask: Array | None) -> None:
        is_number = ~np.isnan(value).any(axis=get_last_axes(self.event_dim))
        if violation := describe_first_violation(is_number, value, self.event_dim, mask):
            raise ModelError(f"the value is {violation}. Mark missing values with .mask() or numpy.ma")

    def _check_support(self, value: np.ndarray, mask: Array | None) -> None:
        domain, owner = self._domain.drop_traced_bounds(), type(self).__name__
        if violation := describe_first_violation(domain.check(value), value, domain.event_dim, mask):
            raise ModelError(f"the value {violation} is outside the support of {owner}, {self._domain}")
        if violation := describe_first_violation(~self._is_singular(value), value, self.event_dim, mask):
            raise ModelError(
                f"the value {violation} is on the edge of the support of {owner}, {self.support}, "
                "where the density is zero or infinite"
            )

    @derived_property
    def _domain(self) -> Constraint:
        """The support, including any boundary on which the density formula is valid."""
        return self.support

    def _is_singular(self, value: np.ndarray) -> Array:
        """Return where `value` is on a boundary at which the log density is not finite."""
        return np.False_
