"""Values and derivatives of a function of a table's point: exactly, and through a traced graph."""

import functools

import mpmath as mp
import numpy as np

from fastelbo.distributions import biject_to, constraints
from fastelbo.graph.gradient import build_gradient
from fastelbo.graph.node import placeholder
from fastelbo.graph.tracing import Tracer, to_node
from fastelbo.graph.traversal import Interpreter

# Values reach 1e200, and a difference quotient takes 30 more digits.
use_high_precision = functools.partial(mp.workdps, 250)
to_mp = np.vectorize(lambda x: mp.mpf(float(x)), otypes=[object])

# An array is perturbed only within the first of these manifolds that contains it.
_MANIFOLDS = [
    constraints.corr_matrix,
    constraints.positive_definite,
    constraints.lower_cholesky,
    constraints.simplex,
    constraints.zero_sum(1),
]


def list_differentiable_indices(row, point):
    """List the indices in a point that have a gradient."""
    first = row.make(*point[1:]).is_discrete
    return [i for i in range(first, len(point)) if i not in row.fixed]


def make_direction(x):
    """Return a step of the argument's own size, along which it stays valid."""
    x = np.asarray(x, float)
    if x.ndim == 0:
        return abs(x) or 1.0
    noise = np.random.default_rng(x.size).normal
    for manifold in _MANIFOLDS:
        is_square = x.ndim == 1 or x.shape[0] == x.shape[1]
        if manifold.event_dim == x.ndim and is_square and abs(x).max() > 1e-3 and manifold.check(x):
            transform = biject_to(manifold)
            other = np.round(transform(noise(size=transform.inverse_shape(x.shape))) * 1024) / 1024
            if x.ndim == 1:
                other[0] += x.sum() - other.sum()
            return other - x
    return noise(size=x.shape) * np.where(x == 0, 1, x)


def evaluate_exact(function, point, indices=()):
    """Return the value, and the derivative along `make_direction` of each argument at `indices`."""
    with use_high_precision():
        arguments = [to_mp(x)[()] for x in point]

        def evaluate_perturbed(i, step):
            return function(
                *arguments[:i], arguments[i] + to_mp(make_direction(point[i]))[()] * step, *arguments[i + 1 :]
            )

        step = mp.mpf(10) ** -30
        derivatives = [
            float((evaluate_perturbed(i, step) - evaluate_perturbed(i, -step)) / (2 * step)) for i in indices
        ]
        return float(function(*arguments)), derivatives


def compute_directional_derivatives(gradients, point, indices):
    return [np.sum(g * make_direction(point[i])) for g, i in zip(gradients, indices, strict=True)]


def evaluate_traced(function, point, indices):
    """Return the value and the gradients, with the arguments at `indices` traced and the rest as data."""
    inputs = {i: placeholder(f"x{i}", np.shape(point[i])) for i in indices}
    output = to_node(
        np.sum(function(*(Tracer(inputs[i]) if i in inputs else x for i, x in enumerate(point))))
    )
    nodes = list(inputs.values())
    run = Interpreter(nodes, [output, *build_gradient(output, nodes)])
    value, *gradients = (x[0] for x in run(*(np.asarray(point[i], float)[None] for i in indices)))
    return value, gradients
