"""The ELBO on fixed draws, as a smooth function of a flat vector."""

import numpy as np
from numpy.typing import ArrayLike

from fastelbo._native.arguments import check_draw_count, to_real_array
from fastelbo._native.elbo import estimate_elbo_on_target, get_family_kernels
from fastelbo._native.family_kernels import check_sample_size
from fastelbo.approximations.gaussian import FullRank, MeanField
from fastelbo.approximations.gaussian.base import Array
from fastelbo.model import Density
from fastelbo.seeds import Seed, make_generator

_MAX_LOG_SCALE = 700.0  # exp stays finite and normal within this


class ScipyObjective:
    """The negative ELBO and its exact gradient on fixed draws, for ``scipy.optimize.minimize(jac=True)``.

    The vector holds `loc`, the logs of the scales and then, for `FullRank`, the entries below the diagonal.
    An optimiser overfits the draws, so score its result with `elbo`. Where the density is not finite, the
    objective is infinite.

    Parameters
    ----------
    model : Density
    q : MeanField or FullRank
        The family, and the starting point.
    draws : int, optional
        Rounded up to an even number, since they are antithetic. By default 256, and for `FullRank` at
        least 8 for each dimension.
    seed : int or numpy.random.Generator, optional
    threads : int, optional

    Attributes
    ----------
    x0 : ndarray
        The vector for `q`.

    Examples
    --------
    >>> import fastelbo as fe
    >>> from scipy.optimize import minimize
    >>> model = fe.from_gradient(lambda z: (-2 * (z - 3) @ (z - 3), -4 * (z - 3)), dim=1)
    >>> objective = ScipyObjective(model, fe.MeanField([0], [1]), seed=0)
    >>> q = objective.to_q(minimize(objective, objective.x0, jac=True).x)
    >>> q.mean.round(3), q.sd.round(3)
    (array([3.]), array([0.5]))
    """

    def __init__(
        self,
        model: Density,
        q: MeanField | FullRank,
        *,
        draws: int | None = None,
        seed: Seed = None,
        threads: int | None = None,
    ) -> None:
        if not isinstance(q, MeanField | FullRank):
            raise TypeError(f"q must be a MeanField or a FullRank, not {type(q).__name__}")
        get_family_kernels(model, q)
        self._model, self._threads, self._is_full_rank = model, threads, isinstance(q, FullRank)
        pair_count = (
            check_draw_count(max(256, 8 * q.dim * self._is_full_rank) if draws is None else draws) + 1
        ) // 2
        if self._is_full_rank and pair_count < q.dim:
            raise ValueError(f"with draws below {2 * q.dim}, a full-rank objective has no minimum")
        check_sample_size(2 * pair_count, q.dim)
        half_noise = make_generator(seed).standard_normal((pair_count, q.dim))
        # Matching the moments makes the optimum exact for a Gaussian posterior in the family.
        if isinstance(q, FullRank):
            half_noise = np.linalg.qr(half_noise)[0] * np.sqrt(pair_count)
            self._lower_indices = np.tril_indices(q.dim, -1)
            self.x0 = np.concatenate(
                [q.loc, np.log(np.diag(q.scale_tril)), q.scale_tril[self._lower_indices]]
            )
        else:
            half_noise /= np.sqrt(np.mean(half_noise**2, axis=0))
            self.x0 = np.concatenate([q.loc, np.log(q.scale)])
        self._noise = np.concatenate([half_noise, -half_noise])

    def _split_vector(self, x: ArrayLike) -> list[Array]:
        x = to_real_array(x, "x")
        if x.shape != self.x0.shape:
            raise ValueError(f"x must have shape {self.x0.shape}, not {x.shape}")
        return np.split(x, [self._model.dim, 2 * self._model.dim])

    def to_q(self, x: ArrayLike) -> MeanField | FullRank:
        """Return the approximation whose parameters are the vector `x`."""
        loc, log_scale, lower_entries = self._split_vector(x)
        if not self._is_full_rank:
            return MeanField(loc, np.exp(log_scale))
        scale_tril = np.diag(np.exp(log_scale))
        scale_tril[self._lower_indices] = lower_entries
        return FullRank(loc, scale_tril)

    def __call__(self, x: ArrayLike) -> tuple[float, Array]:
        log_scale = self._split_vector(x)[1]
        if (np.abs(log_scale) < _MAX_LOG_SCALE).all():
            target, q = self._model._target(True, False), self.to_q(x)
            estimate, q_gradient = estimate_elbo_on_target(
                target, q, gradient=True, noise=self._noise, threads=self._threads, estimator="entropy"
            )
            assert q_gradient is not None
            scale = np.diag(q_gradient.scale_tril) if self._is_full_rank else q_gradient.scale
            lower_entries = q_gradient.scale_tril[self._lower_indices] if self._is_full_rank else np.empty(0)
            with np.errstate(over="ignore"):
                gradient = np.concatenate([q_gradient.loc, scale * np.exp(log_scale), lower_entries])
            if np.isfinite(estimate.value) and np.isfinite(gradient).all():
                return -estimate.value, -gradient
        return np.inf, np.zeros(self.x0.shape)
