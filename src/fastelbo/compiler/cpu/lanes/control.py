"""Branches, loops and calls to the C library in the code being emitted."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from fastelbo.compiler.cpu.lanes.memory import Variable, allocate_local
from fastelbo.compiler.cpu.lanes.values import (
    DOUBLE,
    Condition,
    Index,
    Lanes,
    Mask,
    Real,
    call_function,
    get_context,
    where,
)


def emit_if(condition: Condition, likely: bool | None = None) -> AbstractContextManager[object]:
    """``with emit_if(mask.any()):`` runs its body only if the condition holds."""
    return get_context().builder.if_then(condition.llvm, likely=likely)


def select_if_any(
    mask: Mask, then: Callable[[], Real], otherwise: Real, likely: bool | None = False
) -> Lanes:
    """``where(mask, then(), otherwise)``, skipping `then` when no lane needs it.

    `then` sees every lane, so it must be harmless on those outside the mask. The branch is laid
    out as a rare one unless `likely` is True or None (unknown).
    """
    result = Variable(Lanes.coerce(otherwise))
    with emit_if(mask.any(), likely):
        result.value = where(mask, then(), otherwise)
    return result.value


@contextmanager
def emit_while(condition: Callable[[], Condition]) -> Iterator[None]:
    """``with emit_while(lambda: (x.value < 8).any()):`` is a while loop over `Variable`s."""
    builder = get_context().builder
    test, body, end = (builder.append_basic_block(name) for name in ("test", "body", "end"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().llvm, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(end)


@contextmanager
def emit_loop(start: Index | int, stop: Index | int, step: int = 1) -> Iterator[Index]:
    """``with emit_loop(0, n) as i:`` is ``for i in range(0, n):``."""
    counter = Variable(Index.coerce(start))
    with emit_while(lambda: counter.value < stop if step > 0 else counter.value > stop):
        index = counter.value
        yield index
        counter.value = index + step


def call_libm(name: str, *arguments: Real) -> Lanes:
    """Call a function of the C maths library on each lane in turn."""
    builder, width, _ = get_context()
    inputs, output = [allocate_local(1) for _ in arguments], allocate_local(1)
    for slot, argument in zip(inputs, arguments, strict=True):
        slot[0] = argument
    with emit_loop(0, width) as lane:
        scalars = [builder.load(builder.gep(slot.llvm, [lane.llvm])) for slot in inputs]
        builder.store(call_function(name, DOUBLE, *scalars), builder.gep(output.llvm, [lane.llvm]))
    return output[0]
