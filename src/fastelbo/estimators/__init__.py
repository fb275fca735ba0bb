"""Monte Carlo estimators of the ELBO, of other bounds on log p(x), and of their gradients.

`elbo` and `elbo_and_grad` are compiled whole, from csrc/elbo.pyx: on a small model, a Python frame would
be a tenth of the call.
"""

from fastelbo._native.elbo import elbo, elbo_and_grad
from fastelbo._native.estimate import Estimate
from fastelbo._native.family_kernels import Gradient
from fastelbo.estimators.bounds import iw_elbo, iw_elbo_and_grad, renyi_bound, renyi_bound_and_grad
from fastelbo.estimators.chi_square import UpperBound, chi_square_bound
from fastelbo.estimators.terms import ElboTerms, elbo_terms

__all__ = [
    "ElboTerms",
    "Estimate",
    "Gradient",
    "UpperBound",
    "chi_square_bound",
    "elbo",
    "elbo_and_grad",
    "elbo_terms",
    "iw_elbo",
    "iw_elbo_and_grad",
    "renyi_bound",
    "renyi_bound_and_grad",
]
