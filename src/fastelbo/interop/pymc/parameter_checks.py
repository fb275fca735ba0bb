"""PyMC's log density of -inf for a parameter out of range, applied to fastelbo's distributions."""

import copy
import math
from typing import Any

import numpy as np

from fastelbo.distributions import Distribution, MixtureSameFamily
from fastelbo.graph.tracing import Tracer


def compute_checked_log_prob(fn: Distribution, value: Any) -> Any:
    """Return `fn.log_prob(value)`, or -inf where a traced parameter violates its constraint."""
    if isinstance(getattr(fn, "covariance_matrix", None), Tracer) and math.prod(fn.batch_shape) == 1:
        terms = fn.log_prob(value)  # a test of a Gaussian process's covariance would factorise it twice
        return np.where(np.isnan(terms), -np.inf, terms)
    # A `where` around the terms would hide them from the rewrites, so the barrier is a term of its own.
    sanitised, barrier = _sanitise_parameters(fn)
    return sanitised.log_prob(value) + barrier if isinstance(barrier, Tracer) else fn.log_prob(value)


def _sanitise_parameters(fn: Distribution) -> tuple[Distribution, Any]:
    """Return a copy of `fn` with valid parameters, and a barrier that is -inf where they were replaced."""
    if isinstance(fn, MixtureSameFamily):
        weights, weight_barrier = _sanitise_parameters(fn.mixing_distribution)
        components, barrier = _sanitise_parameters(fn.component_distribution)
        return MixtureSameFamily(weights, components), weight_barrier + np.atleast_1d(barrier).sum(-1)
    sanitised, barrier = copy.copy(fn), np.zeros(())
    if base_dist := getattr(fn, "base_dist", None):
        vars(sanitised)["base_dist"], barrier = _sanitise_parameters(base_dist)
    for name, constraint in fn.arg_constraints.items():
        parameter = getattr(fn, name)
        if not isinstance(parameter, Tracer) or constraint.provably_contains(parameter):
            continue
        if constraint.event_dim == 2:
            is_valid = np.all(np.linalg.diagonal(np.linalg.cholesky(parameter)) > 0, axis=-1)
        else:
            is_valid = constraint.check(parameter)
        if isinstance(is_valid, Tracer):
            setattr(sanitised, name, constraint.keep_or_replace(is_valid, parameter))
            barrier = barrier + np.where(is_valid, 0.0, -np.inf)
    return sanitised, barrier
