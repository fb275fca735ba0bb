"""Reading, checking and saving the result of a fit."""

from fastelbo.results.correction import Correction, SiteDiagnostics
from fastelbo.results.result import Fit
from fastelbo.results.statistics import Statistics, summarise_draws
from fastelbo.results.summary import Summary

__all__ = ["Correction", "Fit", "SiteDiagnostics", "Statistics", "Summary", "summarise_draws"]
