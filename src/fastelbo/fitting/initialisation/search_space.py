"""The coordinates, objective and random starts of the Newton multi-start, independent of the data's units.

The objective is the density of the constrained latents, because the Jacobian alone would move a rate to
the scale of its vague prior.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import Density, Model

_SATURATED_COORDINATE = 40.0  # a transform is within rounding of its bound here


@dataclass(frozen=True)
class SearchSpaceOptions:
    max_coordinates: int = 32
    max_pooled_latents: int = 10_000  # past this, the points of one step take too much memory
    log_magnitude_sd: float = 3.5  # 95% of the magnitudes lie between 0.001 and 1,000
    small_start_fraction: float = 0.25  # any latent may itself be a logarithm
    relative_jitter: float = 0.1  # if pooled latents were equal, their scale would go to zero


OPTIONS = SearchSpaceOptions()


class SearchSpace:
    """Each of the `dim` coordinates sets a group of consecutive latents, whose lengths are `sizes`.

    A coordinate `is_signed` if it is the latent's value rather than a logarithm of it. Where `flat`, the
    priors within a group are assumed uniform in the latents, as vague ones are. Elsewhere they are assumed
    uniform in the logarithms, as hierarchical ones are when their location moves too.
    """

    def __init__(
        self,
        evaluator: DensityEvaluator,
        rng: np.random.Generator,
        sizes: np.ndarray,
        flat: ArrayLike = False,
    ) -> None:
        self.evaluator, self.rng, self.sizes, self.dim = evaluator, rng, sizes, len(sizes)
        self._jacobian_counts = np.where(flat, sizes, 1)
        self._group_starts = np.cumsum(sizes) - sizes
        # Find the bounds by evaluating the transforms, which works for every kind of model.
        probes = np.outer([-2, -1, 1, 2], np.full(sizes.sum(), _SATURATED_COORDINATE))
        lowest, low, high, highest = (
            evaluator.compute_coordinate_values(z)[self._group_starts] for z in probes
        )
        below, above = np.isclose(lowest, low), np.isclose(highest, high)
        self._is_interval = below & above & (high != low)
        self._log_width = np.log(np.where(self._is_interval, np.abs(high - low), 1))
        # An interval around zero is taken for a vague prior on a number of either sign.
        self.is_signed = ~(below | above) | (self._is_interval & (low * high < 0))
        self._volume_exponents = (sizes - self._jacobian_counts) * self.is_signed
        self._has_lower_bound, self._has_upper_bound = below & ~self.is_signed, above & ~self.is_signed
        jitter = OPTIONS.relative_jitter * rng.standard_normal(sizes.sum()) * np.repeat(sizes > 1, sizes)
        self._factor = np.where(np.repeat(self.is_signed, sizes), np.exp(jitter), 1)
        self._offset = np.where(np.repeat(self.is_signed, sizes), 0, jitter)

    def draw_starts(self, count: int) -> np.ndarray:
        """Draw points whose latents span many orders of magnitude."""
        logs = self.rng.normal(0, OPTIONS.log_magnitude_sd, (count, self.dim))
        relative = logs - self._log_width
        signed = np.exp(relative) * self.rng.choice([-1, 1], logs.shape)
        points = np.where(self.is_signed, signed, np.where(self._has_lower_bound, relative, -relative))
        is_small = (self.rng.random(logs.shape) < OPTIONS.small_start_fraction) | (
            self._is_interval & (relative > 1)
        )
        return np.where(is_small, logs / 2, points)

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return values, which are -inf unless all is finite, and gradients. The last axis holds a point."""
        values, gradients = self.evaluator.evaluate_remote(
            self.to_model_coordinates(points.reshape(-1, self.dim))
        )
        gradients = np.add.reduceat(gradients * self._factor, self._group_starts, axis=1).reshape(
            points.shape
        )
        jacobian, derivative = self.compute_log_jacobian(points)
        values = values.reshape(points.shape[:-1]) - jacobian @ self._jacobian_counts
        gradients -= derivative * self._jacobian_counts
        # Pooled signed latents spread in proportion to their size. That volume keeps them out of a funnel.
        values += special.xlogy(self._volume_exponents, np.abs(points)).sum(axis=-1)
        gradients += np.where(self._volume_exponents, self._volume_exponents / points, 0)
        return np.where(np.isfinite(values + gradients.sum(axis=-1)), values, -np.inf), gradients

    def compute_log_jacobian(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log Jacobian of one latent of each group, up to a constant, and its derivative."""
        both = self._has_lower_bound & self._has_upper_bound
        derivative = np.where(both, -np.tanh(points / 2), 1.0 * self._has_lower_bound - self._has_upper_bound)
        return np.where(both, -2 * np.logaddexp(points / 2, -points / 2), derivative * points), derivative

    def to_model_coordinates(self, points: np.ndarray) -> np.ndarray:
        return np.repeat(points, self.sizes, axis=-1) * self._factor + self._offset

    def compute_conditional_sds(self, sd: np.ndarray) -> np.ndarray:
        """Convert the SD of each group to that of its latents."""
        return np.repeat(sd * np.sqrt(self.sizes), self.sizes)


def make_search_spaces(evaluator: DensityEvaluator, rng: np.random.Generator) -> list[SearchSpace]:
    """Return the spaces that are small enough, of one coordinate for each latent and one for each site."""
    model, dim = evaluator.model, evaluator.model.dim
    sites = {name: size for name, shape in model.site_shapes.items() if (size := math.prod(shape))}
    spaces = [SearchSpace(evaluator, rng, np.ones(dim, int))] if dim <= OPTIONS.max_coordinates else []
    if 1 < len(sites) <= OPTIONS.max_coordinates and len(sites) < dim <= OPTIONS.max_pooled_latents:
        known = [size == 1 or _has_fixed_prior(model, name) for name, size in sites.items()]
        for assumed in (False, True) if None in known else (False,):
            flat = [assumed if fixed is None else fixed for fixed in known]
            spaces.append(SearchSpace(evaluator, rng, np.array(list(sites.values())), flat))
    return spaces


def _has_fixed_prior(model: Density, name: str) -> bool | None:
    """Whether a site's prior involves no other latent, or None if its prior is not known."""
    if not isinstance(model, Model) or not (site := model.sites[name]).is_proper:
        return None
    others = {other.unconstrained for other in model.sites.values() if other is not site}
    return others.isdisjoint(sort_topologically(site.terms))
