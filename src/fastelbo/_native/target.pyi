from collections.abc import Callable
from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

type _Array = NDArray[np.float64]

class Target:
    @property
    def dim(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def batch(self) -> int: ...
    @property
    def work_size(self) -> int: ...
    @property
    def needs_gil(self) -> bool: ...
    def register_wide_target(self, min_wide_draws: int, build_wide_target: Callable[[], Target]) -> None: ...
    @overload
    def __call__(
        self, z: ArrayLike, *, gradient: Literal[True] = True, threads: int | None = None
    ) -> tuple[_Array, _Array]: ...
    @overload
    def __call__(
        self, z: ArrayLike, *, gradient: bool, threads: int | None = None
    ) -> tuple[_Array, _Array | None]: ...

class KernelTarget(Target):
    def __init__(
        self, address: int, dim: int, width: int, work_size: int, table: NDArray[np.int64], keepalive: object
    ) -> None: ...

class PointTarget(Target):
    def __init__(
        self, address: int, dim: int, width: int, replay: Callable[[_Array], object], keepalive: object
    ) -> None: ...

class CallbackTarget(Target):
    def __init__(
        self, function: Callable[[_Array], tuple[ArrayLike, ArrayLike]], dim: int, width: int
    ) -> None: ...
