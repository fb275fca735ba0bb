"""Variable elimination: sums over discrete variables, one at a time, on tables of log weights.

A variable has rows, each with a value of its own. Every element of a factor belongs to one row of each
of its variables, so a sum over all rows' values is a sum over one value, row by row.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fastelbo.errors import LimitError, ModelError
from fastelbo.graph.discrete.element_dependence import NO_DEPENDENCE
from fastelbo.graph.node import Node, Shape, broadcast, constant
from fastelbo.graph.ops import elementwise as ew
from fastelbo.graph.ops.reductions import logsumexp_over, sum_to
from fastelbo.graph.ops.views import add_at, move_axis, reshape, take

# The most elements of one table. Those that are data are stored, which takes 1 GB at this size.
MAX_TABLE_SIZE = 2**27


@dataclass(frozen=True, order=True)
class Variable:
    """An array of shape `rows`, whose elements each take one of `count` values."""

    position: int
    name: str
    count: int
    rows: Shape


@dataclass(frozen=True, eq=False)
class Factor:
    """Log weights, with an axis for each variable in sorted order, and then the axes `rows`.

    `owners` gives, for each variable, the flat index of its row that each element belongs to.
    """

    table: Node
    rows: Shape
    owners: Mapping[Variable, np.ndarray]

    @property
    def variables(self) -> list[Variable]:
        return sorted(self.owners)

    def align_table(self, table: Node, variables: Sequence[Variable]) -> Node:
        """Give a table like this one an axis for each of `variables`, which include its own."""
        return reshape(table, (*(x.count if x in self.owners else 1 for x in variables), *self.rows))


@dataclass(frozen=True, eq=False)
class EliminationStep:
    """The sum over one variable: the factors that hold it, their total by its rows, and what is left."""

    variable: Variable
    parts: Sequence[Factor]
    total: Factor
    result: Factor


def check_table_size(variables: Iterable[Variable], rows: Shape) -> None:
    variables = sorted(variables)
    if (size := _get_table_size(variables, rows)) > MAX_TABLE_SIZE:
        raise LimitError(
            f"summing out {_format_names(variables)} needs a table of {size:,} numbers, and the limit is "
            f"{MAX_TABLE_SIZE:,}. Narrow the support, or draw the site in an fe.Guide"
        )


def _get_table_size(variables: Iterable[Variable], rows: Shape) -> int:
    return math.prod(x.count for x in variables) * math.prod(rows)


def _format_names(variables: Iterable[Variable]) -> str:
    return " and ".join(repr(x.name) for x in variables)


def eliminate_variables(variables: Sequence[Variable], factors: Sequence[Factor]) -> list[EliminationStep]:
    """Sum out every variable, taking at each step the one with the smallest table."""
    holding = {x: [factor for factor in factors if x in factor.owners] for x in variables}
    links = {x: _find_row_links(x, parts) for x, parts in holding.items()}
    steps = []
    while holding:
        ready = {x: found for x, found in links.items() if found is not None}
        if not ready:
            raise ModelError(
                f"the discrete sites {_format_names(holding)} cannot be summed out, since each element of "
                "one meets several elements of another, as when their plates cross. Draw one in an fe.Guide"
            )
        variable = min(ready, key=lambda x: _get_table_size(ready[x], x.rows))
        parts = holding.pop(variable)
        steps.append(step := _eliminate_variable(variable, parts, ready[variable]))
        del links[variable]
        for other in step.result.owners:
            holding[other] = [*(x for x in holding[other] if x not in parts), step.result]
            links[other] = _find_row_links(other, holding[other])
    return steps


def _get_variable_rows(factor: Factor, variable: Variable) -> np.ndarray:
    """Return each element's row of `variable`. Elements that do not depend on it get row 0."""
    return np.asarray(np.maximum(factor.owners[variable], 0))


def _find_row_links(variable: Variable, parts: Sequence[Factor]) -> dict[Variable, np.ndarray] | None:
    """Return the row of each other variable that shares a factor with each row, or None if not unique."""
    size = math.prod(variable.rows)
    links = {variable: np.arange(size)}
    for other in {x for part in parts for x in part.owners} - {variable}:
        sharing = [part for part in parts if other in part.owners]
        own_rows = np.concatenate([_get_variable_rows(part, variable).ravel() for part in sharing])
        other_rows = np.concatenate([part.owners[other].ravel() for part in sharing])
        own_rows, other_rows = own_rows[other_rows != NO_DEPENDENCE], other_rows[other_rows != NO_DEPENDENCE]
        links[other] = np.full(size, NO_DEPENDENCE)
        links[other][own_rows] = other_rows
        if (links[other][own_rows] != other_rows).any():
            return None
    return {x: rows.reshape(variable.rows) for x, rows in links.items()}


