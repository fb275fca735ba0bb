"""The curvature (negative Hessian) of an objective as a linear operator, and the algorithms that use it.

Vectors are the rows of a matrix, so that one call evaluates many products.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

type LinearMap = Callable[[np.ndarray], np.ndarray]

MAX_CURVATURE = 1e100  # LAPACK's eigensolvers overflow on much larger entries


@dataclass(frozen=True)
class CurvatureOperator:
    """`multiply` maps an array of row vectors to the curvature times each. Results may be NaN."""

    multiply: LinearMap

    @classmethod
    def from_differences(cls, compute_differences: LinearMap, step: float) -> CurvatureOperator:
        """Approximate by finite differences over `step` times each vector.

        `compute_differences` maps offsets to the change in the gradient that each causes.
        """
        return cls(lambda vectors: compute_differences(step * vectors) / -step)

    def transform(self, apply_root: LinearMap, apply_transposed_root: LinearMap) -> CurvatureOperator:
        """Return R' H R, given R and R' as maps of row vectors."""
        return CurvatureOperator(lambda vectors: apply_transposed_root(self.multiply(apply_root(vectors))))

    def scale(self, scales: np.ndarray) -> CurvatureOperator:
        """Return the curvature in units of `scales`."""
        return self.transform(scales.__mul__, scales.__mul__)


def solve_conjugate_gradients(
    curvature: CurvatureOperator, targets: np.ndarray, max_iterations: int, tolerance: float
) -> np.ndarray:
    """Solve for each row of `targets`, up to the residual `tolerance` or to negative curvature."""
    residuals = directions = targets
    solutions, squares = np.zeros_like(targets), np.vecdot(targets, targets)[:, None]
    for _ in range(max_iterations):
        active = squares > tolerance**2
        if not active.any():
            break
        norms = np.where(active, np.linalg.norm(directions, axis=1, keepdims=True), 1)
        products = curvature.multiply(directions / norms) * norms  # finite differences need unit vectors
        curvatures = np.vecdot(directions, products)[:, None]
        active &= (curvatures > 0) & (curvatures < np.inf)
        lengths = np.where(active, squares / curvatures, 0)
        solutions += lengths * directions
        residuals = np.where(active, residuals - lengths * products, 0)
        previous, squares = squares, np.vecdot(residuals, residuals)[:, None]
        directions = np.where(active, residuals + squares / previous * directions, 0)
    return solutions


def run_lanczos(
    curvature: CurvatureOperator, start: np.ndarray, step_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis of the Krylov space of `start`, as rows, and the curvature in it."""
    basis, products = np.zeros((2, min(step_count, len(start)), len(start)))
    vector = start
    for index in range(len(basis)):
        for _ in range(2):  # one pass of Gram-Schmidt loses orthogonality near an invariant subspace
            vector = vector - (basis @ vector) @ basis
        basis[index] = vector / np.linalg.norm(vector)
        products[index] = curvature.multiply(basis[index : index + 1])[0]
        vector = products[index] + 1e-9 * rng.standard_normal(len(start))  # the noise prevents breakdown
    return basis, basis @ products.T


def equilibrate_scales(
    curvature: CurvatureOperator,
    scales: np.ndarray,
    rng: np.random.Generator,
    probe_count: int = 4,
    round_count: int = 3,
) -> np.ndarray:
    """Adjust `scales` until each row of the curvature has a norm of about one (stochastic Ruiz scaling)."""
    for _ in range(round_count):
        products = curvature.scale(scales).multiply(rng.choice([-1.0, 1.0], (probe_count, len(scales))))
        norms = np.sqrt(np.mean(products**2, axis=0))
        scales = np.where((norms > 0) & (norms < np.inf), scales / np.sqrt(norms), scales)
    return scales


def is_safe_to_factorise(matrix: np.ndarray) -> bool:
    return bool((np.abs(matrix) < MAX_CURVATURE).all())


def compute_regularised_eigh(matrix: np.ndarray, error_factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the absolute eigenvalues and the eigenvectors of an estimated curvature matrix.

    The matrix's asymmetry measures its error, and eigenvalues are at least `error_factor` times that.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(0.5 * (matrix + matrix.T))
    asymmetry = (matrix - matrix.T).dot(eigenvectors)
    errors = np.minimum(0.5 * np.sqrt(np.einsum("ij,ij->j", asymmetry, asymmetry)), 1)
    return np.maximum(np.abs(eigenvalues), error_factor * errors), eigenvectors
