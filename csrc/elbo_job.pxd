from fastelbo._native.estimate cimport Estimate, Moments
from fastelbo._native.family_kernels cimport Block, FamilyKernels, Noise
from fastelbo._native.pool cimport Job
from fastelbo._native.target cimport Target


cdef enum Estimator:
    VALUE_ONLY, ENTROPY, STICKING_THE_LANDING


cdef class ElboJob(Job):
    # Set these, call compute_estimate, and read the results. NaN is returned, not raised.
    cdef Target target
    cdef FamilyKernels kernels  # of the target's dim
    cdef Noise noise
    cdef object noise_keepalive
    cdef Estimator estimator
    cdef double *log_weights  # if not NULL, receives log p - log q of every draw
    cdef object error_model  # if a density, its error is raised at the first draw that is not finite

    cdef Estimate estimate
    cdef object gradient  # None for VALUE_ONLY
    cdef bint gradient_has_nan

    cdef int threads
    cdef Py_ssize_t batch  # draws that a thread's scratch holds: whole blocks
    cdef Py_ssize_t sums_size  # doubles of gradient sums in each chunk
    cdef bint stores_draws  # whether all draws are stored for compute_gradient_from_draws, instead of sums

    cdef int compute_estimate(self, int threads) except -1

    # For compute_estimate, once batch and sums_size are set.
    cdef Py_ssize_t count_chunks(self) noexcept
    cdef int run_chunks(self, Py_ssize_t chunk_count) except -1

    # For run.
    cdef Moments *start_chunk(self, Py_ssize_t chunk) noexcept nogil
    cdef Block partition_scratch(self, double *scratch) noexcept nogil
    cdef int compute_log_weights(self, Block *blocks, Py_ssize_t first, Py_ssize_t count) except -1 nogil


# In shared memory, each chunk has its Moments and then its sums.
cdef enum:
    MOMENTS_SIZE = 8  # doubles


cdef inline double *get_sums(Moments *moments) noexcept nogil:
    return <double *>moments + MOMENTS_SIZE
