"""Matrix products, contractions and convolutions on traced values."""

import functools
import string
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastelbo.errors import ModelError, TracingError
from fastelbo.graph.ops import reductions, views
from fastelbo.graph.tracing.conversion import as_operand, is_sparse, to_node
from fastelbo.graph.tracing.diagonals import diag, match_diagonal_vector
from fastelbo.graph.tracing.dtypes import cast_array, promote_operands, wrap_total
from fastelbo.graph.tracing.shapes import make_shape_probe
from fastelbo.graph.tracing.tracer import register_function


def _make_shape_error(a: Any, b: Any) -> ModelError:
    return ModelError(f"shapes {a.shape} and {b.shape} do not match in a product")


def _contract_axes(x: Any, y: Any, axes: Sequence[int]) -> Any:
    """Sum `x * y` over non-negative `axes`, and drop them."""
    (left, right), dtype = promote_operands(x, y)
    product = reductions.contract(left, right, axes)
    return wrap_total(
        views.reshape(product, [n for k, n in enumerate(product.shape) if k not in axes]), dtype
    )


def _multiply_sparse(matrix: Any, x: Any) -> Any:
    if matrix.ndim != 2 or x.ndim not in (1, 2) or matrix.shape[1] != x.shape[0]:
        raise _make_shape_error(matrix, x)
    entries = matrix.tocsr().tocoo()
    terms = x[entries.col] * entries.data.reshape((-1,) + (1,) * (x.ndim - 1))
    return wrap_total(views.add_at(to_node(terms), entries.row, matrix.shape[0]), terms.dtype)


