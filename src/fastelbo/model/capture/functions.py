"""Copies of a user's functions that see substitutes for their globals and closure variables.

A copy runs the original's code. No module is altered, so other threads notice nothing.
"""

from collections.abc import Callable, Hashable
from types import CellType, FunctionType, LazyImportType
from typing import Any

from fastelbo.graph.tracing.redirects import redirect_functions

# Takes a variable's key and a function that reads its real value, and gives what the copies see.
type Substitute = Callable[[Hashable, Callable[[], Any]], Any]

_UNDEFINED = sentinel("_UNDEFINED")


def _resolve_lazy_import(value: Any) -> Any:
    if not isinstance(value, LazyImportType):
        return value
    resolved = value.resolve()
    with redirect_functions():  # adds the functions of a library that the running trace has just imported
        return resolved


class _Globals(dict):
    """A copy of a module's globals. Each is replaced by its substitute when it is first read."""

    def __init__(self, real: dict[str, Any], index: int, substitute: Substitute) -> None:
        super().__init__(real)
        self._real, self._initial = real, dict(real)
        self._index, self._substitute = index, substitute
        self._substitutes: dict[str, Any] = {}

    def _was_assigned(self, name: str) -> bool:
        """Python carries out `global` assignments on the dict itself, without calling `__setitem__`."""
        return self.get(name, _UNDEFINED) is not self._initial.get(name, _UNDEFINED)

    def __getitem__(self, name: str) -> Any:
        if self._was_assigned(name):
            return super().__getitem__(name)
        if name not in self._substitutes:
            key = ("global", self._index, name)
            self._substitutes[name] = self._substitute(key, lambda: _resolve_lazy_import(self._real[name]))
        return self._substitutes[name]

    def write_back(self) -> None:
        """An in-place operator, as in `x += 1`, assigns the substitute itself, which stays private."""
        for name, value in self.items():
            if self._was_assigned(name) and value is not self._substitutes.get(name, _UNDEFINED):
                self._real[name] = value


class _Cell:
    """A closure variable, and the `own` cell that the copies get in its place."""

    def __init__(self, real: CellType, index: int) -> None:
        self._real, self._index = real, index
        self.own = CellType()

    def fill(self, substitute: Substitute) -> None:
        self._initial = substitute(("closure", self._index), lambda: self._real.cell_contents)
        self.own.cell_contents = self._initial

    def write_back(self) -> None:
        if not _is_empty_cell(self.own) and self.own.cell_contents is not self._initial:
            self._real.cell_contents = self.own.cell_contents


def _is_empty_cell(cell: CellType) -> bool:
    return cell == CellType()


class FunctionCopies:
    """The copies for one run. They share the variables that their originals share.

    Modules and closure variables are numbered as they are met, so a variable has the same key in every
    run and in every process.
    """

    def __init__(self, substitute: Substitute) -> None:
        self._substitute = substitute
        self._copies: dict[FunctionType, FunctionType] = {}
        self._globals: dict[int, _Globals] = {}  # by the id of the real ones
        self._cells: dict[int, _Cell] = {}  # likewise

    def copy(self, function: FunctionType, adapt: Callable[[Any], Any]) -> FunctionType:
        """Give the copy of a function, with `adapt` applied to the defaults of its arguments."""
        if function in self._copies:
            return self._copies[function]
        real_globals, closure, new_cells = function.__globals__, [], []
        if id(real_globals) not in self._globals:
            self._globals[id(real_globals)] = _Globals(real_globals, len(self._globals), self._substitute)
        for real in function.__closure__ or ():
            if id(real) not in self._cells and not _is_empty_cell(real):
                self._cells[id(real)] = _Cell(real, len(self._cells))
                new_cells.append(self._cells[id(real)])
            closure.append(self._cells[id(real)].own if id(real) in self._cells else real)

        own_globals = self._globals[id(real_globals)]
        copy = FunctionType(function.__code__, own_globals, function.__name__, None, tuple(closure))
        self._copies[function] = copy  # before its closure is filled, since that may hold the function
        for cell in new_cells:
            cell.fill(self._substitute)
        copy.__defaults__, copy.__kwdefaults__ = adapt(function.__defaults__), adapt(function.__kwdefaults__)
        copy.__dict__ = function.__dict__
        return copy

    def write_back(self) -> None:
        """Pass on to the real variables what `global` and `nonlocal` statements assigned."""
        for module in self._globals.values():
            module.write_back()
        for cell in self._cells.values():
            cell.write_back()
