"""The Monte Carlo error of each latent's SD on the constrained scale, where tails can be heavy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastelbo.approximations.gaussian.base import Array
from fastelbo.estimators.pareto import smooth_log_weights
from fastelbo.graph.flat_layout import join_points
from fastelbo.model import Density

_BLOCK_ELEMENTS = 1 << 22


class SdUncertainty(NamedTuple):
    """One element's site, the relative standard error of its SD, and whether its tail allows an SD."""

    site: str
    error: float
    has_variance: bool


def find_uncertain_sd(model: Density, z: Array, max_relative_error: float) -> SdUncertainty | None:
    """Find the element whose variance differs most between the chains, if its SD is imprecise.

    `z` has shape (draws, chains, dim).
    """
    names, (draws, chains, dim) = list(model.site_shapes), z.shape
    width = max(_BLOCK_ELEMENTS // (draws * dim), 1)

    def iterate_blocks() -> Iterator[Array]:
        """Yield the latents' concatenated values, for a few chains at a time."""
        for start in range(0, chains, width):
            points = z[:, start : start + width].reshape(-1, dim)
            values = join_points(list(model._compute_site_values(points, None, names).values()), len(points))
            yield values.reshape(draws, -1, values.shape[1])

    with np.errstate(all="ignore"):
        means, variances = np.concatenate([(x.mean(axis=0), x.var(axis=0)) for x in iterate_blocks()], axis=1)
        centre = means.mean(axis=0)
        variances += (means - centre) ** 2
        fractions = np.where((variances == 0).all(axis=0), 0, variances / variances.sum(axis=0))
        # An SD has half the relative error of its variance. Overflow counts as the maximum, 0.5.
        errors = np.nan_to_num(0.5 * np.sqrt(chains) * fractions.std(axis=0, ddof=1), nan=0.5)
        if errors[worst_index := int(errors.argmax())] <= max_relative_error:
            return None
        offsets = np.concatenate(
            [(x[..., worst_index] - centre[worst_index]).ravel() for x in iterate_blocks()]
        )
        log_squares = 2 * np.log(np.abs(offsets))
    has_variance = bool((log_squares < np.inf).all() and smooth_log_weights(log_squares).khat < 1)
    ends = np.cumsum([x.size for x in model._compute_site_values(z[0, :1], None, names).values()])
    return SdUncertainty(
        names[np.searchsorted(ends, worst_index, side="right")], float(errors[worst_index]), has_variance
    )
