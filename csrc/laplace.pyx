"""Laplace approximations of p(x | g), for one value of g in each lane, and weighted draws from them.

Newton's method finds the conditional mode. Its Hessian is a forward difference of the gradient for each
colour, which is exact where x is Gaussian. The weights are exact whatever the approximation's error.
"""

import numpy as np

cimport cython
from libc.math cimport M_PI, fabs, isfinite, log
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from fastelbo._native.lane_cholesky cimport PANEL_ROWS, Triangle, factorise, solve_lower, solve_upper
from fastelbo._native.noise cimport fill_normal
from fastelbo._native.pool cimport Job, check_thread_limit
from fastelbo._native.simd cimport (
    MAX_WIDTH,
    ceil_div,
    lanes_to_rows,
    pad_size,
    rows_to_lanes,
    specialise,
    unaliased,
    vectorised,
)
from fastelbo._native.target cimport Target

cdef enum:
    BLOCK_COUNT = 6  # the (dim, width) blocks of a Workspace


# The arrays of a `HessianLayout`, which describes them.
cdef struct Layout:
    Triangle pattern
    const Py_ssize_t *coordinates
    const Py_ssize_t *colour_starts
    const Py_ssize_t *colour_rows
    const Py_ssize_t *sources
    const double *steps


cdef struct Workspace:
    int width, count
    # In the model's coordinates. `value` is log p at z, and `trial_value` at `trial`.
    double *z
    double *gradient
    double *trial
    double *trial_gradient
    double *value
    double *trial_value
    # In the order of elimination.
    double *step
    double *score_sum
    double *factor
    double *factor_work
    double *target_work
    double[MAX_WIDTH] decrement  # the squared Newton decrement: twice the predicted gain
    double[MAX_WIDTH] length  # of the step, as a fraction of Newton's
    bint[MAX_WIDTH] is_active, is_definite
    int64_t evaluation_count


