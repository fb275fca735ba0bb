"""The public `Flow` family."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.flow import FlowKernels, FlowWhitening
from fastelbo.approximations.base import ArraysByName
from fastelbo.approximations.flow.affine_map import AffineMap, Gaussian
from fastelbo.approximations.flow.triangular_map import (
    FEATURE_COUNT,
    MAX_ABS_LOG,
    PARAMETER_NAMES,
    WEIGHT_COUNT,
    TriangularMap,
)
from fastelbo.approximations.gaussian import FullRank, LowRank, MeanField, SparsePrecision
from fastelbo.approximations.gaussian.base import Array, Family, check_parameter, require_elementwise
from fastelbo.model import Density
from fastelbo.seeds import Seed

_GAUSSIAN_PREFIX = "gaussian_"
_MOMENT_DRAWS = 1 << 14
_MOMENT_BATCH_ELEMENTS = 1 << 20


class Flow(Family):
    """A Gaussian whose standard normal noise first passes through a nonlinear triangular map.

    Each coordinate of the noise gets a skew and tail weights, and a location and a scale that depend on a
    few earlier coordinates, its parents. ``fit(model, family="flow")`` chooses the parents and every
    parameter. The parameters default to zero, which gives `gaussian` itself.

    Parameters
    ----------
    gaussian : MeanField, FullRank, LowRank or SparsePrecision
    order : array_like of int, shape (dim,), optional
        A permutation in which every coordinate follows its parents. The default is 0, 1, 2, ...
    parents : array_like of int, shape (dim, max_parents), optional
        Each row is padded at its end with -1. `gaussian`, `order` and `parents` are fixed, so gradients are
        for the five other parameters alone.
    shift, log_scale : array_like, shape (dim,), optional
        The last, affine step of the map.
    log_slopes : array_like, shape (dim, 4), optional
        The log slopes of each coordinate's spline: below -2, from -2 to 0, from 0 to 2, and above 2.
    biases : array_like, shape (dim, 3), optional
        The constant terms of the location, the log scale, and the location in units of the scale.
    weights : array_like, shape (dim, max_parents, 9), optional
        Each parent's coefficients in those three: four, four and one.

    Examples
    --------
    Neal's funnel, in which the log scale of z[1] is about z[0] / 2:

    >>> import fastelbo as fe
    >>> weights = np.zeros((2, 1, 9))
    >>> weights[1, 0, 4] = 0.5
    >>> q = fe.Flow(fe.MeanField([0, 0], [1, 1]), parents=[[-1], [0]], weights=weights)
    >>> q.sample(noise=[[-2.0, 1.0], [2.0, 1.0]]).round(1)
    array([[-2. ,  0.4],
           [ 2. ,  2.7]])
    """

    gaussian: Gaussian
    order: np.ndarray
    parents: np.ndarray
    shift: Array
    log_scale: Array
    log_slopes: Array
    biases: Array
    weights: Array
    _affine: AffineMap
    _map: TriangularMap
    _whitening: FlowWhitening
    _log_peak: float  # log q = _log_peak - |noise|^2 / 2 - the log Jacobian of _whitening

    def __init__(
        self,
        gaussian: Gaussian,
        order: ArrayLike | None = None,
        parents: ArrayLike | None = None,
        shift: ArrayLike | None = None,
        log_scale: ArrayLike | None = None,
        log_slopes: ArrayLike | None = None,
        biases: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> None:
        if not isinstance(gaussian, MeanField | FullRank | LowRank | SparsePrecision):
            raise TypeError(f"gaussian must be a Gaussian family, not a {type(gaussian).__name__}")
        if not (dim := gaussian.dim):
            raise ValueError("gaussian must have at least one coordinate")
        order, parents = _check_graph(order, parents, dim)
        shapes = (dim,), (dim,), (dim, FEATURE_COUNT), (dim, 3), (*parents.shape, WEIGHT_COUNT)
        values = shift, log_scale, log_slopes, biases, weights
        arrays = {
            name: check_parameter(np.zeros(shape) if value is None else value, name, shape)
            for name, value, shape in zip(PARAMETER_NAMES, values, shapes, strict=True)
        }
        for name in ("log_scale", "log_slopes"):
            is_valid = np.abs(arrays[name]) <= MAX_ABS_LOG
            require_elementwise(is_valid, arrays[name], name, f"at most {MAX_ABS_LOG:g} in magnitude")
        self._initialise(gaussian, AffineMap(gaussian), TriangularMap(order, parents, **arrays))

    def _initialise(self, gaussian: Gaussian, affine: AffineMap, triangular: TriangularMap) -> None:
        whitening = FlowWhitening(affine.whitening, triangular)
        log_peak = affine.log_peak - float(triangular.log_scale.sum())
        vars(self).update(
            loc=gaussian.loc, _affine=affine, _map=triangular, _whitening=whitening, _log_peak=log_peak
        )
        triangle = affine.structure.starts, affine.structure.columns, affine.values
        super().__init__(
            FlowKernels(whitening, affine.inverse_rotation, *triangle, log_peak),
            gaussian=gaussian,
            **{name: getattr(triangular, name) for name in ("order", "parents", *PARAMETER_NAMES)},
        )

    def _with_parameters(self, arrays: ArraysByName) -> Flow:
        """Return a flow with the same Gaussian and graph. It does not validate `arrays`."""
        flow = Flow.__new__(Flow)
        flow._initialise(self.gaussian, self._affine, TriangularMap(self.order, self.parents, **arrays))
        return flow

    @property
    def mean(self) -> Array:
        """The mean of each coordinate, from 16,384 fixed draws."""
        return self._moments[0]

    @property
    def sd(self) -> Array:
        """The standard deviation of each coordinate, from 16,384 fixed draws."""
        return self._moments[1]

    def entropy(self) -> float:
        """Return -E[log q], in nats, from 16,384 fixed draws."""
        return self._moments[2]

    @cached_property
    def _moments(self) -> tuple[Array, Array, float]:
        """Antithetic draws estimate the differences from `gaussian`, which is a control variate."""
        rng, pair_count = np.random.default_rng(0), max(1, _MOMENT_BATCH_ELEMENTS // (2 * self.dim))
        total, squares, gaussian_squares = np.zeros((3, self.dim))
        log_jacobian, count = 0.0, 0
        while count < _MOMENT_DRAWS:
            half = rng.standard_normal((min(pair_count, (_MOMENT_DRAWS - count) // 2), self.dim))
            z, log_jacobians, _ = self._whitening.transform(np.concatenate([half, -half]))
            offsets, gaussian_offsets = z - self.loc, self._affine.whitening(half) - self.loc
            total += offsets.sum(axis=0)
            squares += np.einsum("nd,nd->d", offsets, offsets)
            gaussian_squares += 2 * np.einsum("nd,nd->d", gaussian_offsets, gaussian_offsets)
            log_jacobian, count = log_jacobian + log_jacobians.sum(), count + len(z)
        mean = self.loc + total / count
        ratios = np.divide(
            squares - total**2 / count, gaussian_squares, out=np.ones(self.dim), where=gaussian_squares > 0
        )
        sd = self.gaussian.sd * np.sqrt(np.maximum(ratios, 0))
        mean.setflags(write=False)
        sd.setflags(write=False)
        return mean, sd, float(0.5 * self.dim - self._log_peak + log_jacobian / count)

    def _invert(self, z: Array) -> tuple[Array, Array]:
        """Return the noise of (n, dim) points, and the log Jacobian of `_whitening` there."""
        return self._map.invert(self._affine.invert(z))

    def _compute_log_q(self, noise: Array, log_jacobian: Array) -> Array:
        return self._log_peak - 0.5 * np.sum(noise**2, axis=1) - log_jacobian

    def _log_prob(self, z: Array) -> Array:
        with np.errstate(all="ignore"):
            return self._compute_log_q(*self._invert(z))

    def _transform_noise(self, noise: Array) -> tuple[Array, Array]:
        state = self._map.apply(noise)
        z = self._affine.apply(self.shift + np.exp(self.log_scale) * state.y)
        return z, self._compute_log_q(noise, state.log_jacobian)

    def _compute_score(self, noise: Array) -> Array:
        return self._affine.push_forward(self._map.compute_score(self._map.apply(noise)))

    def _pull_back_to_parameters(self, noise: Array, gradients: Array) -> dict[str, Array]:
        return self._map.pull_back(self._map.apply(noise), self._affine.pull_back(gradients))[1]

    def _pull_back_to_noise(self, noise: Array, gradient: Array) -> Array:
        whitened = self._affine.pull_back(gradient[None])
        return self._map.pull_back(self._map.apply(noise[None]), whitened)[0][0]

    def _compute_entropy_gradient(self, noise: Array) -> dict[str, Array]:
        return self._map.pull_back(self._map.apply(noise), np.zeros_like(noise), jacobian_weight=1)[1]

    def _to_gaussian(self, model: Density, seed: Seed) -> Family:
        return self.gaussian

    def _to_arrays(self) -> ArraysByName:
        arrays = self.parameters
        return {_GAUSSIAN_PREFIX + name: x for name, x in arrays.pop("gaussian").parameters.items()} | arrays

    @classmethod
    def _from_arrays(cls, **arrays: np.ndarray) -> Flow:
        """Invert `_to_arrays`. The names of the Gaussian's parameters determine its family."""
        names = [name for name in arrays if name.startswith(_GAUSSIAN_PREFIX)]
        parameters = {name.removeprefix(_GAUSSIAN_PREFIX): arrays.pop(name) for name in names}
        families = {"values": SparsePrecision, "factor": LowRank, "scale_tril": FullRank}
        family = next((family for name, family in families.items() if name in parameters), MeanField)
        return cls(family(**parameters), **arrays)


