"""The corrected posterior that a fit holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fastelbo.approximations.gaussian.base import Array
from fastelbo.estimators import Estimate
from fastelbo.graph.flat_layout import split_vectors

type Method = Literal["importance resampling", "nested laplace", "hmc", "multimodal hmc", "none"]

_METHOD_NAMES = {
    "nested laplace": "nested Laplace importance sampling",
    "hmc": "Hamiltonian Monte Carlo",
    "multimodal hmc": "Hamiltonian Monte Carlo in each mode",
}
MAX_QUANTILE_ERROR = 0.4  # for a Gaussian, a mean off by 0.4 SD, or an SD 1.25 times too small


class SiteDiagnostics(NamedTuple):
    """Arrays in the site's unconstrained shape. A quantile error is in SDs of a normal distribution.

    Attributes
    ----------
    q_error : ndarray
        The largest error of q's 5%, 50% and 95% quantiles.
    error : ndarray
        A bound on that error for the draws that the fit gives.
    ess : ndarray
        The smallest effective sample size for those quantiles; NaN if the draws are q's own.
    rhat : ndarray
        The largest split R-hat for those quantiles; NaN if the draws do not come from chains.
    """

    q_error: Array
    error: Array
    ess: Array
    rhat: Array


@dataclass(frozen=True, repr=False, eq=False)
class Correction:
    """What `fit` did about an approximation whose marginals are wrong.

    Attributes
    ----------
    method : {"importance resampling", "nested laplace", "hmc", "multimodal hmc", "none"}
        With "none", no correction was achieved, and the fit gives q's own draws.
    converged : bool
        Whether the draws pass every check, among them a quantile error of at most 0.4 in every element.
    message : str
        What is wrong with the draws and what to do about it. It is empty if they converged.
    diagnostics : dict
        A `SiteDiagnostics` for each latent site.
    error : float
        The largest `error` of any site.
    uncertain_sites : tuple of str
        The sites whose `error` exceeds 0.4, worst first.
    points : ndarray, shape (chains, draws, dim)
        The unconstrained draws, equally weighted. It has no draws if `method` is "none".
    thin : int
        The number of transitions between two of a chain's `points`.
    gradient_evaluations : int
        The gradients of single draws that the check and the correction used.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from fastelbo import distributions as dist
    >>> correction = fe.fit(fe.Model(lambda: fe.sample("x", dist.Gamma(0.5, 1))), seed=0).correction
    >>> correction.method, correction.converged, bool(correction.diagnostics["x"].q_error > 0.4)
    ('hmc', True, True)
    """

    method: Method
    message: str
    points: Array
    gradient_evaluations: int
    _table: Array  # (4, dim), with the fields of SiteDiagnostics as rows
    _site_shapes: Mapping[str, tuple[int, ...]]
    thin: int = 1

    def __post_init__(self) -> None:
        self.points.setflags(write=False)

    @property
    def converged(self) -> bool:
        return not self.message

    @cached_property
    def diagnostics(self) -> dict[str, SiteDiagnostics]:
        rows = [split_vectors(row, self._site_shapes) for row in self._table]
        return {name: SiteDiagnostics(*(row[name] for row in rows)) for name in self._site_shapes}

    @property
    def error(self) -> float:
        return float(SiteDiagnostics(*self._table).error.max())

    @property
    def uncertain_sites(self) -> tuple[str, ...]:
        return tuple(find_inaccurate_sites(SiteDiagnostics(*self._table).error, self._site_shapes))

    def _format_heading(self) -> str:
        if self.method == "none":
            return f"Not corrected after {self.gradient_evaluations:,} gradients: the draws are q's own"
        name = _METHOD_NAMES.get(self.method, self.method)
        return (
            f"Corrected by {name} with {self.gradient_evaluations:,} gradients: quantile error at most "
            f"{self.error:.2f} (q: {SiteDiagnostics(*self._table).q_error.max():.2f})"
        )

    def __repr__(self) -> str:
        return self._format_heading()


class CheckedPosterior(NamedTuple):
    """The ELBO on the check's draws, and the correction, which is None if q's marginals are accurate."""

    elbo: Estimate
    correction: Correction | None


def find_inaccurate_sites(errors: Array, site_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, float]:
    """Return the largest of `errors` in each site where it exceeds `MAX_QUANTILE_ERROR`, worst first."""
    largest = {name: float(np.max(x, initial=0)) for name, x in split_vectors(errors, site_shapes).items()}
    names = sorted(largest, key=lambda name: -largest[name])
    return {name: largest[name] for name in names if largest[name] > MAX_QUANTILE_ERROR}
