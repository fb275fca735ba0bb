"""Values of the code being emitted. Each Python operator on them appends one LLVM instruction.

Arithmetic here is exactly IEEE's: nothing is fused or reordered unless `multiply_add`, `fma` or
`polynomial` asks for it, so compensated sums survive the optimiser.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from llvmlite import ir

from fastelbo.compiler.cpu.processor import Processor

DOUBLE, INT64, INT32, BIT = ir.DoubleType(), ir.IntType(64), ir.IntType(32), ir.IntType(1)


class EmitContext(NamedTuple):
    """The builder that receives instructions, their lane count, and the target processor."""

    builder: ir.IRBuilder
    width: int
    processor: Processor


_emit_context: ContextVar[EmitContext] = ContextVar("emit_context")
get_context = _emit_context.get


@contextmanager
def use_context(builder: ir.IRBuilder, width: int, processor: Processor) -> Iterator[None]:
    token = _emit_context.set(EmitContext(builder, width, processor))
    try:
        yield
    finally:
        _emit_context.reset(token)


def make_vector_type(element: ir.Type, width: int) -> ir.Type:
    """One lane is a plain scalar, which leaves LLVM free to put a loop's rows in the lanes."""
    return element if width == 1 else ir.VectorType(element, width)


def call_function(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function."""
    builder = get_context().builder
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
    )
    return builder.call(function, arguments)


def shuffle_vectors(first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    order = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
    return get_context().builder.shuffle_vector(first, second, order)


def broadcast(scalar: ir.Value) -> ir.Value:
    builder, width, _ = get_context()
    if width == 1:
        return scalar
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    return shuffle_vectors(builder.insert_element(empty, scalar, INT32(0)), empty, [0] * width)


class Value:
    """An LLVM value. Python numbers stand for constants wherever one is expected."""

    element: ir.Type

    def __init__(self, llvm: ir.Value) -> None:
        self.llvm = llvm

    @classmethod
    def get_llvm_type(cls) -> ir.Type:
        return make_vector_type(cls.element, get_context().width)

    @classmethod
    def coerce(cls, value: Self | float) -> Self:
        if isinstance(value, cls):
            return value
        if isinstance(value, Value):
            raise TypeError(f"expected {cls.__name__}, got {type(value).__name__}")
        scalar, kind = cls.element(value), cls.get_llvm_type()
        return cls(scalar if kind == cls.element else ir.Constant(kind, [scalar] * kind.count))

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the kernel runs: use where, select_if_any or emit_if")


def _make_binary_operator(
    instruction: str, *, reflected: bool = False, flags: Sequence[str] = ()
) -> Callable[..., Any]:
    def emit_operation(self: Value, other: Any) -> Value:
        operands = self.llvm, self.coerce(other).llvm
        emit = getattr(get_context().builder, instruction)
        return type(self)(emit(*operands[:: -1 if reflected else 1], flags=flags))

    return emit_operation


def _make_comparison_operator(instruction: str, symbol: str) -> Callable[[Any, Any], Any]:
    def emit_operation(self: Value, other: Any) -> Mask:
        return Mask(getattr(get_context().builder, instruction)(symbol, self.llvm, self.coerce(other).llvm))

    return emit_operation


class Mask(Value):
    """The outcome of a comparison. Combine masks with ``&``, ``|``, ``^`` and ``~``."""

    element = BIT
    __and__, __or__, __xor__ = (
        _make_binary_operator("and_"),
        _make_binary_operator("or_"),
        _make_binary_operator("xor"),
    )

    def __invert__(self) -> Mask:
        return self ^ True

    def any(self) -> Condition:
        builder, width, _ = get_context()
        bits = builder.bitcast(self.llvm, ir.IntType(width))
        return Condition(builder.icmp_unsigned("!=", bits, bits.type(0)))


class Lanes(Value):
    """A float64 in each lane. As in NumPy, NaN fails every comparison but ``!=``."""

    element = DOUBLE
    __add__, __radd__ = _make_binary_operator("fadd"), _make_binary_operator("fadd", reflected=True)
    __sub__, __rsub__ = _make_binary_operator("fsub"), _make_binary_operator("fsub", reflected=True)
    __mul__, __rmul__ = _make_binary_operator("fmul"), _make_binary_operator("fmul", reflected=True)
    __truediv__, __rtruediv__ = _make_binary_operator("fdiv"), _make_binary_operator("fdiv", reflected=True)
    __lt__, __le__ = (
        _make_comparison_operator("fcmp_ordered", "<"),
        _make_comparison_operator("fcmp_ordered", "<="),
    )
    __gt__, __ge__ = (
        _make_comparison_operator("fcmp_ordered", ">"),
        _make_comparison_operator("fcmp_ordered", ">="),
    )
    __eq__, __ne__ = (
        _make_comparison_operator("fcmp_ordered", "=="),
        _make_comparison_operator("fcmp_unordered", "!="),
    )

    def __neg__(self) -> Lanes:
        return Lanes(get_context().builder.fneg(self.llvm))

    def __abs__(self) -> Lanes:
        return call_intrinsic("fabs", self)

    def to_bits(self) -> Bits:
        return Bits(get_context().builder.bitcast(self.llvm, Bits.get_llvm_type()))


class Bits(Value):
    """An unsigned 64-bit integer in each lane, for bit manipulation of floats."""

    element = INT64
    __add__, __sub__, __rsub__ = (
        _make_binary_operator("add"),
        _make_binary_operator("sub"),
        _make_binary_operator("sub", reflected=True),
    )
    __and__, __or__, __xor__ = (
        _make_binary_operator("and_"),
        _make_binary_operator("or_"),
        _make_binary_operator("xor"),
    )
    __lshift__, __rshift__ = _make_binary_operator("shl"), _make_binary_operator("lshr")
    __lt__, __ge__ = (
        _make_comparison_operator("icmp_unsigned", "<"),
        _make_comparison_operator("icmp_unsigned", ">="),
    )
    __eq__, __ne__ = (
        _make_comparison_operator("icmp_unsigned", "=="),
        _make_comparison_operator("icmp_unsigned", "!="),
    )

    def to_float(self) -> Lanes:
        return Lanes(get_context().builder.bitcast(self.llvm, Lanes.get_llvm_type()))


class Scalar(Value):
    """A value that all lanes share."""

    @classmethod
    def get_llvm_type(cls) -> ir.Type:
        return cls.element


class Condition(Scalar):
    """One truth value, which code can branch on."""

    element = BIT
    __and__, __or__ = _make_binary_operator("and_"), _make_binary_operator("or_")


class Index(Scalar):
    """One int64. Its remainder is Python's only on non-negative numbers."""

    element = INT64
    __add__ = __radd__ = _make_binary_operator("add", flags=["nsw"])
    __mul__ = __rmul__ = _make_binary_operator("mul", flags=["nsw"])
    __sub__, __rsub__ = (
        _make_binary_operator("sub", flags=["nsw"]),
        _make_binary_operator("sub", reflected=True, flags=["nsw"]),
    )
    __mod__ = _make_binary_operator("srem")

    def compare(self, symbol: str, other: Index | int) -> Condition:
        return Condition(get_context().builder.icmp_signed(symbol, self.llvm, self.coerce(other).llvm))

    def __lt__(self, other: Index | int) -> Condition:
        return self.compare("<", other)

    def __gt__(self, other: Index | int) -> Condition:
        return self.compare(">", other)

    def minimum(self, other: Index | int) -> Index:
        return Index(call_function("llvm.smin.i64", INT64, self.llvm, self.coerce(other).llvm))

    def maximum(self, other: Index | int) -> Index:
        return Index(call_function("llvm.smax.i64", INT64, self.llvm, self.coerce(other).llvm))

    def to_float(self) -> Lanes:
        return Lanes(broadcast(get_context().builder.sitofp(self.llvm, DOUBLE)))


Real = Lanes | float


def call_intrinsic(name: str, *arguments: Real) -> Lanes:
    """Apply one of LLVM's floating-point intrinsics, such as ``sqrt`` or ``floor``."""
    width = get_context().width
    suffix = "f64" if width == 1 else f"v{width}f64"
    return Lanes(
        call_function(
            f"llvm.{name}.{suffix}", Lanes.get_llvm_type(), *(Lanes.coerce(x).llvm for x in arguments)
        )
    )


def where(condition: Mask | Condition, then: Real, otherwise: Real) -> Lanes:
    return Lanes(
        get_context().builder.select(condition.llvm, Lanes.coerce(then).llvm, Lanes.coerce(otherwise).llvm)
    )


def copysign(magnitude: Real, sign: Real) -> Lanes:
    return call_intrinsic("copysign", magnitude, sign)


def clamp_min(x: Lanes, bound: Real) -> Lanes:
    """Raise x to the bound, in one instruction. A NaN in x stays."""
    return where(x < bound, bound, x)


def clamp_max(x: Lanes, bound: Real) -> Lanes:
    """Lower x to the bound, in one instruction. A NaN in x stays."""
    return where(x > bound, bound, x)


def multiply_add(a: Real, b: Real, c: Real) -> Lanes:
    """a * b + c, fused where the processor can."""
    return call_intrinsic("fmuladd", a, b, c)


def fma(a: Real, b: Real, c: Real) -> Lanes:
    """a * b + c with one rounding on every processor, for code that is wrong without that."""
    return call_intrinsic("fma", a, b, c)


def evaluate_polynomial(x: Lanes, coefficients: Sequence[Real]) -> Lanes:
    """Horner's rule, with the constant term first."""
    total = Lanes.coerce(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


def evaluate_paired_polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Horner's rule in x squared over pairs of terms: one more multiplication, and half the latency."""
    pairs = [evaluate_polynomial(x, coefficients[k : k + 2]) for k in range(0, len(coefficients), 2)]
    return evaluate_polynomial(x * x, pairs)
