from libc.stdint cimport int32_t, int64_t

ctypedef int32_t (*Kernel)(
    const double *z, double *gradient, double *value, double *work, const int64_t *table
) noexcept nogil


cdef class Target:
    cdef readonly Py_ssize_t dim
    cdef readonly int width  # draws in a block: 1, 2, 4, 8 or 16
    cdef readonly Py_ssize_t batch  # draws to pass to evaluate at once: a multiple of width
    cdef readonly Py_ssize_t work_size  # doubles of scratch that evaluate needs
    cdef readonly bint needs_gil  # if so, more threads gain nothing: use the calling thread alone
    cdef double seconds_per_point, seconds_per_draw  # timings for Job.execute
    cdef object build_wide_target  # None, or a function that builds `wide_target`
    cdef Target wide_target
    cdef Py_ssize_t min_wide_draws

    # Return `wide_target` if draws >= min_wide_draws, and otherwise this target.
    cdef Target select_for_draws(self, Py_ssize_t draws)

    # Evaluate `count` draws, which lie in ceil(count / width) consecutive (dim, width) blocks.
    # z and gradient hold that many blocks, and value that many times width. Padding lanes of z must hold
    # valid draws; their results mean nothing. Blocks are aligned to 64 bytes, or to a row if that is
    # less, and work is private to the thread.
    # A value-only target leaves gradient alone. NaN is returned, not raised.
    cdef int evaluate(
        self, const double *z, double *gradient, double *value, double *work, Py_ssize_t count
    ) except -1 nogil

    # Evaluate (count, dim) rows, on several threads if that is faster. gradients may be NULL.
    cdef int evaluate_rows(
        self, const double *z, double *gradients, double *values, Py_ssize_t count, int threads
    ) except -1
