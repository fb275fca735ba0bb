"""The thresholds of the flow's fitting."""

import math
from dataclasses import dataclass

from fastelbo.optimisers.line_search import LineSearchOptions


@dataclass(frozen=True)
class GraphOptions:
    """The choice of each coordinate's parents. Effects are in units of the whitened score."""

    always_dense_dim: int = 64  # up to this, the sampler adapts a dense affine map of the noise
    max_all_pairs_dim: int = 512  # above this, only hubs and neighbours in the pattern can be parents
    large_candidate_count: int = 32  # of each kind, for the hubs above that dimension
    hub_count: int = 4
    required_hub_count: int = 2  # these are parents of every coordinate that has any
    coupling_weight: float = 0.05
    max_parents: int = 4
    min_effect: float = 0.1
    min_signal_to_noise: float = 2.0
    non_hub_threshold_factor: float = 4.0
    clip_sds: float = 3.0


@dataclass(frozen=True)
class RegressionOptions:
    """Score matching, row by row."""

    max_draws: int = 512
    iteration_count: int = 4
    prior_draws: float = 30.0  # the ridge penalty of orthonormal features, at a mean squared error of 1
    min_error_variance: float = 0.02
    batch_elements: int = 1 << 17
    log_ratio_floor: float = 0.3
    robust_variance: float = 4.0
    scale_range: tuple[float, float] = (1e-3, 1e3)
    marginal_prior_draws: float = 0.5
    min_marginal_effect: float = 0.08  # the RMS change of a standardised quantile that merits a spline
    slope_range: tuple[float, float] = (0.3, 4.0)


@dataclass(frozen=True)
class MaximisationOptions:
    """L-BFGS on the ELBO. Values and gains are in nats."""

    graph: GraphOptions = GraphOptions(hub_count=6, max_parents=4, min_effect=0.01, min_signal_to_noise=1.5)
    graph_elements: int = 1 << 22
    graph_draw_range: tuple[int, int] = (128, 2048)
    line_search: LineSearchOptions = LineSearchOptions(
        armijo_factor=0.1, curvature_factor=math.inf, max_trials=8
    )
    draws_by_round: tuple[int, ...] = (256, 512, 1024, 2048, 2048)
    second_graph_round: int = 2  # this round begins by adding parents, as the first does
    max_elements: int = 1 << 26  # the budget of work, in draws times dim
    min_budget_steps: int = 40
    held_out_elements: int = 1 << 20
    held_out_draw_range: tuple[int, int] = (256, 4096)
    min_group_count: int = 64  # of k draws each
    max_steps: int = 100  # in each round
    steps_per_validation: int = 20
    history_elements: int = 1 << 24
    history_pair_range: tuple[int, int] = (3, 20)
    max_parameter_step: float = 0.5
    max_value_decrease: float = 0.25
    min_step_gain: float = 3e-5
    tolerance: float = 0.005  # the gain of a round that ends the fit


MAXIMISATION_OPTIONS = MaximisationOptions()
GRAPH_OPTIONS = GraphOptions()
REGRESSION_OPTIONS = RegressionOptions()
