"""Rewrites a sum over all rows into an unbiased estimate of it from a few."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fastelbo.approximations.guides.objective import sum_terms
from fastelbo.approximations.guides.rows import RowSplit, split_rows
from fastelbo.errors import ModelError
from fastelbo.graph.feeds import make_feed
from fastelbo.graph.node import Node, constant, get_broadcast_shape, placeholder
from fastelbo.graph.ops.reductions import Contract
from fastelbo.graph.ops.views import move_axis, reshape
from fastelbo.graph.rewrites.terms import split_terms
from fastelbo.graph.row_analysis import find_row_dependencies, replace_rows
from fastelbo.graph.streams import Source, find_sources, get_backing_array
from fastelbo.graph.streams.staging import stage_array
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model.sites import Plate, Site
lazy from fastelbo.compiler.matrix_products import is_matrix_product

# Each shard reads all of a network's weights and writes a whole gradient, so a small shard is inefficient.
_MIN_SHARD_ROWS = 48
_MIN_SHARD_MULTIPLICATIONS = 1 << 19  # multiplications in the value


@dataclass
class Minibatch:
    """A batch of `size` of `length` rows, in equal `shards`. `value` estimates the sum from one shard.

    `local` maps each input that has an entry for each row to the one that holds the shard's, rows first.
    `data` maps each feed that holds the shard's rows of some data to all those data, as a matrix.
    """

    value: Node
    length: int = 1
    size: int = 1
    shards: int = 1
    split: RowSplit | None = None
    local: dict[Node, Node] = field(default_factory=dict)
    data: dict[Node, np.ndarray] = field(default_factory=dict)
    axes: dict[Node, int] = field(default_factory=dict)  # of each local input's rows

    @property
    def sources(self) -> list[Source]:
        """The memory maps that it reads."""
        return find_sources([self.value, *(term for term, _ in (self.split.terms if self.split else ()))])

    @property
    def shard_size(self) -> int:
        return self.size // self.shards

    def add_local(self, name: str, like: Node, extra_axes: tuple[int, ...] = ()) -> Node:
        """Make one more local input, with another's shape and rows, and perhaps further axes."""
        x = placeholder(name, like.shape + extra_axes)
        self.local[x], self.axes[x] = placeholder(name, self.local[like].shape + extra_axes), self.axes[like]
        return x

    def to_table(self, x: Node, value: np.ndarray) -> np.ndarray:
        """Flatten an input's value, with its rows first if it is local."""
        return (np.moveaxis(value, self.axes[x], 0) if x in self.local else value).ravel()

    def from_table(self, x: Node, table: np.ndarray) -> np.ndarray:
        if x in self.local:
            return np.moveaxis(table.reshape(self.length, *self.local[x].shape[1:]), 0, self.axes[x])
        return table.reshape(x.shape)


def list_subsampled_plates(sites: Sequence[Site]) -> list[Plate]:
    """List the plates whose `subsample_size` leaves some rows out, longest first."""
    plates = {
        (x.name, x.size): x for site in sites for x in site.plates if (x.subsample_size or x.size) < x.size
    }
    return sorted(plates.values(), key=lambda plate: -plate.size)


def _expand_summed_site(site: Site) -> list[Site]:
    """Turn a site whose log density is one number into sites that hold what was summed to make it."""
    if site.plates or site.log_prob is None or site.log_prob.size > 1:
        return [site]
    parts = (part for term in site.terms for part in split_terms(term))
    return [replace(site, log_prob=part.factor * part.array, log_jacobian=None) for part in parts]


def _select_subsampled_axis(sites: Sequence[Site]) -> Plate | int:
    """The longest plate that holds observations. Without one, their longest axis."""
    observed = [site for site in sites if site.kind in ("observed", "factor", "discrete") and site.log_prob]
    plates = [plate for site in observed for plate in site.plates]
    if plates:
        return max(plates, key=lambda plate: plate.size)
    length = max((n for site in observed if site.log_prob for n in site.log_prob.shape), default=0)
    if length < 2:
        raise ModelError("no observation or factor is a sum over rows")
    return length


