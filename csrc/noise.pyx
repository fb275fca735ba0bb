"""Counter-based standard normal draws, generated directly in lane layout.

The bits are the SplitMix64 sequence (Steele, Lea and Flood, 2014) that starts at the key; any of its
terms can be computed directly. With pairs = ceil(dim / 2), draw i takes the 2 * pairs terms from
2 * pairs * i on. Box-Muller turns its p-th two into coordinates p and p + pairs, with no branch and no
table, so that the loop vectorises. The radius uses all 64 bits, and reaches 9.5.
"""

import numpy as np

cimport numpy as cnp
from libc.math cimport M_LN2, M_PI_2, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from fastelbo._native.arguments cimport get_data, mix_bits
from fastelbo._native.simd cimport specialise, unaliased, vectorised

cnp.import_array()

cdef enum:
    GROUP_SIZE = 16  # pairs per group; the instructions are the same for any width, and so are the bits
    TILE_GROUPS = 8  # groups that pass through each stage together

cdef uint64_t GOLDEN_GAMMA = 0x9E3779B97F4A7C15ULL

# Chebyshev fits in t = x * x, highest power first, of (atanh(x) / x - 1) / t for |x| < 3 - sqrt(8),
# and of (sin(x) / x - 1) / t and (cos(x) - 1) / t for |x| < pi / 4. Each is exact to rounding.
cdef double[7] ATANH = [
    0.07308224842521703, 0.07665860800278021, 0.09091444562630861, 0.1111110556739754,
    0.14285714312987743, 0.19999999999949752, 0.3333333333333335,
]
cdef double[6] SINE = [
    1.5918129294866608e-10, -2.5051131845003624e-08, 2.755731610255244e-06, -0.00019841269836758574,
    0.008333333333330948, -0.16666666666666666,
]
cdef double[7] COSINE = [
    -1.1367998654022494e-11, 2.0875886738047052e-09, -2.7557315566341895e-07, 2.480158729369346e-05,
    -0.0013888888888880775, 0.04166666666666664, -0.5,
]


cdef inline double from_bits(uint64_t bits) noexcept nogil:
    cdef double value
    memcpy(&value, &bits, 8)
    return value


cdef inline uint64_t to_bits(double value) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &value, 8)
    return bits


cdef inline double to_double(uint64_t integer) noexcept nogil:
    """Convert an integer below 2^52. AVX2 has no instruction for it."""
    return from_bits(integer | 0x4330000000000000ULL) - 4503599627370496.0


cdef inline double evaluate_polynomial(const double *coefficients, int count, double t) noexcept nogil:
    cdef double value = coefficients[0]
    cdef int k
    for k in range(1, count):
        value = value * t + coefficients[k]
    return value


cdef inline void reduce_uniform(uint64_t bits, double *x, double *negative_exponent) noexcept nogil:
    """Write u = (bits + 1/2) / 2^64 as exp(2 atanh(x)) / 2^negative_exponent, with |x| < 3 - sqrt(8)."""
    cdef double scaled = to_double(bits >> 32) * 4294967296.0 + (to_double(bits & 0xFFFFFFFFULL) + 0.5)
    cdef uint64_t root_half = 0x3FE6A09E667F3BCDULL
    cdef uint64_t shifted = to_bits(scaled) - root_half + (1ULL << 52)
    cdef double mantissa = from_bits((shifted & 0xFFFFFFFFFFFFFULL) + root_half)
    negative_exponent[0] = to_double(65 - (shifted >> 52))
    x[0] = (mantissa - 1) / (mantissa + 1)


cdef inline double compute_radius(double x, double negative_exponent) noexcept nogil:
    """sqrt(-2 log u), from what `reduce_uniform` wrote."""
    cdef double t = x * x
    return sqrt(2 * M_LN2 * negative_exponent - 4 * (x + x * t * evaluate_polynomial(ATANH, 7, t)))


