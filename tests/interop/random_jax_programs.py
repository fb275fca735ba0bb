"""Seeded random JAX programs of two arrays, under vmap, grad, jvp, jit, scan and cond.

Every axis has the same length, so that a mistranslated axis gives a wrong value and not a shape error, and so
that JAX's cache of compiled primitives hits.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special

SIZE = 3
INDEX = np.array([2, 0, 2])
DATA = np.array([[0.7, -1.3, 0.0], [2.1, 0.4, -0.6], [0.0, 1.6, -0.9]])


class Program(NamedTuple):
    """`function` maps two arrays of one shape to an array of that shape."""

    function: Callable
    text: str


def get_data(like):
    return DATA[(0,) * (2 - like.ndim)]


def to_probability(x):
    return 0.05 + 0.9 * special.expit(x)


def to_integer(x):
    return jnp.floor(4 * jnp.sin(x) + 0.137).astype(int)


def make_regular_matrix(x):
    return jnp.sin(x) + 4 * np.eye(SIZE)


def make_covariance(x):
    return jnp.sin(x) @ jnp.sin(x).T + np.eye(SIZE)


ELEMENTWISE_OPS = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: jnp.tanh(a * b),
    "divide": lambda a, b: a / (1 + b**2),
    "power": lambda a, b: to_probability(a) ** jnp.sin(b),
    "data": lambda a, b: get_data(a) * a + b,
    "softplus": lambda a, b: jax.nn.softplus(a) - b,
    "log_sigmoid": lambda a, b: jax.nn.log_sigmoid(a - b / 3),
    "relu": lambda a, b: jax.nn.relu(a + 0.137) + b,
    "logaddexp": jnp.logaddexp,
    "xlogy": lambda a, b: special.xlogy(a, to_probability(b)),
    "xlogy_data": lambda a, b: special.xlogy(get_data(a), to_probability(b)) + a,
    "xlog1py": lambda a, b: special.xlog1py(a, to_probability(b)),
    "logit": lambda a, b: special.logit(to_probability(a)) * jnp.cos(b),
    "ndtr": lambda a, b: special.ndtr(a) + special.erf(b),
    "gammaln": lambda a, b: special.gammaln(3 * to_probability(a)) + b,
    "where": lambda a, b: jnp.where(a > 0.137, a, b / 2),
    "clip": lambda a, b: jnp.clip(a, -0.731, 0.613) + jnp.maximum(b, -0.291),
    "remainder": lambda a, b: (a + 0.0137) % 0.713 + b,
    "floor_divide": lambda a, b: to_integer(a) // to_integer(b) + a,
    "integer_remainder": lambda a, b: to_integer(a) % to_integer(b) + lax.div(to_integer(b), -3) * a,
    "integer_data": lambda a, b: jnp.asarray(10 * get_data(a), int) // -4 * a + b,
    "boolean": lambda a, b: ((a > 0.137) ^ (b < 0.291)) * a + b,
}
AXIS_OPS = {
    "logsumexp": lambda a, b, axis: special.logsumexp(a, axis, keepdims=True) + b,
    "logsumexp_reduced": lambda a, b, axis: special.logsumexp(a, axis) * jnp.cos(b),
    "softmax": lambda a, b, axis: jax.nn.softmax(a, axis) + jax.nn.log_softmax(b, axis),
    "sum": lambda a, b, axis: a.mean(axis) + b,
    "max": lambda a, b, axis: (a + get_data(a) / 7).max(axis, keepdims=True) * jnp.cos(b),
    "cumsum": lambda a, b, axis: jnp.cumsum(a, axis) / 2 + jnp.cumsum(b > 0.137, axis),
    "cumprod": lambda a, b, axis: jnp.cumprod(to_probability(a), axis) + b,
    "take": lambda a, b, axis: jnp.take(a, INDEX, axis) + jnp.flip(b, axis),
    "roll": lambda a, b, axis: jnp.roll(a, 1, axis) - b,
    "scatter": lambda a, b, axis: a.at[INDEX].add(jnp.sin(b)),
    "set": lambda a, b, axis: a.at[::2].set(b[1:]),
    "window": lambda a, b, axis: lax.dynamic_update_slice_in_dim(
        a, lax.dynamic_slice_in_dim(b, 5, 2, axis), 0, axis
    ),
    "scan": lambda a, b, axis: lax.scan(lambda c, x: (jnp.tanh(c + x), c * x), b[0], a, reverse=axis > 0)[1],
}
VECTOR_OPS = {
    "convolve": lambda a, b: jnp.convolve(jnp.sin(a), b, "same"),
    "solve_data": lambda a, b: jnp.linalg.solve(DATA + 4 * np.eye(SIZE), a) + b,
    "outer": lambda a, b: jnp.linalg.solve(make_regular_matrix(jnp.outer(a, b)), b),
    "det": lambda a, b: jnp.linalg.det(make_regular_matrix(jnp.outer(a, b))) / 60 * b,
}
MATRIX_OPS = {
    "matmul": lambda a, b: jnp.sin(a) @ b.T,
    "solve": lambda a, b: jnp.linalg.solve(make_regular_matrix(a), b),
    "inv": lambda a, b: jnp.linalg.inv(make_regular_matrix(a)) + b,
    "slogdet": lambda a, b: jnp.linalg.slogdet(make_regular_matrix(a))[1] / 4 * b,
    "cholesky": lambda a, b: linalg.solve_triangular(jnp.linalg.cholesky(make_covariance(a)), b, lower=True),
}


def choose_item(rng, items):
    return list(items)[rng.integers(len(items))]


def generate_operation(rng, ndim):
    tables = [[ELEMENTWISE_OPS], [ELEMENTWISE_OPS, AXIS_OPS, AXIS_OPS, VECTOR_OPS]]
    table = choose_item(rng, [*tables, [ELEMENTWISE_OPS, AXIS_OPS, AXIS_OPS, MATRIX_OPS]][ndim])
    name = choose_item(rng, table)
    if table is not AXIS_OPS:
        return Program(table[name], name)
    axis = int(rng.integers(ndim))
    return Program(lambda a, b: table[name](a, b, axis), f"{name}[{axis}]")


def generate_vmap(rng, ndim, depth):
    inner = generate_program(rng, ndim - 1, depth)
    axes = [int(axis) for axis in rng.integers(ndim, size=2)]
    if rng.random() < 0.5:
        axes[rng.integers(2)] = None
    out_axis = int(rng.integers(ndim))

    def apply_mapped(*arrays):
        operands = [x[1] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]
        return jax.vmap(inner.function, tuple(axes), out_axis)(*operands)

    return Program(apply_mapped, f"vmap({inner.text}, {axes}, {out_axis})")


def generate_program(rng, ndim, depth):
    """Return a program of arrays with `ndim` axes, in which at most `depth` transformations are nested."""
    if depth == 0:
        return generate_operation(rng, ndim)
    kind = choose_item(rng, ["vmap"] * 4 * (ndim > 0) + ["grad", "grad", "jvp", "jit", "compose", "cond"])
    if kind == "vmap":
        return generate_vmap(rng, ndim, depth - 1)
    f, text = generate_program(rng, ndim, depth - 1)
    if kind == "jit":
        return Program(jax.jit(lambda a, b: f(a, b)), f"jit({text})")
    if kind == "jvp":
        return Program(lambda a, b: jax.jvp(f, (a, b), (b, jnp.cos(a)))[1], f"jvp({text})")
    if kind == "grad":
        argument = int(rng.integers(2))
        gradient = jax.grad(lambda a, b: jnp.sin(f(a, b)).sum(), argument)
        return Program(gradient, f"grad({text}, {argument})")
    g, other_text = generate_operation(rng, ndim)
    if kind == "cond":
        return Program(lambda a, b: lax.cond(a.sum() > 0.137, f, g, a, b), f"cond({text}, {other_text})")
    return Program(lambda a, b: f(g(b, a), b), f"compose({text}, {other_text})")
