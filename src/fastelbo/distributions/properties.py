"""Properties of distributions that are computed from their parameters."""

from collections.abc import Callable
from typing import Any

import numpy as np


class _DerivedProperty:
    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        with np.errstate(all="ignore"):
            return self if instance is None else self._compute(instance)


def derived_property(compute: Callable[[Any], Any]) -> Any:
    """A property that an attribute of the same name overrides, as when `probs` is given, not derived."""
    return _DerivedProperty(compute)
