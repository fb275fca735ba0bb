"""The kernels of the triangular flow. approximations/flow/triangular_map.py defines the map and its symbols.

One reverse sweep over the rows serves the pull-back to the noise, the pull-back to the parameters, and the
score, since they differ only in the cotangent of each row's output.
"""

import numpy as np

cimport cython
from libc.math cimport log, sqrt
from libc.string cimport memcpy, memset

from fastelbo._native.arguments cimport get_data, to_real_array
from fastelbo._native.family_kernels cimport Block, FamilyKernels, get_block, write_gaussian_log_q
from fastelbo._native.simd cimport MAX_WIDTH, specialise, unaliased, vectorised
from fastelbo._native.vectors cimport add_multiple
from fastelbo._native.whitening cimport Whitening

from fastelbo._native.family_kernels import Gradient


cdef enum:
    FEATURE_COUNT = 4
    WEIGHT_COUNT = 9  # for each parent: those of the location, those of the log scale, and the inner one

# The rows of scratch that each coordinate has.
cdef enum:
    FEATURES = 0
    FEATURE_COTANGENTS = 4
    SCALE = 8
    LOG_SCALE_SLOPE = 9
    RESIDUAL = 10  # b + h(u)
    SLOPE = 11  # h'(u)
    CURVATURE = 12  # h''(u) / h'(u)
    STATE_ROWS = 13

# The sums that each coordinate has. Those of its weights follow.
cdef enum:
    SHIFT_SUM = 0
    LOG_SCALE_SUM = 1
    BIAS_SUMS = 2
    SPLINE_SUMS = 5
    WEIGHT_SUMS = 9

cdef enum Sweep:
    TO_NOISE, TO_PARAMETERS, SCORE

cdef extern from * nogil:
    """
    #define FE_KNOT 2.0
    #define FE_KNOT_ROOT 2.23606797749979 /* sqrt(1 + FE_KNOT^2) */
    #define FE_MAP_LANES(function, width, ...) \
        _Pragma("omp simd") for (int lane_ = 0; lane_ < width; lane_++) function(lane_, width, __VA_ARGS__)
    """
    const double KNOT "FE_KNOT"
    const double KNOT_ROOT "FE_KNOT_ROOT"

    # map_lanes(f, width, *args) calls the inline f(lane, width, *args) for each lane, as one vector loop.
    # Without the pragma, compilers unroll these short loops into scalar code.
    void map_lanes "FE_MAP_LANES"(...)


cdef struct Map:
    Py_ssize_t dim, max_parents
    const Py_ssize_t *order
    const Py_ssize_t *parents
    const Py_ssize_t *parent_counts
    const Py_ssize_t *child_counts
    const double *shift
    const double *scale
    const double *biases
    const double *weights
    const double *spline


@cython.final
cdef class FlowWhitening(Whitening):
    """z = base(T(u)), for an affine `base`. The log Jacobian omits that of `base` and sum(log_scale).

    `TriangularMap` has validated `order` and `parents`.
    """

    cdef Map parts
    cdef Whitening base
    cdef object triangular_map

    def __init__(self, Whitening base not None, triangular_map):
        if base.dim != triangular_map.dim or base.work_rows:
            raise ValueError("base must be affine, and have the dimension of triangular_map")
        cdef const Py_ssize_t[::1] order = triangular_map.order
        cdef const Py_ssize_t[::1] parents = np.append(triangular_map.parents, -1)
        cdef const Py_ssize_t[::1] parent_counts = np.sum(triangular_map.parents >= 0, axis=1, dtype=np.intp)
        cdef const Py_ssize_t[::1] child_counts = np.bincount(np.add(parents, 1), minlength=base.dim + 1)[1:]
        shift, scale, biases, weights, spline = arrays = [
            to_real_array(x, "triangular_map")
            for x in (
                triangular_map.shift, np.exp(triangular_map.log_scale), triangular_map.biases,
                triangular_map.weights, triangular_map.spline,
            )
        ]
        self.base, self.triangular_map, self.dim = base, triangular_map, base.dim
        self.keepalive = order, parents, parent_counts, child_counts, arrays
        self.work_rows = (STATE_ROWS + 1) * self.dim
        self.parts = Map(
            self.dim, triangular_map.parents.shape[1], &order[0], &parents[0], &parent_counts[0],
            &child_counts[0], get_data(shift), get_data(scale), get_data(biases), get_data(weights),
            get_data(spline),
        )

    def __reduce__(self):
        return FlowWhitening, (self.base, self.triangular_map)

    cdef void to_model(
        self, const double *u, double *z, double *log_jacobian, double *work, int width
    ) noexcept nogil:
        cdef double *whitened = work + STATE_ROWS * self.dim * width
        run_forward_sweep(&self.parts, u, whitened, log_jacobian, work, width)
        self.base.to_model(whitened, z, log_jacobian, NULL, width)

    cdef void pull_back(
        self, const double *u, double *gradient, double *out, double *work, int width
    ) noexcept nogil:
        self.base.pull_back(NULL, gradient, out, NULL, width)
        run_reverse_sweep(&self.parts, TO_NOISE, u, out, width, work, NULL, width)


