"""Models: log densities on unconstrained coordinates."""

from fastelbo.model.density import Density
from fastelbo.model.learning import param, subsample
from fastelbo.model.log_density import from_log_density
from fastelbo.model.model import Model
from fastelbo.model.opaque import from_gradient
from fastelbo.model.primitives import deterministic, factor, plate, sample

__all__ = [
    "Density",
    "Model",
    "deterministic",
    "factor",
    "from_gradient",
    "from_log_density",
    "param",
    "plate",
    "sample",
    "subsample",
]
