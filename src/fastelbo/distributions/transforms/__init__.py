"""Invertible maps with known Jacobians, under NumPyro's names."""

from fastelbo.distributions.transforms.base import ComposeTransform, IndependentTransform, Transform
from fastelbo.distributions.transforms.bijections import biject_to
from fastelbo.distributions.transforms.matrix import (
    CholeskyTransform,
    CorrCholeskyTransform,
    CorrMatrixCholeskyTransform,
    LowerCholeskyAffine,
    LowerCholeskyTransform,
    ScaledUnitLowerCholeskyTransform,
    SoftplusLowerCholeskyTransform,
)
from fastelbo.distributions.transforms.scalar import (
    AbsTransform,
    AffineTransform,
    ExpTransform,
    IdentityTransform,
    PowerTransform,
    SigmoidTransform,
    SoftplusTransform,
)
from fastelbo.distributions.transforms.vector import (
    OrderedTransform,
    SimplexToOrderedTransform,
    StickBreakingTransform,
    ZeroSumTransform,
)

__all__ = [
    "AbsTransform",
    "AffineTransform",
    "CholeskyTransform",
    "ComposeTransform",
    "CorrCholeskyTransform",
    "CorrMatrixCholeskyTransform",
    "ExpTransform",
    "IdentityTransform",
    "IndependentTransform",
    "LowerCholeskyAffine",
    "LowerCholeskyTransform",
    "OrderedTransform",
    "PowerTransform",
    "ScaledUnitLowerCholeskyTransform",
    "SigmoidTransform",
    "SimplexToOrderedTransform",
    "SoftplusLowerCholeskyTransform",
    "SoftplusTransform",
    "StickBreakingTransform",
    "Transform",
    "ZeroSumTransform",
    "biject_to",
]  # fmt: skip
