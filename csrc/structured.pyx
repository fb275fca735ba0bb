"""The kernels of the low-rank and sparse-precision Gaussians.

Both have a factor I + VV', which they apply through the matrices K and G of `LowRankUpdate`. For noise (e,
f), the residual is t = G f - K'e, and the conditioned noise is e + K t.
"""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy, memset

from fastelbo._native.arguments cimport get_data, to_real_array
from fastelbo._native.family_kernels cimport Block, FamilyKernels, create_gradient, write_gaussian_log_q
from fastelbo._native.simd cimport MAX_WIDTH, specialise, unaliased, vectorised
from fastelbo._native.sparse_triangular cimport solve_in_place, solve_transposed_in_place
from fastelbo._native.vectors cimport add_multiple

cnp.import_array()


cdef enum Operation:
    DRAW, SUBTRACT_SCORE, ACCUMULATE


cdef struct Parameters:
    Py_ssize_t dim, rank, entries
    const double *loc
    const double *values  # the SDs, or the entries of the sparse triangle B
    const double *factor  # (dim, rank)
    const double *axes  # K, (dim, rank)
    const double *mixing  # G, (rank, rank)
    const Py_ssize_t *starts
    const Py_ssize_t *columns


cdef class StructuredKernels(FamilyKernels):
    """The sums are the gradients of loc, of the values and of the factor."""

    cdef Parameters q
    cdef double max_log_q
    cdef object keepalive, algebra
    cdef str values_name

    def __init__(self, loc, values, algebra, max_log_q, values_name):
        loc, values = to_real_array(loc, "loc"), to_real_array(values, "values")
        factor = to_real_array(algebra.factor, "factor")
        axes = to_real_array(algebra.low_rank_update.axes, "axes")
        mixing = to_real_array(algebra.low_rank_update.mixing, "mixing")
        self.keepalive = [loc, values, factor, axes, mixing]
        self.algebra, self.max_log_q, self.values_name = algebra, max_log_q, values_name
        self.q.loc, self.q.values, self.q.factor = get_data(loc), get_data(values), get_data(factor)
        self.q.axes, self.q.mixing = get_data(axes), get_data(mixing)
        self.q.dim, self.q.rank, self.q.entries = loc.size, factor.shape[1], values.size
        self.dim, self.noise_dim = loc.size, loc.size + self.q.rank
        self.sums_size = loc.size + values.size + factor.size

    cdef void write_log_q(self, Block *block) noexcept nogil:
        """Write log q. The first `rank` work rows hold the residual, which is independent of z."""
        cdef Py_ssize_t k, lane
        write_gaussian_log_q(block, self.noise_dim, self.max_log_q)
        for k in range(self.q.rank):
            for lane in range(block.width):
                block.log_q[lane] += 0.5 * block.work[k * block.width + lane] ** 2

    cdef object build_gradient(self, const double *means, bint add_entropy):
        flat = np.empty(self.sums_size)
        memcpy(get_data(flat), means, self.sums_size * sizeof(double))
        end = self.dim + self.q.entries
        values, factor = flat[self.dim:end], flat[end:].reshape(self.dim, self.q.rank)
        if add_entropy:
            values_gradient, factor_gradient = self.algebra.compute_entropy_gradient()
            values += values_gradient
            factor += factor_gradient
        gradient = create_gradient(flat[:self.dim])
        setattr(gradient, self.values_name, values)
        gradient.factor = factor
        return gradient


@cython.final
cdef class LowRankKernels(StructuredKernels):
    def __init__(self, loc, covariance, max_log_q):
        StructuredKernels.__init__(self, loc, covariance.scale, covariance, max_log_q, "scale")
        self.work_rows = self.dim + self.q.rank

    cdef void draw_block(self, Block *block) noexcept nogil:
        apply_low_rank_operation(&self.q, DRAW, block, NULL)
        self.write_log_q(block)

    cdef void subtract_score(self, Block *block) noexcept nogil:
        apply_low_rank_operation(&self.q, SUBTRACT_SCORE, block, NULL)

    cdef void accumulate_gradient(self, Block *block, double *sums) noexcept nogil:
        apply_low_rank_operation(&self.q, ACCUMULATE, block, sums)


