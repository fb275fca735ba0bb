"""The chi-square upper bound, log p(x) <= log E[w^2] / 2 (Dieng et al., 2017).

E[w^2] is the integral of p^2 / q, which diverges if the posterior decays more slowly than the square root of
q in any direction. Draws of q do not reach that region, so their average stays finite. Two checks detect
divergence: maximisation of the integrand in q's tails, and the Pareto k-hat of the weights.
"""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.optimize import minimize

from fastelbo._native.elbo import get_family_kernels
from fastelbo._native.estimate import Estimate
from fastelbo.approximations.gaussian.base import Array, Family
from fastelbo.estimators.pareto import smooth_log_weights
from fastelbo.estimators.weights import compute_log_weights, iterate_noise_chunks
from fastelbo.model import Density
from fastelbo.seeds import Seed

DEFAULT_DRAWS = 10_000
_MIN_DRAWS = 100
_MAX_STORED_WEIGHTS = 1 << 20  # log weights, for k-hat
_MAX_SCANNED_AXES = 512
_SCAN_DISTANCES = 16.0 * 4.0 ** np.arange(7)  # along each axis, in SDs of q
_TAIL_RADIUS_MARGIN = 8  # no draw's noise norm exceeds sqrt(noise_dim) by this much
_MAX_LBFGS_EVALUATIONS = 200


@dataclass(frozen=True)
class UpperBound:
    """What `chi_square_bound` returns.

    Attributes
    ----------
    value : float
        The bound on log p(x). It is infinite if the draws cannot support a finite one.
    stderr : float
        Infinite too if the squared weights seem to have no variance.
    sample_estimate : Estimate
        The Monte Carlo estimate, without the checks. It is not a bound if `value` is infinite.
    khat : float
        The Pareto shape of the weights. The bound exists below 0.5, and its standard error below 0.25.
    message : str
        Why `value` or `stderr` is infinite, or else empty.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> bound = chi_square_bound(model, fe.MeanField([0.0], [0.7]), seed=0)
    >>> bound.value, bound.finite, bound.sample_estimate.value < 2
    (inf, False, True)
    """

    value: float
    stderr: float
    sample_estimate: Estimate
    khat: float
    message: str

    @property
    def finite(self) -> bool:
        return math.isfinite(self.value)

    def __float__(self) -> float:
        return self.value


def chi_square_bound(
    model: Density,
    q: Family,
    *,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
) -> UpperBound:
    """Estimate the upper bound log E[(p / q)^2] / 2 on log p(x), or find that it is infinite.

    It is infinite whenever q's tails are too light, as they often are at the ELBO's optimum. A mode that
    neither the draws nor the search reach goes unnoticed, and can put log p(x) above a finite result.

    Parameters
    ----------
    model, q, seed, noise, threads
        As for `elbo`.
    draws : int, default 10,000
        At least 100.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)  # log p(x) is 0.92
    >>> round(chi_square_bound(model, fe.MeanField([0.0], [2.0]), seed=0).value, 1)
    1.1
    """
    get_family_kernels(model, q)
    stored_weights: list[Array] = []
    # The sums of w^2 and w^4 are relative to the largest weight so far, whose noise is `max_weight_noise`.
    count, max_log_weight, square_sum, fourth_power_sum, max_weight_noise = 0, -math.inf, 0.0, 0.0, None
    for chunk in iterate_noise_chunks(q, draws, seed, noise, DEFAULT_DRAWS):
        values = compute_log_weights(model, q, chunk, threads)
        if count < _MAX_STORED_WEIGHTS:
            stored_weights.append(values)
        count += len(values)
        if (chunk_max := float(values.max())) > max_log_weight:
            rescaling = math.exp(2 * (max_log_weight - chunk_max))
            max_log_weight, square_sum, fourth_power_sum = (
                chunk_max,
                square_sum * rescaling,
                fourth_power_sum * rescaling**2,
            )
            max_weight_noise = chunk[values.argmax()].copy()
        if max_weight_noise is not None:
            terms = np.exp(2 * (values - max_log_weight))
            square_sum, fourth_power_sum = (
                square_sum + float(terms.sum()),
                fourth_power_sum + float(np.square(terms).sum()),
            )
    if count < _MIN_DRAWS:
        raise ValueError(f"estimating the weights' tail needs at least {_MIN_DRAWS} draws, not {count}")
    if max_weight_noise is None:
        message = "The density is zero at every draw of q, so the draws bound nothing."
        return UpperBound(math.inf, math.inf, Estimate(-math.inf, math.inf), math.inf, message)

    # The standard error is that of the mean of w^2, relative to the mean, and halved.
    stderr = 0.5 * math.sqrt(max(count * fourth_power_sum / square_sum**2 - 1, 0) / (count - 1))
    estimate = Estimate(max_log_weight + 0.5 * math.log(square_sum / count), stderr)
    khat = smooth_log_weights(np.concatenate(stored_weights)).khat
    if _TailSearch(model, q, estimate.value, threads).has_tail_mass(max_weight_noise):
        message = (
            "The bound is infinite, or far above what the draws show: p^2 / q is larger far out in q's "
            "tail than where the draws are. The posterior has heavier tails than q there, or lies elsewhere."
        )
    elif khat >= 0.5:
        message = (
            f"The bound is infinite, or too large for these draws to find: k-hat is {khat:.2f}, and from "
            "0.5 on the weights have no second moment."
        )
    elif khat >= 0.25:
        message = f"The estimate probably runs low: k-hat is {khat:.2f}, so w^2 seems to have no variance."
        return UpperBound(estimate.value, math.inf, estimate, khat, message)
    else:
        return UpperBound(estimate.value, stderr, estimate, khat, "")
    return UpperBound(math.inf, math.inf, estimate, khat, message)


