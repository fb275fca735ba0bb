"""The bijection from unconstrained space onto each support."""

from collections.abc import Callable

from fastelbo.distributions import constraints
from fastelbo.distributions.constraints import Constraint
from fastelbo.distributions.transforms import matrix, scalar, vector
from fastelbo.distributions.transforms.base import ComposeTransform, IndependentTransform, Transform
from fastelbo.errors import ModelError

_BY_CONSTRAINT: dict[Constraint, Transform] = {
    constraints.real: scalar.IdentityTransform(),
    constraints.positive: scalar.ExpTransform(),
    constraints.softplus_positive: scalar.SoftplusTransform(),
    constraints.unit_interval: scalar.SigmoidTransform(),
    constraints.simplex: vector.StickBreakingTransform(),
    constraints.ordered_vector: vector.OrderedTransform(),
    constraints.positive_ordered_vector: ComposeTransform(
        [vector.OrderedTransform(), scalar.ExpTransform()], constraints.positive_ordered_vector
    ),
    constraints.corr_cholesky: matrix.CorrCholeskyTransform(),
    constraints.lower_cholesky: matrix.LowerCholeskyTransform(),
    constraints.softplus_lower_cholesky: matrix.SoftplusLowerCholeskyTransform(),
    constraints.scaled_unit_lower_cholesky: matrix.ScaledUnitLowerCholeskyTransform(),
    constraints.corr_matrix: ComposeTransform(
        [matrix.CorrCholeskyTransform(), matrix.CorrMatrixCholeskyTransform().inv], constraints.corr_matrix
    ),
    constraints.positive_definite: ComposeTransform(
        [matrix.LowerCholeskyTransform(), matrix.CholeskyTransform().inv], constraints.positive_definite
    ),
}
_BY_TYPE: dict[type, Callable[..., Transform]] = {
    constraints.Range: scalar.RangeTransform,
    constraints.zero_sum: lambda c: vector.ZeroSumTransform(c.event_dim),
    constraints.independent: lambda c: IndependentTransform(
        biject_to(c.base_constraint), c.reinterpreted_batch_ndims
    ),
}


def biject_to(constraint: Constraint) -> Transform:
    """Return the bijection from unconstrained space onto a continuous support; it is NumPyro's.

    Examples
    --------
    >>> from fastelbo.distributions import biject_to, constraints
    >>> biject_to(constraints.simplex)([0.0, 0.0, 0.0])
    array([0.25, 0.25, 0.25, 0.25])
    """
    if not isinstance(constraint, Constraint):
        raise TypeError(
            f"a support must be one of fastelbo.distributions.constraints, but got {constraint!r}"
        )
    if constraint in _BY_CONSTRAINT:
        return _BY_CONSTRAINT[constraint]
    if constraint.is_discrete or type(constraint) not in _BY_TYPE:
        raise ModelError(f"no bijection maps unconstrained space onto the support {constraint}")
    return _BY_TYPE[type(constraint)](constraint)
