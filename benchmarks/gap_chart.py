"""The chart of each optimiser's gap against time."""

import math

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .chart import FASTER_COLOUR, SLOWER_COLOUR, TEXT_COLOUR

COLOURS = {"fastelbo": FASTER_COLOUR, "NumPyro": SLOWER_COLOUR, "DADVI": "#5c8a3a"}
COLUMNS = 4


def draw_gap_chart(results, path):
    """Save one panel for each workload. A line ends in a dot where it comes within the allowed gap."""
    rows = math.ceil(len(results) / COLUMNS)
    figure = Figure(figsize=(10, 0.8 + 1.9 * rows), layout="constrained")
    panels = figure.subplots(rows, COLUMNS, squeeze=False).ravel()
    for axes, (name, result) in zip(panels, results.items(), strict=False):
        allowed_gap = result.scorer.allowed_gap
        for library, record in {"fastelbo": result.fastelbo_run, **result.peers}.items():
            gaps = np.clip(record.gaps, allowed_gap / 5, 1e7 * allowed_gap)
            axes.plot(record.seconds, gaps, color=COLOURS[library], linewidth=1.3)
            if record.seconds_to_target < math.inf:
                axes.plot(record.seconds_to_target, gaps[-1], "o", color=COLOURS[library], markersize=4)
        axes.axhline(allowed_gap, color=TEXT_COLOUR, linewidth=0.8, linestyle="--")
        axes.set(xscale="log", yscale="log", xlim=(5e-5, None), ylim=(allowed_gap / 8, None))
        axes.set_title(name, loc="left", fontsize=10)
        axes.minorticks_off()
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels[len(results) :]:
        axes.set_visible(False)
    keys = [Line2D([], [], color=colour, label=library) for library, colour in COLOURS.items()]
    keys.append(Line2D([], [], color=TEXT_COLOUR, linewidth=0.8, linestyle="--", label="allowed gap"))
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.supxlabel("seconds, without compilation", fontsize=10)
    figure.supylabel("nats below the best mean-field ELBO", fontsize=10)
    with matplotlib.rc_context({"svg.hashsalt": "fastelbo"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})
