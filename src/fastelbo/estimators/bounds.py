"""Lower bounds that average importance weights w = p / q in groups of k, and so are tighter than the ELBO."""

import numbers
from typing import Any

from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_draw_count, check_positive_integer
from fastelbo._native.elbo import (
    DEFAULT_GRADIENT_DRAWS,
    DEFAULT_VALUE_DRAWS,
)
from fastelbo._native.estimate import Estimate
from fastelbo._native.family_kernels import Gradient, check_noise
from fastelbo.approximations.base import check_approximation
from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.guides import Guide
from fastelbo.model import Density
from fastelbo.seeds import Seed

_DEFAULT_GROUP_COUNT = 32  # enough for a standard error
# Above this, the rounding error of dividing by 1 - alpha exceeds the bound's gain over the ELBO.
_MAX_ALPHA_BELOW_ONE = 1 - 1e-8


def iw_elbo(
    model: Density,
    q: Family | Guide,
    *,
    k: int,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
) -> Estimate:
    """Estimate the importance-weighted bound, E[log of the mean of k weights p / q].

    It is the ELBO at k = 1, and rises to log p(x) as k grows.

    Parameters
    ----------
    model, q, seed, threads
        As for `elbo`.
    k : int
        The number of draws in a group.
    draws : int, optional
        The number over all groups, rounded up to a multiple of k. By default 1000, or 32 groups if that
        is more. With one group the standard error is infinite.
    noise : array_like, shape (draws, q.noise_dim), optional
        In place of `draws` and `seed`. Each k consecutive rows are a group.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)  # log p(x) is 0.92
    >>> q = fe.MeanField([0.0], [2.0])
    >>> [round(iw_elbo(model, q, k=k, draws=10_000, seed=0).value, 1) for k in (1, 100)]
    [0.1, 0.9]
    """
    return _estimate_lower_bound(
        model, q, check_positive_integer(k, "k"), 0.0, False, draws, seed, noise, threads
    )[0]


def iw_elbo_and_grad(
    model: Density,
    q: Family | Guide,
    *,
    k: int,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
) -> tuple[Estimate, Gradient]:
    """Estimate the importance-weighted bound and its doubly reparameterised gradient.

    The gradient is unbiased, keeps its signal-to-noise ratio as k grows, and is zero when q is the posterior.
    The arguments are those of `iw_elbo`, but `draws` is 64 by default, or one group if that is more.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> iw_elbo_and_grad(model, fe.MeanField([0.0], [1.0]), k=8, seed=0)[1]
    Gradient(loc=array([0.]), scale=array([0.]))
    """
    k = check_positive_integer(k, "k")
    return renyi_bound_and_grad(model, q, alpha=0, k=k, draws=draws, seed=seed, noise=noise, threads=threads)


def renyi_bound(
    model: Density,
    q: Family | Guide,
    *,
    alpha: float = 0.5,
    k: int | None = None,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
) -> Estimate:
    """Estimate the Rényi bound, E[log of the mean of k values of w^(1 - alpha)] / (1 - alpha).

    As k grows it rises to log p(x) less the Rényi divergence of order alpha from q to the posterior.

    Parameters
    ----------
    model, q, draws, seed, noise, threads
        As for `iw_elbo`.
    alpha : float, default 0.5
        From 0, which gives `iw_elbo`, to 1, which gives `elbo`.
    k : int, optional
        By default the draws form about 32 groups, so that more draws come closer to that limit.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> round(renyi_bound(model, fe.MeanField([1.0], [1.0]), draws=20_000, seed=0).value, 1)  # 0.92 - 1 / 4
    0.7
    """
    return _estimate_lower_bound(model, q, k, alpha, False, draws, seed, noise, threads)[0]


def renyi_bound_and_grad(
    model: Density,
    q: Family | Guide,
    *,
    alpha: float = 0.5,
    k: int | None = None,
    draws: int | None = None,
    seed: Seed = None,
    noise: ArrayLike | None = None,
    threads: int | None = None,
) -> tuple[Estimate, Gradient]:
    """Estimate the Rényi bound and, without bias, its doubly reparameterised gradient.

    The arguments are those of `renyi_bound`, but by default there are 64 draws, all in one group.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> renyi_bound_and_grad(model, fe.MeanField([1.0], [1.0]), seed=0)[1].loc.round(1)
    array([-0.5])
    """
    estimate, gradient = _estimate_lower_bound(model, q, k, alpha, True, draws, seed, noise, threads)
    assert gradient is not None
    return estimate, gradient


def _estimate_lower_bound(
    model: Density,
    q: Family | Guide,
    k: int | None,
    alpha: float,
    gradient: bool,
    draws: int | None,
    seed: Seed,
    noise: ArrayLike | None,
    threads: int | None,
) -> tuple[Estimate, Any]:
    alpha = check_alpha(alpha)
    k, draws = resolve_group_size(model, q, k, gradient, draws, seed, noise)
    if gradient:
        model._warn_of_jumps()
    return q._estimate_bound(model, k, alpha, gradient, (draws, seed, noise), threads)


def check_alpha(alpha: float) -> float:
    """Check an ``alpha`` argument."""
    if type(alpha) not in (float, int) and (isinstance(alpha, bool) or not isinstance(alpha, numbers.Real)):
        raise TypeError(f"alpha must be a number, not a {type(alpha).__name__}")
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be from 0 to 1, not {alpha}. For an upper bound, use chi_square_bound")
    return 1.0 if alpha > _MAX_ALPHA_BELOW_ONE else float(alpha)


def resolve_group_size(
    model: Density,
    q: Family | Guide,
    k: int | None,
    gradient: bool,
    draws: int | None,
    seed: Seed,
    noise: ArrayLike | None,
) -> tuple[int, int | None]:
    """Return k and the number of draws, which fill whole groups. That number is None if `noise` is given."""
    noise_dim = check_approximation(q)._get_noise_dim(model)
    group_count = 1 if gradient else _DEFAULT_GROUP_COUNT
    k = None if k is None else check_positive_integer(k, "k")
    if noise is not None:
        row_count = len(check_noise(noise, noise_dim, draws, seed))
        if k is None:
            k = row_count // max(count for count in range(1, group_count + 1) if row_count % count == 0)
        if row_count % k:
            raise ValueError(f"noise has {row_count} rows, which is not a multiple of k = {k}")
        return k, None
    default = DEFAULT_GRADIENT_DRAWS if gradient else DEFAULT_VALUE_DRAWS
    draws = max(default, group_count * (k or 1)) if draws is None else check_draw_count(draws)
    k = k or max(1, draws // group_count)
    return k, check_draw_count(draws + -draws % k)
