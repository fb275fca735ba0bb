"""Imports of other libraries' models, and exports of the ELBO. Those libraries are imported on first use."""

from fastelbo.interop.exports import jax_elbo, jax_log_density, torch_elbo
from fastelbo.interop.gradient_check import check_gradient
from fastelbo.interop.importers import from_numpyro, from_pymc, from_stan
from fastelbo.interop.nuts import NutsStart, nuts_start
from fastelbo.interop.scipy_objective import ScipyObjective

__all__ = [
    "NutsStart",
    "ScipyObjective",
    "check_gradient",
    "from_numpyro",
    "from_pymc",
    "from_stan",
    "jax_elbo",
    "jax_log_density",
    "nuts_start",
    "torch_elbo",
]
