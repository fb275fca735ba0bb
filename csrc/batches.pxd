cimport cython
from libc.stdint cimport int64_t, uint64_t

from fastelbo._native.pool cimport atomic_llong


cdef extern from "simd.h":
    void prefetch "fe_prefetch"(const void *) nogil

cdef enum:
    CACHE_LINE_BYTES = 64  # bytes
    SLOT_COUNT = 4  # batches that may be read ahead

# Rows of `width` elements of eight bytes. Strides are in bytes.
cdef struct Table:
    const char *start
    Py_ssize_t row_stride, stride, width


cdef inline void prefetch_bytes(const char *start, Py_ssize_t byte_count) noexcept nogil:
    """Prefetch up to 16 cache lines. The hardware prefetcher handles longer sequential reads."""
    cdef Py_ssize_t end = <Py_ssize_t>(<size_t>start % CACHE_LINE_BYTES) + byte_count, line
    for line in range(min((end + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES, 16)):
        prefetch(start + line * CACHE_LINE_BYTES)


cdef void select_rows(
    int64_t *rows, uint64_t key, int64_t step, int64_t batch_size, int64_t row_count
) noexcept nogil
cdef void gather_rows(
    const Table *table, const int64_t *rows, Py_ssize_t batch_size, char *batch
) noexcept nogil


@cython.final
cdef class BatchReader:
    cdef object keepalive
    cdef Table *tables
    cdef Py_ssize_t table_count, row_count, batch_size, row_bytes
    cdef int64_t[:, ::1] slots
    cdef int64_t[::1] rows_ahead
    cdef atomic_llong[SLOT_COUNT] slot_steps  # the step whose batch is in each slot
    cdef atomic_llong next_step  # the step that will be read next

    cdef bint should_read_ahead(self) noexcept
    cdef void reset_slots(self, int64_t step) noexcept nogil
    cdef void read_batch(self, int64_t step, const int64_t *rows, const size_t *batches) noexcept nogil
    cdef bint read_ahead(self, uint64_t key, int64_t end) noexcept nogil
