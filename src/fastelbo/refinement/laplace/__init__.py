"""Nested Laplace importance sampling, for latents x that are nearly Gaussian given a few scales g."""

from fastelbo.refinement.laplace.planning import LaplacePlan, plan_nested_laplace
from fastelbo.refinement.laplace.sampling import LaplaceSample, sample_nested_laplace

__all__ = ["LaplacePlan", "LaplaceSample", "plan_nested_laplace", "sample_nested_laplace"]
