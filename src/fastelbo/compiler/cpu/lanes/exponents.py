"""Decomposition of floats into mantissa and exponent, and its inverse.

AVX-512 has instructions for this that get every special value right. Other processors use integer
arithmetic on the bits, with no conversion between int64 and double, which AVX2 lacks.
"""

import math
from collections.abc import Sequence

from llvmlite import ir

from fastelbo.compiler.cpu.lanes.control import emit_if
from fastelbo.compiler.cpu.lanes.memory import Variable
from fastelbo.compiler.cpu.lanes.values import (
    DOUBLE,
    INT32,
    Bits,
    Lanes,
    call_function,
    get_context,
    multiply_add,
    shuffle_vectors,
    where,
)

# Adding this rounds a small number to an integer, which then stands in the sum's lowest bits.
ROUNDING_SHIFT = 1.5 * 2.0**52
_BIAS = 1023
_SMALLEST_NORMAL_BITS, _INFINITY_BITS, _THREE_QUARTERS_BITS = 1 << 52, 0x7FF << 52, 0x3FE8 << 48
_REGISTER = ir.VectorType(DOUBLE, 8)


def has_avx512() -> bool:
    """Whether the lanes fill whole AVX-512 registers."""
    return get_context().width >= 8 and get_context().processor.has_feature("avx512f")


def _apply_per_register(name: str, *operands: Lanes | Bits | ir.Constant) -> Lanes:
    """Apply an AVX-512 intrinsic to each register's worth of lanes."""

    def apply_to_register(lanes: range) -> ir.Value:
        parts = (
            x if isinstance(x, ir.Constant) else shuffle_vectors(x.llvm, x.llvm, lanes) for x in operands
        )
        return call_function(f"llvm.x86.avx512.{name}.pd.512", _REGISTER, *parts)

    low = apply_to_register(range(8))
    return Lanes(
        low if get_context().width == 8 else shuffle_vectors(low, apply_to_register(range(8, 16)), range(16))
    )


def _call_unmasked(name: str, *operands: Lanes | ir.Constant) -> Lanes:
    every_lane, current_rounding = ir.IntType(8)(-1), INT32(4)
    return _apply_per_register(f"mask.{name}", *operands, _REGISTER(None), every_lane, current_rounding)


def look_up_table(table: Sequence[float], index: Bits) -> Lanes:
    """``table[index % 16]``, from two registers. AVX-512 only."""
    return _apply_per_register("vpermi2var", _REGISTER(list(table[:8])), index, _REGISTER(list(table[8:])))


def compute_power_of_two(n: Lanes) -> Lanes:
    """2**n for whole n in [-1022, 1023]."""
    return ((n + (ROUNDING_SHIFT + _BIAS)).to_bits() << 52).to_float()


def ldexp(x: Lanes, n: Lanes) -> Lanes:
    """x * 2**n for whole n in [-2000, 2000]. AVX-512 takes any n, and rounds it down."""
    if has_avx512():
        return _call_unmasked("scalef", x, n)
    half = multiply_add(n, 0.5, ROUNDING_SHIFT) - ROUNDING_SHIFT
    return x * compute_power_of_two(half) * compute_power_of_two(n - half)


def split_float(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return m in [0.75, 1.5) and k with x = m * 2**k.

    k is -inf for zero, inf for inf, and NaN for NaN and negative numbers (when m may be NaN too).
    """
    if has_avx512():
        three_quarters_up, nan_if_negative = 0b0011, 0b1100
        mantissa = _call_unmasked("getmant", x, INT32(three_quarters_up | nan_if_negative))
        return mantissa, _call_unmasked("getexp", x) - _call_unmasked("getexp", mantissa)
    normal, offset = Variable(x), Variable(Lanes.coerce(2.0**52 + _BIAS))
    is_special = x.to_bits() - _SMALLEST_NORMAL_BITS >= _INFINITY_BITS - _SMALLEST_NORMAL_BITS
    with emit_if(is_special.any(), likely=False):
        subnormal = is_special & (x < 1.0)
        normal.value = where(subnormal, x * 2.0**54, x)
        finite = where(subnormal, offset.value + 54.0, offset.value)
        positive = where(x == math.inf, -math.inf, finite)
        offset.value = where(x > 0.0, positive, where(x == 0.0, math.inf, math.nan))
    bits = normal.value.to_bits()
    biased = (bits + ((_BIAS << 52) - _THREE_QUARTERS_BITS)) >> 52
    mantissa = (bits - (biased << 52) + (_BIAS << 52)).to_float()
    return mantissa, (biased | Lanes.coerce(2.0**52).to_bits()).to_float() - offset.value
