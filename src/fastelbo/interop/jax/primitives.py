"""JAX's primitives as NumPy calls."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from fastelbo.interop.jax import indexing, products
from fastelbo.interop.operations import (
    UntranslatedError,
    get_attributes,
    reshape_array,
    select_elements,
)

type Rule = Callable[..., Any]


def _translate_div(x: Any, y: Any) -> Any:
    """XLA truncates a quotient of integers, and defines it as -1 for a zero divisor."""
    return x / y if x.dtype.kind == "f" else select_elements(y == 0, -1, np.trunc(x / y).astype(int))


def _translate_rem(x: Any, y: Any) -> Any:
    return np.fmod(x, y) if x.dtype.kind == "f" else select_elements(y == 0, x, np.fmod(x, y))


def _translate_polynomial(x: Any, *coefficients: Any) -> Any:
    """Horner's rule, with the constant term first in `coefficients`."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _translate_select_n(selector: Any, *cases: Any) -> Any:
    if selector.dtype == bool:
        return select_elements(selector, cases[-1], cases[0])
    return functools.reduce(
        lambda x, k: select_elements(selector == k, cases[k], x), range(1, len(cases)), cases[0]
    )


_ELEMENTWISE_RULES: dict[str, Rule] = {
    **get_attributes(np, "abs add cbrt ceil cos cosh exp exp2 expm1 floor log log1p sign sin sinh sqrt"),
    **get_attributes(np, "square tan tanh acos acosh asin asinh atan atan2 atanh"),
    "sub": np.subtract, "mul": np.multiply, "div": _translate_div, "neg": np.negative, "pow": np.float_power,
    "rem": _translate_rem, "max": np.maximum, "min": np.minimum, "add_any": np.add, "is_finite": np.isfinite,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "not": np.invert, "logistic": special.expit, "lgamma": special.gammaln, "digamma": special.digamma,
    "erf": special.erf, "erfc": special.erfc, "erf_inv": special.erfinv, "bessel_i0e": special.i0e,
    "bessel_i1e": special.i1e, "igamma": special.gammainc, "igammac": special.gammaincc,
    "regularized_incomplete_beta": special.betainc, "select_n": _translate_select_n,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "log2": np.log2, "exp2m1": lambda x: np.expm1(np.log(2) * x), "log2p1": lambda x: np.log1p(x) / np.log(2),
    "sinpi": lambda x: np.sin(np.pi * x), "cospi": lambda x: np.cos(np.pi * x),
    **dict.fromkeys(["fma", "fmuladd"], lambda x, y, z: x * y + z),
    "polynomial": _translate_polynomial,
    **dict.fromkeys(["copy", "name", "sharding_constraint"], lambda x: x),
    "stop_gradient": lambda x: x,  # if this changes the gradient, the import falls back to JAX
}  # fmt: skip


def _translate_broadcast_in_dim(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(reshape_array(x, [lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _translate_iota(*, shape: Any, dimension: int, dtype: Any, **_: Any) -> Any:
    indices = np.arange(shape[dimension], dtype=dtype)
    return _translate_broadcast_in_dim(indices, shape=shape, broadcast_dimensions=[dimension])


def _translate_sort(x: Any, *others: Any, dimension: int, **_: Any) -> Any:
    if others:
        raise UntranslatedError("argsort")
    return [np.sort(x, dimension)]


def _translate_slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True))]


def _make_reduction_rule(function: Rule) -> Rule:
    return lambda x, *, axes, **_: function(x, axis=tuple(axes))


def _make_accumulation_rule(ufunc: np.ufunc) -> Rule:
    def accumulate(x: Any, *, axis: int, reverse: bool) -> Any:
        if reverse:
            return np.flip(ufunc.accumulate(np.flip(x, axis), axis=axis), axis)
        return ufunc.accumulate(x, axis=axis)

    return accumulate


def _ignore_parameters(function: Rule) -> Rule:
    return lambda *operands, **_: function(*operands)


PRIMITIVE_RULES: dict[str, Rule] = {
    **{name: _ignore_parameters(function) for name, function in _ELEMENTWISE_RULES.items()},
    "integer_pow": lambda x, *, y: x**y,
    "round": lambda x, *, rounding_method: np.rint(x) if rounding_method else np.trunc(x + 0.5 * np.sign(x)),
    "convert_element_type": _ignore_parameters(lambda x: x),  # every result is cast to its declared dtype
    "device_put": lambda *operands, **_: operands,
    "iota": _translate_iota,
    "broadcast_in_dim": _translate_broadcast_in_dim,
    "reshape": lambda x, *, new_sizes, dimensions, **_: reshape_array(
        x if dimensions is None else np.transpose(x, dimensions), new_sizes
    ),
    "squeeze": lambda x, *, dimensions: np.squeeze(x, tuple(dimensions)),
    "transpose": lambda x, *, permutation: np.transpose(x, permutation),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "concatenate": lambda *operands, dimension: np.concatenate(operands, dimension),
    "stack": lambda *operands, axis: np.stack(operands, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "slice": _translate_slice,
    "pad": indexing.translate_pad,
    "gather": indexing.translate_gather,
    "scatter": functools.partial(indexing.translate_scatter, "set"),
    "scatter-add": functools.partial(indexing.translate_scatter, "add"),
    "scatter-sub": functools.partial(indexing.translate_scatter, "subtract"),
    "scatter-mul": functools.partial(indexing.translate_scatter, "multiply"),
    "dynamic_slice": indexing.translate_dynamic_slice,
    "dynamic_update_slice": indexing.translate_dynamic_update_slice,
    **{f"reduce_{name}": _make_reduction_rule(getattr(np, name)) for name in ("sum", "prod", "max", "min")},
    "reduce_and": _make_reduction_rule(np.all),
    "reduce_or": _make_reduction_rule(np.any),
    "argmax": lambda x, *, axes, **_: np.argmax(x, axes[0]),
    "argmin": lambda x, *, axes, **_: np.argmin(x, axes[0]),
    "cumsum": _make_accumulation_rule(np.add),
    "cumprod": _make_accumulation_rule(np.multiply),
    "cummax": _make_accumulation_rule(np.maximum),
    "cummin": _make_accumulation_rule(np.minimum),
    "cumlogsumexp": _make_accumulation_rule(np.logaddexp),
    "sort": _translate_sort,
    "dot_general": products.translate_dot_general,
    "conv_general_dilated": products.translate_convolution,
    "cholesky": np.linalg.cholesky,
    "triangular_solve": products.translate_triangular_solve,
}
