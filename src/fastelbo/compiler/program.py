"""The compiler's passes in order: from a log density's graph to a kernel that is ready to call."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fastelbo._native.target import KernelTarget
from fastelbo.compiler.arrays import order_as_stored, order_longest_first
from fastelbo.compiler.cpu import jit
from fastelbo.compiler.cpu import processor as cpu
from fastelbo.compiler.cpu.codegen import KernelSource, emit_source
from fastelbo.compiler.fusion import fuse_loops, is_loop_over_data
from fastelbo.compiler.kernel_ops import SHORT_AXIS, expand_ops, rewrite_log_sums
from fastelbo.compiler.loop_ir import (
    Length,
    LoopKind,
    LoopNest,
    Recurrence,
    Statement,
    Step,
    iterate_statements,
)
from fastelbo.compiler.lowering import lower_graph
from fastelbo.compiler.matrix_products import is_matrix_product
from fastelbo.errors import LimitError
from fastelbo.graph.gradient import build_gradient, build_hessian_vector_product
from fastelbo.graph.node import Node, View, constant
from fastelbo.graph.rewrites.pipeline import optimise_graph, share_reciprocals
from fastelbo.graph.streams import replace_streams_with_feeds
from fastelbo.graph.traversal import sort_topologically

# Either takes about half a minute to compile. Whole-array models have hundreds of lines and tens of loops.
MAX_LINES, MAX_LOOPS = 15_000, 1_500
# A similar limit that is checked before the compiler's passes run.
MAX_ARRAY_OPERATIONS = 2_000
# A call of a kernel cannot be interrupted, and this many iterations of one statement take a minute.
MAX_ITERATIONS = 10**11

# Beyond this many rows, two registers of draws for each element of a matrix no longer fit in L2.
_MAX_DOUBLE_WIDTH_MATRIX_ROWS = 32
# A product with this many data is memory-bound, so a kernel of twice the width, which halves the reads, is
# faster.
_MIN_WIDE_PRODUCT_ELEMENTS = 2**18


@dataclass(frozen=True)
class Program:
    """A kernel that is ready to call, and the arrays of data that it reads."""

    target: KernelTarget
    arrays: list[np.ndarray]
    operation_count: int  # statement executions for each draw


def _check_size(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise LimitError(
            f"the model's kernel would have {count:,} {unit} and take minutes to compile; the limit is "
            f"{limit:,}. Replace Python loops over rows or groups by operations on whole arrays, as in "
            "effect[group], and recurrences by fe.scan"
        )


def _count_max_iterations(steps: Sequence[Step]) -> int:
    """Return the maximum iteration count of any statement."""
    iteration_counts = (
        step.counter.length * max(_count_max_iterations(step.body), 1)
        if isinstance(step, Recurrence)
        else math.prod(counter.length for counter in step.counters)
        for step in steps
    )
    return max(iteration_counts, default=0)


def _count_operations(body: Sequence[LoopNest | Statement]) -> int:
    """Return the number of statement executions for one draw. A routine counts the lengths of its axes."""
    return sum(
        math.prod(counter.length for counter in statement.counters)
        * math.prod(nest.length for nest in nests if nest.kind in (LoopKind.FORWARD, LoopKind.BACKWARD))
        * math.prod(x.value for x in statement.operands if isinstance(x, Length))
        for statement, nests in iterate_statements(body)
    )


def _build_loop_nests(
    latents: Sequence[Node],
    log_density: Node,
    gradient: bool,
    single: bool,
    noise: Sequence[Node] | None,
    directions: Sequence[Node] | None,
) -> list[LoopNest | Statement]:
    arrays = (
        x for x in sort_topologically([log_density]) if x.varies and x.size > 1 and not isinstance(x.op, View)
    )
    _check_size(sum(1 for _ in arrays), MAX_ARRAY_OPERATIONS, "operations on arrays")
    value = optimise_graph(*replace_streams_with_feeds([log_density]))
    blas = single and noise is not None and any(map(is_matrix_product, sort_topologically([value])))
    if directions is not None:
        value, gradients = constant(0.0), build_hessian_vector_product(value, latents, directions)
    else:
        gradients = build_gradient(value, latents) if gradient else []
    value, *gradients = expand_ops([value, *gradients], blas)
    if not single:  # for a single point LLVM vectorises over rows, which a running product prevents
        value, *gradients = rewrite_log_sums([value, *gradients])
    # Rebuilding a node applies the identities, which may bring back an op that kernels lack.
    value, *gradients = expand_ops(share_reciprocals([value, *gradients]))
    steps = lower_graph(
        [*latents, *(noise or ()), *(directions or ())],
        value,
        gradients,
        order_as_stored if blas else order_longest_first,
    )
    if (iteration_count := _count_max_iterations(steps)) > MAX_ITERATIONS:
        raise LimitError(
            f"one operation of the model takes {iteration_count:,} steps for each draw, and the limit is "
            f"{MAX_ITERATIONS:,}. Look for a column that broadcasts against a row, or fit by minibatches"
        )
    return fuse_loops(steps, single)


def _select_width(body: Sequence[LoopNest | Statement]) -> int:
    """Return the number of draws in a block.

    Two registers of draws hide instruction latency. A compute-bound kernel hides it anyway, and benefits more
    from having more blocks to distribute among threads.
    """
    tiles = [
        [step for step, _ in iterate_statements([nest])]
        for nest in body
        if isinstance(nest, LoopNest) and nest.tile and nest.length > SHORT_AXIS
    ]
    is_compute_bound = any(
        is_loop_over_data(steps) and any(step.slow or step.tiled for step in steps) for steps in tiles
    )
    lengths = [
        x.value for step, _ in iterate_statements(body) for x in step.operands if isinstance(x, Length)
    ]
    is_compute_bound = is_compute_bound or max(lengths, default=0) > _MAX_DOUBLE_WIDTH_MATRIX_ROWS
    return cpu.get_processor().width if is_compute_bound else _get_max_width()


def _get_max_width() -> int:
    """Return two registers' worth of lanes, if at least 16 such vectors fit in the registers."""
    processor = cpu.get_processor()
    return processor.width * (2 if processor.count_vector_registers(2 * processor.width) >= 16 else 1)


