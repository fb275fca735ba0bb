"""The gamma, beta and Dirichlet log densities, from which the count distributions are built too.

Their textbook forms subtract terms of size a log a, which at a = 1e9 leaves six digits. The centred
forms (after Loader, 2000) expand about a point near the mean, so that the large terms cancel analytically
instead. They are used whenever a shape is large or is not known in advance.

A Dirichlet density is that of independent gammas at x Z over that of their sum at Z, for any Z. Here Z
is the centre for the sum, where its density is `gamma_height` alone.
"""

import numpy as np
from scipy import special

from fastelbo.distributions.concentration_sums import sum_concentration_pair, sum_concentrations
from fastelbo.distributions.numerics import log_beta, multiply_log
from fastelbo.distributions.range_analysis import Array, infer_bounds
from fastelbo.graph.ops import special_shifted
from fastelbo.graph.tracing import lift_node_function

# Up to this shape parameter, the direct formulas are accurate to about 1e-10.
_MAX_DIRECT_SHAPE = 1e5

_compute_centre = lift_node_function(special_shifted.shift_argument)
_log_density_at_centre = lift_node_function(special_shifted.gamma_log_reference)
_log_density_change_by_ratio = lift_node_function(special_shifted.build_gamma_log_ratio_from_quotient)
_log_density_change_by_offset = lift_node_function(special_shifted.build_gamma_log_ratio_from_offset)


def is_moderate(*shapes: Array) -> bool:
    """Whether all `shapes` are provably small enough for the direct formulas."""
    return all(infer_bounds(shape)[1] <= _MAX_DIRECT_SHAPE for shape in shapes)


def log_gamma_density(a: Array, x: Array, log_x: Array, by_logs: bool) -> Array:
    """The log density of Gamma(a, 1). `by_logs` says that `log_x` holds even where x underflows."""
    if is_moderate(a):
        return multiply_log(a - 1, log_x) - x - special.gammaln(a)
    if by_logs:
        return _log_density_change_by_offset(
            a, log_x, log_x - np.log(_compute_centre(a))
        ) + _log_density_at_centre(a)
    return _log_density_change_by_ratio(a, log_x, x / _compute_centre(a)) + _log_density_at_centre(a)


def _compute_component_log_density(
    a: Array, others: Array, total: Array, log_x: Array, x: Array | None
) -> Array:
    """The log density of Gamma(a, 1) at x Z, where `others` is `total` - a."""
    log_point = log_x + np.log(_compute_centre(total))
    if x is None:
        return _log_density_change_by_offset(
            a, log_point, log_x + np.log1p(others / _compute_centre(a))
        ) + _log_density_at_centre(a)
    return _log_density_change_by_ratio(
        a, log_point, x * (_compute_centre(total) / _compute_centre(a))
    ) + _log_density_at_centre(a)


def _compute_log_normaliser(total: Array, components: int) -> Array:
    return (components - 1) * np.log(_compute_centre(total)) - _log_density_at_centre(total)


def log_beta_density(
    a: Array, b: Array, log_x: Array, log_one_minus_x: Array, x: Array | None = None
) -> Array:
    """The log density of Beta(a, b), from the logs of x and of 1 - x.

    Passing `x` saves two exponentials, but requires 1 - x to be accurate to full precision.
    """
    if is_moderate(a, b):
        return multiply_log(a - 1, log_x) + multiply_log(b - 1, log_one_minus_x) - log_beta(a, b)
    total, rest = sum_concentration_pair(a, b), None if x is None else 1 - x
    both = _compute_component_log_density(a, b, total, log_x, x) + _compute_component_log_density(
        b, a, total, log_one_minus_x, rest
    )
    return both + _compute_log_normaliser(total, 2)


def log_dirichlet_density(a: Array, log_x: Array, x: Array | None = None) -> Array:
    """The log density of Dirichlet(a), over the last axis. Giving x itself saves exponentials."""
    if is_moderate(a):
        constant = special.gammaln(np.sum(a, axis=-1)) - np.sum(special.gammaln(a), axis=-1)
        return np.sum(multiply_log(a - 1, log_x), axis=-1) + constant
    total = sum_concentrations(a)
    terms = _compute_component_log_density(a, total - a, total, log_x, x)
    return np.sum(terms, axis=-1) + _compute_log_normaliser(total[..., 0], a.shape[-1])