@register_function(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any) -> Any:
    if is_sparse(a):
        return _multiply_sparse(a, b)
    if is_sparse(b):
        return _multiply_sparse(b.T, a.T).T
    a, b = as_operand(a), as_operand(b)
    if 0 in (a.ndim, b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise _make_shape_error(a, b)
    left, right = match_diagonal_vector(a), match_diagonal_vector(b)
    if left is not None and right is not None:
        return diag(left * right)
    if right is not None:
        return a * right
    if left is not None:
        return b * (left if b.ndim == 1 else left[:, None])
    if b.ndim == 1:
        return _contract_axes(a, b, [a.ndim - 1])
    if a.ndim == 1:
        return _contract_axes(a[:, None], b, [b.ndim - 2])
    return _contract_axes(a[..., None], b[..., None, :, :], [max(a.ndim, b.ndim) - 1])


@register_function(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_operand(a), as_operand(b)
    a_axes, b_axes = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    a_axes, b_axes = normalize_axis_tuple(a_axes, a.ndim), normalize_axis_tuple(b_axes, b.ndim)
    if [a.shape[k] for k in a_axes] != [b.shape[k] for k in b_axes]:
        raise _make_shape_error(a, b)
    summed = range(a.ndim - len(a_axes), a.ndim)
    a, b = np.moveaxis(a, a_axes, summed), np.moveaxis(b, b_axes, range(len(b_axes)))
    return _contract_axes(a.reshape(a.shape + (1,) * (b.ndim - len(b_axes))), b, summed)


@register_function(np.dot)
def _dot(a: Any, b: Any) -> Any:
    if is_sparse(a) or is_sparse(b):
        return matmul(a, b)
    a, b = as_operand(a), as_operand(b)
    if 0 in (a.ndim, b.ndim):
        return a * b
    return matmul(a, b) if max(a.ndim, b.ndim) <= 2 else _tensordot(a, b, (-1, max(b.ndim - 2, 0)))


@register_function(np.inner)
def _inner(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    return a * b if 0 in (a.ndim, b.ndim) else _tensordot(a, b, (-1, -1))


@register_function(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, axis: int = -1) -> Any:
    a, b = (np.moveaxis(as_operand(x), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise _make_shape_error(a, b)
    return _contract_axes(a, b, [max(a.ndim, b.ndim) - 1])


register_function(np.vdot)(lambda a, b: matmul(as_operand(a).ravel(), as_operand(b).ravel()))
register_function(np.outer, np.linalg.outer)(
    lambda a, b: as_operand(a).reshape(-1, 1) * as_operand(b).ravel()
)
register_function(np.linalg.multi_dot)(
    lambda arrays: functools.reduce(lambda b, a: matmul(a, b), arrays[::-1])
)
register_function(np.matvec)(lambda x1, x2: _vecdot(x1, as_operand(x2)[..., None, :]))
register_function(np.vecmat)(lambda x1, x2: _vecdot(as_operand(x1)[..., None, :], as_operand(x2).mT))


@register_function(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        raise _make_shape_error(a, b)
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


@register_function(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    ndim = max(a.ndim, b.ndim)
    a_shape, b_shape = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    a = a.reshape([k for n in a_shape for k in (n, 1)])
    b = b.reshape([k for n in b_shape for k in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(a_shape, b_shape, strict=True)])


def _parse_einsum(subscripts: str, arrays: Sequence[Any]) -> tuple[list[str], str]:
    """Return each operand's labels and the result's, with unused letters for the ellipses."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    ellipsis_ndims = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, arrays, strict=True)]
    unused_labels = "".join(c for c in string.ascii_letters if c not in subscripts)[: max(ellipsis_ndims)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = [
        term.replace("...", unused_labels[len(unused_labels) - n :])
        for term, n in zip(terms, ellipsis_ndims, strict=True)
    ]
    return terms, output.replace("...", unused_labels)


def _align_axes(x: Any, labels: str, order: str) -> Any:
    """Return `x` one axis for each label of `order`, of length 1 for those that it lacks."""
    x = x.transpose([labels.index(c) for c in order if c in labels])
    return x[tuple(slice(None) if c in labels else None for c in order)]


def _merge_repeated_labels(x: Any, labels: str) -> tuple[Any, str]:
    while repeated := next((c for c in labels if labels.count(c) > 1), None):
        first, last = labels.index(repeated), labels.rindex(repeated)
        x = np.diagonal(x, 0, first, last)
        labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + repeated
    return x, labels


@register_function(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = None, dtype: Any = None) -> Any:
    if not isinstance(subscripts, str):
        raise TracingError('np.einsum on traced values needs its subscripts as a string, such as "ij,j->i"')
    arrays = [as_operand(x) for x in operands]
    if dtype is not None and not all(np.can_cast(x.dtype, dtype) for x in arrays):
        raise TracingError(
            f"np.einsum cannot cast its operands to dtype={np.dtype(dtype)} with casting='safe'"
        )
    dtype = np.result_type(*(x.dtype for x in arrays)) if dtype is None else dtype
    arrays = [cast_array(x, dtype) for x in arrays]
    # NumPy checks the subscripts, and chooses an order that keeps the intermediate results small.
    path = np.einsum_path(subscripts, *map(make_shape_probe, arrays), optimize=("greedy", sys.maxsize))[0][1:]
    terms, output = _parse_einsum(subscripts, arrays)
    pending = [_merge_repeated_labels(x, labels) for x, labels in zip(arrays, terms, strict=True)]
    for step in path:
        chosen = [pending.pop(k) for k in sorted(step, reverse=True)][::-1]
        needed = output + "".join(labels for _, labels in pending)
        order = "".join(dict.fromkeys("".join(labels for _, labels in chosen)))
        *others, last = (_align_axes(x, labels, order) for x, labels in chosen)
        summed = tuple(k for k, c in enumerate(order) if c not in needed)
        result = (
            _contract_axes(functools.reduce(np.multiply, others), last, summed)
            if others
            else last.sum(summed, dtype)
        )
        pending.append((result, "".join(c for c in order if c in needed)))
    return _align_axes(*pending[0], output)


@register_function(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    long, short = sorted((np.atleast_1d(as_operand(x)) for x in (a, v)), key=len, reverse=True)
    if long.ndim != 1 or short.ndim != 1 or mode not in ("full", "same", "valid"):
        raise ModelError('a convolution needs two vectors, and a mode of "full", "same" or "valid"')
    n = len(short)
    padded = np.pad(long, {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode])
    return matmul(np.lib.stride_tricks.sliding_window_view(padded, n), short[::-1])


@register_function(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = as_operand(a), as_operand(v)
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1]
