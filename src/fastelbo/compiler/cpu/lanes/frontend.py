"""Numba's part: from a kernel's Python source to unoptimised LLVM code.

Kernels use only what `registry` lists, so they get private Numba contexts that know little else,
and three stages: bytecode analysis, type inference and lowering. That is several times faster
than `numba.njit`, and leaves the user's own Numba code untouched.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import (
    base,
    bytecode,
    callconv,
    compiler,
    datamodel,
    funcdesc,
    interpreter,
    lowering,
    types,
    typing,
)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel.models import PrimitiveModel
from numba.core.targetconfig import ConfigStack
from numba.core.typed_passes import type_inference_stage
from numba.core.typing.templates import AbstractTemplate, Signature, signature
from numba.cpython import builtins, numbers, tupleobj  # noqa: F401 (they register integers and tuples)

from fastelbo.compiler.cpu.lanes.memory import FloatPointer, IndexPointer, LanePointer, allocate_stack
from fastelbo.compiler.cpu.lanes.registry import OVERLOADS, Overload, primitive
from fastelbo.compiler.cpu.lanes.values import (
    INT32,
    INT64,
    Condition,
    Index,
    Lanes,
    Scalar,
    Value,
    get_context,
    use_context,
)
from fastelbo.compiler.cpu.processor import Processor


class Range(Scalar):
    """Three stack slots: the next index, the stop and the step."""

    element = INT64.as_pointer()


@primitive(range)
def _make_range(start: Index, stop: Index, step: Index) -> Range:
    builder, slots = get_context().builder, allocate_stack(INT64, 3)
    for position, index in enumerate((start, stop, step)):
        builder.store(index.llvm, builder.gep(slots, [INT32(position)]))
    return Range(slots)


@primitive(range)
def _make_unit_step_range(start: Index, stop: Index) -> Range:
    return _make_range(start, stop, Index.coerce(1))


@primitive(range)
def _make_range_from_zero(stop: Index) -> Range:
    return _make_unit_step_range(Index.coerce(0), stop)


class ValueType(types.Type):
    """The Numba type of one of the wrapper classes."""

    mutable = True  # or Numba lowers += as +

    def __init__(self, wrapper: type[Value]) -> None:
        super().__init__(wrapper.__name__)
        self.wrapper = wrapper


class RangeType(types.SimpleIteratorType):
    wrapper = Range


LANES, RANGE = ValueType(Lanes), RangeType("Range", types.int64)
NUMBA_TYPES: dict[Any, types.Type] = {
    **{wrapper: ValueType(wrapper) for wrapper in (LanePointer, FloatPointer, IndexPointer)},
    Lanes: LANES,
    Range: RANGE,
    Index: types.int64,
    Condition: types.boolean,
    type(None): types.none,
    tuple[Lanes, Lanes]: types.UniTuple(LANES, 2),
}
KERNEL_PARAMETERS = (LanePointer, LanePointer, LanePointer, LanePointer, IndexPointer)


def _is_compatible(parameter: Any, argument: types.Type) -> bool:
    if parameter is int:
        return isinstance(argument, types.IntegerLiteral)
    if isinstance(argument, types.Integer):
        return parameter in (Index, Lanes)
    return NUMBA_TYPES[parameter] == argument


@functools.cache
def _resolve_overload(key: Hashable, arguments: tuple[types.Type, ...]) -> tuple[Signature, Overload] | None:
    for overload in OVERLOADS[key]:
        if len(overload.parameters) == len(arguments) and all(
            map(_is_compatible, overload.parameters, arguments, strict=True)
        ):
            parameters = map(NUMBA_TYPES.get, overload.parameters, arguments, strict=True)
            return signature(NUMBA_TYPES[overload.result], *parameters), overload
    return None


class PrimitiveType(types.Function):
    """The Numba type of a name or operator in the registry."""

    def __init__(self, key: Hashable) -> None:
        super().__init__(type("Template", (AbstractTemplate,), {"key": key}))

    def get_call_type(self, context: Any, args: Sequence[types.Type], kws: Any) -> Signature | None:
        match = _resolve_overload(self.typing_key, tuple(args))
        return match[0] if match else None


_get_primitive_type = functools.cache(PrimitiveType)


class TypingContext(typing.BaseContext):
    def refresh(self) -> None:
        """Leave out Numba's own templates, whose loading imports most of Numba and SciPy."""

    def resolve_value_type(self, value: Any) -> types.Type:
        if isinstance(value, float):
            return LANES
        if isinstance(value, PrimitiveType):
            return value
        if callable(value) and value in OVERLOADS:
            return _get_primitive_type(value)
        return super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, args: Any, kws: Any) -> Signature | None:
        if function == "getiter" and args[0] == RANGE:
            return signature(RANGE, RANGE)
        if function == "iternext":
            return signature(types.Pair(types.int64, types.boolean), RANGE)
        if function == "static_getitem" and isinstance(args[0], types.BaseTuple):
            return signature(args[0][args[1]], *args)
        if function in OVERLOADS:
            function = _get_primitive_type(function)
        return function.get_call_type(self, args, kws) if isinstance(function, PrimitiveType) else None


