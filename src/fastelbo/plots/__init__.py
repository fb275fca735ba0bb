"""Plots of a fit, and of the gap between its ELBO and the evidence. They need the ``plot`` extra."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("fastelbo's plots need matplotlib: pip install matplotlib") from error

from fastelbo.plots.bounds import jensen_gap, tightening
from fastelbo.plots.fits import marginals, overview, trace

__all__ = ["jensen_gap", "marginals", "overview", "tightening", "trace"]
