"""Validation of the arguments that public calls share, cheap enough for a call of one microsecond."""

import os

import numpy as np

cimport numpy as cnp
from cpython.number cimport PyIndex_Check, PyNumber_AsSsize_t, PyNumber_Index
from libc.stdint cimport UINT64_MAX, uint64_t

from fastelbo.errors import LimitError

cnp.import_array()

cdef long long MAX_DRAWS = 10_000_000_000


cdef inline bint is_integer(object value):
    """Whether this is a Python or NumPy integer. Booleans and all arrays have an ``__index__`` too."""
    if type(value) is int:
        return True
    if cnp.PyArray_Check(value):
        return (<cnp.ndarray>value).ndim == 0 and cnp.PyArray_ISINTEGER(<cnp.ndarray>value)
    return PyIndex_Check(value) and not isinstance(value, bool)


cpdef Py_ssize_t check_positive_integer(object value, str name) except -1:
    """Return ``value`` if it is an integer of at least 1, and raise an error that names it if not."""
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    cdef Py_ssize_t number = PyNumber_AsSsize_t(value, <object>NULL)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return number


cpdef Py_ssize_t check_draw_count(object draws) except -1:
    """Check a ``draws`` argument."""
    cdef Py_ssize_t count = check_positive_integer(draws, "draws")
    if count > MAX_DRAWS:
        raise LimitError(
            f"draws={draws} is past the limit of {MAX_DRAWS:,}. The standard error falls as "
            "1 / sqrt(draws): make a short run, and compute the required draws from its stderr."
        )
    return count


cpdef cnp.ndarray to_real_array(object value, str name):
    """Return ``value`` as a C-ordered float64 array, copying only if it is not one."""
    if (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == cnp.NPY_DOUBLE
        and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>value)
    ):
        return <cnp.ndarray>value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {type(value).__name__} of dtype {array.dtype}")
    return cnp.PyArray_FROM_OTF(array, cnp.NPY_DOUBLE, cnp.NPY_ARRAY_CARRAY_RO | cnp.NPY_ARRAY_FORCECAST)


cpdef cnp.ndarray check_points(object z, Py_ssize_t dim):
    """Return ``z`` as a float64 array of shape (dim,) or (n, dim)."""
    cdef cnp.ndarray array = to_real_array(z, "z")
    if not 1 <= array.ndim <= 2 or array.shape[array.ndim - 1] != dim:
        raise ValueError(f"z must have shape ({dim},) or (n, {dim}), not {np.shape(array)}")
    return array


cpdef uint64_t derive_seed_key(object seed) except? 0:
    """Turn a ``seed`` argument into the 64-bit key of a stream of noise.

    An int always gives the same key, None gives a fresh one, and a Generator is advanced.
    """
    if seed is None:
        return int.from_bytes(os.urandom(8), "little")
    if not is_integer(seed):
        if isinstance(seed, np.random.Generator):
            return seed.integers(UINT64_MAX, dtype=np.uint64, endpoint=True)
        raise TypeError(f"seed must be an int, None or a numpy.random.Generator, not {seed!r}")
    seed = PyNumber_Index(seed)
    if seed < 0:
        raise ValueError(f"seed must not be negative, but is {seed}")
    try:
        return mix_bits(<uint64_t>seed + 1)
    except OverflowError:
        return np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]
