import numpy as np

from fastelbo._native.target import Target

class GuideBase: ...

def evaluate_guide_draws(
    target: Target,
    params: np.ndarray,
    draws: int,
    key: int,
    noise: np.ndarray | None,
    gradient: bool,
    threads: int | None,
) -> tuple[np.ndarray, np.ndarray | None]: ...
