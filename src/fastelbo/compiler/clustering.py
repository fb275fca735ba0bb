"""Finds which statements can share one loop.

They can if their loops have the same length, and every value that passes between them is written and read in
the same iteration. Loops are merged from the longest to the shortest, and along data dependencies first,
since that saves memory.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fastelbo.compiler.loop_ir import Access, Buffer, Counter, Step


def _iterate_set_bits(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


@dataclass(eq=False)
class _Cluster:
    """Steps that share a loop. Each field but the length is a set of steps, as the bits of an int."""

    length: int | None
    members: int
    ancestors: int = 0
    descendants: int = 0
    conflicts: int = 0


class Clustering:
    """Groups steps by their outermost remaining `counters`; None is a step with no loop left."""

    def __init__(self, steps: Sequence[Step], counters: Sequence[Counter | None]) -> None:
        self._steps = steps
        self._cluster = [_Cluster(c.length if c else None, 1 << k) for k, c in enumerate(counters)]
        self._looping = sum(cluster.members for cluster in self._cluster if cluster.length)
        self._edges = find_dependencies(steps, counters)
        for source, user in self._edges:
            self._cluster[user].ancestors |= self._cluster[source].ancestors | 1 << source
        for (source, user), aligned in reversed(self._edges.items()):
            self._cluster[source].descendants |= self._cluster[user].descendants | 1 << user
            if not aligned:
                self._cluster[user].conflicts |= 1 << source

        aligned_edges = [edge for edge, aligned in self._edges.items() if aligned]
        for source, user in sorted(aligned_edges, key=lambda edge: -(self._cluster[edge[0]].length or 0)):
            self._merge_clusters(source, user)
        earlier: dict[int, list[int]] = defaultdict(list)
        for k, counter in enumerate(counters):
            if counter and self._cluster[k].members & -self._cluster[k].members == 1 << k:
                recent = earlier[counter.length]
                if not any(self._merge_clusters(other, k) for other in recent[:-5:-1]):
                    recent.append(k)

    def _merge_clusters(self, first: int, second: int) -> bool:
        """Put two steps in one loop, with all that must run between them, if that is possible."""
        a, b = self._cluster[first], self._cluster[second]
        if a is b or a.length != b.length:
            return a is b
        merged = _Cluster(
            a.length, a.members | b.members | a.descendants & b.ancestors | b.descendants & a.ancestors
        )
        for part in self._iterate_clusters(merged.members):
            if part.length != a.length or part.conflicts & merged.members:
                return False
            merged.ancestors |= part.ancestors
            merged.descendants |= part.descendants
            merged.conflicts |= part.conflicts
        outside = self._looping & ~merged.members
        for other in self._iterate_clusters(merged.ancestors & outside):
            other.descendants |= merged.descendants | merged.members
        for other in self._iterate_clusters(merged.descendants & outside):
            other.ancestors |= merged.ancestors | merged.members
        for k in _iterate_set_bits(merged.members):
            self._cluster[k] = merged
        return True

    def _iterate_clusters(self, steps: int) -> Iterator[_Cluster]:
        while steps:
            yield (cluster := self._cluster[steps.bit_length() - 1])
            steps &= ~cluster.members

    def iterate_groups(self) -> Iterator[list[Step]]:
        """Yield the clusters in topological order."""
        users: dict[_Cluster, list[_Cluster]] = defaultdict(list)
        in_degrees = dict.fromkeys(self._cluster, 0)
        for edge in self._edges:
            source, user = (self._cluster[k] for k in edge)
            if source is not user:
                users[source].append(user)
                in_degrees[user] += 1
        ready = sorted(
            next(_iterate_set_bits(cluster.members)) for cluster, count in in_degrees.items() if not count
        )
        while ready:
            cluster = self._cluster[heapq.heappop(ready)]
            del in_degrees[cluster]
            yield [self._steps[k] for k in _iterate_set_bits(cluster.members)]
            for user in users[cluster]:
                in_degrees[user] -= 1
                if not in_degrees[user]:
                    heapq.heappush(ready, next(_iterate_set_bits(user.members)))
        assert not in_degrees, "fusion made a cycle"


def find_dependencies(
    steps: Sequence[Step], counters: Sequence[Counter | None]
) -> dict[tuple[int, int], bool]:
    """Map each dependency (source, user) to whether it is within one iteration of their loops.

    No buffer is overwritten after it is read, and accumulations into one buffer commute.
    """
    edges: dict[tuple[int, int], bool] = {}
    assigners: dict[Buffer, list[tuple[int, Access]]] = defaultdict(list)
    accumulators: dict[Buffer, list[tuple[int, Access]]] = defaultdict(list)
    for user, step in enumerate(steps):
        needs = [(x, assigners[x.buffer] + accumulators[x.buffer]) for x in step.reads]
        for access, writers in needs + [(x, assigners[x.buffer]) for x in step.writes]:
            for source, written in writers:
                user_counter, source_counter = counters[user], counters[source]
                aligned = bool(
                    user_counter
                    and source_counter
                    and access.get_indexed_axes(user_counter) & written.get_indexed_axes(source_counter)
                )
                edges[source, user] = aligned and edges.get((source, user), True)
        for access in step.writes:
            (accumulators if step.accumulates else assigners)[access.buffer].append((user, access))
    return edges
