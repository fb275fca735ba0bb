"""Reductions that the optimiser runs at every step. On a small model, NumPy's call overhead dominates."""

cimport numpy as cnp
from libc.math cimport INFINITY, fabs, isfinite

from fastelbo._native.arguments cimport get_data, has_nan, to_real_array

cnp.import_array()


def compute_max_abs(vector, Py_ssize_t start=0):
    """Return the maximum absolute value of vector[start:], or NaN if any of those elements is NaN."""
    cdef cnp.ndarray array = to_real_array(vector, "vector")
    cdef const double *values = get_data(array)
    cdef Py_ssize_t size = cnp.PyArray_SIZE(array), k
    cdef double max_abs = 0
    if not 0 <= start < size:
        raise ValueError("start must be an index of the vector")
    if has_nan(values + start, size - start):
        return float("nan")
    for k in range(start, size):
        max_abs = max(max_abs, fabs(values[k]))
    return max_abs


def find_best_finite(values, gradients):
    """Return the index of the maximum among rows with a finite value and gradient, or None."""
    cdef cnp.ndarray value_array = to_real_array(values, "values")
    cdef cnp.ndarray gradient_array = to_real_array(gradients, "gradients")
    if value_array.ndim != 1 or gradient_array.ndim != 2 or gradient_array.shape[0] != value_array.shape[0]:
        raise ValueError("gradients must have a row for each value")
    cdef Py_ssize_t dim = gradient_array.shape[1], best_index = -1, row, k
    cdef double best_value = -INFINITY
    for row in range(value_array.shape[0]):
        if best_value < get_data(value_array)[row] < INFINITY:
            for k in range(dim):
                if not isfinite(get_data(gradient_array)[row * dim + k]):
                    break
            else:
                best_index, best_value = row, get_data(value_array)[row]
    return None if best_index < 0 else best_index
