"""What the phases of a fit pass to each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.fitting.initialisation.initial_point import Init, InitialPoint


class Solution(NamedTuple):
    """A q, with the params and the family's name that belong to it."""

    q: Any
    params: Mapping[str, np.ndarray]
    family: str
    dropped_correlations: bool = False


@dataclass
class FitState:
    """Each phase reads its start from here, and keeps `get_best` valid wherever it may be stopped."""

    rng: np.random.Generator
    get_best: Callable[[], Solution]
    init: Init = None
    params: Mapping[str, np.ndarray] = field(default_factory=dict)
    start_count: int | None = None  # for the next search; None means as many as it needs
    start: InitialPoint | None = None  # the initial point that the user's `init` gives
    shared_marginal: tuple[Family, np.ndarray] | None = (
        None  # a q, and the indices of the shared latents in it
    )
    message: str = ""
    stop_note: str = ""  # added to the message if the fit ends now

    def continue_from(self, solution: Solution) -> None:
        """Make `solution` the best so far, and the start of the next phase."""
        self.get_best, self.init, self.params = lambda: solution, solution.q, solution.params
