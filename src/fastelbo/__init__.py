"""Fast, trustworthy ELBO estimation and variational inference."""

lazy from importlib import metadata

from fastelbo import distributions
from fastelbo.api import fit, load
from fastelbo.approximations.flow import Flow
from fastelbo.approximations.gaussian import Family, FullRank, LowRank, MeanField, SparsePrecision
from fastelbo.approximations.guides import Guide, dense
from fastelbo.errors import ConvergenceWarning, LimitError, ModelError, TracingError
from fastelbo.estimators import (
    ElboTerms,
    Estimate,
    Gradient,
    UpperBound,
    chi_square_bound,
    elbo,
    elbo_and_grad,
    elbo_terms,
    iw_elbo,
    iw_elbo_and_grad,
    renyi_bound,
    renyi_bound_and_grad,
)
from fastelbo.graph.tracing import scan
from fastelbo.interop import (
    NutsStart,
    ScipyObjective,
    check_gradient,
    from_numpyro,
    from_pymc,
    from_stan,
    jax_elbo,
    jax_log_density,
    nuts_start,
    torch_elbo,
)
from fastelbo.model import (
    Density,
    Model,
    deterministic,
    factor,
    from_gradient,
    from_log_density,
    param,
    plate,
    sample,
    subsample,
)
from fastelbo.refinement import Comparison, Evidence, Refinement, compare, evidence, refine
from fastelbo.results import Fit

__all__ = [
    "Comparison",
    "ConvergenceWarning",
    "Density",
    "ElboTerms",
    "Estimate",
    "Evidence",
    "Family",
    "Fit",
    "Flow",
    "FullRank",
    "Gradient",
    "Guide",
    "LimitError",
    "LowRank",
    "MeanField",
    "Model",
    "ModelError",
    "NutsStart",
    "Refinement",
    "ScipyObjective",
    "SparsePrecision",
    "TracingError",
    "UpperBound",
    "check_gradient",
    "chi_square_bound",
    "compare",
    "dense",
    "deterministic",
    "distributions",
    "elbo",
    "elbo_and_grad",
    "elbo_terms",
    "evidence",
    "factor",
    "fit",
    "from_gradient",
    "from_log_density",
    "from_numpyro",
    "from_pymc",
    "from_stan",
    "iw_elbo",
    "iw_elbo_and_grad",
    "jax_elbo",
    "jax_log_density",
    "load",
    "nuts_start",
    "param",
    "plate",
    "refine",
    "renyi_bound",
    "renyi_bound_and_grad",
    "sample",
    "scan",
    "subsample",
    "torch_elbo",
]


def __getattr__(name: str) -> str:
    """Read `__version__` on demand, since importing `importlib.metadata` is slow."""
    if name == "__version__":
        return metadata.version("fastelbo")
    raise AttributeError(f"module 'fastelbo' has no attribute {name!r}")