@cython.final
cdef class LaplaceDraws(Job):
    """Optimises the latents of `layout` from each row of `starts`, whose other coordinates stay fixed.

    A draw is mode + L^-T u, where u ~ N(noise_mean, I). Draws come in `pair_count` antithetic pairs.
    """

    cdef readonly object modes, converged  # (points, dim) and (points,)
    cdef readonly object z, log_weights  # (points, draws, dim), and log p(x, g) - log q(x | g) for each draw
    cdef readonly object mean_scores  # (points, latents): the mean gradient of log p in u
    cdef readonly object gradient_counts, factorisation_counts  # for each block

    cdef Target target
    cdef Layout layout
    cdef object keepalive
    cdef double[:, ::1] modes_out, log_weights_out, scores_out
    cdef double[:, :, ::1] z_out
    cdef uint8_t[::1] converged_out
    cdef int64_t[::1] gradient_counts_out, factorisation_counts_out
    cdef const double[::1] noise_mean
    cdef Py_ssize_t colour_count, entry_count, max_iterations, max_backtracks
    cdef double tolerance
    cdef uint64_t key

    def __init__(
        self, Target target not None, layout, starts, noise_mean, Py_ssize_t pair_count, uint64_t key, options
    ):
        cdef const double[::1] steps = layout.steps
        point_count, dim = starts.shape
        if dim != target.dim or layout.coordinates.max() >= dim or len(noise_mean) != steps.shape[0]:
            raise ValueError("the dimensions of target, layout, starts and noise_mean must agree")
        self.target, self.noise_mean, self.key, self.keepalive = target, noise_mean, key, layout
        self.layout = Layout(
            Triangle(steps.shape[0], get_indices(layout.starts), get_indices(layout.columns)),
            get_indices(layout.coordinates), get_indices(layout.colour_starts),
            get_indices(layout.colour_rows), get_indices(layout.sources), &steps[0],
        )
        self.colour_count, self.entry_count = len(layout.colour_starts) - 1, len(layout.columns)
        self.max_iterations, self.max_backtracks = options.max_iterations, options.max_backtracks
        self.tolerance = options.decrement_tolerance
        self.modes_out = self.modes = np.array(starts, float, order="C")
        self.converged = np.zeros(point_count, bool)
        self.converged_out = self.converged.view(np.uint8)
        self.z_out = self.z = np.empty((point_count, 2 * pair_count, dim))
        self.log_weights_out = self.log_weights = np.empty((point_count, 2 * pair_count))
        self.scores_out = self.mean_scores = np.empty((point_count, steps.shape[0]))
        block_count = ceil_div(point_count, target.width)
        self.gradient_counts_out = self.gradient_counts = np.zeros(block_count, np.int64)
        self.factorisation_counts_out = self.factorisation_counts = np.zeros(block_count, np.int64)

    def compute(self, threads, double seconds_per_point):
        """`seconds_per_point` is an estimate, which only decides whether to use worker threads."""
        cdef Target target = self.target
        cdef Py_ssize_t size = (BLOCK_COUNT + PANEL_ROWS) * pad_size(target.dim * target.width)
        self.execute(
            self.gradient_counts_out.shape[0], 0,
            size + 2 * MAX_WIDTH + pad_size(self.entry_count * target.width) + target.work_size,
            1 if target.needs_gil else check_thread_limit(threads), self.modes_out.shape[0],
            &seconds_per_point,
        )

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        cdef int width = self.target.width
        cdef Py_ssize_t dim = self.target.dim, size = pad_size(dim * width), first = task * width
        cdef Workspace work
        work.width, work.count, work.evaluation_count = width, min(width, self.modes_out.shape[0] - first), 0
        work.z, work.gradient = scratch, scratch + size
        work.trial, work.trial_gradient = scratch + 2 * size, scratch + 3 * size
        work.step, work.score_sum = scratch + 4 * size, scratch + 5 * size
        work.factor_work = scratch + BLOCK_COUNT * size
        work.value = work.factor_work + PANEL_ROWS * size
        work.trial_value, work.factor = work.value + MAX_WIDTH, work.value + 2 * MAX_WIDTH
        work.target_work = work.factor + pad_size(self.entry_count * width)
        memset(work.score_sum, 0, ((1 + PANEL_ROWS) * size + 2 * MAX_WIDTH) * sizeof(double))
        memset(work.trial_gradient, 0, size * sizeof(double))

        rows_to_lanes(&self.modes_out[first, 0], work.z, work.count, dim, width)
        self.find_modes(&work, task, scratch)
        lanes_to_rows(work.z, &self.modes_out[first, 0], work.count, dim, width)
        self.draw_pairs(&work, first)
        self.gradient_counts_out[task] = work.evaluation_count * work.count
        return 0

    cdef int evaluate_trial(self, Workspace *work) except -1 nogil:
        work.evaluation_count += 1
        return self.target.evaluate(
            work.trial, work.trial_gradient, work.trial_value, work.target_work, work.count
        )

    cdef void accept_trial(self, Workspace *work) noexcept nogil:
        work.z, work.trial = work.trial, work.z
        work.gradient, work.trial_gradient = work.trial_gradient, work.gradient
        work.value, work.trial_value = work.trial_value, work.value

    cdef void reset_trial(self, Workspace *work) noexcept nogil:
        memcpy(work.trial, work.z, self.target.dim * work.width * sizeof(double))

    cdef int find_modes(self, Workspace *work, Py_ssize_t task, double *scratch) except -1 nogil:
        """Leave the modes in `z`, and the Cholesky factors of the negative Hessians in `factor`."""
        cdef int lane, active_count
        cdef bint[MAX_WIDTH] has_failed
        cdef uint8_t *converged = &self.converged_out[task * work.width]
        self.reset_trial(work)
        self.evaluate_trial(work)
        self.accept_trial(work)
        for lane in range(work.width):
            work.is_active[lane] = lane < work.count and isfinite(work.value[lane])
            has_failed[lane] = not work.is_active[lane]
        for _ in range(self.max_iterations):
            self.factorise_hessian(work)
            self.factorisation_counts_out[task] += work.count
            compute_newton_step(&self.layout, work)
            self.search_line(work)
            # A small decrement under the previous point's Hessian shows that the Hessian has hardly changed.
            compute_newton_step(&self.layout, work)
            active_count = 0
            for lane in range(work.count):
                converged[lane] = (
                    work.is_definite[lane] and work.decrement[lane] < self.tolerance
                    and isfinite(work.value[lane])
                )
                # A lane that had converged starts again if the newer Hessian contradicts that.
                has_failed[lane] |= work.is_active[lane] and work.length[lane] == 0
                work.is_active[lane] = not (converged[lane] or has_failed[lane])
                active_count += work.is_active[lane]
            if not active_count or self.should_stop(scratch):
                break
        for lane in range(work.width):
            work.length[lane] = lane < work.count and converged[lane]
        move_latents(&self.layout, work, work.z)
        return 0

    cdef int factorise_hessian(self, Workspace *work) except -1 nogil:
        cdef const Layout *layout = &self.layout
        cdef Py_ssize_t colour, member, row, lane, width = work.width
        self.reset_trial(work)
        for colour in range(self.colour_count):
            for member in range(layout.colour_starts[colour], layout.colour_starts[colour + 1]):
                row = layout.colour_rows[member]
                for lane in range(width):
                    work.trial[layout.coordinates[row] * width + lane] += layout.steps[row]
            self.evaluate_trial(work)
            read_hessian_rows(layout, work, colour)
        for lane in range(width):
            work.is_definite[lane] = True
        factorise_lanes(layout, work)
        return 0

    cdef int search_line(self, Workspace *work) except -1 nogil:
        """Move the active lanes along `step`, with backtracking. A lane that fails gets a `length` of 0."""
        cdef int lane, attempt, rejected_count
        cdef double min_value
        for lane in range(work.width):
            work.length[lane] = work.is_active[lane] and isfinite(work.decrement[lane])
        for attempt in range(self.max_backtracks + 2):
            self.reset_trial(work)
            move_latents(&self.layout, work, work.trial)
            self.evaluate_trial(work)
            rejected_count = 0
            for lane in range(work.count):
                # Armijo's condition, with a margin for rounding error.
                min_value = work.value[lane] + 0.1 * work.length[lane] * work.decrement[lane]
                min_value -= 0.1 * self.tolerance + 1e-12 * fabs(work.value[lane])
                if work.length[lane] > 0 and not work.trial_value[lane] >= min_value:
                    work.length[lane] *= 0.25 if attempt < self.max_backtracks else 0
                    rejected_count += 1
            if not rejected_count:
                break
        self.accept_trial(work)
        return 0

    cdef int draw_pairs(self, Workspace *work, Py_ssize_t first) except -1 nogil:
        cdef const Layout *layout = &self.layout
        cdef Py_ssize_t dim = self.target.dim, latent_count = layout.pattern.dim, width = work.width
        cdef Py_ssize_t draw, row, lane, draw_count = self.z_out.shape[1]
        cdef double[MAX_WIDTH] log_normaliser, squares
        cdef double *destination
        for lane in range(width):
            log_normaliser[lane] = 0.5 * latent_count * log(2 * M_PI)
            work.length[lane] = 1
        add_log_diagonal(layout, work, log_normaliser)
        for row in range(latent_count):
            for lane in range(width):
                work.step[row * width + lane] = self.noise_mean[row]
        solve_for_step(layout, work)
        move_latents(layout, work, work.z)
        for draw in range(draw_count):
            if draw % 2 == 0:
                fill_normal(work.step, self.key, draw // 2 * self.z_out.shape[0] + first, latent_count, width)
                sum_step_squares(layout, work, squares)
                solve_for_step(layout, work)
            for lane in range(width):
                work.length[lane] = -1 if draw % 2 else 1
            self.reset_trial(work)
            move_latents(layout, work, work.trial)
            self.evaluate_trial(work)
            add_trial_gradient(layout, work)
            for lane in range(work.count):
                self.log_weights_out[first + lane, draw] = (
                    work.trial_value[lane] + 0.5 * squares[lane] + log_normaliser[lane]
                )
                destination = &self.z_out[first + lane, draw, 0]
                for row in range(dim):
                    destination[row] = work.trial[row * width + lane]
        whiten_scores(layout, work)
        for lane in range(work.count):
            for row in range(latent_count):
                self.scores_out[first + lane, row] = work.score_sum[row * width + lane] / draw_count
        return 0


cdef const Py_ssize_t *get_indices(const Py_ssize_t[::1] array) except NULL:
    return &array[0]


cdef void add_log_diagonal(const Layout *layout, const Workspace *work, double *sums) noexcept nogil:
    """Add -log det L to `sums`. One logarithm serves each run of entries whose product is in range."""
    cdef Py_ssize_t row, lane
    cdef double product
    for lane in range(work.count):
        product = 1
        for row in range(layout.pattern.dim):
            product *= work.factor[(layout.pattern.starts[row + 1] - 1) * work.width + lane]
            if not 1e-100 < product < 1e100:
                sums[lane] += log(product)
                product = 1
        sums[lane] += log(product)


cdef vectorised factorise_lanes(const Layout *layout, Workspace *work) noexcept nogil:
    specialise(factorise, work.width, layout.pattern, work.factor, work.factor_work, work.is_definite)


cdef vectorised solve_for_step(const Layout *layout, Workspace *work) noexcept nogil:
    specialise(solve_upper, work.width, layout.pattern, work.factor, work.step)


cdef vectorised whiten_scores(const Layout *layout, Workspace *work) noexcept nogil:
    specialise(solve_lower, work.width, layout.pattern, work.factor, work.score_sum)


cdef vectorised add_trial_gradient(const Layout *layout, Workspace *work) noexcept nogil:
    specialise(add_latent_rows, work.width, layout[0], work.trial_gradient, work.score_sum)


cdef vectorised sum_step_squares(const Layout *layout, Workspace *work, double *sums) noexcept nogil:
    specialise(sum_squares, work.width, layout.pattern.dim, work.step, sums)


cdef vectorised move_latents(const Layout *layout, Workspace *work, double *z) noexcept nogil:
    """Add `length` times `step` to the latents of z."""
    specialise(add_scaled_step, work.width, layout[0], work.step, work.length, z)


cdef vectorised read_hessian_rows(const Layout *layout, Workspace *work, Py_ssize_t colour) noexcept nogil:
    """Write one colour's rows of the negative Hessian to `factor`, and undo its perturbation of `trial`."""
    specialise(
        divide_differences, work.width, layout[0], colour, work.gradient, work.trial_gradient, work.z,
        work.trial, work.factor,
    )


cdef vectorised compute_newton_step(const Layout *layout, Workspace *work) noexcept nogil:
    memset(work.step, 0, layout.pattern.dim * work.width * sizeof(double))
    specialise(add_latent_rows, work.width, layout[0], work.gradient, work.step)
    specialise(solve_lower, work.width, layout.pattern, work.factor, work.step)
    specialise(sum_squares, work.width, layout.pattern.dim, work.step, work.decrement)
    specialise(solve_upper, work.width, layout.pattern, work.factor, work.step)


cdef inline void add_latent_rows(int width, Layout layout, const double *block, unaliased out) noexcept nogil:
    cdef Py_ssize_t row, lane
    for row in range(layout.pattern.dim):
        for lane in range(width):
            out[row * width + lane] += block[layout.coordinates[row] * width + lane]


cdef inline void sum_squares(int width, Py_ssize_t dim, const double *x, unaliased sums) noexcept nogil:
    cdef Py_ssize_t row, lane
    for lane in range(width):
        sums[lane] = 0
    for row in range(dim):
        for lane in range(width):
            sums[lane] += x[row * width + lane] * x[row * width + lane]


cdef inline void add_scaled_step(
    int width, Layout layout, const double *step, const double *length, unaliased z
) noexcept nogil:
    cdef Py_ssize_t row, lane
    cdef double change
    for row in range(layout.pattern.dim):
        for lane in range(width):
            change = length[lane] * step[row * width + lane]
            # The step of a lane that has failed may be NaN.
            z[layout.coordinates[row] * width + lane] += change if length[lane] != 0 else 0


cdef inline void divide_differences(
    int width, Layout layout, Py_ssize_t colour, const double *gradient, const double *trial_gradient,
    const double *z, unaliased trial, unaliased values,
) noexcept nogil:
    cdef Py_ssize_t member, row, entry, source, lane
    cdef double inverse_step
    for member in range(layout.colour_starts[colour], layout.colour_starts[colour + 1]):
        row = layout.colour_rows[member]
        source, inverse_step = layout.coordinates[row] * width, 1 / layout.steps[row]
        for lane in range(width):
            trial[source + lane] = z[source + lane]
        for entry in range(layout.pattern.starts[row], layout.pattern.starts[row + 1]):
            source = layout.sources[entry] * width
            if source < 0:
                for lane in range(width):
                    values[entry * width + lane] = 0
            else:
                for lane in range(width):
                    values[entry * width + lane] = (
                        gradient[source + lane] - trial_gradient[source + lane]
                    ) * inverse_step
