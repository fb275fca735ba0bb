"""The meaning of a ``seed`` argument, for code that draws with NumPy."""

import numpy as np

from fastelbo._native.arguments import derive_seed_key

type Seed = int | np.integer | np.random.Generator | None


def make_generator(seed: Seed) -> np.random.Generator:
    """Return a new generator that a seed determines. A Generator given as the seed is advanced.

    Examples
    --------
    >>> make_generator(1).random() == make_generator(1).random()
    True
    """
    return np.random.default_rng(derive_seed_key(seed))
