"""Identifies a user's objects, and reads and writes their attributes."""

import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import MemberDescriptorType
from typing import Any

import numpy as np

from fastelbo.graph.streams import is_streamed
from fastelbo.graph.tracing.conversion import is_sparse
from fastelbo.graph.tracing.frames.libraries import is_labelled
from fastelbo.model.capture.snapshots import get_parts, is_data

_LIBRARY_DIRECTORIES = (
    "<frozen",
    f"{Path(__file__).parents[2]}{os.sep}",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARY_DIRECTORIES)


def is_user_object(value: Any) -> bool:
    """Whether a value is an instance of a user's class, other than a container or an array."""
    module = type(value).__module__
    if module.partition(".")[0] in sys.stdlib_module_names:
        return False
    if isinstance(value, type) or get_parts(value) is not None or is_data(value):
        return False
    return not is_library_file(
        getattr(sys.modules.get(module), "__file__", None) or ""
    )  # a notebook has none


def get_attributes(owner: Any) -> dict[str, Any]:
    """Give the attributes in an object's `__dict__` and `__slots__`."""
    state: Any = None if isinstance(owner, type) else object.__getstate__(owner)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})


def set_attributes(owner: Any, attributes: Mapping[str, Any]) -> None:
    """Assign attributes without running the `__setattr__` or a property of the object's class."""
    for name, value in attributes.items():
        if isinstance(getattr(type(owner), name, None), MemberDescriptorType):
            object.__setattr__(owner, name, value)
        else:
            vars(owner)[name] = value


def is_data_attribute(value: Any) -> bool:
    """Whether an attribute is data whose copy keeps its behaviour, as a tensor's would not."""
    is_numpy_array = type(value) in (np.ndarray, np.matrix, np.memmap) or np.ma.isMaskedArray(value)
    return is_numpy_array or is_labelled(value) or is_sparse(value) or is_streamed(value)


def contains_data(value: Any, visited: set[int] | None = None) -> bool:
    """Whether a value is data, or reaches some through containers and a user's objects."""
    visited = set() if visited is None else visited
    if id(value) in visited:
        return False
    parts = get_attributes(value) if is_user_object(value) else get_parts(value)
    if parts is None:
        return is_data_attribute(value)
    visited.add(id(value))
    return any(contains_data(part, visited) for part in parts.values())
