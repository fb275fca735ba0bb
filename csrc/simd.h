/* Vectorisation attributes and pragmas that Cython cannot express. simd.pxd explains how to use each piece. */
#ifndef FASTELBO_SIMD_H
#define FASTELBO_SIMD_H

#include <stddef.h>
#include <stdlib.h> /* defines __GLIBC__, whose loader picks among the clones */

#ifdef __clang__ /* has no flatten for clones, and would call the baseline version of a large helper */
#undef CYTHON_INLINE
#define CYTHON_INLINE inline __attribute__((always_inline))
#endif

#if !defined(__GNUC__)
#define FE_VECTORISED void
#elif !defined(__x86_64__) || !defined(__GLIBC__)
#define FE_VECTORISED __attribute__((flatten)) void
#elif __clang_major__ >= 19
#define FE_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"))) void
#elif __GNUC__ >= 12
#define FE_VECTORISED __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"))) void
#elif __GNUC__ >= 6
#define FE_VECTORISED __attribute__((flatten, target_clones("avx512f", "avx2", "default"))) void
#else
#define FE_VECTORISED __attribute__((flatten)) void
#endif

#ifdef __GNUC__
#define fe_prefetch __builtin_prefetch
#else
#define fe_prefetch(address) ((void)(address))
#endif

#define FE_SPECIALISE(function, width, ...)   \
    switch (width) {                          \
    case 1: function(1, __VA_ARGS__); break;  \
    case 2: function(2, __VA_ARGS__); break;  \
    case 4: function(4, __VA_ARGS__); break;  \
    case 8: function(8, __VA_ARGS__); break;  \
    default: function(16, __VA_ARGS__);       \
    }

/* The pragmas keep the vectors along the lanes; left alone, compilers vectorise across rows. */
static CYTHON_INLINE void fe_add_products(
    int width, int terms, ptrdiff_t rows, double *__restrict out,
    const double *__restrict a, ptrdiff_t row_stride, ptrdiff_t term_stride, const double *__restrict b
) {
    for (ptrdiff_t row = 0; row < rows; row++) {
#pragma omp simd
        for (int lane = 0; lane < width; lane++) {
            double sum = out[row * width + lane];
#pragma GCC unroll 16
            for (int term = 0; term < terms; term++)
                sum += a[row * row_stride + term * term_stride] * b[term * width + lane];
            out[row * width + lane] = sum;
        }
    }
}

static CYTHON_INLINE void fe_scale_rows(
    int width, ptrdiff_t rows, double *__restrict out,
    const double *__restrict block, const double *__restrict scale, const double *__restrict shift
) {
    for (ptrdiff_t row = 0; row < rows; row++) {
#pragma omp simd
        for (int lane = 0; lane < width; lane++)
            out[row * width + lane] =
                scale[row] * block[row * width + lane] + (shift ? shift[row] : out[row * width + lane]);
    }
}

#endif
