"""The library's calls in plain NumPy: to learn the method from, and to check the kernels against.

Given the same ``noise`` they match the compiled calls to rounding. Given a ``seed`` they draw from NumPy's
generator, so the two agree only within their standard errors. They hold all draws in memory at once.
"""

from fastelbo.reference.bounds import (
    chi_square_estimate,
    iw_elbo,
    iw_elbo_and_grad,
    renyi_bound,
    renyi_bound_and_grad,
)
from fastelbo.reference.densities import log_density, log_density_and_grad
from fastelbo.reference.estimators import elbo, elbo_and_grad, sample

__all__ = [
    "chi_square_estimate",
    "elbo",
    "elbo_and_grad",
    "iw_elbo",
    "iw_elbo_and_grad",
    "log_density",
    "log_density_and_grad",
    "renyi_bound",
    "renyi_bound_and_grad",
    "sample",
]
