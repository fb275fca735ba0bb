"""Sweeps that regress each coordinate's draws on those of its parents in a sparse triangle B."""

import numpy as np

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport log, sqrt
from libc.string cimport memcpy

from fastelbo._native.simd cimport vectorised
from fastelbo._native.sparse_triangular cimport Pattern
from fastelbo._native.vectors cimport add_multiple, dot, scale_vector


@cython.final
cdef class ParentBasis:
    """A QR factorisation of one row's parents' draws, with mean squares of one.

    It reuses the basis vectors of the leading parents that this row shares with the previous one, so global
    parameters are factorised once. The vector at index `width` is scratch space for the caller.
    """

    cdef Pattern pattern
    cdef double[:, ::1] draws, vectors, weights
    cdef Py_ssize_t first, width, count

    def __init__(self, Pattern pattern, double[:, ::1] draws):
        cdef Py_ssize_t max_width = np.diff(pattern.starts).max()
        if draws.shape[0] != pattern.dim or draws.shape[1] < max_width:
            raise ValueError("each coordinate needs more draws than it has parents")
        self.pattern, self.draws, self.count = pattern, draws, draws.shape[1]
        self.vectors, self.weights = np.empty((max_width, self.count)), np.empty((max_width, max_width))

    cdef void move_to_row(self, Py_ssize_t row) noexcept nogil:
        cdef const Py_ssize_t *columns = &self.pattern.columns[0]
        cdef Py_ssize_t first = self.pattern.starts[row], width = self.pattern.starts[row + 1] - 1 - first
        cdef Py_ssize_t reused_count = 0, k
        while (
            reused_count < min(width, self.width)
            and columns[first + reused_count] == columns[self.first + reused_count]
        ):
            reused_count += 1
        self.first, self.width = first, width
        for k in range(reused_count, width):
            memcpy(&self.vectors[k, 0], &self.draws[columns[first + k], 0], self.count * sizeof(double))
            self.orthonormalise_vector(&self.vectors[k, 0], k)

    cdef void orthonormalise_vector(self, double *vector, Py_ssize_t rank) noexcept nogil:
        apply_gram_schmidt(vector, &self.vectors[0, 0], rank, self.count, &self.weights[rank, 0])
        scale_vector(vector, 1 / self.weights[rank, rank], self.count)


cdef vectorised apply_gram_schmidt(
    double *vector, const double *basis, Py_ssize_t rank, Py_ssize_t count, double *weights
) noexcept nogil:
    """Orthogonalise `vector` against `basis`. weights[rank] receives the residual's root mean square."""
    cdef Py_ssize_t k
    cdef double weight, initial_square = dot(vector, vector, count), residual_square = initial_square
    for k in range(rank):
        weights[k] = 0
    for _ in range(2):
        for k in range(rank):
            weight = dot(vector, basis + k * count, count) / count
            add_multiple(vector, -weight, basis + k * count, count)
            weights[k] += weight
        residual_square = dot(vector, vector, count)
        if residual_square > 1e-4 * initial_square:  # a second pass is needed only after cancellation
            break
    weights[rank] = sqrt(max(residual_square, 1e-30 * initial_square) / count)


def decorrelate_noise(Pattern pattern not None, const double[::1] values, noise):
    """Return noise that is uncorrelated with each row's parents in B^-1 noise, and has mean squares of one.

    The draws B^-1 noise then have exactly the covariance (B'B)^-1 wherever the pattern has an entry.
    """
    result = np.array(noise, np.float64, order="C")
    cdef double[:, ::1] decorrelated = result, draws = np.empty_like(result)
    cdef ParentBasis basis = ParentBasis(pattern, draws)
    pattern.check_sizes(values.shape[0], decorrelated.shape[0])
    cdef Py_ssize_t count = basis.count, row, last, coordinate, entry
    for row in range(pattern.dim):
        PyErr_CheckSignals()
        basis.move_to_row(row)
        last = basis.first + basis.width
        coordinate = pattern.columns[last]
        basis.orthonormalise_vector(&decorrelated[coordinate, 0], basis.width)
        memcpy(&draws[coordinate, 0], &decorrelated[coordinate, 0], count * sizeof(double))
        for entry in range(basis.first, last):
            add_multiple(&draws[coordinate, 0], -values[entry], &draws[pattern.columns[entry], 0], count)
        scale_vector(&draws[coordinate, 0], 1 / values[last], count)
    return result


