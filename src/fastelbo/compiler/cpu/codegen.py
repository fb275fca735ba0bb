"""Writes fused loops as Python source for Numba.

Data, their addresses and the lengths of all but short inner axes reach the kernel through `table`,
so the same source serves any data of the same structure.
"""

import ast
import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastelbo.compiler.kernel_ops import SHORT_AXIS
from fastelbo.compiler.loop_ir import (
    Access,
    Buffer,
    Call,
    Counter,
    Expression,
    Index,
    Length,
    Lookup,
    LoopKind,
    LoopNest,
    MemorySpace,
    Statement,
    iterate_statements,
)
from fastelbo.compiler.storage import plan_storage

# Larger buffers, in vectors, go to the work array, so that a kernel's stack frame stays small.
_MAX_STACK_VECTORS = 64


@dataclass(frozen=True)
class KernelSource:
    """A kernel's source, and what it needs to run."""

    source: str
    table: list[int | np.ndarray]  # an array stands for its address
    work_vectors: int
    width: int
    max_product_elements: int  # the elements of the largest matrix of data that is multiplied by tiles


def emit_source(body: Sequence[LoopNest | Statement], width: int) -> KernelSource:
    return _SourceWriter(body).build_source(width)


class _SourceWriter:
    def __init__(self, body: Sequence[LoopNest | Statement]) -> None:
        self._body = body
        self._layouts = plan_storage(body)
        self._header: list[str] = []
        self._lines: list[str] = []
        self._table: list[int | np.ndarray] = []
        self._scalars: list[float] = []
        self._work_vectors = self._nesting = 0
        self._name_counts: collections.Counter[str] = collections.Counter()
        self._lengths: dict[int, str] = {}
        self._names: dict[Buffer, str] = {}
        self._data_names: dict[int, str] = {}
        self._variables: set[Buffer] = set()  # buffers that are one Python variable
        self._counters: dict[Counter, str] = {}
        self._tiles: dict[LoopNest, tuple[str, str]] = {}
        self._initialised_buffers: dict[LoopNest | Statement, list[Buffer]] = collections.defaultdict(list)
        # Only inner loops are unrolled: an outermost one may well run over rows.
        for _, path in iterate_statements(body):
            loops = [nest for nest in path if nest.kind is not LoopKind.TILES]
            self._lengths |= {
                nest.length: str(nest.length) for nest in loops[1:] if nest.length <= SHORT_AXIS
            }

    def build_source(self, width: int) -> KernelSource:
        for buffer, layout in self._layouts.items():
            self._names[buffer] = self._declare_buffer(buffer)
            if buffer.initial is not None:
                self._initialised_buffers[layout.first_use].append(buffer)
        self._write_body(self._body, 0, None)
        if self._scalars:
            self._header.insert(
                0, f"scalars = to_float_pointer({self._add_table_entry(np.array(self._scalars))})"
            )
        lines = "".join(f"    {line}\n" if line else "\n" for line in [*self._header, "", *self._lines])
        source = f"def kernel(z, gradient, value, work, table):\n{lines}"
        factors = (x.buffer for step, _ in iterate_statements(self._body) if step.tiled for x in step.reads)
        max_elements = max((math.prod(x.shape) for x in factors if x.memory is MemorySpace.DATA), default=0)
        return KernelSource(source, self._table, self._work_vectors, width, max_elements)

    def _add_table_entry(self, value: int | np.ndarray) -> str:
        self._table.append(value)
        return f"table[{len(self._table) - 1}]"

    def _make_unique_name(self, stem: str) -> str:
        self._name_counts[stem] += 1
        return f"{stem}_{self._name_counts[stem]}"

    def _define_variable(self, stem: str, value: str, comment: str = "") -> str:
        name = self._make_unique_name(stem)
        self._header.append(f"{name} = {value}" + (f"  # {comment!a}" if comment else ""))
        return name

    def _format_length(self, length: int) -> str:
        if length not in self._lengths:
            self._lengths[length] = (
                self._define_variable("n", self._add_table_entry(length)) if length > 1 else str(length)
            )
        return self._lengths[length]

    def _format_integer(self, value: int) -> str:
        """A small offset or step is part of the program; a large one probably follows a row count."""
        return (
            str(value)
            if abs(value) <= SHORT_AXIS
            else self._define_variable("offset", self._add_table_entry(value))
        )

    def _get_extents(self, buffer: Buffer) -> list[int]:
        layout = self._layouts[buffer]
        return [
            layout.tiles[axis].tile if axis in layout.tiles else buffer.shape[axis] for axis in layout.kept
        ]

    def _format_extents(self, buffer: Buffer) -> list[str]:
        layout = self._layouts[buffer]
        pairs = zip(layout.kept, self._get_extents(buffer), strict=True)
        return [
            str(extent) if axis in layout.tiles else self._format_length(extent) for axis, extent in pairs
        ]

    def _declare_buffer(self, buffer: Buffer) -> str:
        if buffer.memory is MemorySpace.VALUE:
            return "value"
        if buffer.memory in (MemorySpace.LATENT, MemorySpace.GRADIENT):
            base = "z" if buffer.memory is MemorySpace.LATENT else "gradient"
            return self._define_variable(
                base, f"{base} + {self._add_table_entry(buffer.offset)}", buffer.label
            )
        if buffer.data is not None:
            return self._declare_data(buffer, buffer.data)
        size = math.prod(self._get_extents(buffer))
        if not self._get_extents(buffer) and not self._layouts[buffer].has_address:
            self._variables.add(buffer)
            return self._make_unique_name(buffer.label)
        if all(name.isdigit() for name in self._format_extents(buffer)) and size <= _MAX_STACK_VECTORS:
            return self._define_variable(buffer.label, f"local({size})")
        self._work_vectors += size
        return self._define_variable(
            buffer.label, f"scratch(work + {self._add_table_entry(self._work_vectors - size)})"
        )

    def _declare_data(self, buffer: Buffer, data: np.ndarray) -> str:
        is_index = data.dtype.kind == "i"
        is_scalar = data.ndim == 0 and not is_index
        if is_scalar:
            self._variables.add(buffer)
        if id(data) not in self._data_names:
            if is_scalar:
                name = self._define_variable("c", f"scalars[{len(self._scalars)}]")
                self._scalars.append(data.item())
            else:
                stem, reader = ("index", "to_index_pointer") if is_index else ("data", "to_float_pointer")
                name = self._define_variable(
                    stem, f"{reader}({self._add_table_entry(np.ascontiguousarray(data))})"
                )
            self._data_names[id(data)] = name
        return self._data_names[id(data)]

    def _add_line(self, depth: int, text: str) -> None:
        self._lines.append("    " * depth + text)

    def _write_body(self, body: Sequence[LoopNest | Statement], depth: int, tile: LoopNest | None) -> None:
        for item in body:
            for buffer in self._initialised_buffers[item]:
                self._initialise_buffer(buffer, depth)
            if isinstance(item, Statement):
                rows = "{1} - {0}".format(*self._tiles[tile]) if tile else ""
                if tile:
                    self._counters |= dict.fromkeys(item.counters, self._tiles[tile][0])
                text = item.template.format(*map(self._format_expression, item.operands), rows=rows)
                self._add_line(depth, ast.unparse(ast.parse(text)))  # drops needless parentheses
            elif item.kind is LoopKind.TILES:
                self._write_tiles(item, depth)
            else:
                variable = "ijkm"[self._nesting] if self._nesting < 4 else f"i{self._nesting}"
                self._counters |= dict.fromkeys(item.counters, variable)
                limits = ", ".join(self._tiles[tile]) if tile else self._format_length(item.length)
                limits = f"{limits} - 1, -1, -1" if item.kind is LoopKind.BACKWARD else limits
                self._add_line(depth, f"for {variable} in range({limits}):")
                self._nesting += 1
                self._write_body(item.body, depth + 1, None)
                self._nesting -= 1

    def _write_tiles(self, nest: LoopNest, depth: int) -> None:
        length = self._format_length(nest.length)
        if length.isdigit():  # one tile holds it all
            self._tiles[nest] = "0", length
            self._write_body(nest.body, depth, nest)
            return
        start, stop = self._tiles[nest] = self._make_unique_name("start"), self._make_unique_name("stop")
        self._add_line(depth, f"for {start} in range(0, {length}, {nest.tile}):")
        self._add_line(depth + 1, f"{stop} = min({start} + {nest.tile}, {length})")
        # Each tile sums from zero, so that rounding does not grow with the number of rows.
        sums = [
            step.writes[0].buffer
            for step, _ in iterate_statements(nest.body)
            if step.template == "{0} += {1}"
        ]
        saved_totals = {
            self._names[x]: self._make_unique_name("saved")
            for x in sums
            if not x.shape and x in self._variables
        }
        for name, saved in saved_totals.items():
            self._add_line(depth + 1, f"{saved} = {name}")
            self._add_line(depth + 1, f"{name} = 0.0")
        self._write_body(nest.body, depth + 1, nest)
        for name, saved in saved_totals.items():
            self._add_line(depth + 1, f"{name} += {saved}")

    def _initialise_buffer(self, buffer: Buffer, depth: int) -> None:
        name = self._names[buffer]
        if buffer in self._variables:
            self._add_line(depth, f"{name} = {buffer.initial}")
        else:
            self._add_line(depth, f"for element in range({' * '.join(self._format_extents(buffer)) or 1}):")
            self._add_line(depth + 1, f"{name}[element] = {buffer.initial}")

    def _format_expression(self, expression: Expression) -> str:
        match expression:
            case Call(template, operands):
                return f"({template.format(*map(self._format_expression, operands))})"
            case Access():
                return self._format_access(expression)
            case Length(value):
                return self._format_length(value)
        return f"({expression})"

    def _format_access(self, access: Access) -> str:
        buffer = access.buffer
        name, layout = self._names[buffer], self._layouts[buffer]
        if buffer in self._variables:
            return name
        reshaped = access.shape != buffer.shape
        axes = list(range(len(access.shape))) if reshaped else layout.kept
        terms = []
        for axis_index, axis in enumerate(axes):
            if axis < len(access.indices) and (position := self._format_index(access.indices[axis])) != "0":
                if axis in layout.tiles:
                    start = self._tiles[layout.tiles[axis]][0]
                    if position == start:
                        continue
                    position += f" - {start}"
                strides = [
                    str(layout.tiles[inner].tile)
                    if inner in layout.tiles
                    else self._format_length(access.shape[inner])
                    for inner in axes[axis_index + 1 :]
                ]
                terms.append(" * ".join([f"({position})", *strides]))
        return " + ".join([name, *terms]) if access.pointer else f"{name}[{' + '.join(terms) or 0}]"

    def _format_index(self, index: Index) -> str:
        if index.base is None:
            return self._format_integer(index.offset)
        text = (
            self._format_lookup(index.base) if isinstance(index.base, Lookup) else self._counters[index.base]
        )
        if index.step != 1:
            text += f" * {self._format_integer(index.step)}"
        return f"{text} + {self._format_integer(index.offset)}" if index.offset else text

    def _format_lookup(self, lookup: Lookup) -> str:
        source = lookup.source
        if (
            isinstance(source, Access)
            and source.buffer.data is not None
            and source.buffer.data.dtype.kind == "i"
        ):
            return self._format_access(source)
        return f"to_index({self._format_expression(source)}, {self._format_length(lookup.length)})"
