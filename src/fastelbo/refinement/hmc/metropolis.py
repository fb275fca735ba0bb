"""Metropolis moves of single coordinates, for the regions that no Hamiltonian trajectory reaches.

Those are the far side of a jump, the other end of an angle's interval, and the far tail of a density that has
no mean. Each move proposes a step in its own parameterisation, and is exact for any density.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
lazy from scipy import special

from fastelbo.approximations.gaussian import Family
from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import ModelError
from fastelbo.graph.ops import elementwise
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import Density, Model, discontinuities
from fastelbo.model.coordinates import split_by_site
from fastelbo.model.opaque import OpaqueDensity
from fastelbo.model.prior_draws import draw_prior_points
from fastelbo.refinement.context import RefinementContext

_SATURATED_COORDINATE = 30.0  # the logistic function is within 1e-13 of its limits here


@dataclass(frozen=True)
class MetropolisOptions:
    steps_per_coordinate: int = 3  # after each Hamiltonian transition
    step_range: tuple[int, int] = (4, 24)
    spread_factors: tuple[float, float] = (0.3, 2.0)  # on the narrowest and the widest spread, for step sizes
    prior_draw_count: int = 32
    max_cut_distance_sds: float = 5.0
    min_tail_ratio: float = 30.0  # of the farthest draw to the interquartile range; about 3 for a normal
    tail_step: float = 2.0  # in the logarithm of the distance from the median
    max_lag_nats: float = 20.0  # plus one for each latent; warm-up restarts a chain that is further behind


OPTIONS = MetropolisOptions()


@dataclass(frozen=True)
class CoordinateMove:
    """A random walk in one of `indices`, with a step size log-uniform between `min_steps` and `max_steps`."""

    indices: np.ndarray
    min_steps: Array
    max_steps: Array

    def propose(self, x: Array, choices: np.ndarray, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return proposals for `x`, the coordinates `indices[choices]`, and their log Hastings ratios."""
        return x + self._draw_steps(choices, rng), np.zeros(len(x))

    def _draw_steps(self, choices: np.ndarray, rng: np.random.Generator) -> Array:
        low, high = self.min_steps[choices], self.max_steps[choices]
        return low * (high / low) ** rng.random(len(choices)) * rng.standard_normal(len(choices))

    def _measure_spread(self, x: Array) -> Array:
        return np.median(np.abs(x - np.median(x, axis=0)), axis=0)

    def adapt(self, z: Array) -> CoordinateMove:
        """Set the smallest step sizes from the spread of the (chains, dim) points."""
        steps = OPTIONS.spread_factors[0] * self._measure_spread(z[:, self.indices])
        return replace(self, min_steps=np.where(steps > 0, np.minimum(steps, self.max_steps), self.min_steps))


class CircularMove(CoordinateMove):
    """A random walk around the circle whose fraction is expit(x), or a reflection across its cut."""

    def propose(self, x: Array, choices: np.ndarray, rng: np.random.Generator) -> tuple[Array, Array]:
        rotated = special.logit((special.expit(x) + self._draw_steps(choices, rng)) % 1)
        proposal = np.where(rng.random(len(x)) < 0.5, -x, rotated)
        return proposal, 2 * (_compute_log_cosh(proposal / 2) - _compute_log_cosh(x / 2))

    def _measure_spread(self, x: Array) -> Array:
        resultant = np.abs(np.exp(2j * math.pi * special.expit(x)).mean(axis=0))
        return np.sqrt(np.maximum(-2 * np.log(resultant), 0)) / (2 * math.pi)


@dataclass(frozen=True)
class TailMove(CoordinateMove):
    """A random walk in arcsinh((x - centres) / widths), where polynomial tails are exponential."""

    centres: Array = field(kw_only=True)
    widths: Array = field(kw_only=True)

    def propose(self, x: Array, choices: np.ndarray, rng: np.random.Generator) -> tuple[Array, Array]:
        centre, width = self.centres[choices], self.widths[choices]
        start = np.arcsinh((x - centre) / width)
        end = rng.choice([-1, 1], len(x)) * start + self._draw_steps(choices, rng)
        return centre + width * np.sinh(end), _compute_log_cosh(end) - _compute_log_cosh(start)

    def adapt(self, z: Array) -> CoordinateMove:
        return self


def _compute_log_cosh(x: Array) -> Array:
    """Up to a constant."""
    return np.logaddexp(x, -x)


