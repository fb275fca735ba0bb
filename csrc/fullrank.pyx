"""The kernels of the full-rank Gaussian, z = loc + lower @ noise.

All three products are computed by panels: eight rows of one operand stay in registers while the other is
streamed. A triangle too large for the cache is read once for several blocks of draws. With few draws, the
gradient is computed directly from the stored draws, since clearing and adding sums would cost more than the
product.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy, memset

from fastelbo._native.arguments cimport get_data, has_nan, to_real_array
from fastelbo._native.family_kernels cimport (
    Block,
    FamilyKernels,
    compute_max_log_q,
    copy_vector,
    create_gradient,
    get_block,
    write_gaussian_log_q,
)
from fastelbo._native.pool cimport Job
from fastelbo._native.simd cimport (
    MAX_WIDTH,
    add_products,
    ceil_div,
    pad_size,
    specialise,
    unaliased,
    vectorised,
)

cnp.import_array()

cdef extern from "simd.h" nogil:
    void prefetch "fe_prefetch"(const void *)

cdef enum:
    PANEL = 8
    WIDE_PANEL = 16  # for a large gradient: each entry that is read then feeds two vectors
    TILE = 64  # rows and columns of the gradient that are finished at a time: 32 KB
    MIN_STORED_DRAWS_DIM = 256  # from this dim, the triangle's gradient sums exceed the L2 cache
    MIN_BATCHED_DIM = 1024  # from this dim, the triangle is large relative to the L3 cache

cdef enum Operation:
    DRAW, SUBTRACT_SCORE, ACCUMULATE


@cython.final
cdef class FullRankKernels(FamilyKernels):
    """The sums are the gradient of loc, then each panel of the triangle's, from its diagonal down."""

    cdef const double *loc
    cdef const double *lower
    cdef const double *upper  # the transpose, so that both products read along rows
    cdef const double *inverse_diagonal
    cdef double max_log_q
    cdef object keepalive

    def __init__(self, loc, scale_tril):
        loc = to_real_array(loc, "loc")
        lower = to_real_array(scale_tril, "scale_tril").reshape(loc.size, loc.size)
        upper, inverse_diagonal = lower.T.copy(), 1 / lower.diagonal()
        self.keepalive = loc, lower, upper, inverse_diagonal
        self.loc, self.lower, self.upper = get_data(loc), get_data(lower), get_data(upper)
        self.inverse_diagonal = get_data(inverse_diagonal)
        self.dim = self.noise_dim = self.work_rows = loc.size
        self.sums_size = get_panel_start(self.dim, ceil_div(self.dim, PANEL))
        self.batch = 32 if self.dim >= MIN_BATCHED_DIM else 0
        self.max_stored_draws = self.dim // 2 if self.dim >= MIN_STORED_DRAWS_DIM else 0
        self.max_log_q = compute_max_log_q(self.lower, self.dim, self.dim + 1)

    cdef void draw_block(self, Block *block) noexcept nogil:
        self.draw_blocks(block, block.width)

    cdef void subtract_score(self, Block *block) noexcept nogil:
        self.subtract_score_blocks(block, block.width)

    cdef void accumulate_gradient(self, Block *block, double *sums) noexcept nogil:
        apply_operation(self, ACCUMULATE, block, block.width, sums)

    cdef void draw_blocks(self, Block *blocks, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t offset = 0
        cdef Block block
        apply_operation(self, DRAW, blocks, count, NULL)
        while offset < count:
            block = get_block(blocks, offset, self.dim, self.dim)
            write_gaussian_log_q(&block, self.dim, self.max_log_q)
            offset += block.width

    cdef void subtract_score_blocks(self, Block *blocks, Py_ssize_t count) noexcept nogil:
        # The draws that `work` has capacity for.
        cdef Py_ssize_t size = max(self.batch, blocks.width), offset = 0
        cdef Block part
        while offset < count:
            part = get_block(blocks, offset, self.dim, self.dim)
            apply_operation(self, SUBTRACT_SCORE, &part, min(size, count - offset), NULL)
            offset += size

    cdef void pull_back_blocks(
        self, Block *blocks, Py_ssize_t count, bint use_stl, double *sums
    ) noexcept nogil:
        if use_stl:
            self.subtract_score_blocks(blocks, count)
        apply_operation(self, ACCUMULATE, blocks, count, sums)

    cdef object build_gradient(self, const double *means, bint add_entropy):
        cdef Py_ssize_t dim = self.dim, i, panel
        cdef cnp.ndarray scale_tril = allocate_square(dim)
        cdef double *row
        for i in range(dim):
            row = get_data(scale_tril) + i * dim
            for panel in range(i // PANEL):
                memcpy(row + panel * PANEL, get_panel_row(means, dim, panel, i), PANEL * sizeof(double))
            memcpy(
                row + i - i % PANEL, get_panel_row(means, dim, i // PANEL, i),
                (i % PANEL + 1) * sizeof(double),
            )
            self.finish_row(row, i, add_entropy)
        return make_gradient(copy_vector(means, dim), scale_tril)

    cdef object compute_gradient_from_draws(
        self, const Block *blocks, Py_ssize_t count, bint add_entropy, int threads, bint *found_nan
    ):
        cdef cnp.npy_intp dim = self.dim
        cdef cnp.ndarray loc = cnp.PyArray_ZEROS(1, &dim, cnp.NPY_DOUBLE, False)
        cdef cnp.ndarray scale_tril = allocate_square(dim)
        cdef OuterProductJob job = OuterProductJob.__new__(OuterProductJob)
        job.q, job.blocks, job.count, job.add_entropy = self, blocks, count, add_entropy
        job.loc, job.scale_tril = get_data(loc), get_data(scale_tril)
        cdef double seconds_per_unit = 1e-11  # per entry and draw; writing an entry costs as much as 32 draws
        job.execute(ceil_div(dim, TILE), 0, TILE * TILE, threads, dim * dim * (count + 32), &seconds_per_unit)
        found_nan[0] = job.found_nan
        return make_gradient(loc, scale_tril)

    cdef void finish_row(self, double *row, Py_ssize_t i, bint add_entropy) noexcept nogil:
        memset(row + i + 1, 0, (self.dim - i - 1) * sizeof(double))
        if add_entropy:
            row[i] += self.inverse_diagonal[i]


@cython.final
cdef class OuterProductJob(Job):
    """Each task writes TILE rows of the mean gradient, the longest rows first."""

    cdef FullRankKernels q
    cdef const Block *blocks
    cdef Py_ssize_t count
    cdef double *loc
    cdef double *scale_tril
    cdef bint add_entropy, found_nan

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        write_rows(self, (self.tasks - 1 - task) * TILE, scratch)
        return 0


cdef cnp.ndarray allocate_square(cnp.npy_intp dim):
    cdef cnp.npy_intp[2] shape = [dim, dim]
    return cnp.PyArray_EMPTY(2, shape, cnp.NPY_DOUBLE, False)


cdef object make_gradient(cnp.ndarray loc, cnp.ndarray scale_tril):
    gradient = create_gradient(loc)
    gradient.scale_tril = scale_tril
    return gradient


cdef inline Py_ssize_t get_panel_start(Py_ssize_t dim, Py_ssize_t panel) noexcept nogil:
    return pad_size(dim) + PANEL * (panel * dim - PANEL * panel * (panel - 1) // 2)


cdef inline const double *get_panel_row(
    const double *sums, Py_ssize_t dim, Py_ssize_t panel, Py_ssize_t row
) noexcept nogil:
    return sums + get_panel_start(dim, panel) + (row - panel * PANEL) * PANEL


cdef vectorised apply_operation(
    FullRankKernels q, Operation operation, Block *blocks, Py_ssize_t count, double *sums
) noexcept nogil:
    if operation == DRAW:
        specialise(multiply_and_shift, blocks.width, q.dim, count, blocks.z, blocks.noise, q.loc, q.upper)
    elif operation == SUBTRACT_SCORE:
        specialise(
            add_solution, blocks.width, q.dim, count, blocks.gradient, blocks.noise, blocks.work, q.lower,
            q.inverse_diagonal,
        )
    else:
        specialise(add_to_sums, blocks.width, q.dim, count, blocks, sums)


cdef inline void add_panel_products(
    int width, Py_ssize_t dim, Py_ssize_t blocks, Py_ssize_t rows, double *out, const double *panel,
    int direction, const double *x,
) noexcept nogil:
    """out[:rows] += panel[:, :rows].T @ x[:PANEL] in each block.

    A large triangle comes from main memory, so the next panel (1 below, -1 above) is fetched meanwhile.
    """
    cdef Py_ssize_t segment_rows = TILE if dim >= MIN_BATCHED_DIM else rows, first = 0, block, term, line
    while first < rows:
        for block in range(blocks):
            if dim >= MIN_BATCHED_DIM:
                for term in range(block * PANEL // blocks, (block + 1) * PANEL // blocks):
                    for line in range(TILE // 8):
                        prefetch(panel + (direction * PANEL + term) * dim + first + 8 * line)
            add_products(
                width, PANEL, min(segment_rows, rows - first), out + (block * dim + first) * width,
                panel + first, 1, dim, x + block * dim * width,
            )
        first += segment_rows


cdef inline void multiply_and_shift(
    int width, Py_ssize_t dim, Py_ssize_t count, unaliased z, const double *noise, const double *loc,
    const double *upper,
) noexcept nogil:
    """z = loc + lower @ noise."""
    cdef Py_ssize_t blocks = ceil_div(count, width), block, j, lane, offset, start = 0
    memset(z, 0, blocks * dim * width * sizeof(double))
    while start + PANEL <= dim:
        offset = start * width
        add_panel_products(
            width, dim, blocks, dim - start, z + offset, upper + start * (dim + 1), 1, noise + offset
        )
        start += PANEL
    for block in range(blocks):
        for j in range(start, dim):
            offset = (block * dim + j) * width
            add_products(width, 1, dim - j, z + offset, upper + j * dim + j, 1, dim, noise + offset)
        # Added last, so that a loc far from zero is rounded into z only once.
        for j in range(dim):
            for lane in range(width):
                z[(block * dim + j) * width + lane] += loc[j]


cdef inline void add_solution(
    int width, Py_ssize_t dim, Py_ssize_t count, unaliased gradient, const double *noise, unaliased work,
    const double *lower, const double *inverse_diagonal,
) noexcept nogil:
    """gradient += solve(lower.T, noise), by back substitution. work ends as minus the solution."""
    cdef Py_ssize_t blocks = ceil_div(count, width), block, j, lane, start, end = dim
    cdef double *rows
    memcpy(work, noise, blocks * dim * width * sizeof(double))
    while end > 0:
        start = max(0, end - PANEL)
        for block in range(blocks):
            rows = work + block * dim * width
            for j in range(end - 1, start - 1, -1):
                for lane in range(width):
                    rows[j * width + lane] *= -inverse_diagonal[j]
                add_products(
                    width, 1, j - start, rows + start * width, lower + j * dim + start, 1, 0, rows + j * width
                )
        add_panel_products(width, dim, blocks, start, work, lower + start * dim, -1, work + start * width)
        end = start
    for j in range(blocks * dim * width):
        gradient[j] -= work[j]


cdef inline void add_to_sums(
    int width, Py_ssize_t dim, Py_ssize_t count, const Block *blocks, double *sums
) noexcept nogil:
    cdef Py_ssize_t panel, start
    add_lanes(width, dim, count, blocks, 0, dim, sums)
    for panel in range(ceil_div(dim, PANEL)):
        start = panel * PANEL
        add_panel(width, PANEL, dim, count, blocks, start, start, dim, sums + get_panel_start(dim, panel))


cdef inline void add_lanes(
    int width, Py_ssize_t dim, Py_ssize_t count, const Block *blocks, Py_ssize_t top, Py_ssize_t bottom,
    unaliased sums,
) noexcept nogil:
    """sums[top:bottom] += gradient[top:bottom].sum(over draws)."""
    cdef Py_ssize_t block, j, lane
    cdef const double *gradient
    for block in range(ceil_div(count, width)):
        gradient = blocks.gradient + block * dim * width
        for j in range(top, bottom):
            for lane in range(width):
                sums[j] += gradient[j * width + lane]


cdef inline void add_panel(
    int width, int columns, Py_ssize_t dim, Py_ssize_t count, const Block *blocks, Py_ssize_t left,
    Py_ssize_t top, Py_ssize_t bottom, double *out,
) noexcept nogil:
    """out += gradient[top:bottom] @ noise[left:left + columns].T. Here the vectors run across the columns."""
    cdef double[MAX_WIDTH * WIDE_PANEL] transposed
    cdef int terms = min(width, PANEL * MAX_WIDTH // columns)  # as many lanes as stay in registers
    cdef Py_ssize_t block, column, lane, part
    cdef const double *noise
    cdef const double *gradient
    for block in range(ceil_div(count, width)):
        noise = blocks.noise + (block * dim + left) * width
        gradient = blocks.gradient + (block * dim + top) * width
        if left + columns <= dim:  # a separate branch, so that the compiler transposes in registers
            for lane in range(width):
                for column in range(columns):
                    transposed[lane * columns + column] = noise[column * width + lane]
        else:
            for lane in range(width):
                for column in range(columns):
                    transposed[lane * columns + column] = noise[min(column, dim - 1 - left) * width + lane]
        for part in range(width // terms):
            lane = part * terms
            add_products(
                columns, terms, bottom - top, out, gradient + lane, width, 1, transposed + lane * columns
            )


cdef vectorised write_rows(OuterProductJob job, Py_ssize_t top, unaliased tile) noexcept nogil:
    cdef Py_ssize_t dim = job.q.dim, bottom = min(top + TILE, dim), left = 0, i, panel, column
    cdef double weight = 1.0 / job.count
    cdef double *row
    cdef const double *sums
    while left < bottom:
        memset(tile, 0, TILE * TILE * sizeof(double))
        for panel in range(ceil_div(min(TILE, dim - left), WIDE_PANEL)):
            specialise(
                add_panel, job.blocks.width, WIDE_PANEL, dim, job.count, job.blocks,
                left + panel * WIDE_PANEL, top, bottom, tile + panel * WIDE_PANEL * TILE,
            )
        for i in range(top, bottom):
            row, sums = job.scale_tril + i * dim + left, tile + (i - top) * WIDE_PANEL
            if left < top:
                for panel in range(TILE // WIDE_PANEL):
                    for column in range(WIDE_PANEL):
                        row[panel * WIDE_PANEL + column] = weight * sums[panel * WIDE_PANEL * TILE + column]
            else:
                for column in range(i - left + 1):
                    panel = column // WIDE_PANEL
                    row[column] = weight * sums[panel * WIDE_PANEL * TILE + column % WIDE_PANEL]
        left += TILE

    specialise(add_lanes, job.blocks.width, dim, job.count, job.blocks, top, bottom, job.loc)
    for i in range(top, bottom):
        job.loc[i] *= weight
        row = job.scale_tril + i * dim
        job.q.finish_row(row, i, job.add_entropy)
        if has_nan(row, i + 1) or has_nan(job.loc + i, 1):
            job.found_nan = True
