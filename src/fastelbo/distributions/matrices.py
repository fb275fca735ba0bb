"""Distributions of matrices: normal ones, correlations, covariances and their Cholesky factors."""

import math
from typing import Any

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.gamma_family import log_gamma_density
from fastelbo.distributions.multivariate import invert_lower_triangular, log_determinant
from fastelbo.distributions.numerics import (
    LOG_2,
    LOG_PI,
    LOG_SQRT_2PI,
    cholesky,
    get_diagonal,
    log_rising,
    solve_lower,
    sum_last_axes,
)
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array
from fastelbo.distributions.transforms import CholeskyTransform
from fastelbo.distributions.validation import parse_shape, require_exactly_one
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape


class MatrixNormal(Distribution):
    """The distribution of loc + scale_tril_row @ Z @ scale_tril_column.T, for standard normal Z.

    Examples
    --------
    >>> MatrixNormal(np.zeros((1, 2)), [[2.0]], np.eye(2)).variance
    array([[4., 4.]])
    """

    arg_constraints = {
        "loc": constraints.real_matrix,
        "scale_tril_row": constraints.lower_cholesky,
        "scale_tril_column": constraints.lower_cholesky,
    }
    support = constraints.real_matrix
    loc: Array
    scale_tril_row: Array
    scale_tril_column: Array

    def __init__(self, loc: Any, scale_tril_row: Any, scale_tril_column: Any) -> None:
        self._set_parameters(loc=loc, scale_tril_row=scale_tril_row, scale_tril_column=scale_tril_column)
        self.event_shape = self.scale_tril_row.shape[-1], self.scale_tril_column.shape[-1]
        if self.loc.shape[-2:] != self.event_shape:
            raise ModelError(f"loc of shape {self.loc.shape} does not match factors for {self.event_shape}")

    def _compute_log_density(self, value: Array) -> Array:
        by_row, by_column, (rows, columns) = self.scale_tril_row, self.scale_tril_column, self.event_shape
        whitened = solve_lower(by_column, solve_lower(by_row, value - self.loc).mT)
        log_scale = columns * log_determinant(by_row) + rows * log_determinant(by_column)
        return -0.5 * sum_last_axes(np.square(whitened), 2) - log_scale - rows * columns * LOG_SQRT_2PI

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        noise = rng.standard_normal(shape + self.event_shape)
        return self.loc + self.scale_tril_row @ noise @ self.scale_tril_column.mT

    def _compute_moments(self) -> tuple[Array, Array]:
        by_row, by_column = (
            sum_last_axes(np.square(x), 1) for x in (self.scale_tril_row, self.scale_tril_column)
        )
        return self.loc, by_row[..., None] * by_column[..., None, :]


