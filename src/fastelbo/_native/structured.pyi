import numpy as np

from fastelbo._native.family_kernels import FamilyKernels
from fastelbo.approximations.gaussian.lowrank import Covariance
from fastelbo.approximations.gaussian.precision import Precision

class LowRankKernels(FamilyKernels):
    def __init__(self, loc: np.ndarray, covariance: Covariance, max_log_q: float) -> None: ...

class SparseKernels(FamilyKernels):
    def __init__(self, loc: np.ndarray, precision: Precision, max_log_q: float) -> None: ...
