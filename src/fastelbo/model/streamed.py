"""The density of a model on memory-mapped or Dask data: its priors once, plus a sum over partitions."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy import sparse

from fastelbo._native.pool import get_last_thread_limit
from fastelbo._native.target import CallbackTarget, Target
from fastelbo.errors import ModelError
from fastelbo.graph.flat_layout import join_points, split_points
from fastelbo.graph.gradient import build_gradient as differentiate
from fastelbo.graph.node import Input, Node, constant
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.ops.reductions import Contract, Reduction
from fastelbo.graph.ops.views import Gather, Slice
from fastelbo.graph.rewrites.terms import Term, join_terms, split_terms
from fastelbo.graph.row_analysis import remove_identity_gather
from fastelbo.graph.streams import (
    LOADING_ADVICE,
    find_sources,
    find_streams,
    get_backing_array,
    guard_sources,
    is_mapped_column,
)
from fastelbo.graph.streams.partitions import Partition, make_partitions
from fastelbo.graph.streams.rowwise import detach_arrays, find_row_mixing_node
from fastelbo.graph.traversal import sort_topologically, transform_graph
from fastelbo.model import diagnosis
from fastelbo.model.evaluation import evaluate_nodes
from fastelbo.model.hessian import GraphHessian
from fastelbo.model.sites import Site, describe_first_row
lazy from fastelbo import compiler
lazy from fastelbo.model.interactions import compute_interactions

_BLOCK_WIDTH = 8  # the draws in a block


class StreamedDensity:
    """A model's `graph`, split into terms that are sums over the rows of streams, and the shared rest."""

    def __init__(self, sites: Sequence[Site], latents: Sequence[Node], graph: Node) -> None:
        self._latents, self._sources = latents, find_sources([graph])
        self._sites = [site for site in sites if not find_streams(site.terms)]
        diagnosis.check_data(self._sites, latents)
        shared, by_length, fully_loaded = [], defaultdict(list), set()
        for site, term in _split_site_terms(sites, graph):
            if not find_streams([term.factor, term.array]):
                shared.append(term)
            elif (axis := _find_row_axis(term)) is None:
                shared.append(_load_term_streams(site, term, latents))
                fully_loaded.add(site)
            else:
                by_length[term.array.shape[axis]].append((site, term.factor, (term.array, axis)))
        self._shared = join_terms(shared)
        self._shared_hessian = GraphHessian(latents, self._shared)
        self._sites += [site for site in sites if site.name in fully_loaded]
        self._groups = []
        for terms in by_length.values():
            owners, factors, roots = zip(*terms, strict=True)
            parts = make_partitions(*detach_arrays(roots, [*latents, *factors]))
            self._groups.append((parts, owners, [axis for _, axis in roots]))
        if found := self._locate_first_error(_flag_non_finite_data):
            raise _make_non_finite_data_error(found)

    def _map_partitions[Result](self, function: Callable[..., Result], *args: Any) -> Iterator[Result]:
        for parts, _, _ in self._groups:
            yield from parts.map(functools.partial(function, len(self._latents), *args))

    def _locate_first_error(self, function: Callable[..., Any], *args: Any) -> str:
        """Name the first site and row that `function` flags in a partition's terms."""
        for parts, owners, axes in self._groups:
            search = functools.partial(
                _find_first_flagged_row, functools.partial(function, len(self._latents), *args), axes
            )
            for term, row in filter(None, parts.map(search)):
                return f"site {owners[term]!r} at row {row}"
        return ""

    @cached_property
    def target(self) -> Target:
        """One target serves every purpose, since preparing a partition costs more than most calls."""
        with guard_sources(self._sources):
            shared, _ = _compile_density(self._latents, self._shared)
        groups, latent_count = [parts for parts, _, _ in self._groups], len(self._latents)

        @guard_sources(self._sources)
        def sum_partitions(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            threads = get_last_thread_limit()
            values, gradients = shared(z, threads=threads)
            for parts in groups:
                run = functools.partial(_run_kernel, latent_count, z, threads if parts.is_local else 1)
                for own_values, own_gradients in parts.map(run):
                    with np.errstate(all="ignore"):
                        values += own_values
                        gradients += own_gradients
            assert gradients is not None
            return values, gradients

        sum_partitions(np.zeros((1, shared.dim)))  # compiles, which must not count against a fit's time
        return CallbackTarget(sum_partitions, shared.dim, _BLOCK_WIDTH)

    def multiply_hessian(self, z: np.ndarray, v: np.ndarray, threads: int | None) -> np.ndarray:
        with guard_sources(self._sources), np.errstate(all="ignore"):
            products = self._shared_hessian.multiply(z, v, threads, single=False)
            for parts, _, _ in self._groups:
                arguments = len(self._latents), z, v, threads if parts.is_local else 1
                products = sum(parts.map(functools.partial(_run_hessian_kernel, *arguments)), products)
        return products

    def evaluate_in_numpy(self, z: np.ndarray, gradient: bool) -> tuple[np.ndarray, np.ndarray | None]:
        with guard_sources(self._sources), np.errstate(all="ignore"):
            sums = _interpret_density(self._latents, self._shared, z, gradient)
            sums = sum(self._map_partitions(_run_numpy, z, gradient), sums)
        return sums[:, 0].copy(), sums[:, 1:].copy() if gradient else None

    def find_interactions(self) -> sparse.csr_array:
        with guard_sources(self._sources):
            blocks = [
                compute_interactions(self._latents, self._shared),
                *self._map_partitions(_compute_partition_interactions),
            ]
        return sparse.vstack(blocks, format="csr")

    def explain_non_finite(self, z: np.ndarray) -> str:
        if cause := diagnosis.explain_non_finite(self._sites, self._latents, z):
            return cause
        with guard_sources(self._sources):
            found = self._locate_first_error(_flag_non_finite_terms, z)
        return found and f"the log density is not finite for {found}"


def _split_site_terms(sites: Sequence[Site], graph: Node) -> Iterator[tuple[str, Term]]:
    """Split the density into minimal terms, and give each term the name of the first site that has it."""
    reached = [(site.name, set(sort_topologically(site.terms))) for site in sites]
    for whole in split_terms(graph):
        nodes = reversed(sort_topologically([whole.factor, whole.array]))
        name = next((name for x in nodes for name, own in reached if x in own), "")
        (array,) = (
            transform_graph([whole.array], remove_identity_gather)
            if find_streams([whole.array])
            else [whole.array]
        )
        if isinstance(array.op, Contract) and array.size == 1 and find_streams([array]):  # as in y @ logits
            array = array.inputs[0] * array.inputs[1]
        yield from ((name, term) for term in split_terms(array, whole.factor))


def _find_row_axis(term: Term) -> int | None:
    """Find an axis along which a term reads its streams row by row."""
    if find_streams([term.factor]):
        return None
    return next(
        (axis for axis in _find_stream_axes(term.array) if not find_row_mixing_node([(term.array, axis)])),
        None,
    )


def _find_stream_axes(array: Node) -> list[int]:
    lengths = {node.shape[0] for node in find_streams([array])}
    return [axis for axis, length in enumerate(array.shape) if length in lengths]


def _load_term_streams(site: str, term: Term, latents: Sequence[Node]) -> Term:
    """Let a term that cannot be partitioned read its streams in full.

    Columns become data, which cost no more than the term's own values. Where each row has a latent, memory
    grows with the rows anyway, and the kernel reads matrices from their backing arrays.
    """
    streams = find_streams([term.factor, term.array])
    matrices = [node for node in streams if node.size > node.shape[0]]
    if not (_find_row_latent(term) or all(map(is_mapped_column, streams))):
        raise ModelError(
            f"site {site!r} is not a sum over the rows of its memory-mapped or Dask data, so they cannot be "
            f"streamed: {_explain_row_coupling(term)}. {LOADING_ADVICE}"
        )
    data = {node: constant(get_backing_array(node), owned=True) for node in streams if node not in matrices}
    factor, array = transform_graph([term.factor, term.array], replacements=data)
    for _, is_invalid in diagnosis.find_non_finite_data([array, factor], latents):
        raise _make_non_finite_data_error(f"site {site!r}{describe_first_row(is_invalid)}")
    return Term(factor, array)


def _make_non_finite_data_error(location: str) -> ModelError:
    return ModelError(
        f"the data give no finite density for {location}. They hold NaN or infinity there, or a value "
        "that the distribution does not allow. Drop or correct such rows, or use .mask(...)"
    )


def _find_row_latent(term: Term) -> Input | None:
    """Find a latent that has a value for each row of a term's streams."""
    for axis in _find_stream_axes(term.array):
        if (blocking_node := find_row_mixing_node([(term.array, axis)])) and isinstance(
            blocking_node.op, Input
        ):
            return blocking_node.op
    return None


def _explain_row_coupling(term: Term) -> str:
    for node in sort_topologically([term.factor, term.array]):
        if find_streams(node.inputs[:1] if isinstance(node.op, Gather) else node.inputs):
            if isinstance(node.op, Loop):
                return "they enter a scan"
            if isinstance(node.op, Slice | Gather) and _drops_rows(node, node.op.axis):
                return "it slices or indexes the rows"
            if isinstance(node.op, Reduction) and any(_drops_rows(node, k) for k in range(node.ndim)):
                return "it uses a sum or maximum over all rows that depends on a latent"
    return "it joins, reshapes or accumulates rows, or pairs them with latents"


def _drops_rows(node: Node, axis: int) -> bool:
    """Whether an op changes an axis that is as long as a stream."""
    lengths = {x.shape[0] for x in find_streams([node])}
    changes = node.shape[axis] == 1 or not isinstance(node.op, Reduction)
    return changes and node.inputs[0].shape[axis] in lengths


# The functions below run in the partition's process. Its `others` are `latent_count` latents,
# then the terms' factors.


def _build_partition_density(latent_count: int, partition: Partition) -> tuple[Sequence[Node], Node]:
    others = partition.rowwise.others
    return others[:latent_count], join_terms(
        map(Term, others[latent_count:], partition.build_nodes(), strict=True)
    )


def _compile_density(latents: Sequence[Node], density: Node) -> tuple[Target, list[np.ndarray]]:
    """Give a kernel, and the arrays that it reads."""
    program = compiler.compile_program(latents, density, gradient=True, single=False)
    return program.target, program.arrays


def _run_kernel(
    latent_count: int, z: np.ndarray, threads: int | None, partition: Partition
) -> tuple[Any, Any]:
    if (target := partition.cached.get("gradient")) is None:
        target, arrays = _compile_density(*_build_partition_density(latent_count, partition))
        partition.add_to_cache("gradient", target, arrays)
    return target(z, threads=threads)


def _run_hessian_kernel(
    latent_count: int, z: np.ndarray, v: np.ndarray, threads: int | None, partition: Partition
) -> np.ndarray:
    hessian = partition.cached.get("hessian") or GraphHessian(
        *_build_partition_density(latent_count, partition)
    )
    products = hessian.multiply(z, v, threads, single=False)
    if "hessian" not in partition.cached:
        partition.add_to_cache("hessian", hessian, hessian.arrays)
    return products


def _interpret_density(latents: Sequence[Node], density: Node, z: np.ndarray, gradient: bool) -> np.ndarray:
    """Give a row for each point: the value, and then perhaps the gradient."""
    outputs = [density, *(differentiate(density, latents) if gradient else ())]
    return join_points(evaluate_nodes(outputs, split_points(z, latents), len(z)), len(z))


def _run_numpy(latent_count: int, z: np.ndarray, gradient: bool, partition: Partition) -> np.ndarray:
    return _interpret_density(*_build_partition_density(latent_count, partition), z, gradient)


def _compute_partition_interactions(latent_count: int, partition: Partition) -> sparse.csr_array:
    return compute_interactions(*_build_partition_density(latent_count, partition))


def _find_first_flagged_row(
    flag_rows: Callable[[Partition], Any], axes: Sequence[int], partition: Partition
) -> Any:
    """Give the index of the first term that `flag_rows` flags, and the row; or None."""
    for term, is_invalid in flag_rows(partition):
        return term, partition.start + int(np.nonzero(is_invalid)[axes[term]].min())
    return None


def _flag_non_finite_data(latent_count: int, partition: Partition) -> Iterator[tuple[int, np.ndarray]]:
    try:
        nodes = partition.build_nodes()
    except ModelError as error:
        raise ModelError(f"in the rows from {partition.start} on, {error}") from None
    return diagnosis.find_non_finite_data(nodes, partition.rowwise.others[:latent_count])


def _flag_non_finite_terms(
    latent_count: int, z: np.ndarray, partition: Partition
) -> Iterator[tuple[int, np.ndarray]]:
    values = evaluate_nodes(
        partition.build_nodes(), split_points(z[None], partition.rowwise.others[:latent_count]), 1
    )
    return ((k, is_invalid) for k, value in enumerate(values) if (is_invalid := ~np.isfinite(value[0])).any())
