"""Random NumPy programs, which run alike on arrays and on traced values."""

import math

import numpy as np
from scipy import linalg, special

import fastelbo as fe

# Around the lengths at which the compiler stops unrolling, tiles a product, and merges rows.
LENGTHS = [1, 2, 2, 3, 3, 5, 9, 12, 70, 1100]
MAX_ELEMENTS = 20_000
UNARY = [
    np.tanh,
    np.sin,
    special.expit,
    special.log_expit,
    np.negative,
    lambda x: np.exp(np.sin(x)),
    lambda x: np.log(2 + np.cos(x)),
    lambda x: np.log1p(x**2),
    lambda x: np.sqrt(1 + x * x),
    lambda x: np.where(x > 0.37, np.log(x) * (x - 0.37) ** 2, 0.0),
]
BINARY = [np.add, np.subtract, np.multiply, np.logaddexp, lambda x, y: x / (2 + np.sin(y))]


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def draw_shape(rng):
    while math.prod(shape := tuple(choose_option(rng, LENGTHS) for _ in range(rng.integers(4)))) > 4000:
        pass
    return shape


def draw_data(rng, shape):
    """Half the time, the values repeat."""
    return rng.normal(size=shape) if rng.random() < 0.5 else rng.integers(3, size=shape) * 0.7 - 0.6


def draw_operand(rng, pool, shape):
    """Something that broadcasts with `shape`."""

    def is_broadcastable(x):
        return all(a == b or 1 in (a, b) for a, b in zip(np.shape(x)[::-1], shape[::-1], strict=False))

    if rng.random() < 0.3:
        return draw_data(rng, tuple(n if rng.random() < 0.8 else 1 for n in shape))
    return choose_option(
        rng,
        [x for x in pool if is_broadcastable(x) and x.size * math.prod(shape) < 50 * MAX_ELEMENTS]
        or [pool[0].sum()],
    )


def apply_unary(rng, pool, x, axis):
    return choose_option(rng, UNARY)(x)


def apply_binary(rng, pool, x, axis):
    return choose_option(rng, BINARY)(x, draw_operand(rng, pool, x.shape))


def apply_outer_product(rng, pool, x, axis):
    return (
        np.expand_dims(x, axis) * np.expand_dims(x, axis + 1) if x.size * x.shape[axis] < MAX_ELEMENTS else x
    )


def apply_reduction(rng, pool, x, axis):
    reduction = choose_option(rng, [np.mean, np.mean, special.logsumexp, np.max])
    return reduction(x, axis=choose_option(rng, [axis, axis, None]), keepdims=bool(rng.integers(2)))


def apply_slice(rng, pool, x, axis):
    keys = [0, -1, slice(1, None), slice(None, -1), slice(None, None, -1), slice(None, None, 2)]
    return x[(slice(None),) * axis + (choose_option(rng, keys if x.shape[axis] > 1 else keys[:2]),)]


def apply_gather(rng, pool, x, axis):
    if rng.random() < 0.3:
        shape = (*x.shape[:axis], choose_option(rng, [1, 2]), *x.shape[axis + 1 :])
        return np.take_along_axis(x, rng.integers(x.shape[axis], size=shape), axis)
    return np.take(x, rng.integers(-x.shape[axis], x.shape[axis], size=choose_option(rng, LENGTHS)), axis)


def apply_reshape(rng, pool, x, axis):
    return choose_option(rng, [x.transpose(rng.permutation(x.ndim)), x.reshape(x.shape[::-1]), x.ravel()])


def apply_concatenation(rng, pool, x, axis):
    return choose_option(rng, [np.stack, np.concatenate])(
        [x, np.cos(x), draw_data(rng, x.shape)][: rng.integers(2, 4)], axis
    )


def apply_cumsum(rng, pool, x, axis):
    return np.cumsum(x, axis) / x.shape[axis]


def apply_matmul(rng, pool, x, axis):
    x, n = np.moveaxis(x, axis, -1), x.shape[axis]
    others = [y for y in pool if y.ndim in (1, 2) and len(y) == n and x.size * y.size < MAX_ELEMENTS * n * n]
    if others and rng.random() < 0.4:
        return x @ choose_option(rng, others) / n
    matrix = draw_data(rng, (choose_option(rng, LENGTHS[:-1] if n > 100 else LENGTHS), n))
    matrix *= rng.random(matrix.shape) < choose_option(rng, [1, 1, 0.05])
    return (matrix @ x if x.ndim == 1 else x @ matrix.T) / math.sqrt(n)


