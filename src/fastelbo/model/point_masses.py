"""The sites of an unobserved value whose distribution has point masses.

The value `x` is a deterministic function of a latent `x_continuous` and a discrete site `x_component`, which
is summed out. This is the spike-and-slab parameterisation of Kuo and Mallick (1998): `x_continuous` keeps its
prior where it is not selected, so the evidence and the posterior of `x` are exact.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastelbo.distributions import Categorical, Distribution
from fastelbo.distributions.numerics import stack_last_axis
from fastelbo.distributions.point_masses import Decomposition
from fastelbo.distributions.range_analysis import is_traced
from fastelbo.graph.tracing import as_array, to_node
from fastelbo.model.sites import Site

if TYPE_CHECKING:
    from fastelbo.model.primitives import TraceContext


def get_continuous_part(fn: Distribution, decomposition: Decomposition) -> Distribution:
    """Return the continuous part of `fn`, with the batch and event shapes of `fn`."""
    return decomposition.continuous.expand(fn.shape()).to_event(fn.event_dim)


def select_component(
    run: TraceContext,
    name: str,
    fn: Distribution,
    decomposition: Decomposition,
    continuous: Any,
    rows: np.ndarray | None = None,
) -> Any:
    """Declare the site `name` as either `continuous` or a point mass, and return its value.

    For imputed observations, `rows` selects the entries of the batch of `fn` that the site holds.
    """

    def select_rows(array: Any) -> Any:
        return array if rows is None else np.broadcast_to(as_array(array), fn.shape())[rows]

    masses = decomposition.point_masses
    log_weights = [decomposition.log_continuous_weight, *(mass.log_weight for mass in masses)]
    logits = stack_last_axis([select_rows(x) for x in log_weights])
    # A gate of 0 or 1 gives a logit of -inf, which the model would reject as infinite data.
    prior = Categorical(logits=logits) if is_traced(logits) else Categorical(probs=np.exp(logits))
    component = run.add_latent(f"{name}_component", prior.expand(continuous.shape).to_event(fn.event_dim))
    value = continuous
    for index, mass in enumerate(masses, 1):
        value = np.where(component == index, select_rows(mass.location), value)
    run.add(Site(name, "deterministic", to_node(value), tuple(run.plates) if rows is None else (), fn))
    return value
