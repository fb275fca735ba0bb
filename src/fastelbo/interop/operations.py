"""Helpers shared by the JAX and PyTensor translators. Each function accepts arrays or Tracers."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastelbo.errors import LimitError, ModelError
from fastelbo.graph.discrete.labels import make_label
from fastelbo.graph.node import Shape, constant, placeholder
from fastelbo.graph.tracing import Tracer
from fastelbo.graph.tracing.dtypes import MAX_EXACT_INTEGER, cast_to_kind
from fastelbo.graph.tracing.indexing import getitem
from fastelbo.graph.tracing.tracer import wrap_node


class UntranslatedError(ModelError):
    """An operation has no translation, or none that agrees with its library."""

    def __init__(self, operation: str, problem: str = "has no translation") -> None:
        self.operation, self.reason = operation, f"{operation} {problem}"
        super().__init__(self.reason)


class Step(NamedTuple):
    """One operation of a foreign graph: `compute` maps the values of `inputs` to those of `outputs`."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    compute: Callable[..., Sequence[Any]]


def translate_variables(
    requested: Iterable[Hashable], known: dict[Any, Any], make_step: Callable[[Any], Step]
) -> list[Any]:
    """Translate only the steps that `requested` depends on, and cache their results in `known`."""
    requested = list(requested)
    stack: list[tuple[Any, Step | None]] = [(variable, None) for variable in reversed(requested)]
    while stack:
        variable, step = stack.pop()
        if variable in known:
            continue
        if step is None:
            step = make_step(variable)
            stack += [(variable, step), *((x, None) for x in reversed(step.inputs))]
            continue
        results = step.compute(*(known[x] for x in step.inputs))
        for output, result in zip(step.outputs, results, strict=True):
            known.setdefault(output, result)
    return [known[variable] for variable in requested]


def apply_rule(name: str, rule: Callable[[], Any], operands: Sequence[Any]) -> Any:
    """Run the `rule` for the operation `name`, and raise `UntranslatedError` if it rejects `operands`."""
    if not has_tracer(operands) and any(map(_has_large_integers, operands)):
        raise UntranslatedError(f"{name} on integers of magnitude 2**53 or more")
    try:
        return rule()
    except UntranslatedError, LimitError:
        raise
    except LookupError, NotImplementedError, TypeError, ValueError:
        raise UntranslatedError(f"this use of {name}") from None


def has_tracer(operands: Iterable[Any]) -> bool:
    return any(isinstance(x, Tracer) for x in operands)


def _has_large_integers(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu":
        return False
    return max(int(value.max(initial=0)), -int(value.min(initial=0))) >= MAX_EXACT_INTEGER


def cast_to_dtype(value: Any, dtype: Any) -> Any:
    """Round or wrap data to `dtype`, and store them in 64 bits. A Tracer takes only the kind of `dtype`."""
    if isinstance(value, Tracer):
        return value if value.dtype.kind == np.dtype(dtype).kind else cast_to_kind(value, dtype)
    return widen_dtype(np.asarray(value).astype(dtype, copy=False))


def make_latent_placeholder(name: str, shape: Shape) -> Any:
    """Make a latent's traced coordinates."""
    return wrap_node(constant(np.zeros(shape)) if 0 in shape else placeholder(name, shape))


def make_discrete_placeholder(name: str, shape: Shape) -> Tracer:
    """Make a discrete latent's traced value."""
    return Tracer(make_label(name, shape), int)


def widen_dtype(value: Any) -> Any:
    """Return data as an array, with floats and signed integers in 64 bits."""
    if isinstance(value, Tracer):
        return value
    array = np.asarray(value)
    return array.astype({"f": np.float64, "i": np.int64}.get(array.dtype.kind, array.dtype), copy=False)


def reshape_array(x: Any, shape: Sequence[int]) -> Any:
    """Reshape. Leading axes of length 1 are added by broadcasting, which is transparent to rewrites."""
    shape = tuple(shape)
    leading_count = next((k for k, n in enumerate(shape) if n != 1), len(shape))
    if x.shape == shape[len(shape) - x.ndim :] and x.ndim <= len(shape) and x.size:
        return np.broadcast_to(x, shape)
    return np.broadcast_to(np.reshape(x, shape[leading_count:]), shape)


def select_elements(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`np.where`, which adds no node if `condition` is data and equal in every element."""
    if isinstance(condition, Tracer) or (np.any(condition) and not np.all(condition)):
        return np.where(condition, if_true, if_false)
    shape = np.broadcast_shapes(*map(np.shape, (condition, if_true, if_false)))
    return np.broadcast_to(if_true if np.any(condition) else if_false, shape)


def pad_axis(x: Any, axis: int, before: int, after: int, interior: int = 0, fill_value: Any = 0) -> Any:
    """Insert `interior` elements between neighbours, and pad both ends. Negative widths crop."""

    def make_filler(length: int) -> Any:
        return np.broadcast_to(fill_value, (*x.shape[:axis], max(length, 0), *x.shape[axis + 1 :]))

    leading, length = (slice(None),) * axis, x.shape[axis]
    if interior and length > 1:
        indices = np.full((length - 1) * (interior + 1) + 1, length)
        indices[:: interior + 1] = np.arange(length)
        x = getitem(np.concatenate([x, make_filler(1)], axis), (*leading, indices))
    if max(before, after) > 0:
        x = np.concatenate([make_filler(before), x, make_filler(after)], axis)
    return x[(*leading, slice(max(-before, 0), x.shape[axis] + min(after, 0)))]


def get_attributes(module: Any, names: str) -> dict[str, Any]:
    """Look up the attributes of `module` that the space-separated `names` list."""
    return {name: getattr(module, name) for name in names.split()}


def softplus(x: Any) -> Any:
    return -special.log_expit(-x)
