"""The choice of a fit's family and phases. Every refusal comes from here, before any optimisation."""

import enum
from dataclasses import dataclass, replace

import numpy as np

from fastelbo.fitting.derived_models import ParametricModel
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch.gaussian_fit import GaussianFit
from fastelbo.fitting.initialisation import pilot
from fastelbo.fitting.minibatch.gaussian_objective import GaussianObjective
from fastelbo.fitting.minibatch.guide_objective import GuideObjective, ParamsObjective
from fastelbo.fitting.minibatch.latent_partition import LatentPartition
from fastelbo.fitting.minibatch.objective import StochasticObjective
from fastelbo.fitting.minibatch.subsampling import list_subsampled_plates
from fastelbo.fitting.request import FitRequest
from fastelbo.model import Model
from fastelbo.optimisers.context import RunContext


class Phase(enum.Enum):
    """The values are saved in checkpoints."""

    PILOT = "pilot"
    ADAM = "adam"
    ADAM_WARM_START = "adam warm start"
    SAMPLE_AVERAGE = "sample average"
    PROFILE_ELBO = "profile ELBO"
    RENYI = "Renyi"
    PROPRIETY = "propriety"
    FLOW = "flow"


@dataclass(frozen=True)
class FitPlan:
    """The phases, and the objects that they need. Those that no phase needs are None."""

    request: FitRequest
    phases: tuple[Phase, ...]
    gaussian: GaussianFit | None = None
    objective: StochasticObjective | None = None
    partition: LatentPartition | None = None
    parametric_model: ParametricModel | None = None


def make_fit_plan(request: FitRequest, context: RunContext, rng: np.random.Generator) -> FitPlan:
    model, threads = request.model, request.threads
    if isinstance(model, Model) and (
        request.guide is not None or (model.params and not model.dim and not request.is_q_only)
    ):
        objective = (
            ParamsObjective(model, request.batch_size, threads)
            if request.guide is None
            else GuideObjective(model, request.guide, request.batch_size, threads, request.bound)
        )
        return FitPlan(request, (Phase.ADAM, Phase.PROPRIETY), objective=objective)
    if not model.dim:
        return FitPlan(request, ())

    if request.family == "flow":
        plan = make_fit_plan(replace(request, family="auto"), context, rng)
        if plan.partition and plan.partition.batch.split:
            raise ValueError(
                "family='flow' fits on all rows, so it takes no minibatches: remove batch_size and any "
                "subsample_size, or use family='auto'"
            )
        return replace(plan, request=request, phases=(*plan.phases, Phase.FLOW))

    partition = parametric_model = None
    if isinstance(model, Model) and not request.is_q_only:
        if model.params or request.batch_size or list_subsampled_plates(list(model.sites.values())):
            partition = LatentPartition(model, request.family, request.batch_size)
        if partition and partition.run.inputs:
            parametric_model = ParametricModel(model)
            model = parametric_model.set_params(model.params)
    gaussian = GaussianFit(DensityEvaluator(model, context, threads), rng, request.family, request.rank)
    gaussian.evaluator.is_for_proposal = request.is_corrected and parametric_model is None
    phases = _select_phases(request, gaussian, partition)
    uses_adam = partition is not None and (Phase.ADAM in phases or Phase.ADAM_WARM_START in phases)
    adam_objective = GaussianObjective(partition, threads) if partition and uses_adam else None
    return FitPlan(request, (*phases, Phase.PROPRIETY), gaussian, adam_objective, partition, parametric_model)


def _select_phases(
    request: FitRequest, gaussian: GaussianFit, partition: LatentPartition | None
) -> list[Phase]:
    param_count = sum(x.size for x in partition.run.inputs.values()) if partition else 0
    fixed_params_phases = [Phase.SAMPLE_AVERAGE, *[Phase.RENYI] * (request.bound is not None)]
    full_batch_phases = [Phase.PROFILE_ELBO] if param_count else fixed_params_phases
    has_many_params = param_count > pilot.OPTIONS.max_param_count
    direct_phases = [*[Phase.PILOT] * bool(param_count), *full_batch_phases]
    if partition is None or not (partition.batch.split or has_many_params):
        return direct_phases

    if request.bound is None and (
        request.family == "meanfield" or partition.has_all_correlations(gaussian.evaluator.model)
    ):
        # Adam reaches the optimum of a mean-field or full-rank q, but converges too slowly in the
        # coupling of a hierarchy, which would leave the SDs of its global latents too small.
        is_final = (
            partition.family == "meanfield"
            or partition.family == gaussian.parameterisation.name == "fullrank"
        )
        if is_final and request.family in ("auto", partition.family):
            return [Phase.PILOT, Phase.ADAM]
        if has_many_params:  # too many for L-BFGS over refits of q
            return [Phase.PILOT, Phase.ADAM, *fixed_params_phases]
    if has_many_params:
        return [Phase.PILOT, Phase.ADAM_WARM_START, *full_batch_phases]
    return direct_phases  # a warm start by Adam costs more than it saves
