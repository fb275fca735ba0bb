"""numpy.linalg and scipy.linalg on traced values. All functions take stacks of matrices."""

import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from fastelbo.errors import ModelError
from fastelbo.graph.node import Node
from fastelbo.graph.ops import linalg
from fastelbo.graph.tracing.advice import make_unsupported_error
from fastelbo.graph.tracing.conversion import as_array, to_node
from fastelbo.graph.tracing.diagonals import diag, match_diagonal_vector
from fastelbo.graph.tracing.scan import scan
from fastelbo.graph.tracing.tracer import Tracer, register_function, wrap_node

# `expm` scales a matrix until its norm is at most 1/2, where this many terms are exact to rounding.
_TAYLOR_TERMS = 14
_MAX_SQUARINGS = 32

_known_factors: weakref.WeakKeyDictionary[Node, Node] = weakref.WeakKeyDictionary()


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


def _apply_solver(routine: Callable[[Node, Node], Node], a: Any, b: Any) -> Any:
    b = as_array(b)
    if b.ndim == 1:
        return _apply_solver(routine, a, b[:, None])[..., 0]
    if (vector := match_diagonal_vector(a)) is not None and b.shape[-2:-1] == vector.shape:
        return b / vector[:, None]
    return wrap_node(routine(to_node(a), to_node(b)))


def from_cholesky(factor: Tracer) -> Any:
    """Return `factor @ factor.mT` and cache `factor`, since refactorising a nearly singular product fails."""
    product = factor @ factor.mT
    _known_factors[product.node] = factor.node
    return product


def get_cholesky_factor(a: Node) -> Node:
    return _known_factors.get(a) or linalg.cholesky(a)


@register_function(np.linalg.cholesky)
def _cholesky(a: Any, upper: bool = False) -> Any:
    a = as_array(a)
    if (vector := match_diagonal_vector(a)) is not None:
        return diag(np.sqrt(vector))
    return _cholesky(a.mT).mT if upper else wrap_node(get_cholesky_factor(to_node(a)))


