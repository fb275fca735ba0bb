"""Maps from the sampler's coordinates u to the model's z: the interface, and the affine z = loc + A u."""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.string cimport memcpy, memset

from fastelbo._native.arguments cimport get_data, to_real_array
from fastelbo._native.simd cimport (
    MAX_WIDTH,
    add_products,
    lanes_to_rows,
    rows_to_lanes,
    specialise,
    unaliased,
    vectorised,
)
from fastelbo._native.sparse_triangular cimport Pattern

cnp.import_array()

cdef enum:
    PANEL = 8  # rows of a block that stay in registers while the matrix is streamed


cdef class Whitening:
    cdef void to_model(
        self, const double *u, double *z, double *log_jacobian, double *work, int width
    ) noexcept nogil:
        pass

    cdef void pull_back(
        self, const double *u, double *gradient, double *out, double *work, int width
    ) noexcept nogil:
        pass

    def __call__(self, u):
        """Map points of shape (..., dim)."""
        return self.transform(u)[0]

    def transform(self, u, gradients=None):
        """Return z, the log Jacobian and the pull-back of `gradients` (or None), at (..., dim) points."""
        cdef Py_ssize_t first, count, dim = self.dim, size = self.dim * PANEL
        cdef bint has_gradients = gradients is not None
        cdef cnp.ndarray rows = to_real_array(u, "u").reshape(-1, dim), gradient_rows = rows, out = rows
        cdef cnp.ndarray z = np.empty_like(rows), log_jacobian = np.zeros(rows.shape[0] + PANEL)
        cdef cnp.ndarray blocks = np.empty((3 * dim + self.work_rows, PANEL))
        cdef double *block = get_data(blocks)
        if has_gradients:
            gradient_rows = to_real_array(gradients, "gradients").reshape(rows.shape[0], dim)
            out = np.empty_like(rows)
        for first in range(0, rows.shape[0], PANEL):
            PyErr_CheckSignals()
            count = min(PANEL, rows.shape[0] - first)
            rows_to_lanes(get_data(rows) + first * dim, block, count, dim, PANEL)
            self.to_model(block, block + size, get_data(log_jacobian) + first, block + 3 * size, PANEL)
            lanes_to_rows(block + size, get_data(z) + first * dim, count, dim, PANEL)
            if has_gradients:
                rows_to_lanes(get_data(gradient_rows) + first * dim, block + size, count, dim, PANEL)
                self.pull_back(block, block + size, block + 2 * size, block + 3 * size, PANEL)
                lanes_to_rows(block + 2 * size, get_data(out) + first * dim, count, dim, PANEL)
        shape = np.shape(u)
        return (
            z.reshape(shape),
            log_jacobian[: rows.shape[0]].reshape(shape[: len(shape) - 1]),
            out.reshape(shape) if has_gradients else None,
        )


@cython.final
cdef class DenseWhitening(Whitening):
    """A is lower triangular."""

    cdef const double *loc
    cdef const double *lower
    cdef const double *upper  # the transpose, so that both products read along rows

    def __init__(self, loc, lower):
        loc = to_real_array(loc, "loc")
        lower = to_real_array(lower, "lower").reshape(loc.size, loc.size)
        upper = lower.T.copy()
        self.keepalive = loc, lower, upper
        self.dim, self.loc, self.lower, self.upper = loc.size, get_data(loc), get_data(lower), get_data(upper)

    def __reduce__(self):
        return DenseWhitening, self.keepalive[:2]

    cdef void to_model(
        self, const double *u, double *z, double *log_jacobian, double *work, int width
    ) noexcept nogil:
        apply_dense_map(self, False, u, z, width)

    cdef void pull_back(
        self, const double *u, double *gradient, double *out, double *work, int width
    ) noexcept nogil:
        apply_dense_map(self, True, gradient, out, width)


cdef vectorised apply_dense_map(
    DenseWhitening a, bint transposed, const double *x, double *out, int width
) noexcept nogil:
    specialise(multiply_triangular, width, a.dim, a.lower if transposed else a.upper, transposed, x, out)
    if not transposed:
        specialise(add_loc, width, a.dim, out, a.loc)


cdef inline void multiply_triangular(
    int width, Py_ssize_t dim, const double *columns, bint is_upper, const double *x, double *out
) noexcept nogil:
    cdef Py_ssize_t start = 0, first, end, terms
    memset(out, 0, dim * width * sizeof(double))
    while start < dim:
        terms = PANEL if start + PANEL <= dim else 1
        first = 0 if is_upper else start
        end = start + terms if is_upper else dim
        if terms == PANEL:
            add_products(
                width, PANEL, end - first, out + first * width, columns + start * dim + first, 1, dim,
                x + start * width,
            )
        else:
            add_products(
                width, 1, end - first, out + first * width, columns + start * dim + first, 1, dim,
                x + start * width,
            )
        start += terms


cdef struct SparseMap:
    Py_ssize_t dim, rank
    const Py_ssize_t *starts
    const Py_ssize_t *columns
    const double *loc
    const double *values
    const double *axes
    const double *weights
    const double *scale
    const double *inverse_diagonal