@cython.final
cdef class ComposedWhitening(Whitening):
    """z = outer(inner(u)), for an affine `inner`."""

    cdef Whitening outer, inner

    def __init__(self, Whitening outer not None, Whitening inner not None):
        if outer.dim != inner.dim or inner.work_rows:
            raise ValueError("inner must be affine, and have the dimension of outer")
        self.outer, self.inner, self.dim = outer, inner, outer.dim
        self.work_rows = 2 * self.dim + outer.work_rows

    def __reduce__(self):
        return ComposedWhitening, (self.outer, self.inner)

    cdef void to_model(
        self, const double *u, double *z, double *log_jacobian, double *work, int width
    ) noexcept nogil:
        self.inner.to_model(u, work, log_jacobian, NULL, width)
        self.outer.to_model(work, z, log_jacobian, work + 2 * self.dim * width, width)

    cdef void pull_back(
        self, const double *u, double *gradient, double *out, double *work, int width
    ) noexcept nogil:
        cdef Py_ssize_t size = self.dim * width
        self.outer.pull_back(work, gradient, work + size, work + 2 * size, width)
        self.inner.pull_back(u, work + size, out, NULL, width)


@cython.final
cdef class FlowKernels(FamilyKernels):
    """The base map is B^-1 R, with B sparse and R symmetric. `inverse_rotation` applies R^-1."""

    cdef FlowWhitening flow
    cdef Whitening inverse_rotation
    cdef const Py_ssize_t[::1] starts, columns
    cdef const double[::1] values
    cdef double max_log_q

    def __init__(
        self, FlowWhitening flow not None, Whitening inverse_rotation not None, starts, columns, values,
        double max_log_q,
    ):
        self.flow, self.inverse_rotation, self.max_log_q = flow, inverse_rotation, max_log_q
        self.starts, self.columns, self.values = starts, columns, values
        self.dim = self.noise_dim = flow.dim
        self.sums_size = self.dim * (WEIGHT_SUMS + WEIGHT_COUNT * flow.parts.max_parents)
        self.work_rows = flow.work_rows + self.dim

    cdef void draw_block(self, Block *block) noexcept nogil:
        cdef double[MAX_WIDTH] log_jacobian
        cdef int lane
        memset(log_jacobian, 0, sizeof(log_jacobian))
        self.flow.to_model(block.noise, block.z, log_jacobian, block.work, block.width)
        write_gaussian_log_q(block, self.dim, self.max_log_q)
        for lane in range(block.width):
            block.log_q[lane] -= log_jacobian[lane]

    cdef double *restore_state(self, Block *block) noexcept nogil:
        """Repeat the forward sweep, as the model has overwritten `work`. Return two free blocks."""
        cdef double *free = block.work + STATE_ROWS * self.dim * block.width
        run_forward_sweep(&self.flow.parts, block.noise, free, NULL, block.work, block.width)
        return free

    cdef void subtract_score(self, Block *block) noexcept nogil:
        cdef Py_ssize_t row, entry, width = block.width
        cdef double *score = self.restore_state(block)
        cdef double *rotated = score + self.dim * width
        memset(score, 0, self.dim * width * sizeof(double))
        run_reverse_sweep(&self.flow.parts, SCORE, block.noise, score, 0, block.work, NULL, width)
        self.inverse_rotation.pull_back(NULL, score, rotated, NULL, width)
        for row in range(self.dim):
            for entry in range(self.starts[row], self.starts[row + 1]):
                add_multiple(
                    block.gradient + self.columns[entry] * width, self.values[entry],
                    rotated + self.columns[self.starts[row + 1] - 1] * width, width,
                )

    cdef void accumulate_gradient(self, Block *block, double *sums) noexcept nogil:
        self.pull_back_block(block, block.width, False, 0, sums)

    cdef void pull_back_blocks(
        self, Block *blocks, Py_ssize_t count, bint use_stl, double *sums
    ) noexcept nogil:
        """The entropy has no closed form, so without `use_stl` the sums estimate its gradient too."""
        cdef Py_ssize_t offset = 0
        cdef int lane_count
        cdef Block block
        while offset < count:
            block = get_block(blocks, offset, self.dim, self.dim)
            lane_count = min(block.width, count - offset)
            self.pull_back_block(&block, lane_count, use_stl, 0 if use_stl else lane_count, sums)
            offset += block.width

    cdef void pull_back_block(
        self, Block *block, int lane_count, bint use_stl, int jacobian_lanes, double *sums
    ) noexcept nogil:
        cdef Py_ssize_t j, lane, width = block.width
        cdef double *gradient = self.restore_state(block)
        cdef double *copy = gradient + self.dim * width
        memcpy(copy, block.gradient, self.dim * width * sizeof(double))
        self.flow.base.pull_back(NULL, copy, gradient, NULL, width)
        if use_stl:
            run_reverse_sweep(&self.flow.parts, SCORE, block.noise, gradient, 0, block.work, NULL, width)
            for lane in range(lane_count, width):  # the score is not zero at zero noise
                for j in range(self.dim):
                    gradient[j * width + lane] = 0
        run_reverse_sweep(
            &self.flow.parts, TO_PARAMETERS, block.noise, gradient, jacobian_lanes, block.work, sums, width
        )

    cdef object build_gradient(self, const double *means, bint add_entropy):
        sums = np.empty((self.dim, self.sums_size // self.dim))
        memcpy(get_data(sums), means, self.sums_size * sizeof(double))
        return Gradient(
            shift=sums[:, SHIFT_SUM].copy(),
            log_scale=sums[:, LOG_SCALE_SUM] + add_entropy,
            log_slopes=self.flow.triangular_map.pull_back_spline(sums[:, SPLINE_SUMS:WEIGHT_SUMS]),
            biases=sums[:, BIAS_SUMS:SPLINE_SUMS].copy(),
            weights=sums[:, WEIGHT_SUMS:].reshape(self.flow.triangular_map.weights.shape).copy(),
        )


cdef vectorised run_forward_sweep(
    const Map *m, const double *u, double *out, double *log_jacobian, double *state, int width
) noexcept nogil:
    specialise(sweep_forward, width, m, u, out, log_jacobian, state)


cdef vectorised run_reverse_sweep(
    const Map *m, Sweep sweep, const double *u, double *gradient, int jacobian_lanes, double *state,
    double *sums, int width,
) noexcept nogil:
    specialise(sweep_reverse, width, m, sweep, u, gradient, jacobian_lanes, state, sums)


cdef inline void sweep_forward(
    int width, const Map *m, const double *u, double *out, double *log_jacobian, double *state
) noexcept nogil:
    cdef double[3 * MAX_WIDTH] outputs  # a, t and b
    cdef double[MAX_WIDTH] product
    cdef Py_ssize_t position, j, slot, lane
    cdef const double *weights
    cdef const double *features
    cdef const double *spline
    cdef double *row
    for lane in range(width):
        product[lane] = 1
    for position in range(m.dim):
        j = m.order[position]
        row, spline = state + j * STATE_ROWS * width, m.spline + FEATURE_COUNT * j
        map_lanes(copy_biases, width, m.biases + 3 * j, outputs)
        for slot in range(m.parent_counts[j]):
            weights = m.weights + (j * m.max_parents + slot) * WEIGHT_COUNT
            features = state + m.parents[j * m.max_parents + slot] * STATE_ROWS * width
            map_lanes(add_parent_terms, width, weights, features, outputs)
        if spline[1] == 0 and spline[2] == 0 and spline[3] == 0:
            map_lanes(apply_linear_spline, width, spline[0], u + j * width, row)
        else:
            map_lanes(apply_spline, width, spline, u + j * width, row)
        map_lanes(apply_row, width, outputs, m.shift[j], m.scale[j], row, out + j * width, product)
        if m.child_counts[j]:
            map_lanes(write_features, width, row, row + width)
        # One logarithm serves several rows, but few enough that their product cannot overflow.
        if log_jacobian != NULL and (position % 16 == 15 or position == m.dim - 1):
            for lane in range(width):
                log_jacobian[lane] += log(product[lane])
                product[lane] = 1


cdef inline void copy_biases(int lane, int width, const double *biases, double *outputs) noexcept nogil:
    outputs[lane], outputs[width + lane], outputs[2 * width + lane] = biases[0], biases[1], biases[2]


cdef inline void add_parent_terms(
    int lane, int width, const double *w, const double *features, double *outputs
) noexcept nogil:
    cdef double y = features[lane], left = features[width + lane]
    cdef double centre = features[2 * width + lane], right = features[3 * width + lane]
    outputs[lane] += w[0] * y + w[1] * left + w[2] * centre + w[3] * right
    outputs[width + lane] += w[4] * y + w[5] * left + w[6] * centre + w[7] * right
    outputs[2 * width + lane] += w[8] * y


cdef inline void apply_linear_spline(
    int lane, int width, double slope, const double *u, double *row
) noexcept nogil:
    row[RESIDUAL * width + lane] = slope * u[lane]
    row[SLOPE * width + lane] = slope
    row[CURVATURE * width + lane] = 0


cdef inline void apply_spline(
    int lane, int width, const double *c, const double *u, double *row
) noexcept nogil:
    cdef double x = u[lane], left = compute_root(x + KNOT), centre = compute_root(x)
    cdef double right = compute_root(x - KNOT)
    row[RESIDUAL * width + lane] = (
        c[0] * x + c[1] * (left - KNOT_ROOT) + c[2] * (centre - 1) + c[3] * (right - KNOT_ROOT)
    )
    cdef double inverse = 1 / (left * centre * right)  # one division gives the three reciprocals
    left, centre, right = inverse * centre * right, inverse * left * right, inverse * left * centre
    cdef double slope = c[0] + c[1] * (x + KNOT) * left + c[2] * x * centre + c[3] * (x - KNOT) * right
    row[SLOPE * width + lane] = slope
    row[CURVATURE * width + lane] = (
        c[1] * left * left * left + c[2] * centre * centre * centre + c[3] * right * right * right
    ) / slope


cdef inline double compute_root(double x) noexcept nogil:
    return sqrt(1 + x * x)


cdef inline void apply_row(
    int lane, int width, const double *outputs, double shift, double scale, double *row, double *out,
    double *product,
) noexcept nogil:
    cdef double t = 0.25 * outputs[width + lane], root = compute_root(t), square = (t + root) * (t + root)
    cdef double s = square * square, residual = row[RESIDUAL * width + lane] + outputs[2 * width + lane]
    cdef double y = outputs[lane] + s * residual
    row[SCALE * width + lane], row[LOG_SCALE_SLOPE * width + lane] = s, 1 / root
    row[RESIDUAL * width + lane], row[FEATURES * width + lane] = residual, y
    out[lane] = shift + scale * y
    product[lane] *= s * row[SLOPE * width + lane]


cdef inline void write_features(int lane, int width, const double *y, double *out) noexcept nogil:
    """Write the three nonlinear features."""
    out[lane] = compute_root(y[lane] + KNOT) - KNOT_ROOT
    out[width + lane] = compute_root(y[lane]) - 1
    out[2 * width + lane] = compute_root(y[lane] - KNOT) - KNOT_ROOT


cdef inline void sweep_reverse(
    int width, const Map *m, Sweep sweep, const double *u, double *gradient, int jacobian_lanes,
    double *state, double *sums,
) noexcept nogil:
    """`gradient` is with respect to T(u). The first `jacobian_lanes` lanes include the log Jacobian.

    TO_NOISE replaces `gradient`, SCORE subtracts the score of T(u) from it, and TO_PARAMETERS adds to `sums`.
    """
    cdef double[3 * MAX_WIDTH] cotangents  # of a, t and b
    cdef double[MAX_WIDTH] from_children, jacobian_weight
    cdef Py_ssize_t position, j, slot, lane
    cdef const double *weights
    cdef double *row
    cdef double *parent
    cdef double *g
    for lane in range(width):
        jacobian_weight[lane] = 1 if lane < jacobian_lanes or sweep == SCORE else 0
    for j in range(m.dim):
        if m.child_counts[j]:
            for lane in range(FEATURE_COUNT * width):
                state[(j * STATE_ROWS + FEATURE_COTANGENTS) * width + lane] = 0
    for position in range(m.dim - 1, -1, -1):
        j = m.order[position]
        row, g = state + j * STATE_ROWS * width, gradient + j * width
        if m.child_counts[j]:
            map_lanes(pull_back_features, width, row, from_children)
        else:
            for lane in range(width):
                from_children[lane] = 0
        if sweep == SCORE:
            map_lanes(subtract_score, width, u + j * width, row, from_children, 1 / m.scale[j], g, cotangents)
        else:
            map_lanes(pull_back_output, width, g, from_children, m.scale[j], cotangents)
        map_lanes(pull_back_row, width, row, jacobian_weight, cotangents)
        for slot in range(m.parent_counts[j]):
            weights = m.weights + (j * m.max_parents + slot) * WEIGHT_COUNT
            parent = state + (m.parents[j * m.max_parents + slot] * STATE_ROWS + FEATURE_COTANGENTS) * width
            map_lanes(pull_back_parent_terms, width, weights, cotangents, parent)
        if sweep == TO_NOISE:
            map_lanes(pull_back_spline, width, row, cotangents, g)
        elif sweep == TO_PARAMETERS:
            accumulate_row(
                width, m, j, u + j * width, g, cotangents, jacobian_weight, state,
                sums + j * (WEIGHT_SUMS + WEIGHT_COUNT * m.max_parents),
            )


cdef inline void pull_back_features(int lane, int width, const double *row, double *out) noexcept nogil:
    cdef const double *cotangents = row + FEATURE_COTANGENTS * width
    out[lane] = (
        cotangents[lane]
        + cotangents[width + lane] * (row[lane] + KNOT) / (row[width + lane] + KNOT_ROOT)
        + cotangents[2 * width + lane] * row[lane] / (row[2 * width + lane] + 1)
        + cotangents[3 * width + lane] * (row[lane] - KNOT) / (row[3 * width + lane] + KNOT_ROOT)
    )


cdef inline void subtract_score(
    int lane, int width, const double *u, const double *row, const double *from_children,
    double inverse_scale, double *gradient, double *cotangents,
) noexcept nogil:
    """The first cotangent is the score of y given its parents."""
    cotangents[lane] = -(u[lane] + row[CURVATURE * width + lane]) / (
        row[SLOPE * width + lane] * row[SCALE * width + lane]
    )
    gradient[lane] += (from_children[lane] - cotangents[lane]) * inverse_scale


cdef inline void pull_back_output(
    int lane, int width, const double *gradient, const double *from_children, double scale, double *cotangents
) noexcept nogil:
    cotangents[lane] = scale * gradient[lane] + from_children[lane]


cdef inline void pull_back_row(
    int lane, int width, const double *row, const double *jacobian_weight, double *cotangents
) noexcept nogil:
    cdef double inner = cotangents[lane] * row[SCALE * width + lane]
    cotangents[2 * width + lane] = inner
    cotangents[width + lane] = row[LOG_SCALE_SLOPE * width + lane] * (
        inner * row[RESIDUAL * width + lane] + jacobian_weight[lane]
    )


cdef inline void pull_back_parent_terms(
    int lane, int width, const double *w, const double *cotangents, double *out
) noexcept nogil:
    cdef double a = cotangents[lane], t = cotangents[width + lane], b = cotangents[2 * width + lane]
    out[lane] += w[0] * a + w[4] * t + w[8] * b
    out[width + lane] += w[1] * a + w[5] * t
    out[2 * width + lane] += w[2] * a + w[6] * t
    out[3 * width + lane] += w[3] * a + w[7] * t


cdef inline void pull_back_spline(
    int lane, int width, const double *row, const double *cotangents, double *out
) noexcept nogil:
    out[lane] = cotangents[2 * width + lane] * row[SLOPE * width + lane] + row[CURVATURE * width + lane]


cdef inline void accumulate_row(
    int width, const Map *m, Py_ssize_t j, const double *u, const double *gradient, const double *cotangents,
    const double *jacobian_weight, const double *state, unaliased sums,
) noexcept nogil:
    cdef double[WEIGHT_SUMS * MAX_WIDTH] terms
    cdef const double *row = state + j * STATE_ROWS * width
    cdef const double *parent
    cdef Py_ssize_t slot
    map_lanes(write_row_terms, width, u, row, gradient, m.scale[j], cotangents, jacobian_weight, terms)
    add_lane_sums(width, WEIGHT_SUMS, terms, sums)
    for slot in range(m.parent_counts[j]):
        parent = state + m.parents[j * m.max_parents + slot] * STATE_ROWS * width
        map_lanes(write_weight_terms, width, parent, cotangents, terms)
        add_lane_sums(width, WEIGHT_COUNT, terms, sums + WEIGHT_SUMS + slot * WEIGHT_COUNT)


cdef inline void write_row_terms(
    int lane, int width, const double *u, const double *row, const double *gradient, double scale,
    const double *cotangents, const double *jacobian_weight, double *terms,
) noexcept nogil:
    cdef double x = u[lane], inner = cotangents[2 * width + lane]
    cdef double weight = jacobian_weight[lane] / row[SLOPE * width + lane]
    cdef double left = compute_root(x + KNOT), centre = compute_root(x), right = compute_root(x - KNOT)
    terms[SHIFT_SUM * width + lane] = gradient[lane]
    terms[LOG_SCALE_SUM * width + lane] = gradient[lane] * scale * row[lane]
    terms[BIAS_SUMS * width + lane] = cotangents[lane]
    terms[(BIAS_SUMS + 1) * width + lane] = cotangents[width + lane]
    terms[(BIAS_SUMS + 2) * width + lane] = inner
    terms[SPLINE_SUMS * width + lane] = inner * x + weight
    terms[(SPLINE_SUMS + 1) * width + lane] = inner * (left - KNOT_ROOT) + weight * (x + KNOT) / left
    terms[(SPLINE_SUMS + 2) * width + lane] = inner * (centre - 1) + weight * x / centre
    terms[(SPLINE_SUMS + 3) * width + lane] = inner * (right - KNOT_ROOT) + weight * (x - KNOT) / right


cdef inline void write_weight_terms(
    int lane, int width, const double *features, const double *cotangents, double *terms
) noexcept nogil:
    cdef int k
    for k in range(FEATURE_COUNT):
        terms[k * width + lane] = cotangents[lane] * features[k * width + lane]
        terms[(FEATURE_COUNT + k) * width + lane] = cotangents[width + lane] * features[k * width + lane]
    terms[2 * FEATURE_COUNT * width + lane] = cotangents[2 * width + lane] * features[lane]


cdef inline void add_lane_sums(int width, int rows, const double *terms, unaliased sums) noexcept nogil:
    cdef Py_ssize_t k, lane
    cdef double total
    for k in range(rows):
        total = 0
        for lane in range(width):
            total += terms[k * width + lane]
        sums[k] += total
