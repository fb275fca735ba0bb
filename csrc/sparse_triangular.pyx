"""Sparse triangular matrices, applied to many vectors at once.

A `Pattern` lists, for each coordinate in sampling order, the earlier coordinates that it depends on
(its parents, earliest first) and then itself. A matrix B is one value for each entry. Vectors are the
columns of (dim, count) arrays, so the innermost loops run over draws.
"""

import numpy as np

from fastelbo._native.simd cimport vectorised
from fastelbo._native.vectors cimport dot


cdef class Pattern:
    """Row r is columns[starts[r]:starts[r + 1]], and ends with the coordinate that it defines."""

    def __init__(self, starts, columns):
        starts, columns = np.array(starts, np.intp), np.array(columns, np.intp)
        self.dim, self.size = len(starts) - 1, len(columns)
        if self.dim < 1 or starts[0] != 0 or starts[self.dim] != self.size or np.diff(starts).min() < 1:
            raise ValueError("every row needs its diagonal entry")
        if columns.min() < 0 or columns.max() >= self.dim:
            raise ValueError("a column is out of range")
        rows = np.full(self.dim, -1, np.intp)
        rows[columns[starts[1:] - 1]] = np.arange(self.dim)
        is_increasing = np.diff(rows[columns]) > 0
        is_increasing[starts[1:self.dim] - 1] = True
        if rows.min() < 0 or not is_increasing.all():
            raise ValueError("the matrix is not triangular in the given order")
        self.starts, self.columns, self.rows = starts, columns, rows

    cdef check_sizes(self, Py_ssize_t values, Py_ssize_t rows):
        if values != self.size or rows != self.dim:
            raise ValueError("the arrays do not match the pattern")

    def solve(self, const double[::1] values, vectors):
        """B^-1 vectors."""
        result = np.array(vectors, np.float64, order="C")
        cdef double[:, ::1] x = result
        self.check_sizes(values.shape[0], x.shape[0])
        with nogil:
            solve_forward(self.dim, &self.starts[0], &self.columns[0], &values[0], &x[0, 0], x.shape[1])
        return result

    def solve_transposed(self, const double[::1] values, vectors):
        """B^-T vectors."""
        result = np.array(vectors, np.float64, order="C")
        cdef double[:, ::1] x = result
        self.check_sizes(values.shape[0], x.shape[0])
        with nogil:
            solve_backward(self.dim, &self.starts[0], &self.columns[0], &values[0], &x[0, 0], x.shape[1])
        return result

    def compute_outer_product(self, const double[:, ::1] left, const double[:, ::1] right):
        """The entries of left right' that lie in the pattern."""
        self.check_sizes(self.size, left.shape[0])
        if right.shape[0] != self.dim or right.shape[1] != left.shape[1]:
            raise ValueError("left and right must have one shape")
        result = np.empty(self.size)
        cdef double[::1] out = result
        cdef Py_ssize_t row, entry
        cdef const double *row_vector
        with nogil:
            for row in range(self.dim):
                row_vector = &left[self.columns[self.starts[row + 1] - 1], 0]
                for entry in range(self.starts[row], self.starts[row + 1]):
                    out[entry] = dot(row_vector, &right[self.columns[entry], 0], left.shape[1])
        return result

    def compute_variances(self, const double[::1] values):
        """The diagonal of (B'B)^-1, by Takahashi's recurrence. Each row's parents must form a clique."""
        self.check_sizes(values.shape[0], self.dim)
        cdef double[::1] covariance = np.zeros(self.size)
        result = np.empty(self.dim)
        cdef double[::1] out = result
        cdef Py_ssize_t row, first, last, later, earlier, match, end
        cdef double total
        for row in range(self.dim):
            first, last = self.starts[row], self.starts[row + 1] - 1
            for later in range(first, last):
                match = self.starts[self.rows[self.columns[later]]]
                end = self.starts[self.rows[self.columns[later]] + 1]
                for earlier in range(first, later + 1):
                    while match < end and self.columns[match] != self.columns[earlier]:
                        match += 1
                    if match == end:
                        raise ValueError("the pattern is not closed under elimination")
                    covariance[later] -= values[earlier] * covariance[match]
                    if earlier < later:
                        covariance[earlier] -= values[later] * covariance[match]
            total = 0
            for later in range(first, last):
                covariance[later] /= values[last]
                total -= values[later] * covariance[later]
            # The parents' contribution is a variance, but rounding can make it negative.
            covariance[last] = (1 / values[last] + max(total, 0)) / values[last]
            out[self.columns[last]] = covariance[last]
        return result


cdef vectorised solve_forward(
    Py_ssize_t dim, const Py_ssize_t *starts, const Py_ssize_t *columns, const double *values, double *x,
    Py_ssize_t count,
) noexcept nogil:
    solve_in_place(dim, starts, columns, values, x, count)


cdef vectorised solve_backward(
    Py_ssize_t dim, const Py_ssize_t *starts, const Py_ssize_t *columns, const double *values, double *x,
    Py_ssize_t count,
) noexcept nogil:
    solve_transposed_in_place(dim, starts, columns, values, x, count)
