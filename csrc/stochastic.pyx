"""The stochastic optimiser's loop: read a batch, draw noise, call the kernel, take an Adam step.

An expensive batch is split into shards, which threads evaluate in parallel. Each shard has its own rows,
noise and gradient, and the gradients are added in a fixed order, so results are bitwise identical for any
thread count.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport copysign, isfinite, sqrt
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from fastelbo._native.arguments cimport get_data
from fastelbo._native.batches cimport (
    CACHE_LINE_BYTES,
    BatchReader,
    Table,
    gather_rows,
    prefetch_bytes,
    select_rows,
)
from fastelbo._native.noise cimport fill_normal
from fastelbo._native.pool cimport Job, atomic_llong, check_thread_limit
from fastelbo._native.simd cimport ceil_div, pad_size, unaliased, vectorised
from fastelbo._native.target cimport Target

cnp.import_array()

cdef extern from "<stdatomic.h>" nogil:
    long long atomic_load(atomic_llong *)
    void atomic_store(atomic_llong *, long long)

cdef extern from "threads.h" nogil:
    void yield_core "fe_yield"()

cdef enum:
    MAX_SHARDS = 8
    MIN_READ_AHEAD_STEPS = 8  # fewer steps do not amortise waking the read-ahead thread
    PARAMS_PER_TASK = 4096  # shared params that one task updates

# Layout of Adam's state for a group of params. The header holds the bias correction of the second moments,
# and the number of iterates in TOTALS. Four arrays follow; a row's record has a fifth, with its params.
cdef enum:
    BIAS_CORRECTION, AVERAGED_COUNT, HEADER_SIZE
cdef enum:
    FIRST_MOMENTS, SECOND_MOMENTS, TOTALS, STEP_SIZES, POINT

cdef double BETA1 = 0.9
# A large BETA2 keeps the step size nearly independent of the current gradient. Dependence would bias the
# optimum.
cdef double BETA2 = 0.999
cdef double ROW_BETA2 = 0.99  # a row is updated only once per epoch
cdef double EPSILON = 1e-12


cdef inline void apply_adam_update(
    Py_ssize_t size, unaliased point, unaliased first_moment, unaliased second_moment, unaliased total,
    const double *step_sizes, const double *gradient, double beta2, double correction, bint averaging,
) noexcept nogil:
    cdef double beta1 = BETA1, epsilon = EPSILON, derivative
    cdef Py_ssize_t k
    for k in range(size):
        derivative = gradient[k]
        first_moment[k] = beta1 * first_moment[k] + (1 - beta1) * derivative
        second_moment[k] = beta2 * second_moment[k] + (1 - beta2) * derivative * derivative
        point[k] += step_sizes[k] * correction * first_moment[k] / (sqrt(second_moment[k]) + epsilon)
        if averaging:
            total[k] += point[k]


cdef inline void update_header(double *state, double beta2, bint averaging) noexcept nogil:
    state[BIAS_CORRECTION] = beta2 * state[BIAS_CORRECTION] + (1 - beta2)
    state[AVERAGED_COUNT] += averaging


cdef vectorised update_params(
    double *state, Py_ssize_t size, Py_ssize_t first, Py_ssize_t count, double *point,
    const double *gradient, double beta2, bint averaging,
) noexcept nogil:
    """Update params first .. first + count - 1, out of the `size` that `state` covers."""
    cdef double *fields = state + HEADER_SIZE + first
    apply_adam_update(
        count, point + first, fields + FIRST_MOMENTS * size, fields + SECOND_MOMENTS * size,
        fields + TOTALS * size, fields + STEP_SIZES * size, gradient + first, beta2,
        sqrt(state[BIAS_CORRECTION]), averaging,
    )


cdef vectorised add_vector(unaliased total, const double *term, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t k
    for k in range(size):
        total[k] += term[k]


cdef void flip_signs(
    double *noise, const uint8_t *masks, Py_ssize_t size, uint64_t flips, bint two_point
) noexcept nogil:
    """Multiply noise[k] by the entry (masks[k], flips) of the Hadamard matrix of order 256.

    Over the first 2^n values of `flips`, the product of two entries with different masks below 2^n sums to
    zero, and so does each entry with an odd mask.
    """
    cdef Py_ssize_t k
    cdef uint64_t bits
    for k in range(size):
        bits = flips & masks[k]
        bits ^= bits >> 4
        bits ^= bits >> 2
        bits ^= bits >> 1
        noise[k] = (1.0 - 2 * <int>(bits & 1)) * (copysign(1, noise[k]) if two_point else noise[k])


cdef cnp.ndarray allocate_aligned(Py_ssize_t rows, Py_ssize_t size):
    """Return zeros, in rows of at least `size` elements that are each aligned to a cache line."""
    cdef Py_ssize_t width = pad_size(size + 1)
    cdef cnp.ndarray block = np.zeros(rows * width + 8)
    cdef Py_ssize_t start = (-<size_t>get_data(block)) % CACHE_LINE_BYTES // 8
    return block[start : start + rows * width].reshape(rows, width)


@cython.final
cdef class AdamOptimiser:
    """Adam on one-point kernels, whose input is the shared params, the local ones of their rows, and noise.

    A point holds `shared` params, and then a (length, width) table for each of `local_widths`. Only the
    batch's rows of a table are touched. `arrays` are the data, each of shape (length, width).
    `shards` pairs each kernel with the (size, width) arrays from which it reads its rows of those.
    """

    cdef readonly Py_ssize_t dim
    cdef Py_ssize_t shards, shared, local, length, size, noise_start, noise_size, value_index
    cdef object keepalive
    cdef BatchReader reader
    cdef int threads
    cdef double seconds_per_gradient, seconds_per_update, seconds_per_step
    # One entry or row for each shard.
    cdef void *targets[MAX_SHARDS]
    cdef size_t[:, ::1] batches
    cdef int64_t[:, ::1] rows, next_rows
    cdef double[:, ::1] z, gradients, work

    cdef Py_ssize_t[::1] widths
    cdef double[::1] state, row_gradient
    cdef double[:, ::1] records  # a row's state and then its params, adjacent to share cache lines

    # State of the current run.
    cdef uint64_t key, flips
    cdef const uint8_t[::1] sign_masks
    cdef int64_t step, end
    cdef bint moving, averaging, summing, two_point
    cdef double total

    def __init__(
        self, shards, Py_ssize_t shared, local_widths, arrays, Py_ssize_t length, Py_ssize_t size, threads
    ):
        cdef Target target = shards[0][0]
        cdef Py_ssize_t local = sum(local_widths), count = len(shards), k
        self.shards, self.shared, self.local, self.length, self.size = count, shared, local, length, size
        self.dim, self.noise_start = shared + length * local, shared + size * local
        self.noise_size, self.value_index = target.dim - self.noise_start, pad_size(self.noise_start)
        if count > MAX_SHARDS or self.noise_size < 0 or not 0 < count * size <= length:
            raise ValueError("the kernels do not match the params and the batch")
        self.keepalive, self.reader = shards, BatchReader(arrays, length, size)
        self.threads = check_thread_limit(threads)
        self.batches = np.array(
            [[x.ctypes.data for x in shard_batches] for _, shard_batches in shards], np.uintp
        )
        for k, (target, batches) in enumerate(shards):
            self.targets[k] = <void *>target
            if [x.nbytes for x in batches] != [8 * size * x.shape[1] for x in arrays]:
                raise ValueError("the data do not match their batches")
        self.rows, self.next_rows = np.zeros((2, count, size), np.int64)
        self.z, self.work = allocate_aligned(count, target.dim), allocate_aligned(count, target.work_size)
        self.gradients = allocate_aligned(count, self.value_index + 1)
        self.widths, self.row_gradient = np.array(local_widths, np.intp), np.zeros(local)
        self.sign_masks = np.ones(self.noise_size, np.uint8)
        self.state = np.zeros(HEADER_SIZE + POINT * shared)
        self.records = np.zeros((length if local else 0, HEADER_SIZE + (POINT + 1) * local))

    cdef list get_field_views(self, int field):
        """Return views of one field of the state, in the order of a point's coordinates."""
        cdef Py_ssize_t start = HEADER_SIZE + field * self.shared
        shared = self.z[0, : self.shared] if field == POINT else self.state[start : start + self.shared]
        views, start = [np.asarray(shared)], HEADER_SIZE + field * self.local
        for width in self.widths:
            views.append(np.asarray(self.records)[:, start : start + width])
            start += width
        return views

    def start(self, point, step_sizes):
        """Set the current point and each coordinate's step size, and reset Adam's state."""
        np.asarray(self.state).fill(0)
        np.asarray(self.records).fill(0)
        for field, values in [(POINT, point), (STEP_SIZES, np.broadcast_to(step_sizes, self.dim))]:
            for view in self.get_field_views(field):
                view[...], values = values[: view.size].reshape(view.shape), values[view.size :]
        np.asarray(self.z)[1:, : self.shared] = point[: self.shared]

    def compute_average(self):
        """Return the mean of the points that were marked for averaging, or the last one if none was."""
        row_counts = np.asarray(self.records)[:, AVERAGED_COUNT, None]
        counts = [self.state[AVERAGED_COUNT]] + [row_counts] * len(self.widths)
        return np.concatenate([
            np.divide(total, count, out=point.copy(), where=count > 0).ravel()
            for point, total, count in zip(self.get_field_views(POINT), self.get_field_views(TOTALS), counts)
        ])

    def run(self, uint64_t key, int64_t first, int64_t steps, *, bint moving=True, bint averaging=False):
        """Take `steps` steps and return the sum of their values. A non-finite value ends the run."""
        self.moving, self.averaging, self.summing = moving, averaging, False
        self.flips, self.two_point = 0, False
        return self.take_steps(key, first, steps)

    def set_sign_masks(self, const uint8_t[::1] masks not None):
        """Set the `masks` of `flip_signs` for later calls of `measure`."""
        if masks.shape[0] != self.noise_size:
            raise ValueError(f"masks must have length {self.noise_size}, not {masks.shape[0]}")
        self.sign_masks = masks

    def measure(self, uint64_t key, int64_t first, int64_t steps, *, uint64_t flips, bint two_point):
        """Like `run`, but add the gradients to the gradient sum instead of updating the params.

        The noise is rounded to -1 or 1 if `two_point`, and its signs are changed as `flip_signs` says.
        """
        self.moving, self.averaging, self.summing = False, False, True
        self.flips, self.two_point = flips, two_point
        return self.take_steps(key, first, steps)

    def get_gradient_sum(self):
        """Return the sum of the gradients that were measured since `start`."""
        return np.concatenate([total.ravel() for total in self.get_field_views(TOTALS)]) / self.shards

    cdef object take_steps(self, uint64_t key, int64_t first, int64_t steps):
        self.key, self.step, self.end, self.total = key, first, first + steps, 0
        self.reader.reset_slots(first)
        self.select_next_rows(first)
        if self.shards == 1:
            tasks = 1 + (steps >= MIN_READ_AHEAD_STEPS and self.reader.should_read_ahead())
            StepLoopJob(self).execute(tasks, 0, 0, self.threads, max(steps, 1), &self.seconds_per_step)
            return self.total
        cdef Job gradient_job = ShardGradientJob(self), update_job = SharedUpdateJob(self)
        while self.begin_step():
            gradient_job.execute(self.shards, 0, 0, self.threads, 1, &self.seconds_per_gradient)
            if self.end_step():
                update_job.execute(
                    ceil_div(self.shared, PARAMS_PER_TASK), 0, 0, self.threads, 1, &self.seconds_per_update
                )
        return self.total

    cdef void select_next_rows(self, int64_t step) noexcept nogil:
        if self.length > 1:
            select_rows(&self.next_rows[0, 0], self.key, step, self.shards * self.size, self.length)

    cdef bint begin_step(self) noexcept nogil:
        """Return whether a step remains. The next step's rows are selected now, for prefetching."""
        if self.step == self.end or not isfinite(self.total):
            return False
        memcpy(&self.rows[0, 0], &self.next_rows[0, 0], self.shards * self.size * sizeof(int64_t))
        self.select_next_rows(self.step + 1)
        return True

    cdef int evaluate_shard(self, Py_ssize_t shard) except -1 nogil:
        cdef double *z = &self.z[shard, 0]
        cdef double *gradient = &self.gradients[shard, 0]
        cdef int64_t *rows = &self.rows[shard, 0]
        cdef Py_ssize_t k, column_offset = 0
        cdef Table table
        self.reader.read_batch(self.step, rows, &self.batches[shard, 0])
        for k in range(self.widths.shape[0]):
            table.start = <const char *>&self.records[0, HEADER_SIZE + POINT * self.local + column_offset]
            table.row_stride, table.stride, table.width = self.records.strides[0], 8, self.widths[k]
            gather_rows(&table, rows, self.size, <char *>(z + self.shared + column_offset * self.size))
            column_offset += self.widths[k]
        fill_normal(z + self.noise_start, self.key, self.step * self.shards + shard, self.noise_size, 1)
        if self.summing:
            flip_signs(z + self.noise_start, &self.sign_masks[0], self.noise_size, self.flips, self.two_point)
        return (<Target>self.targets[shard]).evaluate(
            z, gradient, gradient + self.value_index, &self.work[shard, 0], 1
        )

    cdef bint end_step(self) noexcept nogil:
        """Count the step's value and move its rows. Say whether the shared params are to move too."""
        cdef Py_ssize_t shard
        self.step += 1
        for shard in range(self.shards):
            self.total += self.gradients[shard, self.value_index] / self.shards
        if not ((self.moving or self.summing) and isfinite(self.total)):
            return False
        for shard in range(self.shards if self.local else 0):
            self.update_local_params(shard)
        update_header(&self.state[0], BETA2, self.averaging)
        return True

    cdef void update_shared_params(self, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t shard
        for shard in range(1, self.shards):
            add_vector(&self.gradients[0, first], &self.gradients[shard, first], count)
        if self.summing:
            add_vector(
                &self.state[HEADER_SIZE + TOTALS * self.shared + first], &self.gradients[0, first], count
            )
            return
        update_params(
            &self.state[0], self.shared, first, count, &self.z[0, 0], &self.gradients[0, 0], BETA2,
            self.averaging,
        )
        for shard in range(1, self.shards):
            memcpy(&self.z[shard, first], &self.z[0, first], count * sizeof(double))

    cdef void update_local_params(self, Py_ssize_t shard) noexcept nogil:
        cdef const double *gradient = &self.gradients[shard, self.shared]
        cdef Py_ssize_t batch_index, k, j, column_offset, width
        cdef double *record
        for batch_index in range(self.size):
            # Prefetch the next batch's records during this update.
            prefetch_bytes(
                <const char *>&self.records[self.next_rows[shard, batch_index], 0], self.records.strides[0]
            )
            column_offset = 0
            for k in range(self.widths.shape[0]):
                width = self.widths[k]
                for j in range(width):
                    self.row_gradient[column_offset + j] = gradient[
                        column_offset * self.size + batch_index * width + j
                    ]
                column_offset += width
            record = &self.records[self.rows[shard, batch_index], 0]
            if self.summing:
                add_vector(record + HEADER_SIZE + TOTALS * self.local, &self.row_gradient[0], self.local)
                continue
            update_header(record, ROW_BETA2, self.averaging)
            update_params(
                record, self.local, 0, self.local, record + HEADER_SIZE + POINT * self.local,
                &self.row_gradient[0], ROW_BETA2, self.averaging,
            )


cdef class AdamJob(Job):
    cdef AdamOptimiser optimiser

    def __init__(self, AdamOptimiser optimiser):
        self.optimiser = optimiser


@cython.final
cdef class StepLoopJob(AdamJob):
    """Task 0 takes all the steps of a run with one shard. Task 1 meanwhile reads its data ahead."""

    cdef atomic_llong finished

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        if task == 0:
            while self.optimiser.begin_step():
                self.optimiser.evaluate_shard(0)
                if self.optimiser.end_step():
                    self.optimiser.update_shared_params(0, self.optimiser.shared)
            atomic_store(&self.finished, True)
        while not (atomic_load(&self.finished) or self.should_stop(scratch)):
            if not self.optimiser.reader.read_ahead(self.optimiser.key, self.optimiser.end):
                yield_core()
        return 0


@cython.final
cdef class ShardGradientJob(AdamJob):
    """A task for each shard of one step."""

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        return self.optimiser.evaluate_shard(task)


@cython.final
cdef class SharedUpdateJob(AdamJob):
    """A task for each block of the shared params."""

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        self.optimiser.update_shared_params(
            task * PARAMS_PER_TASK, min(PARAMS_PER_TASK, self.optimiser.shared - task * PARAMS_PER_TASK)
        )
        return 0
