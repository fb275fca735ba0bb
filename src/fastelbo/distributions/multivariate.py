"""Normal and Student distributions of vectors."""

import math
from typing import Any

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.numerics import (
    LOG_SQRT_2PI,
    cholesky,
    get_diagonal,
    log_student_constant,
    solve_lower,
    solve_lower_transposed,
    sum_last_axes,
    to_real_array,
)
from fastelbo.distributions.properties import derived_property
from fastelbo.distributions.range_analysis import Array
from fastelbo.distributions.real_line import compute_student_moments, log_normal_density
from fastelbo.distributions.transforms import ZeroSumTransform
from fastelbo.distributions.validation import parse_shape, require_exactly_one
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape


def _multiply_vectors(matrix: Array, vectors: Array) -> Array:
    return vectors @ matrix.T if matrix.ndim == 2 else (matrix @ vectors[..., None])[..., 0]


def invert_lower_triangular(lower: Array) -> Array:
    """Invert by rows. Inverting by columns loses precision in later matrix-vector products."""
    return solve_lower_transposed(lower, np.eye(lower.shape[-1])).mT


def whiten_vectors(lower: Array, vectors: Array) -> Array:
    """Solve lower @ x = v for each vector v.

    With many vectors, one inversion is cheaper, and the matrix products fuse into the row loop.
    """
    if vectors.size >= lower.size:
        return _multiply_vectors(invert_lower_triangular(lower), vectors)
    return solve_lower(lower, vectors[..., None])[..., 0]


def log_determinant(lower: Array) -> Array:
    """The log determinant of a Cholesky factor."""
    return np.sum(np.log(get_diagonal(lower)), axis=-1)


class _Elliptical(Distribution):
    """A distribution of vectors with a centre `loc` and a matrix that sets its shape."""

    support = constraints.real_vector
    loc: Array

    def _set_loc_and_matrix(self, loc: Any, name: str, matrix: Any, **positives: Any) -> None:
        constraint = constraints.lower_cholesky if name == "scale_tril" else constraints.positive_definite
        self.arg_constraints = dict.fromkeys(positives, constraints.positive)
        self.arg_constraints.update({"loc": constraints.real_vector, name: constraint})
        self._set_parameters(loc=np.atleast_1d(to_real_array(loc)), **{name: matrix}, **positives)
        shape = getattr(self, name).shape
        if self.loc.shape[-1] not in (1, shape[-1]):
            raise ModelError(f"loc of shape {self.loc.shape} does not match {name} of shape {shape}")
        self.event_shape = shape[-1:]


