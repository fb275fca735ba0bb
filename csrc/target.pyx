"""Every kind of log density behind one call, which evaluates blocks of draws without the GIL."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fastelbo._native.arguments cimport get_data, to_real_array
from fastelbo._native.pool cimport Job, check_thread_limit
from fastelbo._native.simd cimport ceil_div, lanes_to_rows, pad_size, rows_to_lanes

cnp.import_array()

cdef enum:
    MAX_TASKS = 256
    # A Python function gets this many draws at once, or as many as fill 8 MB.
    MAX_CALLBACK_DRAWS = 1024
    MAX_CALLBACK_ELEMENTS = 1 << 20


cdef class Target:
    """A log density and its gradient, as the native loops call them. See target.pxd."""

    def __init__(self, Py_ssize_t dim, int width, Py_ssize_t work_size):
        if width not in (1, 2, 4, 8, 16):
            raise ValueError(f"width must be 1, 2, 4, 8 or 16, not {width}")
        if dim < 0 or work_size < 0:
            raise ValueError(f"dim and work_size must not be negative, but are {dim} and {work_size}")
        self.dim = dim
        self.width = self.batch = width
        self.work_size = work_size

    def register_wide_target(self, Py_ssize_t min_wide_draws, build_wide_target):
        """Use the result of ``build_wide_target()`` for estimates with at least `min_wide_draws` draws."""
        self.min_wide_draws, self.build_wide_target = min_wide_draws, build_wide_target

    cdef Target select_for_draws(self, Py_ssize_t draws):
        if self.build_wide_target is None or draws < self.min_wide_draws:
            return self
        if self.wide_target is None:
            self.wide_target = self.build_wide_target()
        return self.wide_target

    cdef int evaluate(
        self, const double *z, double *gradient, double *value, double *work, Py_ssize_t count
    ) except -1 nogil:
        raise NotImplementedError

    cdef int evaluate_rows(
        self, const double *z, double *gradients, double *values, Py_ssize_t count, int threads
    ) except -1:
        cdef RowsJob job = RowsJob.__new__(RowsJob)
        job.target, job.count = self, count
        job.z, job.gradients, job.values = z, gradients, values
        job.batch = min(self.batch, ceil_div(count, self.width) * self.width)
        job.task_rows = max(1, ceil_div(count, self.batch * MAX_TASKS)) * self.batch
        return job.execute(
            ceil_div(count, job.task_rows), 0,
            2 * pad_size(job.batch * self.dim) + pad_size(job.batch) + self.work_size,
            1 if self.needs_gil else threads, count, &self.seconds_per_point,
        )

    def __call__(self, z, *, bint gradient=True, threads=None):
        """Return the values and the gradients (or None) at (n, dim) points. NaN is returned, not raised."""
        cdef cnp.ndarray points = to_real_array(z, "z")
        if points.ndim != 2 or points.shape[1] != self.dim:
            raise ValueError(f"z must have shape (n, {self.dim}), not {np.shape(points)}")
        cdef Py_ssize_t count = points.shape[0]
        cdef cnp.ndarray values = np.empty(count)
        cdef cnp.ndarray gradients = np.empty((count, self.dim)) if gradient else None
        self.evaluate_rows(
            get_data(points), get_data(gradients) if gradient else NULL, get_data(values), count,
            check_thread_limit(threads),
        )
        return values, gradients


@cython.final
cdef class RowsJob(Job):
    cdef Target target
    cdef const double *z
    cdef double *gradients
    cdef double *values
    cdef Py_ssize_t count, batch, task_rows

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        cdef Py_ssize_t dim = self.target.dim, first = task * self.task_rows, count
        cdef Py_ssize_t end = min(first + self.task_rows, self.count)
        cdef double *gradient = scratch + pad_size(self.batch * dim)
        cdef double *value = gradient + pad_size(self.batch * dim)
        while first < end and not self.should_stop(scratch):
            count = min(self.batch, end - first)
            rows_to_lanes(self.z + first * dim, scratch, count, dim, self.target.width)
            self.target.evaluate(scratch, gradient, value, value + pad_size(self.batch), count)
            memcpy(self.values + first, value, count * sizeof(double))
            if self.gradients != NULL:
                lanes_to_rows(gradient, self.gradients + first * dim, count, dim, self.target.width)
            first += count
        return 0


cdef class KernelTarget(Target):
    """A compiled kernel that evaluates one block, with a draw in each SIMD lane.

    ``address`` is that of a C function ``int32_t kernel(const double *z, double *gradient, double *value,
    double *work, const int64_t *table)``, which returns 1 on success. ``keepalive`` is whatever owns the
    code and the memory that ``table`` points to.
    """

    cdef Kernel kernel
    cdef const int64_t *table
    cdef object keepalive

    def __init__(self, size_t address, dim, width, work_size, table, keepalive):
        Target.__init__(self, dim, width, work_size)
        cdef cnp.ndarray entries = np.ascontiguousarray(table, dtype=np.int64)
        self.kernel = <Kernel>address
        self.table = <const int64_t *>cnp.PyArray_DATA(entries)
        self.keepalive = entries, keepalive

    cdef int evaluate(
        self, const double *z, double *gradient, double *value, double *work, Py_ssize_t count
    ) except -1 nogil:
        cdef Py_ssize_t first = 0, at
        while first < count:
            at = first * self.dim
            if self.kernel(z + at, gradient + at, value + first, work, self.table) != 1:
                raise RuntimeError("the model's compiled kernel failed")
            first += self.width
        return 0


cdef class PointTarget(Target):
    """A compiled function of one point, with a kernel's signature, that is called for each lane in turn.

    Compiled code cannot pass on an exception. Where it fails, ``replay`` is called with the same point,
    as a (1, dim) array, and should raise that exception.
    """

    cdef Kernel kernel
    cdef object replay, keepalive

    def __init__(self, size_t address, dim, width, replay, keepalive):
        Target.__init__(self, dim, width, 2 * dim)
        self.kernel = <Kernel>address
        self.replay = replay
        self.keepalive = keepalive

    cdef int evaluate(
        self, const double *z, double *gradient, double *value, double *work, Py_ssize_t count
    ) except -1 nogil:
        cdef Py_ssize_t dim = self.dim, width = self.width, draw, at, j
        for draw in range(count):
            at = draw // width * width * dim + draw % width
            for j in range(dim):
                work[j] = z[at + j * width]
            if self.kernel(work, work + dim, value + draw, NULL, NULL) != 1:
                self.raise_replayed_error(z + at)
            for j in range(dim):
                gradient[at + j * width] = work[dim + j]
        return 0

    cdef int raise_replayed_error(self, const double *lane) except -1 with gil:
        self.replay(np.array([[lane[j * self.width] for j in range(self.dim)]]))
        raise RuntimeError("the compiled function raised an exception, but not when it was called again")


cdef class CallbackTarget(Target):
    """A Python function from (n, dim) points to (n,) values and (n, dim) gradients."""

    cdef object function

    def __init__(self, function, dim, width):
        Target.__init__(self, dim, width, 0)
        self.function = function
        self.needs_gil = True
        max_draws = min(MAX_CALLBACK_DRAWS, MAX_CALLBACK_ELEMENTS // max(1, self.dim))
        self.batch = max(1, max_draws // width) * width

    cdef int evaluate(
        self, const double *z, double *gradient, double *value, double *work, Py_ssize_t count
    ) except -1 nogil:
        with gil:
            return self.call_function(z, gradient, value, count)

    cdef int call_function(
        self, const double *z, double *gradient, double *value, Py_ssize_t count
    ) except -1:
        cdef cnp.ndarray points = np.empty((count, self.dim))  # the function may keep or change it
        lanes_to_rows(z, get_data(points), count, self.dim, self.width)
        values, gradients = self.function(points)
        values = to_real_array(values, "the value").reshape(count)
        gradients = to_real_array(gradients, "the gradient").reshape(count, self.dim)
        memcpy(value, get_data(values), count * sizeof(double))
        rows_to_lanes(get_data(gradients), gradient, count, self.dim, self.width)
        return 0
