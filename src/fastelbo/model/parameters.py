"""Turns a distribution with traced parameters into one with numbers."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastelbo.distributions import Distribution
from fastelbo.distributions.constraints import Constraint
from fastelbo.distributions.input_validation import DistributionValidation
from fastelbo.distributions.transforms import Transform
from fastelbo.graph.node import Node, Shape
from fastelbo.graph.tracing import Tracer
from fastelbo.model.capture.snapshots import map_parts


def map_tracers(transform: Callable[[Any], Any], value: Any, types: Any = Tracer) -> Any:
    if isinstance(value, types):
        return transform(value)
    if type(value) in (int, bool, float) or (type(value) is tuple and not value):
        return value
    if not isinstance(value, Distribution | Constraint | Transform):
        return map_parts(lambda part: map_tracers(transform, part, types), value)
    attributes = map_tracers(transform, vars(value), types)
    if attributes is vars(value):
        return value
    result = copy.copy(value)
    vars(result).update(attributes)
    return result


def list_traced_parameters(fn: Any) -> list[Node]:
    """List the traced values that a distribution holds, at any depth."""
    found: dict[Node, Tracer] = {}
    map_tracers(lambda x: found.setdefault(x.node, x), fn)
    return list(found)


def substitute_parameters(fn: Distribution, values: Mapping[Node, np.ndarray]) -> Distribution:
    """Copy a distribution with one draw's values in place of its traced ones."""
    return map_tracers(lambda x: np.asarray(values[x.node], x.kind), fn)


def can_stack(fn: DistributionValidation) -> bool:
    """Whether `stacked` applies: the class is built in, and declares every parameter that is traced."""
    parts = [part for part, _ in fn._list_components()]
    others = [x for name, x in vars(fn).items() if name not in fn.arg_constraints and not _is_among(x, parts)]
    is_built_in = type(fn).__module__.startswith("fastelbo.")
    return is_built_in and not list_traced_parameters(others) and all(map(can_stack, parts))


def _is_among(value: Any, parts: Sequence[DistributionValidation]) -> bool:
    return any(value is part for part in parts)


def stack_parameters[Part: DistributionValidation](
    fn: Part, values: Mapping[Node, np.ndarray], draw_count: int, rank: int = 0
) -> Part:
    """Copy a distribution with the values of many draws, along a new first axis of its batch.

    At least `rank` batch axes follow that one, so that it aligns across the components of a distribution.
    """

    def prepend_draw_axis(shape: Shape, ndim: int) -> Shape:
        return (draw_count, *[1] * (ndim - len(shape)), *shape)

    rank, result = max(rank, len(fn.batch_shape)), copy.copy(fn)
    result.batch_shape = prepend_draw_axis(fn.batch_shape, rank)
    parts = {
        id(part): stack_parameters(part, values, draw_count, rank + extra)
        for part, extra in fn._list_components()
    }
    for name, value in vars(fn).items():
        if isinstance(value, Tracer):
            shape = prepend_draw_axis(value.shape, rank + fn.arg_constraints[name].event_dim)
            setattr(result, name, np.asarray(values[value.node], value.kind).reshape(shape))
        elif id(value) in parts:
            setattr(result, name, parts[id(value)])
    return result
