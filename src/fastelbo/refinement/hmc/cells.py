"""A partition of the latent space into one cell for each mode, so that no mass is counted twice."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array

# With Gaussian tails, the cell of a wide mode would include the tails of a narrow one.
_DEGREES_OF_FREEDOM = 4.0


@dataclass(eq=False)
class Cell:
    """The points where component `index` of a mixture of Student's t densities is the largest."""

    gaussians: Sequence[Family]
    index: int
    has_been_left: bool = False  # by a chain, after which every transition is checked

    def contains(self, z: Array) -> np.ndarray:
        """Test each of the (n, dim) points."""
        scores = []
        for q in self.gaussians:
            log_peak = q._log_prob(q.mean[None])
            squares = np.maximum(2 * (log_peak - q._log_prob(z)), 0)
            scores.append(
                log_peak - (_DEGREES_OF_FREEDOM + q.dim) / 2 * np.log1p(squares / _DEGREES_OF_FREEDOM)
            )
        return np.argmax(scores, axis=0) == self.index


def make_cells(gaussians: Sequence[Family]) -> list[Cell | None]:
    """Return a cell for each Gaussian. A single one has no restriction."""
    return [Cell(gaussians, index) if len(gaussians) > 1 else None for index in range(len(gaussians))]
