"""Recognises, converts and builds the objects of pandas, polars and xarray, without importing them."""

import functools
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

import numpy as np

from fastelbo.errors import TracingError

STORAGE_ADVICE = (
    "a value that depends on a latent cannot be stored in a Series or a DataFrame. Keep it in a variable, "
    "as in mu = slope * df['x'], and choose between it and data with np.where"
)


class TracedTableBase:
    """Identifies a `TracedTable` in the modules that it imports."""

    value_array: Any
    labels: Any


@functools.lru_cache(maxsize=256)
def _get_class_library(cls: type) -> str:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return min(packages & {"pandas", "polars", "xarray"}, default="") if hasattr(cls, "__array__") else ""


def get_library(value: Any) -> str:
    """Give "pandas", "polars" or "xarray" for an array, Series or frame of that library; otherwise ""."""
    cls: type = type(value.labels if isinstance(value, TracedTableBase) else value)
    return _get_class_library(cls)


def is_labelled(value: Any) -> bool:
    """Whether a value is a library's array, Series or frame, or a `TracedTable`."""
    cls: type = type(value)
    return bool(_get_class_library(cls)) or issubclass(cls, TracedTableBase)


def contains_labelled(values: Iterable[Any]) -> bool:
    """Whether any of `values` is labelled, or is a list or tuple with such a value inside."""
    return any(contains_labelled(x) if type(x) in (list, tuple) else is_labelled(x) for x in values)


def get_traced_data(value: Any) -> Any:
    """Give the array inside a `TracedTable` or an xarray object, which may be traced; otherwise None."""
    if isinstance(value, TracedTableBase):
        return value.value_array
    return getattr(value, "data", None) if get_library(value) == "xarray" else None


def has_index(value: Any) -> bool:
    """Whether a library's object is a pandas Series or DataFrame, and so aligns by label."""
    return hasattr(type(value), "iloc")


def list_columns(value: Any) -> list[Any]:
    """Give the columns of a frame or the variables of an xarray Dataset; otherwise the object itself."""
    if isinstance(value, Mapping) or (has_index(value) and value.ndim == 2):
        return [column for _, column in value.items()]
    return list(value) if get_library(value) == "polars" and len(value.shape) == 2 else [value]


def is_nullable(value: Any) -> bool:
    """Whether a pandas object has a dtype whose missing value is `pd.NA`."""
    dtypes = value.dtypes if value.ndim == 2 else [value.dtype]
    return any(getattr(dtype, "na_value", None) is sys.modules["pandas"].NA for dtype in dtypes)


def check_no_tracers(array: Any) -> None:
    """Refuse an object array with traced elements, whose missing values the library could not detect."""
    is_object_array = isinstance(array, np.ndarray) and array.dtype == object
    if is_object_array and any(cls.__module__.startswith("fastelbo.") for cls in set(map(type, array.flat))):
        raise TracingError(STORAGE_ADVICE)


def check_caller(frame: FrameType) -> None:
    """Refuse a NumPy call on a Tracer from pandas' own code, which would store the result in a column."""
    if frame.f_globals.get("__name__", "").startswith("pandas.core."):
        raise TracingError(STORAGE_ADVICE)


def strip_labels(value: Any) -> Any:
    """Give the values of a labelled object by position, with NaN for missing ones."""
    if (data := get_traced_data(value)) is not None:
        return data
    if has_index(value) and value.ndim == 2:
        dtypes = set(value.dtypes)
        if len(dtypes) > 1 and all(dtype.kind in "fiub" for dtype in dtypes):  # avoids an object array
            return value.to_numpy(np.float64, na_value=np.nan)
    array = np.asarray(value)
    check_no_tracers(array)
    if array.dtype == object and get_library(value) == "pandas":
        return np.where(sys.modules["pandas"].isna(array), np.nan, array)
    return array


def make_like(labels: Any, values: np.ndarray) -> Any:
    """Put `values` into an object with the class and the labels of `labels`."""
    library = sys.modules[get_library(labels)]
    if library.__name__ == "polars":
        is_frame = values.ndim == 2
        return library.DataFrame(values, labels.columns, orient="row") if is_frame else library.Series(values)
    if values.ndim == 2:
        return library.DataFrame(values, labels.index, labels.columns, copy=False)
    if has_index(labels):
        return library.Series(values, labels.index, name=labels.name, copy=False)
    return library.Index(values) if isinstance(labels, library.Index) else library.array(values)


def copy_labelled(value: Any, deep: bool) -> Any:
    """Copy a library's object. Unless `deep`, it may share buffers that the library copies on write."""
    if get_library(value) == "polars":
        return value.clone()
    if get_library(value) == "xarray":
        return value.copy(deep=True).load() if hasattr(value, "load") else value.copy(deep=True)
    return value.copy(deep=deep) if has_index(value) else value.copy()
