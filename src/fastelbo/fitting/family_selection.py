"""The choice of the family, for every kind of fit."""

from dataclasses import dataclass

import numpy as np

from fastelbo.errors import LimitError
from fastelbo.fitting.curvature import MAX_DENSE_DIM
from fastelbo.fitting.evaluator import DensityEvaluator
from fastelbo.fitting.full_batch.parameterisations.base import FamilyParameterisation
from fastelbo.fitting.full_batch.parameterisations.fullrank import FullRankParameterisation
from fastelbo.fitting.full_batch.parameterisations.lowrank import (
    LowRankParameterisation,
    SmallLowRankParameterisation,
)
from fastelbo.fitting.full_batch.parameterisations.meanfield import MeanFieldParameterisation
from fastelbo.fitting.full_batch.parameterisations.sparse import SparseParameterisation
from fastelbo.fitting.full_batch.parameterisations.sparsity_pattern import (
    SparsityPattern,
    compute_sparsity_pattern,
)
from fastelbo.model import Density

FAMILIES = ("auto", "meanfield", "fullrank", "lowrank", "sparse", "flow")
DEFAULT_RANK = 16
_MAX_FULL_RANK = 3000
_MAX_FACTOR_ENTRIES = 20_000_000


@dataclass(frozen=True)
class FamilySelectionOptions:
    """A full-rank step costs dim^3, as it needs more draws than there are latents."""

    always_full_rank_dim: int = 64
    affordable_full_rank_dim: int = 1000
    fallback_full_rank_dim: int = 2000  # if the sparse family cannot represent the wide terms


OPTIONS = FamilySelectionOptions()


def select_parameterisation(
    family: str, rank: int | None, evaluator: DensityEvaluator, rng: np.random.Generator
) -> FamilyParameterisation:
    """For "auto", select the cheapest family with all the correlations, or else the nearest affordable."""
    dim = evaluator.model.dim
    if family == "meanfield":
        return MeanFieldParameterisation(evaluator, rng)
    if family == "sparse" or (family == "auto" and dim > OPTIONS.always_full_rank_dim):
        pattern = _compute_pattern(evaluator.model)
        if pattern is None and family == "sparse":
            raise ValueError(
                "family='sparse' reads its pattern from the model's graph, and this model is an opaque "
                "function. Use 'fullrank' or 'lowrank'."
            )
        if pattern is not None and (
            family == "sparse" or dim > OPTIONS.affordable_full_rank_dim or _is_sparse_cheaper(pattern)
        ):
            return SparseParameterisation(
                evaluator, rng, pattern, family == "auto" and dim <= OPTIONS.fallback_full_rank_dim
            )
    if family == "lowrank" or (family == "auto" and dim > OPTIONS.affordable_full_rank_dim):
        rank = min(dim, DEFAULT_RANK if rank is None else rank)
        if rank > DEFAULT_RANK and dim * rank > _MAX_FACTOR_ENTRIES:
            raise LimitError(f"rank times dim is limited to {_MAX_FACTOR_ENTRIES:,}, but is {dim * rank:,}")
        kind = SmallLowRankParameterisation if dim <= MAX_DENSE_DIM else LowRankParameterisation
        parameterisation = kind(evaluator, rng, rank)
        parameterisation.has_all_correlations = family != "auto"
        return parameterisation
    if dim > _MAX_FULL_RANK:
        raise LimitError(
            f"a full-rank fit is limited to {_MAX_FULL_RANK:,} latents, as each step costs their number "
            f"cubed, and this model has {dim:,}. Use family='auto', 'sparse' or 'lowrank'."
        )
    return FullRankParameterisation(evaluator, rng)


def _compute_pattern(model: Density) -> SparsityPattern | None:
    interactions = model.find_interactions()
    return None if interactions is None else compute_sparsity_pattern(interactions)


def _is_sparse_cheaper(pattern: SparsityPattern) -> bool:
    return (
        pattern.exact
        and not pattern.wide_terms
        and pattern.structure.widths.max() < pattern.structure.dim / 2
    )
