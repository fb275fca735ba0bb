"""Decides what a model function sees in its arguments, its globals and its closure.

| the function reaches              | and sees                                                      |
| --------------------------------- | ------------------------------------------------------------- |
| NumPy, or one of its functions    | a proxy that takes traced values wherever data can go         |
| an array, a Series or a frame     | this run's copy of its snapshot                               |
| a memory map or a Dask array      | a traced value that streams it                                |
| a container                       | a copy, if any of its parts is replaced                       |
| another function of the user's    | a copy to which all this applies in turn                      |
| an object of the user's           | a copy whose data are replaced, if it holds any               |
"""

import collections
import copy
import functools
import inspect
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any

from fastelbo.errors import TracingError
from fastelbo.graph.streams import LOADING_ADVICE, Source, is_streamed
from fastelbo.graph.tracing import make_stream_tracer
from fastelbo.graph.tracing.numpy_proxy import get_numpy_proxy
from fastelbo.model.capture import objects
from fastelbo.model.capture.functions import FunctionCopies
from fastelbo.model.capture.snapshots import (
    Snapshots,
    copy_snapshot,
    freeze_run_copy,
    get_parts,
    is_data,
    is_plain_data,
    is_shareable,
    map_parts,
)


class SharedSnapshotError(Exception):
    """A run failed while some of its arrays were read-only, so it may succeed on writable copies."""


