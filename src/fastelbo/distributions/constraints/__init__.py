"""Sets of allowed values, for supports and parameters, under NumPyro's names.

Examples
--------
>>> from fastelbo.distributions import constraints
>>> constraints.interval(0.0, 5.0).check([2.0, 7.0])
array([ True, False])
"""

from fastelbo.distributions.constraints.arrays import (
    corr_cholesky,
    corr_matrix,
    extended_real,
    independent,
    log_weights,
    lower_cholesky,
    multinomial,
    ordered_vector,
    positive_definite,
    positive_ordered_vector,
    real_matrix,
    real_vector,
    scaled_unit_lower_cholesky,
    simplex,
    softplus_lower_cholesky,
    zero_sum,
)
from fastelbo.distributions.constraints.base import Constraint
from fastelbo.distributions.constraints.ranges import (
    Range,
    boolean,
    circular,
    greater_than,
    greater_than_eq,
    integer,
    integer_greater_than,
    integer_interval,
    interval,
    less_than,
    less_than_eq,
    nonnegative,
    nonnegative_integer,
    open_interval,
    positive,
    positive_integer,
    real,
    softplus_positive,
    unit_interval,
)

__all__ = [
    "Constraint",
    "Range",
    "boolean",
    "circular",
    "corr_cholesky",
    "corr_matrix",
    "extended_real",
    "greater_than",
    "greater_than_eq",
    "independent",
    "integer",
    "integer_greater_than",
    "integer_interval",
    "interval",
    "less_than",
    "less_than_eq",
    "log_weights",
    "lower_cholesky",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "open_interval",
    "ordered_vector",
    "positive",
    "positive_definite",
    "positive_integer",
    "positive_ordered_vector",
    "real",
    "real_matrix",
    "real_vector",
    "scaled_unit_lower_cholesky",
    "simplex",
    "softplus_lower_cholesky",
    "softplus_positive",
    "unit_interval",
    "zero_sum",
]  # fmt: skip
