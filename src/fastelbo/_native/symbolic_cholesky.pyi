import numpy as np

def compute_symbolic_cholesky(
    starts: np.ndarray, members: np.ndarray, dim: int, max_parents: int, max_entries: int
) -> tuple[np.ndarray, np.ndarray, bool] | None: ...
