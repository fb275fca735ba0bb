"""Approximations that the user writes as a function, traced into one graph with the model."""

from fastelbo.approximations.guides.guide import Guide
from fastelbo.approximations.guides.networks import dense

__all__ = ["Guide", "dense"]