@cython.final
cdef class SparseWhitening(Whitening):
    """A = B^-1 (I + K' diag(weights) K) diag(scale), with B sparse and triangular and K (rank, dim)."""

    cdef SparseMap parts
    cdef Pattern pattern
    cdef object inverse_diagonal

    def __init__(self, loc, starts, columns, values, axes, weights, scale):
        cdef Pattern pattern = Pattern(starts, columns)
        self.pattern = pattern
        self.dim = pattern.dim
        loc = to_real_array(loc, "loc").reshape(self.dim)
        scale = to_real_array(scale, "scale").reshape(self.dim)
        values = to_real_array(values, "values").reshape(pattern.size)
        weights = to_real_array(weights, "weights")
        axes = to_real_array(axes, "axes").reshape(weights.size, self.dim)
        self.keepalive = loc, starts, columns, values, axes, weights, scale
        self.inverse_diagonal = 1 / values[np.asarray(pattern.starts)[1:] - 1]
        self.parts = SparseMap(
            self.dim, weights.size, &pattern.starts[0], &pattern.columns[0],
            get_data(loc), get_data(values), get_data(axes), get_data(weights), get_data(scale),
            get_data(self.inverse_diagonal),
        )

    def __reduce__(self):
        return SparseWhitening, self.keepalive

    cdef void to_model(
        self, const double *u, double *z, double *log_jacobian, double *work, int width
    ) noexcept nogil:
        memcpy(z, u, self.dim * width * sizeof(double))
        apply_sparse_map(&self.parts, False, z, width)

    cdef void pull_back(
        self, const double *u, double *gradient, double *out, double *work, int width
    ) noexcept nogil:
        apply_sparse_map(&self.parts, True, gradient, width)
        memcpy(out, gradient, self.dim * width * sizeof(double))


cdef vectorised apply_sparse_map(const SparseMap *a, bint transposed, double *x, int width) noexcept nogil:
    specialise(multiply_sparse, width, a, transposed, x)


cdef inline void multiply_sparse(int width, const SparseMap *a, bint transposed, double *x) noexcept nogil:
    cdef Py_ssize_t k
    if transposed:
        solve_transposed(width, a, x)
    else:
        scale_coordinates(width, a.dim, x, a.scale)
    for k in range(a.rank):  # the axes are orthogonal, so their updates can be applied in sequence
        apply_rank_one_update(width, a.dim, x, a.axes + k * a.dim, a.weights[k])
    if transposed:
        scale_coordinates(width, a.dim, x, a.scale)
    else:
        solve(width, a, x)
        add_loc(width, a.dim, x, a.loc)


cdef inline void solve(int width, const SparseMap *a, double *x) noexcept nogil:
    """Replace x by B^-1 x. Two sums in registers halve the latency of a long row."""
    cdef double[MAX_WIDTH] even, odd
    cdef Py_ssize_t row, entry, last, lane
    cdef double *out
    cdef double inverse
    for row in range(a.dim):
        entry, last, inverse = a.starts[row], a.starts[row + 1] - 1, a.inverse_diagonal[row]
        for lane in range(width):
            even[lane] = odd[lane] = 0
        while entry + 1 < last:
            add_products(width, 1, 1, even, a.values + entry, 1, 1, x + a.columns[entry] * width)
            add_products(width, 1, 1, odd, a.values + entry + 1, 1, 1, x + a.columns[entry + 1] * width)
            entry += 2
        if entry < last:
            add_products(width, 1, 1, even, a.values + entry, 1, 1, x + a.columns[entry] * width)
        out = x + a.columns[last] * width
        for lane in range(width):
            out[lane] = (out[lane] - (even[lane] + odd[lane])) * inverse


cdef inline void solve_transposed(int width, const SparseMap *a, double *x) noexcept nogil:
    cdef double[MAX_WIDTH] negated
    cdef Py_ssize_t row, entry, last, lane
    cdef double *out
    cdef double inverse
    for row in range(a.dim - 1, -1, -1):
        last, inverse = a.starts[row + 1] - 1, a.inverse_diagonal[row]
        out = x + a.columns[last] * width
        for lane in range(width):
            out[lane] *= inverse
            negated[lane] = -out[lane]
        for entry in range(a.starts[row], last):
            add_products(width, 1, 1, x + a.columns[entry] * width, a.values + entry, 1, 1, negated)


cdef inline void apply_rank_one_update(
    int width, Py_ssize_t dim, unaliased x, const double *axis, double weight
) noexcept nogil:
    cdef double[MAX_WIDTH] projection
    cdef Py_ssize_t j, lane
    for lane in range(width):
        projection[lane] = 0
    for j in range(dim):
        add_products(width, 1, 1, projection, axis + j, 1, 1, x + j * width)
    for lane in range(width):
        projection[lane] *= weight
    add_products(width, 1, dim, x, axis, 1, 1, projection)


cdef inline void scale_coordinates(
    int width, Py_ssize_t dim, unaliased x, const double *scale
) noexcept nogil:
    cdef Py_ssize_t j, lane
    for j in range(dim):
        for lane in range(width):
            x[j * width + lane] *= scale[j]


cdef inline void add_loc(int width, Py_ssize_t dim, unaliased x, const double *loc) noexcept nogil:
    cdef Py_ssize_t j, lane
    for j in range(dim):
        for lane in range(width):
            x[j * width + lane] += loc[j]
