"""The draws that `elbo` would use, and their weights, a bounded number at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_draw_count, derive_seed_key
from fastelbo._native.elbo import compute_log_weights_on_target, elbo
from fastelbo._native.family_kernels import check_noise
from fastelbo._native.noise import standard_normal
from fastelbo.approximations.gaussian.base import Array, Family
from fastelbo.model import Density
from fastelbo.seeds import Seed

_CHUNK_ELEMENTS = 1 << 19


def iterate_noise_chunks(
    q: Family, draws: int | None, seed: Seed, noise: ArrayLike | None, default_draws: int
) -> Iterator[Array]:
    """Check the public arguments, and give their noise as (rows, noise_dim) arrays."""
    chunk_size = 16 * max(1, _CHUNK_ELEMENTS // (16 * max(1, q.noise_dim)))
    if noise is not None:
        rows = check_noise(noise, q.noise_dim, draws, seed)
        return (rows[first : first + chunk_size] for first in range(0, len(rows), chunk_size))
    draw_count, key = default_draws if draws is None else check_draw_count(draws), derive_seed_key(seed)
    return (
        standard_normal(key, min(chunk_size, draw_count - first), q.noise_dim, first)
        for first in range(0, draw_count, chunk_size)
    )


def compute_log_weights(model: Density, q: Family, noise: Array, threads: int | None) -> Array:
    """Return log p - log q for each row of noise. A NaN or +inf raises the error that `elbo` raises."""
    values = compute_log_weights_on_target(model._target(True, False), q, noise=noise, threads=threads)
    if not values.max() < np.inf:
        elbo(model, q, noise=noise, threads=threads)
        z = q.sample(noise=noise[[np.argmin(values < np.inf)]])[0]
        raise model._make_non_finite_error("the log weight is not finite", z)
    return values
