"""The methods of a density for which a Python frame would be a significant overhead."""

import numpy as np

cimport numpy as cnp
from libc.math cimport INFINITY, fabs

from fastelbo._native.arguments cimport check_points, get_data
from fastelbo._native.pool cimport check_thread_limit
from fastelbo._native.target cimport Target

cnp.import_array()


cdef inline bint is_all_finite(const double *values, Py_ssize_t count) noexcept:
    cdef Py_ssize_t k
    cdef double finite = 1  # a double and no early exit, so that the loop vectorises on any CPU
    for k in range(count):
        finite = finite if fabs(values[k]) < INFINITY else 0
    return finite != 0


cdef class NativeDensity:
    """The compiled part of `fastelbo.Density`."""

    def __cinit__(self):
        self.targets = [None] * 4

    def __init__(self, Py_ssize_t dim):
        self.dim = dim

    def _target(self, bint gradient, bint single):
        """Return the target that ``_build_target`` makes, building it on first use."""
        return self.get_target(gradient, single)

    cdef Target get_target(self, bint gradient, bint single):
        # Separate from the Python method, since a cpdef method looks for an override on every call.
        cdef int index = 2 * gradient + single
        cdef Target target = self.targets[index]
        if target is None:
            target = self._build_target(gradient, single)
            if target is None or target.dim != self.dim:
                raise ValueError(f"_build_target must return a target of dimension {self.dim}")
            self.targets[index] = target
        return target

    def log_density(self, z, *, threads=None):
        """Evaluate log p(x, z), with all constants and the Jacobian.

        Parameters
        ----------
        z : array_like, shape (dim,) or (n, dim)
            Points on the unconstrained scale.
        threads : int, optional
            The maximum number of threads. By default, as many as the CPU affinity allows.

        Returns
        -------
        float or ndarray of shape (n,)
            It is ``-inf`` outside the support, and may be so where the model's arithmetic leaves the range
            of float64. Any other NaN raises `ModelError`.

        Examples
        --------
        >>> import fastelbo as fe
        >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
        >>> model.log_density([[1.0, 2.0], [0.0, 1.0]])
        array([-2.5, -0.5])
        """
        return self.evaluate_points(z, False, threads)

    def log_density_and_grad(self, z, *, threads=None):
        """Evaluate log p(x, z) and its gradient in z.

        Parameters
        ----------
        z : array_like, shape (dim,) or (n, dim)
            Points on the unconstrained scale.
        threads : int, optional
            The maximum number of threads. By default, as many as the CPU affinity allows.

        Returns
        -------
        value : float or ndarray of shape (n,)
        gradient : ndarray shaped like z
            It is zero where the value is ``-inf``. Neither is ever NaN, as in `log_density`.

        Examples
        --------
        >>> import fastelbo as fe
        >>> model = fe.from_gradient(lambda z: (-0.5 * z @ z, -z), dim=2)
        >>> model.log_density_and_grad([1.0, 2.0])
        (-2.5, array([-1., -2.]))
        """
        return self.evaluate_points(z, True, threads)

    cdef object evaluate_points(self, object z, bint gradient, object threads):
        cdef cnp.ndarray rows = check_points(z, self.dim), values = None, gradients = None
        cdef int ndim = rows.ndim, limit = check_thread_limit(threads)
        cdef Py_ssize_t count = 1 if ndim == 1 else rows.shape[0]
        cdef double value
        cdef double *value_data = &value
        cdef double *gradient_data = NULL
        if ndim == 2:
            values = cnp.PyArray_EMPTY(1, rows.shape, cnp.NPY_DOUBLE, False)
            value_data = get_data(values)
        if gradient:
            gradients = cnp.PyArray_EMPTY(ndim, rows.shape, cnp.NPY_DOUBLE, False)
            gradient_data = get_data(gradients)
        cdef Target target = self.get_target(gradient, count == 1)
        target.evaluate_rows(get_data(rows), gradient_data, value_data, count, limit)

        cdef Py_ssize_t gradient_size = gradient * count * self.dim
        if not (is_all_finite(value_data, count) and is_all_finite(gradient_data, gradient_size)):
            values = np.array([value]) if ndim == 1 else values
            self._resolve_non_finite(
                np.atleast_2d(rows), values, np.atleast_2d(gradients) if gradient else None
            )
            value = values[0]
        result = value if ndim == 1 else values
        return (result, gradients) if gradient else result


cpdef NativeDensity check_model(object model):
    """Return a ``model`` argument if it is a density."""
    if not isinstance(model, NativeDensity):
        hint = ": pass fe.Model(function, *data)" if callable(model) else ""
        raise TypeError(
            "model must come from Model, from_log_density or from_gradient, "
            f"not be a {type(model).__name__}{hint}"
        )
    return <NativeDensity>model