class TargetContext(base.BaseContext):
    call_conv: Any = None  # a property of the base class

    def __init__(self, typing_context: TypingContext, width: int, processor: Processor) -> None:
        super().__init__(typing_context, "cpu")
        self.call_conv = callconv.MinimalCallConv(self)
        self.emitting = functools.partial(use_context, width=width, processor=processor)
        self.data_model_manager = datamodel.default_manager.copy()
        for kind in ValueType, RangeType:
            self.data_model_manager.register(kind, self._create_data_model)

    def codegen(self) -> None:
        """Machine code is `backend`'s job."""

    def get_abi_sizeof(self, kind: ir.Type) -> None:
        """Only debug information asks, and there is none."""

    def _create_data_model(self, manager: Any, kind: ValueType) -> PrimitiveModel:
        with self.emitting(None):
            return PrimitiveModel(manager, kind, kind.wrapper.get_llvm_type())

    def get_constant_generic(self, builder: ir.IRBuilder, kind: types.Type, value: Any) -> ir.Value:
        if kind != LANES:
            return super().get_constant_generic(builder, kind, value)
        with self.emitting(builder):
            return Lanes.coerce(value).llvm

    def cast(self, builder: ir.IRBuilder, value: ir.Value, source: types.Type, to: types.Type) -> ir.Value:
        if to != LANES or source == LANES:
            return super().cast(builder, value, source, to)
        with self.emitting(builder):
            return Index(value).to_float().llvm

    def get_function(self, function: Any, sig: Signature, _firstcall: bool = True) -> Callable[..., Any]:
        if isinstance(function, PrimitiveType):
            return functools.partial(self._emit_overload, function.typing_key, sig)
        if function == "getiter":
            return lambda builder, args: args[0]
        if function == "iternext":
            return functools.partial(self._advance_range, sig.return_type)
        return super().get_function(function, sig, _firstcall)

    def _emit_overload(
        self, key: Hashable, sig: Signature, builder: ir.IRBuilder, args: Any, *_: Any
    ) -> ir.Value:
        match = _resolve_overload(key, tuple(sig.args))
        assert match is not None
        operands = [
            kind.literal_value if wrapper is int else wrapper(value)
            for wrapper, kind, value in zip(match[1].parameters, sig.args, args, strict=True)
        ]
        with self.emitting(builder):
            result = match[1].emit(*operands)
        if isinstance(result, tuple):
            return self.make_tuple(builder, sig.return_type, [part.llvm for part in result])
        return self.get_dummy_value() if result is None else result.llvm

    def _advance_range(self, pair: types.Pair, builder: ir.IRBuilder, args: Any) -> ir.Value:
        index, stop, step = (builder.load(builder.gep(args[0], [INT32(k)])) for k in range(3))
        builder.store(builder.add(index, step, flags=["nsw"]), args[0])
        is_ascending = builder.icmp_signed(">", step, INT64(0))
        inside = builder.select(is_ascending, *(builder.icmp_signed(symbol, index, stop) for symbol in "<>"))
        result = self.make_helper(builder, pair)
        result.first, result.second = index, inside
        return result._getvalue()


class Library:
    """Replaces Numba's code library, which would optimise and load the module itself."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module

    def create_ir_module(self, name: str) -> ir.Module:
        return self.module

    def add_ir_module(self, module: ir.Module) -> None:
        """The caller already holds it."""


@functools.cache
def _get_target_context(width: int, processor: Processor) -> TargetContext:
    context = TargetContext(TypingContext(), width, processor)
    context.refresh()
    return context


def _define_kernel_function(source: str) -> Callable[..., None]:
    namespace: dict[str, Any] = {
        name: _get_primitive_type(name) for name in OVERLOADS if isinstance(name, str)
    }
    namespace |= {"__name__": "fastelbo_kernel", "inf": math.inf, "nan": math.nan}
    exec(compile(source, "<fastelbo kernel>", "exec"), namespace)
    return namespace["kernel"]


def _interpret_bytecode(function: Callable[..., None]) -> Any:
    """Numba's `run_frontend` without its analysis of lifetimes, which is quadratic and here of no use."""
    identity = bytecode.FunctionIdentity.from_function(function)
    return interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))


def lower_kernel(source: str) -> Callable[..., None]:
    """Add the function `kernel` of `source` to the current module, and return what emits a call to it."""
    builder, width, processor = get_context()
    parameters = tuple(NUMBA_TYPES[wrapper] for wrapper in KERNEL_PARAMETERS)
    with global_compiler_lock, ConfigStack().enter(compiler.Flags()):
        context = _get_target_context(width, processor)
        code = _interpret_bytecode(_define_kernel_function(source))
        typed = type_inference_stage(context.typing_context, context, code, parameters, types.none)
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code, typed.typemap, types.none, typed.calltypes, context.mangler, True, False, ()
        )
        library = Library(builder.module)
        with context.push_code_library(library):
            lowerer = lowering.Lower(context, library, description, code, metadata={})
            lowerer.lower()
    lowerer.function.linkage = "internal"
    return lambda *pointers: context.call_conv.call_function(
        builder, lowerer.function, types.none, parameters, [pointer.llvm for pointer in pointers]
    )
