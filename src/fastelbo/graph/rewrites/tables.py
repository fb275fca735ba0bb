"""Computes a slow function once for each distinct value of the data in it, and looks the results up.

Whole rows seldom repeat, but parts of them do: the counts in `gammaln(y + shape)`, the answers in a
latent-class model, and the distances between the points of a grid.
"""

import math

import numpy as np

from fastelbo.graph.node import Elementwise, Node, constant, get_broadcast_shape, get_constant_value
from fastelbo.graph.ops.elementwise import is_slow
from fastelbo.graph.ops.views import expand_to_ndim, gather, reshape
from fastelbo.graph.rewrites.groups import group_rows, is_within_size_limit
from fastelbo.graph.traversal import sort_topologically

# A look-up and its adjoint cost about as much as an exponential, so the table must be far smaller.
_MAX_TABLE_FRACTION = 0.125
# A table changes a kernel's source, so small data, which would gain little, are not rewritten.
_MIN_ELEMENTS = 1024


def tabulate_function(node: Node) -> Node | None:
    if node.size < _MIN_ELEMENTS or not is_slow(node.op):
        return None

    def is_operand(x: Node) -> bool:
        return x.size < node.size or not isinstance(x.op, Elementwise)

    order = sort_topologically([node], stop=is_operand)
    operands = [x for x in order if is_operand(x)]
    fixed_shape = get_broadcast_shape(*(x.shape for x in operands if get_constant_value(x) is None))
    varied = {
        x: data
        for x in operands
        if (data := get_constant_value(x)) is not None
        and math.prod(get_broadcast_shape(x.shape, fixed_shape)) > math.prod(fixed_shape)
    }
    if not varied:
        return None
    columns = np.broadcast_arrays(*varied.values())
    if not is_within_size_limit(columns[0].size, max(x.size for x in varied)):
        return None
    max_groups = _MAX_TABLE_FRACTION * node.size / math.prod(fixed_shape)
    groups = group_rows((column.ravel() for column in columns), columns[0].size, max_groups)
    if groups is None:
        return None
    tables = {
        x: constant(column.ravel()[groups.first].reshape(-1, *[1] * node.ndim))
        for x, column in zip(varied, columns, strict=True)
    }
    for x in order:
        if isinstance(x.op, Elementwise) and not is_operand(x):
            tables[x] = x.op(*(tables.get(operand, operand) for operand in x.inputs))
    table = tables[node]
    index = expand_to_ndim(constant(groups.group_index.reshape(columns[0].shape), np.int64), table.ndim)
    return reshape(gather(table, index, 0), node.shape)
