"""A Gaussian posterior with a known evidence, and a q of each family."""

import numpy as np

import fastelbo as fe

LOG_EVIDENCE = -3.0
MEAN = np.array([0.5, -1.0, 0.2])
COVARIANCE = np.array([[1.0, 0.4, 0.1], [0.4, 0.8, -0.2], [0.1, -0.2, 0.6]])


def make_gaussian_model(mean=MEAN, covariance=COVARIANCE):
    precision = np.linalg.inv(covariance)
    max_log_density = LOG_EVIDENCE - 0.5 * np.linalg.slogdet(2 * np.pi * covariance)[1]
    return fe.from_log_density(
        lambda z: max_log_density - 0.5 * (z - mean) @ precision @ (z - mean), len(mean)
    )


LOC = MEAN + np.array([0.2, -0.1, 0.1])
FAMILIES = {
    "meanfield": fe.MeanField(LOC, [1.3, 1.2, 1.0]),
    "fullrank": fe.FullRank(LOC, [[1.2, 0, 0], [0.3, 1.1, 0], [0.1, -0.2, 0.9]]),
    "lowrank": fe.LowRank(LOC, [1.1, 1.0, 1.0], [[0.6], [0.5], [-0.1]]),
    "sparse": fe.SparsePrecision(
        LOC, [0.7, -0.2, 0.9, 0.1, 1.0], [0, 1, 3, 5], [0, 0, 1, 1, 2], [[0.2], [0.1], [-0.3]]
    ),
}


def compute_covariance(q):
    root = q.sample(noise=np.eye(q.noise_dim)) - q.mean
    return root.T @ root


def compute_exact_renyi(q, alpha):
    """log p(x) less the Rényi divergence between two Gaussians. alpha = -1 gives the chi-square bound."""
    q_covariance, offset = compute_covariance(q), q.mean - MEAN
    mixed = alpha * COVARIANCE + (1 - alpha) * q_covariance
    logs = [np.linalg.slogdet(matrix)[1] for matrix in (mixed, q_covariance, COVARIANCE)]
    log_determinant_term = (logs[0] - (1 - alpha) * logs[1] - alpha * logs[2]) / (2 * (1 - alpha))
    return LOG_EVIDENCE - 0.5 * alpha * offset @ np.linalg.solve(mixed, offset) - log_determinant_term


def flatten_gradient(gradient):
    return np.concatenate([part.ravel() for part in vars(gradient).values()])
