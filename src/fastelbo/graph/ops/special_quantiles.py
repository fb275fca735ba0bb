"""The gamma quantile, through which a gamma draw has a gradient in its shape (Figurnov et al., 2018)."""

import numpy as np
from scipy import special

from fastelbo.graph.node import Adjoints, Elementwise, Node
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.special import gammaln, log_ndtr
from fastelbo.graph.ops.special_incomplete import (
    beta_fraction,
    build_gamma_fraction_arguments,
    build_log_gamma_tail,
    log_gamma_tail_by_point,
    log_gamma_tail_by_shape,
)

# Each step triples the number of correct digits, and the initial value has at least one.
_HALLEY_STEP_COUNT = 3


def _compute_log_quantile(a: np.ndarray, normal: np.ndarray) -> np.ndarray:
    tail = special.ndtr(-np.abs(normal))
    return np.log(np.where(normal < 0, special.gammaincinv(a, tail), special.gammainccinv(a, tail)))


def _build_log_quantile(a: Node, normal: Node) -> Node:
    """Halley's method on the log of a tail, as a function of log x."""
    below, above = log_ndtr(normal), log_ndtr(-normal)
    # Wilson and Hilferty's cube fails far in the lower tail, where the CDF is close to a power.
    root = 1 - 1 / (9 * a) + normal / (3 * ew.sqrt(a))
    log_x = ew.maximum(ew.log(a) + 3 * ew.log(ew.maximum(root, 0)), (below + gammaln(a + 1)) / a)
    for _ in range(_HALLEY_STEP_COUNT):
        x = ew.exp(log_x)
        lower = ew.less(x, a + 1)
        derivative = (2 * lower - 1) * beta_fraction(*build_gamma_fraction_arguments(a, x, lower))
        step = (build_log_gamma_tail(a, x, lower) - ew.where(lower, below, above)) / derivative
        log_x -= step / (1 - 0.5 * step * (a - x - derivative))
    return log_x


def _differentiate_log_quantile(g: Node, out: Node, a: Node, normal: Node) -> Adjoints:
    x = ew.exp(out)
    arguments = a, x, ew.less(x, a + 1)
    return -g * log_gamma_tail_by_shape(*arguments) / (log_gamma_tail_by_point(*arguments) * x), None


# log x, where gammainc(a, x) = ndtr(normal), for a >= 1. `normal` is noise, and gets no gradient.
log_gamma_quantile = Elementwise(
    "log_gamma_quantile", _compute_log_quantile, _differentiate_log_quantile, expand=_build_log_quantile
)