class _TailSearch:
    """Searches q's tails for noise at which the integrand of E[w^2] exceeds the estimated integral."""

    def __init__(self, model: Density, q: Family, estimate: float, threads: int | None) -> None:
        self.target, self.q, self.estimate, self.threads = model._target(True, False), q, estimate, threads
        self.found_tail_mass = False

    @np.errstate(all="ignore")
    def has_tail_mass(self, start: Array) -> bool:
        if self.q.dim:
            self._scan_axes(start)
        if self.q.dim and not self.found_tail_mass:
            self._maximise_integrand(start)
        return self.found_tail_mass

    def _compute_log_integrand(self, noise: Array, values: Array) -> Array:
        """Return log(p^2 / q) in noise coordinates, relative to the estimate, and record any tail mass."""
        squared_norms = np.sum(noise**2, axis=1)
        log_integrands = 2 * (values - self.estimate) - 0.5 * squared_norms
        is_in_tail = squared_norms > (math.sqrt(self.q.noise_dim) + _TAIL_RADIUS_MARGIN) ** 2
        self.found_tail_mass |= bool(np.any(is_in_tail & (log_integrands > 0) & np.isfinite(log_integrands)))
        return log_integrands

    def _scan_axes(self, start: Array) -> None:
        """Scan each axis: an exponential tail, as of a log scale, may exceed q's only at 100s of SDs."""
        distances = np.concatenate([_SCAN_DISTANCES, -_SCAN_DISTANCES])
        for axis in np.argsort(-np.abs(start))[:_MAX_SCANNED_AXES]:
            noise = np.zeros((len(distances), len(start)))
            noise[:, axis] = distances
            z, log_q = self.q._kernels.sample(None, None, noise, self.threads)
            self._compute_log_integrand(
                noise, self.target(z, gradient=False, threads=self.threads)[0] - log_q
            )
            if self.found_tail_mass:
                return

    def _maximise_integrand(self, start: Array) -> None:
        """Run L-BFGS-B on the log integrand, since the direction of slowest decay is rarely an axis."""

        def compute_loss(point: Array) -> tuple[float, Array]:
            noise = point[None]
            z, log_q = self.q._transform_noise(noise)
            log_p, gradients = self.target(z)
            log_integrand = self._compute_log_integrand(noise, log_p - log_q)[0]
            gradient = (
                2 * self.q._pull_back_to_noise(point, (gradients - self.q._compute_score(noise))[0]) - point
            )
            if self.found_tail_mass or not np.isfinite(log_integrand + gradient.sum()):
                raise StopIteration
            return -log_integrand, -gradient

        with contextlib.suppress(StopIteration):
            options = {"maxfun": _MAX_LBFGS_EVALUATIONS, "ftol": 0, "gtol": 1e-9}
            minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options)
