"""The threaded loop over the draws of a guide, whose kernel takes params and then noise."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from fastelbo._native.arguments cimport get_data
from fastelbo._native.noise cimport fill_normal
from fastelbo._native.pool cimport Job, check_thread_limit
from fastelbo._native.simd cimport ceil_div, pad_size, rows_to_lanes
from fastelbo._native.target cimport Target

cnp.import_array()

cdef enum:
    MAX_TASKS = 16  # each task has its own gradient sum; the task count is independent of the thread count
    MIN_TASK_BLOCKS = 4


class GuideBase:
    """A q that is compiled into the model's kernel. The estimators delegate to its own methods."""


@cython.final
cdef class GuideJob(Job):
    cdef Target target
    cdef const double *params
    cdef const double *noise
    cdef double *values
    cdef double *gradient
    cdef uint64_t key
    cdef Py_ssize_t param_count, draws, task_draws

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        cdef int width = self.target.width
        cdef Py_ssize_t param_count = self.param_count, noise_dim = self.target.dim - param_count, count, j
        cdef Py_ssize_t lane
        cdef Py_ssize_t draw = task * self.task_draws, end = min(draw + self.task_draws, self.draws)
        cdef double *gradients = scratch + pad_size(self.target.dim * width)
        cdef double *value = gradients + pad_size(param_count * width)
        cdef double *sums = self.shared + task * param_count
        rows_to_lanes(self.params, scratch, 1, param_count, width)
        if self.gradient != NULL:
            memset(sums, 0, param_count * sizeof(double))
        while draw < end and not self.should_stop(scratch):
            count = min(width, end - draw)
            if self.noise == NULL:
                fill_normal(scratch + param_count * width, self.key, draw, noise_dim, width)
            else:
                rows_to_lanes(
                    self.noise + draw * noise_dim, scratch + param_count * width, count, noise_dim, width
                )
            self.target.evaluate(scratch, gradients, value, value + pad_size(width), count)
            memcpy(self.values + draw, value, count * sizeof(double))
            if self.gradient != NULL:
                for lane in range(count):
                    for j in range(param_count):
                        sums[j] += gradients[j * width + lane]
            draw += count
        return 0

    cdef int finish(self) except -1:
        cdef Py_ssize_t task, j
        if self.gradient != NULL:
            for task in range(self.tasks):
                for j in range(self.param_count):
                    self.gradient[j] += self.shared[task * self.param_count + j] / self.draws
        return 0


def evaluate_guide_draws(
    Target target not None, const double[::1] params, Py_ssize_t draws, uint64_t key, cnp.ndarray noise,
    bint gradient, threads,
):
    """Return each draw's value, and the mean gradient in the params (or None). NaN is not raised.

    The noise is generated from `key`, unless `noise` is a validated array.
    """
    cdef GuideJob job = GuideJob.__new__(GuideJob)
    cdef int width = target.width
    cdef Py_ssize_t param_count = params.shape[0]
    cdef cnp.ndarray values = np.empty(draws), mean = np.zeros(param_count) if gradient else None
    job.target, job.param_count, job.draws, job.key = target, param_count, draws, key
    job.params = &params[0]
    job.noise = NULL if noise is None else get_data(noise)
    job.values = get_data(values)
    job.gradient = get_data(mean) if gradient else NULL
    job.task_draws = max(ceil_div(draws, width * MAX_TASKS), MIN_TASK_BLOCKS) * width
    cdef Py_ssize_t tasks = ceil_div(draws, job.task_draws)
    job.execute(
        tasks, tasks * param_count * gradient,
        pad_size(target.dim * width) + pad_size(param_count * width) + pad_size(width) + target.work_size,
        check_thread_limit(threads), draws, &target.seconds_per_draw,
    )
    return values, mean
