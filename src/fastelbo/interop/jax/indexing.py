"""XLA's gathers, scatters and windows, as NumPy indexing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from fastelbo.graph.tracing import Tracer
from fastelbo.graph.tracing.indexing import Updater, getitem
from fastelbo.interop.operations import UntranslatedError, pad_axis, reshape_array


def _resolve_start_index(index: Any, max_start: int, mode: Any) -> Any:
    """Only in clipping mode do JAX's value and gradient both clamp an out-of-range window."""
    is_traced = isinstance(index, Tracer)
    if mode == lax.GatherScatterMode.CLIP or (is_traced and mode != lax.GatherScatterMode.FILL_OR_DROP):
        return np.clip(index, 0, max_start)
    if not is_traced and ((index < 0) | (index > max_start)).any():
        raise UntranslatedError("an index that is out of range")
    return index


def translate_gather(
    x: Any, indices: Any, *, dimension_numbers: Any, slice_sizes: Sequence[int], mode: Any, **_: Any
) -> Any:
    numbers, batch = dimension_numbers, indices.shape[:-1]
    starts = {
        axis: _resolve_start_index(indices[..., k], x.shape[axis] - slice_sizes[axis], mode)
        for k, axis in enumerate(numbers.start_index_map)
    }
    for axis, batch_axis in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        starts[axis] = np.arange(batch[batch_axis]).reshape(
            [-1 if k == batch_axis else 1 for k in range(len(batch))]
        )
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept = [axis for axis in range(x.ndim) if axis not in dropped]
    full_axes = [axis for axis in kept if slice_sizes[axis] == x.shape[axis]]
    windows = [axis for axis in kept if axis not in full_axes]
    indexed = [axis for axis in range(x.ndim) if axis not in full_axes]

    key = []
    for axis in indexed:
        start = starts.get(axis, np.zeros((), int))
        index = start.reshape(start.shape + (1,) * len(windows))
        if axis in windows:
            index = index + np.arange(slice_sizes[axis]).reshape([-1 if k == axis else 1 for k in windows])
        key.append(index)
    gathered = getitem(np.transpose(x, indexed + full_axes), tuple(key))
    gathered = np.broadcast_to(gathered, (*batch, *(slice_sizes[axis] for axis in windows + full_axes)))
    source_axes = [len(batch) + (windows + full_axes).index(axis) for axis in kept]
    return np.moveaxis(gathered, source_axes, numbers.offset_dims)


def _make_flat_indices(x: Any) -> np.ndarray:
    return np.arange(math.prod(x.shape)).reshape(x.shape)


def _update_elements(x: Any, flat_indices: Any, updates: Any, method: str) -> Any:
    return reshape_array(getattr(Updater(np.ravel(x))[flat_indices], method)(updates), x.shape)


def translate_scatter(
    method: str, x: Any, indices: Any, updates: Any, *, dimension_numbers: Any, **params: Any
) -> Any:
    """Update the elements that the matching gather would read, by the `Updater` method named `method`."""
    numbers = dimension_numbers
    windows = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    dropped = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    flat_indices = translate_gather(
        _make_flat_indices(x),
        indices,
        dimension_numbers=lax.GatherDimensionNumbers(*numbers),
        slice_sizes=[1 if axis in dropped else next(windows) for axis in range(x.ndim)],
        mode=params["mode"],
    )
    return _update_elements(x, flat_indices, updates, method)


def translate_dynamic_slice(x: Any, *starts: Any, slice_sizes: Sequence[int]) -> Any:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size < x.shape[axis]:
            start = np.clip(start, 0, x.shape[axis] - size)
            window = start + np.arange(size) if isinstance(start, Tracer) else slice(start, start + size)
            x = getitem(x, (slice(None),) * axis + (window,))
    return x


def translate_dynamic_update_slice(x: Any, update: Any, *starts: Any) -> Any:
    return _update_elements(
        x, translate_dynamic_slice(_make_flat_indices(x), *starts, slice_sizes=update.shape), update, "set"
    )


def translate_pad(x: Any, fill_value: Any, *, padding_config: Sequence[tuple[int, int, int]]) -> Any:
    for axis, (before, after, interior) in enumerate(padding_config):
        x = pad_axis(x, axis, before, after, interior, fill_value)
    return x
