from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastelbo._native.target import Target

class NativeDensity:
    def __init__(self, dim: int) -> None: ...
    @property
    def dim(self) -> int: ...
    def _target(self, gradient: bool, single: bool) -> Target: ...
    # The value is a float for one point, and an array for several.
    def log_density(self, z: ArrayLike, *, threads: int | None = None) -> Any: ...
    def log_density_and_grad(
        self, z: ArrayLike, *, threads: int | None = None
    ) -> tuple[Any, NDArray[np.float64]]: ...
