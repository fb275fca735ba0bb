"""The result of the optimiser."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.optimisers.context import Reason, Trace

# The message and the verdict of a fit with `Outcome.dropped_correlations`.
DROPPED_CORRELATIONS = (
    "The model has more correlations than q can afford to hold, so some SDs may be too small."
)


@dataclass(frozen=True)
class Outcome:
    """The result of `optimise`. `family` is the one that was fitted, never "auto"."""

    q: Family
    family: str
    converged: bool
    reason: Reason
    message: str
    gradient_evaluations: int
    trace: Trace = field(repr=False)
    dropped_correlations: bool = False  # whether family="auto" omitted correlations to bound its cost
    params: Mapping[str, np.ndarray] = field(default=frozendict(), repr=False)
    other_modes: tuple[Family, ...] = field(default=(), repr=False)  # rough fits at other competitive optima