def generate_kernel_source(
    latents: Sequence[Node],
    log_density: Node,
    *,
    gradient: bool,
    single: bool,
    noise: Sequence[Node] | None = None,
    directions: Sequence[Node] | None = None,
) -> KernelSource:
    """Write the kernel for a scalar `log_density`, and optionally its gradient.

    It evaluates a block of draws, one in each SIMD lane, or a `single` point. With `noise`, it is a
    guide's kernel: those inputs follow the latents in z and have no gradient, and a single point's
    matrix products go to BLAS. `directions`, one for each latent, also follow the latents in z; the
    kernel then writes the Hessian's product with them in place of the gradient, and a value of 0.
    """
    body = _build_loop_nests(latents, log_density, gradient, single, noise, directions)
    return emit_source(body, 1 if single else _select_width(body))


def compile_program(
    latents: Sequence[Node],
    log_density: Node,
    *,
    gradient: bool,
    single: bool,
    noise: Sequence[Node] | None = None,
    directions: Sequence[Node] | None = None,
) -> Program:
    """Compile what `generate` writes, or load it from the cache."""
    body = _build_loop_nests(latents, log_density, gradient, single, noise, directions)
    kernel = emit_source(body, 1 if single else _select_width(body))
    lines = kernel.source.splitlines()
    _check_size(len(lines), MAX_LINES, "lines")
    _check_size(sum(line.lstrip().startswith("for ") for line in lines), MAX_LOOPS, "loops")
    entries = [entry if isinstance(entry, int) else entry.ctypes.data for entry in kernel.table]
    table = np.array(entries or [0], np.int64)
    arrays = [entry for entry in kernel.table if isinstance(entry, np.ndarray)]
    dim = sum(x.size for x in (*latents, *(noise or ()), *(directions or ())))

    def build_target(width: int) -> KernelTarget:
        address = jit.compile_kernel(kernel.source, width)
        return KernelTarget(address, dim, width, kernel.work_vectors * width, table, arrays)

    target, max_width = build_target(kernel.width), _get_max_width()
    if 1 < kernel.width < max_width and kernel.max_product_elements >= _MIN_WIDE_PRODUCT_ELEMENTS:
        # Require a block for each CPU. The CPU count, unlike the thread count, is fixed for a machine.
        target.register_wide_target(max_width * (os.cpu_count() or 1), partial(build_target, max_width))
    return Program(target, arrays, _count_operations(body))
