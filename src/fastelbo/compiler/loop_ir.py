"""The loop IR between a graph and source text: statements on array elements, and their loops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from fastelbo.graph.node import Shape


class MemorySpace(Enum):
    """The storage class of a buffer."""

    TEMPORARY = auto()
    DATA = auto()
    LATENT = auto()
    GRADIENT = auto()
    VALUE = auto()


@dataclass(eq=False)
class Buffer:
    """An array in C order, with no axes of length 1."""

    memory: MemorySpace
    shape: Shape
    label: str = ""
    initial: float | None = None  # the value it must hold before its first use
    data: np.ndarray | None = None
    offset: int = 0  # within z or the gradient


@dataclass(eq=False)
class Counter:
    """The variable of one loop of one statement."""

    length: int


@dataclass(frozen=True)
class Lookup:
    """An index that is read from an array, into an axis of `length`."""

    source: Expression
    length: int


@dataclass(frozen=True)
class Index:
    """`offset + step * base`."""

    base: Counter | Lookup | None = None
    step: int = 1
    offset: int = 0

    def __mul__(self, factor: int) -> Index:
        return Index(self.base, self.step * factor, self.offset * factor)

    def __add__(self, offset: int) -> Index:
        return Index(self.base, self.step, self.offset + offset)


@dataclass(frozen=True)
class Access:
    """One element of a buffer seen as `shape`, or a `pointer` to the block at some leading indices."""

    buffer: Buffer
    shape: Shape
    indices: tuple[Index, ...]
    pointer: bool = False

    def get_indexed_axes(self, counter: Counter) -> set[int]:
        """The buffer's axes that this access indexes by exactly `counter`."""
        if self.shape != self.buffer.shape:
            return set()
        return {axis for axis, index in enumerate(self.indices) if index == Index(counter)}


@dataclass(frozen=True)
class Call:
    template: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True)
class Length:
    """The length of an axis, as an argument of a routine."""

    value: int


type Expression = Access | Call | Length | float


def iterate_accesses(expressions: Sequence[Expression]) -> Iterator[Access]:
    for expression in expressions:
        if isinstance(expression, Call):
            yield from iterate_accesses(expression.operands)
        elif isinstance(expression, Access):
            yield expression
            yield from iterate_accesses(
                [i.base.source for i in expression.indices if isinstance(i.base, Lookup)]
            )


@dataclass(eq=False)
class Statement:
    """A line of code, run for all values of its counters. Its first `outputs` operands are written.

    A `tiled` statement has one counter, and handles a whole tile of its values in one call.
    A `slow` one calls a function such as exp.
    """

    counters: list[Counter]  # outermost first
    template: str
    operands: Sequence[Expression]
    outputs: int = 1
    accumulates: bool = False
    tiled: bool = False
    slow: bool = False
    writes: list[Access] = field(init=False)
    reads: list[Access] = field(init=False)

    def __post_init__(self) -> None:
        self.writes = [x for x in self.operands[: self.outputs] if isinstance(x, Access)]
        self.reads = [x for x in iterate_accesses(self.operands) if not any(x is y for y in self.writes)]


@dataclass(eq=False)
class Recurrence:
    """A sequential loop. Each iteration runs `body`, and then `advance`, which overwrites the carries."""

    counter: Counter
    reverse: bool
    body: list[Step]
    advance: list[Step]
    accumulates = False

    @property
    def writes(self) -> list[Access]:
        return [x for step in self.body + self.advance for x in step.writes]

    @property
    def reads(self) -> list[Access]:
        return [x for step in self.body + self.advance for x in step.reads]


type Step = Statement | Recurrence


class LoopKind(Enum):
    """How a loop iterates over its axis."""

    ELEMENTS = auto()
    TILES = auto()
    FORWARD = auto()  # a recurrence
    BACKWARD = auto()


@dataclass(eq=False)
class LoopNest:
    """A loop after fusion: the counters of all its statements become one variable."""

    kind: LoopKind
    length: int
    counters: set[Counter]
    body: list[LoopNest | Statement]
    tile: int = 0


def iterate_statements(
    body: Sequence[LoopNest | Statement], path: tuple[LoopNest, ...] = ()
) -> Iterator[tuple[Statement, tuple[LoopNest, ...]]]:
    """Yield each statement in order, with the loops around it."""
    for item in body:
        if isinstance(item, LoopNest):
            yield from iterate_statements(item.body, (*path, item))
        else:
            yield item, path
