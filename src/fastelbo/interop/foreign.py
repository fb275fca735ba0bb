"""A density that another library evaluates, with that library's site names."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_points, to_real_array
from fastelbo._native.target import CallbackTarget, Target
from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import ModelError
from fastelbo.formatting import format_table
from fastelbo.graph.node import Shape
from fastelbo.interop.operations import UntranslatedError
from fastelbo.model import Density


class Source(ABC):
    """A model of another library, with its data.

    Attributes
    ----------
    shapes : dict
        The unconstrained shape of each latent site, in the order in which they lie in z.
    value_shapes : dict
        The shape of the value of each latent and deterministic site.
    dims, coords : mapping
        The names of each site's axes, and the labels along each such name.
    improper_sites : tuple of str
        The latents with flat priors.
    """

    library: str
    name: str
    shapes: dict[str, Shape]
    value_shapes: dict[str, Shape]
    dims: Mapping[str, tuple[str | None, ...]] = {}
    coords: Mapping[str, ArrayLike] = {}
    improper_sites: tuple[str, ...] = ()
    up_to_constant = False
    has_nonlinear_dynamics = False

    def make_prior_source(self) -> Source | None:
        """Return a proper approximation of the prior on the same coordinates, if one can be derived."""
        return None

    @abstractmethod
    def evaluate(self, z: Array) -> tuple[Array, Array]:
        """Return the log densities and gradients at (n, dim) points."""

    @abstractmethod
    def constrain(self, z: Array) -> dict[str, Array]:
        """Return the values of the latent and deterministic sites at (n, dim) points."""

    @abstractmethod
    def unconstrain(self, values: dict[str, Array]) -> Array:
        """Return the point at which the latent sites have these values."""

    def explain_non_finite(self, z: Array) -> str:
        """Describe why the density or its gradient is not finite at one point."""
        return f"{self.library} returned that value"

    @property
    def dim(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def split_point(z: Any, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """Split the vector `z`, a NumPy or JAX array, into one array for each of `shapes`."""
    parts, start = {}, 0
    for name, shape in shapes.items():
        parts[name] = z[start : start + math.prod(shape)].reshape(shape)
        start += math.prod(shape)
    return parts


class ForeignDensity(Density):
    """An imported model that runs on its own library's gradient. Its `repr` states the reason.

    Attributes
    ----------
    untranslated : str or None
        The operation that has no translation, or the quantity whose translation differs from the library's.
    """

    def __init__(self, source: Source, cause: UntranslatedError | None = None) -> None:
        super().__init__(source.dim)
        self._source, self.untranslated = source, cause and cause.operation
        self._fallback_reason = cause and cause.reason
        self.up_to_constant, self.coords = source.up_to_constant, source.coords
        self._improper_sites = source.improper_sites
        self._has_nonlinear_dynamics = source.has_nonlinear_dynamics

    @cached_property
    def _prior_density(self) -> Density | None:  # type: ignore[override]
        source = self._source.make_prior_source()
        return None if source is None else ForeignDensity(source)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_prior_density"}

    @property
    def site_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(self._source.shapes)

    @property
    def site_dims(self) -> dict[str, tuple[str | None, ...]]:
        return dict(self._source.dims)

    def constrain(self, z: ArrayLike) -> dict[str, Array]:
        z = check_points(z, self.dim)
        values = self._source.constrain(np.atleast_2d(z))
        return {name: values[name].reshape(z.shape[:-1] + x) for name, x in self._source.value_shapes.items()}

    def unconstrain(self, values: Mapping[str, ArrayLike], default: ArrayLike | None = None) -> Array:
        shapes = self._source.value_shapes
        if unknown := [name for name in values if name not in shapes]:
            raise ModelError(f"the model has no site {unknown[0]!r}; its sites are {list(shapes)}")
        if default is not None and len(values) == 0:
            return check_points(default, self.dim).copy()
        values = {**({} if default is None else self.constrain(default)), **values}
        site_values, batch_shapes = {}, {}
        for name in self._source.shapes:
            if name not in values:
                raise ModelError(f"no value is given for the latent site {name!r}")
            site_values[name] = x = to_real_array(values[name], f"the value of site {name!r}")
            batch_shapes[name] = x.shape[: max(x.ndim - len(shapes[name]), 0)]
            if batch_shapes[name] + shapes[name] != x.shape:
                raise ModelError(f"site {name!r} has shape {shapes[name]}, but its value has {x.shape}")
        if len(set(batch_shapes.values()) - {()}) > 1:
            raise ModelError(f"the sites have different numbers of draws: {batch_shapes}")
        batch_shape = max(batch_shapes.values(), default=())
        site_values = {
            name: np.broadcast_to(x, batch_shape + shapes[name]) for name, x in site_values.items()
        }
        z = np.empty((*batch_shape, self.dim))
        for k in np.ndindex(batch_shape):
            z[k] = self._source.unconstrain({name: x[k] for name, x in site_values.items()})
            for name, part in split_point(z[k], self._source.shapes).items():
                if not np.isfinite(part).all():
                    raise ModelError(f"the value of site {name!r} is not strictly inside its support")
        return z

    def _build_target(self, gradient: bool, single: bool) -> Target:
        return CallbackTarget(self._source.evaluate, self.dim, 1 if single else 8)

    def _evaluate_in_numpy(self, z: Array, gradient: bool) -> tuple[Array, Array | None]:
        values, gradients = self._source.evaluate(z)
        return values, gradients if gradient else None

    def _explain_non_finite(self, z: Array) -> str:
        return self._source.explain_non_finite(z)

    def __repr__(self) -> str:
        source = self._source
        cause = f", since {self._fallback_reason}" if self._fallback_reason else ""
        lines = [
            f"{source.library} model {source.name}, "
            f"with {self.dim:,} unconstrained dimension{'s' * (self.dim != 1)}",
            f"It runs on {source.library}'s own gradient{cause}."
            + " Its density and ELBO are known only up to a constant." * self.up_to_constant,
        ]
        rows = [("site", "kind", "shape")] + [
            (name, "latent" if name in source.shapes else "deterministic", str(shape))
            for name, shape in source.value_shapes.items()
        ]
        return "\n".join([*lines, format_table(rows, align_right=False)])
