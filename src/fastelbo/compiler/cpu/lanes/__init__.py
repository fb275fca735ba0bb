"""The language that kernels are written in: every float is a SIMD vector, one draw in each lane.

`values`, `memory` and `control` wrap LLVM's builder so that machine code reads like formulas.
`registry` makes such a formula callable from kernel source, and importing a module below registers
its functions. `frontend` has Numba translate a kernel, and `backend` has LLVM optimise it.
"""

from fastelbo.compiler.cpu.lanes import (
    basic,
    blas,
    data_products,
    exponential,
    linalg,
    special_bessel,
    special_gamma,
    special_incomplete,
    special_normal,
    trigonometric,
)

__all__ = [
    "basic",
    "blas",
    "data_products",
    "exponential",
    "linalg",
    "special_bessel",
    "special_gamma",
    "special_incomplete",
    "special_normal",
    "trigonometric",
]
