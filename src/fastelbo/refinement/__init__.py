"""Measuring the gap between q and the posterior, and closing it, with Hamiltonian moves."""

from fastelbo.refinement.comparison import Comparison, compare
from fastelbo.refinement.log_evidence import Evidence, evidence
from fastelbo.refinement.refined import Refinement, refine

__all__ = ["Comparison", "Evidence", "Refinement", "compare", "evidence", "refine"]
