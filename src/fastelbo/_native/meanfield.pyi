from numpy.typing import ArrayLike

from fastelbo._native.family_kernels import FamilyKernels

class MeanFieldKernels(FamilyKernels):
    def __init__(self, loc: ArrayLike, scale: ArrayLike) -> None: ...
