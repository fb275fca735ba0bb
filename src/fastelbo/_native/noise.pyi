import numpy as np
from numpy.typing import NDArray

def standard_normal(key: int, draws: int, dim: int, first: int = 0) -> NDArray[np.float64]: ...
