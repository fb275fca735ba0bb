"""Variational families: the forms that the approximation q can take."""

from fastelbo.approximations.gaussian.base import Family
from fastelbo.approximations.gaussian.fullrank import FullRank
from fastelbo.approximations.gaussian.lowrank import LowRank
from fastelbo.approximations.gaussian.meanfield import MeanField
from fastelbo.approximations.gaussian.sparse import SparsePrecision

__all__ = ["Family", "FullRank", "LowRank", "MeanField", "SparsePrecision"]
