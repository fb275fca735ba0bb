from typing import overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastelbo._native.estimate import Estimate
from fastelbo._native.family_kernels import FamilyKernels, Gradient
from fastelbo._native.target import Target
from fastelbo.approximations.gaussian.base import Estimator, Family
from fastelbo.approximations.guides import Guide
from fastelbo.model.density import Density
from fastelbo.seeds import Seed

DEFAULT_VALUE_DRAWS: int
DEFAULT_GRADIENT_DRAWS: int

def get_family_kernels(model: Density | Target, q: Family) -> FamilyKernels: ...
def is_stl_estimator(estimator: str | None) -> bool: ...
def elbo(
    model: Density,
    q: Family | Guide,
    *,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
    sobol: bool = False,
) -> Estimate: ...
@overload
def elbo_and_grad(
    model: Density,
    q: Guide,
    *,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
    estimator: Estimator | None = None,
) -> tuple[Estimate, dict[str, NDArray[np.float64]]]: ...
@overload
def elbo_and_grad(
    model: Density,
    q: Family,
    *,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
    estimator: Estimator | None = None,
) -> tuple[Estimate, Gradient]: ...
def estimate_elbo_on_target(
    target: Target,
    q: Family,
    *,
    gradient: bool,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
    estimator: Estimator | None = None,
) -> tuple[Estimate, Gradient | None]: ...
def compute_log_weights_on_target(
    target: Target,
    q: Family,
    *,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
) -> NDArray[np.float64]: ...
