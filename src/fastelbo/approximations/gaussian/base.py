"""The base class of the Gaussian variational families."""

import math
import sys
from abc import abstractmethod
from collections.abc import Container, Sequence
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastelbo._native import elbo
from fastelbo._native.arguments import check_points, to_real_array
from fastelbo._native.bounds import estimate_renyi_bound
from fastelbo._native.estimate import Estimate
from fastelbo._native.family_kernels import FamilyKernels
from fastelbo.approximations.base import Approximation, ArraysByName, count_graph_elements, get_site_shapes
from fastelbo.graph.node import Shape
from fastelbo.model import Density, Model
from fastelbo.seeds import Seed

Array = NDArray[np.float64]
Estimator = Literal["entropy", "stl"]

LOG_2PI = math.log(2 * math.pi)
_OPAQUE_DRAW_COST = 1 << 16  # assumed cost of one `from_gradient` call, in nanoseconds; deliberately high


class Family(Approximation):
    """An immutable approximation q, whose draws are a map of standard normals. All but `Flow` are Gaussian.

    A subclass checks its parameters, and passes them to ``__init__`` in the order of its own signature, along
    with its compiled `FamilyKernels`. It implements the same operations in NumPy, for `fastelbo.reference`.

    Attributes
    ----------
    dim : int
        The number of unconstrained coordinates.
    noise_dim : int
        The number of standard normals that make one draw.

    Examples
    --------
    >>> import fastelbo as fe
    >>> q = fe.MeanField([0.0, 1.0], [1.0, 2.0])
    >>> q.sample(5, seed=0).shape, list(q.parameters)
    ((5, 2), ['loc', 'scale'])
    """

    loc: Array
    dim: int
    noise_dim: int
    _kernels: FamilyKernels
    _names: tuple[str, ...]

    def __init__(self, kernels: FamilyKernels, **parameters: Any) -> None:
        vars(self).update(
            parameters,
            dim=kernels.dim,
            noise_dim=kernels.noise_dim,
            _kernels=kernels,
            _names=tuple(parameters),
        )

    @property
    def parameters(self) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        return {name: getattr(self, name) for name in self._names}

    @property
    def mean(self) -> Array:
        """The mean of each coordinate."""
        return self.loc

    @property
    @abstractmethod
    def sd(self) -> Array:
        """The standard deviation of each coordinate."""

    @abstractmethod
    def entropy(self) -> float:
        """Return -E[log q], in nats."""

    def sample(
        self,
        draws: int | None = None,
        *,
        seed: Seed = None,
        noise: ArrayLike | None = None,
        threads: int | None = None,
    ) -> Array:
        """Draw from q. A seed gives the same draws that `elbo` uses with it.

        Parameters
        ----------
        draws : int, optional
        seed, noise, threads
            As for `elbo`.

        Returns
        -------
        ndarray of shape (draws, dim), or (dim,) if neither `draws` nor `noise` is given

        Examples
        --------
        >>> import fastelbo as fe
        >>> fe.MeanField([0.0, 1.0], [1.0, 2.0]).sample(noise=[[1.0, -1.0]])
        array([[ 1., -1.]])
        """
        z, _ = self._kernels.sample(draws, seed, noise, threads)
        return z[0] if draws is None and noise is None else z

    def log_prob(self, z: ArrayLike) -> Array | float:
        """Evaluate log q.

        Parameters
        ----------
        z : array_like, shape (dim,) or (n, dim)
            Finite points.

        Returns
        -------
        float or ndarray of shape (n,)

        Examples
        --------
        >>> import fastelbo as fe
        >>> round(fe.MeanField([0.0], [1.0]).log_prob([0.0]), 6)
        -0.918939
        """
        z = check_points(z, self.dim)
        require_elementwise(np.isfinite(z), z, "z", "finite")
        with np.errstate(over="ignore", invalid="ignore"):
            values = self._log_prob(np.atleast_2d(z))
        values[np.isnan(values)] = -math.inf  # the Mahalanobis distance of z overflowed
        return float(values[0]) if z.ndim == 1 else values

    @abstractmethod
    def _log_prob(self, z: Array) -> Array:
        """Return log q at (n, dim) points."""

    @abstractmethod
    def _transform_noise(self, noise: Array) -> tuple[Array, Array]:
        """Return the draws for (n, noise_dim) noise, and their log q."""

    @abstractmethod
    def _compute_score(self, noise: Array) -> Array:
        """Return the gradient of log q with respect to z, at the draws for `noise`."""

    @abstractmethod
    def _pull_back_to_parameters(self, noise: Array, gradients: Array) -> dict[str, Array]:
        """Turn (n, dim) gradients with respect to the draws into mean gradients of the parameters."""

    @abstractmethod
    def _pull_back_to_noise(self, noise: Array, gradient: Array) -> Array:
        """Turn a (dim,) gradient with respect to a draw into one with respect to its `noise`."""

    @abstractmethod
    def _compute_entropy_gradient(self, noise: Array) -> dict[str, Array]:
        """Return the entropy's gradient, where it is not zero. With no closed form, average over `noise`."""

    def _multiply_covariance(self, vectors: Array) -> Array:
        """Multiply (n, dim) rows by the covariance of a Gaussian q."""
        raise NotImplementedError

    def _bind_model(self, model: Density) -> Density:
        elbo.get_family_kernels(model, self)
        return model

    def _get_params(self, model: Density) -> ArraysByName:
        return dict(model.params) if isinstance(model, Model) else {}

    def _get_noise_dim(self, model: Density) -> int:
        return elbo.get_family_kernels(model, self).noise_dim

    def _get_site_shapes(self, model: Density) -> tuple[dict[str, Shape], Container[str]]:
        return get_site_shapes(model), model.site_shapes

    def _sample_sites(
        self,
        model: Density,
        draw_count: int,
        seed: Seed,
        threads: int | None,
        names: Sequence[str] | None = None,
    ) -> ArraysByName:
        return model._compute_site_values(self.sample(draw_count, seed=seed, threads=threads), seed, names)

    def _sample_with_log_densities(
        self, model: Density, draw_count: int, seed: Seed, threads: int | None
    ) -> tuple[ArraysByName, ArraysByName]:
        z, log_q = self._kernels.sample(draw_count, seed, None, threads)
        log_p, _ = model._target(True, False)(z, gradient=False, threads=threads)
        return model._compute_site_values(z, seed), {"lp": log_p, "log_q": log_q}

    def _compute_log_weights(self, model: Density, draw_count: int, seed: Seed, threads: int | None) -> Array:
        target = model._target(True, False)  # the kernel that a fit has already compiled
        return elbo.compute_log_weights_on_target(target, self, draws=draw_count, seed=seed, threads=threads)

    def _estimate_elbo(self, model: Density, draw_count: int, seed: Seed, threads: int | None) -> Estimate:
        return elbo.estimate_elbo_on_target(
            model._target(True, False), self, gradient=False, draws=draw_count, seed=seed, threads=threads
        )[0]

    def _estimate_bound(
        self,
        model: Density,
        k: int,
        alpha: float,
        gradient: bool,
        arguments: tuple[int | None, Seed, ArrayLike | None],
        threads: int | None,
    ) -> tuple[Estimate, Any]:
        if k > 1 and alpha < 1:
            return estimate_renyi_bound(model, self, k, alpha, gradient, *arguments, threads)
        draws, seed, noise = arguments
        if gradient:
            return elbo.elbo_and_grad(
                model, self, draws=draws, seed=seed, noise=noise, threads=threads, estimator="stl"
            )
        return elbo.elbo(model, self, draws=draws, seed=seed, noise=noise, threads=threads), None

    def _estimate_draw_cost(self, model: Density) -> int:
        if not isinstance(model, Model):
            return _OPAQUE_DRAW_COST + model.dim
        return 4 * model.dim + count_graph_elements([model.graph]) // 4 + 8

    def _to_gaussian(self, model: Density, seed: Seed) -> Family:
        return self

    def _to_arrays(self) -> ArraysByName:
        return self.parameters

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: make a new one to change {name}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.parameters.values())

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())
        return f"{type(self).__name__}({arguments})"


