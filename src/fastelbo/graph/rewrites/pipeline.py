"""The rewrites that make a log density cheaper. Kernels use them; the NumPy reference does not."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from fastelbo.graph.discrete.labels import expand_dynamic_indexing
from fastelbo.graph.node import Elementwise, Node, divide, get_constant_value, is_literal, make_node
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.ops.views import Gather, gather
from fastelbo.graph.rewrites.data_matrices import (
    factor_out_scalar,
    reassociate_product,
    rewrite_quadratic_forms,
    solve_by_inverse,
    sparsify_product,
)
from fastelbo.graph.rewrites.least_squares import reduce_squares
from fastelbo.graph.rewrites.row_deduplication import merge_duplicate_rows, split_conditionals
from fastelbo.graph.rewrites.tables import tabulate_function
from fastelbo.graph.rewrites.terms import join_terms, split_terms
from fastelbo.graph.traversal import sort_topologically, substitute_nodes, transform_graph


def optimise_graph(log_density: Node) -> Node:
    """Return an equivalent log density that is cheaper to evaluate and differentiate."""
    (log_density,) = transform_graph(
        [log_density], _chain_rules(factor_out_scalar, solve_by_inverse, expand_dynamic_indexing)
    )
    terms = split_conditionals(split_terms(log_density))
    terms = rewrite_quadratic_forms(merge_duplicate_rows(reduce_squares(terms)))
    return _hoist_work([_eliminate_square_roots(join_terms(terms))])[0]


def _chain_rules(*rules: Callable[[Node], Node | None]) -> Callable[[Node], Node | None]:
    return lambda node: next(filter(None, (rule(node) for rule in rules)), None)


def _hoist_work(outputs: Sequence[Node]) -> list[Node]:
    """Move work from long arrays to the short ones that they repeat."""
    rules = (
        _hoist_in_loop_body,
        _move_before_gather,
        _multiply_by_reciprocal,
        _rewrite_power_as_exp,
        tabulate_function,
        sparsify_product,
        reassociate_product,
    )
    return transform_graph(outputs, _chain_rules(*rules))


def share_reciprocals(outputs: Sequence[Node]) -> list[Node]:
    """Divide once by what a value and its gradient both divide by."""
    divisions = [node for node in sort_topologically(outputs) if node.op is divide]
    counts = Counter(node.inputs[1] for node in divisions)
    shared = [node for node in divisions if counts[node.inputs[1]] > 1 and not is_literal(node.inputs[0], 1)]
    return substitute_nodes(outputs, {node: lambda x, y: x * (1 / y) for node in shared})


def _hoist_in_loop_body(node: Node) -> Node | None:
    return (
        make_node(node.op.transform_body(_hoist_work), node.inputs, ()) if isinstance(node.op, Loop) else None
    )


def _move_before_gather(node: Node) -> Node | None:
    """f(a[i], b[i], scalar) is f(a, b, scalar)[i]."""
    if not isinstance(node.op, Elementwise):
        return None
    gathers = [x for x in node.inputs if x.ndim]
    first = gathers[0] if gathers else node
    if not isinstance(first.op, Gather) or first.inputs[0].size >= first.size:
        return None
    if any(x.op != first.op or x.inputs[1] is not first.inputs[1] for x in gathers):
        return None
    if len({x.inputs[0].shape for x in gathers}) > 1:
        return None
    return gather(
        node.op(*(x.inputs[0] if x.ndim else x for x in node.inputs)), first.inputs[1], first.op.axis
    )


def _multiply_by_reciprocal(node: Node) -> Node | None:
    """Dividing is several times slower than multiplying."""
    if node.op is not divide:
        return None
    x, y = node.inputs
    reciprocal = _move_before_gather(1 / y) or 1 / y
    return x * reciprocal if y.size < node.size or not y.varies or isinstance(reciprocal.op, Gather) else None


def _eliminate_square_roots(log_density: Node) -> Node:
    """Square a residual before dividing by its variance, if log(variance) is there to reject negatives."""
    nodes = set(sort_topologically([log_density]))

    def has_root(ratio: Node) -> bool:
        return (
            ratio.op is divide
            and ratio.inputs[1].op is ew.sqrt
            and ew.log(ratio.inputs[1].inputs[0]) in nodes
        )

    def divide_by_variance(ratio: Node) -> Node:
        return ew.square(ratio.inputs[0]) / ratio.inputs[1].inputs[0] if has_root(ratio) else ew.square(ratio)

    squares = [node for node in nodes if node.op is ew.square and has_root(node.inputs[0])]
    return substitute_nodes([log_density], dict.fromkeys(squares, divide_by_variance))[0]


def _rewrite_power_as_exp(node: Node) -> Node | None:
    """A power of positive data needs their log only once."""
    base = get_constant_value(node.inputs[0]) if node.op is ew.power else None
    if base is None or base.size == 1 or not ((base > 0) & (base < np.inf)).all():
        return None
    return ew.exp(ew.log(node.inputs[0]) * node.inputs[1])
