"""Starting points from the prior, and the structures of a model that call for them."""

import enum
from dataclasses import dataclass

import numpy as np

from fastelbo.distributions import Cauchy, StudentT
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.initialisation import warm_start
from fastelbo.fitting.initialisation.convexity import analyse_density
from fastelbo.fitting.initialisation.nonlinearity import LOG_SUM_EXP
from fastelbo.graph.node import Node
from fastelbo.graph.ops import elementwise
from fastelbo.graph.ops.loops import Loop
from fastelbo.graph.traversal import sort_topologically
from fastelbo.model import Density, Model
from fastelbo.model.coordinates import split_by_site
from fastelbo.model.prior_draws import FALLBACK_SD, draw_prior_points
from fastelbo.optimisers.context import suppress_divergence


@dataclass(frozen=True)
class PriorStartOptions:
    # The random effects of a start stay near their mean, so that the global latents decide its rank.
    local_shrinkage: float = 0.1
    max_prior_fit_iterations: int = 30
    max_elements: int = 1 << 20
    batch_size: int = 256  # between progress reports
    min_barrier_nats: float = 0.5


OPTIONS = PriorStartOptions()


class ModeRisk(enum.Enum):
    """How likely a model is to have distant local optima, other than relabellings."""

    LOW = enum.auto()
    MODERATE = enum.auto()  # a nonlinear regression, or a heavy-tailed likelihood
    HIGH = enum.auto()  # an oscillation, which has an optimum for each alias of its frequency


def assess_mode_risk(model: Density) -> ModeRisk:
    if not isinstance(model, Model):
        return ModeRisk.HIGH if model._has_nonlinear_dynamics else ModeRisk.LOW
    if any(map(_may_oscillate, nodes := sort_topologically([model.graph]))):
        return ModeRisk.HIGH
    observed = [site.base_distribution for site in model.sites.values() if site.kind == "observed"]
    is_heavy_tailed = any(isinstance(fn, StudentT | Cauchy) for fn in observed)
    if (is_nonlinear := analyse_density(model).is_nonlinear_regression) is None:
        is_nonlinear = not any(isinstance(node.op, Loop) for node in nodes)  # not just a scalar recurrence
    return ModeRisk.MODERATE if is_heavy_tailed or is_nonlinear else ModeRisk.LOW


def _may_oscillate(node: Node) -> bool:
    """A recurrence needs a state of two elements to oscillate, and a sum over states never does."""
    if not isinstance(node.op, Loop):
        return node.varies and node.op in (elementwise.sin, elementwise.cos)
    body = sort_topologically(node.op.body)
    has_vector_state = sum(x.size for x in node.op.carries) > 1
    return any(map(_may_oscillate, body)) or (has_vector_state and not any(x.op in LOG_SUM_EXP for x in body))


class PriorSampler:
    """Draws unconstrained points. Without a graph, it uses a mean-field fit of the prior, if there is one."""

    def __init__(self, evaluator: DensityEvaluator, rng: np.random.Generator) -> None:
        self._evaluator, self._model, self._rng = evaluator, evaluator.model, rng
        self._loc, self._sd = np.zeros(self._model.dim), np.full(self._model.dim, FALLBACK_SD)
        with evaluator.context.pause_clock():
            prior = self._model._prior_density
        if prior is not None:
            prior_evaluator = DensityEvaluator(prior, evaluator.context.with_budget(), evaluator.threads)
            with suppress_divergence(), prior_evaluator.trial_scope():
                self._loc, self._sd, *_ = warm_start.run_warm_start(
                    prior_evaluator, rng, self._loc, 0.1, OPTIONS.max_prior_fit_iterations
                ).point

    def draw_ranked_points(self, count: int) -> np.ndarray:
        """Return those of up to `count` draws at which the posterior is finite, the highest density first."""
        model, count = self._model, max(min(count, OPTIONS.max_elements // self._model.dim), 1)
        if isinstance(model, Model):
            z = draw_prior_points(list(model.sites.values()), count, self._rng)
        else:
            z = self._loc + self._sd * self._rng.standard_normal((count, model.dim))
        for indices in split_by_site(model, np.arange(model.dim)).values():
            if indices.ndim and warm_start.OPTIONS.local_site_min_size <= indices.size < model.dim:
                mean = z[:, indices].mean(axis=1, keepdims=True)
                z[:, indices] = mean + OPTIONS.local_shrinkage * (z[:, indices] - mean)
        values = np.empty(count)
        for start in range(0, count, OPTIONS.batch_size):
            rows = slice(start, start + OPTIONS.batch_size)
            batch_values, gradients = self._evaluator.evaluate_remote(z[rows])
            values[rows] = np.where(np.isfinite(gradients).all(axis=1), batch_values, np.nan)
            self._evaluator.report_progress()
        is_finite = np.isfinite(values)
        return z[is_finite][np.argsort(-values[is_finite], kind="stable")]


def has_barrier_between(evaluator: DensityEvaluator, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the log density on the segment between two points falls below that at both of them."""
    values = evaluator.evaluate_remote(np.linspace(first, second, 7))[0]
    return not values[1:-1].min() >= min(values[0], values[-1]) - OPTIONS.min_barrier_nats