class _LKJFamily(Distribution):
    """The LKJ distribution, whose density in a correlation matrix is its determinant to concentration - 1."""

    arg_constraints = {"concentration": constraints.positive}
    concentration: Array

    def __init__(self, dimension: int, concentration: Any = 1.0, sample_method: str = "onion") -> None:
        self.dimension, self.event_shape = dimension, parse_shape([dimension] * 2, "dimension")
        if dimension < 2:
            raise ModelError(f"{type(self).__name__}'s dimension must be at least 2, but is {dimension}")
        if sample_method not in ("onion", "cvine"):
            raise ModelError(f"sample_method must be 'onion' or 'cvine', but is {sample_method!r}")
        self._set_parameters(concentration=concentration)

    def _compute_log_density_from_factor(self, factor: Array, powers: Array) -> Array:
        """The log density of a matrix by its factor, times the given powers of the factor's diagonal."""
        eta, rows = self.concentration[..., None], np.arange(1, self.dimension)
        # Row k of the factor is a point on a half sphere, and each row has its own normaliser.
        constant = log_rising(eta + 0.5 * (self.dimension - 1 - rows), 0.5 * rows) - 0.5 * LOG_PI * rows
        return np.sum((2 * (eta - 1) + powers) * np.log(get_diagonal(factor)[..., 1:]) + constant, axis=-1)

    def _draw_factor(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        size = self.dimension
        df = 2 * self.concentration[..., None] + (size - 1 - np.arange(size))
        lengths = np.sqrt(np.maximum(rng.chisquare(df, (*shape, size)), np.finfo(float).tiny))
        factor = (
            np.tril(rng.standard_normal(shape + self.event_shape), -1) + np.eye(size) * lengths[..., None]
        )
        return factor / np.linalg.norm(factor, axis=-1, keepdims=True)

    @derived_property
    def _correlation_variance(self) -> Array:
        return 1 / (2 * self.concentration[..., None, None] + self.dimension - 1)


class LKJCholesky(_LKJFamily):
    """The Cholesky factor of an LKJ correlation matrix. Both values of `sample_method` draw alike.

    Examples
    --------
    >>> LKJCholesky(3, 2.0).sample(seed=0).shape
    (3, 3)
    """

    support = constraints.corr_cholesky

    def _compute_log_density(self, value: Array) -> Array:
        return self._compute_log_density_from_factor(value, np.arange(self.dimension - 1)[::-1])

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self._draw_factor(rng, shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        # A squared diagonal element is Beta(a, k / 2) in row k; the other k have equal variances.
        rows = np.arange(self.dimension)[:, None]
        a = self.concentration[..., None, None] + 0.5 * (self.dimension - 1 - rows)
        mean = np.exp(log_rising(a, 0.5) - log_rising(a + 0.5 * rows, 0.5))
        eye, below = np.eye(self.dimension), np.tri(self.dimension, k=-1)
        return eye * mean, eye * (a / (a + 0.5 * rows) - np.square(mean)) + below * self._correlation_variance


class LKJ(_LKJFamily):
    """A correlation matrix with density proportional to its determinant ** (concentration - 1).

    Examples
    --------
    >>> float(np.exp(LKJ(2, 1.0).log_prob([[1.0, 0.3], [0.3, 1.0]])).round(4))
    0.5
    """

    support = constraints.corr_matrix

    def _compute_log_density(self, value: Array) -> Array:
        return self._compute_log_density_from_factor(cholesky(value), 0.0)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        factor = self._draw_factor(rng, shape)
        return factor @ factor.mT

    def _compute_moments(self) -> tuple[Array, Array]:
        return np.eye(self.dimension), (1 - np.eye(self.dimension)) * self._correlation_variance


class _WishartFamily(Distribution):
    support = constraints.positive_definite
    concentration: Array

    def __init__(
        self, concentration: Any, scale_matrix: Any = None, rate_matrix: Any = None, scale_tril: Any = None
    ) -> None:
        name, matrix = require_exactly_one(
            self, scale_matrix=scale_matrix, rate_matrix=rate_matrix, scale_tril=scale_tril
        )
        constraint = constraints.lower_cholesky if name == "scale_tril" else constraints.positive_definite
        self.arg_constraints = {name: constraint, "concentration": constraints.positive}
        self._set_parameters(concentration=concentration, **{name: matrix})
        self.event_shape = getattr(self, name).shape[-2:]
        self.arg_constraints["concentration"] = constraints.greater_than(self.event_shape[0] - 1)

    @derived_property
    def scale_tril(self) -> Array:
        return cholesky(self.scale_matrix)

    @derived_property
    def scale_matrix(self) -> Array:
        if "scale_tril" in self.arg_constraints:
            return self.scale_tril @ self.scale_tril.mT
        inverse = invert_lower_triangular(cholesky(self.rate_matrix))
        return inverse.mT @ inverse

    @derived_property
    def rate_matrix(self) -> Array:
        inverse = invert_lower_triangular(self.scale_tril)
        return inverse.mT @ inverse

    def _compute_factor_ratio(self, factor: Array) -> Array:
        """The lower triangular ratio of a value's Cholesky factor and the scale's."""
        raise NotImplementedError

    def _compute_log_density(self, value: Array) -> Array:
        return self._compute_log_density_from_factor(cholesky(value))

    def _compute_log_density_from_factor(self, factor: Array) -> Array:
        """The log density of a matrix, by its Cholesky factor."""
        size, ratio = self.event_shape[0], self._compute_factor_ratio(factor)
        rows, lengths = np.arange(size), get_diagonal(ratio)
        # After Bartlett: the ratio has independent elements, chi on its diagonal and normal below it.
        shapes, logs = 0.5 * (self.concentration[..., None] - rows), 2 * np.log(lengths) - LOG_2
        on_diagonal = log_gamma_density(shapes, 0.5 * np.square(lengths), logs, by_logs=True)
        below = -0.5 * sum_last_axes(np.square(np.tril(ratio, -1)), 2) - 0.5 * math.comb(size, 2) * LOG_PI
        return (
            np.sum(on_diagonal + (0.5 * rows + 1) * logs, axis=-1)
            + below
            - (size + 1) * log_determinant(factor)
        )

    def _draw_bartlett_factor(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        """Bartlett's factor of a Wishart matrix with unit scale."""
        size = self.event_shape[0]
        lengths = np.sqrt(rng.chisquare(self.concentration[..., None] - np.arange(size), (*shape, size)))
        return np.tril(rng.standard_normal(shape + self.event_shape), -1) + np.eye(size) * lengths[..., None]

    def _get_moment_terms(self) -> tuple[Array, Array, Array]:
        scale = self.scale_matrix
        return (
            self.concentration[..., None, None],
            scale,
            get_diagonal(scale)[..., None] * get_diagonal(scale)[..., None, :],
        )


class Wishart(_WishartFamily):
    """The Wishart distribution with `concentration` degrees of freedom.

    Examples
    --------
    >>> float(Wishart(4.0, np.eye(2)).mean[0, 0])
    4.0
    """

    def _compute_factor_ratio(self, factor: Array) -> Array:
        return solve_lower(self.scale_tril, factor)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        root = self.scale_tril @ self._draw_bartlett_factor(rng, shape)
        return root @ root.mT

    def _compute_moments(self) -> tuple[Array, Array]:
        df, scale, products = self._get_moment_terms()
        return df * scale, df * (np.square(scale) + products)


class InverseWishart(_WishartFamily):
    """The inverse Wishart distribution, with mean scale_matrix / (concentration - dimension - 1).

    Examples
    --------
    >>> float(InverseWishart(5.0, np.eye(2)).mean[0, 0])
    0.5
    """

    def _compute_factor_ratio(self, factor: Array) -> Array:
        return solve_lower(factor, self.scale_tril)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        root = solve_lower(self._draw_bartlett_factor(rng, shape), self.scale_tril.mT)
        return root.mT @ root

    def _compute_moments(self) -> tuple[Array, Array]:
        df, scale, products = self._get_moment_terms()
        k = df - self.event_shape[0]
        variance = ((k + 1) * np.square(scale) + (k - 1) * products) / (k * np.square(k - 1) * (k - 3))
        return np.where(k > 1, scale / (k - 1), np.nan), np.where(k > 3, variance, np.nan)


class _CholeskyFactorMixin(_WishartFamily):
    """The distribution of the Cholesky factor of a matrix from the next base class."""

    support = constraints.lower_cholesky

    def _compute_log_density(self, value: Array) -> Array:
        return self._compute_log_density_from_factor(value) - CholeskyTransform().log_abs_det_jacobian(
            value @ value.mT, value
        )

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return cholesky(super()._draw_samples(rng, shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        return Distribution._compute_moments(self)


class WishartCholesky(_CholeskyFactorMixin, Wishart):
    """The Cholesky factor of a `Wishart` matrix.

    Examples
    --------
    >>> float(WishartCholesky(4.0, np.eye(2)).sample(seed=0)[0, 1])
    0.0
    """


class InverseWishartCholesky(_CholeskyFactorMixin, InverseWishart):
    """The Cholesky factor of an `InverseWishart` matrix.

    Examples
    --------
    >>> InverseWishartCholesky(4.0, np.eye(2)).support
    lower_cholesky
    """