def _eliminate_variable(
    variable: Variable, parts: Sequence[Factor], links: Mapping[Variable, np.ndarray]
) -> EliminationStep:
    variables = sorted(links)
    check_table_size(variables, variable.rows)
    table = _add_by_row(variable, variables, [(part, part.table) for part in parts])
    rest = {x: rows for x, rows in links.items() if x != variable}
    return EliminationStep(
        variable,
        parts,
        Factor(table, variable.rows, links),
        Factor(_sum_out(table, variables, sorted(rest)), variable.rows, rest),
    )


def _sum_out(table: Node, variables: Sequence[Variable], kept: Sequence[Variable]) -> Node:
    summed = logsumexp_over(table, [axis for axis, x in enumerate(variables) if x not in kept])
    return reshape(summed, (*(x.count for x in kept), *table.shape[len(variables) :]))


def collapse_constant_axes(rows: np.ndarray) -> np.ndarray:
    """Cut to length 1 each axis along which an array does not change."""
    return rows[(*(slice(None if np.diff(rows, axis=axis).any() else 1) for axis in range(rows.ndim)), ...)]


def _add_by_row(
    variable: Variable, variables: Sequence[Variable], tables: Sequence[tuple[Factor, Node]]
) -> Node:
    """Add up tables, each laid out as its factor is, into the rows of one variable."""
    result, size = broadcast(constant(0.0), (*(x.count for x in variables), *variable.rows)), variable.rows
    for factor, table in tables:
        table, rows = factor.align_table(table, variables), _get_variable_rows(factor, variable)
        counts = table.shape[: len(variables)]
        collapsed = collapse_constant_axes(rows)
        if np.array_equal(collapsed.ravel(), np.arange(math.prod(size))):  # rows lie along whole axes
            table = sum_to(table, counts + collapsed.shape)
        else:
            flat = move_axis(reshape(table, (*counts, rows.size)), -1, 0)
            table = move_axis(add_at(flat, rows.ravel(), math.prod(size)), 0, -1)
        result += reshape(table, counts + size)
    return result


class Beliefs:
    """The marginals of the variables, by a backward pass of belief propagation through the steps."""

    def __init__(self, steps: Sequence[EliminationStep]) -> None:
        self._steps = {part: step for step in steps for part in step.parts}
        self._outside: dict[EliminationStep, Node] = {}
        for step in reversed(steps):
            rest = step.result
            others = self._build_cavity(rest) if rest.owners else broadcast(constant(0.0), rest.rows)
            self._outside[step] = rest.align_table(others, step.total.variables)

    def _build_cavity(self, factor: Factor) -> Node:
        """For each element of a factor, the log weights that all other elements give its variables."""
        step = self._steps[factor]
        variable, variables = step.variable, step.total.variables

        def gather_by_element(table: Node) -> Node:
            flat = reshape(table, (*table.shape[: len(variables)], math.prod(variable.rows)))
            return take(flat, _get_variable_rows(factor, variable), -1)

        # -inf cannot be subtracted again, so such terms are counted apart.
        finite = {part: ew.where(ew.equal(part.table, -math.inf), 0, part.table) for part in step.parts}
        zeros = {part: ew.equal(part.table, -math.inf) for part in step.parts}
        weights, zero_counts = (
            gather_by_element(_add_by_row(variable, variables, list(tables.items())))
            - factor.align_table(tables[factor], variables)
            for tables in (finite, zeros)
        )
        table = ew.where(zero_counts, -math.inf, weights + gather_by_element(self._outside[step]))
        return _sum_out(table, variables, factor.variables)

    def probabilities(self, step: EliminationStep) -> Node:
        """Return the probability of each value of a step's variable, with shape (count, *rows)."""
        table = _sum_out(step.total.table + self._outside[step], step.total.variables, [step.variable])
        return ew.exp(table - logsumexp_over(table, [0]))

    def build_conditional_log_weights(self, factor: Factor) -> Node:
        """Return the log of each element's mean weight, under the weights of all the others."""
        others, variables = self._build_cavity(factor), factor.variables
        return _sum_out(others + factor.table, variables, []) - _sum_out(others, variables, [])
