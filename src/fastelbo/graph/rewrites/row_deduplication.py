"""Removes rows that a mask discards, and merges duplicate rows into weights."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fastelbo.graph.node import Node, broadcast, get_constant_value, is_literal, make_opaque_constant
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.views import get_non_unit_axes, take
from fastelbo.graph.rewrites import sufficient_statistics
from fastelbo.graph.rewrites.groups import group_rows
from fastelbo.graph.rewrites.terms import Term, split_terms
from fastelbo.graph.row_analysis import RowAxis, find_row_dependencies, replace_rows, select_rows
from fastelbo.graph.traversal import sort_topologically, transform_graph

_MIN_ROWS = 4
# A split copies what its branches share, so a loop of `x = where(seen, x + more, x)` would double each time.
_MAX_SHARED_CONDITIONALS = 2
# The number of rows used to estimate a column's cardinality.
_SAMPLE_ROW_COUNT = 1000
# A weighted row costs more than a plain one, so merging must leave at most this fraction of them.
_MAX_ROW_FRACTION = 0.6


def split_conditionals(terms: Sequence[Term]) -> list[Term]:
    """Where data choose between expressions by row, compute each on its own rows."""
    result = []
    for term in terms:
        axis = _get_conditional_axis(term.array, term.array.ndim)
        branches = {} if axis is None else dict(_iterate_branches(term.array, axis))
        if axis is None or _count_shared_conditionals(branches) > _MAX_SHARED_CONDITIONALS:
            result.append(term)
            continue
        for branch, rows in branches.items():
            if not is_literal(branch, 0):
                (array,) = select_rows([(broadcast(branch, term.array.shape), axis)], rows)
                result += split_conditionals(split_terms(array, term.factor))
    return result


def _count_shared_conditionals(branches: Iterable[Node]) -> int:
    users = Counter(x for branch in branches for x in sort_topologically([branch]))
    return sum(count > 1 and _get_conditional_axis(x, x.ndim) is not None for x, count in users.items())


def _get_conditional_axis(node: Node, ndim: int) -> int | None:
    """If data choose between two expressions by row, give the axis of the rows."""
    if node.op is not ew.where or get_constant_value(node.inputs[0]) is None:
        return None
    axes = get_non_unit_axes(node.inputs[0].shape)
    return axes[0] + ndim - node.inputs[0].ndim if len(axes) == 1 else None


def _iterate_branches(array: Node, axis: int) -> Iterator[tuple[Node, np.ndarray]]:
    """Return each expression in nested conditionals along one axis, as of `numpy.select`, with its rows."""

    def is_branch(node: Node) -> bool:
        return _get_conditional_axis(node, array.ndim) != axis

    reached = {array: np.ones(array.shape[axis], bool)}
    for node in reversed(sort_topologically([array], stop=is_branch)):
        if (rows := reached.pop(node, None)) is None:
            continue
        if is_branch(node):
            yield node, np.flatnonzero(rows)
        else:
            mask = np.ravel(get_constant_value(node.inputs[0]) != 0)
            for x, chosen in zip(node.inputs[1:], (mask, ~mask), strict=True):
                reached[x] = reached.get(x, False) | (rows & chosen)


def merge_duplicate_rows(terms: Sequence[Term]) -> list[Term]:
    """Compute equal rows once, and weight them by their count.

    Rows count as equal if they differ only in data of which the terms need only the mean and covariance.
    """
    merged = list(terms)
    for roots in _group_dependent_terms(terms):
        arrays = _merge_rows(list(roots.values())) or _merge_polynomial_rows(list(roots.values()))
        for k, array in zip(roots, arrays, strict=False):
            merged[k] = Term(terms[k].factor, array)
    return merged


def _merge_polynomial_rows(roots: Sequence[RowAxis]) -> list[Node]:
    arrays = transform_graph([array for array, _ in roots], sufficient_statistics.as_polynomial)
    changed = [(array, axis) for array, (_, axis) in zip(arrays, roots, strict=True)]
    return _merge_rows(changed) if changed != roots else []


def _merge_rows(roots: Sequence[RowAxis]) -> list[Node]:
    """Return shorter arrays with the same sums, or none."""
    dependencies = find_row_dependencies(roots)
    by_row = {}
    for source, axis in (rows for rows, axes in dependencies.items() if axes is None):
        if (data := get_constant_value(source)) is None:
            return []
        by_row[source, axis] = np.moveaxis(data, axis, 0)
    length = roots[0][0].shape[roots[0][1]]
    found = _plan_row_merge({x: data.reshape(length, -1) for x, data in by_row.items()}, length, dependencies)
    if found is None:
        return []
    chosen, weights, averaged = found

    def replace_source(source: Node, axis: int) -> Node:
        if (source, axis) not in averaged:
            return take(source, chosen, axis)
        points = averaged[source, axis].reshape(-1, *by_row[source, axis].shape[1:])
        return make_opaque_constant(np.moveaxis(points, 0, axis))

    return [
        array * make_opaque_constant(weights.reshape(-1, *[1] * (array.ndim - axis - 1)))
        for array, (_, axis) in zip(replace_rows(roots, len(chosen), replace_source), roots, strict=True)
    ]


def _plan_row_merge(
    columns: dict[RowAxis, np.ndarray], length: int, dependencies: sufficient_statistics.Dependencies
) -> tuple[np.ndarray, np.ndarray, dict[RowAxis, np.ndarray]] | None:
    """Return the rows to keep, their weights, and the new values of the sources that are averaged."""
    averaged = sufficient_statistics.find_polynomial_sources(dependencies)
    # While the degree is too high, sources become keys: first those with the lowest cardinality.
    averaged.sort(key=lambda x: -len(np.unique(columns[x][:_SAMPLE_ROW_COUNT, 0])))
    while True:
        degree = sufficient_statistics.compute_max_degree(averaged, dependencies)
        multiplied = sufficient_statistics.find_multiplied_sources(averaged, dependencies)
        point_count = sum(columns[x].shape[1] for x in multiplied) + 1
        keys = (column for x in columns if x not in averaged for column in columns[x].T)
        groups = group_rows(keys, length, _MAX_ROW_FRACTION * length / point_count) if degree <= 2 else None
        if groups is None:
            if degree < 2:
                return None
            averaged.pop()
        elif inexact := [
            x for x in averaged if not sufficient_statistics.has_accurate_moments(columns[x], groups)
        ]:
            averaged = [x for x in averaged if x not in inexact]
        else:
            matched = sufficient_statistics.compute_moment_matching_points(
                [columns[x] for x in multiplied], groups
            )
            values = dict(zip(multiplied, matched, strict=True))
            values |= {
                x: groups.compute_means(columns[x]).repeat(point_count, 0)
                for x in averaged
                if x not in values
            }
            return groups.first.repeat(point_count), (groups.sizes / point_count).repeat(point_count), values


def _group_dependent_terms(terms: Sequence[Term]) -> Iterator[dict[int, RowAxis]]:
    """Group the terms that share a value for each row, by term index; these must keep the same rows."""
    roots = {
        k: (term.array, int(np.argmax(term.array.shape)))
        for k, term in enumerate(terms)
        if term.array.varies and max(term.array.shape, default=0) >= _MIN_ROWS
    }
    groups = {k: {k} for k in roots}
    first_user: dict[RowAxis, int] = {}
    for k, root in roots.items():
        others = {first_user.setdefault(rows, k) for rows in find_row_dependencies([root]) if rows[0].varies}
        joined = groups[k].union(*(groups[other] for other in others))
        groups |= dict.fromkeys(joined, joined)
    return ({k: roots[k] for k in sorted(group)} for last, group in groups.items() if last == max(group))
