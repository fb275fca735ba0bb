"""Random densities over rows of data that repeat, are sparse or are masked, which trigger the rewrites."""

import numpy as np
from scipy import special

DIM = 64


class RandomRows:
    """Builds an expression whose shape broadcasts to `shape`. Equal seeds give equal expressions."""

    def __init__(self, seed, z):
        self.rng, self.z, self.history = np.random.default_rng(seed), z, []
        self.shape = self.choose_option([(60,), (300, 4), (3, 400), (36, 36), (2, 200, 3), (1100,)])
        self.groups = self.rng.integers(self.choose_option([1, 2, 5]), size=max(self.shape))

    def choose_option(self, options):
        return options[self.rng.integers(len(options))]

    def draw_shape(self):
        return tuple(self.choose_option([n, n, 1]) for n in self.shape)

    def draw_data(self, shape=None):
        shape, rng = shape or self.draw_shape(), self.rng
        return self.choose_option(
            [
                lambda: rng.normal(size=shape),
                lambda: rng.integers(3, size=shape) - 0.5,
                lambda: rng.normal(size=shape) * (rng.random(shape) < 0.03),
                lambda: np.broadcast_to(rng.normal(size=shape[-1]), shape),
                lambda: np.full(shape, 0.7),
            ]
        )()

    def draw_latent(self):
        z, axis = self.z[self.rng.permutation(DIM)], self.rng.integers(len(self.shape))
        n, along = self.shape[axis], [-1 if k == axis else 1 for k in range(len(self.shape))]
        columns = self.choose_option([2, 20])
        return self.choose_option(
            [
                lambda: z[0],
                lambda: np.broadcast_to(z[0], self.draw_shape()),
                lambda: (z[:n] if n < DIM else z[self.groups]).reshape(along),
                lambda: z[:5][self.groups[:n]].reshape(along),
                lambda: self.draw_data((*self.draw_shape(), columns)) @ z[:columns],
            ]
        )()

    def draw_full_expression(self, depth):
        return np.broadcast_to(self.draw_expression(depth), self.shape)

    def draw_solve(self, depth):
        n = min(self.shape)
        square = self.rng.normal(size=(n, n)) / n + 3 * np.eye(n)
        x = np.moveaxis(self.draw_full_expression(depth), self.shape.index(n), -1)[..., None]
        scale = self.choose_option([1.0, -np.exp(self.z[0])])
        matrices = self.choose_option([square, np.broadcast_to(square, (*x.shape[:-2], n, n))])
        return np.moveaxis(np.linalg.solve(scale * matrices, x)[..., 0], -1, self.shape.index(n))

    def draw_expression(self, depth):
        if depth == 0:
            return self.choose_option(
                [
                    self.draw_data,
                    self.draw_latent,
                    self.draw_latent,
                    lambda: self.choose_option(self.history or [0.3]),
                ]
            )()

        def x():
            return self.draw_expression(self.choose_option([0, depth - 1, depth - 1]))

        axis = int(np.argmin(self.shape))
        options = [
            lambda: x() + x(),
            lambda: self.draw_data() - x(),
            lambda: x() * x(),
            lambda: x() * self.draw_data(),
            lambda: x() ** 2,
            lambda: x() / np.exp(self.draw_latent()),
            lambda: self.choose_option([np.sin, special.expit, np.abs])(x()),
            lambda: np.where(self.draw_data() > 0, x(), self.choose_option([x, float])()),
            lambda: np.where(self.draw_latent() > 0, x(), x()),
        ]
        if min(self.shape) < 40:
            options += [
                lambda: self.choose_option([np.mean, np.max])(
                    self.draw_full_expression(depth - 1), axis=axis, keepdims=True
                ),
                lambda: np.flip(np.cumsum(self.draw_full_expression(depth - 1), axis), axis),
                lambda: self.draw_solve(depth - 1),
                lambda: self.draw_full_expression(depth - 1).T if self.shape == self.shape[::-1] else x(),
            ]
        self.history.append(self.choose_option(options)())
        return self.history[-1]


def make_random_density(seed):
    def log_density(z):
        rows = RandomRows(seed, z)
        return sum(np.sum(rows.draw_full_expression(depth)) for depth in (2, 3)) + z[0]

    return log_density
