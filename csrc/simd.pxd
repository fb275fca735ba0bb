# Tools for loops over blocks: (rows, width) arrays that hold one draw in each lane.

cdef extern from "simd.h" nogil:
    # As a return type: void, with the function and all that it inlines compiled for AVX-512, AVX2 and
    # the baseline, and chosen at load time. Only for functions that are private to a module.
    ctypedef void vectorised "FE_VECTORISED"

    # A pointer argument that overlaps no other.
    ctypedef double *unaliased "double *__restrict"

    # specialise(f, width, *args) calls the inline f(width, *args) with width as a compile-time constant.
    void specialise "FE_SPECIALISE"(...)

    # out[row, lane] += sum over term of a[row * row_stride + term * term_stride] * b[term, lane].
    # With constant width and terms, b stays in registers.
    void add_products "fe_add_products"(
        int width, int terms, Py_ssize_t rows, double *out,
        const double *a, Py_ssize_t row_stride, Py_ssize_t term_stride, const double *b,
    )

    # out[row, lane] = scale[row] * block[row, lane] + shift[row]; with a NULL shift, it adds to out.
    void scale_rows "fe_scale_rows"(
        int width, Py_ssize_t rows, double *out, const double *block, const double *scale, const double *shift
    )

cdef enum:
    MAX_WIDTH = 16


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t pad_size(Py_ssize_t doubles) noexcept nogil:
    """Round up to whole 64-byte lines."""
    return (doubles + 7) & ~7


cdef inline void rows_to_lanes(
    const double *rows, double *blocks, Py_ssize_t count, Py_ssize_t dim, int width
) noexcept nogil:
    """Spread (count, dim) rows over consecutive blocks. Padding lanes repeat the last row."""
    cdef Py_ssize_t block, lane, j
    cdef const double *sources[MAX_WIDTH]
    for block in range(ceil_div(count, width)):
        for lane in range(width):
            sources[lane] = rows + min(block * width + lane, count - 1) * dim
        for j in range(dim):
            for lane in range(width):
                blocks[(block * dim + j) * width + lane] = sources[lane][j]


cdef inline void lanes_to_rows(
    const double *blocks, double *rows, Py_ssize_t count, Py_ssize_t dim, int width
) noexcept nogil:
    """Gather the first count draws of consecutive blocks into (count, dim) rows."""
    cdef Py_ssize_t block, lane, j
    for block in range(ceil_div(count, width)):
        for lane in range(min(width, count - block * width)):
            for j in range(dim):
                rows[(block * width + lane) * dim + j] = blocks[(block * dim + j) * width + lane]
