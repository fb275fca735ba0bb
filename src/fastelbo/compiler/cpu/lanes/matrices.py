"""Strided views of matrices of lanes, and the register-tiled product that `linalg` is built on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from fastelbo.compiler.cpu.lanes.control import emit_if, emit_loop
from fastelbo.compiler.cpu.lanes.memory import LanePointer, Variable, allocate_local
from fastelbo.compiler.cpu.lanes.values import Index, Lanes, Real, get_context, multiply_add

Position = tuple[Index | int, Index | int]
Sums = list[list[Variable[Lanes]]]

_PANEL_DEPTH = 64  # rows: 24 KB on AVX-512


@dataclass(frozen=True)
class Matrix:
    """A view. Transposing and flipping let one algorithm serve lower and upper triangles."""

    first: LanePointer
    row_stride: Index | int
    column_stride: Index | int = 1

    def _get_address(self, position: Position) -> LanePointer:
        row, column = position
        return self.first + row * self.row_stride + column * self.column_stride

    def __getitem__(self, position: Position) -> Lanes:
        return self._get_address(position)[0]

    def __setitem__(self, position: Position, value: Real) -> None:
        self._get_address(position)[0] = value

    def slice_from(self, row: Index | int, column: Index | int) -> Matrix:
        return Matrix(self._get_address((row, column)), self.row_stride, self.column_stride)

    @property
    def T(self) -> Matrix:
        return Matrix(self.first, self.column_stride, self.row_stride)

    def flip_rows(self, rows: Index) -> Matrix:
        return Matrix(self._get_address((rows - 1, 0)), 0 - self.row_stride, self.column_stride)

    def flip_axes(self, n: Index) -> Matrix:
        """A square matrix with both its rows and its columns in reverse order."""
        return self.flip_rows(n).T.flip_rows(n).T


def fill_array(target: LanePointer, size: Index, element: Callable[[Index], Real]) -> None:
    with emit_loop(0, size) as k:
        target[k] = element(k)


def _get_panel_size() -> int:
    """Rows or columns finished at a time. With one lane, LLVM packs a tile's row into one register."""
    _, width, processor = get_context()
    return processor.width if width == 1 else 4


def _get_tile_shape() -> tuple[int, int]:
    """The largest tile whose sums leave half of the registers free."""
    _, width, processor = get_context()
    if width == 1:
        return _get_panel_size(), _get_panel_size()
    sums = processor.count_vector_registers(width) // 2
    block_rows = 4 if sums >= 4 else 2
    return block_rows, max(1, sums // block_rows)


def _list_tile_shapes() -> list[tuple[int, int]]:
    """A tile that fills the registers, and narrower ones for the columns that it leaves."""
    _, width, processor = get_context()
    if width == 1:
        return [(_get_panel_size(), columns) for columns in (8, 4, 2, 1) if columns <= _get_panel_size()]
    registers = processor.count_vector_registers(width)
    max_columns = max(1, (registers - 1) // 5)  # a column has four sums and a factor
    narrower = [
        (min(8, registers // 2 // columns), columns) for columns in (4, 2, 1) if columns < max_columns
    ]
    return [(4, max_columns), *narrower]


@contextmanager
def iterate_panels(n: Index) -> Iterator[tuple[Index, Index]]:
    """Loop over the start and stop of each panel."""
    with emit_loop(0, n, _get_panel_size()) as start:
        yield start, (start + _get_panel_size()).minimum(n)


def subtract_dot(
    total: Lanes, start: Index, stop: Index, factors: Callable[[Index], tuple[Lanes, Lanes]]
) -> Lanes:
    """Subtract the product of `factors(k)` for each k of a short range."""
    result = Variable(total)
    with emit_loop(start, stop) as k:
        left, right = factors(k)
        result.value = multiply_add(-left, right, result.value)
    return result.value


def add_product(
    target: Matrix, sign: float, left: Matrix, right: Matrix, rows: Index, inner: Index, columns: Index
) -> None:
    """target += sign * left @ right, for a sign of 1 or -1."""
    block_rows, tile_width = _get_tile_shape()
    with emit_if(inner > 0):
        tiled_columns = columns - columns % tile_width
        for start, stop, step in (0, tiled_columns, tile_width), (tiled_columns, columns, 1):
            with emit_loop(0, rows, block_rows) as first_row, emit_loop(start, stop, step) as first_column:
                tile, factors = target.slice_from(0, first_column), right.slice_from(0, first_column)
                row_block = _get_tile_rows(first_row, block_rows, rows)
                sums = [[Variable(tile[i, j]) for j in range(step)] for i in row_block]
                _accumulate_tile(tile, sums, sign, left, factors, row_block, inner)


def multiply_by_panels(
    target: Matrix, left: Matrix, right: Matrix, rows: Index, inner: Index, columns: Index, adds: bool
) -> None:
    """Store or add left @ right, by panels of `right` that stay in the first-level cache for all the rows."""
    shapes, start = _list_tile_shapes(), Index.coerce(0)
    copy = allocate_local(_PANEL_DEPTH * shapes[0][1])
    for block_rows, tile_width in shapes:
        stop, panel = columns - (columns - start) % tile_width, Matrix(copy, tile_width)
        with (
            emit_loop(start, stop, tile_width) as first_column,
            emit_loop(0, inner.maximum(1), _PANEL_DEPTH) as first_inner,
        ):
            depth = (inner - first_inner).minimum(_PANEL_DEPTH)
            # In place, a stride that is a power of two would map the panel to only a few cache sets.
            with emit_loop(0, depth) as k:
                for j in range(tile_width):
                    panel[k, j] = right[first_inner + k, first_column + j]
            with emit_loop(0, rows, block_rows) as first_row:
                tile, weights = target.slice_from(0, first_column), left.slice_from(0, first_inner)
                row_block = _get_tile_rows(first_row, block_rows, rows)
                sums = [[Variable(Lanes.coerce(0.0)) for _ in range(tile_width)] for _ in row_block]
                with nullcontext() if adds else emit_if(first_inner > 0):
                    for i, row_sums in zip(row_block, sums, strict=True):
                        for j, total in enumerate(row_sums):
                            total.value = tile[i, j]
                _accumulate_tile(tile, sums, 1.0, weights, panel, row_block, depth)
        start = stop


def _get_tile_rows(first_row: Index, block_rows: int, rows: Index) -> list[Index]:
    """A tile that extends past `rows` repeats its last row, and so stores the same sums twice."""
    return [(first_row + i).minimum(rows - 1) for i in range(block_rows)]


def _accumulate_tile(
    target: Matrix, sums: Sums, sign: float, left: Matrix, right: Matrix, row_block: list[Index], inner: Index
) -> None:
    """Add the products to the sums, and store them."""
    with emit_loop(0, inner) as k:
        factors = [right[k, j] for j in range(len(sums[0]))]
        for i, row_sums in zip(row_block, sums, strict=True):
            weight = left[i, k] * sign
            for factor, total in zip(factors, row_sums, strict=True):
                total.value = multiply_add(weight, factor, total.value)
    for i, row_sums in zip(row_block, sums, strict=True):
        for j, total in enumerate(row_sums):
            target[i, j] = total.value
