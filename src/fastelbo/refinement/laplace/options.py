"""The thresholds of nested Laplace importance sampling. A node is one value of the scales g."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SelectionOptions:
    """The choice of g. Variances are those of log p about its quadratic approximation in x."""

    max_scale_count: int = 8
    draw_count: int = 32
    candidate_count: int = 2  # coordinates that are tried at each step
    extra_candidate_count: int = 3  # from small sites, if those fail
    stall_steps: int = 3  # the search ends unless this many steps multiply the variance by `stall_ratio`
    stall_ratio: float = 0.7
    variance_per_scale: float = 0.08  # a scale must lower the variance by this much
    small_site_size: int = 4  # one of a larger site must lower it by more
    gaussian_variance: float = 1e-6  # below this, x is exactly Gaussian
    tail_distance_sds: float = 6.0
    min_tail_decay_rate: float = 0.1  # in nats for each SD
    max_tail_mass: float = 0.003  # a coordinate with more beyond that distance counts as a scale
    max_variance: float = 4.0  # an overestimate, since it includes the part that the noise's mean removes


@dataclass(frozen=True)
class HessianOptions:
    """The forward differences, and the pattern that they reveal."""

    step_sds: float = 1e-3  # in conditional SDs
    min_partial_correlation: float = 1e-8  # smaller entries are rounding error
    max_entries: int = 1 << 20  # of the Cholesky factor
    max_fill_ratio: float = 2.0  # above this, the minimum degree ordering is worth its cost


@dataclass(frozen=True)
class NewtonOptions:
    """The search for each conditional mode."""

    max_iterations: int = 24
    max_backtracks: int = 12
    decrement_tolerance: float = 0.05  # of the squared Newton decrement, in nats


@dataclass(frozen=True)
class ProposalOptions:
    """The density of the nodes."""

    initial_inflation: float = 2.5  # of q's SDs, which are too small for a scale
    initial_axis_inflation: float = 6.0  # a further factor, on one axis at a time
    inflation: float = 1.2
    tail_fraction: float = 0.4  # of the nodes, for all tail components together
    tail_mass: float = 0.04  # a tail component starts at the mean of this much of the posterior
    tail_widths: tuple[float, float] = (0.7, 2.5)  # inward and outward, in SDs of its axis
    tail_probability: float = 0.06  # each side is scaled to match this quantile
    min_adaptation_ess: int = 4  # plus two for each scale; the largest weights are clipped to reach it
    prior_node_count: float = 2.0  # the weight of the previous proposal


@dataclass(frozen=True)
class LaplaceOptions:
    """Costs are in the units of `Density._gradient_cost`: about a nanosecond of one core."""

    round_node_range: tuple[int, int] = (32, 96)  # of the smallest round; larger if nodes are cheap
    round_cost: int = 1 << 20  # the overhead of one round
    min_growth_fraction: float = 0.2  # a round's nodes, for each earlier one
    max_nodes_per_effective_node: float = 4.0  # keeps rounds small until the proposal fits
    adapted_efficiency: float = 0.75  # node ESS for each node of a late round
    min_adapted_node_count: int = 128  # from which the weights may end the run
    max_round_count: int = 24
    max_batch_cost: int = 1 << 28  # between two checks of the budgets
    # Nodes are stratified, so their ESS understates their precision; less so as the scales get more.
    min_node_ess: int = 150
    min_node_ess_per_scale: int = 50
    min_draw_ess_fraction: float = 0.5  # of the draws returned
    max_node_weight: float = 0.015  # as a fraction of the total; a larger one suggests a tail with few nodes
    max_failed_mass: float = 0.005  # of the nodes whose mode was not found
    max_retries: int = 4  # of those nodes, from their neighbours' modes
    expected_efficiency: float = 0.5  # the same over all rounds
    min_conditional_efficiency: float = 0.1  # draw ESS for each draw, within a node
    max_khat: float = 0.7
    constant_weight_efficiency: float = 0.75  # above this, k-hat mainly describes the nodes, and is ignored
    selection: SelectionOptions = SelectionOptions()
    hessian: HessianOptions = HessianOptions()
    newton: NewtonOptions = NewtonOptions()
    proposal: ProposalOptions = ProposalOptions()


OPTIONS = LaplaceOptions()
