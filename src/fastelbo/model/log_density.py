"""A model made from a log density that is written in NumPy."""

from collections.abc import Callable
from typing import Any

from fastelbo._native.arguments import check_positive_integer
from fastelbo.distributions import ImproperUniform, constraints
from fastelbo.errors import ModelError
from fastelbo.graph.tracing import as_array
from fastelbo.model.capture.scope import Scope
from fastelbo.model.density import check_dim
from fastelbo.model.model import Model
from fastelbo.model.primitives import factor, sample


class LogDensityModel(Model):
    """A model with one flat latent, "z", and one factor."""

    _improper_sites = ()  # the flat latent is no prior: the factor is the whole density

    def _call_function(self, scope: Scope) -> None:
        z = sample("z", ImproperUniform(constraints.real, (), self._args))
        value = scope.call(self._function, (z,), {})
        if value is None or as_array(value).size != 1:
            found = "None" if value is None else f"shape {as_array(value).shape}; sum the terms"
            raise ModelError(f"the log density function must return one number, but returned {found}")
        factor("log_density", value)


def from_log_density(f: Callable[[Any], Any], dim: int) -> Model:
    """Trace, differentiate and compile a log density written in NumPy.

    Parameters
    ----------
    f : callable
        Gives a scalar for a vector ``z``. It may use whatever a model function may.
    dim : int
        The length of ``z``.

    Examples
    --------
    >>> import numpy as np
    >>> model = from_log_density(lambda z: -np.sum(np.cosh(z)), dim=2)
    >>> model.log_density([0.0, 0.0])
    -2.0
    """
    dim = check_positive_integer(dim, "dim")
    check_dim(dim)
    return LogDensityModel(f, dim)