class Scope:
    """One run of a model function.

    Parameters
    ----------
    captured : dict
        The first run fills it with the data and numbers that it reads from globals, closures and objects.
        Later runs are given the same dict, and read from it instead.
    snapshots : Snapshots, optional
        The instance that copied the arguments, so that a global which is also an argument is one object.
    shares_snapshots : bool
        Whether large arrays are read-only views of their snapshots. If any is, `call` raises
        `SharedSnapshotError` in place of the function's exception.

    Attributes
    ----------
    sources : list of Source
        The streamed arrays that the run has read.
    """

    def __init__(
        self, captured: dict[Any, Any], snapshots: Snapshots | None = None, shares_snapshots: bool = False
    ) -> None:
        self._shares_snapshots, self._has_shared = shares_snapshots, False
        self._captured, self._snapshots = captured, snapshots or Snapshots()
        self.sources: list[Source] = []
        self._functions = FunctionCopies(self._read_variable)
        self._model_globals: Any = None
        # These map an id to the value and its replacement. Holding the value keeps its id from being reused.
        self._adapted: dict[int, tuple[Any, Any]] = {}
        self._run_copies: dict[int, tuple[Any, Any]] = {}
        self._objects: dict[int, tuple[Any, Any]] = {}
        self._object_counts: collections.Counter[str] = collections.Counter()
        self._containers: list[tuple[Any, Any, int]] = []  # a real list or dict, its copy, and their length
        self._object_copies: list[tuple[Any, Any, dict[str, Any]]] = []  # likewise, with the attributes

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function on arguments whose data are snapshots already."""
        if isinstance(method := inspect.getattr_static(type(function), "__call__"), FunctionType):
            function = MethodType(method, function)  # a callable object
        unwrapped = inspect.unwrap(getattr(function, "func", function))
        self._model_globals = getattr(unwrapped, "__globals__", None)
        try:
            function = self._adapt_value(function)
            args, kwargs = self._restore_value((args, kwargs))
            result = function(*args, **kwargs)
        except Exception as error:
            if self._has_shared:
                raise SharedSnapshotError from error
            if isinstance(error, TracingError) and self.sources:
                error.args = (f"{error}. Memory-mapped and Dask arrays are traced too. {LOADING_ADVICE}",)
            self._write_back()
            raise
        finally:  # the function copies form a cycle with this scope, which must not keep the data alive
            self._snapshots, self._adapted, self._run_copies = Snapshots(), {}, {}
        self._write_back()
        return result

    def _write_back(self) -> None:
        """Keep the run's assignments and its additions to lists and dicts, but no change to its data."""
        self._functions.write_back()
        for real, container, length in self._containers:
            if isinstance(real, list):
                real.extend(container[length:])
            else:
                real.update(list(container.items())[length:])
        for real, object_copy, initial in self._object_copies:
            for name, value in objects.get_attributes(object_copy).items():
                if name not in initial or not (
                    value is initial[name] or objects.contains_data(initial[name])
                ):
                    objects.set_attributes(real, {name: value})

    def _read_variable(self, key: Hashable, read: Callable[[], Any]) -> Any:
        """Give what the run sees of a global or closure variable."""
        if key in self._captured:
            return self._restore_value(self._captured[key])
        if is_plain_data(real := read()):
            self._captured[key] = self._snapshots.copy_variable(real)
        return self._adapt_value(real)

    def _restore_value(self, value: Any) -> Any:
        """Do as `_adapt_value`, for a value whose data are snapshots."""
        if isinstance(value, Source) or is_data(value):
            return self._get_run_copy(value)
        if isinstance(value, FunctionType | MethodType | functools.partial) or objects.is_user_object(value):
            return self._adapt_value(value)
        return map_parts(self._restore_value, value, always_copy=True)

    def _get_run_copy(self, snapshot: Any) -> Any:
        if id(snapshot) not in self._run_copies:
            if isinstance(snapshot, Source):
                snapshot.check()
                self.sources.append(snapshot)
                run_copy = make_stream_tracer(snapshot)
            elif self._shares_snapshots and is_shareable(snapshot):
                run_copy, self._has_shared = snapshot.view(), True
            else:
                run_copy = copy_snapshot(snapshot, id(snapshot) not in self._snapshots.overlapping)
            self._run_copies[id(snapshot)] = snapshot, run_copy
        return self._run_copies[id(snapshot)][1]

    def _capture_data(self, value: Any) -> Any:
        snapshot = self._snapshots.copy_data(value)
        if id(snapshot) in self._snapshots.overlapping:
            for key in self._snapshots.overlapping & self._run_copies.keys():
                freeze_run_copy(*self._run_copies[key])
        return self._get_run_copy(snapshot)

    def _adapt_value(self, value: Any) -> Any:
        """Give what the run sees in place of a value. The same value always gives the same object."""
        if isinstance(value, int | float | str):
            return value
        if isinstance(value, FunctionType):
            return self._adapt_function(value)
        return self._memoise(self._make_replacement, value)

    def _memoise(self, replace: Callable[[Any], Any], value: Any) -> Any:
        if id(value) not in self._adapted:
            self._adapted[id(value)] = value, value  # what a container that holds itself finds
            self._adapted[id(value)] = value, replace(value)
        return self._adapted[id(value)][1]

    def _make_replacement(self, value: Any) -> Any:
        if (proxy := get_numpy_proxy(value)) is not value:
            return proxy
        if is_data(value):
            return self._capture_data(value)
        if isinstance(value, MethodType):
            owner = value.__self__
            owner = self._adapt_value(owner) if is_data(owner) else self._adapt_object(owner)
            return MethodType(self._adapt_value(value.__func__), owner)
        if isinstance(value, functools.partial):
            function, args, keywords = map(self._adapt_value, (value.func, value.args, value.keywords))
            return functools.partial(function, *args, **keywords)
        if objects.is_user_object(value):
            return self._adapt_object(value)
        return self._adapt_container(self._adapt_value, value)

    def _adapt_container(self, adapt: Callable[[Any], Any], value: Any) -> Any:
        container = map_parts(adapt, value)
        if container is not value and isinstance(value, list | dict):
            self._containers.append((value, container, len(container)))
        return container

    def _adapt_function(self, function: FunctionType) -> Any:
        """A library's functions run as they are, unless the model function itself is in their module."""
        is_in_model_module = getattr(inspect.unwrap(function), "__globals__", {}) is self._model_globals
        if objects.is_library_file(function.__code__.co_filename) and not is_in_model_module:
            return get_numpy_proxy(function)
        return self._functions.copy(function, self._adapt_value)

    def _adapt_object(self, owner: Any) -> Any:
        """Give a copy of an object with the data of its first run, which gets one without data as it is."""
        if id(owner) in self._objects:
            return self._objects[id(owner)][1]
        class_name, attributes = type(owner).__qualname__, objects.get_attributes(owner)
        self._object_counts[class_name] += 1
        key = ("object", class_name, self._object_counts[class_name])
        snapshot = self._captured.get(key)
        needs_copy = objects.contains_data(attributes) if snapshot is None else bool(attributes or snapshot)
        object_copy = copy.copy(owner) if needs_copy else owner
        self._objects[id(owner)] = owner, object_copy
        if snapshot is None:
            plain = {name: x for name, x in attributes.items() if is_plain_data(x, objects.is_data_attribute)}
            self._captured[key] = self._snapshots.copy_variable(plain)
        replaced = {name: self._restore_attribute(value) for name, value in (snapshot or {}).items()}
        replaced |= {name: self._adapt_attribute(x) for name, x in attributes.items() if name not in replaced}
        if object_copy is not owner:  # a singleton, such as a member of an enum, is its own copy
            objects.set_attributes(object_copy, replaced)
            if snapshot is None:
                self._object_copies.append((owner, object_copy, replaced))
        return object_copy

    def _adapt_attribute(self, value: Any) -> Any:
        """Replace data and objects only. Functions and memory maps in attributes stay as they are."""
        if isinstance(value, int | float | str) or is_streamed(value):
            return value
        if objects.is_data_attribute(value) or objects.is_user_object(value):
            return self._adapt_value(value)
        if isinstance(value, MethodType) and id(value.__self__) in self._objects:
            return MethodType(value.__func__, self._objects[id(value.__self__)][1])
        if get_parts(value) is None:
            return value
        return self._memoise(functools.partial(self._adapt_container, self._adapt_attribute), value)

    def _restore_attribute(self, snapshot: Any) -> Any:
        if isinstance(snapshot, Source):
            snapshot.check()
            return snapshot.array
        if is_data(snapshot):
            return self._get_run_copy(snapshot)
        return map_parts(self._restore_attribute, snapshot, always_copy=True)
