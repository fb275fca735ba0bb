"""Hamiltonian transitions that alternate with Metropolis moves, or are confined to a cell."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fastelbo._native.hamiltonian import Transitions
from fastelbo.approximations.gaussian.base import Array
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.hmc import metropolis

if TYPE_CHECKING:
    from fastelbo.refinement.hmc.chains import Chains


@dataclass
class InterleavedTransitions:
    """The fields are those of `Transitions`."""

    positions: Array
    gradients: Array
    log_ratios: Array
    acceptance: Array
    boundary_hits: np.ndarray
    divergences: np.ndarray


def run_interleaved(
    chains: Chains, context: RefinementContext, betas: Array, thin: int, keep_gradients: bool
) -> Transitions | InterleavedTransitions:
    """Do as `Chains.run_transitions`. Moves apply at beta = 1 alone, and adapt if `keep_gradients`."""
    cell, whitening = chains.cell, chains.coordinates.whitening
    moves = chains.moves if (betas == 1).all() else ()
    is_inside = cell.contains(whitening(chains.u)) if cell else np.ones(len(chains.u), bool)
    if not moves and is_inside.all() and not (cell and cell.has_been_left):
        start = chains.u.copy()
        batch = chains.run_hamiltonian(context, betas, thin, keep_gradients)
        if not cell or cell.contains(whitening(np.vstack([chains.u, *batch.positions]))).all():
            return batch
        chains.u[:], cell.has_been_left = start, True

    positions, log_ratios, totals = [], [], np.zeros((3, len(chains.u)))
    for index in range(len(betas)):
        if moves:
            _move_chains(chains, context, is_warm_up=keep_gradients and index == len(betas) - 1)
        start = chains.u.copy()
        step = chains.run_hamiltonian(context, betas[index : index + 1], 0, False)
        is_kept = cell.contains(whitening(chains.u)) if cell else is_inside
        chains.u[~is_kept] = start[~is_kept]
        if not index:
            log_ratios.append(np.where(is_inside, step.log_ratios[0], -np.inf))
        log_ratios.append(np.where(is_kept, step.log_ratios[1], step.log_ratios[0]))
        totals += step.acceptance, step.boundary_hits, step.divergences
        if thin and (index + 1) % thin == 0:
            positions.append(chains.u.copy())
    u = np.reshape(positions, (-1, *chains.u.shape))
    gradients = _compute_gradients(chains, context, u) if keep_gradients and len(u) else u[:0]
    return InterleavedTransitions(u, gradients, np.array(log_ratios), totals[0], *totals[1:].astype(int))


def _move_chains(chains: Chains, context: RefinementContext, is_warm_up: bool) -> None:
    start = chains.coordinates.whitening(chains.u)
    z = start.copy()
    values = metropolis.apply_moves(context, chains.moves, z)
    is_kept = chains.cell.contains(z) if chains.cell else np.ones(len(z), bool)
    if is_warm_up and is_kept.all():
        z[values < values.max() - metropolis.OPTIONS.max_lag_nats - z.shape[1]] = z[values.argmax()]
        chains.moves = tuple(move.adapt(z) for move in chains.moves)
    if (is_moved := is_kept & (z != start).any(axis=1)).any():
        u = chains.coordinates.to_whitened(z[is_moved])
        chains.u[is_moved] = np.where(np.isfinite(u).all(axis=1, keepdims=True), u, chains.u[is_moved])


def _compute_gradients(chains: Chains, context: RefinementContext, u: Array) -> Array:
    whitening, rows = chains.coordinates.whitening, u.reshape(-1, u.shape[2])
    context.count_gradients(len(rows))
    gradients = whitening.transform(rows, context.target(whitening(rows), threads=context.threads)[1])[2]
    assert gradients is not None
    return gradients.reshape(u.shape)
