import numpy as np
from numpy.typing import NDArray

from fastelbo._native.target import Target
from fastelbo._native.whitening import Whitening

class Transitions:
    positions: NDArray[np.float64]
    gradients: NDArray[np.float64]
    log_ratios: NDArray[np.float64]
    acceptance: NDArray[np.float64]
    boundary_hits: NDArray[np.int64]
    divergences: NDArray[np.int64]
    evaluations: NDArray[np.int64]
    def __init__(
        self,
        target: Target,
        whitening: Whitening,
        u: NDArray[np.float64],
        betas: NDArray[np.float64],
        step: float,
        duration: float,
        key: int,
        thin: int = 0,
        keep_gradients: bool = False,
        has_jumps: bool = False,
    ) -> None: ...
    def compute(self, threads: int | None, timeout: float, max_evaluations: float = ...) -> bool: ...
