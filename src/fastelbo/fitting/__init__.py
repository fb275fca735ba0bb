"""Maximising the ELBO, with no step size and no step count to choose."""

from fastelbo.fitting.driver import optimise
from fastelbo.fitting.family_selection import FAMILIES
from fastelbo.fitting.outcome import Outcome
from fastelbo.optimisers.context import Progress, Reason, Trace

__all__ = ["FAMILIES", "Outcome", "Progress", "Reason", "Trace", "optimise"]
