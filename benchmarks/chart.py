"""The chart of speed-ups over the fastest peer."""

from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

from .call_timing import HEADLINE
from .measures import compute_speedup

FASTER_COLOUR, SLOWER_COLOUR, TEXT_COLOUR = "#2a6fb0", "#c8502e", "#222222"


def draw_speedup_chart(timer, names, path):
    """Save one bar for each workload, on a log scale that starts from a tie."""
    ratios = {name: compute_speedup(timer, name, HEADLINE) for name in names}
    names = sorted(names, key=ratios.get)
    values = [ratios[name] for name in names]
    alone = [compute_speedup(timer, name, HEADLINE, threads=1) for name in names]

    figure = Figure(figsize=(7.5, 1.5 + 0.26 * len(names)), layout="constrained")
    axes = figure.subplots()
    colours = [FASTER_COLOUR if value >= 1 else SLOWER_COLOUR for value in values]
    axes.barh(names, [value - 1 for value in values], left=1, height=0.68, color=colours)
    axes.scatter(
        alone, names, s=20, color="white", edgecolor=TEXT_COLOUR, zorder=3, label="fastelbo on one thread"
    )
    for name, value, single in zip(names, values, alone, strict=True):
        others = timer.time_peers(name, HEADLINE)
        label = f"{value:.{1 if value >= 1 else 2}f}x vs {min(others, key=others.get)}"
        axes.text(1.07 * max(value, single, 1), name, label, va="center", fontsize=8.5, color=TEXT_COLOUR)

    low, high = min(1, *values, *alone) / 1.15, 2.6 * max(1, *values, *alone)
    ticks = [
        tick for power in range(-3, 4) for step in (1, 2, 5) if low <= (tick := step * 10**power) <= high
    ]
    axes.set(xscale="log", xlim=(low, high), ylim=(-0.7, len(names) - 0.3))
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlabel("fastelbo's speed over the fastest of NumPyro, stanli and PyMC (log scale)")
    axes.set_title(f"ELBO and gradient at 64 draws: geometric mean {geometric_mean(values):.1f}x", loc="left")
    axes.axvline(1, color=TEXT_COLOUR, linewidth=1)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.tick_params(which="both", length=0)
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "fastelbo"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})
