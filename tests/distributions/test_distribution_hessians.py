"""The second derivative of every row of the table, against mpmath."""

import mpmath as mp
import numpy as np
import pytest
from distribution_harness import list_differentiable_indices, make_direction, to_mp
from distribution_table import CENSORED, ROWS

from fastelbo.graph.node import placeholder
from fastelbo.graph.tracing import Tracer, to_node
from fastelbo.model.hessian import GraphHessian


def compute_expected(row, point, directions):
    with mp.workdps(60):
        step = mp.mpf(10) ** -18
        low, middle, high = (
            row.reference(
                *(to_mp(x)[()] + to_mp(directions.get(i, 0))[()] * (k * step) for i, x in enumerate(point))
            )
            for k in (-1, 0, 1)
        )
        return float((low - 2 * middle + high) / step**2)


def compute_actual(row, point, directions):
    inputs = {i: placeholder("x", np.shape(point[i])) for i in directions}
    value, *parameters = (Tracer(inputs[i]) if i in inputs else x for i, x in enumerate(point))
    hessian = GraphHessian(list(inputs.values()), to_node(np.sum(row.make(*parameters).log_prob(value))))
    z, v = (np.concatenate([np.ravel(arrays[i]) for i in inputs])[None] for arrays in (point, directions))
    return np.vdot(hessian.multiply_in_numpy(z, v), v)


DIFFERENTIABLE = [row for row in ROWS + CENSORED if list_differentiable_indices(row, row.points[0])]


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=lambda row: row.name)
def test_second_derivative_along_all_arguments(row):
    rng = np.random.default_rng(0)
    for point in row.points:
        indices = list_differentiable_indices(row, point)
        directions = {i: rng.uniform(0.5, 1.5) * make_direction(point[i]) for i in indices}
        expected = compute_expected(row, point, directions)
        assert compute_actual(row, point, directions) == pytest.approx(expected, rel=1e-9, abs=1e-10), point
