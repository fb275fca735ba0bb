"""NumPy's dtypes on nodes, which are always float64.

A narrower type is emulated by rounding or wrapping around after each operation. A float32 value is thus
piecewise constant in the latents: a float64 function of them is never rounded.
"""

import functools
import math
import weakref
from typing import Any

import numpy as np

from fastelbo.errors import TracingError
from fastelbo.graph.node import Elementwise, Node, constant, get_constant_value
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.streams import Source, evaluate_stream_reductions, find_streams, get_stream_node
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.conversion import as_operand, to_node
from fastelbo.graph.tracing.tracer import FLOAT64, Tracer, wrap_node
lazy from fastelbo.graph.tracing import data

# float64 represents every integer below this magnitude.
MAX_EXACT_INTEGER = 2**53

_has_large_integers: weakref.WeakKeyDictionary[Source, bool] = weakref.WeakKeyDictionary()


def _expand_float32_rounding(x: Node) -> Node:
    """Veltkamp's splitting. The product is exact, so a fused multiply-add changes nothing."""
    limits = np.finfo(np.float32)
    scaled = x * 2.0**29 + x
    unit = float(limits.smallest_subnormal)
    rounded = ew.where(
        ew.less(ew.absolute(x), float(limits.tiny)), ew.rint(x / unit) * unit, scaled - (scaled - x)
    )
    return ew.where(ew.less_equal(2.0**128 - 2.0**103, ew.absolute(x)), x * math.inf, rounded)


_round_to_float32 = Elementwise(
    "round_to_float32", lambda x: x.astype(np.float32), None, expand=_expand_float32_rounding
)


def _make_precision_error() -> TracingError:
    return TracingError(
        "integers of magnitude 2**53 or more cannot be traced exactly. Subtract an offset from the data "
        "first, or convert them with .astype(float)"
    )


def round_to_dtype(node: Node, dtype: np.dtype) -> Node:
    """Round a result to float32, or wrap an integer result around, as storing it in `dtype` would."""
    if dtype.itemsize >= 8 or dtype.kind == "b":
        return node
    if (value := get_constant_value(node)) is not None:
        return constant((value if dtype.kind == "f" else value.astype(np.int64)).astype(dtype))
    if dtype == np.float32:
        return _round_to_float32(node)
    if dtype.kind == "f":
        raise TracingError(
            "this result has dtype float16, which cannot be traced. NumPy uses it for functions such as "
            "np.exp of booleans and 8-bit integers. Convert the operand with .astype(float)"
        )
    lowest = np.iinfo(dtype).min
    wrapped = ew.remainder(node - lowest, 2.0 ** (8 * dtype.itemsize)) + lowest
    return ew.where(ew.less(ew.absolute(node), MAX_EXACT_INTEGER), wrapped, math.nan)


def cast_node(x: Any, dtype: np.dtype) -> Node:
    """Return the node of `x.astype(dtype)`, for a result of `as_operand`."""
    if not isinstance(x, Tracer):
        if (
            dtype.kind in "iu"
            and x.itemsize == 8
            and x.size
            and max(x.max(), -float(x.min())) >= MAX_EXACT_INTEGER
        ):
            raise _make_precision_error()
        return to_node(x if dtype is FLOAT64 else x.astype(dtype, copy=False))
    node = x.node
    if x.dtype == dtype or np.can_cast(x.dtype, dtype):
        return node
    if dtype.kind == "b":
        return ew.not_equal(node, 0)
    if dtype == np.uint64 and node.varies:
        raise make_unsupported_error("a conversion to uint64")
    if dtype.kind == "f" and x.dtype == np.float64 and node.varies:
        raise TracingError(
            f"a value that depends on a latent cannot be rounded to {dtype}. Use dtype=float, or convert the "
            "array that stores it with .astype(float)"
        )
    return round_to_dtype(ew.trunc(node) if x.kind is float and dtype.kind != "f" else node, dtype)


def check_dtype(dtype: Any) -> np.dtype:
    """Return `dtype` in native byte order, or raise if it is not real."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "fiub":
        raise make_unsupported_error(f"the type {dtype}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def cast_array(x: Any, dtype: Any) -> Any:
    """Return `x.astype(dtype)`, or `x` itself if `dtype` is None or already its own."""
    x = as_operand(x)
    if dtype is None or x.dtype == (dtype := check_dtype(dtype)):
        return x
    return wrap_node(cast_node(x, dtype), dtype) if isinstance(x, Tracer) else x.astype(dtype)


def cast_for_storage(value: Any, dtype: np.dtype) -> Any:
    """Cast a value that is assigned to an array of `dtype`."""
    if type(value) in (int, float):
        return np.asarray(value, dtype)  # raises for an integer out of range
    is_masked = value.memory.mask is not None if isinstance(value, Tracer) else np.ma.is_masked(value)
    if is_masked and dtype.kind != "f":
        raise TracingError(f"masked entries cannot be stored in an array of {dtype}. Call .filled() first")
    return cast_array(value, dtype)


def needs_float64(value: Any, dtype: np.dtype) -> bool:
    """Whether storing `value` as `dtype` would round a function of the latents to float32."""
    return dtype == np.float32 and isinstance(value, Tracer) and value.dtype == FLOAT64 and value.node.varies


def cast_to_kind(x: Any, dtype: Any) -> Any:
    """Convert to float64, int64 or bool, whichever has the kind of `dtype`."""
    return cast_array(x, {"f": float, "b": bool}.get(check_dtype(dtype).kind, int))


def wrap_total(node: Node, dtype: np.dtype) -> Any:
    """Wrap a sum or product that NumPy accumulates in `dtype`."""
    node = node if node.varies else evaluate_stream_reductions(node)
    return wrap_node(ew.not_equal(node, 0) if dtype.kind == "b" else round_to_dtype(node, dtype), dtype)


def promote_operands(*values: Any) -> tuple[list[Node], np.dtype]:
    """Return the nodes of `values` cast to their common dtype, and that dtype."""
    operands = [as_operand(x) for x in values]
    dtype = np.result_type(
        *(
            x if type(x) in (int, float) else operand.dtype
            for x, operand in zip(values, operands, strict=True)
        )
    )
    return [cast_node(x, dtype) for x in operands], dtype


@functools.cache
def get_accumulator_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of a sum or product of elements of `dtype`."""
    return np.zeros(0, dtype).sum().dtype


def has_large_streamed_integers(node: Node) -> bool:
    """Whether a function of streamed data reaches `MAX_EXACT_INTEGER`. This takes one pass over the rows."""
    if node.varies or not find_streams([node]):
        return False
    largest = np.max(Tracer(ew.absolute(node)))
    return not isinstance(largest, Tracer) and bool(largest >= MAX_EXACT_INTEGER)


def check_integer_range(node: Node) -> None:
    if has_large_streamed_integers(node):
        raise _make_precision_error()


def make_stream_tracer(source: Source) -> Any:
    """Return the array that a model function sees for a memory map or a Dask array.

    Integers that float64 cannot represent are loaded into memory instead, where NumPy computes on them.
    """
    node, dtype = get_stream_node(source), check_dtype(source.array.dtype)
    if dtype.kind in "iu" and dtype.itemsize == 8:
        if source not in _has_large_integers:
            _has_large_integers[source] = has_large_streamed_integers(node)
        if _has_large_integers[source]:
            return np.array(source.array).view(data.DataArray)
    tracer = Tracer(node, dtype)
    tracer.memory.is_c_contiguous = (
        not isinstance(source.array, np.ndarray) or source.array.flags.c_contiguous
    )
    return tracer
