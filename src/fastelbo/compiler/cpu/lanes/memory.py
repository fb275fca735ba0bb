"""Pointers and stack storage in the code being emitted."""

from typing import Self

from llvmlite import ir

from fastelbo.compiler.cpu.lanes.values import (
    DOUBLE,
    INT32,
    INT64,
    Bits,
    Index,
    Lanes,
    Mask,
    Real,
    Scalar,
    Value,
    broadcast,
    call_function,
    get_context,
    shuffle_vectors,
)


def _get_alignment() -> int:
    """Arrays of lanes start on a cache line, and no larger alignment is guaranteed."""
    return min(8 * get_context().width, 64)


def allocate_stack(kind: ir.Type, count: int = 1) -> ir.Value:
    """Reserve stack space in the function's entry block, from where LLVM promotes it to registers."""
    builder = get_context().builder
    entry = builder.function.entry_basic_block
    slot = ir.AllocaInstr(entry, kind, INT64(count), "")
    slot.align = 64
    entry.instructions.insert(0, slot)
    builder.position_at_end(builder.block)
    return slot


class Variable[V: Value]:
    """A value that loops and branches may change: read and assign ``.value``."""

    def __init__(self, initial: V) -> None:
        self._kind = type(initial)
        self._slot = allocate_stack(initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> V:
        return self._kind(get_context().builder.load(self._slot))

    @value.setter
    def value(self, new: V) -> None:
        get_context().builder.store(self._kind.coerce(new).llvm, self._slot)


class Pointer(Scalar):
    """An address. Adding an integer moves it by whole elements."""

    element = DOUBLE.as_pointer()

    def __add__(self, offset: Index | int) -> Self:
        return type(self)(get_context().builder.gep(self.llvm, [Index.coerce(offset).llvm]))

    def _read_constant(self, index: Index | int) -> ir.Value:
        builder = get_context().builder
        loaded = builder.load((self + index).llvm, align=8)
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded


class IndexPointer(Pointer):
    """Read-only int64 data."""

    element = INT64.as_pointer()

    def __getitem__(self, index: Index | int) -> Index:
        return Index(self._read_constant(index))


class FloatPointer(Pointer):
    """Read-only float64 data. An element is read into every lane."""

    def __getitem__(self, index: Index | int) -> Lanes:
        return Lanes(broadcast(self._read_constant(index)))

    def prefetch(self) -> None:
        """Prefetch this cache line. Any address is safe."""
        read, keep, data = INT32(0), INT32(3), INT32(1)
        call_function("llvm.prefetch.p0", ir.VoidType(), self.llvm, read, keep, data)


class LanePointer(Pointer):
    """Writable memory whose elements are whole vectors."""

    def __add__(self, offset: Index | int) -> Self:
        builder = get_context().builder
        moved = builder.gep(self._to_vector_pointer(), [Index.coerce(offset).llvm])
        return type(self)(builder.bitcast(moved, self.element))

    def __getitem__(self, index: Index | int) -> Lanes:
        return Lanes(get_context().builder.load((self + index)._to_vector_pointer(), align=_get_alignment()))

    def __setitem__(self, index: Index | int, value: Real) -> None:
        get_context().builder.store(
            Lanes.coerce(value).llvm, (self + index)._to_vector_pointer(), align=_get_alignment()
        )

    def _to_vector_pointer(self) -> ir.Value:
        return get_context().builder.bitcast(self.llvm, Lanes.get_llvm_type().as_pointer())


def allocate_local(size: int) -> LanePointer:
    """An uninitialised array of vectors on the stack."""
    return LanePointer(
        get_context().builder.bitcast(allocate_stack(Lanes.get_llvm_type(), size), LanePointer.element)
    )


SCRATCH = "fastelbo_scratch"


def mark_scratch(start: LanePointer) -> LanePointer:
    """Declare that an array is accessed only through this pointer, and that nothing reads it afterwards.

    LLVM takes the call for an allocation while it optimises. Then it is replaced by its argument.
    """
    return LanePointer(call_function(SCRATCH, LanePointer.element, start.llvm))


class MaskedVectorView:
    """An array of plain doubles, read and written a vector at a time from any position.

    Only the first `count` lanes touch memory, and the others read as zero. None means all of them.
    """

    def __init__(self, array: Pointer, count: Index | None = None, start: Index | int = 0) -> None:
        builder, width, _ = get_context()
        self._first = builder.gep(array.llvm, [Index.coerce(start).llvm])
        self._mask = Mask.coerce(True).llvm
        if count is not None:
            self._mask = builder.icmp_signed(
                "<", Bits.get_llvm_type()(list(range(width))), broadcast(count.llvm)
            )

    def _get_address(self, index: Index) -> ir.Value:
        return get_context().builder.gep(self._first, [index.llvm])

    def __getitem__(self, index: Index) -> Lanes:
        name, zero = f"llvm.masked.load.v{get_context().width}f64.p0", Lanes.coerce(0.0).llvm
        return Lanes(call_function(name, zero.type, self._get_address(index), INT32(8), self._mask, zero))

    def __setitem__(self, index: Index, value: Lanes) -> None:
        name = f"llvm.masked.store.v{get_context().width}f64.p0"
        call_function(name, ir.VoidType(), value.llvm, self._get_address(index), INT32(8), self._mask)

    def broadcast(self, index: Index) -> Lanes:
        return Lanes(broadcast(get_context().builder.load(self._get_address(index))))

    def store_sum(self, index: Index, value: Lanes) -> None:
        """Store the sum of the lanes as one double."""
        builder, width, _ = get_context()
        total = value.llvm
        while width := width // 2:
            total = builder.fadd(*(shuffle_vectors(total, total, range(k, k + width)) for k in (0, width)))
        builder.store(builder.extract_element(total, INT32(0)), self._get_address(index))