def subsample_sites(sites: Sequence[Site], batch_size: int | None) -> Minibatch:
    """Give the sum of the sites' terms on a batch, or on all rows if no smaller batch is asked for.

    Only one plate is subsampled. Any other is read whole, which is slower but still unbiased.
    """
    plates = list_subsampled_plates(sites)
    try:
        if plates or batch_size:
            expanded = [part for site in sites for part in _expand_summed_site(site)]
            rows = plates[0] if plates else _select_subsampled_axis(expanded)
            size = batch_size or plates[0].subsample_size
            if size and size < (rows if isinstance(rows, int) else rows.size):
                return _build_minibatch(split_rows(expanded, rows), size)
    except ModelError as error:
        raise ModelError(f"the model cannot be fitted by minibatches: {error}") from None
    return Minibatch(sum_terms([term for site in sites for term in site.terms]))


def _make_batch_inputs(split: RowSplit, size: int) -> dict[Node, Node]:
    return {
        x: placeholder(getattr(x.op, "name", ""), (size, *x.shape[:axis], *x.shape[axis + 1 :]))
        for x, axis in split.local.items()
    }


def _count_shards(split: RowSplit, size: int) -> int:
    """Halve a batch while each shard's matrix products justify a thread, independently of the core count."""
    products = (node for node, _ in find_row_dependencies(split.terms) if is_matrix_product(node))
    work = (
        sum(math.prod(get_broadcast_shape(*(x.shape for x in node.inputs))) for node in products)
        / split.length
    )
    min_rows = max(_MIN_SHARD_ROWS, _MIN_SHARD_MULTIPLICATIONS / work) if work else math.inf
    return max(n for n in (1, 2, 4, 8) if n == 1 or (size % n == 0 and size / n >= min_rows))


def _build_minibatch(split: RowSplit, batch_size: int) -> Minibatch:
    shards = _count_shards(split, batch_size)
    size = batch_size // shards
    local, matrices = _make_batch_inputs(split, size), {}
    feeds: dict[tuple, Node] = {}
    nodes = sort_topologically(term for term, _ in split.terms)
    factors = {x for node in nodes if isinstance(node.op, Contract) for x in node.inputs}

    def supply_rows(node: Node, axis: int) -> Node:
        if node in local:
            return move_axis(local[node], 0, axis)
        data = get_backing_array(node)
        rows = np.moveaxis(data, axis, 0)
        matrix = rows.reshape(split.length, math.prod(rows.shape[1:]))
        # A masked row may hold NaN, which its zero adjoint would not keep out of a product's gradient.
        if node in factors and not np.isfinite(matrix.sum()):
            matrix = stage_array(matrix, np.nan_to_num) if find_sources([node]) else np.nan_to_num(matrix)
        strides = matrix.strides[: 1 + (matrix.shape[1] > 1)]
        key = matrix.ctypes.data, matrix.shape, strides  # several nodes may view one array
        if key not in feeds:
            feeds[key] = make_feed(np.zeros((size, matrix.shape[1]), matrix.dtype))
            matrices[feeds[key]] = matrix
        return move_axis(reshape(feeds[key], (size, *rows.shape[1:])), 0, axis)

    value = split.length / size * sum_terms(replace_rows(split.terms, size, supply_rows))
    value += sum_terms(split.others)
    return Minibatch(value, split.length, batch_size, shards, split, local, matrices, dict(split.local))


def restrict_to_rows(split: RowSplit, rows: np.ndarray) -> tuple[Node, dict[Node, Node]]:
    """Give the sum as it would be if `rows` were all the data, and the local inputs that it reads."""
    local = _make_batch_inputs(split, len(rows))

    def supply_rows(node: Node, axis: int) -> Node:
        if node in local:
            return move_axis(local[node], 0, axis)
        data = get_backing_array(node)
        return constant(data[(slice(None),) * axis + (rows,)], data.dtype.type, owned=True)

    return sum_terms([*replace_rows(split.terms, len(rows), supply_rows), *split.others]), local
