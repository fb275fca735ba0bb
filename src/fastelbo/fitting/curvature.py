"""Uses of the target's curvature at q's mean, for families that cannot represent it themselves."""

import numpy as np

from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.optimisers.curvature import (
    CurvatureOperator,
    LinearMap,
    compute_regularised_eigh,
    is_safe_to_factorise,
    run_lanczos,
    solve_conjugate_gradients,
)

# Past this, measuring and decomposing the whole curvature costs more than the iterations it saves.
MAX_DENSE_DIM = 300
_MAX_CG_ITERATIONS = 100
_CG_TOLERANCE = 1e-6  # can hide half a nat only where the posterior is a million times wider than q
_LANCZOS_STEPS = 32
_MIN_EIGENVALUE = 1e-13  # rounding hides a smaller curvature, in units of q's SDs


def compute_whitening(evaluator: DensityEvaluator, loc: np.ndarray, root: np.ndarray) -> np.ndarray:
    """Return A with AA' the inverse of the curvature averaged over the columns of `root`.

    Returns `root` itself if that curvature is not finite.
    """
    curvature = evaluator.make_secant_curvature(loc).multiply(root.T) @ root
    if not is_safe_to_factorise(curvature):
        return root
    eigenvalues, eigenvectors = compute_regularised_eigh(curvature, error_factor=0.1)
    return root @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE)))


def find_low_curvature_directions(
    curvature: CurvatureOperator,
    rng: np.random.Generator,
    sd: np.ndarray,
    measured: np.ndarray,
    free: np.ndarray,
    max_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the directions of largest variance in the `measured` coordinates, when all `free` ones may move.

    Returns their curvatures in units of `sd`, and the directions as rows; none if the curvature is not
    finite. For many coordinates they are Lanczos estimates.
    """
    is_measured = np.isin(free, measured)

    def expand_rows(rows: np.ndarray) -> np.ndarray:
        result = np.zeros((len(rows), len(sd)))
        result[:, free] = rows
        return result * sd

    restricted = curvature.transform(expand_rows, lambda rows: (rows * sd)[:, free])
    if len(free) <= MAX_DENSE_DIM:
        basis = np.eye(len(free))
        matrix = restricted.multiply(basis)
    else:
        start = rng.standard_normal(len(free)) * is_measured
        basis, matrix = run_lanczos(restricted, start, _LANCZOS_STEPS, rng)
    if not is_safe_to_factorise(matrix):
        return np.zeros(0), expand_rows(basis[:0])
    eigenvalues, eigenvectors = np.linalg.eigh(0.5 * (matrix + matrix.T))
    covariance_root = eigenvectors / np.sqrt(np.maximum(eigenvalues, _MIN_EIGENVALUE))
    rotation = np.linalg.svd(basis[:, is_measured].T @ covariance_root, full_matrices=False)[2]
    directions = rotation[:max_count] @ covariance_root.T
    variances = np.vecdot(directions, directions)
    return 1 / variances, expand_rows(directions @ basis / np.sqrt(variances)[:, None])


def solve_newton_steps(
    curvature: CurvatureOperator, gradients: np.ndarray, apply_root: LinearMap, apply_transpose: LinearMap
) -> np.ndarray:
    """Return the Newton step for each column of `gradients`, by preconditioned conjugate gradients.

    The two maps multiply columns by a square root of the preconditioner, and by its transpose. A direction
    of low curvature has a small gradient even when the gain along it is large. This finds it for two
    gradients an iteration, where an L-BFGS iteration needs all the draws.
    """
    whitened = curvature.transform(lambda x: apply_root(x.T).T, lambda x: apply_transpose(x.T).T)
    targets = apply_transpose(gradients).T
    return apply_root(solve_conjugate_gradients(whitened, targets, _MAX_CG_ITERATIONS, _CG_TOLERANCE).T)


def estimate_coupling_rank(
    curvature: CurvatureOperator, rng: np.random.Generator, sd: np.ndarray, indices: np.ndarray, max_rank: int
) -> int:
    """Return the rank of the curvature between two random subsets of `indices`; it may exceed `max_rank`.

    Such a block misses the diagonal and nearly all of a sparse part, which leaves the low-rank part.
    """
    size, max_size = 8, min(len(indices) // 2, max_rank + 4)
    while True:
        size = min(size, max_size)
        rows, columns = rng.permutation(indices)[: 2 * size].reshape(2, size)
        unit_vectors = np.zeros((size, len(sd)))
        unit_vectors[np.arange(size), rows] = 1
        block = curvature.scale(sd).multiply(unit_vectors)[:, columns]
        rank = np.linalg.matrix_rank(block, tol=1e-6) if np.isfinite(block).all() else size
        if rank < size - 1:
            return int(rank)
        if size == max_size:
            return len(indices)
        size *= 3
