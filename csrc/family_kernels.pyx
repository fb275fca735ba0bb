"""The interface between a variational family and the native loops, and sampling through it."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.math cimport M_PI, log
from libc.string cimport memcpy

from fastelbo._native.arguments cimport check_draw_count, derive_seed_key, get_data, to_real_array
from fastelbo._native.noise cimport fill_normal
from fastelbo._native.pool cimport Job, check_thread_limit
from fastelbo._native.simd cimport (
    MAX_WIDTH,
    ceil_div,
    lanes_to_rows,
    pad_size,
    rows_to_lanes,
    specialise,
    vectorised,
)

from fastelbo.errors import LimitError

cnp.import_array()

MAX_SAMPLE_SIZE = 2**31

cdef enum:
    SAMPLE_WIDTH = 8
    MAX_TASKS = 256


class Gradient:
    """A gradient with respect to q, with one array attribute for each of q's parameters.

    ``vars(gradient)`` is a dict of them.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> fe.elbo_and_grad(model, fe.MeanField([2.0], [1.0]), noise=[[1.0], [-1.0]])[1]
    Gradient(loc=array([-2.]), scale=array([0.]))
    """

    def __init__(self, **parameters):
        vars(self).update(parameters)

    def __repr__(self):
        return f"Gradient({', '.join([f'{name}={value!r}' for name, value in vars(self).items()])})"


cdef type gradient_class = Gradient


cdef object create_gradient(cnp.ndarray loc):
    gradient = gradient_class.__new__(gradient_class)  # Cython calls the type's slot directly
    gradient.loc = loc
    return gradient


cdef class FamilyKernels:
    """Maps noise to draws of one q, and their gradients to its parameters. See family_kernels.pxd."""

    cdef void draw_block(self, Block *block) noexcept nogil:
        pass

    cdef void subtract_score(self, Block *block) noexcept nogil:
        pass

    cdef void accumulate_gradient(self, Block *block, double *sums) noexcept nogil:
        pass

    cdef object build_gradient(self, const double *means, bint add_entropy):
        raise NotImplementedError

    cdef void draw_blocks(self, Block *blocks, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t offset = 0
        cdef Block block
        while offset < count:
            block = get_block(blocks, offset, self.dim, self.noise_dim)
            self.draw_block(&block)
            offset += block.width

    cdef void subtract_score_blocks(self, Block *blocks, Py_ssize_t count) noexcept nogil:
        cdef Py_ssize_t offset = 0
        cdef Block block
        while offset < count:
            block = get_block(blocks, offset, self.dim, self.noise_dim)
            self.subtract_score(&block)
            offset += block.width

    cdef void pull_back_blocks(
        self, Block *blocks, Py_ssize_t count, bint use_stl, double *sums
    ) noexcept nogil:
        cdef Py_ssize_t offset = 0
        cdef Block block
        while offset < count:
            block = get_block(blocks, offset, self.dim, self.noise_dim)
            if use_stl:
                self.subtract_score(&block)
            self.accumulate_gradient(&block, sums)
            offset += block.width

    cdef object compute_gradient_from_draws(
        self, const Block *blocks, Py_ssize_t count, bint add_entropy, int threads, bint *found_nan
    ):
        raise NotImplementedError

    def sample(self, draws, seed, noise, threads):
        """Return (draws, dim) draws and their log q, from a seed or else from given noise."""
        cdef SampleJob job = SampleJob.__new__(SampleJob)
        job.kernels = self
        job.noise_keepalive = read_noise(&job.noise, self.noise_dim, draws, seed, noise, 1)
        cdef Py_ssize_t count = job.noise.draws
        check_sample_size(count, self.dim)
        z, log_q = np.empty((count, self.dim)), np.empty(count)
        job.z, job.log_q = get_data(z), get_data(log_q)
        job.task_draws = ceil_div(count, SAMPLE_WIDTH * MAX_TASKS) * SAMPLE_WIDTH
        # A rough estimate suffices.
        cdef double seconds_per_unit = 1e-9 * (self.noise_dim + self.sums_size / 16.0)
        job.execute(
            ceil_div(count, job.task_draws), 0,
            (self.noise_dim + self.dim + 1 + self.work_rows) * SAMPLE_WIDTH,
            check_thread_limit(threads), count, &seconds_per_unit,
        )
        return z, log_q


@cython.final
cdef class SampleJob(Job):
    cdef FamilyKernels kernels
    cdef Noise noise
    cdef object noise_keepalive
    cdef double *z
    cdef double *log_q
    cdef Py_ssize_t task_draws

    cdef int run(self, Py_ssize_t task, double *scratch) except -1 nogil:
        cdef Py_ssize_t dim = self.kernels.dim, first = task * self.task_draws, count
        cdef Py_ssize_t end = min(first + self.task_draws, self.noise.draws)
        cdef Block block
        block.width = SAMPLE_WIDTH
        block.noise = scratch
        block.z = block.noise + pad_size(self.kernels.noise_dim * SAMPLE_WIDTH)
        block.log_q = block.z + pad_size(dim * SAMPLE_WIDTH)
        block.work = block.log_q + SAMPLE_WIDTH
        block.gradient = block.log_weight = NULL
        while first < end and not self.should_stop(scratch):
            count = min(SAMPLE_WIDTH, end - first)
            load_noise(&self.noise, &block, self.kernels.noise_dim, first, count)
            self.kernels.draw_block(&block)
            lanes_to_rows(block.z, self.z + first * dim, count, dim, SAMPLE_WIDTH)
            memcpy(self.log_q + first, block.log_q, count * sizeof(double))
            first += count
        return 0


cdef object read_noise(Noise *out, Py_ssize_t noise_dim, draws, seed, noise, Py_ssize_t default_draws):
    if noise is None:
        out.draws = default_draws if draws is None else check_draw_count(draws)
        out.rows = NULL
        out.key = derive_seed_key(seed)
        return None
    cdef cnp.ndarray rows = check_noise(noise, noise_dim, draws, seed)
    out.draws = rows.shape[0]
    out.rows = get_data(rows)
    return rows


cpdef cnp.ndarray check_noise(noise, Py_ssize_t noise_dim, draws, seed):
    """Return a ``noise`` argument as a finite (draws, noise_dim) array."""
    if draws is not None or seed is not None:
        raise ValueError("noise replaces draws and seed: pass one or the other")
    cdef cnp.ndarray rows = to_real_array(noise, "noise")
    if rows.ndim != 2 or rows.shape[0] < 1 or rows.shape[1] != noise_dim:
        raise ValueError(f"noise must have shape (draws, {noise_dim}) with draws >= 1, not {np.shape(rows)}")
    if not np.isfinite(rows).all():
        raise ValueError("noise must be finite")
    return rows


def check_sample_size(draws, dim):
    """Raise `LimitError` if draws * dim exceeds MAX_SAMPLE_SIZE."""
    if draws * max(1, dim) > MAX_SAMPLE_SIZE:
        raise LimitError(
            f"{draws:,} draws of {dim:,} latents are past the limit of {MAX_SAMPLE_SIZE:,} numbers held "
            "at once. Make several smaller calls, passing one Generator as their seed."
        )


cdef void load_noise(
    const Noise *noise, Block *block, Py_ssize_t noise_dim, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    if noise.rows == NULL:
        fill_normal(block.noise, noise.key, first, noise_dim, block.width)
    else:
        rows_to_lanes(noise.rows + first * noise_dim, block.noise, count, noise_dim, block.width)


cdef inline void sum_squares(
    int width, const double *noise, Py_ssize_t rows, double constant, double *log_q
) noexcept nogil:
    # Narrow blocks are read several rows at a time, to fill the vectors.
    cdef double[MAX_WIDTH] sums
    cdef Py_ssize_t size = rows * width, offset = 0
    cdef int k, lane
    for k in range(MAX_WIDTH):
        sums[k] = 0
    while offset + MAX_WIDTH <= size:
        add_squares(MAX_WIDTH, sums, noise + offset)
        offset += MAX_WIDTH
    while offset < size:
        add_squares(width, sums, noise + offset)
        offset += width
    for k in range(1, MAX_WIDTH // width):
        for lane in range(width):
            sums[lane] += sums[k * width + lane]
    for lane in range(width):
        log_q[lane] = constant - 0.5 * sums[lane]


cdef inline void add_squares(int count, double *sums, const double *values) noexcept nogil:
    cdef int k
    for k in range(count):
        sums[k] += values[k] * values[k]


cdef vectorised write_log_q(Block *block, Py_ssize_t rows, double constant) noexcept nogil:
    specialise(sum_squares, block.width, block.noise, rows, constant, block.log_q)


cdef void write_gaussian_log_q(Block *block, Py_ssize_t rows, double constant) noexcept nogil:
    write_log_q(block, rows, constant)


cdef cnp.ndarray copy_vector(const double *source, cnp.npy_intp size):
    cdef cnp.ndarray vector = cnp.PyArray_EMPTY(1, &size, cnp.NPY_DOUBLE, False)
    memcpy(get_data(vector), source, size * sizeof(double))
    return vector


cdef double compute_max_log_q(const double *diagonal, Py_ssize_t dim, Py_ssize_t stride) noexcept:
    cdef double total = 0.5 * dim * log(2 * M_PI)
    cdef Py_ssize_t j
    for j in range(dim):
        total += log(diagonal[j * stride])
    return -total
