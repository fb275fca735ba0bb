"""One row for each distribution: its textbook log density in mpmath, SciPy's version, and points to try.

A point is (value, *parameters). `points` are ordinary, `extremes` are far tails and huge shapes or
counts, and `edges` are boundaries, where only the value is defined and not the gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np
from mpmath import exp, log, loggamma, pi
from scipy import special, stats

from fastelbo import distributions as dist
from fastelbo.distributions import transforms

INF = np.inf


@dataclass
class Row:
    name: str
    make: Callable
    reference: Callable
    scipy: Callable | None
    points: list
    extremes: list = ()
    edges: list = ()
    # Indices in a point that hold whole numbers or flags, besides the value of a discrete distribution.
    fixed: tuple = ()
    has_moments: bool = True


def xlog(weight, x):
    return weight * log(x) if weight else 0


def expit(x):
    return 1 / (1 + exp(-x))


def log_beta(*shapes):
    return sum(map(loggamma, shapes)) - loggamma(sum(shapes))


def log_choose(*counts):
    return loggamma(sum(counts) + 1) - sum(loggamma(k + 1) for k in counts)


def normal_log_density(x, loc, scale):
    return -(((x - loc) / scale) ** 2) / 2 - log(scale * mp.sqrt(2 * pi))


def student_log_density(x, df, loc, scale):
    decay = log(1 + ((x - loc) / scale) ** 2 / df)
    return -(df + 1) / 2 * decay - log_beta(df / 2, 0.5) - log(scale * mp.sqrt(df))


def gamma_log_density(x, a, rate):
    return a * log(rate) + xlog(a - 1, x) - rate * x - loggamma(a)


def beta_log_density(x, a, b):
    return xlog(a - 1, x) + xlog(b - 1, 1 - x) - log_beta(a, b)


def weibull_log_density(x, scale, k):
    return log(k / scale) + xlog(k - 1, x / scale) - (x / scale) ** k


def poisson_log_mass(k, rate):
    return xlog(k, rate) - rate - loggamma(k + 1)


def binomial_log_mass(k, n, p, q=None):
    return log_choose(k, n - k) + xlog(k, p) + xlog(n - k, 1 - p if q is None else q)


def negative_binomial_log_mass(k, mean, r):
    return log_choose(k, r - 1) + xlog(k, mean / (mean + r)) + r * log(r / (mean + r))


def multinomial_log_mass(counts, probs):
    return log_choose(*counts) + sum(map(xlog, counts, probs, strict=True))


def softmax(logits):
    return [exp(x) / sum(map(exp, logits)) for x in logits]


def ordered_logistic_log_mass(k, eta, cuts):
    low, high = [-mp.inf, *cuts, mp.inf][int(k) : int(k) + 2]
    return log(expit(eta - low) - expit(eta - high) if low > eta else expit(high - eta) - expit(low - eta))


def normal_mass(low, high):
    return mp.ncdf(-low) - mp.ncdf(-high) if low > 0 else mp.ncdf(high) - mp.ncdf(low)


def truncated_normal_log_density(x, loc, scale, low, high):
    return normal_log_density(x, loc, scale) - log(normal_mass((low - loc) / scale, (high - loc) / scale))


def to_mp_matrix(x):
    return mp.matrix(x.tolist())


def compute_gram_matrix(factor):
    return to_mp_matrix(factor) * to_mp_matrix(factor).T


def compute_squared_mahalanobis(x, covariance):
    return (to_mp_matrix(x).T * covariance**-1 * to_mp_matrix(x))[0]


def mvn_log_density(x, covariance):
    return -(compute_squared_mahalanobis(x, covariance) + log(mp.det(2 * pi * covariance))) / 2


def mvt_log_density(x, df, covariance):
    d = len(x)
    constant = loggamma((df + d) / 2) - loggamma(df / 2) - log(mp.det(df * pi * covariance)) / 2
    return constant - (df + d) / 2 * log(1 + compute_squared_mahalanobis(x, covariance) / df)


def lkj_constant(d, eta):
    """The log normaliser of Lewandowski, Kurowicka and Joe (2009)."""
    shapes = {k: eta + mp.mpf(d - k - 1) / 2 for k in range(1, d)}
    return sum((d - k) * ((2 * b - 1) * log(2) + log_beta(b, b)) for k, b in shapes.items())


def wishart_log_density(x, df, scale):
    d = x.rows
    gammas = d * (d - 1) / 4 * log(pi) + sum(loggamma((df - k) / 2) for k in range(d))
    trace = sum((scale**-1 * x)[k, k] for k in range(d))
    return ((df - d - 1) * log(mp.det(x)) - trace - df * log(mp.det(2 * scale))) / 2 - gammas


def asymmetric_laplace_log_density(x, loc, left, right):
    """By the scales of its two tails."""
    return -abs(x - loc) / (left if x < loc else right) - log(left + right)


def make_kumaraswamy(a, b):
    class Kumaraswamy(stats.rv_continuous):
        def _cdf(self, x):
            return stats.beta.cdf(x**a, 1, b)

        def _pdf(self, x):
            return stats.beta.pdf(x**a, 1, b) * a * x ** (a - 1)

    return Kumaraswamy(a=0, b=1)()


def kron(a, b):
    return to_mp_matrix(np.kron(np.array(a.tolist()), np.array(b.tolist())))


def compute_cholesky_log_jacobian(factor):
    """The log Jacobian from a 3 x 3 Cholesky factor to its matrix."""
    return log(8 * factor[0, 0] ** 3 * factor[1, 1] ** 2 * factor[2, 2])


def make_finite(probs):
    return stats.rv_discrete(values=(np.arange(len(probs)), probs))


def make_truncated(base, low, high=INF):
    """SciPy's `base` on (low, high], by its generic machinery."""
    kind = stats.rv_discrete if hasattr(base, "pmf") else stats.rv_continuous
    mass = base.sf(low) - base.sf(high)

    class Truncated(kind):
        def _cdf(self, x):
            return (base.sf(low) - base.sf(x)) / mass

        def _sf(self, x):
            return (base.sf(x) - base.sf(high)) / mass

        def _pdf(self, x):
            return base.pdf(x) / mass

    return Truncated(a=low + (kind is stats.rv_discrete), b=high)()


