"""How a site's distribution, plates and observations must agree in shape."""

from collections.abc import Sequence

import numpy as np

from fastelbo.distributions import Distribution, ExpandedDistribution, Independent, MaskedDistribution
from fastelbo.errors import ModelError
from fastelbo.graph.node import Shape
from fastelbo.model.sites import Plate, describe_first_row


def _pad_shape(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + tuple(shape)


def expand_to_plates(batch_shape: Shape, plates: Sequence[Plate]) -> Shape:
    """Expand a batch shape to the sizes of the plates."""
    shape = list(_pad_shape(batch_shape, max((-plate.dim for plate in plates), default=0)))
    for plate in plates:
        if shape[plate.dim] not in (1, plate.size):
            raise ModelError(
                f"shape {batch_shape} does not fit plate {plate.name!r}, of size {plate.size} at "
                f"dim={plate.dim}. Use .to_event(k) if the last k axes belong to one draw"
            )
        shape[plate.dim] = plate.size
    return tuple(shape)


def get_observed_batch_shape(
    shape: Shape, batch_shape: Shape, event_shape: Shape, plates: Sequence[Plate]
) -> Shape:
    """Give the batch shape of observations, or raise if broadcasting would count any twice by accident.

    Parameters may be repeated freely. Observations may be repeated only if there is a single one, or
    along declared plates.
    """
    if shape in ((), event_shape):
        return batch_shape
    observed_batch = shape[: len(shape) - len(event_shape)]
    ndim = max(len(observed_batch), len(batch_shape))
    pairs = list(zip(_pad_shape(observed_batch, ndim), _pad_shape(batch_shape, ndim), strict=True))
    plated = {plate.dim for plate in plates}
    repeated = {dim for dim in range(-ndim, 0) if pairs[dim][0] != pairs[dim][1] != 1}
    added = {dim for dim in range(-ndim, 0) if pairs[dim][1] == 1 != pairs[dim][0]}
    is_compatible = shape[len(observed_batch) :] == event_shape and all(
        pairs[dim][0] == 1 for dim in repeated
    )
    if is_compatible and repeated <= plated and not (added and repeated) and not added & plated:
        return tuple(n if m == 1 else m for n, m in pairs)
    within = "".join(f", in plate {plate.name!r} of size {plate.size}" for plate in plates)
    advice = (
        ". Drop the axis of length 1, as with .ravel()"
        if 1 in observed_batch + batch_shape and is_compatible
        else ""
    )
    raise ModelError(
        f"values of shape {shape} do not match the expected shape {batch_shape + event_shape}{within}{advice}"
    )


def _split_events(fn: Distribution) -> Distribution | None:
    """Undo `to_event`, if it made the event shape."""
    if isinstance(fn, Independent):
        return fn.base_dist
    if not isinstance(fn, ExpandedDistribution | MaskedDistribution):
        return None
    if (inner := _split_events(fn.base_dist)) is None:
        return None
    released_shape = fn.event_shape[: len(fn.event_shape) - len(inner.event_shape)]
    inner = inner.expand(fn.batch_shape + released_shape)
    if isinstance(fn, MaskedDistribution):
        return inner.mask(np.reshape(fn.mask_array, np.shape(fn.mask_array) + (1,) * len(released_shape)))
    return inner


def split_missing(fn: Distribution, missing: np.ndarray) -> Distribution:
    """Mask out the missing observations. Events with only some missing are split into their elements."""
    missing = np.broadcast_to(missing, fn.batch_shape + fn.event_shape)
    event = tuple(range(len(fn.batch_shape), missing.ndim))
    is_partly_missing = missing.any(event) & ~missing.all(event)
    if not is_partly_missing.any():
        return fn.mask(~missing.all(event))
    if elements := _split_events(fn):
        return split_missing(elements, missing)
    raise ModelError(
        f"only part of the multivariate observation{describe_first_row(is_partly_missing)} is masked. "
        "Mask all of it, or observe the rest under its own marginal distribution"
    )
