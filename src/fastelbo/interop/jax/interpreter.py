"""Evaluates a jaxpr on NumPy arrays, to compare a translation with JAX at a low compilation cost.

XLA takes about 10 ms to compile each fused loop, which is seconds for the gradient of some densities. Here
NumPy runs the primitives whose meaning is unambiguous, and XLA runs the others, one at a time: indexing,
convolutions, control flow, integer division, casts to integers and so on.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from fastelbo.interop.jax.functions import CALL_PRIMITIVES, get_call_body
from fastelbo.interop.jax.primitives import PRIMITIVE_RULES

_ANY_DTYPE_PRIMITIVES = """add add_any sub mul neg max min abs sign eq ne lt le gt ge and or xor not select_n
    stop_gradient copy iota broadcast_in_dim reshape squeeze transpose rev slice split concatenate stack
    unstack pad reduce_sum reduce_max reduce_min reduce_and reduce_or is_finite"""
_FLOAT_PRIMITIVES = """convert_element_type div sqrt rsqrt square integer_pow pow exp expm1 log log1p logistic
    sin cos tan tanh floor erf erfc lgamma digamma cumsum cumprod dot_general triangular_solve"""
_ANY_DTYPE_RULES = frozendict({name: PRIMITIVE_RULES[name] for name in _ANY_DTYPE_PRIMITIVES.split()})
_FLOAT_RULES = _ANY_DTYPE_RULES | {name: PRIMITIVE_RULES[name] for name in _FLOAT_PRIMITIVES.split()}

type Evaluator = Callable[..., Sequence[Any]]


def find_dependencies(jaxpr: Any, outputs: Iterable[Any]) -> tuple[set[Any], list[tuple[Any, set[Any]]]]:
    """Return the variables that `outputs` depend on, and the equations, each with its last-used inputs."""
    variables, equations = {x for x in outputs if isinstance(x, Var)}, []
    for equation in reversed(jaxpr.eqns):
        if not variables.isdisjoint(equation.outvars):
            last_used = {x for x in equation.invars if isinstance(x, Var)} - variables
            variables |= last_used
            equations.append((equation, last_used))
    return variables, equations[::-1]


def bind_primitive(equation: Any, *operands: Any) -> Sequence[Any]:
    """Evaluate `equation` in JAX."""
    results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def is_real_dtype(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiub"


def _to_numpy(value: Any, variable: Any) -> Any:
    return np.asarray(value, variable.aval.dtype) if is_real_dtype(variable.aval.dtype) else value


def make_evaluator(jaxpr: Any) -> Evaluator:
    """Return a function from the inputs of `jaxpr` to its outputs."""
    _, equations = find_dependencies(jaxpr, jaxpr.outvars)
    steps = [(equation, _make_equation_evaluator(equation), last_used) for equation, last_used in equations]

    def evaluate_jaxpr(*inputs: Any) -> list[Any]:
        def read_values(variables: Sequence[Any]) -> list[Any]:
            return [_to_numpy(x.val if isinstance(x, Literal) else values[x], x) for x in variables]

        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))
        for equation, evaluate, last_used in steps:
            values.update(zip(equation.outvars, evaluate(*read_values(equation.invars)), strict=True))
            for variable in last_used:
                del values[variable]
        return read_values(jaxpr.outvars)

    return np.errstate(all="ignore")(evaluate_jaxpr)


def _make_equation_evaluator(equation: Any) -> Evaluator:
    name, dtypes = equation.primitive.name, [x.aval.dtype for x in equation.invars + equation.outvars]
    if any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in dtypes if not is_real_dtype(dtype)):
        return functools.partial(bind_primitive, equation)
    if name in CALL_PRIMITIVES:
        return make_evaluator(get_call_body(equation))
    rules = _FLOAT_RULES if is_real_dtype(dtypes[-1]) and dtypes[-1].kind == "f" else _ANY_DTYPE_RULES
    if name not in rules or not all(map(is_real_dtype, dtypes)):
        return functools.partial(bind_primitive, equation)

    def evaluate_in_numpy(*operands: Any) -> Sequence[Any]:
        try:
            results = rules[name](*operands, **equation.params)
        except ValueError:  # NumPy raises for a singular matrix or an empty reduction
            return bind_primitive(equation, *operands)
        return results if equation.primitive.multiple_results else [results]

    return evaluate_in_numpy
