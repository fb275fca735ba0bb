"""The curvature pairs and the two-loop recursion of L-BFGS, for maximisation."""

from libc.math cimport isfinite, sqrt

import numpy as np

from fastelbo._native.vectors cimport add_multiple, dot


cdef class LbfgsHistory:
    """The last `capacity` steps, and the decrease of the gradient over each."""

    cdef double[:, ::1] steps, gradient_differences
    cdef double[::1] curvatures, weights
    cdef Py_ssize_t size, capacity, pair_count
    cdef double initial_scale

    def __init__(self, Py_ssize_t size, Py_ssize_t capacity):
        if size < 1 or capacity < 1:
            raise ValueError("size and capacity must be positive")
        self.size, self.capacity = size, capacity
        self.steps, self.gradient_differences = np.empty((2, capacity, size))
        self.curvatures, self.weights = np.empty((2, capacity))
        self.clear()

    def __len__(self):
        return min(self.pair_count, self.capacity)

    def clear(self):
        self.pair_count, self.initial_scale = 0, 1

    def add_pair(self, const double[::1] step, const double[::1] difference):
        """Store a step and the decrease of the gradient over it, unless their curvature is not positive."""
        if step.shape[0] != self.size or difference.shape[0] != self.size:
            raise ValueError("step and difference must have the history's size")
        cdef double curvature = dot(&step[0], &difference[0], self.size)
        cdef double square = dot(&difference[0], &difference[0], self.size)
        cdef double min_curvature = 1e-10 * sqrt(square) * sqrt(dot(&step[0], &step[0], self.size))
        if not (isfinite(curvature) and curvature > min_curvature and square > 0):
            return
        cdef Py_ssize_t slot = self.pair_count % self.capacity
        self.steps[slot, :] = step
        self.gradient_differences[slot, :] = difference
        self.curvatures[slot] = curvature
        self.initial_scale = curvature / square
        self.pair_count += 1

    def compute_direction(self, const double[::1] gradient, const double[::1] initial_diagonal=None):
        """Return the quasi-Newton step.

        The initial inverse Hessian is `initial_diagonal`, or else the Shanno-Phua multiple of the identity.
        """
        cdef bint has_diagonal = initial_diagonal is not None
        if gradient.shape[0] != self.size or (has_diagonal and initial_diagonal.shape[0] != self.size):
            raise ValueError("gradient and initial_diagonal must have the history's size")
        result = np.array(gradient)
        cdef double[::1] view = result
        cdef double *out = &view[0]
        cdef Py_ssize_t oldest = max(0, self.pair_count - self.capacity), size = self.size, pair, slot, i
        cdef double correction
        with nogil:
            for pair in range(self.pair_count - 1, oldest - 1, -1):
                slot = pair % self.capacity
                self.weights[slot] = dot(&self.steps[slot, 0], out, size) / self.curvatures[slot]
                add_multiple(out, -self.weights[slot], &self.gradient_differences[slot, 0], size)
            for i in range(size):
                out[i] *= initial_diagonal[i] if has_diagonal else self.initial_scale
            for pair in range(oldest, self.pair_count):
                slot = pair % self.capacity
                correction = dot(&self.gradient_differences[slot, 0], out, size) / self.curvatures[slot]
                add_multiple(out, self.weights[slot] - correction, &self.steps[slot, 0], size)
        return result
