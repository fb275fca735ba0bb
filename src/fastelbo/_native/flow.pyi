import numpy as np

from fastelbo._native.family_kernels import FamilyKernels
from fastelbo._native.whitening import Whitening
from fastelbo.approximations.flow.triangular_map import TriangularMap

class FlowWhitening(Whitening):
    def __init__(self, base: Whitening, triangular_map: TriangularMap) -> None: ...

class ComposedWhitening(Whitening):
    def __init__(self, outer: Whitening, inner: Whitening) -> None: ...

class FlowKernels(FamilyKernels):
    def __init__(
        self,
        flow: FlowWhitening,
        inverse_rotation: Whitening,
        starts: np.ndarray,
        columns: np.ndarray,
        values: np.ndarray,
        max_log_q: float,
    ) -> None: ...
