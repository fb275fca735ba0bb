"""Stan programs, run by stanli through BridgeStan's interface."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import stanli

from fastelbo.approximations.gaussian.base import Array
from fastelbo.errors import ModelError
from fastelbo.interop.foreign import Source
from fastelbo.interop.stan_prior import has_nonlinear_dynamics, list_prior_programs

_FLAT_PRIOR_SD = 5.0  # of each unconstrained coordinate


def _parse_column_indices(labels: Sequence[str]) -> dict[str, np.ndarray]:
    """Parse labels such as "m.2.1" into an array of column indices for each variable."""
    entries_by_name: dict[str, dict[tuple[int, ...], int]] = {}
    for column, label in enumerate(labels):
        parts = label.split(".")
        name = ".".join(part for part in parts if not part.isdigit())
        entries_by_name.setdefault(name, {})[tuple(int(part) - 1 for part in parts if part.isdigit())] = (
            column
        )
    columns = {}
    for name, entries in entries_by_name.items():
        columns[name] = np.zeros([max(axis) + 1 for axis in zip(*entries, strict=True)], int)
        for index, column in entries.items():
            columns[name][index] = column
    return columns


class StanSource(Source):
    """A compiled program, as stanli's intermediate text, and its data as JSON."""

    library = "Stan"
    up_to_constant = True  # stanli always drops the constants of `~` statements

    def __init__(self, name: str, program: str, data: str, text: str = "") -> None:
        self.name, self._program, self._data, self._text = name, program, data, text
        self.has_nonlinear_dynamics = has_nonlinear_dynamics(text)
        try:
            self._model = stanli.bridgestan_model(mir=program, data=data)
        except RuntimeError as error:
            raise ModelError(f"Stan cannot load the program with these data: {error}") from None
        if not self._model.param_unc_num():
            raise ModelError("the Stan program has no parameters, so there is nothing to fit")
        self._lock = threading.Lock()  # the model has one workspace
        self._parameters = _parse_column_indices(self._model.param_names())
        self._values = _parse_column_indices(self._model.param_names(include_tp=True))
        self.value_shapes = {name: columns.shape for name, columns in self._values.items()}
        # Stan stores matrices in column-major order, so each variable's coordinates form a flat vector.
        unconstrained_columns = _parse_column_indices(self._model.param_unc_names())
        sizes = {
            name: unconstrained_columns[name].size if name in unconstrained_columns else 0
            for name in self._parameters
        }
        self.shapes = {name: (size,) if self.value_shapes[name] else () for name, size in sizes.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return StanSource, (self.name, self._program, self._data, self._text)

    def make_prior_source(self) -> Source | None:
        for text in list_prior_programs(self._text):
            with contextlib.suppress(RuntimeError, ModelError):  # it needs an omitted block or an #include
                return _PriorSource(self.name, stanli.stan_to_mir(text), self._data)
        return None

    def evaluate(self, z: Array) -> tuple[Array, Array]:
        values, gradients = np.empty(len(z)), np.empty(z.shape)
        with self._lock:
            for row, point in enumerate(np.ascontiguousarray(z)):
                try:
                    values[row], _ = self._model.log_density_gradient(point, out=gradients[row])
                except RuntimeError:  # a point that Stan rejects has zero density
                    values[row], gradients[row] = -np.inf, 0.0
        return values, gradients

    def explain_non_finite(self, z: Array) -> str:
        with self._lock:
            try:
                self._model.log_density_gradient(np.ascontiguousarray(z))
            except RuntimeError as error:
                return f"Stan rejects it: {error}"
        return super().explain_non_finite(z)

    def constrain(self, z: Array) -> dict[str, Array]:
        rows = np.empty((len(z), self._model.param_num(include_tp=True)))
        with self._lock:
            for point, row in zip(np.ascontiguousarray(z), rows, strict=True):
                try:
                    self._model.param_constrain(point, include_tp=True, out=row)
                except RuntimeError as error:
                    raise ModelError(f"Stan rejects a draw: {error}") from None
        return {name: rows[:, columns] for name, columns in self._values.items()}

    def unconstrain(self, values: dict[str, Array]) -> Array:
        row = np.empty(self._model.param_num())
        for name, columns in self._parameters.items():
            row[columns] = values[name]
        with self._lock:
            try:
                return self._model.param_unconstrain(row)
            except RuntimeError as error:
                raise ModelError(f"Stan rejects the values: {error}") from None


class _PriorSource(StanSource):
    """A program without its likelihood, times a wide normal density that makes flat priors proper."""

    def evaluate(self, z: Array) -> tuple[Array, Array]:
        values, gradients = super().evaluate(z)
        return values - 0.5 * np.sum(z**2, axis=1) / _FLAT_PRIOR_SD**2, gradients - z / _FLAT_PRIOR_SD**2
