from collections.abc import Sequence

import numpy as np

from fastelbo._native.target import Target

class AdamOptimiser:
    dim: int
    def __init__(
        self,
        shards: Sequence[tuple[Target, Sequence[np.ndarray]]],
        shared: int,
        local_widths: Sequence[int],
        arrays: Sequence[np.ndarray],
        length: int,
        size: int,
        threads: int | None,
    ) -> None: ...
    def start(self, point: np.ndarray, step_sizes: np.ndarray | float) -> None: ...
    def compute_average(self) -> np.ndarray: ...
    def run(
        self, key: int, first: int, steps: int, *, moving: bool = True, averaging: bool = False
    ) -> float: ...
    def set_sign_masks(self, masks: np.ndarray) -> None: ...
    def measure(self, key: int, first: int, steps: int, *, flips: int, two_point: bool) -> float: ...
    def get_gradient_sum(self) -> np.ndarray: ...
