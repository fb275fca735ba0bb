/* The inner loop of lane_cholesky.pxd, whose pragmas Cython cannot express. */
#ifndef FASTELBO_LANE_CHOLESKY_H
#define FASTELBO_LANE_CHOLESKY_H

#include <stddef.h>

static CYTHON_INLINE void fe_sum_indexed_products(
    int width, int terms, ptrdiff_t count, const double *__restrict a, const ptrdiff_t *__restrict indices,
    const double *__restrict b, double *__restrict out
) {
#pragma GCC unroll 128
    for (int k = 0; k < terms * width; k++) out[k] = 0;
    for (ptrdiff_t entry = 0; entry < count; entry++) {
        const double *row = b + indices[entry] * terms * width;
#pragma GCC unroll 8
        for (int term = 0; term < terms; term++) {
#pragma omp simd
            for (int lane = 0; lane < width; lane++)
                out[term * width + lane] += a[entry * width + lane] * row[term * width + lane];
        }
    }
}

#endif
