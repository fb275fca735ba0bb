"""Translates a jaxpr into NumPy calls on traced values.

An equation with no translation yields an `UntranslatedError` as its value. That is raised only if a requested
variable depends on it, so a call may have unused outputs, such as the residuals that `grad` adds.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import Literal
from scipy import special

from fastelbo.graph.tracing import Tracer, scan
from fastelbo.interop.jax.functions import (
    CALL_PRIMITIVES,
    JAX_DIRECTORY,
    find_equivalent_function,
    get_call_body,
    is_defined_in,
)
from fastelbo.interop.jax.interpreter import bind_primitive, is_real_dtype
from fastelbo.interop.jax.primitives import PRIMITIVE_RULES
from fastelbo.interop.jax.products import translate_linear_solve
from fastelbo.interop.operations import (
    Step,
    UntranslatedError,
    apply_rule,
    cast_to_dtype,
    has_tracer,
    select_elements,
    translate_variables,
    widen_dtype,
)

_LIBRARY_DIRECTORIES = JAX_DIRECTORY, Path(numpyro.__file__).parent


class JaxprTranslator:
    """The variables of one jaxpr, translated on demand. Inputs may be added to `known` at any time."""

    def __init__(self, jaxpr: Any, inputs: Sequence[Any] = ()) -> None:
        self.jaxpr = jaxpr
        self.known: dict[Any, Any] = dict(zip(jaxpr.invars, inputs, strict=False))
        self.known.update(zip(jaxpr.constvars, map(_copy_constant, jaxpr.consts), strict=True))
        self._producers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        self._is_x64 = jax.config.jax_enable_x64

    def translate(self, variables: Sequence[Any], known: dict[Any, Any] | None = None) -> list[Any]:
        """Return the values of `variables`, or raise `UntranslatedError`."""
        with jax.enable_x64(self._is_x64):
            return _check_translated(self.try_translate(variables, known))

    def try_translate(self, variables: Sequence[Any], known: dict[Any, Any] | None = None) -> list[Any]:
        """Return the value of each variable, or the `UntranslatedError` that it depends on."""
        known = self.known if known is None else known
        values = translate_variables(_filter_variables(variables), known, self._make_step)
        return _merge_literals(variables, *values)

    def _make_step(self, variable: Any) -> Step:
        if (equation := self._producers.get(variable)) is None:
            raise UntranslatedError("a latent's bounds that are set inside scan")
        operands, axes = equation.invars, None
        if match := self._match_logsumexp(equation):
            operands, axes = match

        def compute(*values: Any) -> list[Any]:
            arguments = _merge_literals(operands, *values)
            try:
                if axes is not None:
                    return [special.logsumexp(*_check_translated(arguments), axes)]
                return _translate_equation(equation, arguments)
            except UntranslatedError as error:
                return [error] * len(equation.outvars)

        return Step(_filter_variables(operands), equation.outvars, compute)

    def _match_chain(self, variable: Any, *primitives: str) -> Any:
        """Follow first operands back through `primitives`, and return the last equation, or None."""
        equation = None
        for name in primitives:
            equation = None if isinstance(variable, Literal) else self._producers.get(variable)
            if equation is None or equation.primitive.name != name:
                return None
            variable = equation.invars[0]
        return equation

    def _match_logsumexp(self, equation: Any) -> tuple[list[Any], tuple[int, ...]] | None:
        """Match `log(abs(sum(exp(x - shift), axes))) + shift`, and return `[x]` and `axes`."""
        if equation.primitive.name != "add":
            return None
        log_sum, shift = equation.invars
        reduction = self._match_chain(log_sum, "log", "abs", "reduce_sum")
        subtraction = reduction and self._match_chain(reduction.invars[0], "exp", "sub")
        broadcast = subtraction and self._match_chain(subtraction.invars[1], "broadcast_in_dim")
        if not broadcast or broadcast.invars[0] is not shift or not self._match_chain(shift, "stop_gradient"):
            return None
        x, axes = subtraction.invars[0], tuple(reduction.params["axes"])
        kept_axes = tuple(axis for axis in range(x.aval.ndim) if axis not in axes)
        is_aligned = broadcast.params["broadcast_dimensions"] == kept_axes
        return ([x], axes) if is_aligned and x.aval.shape == subtraction.outvars[0].aval.shape else None


def is_prng_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _copy_constant(value: Any) -> Any:
    return value if is_prng_key(value) else widen_dtype(np.array(value))


def _filter_variables(operands: Sequence[Any]) -> list[Any]:
    return [x for x in operands if not isinstance(x, Literal)]


def _merge_literals(operands: Sequence[Any], *values: Any) -> list[Any]:
    """Interleave the literals among `operands` with the `values` of the variables among them."""
    remaining = iter(values)
    return [
        _copy_constant(np.asarray(x.val, x.aval.dtype)) if isinstance(x, Literal) else next(remaining)
        for x in operands
    ]


def _check_translated(values: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, UntranslatedError):
            raise value
    return values


def _translate_jaxpr(jaxpr: Any, *inputs: Any) -> list[Any]:
    return JaxprTranslator(jaxpr, inputs).translate(jaxpr.outvars)


def _translate_equation(equation: Any, operands: list[Any]) -> list[Any]:
    name, rule = equation.primitive.name, None
    if name == "jit" and any(map(is_prng_key, operands)) and not has_tracer(operands):
        return _evaluate_in_jax(equation, _check_translated(operands))  # a sampler, reproduced bit for bit
    if name in CALL_PRIMITIVES:
        if (rule := find_equivalent_function(equation)) is None:
            return _inline_call(equation, operands)
    elif name == "custom_linear_solve" and has_tracer(operands):
        rule = functools.partial(translate_linear_solve, jaxprs=equation.params["jaxprs"])
        operands = [operands[0], operands[-1]]  # the others hold an LU factorisation
    elif primitive_rule := _CONTROL_FLOW_RULES.get(name) or PRIMITIVE_RULES.get(name):
        rule = functools.partial(primitive_rule, **equation.params)
    _check_translated(operands)
    try:
        for variable in equation.invars + equation.outvars:
            if name not in _CONTROL_FLOW_RULES and not is_real_dtype(variable.aval.dtype):
                raise UntranslatedError(f"{name} on {variable.aval.dtype}")
        if rule is None:
            raise UntranslatedError(name)
        results = apply_rule(name, lambda: rule(*operands), operands)
    except UntranslatedError:
        if has_tracer(operands):
            raise
        return _evaluate_in_jax(equation, operands)
    results = results if isinstance(results, list | tuple) else [results]
    return [
        np.broadcast_to(cast_to_dtype(x, variable.aval.dtype), variable.aval.shape)
        if is_real_dtype(variable.aval.dtype)
        else x
        for x, variable in zip(results, equation.outvars, strict=True)
    ]


def _evaluate_in_jax(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Evaluate an equation whose operands are all data."""
    arrays = [
        x if is_prng_key(x) else jnp.asarray(x, variable.aval.dtype)
        for x, variable in zip(operands, equation.invars, strict=True)
    ]
    return list(map(_copy_constant, bind_primitive(equation, *arrays)))