def refit_precision_factor(
    Pattern pattern not None, const double[::1] values, double[:, ::1] draws, double[:, ::1] gradients
):
    """Return new values for B, such that the gradients at these centred draws are about -B'B draws,
    and the predicted ELBO gain in nats.

    This is Riccati's recursion. From the last row to the first, it regresses a coordinate's gradient on
    the coordinate and its parents, and eliminates it from the parents' gradients, which it overwrites.
    It is exact if the gradients are linear and the pattern holds their matrix.
    """
    cdef ParentBasis basis = ParentBasis(pattern, draws)
    pattern.check_sizes(values.shape[0], gradients.shape[0])
    if gradients.shape[1] != basis.count:
        raise ValueError("draws and gradients must have one shape")
    result = np.empty(pattern.size)
    cdef double[::1] out = result, coefficients = np.empty(basis.vectors.shape[0] + 1)
    cdef double[::1] innovation = np.empty(basis.count), residual = np.empty(basis.count)
    cdef Py_ssize_t count = basis.count, row, first, width, k
    cdef size_t size = count * sizeof(double)
    cdef double measured_curvature, curvature, residual_sd, diagonal, explained, gain = 0
    cdef double *row_gradient
    cdef double *parent
    for row in range(pattern.dim - 1, -1, -1):
        PyErr_CheckSignals()
        basis.move_to_row(row)
        first, width = basis.first, basis.width
        row_gradient, diagonal = &gradients[pattern.columns[first + width], 0], values[first + width]
        innovation[:] = 0
        for k in range(first, first + width + 1):
            add_multiple(&innovation[0], values[k], &draws[pattern.columns[k], 0], count)
        memcpy(&basis.vectors[width, 0], &innovation[0], size)
        basis.orthonormalise_vector(&basis.vectors[width, 0], width)

        memcpy(&residual[0], row_gradient, size)
        scale_vector(&residual[0], 1 / diagonal, count)
        apply_gram_schmidt(&residual[0], &basis.vectors[0, 0], width + 1, count, &coefficients[0])
        residual_sd = coefficients[width + 1] * sqrt(count / max(1.0, count - width - 1.0))
        # The part of the gradient that the parents explain, beyond what they do through the innovation.
        explained, measured_curvature = 0, -coefficients[width] / basis.weights[width, width]
        for k in range(width):
            explained += (coefficients[k] + measured_curvature * basis.weights[width, k]) ** 2
        for k in range(width, -1, -1):
            coefficients[k] /= basis.weights[k, k]
            add_multiple(&coefficients[0], -coefficients[k], &basis.weights[k, 0], k)

        # Where the measured curvature is not clearly positive, increase it. As in Gill and Murray's modified
        # Cholesky factorisation, this bounds the update that a poorly determined row applies to its parents.
        curvature = max(
            measured_curvature, min(-measured_curvature, 1.0), min(residual_sd / sqrt(<double>count), 1.0),
            1e-12
        )
        curvature = max(curvature, explained * min(1.0, 10 * residual_sd))
        gain += 0.5 * (explained / curvature + curvature - 1 - log(curvature))
        add_multiple(row_gradient, (measured_curvature - curvature) * diagonal, &innovation[0], count)
        out[first + width] = sqrt(curvature) * diagonal
        for k in range(width):
            out[first + k] = sqrt(curvature) * (values[first + k] - coefficients[k] / curvature)
            parent = &gradients[pattern.columns[first + k], 0]
            add_multiple(parent, (measured_curvature - curvature) * values[first + k], &innovation[0], count)
            add_multiple(parent, -out[first + k] / out[first + width], row_gradient, count)
    return result, gain
