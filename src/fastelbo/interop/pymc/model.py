"""A private copy of a PyMC model, and PyMC's own evaluation of it."""

import contextlib
import functools
import io
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.data import MinibatchOp
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import _HurdleRV
from pymc.logprob.transforms import CircularTransform
from pymc.pytensorf import rewrite_pregrad
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile.mode import Mode
from pytensor.gradient import NullTypeGradError
from pytensor.graph.op import Op
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import ancestors

from fastelbo.approximations.gaussian.base import Array
from fastelbo.distributions import Distribution
from fastelbo.errors import ModelError
from fastelbo.interop.foreign import split_point
from fastelbo.interop.pymc.parameter_checks import compute_checked_log_prob
from fastelbo.interop.pymc.translation import ModelTranslator, unconstrain_variable
from fastelbo.interop.translated import TranslatableSource, make_point_mass_error
from fastelbo.interop.verification import JointDensity

type CompiledFunction = Callable[[Iterable[Any]], list[Array]]

_INTERPRETER_MODE = Mode("py", RewriteDatabaseQuery(include=["merge"]))
_POINT_MASS_NAMES = {CensoredRV: "Censored", DiracDeltaRV: "DiracDelta", _HurdleRV: "a hurdle distribution"}


@contextlib.contextmanager
def _disable_compilers() -> Iterator[None]:
    """Constant folding and inner graphs ignore a function's mode, and would start a C compiler or Numba."""
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def _copy_model(model: Any) -> Any:
    """Copy a model and its data. `model.copy` refuses initial values, and a user's ops may not pickle."""
    ops: dict[int, Op] = {}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return id(ops.setdefault(id(value), value)) if isinstance(value, Op) else None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Op:
            return ops[key]

    Pickler(file := io.BytesIO()).dump(model)
    return Unpickler(io.BytesIO(file.getvalue())).load()


def _check_supported(model: Any) -> None:
    for x in model.basic_RVs + model.potentials + model.deterministics:
        if not isinstance(x, pt.TensorVariable):
            raise ModelError(f"site {x.name!r} is not a plain tensor. Write it with pm, not pymc.dims")
    for rv in model.basic_RVs + model.potentials:
        ops = _list_ancestor_ops([rv, model.rvs_to_values.get(rv, rv)])
        if any(isinstance(op, MinibatchOp | MinibatchRandomVariable) for op in ops):
            raise ModelError(f"site {rv.name!r} sees a minibatch. Give it all the data, with no total_size")
    for rv in model.free_RVs:
        ops = _list_ancestor_ops([rv], set(model.basic_RVs) - {rv}) if rv.dtype.startswith("float") else []
        for op_type, name in _POINT_MASS_NAMES.items():
            if any(isinstance(op, op_type) for op in ops):
                raise make_point_mass_error(rv.name, name)


def _list_ancestor_ops(
    variables: Sequence[Any], excluded: set[Any] | frozenset[Any] = frozenset()
) -> list[Any]:
    return [x.owner.op for x in ancestors(variables, excluded) if x.owner and x not in excluded]


