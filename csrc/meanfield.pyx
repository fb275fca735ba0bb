"""The kernels of the mean-field Gaussian, z = loc + scale * noise."""

cimport cython
cimport numpy as cnp

from fastelbo._native.arguments cimport get_data, to_real_array
from fastelbo._native.family_kernels cimport (
    Block,
    FamilyKernels,
    compute_max_log_q,
    copy_vector,
    create_gradient,
    get_block,
    write_gaussian_log_q,
)
from fastelbo._native.simd cimport scale_rows, specialise, unaliased, vectorised

cnp.import_array()

cdef enum Operation:
    DRAW, SUBTRACT_SCORE, ACCUMULATE, SUBTRACT_SCORE_AND_ACCUMULATE


@cython.final
cdef class MeanFieldKernels(FamilyKernels):
    """The sums are the gradient of loc, then that of scale."""

    cdef const double *loc
    cdef const double *scale
    cdef const double *inverse_scale
    cdef double max_log_q
    cdef object keepalive

    def __init__(self, loc, scale):
        loc = to_real_array(loc, "loc")
        scale = to_real_array(scale, "scale").reshape(loc.size)
        inverse_scale = 1 / scale
        self.keepalive = loc, scale, inverse_scale
        self.loc, self.scale, self.inverse_scale = get_data(loc), get_data(scale), get_data(inverse_scale)
        self.dim = self.noise_dim = loc.size
        self.sums_size = 2 * self.dim
        self.max_log_q = compute_max_log_q(self.scale, self.dim, 1)

    cdef void draw_block(self, Block *block) noexcept nogil:
        apply_operation(self, DRAW, block, NULL)
        write_gaussian_log_q(block, self.dim, self.max_log_q)

    cdef void subtract_score(self, Block *block) noexcept nogil:
        apply_operation(self, SUBTRACT_SCORE, block, NULL)

    cdef void accumulate_gradient(self, Block *block, double *sums) noexcept nogil:
        apply_operation(self, ACCUMULATE, block, sums)

    cdef void pull_back_blocks(
        self, Block *blocks, Py_ssize_t count, bint use_stl, double *sums
    ) noexcept nogil:
        """Subtract the score and accumulate the gradient in one pass over memory."""
        cdef Py_ssize_t offset = 0
        cdef Block block
        while offset < count:
            block = get_block(blocks, offset, self.dim, self.dim)
            apply_operation(self, SUBTRACT_SCORE_AND_ACCUMULATE if use_stl else ACCUMULATE, &block, sums)
            offset += block.width

    cdef object build_gradient(self, const double *means, bint add_entropy):
        cdef cnp.ndarray scale = copy_vector(means + self.dim, self.dim)
        cdef double *entries = get_data(scale)
        cdef Py_ssize_t j
        if add_entropy:
            for j in range(self.dim):
                entries[j] += self.inverse_scale[j]
        gradient = create_gradient(copy_vector(means, self.dim))
        gradient.scale = scale
        return gradient


cdef vectorised apply_operation(
    MeanFieldKernels q, Operation operation, Block *block, double *sums
) noexcept nogil:
    if operation == DRAW:
        specialise(scale_rows, block.width, q.dim, block.z, block.noise, q.scale, q.loc)
    elif operation == SUBTRACT_SCORE:
        specialise(scale_rows, block.width, q.dim, block.gradient, block.noise, q.inverse_scale, NULL)
    elif operation == ACCUMULATE:
        specialise(add_to_sums, block.width, q.dim, sums, sums + q.dim, block, False, q.inverse_scale)
    else:
        specialise(add_to_sums, block.width, q.dim, sums, sums + q.dim, block, True, q.inverse_scale)


cdef inline void add_to_sums(
    int width, Py_ssize_t dim, unaliased locs, unaliased scales, const Block *block, bint use_stl,
    const double *inverse_scale,
) noexcept nogil:
    cdef const double *gradient = block.gradient
    cdef const double *noise = block.noise
    cdef Py_ssize_t j, half, lane, offset
    cdef double derivative
    for j in range(dim):
        # In halves of at most eight lanes, which the compiler unrolls, and then vectorises across rows.
        for half in range(2 if width > 8 else 1):
            for lane in range(min(width, 8)):
                offset = j * width + 8 * half + lane
                derivative = (
                    gradient[offset] + inverse_scale[j] * noise[offset] if use_stl else gradient[offset]
                )
                locs[j] += derivative
                scales[j] += derivative * noise[offset]