@cython.final
cdef class SparseKernels(StructuredKernels):
    def __init__(self, loc, precision, max_log_q):
        StructuredKernels.__init__(self, loc, precision.values, precision, max_log_q, "values")
        cdef const Py_ssize_t[::1] starts = precision.structure.starts, columns = precision.structure.columns
        self.keepalive += [starts, columns]
        self.q.starts, self.q.columns = &starts[0], &columns[0]
        self.work_rows = 4 * self.dim + 3 * self.q.rank

    cdef void draw_block(self, Block *block) noexcept nogil:
        apply_sparse_operation(&self.q, DRAW, block, NULL)
        self.write_log_q(block)

    cdef void subtract_score(self, Block *block) noexcept nogil:
        apply_sparse_operation(&self.q, SUBTRACT_SCORE, block, NULL)

    cdef void accumulate_gradient(self, Block *block, double *sums) noexcept nogil:
        apply_sparse_operation(&self.q, ACCUMULATE, block, sums)


cdef vectorised apply_low_rank_operation(
    const Parameters *q, Operation operation, Block *block, double *sums
) noexcept nogil:
    specialise(run_low_rank_operation, block.width, q, operation, block, sums)


cdef vectorised apply_sparse_operation(
    const Parameters *q, Operation operation, Block *block, double *sums
) noexcept nogil:
    if operation == ACCUMULATE:
        specialise(accumulate_sparse_gradient, block.width, q, block, sums)
    elif operation == DRAW:
        specialise(draw_sparse, block.width, q, block)
    else:
        specialise(subtract_sparse_score, block.width, q, block)


cdef inline void run_low_rank_operation(
    int width, const Parameters *q, Operation operation, Block *block, double *sums
) noexcept nogil:
    cdef const double *factor_noise = block.noise + q.dim * width
    cdef double *conditioned = block.work + q.rank * width
    cdef Py_ssize_t j, lane
    if operation == ACCUMULATE:
        add_lanes(width, q.dim, sums, block.gradient)
        for j in range(q.dim):
            sums[q.dim + j] += dot_lanes(width, block.gradient + j * width, block.noise + j * width)
        add_outer(width, q, sums + 2 * q.dim, 1, block.gradient, factor_noise)
        return
    compute_residual(width, q, block.noise, block.work)
    if operation == DRAW:
        for j in range(q.dim):
            for lane in range(width):
                block.z[j * width + lane] = q.loc[j] + q.values[j] * block.noise[j * width + lane]
        add_product(width, q.dim, q.rank, block.z, 1, q.factor, factor_noise)
    else:
        compute_conditioned_noise(width, q, block.noise, block.work, conditioned)
        for j in range(q.dim):
            add_multiple(block.gradient + j * width, 1 / q.values[j], conditioned + j * width, width)


cdef inline void draw_sparse(int width, const Parameters *q, Block *block) noexcept nogil:
    cdef Py_ssize_t j, lane
    compute_residual(width, q, block.noise, block.work)
    compute_conditioned_noise(width, q, block.noise, block.work, block.z)
    solve_triangular(width, q, block.z)
    for j in range(q.dim):
        for lane in range(width):
            block.z[j * width + lane] += q.loc[j]


cdef inline void subtract_sparse_score(int width, const Parameters *q, Block *block) noexcept nogil:
    """The precision times a centred draw is B'e + U f."""
    cdef Py_ssize_t row, entry
    cdef const double *row_vector
    for row in range(q.dim):
        row_vector = block.noise + q.columns[q.starts[row + 1] - 1] * width
        for entry in range(q.starts[row], q.starts[row + 1]):
            add_multiple(block.gradient + q.columns[entry] * width, q.values[entry], row_vector, width)
    add_product(width, q.dim, q.rank, block.gradient, 1, q.factor, block.noise + q.dim * width)


