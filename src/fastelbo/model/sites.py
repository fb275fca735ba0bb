"""The sites that a trace of a model function records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fastelbo.distributions import Distribution, ExpandedDistribution, Independent, MaskedDistribution
from fastelbo.distributions.constraints import Constraint
from fastelbo.formatting import format_table
from fastelbo.graph.node import Node, Shape

# A "discrete" site is unobserved, and so has a placeholder as its value but no coordinates in z.
type Kind = Literal["latent", "discrete", "observed", "factor", "deterministic"]


@dataclass(frozen=True)
class Plate:
    """An axis of conditionally independent terms. `dim` counts back from the end of the batch shape."""

    name: str
    size: int
    dim: int
    subsample_size: int | None = None


@dataclass(frozen=True, eq=False)
class Param:
    """One name given to `param`, with its value, and that value on the unconstrained scale."""

    name: str
    value: np.ndarray
    unconstrained: np.ndarray
    constraint: Constraint


@dataclass(frozen=True, eq=False)
class Site:
    """One call of `sample`, `factor` or `deterministic`.

    Attributes
    ----------
    value : Node
        On the constrained scale. Masked observations may be NaN.
    plates : tuple of Plate
        Those that enclose the call, outermost first.
    distribution : Distribution or None
        Expanded to the site's shape, with Tracers for parameters that depend on latents.
        A deterministic site has one only if it stands for a latent with a point mass.
    log_prob : Node or None
        One term for each element of the batch, zero where masked. A deterministic site has none.
    unconstrained, log_jacobian, inverse
        For a latent site: its part of z, the log Jacobian terms of the map from there to `value`,
        and the inverse of that map.
    rows : ndarray of bool, or None
        For imputed observations: which elements of the distribution's batch the site holds.
    density_error : str or None
        Why the site can be simulated but has no valid density, if that is so.
    """

    name: str
    kind: Kind
    value: Node
    plates: tuple[Plate, ...] = ()
    distribution: Distribution | None = None
    log_prob: Node | None = None
    unconstrained: Node | None = None
    log_jacobian: Node | None = None
    inverse: Callable[[Any], Any] | None = None
    rows: np.ndarray | None = None
    density_error: str | None = None

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def base_distribution(self) -> Distribution | None:
        """`distribution` without the wrappers that expand it, mask it or reinterpret its axes."""
        fn = self.distribution
        while isinstance(fn, ExpandedDistribution | Independent | MaskedDistribution):
            fn = fn.base_dist
        return fn

    @property
    def unmasked_size(self) -> int | None:
        """How many elements of the value are not masked, or None if a mask is traced or streamed."""
        fn, is_unmasked = self.distribution, np.array(True)
        while isinstance(fn, ExpandedDistribution | Independent | MaskedDistribution):
            if isinstance(fn, MaskedDistribution):
                if not isinstance(mask := fn.mask_array, np.ndarray | np.generic):
                    return None
                is_unmasked = is_unmasked & np.reshape(mask, mask.shape + (1,) * len(fn.event_shape))
            fn = fn.base_dist
        return int(is_unmasked.sum()) * (self.value.size // max(is_unmasked.size, 1))

    @property
    def dims(self) -> tuple[str | None, ...]:
        """For each axis of the value, the name of its plate, or None."""
        end = self.value.ndim if self.log_prob is None else self.log_prob.ndim
        names = {(end + plate.dim, plate.size): plate.name for plate in self.plates}
        return tuple(names.get(axis) for axis in enumerate(self.shape))

    @property
    def is_proper(self) -> bool:
        """Whether the site's density is known to integrate to one."""
        return self.kind != "factor" and (self.distribution is None or self.distribution.is_proper)

    @property
    def terms(self) -> list[Node]:
        """The arrays whose elements this site adds to the log density."""
        return [term for term in (self.log_prob, self.log_jacobian) if term is not None]


def describe_first_row(mask: np.ndarray | np.bool_) -> str:
    """Describe the index of the first true element, as " at row 3"; nothing for a scalar."""
    index = tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
    return f" at row {index[0] if len(index) == 1 else index}" if index else ""


def _format_site_row(site: Site) -> list[str]:
    fn = site.base_distribution
    axes = [f"{name}={n}" if name else str(n) for name, n in zip(site.dims, site.shape, strict=True)]
    shape = f"({', '.join(axes)})" if any(site.dims) else str(site.shape)
    cells = [site.name, site.kind, shape, *((type(fn).__name__, str(fn.support)) if fn else ("", ""))]
    return [cell if cell.isprintable() else repr(cell) for cell in cells]


def format_site_table(sites: Sequence[Site]) -> str:
    """Format the sites' names, kinds, shapes, distributions and supports as text."""
    rows = [["site", "kind", "shape", "distribution", "support"], *map(_format_site_row, sites)]
    return format_table(rows, align_right=False)
