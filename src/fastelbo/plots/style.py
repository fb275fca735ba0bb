"""Styling shared by the plots. The colours are Okabe and Ito's colour-blind-safe palette."""

from matplotlib import pyplot
from matplotlib.axes import Axes

APPROXIMATION = "#0072B2"
TRUTH = "#D55E00"
GAP = "#009E73"
NEUTRAL = "#555555"


def prepare_axes(ax: Axes | None, title: str = "", xlabel: str = "", ylabel: str = "") -> Axes:
    """Label the given axes, or those of a new figure."""
    if ax is None:
        ax = pyplot.subplots(figsize=(6.4, 4.2), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_title(title, loc="left", parse_math=False)
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.ticklabel_format(useOffset=False)
    return ax