class MultivariateNormal(_Elliptical):
    """The normal distribution of vectors, by its covariance, precision or the covariance's Cholesky factor.

    Examples
    --------
    >>> MultivariateNormal(0.0, scale_tril=[[1.0, 0.0], [1.0, 2.0]]).variance
    array([1., 5.])
    """

    def __init__(
        self,
        loc: Any = 0.0,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
    ) -> None:
        given = require_exactly_one(
            self,
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        self._set_loc_and_matrix(loc, *given)

    @derived_property
    def scale_tril(self) -> Array:
        return cholesky(self.covariance_matrix)

    @derived_property
    def covariance_matrix(self) -> Array:
        if "scale_tril" in self.arg_constraints:
            return self.scale_tril @ self.scale_tril.mT
        inverse = invert_lower_triangular(cholesky(self.precision_matrix))
        return inverse.mT @ inverse

    @derived_property
    def precision_matrix(self) -> Array:
        inverse = invert_lower_triangular(self.scale_tril)
        return inverse.mT @ inverse

    def _compute_log_density(self, value: Array) -> Array:
        if "precision_matrix" in self.arg_constraints:
            root = cholesky(self.precision_matrix)
            whitened, log_scale = _multiply_vectors(root.mT, value - self.loc), -log_determinant(root)
        else:
            root = self.scale_tril
            whitened, log_scale = whiten_vectors(root, value - self.loc), log_determinant(root)
        return -0.5 * np.sum(np.square(whitened), axis=-1) - log_scale - self.event_shape[0] * LOG_SQRT_2PI

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self.loc + _multiply_vectors(self.scale_tril, rng.standard_normal(shape + self.event_shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        return self.loc, get_diagonal(self.covariance_matrix)


class MultivariateStudentT(_Elliptical):
    """Student's t distribution of vectors, with `df` degrees of freedom and the factor `scale_tril`.

    Examples
    --------
    >>> MultivariateStudentT(4.0, 0.0, np.eye(2)).variance
    array([2., 2.])
    """

    df: Array
    scale_tril: Array

    def __init__(self, df: Any, loc: Any = 0.0, scale_tril: Any = None) -> None:
        if scale_tril is None:
            raise ModelError("MultivariateStudentT needs scale_tril")
        self._set_loc_and_matrix(loc, "scale_tril", scale_tril, df=df)

    def _compute_log_density(self, value: Array) -> Array:
        df, size = self.df, self.event_shape[0]
        distance = np.sum(np.square(whiten_vectors(self.scale_tril, value - self.loc)), axis=-1)
        constant = log_student_constant(df, size)
        return (-0.5 * (df + size)) * np.log1p(distance / df) - log_determinant(self.scale_tril) + constant

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        scale_factor = np.sqrt(self.df / rng.chisquare(self.df, shape))[..., None]
        return self.loc + scale_factor * _multiply_vectors(
            self.scale_tril, rng.standard_normal(shape + self.event_shape)
        )

    def _compute_moments(self) -> tuple[Array, Array]:
        mean, variance = compute_student_moments(self.df[..., None])
        return self.loc + mean, variance * np.sum(np.square(self.scale_tril), axis=-1)


class LowRankMultivariateNormal(Distribution):
    """The normal distribution with covariance cov_factor @ cov_factor.T + diag(cov_diag).

    Examples
    --------
    >>> LowRankMultivariateNormal([0.0, 0.0], [[1.0], [2.0]], [1.0, 1.0]).variance
    array([2., 5.])
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.real_matrix,
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    support = constraints.real_vector
    loc: Array
    cov_factor: Array
    cov_diag: Array

    def __init__(self, loc: Any, cov_factor: Any, cov_diag: Any) -> None:
        self._set_parameters(loc=loc, cov_factor=cov_factor, cov_diag=cov_diag)
        self.event_shape = self.cov_factor.shape[-2:-1]
        if not self.loc.shape[-1:] == self.cov_diag.shape[-1:] == self.event_shape:
            shapes = ", ".join(f"{name} {getattr(self, name).shape}" for name in self.arg_constraints)
            raise ModelError(f"LowRankMultivariateNormal's shapes do not match: {shapes}")

    def _compute_log_density(self, value: Array) -> Array:
        sd = np.sqrt(self.cov_diag)
        loadings, scaled = self.cov_factor / sd[..., None], (value - self.loc) / sd
        root = cholesky(np.eye(loadings.shape[-1]) + loadings.mT @ loadings)
        inverse = invert_lower_triangular(root)
        # The Woodbury form cancels. This form sums squares at the factors' conditional mode.
        factors = _multiply_vectors(inverse.mT @ (inverse @ loadings.mT), scaled)
        squares = sum_last_axes(np.square(scaled - _multiply_vectors(loadings, factors)), 1) + sum_last_axes(
            np.square(factors), 1
        )
        log_scale = log_determinant(root) + np.sum(np.log(sd), axis=-1)
        return -0.5 * squares - log_scale - self.event_shape[0] * LOG_SQRT_2PI

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        shared = _multiply_vectors(self.cov_factor, rng.standard_normal(shape + self.cov_factor.shape[-1:]))
        return self.loc + shared + np.sqrt(self.cov_diag) * rng.standard_normal(shape + self.event_shape)

    def _compute_moments(self) -> tuple[Array, Array]:
        return self.loc, np.sum(np.square(self.cov_factor), axis=-1) + self.cov_diag


class GaussianRandomWalk(Distribution):
    """The positions after each of `num_steps` steps from zero, each step Normal(0, scale).

    Examples
    --------
    >>> GaussianRandomWalk(2.0, num_steps=3).variance
    array([ 4.,  8., 12.])
    """

    arg_constraints = {"scale": constraints.positive}
    support = constraints.real_vector
    scale: Array

    def __init__(self, scale: Any = 1.0, num_steps: int = 1) -> None:
        self.num_steps, self.event_shape = num_steps, parse_shape([num_steps], "num_steps")
        if num_steps < 1:
            raise ModelError(f"num_steps must be at least 1, but is {num_steps}")
        self._set_parameters(scale=scale)

    def _compute_log_density(self, value: Array) -> Array:
        later = log_normal_density(value[..., 1:] - value[..., :-1], self.scale[..., None])
        return log_normal_density(value[..., 0], self.scale) + np.sum(later, axis=-1)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self.scale[..., None] * np.cumsum(rng.standard_normal(shape + self.event_shape), axis=-1)

    def _compute_moments(self) -> tuple[Array, Array]:
        return 0.0, np.square(self.scale[..., None]) * np.arange(1, self.num_steps + 1)


class ZeroSumNormal(Distribution):
    """Normal(0, scale) elements, given that they sum to zero along each axis of `event_shape`.

    Examples
    --------
    >>> bool(abs(ZeroSumNormal(1.0, (4,)).sample(seed=0).sum()) < 1e-12)
    True
    """

    arg_constraints = {"scale": constraints.positive}
    scale: Array

    def __init__(self, scale: Any, event_shape: Any) -> None:
        self.event_shape = parse_shape(event_shape, "event_shape")
        self._transform = ZeroSumTransform(self.event_dim)
        self.support, self._unconstrained_shape = (
            self._transform.codomain,
            self._transform.inverse_shape(self.event_shape),
        )
        self._set_parameters(scale=scale)
        # As in NumPyro, the scale lines up with the event's axes, and the batch axes come before them.
        batch = self.batch_shape[: max(len(self.batch_shape) - self.event_dim, 0)]
        if math.prod(self.batch_shape[len(batch) :]) != 1:
            raise ModelError(
                f"scale must have length 1 on the zero-sum axes, but has shape {self.scale.shape}"
            )
        self.batch_shape, self.scale = batch, np.reshape(self.scale, batch)

    @derived_property
    def _event_scale(self) -> Array:
        return np.reshape(self.scale, self.scale.shape + (1,) * self.event_dim)

    def _compute_log_density(self, value: Array) -> Array:
        squares = sum_last_axes(np.square(value / self._event_scale), self.event_dim)
        return -0.5 * squares - math.prod(self._unconstrained_shape) * (np.log(self.scale) + LOG_SQRT_2PI)

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        return self._event_scale * self._transform(rng.standard_normal(shape + self._unconstrained_shape))

    def _compute_moments(self) -> tuple[Array, Array]:
        return 0.0, np.square(self._event_scale) * math.prod(self._unconstrained_shape) / math.prod(
            self.event_shape
        )
