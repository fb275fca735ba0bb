"""The thresholds of `refine` and `evidence`, by algorithm."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WarmUpOptions:
    """Adaptation of the coordinates, the step size and the integration time, in doubling windows."""

    target_acceptance: float = 0.8
    max_blocked_fraction: float = 0.3  # trajectories are shortened if more end at a boundary or diverge
    first_window_transitions: int = 8
    min_last_window_transitions: int = 32
    max_window_transitions: int = 2048
    step_updates_per_window: int = 4
    max_kept_draws: int = 256
    max_kept_elements: int = 1 << 22
    # Below this fraction of the total variance, a window is several autocorrelation times long.
    max_between_chain_variance: float = 0.2
    time_fraction: float = 0.1  # of max_time, after which no longer window begins
    gradient_fraction: float = 0.15  # the same, of the budget of gradients
    min_jump_step_factor: float = 0.3  # on the step size for a standard normal, if the density jumps
    max_start_attempts: int = 60


@dataclass(frozen=True)
class FlowTrialOptions:
    """The trial of a flow's coordinates. Costs are for each latent, as in `Density._gradient_cost`."""

    max_dim: int = 2048
    min_gradients_per_draw: float = 120  # for each effective draw; faster chains need no flow
    effective_draws: int = 500  # a typical run, which must cost more than the trial
    min_run_cost: int = 1 << 31  # in all; a shorter run stays in the Gaussian's coordinates, which are safer
    fit_cost: int = 5_000_000
    step_cost: int = 30
    max_draws: int = 512
    min_fit_count: int = 2  # the second fit has draws from the tails, which the first flow reaches
    max_fit_count: int = 3
    min_speedup: float = 3.0  # a short window misses the tails, where a flow is least accurate
    max_window_transitions: int = 64
    abort_cost_ratio: float = 8.0  # a flow that is this much slower gets no further fit


@dataclass(frozen=True)
class SamplingOptions:
    """The rules that extend, stop or abort the chains."""

    max_rhat: float = 1.01
    # Trajectories reach a region at least as often as it holds mass, so this bounds the mass that is missed.
    max_divergent_fraction: float = 0.002
    first_batch_transitions: int = 64
    initial_transitions: int = 192
    max_transitions: int = 1 << 16
    min_transitions_before_abort: int = 2048
    abort_rhat: float = 1.5
    abort_divergent_fraction: float = 0.05
    abort_time_factor: float = 5  # times max_time, by a projection that is accurate to a factor of about 3
    min_step_sds: float = 0.01  # a failed run reports a smaller step size as a likely cause
    max_sd_relative_error: float = 0.1
    max_extension_factor: int = 16  # of converged chains, while an SD is imprecise
    extension_time_fraction: float = 0.2  # of max_time: no extension starts if it would end after this
    kept_elements: int = 1 << 21
    kept_draw_range: tuple[int, int] = (128, 4096)


@dataclass(frozen=True)
class ImportanceOptions:
    """Pareto-smoothed importance sampling of the evidence."""

    draw_count: int = 4096
    batch_draw_range: tuple[int, int] = (16, 1024)
    max_khat: float = 0.3  # at the usual 0.7 the estimate converges, but its standard error is too small
    min_ess_fraction: float = 0.5
    constant_weight_ess_fraction: float = 0.999  # above this, k-hat is ignored


@dataclass(frozen=True)
class AnnealingOptions:
    """Bidirectional annealed importance sampling of the evidence."""

    target_stderr_nats: float = 0.05
    max_stderr_nats: float = 0.15
    min_overlap_particles: float = 30  # with fewer, the standard error is itself inaccurate
    effective_draws: int = 400
    bridge_draws_per_chain: int = 1024
    annealed_draws_per_chain: int = 32
    initial_steps: int = 8
    max_steps: int = 2048


@dataclass(frozen=True)
class ModeSearchOptions:
    """The search for modes that the draws do not cover."""

    # The family and the gradient budget of each fit. A start continues only while it is outside the draws.
    stages: tuple[tuple[str, int], ...] = (("meanfield", 1 << 12), ("auto", 1 << 14), ("auto", 1 << 15))
    origin_radius: float = 2.0
    origin_sd: float = 0.1
    far_distance_sds: float = 10.0
    max_elbo_deficit_nats: float = 5.0  # a mode that is further behind holds under 1% of the mass
    min_distance_sds: float = 2.0  # between distinct modes, which also need a barrier between them
    min_cut_sd: float = 0.2  # an angle whose coordinate has a smaller SD is far from its interval's ends
    max_found_fraction: float = 0.25  # if more of the starts find a new mode, the search is incomplete
    centre_test_draws: int = 63
    elbo_draws: int = 256
    gaussian_region_draws: int = 256  # draws of q that define the region, if no chains have run
    max_region_draws: int = 1024


@dataclass(frozen=True)
class RelabellingOptions:
    """The detection of modes that only swap labels, and the sum of their masses."""

    draw_count: int = 64
    min_difference_sds: float = 3.0
    max_mismatch_sds: float = 2.5
    max_components: int = 20
    max_enumerated_components: int = 6
    max_change_nats: float = 10.0  # a permutation that loses more density is no relabelling
    max_change_sd_nats: float = 1.0
    symmetry_tolerance_nats: float = 1e-3


@dataclass(frozen=True)
class RefinementOptions:
    """All thresholds. Each inner fit may use `fit_time_fraction` of the remaining time."""

    max_fit_gradients: int = 1 << 18
    fit_time_fraction: float = 0.25
    max_batch_cost: int = 1 << 28  # between progress reports, in the units of `Density._gradient_cost`
    warm_up: WarmUpOptions = WarmUpOptions()
    flow_trial: FlowTrialOptions = FlowTrialOptions()
    sampling: SamplingOptions = SamplingOptions()
    importance: ImportanceOptions = ImportanceOptions()
    annealing: AnnealingOptions = AnnealingOptions()
    mode_search: ModeSearchOptions = ModeSearchOptions()
    relabelling: RelabellingOptions = RelabellingOptions()
