from fastelbo._native.vectors cimport add_multiple, scale_vector


cdef class Pattern:
    cdef const Py_ssize_t[::1] starts, columns, rows
    cdef readonly Py_ssize_t dim, size

    cdef check_sizes(self, Py_ssize_t values, Py_ssize_t rows)


cdef inline void solve_in_place(
    Py_ssize_t dim, const Py_ssize_t *starts, const Py_ssize_t *columns, const double *values, double *x,
    Py_ssize_t count,
) noexcept nogil:
    """Replace x, of shape (dim, count), by B^-1 x."""
    cdef Py_ssize_t row, entry, last
    cdef double *row_vector
    for row in range(dim):
        last = starts[row + 1] - 1
        row_vector = x + columns[last] * count
        for entry in range(starts[row], last):
            add_multiple(row_vector, -values[entry], x + columns[entry] * count, count)
        scale_vector(row_vector, 1 / values[last], count)


cdef inline void solve_transposed_in_place(
    Py_ssize_t dim, const Py_ssize_t *starts, const Py_ssize_t *columns, const double *values, double *x,
    Py_ssize_t count,
) noexcept nogil:
    """Replace x, of shape (dim, count), by B^-T x."""
    cdef Py_ssize_t row, entry, last
    cdef double *row_vector
    for row in range(dim - 1, -1, -1):
        last = starts[row + 1] - 1
        row_vector = x + columns[last] * count
        scale_vector(row_vector, 1 / values[last], count)
        for entry in range(starts[row], last):
            add_multiple(x + columns[entry] * count, -values[entry], row_vector, count)
