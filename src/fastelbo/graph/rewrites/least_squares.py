"""Reduces a sum of squared linear residuals, as in any Gaussian regression, to a few rows.

If the residuals are A b for coefficients b, and A = QR, their squares sum to those of R b. Unlike
A'A, R does not square the condition number. With group effects each group has its own R, whose
first rows hold the group's coefficients; the other rows of all groups are pooled and reduced again.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastelbo.graph.node import Node, broadcast, constant, divide, get_constant_value, make_opaque_constant
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import contract
from fastelbo.graph.ops.views import reshape, take
from fastelbo.graph.rewrites.groups import compute_grouped_qr, group_rows
from fastelbo.graph.rewrites.linear import LinearPart, find_linear_parts
from fastelbo.graph.rewrites.terms import Term

# The reduced rows are dense, so there must be clearly fewer of them, unless they are very few.
_MAX_ROW_FRACTION, _MIN_ROW_LIMIT = 0.7, 8


def reduce_squares(terms: Sequence[Term]) -> list[Term]:
    result = []
    for term in terms:
        array = term.array
        blocks = _reduce_residuals(array.inputs[0]) if array.op is ew.square and array.size > 1 else None
        result += [Term(term.factor, ew.square(block)) for block in blocks] if blocks else [term]
    return result


def _reduce_residuals(standardised: Node) -> list[Node] | None:
    """Return short arrays with the same sum of squares, or None."""
    row_count = standardised.size
    residual, divisor = standardised.inputs if standardised.op is divide else (standardised, constant(1.0))
    if residual.shape != standardised.shape or not (found := find_linear_parts(residual)):
        return None
    scales = find_linear_parts(broadcast(divisor, residual.shape))
    if not scales or len(scales) > 1 or len(scales[0].weights) > 1:
        return None
    scale, *parts = (part.map_arrays(lambda x: x.reshape(len(x), row_count)) for part in scales + found)

    parts = sorted(_centre_parts(parts), key=_has_shared_coefficients)
    by_group = [part for part in parts if not _has_shared_coefficients(part)]
    leading_count, column_count = (sum(len(part.weights) for part in subset) for subset in (by_group, parts))
    max_rows = max(_MAX_ROW_FRACTION * row_count, _MIN_ROW_LIMIT)
    groups = group_rows(
        (x for part in [scale, *by_group] for x in part.indices), row_count, max_rows / max(leading_count, 1)
    )
    pools = group_rows(scale.indices, row_count, max_rows)
    if (
        not groups
        or not pools
        or len(groups) * leading_count + len(pools) * (column_count - leading_count) > max_rows
    ):
        return None
    with np.errstate(all="ignore"):
        design = (np.concatenate([part.weights for part in parts]) / scale.weights).T
    if not np.isfinite(design).all():
        return None

    blocks, origins = [], np.arange(row_count)  # for each row, an original row with the same positions
    if leading_count:
        design, group, rank = compute_grouped_qr(design, groups.group_index)
        origins, is_leading = groups.first[group], rank < leading_count
        blocks.append(_build_residuals(parts, scale, design[is_leading], origins[is_leading]))
        design, origins, parts = (
            design[~is_leading, leading_count:],
            origins[~is_leading],
            parts[len(by_group) :],
        )
    if design.size:
        design, pool, _ = compute_grouped_qr(design, pools.group_index[origins])
        blocks.append(_build_residuals(parts, scale, design, pools.first[pool]))
    return blocks


def _has_shared_coefficients(part: LinearPart) -> bool:
    """Whether every row uses the same coefficients."""
    return bool((part.indices == part.indices[:, :1]).all())


def _centre_parts(parts: list[LinearPart]) -> list[LinearPart]:
    """Put all data in one column, and move its mean into an intercept, if there is one.

    For data far from zero both subtractions are exact, as the original residual's was.
    """
    latent = [part for part in parts if part.coefficients]
    data = [part for part in parts if not part.coefficients]
    if not data:
        return latent
    column = sum(part.weights.sum(axis=0) for part in data)
    for k, part in enumerate(latent):
        sign, indices = part.weights[0, 0], part.indices[0]
        if part.coefficients and len(part.weights) == 1 and abs(sign) == 1 and (part.weights == sign).all():
            size = part.coefficients.size
            means = np.bincount(indices, column, size) / np.maximum(np.bincount(indices, minlength=size), 1)
            column = column - means[indices]
            latent[k] = replace(part, coefficients=part.coefficients + make_opaque_constant(sign * means))
            break
    return [*latent, LinearPart(None, np.atleast_2d(column), data[0].indices[:1])]


def _build_residuals(
    parts: Sequence[LinearPart], scale: LinearPart, design: np.ndarray, origins: np.ndarray
) -> Node:
    result, start = constant(0.0), 0
    for part in parts:
        weights = constant(design[:, start : start + len(part.weights)])
        start += len(part.weights)
        result += reshape(contract(weights, _select_coefficients(part, origins), [1]), [len(design)])
    divisor = _select_coefficients(scale, origins)
    return result if get_constant_value(divisor) is not None else result / reshape(divisor, [divisor.size])


def _select_coefficients(part: LinearPart, origins: np.ndarray) -> Node:
    """A part's coefficients by row and column, or by column alone if all rows share them."""
    if not part.coefficients:
        return constant(1.0)
    if not _has_shared_coefficients(part):
        return take(part.coefficients, part.indices[:, origins].T)
    indices = part.indices[:, 0]
    in_order = np.array_equal(indices, np.arange(part.coefficients.size))
    return part.coefficients if in_order else take(part.coefficients, indices)