def check_parameter(value: ArrayLike, name: str, shape: tuple[int, ...] | None = None) -> Array:
    """Return a finite, read-only copy of a parameter, which has the given shape or else is a vector."""
    array = to_real_array(value, name).copy()
    if shape is None and array.ndim != 1:
        raise ValueError(f"{name} must have shape (dim,), not {array.shape}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} to match loc, not {array.shape}")
    require_elementwise(np.isfinite(array), array, name, "finite")
    array.setflags(write=False)
    return array


def require_positive(values: Array, name: str) -> None:
    """Raise unless every value is positive, and large enough to have a finite reciprocal."""
    require_elementwise(values >= sys.float_info.min, values, name, "positive (at least 2.3e-308)")


def require_elementwise(is_valid: NDArray[np.bool_], values: Array, name: str, condition: str) -> None:
    """Raise an error that names the first entry for which a condition does not hold."""
    if np.count_nonzero(is_valid) < is_valid.size:
        index = np.argwhere(~is_valid)[0].tolist()
        raise ValueError(f"{name} must be {condition}, but entry {index} is {values[tuple(index)]}")


def compute_gaussian_entropy(dim: int, log_determinant: float) -> float:
    """Return a Gaussian's entropy, from the log determinant of a square root of its covariance."""
    return float(log_determinant) + 0.5 * dim * (1 + LOG_2PI)


def compute_gaussian_log_q(whitened: Array, entropy: float) -> Array:
    """Return the log density of a Gaussian with the given entropy, at (n, dim) whitened points."""
    return 0.5 * (whitened.shape[1] - np.einsum("nd,nd->n", whitened, whitened)) - entropy