cdef inline void accumulate_sparse_gradient(
    int width, const Parameters *q, Block *block, double *sums
) noexcept nogil:
    """The same as Precision.pull_back."""
    cdef Py_ssize_t size = q.dim * width, rank_size = q.rank * width
    cdef double *residual = block.work
    cdef double *projection = residual + rank_size
    cdef double *mixed = projection + rank_size
    cdef double *offsets = mixed + rank_size
    cdef double *whitened = offsets + size
    cdef double *solved = whitened + size
    cdef double *correction = solved + size
    cdef double *factor_gradient = sums + q.dim + q.entries
    add_lanes(width, q.dim, sums, block.gradient)
    compute_residual(width, q, block.noise, residual)
    compute_conditioned_noise(width, q, block.noise, residual, offsets)
    solve_triangular(width, q, offsets)
    memcpy(whitened, block.gradient, size * sizeof(double))
    solve_transposed_in_place(q.dim, q.starts, q.columns, q.values, whitened, width)
    if q.rank:
        multiply_transposed(width, q.dim, q.rank, projection, q.axes, whitened)
        add_product(width, q.dim, q.rank, whitened, -1, q.axes, projection)
        memcpy(solved, whitened, size * sizeof(double))
        solve_triangular(width, q, solved)
        memset(correction, 0, size * sizeof(double))
        add_product(width, q.dim, q.rank, correction, 1, q.axes, residual)
        subtract_sparse_outer(width, q, sums + q.dim, correction, solved)
        multiply_transposed(width, q.rank, q.rank, mixed, q.mixing, residual)
        add_outer(width, q, factor_gradient, 1, solved, mixed)
        multiply_transposed(width, q.rank, q.rank, mixed, q.mixing, projection)
        add_outer(width, q, factor_gradient, -1, offsets, mixed)
    subtract_sparse_outer(width, q, sums + q.dim, whitened, offsets)


cdef inline void compute_residual(
    int width, const Parameters *q, const double *noise, double *out
) noexcept nogil:
    cdef Py_ssize_t k
    multiply_transposed(width, q.dim, q.rank, out, q.axes, noise)
    for k in range(q.rank * width):
        out[k] = -out[k]
    add_product(width, q.rank, q.rank, out, 1, q.mixing, noise + q.dim * width)


cdef inline void compute_conditioned_noise(
    int width, const Parameters *q, const double *noise, const double *residual, double *out
) noexcept nogil:
    memcpy(out, noise, q.dim * width * sizeof(double))
    add_product(width, q.dim, q.rank, out, 1, q.axes, residual)


cdef inline void solve_triangular(int width, const Parameters *q, double *x) noexcept nogil:
    solve_in_place(q.dim, q.starts, q.columns, q.values, x, width)


cdef inline void subtract_sparse_outer(
    int width, const Parameters *q, double *sums, const double *left, const double *right
) noexcept nogil:
    cdef Py_ssize_t row, entry
    cdef const double *row_vector
    for row in range(q.dim):
        row_vector = left + q.columns[q.starts[row + 1] - 1] * width
        for entry in range(q.starts[row], q.starts[row + 1]):
            sums[entry] -= dot_lanes(width, row_vector, right + q.columns[entry] * width)


cdef inline void add_outer(
    int width, const Parameters *q, double *sums, double sign, const double *left, const double *right
) noexcept nogil:
    cdef Py_ssize_t j, k
    for j in range(q.dim):
        for k in range(q.rank):
            sums[j * q.rank + k] += sign * dot_lanes(width, left + j * width, right + k * width)


cdef inline void add_product(
    int width, Py_ssize_t rows, Py_ssize_t rank, double *out, double sign, const double *matrix,
    const double *x,
) noexcept nogil:
    cdef Py_ssize_t j, k
    for j in range(rows):
        for k in range(rank):
            add_multiple(out + j * width, sign * matrix[j * rank + k], x + k * width, width)


cdef inline void multiply_transposed(
    int width, Py_ssize_t rows, Py_ssize_t rank, double *out, const double *matrix, const double *x
) noexcept nogil:
    cdef Py_ssize_t j, k
    memset(out, 0, rank * width * sizeof(double))
    for j in range(rows):
        for k in range(rank):
            add_multiple(out + k * width, matrix[j * rank + k], x + j * width, width)


cdef inline void add_lanes(int width, Py_ssize_t rows, unaliased sums, const double *block) noexcept nogil:
    cdef Py_ssize_t j, lane
    for j in range(rows):
        for lane in range(width):
            sums[j] += block[j * width + lane]


cdef inline double dot_lanes(int width, const double *a, const double *b) noexcept nogil:
    """Summed in halves, which vectorises."""
    cdef double[MAX_WIDTH] products
    cdef int lane
    for lane in range(width):
        products[lane] = a[lane] * b[lane]
    while width > 1:
        width //= 2
        for lane in range(width):
            products[lane] += products[lane + width]
    return products[0]
