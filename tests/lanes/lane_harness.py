"""Runs kernel source on NumPy arrays."""

import ctypes
import textwrap

import numpy as np

from fastelbo.compiler.cpu import jit

SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 5)


def copy_aligned(values):
    values = np.asarray(values, dtype=float)
    buffer = np.empty(values.size + 8)
    start = -buffer.ctypes.data % 64 // 8
    result = buffer[start : start + values.size].reshape(values.shape)
    result[...] = values
    return result


def make_kernel_source(body):
    return "def kernel(z, gradient, value, work, table):\n" + textwrap.indent(textwrap.dedent(body), "    ")


def run_kernel(body, z, outputs, table=(), work=0, initial=np.nan):
    """Return the `gradient` array of a kernel. z is (inputs, width); arrays in `table` go by address."""
    z = copy_aligned(z)
    width = z.shape[1]
    out = copy_aligned(np.broadcast_to(initial, (outputs, width)))
    entries = np.array([x.ctypes.data if isinstance(x, np.ndarray) else x for x in table], dtype=np.int64)
    arrays = z, out, copy_aligned(np.zeros(width)), copy_aligned(np.zeros((work, width))), entries
    kernel = SIGNATURE(jit.compile_kernel(make_kernel_source(body), width))
    assert kernel(*(array.ctypes.data for array in arrays)) == 1
    return out


def evaluate_function(name, width, *arguments):
    """Apply a kernel function to flat arrays of one length."""
    size = len(arguments[0])
    rows = -(-size // width)
    z = np.concatenate([np.resize(x, (rows, width)) for x in arguments])
    operands = ", ".join(f"z[{k} * table[0] + i]" for k in range(len(arguments)))
    body = f"for i in range(table[0]):\n    gradient[i] = {name}({operands})"
    return run_kernel(body, z, rows, [rows]).ravel()[:size]
