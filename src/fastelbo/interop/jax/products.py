"""Contractions, convolutions and linear solves, as NumPy calls."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg

from fastelbo.graph.tracing.indexing import getitem
from fastelbo.interop.jax.functions import JAX_DIRECTORY, is_defined_in
from fastelbo.interop.operations import UntranslatedError, pad_axis


def _label_dot_axes(x_labels: str, y_labels: str, dimension_numbers: Any) -> tuple[str, str]:
    """Return `y_labels` with its contracted and batch axes labelled as in x, and the result's labels."""
    (x_contracted, y_contracted), (x_batch, y_batch) = dimension_numbers
    labels = list(y_labels)
    for x_axis, y_axis in zip((*x_contracted, *x_batch), (*y_contracted, *y_batch), strict=True):
        labels[y_axis] = x_labels[x_axis]
    free = [c for c in x_labels if c not in labels] + [c for c in labels if c not in x_labels]
    return "".join(labels), "".join([x_labels[axis] for axis in x_batch] + free)


def translate_dot_general(x: Any, y: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    x_labels = string.ascii_lowercase[: x.ndim]
    y_labels, result_labels = _label_dot_axes(x_labels, string.ascii_uppercase[: y.ndim], dimension_numbers)
    return np.einsum(f"{x_labels},{y_labels}->{result_labels}", x, y, optimize=True)


def translate_convolution(
    x: Any,
    kernel: Any,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Any:
    """Gather the windows of `x`, and contract them with `kernel`."""
    if batch_group_count != 1:
        raise UntranslatedError("a convolution with batch groups")
    x, kernel = np.transpose(x, dimension_numbers.lhs_spec), np.transpose(kernel, dimension_numbers.rhs_spec)
    spatial_count = len(window_strides)
    for k in reversed(range(spatial_count)):
        x = pad_axis(x, 2 + k, *padding[k], lhs_dilation[k] - 1)
        offsets = rhs_dilation[k] * np.arange(kernel.shape[2 + k])
        starts = np.arange(0, x.shape[2 + k] - offsets[-1], window_strides[k])
        x = getitem(x, (*[slice(None)] * (2 + k), starts[:, None] + offsets))
    x = np.reshape(x, (len(x), feature_group_count, kernel.shape[1], *x.shape[2:]))
    kernel = np.reshape(kernel, (feature_group_count, -1, *kernel.shape[1:]))
    outputs = string.ascii_uppercase[:spatial_count]
    taps = string.ascii_uppercase[spatial_count : 2 * spatial_count]
    windows = "".join(output + tap for output, tap in zip(outputs, taps, strict=True))
    result = np.einsum(f"ngi{windows},goi{taps}->ngo{outputs}", x, kernel, optimize=True)
    result = np.reshape(result, (len(result), math.prod(result.shape[1:3]), *result.shape[3:]))
    return np.transpose(result, np.argsort(dimension_numbers.out_spec).tolist())


def translate_triangular_solve(
    a: Any, b: Any, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Any:
    options = {"trans": int(transpose_a == left_side), "lower": lower, "unit_diagonal": unit_diagonal}
    solution = scipy.linalg.solve_triangular(a, b if left_side else b.mT, check_finite=False, **options)
    return solution if left_side else solution.mT


def _label_operator_axes(matvec: Any) -> tuple[str, str, str]:
    """Return the einsum labels of `a`, `x` and the result, if `matvec(a, x)` is one product."""
    a, x = matvec.invars
    x_labels = string.ascii_lowercase[: x.aval.ndim]
    a_labels = string.ascii_uppercase[: a.aval.ndim]
    labels = {a: a_labels, x: x_labels}
    for equation in matvec.eqns:
        name, params, operands = equation.primitive.name, equation.params, equation.invars
        if name == "transpose":
            result = "".join(labels[operands[0]][axis] for axis in params["permutation"])
        elif name == "reduce_sum" and not params["axes"]:
            result = labels[operands[0]]
        elif name == "dot_general":
            first, second = (labels[operand] for operand in operands)
            merged, result = _label_dot_axes(first, second, params["dimension_numbers"])
            renaming = str.maketrans(second, merged)
            a_labels, x_labels = a_labels.translate(renaming), x_labels.translate(renaming)
        else:
            raise UntranslatedError(f"a linear solve with {name}")
        labels[equation.outvars[0]] = result
    return a_labels, x_labels, labels[matvec.outvars[0]]


def translate_linear_solve(a: Any, b: Any, jaxprs: Any) -> Any:
    """Solve `jaxprs.matvec(a, x) = b`, in any layout that `vmap` and `grad` give `jnp.linalg.solve`."""
    if not is_defined_in(jaxprs.solve, JAX_DIRECTORY / "_src/lax/linalg.py"):
        raise UntranslatedError("custom_linear_solve")  # another solver may be approximate
    a_labels, x_labels, b_labels = _label_operator_axes(jaxprs.matvec)
    (row,), (column,) = set(b_labels) - set(x_labels), set(x_labels) - set(b_labels)
    batch = [c for c in a_labels if c not in (row, column)]
    free = [c for c in b_labels if c not in a_labels]
    a = np.transpose(a, [a_labels.index(c) for c in (*batch, row, column)])
    b = np.transpose(b, [b_labels.index(c) for c in (*batch, row, *free)])
    x = np.reshape(np.linalg.solve(a, np.reshape(b, (*a.shape[:-1], -1))), b.shape)
    return np.transpose(x, [[*batch, column, *free].index(c) for c in x_labels])