@np.errstate(all="ignore")
def apply_moves(context: RefinementContext, moves: tuple[CoordinateMove, ...], z: Array) -> Array:
    """Move the (chains, dim) points `z` in place, and return their log densities."""

    def evaluate(points: Array) -> Array:
        context.spend(len(points))
        values, gradients = context.target(points, threads=context.threads)
        return np.where(np.isfinite(values + gradients.sum(axis=1)), values, -np.inf)

    rng, rows, values = context.rng, np.arange(len(z)), evaluate(z)
    for move in moves:
        for _ in range(np.clip(OPTIONS.steps_per_coordinate * len(move.indices), *OPTIONS.step_range)):
            choices = rng.integers(len(move.indices), size=len(z))
            columns = move.indices[choices]
            current = z[rows, columns]
            proposal, log_ratios = move.propose(current, choices, rng)
            z[rows, columns] = np.where(np.isfinite(proposal), proposal, current)
            new_values = evaluate(z)
            is_accepted = new_values - values + log_ratios > -rng.standard_exponential(len(z))
            z[rows, columns] = np.where(is_accepted, z[rows, columns], current)
            values = np.where(is_accepted, new_values, values)
    return values


def needs_metropolis_moves(model: Density, q: Family) -> bool:
    """Whether the posterior may have mass that no local check of q can see."""
    return bool(model._jump_sites) or make_circular_move(model, q) is not None


def make_jump_move(context: RefinementContext, q: Family, z: Array) -> CoordinateMove | None:
    """Return a move for the coordinates in which the density jumps. Without a graph, probe around `z`."""
    model, spread = context.model, np.maximum(q.sd, 1)
    columns = [x.ravel() for x in split_by_site(model, np.arange(model.dim)).values()]
    if isinstance(model, Model):
        columns = [x for name, x in zip(model.site_shapes, columns, strict=True) if name in model._jump_sites]
        if columns:  # a gradient that omits the jumps may have left q at its initial width
            prior = draw_prior_points(list(model.sites.values()), OPTIONS.prior_draw_count, context.rng)
            spread = np.maximum(spread, np.median(np.abs(prior - q.mean), axis=0))
    elif _has_jump_between(context, z, np.arange(model.dim)):
        columns = [x for x in columns if _has_jump_between(context, z, x)]
    else:
        columns = []
    if not columns:
        return None
    indices, (low, high) = np.concatenate(columns), OPTIONS.spread_factors
    return CoordinateMove(indices, low * q.sd[indices], high * spread[indices])


def _has_jump_between(context: RefinementContext, z: Array, columns: np.ndarray) -> bool:
    def evaluate(points: Array) -> tuple[Array, Array | None]:
        context.count_gradients(len(points))
        return context.target(points, threads=context.threads)

    offsets = np.zeros((min(len(z) // 2, 4), z.shape[1]))
    offsets[:, columns] = (z[len(offsets) : 2 * len(offsets)] - z[: len(offsets)])[:, columns]
    tolerances = discontinuities.OPTIONS.opaque_tolerances
    return discontinuities.has_jump(evaluate, z[: len(offsets)], offsets, tolerances)


def make_circular_move(model: Density, q: Family) -> CircularMove | None:
    """Return a move for the angles at whose cut q has mass."""
    if not len(indices := find_circular_coordinates(model)):
        return None
    # The distance to the cut, over the SD, of a fraction expit(x).
    distances = 1 / (special.expit(np.abs(q.mean[indices])) * q.sd[indices])
    if not len(indices := indices[distances < OPTIONS.max_cut_distance_sds]):
        return None
    return CircularMove(indices, np.full(len(indices), 0.01), np.full(len(indices), 0.5))


def find_circular_coordinates(model: Density) -> np.ndarray:
    """Return the coordinates whose values fill an interval of length 2 pi."""
    if isinstance(model, OpaqueDensity) or (
        isinstance(model, Model)
        and not any(
            x.varies and x.op in (elementwise.sin, elementwise.cos) for x in sort_topologically([model.graph])
        )
    ):
        return np.empty(0, int)
    probes = np.outer([-_SATURATED_COORDINATE, _SATURATED_COORDINATE], np.ones(model.dim))
    is_circular = np.zeros(model.dim, bool)
    try:
        with np.errstate(all="ignore"):
            values = model._compute_site_values(probes, 0, list(model.site_shapes))
    except ModelError:  # Stan rejects a point
        return np.empty(0, int)
    for name, flags in split_by_site(model, is_circular).items():
        low, high = values[name].reshape(2, -1)
        if low.size == flags.size:
            with np.errstate(all="ignore"):
                flags[...] = np.isclose(high - low, 2 * math.pi, rtol=1e-3).reshape(flags.shape)
    return np.flatnonzero(is_circular)


def make_tail_move(z: Array) -> TailMove | None:
    """Return a move for the coordinates in which the (n, dim) draws show very heavy tails."""
    low, centres, high = np.quantile(z[:: 1 + len(z) // 1024], [0.25, 0.5, 0.75], axis=0)
    extremes = np.maximum(z.max(axis=0) - centres, centres - z.min(axis=0))
    if not len(indices := np.flatnonzero((extremes > OPTIONS.min_tail_ratio * (high - low)) & (high > low))):
        return None
    steps = np.full(len(indices), OPTIONS.tail_step)
    return TailMove(indices, steps, 2 * steps, centres=centres[indices], widths=(high - low)[indices])