def make_gated(gate, base, zero=None):
    """The counts of `base` up to 200, with zero's probability raised by the gate or set to it."""
    probs = base.pmf(np.arange(200))
    probs[0] = probs[0] if zero is None else zero
    return make_finite((1 - gate) * probs / probs.sum() + gate * (np.arange(200) == 0))


def make_normal_mixture(p, a, b, scale):
    class Mixture(stats.rv_continuous):
        def _pdf(self, x):
            return p * stats.norm.pdf(x, a, scale) + (1 - p) * stats.norm.pdf(x, b, 1)

        def _cdf(self, x):
            return p * stats.norm.cdf(x, a, scale) + (1 - p) * stats.norm.cdf(x, b, 1)

        def _stats(self):
            return p * a + (1 - p) * b, p * scale**2 + (1 - p) + p * (1 - p) * (a - b) ** 2, None, None

    return Mixture()()


def stack_pair(a, b):
    return np.stack([a, b + 0 * a], axis=-1)


def mixture_log_density(x, p, a, b, scale):
    return log(p * exp(normal_log_density(x, a, scale)) + (1 - p) * exp(normal_log_density(x, b, 1)))


VECTOR, CENTRE = np.array([0.5, -1.0, 2.0]), np.array([0.1, 0.2, -0.3])
FACTOR = np.array([[1.5, 0.0, 0.0], [0.5, 0.75, 0.0], [-0.25, 0.5, 2.0]])
COVARIANCE = FACTOR @ FACTOR.T
OTHER = np.array([[2.0, 0.25, 0.5], [0.25, 1.0, -0.25], [0.5, -0.25, 3.0]])
CORRELATION = np.array([[1.0, 0.25, -0.5], [0.25, 1.0, 0.125], [-0.5, 0.125, 1.0]])
PROBS, CUTS = np.array([0.125, 0.5, 0.375]), np.array([-1.0, 0.5, 2.0])
COUNTS, SHAPES = np.array([2, 0, 5]), np.array([0.5, 2.0, 3.5])
HUGE_COUNTS = 8e11 * PROBS + [3e5, -5e5, 2e5]
NEIGHBOURS = np.array([[0, 1, 0], [1, 0, 2], [0, 2, 0]])
DEGREES = np.diag(NEIGHBOURS.sum(axis=1))
LOCATION_SCALE_POINTS = [(0.3, -1.0, 2.0), (-4.0, 0.5, 0.7)]

