from numpy.typing import ArrayLike

from fastelbo._native.estimate import Estimate
from fastelbo._native.family_kernels import Gradient
from fastelbo._native.target import Target
from fastelbo.approximations.gaussian.base import Family
from fastelbo.model.density import Density
from fastelbo.seeds import Seed

def estimate_renyi_bound(
    model: Density | Target,
    q: Family,
    k: int,
    alpha: float,
    gradient: bool,
    draws: int | None,
    seed: Seed,
    noise: ArrayLike | None,
    threads: int | None,
) -> tuple[Estimate, Gradient | None]: ...
