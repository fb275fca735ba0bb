"""A traced array with the labels of a pandas or polars object.

The library itself decides which element goes where. Each selection or alignment runs on a real object that
holds element positions, and the traced array is then gathered at the resulting positions.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from fastelbo.errors import TracingError
from fastelbo.graph.tracing import promotion
from fastelbo.graph.tracing.conversion import as_array
from fastelbo.graph.tracing.data import as_data_array
from fastelbo.graph.tracing.frames import libraries
from fastelbo.graph.tracing.frames.libraries import get_library, has_index, is_labelled, make_like
from fastelbo.graph.tracing.tracer import Tracer
lazy from fastelbo.graph.tracing.frames import methods, operations

# The name of an index whose labels depend on a latent, as in `series.iloc[discrete_site]`.
TRACED_INDEX = "<depends on a latent>"

BINARY_OPERATORS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
COMPARISONS: dict[str, np.ufunc] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_UNARY_OPERATORS = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}


class UnsupportedAttributeError(TracingError, AttributeError):
    """An AttributeError too, since libraries probe their arguments with `hasattr`."""


def make_unsupported_error(
    operation: str, value: Any, cls: type[TracingError] = TracingError
) -> TracingError:
    return cls(
        f"{operation} is not supported on a {get_library(value)} object together with a value that depends "
        "on a latent. Apply it to the data first, or call .to_numpy() and use NumPy's functions"
    )


class TracedTable(libraries.TracedTableBase):
    """The result of combining a Series or a DataFrame with a traced value.

    Attributes
    ----------
    value_array : Tracer or ndarray
        The values by position, with NaN for missing ones.
    labels : Series or DataFrame
        A real object of the same shape. Only its class, index and columns matter.
    null_mask : ndarray of bool, or None
        For polars, which distinguishes null from NaN: the null elements, if there are any.
    is_nullable : bool
        For pandas: whether a missing value is `pd.NA`.
    """

    __pandas_priority__ = Tracer.__pandas_priority__

    def __init__(self, array: Any, labels: Any, null_mask: Any = None, is_nullable: bool = False) -> None:
        self.value_array, self.labels, self.is_nullable = array, labels, is_nullable
        self.null_mask = null_mask if null_mask is not None and null_mask.any() else None

    def replace_array(self, array: Any) -> TracedTable:
        return TracedTable(array, self.labels, self.null_mask, self.is_nullable)

    @functools.cached_property
    def _positions(self) -> Any:
        return make_like(self.labels, np.arange(self.size, dtype=np.float64).reshape(self.shape))

    def get_positions(self) -> Any:
        """Give a real object with these labels, whose values are the flat positions of the elements."""
        if has_index(self.labels) and self.labels.index.name == TRACED_INDEX:
            raise make_unsupported_error(
                "alignment or selection with an index that depends on a latent", self
            )
        return self._positions

    def gather_positions(self, positions: Any, fill_value: Any = None) -> Any:
        """Read the elements at a result of `get_positions`. A missing position gives `fill_value`."""
        indices = np.asarray(np.nan if positions is None else positions, np.float64)
        is_missing = np.isnan(indices)
        indices = np.where(is_missing, 0, indices).astype(np.int64)
        flat = self.value_array.ravel()
        if indices.ndim == 1 and indices.size and (np.diff(indices) == 1).all():
            array = flat[indices[0] : indices[-1] + 1].copy()
        else:
            array = flat[indices] if self.size else np.zeros(indices.shape)
        if is_missing.any():
            array = np.where(is_missing, np.nan if fill_value is None else as_array(fill_value), array)
        if not is_labelled(positions):
            return array
        null_mask = None
        if get_library(self) == "polars":
            is_null = self.null_mask is not None and self.null_mask.ravel()[indices]
            null_mask = np.where(is_missing, fill_value is None, is_null)
        return TracedTable(array, positions, null_mask, self.is_nullable)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value_array.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(self.value_array.size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return methods.get_attribute(self, name)

    def __repr__(self) -> str:
        return f"TracedTable({type(self.labels).__name__}, shape={self.shape})"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if self.ndim == 1:
            return iter(self.value_array)
        columns = self.labels.columns
        return iter(columns) if has_index(self.labels) else (self[name] for name in columns)

    def __contains__(self, key: Any) -> NoReturn:
        raise make_unsupported_error("the `in` operator", self)

    def __getitem__(self, key: Any) -> Any:
        return methods.Indexer(self, None)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        methods.Indexer(self, None)[key] = value

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value_array, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs and promotion.can_rebind(sys.getrefcount(inputs[0]), inputs[0], sys._getframe(1)):
            kwargs["out"] = (as_data_array(inputs[0].copy("K")),)
        return operations.call_labelled_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return operations.call_labelled_function(function, args, kwargs)

    def __bool__(self) -> bool:
        return bool(self.value_array)

    def __copy__(self) -> TracedTable:
        return self.replace_array(self.value_array.copy())

    def __deepcopy__(self, memo: Any) -> TracedTable:
        return self.__copy__()

    def __round__(self, decimals: int = 0) -> Any:
        return self.round(decimals)


def as_table(value: Any) -> Any:
    """Give a `TracedTable` for a pandas or polars object, and any other value unchanged."""
    if isinstance(value, TracedTable) or not is_labelled(value):
        return value
    array, labels = as_array(value), libraries.copy_labelled(value, deep=False)
    if get_library(value) == "pandas":
        return TracedTable(array, labels, is_nullable=libraries.is_nullable(value))
    columns = libraries.list_columns(value)
    if not any(column.has_nulls() for column in columns):
        return TracedTable(array, labels)
    null_mask = np.stack([column.is_null().to_numpy() for column in columns], axis=-1)
    return TracedTable(array, labels, null_mask.reshape(value.shape))


def _make_operator(ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Any]:
    def apply_operator(*operands: Any) -> Any:
        return operations.call_labelled_ufunc(ufunc, "__call__", operands[:: -1 if is_reflected else 1], {})

    return apply_operator


def _make_in_place_operator(name: str) -> Callable[[Any, Any], Any]:
    def apply_in_place(table: TracedTable, other: Any) -> Any:
        result = getattr(operator, f"__{name}__")(table, other)
        if not has_index(table.labels) or not isinstance(result, TracedTable):
            return result  # polars rebinds the name
        if not operations.have_same_labels(table, result):
            result = result.gather_positions(result.get_positions().reindex_like(table.labels))
        table.value_array, table.is_nullable = result.value_array, result.is_nullable
        return table

    return apply_in_place


for _name, _ufunc in (BINARY_OPERATORS | COMPARISONS | _UNARY_OPERATORS).items():
    setattr(TracedTable, f"__{_name}__", _make_operator(_ufunc))
for _name, _ufunc in BINARY_OPERATORS.items():
    setattr(TracedTable, f"__r{_name}__", _make_operator(_ufunc, is_reflected=True))
    if _ufunc is not np.matmul:
        setattr(TracedTable, f"__i{_name}__", _make_in_place_operator(_name))
