"""Spatial distributions on an adjacency graph."""

import functools
from typing import Any

import numpy as np

from fastelbo.distributions import constraints
from fastelbo.distributions.base import Distribution
from fastelbo.distributions.numerics import LOG_SQRT_2PI, to_real_array
from fastelbo.distributions.range_analysis import Array, is_traced
from fastelbo.errors import LimitError, ModelError
from fastelbo.graph.node import Shape

# The normaliser needs the eigenvalues of a dense matrix, which at this size take minutes and 2 GB.
MAX_REGIONS = 10_000


def _validate_adjacency(matrix: Any) -> np.ndarray:
    shape = np.shape(matrix)
    if len(shape) != 2 or shape[0] != shape[1] or 0 in shape:
        raise ModelError(f"CAR's adj_matrix must be one square matrix, but has shape {shape}")
    if shape[0] > MAX_REGIONS:
        raise LimitError(f"CAR has {shape[0]:,} regions, and the limit is {MAX_REGIONS:,}")
    matrix = to_real_array(matrix.toarray() if hasattr(matrix, "toarray") else matrix)
    if is_traced(matrix):
        raise ModelError("CAR's adj_matrix must be plain data, which depend on no latent")
    if not (constraints.nonnegative.check(matrix).all() and np.array_equal(matrix, matrix.T)):
        raise ModelError("CAR's adj_matrix must be symmetric, finite and nonnegative")
    if not (has_neighbours := matrix.any(axis=1)).all():
        raise ModelError(f"CAR's adj_matrix gives region {np.argmin(has_neighbours)} no neighbour")
    return matrix


class CAR(Distribution):
    """The conditional autoregression, a normal vector with precision tau (D - correlation A).

    Here tau is `conditional_precision`, A is `adj_matrix`, dense or SciPy's sparse, and D holds the row
    sums of A. A density costs one term for each pair of neighbours, whatever `is_sparse` is.

    Examples
    --------
    >>> CAR(0.0, 0.5, 1.0, [[0, 1], [1, 0]]).variance.round(4)
    array([1.3333, 1.3333])
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "correlation": constraints.open_interval(-1.0, 1.0),
        "conditional_precision": constraints.positive,
    }
    support = constraints.real_vector
    loc: Array
    correlation: Array
    conditional_precision: Array

    def __init__(
        self,
        loc: Any,
        correlation: Any,
        conditional_precision: Any,
        adj_matrix: Any,
        *,
        is_sparse: bool = False,
    ) -> None:
        self.adj_matrix = _validate_adjacency(adj_matrix)
        self._degrees, self.event_shape = self.adj_matrix.sum(axis=1), self.adj_matrix.shape[1:]
        self._set_parameters(
            loc=np.atleast_1d(to_real_array(loc)),
            correlation=correlation,
            conditional_precision=conditional_precision,
        )
        if self.loc.shape[-1] not in (1, len(self._degrees)):
            raise ModelError(f"loc of shape {self.loc.shape} does not match {len(self._degrees)} regions")

    def _normalise_adjacency(self) -> np.ndarray:
        """A, scaled on both sides by the root of D, so that its eigenvalues lie in [-1, 1]."""
        roots = np.sqrt(self._degrees)
        return self.adj_matrix / roots / roots[:, None]

    @functools.cached_property
    def _eigenvalues(self) -> np.ndarray:
        return np.clip(np.linalg.eigvalsh(self._normalise_adjacency()), -1.0, 1.0)

    def _compute_log_density(self, value: Array) -> Array:
        x, rho, tau = value - self.loc, self.correlation, self.conditional_precision
        first, second = np.nonzero(np.triu(self.adj_matrix, 1))
        # As differences between neighbours, which do not cancel as the correlation nears 1.
        neighbour_sum_squares = np.sum(
            self.adj_matrix[first, second] * np.square(x[..., first] - x[..., second]), axis=-1
        )
        squares = (1 - rho) * np.sum(self._degrees * np.square(x), axis=-1) + rho * neighbour_sum_squares
        log_determinant = np.sum(
            np.log1p(-rho[..., None] * self._eigenvalues) + np.log(self._degrees), axis=-1
        )
        return 0.5 * (log_determinant - tau * squares) + len(self._degrees) * (
            0.5 * np.log(tau) - LOG_SQRT_2PI
        )

    def _compute_eigenbasis(self) -> tuple[np.ndarray, Array]:
        """Return basis vectors, as rows, whose coefficients are independent, and their variances."""
        values, vectors = np.linalg.eigh(self._normalise_adjacency())
        precisions = self.conditional_precision[..., None] * (1 - self.correlation[..., None] * values)
        return vectors.T / np.sqrt(self._degrees), 1 / precisions

    def _draw_samples(self, rng: np.random.Generator, shape: Shape) -> Array:
        basis, variances = self._compute_eigenbasis()
        return self.loc + (np.sqrt(variances) * rng.standard_normal(shape + self.event_shape)) @ basis

    def _compute_moments(self) -> tuple[Array, Array]:
        basis, variances = self._compute_eigenbasis()
        return self.loc, variances @ np.square(basis)
