import numpy as np

from fastelbo._native.sparse_triangular import Pattern

def decorrelate_noise(pattern: Pattern, values: np.ndarray, noise: np.ndarray) -> np.ndarray: ...
def refit_precision_factor(
    pattern: Pattern, values: np.ndarray, draws: np.ndarray, gradients: np.ndarray
) -> tuple[np.ndarray, float]: ...
