from numpy.typing import ArrayLike

from fastelbo._native.family_kernels import FamilyKernels

class FullRankKernels(FamilyKernels):
    def __init__(self, loc: ArrayLike, scale_tril: ArrayLike) -> None: ...
