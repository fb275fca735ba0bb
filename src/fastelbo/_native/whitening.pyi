from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

class Whitening:
    dim: int
    work_rows: int
    def __call__(self, u: ArrayLike) -> NDArray[np.float64]: ...
    def transform(
        self, u: ArrayLike, gradients: ArrayLike | None = None
    ) -> tuple[NDArray[np.float64], NDArray[np.float64], Any]: ...

class DenseWhitening(Whitening):
    def __init__(self, loc: ArrayLike, lower: ArrayLike) -> None: ...

class SparseWhitening(Whitening):
    def __init__(
        self,
        loc: ArrayLike,
        starts: ArrayLike,
        columns: ArrayLike,
        values: ArrayLike,
        axes: ArrayLike,
        weights: ArrayLike,
        scale: ArrayLike,
    ) -> None: ...
