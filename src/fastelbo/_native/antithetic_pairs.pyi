import numpy as np

from fastelbo._native.target import Target

def evaluate_pairs(
    target: Target, loc: np.ndarray, offsets: np.ndarray, threads: int | None
) -> tuple[float, np.ndarray, np.ndarray]: ...
