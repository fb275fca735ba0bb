"""Plots of the gap between the ELBO and the evidence."""

import math

import numpy as np
from matplotlib.axes import Axes

from fastelbo._native.arguments import check_draw_count
from fastelbo._native.elbo import get_family_kernels
from fastelbo._native.family_kernels import check_sample_size
from fastelbo.approximations.gaussian.base import Array, Family
from fastelbo.estimators.pareto import MIN_DRAWS, smooth_log_weights
from fastelbo.estimators.weights import compute_log_weights, iterate_noise_chunks
from fastelbo.model import Density
from fastelbo.plots.style import APPROXIMATION, GAP, NEUTRAL, TRUTH, prepare_axes
from fastelbo.refinement import Evidence
from fastelbo.seeds import Seed

_MIN_GROUPS = 16
_SHOWN_DRAWS = 300


def tightening(
    model: Density,
    q: Family,
    *,
    evidence: Evidence | None = None,
    draws: int = 16_384,
    seed: Seed = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the importance-weighted bound against k, as it rises from the ELBO towards log p(x).

    Parameters
    ----------
    model, q, seed
        As for `fastelbo.elbo`.
    evidence : Evidence, optional
        From `fastelbo.evidence`, to mark log p(x).
    draws : int, default 16,384
        Every k groups the same draws, and the largest has 16 groups.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> tightening(model, fe.MeanField([1.0], [1.0]), seed=0).get_xscale()
    'log'
    """
    _check_evidence(evidence)
    values = _draw_log_weights(model, q, draws, seed)
    sizes, means, errors = [], [], []
    for doublings in range((len(values) // _MIN_GROUPS).bit_length()):
        sizes.append(2**doublings)
        means.append(values.mean())
        errors.append(2 * values.std(ddof=1) / math.sqrt(len(values)))
        values = np.logaddexp(values[:-1:2], values[1::2]) - math.log(2)

    ax = prepare_axes(
        ax, "The importance-weighted bound tightens as k grows", "k, the draws in a group", "nats"
    )
    if evidence is not None:
        value, error = evidence.log_evidence.value, 2 * evidence.log_evidence.stderr
        ax.axhline(value, color=TRUTH, label="log p(x)" if evidence.reliable else "log p(x), unreliable")
        if math.isfinite(error):
            ax.axhspan(value - error, value + error, color=TRUTH, alpha=0.15, linewidth=0)
    ax.axhline(means[0], color=NEUTRAL, linestyle=":", label="ELBO")
    label = "bound ± 2 SE"
    ax.errorbar(sizes, means, errors, color=APPROXIMATION, marker="o", markersize=4, label=label)
    ax.set_xscale("log", base=2)
    ax.set_xticks(sizes[::2], [f"{size:,}" for size in sizes[::2]])
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + 0.12 * (high - low))
    ax.legend(frameon=False, loc="upper left", ncols=3)
    return ax


def jensen_gap(
    model: Density,
    q: Family,
    *,
    evidence: Evidence | None = None,
    draws: int = 16_384,
    seed: Seed = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the weights w = p / q on the log curve, with log E[w], E[log w], and the KL between them.

    The arguments are those of `tightening`. Without `evidence`, E[w] is the mean of the weights drawn.
    If a few of them dominate, that runs low, and the picture says that the KL is at least as shown.

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=1)
    >>> jensen_gap(model, fe.MeanField([1.0], [1.0]), seed=0).get_ylabel()
    'log w, in nats'
    """
    _check_evidence(evidence)
    values = _draw_log_weights(model, q, draws, seed)
    elbo = float(values.mean())
    if evidence is None:
        top = float(np.logaddexp.reduce(values)) - math.log(len(values))
        relation = "=" if smooth_log_weights(values).reliable else "≳"
    else:
        top, relation = evidence.log_evidence.value, "=" if evidence.reliable else "≈"

    ax = prepare_axes(ax, "Jensen's gap", "w / E[w], where w = p(x, z) / q(z)", "log w, in nats")
    reach = max(float(values.std()), top - elbo, 1e-3)
    low, right = elbo - 1.5 * reach, 1 + min(2.5 * reach, 2)
    high = max(top + math.log(right), top + 0.3 * (top - low))
    curve = np.linspace(low, top + math.log(right), 2000)
    ax.plot(np.exp(curve - top), curve, color=NEUTRAL, linewidth=1, label="the log curve")
    shown = values[:_SHOWN_DRAWS][values[:_SHOWN_DRAWS] <= curve[-1]]
    ax.scatter(np.exp(shown - top), shown, 16, APPROXIMATION, alpha=0.3, linewidths=0, label="draws of q")
    kl = top - elbo if abs(top - elbo) > 1e-9 else 0.0
    for level, colour, label in (
        (top, TRUTH, f"log E[w] {relation} {top:,.3f}, the evidence"),
        (elbo, APPROXIMATION, f"E[log w] = {elbo:,.3f}, the ELBO"),
    ):
        ax.axhline(level, color=colour, linestyle="--", linewidth=1.2, label=label)
        ax.plot(1, level, "o", color=colour, markersize=5, zorder=4)
    ax.plot(
        [1, 1], [elbo, top], color=GAP, linewidth=3, label=f"KL {relation} {kl:,.3g}, the gap between them"
    )
    if kl > 0.06 * (high - low):
        ax.annotate("KL", (1, (elbo + top) / 2), (8, 0), textcoords="offset points", color=GAP, va="center")
    left = math.exp(low - top)
    ax.set(xlim=(left - 0.03 * (right - left), right), ylim=(low, high))
    ax.legend(frameon=False, loc="lower right")
    return ax


def _check_evidence(evidence: object) -> None:
    if evidence is not None and not isinstance(evidence, Evidence):
        raise TypeError(f"evidence must come from fastelbo.evidence, not be a {type(evidence).__name__}")


def _draw_log_weights(model: Density, q: Family, draws: int, seed: Seed) -> Array:
    get_family_kernels(model, q)
    if check_draw_count(draws) < MIN_DRAWS:
        raise ValueError(f"draws must be at least {MIN_DRAWS}, not {draws}")
    check_sample_size(draws, 1)
    chunks = iterate_noise_chunks(q, draws, seed, None, draws)
    values = np.concatenate([compute_log_weights(model, q, chunk, None) for chunk in chunks])
    if values.min() == -math.inf:
        raise ValueError("the density is zero at some draws of q, so the ELBO is -inf and cannot be drawn")
    return values
