"""A NumPyro model with its arguments, and NumPyro's own evaluation of it."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import constrain_fn, potential_energy

from fastelbo.approximations.gaussian.base import Array
from fastelbo.interop.foreign import split_point
from fastelbo.interop.jax.batched import BatchedFunction
from fastelbo.interop.jax.interpreter import make_evaluator
from fastelbo.interop.numpyro.structure import ImportHandler, flatten_values, read_structure
from fastelbo.interop.numpyro.translation import ModelTranslator
from fastelbo.interop.translated import TranslatableSource
from fastelbo.interop.verification import JointDensity


def _copy_argument(value: Any, float_type: type | None = None) -> Any:
    """Copy the mutable arrays in an argument, and cast the floating ones to `float_type` if it is given."""
    if type(value) in (list, tuple):
        return type(value)(_copy_argument(x, float_type) for x in value)
    if type(value) is dict:
        return {key: _copy_argument(x, float_type) for key, x in value.items()}
    if type(value) is np.ndarray:
        return np.array(value, float_type if value.dtype.kind == "f" else None)
    is_floating = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
    return value.astype(float_type) if is_floating and float_type else value


class NumPyroSource(TranslatableSource):
    """A model function and its arguments. `is_user_x64` is JAX's setting in the user's program."""

    library = "NumPyro"

    def __init__(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_user_x64: bool
    ) -> None:
        self._function, self.name = f, getattr(f, "__name__", type(f).__name__)
        self._is_user_x64 = is_user_x64
        with jax.enable_x64(True):
            try:
                self._args, self._kwargs = _copy_argument((args, kwargs))
                structure = read_structure(self._run_model)
            except TypeError:  # scan and cond refuse to mix float32 data with float64 latents
                self._args, self._kwargs = _copy_argument((args, kwargs), np.float64)
                structure = read_structure(self._run_model)
        self.shapes, self.value_shapes, self.dims = structure.shapes, structure.value_shapes, structure.dims
        self.discrete_sites, self.improper_sites = structure.discrete_sites, tuple(structure.improper_sites)
        # The same key generates different numbers in each precision.
        self._is_x64 = is_user_x64 or not structure.has_random_constants
        self.dtype = np.float64 if self._is_x64 else np.float32

    def __reduce__(self) -> tuple[Any, ...]:
        return NumPyroSource, (self._function, self._args, self._kwargs, self._is_user_x64)

    def with_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NumPyroSource:
        return NumPyroSource(self._function, args, kwargs, self._is_user_x64)

    def _run_model(self) -> None:
        with ImportHandler():
            self._function(*self._args, **self._kwargs)

    def __call__(self) -> None:
        with jax.enable_x64(self._is_x64):
            ModelTranslator(self, self._run_model).add_sites()

    def _compute_log_density(self, z: Any, labels: Mapping[str, Any] = frozendict()) -> Any:
        model = handlers.substitute(self._run_model, data=dict(labels)) if labels else self._run_model
        return -jnp.asarray(potential_energy(model, (), {}, split_point(z, self.shapes)))

    def iterate_references(self) -> Iterator[JointDensity]:
        label_type = np.int64 if self._is_x64 else np.int32
        zero_labels = {name: np.zeros(self.value_shapes[name], label_type) for name in self.discrete_sites}

        def compute_without_gradient(z: Any, labels: Mapping[str, Any]) -> tuple[Any, Any]:
            return self._compute_log_density(z, labels), jnp.full_like(z, jnp.nan)

        def evaluate_reference(function: Any, z: Array, labels: Mapping[str, Any]) -> Any:
            typed_labels = zero_labels | {name: x.astype(label_type) for name, x in labels.items()}
            with jax.enable_x64(self._is_x64):
                return jax.device_get(function(*jax.tree.leaves((z.astype(self.dtype), typed_labels))))

        with jax.enable_x64(self._is_x64):
            arguments: tuple[Any, ...] = np.zeros(self.dim, self.dtype), zero_labels
            try:
                jaxpr = jax.make_jaxpr(jax.value_and_grad(self._compute_log_density))(*arguments)
            except NotImplementedError, ValueError:  # JAX lacks a derivative that the graph has
                jaxpr = jax.make_jaxpr(compute_without_gradient)(*arguments)
        yield functools.partial(evaluate_reference, make_evaluator(jaxpr))

    def prepare_fallback(self) -> None:
        def constrain_point(z: Any) -> Any:
            return flatten_values(
                constrain_fn(self._run_model, (), {}, split_point(z, self.shapes), return_deterministic=True)
            )

        def unconstrain_values(flat_values: Any) -> Any:
            values = split_point(flat_values, shapes)
            trace = handlers.trace(handlers.substitute(self._run_model, data=values)).get_trace()
            parts = [biject_to(trace[name]["fn"].support).inv(x) for name, x in values.items()]
            return jnp.concatenate([jnp.empty(0), *(part.ravel() for part in parts)])

        shapes = {name: self.value_shapes[name] for name in self.shapes}
        with jax.enable_x64(self._is_x64):
            self._evaluate_batch = BatchedFunction(jax.value_and_grad(self._compute_log_density), self.dim)
            self._constrain_batch = BatchedFunction(constrain_point, self.dim)
            self._unconstrain_batch = BatchedFunction(
                unconstrain_values, sum(map(math.prod, shapes.values()))
            )

    def evaluate(self, z: Array) -> tuple[Array, Array]:
        return self._evaluate_batch(z)

    def constrain(self, z: Array) -> dict[str, Array]:
        return self._constrain_batch(z)

    def unconstrain(self, values: dict[str, Array]) -> Array:
        flat_values = np.concatenate([np.ravel(values[name]) for name in self.shapes])
        return self._unconstrain_batch(flat_values[None])[0]
