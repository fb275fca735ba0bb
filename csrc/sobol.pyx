"""Stratified designs: scrambled Sobol points in the first coordinates, and a Latin hypercube in the rest.

Each Sobol coordinate takes the next irreducible polynomial over GF(2), and random initial direction
numbers. In many dimensions some such pairs would be nearly equal, which shuffling avoids.
"""

from libc.stdint cimport uint32_t, uint64_t

import numpy as np

from fastelbo._native.arguments cimport mix_bits

cdef enum:
    SOBOL_DIM = 14

cdef uint32_t[SOBOL_DIM] POLYNOMIALS = [2, 3, 7, 11, 13, 19, 25, 31, 37, 41, 47, 55, 59, 61]


cdef inline uint32_t draw_random_bits(uint64_t *state) noexcept nogil:
    """The high half of SplitMix64."""
    state[0] += 0x9E3779B97F4A7C15ULL
    return <uint32_t>(mix_bits(state[0]) >> 32)


cdef inline int get_degree(uint32_t polynomial) noexcept nogil:
    cdef int result = -1
    while polynomial:
        polynomial >>= 1
        result += 1
    return result


cdef void compute_direction_numbers(
    uint32_t polynomial, int bits, uint64_t *state, uint32_t *out
) noexcept nogil:
    """Sobol's recurrence. The polynomial 2 gives van der Corput's sequence."""
    cdef int order = get_degree(polynomial), k, lag
    for k in range(bits):
        if k < order:
            out[k] = (draw_random_bits(state) & ((2U << k) - 1) | 1) << (bits - 1 - k)
        else:
            out[k] = out[k - order] >> order
            for lag in range(1, order + 1):
                if polynomial >> (order - lag) & 1:
                    out[k] ^= out[k - lag]


cdef void scramble_cells(uint32_t[::1] cells, uint64_t *state) noexcept nogil:
    """Owen's nested permutation, and one more digit that a cell shares with its mirror image."""
    cdef Py_ssize_t size = 1, count = cells.shape[0], cell
    cdef uint32_t child, digits = draw_random_bits(state)
    cells[0] = 0
    while size < count:
        for cell in range(size - 1, -1, -1):
            child = 2 * cells[cell] + (draw_random_bits(state) & 1)
            cells[2 * cell], cells[2 * cell + 1] = child, child ^ 1
        size *= 2
    cdef uint64_t key
    for cell in range(count):
        key = (<uint64_t>digits << 32) + min(cells[cell], count - 1 - cells[cell])
        cells[cell] = 2 * cells[cell] + (draw_random_bits(&key) & 1)


def build_antithetic_design(const double[::1] nodes, Py_ssize_t dim, uint64_t seed):
    """Return (dim, len(nodes) / 2) points whose coordinates are picked from `nodes`.

    Each row holds exactly one of nodes[i] and nodes[-1 - i], for every i.
    """
    cdef Py_ssize_t count = nodes.shape[0] // 2, row, point
    if count < 1 or count >= 1 << 30 or count & (count - 1) or nodes.shape[0] % 2:
        raise ValueError("the number of nodes must be a power of two")
    result = np.empty((dim, count))
    cdef double[:, ::1] out = result
    cdef uint32_t[::1] cells = np.empty(count, np.uint32)
    cdef uint32_t directions[32]
    cdef uint32_t cell
    cdef int bits = get_degree(<uint32_t>count), bit
    with nogil:
        for row in range(dim):
            scramble_cells(cells, &seed)
            if row >= SOBOL_DIM:
                for point in range(count - 1, -1, -1):
                    cell = (<uint64_t>draw_random_bits(&seed) * <uint64_t>(point + 1)) >> 32
                    out[row, point] = nodes[cells[cell]]
                    cells[cell] = cells[point]
                continue
            compute_direction_numbers(POLYNOMIALS[row], bits, &seed, directions)
            cell = 0
            out[row, 0] = nodes[cells[0]]
            for point in range(1, count):
                bit = 0
                while not point >> bit & 1:
                    bit += 1
                cell ^= directions[bit]
                out[row, point] = nodes[cells[cell]]
    return result
