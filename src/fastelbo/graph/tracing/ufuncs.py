"""NumPy's ufuncs on traced values."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.node import Node, add, constant, divide, get_constant_value, multiply, negative, subtract
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.conversion import as_operand
from fastelbo.graph.tracing.dtypes import cast_node, check_dtype, check_integer_range, round_to_dtype
from fastelbo.graph.tracing.tracer import FLOAT64, UFUNCS, Tracer, wrap_node

_SAME_NAME = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil cos cosh equal exp expm1 floor
    hypot less less_equal log log1p logaddexp maximum minimum not_equal power remainder rint sign sin
    sinh sqrt square tan tanh trunc
"""


def _to_boolean(x: Node) -> Node:
    return x if x.op in (ew.less, ew.less_equal, ew.equal, ew.not_equal) else ew.not_equal(x, 0)


def _logical_and(x: Node, y: Node) -> Node:
    return _to_boolean(x) * _to_boolean(y)


def _logical_or(x: Node, y: Node) -> Node:
    return ew.not_equal(_to_boolean(x) + _to_boolean(y), 0)


def _logical_xor(x: Node, y: Node) -> Node:
    return ew.not_equal(_to_boolean(x), _to_boolean(y))


def _logical_not(x: Node) -> Node:
    return ew.equal(x, 0)


def _floor_divide(x: Node, y: Node) -> Node:
    quotient = ew.rint((x - ew.remainder(x, y)) / y)
    # True division gives the sign of a zero result, and the infinity for a zero divisor.
    return ew.where(ew.equal(quotient, 0) + ew.equal(y, 0), ew.trunc(x / y), quotient)


UFUNCS.update({getattr(np, name): getattr(ew, name) for name in _SAME_NAME.split()})
UFUNCS.update(
    {
        np.add: add,
        np.subtract: subtract,
        np.multiply: multiply,
        np.divide: divide,
        np.negative: negative,
        np.positive: lambda x: x,
        np.conjugate: lambda x: x,
        np.fabs: ew.absolute,
        np.float_power: ew.power,
        np.reciprocal: lambda x: 1 / x,
        np.floor_divide: _floor_divide,
        np.fmod: lambda x, y: ew.sign(x) * ew.remainder(ew.absolute(x), ew.absolute(y)),
        np.fmax: lambda x, y: ew.where(ew.not_equal(y, y), x, ew.where(ew.less_equal(y, x), x, y)),
        np.fmin: lambda x, y: ew.where(ew.not_equal(y, y), x, ew.where(ew.less_equal(x, y), x, y)),
        np.copysign: lambda x, y: ew.where(ew.less(y + 1 / y, 0), -ew.absolute(x), ew.absolute(x)),
        np.heaviside: lambda x, at_zero: ew.where(x, 0.5 * (ew.sign(x) + 1), at_zero),
        np.exp2: lambda x: ew.power(2, x),
        np.log2: lambda x: ew.log(x) / math.log(2),
        np.logaddexp2: lambda x, y: ew.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
        np.log10: lambda x: ew.log(x) / math.log(10),
        np.deg2rad: lambda x: x * (math.pi / 180),
        np.radians: lambda x: x * (math.pi / 180),
        np.rad2deg: lambda x: x * (180 / math.pi),
        np.degrees: lambda x: x * (180 / math.pi),
        np.greater: lambda x, y: ew.less(y, x),
        np.greater_equal: lambda x, y: ew.less_equal(y, x),
        np.isnan: lambda x: ew.not_equal(x, x),
        np.isinf: lambda x: ew.equal(ew.absolute(x), math.inf),
        np.isfinite: lambda x: ew.less(ew.absolute(x), math.inf),
        np.logical_and: _logical_and,
        np.bitwise_and: _logical_and,
        np.logical_or: _logical_or,
        np.bitwise_or: _logical_or,
        np.logical_xor: _logical_xor,
        np.bitwise_xor: _logical_xor,
        np.logical_not: _logical_not,
        np.invert: _logical_not,
    }
)


# Integer results of these can leave the range of their dtype, and float32 results need rounding.
_OVERFLOWING = {
    np.add,
    np.subtract,
    np.multiply,
    np.negative,
    np.absolute,
    np.square,
    np.power,
    np.floor_divide,
}
_WEAK_TYPES = (int, float)  # Python's numbers adopt the dtype of the other operand
_GROWING = {np.multiply, np.square, np.power}
_EXACT = {np.negative, np.positive, np.absolute, np.fabs, np.sign, np.maximum, np.minimum, np.fmax, np.fmin}
_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
# The operands whose sign matters if they are zero. A node for an integer may hold -0.0.
_SIGNED_ZERO_OPERANDS: frozendict[Any, tuple[int, ...]] = frozendict(
    {np.divide: (1,), np.copysign: (1,), np.arctan2: (0, 1)}
)


