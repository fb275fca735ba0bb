from typing import Any

import numpy as np

from fastelbo._native.target import Target

class LaplaceDraws:
    modes: np.ndarray
    converged: np.ndarray
    z: np.ndarray
    log_weights: np.ndarray
    mean_scores: np.ndarray
    gradient_counts: np.ndarray
    factorisation_counts: np.ndarray
    def __init__(
        self,
        target: Target,
        layout: Any,
        starts: np.ndarray,
        noise_mean: np.ndarray,
        pair_count: int,
        key: int,
        options: Any,
    ) -> None: ...
    def compute(self, threads: int | None, seconds_per_point: float) -> None: ...
