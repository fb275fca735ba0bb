"""The base class of everything that has a log density on unconstrained coordinates."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.sparse import csr_array

from fastelbo._native.arguments import check_points, to_real_array
from fastelbo._native.density import NativeDensity
from fastelbo._native.target import Target
from fastelbo.errors import LimitError, ModelError
from fastelbo.model.hessian import estimate_hessian_product
from fastelbo.seeds import Seed

type Array = NDArray[np.float64]

# One point of this many coordinates takes 8 GB, and a fit holds dozens of such vectors.
MAX_DIM = 10**9
_OPAQUE_GRADIENT_COST = 1 << 14  # between that of a small compiled function and that of a Python one


def check_dim(dim: int) -> None:
    if dim > MAX_DIM:
        raise LimitError(
            f"the model has {dim:,} unconstrained dimensions, and the limit is {MAX_DIM:,}. Check the sizes "
            "of its latents, or let rows share them, as in effect[group]"
        )


def is_invalid_result(values: Array, gradients: Array | None) -> np.ndarray:
    """Flag the values that are NaN or +inf, or are finite while their gradient is not."""
    is_invalid = ~(values < np.inf)
    return (
        is_invalid
        if gradients is None
        else is_invalid | (np.isfinite(values) & ~np.isfinite(gradients).all(axis=1))
    )


class Density(NativeDensity):
    """A log density log p(x, z) on `dim` unconstrained coordinates.

    `Model`, `from_log_density` and `from_gradient` make these. A subclass implements ``_build_target``
    and ``_evaluate_in_numpy``, and may name its coordinates by overriding `site_shapes`, `constrain` and
    `unconstrain`.

    Attributes
    ----------
    up_to_constant : bool
        Whether the density drops constant terms, so that its ELBO is shifted and it has no evidence.
    coords : mapping
        The labels along each named axis, for a model imported from a library that has them.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
    >>> model.dim, model.site_shapes
    (2, {'z': (2,)})
    >>> model.unconstrain(model.constrain([1.0, 2.0]))
    array([1., 2.])
    """

    up_to_constant: bool = False
    coords: Mapping[str, ArrayLike] = frozendict()
    _improper_sites: tuple[str, ...] = ()  # the latents whose priors do not integrate to one
    _jump_sites: tuple[str, ...] = ()  # the latents in which the density is known to jump
    # For the choice of starts, from a density that has no graph to analyse.
    _has_nonlinear_dynamics: bool = False
    _prior_density: Density | None = None

    def __init__(self, dim: int) -> None:
        check_dim(dim)
        super().__init__(dim)

    @property
    def site_shapes(self) -> dict[str, tuple[int, ...]]:
        """The unconstrained shape of each latent site, in the order in which they lie in z."""
        return {"z": (self.dim,)}

    @property
    def site_dims(self) -> dict[str, tuple[str | None, ...]]:
        """Internal: for each axis of a site's value, its name or None. Sites with none may be left out."""
        return {}

    def constrain(self, z: ArrayLike) -> dict[str, Array]:
        """Turn points of shape (dim,) or (n, dim) into values by site name."""
        return {"z": check_points(z, self.dim).copy()}

    def _compute_site_values(
        self, z: Array, seed: Seed, names: Sequence[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Give sites, by default all, at (n, dim) points. Discrete ones are drawn given each point."""
        values = self.constrain(z)
        return values if names is None else {name: values[name] for name in names}

    def unconstrain(self, values: Mapping[str, ArrayLike], default: ArrayLike | None = None) -> Array:
        """Turn values by site name into points. Sites that are left out come from the point `default`."""
        if default is not None and len(values) == 0:
            return check_points(default, self.dim).copy()
        if "z" not in values:
            raise ValueError(f"values must hold this density's only site, 'z', but holds {list(values)}")
        return check_points(values["z"], self.dim).copy()

    def hessian_vector_product(self, z: ArrayLike, v: ArrayLike, *, threads: int | None = None) -> Array:
        """Multiply the Hessian of log p(x, z) in z by `v`, without forming the Hessian.

        The product is exact for a traced model. For `from_gradient`, and for an imported model that runs
        on its library's gradient, it is a central difference of the gradient.

        Parameters
        ----------
        z : array_like, shape (dim,) or (n, dim)
            Points on the unconstrained scale.
        v : array_like, shape (dim,) or (n, dim)
            Vectors, which broadcast against `z`.
        threads : int, optional
            The maximum number of threads. By default, as many as the CPU affinity allows.

        Returns
        -------
        ndarray of shape (dim,) or (n, dim)
            It is zero where the log density is ``-inf``. A NaN raises `ModelError`.

        Examples
        --------
        >>> import fastelbo as fe
        >>> model = fe.from_log_density(lambda z: -(z[0] ** 2) * z[1], dim=2)
        >>> model.hessian_vector_product([1.0, 3.0], [[1.0, 0.0], [1.0, 1.0]])
        array([[-6., -2.],
               [-8., -2.]])
        """
        z, v = check_points(z, self.dim), to_real_array(v, "v")
        if v.ndim not in (1, 2) or v.shape[-1] != self.dim:
            raise ValueError(f"v must have shape ({self.dim},) or (n, {self.dim}), not {v.shape}")
        if z.ndim == v.ndim == 2 and len(z) != len(v) and 1 not in (len(z), len(v)):
            raise ValueError(f"z has {len(z)} rows and v has {len(v)}, which do not broadcast")
        if not np.isfinite(v).all():
            raise ValueError("v must be finite")
        shape = np.broadcast_shapes(z.shape, v.shape)
        values, _ = self.log_density_and_grad(z, threads=threads)  # raises for an invalid point
        z, v = np.broadcast_arrays(*np.atleast_2d(z, v))
        products = self._multiply_hessian(z, v, threads=threads, single=len(z) == 1)
        products[np.broadcast_to(values == -np.inf, len(z))] = 0
        if (is_nan := np.isnan(products).any(axis=1)).any():
            products[is_nan] = self._recover_hessian_product(z[is_nan], v[is_nan])
        if (is_nan := np.isnan(products).any(axis=1)).any():
            raise self._make_non_finite_error("the Hessian-vector product is NaN", z[is_nan][0])
        return products.reshape(shape)

    def _multiply_hessian(
        self, z: Array, v: Array, *, threads: int | None = None, single: bool = False
    ) -> Array:
        """Return the products for (n, dim) `z` and `v`, unchecked: they may hold NaN.

        `single` selects the kernel for one point at a time, as in ``_build_target``.
        """
        return estimate_hessian_product(self._target(True, single), z, v, threads)

    def _recover_hessian_product(self, z: Array, v: Array) -> Array:
        """Recompute products that may be NaN because of overflow. Those that cannot be recovered stay NaN."""
        return np.full(z.shape, np.nan)

    def find_interactions(self) -> csr_array | None:
        """Internal: which coordinates each term of the density reads, as (terms, dim); None if unknown."""
        return None

    @property
    def _gradient_cost(self) -> int:
        """The cost of one gradient in a block of draws, in units of about a nanosecond. It reads no clock."""
        return _OPAQUE_GRADIENT_COST + self.dim

    def _build_target(self, gradient: bool, single: bool) -> Target:
        """Compile the density. ``_target`` keeps the result.

        Without `gradient`, the target may compute values alone. With `single`, it is for one point at a
        time. A caller that needs only one compilation uses ``_target(True, False)`` for everything.
        """
        raise NotImplementedError

    def _evaluate_in_numpy(self, z: Array, gradient: bool) -> tuple[Array, Array | None]:
        """Return the values, and the gradients if asked, at (n, dim) points, for `fastelbo.reference`."""
        raise NotImplementedError

    def _resolve_non_finite(self, z: Array, values: Array, gradients: Array | None) -> None:
        """Correct, in place, the results at (n, dim) points of which some are not finite; or raise."""
        invalid_rows = np.flatnonzero(is_invalid_result(values, gradients))
        # Recovery is slow, so batch sizes double: an error is raised before later points are processed.
        for batch in np.split(invalid_rows, 2 ** np.arange(max(len(invalid_rows) - 1, 0).bit_length())):
            if (rows := batch[np.isfinite(z[batch]).all(axis=1)]).size:
                self._recover_from_overflow(z, values, gradients, rows)
            for row in batch:
                if np.isnan(values[row]):
                    raise self._make_non_finite_error("the log density is NaN", z[row])
                if gradients is not None and values[row] > -np.inf and np.isnan(gradients[row]).any():
                    raise self._make_non_finite_error("the gradient is NaN", z[row])
        if gradients is not None:
            gradients[values == -np.inf] = 0

    def _recover_from_overflow(
        self, z: Array, values: Array, gradients: Array | None, rows: np.ndarray
    ) -> None:
        """Replace the results at `rows` that are invalid because of overflow, where that is detectable."""

    def _with_format_1_coordinates(self) -> Density:
        """Return this density in the coordinates that fits of file format 1 use."""
        return self

    def _warn_of_jumps(self) -> None:
        """Warn if a pathwise gradient is biased."""
        if sites := self._jump_sites:
            warnings.warn(
                f"The gradient is biased: the log density jumps in {', '.join(map(repr, sites))}, and a "
                "pathwise gradient omits jumps. Replace the step with a smooth function such as expit, or "
                "use a discrete latent. The corrected draws of fit, refine and evidence are not affected.",
                RuntimeWarning,
                skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",),
            )

    def _explain_non_finite(self, z: Array) -> str:
        """Describe which part of the density, or of its gradient, is not finite at one point."""
        return ""

    def _make_non_finite_error(self, problem: str, z: Array) -> ModelError:
        point = np.array2string(z, threshold=12, precision=6, separator=", ", max_line_width=200)
        cause = self._explain_non_finite(z) if np.isfinite(z).all() else "z itself is not finite"
        return ModelError(f"{problem} at z = {point}" + (f": {cause}" if cause else ""))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_density, (type(self), self.dim), self.__getstate__()


def _restore_density(cls: type[Density], dim: int) -> Density:
    density = cls.__new__(cls)
    NativeDensity.__init__(density, dim)
    return density