def _inline_call(equation: Any, operands: Sequence[Any]) -> list[Any]:
    body = get_call_body(equation)
    # A user's derivative rule often replaces a body whose own derivative is useless, such as a bisection.
    has_user_derivative = equation.primitive.name.startswith("custom") and not any(
        is_defined_in(body, directory) for directory in _LIBRARY_DIRECTORIES
    )
    if has_user_derivative and has_tracer(operands):
        raise UntranslatedError(f"the custom derivative of {body.debug_info.func_name}")
    return JaxprTranslator(body, operands).try_translate(body.outvars)


def _translate_scan(*operands: Any, jaxpr: Any, length: int, reverse: bool, ft_in: Any, **_: Any) -> Any:
    constant_count, carry_count, _count = map(len, ft_in.unpack())
    constants, inputs = operands[:constant_count], list(operands[constant_count:])

    def run_step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _translate_jaxpr(jaxpr, *constants, *carry, *x)
        return results[:carry_count], results[carry_count:]

    final_carry, stacks = scan(run_step, inputs[:carry_count], inputs[carry_count:], length, reverse)
    return final_carry + stacks


def _translate_cond(index: Any, *operands: Any, branches: Sequence[Any], **_: Any) -> list[Any]:
    if not isinstance(index, Tracer):
        return _translate_jaxpr(branches[int(index)], *operands)
    results = _translate_jaxpr(branches[0], *operands)
    for k, branch in enumerate(branches[1:], 1):
        pairs = zip(_translate_jaxpr(branch, *operands), results, strict=True)
        results = [select_elements(index == k, *pair) for pair in pairs]
    return results


_CONTROL_FLOW_RULES: dict[str, Callable[..., Any]] = {"scan": _translate_scan, "cond": _translate_cond}
