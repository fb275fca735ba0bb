"""Finds the data of which an expression needs only a few moments, and short data with those moments.

A sum over rows of a polynomial in the rows' data depends only on their mean and, at degree two, their
covariance. Any rows with the same moments give the same sum, so the expression itself need not change.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fastelbo.graph.node import Node, View, add, divide, multiply, negative, subtract
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.loops import CumulativeSum
from fastelbo.graph.ops.reductions import Contract, Sum
from fastelbo.graph.ops.special_shifted import gamma_log_ratio, shift_argument
from fastelbo.graph.ops.views import Pad
from fastelbo.graph.rewrites.groups import RowGroups, compute_grouped_qr
from fastelbo.graph.row_analysis import RowAxis

# As `find_row_dependencies` gives them.
type Dependencies = Mapping[RowAxis, Sequence[int | None] | None]

# A mean is rounded to 1e-16 of its size. That must stay far below the spread of the data, and for a
# gamma density far below its square.
_MAX_MEAN_TO_SD_RATIO = 300
# A few rows may lie close together by chance, so a group's low variance must be significant at this level.
_SIGNIFICANCE_LEVEL = 1e-6


def as_polynomial(node: Node) -> Node | None:
    """Give a gamma density its textbook form, which is linear in the data and their logs.

    That form cancels at a large shape, but data with any spread then make the sum far larger still.
    This is not so if each row has a shape of its own, as huge Poisson counts do.
    """
    if node.op is not gamma_log_ratio:
        return None
    a, log_x = node.inputs[:2]
    if log_x.op not in (add, subtract) or (a.size > 1 and not a.varies):
        return None
    first, second = log_x.inputs
    x = ew.exp(first) * ew.exp(second if log_x.op is add else -second)
    return (a - 1) * (log_x - ew.log(shift_argument(a))) - x + shift_argument(a)


def _is_product(node: Node) -> bool:
    return node.op is multiply or node.op is ew.weighted or isinstance(node.op, Contract)


def _is_polynomial_in(node: Node, input_index: int) -> bool:
    op = node.op
    if op is divide or isinstance(op, View):
        return input_index == 0
    if op is ew.where:
        return input_index > 0
    is_linear = op in (add, subtract, negative) or isinstance(op, Sum | Pad | CumulativeSum)
    return is_linear or op is ew.square or _is_product(node)


def _get_row_inputs(rows: RowAxis, dependencies: Dependencies) -> dict[int, RowAxis]:
    """The inputs that have rows too, by input index."""
    pairs = zip(rows[0].inputs, dependencies[rows] or (), strict=False)
    return {input_index: (x, axis) for input_index, (x, axis) in enumerate(pairs) if axis is not None}


def find_polynomial_sources(dependencies: Dependencies) -> list[RowAxis]:
    """Return the sources of rows that pass through nothing but sums and products."""
    others: set[RowAxis] = set()
    for rows in reversed(list(dependencies)):
        for input_index, x in _get_row_inputs(rows, dependencies).items():
            if rows in others or not _is_polynomial_in(rows[0], input_index):
                others.add(x)
    return [rows for rows, axes in dependencies.items() if axes is None and rows not in others]


def _compute_degrees(sources: Collection[RowAxis], dependencies: Dependencies) -> dict[RowAxis, int]:
    degrees: dict[RowAxis, int] = {}
    for rows in dependencies:
        found = [degrees[x] for x in _get_row_inputs(rows, dependencies).values()]
        degree = sum(found) if _is_product(rows[0]) else max(found, default=int(rows in sources))
        degrees[rows] = 2 * degree if rows[0].op is ew.square else degree
    return degrees


def compute_max_degree(sources: Collection[RowAxis], dependencies: Dependencies) -> int:
    """Return the highest degree of any node, as a polynomial in some of the `find_polynomial_sources`."""
    return max(_compute_degrees(sources, dependencies).values())


def find_multiplied_sources(sources: Sequence[RowAxis], dependencies: Dependencies) -> list[RowAxis]:
    """Return those of the `sources` that are multiplied by one of the `sources`. The rest need only means."""
    degrees, factors = _compute_degrees(sources, dependencies), set[RowAxis]()
    for rows in reversed(list(dependencies)):
        inputs = _get_row_inputs(rows, dependencies).values()
        if rows in factors or all(degrees[x] < degrees[rows] for x in inputs):
            factors.update(inputs)
    return [x for x in sources if x in factors]


def has_accurate_moments(values: np.ndarray, groups: RowGroups) -> bool:
    """Whether the moments of these columns resolve their standard deviation, overall and in each group."""
    with np.errstate(all="ignore"):
        means, sizes = groups.compute_means(values), groups.sizes[:, None]
        variances = groups.compute_means((values - means[groups.group_index]) ** 2)
        sds, overall = np.sqrt(variances), np.sqrt(np.average(variances, 0, groups.sizes))
        allowance = _SIGNIFICANCE_LEVEL ** (-1 / (sizes - 1))
        is_resolved = np.abs(means) <= _MAX_MEAN_TO_SD_RATIO * np.minimum(overall, allowance * sds)
        return bool((np.isfinite(sds) & (is_resolved | (sds == 0))).all())


def compute_moment_matching_points(sources: Sequence[np.ndarray], groups: RowGroups) -> list[np.ndarray]:
    """Return rows of each source with each group's mean and covariance: one more than there are columns."""
    if not sources:
        return []
    means = [groups.compute_means(values) for values in sources]
    deviations = np.hstack([x - mean[groups.group_index] for x, mean in zip(sources, means, strict=True)])
    columns = deviations.shape[1]
    triangles, group, rank = compute_grouped_qr(deviations, groups.group_index)
    roots = np.zeros((len(groups), columns, columns))
    roots[group, rank] = triangles
    # Orthonormal columns that each sum to zero, so that they keep the scatter and add nothing to the mean.
    contrasts = np.linalg.qr(np.ones((columns + 1, 1)), mode="complete")[0][:, 1:]
    offsets = np.sqrt((columns + 1) / groups.sizes)[:, None, None] * (contrasts @ roots)
    points = (np.hstack(means)[:, None] + offsets).reshape(-1, columns)
    return np.hsplit(points, np.cumsum([x.shape[1] for x in sources])[:-1])
