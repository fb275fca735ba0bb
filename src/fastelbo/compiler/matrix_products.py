"""Sends the products of two matrices in a one-point kernel to BLAS."""

import ctypes
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.linalg import cython_blas

from fastelbo.graph.node import Node, Op, make_node
from fastelbo.graph.ops.reductions import Contract
from fastelbo.graph.ops.views import get_non_unit_axes, reshape, transpose

# Below this many multiplications, a call costs more than plain loops.
_MIN_MULTIPLICATIONS = 2048
_MAX_ELEMENTS = 2**31 - 1  # BLAS counts in 32 bits


@dataclass(frozen=True)
class MatrixProduct(Op):
    """`A @ B`, where either input may hold its matrix's transpose."""

    transposed: tuple[bool, bool]


def _group_axes(node: Node) -> tuple[list[int], list[int], list[int]] | None:
    """Return the axes that only the first input has, those of only the second, and the summed ones."""
    if not isinstance(node.op, Contract):
        return None
    first, second = (set(get_non_unit_axes(x.shape)) for x in node.inputs)
    groups = sorted(first - second), sorted(second - first), sorted(first & second)
    if not all(groups) or set(get_non_unit_axes(node.shape)) != first ^ second:
        return None
    x, y = node.inputs
    is_large_enough = x.size * math.prod(y.shape[axis] for axis in groups[1]) >= _MIN_MULTIPLICATIONS
    return groups if is_large_enough and max(x.size, y.size, node.size) <= _MAX_ELEMENTS else None


def is_matrix_product(node: Node) -> bool:
    return _group_axes(node) is not None


def _to_matrix(x: Node, rows: Sequence[int], columns: Sequence[int]) -> tuple[Node, bool]:
    """Return `x` as a matrix, or as its transpose if that is how it lies in memory."""
    transposed = columns[0] < rows[0]
    outer, inner = (columns, rows) if transposed else (rows, columns)
    order = [*outer, *inner, *(axis for axis in range(x.ndim) if x.shape[axis] == 1)]
    length = math.prod(x.shape[axis] for axis in outer)
    return reshape(transpose(x, order), (length, x.size // length)), transposed


def to_matrix_product(node: Node) -> Node | None:
    if (groups := _group_axes(node)) is None:
        return None
    (x, y), (rows, columns, summed) = node.inputs, groups
    if columns[0] < rows[0]:
        x, y, rows, columns = y, x, columns, rows
    (x, transpose_x), (y, transpose_y) = _to_matrix(x, rows, summed), _to_matrix(y, summed, columns)
    length = math.prod(node.shape[axis] for axis in rows)
    product = make_node(MatrixProduct((transpose_x, transpose_y)), [x, y], (length, node.size // length))
    order = [*rows, *columns, *(axis for axis in range(node.ndim) if node.shape[axis] == 1)]
    return transpose(reshape(product, [node.shape[axis] for axis in order]), np.argsort(order).tolist())


@functools.cache
def get_dgemm_address() -> int:
    """The address of SciPy's `dgemm`."""
    capsule = cython_blas.__pyx_capi__["dgemm"]
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule))
