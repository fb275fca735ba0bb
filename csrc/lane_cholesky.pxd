# Sparse Cholesky factorisation Q = L L' of one matrix in each lane. The lanes share a sparsity pattern.

from libc.math cimport fabs, sqrt

from fastelbo._native.simd cimport MAX_WIDTH, unaliased


cdef extern from "lane_cholesky.h" nogil:
    # out[term, lane] = sum over entry of a[entry, lane] * b[indices[entry], term, lane].
    void sum_indexed_products "fe_sum_indexed_products"(
        int width, int terms, Py_ssize_t count, const double *a, const Py_ssize_t *indices, const double *b,
        double *out,
    )

cdef enum:
    PANEL_ROWS = 6  # rows of a supernode that are eliminated together, so that they share loads of L

# The lower triangle in CSR form, closed under fill-in, with sorted columns. Values are (entries, width)
# blocks. A factor holds the reciprocals of its diagonal entries.
cdef struct Triangle:
    Py_ssize_t dim
    const Py_ssize_t *starts
    const Py_ssize_t *columns


cdef inline bint starts_panel(Triangle pattern, Py_ssize_t first) noexcept nogil:
    """Whether each of the next PANEL_ROWS rows extends the previous row's pattern by its own diagonal."""
    cdef const Py_ssize_t *starts = pattern.starts
    cdef Py_ssize_t row
    if first + PANEL_ROWS > pattern.dim:
        return False
    for row in range(first + 1, first + PANEL_ROWS):
        if starts[row + 1] - starts[row] != starts[row] - starts[row - 1] + 1:
            return False
        if pattern.columns[starts[row + 1] - 2] != row - 1:  # then fill-in makes the patterns nested
            return False
    return True


cdef inline void factorise(
    int width, Triangle pattern, double *values, double *work, bint *is_definite
) noexcept nogil:
    """Replace Q by L, by the up-looking algorithm. `work` is (dim * PANEL_ROWS, width), and stays zero.

    A pivot that is not positive clears `is_definite[lane]` and is replaced, so that L L' is definite.
    """
    cdef Py_ssize_t row = 0
    while row < pattern.dim:
        if starts_panel(pattern, row):
            eliminate_rows(width, PANEL_ROWS, pattern, row, values, work, is_definite)
            row += PANEL_ROWS
        else:
            eliminate_rows(width, 1, pattern, row, values, work, is_definite)
            row += 1


cdef inline void eliminate_rows(
    int width, int row_count, Triangle pattern, Py_ssize_t first, double *values, double *work,
    bint *is_definite,
) noexcept nogil:
    cdef double[PANEL_ROWS * MAX_WIDTH] sums
    cdef const Py_ssize_t *starts = pattern.starts
    cdef Py_ssize_t last = first + row_count - 1, entry, column, diagonal, row, lane
    cdef double pivot
    cdef double *target
    for entry in range(starts[last + 1] - starts[last]):
        column = pattern.columns[starts[last] + entry]
        diagonal = starts[column + 1] - 1
        sum_indexed_products(
            width, row_count, diagonal - starts[column], values + starts[column] * width,
            pattern.columns + starts[column], work, sums,
        )
        for row in range(row_count):
            target = values + (starts[first + row] + entry) * width
            if first + row > column:
                scale_difference(
                    width, target, sums + row * width, values + diagonal * width,
                    work + (column * row_count + row) * width,
                )
            elif first + row == column:
                for lane in range(width):
                    pivot = target[lane] - sums[row * width + lane]
                    is_definite[lane] &= pivot > 0
                    target[lane] = pivot if pivot > 0 else fabs(target[lane]) + sums[row * width + lane]
                for lane in range(width):
                    target[lane] = 1 / sqrt(target[lane])
    for entry in range(starts[last], starts[last + 1]):
        for lane in range(row_count * width):
            work[pattern.columns[entry] * row_count * width + lane] = 0


cdef inline void scale_difference(
    int width, unaliased x, const double *subtrahend, const double *factor, unaliased copy
) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(width):
        x[lane] = (x[lane] - subtrahend[lane]) * factor[lane]
        copy[lane] = x[lane]


cdef inline void solve_lower(int width, Triangle pattern, const double *factor, unaliased x) noexcept nogil:
    """Replace the (dim, width) block x by L^-1 x."""
    cdef double[MAX_WIDTH] sums
    cdef Py_ssize_t row, start, diagonal, lane
    for row in range(pattern.dim):
        start, diagonal = pattern.starts[row], pattern.starts[row + 1] - 1
        sum_indexed_products(
            width, 1, diagonal - start, factor + start * width, pattern.columns + start, x, sums
        )
        for lane in range(width):
            x[row * width + lane] = (x[row * width + lane] - sums[lane]) * factor[diagonal * width + lane]


cdef inline void solve_upper(int width, Triangle pattern, const double *factor, unaliased x) noexcept nogil:
    """Replace the (dim, width) block x by L^-T x."""
    cdef double[MAX_WIDTH] solved
    cdef Py_ssize_t row, entry, diagonal, lane
    for row in range(pattern.dim - 1, -1, -1):
        diagonal = pattern.starts[row + 1] - 1
        for lane in range(width):
            solved[lane] = x[row * width + lane] * factor[diagonal * width + lane]
            x[row * width + lane] = solved[lane]
        for entry in range(pattern.starts[row], diagonal):
            subtract_product(width, x + pattern.columns[entry] * width, factor + entry * width, solved)


cdef inline void subtract_product(int width, unaliased x, const double *a, const double *b) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(width):
        x[lane] -= a[lane] * b[lane]
