"""Builds the loop nests, so that a row is read once and nothing is stored for more than a tile of rows.

Statements are clustered by their outermost loop, and then again inside each loop.
"""

from collections.abc import Sequence

from fastelbo.compiler.clustering import Clustering, find_dependencies
from fastelbo.compiler.kernel_ops import SHORT_AXIS
from fastelbo.compiler.loop_ir import (
    Counter,
    Lookup,
    LoopKind,
    LoopNest,
    MemorySpace,
    Recurrence,
    Statement,
    Step,
)

# Rows in a tile: few enough that what one stage stores, or a product reads, is still in L1 for the next.
_TILE_ROWS = 64
# Rows in a partial sum. Sums of 10^8 rows then lose no more digits than sums of 10^5.
_SUM_TILE_ROWS = 1024


def fuse_loops(steps: Sequence[Step], single: bool) -> list[LoopNest | Statement]:
    """Order the steps and put them in shared loops, for a block of draws or a `single` point."""
    return _Fuser(single).build_level(steps, 0, outermost=True)


class _Fuser:
    def __init__(self, single: bool) -> None:
        self._single = single

    def build_level(
        self, steps: Sequence[Step], depth: int, outermost: bool = False, in_tile: bool = False
    ) -> list[LoopNest | Statement]:
        """Make the loops of the steps' counters at `depth`."""

        def get_next_counter(step: Step) -> Counter | None:
            if isinstance(step, Recurrence) or len(step.counters) <= depth or (step.tiled and in_tile):
                return None
            return step.counters[depth]

        body: list[LoopNest | Statement] = []
        for group in Clustering(steps, [get_next_counter(step) for step in steps]).iterate_groups():
            first = group[0]
            if isinstance(first, Recurrence):
                kind = LoopKind.BACKWARD if first.reverse else LoopKind.FORWARD
                iteration_body = self.build_level(first.body, 0) + self.build_level(first.advance, 0)
                body.append(LoopNest(kind, first.counter.length, {first.counter}, iteration_body))
            elif get_next_counter(first) is None:
                body.append(first)
            else:
                statements = [step for step in group if isinstance(step, Statement)]
                body += self._build_loops(statements, depth, outermost, in_tile)
        return body

    def _build_loops(
        self, group: Sequence[Statement], depth: int, outermost: bool, in_tile: bool
    ) -> list[LoopNest]:
        def make_nest(
            kind: LoopKind, members: Sequence[Statement], body: Sequence[LoopNest | Statement], tile: int = 0
        ) -> LoopNest:
            return LoopNest(kind, length, {step.counters[depth] for step in members}, list(body), tile)

        length = group[0].counters[depth].length
        if any(step.tiled for step in group):
            return [
                make_nest(LoopKind.TILES, group, self.build_level(group, depth, in_tile=True), _TILE_ROWS)
            ]
        is_long = outermost or in_tile or length > SHORT_AXIS
        stages = self._split_stages(group, depth) if is_long else [group]
        loops = [make_nest(LoopKind.ELEMENTS, stage, self.build_level(stage, depth + 1)) for stage in stages]
        if not in_tile and len(stages) > 1:
            return [make_nest(LoopKind.TILES, group, loops, _TILE_ROWS)]
        return (
            [make_nest(LoopKind.TILES, group, loops, _SUM_TILE_ROWS)]
            if outermost and _is_sum_over_data(group)
            else loops
        )

    def _split_stages(self, group: Sequence[Statement], depth: int) -> list[Sequence[Statement]]:
        """Split a loop's body into parts that each run faster as a loop of their own."""
        if not any(step.slow for step in group) or any(_has_long_row_output(step, depth) for step in group):
            return [group]
        # For a single point LLVM puts rows in the lanes, but not in a loop that scatters.
        is_isolated = [self._single and _is_scatter(step) for step in group]
        stage = [0] * len(group)
        for source, user in find_dependencies(group, [step.counters[depth] for step in group]):
            # A processor overlaps loop iterations only if their dependency chains are short.
            needs_split = group[source].slow or group[user].slow or is_isolated[source]
            stage[user] = max(stage[user], stage[source] + needs_split)
        keys = list(zip(stage, is_isolated, strict=True))
        return [
            [step for step, key in zip(group, keys, strict=True) if key == stage_key]
            for stage_key in sorted(set(keys))
        ]


def _has_long_row_output(step: Statement, depth: int) -> bool:
    """Whether each iteration of the loop at `depth` writes too many values to store for a tile."""
    written = step.writes[0]
    inner = [counter for counter in step.counters[depth + 1 :] if counter.length > SHORT_AXIS]
    if step.accumulates:
        return bool(written.get_indexed_axes(step.counters[depth])) and any(
            map(written.get_indexed_axes, inner)
        )
    return bool(inner)


def _is_scatter(step: Statement) -> bool:
    return any(isinstance(index.base, Lookup) for index in step.writes[0].indices)


def _is_sum_over_data(group: Sequence[Statement]) -> bool:
    return is_loop_over_data(group) and any(step.accumulates and not step.writes[0].shape for step in group)


def is_loop_over_data(group: Sequence[Statement]) -> bool:
    """Whether the statements' outermost loop runs along an array of data."""
    reads = ((x, step.counters[0]) for step in group for x in step.reads)
    return any(x.buffer.memory is MemorySpace.DATA and x.get_indexed_axes(counter) for x, counter in reads)