class PyMCSource(TranslatableSource):
    """A private copy of a model, which later calls of `pm.set_data` do not change."""

    library = "PyMC"

    def __init__(self, model: Any, has_periodic_angles: bool = False) -> None:
        _check_supported(model)
        self._model = model = _copy_model(model)
        self._has_periodic_angles = has_periodic_angles
        self._angles = [x for x in model.free_RVs if type(model.rvs_to_transforms[x]) is CircularTransform]
        if not has_periodic_angles:  # PyMC's coordinate repeats the density forever, so it has no integral
            interval = pm.distributions.transforms.Interval(-np.pi, np.pi)
            model.rvs_to_transforms.update(dict.fromkeys(self._angles, interval))
        self._lock = threading.Lock()  # a compiled function has one workspace
        self.name = model.name or "without a name"
        continuous = [rv for rv in model.free_RVs if rv.dtype.startswith("float")]
        discrete = [rv for rv in model.free_RVs if rv not in continuous]
        self.discrete_sites = [rv.name for rv in discrete]
        self.improper_sites = tuple(
            x.name for x in continuous if isinstance(x.owner.op, pm.Flat | pm.HalfFlat)
        )
        self._coordinate_inputs = [model.rvs_to_values[rv] for rv in continuous]
        self._label_inputs = [model.rvs_to_values[rv] for rv in discrete]
        self.dtype = np.float32 if any(x.dtype == "float32" for x in self._coordinate_inputs) else np.float64
        named = model.free_RVs + model.deterministics
        unconstrained = [unconstrain_variable(model, rv, rv) for rv in continuous]
        shapes = pytensor.function([], [x.shape for x in named + unconstrained], mode="FAST_COMPILE")()
        shapes = [tuple(map(int, shape)) for shape in shapes]
        self.value_shapes = {x.name: shape for x, shape in zip(named, shapes, strict=False)}
        self.shapes = {rv.name: shape for rv, shape in zip(continuous, shapes[len(named) :], strict=True)}
        self.dims = {name: tuple(dims) for name, dims in model.named_vars_to_dims.items()}
        self.coords = {
            name: np.asarray(labels) for name, labels in model.coords.items() if np.ndim(labels) == 1
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_source, (cloudpickle.dumps(self._copy_original_model()), self._has_periodic_angles)

    def _copy_original_model(self) -> Any:
        if not self._angles:
            return self._model
        model = _copy_model(self._model)
        model.rvs_to_transforms.update({model[x.name]: CircularTransform() for x in self._angles})
        return model

    def with_format_1_coordinates(self) -> TranslatableSource:
        return PyMCSource(self._copy_original_model(), has_periodic_angles=True) if self._angles else self

    def with_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        raise TypeError("a PyMC model takes no arguments. Call pm.set_data, and then fe.from_pymc again")

    def __call__(self) -> None:
        ModelTranslator(self, self._model).add_sites()

    def compute_log_prob(self, fn: Distribution, value: Any) -> Any:
        return compute_checked_log_prob(fn, value) if self._model.check_bounds else fn.log_prob(value)

    def _compile_function(
        self, inputs: Sequence[Any], outputs: Sequence[Any], mode: Any = None
    ) -> CompiledFunction:
        with self._model:  # pm.compile reads check_bounds from the context
            function = pm.compile(inputs, outputs, mode=mode, on_unused_input="ignore")

        def call_function(values: Iterable[Any]) -> list[Array]:
            arguments = [np.asarray(value, x.dtype) for x, value in zip(inputs, values, strict=True)]
            with self._lock, np.errstate(all="ignore"):
                return function(*arguments)

        return call_function

    def _compile_density(
        self, log_density: Any, mode: Any = None
    ) -> tuple[CompiledFunction, Exception | None]:
        """Compile `log_density` and its gradient. If it has none, use NaN and also return the error."""
        inputs, failure = self._coordinate_inputs, None
        try:
            gradients = pt.grad(log_density, inputs, disconnected_inputs="ignore") if inputs else []
        except (NotImplementedError, NullTypeGradError) as error:
            gradients, failure = [pt.full_like(x, np.nan) for x in inputs], error
        gradient = pt.concatenate([pt.zeros(0), *(x.ravel() for x in gradients)])
        return self._compile_function(inputs + self._label_inputs, [log_density, gradient], mode), failure

    @cached_property
    def _optimised_density(self) -> tuple[CompiledFunction, Exception | None]:
        return self._compile_density(rewrite_pregrad(self._model.logp()))

    def iterate_references(self) -> Iterator[JointDensity]:
        def evaluate_reference(function: CompiledFunction, z: Array, labels: Mapping[str, Any]) -> Any:
            values = [labels.get(name, np.zeros(self.value_shapes[name])) for name in self.discrete_sites]
            try:
                return function([*split_point(z, self.shapes).values(), *values])
            except AssertionError, ValueError:  # PyTensor raises where the graph gives NaN
                return np.nan, np.full(self.dim, np.nan)

        # The interpreter needs no compilation, but lacks the rewrites that make PyMC's formulas stable.
        with _disable_compilers():
            interpreted, _ = self._compile_density(self._model.logp(), _INTERPRETER_MODE)
        yield _disable_compilers()(functools.partial(evaluate_reference, interpreted))
        yield functools.partial(evaluate_reference, self._optimised_density[0])

    @cached_property
    def _constrain_function(self) -> CompiledFunction:
        outputs = self._model.replace_rvs_by_values(self._model.free_RVs + self._model.deterministics)
        return self._compile_function(self._coordinate_inputs, outputs)

    @cached_property
    def _unconstrain_function(self) -> CompiledFunction:
        inputs = {rv: rv.type() for rv in self._model.free_RVs}
        parts = clone_replace([unconstrain_variable(self._model, rv, rv).ravel() for rv in inputs], inputs)
        return self._compile_function(list(inputs.values()), [pt.concatenate(parts)])

    def evaluate(self, z: Array) -> tuple[Array, Array]:
        function, failure = self._optimised_density
        if failure:
            raise ModelError(f"PyMC cannot differentiate the model's density: {failure!r}")
        values, gradients = np.empty(len(z)), np.empty(z.shape)
        for row, point in enumerate(z):
            values[row], gradients[row] = function(split_point(point, self.shapes).values())
        return values, gradients

    def constrain(self, z: Array) -> dict[str, Array]:
        stacks = {name: np.empty((len(z), *shape)) for name, shape in self.value_shapes.items()}
        for row, point in enumerate(z):
            values = self._constrain_function(split_point(point, self.shapes).values())
            for stack, value in zip(stacks.values(), values, strict=True):
                stack[row] = value
        return stacks

    def unconstrain(self, values: dict[str, Array]) -> Array:
        return self._unconstrain_function(values[name] for name in self.shapes)[0]


def _unpickle_source(pickled: bytes, has_periodic_angles: bool) -> PyMCSource:
    return PyMCSource(pickle.loads(pickled), has_periodic_angles)
