"""Densities whose value and gradient come from a function that stays opaque."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import numba
lazy from numba.core.errors import TypingError
lazy from numba.extending import is_jitted

from fastelbo._native.arguments import check_positive_integer, to_real_array
from fastelbo._native.target import CallbackTarget, PointTarget, Target
from fastelbo.errors import ModelError
from fastelbo.model.density import Density

Array = NDArray[np.float64]

_BLOCK_WIDTH = 8


def from_gradient(f: Callable[[Array], Any], dim: int, *, batched: bool | None = None) -> Density:
    """Make a density from a function that returns its own value and gradient.

    Parameters
    ----------
    f : callable
        Takes a point of shape (dim,) and returns the log density and its gradient. If it is batched, it
        takes (n, dim) and returns shapes (n,) and (n, dim). A Numba function of one point runs natively,
        without the GIL, on several threads. An exception in `f` reaches the caller, unless `fit`
        encounters it while searching far from its best q.
    dim : int
        The number of unconstrained coordinates.
    batched : bool, optional
        By default `f` gets one point at a time, and gets batches only if it fails on its first point yet
        answers a batch in the right shapes. Pass True for a function that takes both: it is much faster.

    Returns
    -------
    Density

    Examples
    --------
    >>> import fastelbo as fe
    >>> model = fe.from_gradient(lambda z: (-0.5 * (z**2).sum(axis=1), -z), dim=2, batched=True)
    >>> model.log_density_and_grad([1.0, 2.0])
    (-2.5, array([-1., -2.]))
    """
    if not callable(f):
        raise TypeError(f"f must be callable, not {type(f).__name__}")
    if batched not in (None, True, False):
        raise TypeError(f"batched must be True, False or None, not {batched!r}")
    return OpaqueDensity(f, check_positive_integer(dim, "dim"), batched)


class OpaqueDensity(Density):
    """What `from_gradient` returns."""

    def __init__(self, function: Callable[[Array], Any], dim: int, batched: bool | None) -> None:
        super().__init__(dim)
        self._function = function
        self._batched = batched
        self._kernel: Any = None

    def __repr__(self) -> str:
        return f"from_gradient({self._function!r}, dim={self.dim})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernel": None}

    def _build_target(self, gradient: bool, single: bool) -> Target:
        width = 1 if single else _BLOCK_WIDTH
        if self._kernel is None and _is_numba_function(self._function):
            if self._batched is None:
                with suppress(Exception):  # the user did not request this point, so it must not raise
                    self._batched = self._needs_batches(np.full(self.dim, 0.5))
            if not self._batched:
                self._kernel = _compile_point_kernel(self._function, self.dim)
        if self._kernel is None:
            return CallbackTarget(self._evaluate, self.dim, width)
        return PointTarget(self._kernel.address, self.dim, width, self._call_pointwise, self._kernel)

    def _evaluate_in_numpy(self, z: Array, gradient: bool) -> tuple[Array, Array | None]:
        values, gradients = self._evaluate(z.copy())
        return values.copy(), gradients.copy() if gradient else None

    def _explain_non_finite(self, z: Array) -> str:
        return "that is what the function given to from_gradient returned"

    def _evaluate(self, z: Array) -> tuple[Array, Array]:
        if self._batched is None and len(z):
            self._batched = self._needs_batches(z[0])
        return self._call_function(z) if self._batched else self._call_pointwise(z)

    def _needs_batches(self, point: Array) -> bool:
        try:
            self._call_function(point.copy())
        except Exception as point_error:
            # With neither 1 nor dim rows, a function of one point cannot give the right shapes by chance.
            rows = self.dim + 1 if self.dim < 1000 else 2
            try:
                self._call_function(np.tile(point, (rows, 1)))
            except Exception as batch_error:
                point_error.add_note(f"Given a batch of shape {(rows, self.dim)} instead: {batch_error!r}")
            else:
                return True
            raise
        return False

    def _call_pointwise(self, z: Array) -> tuple[Array, Array]:
        values, gradients = np.empty(len(z)), np.empty(z.shape)
        for row, point in enumerate(z):
            values[row], gradients[row] = self._call_function(point)
        return values, gradients

    def _call_function(self, z: Array) -> tuple[Array, Array]:
        result = self._function(z)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ModelError(f"f must return a pair (value, gradient), not {type(result).__name__}")
        value = to_real_array(result[0], "the value that f returns")
        gradient = to_real_array(result[1], "the gradient that f returns")
        if value.shape != z.shape[:-1] or gradient.shape != z.shape:
            raise ModelError(
                f"given z of shape {z.shape}, f must return a value of shape {z.shape[:-1]} and a gradient "
                f"of shape {z.shape}, but returned shapes {value.shape} and {gradient.shape}"
            )
        return value, gradient


def _is_numba_function(function: object) -> bool:
    if "numba" not in sys.modules:  # avoids the slow import
        return False
    return bool(is_jitted(function))


def _compile_point_kernel(function: Any, dim: int) -> Any:
    """Wrap a Numba function as a C kernel, or return None if it must be called from Python."""

    def kernel(z, gradient, value, work, table):  # type: ignore[no-untyped-def]
        try:
            result, derivatives = function(numba.carray(z, dim))
        except Exception:
            return 0
        if len(np.shape(result)) != 0 or len(derivatives) != dim or len(np.shape(derivatives[0])) != 0:
            return 0
        value[0] = result
        for j in range(dim):
            gradient[j] = derivatives[j]
        return 1

    doubles, integers = numba.types.CPointer(numba.float64), numba.types.CPointer(numba.int64)
    try:
        compiled = numba.cfunc(numba.int32(doubles, doubles, doubles, doubles, integers))(kernel)
    except TypingError:  # called from Python, it either works or gives the error that says why not
        return None
    # Code built with parallel=True has its own threads, and can abort if it is entered from two of ours.
    return None if "numba_parallel_for" in compiled.inspect_llvm() else compiled
