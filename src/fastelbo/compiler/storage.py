"""Decides how much of each temporary buffer must exist at once, and when it is cleared.

A buffer that is written and read within one iteration of a loop loses that loop's axis.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from fastelbo.compiler.loop_ir import (
    Access,
    Buffer,
    LoopKind,
    LoopNest,
    MemorySpace,
    Statement,
    iterate_statements,
)


@dataclass
class Layout:
    """What remains of a buffer: the axes that are `kept`, of which those in `tiles` span only one tile."""

    kept: list[int]
    first_use: LoopNest | Statement  # where it is cleared, if it has an initial value
    has_address: bool
    tiles: dict[int, LoopNest] = field(default_factory=dict)


def plan_storage(body: Sequence[LoopNest | Statement]) -> dict[Buffer, Layout]:
    """Return the layout of every buffer, in order of first use."""
    uses: dict[Buffer, list[tuple[Access, Statement, tuple[LoopNest, ...]]]] = defaultdict(list)
    for statement, path in iterate_statements(body):
        for access in statement.reads + statement.writes:
            uses[access.buffer].append((access, statement, path))
    return {buffer: _plan_layout(buffer, buffer_uses) for buffer, buffer_uses in uses.items()}


def _plan_layout(buffer: Buffer, uses: Sequence[tuple[Access, Statement, tuple[LoopNest, ...]]]) -> Layout:
    _, first, first_path = uses[0]
    enclosing: list[LoopNest | Statement] = [*first_path, first]
    layout = Layout(
        list(range(len(buffer.shape))), enclosing[0], any(access.pointer for access, _, _ in uses)
    )
    if buffer.memory is not MemorySpace.TEMPORARY:
        return layout
    for depth, nest in enumerate(first_path):
        if any(nest not in path for _, _, path in uses):
            break
        if nest.kind in (LoopKind.ELEMENTS, LoopKind.TILES):
            axes = set(layout.kept)
            for access, statement, _ in uses:
                axes &= access.get_indexed_axes(next(c for c in statement.counters if c in nest.counters))
            if not axes:
                break
            if nest.kind is LoopKind.TILES:
                layout.tiles[min(axes)] = nest
            else:
                layout.kept.remove(min(axes))
                layout.tiles.pop(min(axes), None)
        layout.first_use = enclosing[depth + 1]
    return layout