def apply_mask(rng, pool, x, axis):
    mask = rng.random(x.shape[axis:][:1] + (1,) * (x.ndim - axis - 1)) < 0.6
    return np.where(mask, x, choose_option(rng, [0.0, np.sin(x)]))


def apply_squared_residual(rng, pool, x, axis):
    return ((draw_data(rng, x.shape) - x) / (2 + np.sin(pool[0].mean()))) ** 2


def apply_factorisation(rng, pool, x, axis):
    if x.ndim < 2 or x.shape[-2] > 12:
        return x
    square = x @ np.swapaxes(x, -1, -2) / x.shape[-1] + np.eye(x.shape[-2])
    choice = rng.integers(4)
    if choice == 0:
        return np.linalg.slogdet(square)[1]
    if choice == 1:
        return np.linalg.solve(square + 0.3 * np.tri(x.shape[-2]), x)
    factor = np.linalg.cholesky(square)
    if choice == 2 or x.ndim > 2:
        return factor
    return linalg.solve_triangular(factor, x, lower=True, trans=choose_option(rng, "NT"))


def apply_constant_matrix(rng, pool, x, axis):
    n, scale = x.shape[0], 2 + np.sin(pool[0].mean())
    if x.ndim > 2 or n > 70:
        return x
    root = draw_data(rng, (n, n))
    square = root @ root.T / n + np.eye(n)
    choice = rng.integers(3)
    if choice == 0:
        return np.sum(x * ((root / n) @ (scale * x)), axis=0)
    return np.linalg.solve(square / scale, x) if choice == 1 else np.linalg.cholesky(scale * square) @ x


def apply_row_duplication(rng, pool, x, axis):
    """Many rows that differ in a few groups, and in data of degree one or two."""
    rows = np.take(x, rng.integers(min(3, x.shape[axis]), size=min(90, 1 + MAX_ELEMENTS // x.size)), axis)
    return (np.sin(rows) - draw_data(rng, rows.shape) * pool[0].mean()) ** rng.integers(1, 3)


def apply_scan(rng, pool, x, axis):
    x, shared, mix = np.moveaxis(x, axis, 0), choose_option(rng, pool), choose_option(rng, BINARY)
    table = shared.ravel()
    index, reverse = rng.integers(len(table), size=len(x)), bool(rng.integers(2))

    def step(carry, inputs):
        (a, b), (row, k) = carry, inputs
        return (
            0.5 * b,
            np.tanh(0.3 * mix(a, np.sin(row)) + np.take_along_axis(table, k[None], 0)[0]),
        ), a * shared.mean()

    (last, _), path = fe.scan(step, (x[0], np.ones(x.shape[1:])), (x, index), reverse=reverse)
    return choose_option(rng, [last, path, path + last])


STEPS = (
    [apply_unary] * 3
    + [apply_binary] * 4
    + [
        apply_outer_product,
        apply_reduction,
        apply_reduction,
        apply_slice,
        apply_gather,
        apply_gather,
        apply_reshape,
        apply_concatenation,
    ]
)
STEPS += [
    apply_cumsum,
    apply_matmul,
    apply_matmul,
    apply_mask,
    apply_squared_residual,
    apply_factorisation,
    apply_scan,
]
STEPS += [apply_constant_matrix, apply_row_duplication]


def make_random_program(seed, steps):
    """Give a scalar function of a vector, and the vector's length."""
    rng = np.random.default_rng(seed)
    shapes = [draw_shape(rng) for _ in range(3)]
    ends = np.cumsum([math.prod(shape) for shape in shapes])

    def program(z):
        rng = np.random.default_rng([seed, 1])
        pool = [
            z[end - math.prod(shape) : end].reshape(shape) for end, shape in zip(ends, shapes, strict=True)
        ]
        total = 0.0
        for _ in range(steps):
            x = choose_option(rng, pool[-4:])
            x = x if x.ndim else x[None]
            result = choose_option(rng, STEPS)(rng, pool, x, int(rng.integers(x.ndim)))
            if result.size <= MAX_ELEMENTS and result.ndim <= 4:
                pool.append(result)
                total = total + (result.mean() if rng.random() < 0.5 else 0.0)
        return total + np.sin(pool[-1]).mean()

    return program, int(ends[-1])