@functools.cache
def _resolve_dtypes(
    ufunc: np.ufunc, types: tuple[Any, ...], dtype: Any, casting: Any
) -> tuple[np.dtype, ...]:
    """Return the dtypes of the inputs and the output of the loop that NumPy selects."""
    signature: dict[str, Any] = (
        {} if dtype is None else {"signature": (*[None] * len(types), check_dtype(dtype))}
    )
    try:
        dtypes = ufunc.resolve_dtypes((*types, None), casting=casting, **signature)
    except TypeError as error:
        dtypes, reason = None, error
    if ufunc.__name__.startswith(("bitwise", "invert")) and (dtypes is None or dtypes[-1].kind != "b"):
        raise TracingError("& | ^ and ~ need booleans. Put each comparison in brackets: (a > 0) & (b > 0)")
    if dtypes is None:
        raise TracingError(f"{ufunc.__name__}: {reason}")
    return tuple(map(check_dtype, dtypes))


def _apply_integer_ufunc(ufunc: np.ufunc, nodes: list[Node], dtype: np.dtype) -> Node:
    if dtype == np.uint64 and ufunc in (np.subtract, np.negative):
        raise TracingError(f"{ufunc.__name__} of uint64 may wrap around. Convert with .astype(int) first")
    last = get_constant_value(nodes[-1])
    if ufunc is np.power and last is not None and (last < 0).any():
        raise ModelError("integers to negative integer powers are not allowed. Write the base as a float")
    result = UFUNCS[ufunc](*nodes)
    if ufunc in (np.floor_divide, np.remainder, np.fmod) and (last is None or not last.all()):
        result = ew.where(nodes[1], result, 0)
    elif ufunc is np.reciprocal:
        result = ew.trunc(result)
    elif ufunc is np.power:  # a kernel's power is not exact
        result = ew.rint(result) if result.op is ew.power else result
    if ufunc in _GROWING and dtype.itemsize == 8:
        check_integer_range(result)
    return round_to_dtype(result, dtype) if ufunc in _OVERFLOWING else result


def _cast_operand(ufunc: np.ufunc, x: Any, dtype: np.dtype, index: int) -> Node:
    if type(x) is Tracer:
        node = x.node if x.memory.dtype is dtype else cast_node(x, dtype)
        is_sign_relevant = x.memory.dtype.kind == "i" and index in _SIGNED_ZERO_OPERANDS.get(ufunc, ())
        return ew.where(node, node, 0) if is_sign_relevant else node
    if type(x) not in _WEAK_TYPES:
        return cast_node(x, dtype)
    if dtype is FLOAT64 or (ufunc in _COMPARISONS and dtype.kind in "iu"):  # the latter may be out of range
        return constant(float(x))
    return cast_node(np.asarray(x, dtype), dtype)


def apply_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any = None, casting: Any = "same_kind") -> Any:
    """Compute an elementwise ufunc with NumPy's rules for promotion, rounding and overflow."""
    if ufunc not in UFUNCS:
        raise make_unsupported_error(ufunc.__name__)
    operands = [x if type(x) in _WEAK_TYPES else as_operand(x) for x in inputs]
    if Tracer not in map(type, operands):  # only `out` or `where` is traced
        return ufunc(*operands, dtype=dtype, casting=casting)
    types: Any = tuple([type(x) if type(x) in _WEAK_TYPES else x.dtype for x in operands])
    *loop_dtypes, result_dtype = _resolve_dtypes(ufunc, types, dtype, casting)
    nodes = [_cast_operand(ufunc, x, loop_dtypes[index], index) for index, x in enumerate(operands)]
    if result_dtype.kind in "iu":
        result = _apply_integer_ufunc(ufunc, nodes, result_dtype)
    else:
        result = UFUNCS[np.logical_or if ufunc is np.add and result_dtype.kind == "b" else ufunc](*nodes)
        result = (
            result if result_dtype is FLOAT64 or ufunc in _EXACT else round_to_dtype(result, result_dtype)
        )
    return wrap_node(result, result_dtype)
