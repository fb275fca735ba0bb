"""Bidirectional annealed importance sampling between a Gaussian g and the posterior.

Particles from g anneal to the posterior, and posterior draws anneal back. Bennett's acceptance ratio joins
the two sets of weights. Unlike an average of weights, its terms lie between 0 and 1, so no rare particle
can dominate it and its standard error holds. With no steps between the ends it is bridge sampling.
"""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy import optimize, special

from fastelbo.approximations.gaussian.base import Array
from fastelbo.estimators import Estimate
from fastelbo.optimisers.context import OptimisationStopped, Reason
from fastelbo.refinement.context import RefinementContext
from fastelbo.refinement.hmc.chains import DEFAULT_INTEGRATION_TIME, Chains
from fastelbo.refinement.hmc.convergence_diagnostics import estimate_variance_of_mean
from fastelbo.refinement.hmc.sampling import ChainHistory


class BridgeEstimate(NamedTuple):
    log_evidence: Estimate
    overlap: float
    problems: list[str]


def estimate_by_annealing(
    context: RefinementContext, run: ChainHistory, has_converged: bool
) -> tuple[Estimate, list[str]]:
    """Estimate the mass that `run` covers, with steps added until the error is on target. List problems."""
    options = context.options.annealing
    steps, timeout = 1, []
    bridge = _run_bidirectional_annealing(context, run, steps)
    try:
        while has_converged and steps < options.max_steps:
            if (
                bridge.log_evidence.stderr <= options.target_stderr_nats
                and bridge.overlap >= options.min_overlap_particles
            ):
                break
            steps = max(4 * steps, options.initial_steps)
            longer = _run_bidirectional_annealing(context, run, steps)
            if (
                bridge.overlap < options.min_overlap_particles
                or longer.log_evidence.stderr < bridge.log_evidence.stderr
            ):
                bridge = longer
            elif (
                steps >= 16 * options.initial_steps
                and longer.overlap > 0.4 * options.annealed_draws_per_chain * len(run.chains.u)
            ):
                break  # the remaining error comes from the posterior draws, so more steps do not reduce it
    except OptimisationStopped as stop:
        if stop.context is not context or stop.reason is not Reason.MAX_TIME:  # `fit` handles its own stops
            raise
        timeout = [context.timeout_message]
    if (
        bridge.overlap >= options.min_overlap_particles
        and bridge.log_evidence.stderr <= options.max_stderr_nats
    ):
        return bridge.log_evidence, bridge.problems
    problem = "Particles annealed to the posterior and back from it overlap too little to fix the evidence."
    return bridge.log_evidence, [problem, *timeout, *bridge.problems]


def _run_bidirectional_annealing(context: RefinementContext, run: ChainHistory, steps: int) -> BridgeEstimate:
    options = context.options.annealing
    draws_per_chain = options.bridge_draws_per_chain if steps == 1 else options.annealed_draws_per_chain
    ends = run.z[:: math.ceil(len(run.z) / draws_per_chain)]
    rows = np.ascontiguousarray(run.chains.coordinates.to_whitened(ends.reshape(-1, ends.shape[2])))
    # The schedule has short steps at both ends, where the tails differ.
    betas = np.sin(np.linspace(0, math.pi / 2, steps + 1)) ** 2
    forward = _compute_path_log_weights(
        context, run.chains.with_positions(context.rng.standard_normal(rows.shape)), betas
    )
    backward = -_compute_path_log_weights(context, run.chains.with_positions(rows), betas[::-1])
    undefined = ~(forward < math.inf)
    bridge = solve_acceptance_ratio(np.where(undefined, -math.inf, forward), backward.reshape(ends.shape[:2]))
    if (fraction := undefined.mean()) > context.options.sampling.max_divergent_fraction:
        bridge.problems.append(
            f"The log density is NaN or +inf at {fraction:.1%} of the points tried near the posterior. "
            "They count as having no density."
        )
    return bridge


def _compute_path_log_weights(context: RefinementContext, chains: Chains, betas: Array) -> Array:
    if len(betas) > 2:
        chains.duration = min(chains.duration, DEFAULT_INTEGRATION_TIME)
        # In batches, for progress reports. Each begins with the last row of the one before.
        size = chains.count_batch_transitions(context)
        batches = np.split(betas[1:-1], range(size, len(betas) - 2, size))
        first, *others = (chains.run_transitions(context, batch.copy()).log_ratios for batch in batches)
        ratios = np.concatenate([first, *(rows[1:] for rows in others)])
    else:  # no time check, so that a run past max_time still returns an estimate
        z, log_jacobian, _ = chains.coordinates.whitening.transform(chains.u)
        values = context.target(z, threads=context.threads)[0] + log_jacobian
        context.count_gradients(len(values))
        if chains.cell:
            values[~chains.cell.contains(z)] = -math.inf
        ratios = (values + 0.5 * np.einsum("nd,nd->n", chains.u, chains.u))[None]
    return (np.diff(betas)[:, None] * (ratios - chains.coordinates.log_peak)).sum(axis=0)


def solve_acceptance_ratio(forward: Array, backward: Array) -> BridgeEstimate:
    """Solve Bennett's equation, given log weights of `forward` paths and (draws, chains) `backward`."""

    def compute_residual(log_evidence: float) -> float:
        return float(
            special.logsumexp(special.log_expit(forward - log_evidence))
            - special.logsumexp(special.log_expit(log_evidence - backward))
        )

    finite = np.concatenate([forward[np.isfinite(forward)], backward.ravel()])
    if len(finite) == backward.size:
        return BridgeEstimate(Estimate(float(backward.min()), math.inf), 0.0, [])
    margin = 2 * math.log(len(finite)) + 1e-9 * np.abs(finite).max()
    value = optimize.brentq(
        compute_residual, finite.min() - margin, finite.max() + margin, maxiter=2000, disp=False
    )
    outward, back = special.expit(forward - value), special.expit(value - backward)
    derivative = np.mean(outward * (1 - outward)) + np.mean(back * (1 - back))
    overlap = float(derivative * len(forward))
    if overlap < 1:
        return BridgeEstimate(Estimate(value, math.inf), overlap, [])
    error = math.sqrt(outward.var(ddof=1) / len(forward) + estimate_variance_of_mean(back)) / derivative

    # The mean forward weight is unbiased, so it exceeds the evidence by b nats with chance under exp(-b).
    weights = np.exp(forward - forward.max())
    excess = forward.max() + math.log(weights.mean()) - value
    problems = []
    if excess > 0.1 + 5 * (error + weights.std() / weights.mean() / math.sqrt(len(weights))):
        problems.append(f"Annealing found {excess:.1f} nats of evidence where the chains never went.")
    return BridgeEstimate(Estimate(value, error), overlap, problems)
