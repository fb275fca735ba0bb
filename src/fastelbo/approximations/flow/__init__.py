"""A non-Gaussian family: a triangular normalising flow under a Gaussian's affine map."""

from fastelbo.approximations.flow.family import Flow

__all__ = ["Flow"]
