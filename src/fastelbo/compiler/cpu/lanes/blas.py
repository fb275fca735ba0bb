"""The call of BLAS from a kernel with one lane."""

import itertools

from llvmlite import ir

from fastelbo.compiler.cpu.lanes.memory import FloatPointer, LanePointer, Pointer, allocate_stack
from fastelbo.compiler.cpu.lanes.registry import OVERLOADS, Overload
from fastelbo.compiler.cpu.lanes.values import DOUBLE, INT32, Index, get_context


def _pass_by_reference(value: ir.Value) -> ir.Value:
    slot = allocate_stack(value.type)
    get_context().builder.store(value, slot)
    return slot


def _emit_dgemm(out: LanePointer, A: Pointer, B: Pointer, *integers: Index) -> None:
    """out = A @ B in C order, which to BLAS is the product of the transposes the other way round."""
    builder = get_context().builder
    address, *rest = integers
    transpose_a, transpose_b, rows, inner, columns = (builder.trunc(x.llvm, INT32) for x in rest)

    def select_by_reference(flag: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
        return _pass_by_reference(builder.select(builder.icmp_signed("!=", flag, INT32(0)), then, otherwise))

    transposed, not_transposed = (ir.IntType(8)(ord(letter)) for letter in "TN")
    arguments = [
        *(select_by_reference(flag, transposed, not_transposed) for flag in (transpose_b, transpose_a)),
        *map(_pass_by_reference, (columns, rows, inner, DOUBLE(1.0))),
        *(
            B.llvm,
            select_by_reference(transpose_b, inner, columns),
            A.llvm,
            select_by_reference(transpose_a, rows, inner),
        ),
        *(_pass_by_reference(DOUBLE(0.0)), out.llvm, _pass_by_reference(columns)),
    ]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address.llvm, kind.as_pointer()), arguments)


OVERLOADS["dgemm"] += [
    Overload([LanePointer, *factors, *[Index] * 6], type(None), _emit_dgemm)
    for factors in itertools.product((LanePointer, FloatPointer), repeat=2)
]
