cimport numpy as cnp
from libc.stdint cimport uint64_t


# One block of draws, with one draw in each of `width` lanes (1, 2, 4, 8 or 16).
cdef struct Block:
    int width
    double *noise  # (noise_dim, width) standard normals
    double *z  # (dim, width)
    double *log_q  # (width)
    double *log_weight  # (width): log p - log q, which the family's kernels do not use
    double *gradient  # (dim, width): of whatever is being averaged, with respect to z
    double *work  # (work_rows, width) of scratch, not preserved between calls


# Where a loop's noise comes from: given (draws, noise_dim) rows, or else the stream of a key.
cdef struct Noise:
    Py_ssize_t draws
    const double *rows
    uint64_t key


cdef class FamilyKernels:
    # A family subclasses this, sets the four sizes, and overrides the first four methods.
    # Threads share the object, so the methods must not change it.
    cdef readonly Py_ssize_t dim, noise_dim
    cdef readonly Py_ssize_t sums_size  # doubles that accumulate_gradient adds to, in any layout
    cdef readonly Py_ssize_t work_rows

    # Optional, for a family whose parameters exceed the cache size; both are 0 by default.
    cdef Py_ssize_t batch  # preferred draws per call of the *_blocks methods: a multiple of 16
    cdef Py_ssize_t max_stored_draws  # up to this many draws, compute_gradient_from_draws replaces the sums

    # From noise, write z and log_q.
    cdef void draw_block(self, Block *block) noexcept nogil

    # Subtract from gradient that of log q with respect to z (for sticking the landing).
    cdef void subtract_score(self, Block *block) noexcept nogil

    # Pull gradient back through draw_block to the parameters, and add all lanes to sums.
    cdef void accumulate_gradient(self, Block *block, double *sums) noexcept nogil

    # Build a Gradient from the averaged sums, adding the entropy's gradient if `add_entropy`.
    cdef object build_gradient(self, const double *means, bint add_entropy)

    # The same operations on consecutive blocks that hold `count` draws; by default, on each block in turn.
    # `work` has capacity for max(batch, width) draws. pull_back_blocks is subtract_score (if `use_stl`) and
    # then accumulate_gradient; it may overwrite gradient.
    cdef void draw_blocks(self, Block *blocks, Py_ssize_t count) noexcept nogil
    cdef void subtract_score_blocks(self, Block *blocks, Py_ssize_t count) noexcept nogil
    cdef void pull_back_blocks(
        self, Block *blocks, Py_ssize_t count, bint use_stl, double *sums
    ) noexcept nogil

    # The mean gradient, from the noise and gradient of all draws at once.
    cdef object compute_gradient_from_draws(
        self, const Block *blocks, Py_ssize_t count, bint add_entropy, int threads, bint *found_nan
    )


# Fill block.noise with `count` draws from index `first` on, and its padding lanes with valid noise.
cdef void load_noise(
    const Noise *noise, Block *block, Py_ssize_t noise_dim, Py_ssize_t first, Py_ssize_t count
) noexcept nogil

# Write log_q = constant - |noise|^2 / 2 over `rows` rows of block.noise.
cdef void write_gaussian_log_q(Block *block, Py_ssize_t rows, double constant) noexcept nogil

# log q at the mean of a Gaussian whose triangular scale has this diagonal.
cdef double compute_max_log_q(const double *diagonal, Py_ssize_t dim, Py_ssize_t stride) noexcept

# A Gradient that has only loc so far.
cdef object create_gradient(cnp.ndarray loc)

cdef cnp.ndarray copy_vector(const double *source, cnp.npy_intp size)

# Check the public arguments draws, seed and noise. Returns what keeps out.rows alive.
cdef object read_noise(Noise *out, Py_ssize_t noise_dim, draws, seed, noise, Py_ssize_t default_draws)


cdef inline Block get_block(
    const Block *batch, Py_ssize_t offset, Py_ssize_t dim, Py_ssize_t noise_dim
) noexcept nogil:
    cdef Block block = batch[0]
    block.noise += offset * noise_dim
    block.z += offset * dim
    block.gradient += offset * dim
    block.log_q += offset
    block.log_weight += offset
    return block