cdef inline void compute_box_muller_pair(double r, uint64_t bits, double *x, double *y) noexcept nogil:
    """The top 52 bits give an angle within pi / 4 of zero, and the lowest two pick the quadrant."""
    cdef double angle = (from_bits(bits >> 12 | 0x3FF0000000000000ULL) - 1.5) * M_PI_2, t = angle * angle
    cdef uint64_t sine = to_bits(angle + angle * t * evaluate_polynomial(SINE, 6, t))
    cdef uint64_t cosine = to_bits(1 + t * evaluate_polynomial(COSINE, 7, t))
    cdef uint64_t swap = (sine ^ cosine) & (0 - (bits >> 1 & 1))
    r = from_bits(to_bits(r) ^ bits << 63)
    x[0] = r * from_bits(cosine ^ swap)
    y[0] = r * from_bits(sine ^ swap)


cdef inline void fill_groups(
    Py_ssize_t group_count, uint64_t *counters, uint64_t offset, uint64_t stride, unaliased xs, unaliased ys
) noexcept nogil:
    """Use three loops, since out-of-order execution overlaps iterations only if they are short."""
    cdef Py_ssize_t group, k, index
    for group in range(group_count):
        for k in range(GROUP_SIZE):
            index = group * GROUP_SIZE + k
            reduce_uniform(mix_bits(counters[k] + offset + group * stride), xs + index, ys + index)
    for group in range(group_count):
        for k in range(GROUP_SIZE):
            index = group * GROUP_SIZE + k
            xs[index] = compute_radius(xs[index], ys[index])
            ys[index] = from_bits(mix_bits(counters[k] + offset + group * stride + GOLDEN_GAMMA))
    for group in range(group_count):
        for k in range(GROUP_SIZE):
            index = group * GROUP_SIZE + k
            compute_box_muller_pair(xs[index], to_bits(ys[index]), xs + index, ys + index)


cdef inline void initialise_counters(
    int width, uint64_t *counters, uint64_t start, uint64_t pair_count
) noexcept nogil:
    cdef int k
    for k in range(GROUP_SIZE):
        counters[k] = start + 2 * GOLDEN_GAMMA * (k % width * pair_count + k // width)


cdef vectorised fill_block(
    double *block, uint64_t key, uint64_t first, Py_ssize_t dim, int width
) noexcept nogil:
    cdef Py_ssize_t pair_count = (dim + 1) // 2, x_count = pair_count * width
    cdef Py_ssize_t y_count = (dim - pair_count) * width
    cdef Py_ssize_t index = 0, group_count
    cdef uint64_t offset = 0, stride = 2 * GOLDEN_GAMMA * (GROUP_SIZE // width)
    cdef uint64_t[GROUP_SIZE] counters
    cdef double[GROUP_SIZE] last_xs, last_ys
    cdef double *ys = block + x_count
    cdef bint is_full_group
    specialise(
        initialise_counters, width, counters, key + GOLDEN_GAMMA * (2 * pair_count * first + 1), pair_count
    )
    while index < x_count:
        is_full_group = index + GROUP_SIZE <= y_count
        group_count = min(TILE_GROUPS, (y_count - index) // GROUP_SIZE) if is_full_group else 1
        fill_groups(
            group_count, counters, offset, stride, block + index if is_full_group else last_xs,
            ys + index if is_full_group else last_ys,
        )
        if not is_full_group:
            memcpy(block + index, last_xs, min(GROUP_SIZE, x_count - index) * sizeof(double))
            memcpy(ys + index, last_ys, max(0, y_count - index) * sizeof(double))
        offset += group_count * stride
        index += group_count * GROUP_SIZE


cdef void fill_normal(double *block, uint64_t key, uint64_t first, Py_ssize_t dim, int width) noexcept nogil:
    fill_block(block, key, first, dim, width)


def standard_normal(uint64_t key, Py_ssize_t draws, Py_ssize_t dim, uint64_t first=0):
    """Return the (draws, dim) noise that the estimators use for a key, from draw ``first`` on."""
    cdef cnp.ndarray noise = np.empty((draws, dim))
    cdef double *rows = get_data(noise)
    cdef Py_ssize_t draw
    with nogil:
        for draw in range(draws):
            fill_block(rows + draw * dim, key, first + draw, dim, 1)
    return noise
