"""Ownership of the memory of ndarrays, and the sharing of a model's snapshots with its graph.

Each run of a model function writes to its own copy of the data. Where that copy still equals the read-only
snapshot, the graph references the snapshot, so a model keeps its data in memory only once.
"""

import numpy as np


class SnapshotCopy(np.ndarray):
    """The owner of the memory of a writable copy of `snapshot`, with the same layout."""

    snapshot: np.ndarray | None = None


def get_owner(array: np.ndarray) -> np.ndarray:
    """Return the last ndarray in the chain of `base` attributes."""
    base = array.base
    while base is not None:  # stride tricks put an object of another type in between
        array = base if isinstance(base, np.ndarray) else array
        base = getattr(base, "base", None)
    return array


def get_byte_offset(array: np.ndarray, owner: np.ndarray) -> int:
    if array.size == owner.size and array.flags.c_contiguous:
        return 0
    return int(array.__array_interface__["data"][0] - owner.__array_interface__["data"][0])


def _drop_broadcast_axes(array: np.ndarray) -> np.ndarray:
    if 0 not in array.strides:
        return array
    return array[..., *(slice(None) if stride else slice(1) for stride in array.strides)]


def find_snapshot_view(array: np.ndarray) -> np.ndarray | None:
    """If `array` is an unmodified part of a `SnapshotCopy`, return the same part of its snapshot."""
    owner = get_owner(array)
    if not isinstance(owner, SnapshotCopy) or owner.snapshot is None or not array.size:
        return None
    if array.dtype != owner.dtype or array.dtype.kind not in "fiub" or array.itemsize > 8:
        return None
    offset = get_byte_offset(array, owner)
    view = np.ndarray(array.shape, array.dtype, owner.snapshot, offset, array.strides)
    # Compare bits, since NaN is unequal to itself and -0.0 equals 0.0.
    original, current = (_drop_broadcast_axes(x).view(f"u{array.itemsize}") for x in (view, array))
    return view if not np.count_nonzero(original != current) else None


def freeze_array(array: np.ndarray) -> np.ndarray:
    """Return an array of the same values whose memory is read-only. It is copied only if necessary."""
    owner = get_owner(array)
    if owner.flags.owndata and not owner.flags.writeable:
        return array
    if (view := find_snapshot_view(np.asarray(array))) is not None:
        return view
    copy = np.array(_drop_broadcast_axes(np.asarray(array)), order="C")
    copy.flags.writeable = False
    return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)
