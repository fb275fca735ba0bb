cimport numpy as cnp
from libc.stdint cimport uint64_t


# An int of at least 1, saturating at the largest Py_ssize_t.
cpdef Py_ssize_t check_positive_integer(object value, str name) except -1

cpdef Py_ssize_t check_draw_count(object draws) except -1

# An aligned, C-ordered float64 array: the argument itself if it is one.
cpdef cnp.ndarray to_real_array(object value, str name)

# A to_real_array of shape (dim,) or (n, dim).
cpdef cnp.ndarray check_points(object z, Py_ssize_t dim)

cpdef uint64_t derive_seed_key(object seed) except? 0


cdef inline double *get_data(cnp.ndarray array) noexcept:
    return <double *>cnp.PyArray_DATA(array)


cdef inline bint has_nan(const double *values, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t k
    cdef double found = 0  # a double and no early exit, so that the loop vectorises on any CPU
    for k in range(count):
        found = 1 if values[k] != values[k] else found
    return found != 0


cdef inline uint64_t mix_bits(uint64_t bits) noexcept nogil:
    """SplitMix64's output function, a bijection."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return bits ^ (bits >> 31)
