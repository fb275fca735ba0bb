"""Operators, pointers and the functions of an instruction or two, as kernel source sees them."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

from fastelbo.compiler.cpu.lanes import memory, values
from fastelbo.compiler.cpu.lanes.memory import FloatPointer, IndexPointer, LanePointer
from fastelbo.compiler.cpu.lanes.registry import OVERLOADS, Overload, primitive
from fastelbo.compiler.cpu.lanes.values import (
    INT32,
    INT64,
    Index,
    Lanes,
    call_function,
    call_intrinsic,
    get_context,
)


def _define_overload(key: Hashable, parameters: list[Any], result: Any, emit: Callable[..., Any]) -> None:
    OVERLOADS[key].append(Overload(parameters, result, emit))


def _make_arithmetic_emitter(instruction: str, *flags: str) -> Callable[[Lanes, Lanes], Lanes]:
    return lambda a, b: Lanes(
        getattr(get_context().builder, instruction)(a.llvm, b.llvm, flags=("contract", *flags))
    )


def _make_indicator_emitter(compare: Callable[[Lanes, Lanes], Any]) -> Callable[[Lanes, Lanes], Lanes]:
    return lambda a, b: values.where(compare(a, b), 1.0, 0.0)


def _define_integers() -> None:
    pair = [Index, Index]
    for key in operator.add, operator.sub, operator.mul:
        _define_overload(key, pair, Index, key)
    _define_overload(min, pair, Index, Index.minimum)


def _define_pointers() -> None:
    for pointer, element in (LanePointer, Lanes), (FloatPointer, Lanes), (IndexPointer, Index):
        _define_overload(operator.add, [pointer, Index], pointer, operator.add)
        _define_overload(operator.getitem, [pointer, Index], element, operator.getitem)
    _define_overload(operator.setitem, [LanePointer, Index, Lanes], type(None), operator.setitem)
    _define_overload("local", [int], LanePointer, memory.allocate_local)
    _define_overload("scratch", [LanePointer], LanePointer, memory.mark_scratch)


def _define_floats() -> None:
    pair = [Lanes, Lanes]
    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        _define_overload(getattr(operator, name), pair, Lanes, _make_arithmetic_emitter(instruction))
    _define_overload(operator.neg, [Lanes], Lanes, operator.neg)
    for name, short in {"less": "lt", "less_equal": "le", "equal": "eq", "not_equal": "ne"}.items():
        _define_overload(name, pair, Lanes, _make_indicator_emitter(getattr(operator, short)))
    for name in "sqrt", "floor", "ceil", "rint", "trunc":
        _define_overload(name, [Lanes], Lanes, lambda x, name=name: call_intrinsic(name, x))
    _define_overload("absolute", [Lanes], Lanes, abs)


_define_integers()
_define_pointers()
_define_floats()


@primitive(operator.iadd)
def _accumulate(total: Lanes, term: Lanes) -> Lanes:
    # With one lane, LLVM may split a running sum in order to put rows in the lanes.
    flags = ["reassoc"] if get_context().width == 1 else []
    return _make_arithmetic_emitter("fadd", *flags)(total, term)


@primitive()
def to_float_pointer(address: Index) -> FloatPointer:
    return FloatPointer(get_context().builder.inttoptr(address.llvm, FloatPointer.element))


@primitive()
def to_index_pointer(address: Index) -> IndexPointer:
    return IndexPointer(get_context().builder.inttoptr(address.llvm, IndexPointer.element))


@primitive()
def where(condition: Lanes, then: Lanes, otherwise: Lanes) -> Lanes:
    return values.where(condition != 0.0, then, otherwise)


@primitive()
def sign(x: Lanes) -> Lanes:
    return values.where(x > 0.0, 1.0, values.where(x < 0.0, -1.0, abs(x)))


@primitive()
def maximum(a: Lanes, b: Lanes) -> Lanes:
    # The test for NaN folds away when b is a constant.
    return values.where(b != b, b, values.clamp_min(a, b))


@primitive()
def minimum(a: Lanes, b: Lanes) -> Lanes:
    return values.where(b != b, b, values.clamp_max(a, b))


@primitive()
def to_index(x: Lanes, size: Index) -> Index:
    """Lane 0 as an integer in [0, size - 1]. NaN gives 0."""
    builder, width, _ = get_context()
    first = x.llvm if width == 1 else builder.extract_element(x.llvm, INT32(0))
    return Index(call_function("llvm.fptosi.sat.i64.f64", INT64, first)).minimum(size - 1).maximum(0)
