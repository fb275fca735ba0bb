"""The optimiser's loop over draws: the target at antithetic pairs, loc + offset and loc - offset.

The pairs are split into chunks that depend only on the problem's sizes, and the chunks' sums are added in
order, so results are bitwise identical for any thread count.
"""

import numpy as np

cimport cython
from libc.math cimport isfinite
from libc.string cimport memset

from fastelbo._native.pool cimport Job, check_thread_limit
from fastelbo._native.simd cimport ceil_div, pad_size
from fastelbo._native.target cimport Target
from fastelbo._native.vectors cimport add_multiple

cdef enum:
    MAX_CHUNKS = 64
    MAX_SUM_ELEMENTS = 1 << 22  # over all chunks
    MIN_CHUNK_BATCHES = 4  # amortises clearing and adding a chunk's sums, if there are enough batches


@cython.final
cdef class PairJob(Job):
    """A chunk's sums are those of the gradient, followed by that of the value."""

    cdef Target target
    cdef const double[::1] loc
    cdef const double[:, :] offsets
    cdef double[:, :] gradient_differences
    cdef double[::1] sums
    cdef Py_ssize_t batch, batch_count  # a batch is an even number of draws, in whole blocks

    cdef int run(self, Py_ssize_t chunk, double *scratch) except -1 nogil:
        cdef Py_ssize_t dim = self.target.dim, pair_count, k
        cdef Py_ssize_t first = self.batch_count * chunk // self.tasks * (self.batch // 2)
        cdef Py_ssize_t end = self.batch_count * (chunk + 1) // self.tasks * (self.batch // 2)
        cdef double *sums = self.shared + chunk * pad_size(dim + 1)
        cdef double *gradient = scratch + pad_size(self.batch * dim)
        cdef double *values = gradient + pad_size(self.batch * dim)
        memset(sums, 0, (dim + 1) * sizeof(double))
        end = min(end, self.offsets.shape[0])
        while first < end and not self.should_stop(scratch):
            pair_count = min(self.batch // 2, end - first)
            self.write_points(first, pair_count, scratch)
            self.target.evaluate(scratch, gradient, values, values + pad_size(self.batch), 2 * pair_count)
            self.accumulate_gradients(first, pair_count, gradient, sums)
            for k in range(2 * pair_count):
                sums[dim] += values[k]
            first += pair_count
        return 0

    cdef void write_points(self, Py_ssize_t first, Py_ssize_t pair_count, double *z) noexcept nogil:
        """Write each pair to adjacent lanes (blocks, at width 1). Padding lanes repeat the last pair."""
        cdef Py_ssize_t dim = self.target.dim, width = self.target.width, pairs_per_block = max(1, width // 2)
        cdef Py_ssize_t partner_offset = 1 if width > 1 else dim, start, j, k
        cdef double offset
        cdef double *row
        for start in range(ceil_div(pair_count, pairs_per_block)):
            for j in range(dim):
                row = z + 2 * start * pairs_per_block * dim + j * width
                for k in range(pairs_per_block):
                    offset = self.offsets[first + min(start * pairs_per_block + k, pair_count - 1), j]
                    row[2 * k], row[2 * k + partner_offset] = self.loc[j] + offset, self.loc[j] - offset

    cdef void accumulate_gradients(
        self, Py_ssize_t first, Py_ssize_t pair_count, const double *gradient, double *sums
    ) noexcept nogil:
        cdef Py_ssize_t dim = self.target.dim, width = self.target.width, pairs_per_block = max(1, width // 2)
        cdef Py_ssize_t partner_offset = 1 if width > 1 else dim, start, pair, j, k
        cdef double total
        cdef const double *row
        for start in range(ceil_div(pair_count, pairs_per_block)):
            for j in range(dim):
                row, total = gradient + 2 * start * pairs_per_block * dim + j * width, 0
                for k in range(min(pairs_per_block, pair_count - start * pairs_per_block)):
                    total += row[2 * k] + row[2 * k + partner_offset]
                    pair = first + start * pairs_per_block + k
                    self.gradient_differences[pair, j] = row[2 * k] - row[2 * k + partner_offset]
                sums[j] += total

    cdef int finish(self) except -1:
        cdef Py_ssize_t chunk, size = self.sums.shape[0]
        for chunk in range(self.tasks):
            add_multiple(&self.sums[0], 1, self.shared + chunk * pad_size(size), size)
        return 0


def evaluate_pairs(Target target not None, loc, offsets, threads):
    """Return the sum of the values, that of the gradients, and each pair's difference of gradients.

    `offsets` is (pairs, dim), in any layout, which the differences share. The first sum is NaN unless
    all values and gradients are finite.
    """
    cdef PairJob job = PairJob.__new__(PairJob)
    gradient_differences, sums = np.empty_like(offsets), np.zeros(target.dim + 1)
    job.target, job.loc, job.offsets = target, loc, offsets
    job.gradient_differences, job.sums = gradient_differences, sums
    cdef Py_ssize_t dim = target.dim, draws = 2 * job.offsets.shape[0], unit = max(2, target.width), j
    if job.loc.shape[0] != dim or job.offsets.shape[1] != dim or draws == 0:
        raise ValueError(f"loc must have shape ({dim},), and offsets (pairs, {dim}) with pairs >= 1")
    job.batch = unit * ceil_div(min(target.batch, draws), unit)
    job.batch_count = ceil_div(draws, job.batch)
    cdef Py_ssize_t chunk_count = min(
        job.batch_count, max(8, job.batch_count // MIN_CHUNK_BATCHES), MAX_CHUNKS
    )
    chunk_count = 1 if target.needs_gil else min(chunk_count, max(2, MAX_SUM_ELEMENTS // (dim + 1)))
    job.execute(
        chunk_count, chunk_count * pad_size(dim + 1),
        2 * pad_size(job.batch * dim) + pad_size(job.batch) + target.work_size,
        check_thread_limit(threads), draws, &target.seconds_per_point,
    )
    for j in range(dim + 1):
        if not isfinite(job.sums[j]):
            return np.nan, sums[:dim], gradient_differences
    return job.sums[dim], sums[:dim], gradient_differences
