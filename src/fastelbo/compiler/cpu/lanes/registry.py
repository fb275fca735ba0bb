"""The table of everything that kernel source may call, and the decorators that fill it.

A function's annotations are its signature in kernel source.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, get_type_hints

from llvmlite import ir

from fastelbo.compiler.cpu.lanes.values import Lanes, Real, Value, call_function, get_context


class Overload(NamedTuple):
    parameters: Sequence[Any]
    result: Any
    emit: Callable[..., Any]

    @classmethod
    def from_function(cls, emit: Callable[..., Any]) -> Overload:
        hints = get_type_hints(emit)
        result = hints.pop("return")
        return cls(tuple(hints.values()), result, emit)


# Keys are names, builtins or functions of `operator`. The first overload that fits a call is used.
OVERLOADS: dict[Hashable, list[Overload]] = defaultdict(list)
LANE_FUNCTIONS: dict[str, Overload] = {}
ROUTINES: dict[str, Overload] = {}


def primitive[F: Callable[..., Any]](*keys: Hashable) -> Callable[[F], F]:
    """Emit the function in place at each use, under these keys or else its own name."""

    def register_overload(emit: F) -> F:
        for key in keys or [emit.__name__]:
            OVERLOADS[key].append(Overload.from_function(emit))
        return emit

    return register_overload


def format_symbol(name: str, width: int) -> str:
    return f"fastelbo.{name}.{width}"


def lane_function(formula: Callable[..., Lanes]) -> Callable[..., Lanes]:
    """Make a pure function from `Lanes` to `Lanes` callable from kernels and from other formulas.

    It is emitted once for each kernel that uses it, and inlined after the kernel's loops are
    optimised. A name with a leading underscore is for other formulas only.
    """
    name = formula.__name__
    if name in LANE_FUNCTIONS:
        raise ValueError(f"there is already a lane function named {name}")
    LANE_FUNCTIONS[name] = definition = Overload.from_function(formula)

    @functools.wraps(formula)
    def emit_call(*arguments: Real) -> Lanes:
        operands = (Lanes.coerce(argument).llvm for argument in arguments)
        return Lanes(
            call_function(format_symbol(name, get_context().width), Lanes.get_llvm_type(), *operands)
        )

    if not name.startswith("_"):
        OVERLOADS[name].append(definition._replace(emit=emit_call))
    return emit_call


def routine[F: Callable[..., Any]](body: F) -> F:
    """Make a procedure on pointers callable from kernels. It is compiled and cached on its own."""
    name = body.__name__
    ROUTINES[name] = definition = Overload.from_function(body)

    def emit_call(*arguments: Value) -> None:
        call_function(
            format_symbol(name, get_context().width),
            ir.VoidType(),
            *(argument.llvm for argument in arguments),
        )

    OVERLOADS[name].append(definition._replace(emit=emit_call))
    return body
