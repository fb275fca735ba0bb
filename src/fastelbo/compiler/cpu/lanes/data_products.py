"""Products of a data matrix with lanes, the inner loops of every regression. All arrays are in C order.

Both products read X in blocks of a few rows, and keep one vector for each row of the block in
registers: its sum for X @ B, and its adjoint for X.T @ G. X is read once, in memory order.
With one lane, the vectors hold neighbouring elements of a row instead of draws.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastelbo.compiler.cpu.lanes.control import emit_if, emit_loop
from fastelbo.compiler.cpu.lanes.memory import FloatPointer, LanePointer, MaskedVectorView, Variable
from fastelbo.compiler.cpu.lanes.registry import routine
from fastelbo.compiler.cpu.lanes.values import Index, Lanes, get_context, multiply_add, use_context

_CACHE_LINE_ELEMENTS = 8  # doubles
_PREFETCH_DISTANCE = 1024  # doubles: about what arrives from memory during one access's latency

Vectors = LanePointer | MaskedVectorView


def _iterate_row_blocks(rows: Index) -> Iterator[list[Index]]:
    """Emit a loop over full row blocks, then one over the remaining rows. Each yields its row indices."""
    _, width, processor = get_context()
    # Eight sums hide the latency of two FMA units, if half of the registers can hold them.
    block_rows = max(1, min(8, processor.count_vector_registers(width) // 2))
    blocked_rows = rows - rows % block_rows
    with emit_loop(0, blocked_rows, block_rows) as first:
        yield [first + k for k in range(block_rows)]
    with emit_loop(blocked_rows, rows) as row:
        yield [row]


def _prefetch_rows(
    X: FloatPointer, row_block: list[Index], inner: Index, k: Index, columns_read: int = 1
) -> None:
    """Prefetch as many elements as one iteration along `row_block` reads."""
    ahead = X + (row_block[-1] + 1) * inner + (k * len(row_block) + _PREFETCH_DISTANCE)
    for offset in range(0, len(row_block) * columns_read, _CACHE_LINE_ELEMENTS):
        (ahead + offset).prefetch()


def _multiply_block(
    out: Vectors, X: FloatPointer, B: Vectors, row_block: list[Index], inner: Index, stride: Index
) -> None:
    sums = [Variable(Lanes.coerce(0.0)) for _ in row_block]
    with emit_loop(0, inner) as k:
        _prefetch_rows(X, row_block, inner, k)
        factor = B[k * stride]
        for row, total in zip(row_block, sums, strict=True):
            total.value = multiply_add(X[row * inner + k], factor, total.value)
    for row, total in zip(row_block, sums, strict=True):
        out[row * stride] = total.value


def _multiply_block_transposed(
    out: Vectors, X: FloatPointer, G: Vectors, row_block: list[Index], inner: Index, stride: Index
) -> None:
    adjoints = [G[row * stride] for row in row_block]
    with emit_loop(0, inner) as k:
        total = out[k * stride]
        for row, adjoint in zip(row_block, adjoints, strict=True):
            total = multiply_add(X[row * inner + k], adjoint, total)
        out[k * stride] = total


def _iterate_vector_slices(length: Index) -> Iterator[tuple[Index, Index | None]]:
    """Emit a loop over a row's whole vectors, then the remainder. Each yields a start and a lane count."""
    remainder = length % get_context().width
    with emit_loop(0, length - remainder, get_context().width) as start:
        yield start, None
    with emit_if(remainder > 0):
        yield length - remainder, remainder


def _multiply_vector(
    out: LanePointer, X: FloatPointer, B: LanePointer, row_block: list[Index], inner: Index
) -> None:
    sums = [Variable(Lanes.coerce(0.0)) for _ in row_block]
    for k, count in _iterate_vector_slices(inner):
        _prefetch_rows(X, row_block, inner, k, get_context().width)
        factor = MaskedVectorView(B, count)[k]
        for row, total in zip(row_block, sums, strict=True):
            total.value = multiply_add(MaskedVectorView(X, count)[row * inner + k], factor, total.value)
    for row, total in zip(row_block, sums, strict=True):
        MaskedVectorView(out).store_sum(row, total.value)


def _multiply_vector_transposed(
    out: LanePointer, X: FloatPointer, G: LanePointer, row_block: list[Index], inner: Index
) -> None:
    adjoints = [MaskedVectorView(G).broadcast(row) for row in row_block]
    for k, count in _iterate_vector_slices(inner):
        total = MaskedVectorView(out, count)[k]
        for row, adjoint in zip(row_block, adjoints, strict=True):
            total = multiply_add(MaskedVectorView(X, count)[row * inner + k], adjoint, total)
        MaskedVectorView(out, count)[k] = total


@contextmanager
def _use_full_width() -> Iterator[None]:
    builder, _, processor = get_context()
    with use_context(builder, processor.width, processor):
        yield


def _emit_product(
    multiply_matrix: Callable[..., None],
    multiply_vector: Callable[..., None],
    arrays: tuple[LanePointer, FloatPointer, LanePointer],
    sizes: tuple[Index, Index, Index],
) -> None:
    (out, X, factor), (rows, inner, columns) = arrays, sizes
    if get_context().width > 1:
        for row_block in _iterate_row_blocks(rows):
            with emit_loop(0, columns) as column:
                multiply_matrix(out + column, X, factor + column, row_block, inner, columns)
        return
    with _use_full_width():
        with emit_if(columns.compare("==", 1)):
            for row_block in _iterate_row_blocks(rows):
                multiply_vector(out, X, factor, row_block, inner)
        with emit_if(columns > 1):
            for row_block in _iterate_row_blocks(rows):
                with emit_loop(0, columns, get_context().width) as column:
                    target, source = (
                        MaskedVectorView(array, columns - column, column) for array in (out, factor)
                    )
                    multiply_matrix(target, X, source, row_block, inner, columns)


@routine
def data_matmul(
    out: LanePointer, X: FloatPointer, B: LanePointer, rows: Index, inner: Index, columns: Index
) -> None:
    """out = X @ B, for X of shape (rows, inner)."""
    _emit_product(_multiply_block, _multiply_vector, (out, X, B), (rows, inner, columns))


@routine
def data_matmul_transposed(
    out: LanePointer, X: FloatPointer, G: LanePointer, rows: Index, inner: Index, columns: Index
) -> None:
    """out += X.T @ G, for X of shape (rows, inner)."""
    _emit_product(
        _multiply_block_transposed, _multiply_vector_transposed, (out, X, G), (rows, inner, columns)
    )