@register_function(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    return _apply_solver(linalg.solve, a, b)


@register_function(np.linalg.inv)
def _inv(a: Any) -> Any:
    if (vector := match_diagonal_vector(a)) is not None:
        return diag(1 / vector)
    return _solve(a, np.eye(as_array(a).shape[-1]))


@register_function(np.linalg.slogdet)
def _slogdet(a: Any) -> SlogdetResult:
    if (vector := match_diagonal_vector(a)) is not None:
        return SlogdetResult(1.0 * np.sign(vector).prod(), np.log(np.abs(vector)).sum())
    return SlogdetResult(*map(wrap_node, linalg.slogdet(to_node(a))))


@register_function(np.linalg.det)
def _det(a: Any) -> Any:
    sign, logabsdet = _slogdet(a)
    return sign * np.exp(logabsdet)


@register_function(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    if n <= 0:
        return _matrix_power(_inv(a), -n) if n else np.broadcast_to(np.eye(a.shape[-1]), a.shape)
    if n == 1:
        return a
    half = _matrix_power(a @ a, n // 2)
    return half @ a if n % 2 else half


@register_function(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    is_vector_norm = (x.ndim if axis is None else np.size(axis)) == 1
    if ord is None or ord == (2 if is_vector_norm else "fro"):
        squares = (x * x).sum(axis, keepdims=keepdims)
        return np.where(squares, np.sqrt(squares), 0.0)
    if not is_vector_norm:
        raise make_unsupported_error(f"the matrix norm of order {ord!r}")
    by_order: dict[float, Any] = {math.inf: np.max, -math.inf: np.min, 0: np.count_nonzero}
    if ord in by_order:
        return by_order[ord](np.abs(x), axis, keepdims=keepdims)
    return (np.abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


@register_function(np.linalg.vector_norm)
def _vector_norm(x: Any, axis: int | None = None, keepdims: bool = False, ord: Any = 2) -> Any:
    if axis is None:
        return _norm(x.ravel(), ord).reshape((1,) * x.ndim if keepdims else ())
    return _norm(x, ord, operator.index(axis), keepdims)


@register_function(scipy.linalg.expm)
def _expm(A: Any) -> Any:
    """Scaling and squaring of a Taylor series. Every draw runs all squarings, and selects those it needs."""
    a = as_array(A)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ModelError(f"expm needs square matrices, but got shape {a.shape}")
    norm = np.abs(a).sum(-1, keepdims=True).max(-2, keepdims=True)
    squaring_count = np.ceil(np.log2(np.maximum(2 * norm, 1)))
    scaled, identity = a / 2**squaring_count, np.broadcast_to(np.eye(a.shape[-1]), a.shape)

    def add_term(series: Any, k: Any) -> tuple[Any, None]:
        return identity + scaled @ series / k, None

    def square(power: Any, k: Any) -> tuple[Any, None]:
        return np.where(k < squaring_count, power @ power, power), None

    series, _ = scan(add_term, identity, np.arange(_TAYLOR_TERMS, 0.0, -1))
    result, _ = scan(square, series, np.arange(float(_MAX_SQUARINGS)))
    return np.where(squaring_count <= _MAX_SQUARINGS, result, math.nan)


@register_function(scipy.linalg.solve_discrete_lyapunov)
def _solve_discrete_lyapunov(a: Any, q: Any, method: Any = None) -> Any:
    a, q = as_array(a), as_array(q)
    return _solve(np.eye(a.size) - np.kron(a, a), q.ravel()).reshape(q.shape)


# SciPy's options for overwriting and checking make no difference to a graph.
@register_function(scipy.linalg.solve_triangular)
def _solve_triangular(
    a: Any, b: Any, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False, **unused: bool
) -> Any:
    a = as_array(a)
    if unit_diagonal:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1.0, a)
    forward = (trans in (0, "N")) == bool(lower)
    return _apply_solver(
        linalg.solve_lower if forward else linalg.solve_lower_transposed, a if lower else a.mT, b
    )


@register_function(scipy.linalg.cho_solve)
def _cho_solve(c_and_lower: Any, b: Any, **unused: bool) -> Any:
    factor, b = as_array(c_and_lower[0]), as_array(b)
    if b.ndim == 1:
        return _cho_solve(c_and_lower, b[:, None])[..., 0]
    factor = factor if c_and_lower[1] else factor.mT
    return _apply_solver(linalg.solve_lower_transposed, factor, _apply_solver(linalg.solve_lower, factor, b))


@register_function(scipy.linalg.solve)
def _scipy_solve(
    a: Any, b: Any, lower: bool = False, *, assume_a: Any = None, transposed: bool = False, **unused: bool
) -> Any:
    a = as_array(a)
    if assume_a in ("pos", "positive definite"):
        return _cho_solve((_cholesky(a, not lower), lower), b)
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        a = np.where(np.tri(a.shape[-1], dtype=bool) == lower, a, a.mT)
    elif assume_a not in (None, "gen", "general"):
        raise make_unsupported_error(f"scipy.linalg.solve with assume_a={assume_a!r}")
    return _solve(a.mT if transposed else a, b)


@register_function(scipy.linalg.block_diag)
def _block_diag(*arrs: Any) -> Any:
    blocks = [np.atleast_2d(as_array(x)) for x in arrs]
    ends = np.cumsum([x.shape[1] for x in blocks])
    margins = [((0, 0), (end - x.shape[1], ends[-1] - end)) for x, end in zip(blocks, ends, strict=True)]
    return np.concatenate(list(map(np.pad, blocks, margins, strict=True)))


@register_function(scipy.linalg.toeplitz)
def _toeplitz(c: Any, r: Any = None) -> Any:
    c, r = as_array(c), as_array(c if r is None else r)
    if c.ndim != 1 or r.ndim != 1:
        raise make_unsupported_error("a stack of Toeplitz or circulant matrices")
    return np.append(c, r)[scipy.linalg.toeplitz(np.arange(len(c)), len(c) + np.arange(len(r)))]


register_function(scipy.linalg.circulant)(lambda c: _toeplitz(c, np.roll(as_array(c)[::-1], 1)))
register_function(scipy.linalg.cholesky)(lambda a, lower=False, **unused: _cholesky(a, not lower))
register_function(scipy.linalg.cho_factor)(lambda a, lower=False, **unused: (_cholesky(a, not lower), lower))
register_function(scipy.linalg.inv)(lambda a, overwrite_a=False, check_finite=True: _inv(a))
register_function(scipy.linalg.det)(lambda a, **unused: _det(a))
register_function(scipy.linalg.norm)(lambda a, *args, check_finite=True, **kwargs: _norm(a, *args, **kwargs))
