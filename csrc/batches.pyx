"""Selects the rows of each minibatch, and copies them out of the data.

A step's rows depend only on the key and the step index, so any range of steps can be replayed. Steps read
consecutive segments of one sequence of rows, in which every epoch is a new permutation. The permutation is a
Feistel network with cycle walking (Black and Rogaway, 2002), which needs O(1) memory.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport ceil, sqrt
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastelbo._native.arguments cimport mix_bits
from fastelbo._native.pool cimport atomic_llong
from fastelbo._native.simd cimport vectorised

cnp.import_array()

cdef extern from "<stdatomic.h>" nogil:
    long long atomic_load(atomic_llong *)
    void atomic_store(atomic_llong *, long long)

cdef enum:
    FEISTEL_ROUNDS = 3  # each round updates both halves
    PREFETCH_ROWS = 16  # prefetch distance
    MAX_CACHED_BYTES = 1 << 23  # up to this size, gathering is as fast as a copy from another core
    MAX_SLOT_BYTES = 1 << 22  # a larger batch would be evicted from the cache before it is read


cdef inline uint32_t hash_half(uint32_t half, uint32_t key, uint32_t side) noexcept nogil:
    """The Feistel round function: hash `half` to an integer in [0, side)."""
    cdef uint32_t bits = (half ^ key) * <uint32_t>0x7FEB352DU
    bits = (bits ^ (bits >> 15)) * <uint32_t>0x846CA68BU
    bits = (bits ^ (bits >> 16)) * <uint32_t>0x9E3779B1U
    return <uint32_t>((<uint64_t>bits * side) >> 32)


cdef inline int64_t permute_index(
    uint32_t high, uint32_t low, uint32_t side, const uint32_t *keys
) noexcept nogil:
    cdef int k
    for k in range(FEISTEL_ROUNDS):
        high += hash_half(low, keys[2 * k], side)
        high -= side if high >= side else 0
        low += hash_half(high, keys[2 * k + 1], side)
        low -= side if low >= side else 0
    return <int64_t>high * side + low


cdef vectorised fill_permutation(
    int64_t *rows, int64_t first, int64_t count, int64_t row_count, uint64_t key
) noexcept nogil:
    """Write entries first .. first + count - 1 of the key's permutation of `row_count` rows."""
    cdef uint32_t side = <uint32_t>ceil(sqrt(<double>row_count)), high = first // side, low = first % side
    cdef uint32_t[2 * FEISTEL_ROUNDS] keys
    # A random rotation makes every row equally likely at every index, whatever the network's bias.
    cdef int64_t rotation = mix_bits(key) % <uint64_t>row_count, filled_count = 0, run_length, row, k
    for k in range(2 * FEISTEL_ROUNDS):
        keys[k] = <uint32_t>mix_bits(key + k + 1)
    while filled_count < count:
        run_length = min(<int64_t>(side - low), count - filled_count)
        for k in range(run_length):
            rows[filled_count + k] = permute_index(high, low + <uint32_t>k, side, keys)
        filled_count += run_length
        high, low = high + 1, 0
    for k in range(count):
        row = rows[k]
        while row >= row_count:  # cycle walking, since side**2 may exceed row_count
            row = permute_index(row // side, row % side, side, keys)
        row += rotation
        rows[k] = row - row_count if row >= row_count else row


cdef void select_rows(
    int64_t *rows, uint64_t key, int64_t step, int64_t batch_size, int64_t row_count
) noexcept nogil:
    cdef int64_t epoch = step * batch_size // row_count, first = step * batch_size % row_count
    cdef int64_t count = min(batch_size, row_count - first)
    fill_permutation(rows, first, count, row_count, mix_bits(mix_bits(~key) + epoch))
    if count < batch_size:
        fill_permutation(rows + count, 0, batch_size - count, row_count, mix_bits(mix_bits(~key) + epoch + 1))


def select_batch_rows(uint64_t key, int64_t step, int64_t batch_size, int64_t row_count):
    """Return the `batch_size` row indices, out of `row_count`, that `step` reads."""
    if not 0 < batch_size <= row_count or step < 0:
        raise ValueError(f"step {step} cannot select {batch_size} of {row_count} rows")
    cdef cnp.ndarray rows = np.empty(batch_size, np.int64)
    select_rows(<int64_t *>cnp.PyArray_DATA(rows), key, step, batch_size, row_count)
    return rows


cdef void gather_rows(
    const Table *table, const int64_t *rows, Py_ssize_t batch_size, char *batch
) noexcept nogil:
    cdef Py_ssize_t row_bytes = 8 * table.width, k, j
    cdef const char *row
    if table.width == 1:
        for k in range(batch_size):
            memcpy(batch + 8 * k, table.start + rows[k] * table.row_stride, 8)
        return
    for k in range(batch_size):
        row = table.start + rows[k] * table.row_stride
        if table.stride != 8:
            for j in range(table.width):
                memcpy(batch + k * row_bytes + 8 * j, row + j * table.stride, 8)
            continue
        if k + PREFETCH_ROWS < batch_size:
            prefetch_bytes(table.start + rows[k + PREFETCH_ROWS] * table.row_stride, row_bytes)
        memcpy(batch + k * row_bytes, row, row_bytes)


@cython.final
cdef class BatchReader:
    """Copies batches of `batch_size` rows out of (row_count, width) arrays with eight-byte elements.

    A core has a limited number of outstanding cache misses, so gathering scattered rows of large data takes
    as long as the step. A second thread may therefore `read_ahead` into a ring buffer. `read_batch` never
    blocks on that thread: it gathers the batch itself if the slot is not ready.
    """

    def __init__(self, arrays, Py_ssize_t row_count, Py_ssize_t batch_size):
        cdef cnp.ndarray array, tables = np.zeros(len(arrays) * sizeof(Table), np.uint8)
        cdef Py_ssize_t k
        self.keepalive, self.tables = (tables, arrays), <Table *>cnp.PyArray_DATA(tables)
        self.table_count, self.row_count, self.batch_size = len(arrays), row_count, batch_size
        for k, array in enumerate(arrays):
            if array.itemsize != 8 or array.ndim != 2 or array.shape[0] != row_count:
                raise ValueError(f"data must be a matrix of {row_count} rows, with elements of eight bytes")
            self.tables[k] = Table(
                <const char *>cnp.PyArray_DATA(array), array.strides[0], array.strides[1], array.shape[1]
            )
            self.row_bytes += 8 * array.shape[1]
        self.slots = np.empty(
            (SLOT_COUNT, batch_size * self.row_bytes // 8 * self.should_read_ahead()), np.int64
        )
        self.rows_ahead = np.empty(batch_size, np.int64)
        self.reset_slots(0)

    cdef bint should_read_ahead(self) noexcept:
        """Whether the data exceed the cache and a batch fits in a slot."""
        return (
            self.row_count * self.row_bytes > MAX_CACHED_BYTES
            and self.batch_size * self.row_bytes <= MAX_SLOT_BYTES
        )

    cdef void reset_slots(self, int64_t step) noexcept nogil:
        """Invalidate all slots. No other thread may be reading."""
        cdef int slot
        for slot in range(SLOT_COUNT):
            atomic_store(&self.slot_steps[slot], -1)
        atomic_store(&self.next_step, step)

    cdef void read_batch(self, int64_t step, const int64_t *rows, const size_t *batches) noexcept nogil:
        """Copy a step's `rows` of each array to its address in `batches`."""
        cdef const int64_t *source = &self.slots[step % SLOT_COUNT, 0]
        cdef bint ready = atomic_load(&self.slot_steps[step % SLOT_COUNT]) == step
        cdef Py_ssize_t k
        for k in range(self.table_count):
            if ready:
                memcpy(<char *>batches[k], source, 8 * self.batch_size * self.tables[k].width)
                source += self.batch_size * self.tables[k].width
            else:
                gather_rows(self.tables + k, rows, self.batch_size, <char *>batches[k])
        atomic_store(&self.next_step, step + 1)

    cdef bint read_ahead(self, uint64_t key, int64_t end) noexcept nogil:
        """Fill the slot of one future step before `end`. Return False if all such slots are filled."""
        cdef int64_t next_step = atomic_load(&self.next_step), step
        cdef int64_t *slot
        cdef Py_ssize_t k
        # Skip `next_step`: its slot may be in use, and the copy would finish too late.
        for step in range(next_step + 1, min(next_step + SLOT_COUNT, end)):
            if atomic_load(&self.slot_steps[step % SLOT_COUNT]) != step:
                slot = &self.slots[step % SLOT_COUNT, 0]
                select_rows(&self.rows_ahead[0], key, step, self.batch_size, self.row_count)
                for k in range(self.table_count):
                    gather_rows(self.tables + k, &self.rows_ahead[0], self.batch_size, <char *>slot)
                    slot += self.batch_size * self.tables[k].width
                atomic_store(&self.slot_steps[step % SLOT_COUNT], step)
                return True
        return False
