# Dot products and updates that sum in one fixed order.

from fastelbo._native.simd cimport unaliased


cdef inline double dot(const double *a, const double *b, Py_ssize_t size) noexcept nogil:
    # Eight partial sums let the compiler vectorise without reordering.
    cdef double sums[8]
    cdef Py_ssize_t i, lane, unrolled_size = size - size % 8
    for lane in range(8):
        sums[lane] = 0
    for i in range(0, unrolled_size, 8):
        for lane in range(8):
            sums[lane] += a[i + lane] * b[i + lane]
    for i in range(unrolled_size, size):
        sums[0] += a[i] * b[i]
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7]


cdef inline void add_multiple(unaliased out, double factor, const double *a, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        out[i] += factor * a[i]


cdef inline void scale_vector(double *vector, double factor, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(size):
        vector[i] *= factor
