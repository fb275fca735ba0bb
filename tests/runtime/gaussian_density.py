"""A Gaussian density behind a kernel of any width, so the runtime is tested separately from the compiler."""

import numba
import numpy as np
from scipy import stats

import fastelbo as fe
from fastelbo._native.target import KernelTarget

WIDTHS = [1, 2, 4, 8, 16]
DOUBLES = numba.types.CPointer(numba.float64)


@numba.cfunc(numba.int32(DOUBLES, DOUBLES, DOUBLES, DOUBLES, numba.types.CPointer(numba.int64)))
def kernel(z, gradient, value, work, table):
    dim, width = table[0], table[1]
    numbers = numba.carray(table, 3 + dim + dim * dim).view(np.float64)
    for lane in range(width):
        value[lane] = numbers[2]
        for i in range(dim):
            work[i] = z[i * width + lane] - numbers[3 + i]
        for i in range(dim):
            derivative = 0.0
            for j in range(dim):
                derivative -= numbers[3 + dim + i * dim + j] * work[j]
            gradient[i * width + lane] = derivative
            value[lane] += 0.5 * derivative * work[i]
    return 1


class Gaussian(fe.Density):
    """log_evidence + log N(z; mean, covariance)."""

    def __init__(self, dim, width=8, log_evidence=-3.0):
        super().__init__(dim)
        rng = np.random.default_rng(dim)
        factor = rng.normal(size=(dim, dim))
        self.mean = rng.normal(size=dim)
        self.covariance = factor @ factor.T / dim + 0.5 * np.eye(dim)
        self.precision = np.linalg.inv(self.covariance)
        self.width, self.log_evidence, self.builds = width, log_evidence, []

    def _build_target(self, gradient, single):
        self.builds.append((gradient, single))
        width = 1 if single else self.width
        max_log_density = self.log_evidence - 0.5 * np.linalg.slogdet(2 * np.pi * self.covariance)[1]
        numbers = np.concatenate([[max_log_density], self.mean, self.precision.ravel()])
        table = np.concatenate([[self.dim, width], numbers.view(np.int64)])
        return KernelTarget(kernel.address, self.dim, width, self.dim, table, kernel)

    def _evaluate_in_numpy(self, z, gradient):
        values = self.log_evidence + stats.multivariate_normal(self.mean, self.covariance).logpdf(z)
        return np.atleast_1d(values), (self.mean - z) @ self.precision if gradient else None

    def make_posterior(self):
        return fe.FullRank(self.mean, np.linalg.cholesky(self.covariance))

    def compute_exact_elbo(self, q):
        lower, offset = get_scale_matrix(q), q.loc - self.mean
        quadratic_term = np.trace(self.precision @ lower @ lower.T) + offset @ self.precision @ offset
        log_ratio = np.linalg.slogdet(self.covariance)[1] - 2 * np.log(lower.diagonal()).sum()
        return self.log_evidence - 0.5 * (quadratic_term - self.dim + log_ratio)

    def compute_exact_gradient(self, q):
        lower = get_scale_matrix(q)
        scale = np.tril(np.diag(1 / lower.diagonal()) - self.precision @ lower)
        loc = self.precision @ (self.mean - q.loc)
        return np.concatenate([loc, scale.diagonal() if isinstance(q, fe.MeanField) else scale.ravel()])


def get_scale_matrix(q):
    return np.diag(q.scale) if isinstance(q, fe.MeanField) else q.scale_tril


def make_mean_field(dim):
    rng = np.random.default_rng(1)
    return fe.MeanField(rng.normal(size=dim), rng.uniform(0.5, 1.5, dim))


def make_full_rank(dim):
    rng = np.random.default_rng(2)
    below = np.tril(rng.normal(size=(dim, dim)), -1) / np.sqrt(dim + 1)
    return fe.FullRank(rng.normal(size=dim), 0.5 * below + np.diag(rng.uniform(0.5, 1.5, dim)))


FAMILIES = [make_mean_field, make_full_rank]


def flatten_gradient(gradient):
    return np.concatenate([part.ravel() for part in vars(gradient).values()])


def get_result_bits(result):
    estimate, gradient = result
    return estimate.value, estimate.stderr, flatten_gradient(gradient).tobytes()
