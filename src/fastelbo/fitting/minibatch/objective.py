"""What the stochastic optimiser needs of anything that it fits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastelbo._native.stochastic import AdamOptimiser
from fastelbo._native.target import Target
from fastelbo.approximations.guides.kernels import compile_target
from fastelbo.distributions import biject_to
from fastelbo.fitting.minibatch.subsampling import Minibatch
from fastelbo.graph.feeds import make_feed
from fastelbo.graph.flat_layout import compute_slices, concatenate_flat
from fastelbo.graph.node import Input, Node, Op, View
from fastelbo.graph.ops.elementwise import exp, expit, softplus
from fastelbo.graph.ops.reductions import Contract
from fastelbo.graph.ops.views import get_non_unit_axes
from fastelbo.graph.streams import guard_sources
from fastelbo.graph.traversal import sort_topologically, transform_graph
from fastelbo.model.evaluation import evaluate_nodes
from fastelbo.model.sites import Param

# A row's params are updated once an epoch, so their steps are longer.
_ROW_STEP_SCALE = 3.0
_MIN_ORTHOGONAL_ROWS, _MAX_ORTHOGONAL_ROWS = 8, 64


class StochasticObjective:
    """An objective, compiled for one draw on one batch, as a function of a flat point.

    Attributes
    ----------
    family : str
    tolerance : float
        The gain in nats below which the fit has converged.
    bound : (k, alpha) or None
        The Rényi bound that replaces the ELBO.
    is_low_dimensional : bool
        Whether L-BFGS on fixed draws and rows is cheap and reliable enough to do most of the fit.
    has_consistent_gradient : bool
        Whether a step's gradient is the derivative of its value. Sticking the landing omits a term.
    is_whitened : bool
        Whether the frame already takes most of the correlations out of the coordinates.
    period : int
        The steps over which the noise of the batches cancels.
    min_step_scale : float
        The mean step of the least often updated coordinates, in units of the learning rate.
    step_scales, update_fractions : ndarray
        For each coordinate, the relative size of its steps, and the fraction of steps that update it.
    is_param : ndarray of bool
        Whether a coordinate belongs to a `param`, rather than to a Gaussian q.
    is_weight : ndarray of bool
        Whether a coordinate is in a matrix that multiplies something, as a network's weights are.
    is_exponent, is_logarithm : ndarray of bool
        Whether a coordinate is the log of a param; and whether it is so at least where that param is small.
    known_curvature : ndarray
        A curvature that each coordinate is known to have, though a few draws may not show it.
    frame : dict
        Arrays, changed in place, that give a point its meaning. A checkpoint holds them.
    """

    family: str
    tolerance: float
    bound: tuple[int, float] | None = None
    is_whitened = is_low_dimensional = has_consistent_gradient = False
    _surrogate_objective: StochasticObjective | None = None

    def __init__(
        self,
        batch: Minibatch,
        value: Node,
        inputs: Sequence[Node],
        noise: Sequence[Node],
        threads: int | None,
    ) -> None:
        self.batch, self.period = batch, math.ceil(batch.length / batch.size)
        self._sources, self.draws_noise = batch.sources, any(x.size for x in noise)
        self.frame: dict[str, np.ndarray] = {}
        self.work = batch.shards * sum(node.size for node in sort_topologically([value]))
        shared, local = ([x for x in inputs if (x in batch.local) == own] for own in (False, True))
        self.inputs = shared + local
        shards = [_compile_shard(batch, value, self.inputs, noise) for _ in range(batch.shards)]
        widths = [x.size // batch.length for x in local]
        self.optimiser = AdamOptimiser(
            shards,
            sum(x.size for x in shared),
            widths,
            list(batch.data.values()),
            batch.length,
            batch.shard_size,
            threads,
        )
        self.min_step_scale = min(_ROW_STEP_SCALE * batch.size / batch.length, 1) if local else 1
        fan_in = _compute_fan_in(value)
        self.step_scales = self.pack(
            {x: _ROW_STEP_SCALE if x in local else fan_in.get(x, 1) ** -0.5 for x in inputs}
        )
        self.is_weight = self.pack({x: x in fan_in and x.ndim > 1 for x in inputs}) > 0
        self.is_exponent = self._find_arguments(value, [exp])
        self.is_logarithm = self._find_arguments(value, [exp, expit, softplus])
        self.known_curvature = self.pack({})
        self.is_param = self.pack({}) > 0
        self._noise_sizes = [batch.local.get(x, x).size for x in noise]
        self._sign_masks: dict[int, np.ndarray] = {}
        self.update_fractions = self.pack(
            {x: batch.size / batch.length if x in local else 1.0 for x in inputs}
        )

    @property
    def surrogate_objective(self) -> StochasticObjective:
        """The objective for L-BFGS on fixed draws. It differs at most in its gradient estimator."""
        return self._surrogate_objective or self

    @property
    def gradients_per_step(self) -> int:
        return self.bound[0] if self.bound else 1

    @property
    def min_flip_count(self) -> int:
        """The fewest sign patterns that make small sites' noise orthogonal to all other noise."""
        if not self.is_low_dimensional or self.bound:
            return 2
        # A param for each pair of elements, as in a Cholesky factor, needs all of them to be orthogonal.
        shared_count = sum(x.size for x in self.inputs if x not in self.batch.local)
        pair_count = 2 * shared_count // max(sum(self._noise_sizes), 1)
        _, row_count = self._assign_hadamard_rows(
            min(max(pair_count, _MIN_ORTHOGONAL_ROWS), _MAX_ORTHOGONAL_ROWS)
        )
        return 2 << max(row_count - 1, 0).bit_length()

    def get_sign_masks(self, flip_count: int) -> np.ndarray:
        """Return each noise element's odd row of a Hadamard matrix of order `flip_count`."""
        if flip_count not in self._sign_masks:
            rows, _ = self._assign_hadamard_rows(max(flip_count // 2, 1))
            self._sign_masks[flip_count] = (2 * rows + 1).astype(np.uint8)
        return self._sign_masks[flip_count]

    def _assign_hadamard_rows(self, row_count: int) -> tuple[np.ndarray, int]:
        """Give each noise element a row, and count the rows that are needed.

        Elements that share a row are perfectly correlated, so a param that links them would overfit. The
        smallest sites, on which the others most often depend, therefore get rows of their own.
        """
        sizes = self._noise_sizes
        rows, reserved_count, needed_count = [np.zeros(0, int)] * len(sizes), 0, 0
        for position, index in enumerate(np.argsort(sizes, kind="stable"), 1):
            rows[index] = reserved_count + np.arange(sizes[index]) % (row_count - reserved_count)
            fits = reserved_count + sizes[index] + (position < len(sizes)) <= row_count
            reserved_count += fits * sizes[index]
            needed_count = reserved_count + (not fits)
        return np.concatenate([np.zeros(0, int), *rows]), needed_count

    def _find_arguments(self, value: Node, ops: Sequence[Op]) -> np.ndarray:
        """Return which coordinates are direct arguments of any of `ops`."""
        masks: dict[Node, Any] = {}
        for node in sort_topologically([value]):
            if node.op in ops and isinstance((x := _strip_views(node.inputs[0])).op, Input):
                numbers = np.arange(x.size, dtype=float).reshape(1, *x.shape)
                (indices,) = evaluate_nodes(node.inputs, {x: numbers}, 1)
                masks.setdefault(x, np.zeros(x.shape, bool)).flat[indices.astype(int).ravel()] = True
        masks |= {x: masks[own].any() for x, own in self.batch.local.items() if own in masks}
        return self.pack(masks) > 0

    def run(self, key: int, first: int, steps: int, *, moving: bool, averaging: bool = False) -> float:
        """Take some steps, and give the sum of their values."""
        with guard_sources(self._sources):
            return self.optimiser.run(key, first, steps, moving=moving, averaging=averaging)

    def measure(self, key: int, first: int, steps: int, *, flips: int, two_point: bool) -> float:
        """Add some steps' gradients to `optimiser.gradient_sum`, and give the sum of their values."""
        with guard_sources(self._sources):
            return self.optimiser.measure(key, first, steps, flips=flips, two_point=two_point)

    def pack(self, values: Mapping[Node, Any]) -> np.ndarray:
        """Make a point from the inputs' values. Those that are left out are zero."""
        tables = (self.batch.to_table(x, np.broadcast_to(values.get(x, 0.0), x.shape)) for x in self.inputs)
        return concatenate_flat(list(tables))

    def unpack(self, point: np.ndarray) -> dict[Node, np.ndarray]:
        slices = compute_slices({x: x.shape for x in self.inputs})
        return {x: self.batch.from_table(x, point[key]) for x, key in slices.items()}

    def make_point(self, params: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the point of an objective of params alone. Omitted ones have their initial values."""
        raise NotImplementedError

    def update_frame(self, point: np.ndarray) -> np.ndarray:
        """Adapt `frame` to a point that has been accepted, and give that point in the new frame."""
        return point

    def build_result(self, point: np.ndarray) -> tuple[Any, dict[str, np.ndarray]]:
        """Give q and the params at a point."""
        raise NotImplementedError

    def explain_non_finite(self, point: np.ndarray, rng: np.random.Generator) -> str:
        """Name the site that is not finite at draws around `point`, or give an empty string."""
        raise NotImplementedError


def _compile_shard(
    batch: Minibatch, value: Node, inputs: Sequence[Node], noise: Sequence[Node]
) -> tuple[Target, list[np.ndarray]]:
    """Give a kernel, and the arrays of its own from which it reads its rows of the data."""
    arrays = {x: np.zeros(x.shape, data.dtype) for x, data in batch.data.items()}
    (value,) = transform_graph([value], replacements={x: make_feed(array) for x, array in arrays.items()})
    inputs, noise = ([batch.local.get(x, x) for x in nodes] for nodes in (inputs, noise))
    return compile_target(inputs, noise, value, gradient=True, single=True), list(arrays.values())


def _compute_fan_in(value: Node) -> dict[Node, int]:
    """For inputs that are weights in a product: how many of their entries add up in each output."""
    found = {}
    for node in sort_topologically([value]):
        if isinstance(node.op, Contract):
            for x in node.inputs:
                summed = math.prod(
                    x.shape[axis] for axis in get_non_unit_axes(x.shape) if node.shape[axis] == 1
                )
                found[_strip_views(x)] = summed
    return found


def _strip_views(x: Node) -> Node:
    return _strip_views(x.inputs[0]) if isinstance(x.op, View) else x


def constrain_params(
    params: Mapping[str, Param], inputs: Mapping[str, Node], values: Mapping[Node, np.ndarray]
) -> dict[str, np.ndarray]:
    """Give the params by name, from the values of their unconstrained inputs."""
    result = {name: param.value for name, param in params.items()}
    for name, x in inputs.items():
        # Far enough out, a value would round to the edge of its constraint, where the inverse is infinite.
        bijection, free = biject_to(params[name].constraint), values[x]
        for limit in np.inf, 700.0, 30.0:
            result[name] = np.asarray(bijection(np.clip(free, -limit, limit)))
            if np.isfinite(bijection.inv(result[name])).all():
                break
    return result


def unconstrain_params(
    params: Mapping[str, Param], inputs: Mapping[str, Node], values: Mapping[str, np.ndarray]
) -> dict[Node, np.ndarray]:
    """Invert `constrain_params`. Params that `values` omits have their initial values."""
    return {
        x: np.asarray(biject_to(params[name].constraint).inv(values.get(name, params[name].value)))
        for name, x in inputs.items()
    }
