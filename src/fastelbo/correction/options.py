"""The thresholds of the correction. Errors are quantile errors, in SDs of a normal distribution."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CorrectionOptions:
    """Costs are in the units of `Density._gradient_cost`: about a nanosecond of one core."""

    max_q_error: float = 0.15  # q is kept below this
    # A q that omits correlations can have accurate marginals and inaccurate sums, which its weights reveal.
    min_uncorrelated_ess_fraction: float = 0.5
    target_error: float = 0.27  # leaves a margin for the noise of the bound itself
    bound_failure_probability: float = 0.02  # over all elements together
    # A slowly mixing coordinate may have a tail that is slower still, which a short run misses. So
    # its variance is inflated, in proportion to its autocorrelation time above this, up to a factor.
    max_trusted_autocorrelation_time: float = 5.0
    max_variance_inflation: float = 2.0
    draw_count: int = 4096

    max_cost: int = 1 << 34
    max_kept_elements: int = 1 << 25
    max_sampled_elements: int = 1 << 30

    min_importance_ess_fraction: float = 0.7
    max_importance_khat: float = 0.6
    proposals_per_draw: int = 2

    max_laplace_steps: int = 1 << 19  # nested Laplace may cost as much as this many leapfrog steps
    max_laplace_overrun: float = 4.0  # of its expected work

    min_chain_gradients: int = 10_000  # chains do not start on a smaller budget
    min_kept_draws: int = 16  # for each chain
    max_transitions: int = 1 << 14
    min_flow_transitions: int = 512  # chains reach a tail that their flow omits only rarely
    min_retuning_shortfall: float = 3.0  # chains that need this many times more draws warm up once more
    retuning_window: int = 64
    max_growth_factor: float = 4.0
    max_budget_shortfall: float = 8.0  # chains stop early if they need this many times the budget
    min_transitions_before_abort: int = 1024
    abort_rhat: float = 1.5
    max_divergent_fraction: float = 0.02  # bounds the mass that is missed


OPTIONS = CorrectionOptions()
