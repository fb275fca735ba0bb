"""The semantics of numpy.ma for values that are computed from masked data and latents.

Masked elements are NaN in the graph, so one that reaches the density is reported. The mask itself is data,
and follows elementwise functions, indexing and reductions.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy import special

from fastelbo.errors import TracingError
from fastelbo.graph.node import broadcast
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.tracing.aliasing import link_result, make_copy
from fastelbo.graph.tracing.conversion import as_array, to_node
from fastelbo.graph.tracing.tracer import Tracer

# These NumPy functions drop the mask and read the values under it. Here they propagate NaN instead.
MASK_IGNORING_FUNCTIONS = frozenset(
    {
        *(np.append, np.column_stack, np.concatenate, np.hstack, np.stack, np.vstack, np.broadcast_to),
        *(np.convolve, np.copy, np.dot, np.einsum, np.inner, np.kron, np.outer, np.tensordot),
    }
)
_NAN_PROPAGATING = frozenset({np.matmul, np.where, special.logsumexp, special.softmax, special.log_softmax})
_SHAPE_QUERIES = frozenset({np.shape, np.ndim, np.size, np.result_type})
_ELEMENTWISE = frozenset({np.clip, np.round, np.around})
_REARRANGING = frozenset(
    {np.expand_dims, np.moveaxis, np.ravel, np.reshape, np.squeeze, np.swapaxes, np.transpose}
)
_REDUCTIONS = frozenset({np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min})
_INITIAL_VALUES = frozendict({np.max: -math.inf, np.min: math.inf})


def has_mask(x: Any) -> bool:
    if isinstance(x, Tracer):
        return x.memory.mask is not None
    return isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x)


def contains_mask(values: Iterable[Any]) -> bool:
    """Whether any value, or an item of a list or tuple among them, has a mask."""
    return any(any(map(has_mask, x)) if type(x) in (list, tuple) else has_mask(x) for x in values)


def _get_mask(x: Any) -> Any:
    return x.memory.mask if isinstance(x, Tracer) else np.ma.getmaskarray(x)


def _apply_mask(result: Any, mask: np.ndarray, keep_mask: bool = True) -> Any:
    if not mask.any():
        return make_copy(result)
    node = ew.where(np.array(mask, float), math.nan, to_node(result))
    masked = Tracer(broadcast(node, result.shape), result.dtype, is_operation=False)
    masked.memory.is_c_contiguous = False
    masked.memory.mask = np.broadcast_to(np.array(mask), result.shape) if keep_mask else None
    return masked


def propagate_mask(result: Any, operands: Sequence[Any], *, keep_mask: bool = True) -> Any:
    """Mask the result of an elementwise function wherever an operand is masked."""
    masks = np.broadcast_arrays(*(_get_mask(x) for x in operands if has_mask(x)))
    return _apply_mask(result, np.any(masks, axis=0), keep_mask)


def call_masked_function(
    call: Callable[..., Any], function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Call `call(args, kwargs)`, the implementation of `function`, on arguments that include a mask."""
    if function in _SHAPE_QUERIES:
        return call(args, kwargs)
    mask = _get_mask(args[0]) if has_mask(args[0]) else None
    unmasked = [as_array(x) if has_mask(x) else x for x in args]
    if function in _ELEMENTWISE:
        return propagate_mask(call(unmasked, kwargs), [*args, *kwargs.values()])
    if function in MASK_IGNORING_FUNCTIONS | _NAN_PROPAGATING:
        result = make_copy(call(unmasked, kwargs), is_c_contiguous=False)
        if function is np.where and mask is not None:  # a missing condition selects neither branch
            return _apply_mask(as_array(result) * 1.0, mask, keep_mask=False)
        return result
    if mask is not None and function in _REDUCTIONS and not kwargs.keys() & {"where", "initial"}:
        initial = {"initial": _INITIAL_VALUES[function]} if function in _INITIAL_VALUES else {}
        values = unmasked[0].astype(float) if initial else unmasked[0]
        result = call([values], kwargs | initial | {"where": ~mask})
        return _apply_mask(result, mask.all(kwargs.get("axis"), keepdims=kwargs.get("keepdims", False)))
    if mask is not None and function in _REARRANGING and kwargs.get("order", "C") in ("C", "F"):
        return link_result(function, name, args, kwargs, call(unmasked, kwargs))
    raise TracingError(
        f"{name} is not supported on a masked array together with a latent. Replace the masked entries "
        "of the data first, as with x.filled(np.nan) or x.filled(0)"
    )
