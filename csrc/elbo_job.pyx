"""The loop over draws: noise, draws of q, the target, and the gradient of q's parameters.

The draws are split into chunks of whole blocks, which depend only on the problem's sizes. Each chunk has its
own sums, and these are added in order, so results are bitwise identical for any thread count.
"""

import numpy as np

cimport cython
from libc.math cimport INFINITY, isfinite, isnan
from libc.string cimport memcpy, memset

from fastelbo._native.arguments cimport has_nan
from fastelbo._native.estimate cimport (
    Moments,
    add_observations,
    clear_moments,
    merge_moments,
    summarise_moments,
)
from fastelbo._native.family_kernels cimport Block, get_block, load_noise
from fastelbo._native.pool cimport Job
from fastelbo._native.simd cimport ceil_div, pad_size, vectorised
from fastelbo._native.vectors cimport add_multiple, scale_vector

cdef enum:
    MAX_CHUNKS = 64
    MAX_CACHED_SUM_ELEMENTS = 1 << 16  # doubles, over all chunks, that stay in cache
    MAX_SUM_ELEMENTS = 1 << 25
    AVERAGE_TASK_ELEMENTS = 2048  # sums averaged at a time


cdef class ElboJob(Job):
    """One estimate of the ELBO and, if asked, of its gradient. See elbo_job.pxd."""

    cdef int compute_estimate(self, int threads) except -1:
        cdef bint has_gradient = self.estimator != VALUE_ONLY
        self.threads = threads
        self.batch = min(max(self.target.batch, self.kernels.batch), count_lanes(self))
        self.stores_draws = has_gradient and self.noise.draws <= self.kernels.max_stored_draws
        self.sums_size = pad_size(self.kernels.sums_size) if has_gradient and not self.stores_draws else 0
        cdef Py_ssize_t chunk_count = self.count_chunks()
        while chunk_count > 2 and chunk_count * self.kernels.batch > self.noise.draws:
            chunk_count = max(2, chunk_count // 2)
        return self.run_chunks(chunk_count)

    cdef Py_ssize_t count_chunks(self) noexcept:
        """More chunks allow more threads, but each chunk has sums to clear and to add."""
        cdef Py_ssize_t draws = self.noise.draws, size = MOMENTS_SIZE + self.sums_size
        cdef Py_ssize_t chunk_count = MAX_CHUNKS
        if self.target.needs_gil or draws <= self.target.width:
            return 1
        cdef Py_ssize_t block_count = ceil_div(draws, self.target.width)
        cdef bint has_large_sums = size > 8 * self.kernels.dim  # as for a full-rank q
        while chunk_count > 8 and 4 * chunk_count > block_count:
            chunk_count //= 2
        while chunk_count > 2 and chunk_count * size > MAX_SUM_ELEMENTS:
            chunk_count //= 2
        while (
            chunk_count > 2 and has_large_sums and 32 * chunk_count > draws
            and chunk_count * size > MAX_CACHED_SUM_ELEMENTS
        ):
            chunk_count //= 2
        return min(chunk_count, block_count)

    cdef int run_chunks(self, Py_ssize_t chunk_count) except -1:
        cdef Py_ssize_t dim = self.kernels.dim, noise_dim = self.kernels.noise_dim
        cdef Py_ssize_t shared_size = chunk_count * (MOMENTS_SIZE + self.sums_size)
        if self.stores_draws:
            shared_size += count_lanes(self) * (noise_dim + dim)
        cdef Py_ssize_t scratch_size = (
            pad_size(self.batch * noise_dim) + 2 * pad_size(self.batch * dim) + 2 * pad_size(self.batch)
            + max(self.target.work_size, self.kernels.work_rows * max(self.kernels.batch, self.target.width))
        )
        return self.execute(
            chunk_count, shared_size, scratch_size, self.threads, self.noise.draws,
            &self.target.seconds_per_draw,
        )

    cdef Block partition_scratch(self, double *scratch) noexcept nogil:
        """Partition a thread's scratch into consecutive blocks that hold `batch` draws."""
        cdef Block blocks
        blocks.width = self.target.width
        blocks.noise = scratch
        blocks.z = blocks.noise + pad_size(self.batch * self.kernels.noise_dim)
        blocks.gradient = blocks.z + pad_size(self.batch * self.kernels.dim)
        blocks.log_q = blocks.gradient + pad_size(self.batch * self.kernels.dim)
        blocks.log_weight = blocks.log_q + pad_size(self.batch)
        blocks.work = blocks.log_weight + pad_size(self.batch)
        return blocks

    cdef Moments *start_chunk(self, Py_ssize_t chunk) noexcept nogil:
        """Clear a chunk's moments and sums."""
        cdef Moments *moments = get_moments(self, chunk)
        clear_moments(moments)
        memset(get_sums(moments), 0, self.sums_size * sizeof(double))
        return moments

    cdef int run(self, Py_ssize_t chunk, double *scratch) except -1 nogil:
        cdef Py_ssize_t width = self.target.width, total = ceil_div(self.noise.draws, width), count, offset
        cdef Py_ssize_t first = total * chunk // self.tasks * width
        cdef Py_ssize_t end = min(total * (chunk + 1) // self.tasks * width, self.noise.draws)
        cdef Moments *moments = self.start_chunk(chunk)
        cdef Block blocks = self.partition_scratch(scratch)
        while first < end and not isnan(moments.total) and not self.should_stop(scratch):
            count = min(self.batch, end - first)
            self.compute_log_weights(&blocks, first, count)
            add_observations(moments, blocks.log_weight, count)
            if self.log_weights != NULL:
                memcpy(self.log_weights + first, blocks.log_weight, count * sizeof(double))
            if self.estimator != VALUE_ONLY:
                pull_back_gradients(self, &blocks, first, count, get_sums(moments))
            first += count

        if isnan(moments.total) and self.log_weights != NULL:
            for offset in range(first, end):
                self.log_weights[offset] = moments.total
        return 0

    cdef int compute_log_weights(self, Block *blocks, Py_ssize_t first, Py_ssize_t count) except -1 nogil:
        """Generate `count` draws from index `first`, with their log weights and gradients of log p."""
        cdef Py_ssize_t noise_dim = self.kernels.noise_dim, offset = 0
        cdef Block block
        while offset < count:
            block = get_block(blocks, offset, self.kernels.dim, noise_dim)
            load_noise(&self.noise, &block, noise_dim, first + offset, min(block.width, count - offset))
            offset += block.width
        self.kernels.draw_blocks(blocks, count)
        self.target.evaluate(blocks.z, blocks.gradient, blocks.log_weight, blocks.work, count)
        if self.error_model is not None:
            with gil:
                raise_if_non_finite(self, blocks, count)
        for offset in range(count):
            blocks.log_weight[offset] -= blocks.log_q[offset]
        return 0

    cdef int finish(self) except -1:
        cdef Py_ssize_t chunk, size = self.kernels.sums_size
        cdef Moments *moments = get_moments(self, 0)
        for chunk in range(1, self.tasks):
            merge_moments(moments, get_moments(self, chunk))
        self.estimate = summarise_moments(moments)
        if self.estimator == VALUE_ONLY:
            return 0

        self.gradient_has_nan = False
        cdef Block stored
        if self.stores_draws:
            stored = get_stored_blocks(self)
            self.gradient = self.kernels.compute_gradient_from_draws(
                &stored, self.noise.draws, self.estimator == ENTROPY, self.threads, &self.gradient_has_nan
            )
            return 0

        cdef AverageJob averaging
        cdef double seconds_per_unit = 2e-10  # to add one double that is not in the L1 cache
        if size <= AVERAGE_TASK_ELEMENTS:
            average_sums(self, 0, size)
        else:
            averaging = AverageJob.__new__(AverageJob)
            averaging.job = self
            averaging.execute(
                ceil_div(size, AVERAGE_TASK_ELEMENTS), 0, 1, self.threads, size * self.tasks,
                &seconds_per_unit
            )
        self.gradient = self.kernels.build_gradient(get_sums(moments), self.estimator == ENTROPY)
        return 0


cdef inline Py_ssize_t count_lanes(ElboJob job) noexcept nogil:
    """The number of draws, rounded up to whole blocks."""
    return job.noise.draws + (-job.noise.draws & (job.target.width - 1))


cdef inline Moments *get_moments(ElboJob job, Py_ssize_t chunk) noexcept nogil:
    return <Moments *>(job.shared + chunk * (MOMENTS_SIZE + job.sums_size))


cdef Block get_stored_blocks(ElboJob job) noexcept nogil:
    """The noise and gradients of all draws, which follow the last chunk in shared memory."""
    cdef Block stored
    stored.width = job.target.width
    stored.noise = <double *>get_moments(job, job.tasks)
    stored.gradient = stored.noise + count_lanes(job) * job.kernels.noise_dim
    stored.z = stored.log_q = stored.log_weight = stored.work = NULL
    return stored


cdef void pull_back_gradients(
    ElboJob job, Block *blocks, Py_ssize_t first, Py_ssize_t count, double *sums
) noexcept nogil:
    """Add the draws' contribution to the gradient sums, or store the draws if `stores_draws`."""
    cdef Py_ssize_t dim = job.kernels.dim, noise_dim = job.kernels.noise_dim
    cdef Py_ssize_t padding = -count & (blocks.width - 1), lane_count = count + padding
    cdef bint use_stl = job.estimator == STICKING_THE_LANDING
    cdef Block last, stored
    if padding:  # with no noise and no gradient, a lane adds nothing
        last = get_block(blocks, lane_count - blocks.width, dim, noise_dim)
        clear_last_lanes(last.noise, noise_dim, last.width, padding)
        clear_last_lanes(last.gradient, dim, last.width, padding)
    if job.stores_draws:
        if use_stl:
            job.kernels.subtract_score_blocks(blocks, count)
        stored = get_stored_blocks(job)
        memcpy(stored.noise + first * noise_dim, blocks.noise, lane_count * noise_dim * sizeof(double))
        memcpy(stored.gradient + first * dim, blocks.gradient, lane_count * dim * sizeof(double))
    else:
        job.kernels.pull_back_blocks(blocks, count, use_stl, sums)


cdef void clear_last_lanes(double *block, Py_ssize_t rows, int width, Py_ssize_t lane_count) noexcept nogil:
    cdef Py_ssize_t j, lane
    for lane in range(width - lane_count, width):
        for j in range(rows):
            block[j * width + lane] = 0


cdef int raise_if_non_finite(ElboJob job, const Block *blocks, Py_ssize_t count) except -1:
    """Raise the model's error at the first draw that has one. `log_weight` still holds log p."""
    cdef Py_ssize_t dim = job.kernels.dim, width = blocks.width, draw, j, start
    cdef bint finite
    for draw in range(count):
        start = draw // width * width * dim + draw % width
        finite = True
        for j in range(0 if job.estimator == VALUE_ONLY else dim):
            finite &= isfinite(blocks.gradient[start + j * width]) != 0
        if not blocks.log_weight[draw] < INFINITY:
            problem = f"the log density is {'NaN' if isnan(blocks.log_weight[draw]) else '+inf'}"
        elif not finite:
            problem = "the gradient is not finite"
        else:
            continue
        point = np.array([blocks.z[start + j * width] for j in range(dim)])
        raise job.error_model._make_non_finite_error(problem, point)
    return 0


cdef vectorised average_sums(ElboJob job, Py_ssize_t start, Py_ssize_t end) noexcept nogil:
    """Replace elements start .. end - 1 of the first chunk's sums by the mean over all draws."""
    cdef double *sums = get_sums(get_moments(job, 0)) + start
    cdef Py_ssize_t chunk
    for chunk in range(1, job.tasks):
        add_multiple(sums, 1, get_sums(get_moments(job, chunk)) + start, end - start)
    scale_vector(sums, 1.0 / job.noise.draws, end - start)
    if has_nan(sums, end - start):
        job.gradient_has_nan = True


@cython.final
cdef class AverageJob(Job):
    """Parallelises the averaging of long sums, which would otherwise limit the speedup from threads."""

    cdef ElboJob job

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        average_sums(
            self.job, task * AVERAGE_TASK_ELEMENTS,
            min((task + 1) * AVERAGE_TASK_ELEMENTS, self.job.kernels.sums_size)
        )
        return 0