# fmt: off
ROWS = [
    Row("Normal", dist.Normal, normal_log_density, stats.norm, LOCATION_SCALE_POINTS,
        [(1e100, 0.0, 1.0), (1e9 + 1, 1e9, 1e-3)]),
    Row("StudentT", dist.StudentT, student_log_density, stats.t,
        [(0.3, 9.0, -1.0, 2.0), (-4.0, 0.5, 0.5, 0.7)],
        [(1.5, 1e15, 0.0, 1.0), (1e200, 3.0, 0.0, 1.0), (2.0, 1e-8, 0.0, 1.0)]),
    Row("Cauchy", dist.Cauchy, lambda x, m, s: student_log_density(x, mp.mpf(1), m, s), stats.cauchy,
        LOCATION_SCALE_POINTS,
        [(-1e200, 0.0, 1.0)]),
    Row("Laplace", dist.Laplace, lambda x, m, s: -abs(x - m) / s - log(2 * s), stats.laplace,
        LOCATION_SCALE_POINTS,
        [(1e200, 0.0, 1.0)]),
    Row("AsymmetricLaplace", dist.AsymmetricLaplace,
        lambda x, m, s, k: asymmetric_laplace_log_density(x, m, s * k, s / k),
        lambda m, s, k: stats.laplace_asymmetric(k, m, s), [(0.3, -1.0, 2.0, 1.5), (-4.0, 0.5, 0.7, 0.4)],
        [(1e200, 0.0, 1.0, 1e-9)]),
    Row("AsymmetricLaplaceQuantile", dist.AsymmetricLaplaceQuantile,
        lambda x, m, s, q: asymmetric_laplace_log_density(x, m, s / (1 - q), s / q),
        lambda m, s, q: stats.laplace_asymmetric(np.sqrt(q / (1 - q)), m, s / np.sqrt(q * (1 - q))),
        [(-4.0, 0.5, 0.7, 0.2), (0.3, -1.0, 2.0, 0.9)]),
    Row("SoftLaplace", dist.SoftLaplace, lambda x, m, s: -log(pi * s * mp.cosh((x - m) / s)),
        stats.hypsecant, LOCATION_SCALE_POINTS, [(900.0, 0.0, 1.0), (-900.0, 0.0, 1.0)]),
    Row("Logistic", dist.Logistic, lambda x, m, s: log(expit((x - m) / s) * expit((m - x) / s) / s),
        stats.logistic, LOCATION_SCALE_POINTS, [(900.0, 0.0, 1.0), (-900.0, 0.0, 1.0), (0.0, 0.0, 1.0)]),
    Row("Gumbel", dist.Gumbel, lambda x, m, s: (m - x) / s - exp((m - x) / s) - log(s), stats.gumbel_r,
        LOCATION_SCALE_POINTS, [(900.0, 0.0, 1.0), (-50.0, 0.0, 1.0)]),
    Row("HalfNormal", dist.HalfNormal, lambda x, s: normal_log_density(x, 0, s) + log(2),
        lambda s: stats.halfnorm(0, s),
        [(0.3, 2.0), (4.0, 0.7)], [(1e100, 1.0)], [(0.0, 2.0)]),
    Row("HalfCauchy", dist.HalfCauchy, lambda x, s: student_log_density(x, mp.mpf(1), 0, s) + log(2),
        lambda s: stats.halfcauchy(0, s), [(0.3, 2.0), (4.0, 0.7)], [(1e200, 1.0)], [(0.0, 2.0)]),
    Row("LogNormal", dist.LogNormal, lambda x, m, s: normal_log_density(log(x), m, s) - log(x),
        lambda m, s: stats.lognorm(s, scale=np.exp(m)), [(0.3, -1.0, 0.4), (4.0, 0.5, 2.0)],
        [(1e-200, 0.0, 1.0), (1e200, 0.0, 1.0)]),
    Row("Exponential", dist.Exponential, lambda x, r: gamma_log_density(x, 1, r),
        lambda r: stats.expon(0, 1 / r),
        [(0.3, 2.0), (4.0, 0.7)], [(1e200, 1e-3)], [(0.0, 2.0)]),
    Row("Gamma", dist.Gamma, gamma_log_density, lambda a, r: stats.gamma(a, 0, 1 / r),
        [(0.3, 2.5, 2.0), (4.0, 0.5, 0.7)],
        [(1.000001, 1e12, 1e12), (1e-200, 1e-3, 1e-3), (1e8, 2.0, 1.0), (1e100, 1e6, 1.0), (2.0, 1e100, 1.0)],
        [(0.0, 1.0, 3.0), (0.0, 2.0, 3.0), (0.0, 0.5, 3.0)]),
    Row("Chi2", dist.Chi2, lambda x, df: gamma_log_density(x, df / 2, 0.5), stats.chi2,
        [(0.3, 3.0), (9.0, 0.7)],
        [(1e12 + 2e6, 1e12)], [(0.0, 2.0)]),
    Row("InverseGamma", dist.InverseGamma, lambda x, a, r: gamma_log_density(1 / x, a, r) - 2 * log(x),
        lambda a, r: stats.invgamma(a, 0, r), [(0.3, 9.0, 2.0), (4.0, 0.5, 0.7)],
        [(1.000001, 1e12, 1e12), (1e200, 1e-3, 1e-3), (1e-8, 2.0, 1.0)]),
    Row("Weibull", dist.Weibull, weibull_log_density, lambda s, k: stats.weibull_min(k, 0, s),
        [(0.3, 2.0, 1.5), (4.0, 0.7, 0.5)], [(1e-200, 1.0, 3.0), (1e50, 1.0, 2.0)],
        [(0.0, 2.0, 1.0), (0.0, 2.0, 3.0)]),
    Row("Gompertz", dist.Gompertz, lambda x, c, r: log(c * r) + r * x - c * (exp(r * x) - 1),
        lambda c, r: stats.gompertz(c, 0, 1 / r), [(0.3, 2.0, 1.5), (4.0, 0.01, 0.5)], [(1e-3, 1e12, 1e-9)],
        [(0.0, 2.0, 3.0)], has_moments=False),
    Row("Pareto", dist.Pareto, lambda x, s, a: log(a / x) + a * log(s / x),
        lambda s, a: stats.pareto(a, 0, s),
        [(2.5, 2.0, 9.0), (4.0, 0.7, 0.5)], [(1e200, 1e-200, 2.0), (3 + 3e-12, 3.0, 1e12)],
        [(2.0, 2.0, 3.0)]),
    Row("Uniform", dist.Uniform, lambda x, a, b: -log(b - a), lambda a, b: stats.uniform(a, b - a),
        [(0.3, -1.0, 2.0), (4.0, 0.0, 5.0)], [], [(0.0, 0.0, 5.0), (5.0, 0.0, 5.0)]),
    Row("LogUniform", dist.LogUniform, lambda x, a, b: -log(x * log(b / a)), stats.loguniform,
        [(0.3, 0.1, 2.0)], [(1.0, 1e-200, 1e200)], [(2.0, 1.0, 2.0)]),
    Row("Beta", dist.Beta, beta_log_density, stats.beta, [(0.3, 2.5, 4.0), (0.9, 0.5, 0.7)],
        [(0.2500003, 1e12, 3e12), (1e-200, 0.01, 3.0), (3e-15, 2.0, 1e15), (1 - 2.0**-50, 2.0, 3.0)],
        [(0.0, 1.0, 8.0), (1.0, 8.0, 1.0), (0.0, 2.0, 8.0), (0.0, 1.0, 1e12)]),
    Row("BetaProportion", dist.BetaProportion, lambda x, m, c: beta_log_density(x, m * c, (1 - m) * c),
        lambda m, c: stats.beta(m * c, (1 - m) * c), [(0.3, 0.4, 6.0)], [(0.2500003, 0.25, 4e12)]),
    Row("Kumaraswamy", dist.Kumaraswamy,
        lambda x, a, b: log(a * b) + xlog(a - 1, x) + xlog(b - 1, 1 - x**a), make_kumaraswamy,
        [(0.3, 2.5, 4.0), (0.9, 0.5, 1.7)], [(1e-6, 2.0, 1e12), (1 - 2.0**-50, 2.0, 3.0), (1e-200, 3.0, 2.0)],
        [(0.0, 1.0, 8.0), (1.0, 8.0, 1.0)]),
    Row("VonMises", dist.VonMises, lambda x, m, k: k * mp.cos(x - m) - log(2 * pi * mp.besseli(0, k)), None,
        [(0.3, 2.5, 1.5), (-3.0, 0.5, 20.0)], [(0.500001, 0.5, 1e12), (0.5, 0.5, 1e100)],
        [(np.pi, 0.0, 0.0)], has_moments=False),
    Row("TruncatedNormal", lambda m, s, a, b: dist.TruncatedNormal(m, s, low=a, high=b),
        truncated_normal_log_density,
        lambda m, s, a, b: stats.truncnorm((a - m) / s, (b - m) / s, m, s),
        [(0.3, 1.0, 2.0, -1.0, 2.5), (12.2, 0.0, 1.0, 12.0, 13.0)],
        [(-60.1, 0.0, 1.0, -61.0, -60.0), (1.0 + 1e-7, 0.0, 1.0, 1.0, 1.0 + 2e-7)],
        [(1.0, 0.0, 1.0, 1.0, 2.0), (1.5, 0.0, 1.0, -INF, INF)]),
    Row("TruncatedNormal-low", lambda m, s, a: dist.TruncatedNormal(m, s, low=a),
        lambda x, m, s, a: truncated_normal_log_density(x, m, s, a, mp.inf),
        lambda m, s, a: stats.truncnorm((a - m) / s, INF, m, s), [(0.3, 1.0, 2.0, 0.0)],
        [(40.5, 0.0, 1.0, 40.0), (0.001, -1000.0, 1.0, 0.0)]),
    Row("TruncatedCauchy", lambda m, s, b: dist.TruncatedCauchy(m, s, high=b),
        lambda x, m, s, b: student_log_density(x, mp.mpf(1), m, s) - log(0.5 + mp.atan((b - m) / s) / pi),
        lambda m, s, b: make_truncated(stats.cauchy(m, s), -INF, b), [(0.3, 1.0, 2.0, 0.5)],
        [(-2e20, 0.0, 1.0, -1e20)], has_moments=False),
    Row("TruncatedGamma", lambda k, r, a, b: dist.TruncatedGamma(k, r, low=a, high=b),
        lambda x, k, r, a, b: gamma_log_density(x, k, r)
        - log(mp.gammainc(k, r * a, r * b, regularized=True)),
        lambda k, r, a, b: make_truncated(stats.gamma(k, 0, 1 / r), a, b),
        [(0.8, 2.5, 2.0, 0.5, 3.0), (51.0, 2.5, 1.0, 50.0, 60.0)], [(901.0, 2.5, 1.0, 900.0, 905.0)],
        has_moments=False),
    Row("TruncatedDistribution-Poisson", lambda r: dist.TruncatedDistribution(dist.Poisson(r), low=1),
        lambda k, r: poisson_log_mass(k, r) - log(-mp.expm1(-r)),
        lambda r: make_truncated(stats.poisson(r), 0),
        [(3, 2.5), (1, 0.2)], [(2, 1e-30)], has_moments=False),
    Row("FoldedDistribution", lambda m, s: dist.FoldedDistribution(dist.Normal(m, s)),
        lambda x, m, s: log(exp(normal_log_density(x, m, s)) + exp(normal_log_density(-x, m, s))),
        lambda m, s: stats.foldnorm(abs(m) / s, 0, s), [(0.3, -1.0, 2.0), (2.0, 0.0, 1.5)],
        [(900.0, 1.0, 1.0)], [(0.0, 1.0, 1.0)]),
    Row("TransformedDistribution-affine",
        lambda a, m, s: dist.TransformedDistribution(dist.Beta(a, 2.0), transforms.AffineTransform(m, s)),
        lambda x, a, m, s: beta_log_density((x - m) / s, a, 2) - log(s),
        lambda a, m, s: stats.beta(a, 2, m, s),
        [(2.5, 3.0, 2.0, 3.0)]),
    Row("TransformedDistribution-power",
        lambda a: dist.TransformedDistribution(dist.Gamma(a, 2.0), transforms.PowerTransform(-1.0)),
        lambda x, a: gamma_log_density(1 / x, a, 2) - 2 * log(x), lambda a: stats.invgamma(a, 0, 2),
        [(0.7, 3.0)],
        has_moments=False),
    Row("MixtureSameFamily",
        lambda p, a, b, s: dist.Mixture(dist.Categorical(stack_pair(p, 1 - p)),
        dist.Normal(stack_pair(a, b), stack_pair(s, 1))),
        mixture_log_density, make_normal_mixture, [(0.3, 0.25, -1.0, 2.0, 0.5)],
        [(900.0, 0.25, -1.0, 2.0, 0.5)],
        [(0.3, 0.0, -1.0, 2.0, 0.5)]),
    Row("MixtureGeneral",
        lambda p, a, b, s: dist.Mixture(dist.Categorical(stack_pair(p, 1 - p)),
        [dist.Normal(a, s), dist.Normal(b)]),
        mixture_log_density, make_normal_mixture, [(0.3, 0.25, -1.0, 2.0, 0.5)],
        [(-900.0, 0.25, -1.0, 2.0, 0.5)]),
    Row("HurdleDistribution-LogNormal", dist.HurdleLogNormal,
        lambda x, g, m, s: log(1 - g) + normal_log_density(log(x), m, s) - log(x) if x else log(g), None,
        [(0.7, 0.3, 0.2, 0.4)], [], [(0.0, 0.3, 0.2, 0.4)]),

    Row("Bernoulli-probs", dist.BernoulliProbs, lambda k, p: binomial_log_mass(k, 1, p), stats.bernoulli,
        [(0, 0.3), (1, 0.9)], [(1, 1e-200)], [(0, 0.0), (1, 0.0), (1, 1.0), (0, 1.0)]),
    Row("Bernoulli-logits", dist.BernoulliLogits, lambda k, x: binomial_log_mass(k, 1, expit(x), expit(-x)),
        lambda x: stats.bernoulli(special.expit(x)), [(0, 0.3), (1, -2.0), (1, 0.0)],
        [(0, 800.0), (1, 800.0), (1, -800.0)], [(1, INF), (0, INF)]),
    Row("Binomial-probs", dist.Binomial, binomial_log_mass, stats.binom,
        [(3, 10, 0.4), (0, 4, 0.9), (4, 4, 0.2)],
        [(2.5e11 + 4e5, 1e12, 0.25), (3, 1e15, 2e-15), (0, 1e12, 1e-12), (1e12, 1e12, 0.5)],
        [(0, 5, 0.0), (5, 5, 1.0), (2, 5, 1.0), (0, 0, 0.3), (0, 1e12, 0.0)], fixed=(1,)),
    Row("Binomial-logits", lambda n, x: dist.BinomialLogits(x, n),
        lambda k, n, x: binomial_log_mass(k, n, expit(x), expit(-x)),
        lambda n, x: stats.binom(n, special.expit(x)), [(3, 10, 0.4), (0, 4, -2.0)],
        [(5e11 + 4e5, 1e12, 1e-6), (1e12 - 2, 1e12, 27.0), (3, 10, 800.0), (10, 10, 800.0)],
        [(0, 5, -INF)], fixed=(1,)),
    Row("BetaBinomial", dist.BetaBinomial,
        lambda k, a, b, n: log_choose(k, n - k) + log_beta(a + k, b + n - k) - log_beta(a, b),
        None, [(3, 2.5, 4.0, 10), (0, 0.5, 0.7, 4)],
        [(3, 1e16, 3e16, 10), (3e11, 2.5, 4.0, 1e12), (2.5e11 + 4e5, 1e13, 3e13, 1e12), (0, 0.5, 2.0, 1e12),
        (4, 1e-30, 1e-30, 4)],
        [(0, 2.0, 3.0, 0)], fixed=(3,)),
    Row("Poisson", dist.Poisson, poisson_log_mass, stats.poisson, [(3, 2.5), (0, 0.7)],
        [(1e9, 1e9), (1e15, 1e15 + 3e7), (1e12, 1e12 + 1e6), (3, 1e-200), (0, 1e200), (1e12, 2.0)],
        [(0, 0.0), (2, 0.0)]),
    Row("NegativeBinomial2", dist.NegativeBinomial2, negative_binomial_log_mass,
        lambda m, r: stats.nbinom(r, r / (r + m)), [(3, 2.5, 4.0), (0, 7.0, 0.3)],
        [(39, np.exp(4), 6e16), (1e12, 1.2e12, 5.0), (1e12, 1e12 + 2e6, 1e13), (1e9, 1e9 + 3e4, 1e40),
        (3, 1e200, 2.0), (3, 2.0, 1e-30)],
        [(0, 0.0, 2.0), (1, 0.0, 2.0)]),
    Row("GammaPoisson", dist.GammaPoisson, lambda k, r, rate: negative_binomial_log_mass(k, r / rate, r),
        lambda r, rate: stats.nbinom(r, rate / (1 + rate)), [(3, 2.5, 0.5)], [(3, 2e16, 1e16)]),
    Row("NegativeBinomial-probs", dist.NegativeBinomialProbs,
        lambda k, r, p: negative_binomial_log_mass(k, r * p / (1 - p), r),
        lambda r, p: stats.nbinom(r, 1 - p), [(3, 2.5, 0.6)], [(3, 2e16, 1e-16)], [(0, 2.0, 0.0)]),
    Row("NegativeBinomial-logits", dist.NegativeBinomialLogits,
        lambda k, r, x: negative_binomial_log_mass(k, r * exp(x), r),
        lambda r, x: stats.nbinom(r, special.expit(-x)), [(3, 2.5, 0.6)],
        [(3, 2.0, 800.0), (3, 2.0, -800.0)]),
    Row("Geometric-probs", dist.GeometricProbs, lambda k, p: xlog(k, 1 - p) + log(p),
        lambda p: stats.geom(p, -1),
        [(3, 0.3), (0, 0.9)], [(1e15, 1e-15)], [(0, 1.0), (1, 1.0)]),
    Row("Geometric-logits", dist.GeometricLogits, lambda k, x: xlog(k, expit(-x)) + log(expit(x)),
        lambda x: stats.geom(special.expit(x), -1), [(3, -0.3)], [(3, 800.0), (3, -800.0)]),
    Row("DiscreteUniform", dist.DiscreteUniform, lambda k, a, b: -log(b - a + 1),
        lambda a, b: stats.randint(a, b + 1),
        [(3, -2, 5)], [], [(2, 2, 2)], fixed=(1, 2)),
    Row("Categorical-probs", dist.CategoricalProbs, lambda k, p: log(p[int(k)]), make_finite,
        [(2, PROBS), (0, PROBS)],
        [], [(0, np.array([0.0, 1.0])), (1, np.array([0.0, 1.0]))]),
    Row("Categorical-logits", dist.CategoricalLogits, lambda k, x: log(softmax(x)[int(k)]),
        lambda x: make_finite(special.softmax(x)), [(1, VECTOR)], [(1, 800 * VECTOR), (2, 800 * VECTOR)],
        [(1, np.array([-INF, 1.0, 2.0]))]),
    Row("OrderedLogistic", dist.OrderedLogistic, ordered_logistic_log_mass,
        lambda eta, c: make_finite(np.diff(special.expit(np.r_[-INF, c, INF] - eta))),
        [(k, 0.3, CUTS) for k in range(4)] + [(1, 0.3, CUTS[:1])],
        [(1, 800.0, CUTS), (2, -800.0, CUTS), (3, 800.0, CUTS), (1, 0.0, np.array([1.0, 1.0 + 1e-12]))]),
    Row("ZeroInflatedPoisson", dist.ZeroInflatedPoisson,
        lambda k, g, r: log(g * (k == 0) + (1 - g) * exp(poisson_log_mass(k, r))),
        lambda g, r: make_gated(g, stats.poisson(r)), [(0, 0.3, 2.5), (3, 0.3, 2.5)],
        [(0, 1e-200, 900.0), (1e9, 0.3, 1e9 + 3e4)], [(0, 0.0, 2.0), (0, 1.0, 2.0), (1, 1.0, 2.0)]),
    Row("ZeroInflatedDistribution", lambda x, m, r: dist.ZeroInflatedNegativeBinomial2(m, r, gate_logits=x),
        lambda k, x, m, r: log(expit(x) * (k == 0) + expit(-x) * exp(negative_binomial_log_mass(k, m, r))),
        lambda x, m, r: make_gated(special.expit(x), stats.nbinom(r, r / (r + m))),
        [(0, -0.3, 2.5, 4.0), (3, 0.3, 2.5, 4.0)], [(3, 800.0, 2.5, 4.0)]),
    Row("HurdleDistribution-Poisson", dist.HurdlePoisson,
        lambda k, g, r: log(1 - g) + poisson_log_mass(k, r) - log(-mp.expm1(-r)) if k else log(g),
        lambda g, r: make_gated(g, stats.poisson(r), zero=0), [(0, 0.3, 2.5), (3, 0.3, 0.5)],
        [(2, 0.3, 1e-30)]),

    Row("Multinomial-probs", dist.Multinomial, lambda k, n, p: multinomial_log_mass(k, p), stats.multinomial,
        [(COUNTS, 7, PROBS)], [(HUGE_COUNTS, 8e11, PROBS)], [(COUNTS, 7, np.array([0.5, 0.0, 0.5]))],
        fixed=(1,)),
    Row("Multinomial-logits", lambda n, x: dist.MultinomialLogits(x, n),
        lambda k, n, x: multinomial_log_mass(k, softmax(x)),
        lambda n, x: stats.multinomial(n, special.softmax(x)), [(COUNTS, 7, VECTOR)],
        [(COUNTS, 7, 800 * VECTOR), (HUGE_COUNTS, 8e11, np.log(PROBS))], fixed=(1,)),
    Row("Dirichlet", dist.Dirichlet,
        lambda x, a: sum(map(xlog, a - 1, x, strict=True)) - log_beta(*a),
        stats.dirichlet,
        [(PROBS, SHAPES)], [(PROBS, HUGE_COUNTS), (PROBS, 1e-30 * SHAPES)],
        [(np.array([0.0, 0.5, 0.5]), np.array([1.0, 2.0, 3.0]))]),
    Row("DirichletMultinomial", dist.DirichletMultinomial,
        lambda k, a, n: log_choose(*k) + log_beta(*(a + k)) - log_beta(*a),
        stats.dirichlet_multinomial, [(COUNTS, SHAPES, 7)],
        [(COUNTS, 1e16 * SHAPES, 7), (HUGE_COUNTS, SHAPES, 8e11)],
        fixed=(2,)),
    Row("MultivariateNormal-covariance", dist.MultivariateNormal,
        lambda x, m, c: mvn_log_density(x - m, to_mp_matrix(c)),
        stats.multivariate_normal, [(VECTOR, CENTRE, COVARIANCE)], [(1e50 * VECTOR, CENTRE, COVARIANCE)]),
    Row("MultivariateNormal-precision", lambda m, p: dist.MultivariateNormal(m, precision_matrix=p),
        lambda x, m, p: mvn_log_density(x - m, to_mp_matrix(p) ** -1),
        lambda m, p: stats.multivariate_normal(m, np.linalg.inv(p)),
        [(VECTOR, CENTRE, COVARIANCE)]),
    Row("MultivariateNormal-factor", lambda m, f: dist.MultivariateNormal(m, scale_tril=f),
        lambda x, m, f: mvn_log_density(x - m, compute_gram_matrix(f)),
        lambda m, f: stats.multivariate_normal(m, f @ f.T),
        [(VECTOR, CENTRE, FACTOR)]),
    Row("MultivariateStudentT", dist.MultivariateStudentT,
        lambda x, df, m, f: mvt_log_density(x - m, df, compute_gram_matrix(f)),
        lambda df, m, f: stats.multivariate_t(m, f @ f.T, df), [(VECTOR, 12.0, CENTRE, FACTOR)],
        [(VECTOR, 1e15, CENTRE, FACTOR), (1e100 * VECTOR, 3.0, CENTRE, FACTOR)]),
    Row("LowRankMultivariateNormal", dist.LowRankMultivariateNormal,
        lambda x, m, w, d: mvn_log_density(x - m, compute_gram_matrix(w) + mp.diag(list(d))),
        lambda m, w, d: stats.multivariate_normal(m, w @ w.T + np.diag(d)),
        [(VECTOR, CENTRE, FACTOR[:, :2], SHAPES)],
        [(FACTOR[:, 0], 0 * CENTRE, FACTOR[:, :2], 1e-10 * SHAPES)]),
    Row("GaussianRandomWalk", lambda s: dist.GaussianRandomWalk(s, 3),
        lambda x, s: mvn_log_density(x, s**2 * compute_gram_matrix(np.tri(3))),
        lambda s: stats.multivariate_normal(None, s**2 * np.tri(3) @ np.tri(3).T), [(VECTOR, 0.7)]),
    Row("ZeroSumNormal", lambda s: dist.ZeroSumNormal(s if np.ndim(s) == 0 else s[..., None], (3,)),
        lambda x, s: sum(normal_log_density(each, 0, s) for each in x) - normal_log_density(0, 0, s),
        lambda s: stats.multivariate_normal(None, s**2 * (np.eye(3) - 1 / 3), allow_singular=True),
        [(VECTOR - 0.5, 0.7)]),
    Row("CAR", lambda m, rho, tau: dist.CAR(m, rho, tau, NEIGHBOURS),
        lambda x, m, rho, tau: mvn_log_density(x - m,
        (to_mp_matrix(DEGREES) - rho * to_mp_matrix(NEIGHBOURS)) ** -1 / tau),
        lambda m, rho, tau: stats.multivariate_normal(m, np.linalg.inv(tau * (DEGREES - rho * NEIGHBOURS))),
        [(VECTOR, CENTRE, 0.8, 1.5), (VECTOR, CENTRE, -0.3, 0.2)], [(VECTOR + 1e4, CENTRE, 0.999999, 1.5)]),
    Row("MatrixNormal", dist.MatrixNormal,
        lambda x, m, a, b: mvn_log_density((x - m).ravel(),
        kron(compute_gram_matrix(a), compute_gram_matrix(b))),
        lambda m, a, b: stats.matrix_normal(m, a @ a.T, b @ b.T),
        [(OTHER[:, 1:], COVARIANCE[:, :2], FACTOR, FACTOR[1:, 1:])]),
    Row("LKJ", lambda eta: dist.LKJ(3, eta),
        lambda x, eta: (eta - 1) * log(mp.det(to_mp_matrix(x))) - lkj_constant(3, eta),
        None, [(CORRELATION, 2.5), (CORRELATION, 0.5)], [(np.eye(3), 1e12)]),
    Row("LKJCholesky", lambda eta: dist.LKJCholesky(3, eta),
        lambda x, eta: (2 * eta - 1) * log(x[1, 1]) + (2 * eta - 2) * log(x[2, 2]) - lkj_constant(3, eta),
        None, [(np.linalg.cholesky(CORRELATION), 2.5)], [(np.eye(3), 1e12)]),
    Row("Wishart", dist.Wishart, lambda x, df, s: wishart_log_density(to_mp_matrix(x), df, to_mp_matrix(s)),
        stats.wishart,
        [(OTHER, 5.5, COVARIANCE)], [(1e12 * COVARIANCE + 1e6 * OTHER, 1e12, COVARIANCE)]),
    Row("WishartCholesky", dist.WishartCholesky,
        lambda x, df, s: wishart_log_density(compute_gram_matrix(x), df, to_mp_matrix(s))
        + compute_cholesky_log_jacobian(x), None, [(FACTOR, 5.5, OTHER)],
        has_moments=False),
    Row("InverseWishartCholesky", dist.InverseWishartCholesky,
        lambda x, df, s: wishart_log_density(compute_gram_matrix(x) ** -1, df, to_mp_matrix(s) ** -1)
        - 4 * log(mp.det(compute_gram_matrix(x)))
        + compute_cholesky_log_jacobian(x), None, [(FACTOR, 20.0, OTHER)], has_moments=False),
    Row("InverseWishart", dist.InverseWishart,
        lambda x, df, s: wishart_log_density(to_mp_matrix(x) ** -1, df, to_mp_matrix(s) ** -1)
        - 4 * log(mp.det(to_mp_matrix(x))),
        stats.invwishart, [(OTHER, 20.0, COVARIANCE)]),
]