def _check_graph(
    order: ArrayLike | None, parents: ArrayLike | None, dim: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return read-only copies of `order` and `parents`, which the kernels index with unchecked."""
    order = np.arange(dim) if order is None else np.asarray(order)
    parents = np.empty((dim, 0), np.intp) if parents is None else np.asarray(parents)
    if order.dtype.kind not in "iu" or order.shape != (dim,) or np.any(np.sort(order) != np.arange(dim)):
        raise ValueError(f"order must be a permutation of the integers 0 to {dim - 1}")
    if parents.dtype.kind not in "iu" or parents.ndim != 2 or len(parents) != dim:
        raise ValueError(
            f"parents must be integers of shape ({dim}, max_parents), not {parents.dtype} of {parents.shape}"
        )
    require_elementwise((parents >= -1) & (parents < dim), parents, "parents", f"from -1 to {dim - 1}")
    order, parents = order.astype(np.intp), parents.astype(np.intp)
    positions, is_padding = np.argsort(order), parents < 0
    is_valid = is_padding == np.logical_or.accumulate(is_padding, axis=1)
    require_elementwise(is_valid, parents, "parents", "padded with -1 only at the end of a row")
    is_valid = is_padding | (positions[parents] < positions[:, None])
    require_elementwise(is_valid, parents, "parents", "earlier in order than their child")
    order.setflags(write=False)
    parents.setflags(write=False)
    return order, parents
