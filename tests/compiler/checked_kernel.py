"""Runs a kernel's source in plain Python, to check each access that compiled code would make unchecked.

No value decides an address, apart from `to_index`, which clamps. So all floats are one dummy.
"""

import builtins
import re

import numpy as np


class DummyFloat:
    def _return_self(self, *others):
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _return_self
    __truediv__ = __rtruediv__ = __neg__ = _return_self


DUMMY = DummyFloat()


class Pointer:
    """Into an array whose `written` flags say what may be read."""

    def __init__(self, written, start=0, writable=True):
        self.written, self.start, self.writable = written, start, writable

    def __add__(self, offset):
        return Pointer(self.written, self.start + offset, self.writable)

    def get_span(self, count, offset=0):
        first = self.start + offset
        assert 0 <= first <= first + count <= len(self.written), "out of bounds"
        return self.written[first : first + count]

    def read(self, count, offset=0):
        assert self.get_span(count, offset).all(), "read before it was written"

    def write(self, count, offset=0):
        assert self.writable
        self.get_span(count, offset)[:] = True

    def __getitem__(self, index):
        self.read(1, index)
        return DUMMY

    def __setitem__(self, index, value):
        self.write(1, index)


class Indices:
    def __init__(self, array):
        self.array = array.ravel()

    def __getitem__(self, index):
        assert index >= 0
        return int(self.array[index])


def make_uninitialised(size):
    return Pointer(np.zeros(size, bool))


def make_read_only(size):
    return Pointer(np.ones(size, bool), writable=False)


def check_operands(output, *inputs):
    """Check a routine's operands, each a pointer and a size."""
    for pointer, size in inputs:
        pointer.read(size)
    output[0].write(output[1])


def check_solve_operands(out, matrix, b, n, columns):
    check_operands((out, n * columns), (matrix, n * n), (b, n * columns))


ROUTINES = {
    "data_matmul": lambda out, x, b, r, k, c: check_operands((out, r * c), (x, r * k), (b, k * c)),
    "data_matmul_transposed": lambda out, x, g, r, k, c: check_operands(
        (out, k * c), (out, k * c), (x, r * k), (g, r * c)
    ),
    "cholesky": lambda out, a, n: check_operands((out, n * n), (a, n * n)),
    "cholesky_adjoint": lambda out, factor, g, n: check_solve_operands(out, factor, g, n, n),
    "solve_lower": check_solve_operands,
    "solve_lower_transposed": check_solve_operands,
    "solve": lambda out, a, b, scratch, n, c: (scratch.write(n * n), check_solve_operands(out, a, b, n, c)),
    "slogdet": lambda out, a, scratch, n: (scratch.write(n * n), check_operands((out, 2), (a, n * n))),
}
ROUTINES |= {name: ROUTINES[f"data_{name}"] for name in ("matmul", "matmul_transposed")}


def check_accesses(kernel_source, dim):
    """Fail on any access outside its own array, on reading what was not written, or on a missing result."""
    slots = re.findall(r"scratch\(work \+ table\[(\d+)\]", kernel_source.source)
    starts = sorted(kernel_source.table[int(slot)] for slot in slots)
    sizes = dict(zip(starts, np.diff([*starts, kernel_source.work_vectors]), strict=True))
    called = set(re.findall(r"(\w+)\(", kernel_source.source)) - set(dir(builtins))
    names = dict.fromkeys(called, lambda *values: DUMMY) | ROUTINES
    names |= dict.fromkeys(["accumulate_log", "accumulate_log1p"], lambda *values: (DUMMY, DUMMY))
    names |= {
        "inf": DUMMY,
        "local": make_uninitialised,
        "scratch": lambda start: make_uninitialised(sizes[start]),
    }
    names |= {"to_float_pointer": lambda array: make_read_only(array.size), "to_index_pointer": Indices}
    names["to_index"] = lambda value, length: length - 1
    exec(kernel_source.source, names)
    gradient, value = make_uninitialised(dim), make_uninitialised(1)
    names["kernel"](make_read_only(dim), gradient, value, 0, kernel_source.table)
    gradient.read(dim)
    value.read(1)