# These draw from their base, so only their densities are tried.
CENSORED = [
    Row("RightCensoredDistribution-Weibull",
        lambda s, k, c: dist.RightCensoredDistribution(dist.Weibull(s, k), c),
        lambda x, s, k, c: -((x / s) ** k) if c else weibull_log_density(x, s, k), None,
        [(0.7, 2.0, 1.5, 0), (0.7, 2.0, 1.5, 1)], [(1e50, 2.0, 1.5, 1)], [(0.0, 2.0, 1.5, 1)], fixed=(3,)),
    Row("RightCensoredDistribution-Exponential",
        lambda r, c: dist.RightCensoredDistribution(dist.Exponential(r), c),
        lambda x, r, c: -r * x if c else gamma_log_density(x, 1, r), None, [(0.7, 2.0, 0), (0.7, 2.0, 1)],
        fixed=(2,)),
    Row("RightCensoredDistribution-Gamma",
        lambda a, r, c: dist.RightCensoredDistribution(dist.Gamma(a, r), c),
        lambda x, a, r, c: log(mp.gammainc(a, r * x, regularized=True)) if c else gamma_log_density(x, a, r),
        None,
        [(0.7, 2.5, 1.5, 0), (0.7, 2.5, 1.5, 1)], [(900.0, 2.5, 1.5, 1)], fixed=(3,)),
    Row("LeftCensoredDistribution", lambda m, s, c: dist.LeftCensoredDistribution(dist.Normal(m, s), c),
        lambda x, m, s, c: log(mp.ncdf((x - m) / s)) if c else normal_log_density(x, m, s), None,
        [(0.7, 2.0, 1.5, 0), (0.7, 2.0, 1.5, 1)], [(-900.0, 2.0, 1.5, 1)], fixed=(3,)),
    Row("IntervalCensoredDistribution",
        lambda m, left, right: dist.IntervalCensoredDistribution(dist.Normal(m), left, right),
        lambda x, m, left, right: log(
            1 - normal_mass(x[0] - m, x[1] - m) if left and right else
            normal_mass(-mp.inf if left else x[0] - m, mp.inf if right else x[1] - m)
        ) if x[0] != x[1] else normal_log_density(x[0], m, 1),
        None,
        [(CUTS[:2], 0.3, left, right) for left in (0, 1) for right in (0, 1)] + [(np.ones(2), 0.3, 0, 0)],
        [(CUTS[:2], 900.0, 0, 0)], [(np.array([1.0, INF]), 0.3, 0, 1)], fixed=(0, 2, 3)),
]
# fmt: on
